import hashlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from urllib.parse import unquote, urlsplit

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from antiexplore.data.collection.collectors import create_collector
from antiexplore.data.loading import load_dataset
from antiexplore.data.sources.minari import get_minari_directory, write_minari_dataset
from antiexplore.envs.lookup import create_env_factory, register_robotics
from antiexplore.envs.rollouts import collect_transitions_serially
from antiexplore.training.train import train
from antiexplore.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None")
ID = "lab/walk-v0"


def write_dataset(env, **options):
    """Store two episodes of five random steps with minari, and return them."""
    episodes = []
    env.action_space.seed(0)
    for seed in range(2):
        observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
        for _ in range(5):
            actions.append(env.action_space.sample())
            observation, reward, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(float(reward))
        stacked = np.array(observations)
        if isinstance(observation, dict):
            stacked = {key: np.array([item[key] for item in observations]) for key in observation}
        flags = {"terminations": [False] * 4 + [seed == 0], "truncations": [False] * 5}
        episodes.append(
            EpisodeBuffer(observations=stacked, actions=np.array(actions), rewards=rewards, **flags)
        )
    minari.create_dataset_from_buffers(ID, episodes, env, **options)
    return episodes


def edit_metadata(edit):
    path = get_minari_directory(ID) / "data/metadata.json"
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_episodes_become_transitions(storage):
    episodes = write_dataset(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=50), data_format=storage)
    dataset = load_dataset(ID)
    transitions = dataset.transitions
    assert np.array_equal(transitions.states[5:], episodes[1].observations[:-1])
    assert np.array_equal(transitions.next_states[:5], episodes[0].observations[1:])
    assert np.array_equal(transitions.actions[:5], episodes[0].actions / 2)
    assert np.flatnonzero(transitions.terminals).tolist() == [4]
    assert dataset.episode_returns == pytest.approx([sum(episode.rewards) for episode in episodes])
    assert (dataset.name, dataset.preset, dataset.simulator.normalize_return(0)) == (ID, None, None)
    assert (dataset.simulator.step_limit, dataset.simulator.make().unwrapped.g) == (50, 3.0)
    assert load_dataset(ID, "gymnasium:Pendulum-v1").simulator == dataset.simulator
    for path in (
        get_minari_directory(ID),
        get_minari_directory(ID) / "data",
        *get_minari_directory(ID).glob("data/*.hdf5"),
    ):
        assert load_dataset(str(path), "none").digest == dataset.digest


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_dict_observations_are_flattened_like_the_evaluation_env(storage):
    register_robotics()
    corridor = [[1, 1, 1, 1], [1, "r", "g", 1], [1, 1, 1, 1]]
    evaluation = gymnasium.make("PointMaze_UMaze-v3", maze_map=corridor)
    write_dataset(
        evaluation, data_format=storage, eval_env=evaluation, ref_min_score=10.0, ref_max_score=30.0
    )
    edit_metadata(lambda metadata: metadata.update(env_spec=gymnasium.spec("PointMaze_UMaze-v3").to_json()))
    dataset = load_dataset(ID)
    assert dataset.simulator.normalize_return(15) == 25
    with dataset.simulator.make() as env:
        assert env.reset(seed=0)[0] == pytest.approx(dataset.transitions.states[0], abs=1e-6)
        assert "success" in env.step(np.zeros(2))[4]
        assert dataset.layout == env.layout


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_gymnasium_wrappers_are_restored():
    rescaled = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), 0.0, 10.0)
    write_dataset(gymnasium.wrappers.RecordEpisodeStatistics(rescaled))
    assert [wrapper["name"] for wrapper in load_dataset(ID).simulator.describe()["wrappers"]] == [
        "RescaleAction"
    ]
    assert load_dataset(ID).simulator.make().action_high == 10


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_custom_wrapper_raises():
    write_dataset(gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), 0.0, 10.0))
    edit_metadata(lambda data: data.update(env_spec=data["env_spec"].replace("RescaleAction", "Mine")))
    with pytest.raises(UserError, match="wrapper 'Mine'"):
        load_dataset(ID)


def test_entry_point_in_metadata_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "untrusted_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    write_dataset(gymnasium.make("Pendulum-v1"))
    module = "gymnasium.envs.classic_control.pendulum"
    edit_metadata(lambda data: data.update(env_spec=data["env_spec"].replace(module, "untrusted_module")))
    assert load_dataset(ID).simulator.name == "Pendulum-v1"
    edit_metadata(lambda metadata: metadata.pop("action_space"))
    with pytest.raises(UserError, match="does not record its spaces"):
        load_dataset(ID)
    assert "untrusted_module" not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize(("requirement", "margin"), [("mujoco==3.2.3", 0.0005), ("mujoco>=3.2.3", 0.001)])
