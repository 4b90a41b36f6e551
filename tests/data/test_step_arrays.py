"""Invalid arrays give an error with the file, the key and the first invalid row, and images become frames."""

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from dataset_helpers import NEXT, PENDULUM, collect_random_arrays, drop_keys, get_load_error, save_arrays
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from antiexplore import Policy, load_dataset, train
from antiexplore.data.collection.collectors import create_collector

MAZE = "antiexplore/PixelMaze_Distractors-v0"


def set_rows_5_and_9(value):
    def corrupt(values):
        values = values.astype(float)
        values[[5, 9]] = value
        return values

    return corrupt


def get_all_observations(dataset):
    data = dataset.transitions
    next_observations = data.next_states if data.frames is None else data.frames[data.next_states.astype(int)]
    return data.get_observations(np.arange(len(data))), next_observations.reshape(len(data), -1)


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize(
    ("key", "corrupt", "expected"),
    [
        ("observations", set_rows_5_and_9(np.nan), "'observations' is NaN at row 5"),
        (NEXT, set_rows_5_and_9(-np.inf), "'next_observations' is infinite"),
        ("actions", set_rows_5_and_9(np.nan), "'actions' is NaN at row 5"),
        ("rewards", set_rows_5_and_9(1e60), "too large for float32, at row 5"),
        ("terminals", set_rows_5_and_9(0.99), "'terminals' is 0.99 at row 5"),
        ("timeouts", set_rows_5_and_9(np.nan), "'timeouts' is nan at row 5"),
        ("actions", set_rows_5_and_9(57), "'actions' is 57 at row 5, far outside [-2, 2]"),
        ("actions", lambda values: values[:10], "'actions' has 10 rows but 'rewards' has 12, so row 10"),
        ("rewards", lambda values: values[:0], "'rewards' has no rows"),
        ("rewards", lambda values: np.ones((12, 4)), "'rewards' has 4 values in each row"),
        ("rewards", lambda values: values.astype("S"), "not numbers"),
        ("rewards", lambda values: 1.0, "not numbers"),
        ("observations", lambda values: np.zeros((12, 3, 64, 64), np.uint8), "holds images of the shape"),
        ("observations", lambda values: values[:, :0], "rows are empty"),
        (NEXT, lambda values: values[:, :2], "other columns than 'observations'"),
        ("actions", lambda values: np.zeros((12, 2)), "has 2 values in a row, but Pendulum-v1 has 1"),
    ],
)
def test_invalid_array_error_names_file_key_and_row(arrays, tmp_path, name, key, corrupt, expected):
    message = get_load_error(save_arrays(tmp_path / name, arrays | {key: corrupt(arrays[key])}), PENDULUM)
    assert message.startswith(str(tmp_path / name))
    assert expected in message


def test_two_aliases_of_one_key_raise(arrays):
    arrays["obs"] = arrays["states"] = arrays.pop("observations")
    assert "both 'obs' and 'states'" in get_load_error(arrays)


def test_ragged_rows_raise(arrays):
    assert "rows of different sizes" in get_load_error(arrays | {"actions": [[0.0]] * 11 + [[0.0, 0.0]]})


def test_empty_group_raises(arrays):
    assert "'observations' is an empty group" in get_load_error(arrays | {"observations": {}})


@given(st.sampled_from([(6, 6), (4, 5, 5), (5, 5, 3), (2, 5, 5, 3)]), st.integers(0, 99), st.booleans())
def test_images_are_restored_exactly_and_each_frame_is_stored_once(shape, seed, as_episodes):
    rng, is_stack = np.random.default_rng(seed), shape[0] < 5
    frames = rng.integers(1, 256, (7, *shape[is_stack:]), "B")
    indices = rng.integers(7, size=(21, *shape[:is_stack]))
    images, rewards = frames[indices], rng.random(20)
    episode = {
        "obs": images,
        "actions": rng.integers(3, size=20),
        "rewards": rewards,
        "done": np.arange(20) == 19,
    }
    dataset = load_dataset([episode] if as_episodes else episode)
    np.testing.assert_array_equal(
        get_all_observations(dataset), np.reshape([images[:-1], images[1:]], (2, 20, -1))
    )
    assert len(dataset.transitions.frames) == 1 + len(np.unique(indices))  # with the all-zero frame
    assert dataset.episode_returns == pytest.approx([rewards.sum()])


@pytest.mark.parametrize("shape", [(16, 16), (3, 16, 16)])
def test_integer_pixels_saved_as_floats_are_images(arrays, shape):
    arrays, pixels = (
        drop_keys(arrays, NEXT),
        np.random.default_rng(0).integers(256, size=(12, *shape), dtype="B"),
    )
    assert len({load_dataset(arrays | {"observations": x}).digest for x in (pixels, np.float32(pixels))}) == 1


