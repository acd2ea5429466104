"""Ray Tune integration: Tune schedules, retries and stops the trials of a `TrialQueue`.

Tune's own state is discarded, because it is pickled and a later release might not read it. A
resumed search replays the stored validations to ASHA instead.
"""

import json
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_dialog.distributed.launch import ResourceAllocation
from ray_dialog.distributed.ray_runtime import pickle_local_modules_by_value
from ray_dialog.errors import RunError, UserError
from ray_dialog.patching import override_attribute, override_environment
from ray_dialog.search.payload_store import PayloadStore
from ray_dialog.search.resources import plan_trial
from ray_dialog.search.trainable import Trainable, TrialPayload
from ray_dialog.search.trial_queue import TrialQueue
from ray_dialog.storage.consent import sign_settings
from ray_dialog.storage.search_directory import Trial, TrialStatus, ValidationResult

_ASHA_MAX_EPOCHS = 10**6
"""In effect unlimited: trials end by their own schedule."""
_logger = logging.getLogger(__name__)


def run_trials(queue: TrialQueue, concurrency: int, scheduling_timeout: float) -> None:
    """Run the remaining trials of `queue`, at most `concurrency` at a time.

    Raises RunError if trials are pending, and none runs, for `scheduling_timeout` seconds.
    """
    if queue.is_exhausted:
        return
    variables = {
        "RAY_AIR_NEW_OUTPUT": "0",  # that output prints a banner, even with verbose=0
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # that handler returns as if the search were complete
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(concurrency),
        "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    }
    searcher, tune_logger = _QueueSearcher(queue, concurrency), logging.getLogger("ray.tune")
    try:
        with (
            override_environment(variables),
            override_attribute(tune_logger, "propagate", False),
            override_attribute(tune_logger, "handlers", [logging.NullHandler()]),
            TemporaryDirectory() as storage_path,
        ):
            tune.run(
                Trainable,
                search_alg=searcher,
                scheduler=_create_asha_scheduler(queue) if queue.search.options.asha else None,
                callbacks=[_QueueCallback(queue, searcher.running_trials, scheduling_timeout)],
                num_samples=-1,
                max_failures=queue.search.options.retries,
                raise_on_failed_trial=False,
                reuse_actors=True,
                storage_path=storage_path,
                trial_dirname_creator=lambda tune_trial: tune_trial.trial_id,
                verbose=0,
            )
    finally:
        ray.kill(searcher.payload_store)


def _create_asha_scheduler(queue: TrialQueue) -> ASHAScheduler:
    """Return a scheduler whose rungs already have the scores of the trials that have ended."""
    options = queue.search.options
    grace_epochs: Any = options.grace_epochs  # Tune annotates it as int, but accepts a float
    scheduler = ASHAScheduler(
        time_attr="epochs",
        metric="score",
        mode="max",
        max_t=_ASHA_MAX_EPOCHS,
        grace_period=grace_epochs,
        reduction_factor=options.reduction,
        stop_last_trials=False,
    )
    controller: Any = None  # ASHA does not use it
    for trial in queue.state.trials:
        if trial.has_ended and not trial.baseline:
            stub_trial: Any = SimpleNamespace(trial_id=trial.name)
            scheduler.on_trial_add(controller, stub_trial)
            for validation in trial.validations:
                score = trial.get_score(queue.search.metric, validation.epochs, include_phi=False)
                result = {"epochs": validation.epochs, "score": score}
                scheduler.on_trial_result(controller, stub_trial, result)
    return scheduler


class _QueueSearcher(Searcher):
    """Gives Tune the queue's trials, and stores the payload of each while it runs."""

    def __init__(self, queue: TrialQueue, concurrency: int) -> None:
        super().__init__("score", "max")
        self._queue, self._concurrency, self._store_name = queue, concurrency, uuid4().hex
        driver_node_id = ray.get_runtime_context().get_node_id()
        strategy = NodeAffinitySchedulingStrategy(driver_node_id, soft=False)
        options: Any = {"num_cpus": 0, "name": self._store_name, "scheduling_strategy": strategy}
        self.payload_store: Any = ray.remote(PayloadStore).options(**options).remote()
        self.running_trials: dict[str, Trial] = {}
        """By Tune's trial ID."""
        self._splits_refs: dict[int, Any] = {}
        """By the `id` of the splits, which the data cache keeps alive."""

    def suggest(self, trial_id: str) -> Any:
        queue = self._queue
        while len(self.running_trials) < self._concurrency and (trial := queue.start_next_trial()):
            try:
                config = self._prepare_trial(trial)
            except UserError as error:
                queue.end_trial(trial, "failed", str(error))
            else:
                self.running_trials[trial_id] = trial
                return config
        return Searcher.FINISHED if queue.is_exhausted else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.payload_store.delete_ref.remote(self.running_trials[trial_id].name)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the queue saves its own state."""

    def _prepare_trial(self, trial: Trial) -> dict[str, str]:
        """Store the trial's payload, and return its Tune config."""
        queue = self._queue
        settings, run = queue.build_settings(trial), queue.directory.get_run_directory(trial)
        if run.identity.exists():  # for example, its chat template keeps the date of its start
            settings = run.inherit_settings(settings)
        experiment = queue.data_cache.prepare_experiment(settings)
        pools, request = plan_trial(settings, queue.search.options.parallel)
        if id(experiment.splits) not in self._splits_refs:
            self._splits_refs[id(experiment.splits)] = ray.put(experiment.splits)
        trial.total_steps = len(experiment.steps)
        payload = TrialPayload(
            trial,
            str(queue.directory.path),
            queue.search.metric,
            ResourceAllocation(pools, request.bundle_indices),
            replace(experiment, splits={}),
            sign_settings(settings),
            self._splits_refs[id(experiment.splits)],
        )
        with pickle_local_modules_by_value():  # this trial may be the first to import a module
            payload_ref = ray.put(payload)
        ray.get(self.payload_store.put_ref.remote(trial.name, [payload_ref]))
        return {
            "payload_store": self._store_name,
            "trial_name": trial.name,
            "placement_request": json.dumps(request),
        }


class _QueueCallback(tune.Callback):
    """Passes Tune's events to the queue, and enforces the scheduling timeout.

    Updates are deferred to the end of Tune's step. In the other hooks, Tune would treat an
    exception on the driver, such as that of a full disk, as a failure of the trial.
    """

    def __init__(self, queue: TrialQueue, running_trials: dict[str, Trial], timeout: float) -> None:
        self._queue, self._running_trials, self._timeout = queue, running_trials, timeout
        self._stalled_seconds, self._last_step_time = 0.0, time.monotonic()
        self._pending_updates: deque[Callable[[], None]] = deque()

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        while self._pending_updates:
            self._pending_updates.popleft()()
        now, statuses = time.monotonic(), {trial.status for trial in trials}
        if "PENDING" in statuses and "RUNNING" not in statuses:
            self._stalled_seconds += min(now - self._last_step_time, 1)  # ignores driver pauses
        else:
            self._stalled_seconds = 0.0
        self._last_step_time = now
        if self._stalled_seconds > self._timeout:
            pending_trial = next(trial for trial in trials if trial.status == "PENDING")
            raise RunError(
                f"No trial could start for {self._timeout:g} s: the cluster can't schedule "
                f"{pending_trial.placement_group_factory.required_resources}. Add nodes and repeat "
                "the command, or raise cluster.recovery_timeout."
            )

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        if "validation" in result:
            running_trial = self._running_trials[trial.trial_id]
            validation = ValidationResult(**result["validation"])
            update = partial(self._queue.record_validation, running_trial, validation)
            self._pending_updates.append(update)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        result = trial.last_result
        self._end_trial(trial, result.get("status", "stopped"), result.get("error") or "")

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        name, cause = self._running_trials[trial.trial_id].name, _read_failure_cause(trial)
        _logger.warning("Trial %s restarts from its checkpoint. %s", name, cause)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        self._end_trial(trial, "failed", _read_failure_cause(trial))

    def _end_trial(self, tune_trial: Any, status: TrialStatus, error: str) -> None:
        trial = self._running_trials.pop(tune_trial.trial_id)
        self._pending_updates.append(partial(self._queue.end_trial, trial, status, error))


def _read_failure_cause(tune_trial: Any) -> str:
    # `get_pickled_error` reads a copy of this file, which Tune may not have made yet.
    path = tune_trial.pickled_error_file
    cause = getattr(pickle.loads(Path(path).read_bytes()), "cause", None) if path else None
    if cause is None:
        return "Its process or node was lost."
    return str(cause) or repr(cause)
