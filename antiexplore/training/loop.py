"""The training loop of one population, offline or online: stepping, logging, saving and signal handling."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

from antiexplore.agents.on_policy import OnPolicyConfig
from antiexplore.config.schema import RunConfig
from antiexplore.engine.devices import choose_device, describe_device
from antiexplore.envs.factory import EnvError
from antiexplore.evaluation.evaluator import NOT_EVALUATED, Evaluator
from antiexplore.runs.populations import format_dataset_names
from antiexplore.runs.run import Run
from antiexplore.training.checkpoint_writer import CheckpointWriter, Snapshot
from antiexplore.training.collector import OnlineCollector
from antiexplore.training.learner import Learner
from antiexplore.training.loggers import ProgressLogger, create_metrics_loggers
from antiexplore.training.multi_dataset import MultiDatasetSource
from antiexplore.training.rollout_collector import RolloutCollector
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger
from antiexplore.utils.processes import (
    SIGNAL_TIMEOUT_SECONDS,
    DeferredSignals,
    EnvironmentHangError,
    get_core_count,
)

SIGNAL_POLL_SECONDS = 0.1  # the interval at which signals are checked while waiting for an evaluation


def train_population(runs: Sequence[Run], step: int) -> None:
    """Train `runs` together from `step` to their last step. The caller holds their locks."""
    title = (
        f"{runs[0].algorithm.name} on {format_dataset_names(run.dataset.name for run in runs)} × {len(runs)}"
    )
    logger.info(f"{title}: resuming from step {step:,}" if step else f"{title}: starting")
    now = time.monotonic()
    with ExitStack() as stack:
        evaluator = stack.enter_context(create_evaluator(runs))
        env_factories = list({id(run.dataset): run.dataset.simulator for run in runs}.values())
        with evaluator.run_smoke_test(env_factories) if evaluator else nullcontext():
            learner = stack.enter_context(closing(create_learner(runs, step)))
        # Backdate each start time by the seconds that the run had trained up to `step`.
        start_times = {run: now - run.truncate_to_step(step, NOT_EVALUATED) for run in runs}
        runtime_metadata = {
            "hardware": describe_device(learner.device),
            "precision": learner.precision,
            "population": len(runs),
        }
        metrics_loggers = stack.enter_context(create_metrics_loggers(runs))
        writer = stack.enter_context(CheckpointWriter(runs, evaluator, metrics_loggers, runtime_metadata))
        progress = stack.enter_context(ProgressLogger(title, step, runs[0].config.steps))
        _TrainingLoop(runs, learner, writer, progress, start_times).run_to_completion()


def create_learner(runs: Sequence[Run], step: int = 0) -> Learner:
    """Create the learner of a population. Unless `step` is 0, every run must have a checkpoint there."""
    agent_class, dataset = runs[0].algorithm.agent_class, runs[0].dataset
    precision = runs[0].resolve_precision()
    configs = [replace(run.config, precision=precision) for run in runs]
    states = [run.directory.read_checkpoint(step) for run in runs if step]
    if any(run.dataset is not dataset for run in runs):
        source = MultiDatasetSource([run.dataset.transitions for run in runs])
        return Learner(agent_class, configs, source, step, states)
    if not configs[0].online:
        return Learner(agent_class, configs, dataset.transitions, step, states)
    if isinstance(configs[0], OnPolicyConfig):
        rollouts = RolloutCollector(configs[0], dataset, len(runs), step, states)
        return Learner(agent_class, configs, rollouts, step, states)
    states = states or [run.parent.load_weights() for run in runs if run.parent]
    collector = OnlineCollector(configs[0], dataset, [run.load_transition_log(step) for run in runs])
    return Learner(agent_class, configs, collector, step, states)


def create_evaluator(runs: Sequence[Run]) -> Evaluator | nullcontext[None]:
    """Return a context manager for the population's evaluator, which is None without a simulator."""
    config, env_factory = runs[0].config, runs[0].dataset.simulator
    reserved_cores = int(choose_device(config.device).type != "cpu")  # One core keeps feeding the GPU.
    worker_count = min(max(1, get_core_count() - reserved_cores), len(runs) * config.eval_episodes)
    return Evaluator(env_factory, config.eval_episodes, worker_count) if env_factory else nullcontext()


