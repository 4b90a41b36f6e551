"""Online runs: the transitions and metrics that they collect, and how they resume."""

import numpy as np
import pytest
from support import (
    DEVICES,
    ONLINE_VARIANTS,
    read_metric_rows,
    read_policy_weights,
    read_run_metadata,
    read_run_outputs,
)

from antiexplore.policy import Policy
from antiexplore.storage.transition_log import TransitionLog
from antiexplore.training.train import train
from antiexplore.utils.errors import UserError


def read_transition_log(run):
    return TransitionLog.from_file(
        run / "experience.bin", read_run_metadata(run)["step"], *Policy.load(run).sizes
    )


@pytest.mark.parametrize("device", DEVICES)
def test_timeout_stores_the_final_observation_and_is_not_a_terminal(train_online, device):
    log = read_transition_log(*train_online(steps=200, steps_per_update=10, device=device))
    times, next_times = log.states[:, 1], log.next_states[:, 1]
    np.testing.assert_array_equal(next_times, times + 1)  # never the 0 of the next episode
    np.testing.assert_array_equal(log.terminals, log.next_states[:, 0] > 1)
    np.testing.assert_array_equal(log.timeouts, (next_times == 7) & (log.terminals == 0))
    np.testing.assert_array_equal(times[1:] == 0, log.episode_ends[:-1])
    np.testing.assert_array_equal(log.transitions[:, -1], log.terminals)
    np.testing.assert_array_equal(log.rewards, log.terminals)  # without the bonus
    assert log.terminals.any()
    assert log.timeouts.any()


@pytest.mark.slow
def test_exploration_metrics_match_the_transition_log(train_online):
    [run] = train_online(steps=200, steps_per_update=10)
    metadata, log = read_run_metadata(run), read_transition_log(run)
    cells = {(int((position + 9) / 0.9), int(time / 0.45)) for position, time in log.next_states}
    visit_counts = np.loadtxt(run / "visits.csv", delimiter=",")
    assert metadata["coverage"] == len(cells) / 400 == (visit_counts > 0).mean()
    assert metadata["first_reward"] == np.flatnonzero(log.rewards)[0] + 1
    assert metadata["tv_share"] is None


def test_updates_with_a_positive_bonus_start_after_the_random_steps(train_online):
    [run] = train_online(steps=20)
    metadata = read_run_metadata(run)
    assert (metadata["dataset"], metadata["settings"]["bonus_sign"]) == ("Corridor-v0", 1)
    assert [bool(row["rnd_loss"]) for row in read_metric_rows(run)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("algorithm", "flags"), ONLINE_VARIANTS)
def test_run_resumed_in_mid_episode_equals_uninterrupted_run(train_online, algorithm, flags, device):
    flags = flags | {"algorithm": algorithm, "seed": [0, 1], "buffer_size": 25, "sticky_actions": 0.25}
    flags |= {"tv": "noisy", "eval_every": 30, "device": device, "steps": 45}
    partial_runs = train_online(**flags | {"steps": 30})
    assert not all(read_transition_log(run).episode_ends[-1] for run in partial_runs)
    for resumed, reference in zip(train_online(**flags), train_online("reference", **flags), strict=True):
        assert read_run_outputs(resumed) == read_run_outputs(reference)


@pytest.mark.slow
def test_irreproducible_episode_is_restarted_on_resume(train_online, capsys):
    flags = {"algorithm": "sac_n", "env": "DriftingCorridor-v0", "seed": [0, 1]}
    train_online(steps=30, **flags)
    runs = train_online(steps=35, **flags)
    assert "did not reproduce" in capsys.readouterr().err
    assert [read_run_metadata(run)["step"] for run in runs] == [35, 35]


@pytest.mark.slow
def test_checkpoint_beyond_the_transition_log_is_skipped(train_online, capsys):
    flags = {"algorithm": "sac_n", "eval_every": 20, "steps_per_update": 5}
    [run] = train_online(steps=40, **flags)
    (run / "experience.bin").write_bytes((run / "experience.bin").read_bytes()[:-5])
    assert read_run_outputs(*train_online(**flags)) == read_run_outputs(*train_online("reference", **flags))
    assert "resuming from step 20" in capsys.readouterr().err


@pytest.mark.slow
def test_diverged_run_does_not_affect_its_population(train_online):
    diverged, healthy = train_online(actor_learning_rate=[1e30, 1e-3], precision="float32")
    [single] = train_online("single", actor_learning_rate=1e-3, precision="float32")
    assert [read_run_metadata(run)["status"] for run in (diverged, healthy)] == ["diverged", "finished"]
    actual, expected = (read_transition_log(run).transitions for run in (healthy, single))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture
def fine_tune(tmp_path):
    """Train two offline runs, and return a function that continues them online with a frozen actor."""
    flags = {"out": tmp_path, "eval_episodes": 1, "device": "cpu"}
    parents = train("sac_rnd", steps=20, seed=[3, 4], beta=7, hidden_dim=8, rnd_pretrain_steps=5, **flags)

    def continue_online(**overrides):
        online_flags = {"mode": "online", "load_model": tmp_path, "steps": 10, "actor_learning_rate": 0}
        return train("sac_rnd", **flags | online_flags | overrides)

    continue_online.parents = parents
    return continue_online


@pytest.mark.slow
def test_fine_tuning_keeps_weights_data_and_hyperparameters(fine_tune):
    for parent, child in zip(fine_tune.parents, fine_tune(), strict=True):
        before, after = read_run_metadata(parent), read_run_metadata(child)
        assert (after["seed"], after["data_hash"]) == (before["seed"], before["data_hash"])
        expected = {"beta": 7, "bonus_sign": -1, "random_steps": 0, "offline_steps": 20, "mode": "online"}
        assert after["settings"].items() >= expected.items()
        offline_loss = float(read_metric_rows(parent)[-1]["critic_loss"])
        assert 0 < float(read_metric_rows(child)[0]["critic_loss"]) < 10 * offline_loss
        np.testing.assert_array_equal(read_policy_weights(child), read_policy_weights(parent))


@pytest.mark.slow
def test_fine_tuning_flags_choose_the_seed_and_override_hyperparameters(fine_tune):
    metadata = read_run_metadata(*fine_tune(bonus_sign=1, seed=4))
    assert (metadata["seed"], metadata["settings"]["bonus_sign"]) == (4, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"), [({"hidden_dim": 9}, "shape"), ({"dataset": "swimmer"}, "--dataset")]
)
def test_fine_tuning_rejects_other_sizes_and_data(fine_tune, flags, message):
    with pytest.raises(UserError, match=message):
        fine_tune(**flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mode": "offline"}, "random_steps .*offline"),
        ({"env": "none"}, "needs an environment"),
        ({"env": "CartPole-v1"}, "discrete actions, which sac_rnd cannot learn. Use dqn, "),
        ({"env": "MountainCarContinous-v0"}, "MountainCarContinuous"),
        ({"dataset": "pendulum", "env": "", "action_repeat": 2}, "would differ from the dataset's"),
        ({"dataset": "pendulum", "env": "none"}, "no environment"),
        ({"algorithm": "bc"}, "offline"),
        ({"algorithm": "sac_icm", "mode": "offline"}, "online"),
        ({"normalize_reward": True}, "needs a dataset"),
        ({"load_model": "missing"}, "no runs in missing"),
        ({"steps": 1e13, "buffer_size": 1e13}, "--buffer_size"),
    ],
)
def test_invalid_online_options_raise_user_error(train_online, flags, message):
    with pytest.raises(UserError, match=message):
        train_online(**flags)
