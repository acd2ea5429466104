"""The final evaluation of a run, and the contents of result.json."""

from typing import Any

from ray_dialog.distributed.executor import Executor
from ray_dialog.storage.checkpoints import TrainerState
from ray_dialog.storage.models import load_model
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.scores import write_scores
from ray_dialog.training.evaluation import SnapshotEvaluator
from ray_dialog.training.experiment import Experiment
from ray_dialog.workers.base import Snapshot

_EXAMPLE_COUNT = 4


def compute_run_result(
    experiment: Experiment,
    directory: RunDirectory,
    executor: Executor,
    state: TrainerState,
    weights_sha256: str,
) -> dict[str, Any]:
    """Return result.json's values. If `train.test`, score the best model and store its output."""
    config, splits = experiment.config, experiment.splits
    best_model = load_model(directory.model)
    snapshot = executor.put_value(Snapshot.from_weights(best_model.weights))
    evaluator = SnapshotEvaluator(executor, config, experiment.evaluator, snapshot)
    test_metrics, test_details = None, {}
    if config.settings.train.test:
        with executor.record_replies("test"):
            test = evaluator.evaluate_split("test", splits["test"])
        write_scores(directory.get_scores_path("test"), test.to_stored_scores(best_model.step))
        test_metrics, test_details = test.metrics, test.write_predictions(directory)
    examples = evaluator.generate_examples(splits["validation"].dialogs[:_EXAMPLE_COUNT])
    trains_phi = experiment.training_algorithm.trains_phi
    return {
        "steps": state.step,
        "weights_sha256": weights_sha256,
        "best_step": best_model.step,
        "validation": best_model.validation,
        "test": test_metrics,
        "test_details": test_details,
        "phi_validation": load_model(directory.phi).validation if trains_phi else None,
        "protocol": config.task.protocol,
        "data_sha256": experiment.input_hashes["data"],
        "cuts": {name: split.truncation_counts for name, split in splits.items()},
        "skipped": experiment.skip_counts,
        "seconds": state.seconds,
        "recoveries": len(directory.read_recovery_events()),
        **state.runtime_info,
        "environment_changes": state.runtime_changes,
        "samples": examples[1 :: max(1, len(examples) // _EXAMPLE_COUNT)][:_EXAMPLE_COUNT],
    }
