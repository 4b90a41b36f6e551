"""A run that is interrupted or extended ends exactly as an uninterrupted run does."""

import csv
import json
import shutil

import pytest
from support import ALGORITHMS, needs_gpu, read_run_metadata, read_run_outputs

from antiexplore import score_table
from antiexplore.storage.run_directory import RunDirectory
from antiexplore.utils.errors import UserError


def inject_write_error(monkeypatch, method_name, failing_call):
    original, calls = getattr(RunDirectory, method_name), []

    def write_or_fail(*arguments):
        calls.append(None)
        if len(calls) == failing_call:
            raise OSError("No space left on device")
        return original(*arguments)

    monkeypatch.setattr(RunDirectory, method_name, write_or_fail)


def read_files(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()}


def delete_checkpoints(run):
    for path in run.glob("checkpoint-*"):
        path.unlink()


def assert_same_outputs(runs, expected_runs):
    assert list(map(read_run_outputs, runs)) == list(map(read_run_outputs, expected_runs))


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "algorithm", ["bc", *(pytest.param(name, marks=pytest.mark.slow) for name in ALGORITHMS)]
)
def test_extended_run_equals_uninterrupted_run(train_offline, capsys, algorithm, precision):
    flags = {"algorithm": algorithm, "precision": precision, "seed": [0, 1], "steps": 35}
    if algorithm == "sac_rnd":  # the schedules of `auto` depend on the length, so a longer run starts again
        flags["beta"] = 1
    train_offline(**flags | {"steps": 20})
    assert_same_outputs(train_offline(**flags), train_offline("reference", **flags))
    assert "resuming from step 20" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method_name", "failing_call"),
    [
        *[("append_metrics", call) for call in (1, 6)],
        *[("write_checkpoint", call) for call in (2, 4, 6)],
        *[("write_metadata", call) for call in (4, 7, 8)],
    ],
)
def test_population_resumes_exactly_after_a_write_error(
    train_offline, monkeypatch, method_name, failing_call
):
    flags = {"algorithm": "sac_rnd", "seed": [0, 1], "steps": 12, "log_every": 2, "checkpoint_every": 4}
    inject_write_error(monkeypatch, method_name, failing_call)
    with pytest.raises(UserError, match="No space"):
        train_offline(**flags)
    for resumed, reference in zip(train_offline(**flags), train_offline("reference", **flags), strict=True):
        assert read_run_outputs(resumed)[::2] == read_run_outputs(reference)[::2]  # metrics and tensors
        assert read_run_metadata(resumed)["status"] == "finished"


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[:100], lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]],
    ids=["truncated", "flipped_bit"],
)
def test_corrupt_checkpoint_and_partial_row_lose_one_interval(
    train_offline, monkeypatch, tmp_path, capsys, corrupt_bytes
):
    inject_write_error(monkeypatch, "append_metrics", 5)
    with pytest.raises(UserError, match="No space"):
        train_offline()
    [run] = (tmp_path / "runs").iterdir()
    newest = run / "checkpoint-40.safetensors"
    newest.write_bytes(corrupt_bytes(newest.read_bytes()))
    with (run / "metrics.csv").open("a") as file:
        file.write("5")
    train_offline()
    stderr = capsys.readouterr().err
    assert str(newest) in stderr
    assert "resuming from step 20" in stderr
    assert_same_outputs([run], train_offline("reference"))


@pytest.mark.slow
def test_finished_run_is_extended_from_its_previous_checkpoint(train_offline, capsys):
    [run] = train_offline(steps=40)
    (run / "checkpoint-40.safetensors").write_bytes(b"")
    assert_same_outputs(train_offline(), train_offline("reference"))
    assert "resuming from step 20" in capsys.readouterr().err


def test_interrupted_extension_preserves_the_finished_run(train_offline, monkeypatch):
    [run] = train_offline(steps=40)
    metadata = read_run_metadata(run)
    inject_write_error(monkeypatch, "append_metrics", 1)
    with pytest.raises(UserError, match="No space"):
        train_offline()
    assert read_run_metadata(*train_offline(steps=40)) == metadata


