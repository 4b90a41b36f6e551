"""How `--beta auto` resolves to sac_rnd_auto.py, and that file's losses."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    ROOT,
    get_small_flags,
    make_homing_dataset,
    make_small_learner,
    read_metric_rows,
    read_policy_weights,
    read_run_metadata,
)

from antiexplore import Policy, load_dataset, score_table, train
from antiexplore.algorithms.sac_rnd_auto import SacRndAuto
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError

SHORT_RUN = {"steps": 2, "eval_episodes": 1, **get_small_flags("sac_rnd")}


def make_dataset(action_noise=0.3, episodes=30):
    rng = np.random.default_rng(1)
    return make_homing_dataset(lambda states: rng.normal(-0.3 * states, action_noise).clip(-1, 1), episodes)


DATASET = make_dataset()  # it has no preset and no environment


def plan_run(algorithm, **flags):
    [run] = plan_runs(Algorithm.load(str(algorithm)), None, flags)
    return run


def make_agent_and_batch(data, **flags):
    """Return a briefly trained agent, and a batch whose noise is zero, so that samples equal the mode."""
    learner = make_small_learner("sac_rnd_auto", data, **flags)
    learner.advance(2)
    return learner.agent, learner.data.make_trial_batch(24, torch.zeros, [0])


@pytest.fixture(params=["current", "released"])
def sac_rnd_copy(request, tmp_path):
    """The path of a user's copy of sac_rnd.py that keeps the file's name."""
    path = tmp_path / "sac_rnd.py"
    if request.param == "current":
        path.write_text((ROOT / "algorithms" / "sac_rnd.py").read_text())
    else:
        with zipfile.ZipFile(ROOT / "tests" / "released" / "e0a6ef7.zip") as archive:
            path.write_bytes(archive.read("my_sac_rnd.py"))
    path.write_text(path.read_text().replace('"actor_loss": -value', '"edited_loss": -value'))
    return path


def test_sac_rnd_resolves_to_auto_without_a_preset():
    run = plan_run("sac_rnd", dataset=DATASET)
    assert (run.algorithm.name, run.config.beta, run.config.units) == ("sac_rnd_auto", "auto", "standard")


def test_sac_rnd_keeps_the_beta_of_a_preset():
    run = plan_run("sac_rnd", dataset="pendulum")
    assert (run.algorithm.name, run.config.beta, run.config.units) == ("sac_rnd", 2, "raw")


@pytest.mark.parametrize("dataset", [DATASET, "pendulum"])
@pytest.mark.parametrize("flags", [{}, {"units": "raw"}, {"novelty_limit": 4}])
def test_beta_auto_and_the_auto_file_plan_the_same_run(dataset, flags):
    by_flag = plan_run("sac_rnd", dataset=dataset, beta="auto", **flags)
    by_name = plan_run("sac_rnd_auto", dataset=dataset, **flags)
    assert (by_flag.config, by_flag.directory.path) == (by_name.config, by_name.directory.path)
    assert (by_flag.config.beta, by_flag.config.units) == ("auto", flags.get("units", "standard"))


@pytest.mark.parametrize("flags", [{"beta": 3}, {"actor_beta": 3}])
def test_any_numeric_beta_selects_sac_rnd(flags):
    run = plan_run("sac_rnd", dataset=DATASET, **flags)
    assert (run.algorithm.name, run.config.is_self_tuned) == ("sac_rnd", False)
    assert (run.config.actor_beta, run.config.critic_beta) == (3, flags.get("beta", 1))


@pytest.mark.parametrize("name", ["beta", "actor_beta", "critic_beta"])
def test_auto_file_rejects_a_numeric_beta(name):
    with pytest.raises(UserError, match="For a fixed beta, use sac_rnd"):
        plan_run("sac_rnd_auto", dataset=DATASET, **{name: 3})


@pytest.mark.parametrize("algorithm", ["sac_rnd", "sac_rnd_auto"])
@pytest.mark.parametrize(
    "flags", [{"mode": "online", "env": "Pendulum-v1"}, {"dataset": DATASET, "bonus_sign": 1}]
)
def test_auto_rejects_exploration(algorithm, flags):
    with pytest.raises(UserError, match="numeric --beta"):
        plan_run(algorithm, beta="auto", **flags)


@pytest.mark.parametrize("flags", [{"dataset": DATASET}, {"dataset": "pendulum", "beta": "auto"}])
def test_copy_of_sac_rnd_asks_for_beta_instead_of_running_auto(sac_rnd_copy, flags, tmp_path):
    with pytest.raises(UserError, match="Give --beta a number"):
        train(str(sac_rnd_copy), out=tmp_path / "runs", **flags)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "flags", [{"dataset": DATASET, "beta": 2}, pytest.param({"dataset": "pendulum"}, marks=pytest.mark.slow)]
)
def test_copy_of_sac_rnd_trains_its_losses_with_a_numeric_beta_or_a_preset(sac_rnd_copy, flags, tmp_path):
    [directory] = train(str(sac_rnd_copy), out=tmp_path, **SHORT_RUN, **flags)
    assert read_metric_rows(directory)[-1]["edited_loss"]


@pytest.mark.slow
def test_edit_to_a_copy_of_the_auto_file_changes_the_policy(tmp_path):
    source = (ROOT / "algorithms" / "sac_rnd_auto.py").read_text()
    (tmp_path / "unedited.py").write_text(source)
    (tmp_path / "edited.py").write_text(source.replace('"actor_loss": ', '"actor_loss": -'))
    shipped, unedited, edited = (
        read_policy_weights(*train(algorithm, dataset=DATASET, out=tmp_path, **SHORT_RUN))
        for algorithm in ("sac_rnd", str(tmp_path / "unedited.py"), str(tmp_path / "edited.py"))
    )
    assert np.array_equal(unedited, shipped)
    assert not np.array_equal(edited, shipped)


@pytest.mark.slow
def test_table_distinguishes_auto_from_the_published_method(tmp_path):
    table = score_table(train("sac_rnd", dataset="swing", beta=["auto", 1], out=tmp_path, **SHORT_RUN))
    assert [name.strip() for name in table.splitlines()[0].split("|")[2:4]] == ["SAC-RND", "SAC-RND auto"]
    assert "not the published method" in table


@pytest.mark.slow
def test_auto_run_continues_online_with_auto_or_a_numeric_beta(tmp_path):
    [parent] = train("sac_rnd", dataset="swing", out=tmp_path, **SHORT_RUN)
    flags = {"steps": 3, "eval_episodes": 1, "beta": ["auto", 1], "out": tmp_path}
    metadata = map(read_run_metadata, train("sac_rnd", mode="online", load_model=parent, **flags))
    assert [(run["algorithm"], run["status"]) for run in metadata] == [
        ("sac_rnd_auto", "finished"),
        ("sac_rnd", "finished"),
    ]


@pytest.mark.slow
def test_continued_run_keeps_the_normalization_of_its_parent(tmp_path):
    [parent] = train("sac_rnd", dataset="swing", out=tmp_path, **SHORT_RUN)
    config = plan_run("sac_rnd", mode="online", load_model=parent).config
    assert (config.units, config.beta) == ("standard", "auto")
    with pytest.raises(UserError, match="--units"):
        plan_run("sac_rnd", mode="online", load_model=parent, units="raw", beta=1)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "expected_rate"), [("auto", 1e-4), (1, 1e-3)])
def test_only_auto_lowers_the_actor_learning_rate_when_continued(beta, expected_rate, tmp_path):
    [parent] = train("sac_rnd", dataset="swing", beta=beta, out=tmp_path, **SHORT_RUN)
    assert plan_run("sac_rnd", mode="online", load_model=parent).config.actor_learning_rate == expected_rate


@pytest.mark.slow
def test_auto_improves_on_the_dataset(tmp_path):
    data = make_dataset(episodes=200)
    flags = {"hidden_dim": 32, "batch_size": 64, "gamma": 0.8, "steps": 500, "rnd_pretrain_steps": 1}
    returns = {0: [], 9: []}
    for directory in train(
        "sac_rnd_auto", dataset=data, out=tmp_path, step_size=[0, 9], seed=[0, 1], **flags
    ):
        step_size = read_run_metadata(directory)["config"]["step_size"]
        returns[step_size].append(make_homing_dataset(Policy.load(directory))["rewards"].mean())
    assert min(returns[9]) > max(*returns[0], data["rewards"].mean())


def test_training_says_that_auto_replaces_sac_rnd(tmp_path, capsys):
    train("sac_rnd", dataset=DATASET, out=tmp_path, **SHORT_RUN)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "no preset applies" in line]
    assert "sac_rnd_auto" in line


def test_defaults_grow_with_the_dataset_and_ignore_presets():
    small, long, wide = (
        SacRndAuto.choose_offline_defaults(make_random_transitions(row_count, state_dim, 1))
        for row_count, state_dim in [(300, 1), (10**6, 1), (300, 100)]
    )
    assert [name for name in small if small[name] < long[name]] == ["steps", "batch_size"]
    assert [name for name in small if small[name] < wide[name]] == ["hidden_dim"]
    for dataset in (DATASET, "pendulum"):
        config = plan_run("sac_rnd", dataset=dataset, beta="auto").config
        assert {name: getattr(config, name) for name in small} == small
    assert plan_run("sac_rnd", dataset=DATASET, hidden_dim=256).config.hidden_dim == 256


def test_entropy_options_are_reported_as_unused(capsys):
    assert plan_run("sac_rnd", dataset=DATASET, target_entropy=-3).config.target_entropy is None
    assert "--target_entropy has no effect" in capsys.readouterr().err


def train_and_act(data):
    """Return the actions of a briefly trained policy in the states of `data`."""
    learner = make_small_learner("sac_rnd_auto", data, steps=20)
    learner.advance(20)
    state = learner.agent.input_transform.state(torch.tensor(data.states)[None])
    return learner.agent.actor.mode(state).detach()


@pytest.mark.parametrize("has_terminals", [False, True])
def test_policy_is_invariant_to_units_and_without_terminals_to_a_reward_offset(has_terminals):
    data = load_dataset(DATASET).transitions
    data = replace(data, terminals=data.episode_ends & has_terminals)
    rescaled = replace(
        data, states=50 * data.states - 7, next_states=50 * data.next_states - 7, rewards=data.rewards / 300
    )
    expected = train_and_act(data)

    def compute_difference(other):
        return (train_and_act(other) - expected).abs().mean()

    tolerance = compute_difference(replace(data, rewards=-data.rewards)) / 30
    assert compute_difference(rescaled) < tolerance
    assert (compute_difference(replace(data, rewards=data.rewards + 10)) < tolerance) != has_terminals


@pytest.mark.parametrize("reward", [0, 1])
@pytest.mark.parametrize("has_terminals", [False, True])
def test_constant_rewards_and_actions_give_a_finite_policy(reward, has_terminals):
    data = load_dataset(DATASET).transitions
    constants = {"rewards": np.full_like(data.rewards, reward), "actions": np.zeros_like(data.actions)}
    assert (
        train_and_act(replace(data, terminals=data.episode_ends & has_terminals, **constants))
        .isfinite()
        .all()
    )


def compute_squared_step(agent, batch):
    """Return E ‖δ‖², which is the actor's loss if the dataset's actions equal the policy's."""
    return agent.actor_losses(replace(batch, action=agent.actor.mode(batch.state)))["actor_loss"].item()


