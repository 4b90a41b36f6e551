"""Slurm options, queue polling and the parsing of job logs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from antiexplore.cli.main import main
from antiexplore.launcher.jobs import log_job_failure, read_job_failure
from antiexplore.launcher.slurm import (
    add_memory_option,
    parse_sbatch_options,
    run_on_slurm,
    wait_for_earlier_submission,
)
from antiexplore.utils.errors import UserError

SRUN = "srun: error: node1: task 0: Killed\n"


@pytest.mark.slow
def test_sweep_passes_its_options_to_sbatch_and_reports_the_job_error(slurm_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hook = "    def training_phase"
    bug = f"    def diagnostics(self, batch): raise ValueError('my\\nbug')\n{hook}"
    Path("raises.py").write_text((ROOT / "algorithms" / "bc.py").read_text().replace(hook, bug))
    Path("sweep.yaml").write_text("algorithm: raises.py\nenv: none\nsteps: 1\nhidden_dim: 8\ndevice: cpu")
    with pytest.raises(SystemExit, match=r"raises.py on pendulum × 1: ValueError: my bug \(see"):
        main(["sweep", "sweep.yaml", "--memory", "2", "--slurm", "time=30", "contiguous"])
    job = subprocess.check_output(["scontrol", "show", "job"], text=True).split()
    assert {"Requeue=1", "Contiguous=1", "MinMemoryNode=1908M"} <= set(job)


@pytest.mark.slow
def test_job_step_gets_the_requested_cpus_per_task(slurm_cluster, tmp_path):
    class PrintStepJob:
        def train(self):
            step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
            print(subprocess.getoutput(f"scontrol show step {step}"), file=sys.stderr)

    options = parse_sbatch_options(["time=5", "cpus-per-task=2"])
    [log_path] = run_on_slurm([PrintStepJob()], "cpus", options, tmp_path, lambda: None)
    assert "CPUs=2" in log_path.read_text().split()
    assert "--cpus-per-task=2" in next(tmp_path.glob("*.sh")).read_text().partition("\nsrun ")[2]


@pytest.mark.parametrize("memory_option", ["mem=3G", "mem_per_cpu=1G", "mem-per-gpu=1G"])
def test_explicit_sbatch_options_override_the_defaults(memory_option):
    options = parse_sbatch_options(["time=5", "no-requeue", memory_option])
    assert "requeue" not in options
    assert add_memory_option(options, 8e9) == options


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["time"], "needs a time limit"),
        (["time", "4:00"], "NAME=VALUE"),
        (["time=5", "wait"], "Remove it"),
    ],
)
def test_unsupported_sbatch_option_is_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_sbatch_options(arguments)


def test_squeue_polls_the_cluster_of_the_jobs(tmp_path, monkeypatch, capsys):
    """Uses a fake squeue, because several clusters need an accounting database."""
    (tmp_path / "squeue").write_text(f"""#!/bin/sh
        echo "CLUSTER: far"
        case "$SQUEUE_PARTITION$*" in --noheader*--clusters=far*) mkdir {tmp_path}/asked && echo mine;; esac
        true""")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    wait_for_earlier_submission("mine", parse_sbatch_options(["time=5"]))
    assert not capsys.readouterr().err
    wait_for_earlier_submission("mine", parse_sbatch_options(["time=5", "clusters=far"]))
    assert "already in Slurm's queue" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "later_output", "cause"),
    [
        (UserError("No room.\nMake some."), f"UserWarning: leaked semaphore\n{SRUN}", "No room. Make some."),
        (ValueError("my\nbug"), "wandb: Find logs at: here\n", "ValueError: my bug"),
        (SystemExit("gave up"), "", "gave up"),
        (SystemExit(143), f"50%|#####\r{SRUN}", "Slurm reports node1: task 0: Killed"),
        (SystemExit(143), "50%|#####", None),
        (
            RuntimeError("a worker died"),
            f"slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.\n{SRUN}",
            "Slurm killed it for using too much memory. Give it more --memory.",
        ),
        (
            SystemExit(143),
            "slurmstepd: error: *** STEP 7.0 ON node1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***",
            "Slurm reports CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT",
        ),
    ],
)
def test_failure_cause_comes_from_the_last_attempt(tmp_path, capsys, error, later_output, cause):
    for attempt_error in (UserError("an earlier attempt's"), error):
        with pytest.raises(SystemExit), log_job_failure():
            raise attempt_error
    (tmp_path / "log").write_text(capsys.readouterr().err + later_output)
    assert read_job_failure(tmp_path / "log") == cause


def test_failure_before_the_start_marker_is_reported(tmp_path):
    assert read_job_failure(tmp_path / "log") == "it never started"
    (tmp_path / "log").write_text(f"Traceback:\nModuleNotFoundError: No module named 'torch'\n{SRUN}")
    assert read_job_failure(tmp_path / "log") == "ModuleNotFoundError: No module named 'torch'"
