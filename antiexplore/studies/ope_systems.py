"""Simulated plants whose policies have known returns, for the calibration study of off-policy evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from antiexplore.data.dataset import Dataset
from antiexplore.data.loading import load_dataset
from antiexplore.evaluation.ope import PolicyFunction, Protocol

MAX_TUPLES = 12_000
TRUE_RETURN_EPISODES = 2_000

Gains = np.ndarray | list[list[float]]
StepResult = tuple[np.ndarray, np.ndarray, ArrayLike]  # next states, rewards, and whether they are terminal


class Episodes(NamedTuple):
    """Simulated episodes. Each array is [episodes, steps, ...]."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    is_valid: np.ndarray  # false after an episode's end


@dataclass(frozen=True)
class System:
    """A plant, a family of affine controllers, and how the behavior policy's data is recorded.

    Attributes:
        reset: Draws a number of initial states.
        step: Advances a batch of states. Continuous actions are in [-1, 1], and discrete ones are indices.
        behavior_gains: [observed columns + 1, actions], the behavior policy's weights and then its offsets.
        tuned_gains: Those of a good controller.
        action_noise: The behavior policy's standard deviation, or its probability of a random action.
        episode_count: The number of episodes in the dataset.
        episode_lengths: The inclusive range from which each episode's time limit is drawn.
        layout: Whether the dataset has all transitions in order, the same without next observations, or a
            shuffled sample.
        observation_dim: The observation is this many leading columns of the state. None means all.
        is_discrete: Whether a controller takes the action with the highest output.
    """

    reset: Callable[[int, Generator], np.ndarray]
    step: Callable[[np.ndarray, np.ndarray, Generator], StepResult]
    behavior_gains: Gains
    tuned_gains: Gains
    action_noise: float
    episode_count: int
    episode_lengths: tuple[int, int]
    layout: Literal["transitions", "steps", "tuples"] = "transitions"
    observation_dim: int | None = None
    is_discrete: bool = False

    def make_controller(self, gains: Gains, noise: float) -> PolicyFunction:
        weights, offsets = np.asarray(gains)[:-1], np.asarray(gains)[-1]

        def compute_actions(observations: np.ndarray, rng: Generator) -> np.ndarray:
            outputs = observations[:, : len(weights)] @ weights + offsets
            if not self.is_discrete:
                return rng.normal(outputs, noise).clip(-1, 1)
            random_actions = rng.integers(len(offsets), size=len(outputs))
            return np.where(rng.random(len(outputs)) < noise, random_actions, outputs.argmax(1))

        return compute_actions

    @property
    def behavior_policy(self) -> PolicyFunction:
        return self.make_controller(self.behavior_gains, self.action_noise)

    @property
    def random_policy(self) -> PolicyFunction:
        if self.is_discrete:
            return self.make_controller(self.behavior_gains, 1)
        return lambda observations, rng: rng.uniform(
            -1, 1, (len(observations), np.shape(self.tuned_gains)[1])
        )

    def draw_controllers(self, rng: Generator) -> list[PolicyFunction]:
        """Return controllers from worse than the behavior policy to tuned, some with perturbed gains."""
        behavior, tuned = np.asarray(self.behavior_gains), np.asarray(self.tuned_gains)
        scale = np.abs(tuned - behavior).mean() + 0.3 * np.abs(behavior).mean()
        return [
            self.make_controller(
                rng.normal(behavior + fraction * (tuned - behavior), perturbation * scale), noise
            )
            for fraction in (-0.2, -0.05, 0, 0.2, 0.5, 1)
            for perturbation, noise in ((0, self.action_noise), (0.2, 0))
        ]

    def simulate_episodes(
        self, policy: PolicyFunction, states: np.ndarray, lengths: np.ndarray, rng: Generator
    ) -> Episodes:
        is_running, steps = np.ones(len(states), bool), []
        for step_count in range(1, lengths.max() + 1):
            observations = states[:, : self.observation_dim].astype(np.float32)
            actions = policy(observations, rng)
            states, rewards, is_terminal = self.step(states, actions, rng)
            terminals = np.broadcast_to(is_terminal, len(states))
            timeouts, next_observations = lengths == step_count, states[:, : self.observation_dim]
            steps.append((observations, actions, rewards, next_observations, terminals, timeouts, is_running))
            is_running = is_running & ~terminals & ~timeouts
        return Episodes(*(np.stack(column, 1) for column in zip(*steps, strict=True)))

    def simulate_new_episodes(self, policy: PolicyFunction, count: int, rng: Generator) -> Episodes:
        lengths = rng.integers(*self.episode_lengths, count, endpoint=True)
        return self.simulate_episodes(policy, self.reset(count, rng), lengths, rng)

    def record_dataset(self, rng: Generator) -> Dataset:
        episodes = self.simulate_new_episodes(self.behavior_policy, self.episode_count, rng)._asdict()
        is_valid = episodes.pop("is_valid")
        arrays = {key: values[is_valid] for key, values in episodes.items()}
        if self.layout == "tuples":
            rows = rng.permutation(is_valid.sum())[:MAX_TUPLES]
            arrays = {key: values[rows] for key, values in arrays.items()}
        else:
            arrays["episode"] = np.nonzero(is_valid)[0]
        if self.layout == "steps":
            del arrays["next_observations"]
        return load_dataset(arrays if self.is_discrete else arrays | {"action_low": -1, "action_high": 1})

    def compute_true_return(self, policy: PolicyFunction, dataset: Dataset, protocol: Protocol) -> float:
        """Return the Monte Carlo mean of the quantity that `protocol` defines."""
        rng = np.random.default_rng(0)
        if protocol.has_episodes:
            episodes = self.simulate_new_episodes(policy, TRUE_RETURN_EPISODES, rng)
        else:
            states = dataset.transitions.states[rng.choice(protocol.start_rows, TRUE_RETURN_EPISODES)]
            episodes = self.simulate_episodes(policy, states, np.full(len(states), protocol.horizon), rng)
        return float((episodes.rewards * episodes.is_valid).sum(1).mean())


