"""D4RL's four Adroit hand tasks (Rajeswaran et al. 2018), on the models that gymnasium-robotics ships."""

import copy
from functools import cached_property
from importlib.metadata import distribution
from typing import Self

import mujoco
import numpy as np

from antiexplore.envs.legacy_physics import GoalEnv, StepOutcome, compute_norm


class AdroitEnv(GoalEnv):
    """Base class of the hand tasks. Actions in [-1, 1] are mapped to the actuators' control ranges."""

    def __init__(self, render_mode: str | None = None) -> None:
        asset = f"gymnasium_robotics/envs/assets/adroit_hand/adroit_{type(self).__name__.lower()}.xml"
        super().__init__(str(distribution("gymnasium-robotics").locate_file(asset)), 5, render_mode)
        low, high = self.model.actuator_ctrlrange.T
        self._control_center, self._control_radius = (high + low) / 2, (high - low) / 2

    def clone_env(self) -> Self:
        clone = super().clone_env()
        clone.model = copy.copy(self.model)  # each reset moves bodies in the model
        return clone

    def edit_model(self, spec: mujoco.MjSpec) -> None:
        # D4RL sets the stiffness of the wrist and the fingers after loading the model.
        for actuator in spec.actuators:
            if not actuator.name.startswith("A_AR"):  # A_AR* are the arm's actuators
                stiffness = 10 if actuator.name.startswith("A_WRJ") else 1
                actuator.gainprm[:3] = stiffness, 0, 0
                actuator.biasprm[:3] = 0, -stiffness, 0

    def reset_model(self) -> np.ndarray:
        self._randomize_scene()
        self.set_state(self.init_qpos, self.init_qvel)
        return self._get_obs()

    def apply_action(self, action: np.ndarray) -> None:
        super().apply_action(self._control_center + _clip_to_unit(action) * self._control_radius)

    def _randomize_scene(self) -> None:
        """Sample the episode's object and target poses, which are stored in the model and not in qpos."""
        raise NotImplementedError

    def restore_scene(self, observation: np.ndarray) -> None:
        """Recover those poses from a recorded episode's first observation, after its state has been set."""
        raise NotImplementedError

    @cached_property
    def _site_ids(self) -> dict[str, int]:
        return {self.model.site(index).name: index for index in range(self.model.nsite)}

    @cached_property
    def _object_id(self) -> int:
        return self.model.body("Object").id

    def _get_site_position(self, name: str) -> np.ndarray:
        return self.data.site_xpos[self._site_ids[name]]

    @property
    def _palm_position(self) -> np.ndarray:
        return self._get_site_position("S_grasp")

    @property
    def _object_position(self) -> np.ndarray:
        return self.data.xpos[self._object_id]


class Door(AdroitEnv):
    """Unlatch a door and swing it open."""

    def _randomize_scene(self) -> None:
        self.model.body("frame").pos = self.np_random.uniform([-0.3, 0.25, 0.252], [-0.2, 0.35, 0.35])

    def restore_scene(self, observation: np.ndarray) -> None:
        self.model.body("frame").pos += observation[-7:-4] - self._get_site_position("S_handle")

    def _get_obs(self) -> np.ndarray:
        hand, (hinge, latch) = self.data.qpos[1:-2], self.data.qpos[-2:]
        palm, handle = self._palm_position, self._get_site_position("S_handle")
        return np.concatenate([hand, [latch, hinge], palm, handle, palm - handle, [1 if hinge > 1 else -1]])

    def compute_outcome(self, observation: np.ndarray) -> StepOutcome:
        hinge, handle_distance = float(observation[-11]), compute_norm(observation[-4:-1])
        cost = 0.1 * handle_distance + 0.1 * (hinge - 1.57) ** 2 + (1e-5 * self.data.qvel).dot(self.data.qvel)
        bonus = 2 * (hinge > 0.2) + 8 * (hinge > 1) + 10 * (hinge > 1.35)
        return bonus - cost, False, hinge >= 1.35


