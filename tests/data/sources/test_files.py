import io
import pickle
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import torch
from dataset_helpers import (
    NEXT,
    append_final_observation,
    assert_same_dataset,
    drop_keys,
    get_load_error,
    label_episodes,
    make_pendulum_arrays,
    save_arrays,
    split_episodes,
    take_rows,
)

from antiexplore.data.loading import load_dataset

STEP_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts")


@pytest.fixture
def pendulum():
    return make_pendulum_arrays(has_terminal=True)


def run_conversion_code(path):
    """Run the line of Python that the error for a pickle shows."""
    exec(get_load_error(path).splitlines()[1], {})


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_directory_with_a_file_per_episode_loads(pendulum, tmp_path, suffix):
    for index, episode in enumerate(split_episodes(pendulum), 8):  # 10 sorts before 8 as text
        arrays = drop_keys(episode, NEXT, "timeouts") | {"observations": append_final_observation(episode)}
        infos = {"infos": np.array([{}])} if suffix == ".npz" else {}
        save_arrays(tmp_path / f"episode_{index}{suffix}", arrays | infos)
    (tmp_path / "README.txt").write_text("Four episodes.")
    assert_same_dataset(tmp_path, pendulum)


@pytest.mark.parametrize("dropped", ["", NEXT])
@pytest.mark.parametrize("add_labels", [dict, label_episodes])
def test_end_of_shard_does_not_end_episode(pendulum, tmp_path, dropped, add_labels):
    arrays = drop_keys(pendulum, dropped)
    for start in range(0, 720, 150):
        save_arrays(tmp_path / f"part_{start}.npz", take_rows(add_labels(arrays), np.s_[start : start + 150]))
    assert_same_dataset(tmp_path, arrays)


def test_files_that_each_number_episodes_from_zero_are_not_merged(pendulum, tmp_path):
    for index, rows in enumerate([np.s_[:320], np.s_[320:]]):
        arrays = label_episodes(take_rows(pendulum, rows))
        save_arrays(tmp_path / f"part_{index}.npz", drop_keys(arrays, "timeouts"))
    assert_same_dataset(tmp_path, pendulum)


def test_directory_with_a_file_per_key_loads(pendulum, tmp_path):
    for key, values in drop_keys(pendulum, NEXT).items():
        np.save(tmp_path / key, values)
    assert_same_dataset(tmp_path, drop_keys(pendulum, NEXT))


def test_directory_with_several_formats_raises(pendulum, tmp_path):
    save_arrays(tmp_path / "episode.npz", pendulum)
    (tmp_path / "summary.csv").touch()
    assert "contains .csv and .npz files" in get_load_error(tmp_path)


@pytest.mark.parametrize("name", ["", "notes.md", "videos/0.mp4"])
def test_unknown_directory_is_not_called_a_minari_dataset(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert get_load_error(tmp_path).startswith(f"{tmp_path} contains no dataset")


@pytest.mark.parametrize(
    ("name", "expected"), [("data.xml", "is not .csv, .tsv"), ("data.xlsx", "is a workbook")]
)
def test_unsupported_file_type_raises(tmp_path, name, expected):
    (tmp_path / name).write_text("a,b\n")
    assert expected in get_load_error(tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([3.5], "A float is not a dataset"),
        (["missing.npz"], "There is no file"),
        (["hoper-medium-v2"], "Did you mean 'hopper-medium-v2'"),
        ([{}, "", "d4rl"], "D4RL"),
    ],
)
def test_invalid_source_raises(arguments, expected):
    assert expected in get_load_error(*arguments)


def test_pickle_error_shows_working_conversion(pendulum, tmp_path):
    (path := tmp_path / "it's.pkl").write_bytes(pickle.dumps(pendulum))
    run_conversion_code(path)
    assert_same_dataset(path.with_suffix(".npz"), pendulum)


def test_torch_file_error_shows_working_conversion(pendulum, tmp_path):
    torch.save({key: torch.tensor(values) for key, values in pendulum.items()}, tmp_path / "tensors.pt")
    run_conversion_code(tmp_path / "tensors.pt")
    assert_same_dataset(tmp_path / "tensors.npz", pendulum)


