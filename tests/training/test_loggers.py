import shutil
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import get_small_flags

from antiexplore.storage.run_directory import RunDirectory
from antiexplore.training.train import train
from antiexplore.utils.errors import UserError

FLAGS = {"env": "none", "steps": 4, "log_every": 2, "seed": [0, 1], **get_small_flags("bc")}


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


@pytest.mark.slow
def test_each_run_of_a_population_gets_its_own_wandb_run(tmp_path, wandb):
    for run in train("bc", out=tmp_path, wandb_project="my-team/test", tensorboard=True, **FLAGS):
        [log] = run.glob(f"wandb/offline-run-*/run-{run.name}-*.wandb")
        assert b"actor_loss" in log.read_bytes()
        assert read_event_scalars(run) == read_csv_scalars(run)


@pytest.mark.slow
@pytest.mark.parametrize("project", ["a/b/c", "what?", "team/", "/project", "p" * 129])
def test_invalid_wandb_project_raises_user_error(tmp_path, wandb, project):
    with pytest.raises(UserError, match="PROJECT or TEAM/PROJECT"):
        train("bc", out=tmp_path, wandb_project=project, **FLAGS)


@pytest.mark.slow
def test_wandb_id_is_reused_until_wandb_rejects_it(tmp_path, wandb, monkeypatch):
    used_ids, errors_by_id = [], {}

    def init_fake_run(id, entity, project, **_):
        assert (entity, project) == ("team", "p")
        if id in errors_by_id:
            raise errors_by_id[id]
        used_ids.append(id)
        return MagicMock()

    def train_halfway():
        [run] = train(
            "bc", out=tmp_path, wandb_project="team/p", **FLAGS | {"seed": 0, "checkpoint_every": 2}
        )
        RunDirectory(run).truncate_to_step(2)
        return run

    monkeypatch.setattr(wandb, "init", init_fake_run)
    shutil.rmtree(train_halfway())
    train_halfway()
    train_halfway()
    assert used_ids[0] != used_ids[1] == used_ids[2]

    errors_by_id[used_ids[2]] = wandb.errors.AuthenticationError("bad key")
    with pytest.raises(UserError, match="bad key"):
        train_halfway()
    errors_by_id[used_ids[2]] = wandb.errors.CommError("was previously created and deleted; try a new run id")
    train_halfway()
    train_halfway()
    assert used_ids[2] != used_ids[3] == used_ids[4]


def read_event_scalars(run):
    """Return the (step, value) pairs of each tag, including any that TensorBoard would purge."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def read_csv_scalars(run):
    rows = RunDirectory(run).read_metrics()
    return {
        name: points
        for name in rows[0].keys() - {"step"}
        if (points := [(int(row["step"]), float(np.float32(row[name]))) for row in rows if row[name]])
    }


def test_tensorboard_mirrors_metrics_of_each_run_across_resuming(tmp_path):
    pytest.importorskip("tensorboard")
    flags = FLAGS | {"env": "", "eval_every": 2, "eval_episodes": 1, "out": tmp_path}
    runs = train("bc", **flags)
    for step in (2, 2, 4):  # The first start has no event file, and the last repeats only the evaluation.
        for directory in map(RunDirectory, runs):
            directory.truncate_to_step(step)
            directory.write_metadata(directory.read_metadata() | {"status": "running"})
        assert train("bc", tensorboard=True, **flags) == runs
        scalars = list(map(read_event_scalars, runs))
        assert scalars == list(map(read_csv_scalars, runs))
        assert (
            [step for step, _ in scalars[0]["return"]]
            == [step for step, _ in scalars[0]["actor_loss"]]
            == [2, 4]
        )
        assert scalars[0]["actor_loss"] != scalars[1]["actor_loss"]


def test_tensorboard_without_the_extra_raises_user_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UserError, match=r"pip install '\.\[tensorboard\]'"):
        train("bc", out=tmp_path, tensorboard=True, **FLAGS)


def test_wandb_is_required_only_if_a_project_is_set(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert len(train("bc", out=tmp_path / "plain", **FLAGS)) == 2
    with pytest.raises(UserError, match=r"pip install '\.\[wandb\]'"):
        train("bc", out=tmp_path / "logged", wandb_project="test", **FLAGS)
