"""The rows of a step, and the sampler and scorer calls that produce its rollout."""

from ray_dialog.distributed.executor import Executor, Ref
from ray_dialog.distributed.prefetch import submit_episodes, submit_rollout
from ray_dialog.encoding.rows import Row, iter_dialog_ids
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.schedule import Step


def get_step_rows(experiment: Experiment, step: Step) -> list[Row]:
    """Return the training rows of `step`."""
    return [experiment.splits["train"].rows[index] for index in step.row_indices]


def submit_step_rollout(
    experiment: Experiment, step: Step, executor: Executor, snapshot: Ref, phi: Ref
) -> Ref:
    """Start sampling `step`'s rows from `snapshot`, and return the scorer's call."""
    rows, shards = get_step_rows(experiment, step), experiment.config.settings.algorithm.shards
    by_id = experiment.scenarios
    scenarios = [by_id[key] for key in dict.fromkeys(iter_dialog_ids(rows))] if by_id else []
    if not experiment.training_algorithm.samples_episodes:
        return submit_rollout(executor, snapshot, phi, rows, step.seed, shards, scenarios)
    dialogs = [experiment.evaluator.mask_annotations(dialog) for dialog, _ in scenarios]
    return submit_episodes(executor, snapshot, phi, dialogs, scenarios, step.seed, shards)
