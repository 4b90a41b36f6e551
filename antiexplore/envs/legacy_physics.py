"""Reproduces the physics of earlier MuJoCo versions on the installed one.

`LegacyMujocoEnv` compiles a model as MuJoCo 2.1.0 did, on which D4RL was recorded. `restore_legacy_mujoco`
patches any existing environment to behave as before MuJoCo 3.5, for Minari datasets from that time.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

# From this version, a contact's margin is the sum of its two geoms' margins instead of their maximum.
_MARGIN_CHANGE_VERSION = Version("3.5")
LEGACY_MUJOCO = f"mujoco<{_MARGIN_CHANGE_VERSION}"  # both the stored `physics` value and a pip requirement

# In 2.1.0, convex shapes collided through libccd at a single point, and all contacts formed one problem.
_NEWER_FEATURE_FLAGS = (
    mujoco.mjtDisableBit.mjDSBL_NATIVECCD.value
    | mujoco.mjtDisableBit.mjDSBL_MULTICCD.value
    | mujoco.mjtDisableBit.mjDSBL_ISLAND.value
)
_RK4_WEIGHTS = np.array([1, 2, 2, 1]) / 6

StepOutcome = tuple[float, bool, bool | None]  # reward, terminated, success (None in a task without a goal)


class LegacyMujocoEnv(MujocoEnv):
    """Base class for gymnasium MuJoCo environments whose model is compiled by the rules of MuJoCo 2.1.0."""

    _get_obs: Callable[[], np.ndarray]

    def edit_model(self, spec: mujoco.MjSpec) -> None:
        """Hook: change gymnasium's model into D4RL's before it is compiled."""

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        self.edit_model(spec)
        spec.visual.global_.offwidth = max(spec.visual.global_.offwidth, self.width)
        spec.visual.global_.offheight = max(spec.visual.global_.offheight, self.height)
        # Edit before compiling: in an edited MjModel, the collision mid-phase misses contacts.
        _restore_inertias(spec)
        for geom in spec.geoms:
            geom.margin /= 2
        spec.option.disableflags |= _NEWER_FEATURE_FLAGS
        model = spec.compile()
        return model, mujoco.MjData(model)

    def clone_env(self) -> Self:
        """Return an instance that shares the compiled model. It is independent after a seeded reset."""
        clone = object.__new__(type(self))  # `copy` would call the constructor, through gymnasium's EzPickle
        vars(clone).update(vars(self), data=mujoco.MjData(self.model))
        return clone

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.float64, bool, bool, dict[str, Any]]:
        if np.shape(action) != (self.model.nu,):
            raise ValueError(f"Expected an action of shape {(self.model.nu,)}, got {np.shape(action)}.")
        self.apply_action(action)
        reward, terminated, success = self.compute_outcome(observation := self._get_obs())
        if self.render_mode == "human":
            self.render()
        info = {} if success is None else {"success": bool(success)}
        return observation, np.float64(reward), bool(terminated), False, info

    def apply_action(self, action: np.ndarray) -> None:
        """Advance the physics by one environment step."""
        self._step_mujoco_simulation(action, self.frame_skip)

    def compute_outcome(self, observation: np.ndarray) -> StepOutcome:
        """Return the reward, termination and success of the last action, which led to `observation`."""
        raise NotImplementedError

    def _step_mujoco_simulation(self, ctrl: np.ndarray, n_frames: int) -> None:
        """Step without computing contact forces afterwards as gymnasium does. No D4RL task reads them."""
        self.data.ctrl[...] = ctrl
        mujoco.mj_step(self.model, self.data, n_frames)


class LegacyFreeJointEnv(LegacyMujocoEnv):
    """Integrates a free joint's rotation as MuJoCo 2.1.0 and 3.11 do, and 4.2 does not. The ants use it.

    Orientations otherwise differ by only about 1e-6, but that changes a contact in one step of forty.
    """

    def set_state(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        super().set_state(qpos, qvel)
        # 2.1.0 normalized quaternions here, which is visible in the observation after a reset.
        mujoco.mj_normalizeQuat(self.model, self.data.qpos)

    def _step_mujoco_simulation(self, ctrl: np.ndarray, n_frames: int) -> None:
        integrate_rk4(self.model, self.data, ctrl, n_frames)


class GoalEnv(LegacyMujocoEnv):
    """Base class of the mazes and the Adroit tasks, which report `info["success"]`."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"]}  # noqa: RUF012

    def __init__(self, model_path: str, frame_skip: int, render_mode: str | None) -> None:
        super().__init__(model_path, frame_skip, observation_space=None, render_mode=render_mode)
        self.metadata = self.metadata | {"render_fps": round(1 / self.dt)}
        self.set_state(self.init_qpos, self.init_qvel)
        self.action_space = spaces.Box(-1, 1, (self.model.nu,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)


def compute_norm(vector: np.ndarray) -> float:
    """Return the Euclidean norm. `np.linalg.norm` takes three times as long on short vectors."""
    return math.sqrt(vector.dot(vector))


def integrate_rk4(model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray, n_frames: int) -> None:
    """Advance `data` by `n_frames` fourth-order Runge-Kutta steps, as MuJoCo 2.1.0 did."""
    # An ant's step has twenty stages, so views are created once and results are written in place.
    dt, qpos, qvel, qacc = model.opt.timestep, data.qpos, data.qvel, data.qacc
    data.ctrl[...] = ctrl
    velocities, accelerations = np.empty((2, 4, model.nv))
    stages = list(zip((dt / 2, dt / 2, dt, dt), velocities, accelerations, strict=True))
    initial_qvel, last_velocity = stages[0][1], stages[-1][1]
    for _ in range(n_frames):
        initial_qpos = qpos.copy()
        for stage_dt, velocity, acceleration in stages:
            mujoco.mj_forward(model, data)
            velocity[...], acceleration[...], qpos[...] = qvel, qacc, initial_qpos
            if velocity is last_velocity:
                velocity = _RK4_WEIGHTS.dot(velocities)
                acceleration = _RK4_WEIGHTS.dot(accelerations)
            mujoco.mj_integratePos(model, qpos, velocity, stage_dt)
            mujoco.mju_addScl(qvel, initial_qvel, acceleration, stage_dt)
        data.qacc_warmstart[...] = qacc
        data.time += dt


def _restore_inertias(spec: mujoco.MjSpec) -> None:
    """Give each capsule the mass and inertia of a cylinder that is longer by one radius, as in 2.1.0."""
    total_mass = spec.compiler.settotalmass
    spec.compiler.settotalmass = -1
    cylinder_spec = spec.copy()
    sizes = cylinder_spec.compile().geom_size
    for geom, (radius, half_length, _) in zip(cylinder_spec.geoms, sizes, strict=True):
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            if np.isnan(geom.fromto[0]):
                geom.size[1] = half_length + radius / 2
            else:
                endpoints = geom.fromto.reshape(2, 3)
                endpoints += (endpoints - endpoints.mean(axis=0)) * radius / 2 / half_length
    model = cylinder_spec.compile()
    scale = total_mass / model.body_mass.sum() if total_mass > 0 else 1.0

    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    for index, body in enumerate(spec.bodies[1:], start=1):
        body.explicitinertial = True
        body.mass = scale * model.body_mass[index]
        body.inertia = scale * model.body_inertia[index]
        body.ipos = model.body_ipos[index]
        body.iquat = model.body_iquat[index]


def requires_legacy_mujoco(requirements: Iterable[str]) -> bool:
    """Return whether the pip `requirements` exclude MuJoCo 3.5 and all later versions."""
    for text in requirements:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:  # minari stores any text, and skips such a line too
            continue
        if requirement.name.lower() == "mujoco" and any(map(_is_legacy_upper_bound, requirement.specifier)):
            return True
    return False


def _is_legacy_upper_bound(clause: Specifier) -> bool:
    return (
        clause.operator in ("<", "<=", "==", "===", "~=")
        and Version(clause.version.removesuffix(".*")) <= _MARGIN_CHANGE_VERSION
        and not clause.contains(_MARGIN_CHANGE_VERSION)
    )


def has_changed_margins(env: gymnasium.Env) -> bool:
    """Return whether any contact margin of `env` differs between MuJoCo before and after 3.5."""
    return any(_has_summed_margins(mujoco_env.model) for mujoco_env in _iterate_mujoco_envs(env))


def restore_legacy_mujoco(env: gymnasium.Env) -> None:
    """Give `env` the contact margins and the free-joint integration of MuJoCo before 3.5, in place."""
    # Environments build their models in many ways, so this edits the compiled model. For margins it is safe.
    mujoco_envs = list(_iterate_mujoco_envs(env))
    for model in {id(mujoco_env.model): mujoco_env.model for mujoco_env in mujoco_envs}.values():
        _restore_margins(model)
    for mujoco_env in mujoco_envs:
        if _has_rk4_free_joint(mujoco_env):
            mujoco_env._step_mujoco_simulation = partial(_step_with_contact_forces, mujoco_env)


def _iterate_mujoco_envs(env: gymnasium.Env) -> Iterator[Any]:
    """Yield `env` and the environments in its attributes (such as a maze's ant), if they have a model."""
    for candidate in (env.unwrapped, *vars(env.unwrapped).values()):
        if (
            isinstance(candidate, gymnasium.Env)
            and not isinstance(candidate, LegacyMujocoEnv)  # already has the legacy margins
            and isinstance(getattr(candidate, "model", None), mujoco.MjModel)
        ):
            yield candidate


def _has_summed_margins(model: mujoco.MjModel) -> bool:
    """Return whether two geoms with nonzero margins can collide. Otherwise the sum equals the maximum."""
    has_margin = model.geom_margin > 0
    bodies = model.body_weldid[model.geom_bodyid[has_margin]]
    can_collide = (model.geom_contype[has_margin, None] & model.geom_conaffinity[has_margin]) != 0
    return bool((can_collide & (bodies[:, None] != bodies)).any())


def _restore_margins(model: mujoco.MjModel) -> None:
    """Set margins whose sums are the original maxima. Exact if all moving geoms share one margin."""
    margins = model.geom_margin
    can_collide = (model.geom_contype | model.geom_conaffinity) != 0
    is_moving = model.body_weldid[model.geom_bodyid] != 0
    robot_margin = margins[can_collide & is_moving].max(initial=0)
    margins[:] = np.where(is_moving, margins / 2, np.maximum(margins, robot_margin) - robot_margin / 2)
    np.maximum.at(model.body_margin, model.geom_bodyid, margins)  # bounds the search for contacts


def _has_rk4_free_joint(env: Any) -> bool:
    return (
        getattr(type(env), "_step_mujoco_simulation", None) is MujocoEnv._step_mujoco_simulation
        and env.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
        and mujoco.mjtJoint.mjJNT_FREE.value in env.model.jnt_type
        and env.model.na == 0  # `integrate_rk4` does not advance actuator activations
    )


def _step_with_contact_forces(env: MujocoEnv, ctrl: np.ndarray, n_frames: int) -> None:
    integrate_rk4(env.model, env.data, ctrl, n_frames)
    mujoco.mj_rnePostConstraint(env.model, env.data)