@pytest.mark.parametrize("by_key", [True, False])
def test_pickled_npz_error_shows_working_conversion(pendulum, tmp_path, by_key):
    episodes = split_episodes(pendulum)
    lists = (
        {key: [episode[key] for episode in episodes] for key in pendulum}
        if by_key
        else {"episodes": episodes}
    )
    run_conversion_code(
        save_arrays(tmp_path / "data.npz", {key: np.array(x, object) for key, x in lists.items()})
    )
    assert_same_dataset(tmp_path / "data-plain.npz", pendulum)


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_truncated_file_raises(arrays, tmp_path, name, share):
    path = save_arrays(tmp_path / name, arrays)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"{path} is truncated or damaged" in get_load_error(path)


def test_damaged_archive_member_raises(arrays, tmp_path):
    path = save_arrays(tmp_path / "data.npz", arrays)
    path.write_bytes(path.read_bytes().replace(b"descr", b"?????"))
    assert f"{path} is truncated or damaged" in get_load_error(path)


def test_open_npz_file_loads(arrays, tmp_path):
    with np.load(save_arrays(tmp_path / "data.npz", arrays)) as file:
        assert_same_dataset(file, arrays)


@pytest.mark.parametrize(
    ("key", "count", "expected"), [("rewards", 12, "not numbers"), ("action_low", 1, "one number")]
)
def test_pickled_array_is_never_unpickled(arrays, tmp_path, key, count, expected):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    assert expected in get_load_error(save_arrays(tmp_path / "data.npz", arrays | {key: [Payload()] * count}))
    assert not (tmp_path / "ran").exists()


def test_newer_file_format_raises(arrays, tmp_path):
    with h5py.File(save_arrays(tmp_path / "data.hdf5", arrays), "a") as file:
        file.attrs["antiexplore"] = '{"format": 3}'
    assert "Upgrade antiexplore" in get_load_error(tmp_path / "data.hdf5")


def declare_arrays(path, arrays, shapes, dtype):
    """Save `arrays`, and declare further arrays of `shapes` without writing their values."""
    save_arrays(path, drop_keys(arrays, NEXT, *shapes))
    for key, shape in shapes.items():
        if path.suffix == ".npz":
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": dtype, "fortran_order": False, "shape": shape}
            )
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(f"{key}.npy", header.getvalue())
        else:
            with h5py.File(path, "a") as file:
                file.create_dataset(key, shape, dtype, chunks=True)
    return path


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize(
    ("shapes", "dtype", "expected"),
    [
        (dict.fromkeys(STEP_KEYS, (10**12, 1)), "<f4", "1,000,000,000,000 rows need"),
        (dict.fromkeys(STEP_KEYS, (10**7, 10**7)), "<f4", "GB of memory"),
        ({"observations": (12, 10**12)}, "<f4", "GB of memory"),
        ({"observations": (13, 10**12)}, "<f4", "GB of memory"),
        ({"observations": (12, 10**7, 10**7)}, "|u1", ""),
        ({"observations": (10**11, 84, 84)}, "|u1", ""),
        ({"actions": (12, 10**12)}, "<f4", "GB of memory"),
        ({"terminals": (12, 10**12)}, "<f4", "values in each row"),
        ({"action_low": (10**12,)}, "<f4", "must be one number"),
    ],
)
def test_huge_declared_shape_raises_before_allocation(arrays, tmp_path, name, shapes, dtype, expected):
    path = declare_arrays(tmp_path / name, arrays, shapes, dtype)
    tracemalloc.start()
    message = get_load_error(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert expected in message
    assert peak < 10**7


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize("key", ["episode_lengths", "episode", "next_frames", "action_type"])
@pytest.mark.parametrize("shape", [(10**12,), (12, 10**12)])
def test_huge_optional_array_is_not_read(arrays, tmp_path, name, key, shape):
    assert len(load_dataset(declare_arrays(tmp_path / name, arrays, {key: shape}, "<i8")).transitions) == 10


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize("key", ["observations", "next_frames", "action_low"])
def test_huge_array_in_episode_group_raises(arrays, tmp_path, name, key):
    episode = {f"episode_0/{name}": values for name, values in drop_keys(arrays, NEXT).items()}
    path = declare_arrays(tmp_path / name, episode, {f"episode_0/{key}": (12, 10**12)}, "<f4")
    assert "GB of memory" in get_load_error(path)
