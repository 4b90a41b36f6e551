"""`select` and `fit`, on a task where a point is rewarded for moving to the origin."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from support import make_homing_dataset, read_run_metadata

from antiexplore import Policy, fit, load_dataset, score_table, select, train
from antiexplore.cli.main import main
from antiexplore.evaluation.ope import OffPolicyEvaluator
from antiexplore.policy.graph import build_mlp_graph
from antiexplore.reporting.filters import Selection
from antiexplore.utils.errors import UserError

GAINS = [-2, -0.4, 0, 0.5]  # from the best policy to the worst


def make_linear_policy(gain):
    """Return the policy tanh(gain * state)."""
    weights = np.float32(np.hstack([gain * np.eye(2), np.zeros((2, 2))]))
    return Policy(build_mlp_graph([weights], [np.zeros(4, np.float32)]), (-np.ones(2, "f"), np.ones(2, "f")))


def assert_exports_policy(source, expected_path, tmp_path):
    main(["export", str(source), "--out", str(tmp_path / "model.onnx")])
    states = np.float32([[1, -0.5]])
    [actions] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"observation": states})
    assert actions == pytest.approx(Policy.load(expected_path)(states), abs=1e-5)


@pytest.fixture(autouse=True)
def shorten_model_training(set_ope_updates):
    set_ope_updates(5)


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    """A dataset of uniform random actions."""
    path, rng = tmp_path_factory.mktemp("dataset") / "random.npz", np.random.default_rng(1)
    np.savez(path, **make_homing_dataset(lambda states: rng.uniform(-1, 1, states.shape)))
    return path


@pytest.fixture(scope="module")
def template_runs(dataset_path):
    """Four runs whose policies are replaced by linear ones with `GAINS`, in the order of their seeds."""
    out = dataset_path.parent / "runs"
    runs = train("bc", dataset=dataset_path, steps=2, hidden_dim=8, seed=range(4), out=out)
    for run, gain in zip(runs, GAINS, strict=True):
        make_linear_policy(gain).save(run / "policy.safetensors")
    return out


@pytest.fixture
def runs(template_runs, tmp_path):
    return shutil.copytree(template_runs, tmp_path / "runs")


@pytest.mark.slow
def test_select_recovers_the_true_ranking_and_verdict(runs, set_ope_updates, capsys):
    set_ope_updates(500)
    main(["select", str(runs), "--json"])
    result = json.loads(capsys.readouterr().out)
    candidates = result["candidates"]
    assert [candidate["seed"] for candidate in candidates] == [0, 1, 2, 3]
    assert [candidate["may_be_best"] for candidate in candidates] == [True, False, False, False]
    assert (result["verdict"], result["horizon"]) == ("better", 10)
    true_return = 10 * make_homing_dataset(Policy.load(result["best"]))["rewards"].mean()
    assert abs(candidates[0]["estimate"] - true_return) < 0.3 * (true_return - result["data_return"])
    assert select(sorted(runs.iterdir())[3]).verdict == "worse"
    assert "assumes no unlogged confounder" in str(select(runs)).splitlines()[-1]


@pytest.mark.slow
def test_fitted_q_evaluation_recovers_the_true_ranking(dataset_path, set_ope_updates):
    set_ope_updates(300)
    policies = [make_linear_policy(GAINS[0]), make_linear_policy(GAINS[2])]
    values = OffPolicyEvaluator(load_dataset(dataset_path)).estimate_fqe_advantages(policies)
    assert values[0] > values[1]


@pytest.mark.slow
def test_identical_policies_are_not_significantly_different(runs):
    for run in runs.iterdir():
        make_linear_policy(-1).save(run / "policy.safetensors")
    ranking = select(runs)
    assert all(candidate["may_be_best"] for candidate in ranking.as_dict()["candidates"])
    assert str(ranking).count(" ≈ ") == 4  # three candidates and the caption


def test_tie_is_broken_by_distance_to_the_dataset_actions(runs):
    data = make_homing_dataset(lambda states: np.tanh(GAINS[1] * states), episodes=20)
    ranking = select(runs, data | {"rewards": -np.ones_like(data["rewards"])})
    assert (ranking.ranked[0][0].run.metadata["seed"], ranking.verdict) == (1, "unclear")


@pytest.mark.slow
def test_out_of_distribution_policy_is_penalized_despite_constant_rewards(runs, set_ope_updates):
    set_ope_updates(200)
    rng = np.random.default_rng(0)
    data = make_homing_dataset(lambda states: rng.normal(np.tanh(GAINS[1] * states), 0.2).clip(-1, 1))
    worst = select(runs, data | {"rewards": np.ones_like(data["rewards"])}).as_dict()["candidates"][-1]
    assert worst["seed"] == 3
    assert worst["estimate"] < 9


@pytest.mark.slow
def test_tables_of_directories_and_archives_label_estimates(runs, tmp_path):
    with pytest.raises(UserError, match="antiexplore select"):
        score_table(runs, selection=Selection(measure="estimate"))
    mean = np.mean([estimate.value for _, estimate in select(runs).ranked])
    main(["pack", str(runs), "--out", str(tmp_path / "runs.zip")])
    for source in (runs, tmp_path / "runs.zip"):
        table = score_table(source, selection=Selection(measure="estimate"))
        assert f"{mean:.1f} ±" in table
        assert "not measured" in table
        assert "Evaluated in" not in table
    assert "unscored" in score_table(runs)


@pytest.mark.slow
def test_estimates_can_be_plotted(runs, tmp_path):
    select(runs)
    main(["plot", str(runs), "--measure", "estimate", "--kind", "scores", "--out", str(tmp_path / "a.png")])
    assert (tmp_path / "a.png").stat().st_size


def test_estimates_on_another_dataset_are_not_stored(runs):
    assert select(runs, make_homing_dataset(lambda states: -states.clip(-1, 1))).best.exists()
    assert not list(runs.glob("*/estimate.json"))


def test_retained_earlier_policies_are_candidates(dataset_path, tmp_path):
    train("bc", dataset=dataset_path, steps=12, eval_every=2, hidden_dim=8, out=tmp_path)
    assert sorted(candidate.step for candidate, _ in select(tmp_path).ranked) == [6, 8, 10, 12]


@pytest.mark.parametrize("run_count", [1, 4])
def test_export_writes_the_selected_earlier_policy(runs, tmp_path, run_count):
    run = sorted(runs.iterdir())[3]
    source = runs if run_count == 4 else run
    make_linear_policy(-1).save(run / "policy-1.safetensors")
    data = make_homing_dataset(lambda states: np.tanh(-states), episodes=20)
    best = select(source, data | {"rewards": -np.ones_like(data["rewards"])}).best  # the closest one wins
    assert best == run / "policy-1.safetensors"
    assert_exports_policy(source, best, tmp_path)


def test_diverged_run_is_not_a_candidate(runs, capsys):
    run = sorted(runs.iterdir())[0]
    (run / "run.json").write_text(json.dumps(read_run_metadata(run) | {"status": "diverged"}))
    assert sorted(candidate.run.metadata["seed"] for candidate, _ in select(runs).ranked) == [1, 2, 3]
    assert "Skipped 1 of 4 runs" in capsys.readouterr().err


@pytest.mark.slow
def test_runs_on_different_datasets_are_rejected(runs, tmp_path):
    np.savez(tmp_path / "other.npz", **make_homing_dataset(lambda states: -states.clip(-1, 1)))
    train("bc", dataset=tmp_path / "other.npz", steps=2, hidden_dim=8, out=runs)
    with pytest.raises(UserError, match=r"2 different datasets \(other.npz, random.npz\)"):
        select(runs)


@pytest.mark.slow
def test_modified_training_dataset_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", **make_homing_dataset(lambda states: -states.clip(-1, 1)))
    runs = train("bc", dataset=tmp_path / "data.npz", steps=2, hidden_dim=8, out=tmp_path)
    np.savez(tmp_path / "data.npz", **make_homing_dataset(lambda states: states.clip(-1, 1)))
    with pytest.raises(UserError, match="has changed since"):
        select(runs)


def test_dataset_of_other_sizes_is_rejected(runs, arrays):
    with pytest.raises(UserError, match=r"sizes \(2, 2\), but arrays has \(4, 2\)"):
        select(runs, arrays)


@pytest.mark.slow
def test_fit_passes_options_to_the_chosen_algorithm_and_shared_ones_to_bc(dataset_path, tmp_path, capsys):
    flags = "--algorithm td3_bc --gamma 0.9 --compile false --steps 3 --hidden_dim 8 --seed 0"
    main(["fit", str(dataset_path), "--out", str(tmp_path), *flags.split()])
    configs = {run["algorithm"]: run["config"] for run in map(read_run_metadata, tmp_path.glob("*seed0*"))}
    assert configs.keys() == {"td3_bc", "bc"}
    assert (configs["td3_bc"]["gamma"], configs["bc"]["compile"]) == (0.9, "false")


def test_fit_ranks_bc_and_sac_rnd_auto_at_each_grid_point(dataset_path, tmp_path):
    ranking = fit(
        dict(np.load(dataset_path)), out=tmp_path / "runs", steps=3, hidden_dim=8, batch_size=8, seed=0
    )
    runs = [candidate.run.metadata for candidate, _ in ranking.ranked]
    assert {(run["algorithm"], run["config"].get("step_size")) for run in runs} == {
        ("bc", None),
        *[("sac_rnd_auto", step_size) for step_size in (2, 7, 21)],
    }
    assert str(ranking).endswith("the behavior policy.")
    assert_exports_policy(tmp_path / "runs", ranking.best, tmp_path)
