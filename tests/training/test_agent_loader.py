"""`load_agent` against what training logged."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from released import golden
from support import ROOT, read_metric_rows, read_run_metadata

import antiexplore
from antiexplore import load_agent, load_dataset
from antiexplore.cli.main import main
from antiexplore.policy import unscale_action
from antiexplore.storage.transition_log import TransitionLog
from antiexplore.utils.errors import UserError
from antiexplore.utils.seeding import Stream, derive_seed

DATA_DEPENDENT_SOURCE = """
from pathlib import Path
from antiexplore.algorithms import sac_rnd

Path("executed").touch()

class Mine(sac_rnd.SacRnd):
    def __init__(self, config, data, runs):
        super().__init__(config, data, runs)
        self.weight = float(data.actions.std())

    def bonus(self, state, action):
        return self.weight * super().bonus(state, action)
"""


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def make_arrays(kind="continuous"):
    """The golden runs' data, with actions that are far from [-1, 1] or are not counted from 0."""
    arrays = golden.make_dataset(kind)
    return arrays | {"actions": 3 * arrays["actions"] + 5}


def train_case(case, algorithm=None, out="runs", **overrides):
    """Return the directory of a population's second run, and its dataset."""
    flags = golden.SHARED_FLAGS | golden.CASES[case] | {"steps": 6, "seed": [2, 3], "out": out} | overrides
    if dataset := flags.get("dataset"):
        dataset = flags["dataset"] = load_dataset(make_arrays(dataset), flags.pop("env"))
    return antiexplore.train(algorithm or golden.get_algorithm(case), **flags)[-1], dataset


def draw_logged_rows(run, limit):
    """Return the random integers behind the batch of the `_data` columns in metrics.csv."""
    config = read_run_metadata(run)["config"]
    generator = torch.Generator().manual_seed(derive_seed(config["seed"], Stream.PROBE, 0))
    return torch.zeros(config["batch_size"], dtype=torch.long).random_(limit, generator=generator).numpy()


def get_logged_inputs(run, dataset):
    data = dataset.transitions
    rows = draw_logged_rows(run, len(data))
    if data.discrete:
        return data.get_observations(rows), dataset.choices[data.actions[rows].argmax(1)]
    return data.get_observations(rows), unscale_action(
        data.actions[rows], dataset.action_low, dataset.action_high
    )


def assert_equals_the_last_row(agent, run, observations, actions, tolerance=1e-4, **next_observations):
    row = read_metric_rows(run)[-1]
    expected = {name: float(row[name]) for name in ("q_data", "bonus_data") if name in row}
    actual = {"q_data": agent.compute_q(observations, actions).mean()}
    if "bonus_data" in row:
        actual["bonus_data"] = agent.compute_bonus(observations, actions, **next_observations).mean()
    assert actual == pytest.approx(expected, rel=tolerance, abs=1e-6)


@pytest.mark.parametrize(
    "case", ["sac_rnd", "sac_rnd/standard", "sac_rnd/images", "sac_rnd_auto", "iql", "td3_bc", "dqn_rnd"]
)
def test_offline_values_equal_the_logged_ones_with_and_without_the_dataset(case, capsys):
    run, dataset = train_case(case)
    for source in (dataset, None):
        assert_equals_the_last_row(load_agent(run, dataset=source), run, *get_logged_inputs(run, dataset))
        messages = capsys.readouterr().err
        assert ("placeholders" in messages) == (source is None)
        assert "differs" not in messages


def test_bfloat16_run_is_rounded_as_in_training():
    run, dataset = train_case("sac_rnd", precision="bfloat16", seed=3)
    agent = load_agent(run, dataset=dataset)
    assert torch.bfloat16 in {weight.dtype for weight in agent.networks.parameters()}
    assert_equals_the_last_row(agent, run, *get_logged_inputs(run, dataset), tolerance=1e-2)


@pytest.mark.parametrize("case", ["sac_rnd/online", "sac_icm"])
def test_online_values_use_the_running_statistics(case):
    run, _ = train_case(case, steps=9, buffer_size=9)
    agent, log = load_agent(run), TransitionLog.from_file(run / "experience.bin", 9, 3, 1, None)
    states, actions, _, next_states = np.split(
        log.transitions[draw_logged_rows(run, 2**62) % 9, :8], [3, 4, 5], 1
    )
    assert_equals_the_last_row(agent, run, states, 2 * actions, next_observations=next_states)
    if case == "sac_icm":
        with pytest.raises(UserError, match="Pass next_observations"):
            agent.compute_bonus(states, actions)


@pytest.mark.parametrize("release", ["6484796", "e0a6ef7"])
def test_released_run_gives_its_logged_values(release, capsys):
    with zipfile.ZipFile(ROOT / "tests" / "released" / f"{release}.zip") as archive:
        archive.extractall()
    runs = {
        read_run_metadata(run)["settings"].get("beta"): run
        for run in sorted(Path("finished").glob("sac_rnd-*"))
    }
    run = next(run for beta, run in runs.items() if beta != "auto")
    inputs = get_logged_inputs(run, load_dataset(read_run_metadata(run)["config"]["dataset"]))
    assert_equals_the_last_row(load_agent(run), run, *inputs)
    assert not {"differs", "placeholders"} & set(capsys.readouterr().err.split())


def test_reward_scale_maps_dataset_rewards_to_training_rewards():
    run, dataset = train_case("sac_n", units="standard", seed=0)
    root_mean_square = np.sqrt(np.square(dataset.transitions.rewards).mean())
    assert load_agent(run).reward_scale == pytest.approx(2 / root_mean_square)
    run, dataset = train_case("iql", reward_shift=0, seed=0)
    assert load_agent(run, dataset=dataset).reward_scale == pytest.approx(
        1000 / np.ptp(dataset.episode_returns[:-1])
    )
    assert load_agent(run).reward_scale is None


