import numpy as np
import pytest
import torch
from support import ALGORITHMS, DEVICES, get_small_flags, make_algorithm_configs, make_small_learner
from torch._inductor import config as inductor_config

from antiexplore.algorithms.sac_n import SacN
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.policy import Policy
from antiexplore.training.learner import Learner
from antiexplore.utils.errors import UserError

GRIDS = {"sac_rnd": {"beta": [9, 2]}, "sac_n": {"gamma": [0.5, 0.9]}, "edac": {"eta": [9, 2]}}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_run_trains_identically_alone_and_in_a_population(algorithm, device):
    grid = {"seed": [3, 7], "actor_learning_rate": [1e-2, 1e-3], **GRIDS[algorithm]}
    population = make_small_learner(algorithm, device=device, **grid)
    single = make_small_learner(
        algorithm, device=device, **{name: values[-1] for name, values in grid.items()}
    )
    for learner in (population, single):
        learner.advance(120)
    assert population.collect_metrics()[-1] == pytest.approx(single.collect_metrics()[0], rel=1e-3, abs=1e-4)
    torch.testing.assert_close(population.get_states()[-1], single.get_states()[0], rtol=1e-3, atol=1e-4)
    assert len({float(state["actor.net.output.weight"].sum()) for state in population.get_states()}) == 8


def test_exported_policy_matches_the_actor():
    learner = make_small_learner("sac_n", seed=[0, 1], actor_learning_rate=0.01)
    learner.advance(20)
    states = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    actions, _ = learner.agent.actor.sample(states, torch.zeros)
    for index, graph in learner.exporter.export_graphs([0, 1]).items():
        policy = Policy(graph, (-np.ones(3), np.ones(3)))
        np.testing.assert_allclose(policy(states[index].numpy()), actions[index].detach(), atol=1e-6)


@pytest.mark.slow
def test_pretraining_lowers_the_rnd_error():
    short, long = (make_small_learner("sac_rnd", rnd_pretrain_steps=updates) for updates in (1, 300))
    assert long.agent.error_moments.count == 300 * 24
    assert long.agent.error_moments.mean < 0.7 * short.agent.error_moments.mean


def test_offline_rnd_bonus_is_frozen_after_pretraining():
    def get_rnd_state():
        state = learner.get_states()[0]
        return {name: state[name] for name in state if name.startswith(("prior", "predictor", "error"))}

    learner = make_small_learner("sac_rnd")
    pretrained = get_rnd_state()
    assert pretrained
    learner.advance(10)
    torch.testing.assert_close(get_rnd_state(), pretrained, rtol=0, atol=0)


def test_reward_options_are_equivalent_to_transforming_the_data():
    data, transformed = make_random_transitions(500, 5, 3), make_random_transitions(500, 5, 3)
    data.rewards[:] = 7 * data.rewards + 50
    transformed.rewards[:] = 100 * (data.rewards - data.rewards.mean()) / data.rewards.std()
    with_options = make_small_learner("edac", data, normalize_reward=True, reward_scale=100)
    with_data = make_small_learner("edac", transformed)
    for learner in (with_options, with_data):
        learner.advance(3)
    assert with_options.collect_metrics()[0] == pytest.approx(with_data.collect_metrics()[0], rel=1e-3)


def test_rnd_options_change_the_bonus():
    variants = [{}, {"rnd_switch_features": False}, {"rnd_hidden_dim": 7}, {"prior": "gated"}]
    learners = [make_small_learner("sac_rnd", **flags) for flags in variants]
    assert len({learner.collect_metrics()[0]["bonus_data"] for learner in learners}) == len(variants)


def test_layer_without_a_run_axis_is_rejected_in_a_population():
    class SharedLayerAgent(SacN):
        def __init__(self, config, data, runs):
            super().__init__(config, data, runs)
            self.extra = torch.nn.Linear(4, 4)

    with pytest.raises(UserError, match=r"extra\.weight .*shared"):
        make_small_learner("sac_n", agent_class=SharedLayerAgent, seed=[0, 1])


@pytest.mark.slow
def test_long_cpu_run_compiles_after_the_eager_updates_and_resumes_exactly(monkeypatch, capsys):
    monkeypatch.setattr("antiexplore.training.learner.EAGER_CPU_UPDATES", 5)
    compiled, eager = make_small_learner("bc", compile="auto"), make_small_learner("bc")
    compiled.advance(5)
    assert "Compiling" not in capsys.readouterr().err
    compiled.advance(3)
    assert capsys.readouterr().err == "Compiling the update.\n"
    eager.advance(8)
    assert compiled.collect_metrics()[0] == pytest.approx(eager.collect_metrics()[0], rel=1e-5)

    configs = make_algorithm_configs("bc", **get_small_flags("bc"), device="cpu", precision="float32")
    data = make_random_transitions(500, 5, 3)
    resumed = Learner(type(compiled.agent), configs, data, 8, compiled.get_states())
    for learner in (compiled, resumed):
        learner.advance(20)
    torch.testing.assert_close(resumed.get_states(), compiled.get_states(), rtol=0, atol=0)


@pytest.mark.slow
@inductor_config.patch({"cpp.cxx": ("no-such-compiler",)})  # Undoing a monkeypatch would delete the setting.
def test_missing_compiler_falls_back_to_identical_eager_updates(monkeypatch, capsys):
    monkeypatch.setattr("antiexplore.training.learner.EAGER_CPU_UPDATES", 5)
    fallback, eager = (make_small_learner("sac_n", compile=mode, hidden_dim=13) for mode in ("auto", "false"))
    for learner in (fallback, eager):
        learner.advance(8)
    assert "continues uncompiled" in capsys.readouterr().err
    assert fallback.collect_metrics() == eager.collect_metrics()
    torch.testing.assert_close(fallback.get_states(), eager.get_states(), rtol=0, atol=0)


def test_duplicate_metric_names_get_separate_columns():
    class DuplicateNamesAgent(SacN):
        def critic_losses(self, batch):
            return {"loss": super().critic_losses(batch)["critic_loss"]}

        def actor_losses(self, batch):
            return {"loss": super().actor_losses(batch)["actor_loss"]}

        def diagnostics(self, batch):
            return dict.fromkeys(["loss", "step"], batch.update[:, 0])

    renamed, original = (
        make_small_learner("sac_n", agent_class=DuplicateNamesAgent),
        make_small_learner("sac_n"),
    )
    for learner in (renamed, original):
        learner.advance(1)
    [metrics] = original.collect_metrics()
    losses = {"loss": metrics["critic_loss"], "actor_loss": metrics["actor_loss"]}
    assert renamed.collect_metrics() == [losses | {"diagnostics_loss": 1, "diagnostics_step": 1}]


def test_delayed_loss_is_averaged_over_its_own_updates():
    learner, stepwise, losses = make_small_learner("td3_bc"), make_small_learner("td3_bc"), []
    learner.advance(5)
    for _ in range(5):
        stepwise.advance(1)
        losses.append(stepwise.collect_metrics()[0]["actor_loss"])
    assert losses[::2] == [None] * 3
    assert learner.collect_metrics()[0]["actor_loss"] == pytest.approx(np.mean(losses[1::2]))
