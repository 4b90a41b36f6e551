"""`--n_step` in the shipped algorithms, in users' files and in replay buffers."""

import zipfile
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import OFFLINE_ALGORITHMS, ROOT, make_homing_dataset, make_small_learner, read_run_metadata

from antiexplore import load_dataset, train
from antiexplore.algorithms import td3_bc
from antiexplore.authoring import Count, Transitions
from antiexplore.engine.buffers import ReplayBuffer
from antiexplore.nets import Runs
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_training_phase
from antiexplore.training.loop import create_learner
from antiexplore.utils.errors import UserError

TINY_FLAGS = {"hidden_dim": 8, "batch_size": 8, "device": "cpu", "precision": "float32", "compile": "false"}
ARRAYS = make_homing_dataset(lambda states: np.sin(7 * states), episodes=6)
ARRAYS["terminals"] = ARRAYS["timeouts"] & (np.arange(60) % 20 == 9)
ARRAYS["timeouts"] &= ~ARRAYS["terminals"]
DATA = load_dataset(ARRAYS).transitions


def compute_critic_losses(learner, rows):
    batch = learner.data.gather_batch(torch.tensor([rows]), torch.zeros, torch.tensor(0))
    return build_training_phase(learner.agent).objectives[0].compute_losses(batch)


def train_in_memory(algorithm, output_directory, **flags):
    algorithm = Algorithm.load(algorithm) if isinstance(algorithm, str) else Algorithm(algorithm)
    [run] = plan_runs(algorithm, None, TINY_FLAGS | {"steps": 6, "out": output_directory} | flags)
    with closing(create_learner([run])) as learner:
        learner.advance(run.config.steps)
        return learner.get_states()[0]


