import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, read_metric_rows, read_run_metadata, wait_until

from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.cli.main import main
from antiexplore.config.parsing import Grid
from antiexplore.data.loading import load_dataset
from antiexplore.launcher.jobs import JobLimits, SweepPlan
from antiexplore.launcher.sweep import Resources, format_time_estimate, run_sweep
from antiexplore.runs.populations import split_evenly
from antiexplore.storage.archive import read_archive
from antiexplore.utils.errors import UserError
from antiexplore.utils.processes import interrupt_after

COMMAND = [Path(sys.executable).with_name("antiexplore"), "sweep", "sweep.yaml"]
SMALL_OPTIONS = """
env: none
device: cpu
compile: false
hidden_dim: 8
batch_size: 8
log_every: 100
checkpoint_every: 100
"""
# Makes a run slow enough to be interrupted on any machine.
SLEEP_EDIT = (
    '        return {"actor_loss"',
    "        __import__('time').sleep(0.005)\n        return {\"actor_loss\"",
)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_sweep(grids, memory_bytes, worker_count):
    plan = SweepPlan(grids, JobLimits(memory_bytes, worker_count))
    plan.add_grids(grids)
    return plan


@pytest.fixture
def started_jobs(monkeypatch):
    """Run jobs on threads, which saves each the import of torch. Return their arguments in order."""
    calls = []

    def train_job(job, device, core_count, thread_count, log_path):
        calls.append((job, core_count, thread_count))
        with log_path.open("a") as file, redirect_stderr(file):
            job.train(device=device)

    monkeypatch.setattr("antiexplore.launcher.local.create_process_pool", ThreadPoolExecutor)
    monkeypatch.setattr("antiexplore.launcher.local.install_sigterm_handler", lambda: 2**30)  # no process
    monkeypatch.setattr("antiexplore.launcher.local._train_job", train_job)
    return calls


def write_edited_bc(name, old, new):
    source = (ROOT / "algorithms" / "bc.py").read_text()
    assert old in source
    Path(name).write_text(source.replace(old, new))


def list_run_directories():
    return sorted(path.parent for path in Path("runs").glob("*/run.json"))


def start_slow_sweep(*flags, **options):
    write_edited_bc("slow.py", *SLEEP_EDIT)
    Path("sweep.yaml").write_text(
        f"{SMALL_OPTIONS}algorithm: slow.py\nseed: [0, 1]\nsteps: 1000\ngrids:\n- hidden_dim: [8, 9]"
    )
    sweep = subprocess.Popen([*COMMAND, *flags], **options)
    wait_until(lambda: any(read_run_metadata(directory)["step"] for directory in list_run_directories()))
    return sweep


def assert_each_run_done_once():
    assert len(list_run_directories()) == 4
    for directory in list_run_directories():
        assert read_run_metadata(directory)["status"] == "finished"
        assert [int(row["step"]) for row in read_metric_rows(directory)] == list(range(100, 1001, 100))


def read_job_logs():
    return "".join(
        path.read_text() for path in Path("runs/logs").iterdir() if path.suffix in (".log", ".err")
    )


@pytest.mark.slow
def test_killed_sweep_resumes_when_restarted(capsys, started_jobs):
    sweep = start_slow_sweep("--workers", "1")
    sweep.kill()
    sweep.wait()
    main(["sweep", "sweep.yaml", "--workers", "1"])
    assert_each_run_done_once()
    assert "resuming from step" in read_job_logs()
    main(["sweep", "sweep.yaml"])
    assert "4 runs: 4 completed" in capsys.readouterr().err


@pytest.mark.slow
def test_sigterm_checkpoints_the_jobs_without_warnings():
    sweep = start_slow_sweep("--workers", "1", stderr=subprocess.PIPE, text=True)
    sweep.terminate()
    assert "Warning" not in sweep.communicate(timeout=60)[1]
    assert sweep.returncode == 143
    assert "Saving at step" in read_job_logs()


