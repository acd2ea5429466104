"""The loop that runs every algorithm: resume, step, validate, log and save."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import takewhile
from time import perf_counter
from typing import Any, Self

from ray_dialog.distributed.executor import Executor, LearnerLostError, Ref
from ray_dialog.distributed.launch import ResourceAllocation, start_executor
from ray_dialog.distributed.prefetch import prefetch_items
from ray_dialog.distributed.reply_recording import RecordingExecutor
from ray_dialog.distributed.restart_tracker import RestartTracker
from ray_dialog.encoding.rows import iter_dialog_ids
from ray_dialog.errors import DivergedError, UserError
from ray_dialog.models.losses import Metrics
from ray_dialog.storage.checkpoints import Checkpoint, TrainerState, load_latest_checkpoint
from ray_dialog.storage.json_files import read_json, write_json
from ray_dialog.storage.models import has_model
from ray_dialog.storage.paths import copy_path
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.split_record import ensure_split_record
from ray_dialog.storage.tensor_files import compute_arrays_sha256
from ray_dialog.training.best_model import (
    Candidate,
    describe_selection,
    ensure_best_model,
    is_phi_candidate,
)
from ray_dialog.training.callbacks import TrainerCallback
from ray_dialog.training.checkpoint_manager import CheckpointManager
from ray_dialog.training.error_context import annotate_errors
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.run_result import compute_run_result
from ray_dialog.training.runtime_info import describe_runtime, update_runtime_info
from ray_dialog.training.schedule import Stage, Step
from ray_dialog.training.signals import DeferredSignals, StopRequested
from ray_dialog.training.step_rollouts import get_step_rows, submit_step_rollout
from ray_dialog.training.validation import validate_phi, validate_snapshot
from ray_dialog.workers.allocator import release_free_memory
from ray_dialog.workers.base import Snapshot
from ray_dialog.workers.learner import GradientReport, Learner

MAX_CONSECUTIVE_SKIPS = 10


class Trainer:
    """A context manager that holds the run's lock and workers. Leaving it early stops the run.

    `allocation` is a search trial's share of the cluster. `phi_run` is a run that has completed
    the same φ stage, which this run then skips. `signatures` are those of `sign_settings`.
    """

    _executor: Executor
    _restarts: RestartTracker
    _checkpoints: CheckpointManager
    _state: TrainerState
    _stage: Stage | None
    """The stage that the learners have started."""
    _phi: Ref
    _round_snapshot: Ref
    """The weights that the current round samples from, while it has RL steps left."""
    _rollouts: Iterator[Ref] | None
    """The prefetched rollouts of those steps."""

    def __init__(
        self,
        experiment: Experiment,
        directory: RunDirectory,
        callback: TrainerCallback | None = None,
        allocation: ResourceAllocation | None = None,
        phi_run: RunDirectory | None = None,
        signatures: Sequence[str] = (),
    ) -> None:
        self._experiment, self._directory = experiment, directory
        self._config, self._steps = experiment.config, experiment.steps
        self._callback = callback or TrainerCallback()
        self._allocation, self._phi_run, self._signatures = allocation, phi_run, signatures
        self._signals, self._checkpoint_context = DeferredSignals(), ExitStack()
        self._is_restored = False
        self._weights_sha256: str | None = None

    def __enter__(self) -> Self:
        experiment, directory = self._experiment, self._directory
        if not directory.result.exists():
            self._config.check_services()
        with ExitStack() as stack:
            identity = experiment.resolved_settings, experiment.input_hashes, self._signatures
            stack.enter_context(directory.acquire_lock(*identity))
            corpus = {name: split.dialogs for name, split in experiment.splits.items()}
            ensure_split_record(directory, corpus)
            self._has_result = directory.result.exists()
            self._is_driver_restart = directory.metrics.exists()
            if self._has_result:
                result = read_json(directory.result)
                best = Candidate(result["best_step"], result["validation"])
                ensure_best_model(experiment, directory, [best])
            else:
                self._callback.on_activity("starting")
                # Recoveries have their own file, because restoring a checkpoint must keep them.
                self._restarts = RestartTracker(
                    self._config.settings.cluster.max_restarts,
                    directory.read_recovery_events(),
                    lambda events: write_json(directory.recoveries, {"events": events}),
                )
                executor = start_executor(self._config, self._restarts, self._allocation)
                self._executor = stack.enter_context(executor)
                if self._config.calls_endpoints:
                    self._executor = RecordingExecutor(self._executor, directory)
                stack.enter_context(self._signals)  # after Ray has set its SIGTERM handler
                stack.enter_context(self._checkpoint_context)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def train(self) -> None:
        """Run all remaining steps and the final evaluation, and write result.json."""
        while self.train_until_validation() is not None:
            pass
        if self._has_result or self._weights_sha256 is None:
            return
        release_free_memory()  # that of the steps and the last save
        self._callback.on_activity("final evaluation")
        with self._signals.allow_interrupts():
            result = compute_run_result(
                self._experiment, self._directory, self._executor, self._state, self._weights_sha256
            )
        result |= describe_selection(self._experiment, self._directory, result["best_step"])
        self._directory.confirm_lock()
        write_json(self._directory.result, result)
        self._has_result = True

    def train_until_validation(self) -> dict[str, Any] | None:
        """Return the record of the next validated step, or None if no step is left.

        If a learner is lost, the run continues from its last checkpoint.
        """
        while not self._has_result and self._weights_sha256 is None:
            try:
                if not self._is_restored:
                    self._restore_checkpoint()
                if record := self._run_steps():
                    return record
                self._finish_training()
            except LearnerLostError:
                self._checkpoint_context.close()
                self._is_restored = False
        return None

    def wait_for_save(self) -> None:
        """Block until the last validation's checkpoint and models are in storage."""
        if self._is_restored:
            self._checkpoints.wait_for_save()

    def _run_steps(self) -> dict[str, Any] | None:
        state = self._state
        try:
            while state.pending_metrics is not None or state.step < len(self._steps):
                if state.pending_metrics is None:
                    state.pending_metrics = self._run_step(self._steps[state.step])
                record = self._finish_step(state.pending_metrics)
                if "validation" in record:
                    return record
        except StopRequested:
            if state.step > self._saved_step:
                self._callback.on_activity("saving")
                self._save_checkpoint()
            self.wait_for_save()
            raise
        return None

    def _run_step(self, step: Step) -> Metrics:
        if step.stage != self._stage:
            self._start_stage(step.stage)
        reports = self._compute_gradients(step)
        with self._annotate_errors(step):
            arguments = step.lr, step.mean_token_count, reports
            metrics = self._executor.call_learners(Learner.apply_update, *arguments)[0]
        self._restarts.step = self._state.step = step.number
        self._check_divergence(metrics)
        if not self._is_within_rl_phase():
            self._round_snapshot = self._rollouts = None
        return metrics

    def _compute_gradients(self, step: Step) -> list[GradientReport]:
        call_learners = self._executor.call_learners
        if step.phase == "rl":
            self._rollouts = self._rollouts or self._prefetch_rollouts(step)
            rollout = next(self._rollouts)
            with self._signals.allow_interrupts(), self._annotate_errors(step):
                if self._experiment.training_algorithm.samples_episodes:
                    rows = get_step_rows(self._experiment, step)
                    return call_learners(
                        Learner.compute_episode_gradients, rollout, step.seed, rows
                    )
                return call_learners(Learner.compute_rl_gradients, rollout, step.seed)
        weight = self._config.settings.algorithm.keyword_weight if step.stage == "main" else 1.0
        with self._signals.allow_interrupts(), self._annotate_errors(step):
            rows = get_step_rows(self._experiment, step)
            return call_learners(Learner.compute_supervised_gradients, rows, step.seed, weight)

    def _prefetch_rollouts(self, first_step: Step) -> Iterator[Ref]:
        """Return the rollouts of the rest of the phase, submitted `cluster.prefetch` ahead."""
        if self._round_snapshot is None:
            self._round_snapshot = self._executor.submit_call(Learner, Learner.create_snapshot)
        remaining = (self._steps[i] for i in range(first_step.number - 1, len(self._steps)))
        steps = takewhile(lambda step: step.phase_key == first_step.phase_key, remaining)
        depth = self._config.settings.cluster.prefetch
        return prefetch_items(map(self._submit_rollout, steps), depth)

    def _submit_rollout(self, step: Step) -> Ref:
        sources = self._executor, self._round_snapshot, self._phi
        recording = self._executor.record_replies(f"step-{step.number:09d}")
        with self._signals.allow_interrupts(), self._annotate_errors(step), recording:
            return submit_step_rollout(self._experiment, step, *sources)

    def _finish_step(self, metrics: Metrics) -> dict[str, Any]:
        """Validate, log and save after the last update, as scheduled. Return its record."""
        state, step = self._state, self._last_step
        validation = self._run_validation(step) if step.validate else {}
        state.pending_metrics, state.seconds = None, perf_counter() - self._start_time
        position = {key: getattr(step, key) for key in ("stage", "epoch", "round", "phase")}
        progress = {"turns": step.turn_count, "lr": step.lr, "seconds": state.seconds}
        record = {"step": step.number} | position | progress | metrics | validation
        self._checkpoints.log_record(record)
        if step.validate or step.number % self._config.settings.train.checkpoint_every == 0:
            self._save_checkpoint()
        self._callback.on_step(record)
        return record

    def _run_validation(self, step: Step) -> dict[str, Any]:
        """φ is the last model of its stage. It competes at the main stage's first validation."""
        self._callback.on_activity("validation")
        start_time, experiment, checkpoints = perf_counter(), self._experiment, self._checkpoints
        with self._signals.allow_interrupts():
            snapshot = self._executor.submit_call(Learner, Learner.create_snapshot)
            model, scores = validate_snapshot(experiment, self._executor, snapshot, step.number)
        phi_validation = {}
        if step.stage == "main" and is_phi_candidate(experiment) and not checkpoints.has_candidates:
            phi = experiment.phi or checkpoints.load_phi()
            with self._signals.allow_interrupts():
                phi, phi_scores = validate_phi(experiment, self._executor, phi, model)
            phi_validation = {"phi_validation": phi.validation}
            if phi_scores:
                checkpoints.queue_model_if_best(phi, phi_scores)
        if step.stage == "main":
            checkpoints.queue_model_if_best(model, scores)
        elif self._steps[step.number].stage == "main":
            checkpoints.queue_phi(model)
        seconds = perf_counter() - start_time
        return {"validation": model.validation, **phi_validation, "validation_seconds": seconds}

    def _start_stage(self, stage: Stage) -> None:
        algorithm, weights = self._experiment.training_algorithm, self._experiment.initial_weights
        if stage == "main" and algorithm.needs_phi:
            phi = self._experiment.phi or self._checkpoints.load_phi()
            if algorithm.trains_phi and algorithm.starts_from_phi:
                weights = phi.weights
            if algorithm.scorers_run_phi:
                self._phi = self._executor.put_value(Snapshot.from_weights(phi.weights))
        weights_ref = self._executor.put_value(weights)
        self._executor.call_learners(Learner.start_stage, weights_ref, self._phi)
        self._stage = stage

    def _finish_training(self) -> None:
        self._checkpoints.restore_best_model()
        self._checkpoint_context.close()
        self._update_runtime_info()
        snapshot = self._executor.submit_call(Learner, Learner.create_snapshot)
        self._weights_sha256 = compute_arrays_sha256(self._executor.get_result(snapshot).weights)

    def _save_checkpoint(self) -> None:
        self._checkpoints.wait_for_save()  # first, so that at most one copy of the state exists
        executor, snapshot = self._executor, {}
        if self._is_within_rl_phase():
            snapshot = executor.get_result(self._round_snapshot).weights
        learner_state = executor.get_result(executor.submit_call(Learner, Learner.export_state))
        self._checkpoints.start_save(Checkpoint(self._state, learner_state, snapshot))
        self._saved_step = self._state.step
        self._restarts.reset_restart_counts()

    def _restore_checkpoint(self) -> None:
        """Initialize the learners and the loop from the last checkpoint, or for the first step."""
        self._stage = self._phi = self._round_snapshot = self._rollouts = None
        checkpoint = load_latest_checkpoint(self._directory.checkpoints)
        state = self._state = checkpoint.trainer_state if checkpoint else self._create_state()
        self._restarts.step = self._saved_step = state.step
        if self._is_driver_restart:
            self._restarts.record_event("driver", "was started again")
            self._is_driver_restart = False
        self._callback.on_start(self._steps, state.step)
        self._checkpoints = CheckpointManager(self._experiment, self._directory, state)
        self._checkpoint_context.callback(self._checkpoints.close)
        with self._signals.allow_interrupts():
            self._executor.initialize_learners()
        self._update_runtime_info()
        self._start_time = perf_counter() - state.seconds
        if checkpoint:
            self._start_stage(self._last_step.stage)
            learner_state = self._executor.put_value(checkpoint.learner_state)
            self._executor.call_learners(Learner.restore_state, learner_state)
            if self._is_within_rl_phase():
                if not checkpoint.snapshot:
                    raise UserError(f"The checkpoint of step {state.step} lacks its snapshot.")
                snapshot = Snapshot.from_weights(checkpoint.snapshot)
                self._round_snapshot = self._executor.put_value(snapshot)
        self._is_restored = True

    def _create_state(self) -> TrainerState:
        """The main stage creates a new optimizer, so `phi_run` only supplies φ and its metrics."""
        if self._phi_run is None:
            return TrainerState({})
        if not has_model(self._phi_run.phi):
            raise UserError(f"The shared φ in {self._phi_run.path} is missing.")
        copy_path(self._phi_run.phi, self._directory.phi)
        copy_path(self._phi_run.metrics, self._directory.metrics)
        record = self._phi_run.read_metrics()[-1]
        byte_count = self._directory.metrics.stat().st_size
        return TrainerState({}, record["step"], record["seconds"], byte_count)

    def _update_runtime_info(self) -> None:
        machines = self._executor.describe_machines()
        update_runtime_info(self._state, describe_runtime(self._config, machines))

    def _check_divergence(self, metrics: Metrics) -> None:
        state = self._state
        state.consecutive_skips = state.consecutive_skips + 1 if "skipped" in metrics else 0
        if state.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise DivergedError(
                f"Training diverged: the {MAX_CONSECUTIVE_SKIPS} updates up to step {state.step} "
                "were not finite, and none was applied. Start a new run with a lower train.lr."
            )

    @property
    def _last_step(self) -> Step:
        return self._steps[self._state.step - 1]

    def _is_within_rl_phase(self) -> bool:
        """Return whether the last step and the next one sample from the same snapshot."""
        step = self._last_step
        has_next_step = step.number < len(self._steps)
        is_same_phase = has_next_step and self._steps[step.number].phase_key == step.phase_key
        return step.phase == "rl" and is_same_phase

    def _annotate_errors(self, step: Step) -> AbstractContextManager[None]:
        rows = self._experiment.splits["train"].rows
        dialog_ids = iter_dialog_ids(rows[index] for index in step.row_indices)
        return annotate_errors(f"Step {step.number}", dialog_ids)