@pytest.mark.parametrize("weight", [0, 2])
def test_step_matches_its_formula(weight):
    data = load_dataset(DATASET).transitions
    agent, batch = make_agent_and_batch(data, step_size=0.5, warmup_fraction=0, actor_bonus_weight=weight)
    action = agent.actor.mode(batch.state).detach().requires_grad_()
    q = agent.critics(batch.state, action).amin(1)
    value = q / (q.std(correction=0).item() + 1e-3 * agent.reward_unit)
    [gradient] = torch.autograd.grad((value - weight * agent.bonus(batch.state, action)).sum(), action)
    lengths = (0.5 * gradient).norm(dim=-1).numpy()
    expected = np.mean(lengths**2) / (1 + lengths.mean() ** 2 / (5**2 * np.mean(data.action_noise**2)))
    assert compute_squared_step(agent, batch) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("action_noise", [0, 0.1])
def test_step_is_limited_by_the_behavior_noise(action_noise):
    data = load_dataset(make_dataset(action_noise, episodes=400)).transitions
    agent, batch = make_agent_and_batch(data, step_size=1e6, warmup_fraction=0)
    agent.compute_gradient = lambda state, action: torch.ones_like(action)
    assert compute_squared_step(agent, batch) ** 0.5 == pytest.approx(5 * action_noise, rel=0.3, abs=0.01)