def test_own_algorithm_runs_only_if_it_is_named(capsys):
    Path("sac_rnd.py").write_text(DATA_DEPENDENT_SOURCE)  # it has the name of a shipped algorithm
    run, dataset = train_case("sac_rnd", "sac_rnd.py")
    inputs = get_logged_inputs(run, dataset)
    Path("executed").unlink()
    with pytest.raises(UserError, match=r"not shipped code(.|\n)*source"):
        load_agent(run)
    assert not Path("executed").exists()

    assert_equals_the_last_row(load_agent(run, run / "source" / "sac_rnd.py", dataset), run, *inputs)
    assert "differs" not in capsys.readouterr().err
    without_data = load_agent(run, "sac_rnd.py")
    assert without_data.compute_q(*inputs).mean() == pytest.approx(
        float(read_metric_rows(run)[-1]["q_data"]), 1e-4
    )
    with pytest.raises(UserError, match="Pass the dataset"):
        without_data.compute_bonus(*inputs)

    Path("sac_rnd.py").write_text(DATA_DEPENDENT_SOURCE.replace("self.weight *", "2 *"))
    load_agent(run, "sac_rnd.py", dataset)
    assert "differs from the code that trained" in capsys.readouterr().err
    with pytest.raises(UserError, match="does not fit"):
        load_agent(run, "sac_n", dataset)


def test_table_with_categories_takes_raw_cells_and_one_with_history_takes_states():
    rng = np.random.default_rng(0)
    rows = [
        f"{index // 10},{rng.normal():.3f},{rng.choice(['day', 'night'])},{rng.choice(['on', 'off'])},"
        f"{rng.normal():.3f}"
        for index in range(60)
    ]
    Path("log.csv").write_text("\n".join(["episode,level,shift,pump,profit", *rows]))
    description = (
        "table: log.csv\nepisode: episode\nobservations: [level, shift]\nactions: [pump]\nreward: profit\n"
        "categorical: [shift, pump]\n"
    )
    flags = {
        "steps": 2,
        "hidden_dim": 8,
        "batch_size": 8,
        "precision": "float32",
        "skip_statistical_tests": True,
    }
    for history_length in (1, 0):
        Path("log.yaml").write_text(f"{description}history_length: {history_length}")
        [run] = antiexplore.train("dqn", mode="offline", dataset="log.yaml", **flags)
        agent, data = load_agent(run), load_dataset("log.yaml", skip_statistical_tests=True).transitions
        indices = draw_logged_rows(run, len(data))
        cells = np.array([rows[index + index // 9].split(",") for index in indices])
        observations = {"level": cells[:, 1].astype(float), "shift": cells[:, 2]}
        assert_equals_the_last_row(agent, run, data.states[indices], cells[:, 3])
        if history_length:
            with pytest.raises(UserError, match="history_length"):
                agent.compute_q(observations, cells[:, 3])
    assert_equals_the_last_row(agent, run, observations, cells[:, 3])
    with pytest.raises(UserError, match="one of off, on"):
        agent.compute_q(observations, "standby")


@pytest.fixture(scope="module")
def shared_agent(tmp_path_factory):
    run, dataset = train_case("sac_n", out=tmp_path_factory.mktemp("runs"), seed=0)
    return load_agent(run, dataset=dataset)


@given(st.integers(0, 40), st.integers(0, 40))
def test_inputs_broadcast_and_batching_does_not_change_a_value(shared_agent, observation_count, action_count):
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(observation_count, 1, 3)), rng.normal(size=(action_count, 2))
    q = shared_agent.compute_q(observations, actions)
    assert q.shape == (observation_count, action_count)
    if q.size:
        critics = shared_agent.networks.critics(*shared_agent.prepare_inputs(observations[-1], actions[-1]))
        assert q[-1, -1] == pytest.approx(critics.min().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.zeros(4), np.zeros(2), "expects 3 observation values"),
        (np.zeros(3), np.zeros(3), r"shape \[..., 2\]"),
        (np.zeros(3), [0, np.nan], "must be finite"),
        (np.zeros((4, 3)), np.zeros((5, 2)), r"\[\[4\], \[5\]\] do not match"),
    ],
)
def test_invalid_input_raises(shared_agent, observations, actions, message):
    with pytest.raises(UserError, match=message):
        shared_agent.compute_q(observations, actions)


def test_what_a_run_lacks_is_named(capsys):
    run, dataset = train_case("bc")
    agent = load_agent(run, dataset=dataset)
    for compute, message in ((agent.compute_q, "no Q-function"), (agent.compute_bonus, "no bonus")):
        with pytest.raises(UserError, match=message):
            compute(np.zeros(3), np.zeros(2))
    main(["pack", "runs", "--out", "runs.zip"])
    for arguments, message in (
        ({"run": "runs"}, "holds 2 runs"),
        ({"run": f"runs.zip/{run.name}"}, "has no weights"),
        ({"run": run, "dataset": golden.make_dataset("many_actions")}, "is not the data"),
        ({"run": run, "prior": "my_module:MyScheme"}, "no conditioning scheme of your own"),
    ):
        with pytest.raises(UserError, match=message):
            load_agent(**arguments)
    (run / "run.json").write_text(json.dumps(read_run_metadata(run) | {"status": "diverged", "step": 9}))
    load_agent(run, dataset=dataset)
    assert "diverged. Loading its checkpoint at step 6" in capsys.readouterr().err
    (run / "checkpoint-6.safetensors").unlink()
    with pytest.raises(UserError, match="has no checkpoint"):
        load_agent(run)