class _TrainingLoop:
    """Advances a learner, and hands snapshots to the writer. A stop signal first saves a checkpoint."""

    def __init__(
        self,
        runs: Sequence[Run],
        learner: Learner,
        writer: CheckpointWriter,
        progress: ProgressLogger,
        start_times: dict[Run, float],
    ) -> None:
        self._learner, self._writer, self._progress = learner, writer, progress
        self._config, self._start_times = runs[0].config, start_times
        # By index in the population. A diverged run is removed here, but keeps its slice of the tensors.
        self._active_runs = dict(enumerate(runs))
        self._checkpoint_step = learner.step
        self._signals = DeferredSignals(lambda: learner.data_source.is_in_env_step)

    def run_to_completion(self) -> None:
        with self._signals:
            try:
                self._run_steps()
            except EnvError:
                self._save_checkpoint()
                raise
            except EnvironmentHangError:
                self._save_checkpoint()
                raise UserError(
                    f"env.step() did not return within {SIGNAL_TIMEOUT_SECONDS} s of a stop signal. "
                    f"Saved a checkpoint at step {self._learner.step:,}."
                ) from None
        self._progress.show_evaluations(self._writer.latest_evaluations.values())

    def _run_steps(self) -> None:
        learner, config = self._learner, self._config
        if learner.step == config.steps:  # The run stopped between its last checkpoint and that evaluation.
            self._submit_snapshots(log=True, checkpoint=True, evaluate=True)
        elif not learner.step:
            self._submit_snapshots()  # creates run.json
        while self._active_runs and learner.step < config.steps:
            log_step = _compute_next_log_step(learner.step, config)
            while learner.step < log_step:
                self._handle_signals()
                if learner.is_due_to_compile:
                    self._compile_update()
                step_count = min(learner.step_stride, log_step - learner.step)
                learner.advance(step_count)
                self._progress.add_steps(step_count)
            evaluate = log_step == config.steps or log_step % config.eval_every == 0
            checkpoint = evaluate or log_step % config.checkpoint_every == 0
            self._submit_snapshots(log=True, checkpoint=checkpoint, evaluate=evaluate)
            # A GPU trains during an evaluation. On a CPU the two would compete for the same cores.
            self._wait_for_evaluations(max_pending=int(learner.device.type != "cpu"))
        self._wait_for_evaluations(max_pending=0)
        self._writer.wait_for_writes()

    def _handle_signals(self) -> None:
        if self._signals.pending:
            self._save_checkpoint()
            with self._signals.deliver_signals():
                pass

    def _compile_update(self) -> None:
        try:
            with self._signals.deliver_signals():  # Compilation is slow, and safe to interrupt.
                self._learner.updater.prepare_update()
        except (KeyboardInterrupt, SystemExit):
            self._save_checkpoint()
            raise

    def _wait_for_evaluations(self, max_pending: int) -> None:
        while not self._writer.wait_for_evaluations(max_pending, SIGNAL_POLL_SECONDS):
            self._handle_signals()
        self._progress.show_evaluations(self._writer.latest_evaluations.values())

    def _save_checkpoint(self) -> None:
        """Save the current step before an early exit."""
        logger.info(f"Saving at step {self._learner.step:,}. Run the same command to resume.")
        if self._checkpoint_step != self._learner.step:
            self._submit_snapshots(checkpoint=True)
        self._writer.wait_for_writes()

    def _submit_snapshots(self, log: bool = False, checkpoint: bool = False, evaluate: bool = False) -> None:
        snapshots = self._take_snapshots(log, checkpoint, evaluate)
        try:
            indices = [index for index, snapshot in snapshots.items() if snapshot.state]
            graphs = self._learner.exporter.export_graphs(indices)
        except UserError:  # Keep the checkpoints even though the policies cannot be exported.
            self._writer.submit_snapshots(
                [replace(snapshot, evaluate=False) for snapshot in snapshots.values()]
            )
            raise
        for index, graph in graphs.items():
            policy = snapshots[index].run.dataset.create_policy(graph)
            snapshots[index] = replace(snapshots[index], policy=policy)
        self._writer.submit_snapshots(list(snapshots.values()))
        if checkpoint:
            self._checkpoint_step = self._learner.step
        for index, snapshot in snapshots.items():
            if snapshot.divergence_cause:
                del self._active_runs[index]
                self._progress.warn_once(snapshot.run, "diverged", f"diverged: {snapshot.divergence_cause}.")
            elif snapshot.metrics and (symptom := self._learner.find_symptom(index, snapshot.metrics)):
                self._progress.warn_once(snapshot.run, "symptom", symptom)

    def _take_snapshots(self, log: bool, checkpoint: bool, evaluate: bool) -> dict[int, Snapshot]:
        """Return a snapshot of each active run, without its policy."""
        learner, step = self._learner, self._learner.step
        # Diagnostics do not count: one that overflows on random actions is no reason to stop a run.
        nonfinite = (learner.find_nonfinite_weights() if checkpoint else {}) | learner.find_nonfinite_losses()
        metrics = learner.collect_metrics() if log else [{}] * len(learner.runs)
        states = learner.get_states() if checkpoint else None
        collected = learner.data_source.take_collected_data()
        # Q-values are checked only at the end, because an ensemble's can overshoot and then recover.
        causes = (learner.find_diverged_q_values(metrics) if step == self._config.steps else {}) | nonfinite
        return {
            index: Snapshot(
                run=run,
                step=step,
                seconds=round(time.monotonic() - self._start_times[run], 2),
                metrics=metrics[index],
                collected=collected[index],
                state=states[index] if states and index not in nonfinite else None,
                evaluate=evaluate and index not in causes,
                divergence_cause=causes.get(index),
            )
            for index, run in self._active_runs.items()
        }


def _compute_next_log_step(step: int, config: RunConfig) -> int:
    """Return the first step after `step` at which a log, an evaluation or a checkpoint is due."""
    intervals = config.log_every, config.eval_every, config.checkpoint_every
    return min(config.steps, *((step // interval + 1) * interval for interval in intervals))