@pytest.mark.slow
def test_restarted_slurm_sweep_reattaches_to_a_preempted_job(slurm_cluster):
    flags = ["--slurm", "time=30", "cpus-per-task=1"]
    sweep = start_slow_sweep(*flags)
    sweep.kill()
    sweep.wait()
    wait_until(
        lambda: (
            len(list_run_directories()) == 4
            and all(read_run_metadata(directory)["step"] for directory in list_run_directories())
        )
    )
    job = subprocess.getoutput("squeue --noheader --format=%i").split()[0]
    subprocess.run(["scancel", "--signal=USR2", job], check=True)  # what Slurm sends before it pre-empts
    restarted = subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: "PENDING" in subprocess.getoutput(f"squeue --noheader --format=%T --jobs={job}"))
    assert any("already in Slurm's queue" in line for line in restarted.stderr)
    # A requeued job waits two minutes by default, and Slurm kills one that restarts within the same second.
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now+3"], check=True)
    restarted.communicate(timeout=240)
    assert restarted.returncode == 0
    assert_each_run_done_once()
    assert (read_job_logs().count(": starting"), read_job_logs().count("resuming from step")) == (2, 1)


@pytest.mark.slow
def test_failed_jobs_are_reported_and_do_not_stop_the_others(capsys):
    hook = "    def training_phase"
    write_edited_bc(
        "raises.py", hook, f"    def diagnostics(self, batch): raise ValueError('my bug')\n{hook}"
    )
    write_edited_bc(
        "crashes.py", hook, f"    def diagnostics(self, batch): __import__('os')._exit(9)\n{hook}"
    )
    grids = "grids:\n- algorithm: [raises.py, crashes.py, bc]\n- {algorithm: bc, dataset: absent.npz}"
    Path("sweep.yaml").write_text(f"{SMALL_OPTIONS}steps: 5\n{grids}")
    with pytest.raises(SystemExit) as failure:
        main(["sweep", "sweep.yaml"])
    for cause in ("absent.npz", "raises.py on pendulum × 1: ValueError: my bug", "process was killed"):
        assert cause in str(failure.value)
    assert [read_run_metadata(directory)["algorithm"] for directory in list_run_directories()] == ["bc"]
    assert "1 unscored" in capsys.readouterr().out


def list_archived_runs(path):
    return sorted((run.metadata["algorithm"], run.metadata["seed"]) for run in read_archive(Path(path)))


@pytest.mark.slow
def test_time_limit_checkpoints_the_running_job_and_reports_no_failure(capsys):
    grids = "grids:\n- steps: 1_000_000_000\n- hidden_dim: 9\n- dataset: absent.npz"
    Path("sweep.yaml").write_text(f"{SMALL_OPTIONS}algorithm: bc\n{grids}")

    def expire_timer():
        wait_until(lambda: any(read_run_metadata(directory)["step"] for directory in list_run_directories()))
        signal.setitimer(signal.ITIMER_REAL, 1e-3)

    threading.Thread(target=expire_timer, daemon=True).start()
    main(["sweep", "sweep.yaml", "--workers", "1", "--time_limit", "600"])
    assert "Stopped at the time limit" in capsys.readouterr().err
    [directory] = list_run_directories()
    assert f"Saving at step {read_run_metadata(directory)['step']:,}." in read_job_logs()
    assert not Path("runs/sweep.zip").exists()


def test_interrupt_after_leaves_a_block_that_catches_exceptions():
    with interrupt_after(0.01):
        with suppress(Exception):
            time.sleep(600)
        pytest.fail("the block continued")


