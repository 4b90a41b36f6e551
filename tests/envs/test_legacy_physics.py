"""The physics of MuJoCo before 3.5, for data that was recorded then."""

import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.envs.legacy_physics import (
    LEGACY_MUJOCO,
    has_changed_margins,
    requires_legacy_mujoco,
    restore_legacy_mujoco,
)
from antiexplore.envs.lookup import create_env_factory, restore_env_factory
from antiexplore.utils.errors import UserError

TRACE = Path(__file__).with_name("traces") / "minari" / "mujoco-3.2.3.npz"


def create_legacy_factory(env_id, physics=LEGACY_MUJOCO):
    return restore_env_factory(create_env_factory(env_id).describe() | {"physics": physics})


def compute_errors(factory, name):
    errors = []
    with np.load(TRACE) as trace, factory.make() as env:
        env.reset(seed=0)
        keys = ("qpos", "qvel", "actions", "next_observations", "rewards")
        for qpos, qvel, action, next_observation, reward in zip(
            *(trace[f"{name}/{key}"] for key in keys), strict=True
        ):
            env.unwrapped.data.qacc_warmstart[:] = 0
            env.unwrapped.set_state(qpos, qvel)
            observation, actual_reward, *_ = env.step(action)
            errors.append(max(np.abs(observation - next_observation).max(), abs(actual_reward - reward)))
    return np.array(errors)


# The humanoids' observations hold contact forces in the hundreds, from a solver that stops early.
@pytest.mark.parametrize(
    ("name", "quantile", "tolerance"),
    [("Hopper", 1, 1e-5), ("Ant", 1, 1e-5), ("Humanoid", 0.9, 0.1), ("HumanoidStandup", 0.9, 0.1)],
)
def test_steps_match_those_of_mujoco_3_2_3(name, quantile, tolerance):
    unpickled_factory = pickle.loads(pickle.dumps(create_legacy_factory(f"{name}-v5")))
    assert np.quantile(compute_errors(unpickled_factory, name), quantile) < tolerance
    assert np.quantile(compute_errors(create_env_factory(f"{name}-v5"), name), 0.75) > 10 * tolerance


@pytest.mark.parametrize("env_id", ["Walker2d-v5", "HalfCheetah-v5", "Pendulum-v1", "antiexplore/Hopper-v0"])
def test_unaffected_model_keeps_its_description(env_id):
    description = create_legacy_factory(env_id).describe()
    assert description == create_env_factory(env_id).describe()
    assert list(description) == ["name", "fidelity", "step_limit", "reference", "kwargs", "wrappers"]


@pytest.mark.parametrize("env_id", ["Pusher-v5", "AntMaze_UMaze-v5", "AdroitHandDoor-v1"])
def test_margins_are_halved_once_and_recorded_in_the_description(env_id):
    factory = create_legacy_factory(env_id)
    assert restore_env_factory(factory.describe()) == factory != replace(factory, physics=None)
    with factory.make() as legacy_env, create_env_factory(env_id).make() as stock_env:
        model = legacy_env.unwrapped.model
        collides = (model.geom_contype | model.geom_conaffinity) != 0
        assert model.geom_margin[collides] == pytest.approx(
            stock_env.unwrapped.model.geom_margin[collides] / 2
        )


def test_unknown_physics_raises():
    with pytest.raises(UserError, match="Upgrade antiexplore"):
        create_legacy_factory("Hopper-v5", "mujoco<9")


@given(st.sampled_from([0, 0.01, 0.02, 0.05]), st.sampled_from([0, 0.01, 0.02, 0.05]))
def test_contact_margin_is_the_maximum_for_any_floor_margin(floor, robot):
    balls = "".join(
        f'<body pos="{x} 0 .09"><freejoint/><geom size=".1" margin="{robot}"/></body>' for x in (0, 0.19)
    )
    env = gymnasium.Env()
    env.model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><geom type="plane" size="1 1 1" margin="{floor}"/>{balls}</worldbody></mujoco>'
    )
    assert has_changed_margins(env) == (robot > 0)
    restore_legacy_mujoco(env)
    data = mujoco.MjData(env.model)
    mujoco.mj_forward(env.model, data)
    assert sorted(data.contact.includemargin) == pytest.approx([robot, max(floor, robot), max(floor, robot)])


def test_only_requirements_that_exclude_3_5_select_legacy_physics():
    for text in ("==3.2.3", ">=3.1.1,<=3.1.6", "<3.5", "==3.2.*", "~=3.2.0", " == 2.3.7", "===3.4.0"):
        assert requires_legacy_mujoco(["not a requirement!", "gymnasium>=1.0.0", f"MuJoCo{text}"]), text
    for text in ("", ">=3.1", "==3.*", "~=3.2", "<=3.5", "==3.5.*", ">3.5", "!=3.5", ">3.6,<3.8", "-py==2.1"):
        assert not requires_legacy_mujoco(["gymnasium<1", f"mujoco{text}"]), text
