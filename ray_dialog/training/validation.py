"""Validation of the models that a run may keep."""

from ray_dialog.distributed.executor import Executor, Ref
from ray_dialog.storage.models import SavedModel
from ray_dialog.storage.run_directory import get_selection_key
from ray_dialog.storage.scores import StoredScores
from ray_dialog.training.best_model import get_phi_step
from ray_dialog.training.evaluation import SnapshotEvaluator
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.settings import get_selection_metric
from ray_dialog.workers.base import Snapshot


def validate_snapshot(
    experiment: Experiment, executor: Executor, snapshot: Ref, step: int
) -> tuple[SavedModel, StoredScores]:
    """Score `snapshot`, the weights after `step`, on the validation split."""
    weights = executor.get_result(snapshot).weights
    evaluator = SnapshotEvaluator(executor, experiment.config, experiment.evaluator, snapshot)
    with executor.record_replies(f"validation-{step:09d}"):
        evaluation = evaluator.evaluate_split("validation", experiment.splits["validation"])
    model = SavedModel(experiment.config.spec, weights, step, evaluation.metrics)
    return model, evaluation.to_stored_scores(step)


def validate_phi(
    experiment: Experiment, executor: Executor, phi: SavedModel, first_model: SavedModel
) -> tuple[SavedModel, StoredScores | None]:
    """Return φ with its metrics on this run's validation split, and its per-dialog scores.

    The scores are None if the run has trained φ, and the main stage's `first_model` beats it.
    """
    metric = get_selection_metric(experiment.resolved_settings)
    if experiment.phi is None:
        phi_key, first_key = (get_selection_key(m.validation, metric) for m in (phi, first_model))
        if first_key > phi_key:
            return phi, None
    snapshot = executor.put_value(Snapshot.from_weights(phi.weights))
    return validate_snapshot(experiment, executor, snapshot, get_phi_step(experiment))
