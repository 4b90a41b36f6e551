import json

import h5py
import numpy as np
import pytest
from table_helpers import make_table

from antiexplore.cli.main import main
from antiexplore.policy import Policy
from antiexplore.policy.graph import build_mlp_graph


@pytest.fixture(autouse=True)
def isolate_caches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("ANTIEXPLORE_D4RL_MIRROR", (tmp_path / "mirror").as_uri())


@pytest.fixture
def run_data(capsys):
    """Return a function that runs `antiexplore data`, and returns its standard output."""

    def run_command(arguments):
        main(["data", *arguments.split()])
        return capsys.readouterr().out

    return run_command


def test_info_reports_counts_and_an_unflagged_reset(run_data, tmp_path):
    positions = np.arange(400.0) % 300
    flags = {"dones": np.arange(400) == 99, "timeouts": np.arange(400) == 399}
    np.savez("$a_$.npz", obs=positions, actions=np.sin(positions), rewards=np.ones(400), **flags)
    summary = json.loads(run_data("info $a_$.npz --json --plot plots/walk.png"))
    expected = {"transitions": 399, "episodes": 2, "terminals": 1, "reward_sum": 399, "mean_return": 200}
    expected |= {"state_dim": 1, "action_dim": 1, "first_jump_rows": [299], "simulator": None}
    assert {key: summary[key] for key in expected} == expected
    assert (tmp_path / "plots/walk.png").read_bytes().startswith(b"\x89PNG")
    assert "min 100.0  25% 150.0  median 200.0" in run_data("info $a_$.npz")


def test_info_reports_the_column_mapping_of_a_table(run_data):
    make_table().assign(operator="Kim", obs_2=np.linspace(-8, 8, 87)).to_csv("steps.csv", index=False)
    summary = json.loads(run_data("info steps.csv --json"))
    assert (summary["layout"], summary["keys_ignored"]) == ("a table of steps", ["operator"])
    assert summary["keys_used"]["observations"] == ["obs_0", "obs_1", "obs_2"]
    assert summary["episodes_end_by"] == ["terminated", "episode"]
    assert summary["ranges"]["obs_2"] == [-8, 8]
    assert "obs_2   -8 to 8" in run_data("info steps.csv")


def test_info_reports_no_return_for_shuffled_transitions(run_data):
    table = make_table([200] * 4, (), with_next=True).sample(frac=1, random_state=0)
    table.drop(columns=["episode", "step"]).to_csv("steps.csv", index=False)
    summary = json.loads(run_data("info steps.csv --json --plot shuffled.png"))
    assert (summary["transitions"], summary["episodes"], summary["mean_return"]) == (800, None, None)


def test_info_can_skip_statistical_tests(run_data):
    table = make_table([200] * 4, ()).sort_values("step", kind="stable")
    table.drop(columns=["episode", "step"]).to_csv("interleaved.csv", index=False)
    with pytest.raises(SystemExit, match="skip_statistical_tests"):
        run_data("info interleaved.csv")
    assert json.loads(run_data("info interleaved.csv --json --skip_statistical_tests"))["transitions"] == 799


def test_collected_data_replays_exactly_only_in_its_simulator(run_data, tmp_path):
    bounds = np.ones(3, np.float32)
    policy = Policy(build_mlp_graph([np.zeros((11, 6))], [np.zeros(6)]), (-bounds, bounds))
    policy.save(tmp_path / "policy.safetensors")
    assert "300 steps" in run_data("collect --policy . --env hopper-medium-v2 --steps 3e2 --out hop.hdf5")
    assert json.loads(run_data("replay hop.hdf5 --json"))["max_error"] < 1e-4
    gymnasium_errors = json.loads(run_data("replay hop.hdf5 --env Hopper-v5 --steps 50 --json"))
    assert gymnasium_errors["steps"] == 50
    assert gymnasium_errors["median_error"] > 1e-3


def test_list_shows_a_downloaded_dataset_as_local(run_data, tmp_path):
    assert run_data("list maze2d-umaze-v1").split()[-1] == "no"
    (tmp_path / "mirror").mkdir()
    with h5py.File("mirror/maze2d-umaze-sparse-v1.hdf5", "w") as file:
        file["observations"] = np.zeros((2, 4))
    assert run_data("download maze2d-umaze-v1").strip() == str(tmp_path / "d4rl/maze2d-umaze-sparse-v1.hdf5")
    assert run_data("list maze2d-umaze-v1").split()[-1] == "yes"


def test_list_shows_simulator_fidelity(run_data):
    assert "approximate" in run_data("list door-human")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info pendulm", "Did you mean 'pendulum'"),
        ("info steps.npz --plot steps.npz", "image format"),
        ("replay steps.npz", "no environment"),
        ("replay steps.npz --env Pendulum-v1", "MuJoCo environment"),
        ("list nothing", "No dataset name contains"),
    ],
)
def test_user_error_exits_with_a_message(run_data, arguments, message):
    np.savez("steps.npz", obs=np.zeros((3, 3)), actions=np.zeros(3), rewards=np.zeros(3), dones=np.zeros(3))
    with pytest.raises(SystemExit, match=message):
        run_data(arguments)
