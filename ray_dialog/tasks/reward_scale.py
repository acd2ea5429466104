"""The rule that turns logged rewards into failed dialogs and loss weights."""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.errors import UserError

_CONVENTIONAL_RANGES = (0, 1), (1, 5)


class RewardScale(NamedTuple):
    """A reward at or below `threshold` is a failure. Weights rise linearly to 1 at `max_reward`."""

    threshold: float
    max_reward: float
    sets_weights: bool = True

    @classmethod
    def from_rewards(cls, rewards: Collection[float], settings: DataSettings) -> Self | None:
        """Fit the scale to the stated `rewards`. Return None if rewards have no such effect."""
        if not (rewards and settings.has_reward_scale):
            return None
        threshold = settings.reward_threshold
        if threshold is None:
            threshold = _infer_threshold(min(rewards), max(rewards))
        return cls(threshold, max(rewards), settings.weight_by_reward)

    def label_dialog(self, dialog: Dialog) -> Dialog:
        """Return `dialog` with `is_failed` and `weight`. One without a reward is unchanged."""
        if not dialog.has_reward:
            return dialog
        weight = self._compute_weight(dialog.reward) if self.sets_weights else 1.0
        return replace(dialog, is_failed=dialog.reward <= self.threshold, weight=weight)

    def _compute_weight(self, reward: float) -> float:
        if reward <= self.threshold:
            return 0.0
        return (reward - self.threshold) / (max(reward, self.max_reward) - self.threshold)


def _infer_threshold(min_reward: float, max_reward: float) -> float:
    """Return the neutral reward. Unless all rewards are equal, it is below `max_reward`."""
    if min_reward < 0 < max_reward:
        return 0.0
    for low, high in _CONVENTIONAL_RANGES:
        if low <= min_reward and (low + high) / 2 < max_reward <= high:
            return (low + high) / 2
    if min_reward == max_reward:  # A constant is a failure only if it is 0 or negative.
        return max(max_reward, 0.0) / 2
    return (min_reward + max_reward) / 2


def check_has_weight(dialogs: Sequence[Dialog], scale: RewardScale | None) -> None:
    """Raise UserError if all training `dialogs` have the weight 0."""
    if scale and not any(dialog.weight for dialog in dialogs):
        raise UserError(
            f"All {len(dialogs)} training dialogs have failed, with a reward of "
            f"{scale.threshold:g} or less, so there is nothing to imitate. Lower "
            "data.reward_threshold, or set data.reward_column=null to ignore the rewards."
        )


def compute_labels_sha256(dialogs: Iterable[Dialog]) -> str:
    """Hash `weight` and `is_failed`, which `compute_corpus_sha256` leaves out."""
    labels = array("d", (value for d in dialogs for value in (d.weight, d.is_failed)))
    return hashlib.sha256(labels).hexdigest()
