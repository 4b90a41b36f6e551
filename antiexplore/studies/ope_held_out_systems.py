"""The held-out plants of the calibration study of off-policy evaluation."""

import numpy as np
from numpy.random import Generator

from antiexplore.studies.ope_systems import StepResult, System


def _step_paper_machine(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A paper machine whose stock and steam valves set basis weight and moisture, with skewed noise."""
    (weight, moisture, dryer_heat), (stock, steam) = states.T, actions.T
    drying = 0.35 * np.tanh(dryer_heat)
    means = [0.75 * weight + 0.4 * stock, 0.85 * moisture + 0.2 * weight - drying + 0.08]
    noise = (rng.gamma(1.5, 1, states.shape) - 1.5) * [0.09, 0.07, 0.02]
    costs = 25 * weight**2 + 60 * (np.sqrt(0.1 + moisture**2) - 0.3) + 4 * (1 + steam)
    return np.column_stack([*means, 0.7 * dryer_heat + 0.3 * steam]) + noise, -costs, False


def _step_fishery(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A fishery with juvenile and adult stocks, log-normal recruitment, and a quadratic cost of effort."""
    (juveniles, adults), effort = states.T, 0.25 * (actions[:, 0] + 1)
    catch = effort * adults
    recruits = 0.9 * adults / (1 + adults) * rng.lognormal(-0.06, 0.35, len(states))
    next_adults = (0.85 * (adults - catch) + 0.45 * juveniles) * rng.lognormal(0, 0.05, len(states))
    return np.column_stack([0.4 * juveniles + recruits, next_adults]), 900 * catch - 500 * effort**2, False


def _step_rolling_mill(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A rolling mill whose gap and speed commands reach strip thickness and tension after two steps."""
    (thickness, tension, entry_error), (gap, speed) = states[:, :3].T, states[:, 5:].T
    next_thickness = 0.6 * thickness + 0.45 * np.tanh(1.2 * gap) - 0.15 * tension + 0.35 * entry_error
    means = np.column_stack([next_thickness, 0.8 * tension + 0.3 * speed + 0.15 * gap, 0.96 * entry_error])
    rewards = 0.5 / (1 + 6 * thickness**2) - 0.15 * tension**2 - 0.02 * np.square(actions).sum(1)
    return np.hstack([rng.normal(means, [0.04, 0.05, 0.13]), actions, states[:, 3:5]]), rewards, False


def _step_warehouse(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A warehouse with lost sales and holding costs, whose orders arrive after three steps."""
    available, forecast = states[:, 0] + 1 + states[:, 4], states[:, 1]
    demand = rng.gamma(12, np.exp(forecast) / 12)
    sales = np.minimum(available, demand)
    next_stock = (0.97 * (available - sales)).clip(0, 8)
    rewards = 500 * sales - 280 * (1 + actions[:, 0]) - 45 * next_stock - 100 * (demand - sales)
    next_forecast = rng.normal(0.93 * forecast, 0.11)
    return np.column_stack([next_stock, next_forecast, actions, states[:, 2:4]]), rewards, False


def _step_ship(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A ship's autopilot with a rate-limited rudder, a drifting wave moment and random course changes."""
    heading_error, yaw_rate, rudder, wave_moment = states.T
    next_rudder = rudder + (actions[:, 0] - rudder).clip(-0.4, 0.4)
    next_rate = rng.normal(0.92 * yaw_rate - 0.06 * yaw_rate**3 + 0.18 * next_rudder + wave_moment / 12, 0.02)
    course_changes = (rng.random(len(states)) < 0.025) * rng.uniform(-1.2, 1.2, len(states))
    next_error = (heading_error + 0.15 * next_rate + course_changes).clip(-3, 3)
    next_states = np.column_stack([next_error, next_rate, next_rudder, rng.normal(0.9 * wave_moment, 0.2)])
    return next_states, -np.log1p(8 * heading_error**2) - 0.2 * rudder**2, False


def _step_microgrid(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """An island grid whose diesel generator and battery hold the frequency against load steps."""
    frequency, generation, charge, load = states.T
    next_charge = (charge - 0.05 * actions[:, 1]).clip(-1, 1)
    discharge = 12 * (charge - next_charge)
    next_frequency = rng.normal(0.8 * frequency + 0.5 * (generation + discharge - load), 0.03)
    next_load = np.where(rng.random(len(states)) < 0.05, rng.uniform(-0.7, 0.7, len(states)), load)
    next_generation = rng.normal(0.85 * generation + 0.15 * actions[:, 0], 0.01)
    costs = 0.02 * frequency**2 + 0.004 * discharge**2 + 0.002 * (1 + generation) ** 2
    return np.column_stack([next_frequency, next_generation, next_charge, next_load]), -costs, False


def _step_fiber_tower(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A draw tower that earns its length of optical fiber within tolerance, until tension breaks it."""
    (furnace_heat, speed, diameter_error), (power, capstan) = states.T, actions.T
    next_error = 0.7 * diameter_error + 0.25 * furnace_heat - 0.2 * speed
    means = np.column_stack([0.88 * furnace_heat + 0.12 * power, 0.6 * speed + 0.4 * capstan, next_error])
    tension = (1.2 + speed) * np.exp(-0.7 * furnace_heat)
    has_broken = rng.random(len(states)) < (0.004 * tension**5).clip(0, 0.4)
    rewards = 0.5 + 12 * (1.2 + speed).clip(0) * np.exp(-2 * diameter_error**2 - 0.6 * furnace_heat**2)
    return rng.normal(means, [0.06, 0.03, 0.06]), rewards, has_broken


def _step_compressor(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A gas compressor that earns its delivery, and trips when its flow falls below the surge line."""
    (pressure, flow, offtake), recycle = states.T, (actions[:, 0] + 1) / 2
    next_pressure = 0.85 * pressure + 0.15 * (1.4 - 0.5 * flow**2)
    next_flow = 0.65 * flow + 0.35 * (0.6 + 0.25 * offtake + 0.7 * recycle)
    next_states = rng.normal(np.column_stack([next_pressure, next_flow, 0.92 * offtake]), [0.015, 0.03, 0.22])
    rewards = (2.2 * pressure * (1 - 0.75 * recycle)).clip(0.05)
    return next_states, rewards, next_states[:, 1] < 0.6 * next_states[:, 0]


def _step_plasma_etcher(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A lot of four wafers, where three recipe settings correct etch depth, uniformity and wall angle."""
    errors, deposit = states[:, :3], states[:, 3:]
    effects = np.tanh(actions) @ [[0.8, 0.2, 0], [-0.25, 0.6, 0.15], [0.1, -0.2, 0.7]]
    next_errors = rng.normal(0.8 * errors + effects * (1 - 0.3 * deposit) + [0.25, -0.15, 0.1] * deposit, 0.1)
    next_deposit = rng.normal(deposit + 0.1 + 0.04 * actions[:, :1], 0.01)
    return np.hstack([next_errors, next_deposit]), 95 * np.exp(-np.square(next_errors) @ [1.2, 0.8, 1]), False


def _step_clearance_sale(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A six-week clearance sale whose customers compare each price with earlier prices."""
    (stock, appeal, reference_price), price = states.T, 1 + 0.6 * actions[:, 0]
    demand = rng.lognormal(appeal - 1.6 * price + 0.8 * (reference_price - price), 0.2)
    sales = np.minimum(stock, demand)
    next_appeal = rng.normal(appeal - 0.08, 0.06)
    next_states = np.column_stack([stock - sales, next_appeal, 0.6 * reference_price + 0.4 * price])
    return next_states, 8_000 * (price - 0.2) * sales - 200 * stock, False


def _step_gantry_crane(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A gantry crane that pays for time and sway until its load is at rest above the target."""
    position, speed, sway, sway_rate = states.T
    next_speed = rng.normal(0.75 * speed + 0.25 * actions[:, 0], 0.02)
    next_rate = rng.normal(0.92 * sway_rate - 0.4 * np.sin(sway) - 0.5 * (next_speed - speed), 0.015)
    next_position = (position + 0.2 * next_speed).clip(-3, 3)
    next_states = np.column_stack([next_position, next_speed, sway + 0.4 * next_rate, next_rate])
    return next_states, -2 - 15 * sway**2, (np.abs(next_states) < [0.2, 0.25, 0.15, 0.15]).all(1)


def _step_grain_dryer(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A batch dryer that pays for fuel, and sells the dry grain at a price that heat damage lowers."""
    (moisture, heat, damage), (burner, fan) = states.T, (actions.T + 1) / 2
    evaporation = 0.12 * moisture * (0.1 + heat.clip(0)) * (0.3 + fan)
    next_heat = 0.8 * heat + 0.4 * burner - 0.1 * fan * heat - 0.5 * evaporation
    means = np.column_stack([moisture - evaporation, next_heat, damage + 0.08 * (heat - 0.7).clip(0) ** 2])
    next_states = rng.normal(means, [0.008, 0.04, 0.001])
    is_dry = next_states[:, 0] < 0.3
    return next_states, is_dry * 300 * np.exp(-damage) - 3 - 4 * burner - 3 * fan**2, is_dry


def _step_wind_turbine(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A wind turbine with pitch and torque commands, which earns its power less a cost of overspeed."""
    (rotor_speed, pitch, wind), (pitch_command, torque) = states.T, (actions.T + 1) / 2
    drive = (1 + 0.3 * wind).clip(0) ** 2 * (1 - 0.8 * pitch) * (1.4 - 0.5 * rotor_speed)
    next_speed = rng.normal(rotor_speed + 0.2 * (drive - 1.2 * torque * np.tanh(3 * rotor_speed)), 0.015)
    next_wind = 0.94 * wind + rng.laplace(0, 0.18, len(states))
    next_states = np.column_stack([next_speed.clip(0, 3), 0.7 * pitch + 0.3 * pitch_command, next_wind])
    return next_states, 3 * torque * rotor_speed - 10 * (rotor_speed - 1.2).clip(0) ** 2, False


def _step_aeration_basin(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A wastewater basin with a blower and carbon dosing, which pays for both and for effluent nitrogen."""
    (ammonium, nitrate, oxygen, carbon, influent), (blower, dose) = states.T, (actions.T + 1) / 2
    nitrified = 0.4 * ammonium / (0.6 + ammonium) * oxygen / (0.4 + oxygen)
    denitrified = 0.5 * nitrate * carbon / (0.5 + carbon) * 0.5 / (0.5 + oxygen)
    inflows = [0.16 * influent - nitrified, nitrified - denitrified, 0.6 * blower - 0.8 * nitrified]
    changes = np.column_stack([*inflows, 0.2 * dose - 0.5 * denitrified, np.full(len(states), 0.04)])
    means = (states * [0.93, 0.93, 0.7, 0.85, 0.96] + changes).clip(0.005)
    costs = 14 * ammonium**2 + 5 * nitrate + 12 * blower**2 + 5 * dose
    return means * rng.lognormal(0, [0.03, 0.03, 0.05, 0.03, 0.08], states.shape), -costs, False


def _step_press_maintenance(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A stamping press that in each shift produces, is lubricated at reduced output, or is overhauled."""
    wear, friction = states.T
    next_wear = (wear + rng.gamma(2, 0.01 + 0.03 * friction)) * np.array([1, 1, 0.1])[actions]
    next_friction = (friction + rng.uniform(0.03, 0.15, len(states))) * np.array([1, 0.25, 0.25])[actions]
    revenue = 70 * np.array([1, 0.7, 0])[actions] / (1 + 2 * wear**2)
    return np.column_stack([next_wear, next_friction]).clip(0, 2), revenue - 60 * (actions == 2), False


def _step_radio_link(states: np.ndarray, actions: np.ndarray, rng: Generator) -> StepResult:
    """A radio with a packet buffer that selects one of three modulation rates on a fading channel."""
    signal, interference, backlog = states.T
    margin = signal - interference - np.array([-1.3, -0.2, 0.7])[actions]
    is_received = rng.logistic(0, 0.22, len(states)) < margin
    remaining = (backlog - is_received * np.array([0.1, 0.22, 0.36])[actions]).clip(0)
    next_backlog = (remaining + 0.04 * rng.poisson(3, len(states))).clip(0, 3)
    next_channel = rng.normal(states[:, :2] * [0.9, 0.7], [0.3, 0.2])
    return np.column_stack([next_channel, next_backlog]), -0.1 * backlog - 0.08 * ~is_received, False


HELD_OUT_SYSTEMS: dict[str, System] = {
    "paper machine, skewed noise": System(
        lambda count, rng: rng.normal(0, [0.5, 0.6, 0.3], (count, 3)),
        _step_paper_machine,
        behavior_gains=[[-0.2, 0.0], [0.0, 0.15], [0.1, 0.05]],
        tuned_gains=[[-1.3, 0.3], [-0.9, 0.8], [-0.1, 0.15]],
        action_noise=0.2,
        episode_count=120,
        episode_lengths=(90, 90),
    ),
    "fishery, multiplicative noise": System(
        lambda count, rng: rng.uniform([0.3, 0.3], [1.2, 1.8], (count, 2)),
        _step_fishery,
        behavior_gains=[[0.0], [0.3], [-0.3]],
        tuned_gains=[[-0.2], [0.2], [-0.35]],
        action_noise=0.12,
        episode_count=150,
        episode_lengths=(40, 40),
        layout="steps",
    ),
    "rolling mill, dead time": System(
        lambda count, rng: rng.normal(0, 0.45, (count, 7)) * (np.arange(7) < 3),
        _step_rolling_mill,
        behavior_gains=[[-0.25, 0.0], [0.0, -0.15], [0.0, 0.0], [0.05, 0.0]],
        tuned_gains=[[-0.35, 0.15], [-0.1, -0.65], [-0.7, 0.2], [-0.05, -0.05]],
        action_noise=0.1,
        episode_count=120,
        episode_lengths=(100, 100),
    ),
    "warehouse, lead time": System(
        lambda count, rng: rng.uniform([0, -0.4, -0.3, -0.3, -0.3], [2, 0.4, 0.3, 0.3, 0.3], (count, 5)),
        _step_warehouse,
        behavior_gains=[[-0.1], [0.2], [0.22]],
        tuned_gains=[[-0.3], [0.9], [0.1]],
        action_noise=0.3,
        episode_count=250,
        episode_lengths=(52, 52),
    ),
    "ship autopilot, course changes": System(
        lambda count, rng: rng.normal(0, [0.6, 0.15, 0.1, 0.4], (count, 4)),
        _step_ship,
        behavior_gains=[[-0.35], [-0.2], [0.0], [0.0], [0.05]],
        tuned_gains=[[-1.65], [-0.9], [0.2], [-0.4], [0.0]],
        action_noise=0.15,
        episode_count=90,
        episode_lengths=(180, 180),
    ),
    "microgrid, load steps": System(
        lambda count, rng: rng.uniform(-0.5, 0.5, (count, 4)),
        _step_microgrid,
        behavior_gains=[[-0.3, -0.15], [0.0, 0.0], [0.0, 0.1], [0.0, 0.0], [0.0, 0.0]],
        tuned_gains=[[-1.55, -1.45], [-0.25, -0.2], [-0.4, 0.45], [0.55, 1.0], [-0.25, 0.15]],
        action_noise=0.07,
        episode_count=110,
        episode_lengths=(120, 120),
        layout="steps",
    ),
    "fiber draw tower, uneven episodes with breaks": System(
        lambda count, rng: rng.uniform([-0.4, -0.6, -0.4], [0.4, 0, 0.4], (count, 3)),
        _step_fiber_tower,
        behavior_gains=[[-0.3, 0.1], [0.0, 0.0], [0.0, 0.2], [0.0, -0.1]],
        tuned_gains=[[-0.3, 0.6], [0.0, 0.0], [-0.55, 0.0], [0.7, 0.0]],
        action_noise=0.25,
        episode_count=220,
        episode_lengths=(40, 140),
    ),
    "compressor, uneven episodes with surge trips": System(
        lambda count, rng: rng.uniform([0.85, 0.8, -0.6], [1.1, 1.1, 0.8], (count, 3)),
        _step_compressor,
        behavior_gains=[[0.0], [-0.3], [-0.2], [0.1]],
        tuned_gains=[[0.05], [-0.6], [-1.0], [0.05]],
        action_noise=0.3,
        episode_count=150,
        episode_lengths=(50, 200),
    ),
    "plasma etcher, very short episodes": System(
        lambda count, rng: rng.uniform([-0.8, -0.8, -0.8, 0], [0.8, 0.8, 0.8, 0.8], (count, 4)),
        _step_plasma_etcher,
        behavior_gains=[[-0.3, 0.0, 0.0], [0.0, -0.2, 0.0], [0.0, 0.0, -0.3], [0.0, 0.0, 0.0]],
        tuned_gains=[[-1.4, 0.25, -0.25], [-0.35, -1.1, 0.3], [0.1, -0.05, -1.25], [-0.2, 0.2, -0.1]],
        action_noise=0.18,
        episode_count=1_200,
        episode_lengths=(4, 4),
    ),
    "clearance sale, very short episodes": System(
        lambda count, rng: rng.uniform([0.6, -0.3, 0.9], [1.8, 0.6, 1.3], (count, 3)),
        _step_clearance_sale,
        behavior_gains=[[-0.2], [0.1], [0.0], [0.1]],
        tuned_gains=[[-0.4], [0.55], [0.1], [0.3]],
        action_noise=0.22,
        episode_count=1_300,
        episode_lengths=(6, 6),
    ),
    "gantry crane, shuffled tuples with terminals": System(
        lambda count, rng: rng.uniform([-2.8, -0.2, -0.2, -0.1], [-1, 0.2, 0.2, 0.1], (count, 4)),
        _step_gantry_crane,
        behavior_gains=[[-0.3], [0.0], [0.0], [0.0], [0.0]],
        tuned_gains=[[-0.75], [-0.3], [0.8], [0.4], [0.0]],
        action_noise=0.45,
        episode_count=450,
        episode_lengths=(120, 120),
        layout="tuples",
    ),
    "grain dryer, shuffled tuples with terminals": System(
        lambda count, rng: rng.uniform([0.8, 0, 0], [1.5, 0.3, 0.05], (count, 3)),
        _step_grain_dryer,
        behavior_gains=[[0.2, 0.0], [-0.2, 0.0], [0.0, 0.0], [0.05, 0.3]],
        tuned_gains=[[0.7, 0.2], [-0.15, 0.3], [0.35, -0.35], [0.2, 0.55]],
        action_noise=0.25,
        episode_count=500,
        episode_lengths=(150, 150),
        layout="tuples",
    ),
    "wind turbine, one continuous run": System(
        lambda count, rng: np.tile([1, 0.2, 0], (count, 1)),
        _step_wind_turbine,
        behavior_gains=[[0.6, 0.5], [0.0, 0.0], [0.1, 0.0], [-0.8, -0.5]],
        tuned_gains=[[0.4, 0.7], [-0.75, 0.75], [-0.1, 0.6], [-2.2, -0.4]],
        action_noise=0.15,
        episode_count=1,
        episode_lengths=(15_000, 15_000),
    ),
    "aeration basin, one continuous run": System(
        lambda count, rng: np.tile([0.6, 0.8, 0.6, 0.4, 1], (count, 1)),
        _step_aeration_basin,
        behavior_gains=[[0.1, 0.0], [0.0, 0.1], [-0.3, 0.0], [0.0, 0.0], [0.0, 0.0], [0.35, -0.5]],
        tuned_gains=[[0.25, 0.05], [-0.1, -0.1], [-1.15, 0.45], [-0.2, -0.15], [0.65, 0.25], [0.0, -0.55]],
        action_noise=0.1,
        episode_count=1,
        episode_lengths=(10_080, 10_080),
    ),
    "press maintenance, discrete actions": System(
        lambda count, rng: rng.uniform([0, 0], [0.7, 0.6], (count, 2)),
        _step_press_maintenance,
        behavior_gains=[[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [0.0, -1.0, -1.4]],
        tuned_gains=[[-0.5, 0.65, 1.65], [-0.05, 0.7, -0.4], [0.0, -1.15, -0.75]],
        action_noise=0.1,
        episode_count=140,
        episode_lengths=(75, 75),
        is_discrete=True,
    ),
    "radio link, discrete actions": System(
        lambda count, rng: rng.uniform([-1, -0.4, 0], [1, 0.4, 1], (count, 3)),
        _step_radio_link,
        behavior_gains=[[-0.5, 0.0, 0.5], [0.0, 0.0, 0.0], [0.0, 0.0, 0.0], [0.45, 0.0, -0.8]],
        tuned_gains=[[-0.85, 0.5, 0.15], [0.25, -0.45, -0.25], [-0.1, 0.2, -0.35], [0.45, 0.25, -0.7]],
        action_noise=0.3,
        episode_count=200,
        episode_lengths=(64, 64),
        is_discrete=True,
    ),
}