def test_archive_carries_finished_runs_to_a_machine_without_their_directories(started_jobs, capsys):
    Path("sweep.yaml").write_text(f"{SMALL_OPTIONS}steps: 2\nalgorithm: [td3_bc, bc]\nseed: [0, 1, 2]")
    command = ["sweep", "sweep.yaml", "--workers", "1", "--time_limit", "600"]
    main([*command, "--seed", "1"])
    shutil.move("runs/sweep.zip", "table.zip")
    shutil.rmtree("runs")
    main([*command, "--archive", "table.zip"])
    assert [(job.algorithm, [config["seed"] for config in job.configs]) for job, *_ in started_jobs] == [
        ("td3_bc", [1]), ("bc", [1]), ("td3_bc", [0, 2]), ("bc", [0, 2]),
    ]  # fmt: skip
    assert list_archived_runs("table.zip") == [(name, seed) for name in ("bc", "td3_bc") for seed in range(3)]
    output = capsys.readouterr()
    assert "3 unscored" in output.out and "time limit" not in output.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--time_limit 60 --slurm time=5", "local sweeps"),
        ("--archive runs.tar", "must end in .zip"),
        ("--archive empty.zip", "not a complete archive"),
    ],
)
def test_invalid_time_limit_or_archive_is_rejected_before_training(flags, message):
    Path("empty.zip").touch()
    with pytest.raises(SystemExit, match=message):
        main(["sweep", "first", *flags.split()])
    assert not Path("runs").exists()


