"""Runs jobs as a Slurm job array, which outlives the submitting command."""

import getpass
import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from antiexplore.launcher.jobs import Job
from antiexplore.utils.errors import UserError, import_extra
from antiexplore.utils.logging import logger

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 60.0
# submitit needs sbatch to submit the job, print its id in the default format, and return.
_UNSUPPORTED_OPTIONS = ("parsable", "quiet", "test-only", "wait")

SbatchOptions = Mapping[str, str | bool]  # True stands for a flag without a value


def parse_sbatch_options(arguments: Sequence[str]) -> SbatchOptions:
    """Parse the `NAME=VALUE` and `NAME` arguments of `--slurm`."""
    options: dict[str, str | bool] = {}
    for argument in arguments:
        if not (match := re.fullmatch(r"(\w[\w-]+)(?:=(.+))?", argument)):
            raise UserError(f"--slurm takes sbatch's long options as NAME=VALUE or NAME, not {argument!r}.")
        if (name := match[1].replace("_", "-")) in _UNSUPPORTED_OPTIONS:
            raise UserError(f"With the option {name}, a sweep cannot track its jobs. Remove it from --slurm.")
        options[name] = match[2] or True
    if options.get("time", True) is True:  # submitit's default is five minutes
        raise UserError("--slurm needs a time limit, as in time=4:00:00. A job that reaches it is requeued.")
    if "no-requeue" not in options:  # a cluster with JobRequeue=0 requeues only the jobs that request it
        options["requeue"] = True
    return options


def add_memory_option(options: SbatchOptions, memory_bytes: float | None) -> SbatchOptions:
    """Request `memory_bytes`, unless `options` has one of sbatch's mutually exclusive memory options."""
    if memory_bytes is None or options.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        return options
    return {**options, "mem": f"{math.ceil(memory_bytes / 2**20)}M"}


class _RequeueableJob:
    """Adapts a job to submitit's checkpointing protocol."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self) -> None:
        self.job.train()

    def checkpoint(self) -> Any:
        """Called by submitit on preemption and at the time limit. The resubmitted job resumes its runs."""
        return import_extra("submitit", extra="slurm").helpers.DelayedSubmission(self)


def wait_for_earlier_submission(job_name: str, options: SbatchOptions) -> None:
    """Wait for queued jobs named `job_name`. Submitting again before they end would queue each run twice."""
    if _is_queued(job_name, options):
        logger.info("This sweep is already in Slurm's queue. Waiting for it.")
        _wait_for_jobs(job_name, options, lambda: None)


def run_on_slurm(
    jobs: Sequence[Job],
    job_name: str,
    options: SbatchOptions,
    log_directory: Path,
    on_poll: Callable[[], None],
) -> list[Path]:
    """Submit `jobs`, wait until they leave the queue, and return their log paths."""
    submitit = import_extra("submitit", extra="slurm")
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=1000)
    # In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task from sbatch.
    srun_arguments = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
    executor.update_parameters(
        job_name=job_name, additional_parameters=dict(options), srun_args=srun_arguments
    )
    try:
        with executor.batch():
            submissions = [executor.submit(_RequeueableJob(job)) for job in jobs]
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise UserError(f"Slurm rejected the sweep: {' '.join(str(error).split())}") from None
    _wait_for_jobs(job_name, options, on_poll)
    return [submission.paths.stderr for submission in submissions]


def _wait_for_jobs(job_name: str, options: SbatchOptions, on_poll: Callable[[], None]) -> None:
    # Polls squeue. submitit polls the accounting database, which not every cluster has.
    poll_seconds = MIN_POLL_SECONDS
    while _is_queued(job_name, options):
        on_poll()
        time.sleep(poll_seconds)
        poll_seconds = min(1.1 * poll_seconds, MAX_POLL_SECONDS)


def _is_queued(job_name: str, options: SbatchOptions) -> bool:
    command = [
        "squeue",
        "--noheader",
        "--all",  # includes hidden partitions
        "--format=%j",
        f"--user={getpass.getuser()}",
        f"--name={job_name}",
    ]
    # For sbatch, these environment variables override the options in a script.
    override = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    if clusters := override or options.get("clusters") or options.get("cluster"):
        command.append(f"--clusters={clusters}")
    # The user's squeue defaults, such as SQUEUE_PARTITION, could hide the jobs.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
        return job_name in output.split()  # some versions print each cluster's name even with no jobs
    except FileNotFoundError:
        raise UserError("Slurm's squeue is not on the PATH. Run this on a cluster's login node.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(
            f"{error.stderr.strip()}\nSubmitted jobs keep running. Repeat the command to reattach to them."
        ) from None