def test_changed_data_starts_a_new_run_with_a_warning(train_offline, arrays, monkeypatch, capsys):
    inject_write_error(monkeypatch, "append_metrics", 5)
    with pytest.raises(UserError, match="No space"):
        train_offline()
    [run] = train_offline(dataset=arrays | {"rewards": arrays["rewards"] + 1})
    assert "changed since" in capsys.readouterr().err
    assert sorted(read_run_metadata(path)["step"] for path in run.parent.iterdir()) == [40, 60]


@pytest.mark.slow
def test_each_length_has_its_own_result(train_offline, capsys):
    [medium] = train_offline(steps=40)
    files = read_files(medium)
    [long], [short] = train_offline(steps=60), train_offline(steps=30)
    assert [line[-2:] for line in capsys.readouterr().err.splitlines() if "resuming" in line] == ["40", "20"]
    assert train_offline(steps=40) == [medium]
    assert read_files(medium) == files
    for run, steps in ((short, 30), (long, 60)):
        assert_same_outputs([run], train_offline(f"reference{steps}", steps=steps))
    rows = csv.DictReader(score_table(medium.parent, "csv").splitlines())
    assert [row["updates"] for row in rows] == ["30", "40", "60"]


@pytest.mark.slow
def test_checkpoint_at_the_last_step_finishes_without_a_duplicate_row(train_offline):
    train_offline(steps=60)
    assert_same_outputs(train_offline(steps=40), train_offline("reference", steps=40))


@pytest.mark.slow
def test_run_with_a_schedule_is_not_extended_from_a_shorter_run(train_offline):
    train_offline(algorithm="iql", steps=10)
    assert_same_outputs(train_offline("runs", "iql", steps=20), train_offline("reference", "iql", steps=20))


@pytest.mark.slow
def test_extending_a_run_without_checkpoints_starts_over_and_preserves_it(train_offline, capsys):
    [short] = train_offline(steps=40)
    delete_checkpoints(short)
    files = read_files(short)
    assert read_run_metadata(*train_offline())["step"] == 60
    assert "has no checkpoint" in capsys.readouterr().err
    assert read_files(short) == files


def test_unfinished_run_without_checkpoints_is_not_overwritten(train_offline):
    [run] = train_offline()
    delete_checkpoints(run)
    (run / "run.json").write_text(json.dumps(read_run_metadata(run) | {"status": "running"}))
    files = read_files(run)
    with pytest.raises(UserError, match=r"has no \w+ checkpoint"):
        train_offline()
    assert read_files(run) == files


def test_missing_metadata_is_rebuilt_from_the_checkpoints(train_offline, capsys):
    [run] = train_offline()
    outputs = read_run_outputs(run)
    (run / "run.json").unlink()
    assert read_run_outputs(*train_offline()) == outputs
    assert "resuming from step 60" in capsys.readouterr().err


@pytest.mark.slow
def test_new_seed_does_not_restart_the_other_seeds(train_offline, capsys):
    train_offline(steps=40)
    runs = train_offline(seed=[0, 1])
    assert "× 1: resuming from step 40" in capsys.readouterr().err
    assert [read_run_metadata(run)["step"] for run in runs] == [60, 60]


@pytest.mark.slow
def test_resumed_run_keeps_its_precision_on_other_hardware(train_offline, monkeypatch):
    flags = {"algorithm": "sac_n", "steps": 6, "log_every": 2, "checkpoint_every": 2}
    monkeypatch.setattr("antiexplore.engine.devices.has_bfloat16", lambda device: True)
    train_offline(**flags | {"steps": 4})
    reference = train_offline("reference", **flags)
    monkeypatch.setattr("antiexplore.engine.devices.has_bfloat16", lambda device: False)
    resumed, new = train_offline(seed=[0, 1], **flags)
    assert_same_outputs([resumed], reference)
    assert [read_run_metadata(run)["precision"] for run in (resumed, new)] == ["bfloat16", "float32"]


@needs_gpu
def test_gpu_checkpoint_resumes_on_gpu_and_cpu(train_offline, tmp_path):
    flags = {"algorithm": "sac_rnd", "device": "cuda"}
    train_offline("gpu", steps=30, **flags)
    shutil.copytree(tmp_path / "gpu", tmp_path / "cpu")
    assert_same_outputs(train_offline("gpu", **flags), train_offline("reference", **flags))
    assert read_run_metadata(*train_offline("cpu", "sac_rnd"))["step"] == 60