@pytest.mark.parametrize(("setting", "expected_count"), [("2", 2), ("3,1", 3), ("99", 8), ("", 8)])
def test_job_threads_respect_omp_num_threads(setting, expected_count, started_jobs, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    monkeypatch.setattr("antiexplore.launcher.jobs.Job.train", lambda *_, **__: None)
    run_sweep([Grid("bc", {"hidden_dim": 8, "device": "cpu"})], Resources())
    assert [counts for _, *counts in started_jobs] == [[8, expected_count]]


def test_job_combines_datasets_of_the_same_shapes():
    for name, state_dim in {"a": 2, "wider": 3, "b": 2}.items():
        data = make_random_transitions(50, state_dim, 1)
        keys = "observations", "actions", "rewards", "next_observations", "terminals"
        np.savez(
            name, **dict(zip(keys, data.columns, strict=True)) | {"rewards": data.rewards + ord(name[0])}
        )
    flags = {"dataset": "a.npz,wider.npz,b.npz", "seed": "0,1", "skip_statistical_tests": True}
    plan = plan_sweep([Grid("bc", flags | {"hidden_dim": 8})], 1e12, 1)
    assert [job.title for job in plan.jobs] == ["bc on a.npz and 1 more × 4", "bc on wider.npz × 2"]
    assert "".join(run.dataset.name[0] for run in plan.jobs[0].create_runs(plan.datasets)) == "aabb"


def test_dry_run_lists_timed_jobs_without_writing_runs(capsys):
    Path("sweep.yaml").write_text(f"{SMALL_OPTIONS}algorithm: [bc, edac]\nseed: [0, 1]\n")
    main(["sweep", "sweep.yaml", "--dry-run", "--steps", "1e6", "--workers", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[2:4]] == [[name, "none", "2"] for name in ("bc", "edac")]
    assert [line.split()[:6] for line in lines[7:9]] == [
        [algorithm, "on", "pendulum", "×", "2", "2,000,000"] for algorithm in ("bc", "edac")
    ]
    assert all(re.fullmatch(r"\d+:\d\d:\d\d(?<!0:00:00)", line.split()[-1]) for line in lines[7:9])
    assert not Path("runs").exists()


def test_dry_run_logs_its_progress_and_lists_datasets_instead_of_downloading(capsys, monkeypatch):
    monkeypatch.setattr(
        "antiexplore.data.sources.download.file_lock", lambda *_: pytest.fail("it downloaded")
    )
    Path("sweep.yaml").write_text(
        f"{SMALL_OPTIONS}algorithm: bc\ndataset: [hopper-medium-v2, me/walk-v0, pendulum]\n"
    )
    main(["sweep", "sweep.yaml", "--dry-run"])
    output, log = capsys.readouterr()
    assert "bc on pendulum × 1" in output
    assert "would download: hopper-medium-v2, me/walk-v0." in output
    assert re.findall(r"(?m)^Planning bc on (.*)\.$", log) == ["hopper-medium-v2", "me/walk-v0", "pendulum"]
    assert "Estimating job 1 of 1" in log


@pytest.mark.parametrize("flags", [{"dataset": "swing"}, {"env": "Pendulum-v1", "mode": "online"}])
def test_estimate_accounts_for_compilation_without_compiling(flags, monkeypatch):
    monkeypatch.setattr("antiexplore.data.sources.builtin.BUILTIN_STEP_COUNT", 400)
    monkeypatch.setattr(
        "antiexplore.engine.updater.Updater._compile_update", lambda *_: pytest.fail("it compiled")
    )
    monkeypatch.setattr("antiexplore.launcher.sweep.measure_seconds_per_update", lambda *_, **__: 0.01)
    flags = flags | {"steps": 100_000, "hidden_dim": 8, "device": "cpu"}
    grids = [
        Grid("sac_n", flags | {"compile": mode, "seed": seed}) for seed, mode in enumerate(["false", "auto"])
    ]
    table = format_time_estimate(plan_sweep(grids, 1e12, 1), "cpu", torch.get_num_threads(), 1)
    assert table.count("100,000") == 2
    eager, compiled = (int(line.split()[-2].replace(",", "")) for line in table.splitlines()[2:4])
    assert compiled < eager == (9_500 if "env" in flags else 10_000)  # online, 5,000 steps make no update


def test_dataset_cache_avoids_reloading_without_changing_the_plan(monkeypatch):
    loads = []
    monkeypatch.setattr("antiexplore.data.sources.builtin.BUILTIN_STEP_COUNT", 400)
    monkeypatch.setattr(
        "antiexplore.runs.planner.load_dataset",
        lambda *source, **options: loads.append(source) or load_dataset(*source, **options),
    )
    flags = {"dataset": "swing", "hidden_dim": 8}
    grids = [Grid("bc", flags), Grid("sac_n", flags), Grid("edac", flags | {"env": "none"})]
    plan = plan_sweep(grids, 1e12, 1)
    assert plan.jobs[1].create_runs(plan.datasets)[0].dataset.simulator
    assert [env for _, env, _ in loads] == ["", "none"]
    assert plan.jobs[2].create_runs(plan.datasets)[0].dataset.simulator is None
    assert plan.jobs == [job for grid in grids for job in plan_sweep([grid], 1e12, 1).jobs]


def test_jobs_are_split_by_shape_memory_and_worker_count():
    def get_job_sizes(memory=1e12, worker_count=1):
        grids = [
            Grid("sac_n", {"seed": range(6), "gamma": "0.9,0.99"}),
            Grid("sac_n", {"seed": "0,9", "hidden_dim": 8}),
        ]
        return [len(job.run_directories) for job in plan_sweep([*grids, grids[0]], memory, worker_count).jobs]

    assert get_job_sizes() == [12, 2]
    assert get_job_sizes(worker_count=4) == [4, 4, 4, 2]
    assert get_job_sizes(memory=1) == []
    assert 1 < max(get_job_sizes(memory=50e6)) < 12
    [failure] = plan_sweep([Grid("sac_n", {})], memory_bytes=1, worker_count=1).failures
    assert "GB of memory" in failure


def test_unknown_option_stops_the_sweep_before_any_work():
    with pytest.raises(UserError, match="In the grid of sac_n: Unknown option 'beta'"):
        plan_sweep([Grid("sac_rnd", {"beta": 1}), Grid("sac_n", {"beta": 1})], 1e9, 1)


@given(st.integers(1, 200), st.integers(1, 70))
def test_split_evenly_keeps_every_member_in_the_fewest_chunks(count, limit):
    chunks = split_evenly(list(range(count)), limit)
    assert [member for chunk in chunks for member in chunk] == list(range(count))
    assert max(map(len, chunks)) <= limit
    assert len(chunks) == -(-count // limit)
