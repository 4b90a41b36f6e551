"""What the training loop writes, and how it detects divergence."""

import numpy as np
import pytest
from support import DEVICES, get_small_flags, read_metric_rows, read_policy_weights, read_run_metadata

from antiexplore import Policy, train
from antiexplore.algorithms.bc import Bc
from antiexplore.cli.main import main
from antiexplore.nets import sac_mlp
from antiexplore.storage.metadata import RUN_FORMAT


@pytest.mark.parametrize("device", DEVICES)
def test_run_directory_holds_metrics_metadata_and_policy(tmp_path, device):
    flags = {"steps": 25, "log_every": 10, "eval_every": 20, "eval_episodes": 3, "seed": 5, "device": device}
    [run] = train("sac_rnd", out=tmp_path, **get_small_flags("sac_rnd"), **flags)
    metadata, rows = read_run_metadata(run), read_metric_rows(run)
    assert [(row["step"], bool(row["return"])) for row in rows] == [("10", False), ("20", True), ("25", True)]
    columns = {"critic_loss", "actor_loss", "alpha_loss", "alpha", "entropy", "q_policy", "q_std_random"}
    assert columns | {"bonus_policy", "bonus_data", "bonus_random"} <= rows[0].keys()
    expected = {"format": RUN_FORMAT, "algorithm": "sac_rnd", "dataset": "pendulum", "seed": 5}
    expected |= {"status": "finished", "step": 25, "score": None, "return": float(rows[-1]["return"])}
    assert metadata.items() >= expected.items()
    assert metadata["config"].items() >= (flags | {"beta": 2}).items()
    assert metadata["simulator"]["name"] == "InvertedPendulum-v5"
    assert all(metadata[key] for key in ("data_hash", "algorithm_hash", "versions", "hardware", "seconds"))
    assert abs(Policy.load(run)(np.zeros(4))) <= 3


@pytest.mark.slow
def test_actor_with_layernorm_is_evaluated_as_it_was_trained(tmp_path):
    class LayerNormBc(Bc):
        def __init__(self, config, data, runs):
            super().__init__(config, data, runs)
            self.actor.net = sac_mlp(runs, data.state_dim, 64, 2 * data.action_dim, 1e-3, norm=True)

    runs = train(LayerNormBc, out=tmp_path, dataset="swimmer", steps=400, eval_episodes=1, seed=range(3))
    returns = [read_run_metadata(run)["return"] for run in runs]
    assert np.median(returns) == pytest.approx(read_run_metadata(runs[0])["dataset_return"], rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_diverged_run_does_not_affect_its_population(train_offline, device):
    flags = {"algorithm": "sac_rnd", "precision": "float32", "device": device, "steps": 30}
    diverged, healthy = train_offline(critic_learning_rate=[1e30, 1e-3], **flags)
    [single] = train_offline("single", critic_learning_rate=1e-3, **flags)
    assert [read_run_metadata(run)["status"] for run in (diverged, healthy)] == ["diverged", "finished"]
    np.testing.assert_allclose(read_policy_weights(healthy), read_policy_weights(single), atol=1e-5)


def test_diverged_run_names_the_first_nonfinite_loss_and_keeps_its_finite_checkpoints(tmp_path):
    class NanLossBc(Bc):
        def actor_losses(self, batch):
            loss = super().actor_losses(batch)["actor_loss"]
            return {"plain_loss": loss, "root_loss": loss * (23.5 - batch.update[:, 0]).sqrt()}

    flags = {"env": "none", "steps": 60, "log_every": 10, "checkpoint_every": 10, **get_small_flags("bc")}
    [run] = train(NanLossBc, out=tmp_path, **flags)
    assert read_run_metadata(run)["cause"] == "root_loss became NaN or infinite in update 25"
    assert sorted(path.stem for path in run.glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-20"]
    assert np.isfinite(Policy.load(run)(np.zeros(4))).all()


def test_q_divergence_is_relative_to_the_reward_scale(train_offline):
    flags = {"algorithm": "sac_n", "critic_learning_rate": 30, "precision": "float32", "steps": 1}
    unscaled, scaled = train_offline(reward_scale=[1, 1e12], **flags)
    assert [read_run_metadata(run)["status"] for run in (unscaled, scaled)] == ["diverged", "finished"]
    assert "but the rewards allow" in read_run_metadata(unscaled)["cause"]
    assert (unscaled / "checkpoint-1.safetensors").exists()


def test_nonfinite_diagnostic_is_not_a_divergence(train_offline, monkeypatch):
    monkeypatch.setattr(Bc, "diagnostics", lambda agent, batch: {"ratio": batch.reward[:, 0] / 0})
    [run] = train_offline()
    assert "inf" in read_metric_rows(run)[-1]["ratio"]
    assert read_run_metadata(run)["status"] == "finished"


@pytest.mark.slow
def test_command_fails_only_if_all_runs_diverge(tmp_path, capsys):
    command = ["train", "sac_n", "--env=none", "--steps=5", "--hidden_dim=8", f"--out={tmp_path}"]
    main([*command, "--critic_learning_rate=1e30,1e-3"])
    with pytest.raises(SystemExit, match=r"No run has a result.*NaN or infinite"):
        main([*command, "--critic_learning_rate=1e30"])
    assert "1 diverged" in capsys.readouterr().out


@pytest.mark.slow
def test_agent_symptom_is_logged_once(train_offline, capsys):
    train_offline(algorithm="sac_rnd", beta=1, target_entropy=50, alpha_learning_rate=0.2)
    assert capsys.readouterr().err.count("--target_entropy below 50") == 1