def are_states_equal(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


# SAC-RND auto mixes two targets itself. test_sac_rnd_auto.py compares that mixture with its formula.
@pytest.mark.parametrize("name", sorted({*OFFLINE_ALGORITHMS, "dqn", "dqn_rnd"} - {"bc", "sac_rnd_auto"}))
def test_critic_loss_equals_the_one_step_loss_on_merged_transitions(name, monkeypatch):
    is_discrete = name.startswith("dqn")
    monkeypatch.setattr("support.get_small_flags", lambda _: {"hidden_dim": 8, "batch_size": 8})
    config_class = Algorithm.load(name).config_class
    flags = {field: 1 for field in config_class.__dataclass_fields__ if field.endswith("pretrain_steps")}
    actions = np.eye(2, dtype=np.float32)[DATA.actions.argmax(1)] if is_discrete else DATA.actions
    data = replace(DATA, actions=actions, discrete=is_discrete)
    learner = make_small_learner(name, data, n_step=3, gamma=0.5, units="raw", **flags)
    objective = learner.agent.training_phase().objectives[0]

    rows = np.array([0, 6, 7, 8, 9, 17, 18, 19])  # row 9 is terminal, and row 19 is a timeout
    last_rows = np.minimum(rows + 2, rows // 10 * 10 + 9)
    first, last = (
        learner.data.gather_batch(torch.tensor(indices[None]), torch.zeros, torch.tensor(0))
        for indices in (rows, last_rows)
    )
    rewards = [
        np.polyval(data.rewards[row : last_row + 1][::-1], 0.5)
        for row, last_row in zip(rows, last_rows, strict=True)
    ]
    # A fractional terminal flag stands for the discount of the additional steps.
    terminal = 1 - torch.tensor(0.5 ** (last_rows - rows)).float() * (1 - last.terminal)
    merged = replace(
        last,
        state=first.state,
        action=first.action,
        reward=torch.tensor([rewards]).float(),
        terminal=terminal,
    )
    torch.testing.assert_close(compute_critic_losses(learner, list(rows)), objective.compute_losses(merged))


def test_each_reward_is_scaled_and_shifted():
    learner = make_small_learner("td3_bc", DATA, n_step=3, gamma=0.5, reward_scale=2, reward_shift=5)
    batch = learner.data.gather_batch(torch.tensor([[7]]), torch.zeros, torch.tensor(0))
    q = learner.agent.critics(batch.state, batch.action)
    target = np.polyval(2 * DATA.rewards[7:10][::-1] + 5, 0.5)  # the episode terminates at row 9
    assert compute_critic_losses(learner, [7])["critic_loss"].item() == pytest.approx(
        (q - target).square().sum().item(), rel=1e-4
    )


@given(
    st.lists(st.sampled_from(["continue", "continue", "terminal", "timeout"]), min_size=1, max_size=14),
    st.integers(1, 8),
    st.integers(1, 5),
    st.booleans(),
)
def test_replay_buffer_window_stops_at_episode_ends_and_at_the_newest_row(outcomes, capacity, n, has_data):
    # Two offline rows, whose last next state equals the first online state.
    states = np.array([[-2], [-1]], np.float32)
    offline = Transitions(states, states * 0, np.float32([-2, -1]), states + 1, np.zeros(2, bool))
    offline = offline.take_first(2 * has_data)
    buffer = ReplayBuffer(offline, Runs([0, 1]), capacity)
    for step, outcome in enumerate(outcomes):
        next_state = step + (0.5 if outcome == "timeout" else 1)
        rows = [[step, 0, step + 100 * run, next_state, outcome == "terminal"] for run in range(2)]
        buffer.add_step(step, torch.tensor(rows).float())
    draws = torch.arange(len(offline) + min(capacity, len(outcomes))).expand(2, -1)
    batch = buffer.gather_batch(draws, None, torch.tensor(0))
    target = batch.n_step(n, 0.5)

    for index, step in enumerate(batch.state[1, :, 0].int().tolist()):
        steps = [step]
        while len(steps) < n and steps[-1] not in (-1, len(outcomes) - 1):
            if steps[-1] >= 0 and outcomes[steps[-1]] != "continue":
                break
            steps.append(steps[-1] + 1)
        outcome = outcomes[steps[-1]] if step >= 0 else "continue"
        rewards = np.array(steps) + 100 * (step >= 0)
        assert target.reward[1, index] == pytest.approx(np.polyval(rewards[::-1], 0.5))
        assert target.discount[1, index] == 0.5 ** len(steps) * (outcome != "terminal")
        assert target.state[1, index] == steps[-1] + (0.5 if outcome == "timeout" else 1)


@pytest.mark.parametrize("env", ["CartPole-v1", "antiexplore/PixelMaze-v0"])
def test_n_step_changes_online_dqn(env, tmp_path):
    flags = {"mode": "online", "env": env, "random_steps": 4, "action_repeat": 1}
    states = [train_in_memory("dqn", tmp_path, n_step=n, **flags) for n in (1, 3)]
    assert not are_states_equal(*states)
    assert all(np.isfinite(array).all() for array in states[1].values())


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("sac_n", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("dqn", "antiexplore/PixelMaze-v0")],
)
def test_online_run_without_dataset_finishes(algorithm, env, tmp_path):
    flags = {"mode": "online", "env": env, "random_steps": 4, "steps": 8, "eval_episodes": 1}
    [run] = train(algorithm, n_step=3, out=str(tmp_path), **flags | TINY_FLAGS)
    assert read_run_metadata(run)["step"] == 8


def test_released_copy_trains_as_the_shipped_file(tmp_path):
    path = tmp_path / "my_rebrac.py"
    path.write_bytes(zipfile.Path(ROOT / "tests" / "released" / "e0a6ef7.zip", path.name).read_bytes())
    copy, shipped = (
        train_in_memory(name, tmp_path, dataset=ARRAYS, n_step=3) for name in (str(path), "rebrac")
    )
    assert are_states_equal(copy, shipped)


@dataclass(frozen=True)
class RedeclaredConfig(td3_bc.Config):
    n_step: Count = 3


class OwnOption(td3_bc.Td3Bc):
    config: RedeclaredConfig

    def critic_losses(self, batch):
        future = batch.n_step(self.config.n_step, self.config.gamma)
        return {
            "critic_loss": (self.critics(batch.state, batch.action)[:, 0] - future.reward).square().mean(-1)
        }


def test_file_that_declares_and_reads_n_step_keeps_control_of_it(tmp_path):
    states = [train_in_memory(OwnOption, tmp_path, dataset=ARRAYS, n_step=n) for n in (2, 3)]
    assert not are_states_equal(*states)


def test_file_that_only_changes_the_default_gets_the_library_target(tmp_path):
    source = (ROOT / "algorithms" / "td3_bc.py").read_text()
    path = tmp_path / "mine.py"
    path.write_text(
        source.replace("    policy_delay: Count", "    n_step: Count = 3\n    policy_delay: Count")
    )
    expected = train_in_memory("td3_bc", tmp_path, dataset=ARRAYS, n_step=3)
    assert are_states_equal(train_in_memory(str(path), tmp_path, dataset=ARRAYS), expected)


@pytest.mark.parametrize(
    ("compute_target", "cause"),
    [
        (lambda batch: batch.reward, "reads batch.reward"),
        (lambda batch: batch.n_step(5, 0.9).reward, "reads batch.n_step"),
        (lambda batch: batch.terminal, "computes no TD target"),
    ],
)
def test_file_with_its_own_target_rejects_n_step(compute_target, cause):
    class OwnTarget(td3_bc.Td3Bc):
        def critic_losses(self, batch):
            return {"loss": (self.critics(batch.state, batch.action)[:, 0] - compute_target(batch)).mean(-1)}

    make_small_learner("td3_bc", DATA, OwnTarget).advance(1)
    with pytest.raises(UserError, match=cause):
        make_small_learner("td3_bc", DATA, OwnTarget, n_step=2)


def test_intrinsic_reward_rejects_n_step(tmp_path):
    with pytest.raises(UserError, match="intrinsic reward"):
        train_in_memory("dqn_icm", tmp_path, n_step=2)


def test_shuffled_transitions_reject_n_step(tmp_path):
    order = np.random.default_rng(0).permutation(60)
    shuffled = {name: array[order] for name, array in ARRAYS.items()}
    train_in_memory("td3_bc", tmp_path, dataset=shuffled)
    with pytest.raises(UserError, match="needs consecutive transitions"):
        train_in_memory("td3_bc", tmp_path, dataset=shuffled, n_step=2)
