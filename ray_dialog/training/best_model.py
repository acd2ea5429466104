"""The candidates for a run's model/, and the restoration of a lost or damaged one."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ray_dialog.errors import UserError
from ray_dialog.models.spec import Weights
from ray_dialog.storage.checkpoints import load_checkpoint_weights
from ray_dialog.storage.model_integrity import delete_weights, load_intact_model
from ray_dialog.storage.models import SavedModel, load_model, save_model
from ray_dialog.storage.run_directory import (
    RunDirectory,
    get_selection_key,
    has_only_failed_references,
)
from ray_dialog.storage.tensor_files import CorruptFileError
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.settings import get_selection_metric

_logger = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """A validated model that may be the best."""

    step: int
    validation: dict[str, float]


def is_phi_candidate(experiment: Experiment) -> bool:
    """Return whether the main stage starts from φ, and φ competes with the models of that stage."""
    settings, algorithm = experiment.config.settings, experiment.training_algorithm
    init_from = settings.model.init_from
    starts_from_phi = algorithm.phi_path == init_from if init_from else algorithm.starts_from_phi
    return settings.train.select_phi and starts_from_phi


def get_phi_step(experiment: Experiment) -> int:
    """Return the last step of φ's stage, or 0 if the run has no such stage."""
    return next(step.number for step in experiment.steps if step.stage == "main") - 1


def find_candidates(records: Iterable[dict[str, Any]], phi_step: int) -> list[Candidate]:
    """Return the candidates in the `records` of metrics.jsonl, in the order of their steps."""
    return [
        Candidate(step, record[key])
        for record in records
        for step, key in ((phi_step, "phi_validation"), (record["step"], "validation"))
        if key in record and record["stage"] == "main"
    ]


def select_candidate(experiment: Experiment, candidates: Iterable[Candidate]) -> Candidate | None:
    """Return the best candidate by `train.select_by`. Of equal ones, the first wins.

    If every validation dialog has failed, the last step wins.
    """
    metric = get_selection_metric(experiment.resolved_settings)

    def get_key(candidate: Candidate) -> tuple[float, ...]:
        if has_only_failed_references(candidate.validation):
            return (candidate.step,)
        return get_selection_key(candidate.validation, metric)

    return max(candidates, key=get_key, default=None)


def ensure_best_model(
    experiment: Experiment, directory: RunDirectory, candidates: Sequence[Candidate]
) -> Candidate | None:
    """Make model/ hold the best of `candidates`, unless it has a better model. Return what it has.

    Raises UserError if the weights must be restored, and their checkpoint is lost too.
    """
    assets = experiment.config.task.get_model_assets()
    model = load_intact_model(directory.model, assets)
    # After a crash, model/ may be from a step later than the last checkpoint.
    stored = [Candidate(model.step, model.validation)] if model else []
    best = select_candidate(experiment, [*stored, *candidates])
    if best in stored:
        return best
    weights = None if best is None else _load_weights(experiment, directory, best.step)
    delete_weights(directory.model)
    if best and weights:
        save_model(directory.model, SavedModel(experiment.config.spec, weights, *best), assets)
        _logger.warning("%s was lost or damaged; restored step %d.", directory.model, best.step)
    return best


def describe_selection(
    experiment: Experiment, directory: RunDirectory, best_step: int
) -> dict[str, Any]:
    """Return the keys of result.json that tell φ from the main stage's best model."""
    phi_step = get_phi_step(experiment)
    candidates = find_candidates(directory.iter_metrics(), phi_step)
    main = select_candidate(experiment, (c for c in candidates if c.step > phi_step))
    phi_values = [{"phi_validation": c.validation} for c in candidates if c.step == phi_step]
    return {
        "best_stage": "phi" if best_step == phi_step else "main",
        "has_phi_candidate": is_phi_candidate(experiment),
        "main_step": main and main.step,
        "main_validation": main and main.validation,
        **(phi_values[0] if phi_values else {}),
    }


def _load_weights(experiment: Experiment, directory: RunDirectory, step: int) -> Weights:
    if step == get_phi_step(experiment):
        with suppress(UserError):
            return (experiment.phi or load_model(directory.phi)).weights
    try:
        return load_checkpoint_weights(directory.checkpoints, step)
    except CorruptFileError as error:
        raise UserError(
            f"The best model, of step {step}, is not in {directory.model} and can't be restored: "
            f"{error} The same settings train it again in a new --out."
        ) from None