class Hammer(AdroitEnv):
    """Pick up a hammer and drive a nail into a board."""

    def _randomize_scene(self) -> None:
        self.model.body("nail_board").pos[2] = self.np_random.uniform(0.1, 0.25)

    def restore_scene(self, observation: np.ndarray) -> None:
        self.model.body("nail_board").pos += observation[-4:-1] - self._get_site_position("S_target")

    def _get_obs(self) -> np.ndarray:
        angles = _compute_xyz_angles(self.data.xmat[self._object_id].reshape(3, 3))
        poses = [self._palm_position, self._object_position, angles, self._get_site_position("S_target")]
        impact = _clip_to_unit(self.data.sensor("S_nail").data)
        return np.concatenate([self.data.qpos[:-6], _clip_to_unit(self.data.qvel[-6:]), *poses, impact])

    def compute_outcome(self, observation: np.ndarray) -> StepOutcome:
        head, nail = self._get_site_position("tool"), self._get_site_position("S_target")
        goal_distance = compute_norm(nail - self._get_site_position("nail_goal"))
        cost = (
            0.1 * compute_norm(self._palm_position - self._object_position)
            + compute_norm(head - nail)
            + 10 * goal_distance
            + 0.01 * compute_norm(self.data.qvel)
        )
        bonus = (
            2 * (float(min(self._object_position[2], head[2])) > 0.04)
            + 25 * (goal_distance < 0.02)
            + 75 * (goal_distance < 0.01)
        )
        return bonus - cost, False, goal_distance < 0.01


class Pen(AdroitEnv):
    """Rotate a pen in the hand to a target orientation. Dropping the pen terminates the episode."""

    def _randomize_scene(self) -> None:
        mujoco.mju_euler2Quat(self.model.body("target").quat, [*self.np_random.uniform(-1, 1, 2), 0], "xyz")

    def restore_scene(self, observation: np.ndarray) -> None:
        mujoco.mju_quatZ2Vec(self.model.body("target").quat, observation[-9:-6])

    def _compute_pen_axis(self, pen: str) -> np.ndarray:
        axis = self._get_site_position(f"{pen}_top") - self._get_site_position(f"{pen}_bottom")
        return axis / compute_norm(axis)

    def _get_obs(self) -> np.ndarray:
        pen_axis, target_axis = self._compute_pen_axis("object"), self._compute_pen_axis("target")
        errors = [self._object_position - self._get_site_position("eps_ball"), pen_axis - target_axis]
        return np.concatenate(
            [self.data.qpos[:-6], self._object_position, self.data.qvel[-6:], pen_axis, target_axis, *errors]
        )

    def compute_outcome(self, observation: np.ndarray) -> StepOutcome:
        pen_axis, target_axis, error = observation[-12:-9], observation[-9:-6], observation[-6:-3]
        distance, alignment = compute_norm(error), float(pen_axis.dot(target_axis))
        is_in_position, is_dropped = distance < 0.075, float(self._object_position[2]) < 0.075
        bonus = is_in_position * (10 * (alignment > 0.9) + 50 * (alignment > 0.95))
        reward = alignment - distance + bonus - 5 * is_dropped
        return reward, is_dropped, is_in_position and alignment > 0.95


class Relocate(AdroitEnv):
    """Lift a ball and carry it to a target position."""

    def _randomize_scene(self) -> None:
        self.model.body("Object").pos[:2] = self.np_random.uniform([-0.15, -0.15], [0.15, 0.3])
        self.model.site("target").pos = self.np_random.uniform([-0.2, -0.2, 0.15], [0.2, 0.2, 0.35])

    def restore_scene(self, observation: np.ndarray) -> None:
        self.model.body("Object").pos += self._palm_position - observation[-9:-6] - self._object_position
        self.model.site("target").pos = self._palm_position - observation[-6:-3]

    def _get_obs(self) -> np.ndarray:
        palm, ball, target = self._palm_position, self._object_position, self._get_site_position("target")
        return np.concatenate([self.data.qpos[:-6], palm - ball, palm - target, ball - target])

    def compute_outcome(self, observation: np.ndarray) -> StepOutcome:
        palm_to_ball, palm_to_target, goal_distance = map(compute_norm, observation[-9:].reshape(3, 3))
        carry_reward = (float(self._object_position[2]) > 0.04) * (
            1 - 0.5 * palm_to_target - 0.5 * goal_distance
        )
        bonus = 10 * (goal_distance < 0.1) + 20 * (goal_distance < 0.05)
        return carry_reward + bonus - 0.1 * palm_to_ball, False, goal_distance < 0.1


def _clip_to_unit(values: np.ndarray) -> np.ndarray:
    """Clip to [-1, 1], without the argument checks that take most of `np.clip`'s time."""
    return np.minimum(np.maximum(values, -1.0), 1.0)


def _compute_xyz_angles(rotation: np.ndarray) -> np.ndarray:
    """Return the angles (a, b, c) for which the [3, 3] `rotation` equals Rx(a) Ry(b) Rz(c)."""
    (xx, xy, xz), (_, _, yz), (_, _, zz) = rotation.tolist()
    return np.arctan2([-yz, xz, -xy], [zz, np.hypot(yz, zz), xx])