def compute_expected_target(agent, batch, data, n_step, gamma, tolerance, bonus_weight):
    """Compute the manual's target for each row of `batch`, with loops over the dataset's rows."""
    transform = agent.input_transform
    rewards = transform.reward(torch.tensor(data.rewards)[None])[0].numpy()

    def compute_terms(row, step_count):
        total, discount = 0.0, 1.0
        for last in range(row, row + step_count):
            total += discount * rewards[last]
            discount *= gamma * (1 - data.terminals[last])
            if data.episode_ends[last]:
                break
        state = transform.state(torch.tensor(data.next_states[last])[None, None])
        action = agent.actor.mode(state)
        value = agent.target_critics(state, action).min().item()
        return total + discount * value, discount, agent.bonus(state, action).log().item()

    rows = batch.rows[0].tolist()
    one_step = np.array([compute_terms(row, 1)[0] for row in rows])
    multi_step, discount, novelty = np.array([compute_terms(row, n_step) for row in rows]).T
    weight = 1 / (1 + (np.abs(multi_step - one_step).mean() / (tolerance * multi_step.std())) ** 2)
    penalty = bonus_weight * multi_step.std() * discount * (1 - discount) * (novelty - novelty.mean())
    return (1 - weight) * one_step + weight * (multi_step - penalty)


