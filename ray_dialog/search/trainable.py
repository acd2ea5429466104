"""The Tune `Trainable` of a trial, which runs a `Trainer` one validation at a time."""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, replace
from math import inf
from typing import Any, NamedTuple

import ray
from ray import tune

from ray_dialog.distributed.launch import ResourceAllocation
from ray_dialog.distributed.placement_group import PlacementRequest
from ray_dialog.errors import DivergedError, UserError
from ray_dialog.storage.models import has_model
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.search_directory import SearchDirectory, Trial, ValidationResult
from ray_dialog.tasks.metric_counts import resolve_metric
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.schedule import count_epochs_seen
from ray_dialog.training.trainer import Trainer
from ray_dialog.workers.allocator import claim_process

TuneResult = dict[str, Any]


class TrialPayload(NamedTuple):
    """The complete input of a trial, which reads no file outside the search directory."""

    trial: Trial
    search_path: str
    metric: str
    allocation: ResourceAllocation
    experiment: Experiment
    """With empty `splits`."""
    signatures: list[str]
    """From the driver, which has the user's key."""
    splits_ref: Any
    """The experiment's splits, which the object store holds once for all trials."""


class Trainable(tune.Trainable):
    """Has no Tune checkpoint: a retry resumes from the trial's run directory.

    Its config has `payload_store` (an actor name), `trial_name` and `placement_request` (JSON).
    """

    _results: Generator[TuneResult, None, None]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        request = PlacementRequest(*json.loads(config["placement_request"]))
        # An empty first bundle schedules the trial's process on the node of its first actor.
        head_bundles: list[dict[str, float]] = [{}] if request.bundle_indices else []
        return tune.PlacementGroupFactory(
            head_bundles + request.bundles,
            request.strategy,
            bundle_label_selector=request.label_selectors,
        )

    def setup(self, config: dict[str, Any]) -> None:
        claim_process()
        self._results = _run_trial(config["payload_store"], config["trial_name"])

    def step(self) -> TuneResult:
        try:
            return next(self._results)
        except DivergedError as error:
            return {"done": True, "status": "diverged", "error": str(error)}

    def cleanup(self) -> None:
        self._results.close()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reuse this process for the next trial, which saves the seconds of importing torch."""
        self.cleanup()
        self.setup(new_config)
        return True


def _run_trial(store_name: str, trial_name: str) -> Generator[TuneResult, None, None]:
    """Yield a result for each validation of the trial's stage. The last one has `done`."""
    wrapped_ref: Any = ray.get(ray.get_actor(store_name).get_ref.remote(trial_name))
    payload: TrialPayload = ray.get(wrapped_ref)[0]
    trial, directory = payload.trial, SearchDirectory(payload.search_path)
    if not directory.identity.exists():
        raise UserError(
            f"Node {ray.util.get_node_ip_address()} can't access {directory.path}. "
            "On a cluster, --out must be a URL or on a shared file system."
        )
    experiment = replace(payload.experiment, splits=ray.get(payload.splits_ref))
    epochs_seen = count_epochs_seen(experiment.steps, experiment.splits["train"].rows)
    stage = "phi" if trial.is_phi else "main"
    last_step = max(step.number for step in experiment.steps if step.stage == stage)
    run, phi_run = directory.get_run_directory(trial), None
    if trial.phi and not trial.is_phi:
        phi_run = directory.get_run_directory(replace(trial, name=trial.phi))
    records = _iter_validation_records(experiment, run, payload, phi_run, last_step)
    best_score = -inf  # without φ, at whose score ASHA would see only ties
    with closing(records):
        for record in records:
            if record["stage"] != stage:
                continue
            step, metrics = record["step"], record["validation"]
            best_score = max(best_score, metrics[resolve_metric(payload.metric, metrics)])
            epochs, phi_metrics = epochs_seen[step - 1], record.get("phi_validation")
            validation = ValidationResult(step, epochs, record["seconds"], metrics, phi_metrics)
            result = {"validation": asdict(validation), "epochs": validation.epochs}
            if step == last_step:
                break
            # ASHA never stops a trial that reports no score.
            yield result if trial.baseline or trial.is_phi else result | {"score": best_score}
    yield result | {"done": True, "status": "finished"}


def _iter_validation_records(
    experiment: Experiment,
    run: RunDirectory,
    payload: TrialPayload,
    phi_run: RunDirectory | None,
    last_step: int,
) -> Generator[dict[str, Any], None, None]:
    """Train up to `last_step`, and yield each validated step's record once, in order.

    This includes the records of earlier attempts. The last is yielded after all files are saved.
    """
    stored_records = {r["step"]: r for r in run.read_metrics() if "validation" in r}
    last_record = stored_records.pop(last_step, None)
    yield from stored_records.values()
    is_phi_only = last_step < len(experiment.steps)
    if not (is_phi_only and last_record and has_model(run.phi)):
        trainer = Trainer(experiment, run, None, payload.allocation, phi_run, payload.signatures)
        with trainer:
            while record := trainer.train_until_validation():
                trainer.wait_for_save()
                if record["step"] == last_step:
                    last_record = record
                    break
                if record["step"] not in stored_records:
                    yield record
            if not is_phi_only:
                trainer.train()  # the final evaluation and result.json
    assert last_record is not None
    yield last_record
