"""What the reader skipped and the window truncated, for the log before training starts."""

from ray_dialog.encoding.rows import describe_truncations
from ray_dialog.tasks.reward_statistics import describe_reward_effects
from ray_dialog.training.experiment import Experiment


def format_data_counts(experiment: Experiment) -> list[str]:
    """Return a line for each skip count, split with truncations, and effect of rewards."""
    window = experiment.config.spec.settings.window_tokens
    lines = [
        f"Skipped or changed in {split}, {reason}: {count}"
        for split, counts in experiment.skip_counts.items()
        for reason, count in counts.items()
    ] + [
        f"In {split}, model.window={window} truncates {truncations}."
        for split, encoded_split in experiment.splits.items()
        if (truncations := describe_truncations(encoded_split.truncation_counts))
    ]
    if scale := experiment.config.task.reward_scale:
        train, validation = experiment.splits["train"], experiment.splits["validation"]
        lines += describe_reward_effects(scale, train.dialogs, validation.dialogs)
    return lines