@pytest.mark.parametrize(
    ("shape", "low", "high", "dtype"),
    [((20, 16), -3, 3, float), ((20, 16), 0, 1, float), ((20, 16), 0, 999, int), ((2, 20, 16), -3, 3, float)],
)
def test_window_of_readings_is_a_vector(arrays, shape, low, high, dtype):
    windows = np.random.default_rng(0).uniform(low, high, (13, *shape)).astype(dtype)
    dataset = load_dataset(arrays | {"observations": windows[:-1], NEXT: windows[1:]})
    assert (dataset.transitions.image, dataset.layout.parts) == (None, (((), shape),))
    assert np.array_equal(dataset.transitions.states, np.float32(windows[:-1]).reshape(12, -1))
    assert "flattened into a vector" in dataset.load_report.warnings[0]


def test_window_among_other_observations_is_a_vector(arrays):
    observations = {"window": np.full((12, 20, 16), 0.5), "position": arrays["observations"]}
    assert load_dataset(drop_keys(arrays, NEXT) | {"observations": observations}).transitions.state_dim == 323


def test_pixels_in_unit_range_raise_with_the_conversion(arrays):
    assert "Multiply them by 255" in get_load_error(
        drop_keys(arrays, NEXT) | {"observations": np.full((12, 3, 64, 64), 0.5)}
    )


def test_observations_must_match_environments_images():
    arrays = drop_keys(collect_random_arrays("CartPole-v1", 50), NEXT)
    assert "holds vectors, but" in get_load_error(arrays, MAZE)
    message = get_load_error(arrays | {"observations": np.zeros((50, 12, 12, 3), "B")}, MAZE)
    assert "shape (12, 12, 3), but" in message
    assert "(11, 11, 3)" in message


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", MAZE, "MiniGrid-Empty-5x5-v0"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_discrete_dataset_written_by_minari_loads_and_trains(env_id, tmp_path):
    if is_minigrid := "MiniGrid" in env_id:
        pytest.importorskip("minigrid")
    env, actions = gymnasium.make(env_id), np.arange(6) % 2
    observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
    space, stored = env.observation_space, np.array(observations)
    if is_minigrid:  # Minari cannot store a MissionSpace, so its own datasets use Text
        space = gymnasium.spaces.Dict(dict(space) | {"mission": gymnasium.spaces.Text(99)})
        stored = {key: np.array([x[key] for x in observations]) for key in ("image", "direction")}
        stored["mission"] = [observation["mission"] for observation in observations]
    flags = {"terminations": [False] * 6, "truncations": [False] * 5 + [True]}
    episode = EpisodeBuffer(observations=stored, actions=actions, rewards=[1.0] * 6, **flags)
    minari.create_dataset_from_buffers("lab/own-v0", [episode], env, observation_space=space)
    dataset = load_dataset("lab/own-v0")
    expected = (stored["image"] if is_minigrid else stored).reshape(7, -1)
    np.testing.assert_array_equal(get_all_observations(dataset), [expected[:-1], expected[1:]])
    assert dataset.transitions.actions.argmax(1).tolist() == actions.tolist()
    options = {"steps": 5, "hidden_dim": 8, "batch_size": 8, "eval_episodes": 1, "out": tmp_path}
    [directory] = train("bc", dataset="lab/own-v0", **options)
    assert env.action_space.contains(Policy.load(directory)(observations[0]))


@pytest.fixture
def maze_file(tmp_path):
    return create_collector("random", "antiexplore/PixelMaze-v0").collect_dataset(
        str(tmp_path / "maze.hdf5"), 300, 0
    )


def test_collected_images_are_equal_in_hdf5_and_minari(maze_file):
    collector = create_collector("random", "antiexplore/PixelMaze-v0")
    collector.collect_dataset("lab/maze-v0", 300, 0)
    observations = get_all_observations(load_dataset(maze_file))
    np.testing.assert_array_equal(observations, get_all_observations(load_dataset("lab/maze-v0")))
    with collector.simulator.make() as env:
        assert (observations[0][::50] == env.reset()[0]).all()


def test_collected_file_stores_each_frame_once(maze_file):
    with h5py.File(maze_file) as file:
        assert len(np.unique(file["frames"], axis=0)) == len(file["frames"]) < 50


def test_frame_index_out_of_range_raises(maze_file):
    with h5py.File(maze_file, "a") as file:
        file["observations"][3] = 10**6
    assert "refers to frames that it does not hold" in get_load_error(maze_file)