def test_recorded_physics_propagates_to_runs_and_collected_datasets(tmp_path, requirement, margin):
    write_dataset(gymnasium.make("Hopper-v5"), requirements=[requirement, "gymnasium>=1.0.0"])
    simulator = load_dataset(ID).simulator
    assert set(simulator.make().unwrapped.model.geom_margin) == {margin}
    assert ("physics" in simulator.describe()) == (margin == 0.0005)
    [run] = train("bc", dataset=ID, out=tmp_path, steps=1, hidden_dim=8, eval_episodes=1, device="cpu")
    collector = create_collector(str(run))  # `evaluate` restores the environment in the same way
    assert collector.simulator == simulator
    for out in ("lab/again-v0", str(tmp_path / "again.hdf5")):
        collector.collect_dataset(out, steps=10, seed=0)
        assert load_dataset(out).simulator.describe() == simulator.describe()


def test_missing_final_observation_error_names_the_episode():
    write_dataset(gymnasium.make("Pendulum-v1"))
    with h5py.File(get_minari_directory(ID) / "data/main_data.hdf5", "a") as file:
        file["episode_1/observations"] = file.pop("episode_1/observations")[:-1]
    with pytest.raises(UserError, match="episode 1 has 5 'observations', not 6"):
        load_dataset(ID)


def test_interrupted_write_leaves_no_dataset(monkeypatch):
    factory = create_env_factory("Pendulum-v1")
    arrays = collect_transitions_serially(factory, lambda *_: np.zeros(1), 5, seed=0)
    store = os.environ["MINARI_DATASETS_PATH"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("minari.dataset._storages.hdf5_storage.HDF5Storage.update_episodes", lambda *_: 1 / 0)
        write_minari_dataset(ID, arrays, factory)
    assert os.environ["MINARI_DATASETS_PATH"] == store
    assert not list(get_minari_directory("").iterdir())
    write_minari_dataset(ID, arrays, factory)
    assert list(minari.list_local_datasets()) == [ID]
    assert minari.namespace.list_local_namespaces() == ["lab"]
    assert minari.load_dataset(ID).total_steps == 5


# Makes flock fail for the files under any directory named "lockless".
FLOCK_SOURCE = """
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int flock(int file, int operation) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/lockless/")) return 0;
    errno = ENOLCK;
    return -1;
}
"""
ROUND_TRIP_SCRIPT = """
import h5py, numpy as np, pytest
from antiexplore.data.sources.minari import get_minari_directory, read_minari_dataset, write_minari_dataset
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.rollouts import collect_transitions_serially

factory, directory = create_env_factory("Pendulum-v1"), get_minari_directory("lab/walk-v0")
arrays = collect_transitions_serially(factory, lambda *_: np.zeros(1), 5, 0)
write_minari_dataset("lab/walk-v0", arrays, factory)
with pytest.raises(OSError, match="unable to lock"):
    h5py.File(directory / "data/main_data.hdf5")
assert len(read_minari_dataset(directory).arrays["rewards"]) == 5
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_store_without_file_locks_is_written_and_read(tmp_path):
    library = tmp_path / "flock.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=FLOCK_SOURCE, text=True, check=True
    )
    variables = {
        "LD_PRELOAD": str(library),
        "MINARI_DATASETS_PATH": str(tmp_path / "lockless"),
        "HDF5_USE_FILE_LOCKING": "",
    }
    subprocess.run([sys.executable, "-c", ROUND_TRIP_SCRIPT], env=os.environ | variables, check=True)


@pytest.fixture
def remote_store(serve, tmp_path, monkeypatch):
    """Serve a dataset from a mock of the remote store. A file whose value is a status code fails with it."""
    write_dataset(gymnasium.make("Pendulum-v1"))
    digest = load_dataset(ID).digest
    remote = get_minari_directory("lab").rename(tmp_path / "remote")
    files = {path.relative_to(remote).as_posix(): path.read_bytes() for path in remote.glob("*/data/*")}
    tree = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in files.items()]
    commit = "0" * 40

    def handle_request(request):
        route = unquote(urlsplit(request.path).path)
        if "/tree/" in route:
            return request.reply(json.dumps(tree).encode())
        if route.startswith("/api/"):
            return request.reply(json.dumps({"id": "farama-minari/lab", "sha": commit}).encode())
        body = files[route.partition(f"{commit}/")[2]]
        if isinstance(body, int):
            return request.reply(status=body)
        return request.reply(body, **{"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit})

    address = serve(handle_request)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # huggingface_hub reads these from environment variables, which are meant for the real store.
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 60,
        "HF_HUB_DOWNLOAD_TIMEOUT": 60,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return files, digest


def test_failed_download_leaves_nothing_and_can_be_repeated(remote_store):
    files, digest = remote_store
    hdf5_name = "walk-v0/data/main_data.hdf5"
    content, files[hdf5_name] = files[hdf5_name], 403
    with pytest.raises(
        UserError, match=f"put the dataset's directory at {get_minari_directory(ID)}"
    ) as error:
        load_dataset(ID)
    assert "403 Forbidden" in "".join(traceback.format_exception(error.value))
    assert not list(get_minari_directory("").rglob("*.json"))
    files[hdf5_name] = content
    assert load_dataset(ID).digest == digest


def test_unknown_remote_id_raises(remote_store):
    with pytest.raises(UserError, match="no file or dataset lab/run-v0"):
        load_dataset("lab/run-v0")