def _step_integrator(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    return rng.normal(0.9 * states + actions, 0.3), -np.square(states[:, 0]), False


def _step_regulator(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    (position, velocity), force = states.T, actions[:, 0]
    means = np.column_stack([0.98 * position + 0.2 * velocity, 0.9 * velocity + 0.25 * force])
    return rng.normal(means, [0.05, 0.1]), -(position**2) - 0.05 * force**2, False


def _step_delayed_plant(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """The state is the level, its set point, and the last three actions. The oldest takes effect."""
    level, set_point = states[:, 0], states[:, 1]
    next_level = rng.normal(0.88 * level + 0.15 * states[:, 4], 0.02)
    jumps = rng.random(len(states)) < 0.02
    next_set_point = np.where(jumps, rng.uniform(-0.8, 0.8, len(states)), set_point)
    next_states = np.column_stack([next_level, next_set_point, actions, states[:, 2:4]])
    return next_states, -100 * np.abs(level - set_point), False


def _step_coupled_plant(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    means = 0.85 * states + 0.3 * np.tanh(actions + 0.3 * states[:, ::-1])
    rewards = 1 + np.exp(-np.square(states - [0.5, 0.4]).sum(1)) - 0.1 * np.square(actions).sum(1)
    return rng.normal(means, 0.08 * (1 + np.abs(states))), rewards, False


def _step_navigation(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    next_states = rng.normal(states + 0.25 * actions, 0.03).clip(-2.2, 2.2)
    return next_states, -1 - 0.1 * np.square(actions).sum(1), np.linalg.norm(next_states, axis=1) < 0.25


def _step_relay(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    next_states = rng.normal(0.95 * states + 0.2 * (actions[:, None] - 1), 0.03)
    return next_states, -1 - 0.1 * np.abs(states[:, 0]), False


def _step_disturbed_pendulum(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    (angle, speed, wind), torque = states.T, actions[:, 0]
    gusts = (rng.random(len(states)) < 0.03) * rng.normal(0, 0.5, len(states))
    next_speed = rng.normal(0.8 * speed - 0.1 * np.sin(angle) + 0.3 * torque + 0.2 * wind, 0.03)
    next_states = np.column_stack([(angle + 0.2 * next_speed).clip(-3, 3), next_speed, 0.97 * wind + gusts])
    return next_states, np.cos(angle) - 0.05 * torque**2, False


def _step_bioreactor(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A chemostat with dilution and aeration as inputs, and multiplicative Student's t noise."""
    (biomass, substrate, oxygen), (dilution, aeration) = states.T, (actions.T + 1) * [[0.18], [0.25]]
    growth = 0.3 * biomass * substrate / (0.5 + substrate) * oxygen / (0.2 + oxygen)
    changes = [
        growth - dilution * biomass,
        dilution * (3 - substrate) - 1.5 * growth,
        aeration * (1 - oxygen) - 0.6 * growth,
    ]
    factors = 1 + 0.025 * rng.standard_t(3, states.shape).clip(-12, 12)
    next_states = ((states + np.column_stack(changes)) * factors).clip(0.01, 4)
    return next_states, 40 * dilution * biomass - 8 * aeration**2, False


def _step_chlorine_dosing(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A contact tank whose dose arrives after four steps, and where underdosing costs more than excess."""
    residual, flow, demand = states[:, :3].T
    inlet = (1.2 * (1 + states[:, 6]) / (1 + 0.3 * flow) - 0.4 * (1 + demand)).clip(0)
    next_residual = rng.normal(0.65 * residual + 0.35 * inlet, 0.015).clip(0)
    next_loads = rng.normal(states[:, 1:3] * [0.97, 0.94], [0.12, 0.15]).clip(-1, 1.5)
    costs = 3 * (0.7 - residual).clip(0) + np.square((residual - 0.9).clip(0)) + 0.05 * (1 + actions[:, 0])
    return np.column_stack([next_residual, next_loads, actions, states[:, 3:6]]), -costs, False


def _step_cold_store(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """Three adjacent cold rooms, in degrees Celsius, with door openings and a set point that jumps."""
    temperatures, set_point, ambient_offset = states[:, :3], states[:, 3:4], states[:, 4:]
    duty = (actions + 1) / 2
    exchange = temperatures @ [[-0.06, 0.06, 0], [0.06, -0.12, 0.06], [0, 0.06, -0.06]]
    leakage = [0.035, 0.02, 0.03] * (18 + ambient_offset - temperatures)
    door_heat = (rng.random(duty.shape) < [0.05, 0.01, 0.02]) * rng.gamma(3, 0.6, duty.shape)
    next_temperatures = rng.normal(temperatures + exchange + leakage + door_heat - 1.2 * duty, 0.05)
    jumps = rng.random(set_point.shape) < 0.015
    next_set_point = np.where(jumps, rng.choice([-2, 0, 3], set_point.shape), set_point)
    next_states = np.hstack([next_temperatures, next_set_point, rng.normal(0.98 * ambient_offset, 0.4)])
    return next_states, -(4 * np.square(temperatures - set_point) + 6 * duty**2).sum(1), False


def _step_drill(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A rock drill that earns its penetration, until heat, wear and vibration break the bit."""
    (heat, wear, vibration, hardness), (thrust, flushing) = states.T, (actions.T + 1) / 2
    load = thrust * (1 + 0.4 * hardness)
    means = [
        0.8 * heat + 0.7 * load * (1 - 0.7 * flushing),
        wear + 0.008 * load * (1 + heat),
        0.6 * vibration + 0.4 * load**2,
        0.93 * hardness,
    ]
    next_states = rng.normal(np.column_stack(means), [0.03, 0.001, 0.05, 0.2]).clip([0, 0, 0, -2], 2)
    failure_probability = 0.3 / (1 + np.exp(9.5 - 4.5 * heat - 2 * wear - 2 * vibration))
    penetration = 0.02 + 0.5 * thrust * (1 - 0.3 * wear) * (1 - 0.35 * flushing**2) / (1 + 0.2 * hardness)
    return next_states, penetration, rng.random(len(states)) < failure_probability


def _step_fast_charger(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A battery that earns its added charge, less the cost of lithium plating and of overheating."""
    (charge, heat, resistance), current = states.T, (actions[:, 0] + 1) / 2
    added_charge = 0.25 * current * (1 - charge**4)
    next_heat = rng.normal(0.8 * heat + 0.6 * resistance * current**2, 0.04)
    plating = (current + 0.9 * charge - 0.2 * heat - 1).clip(0)
    rewards = 30 * added_charge - 45 * plating**2 - 8 * np.square((next_heat - 0.9).clip(0))
    next_charge = rng.normal(charge + added_charge, 0.004).clip(0, 1)
    return np.column_stack([next_charge, next_heat, resistance]), rewards, False


def _step_drone_landing(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A drone that pays for flight time, and earns a bonus for a slow touchdown near its pad."""
    velocities = rng.normal(0.9 * states[:, 2:] + 0.25 * actions - [0, 0.03], 0.035)
    positions = (states[:, :2] + 0.15 * velocities).clip([-4, 0], [4, 5])
    has_landed = positions[:, 1] == 0
    bonus = 60 * np.exp(-2 * positions[:, 0] ** 2) - 40 * np.square(velocities).sum(1)
    rewards = has_landed * bonus - 0.3 - 0.2 * np.abs(actions).sum(1)
    return np.hstack([positions, velocities]), rewards, has_landed


def _step_reservoir(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A hydropower reservoir with random inflow that sells at a noisy price with a period of 24 steps."""
    level, inflow, price, sine, cosine = states.T
    release = np.minimum(0.04 * (actions[:, 0] + 1), level)
    next_level = (level + 0.03 * inflow - release).clip(0, 1)
    next_inflow = 0.9 * inflow + rng.exponential(0.1, len(states))
    next_price = rng.normal(0.3 + 0.7 * price + 0.15 * sine, 0.08)
    phase = np.arctan2(sine, cosine) + np.pi / 12
    revenue = 20_000 * price * release * (0.4 + 0.6 * level) * (1 - 2.5 * release)
    next_states = np.column_stack([next_level, next_inflow, next_price, np.sin(phase), np.cos(phase)])
    return next_states, revenue - 150, False


def _step_server_pool(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A job queue, in tens of jobs, whose autoscaler removes a server, holds, or adds a server."""
    backlog, servers, load = states.T
    next_servers = (servers + actions - 1).clip(1, 10)
    next_backlog = (backlog + (rng.poisson(4 * load) - rng.poisson(4 * servers)) / 10).clip(0, 15)
    next_load = rng.normal(0.95 * load + 0.2, 0.35).clip(0.5, 8)
    costs = 0.01 * servers + 0.015 * backlog + 0.005 * (actions != 1)
    return np.column_stack([next_backlog, next_servers, next_load]), -costs, False


_DEAD_TIME = System(
    lambda count, rng: rng.uniform(-1, 1, (count, 5)) * [0.5, 0.8, 0, 0, 0],
    _step_delayed_plant,
    behavior_gains=[[-0.1], [0.45], [0]],
    tuned_gains=[[-0.9], [1.7], [0]],
    action_noise=0.25,
    episode_count=100,
    episode_lengths=(200, 200),
)

DEVELOPMENT_SYSTEMS = {
    "near-optimal data": System(
        lambda count, rng: rng.normal(0, 0.3, (count, 1)),
        _step_integrator,
        behavior_gains=[[-0.9], [0]],
        tuned_gains=[[-0.9], [0]],
        action_noise=0.05,
        episode_count=100,
        episode_lengths=(50, 50),
        layout="steps",
    ),
    "process noise": System(
        lambda count, rng: rng.normal(0, [0.8, 0.3], (count, 2)),
        _step_regulator,
        behavior_gains=[[-0.25], [-0.25], [0]],
        tuned_gains=[[-1], [-1.6], [0]],
        action_noise=0.3,
        episode_count=200,
        episode_lengths=(50, 50),
    ),
    "dead time, with lag columns": _DEAD_TIME,
    "dead time, without lag columns": replace(_DEAD_TIME, observation_dim=2),
    "uneven episodes": System(
        lambda count, rng: rng.uniform(-1, 1, (count, 2)),
        _step_coupled_plant,
        behavior_gains=[[-0.6, 0], [0, -0.2], [0.1, -0.2]],
        tuned_gains=[[-2, 0], [0, -2], [1.1, 0.8]],
        action_noise=0.3,
        episode_count=400,
        episode_lengths=(10, 60),
    ),
    "shuffled tuples": System(
        lambda count, rng: rng.uniform(-2, 2, (count, 2)),
        _step_navigation,
        behavior_gains=[[-0.3, 0], [0, -0.3], [0, 0]],
        tuned_gains=[[-4, 0], [0, -4], [0, 0]],
        action_noise=0.5,
        episode_count=1_000,
        episode_lengths=(200, 200),
        layout="tuples",
    ),
    "short episodes, discrete actions": System(
        lambda count, rng: rng.uniform(-1, 1, (count, 1)),
        _step_relay,
        behavior_gains=[[1, 0, -1], [-0.6, 0, -0.6]],
        tuned_gains=[[1, 0, -1], [-0.11, 0, -0.11]],
        action_noise=0.5,
        episode_count=600,
        episode_lengths=(8, 8),
        layout="steps",
        is_discrete=True,
    ),
    "one continuous run": System(
        lambda count, rng: np.zeros((count, 3)),
        _step_disturbed_pendulum,
        behavior_gains=[[-0.3], [-0.1], [0], [0.1]],
        tuned_gains=[[-2.5], [-1.2], [-0.7], [0]],
        action_noise=0.3,
        episode_count=1,
        episode_lengths=(20_000, 20_000),
    ),
    "bioreactor, heavy-tailed noise": System(
        lambda count, rng: rng.uniform([0.4, 0.5, 0.4], [1.4, 2, 0.9], (count, 3)),
        _step_bioreactor,
        behavior_gains=[[0.17, 0], [0, 0], [0, -0.4], [-0.8, 0]],
        tuned_gains=[[0.4, 0.3], [0, 0], [0, -0.4], [-0.83, 0.2]],
        action_noise=0.1,
        episode_count=100,
        episode_lengths=(80, 80),
    ),
    "chlorine dosing, dead time": System(
        lambda count, rng: rng.uniform(
            [0.3, -0.8, -0.7, 0, 0, 0, 0], [1.2, 0.8, 0.7, 0, 0, 0, 0], (count, 7)
        ),
        _step_chlorine_dosing,
        behavior_gains=[[-0.3], [0.1], [0], [0.15]],
        tuned_gains=[[-0.1], [0.3], [0.3], [0.15]],
        action_noise=0.08,
        episode_count=100,
        episode_lengths=(120, 120),
    ),
    "cold store, disturbances and set-point jumps": System(
        lambda count, rng: rng.uniform([-2, -2, -2, 0, -3], [4, 4, 4, 0, 3], (count, 5)),
        _step_cold_store,
        behavior_gains=np.vstack([0.12 * np.eye(3), [-0.03] * 3, [0] * 3, [-0.1] * 3]),
        tuned_gains=np.vstack([0.5 * np.eye(3), [-0.5] * 3, [0.04] * 3, [0.1, -0.3, -0.1]]),
        action_noise=0.2,
        episode_count=110,
        episode_lengths=(144, 144),
        layout="steps",
    ),
    "rock drill, uneven episodes with failures": System(
        lambda count, rng: rng.uniform([0, 0, 0, -1], [0.4, 0.3, 0.2, 1], (count, 4)),
        _step_drill,
        behavior_gains=[[-0.1, 0.2], [0, 0], [0, 0], [0, 0], [0, 0.1]],
        tuned_gains=[[-0.7, 0.6], [-0.2, 0], [0, 0], [-0.3, 0], [0.6, 0.4]],
        action_noise=0.35,
        episode_count=180,
        episode_lengths=(60, 160),
    ),
    "fast charger, very short episodes": System(
        lambda count, rng: rng.uniform([0.05, -0.3, 0.7], [0.5, 0.7, 1.4], (count, 3)),
        _step_fast_charger,
        behavior_gains=[[-0.9], [-0.2], [0], [0.35]],
        tuned_gains=[[-1.8], [0], [-0.2], [1.3]],
        action_noise=0.15,
        episode_count=1_000,
        episode_lengths=(5, 5),
    ),
    "drone landing, shuffled tuples with terminals": System(
        lambda count, rng: rng.uniform([-2, 1.5, -0.5, -0.3], [2, 3.5, 0.5, 0.3], (count, 4)),
        _step_drone_landing,
        behavior_gains=[[-0.15, 0], [0, -0.05], [-0.1, 0], [0, -0.2], [0.05, -0.25]],
        tuned_gains=[[-1, 0], [0, -0.5], [-0.9, 0], [0, -0.7], [0, -0.05]],
        action_noise=0.4,
        episode_count=500,
        episode_lengths=(150, 150),
        layout="tuples",
    ),
    "hydropower reservoir, one continuous run": System(
        lambda count, rng: np.tile([0.5, 1, 1, 0, 1], (count, 1)),
        _step_reservoir,
        behavior_gains=[[1.5], [0], [0.2], [0], [0], [-1.2]],
        tuned_gains=[[3], [0.3], [1.8], [0], [0], [-4.8]],
        action_noise=0.12,
        episode_count=1,
        episode_lengths=(17_520, 17_520),
    ),
    "server pool, discrete actions": System(
        lambda count, rng: rng.integers([0, 2, 2], [3, 8, 7], (count, 3)).astype(float),
        _step_server_pool,
        behavior_gains=[[-0.3, 0, 0.3], [0.3, 0, -0.3], [0, 0, 0], [-1.9, 0, 0.3]],
        tuned_gains=[[-0.5, 0, 0.5], [1, 0, -1], [-1, 0, 1], [-1, 0, -0.6]],
        action_noise=0.15,
        episode_count=150,
        episode_lengths=(96, 96),
        is_discrete=True,
    ),
}
