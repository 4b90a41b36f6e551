"""Timing commands in subprocesses. No test depends on a measured time."""

import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

from antiexplore import load_dataset
from antiexplore.benchmarks import pipeline
from antiexplore.benchmarks.cases import Case
from antiexplore.benchmarks.pipeline import CommandInputs, InputSize, start_training_job, time_command
from antiexplore.utils.errors import UserError


@pytest.mark.slow
def test_training_job_reports_metrics_and_is_terminated_on_exit():
    case = Case("sac_rnd", 1, "hidden_dim=8 batch_size=8 rnd_pretrain_steps=2 eval_episodes=1")
    with start_training_job(case, {"log_every": 5, "device": "cpu"}, {}) as job:
        assert job.wait_for_step(10)["critic_loss"]
    assert job.process.returncode == 128 + signal.SIGTERM


def test_generated_dataset_loads_as_complete_episodes(tmp_path):
    inputs = CommandInputs(InputSize(2000, 1, 8, 4), tmp_path, "cpu")
    assert len(load_dataset(inputs.dataset_path).episode_returns) == 2


@pytest.mark.slow
def test_failed_command_raises_instead_of_returning_a_time(tmp_path):
    with pytest.raises(UserError, match="The timed command `export` failed"):
        time_command(["export"], tmp_path)


def test_compilation_delay_is_the_time_beyond_the_compiled_rate(monkeypatch):
    cache_directories = []

    @contextmanager
    def start_job(case, flags, environment):
        pause = 2 if environment["TMPDIR"] in cache_directories else 30
        cache_directories.append(environment["TMPDIR"])
        yield Mock(wait_for_step=lambda step: {"seconds": 5 + step / 100 + pause * (step > 1000)})

    monkeypatch.setattr(pipeline, "start_training_job", start_job)
    assert pipeline.time_compilation_delay(Case("td3_bc"), {}) == pytest.approx([30, 2])


@pytest.mark.parametrize("name", pipeline.UNCACHED_COMMANDS)
def test_uncached_command_gets_its_input_and_an_empty_cache(name, monkeypatch):
    def check_call(arguments, directory, variables):
        assert all(path.is_file() for path in arguments if isinstance(path, Path))
        assert not list(Path(variables["TORCHINDUCTOR_CACHE_DIR"]).iterdir())
        return arguments

    monkeypatch.setattr(pipeline, "time_command", check_call)
    arguments = pipeline.time_uncached_command(
        pipeline.UNCACHED_COMMANDS[name], InputSize(1000, 1, 8, 4), "cpu"
    )
    assert name in arguments and arguments[-2:] == ["--device", "cpu"]