@settings(max_examples=6)
@given(
    n_step=st.integers(1, 12),
    gamma=st.floats(0.5, 0.95),
    tolerance=st.floats(0.3, 3),
    bonus_weight=st.floats(0, 2),
    has_terminals=st.booleans(),
)
@example(n_step=4, gamma=0.8, tolerance=1, bonus_weight=1, has_terminals=True)
def test_target_matches_its_formula(n_step, gamma, tolerance, bonus_weight, has_terminals):
    data = load_dataset(DATASET).transitions
    data = replace(data, terminals=data.episode_ends & has_terminals)
    flags = {"noise_tolerance": tolerance, "critic_bonus_weight": bonus_weight, "precision": "float32"}
    agent, batch = make_agent_and_batch(data, n_step=n_step, gamma=gamma, **flags)
    expected = compute_expected_target(agent, batch, data, n_step, gamma, tolerance, bonus_weight)
    np.testing.assert_allclose(agent.compute_target(batch)[0], expected, atol=1e-3)


def test_step_size_is_zero_in_the_warmup_and_then_grows():
    agent, batch = make_agent_and_batch(load_dataset(DATASET).transitions, steps=1000)
    sizes = [
        agent.compute_step_size(replace(batch, count=torch.tensor(k))).item() for k in (0, 99, 199, 299, 999)
    ]
    assert sizes == pytest.approx([0, 0, 3.5, 7, 7], abs=1e-4)


def test_shuffled_transitions_train_with_the_default_n_step(tmp_path):
    order = np.random.default_rng(0).permutation(300)
    shuffled = {name: array[order] for name, array in DATASET.items()}
    [directory] = train("sac_rnd", dataset=shuffled, out=tmp_path, **SHORT_RUN)
    assert read_run_metadata(directory)["status"] == "finished"
