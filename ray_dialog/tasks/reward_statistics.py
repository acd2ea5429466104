"""The distribution of logged rewards and of their weights, for `data inspect` and the log."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from statistics import fmean
from typing import Any, NamedTuple

from ray_dialog.dialogs import Dialog
from ray_dialog.tasks.reward_scale import RewardScale

_MAX_BIN_COUNT = 6
"""For each of the failed and the successful dialogs."""


class _Sample(NamedTuple):
    reward: float | None
    weight: float
    split: str


def summarize_rewards(scale: RewardScale, splits: Mapping[str, Sequence[Dialog]]) -> dict[str, Any]:
    """Return the `threshold`, and `bins` in ascending order. Missing rewards have the last bin."""
    failed, successful = (defaultdict[float, list[_Sample]](list) for _ in range(2))
    missing = []
    for split, dialogs in splits.items():
        for dialog in dialogs:
            if dialog.has_reward:
                by_reward = failed if dialog.is_failed else successful
                by_reward[dialog.reward].append(_Sample(dialog.reward, dialog.weight, split))
            else:
                missing.append(_Sample(None, dialog.weight, split))
    bins = [*_merge_bins(failed), *_merge_bins(successful), missing]
    return {
        "threshold": scale.threshold,
        "bins": [_describe_bin(samples, splits) for samples in bins if samples],
    }


def _merge_bins(by_reward: Mapping[float, list[_Sample]]) -> list[list[_Sample]]:
    """Return at most `_MAX_BIN_COUNT` bins of consecutive rewards."""
    rewards = sorted(by_reward)
    size = max(1, ceil(len(rewards) / _MAX_BIN_COUNT))
    return [
        [sample for reward in rewards[start : start + size] for sample in by_reward[reward]]
        for start in range(0, len(rewards), size)
    ]


def _describe_bin(samples: Sequence[_Sample], splits: Mapping[str, Any]) -> dict[str, Any]:
    counts = Counter(sample.split for sample in samples)
    return {
        "min_reward": samples[0].reward,
        "max_reward": samples[-1].reward,
        "mean_weight": fmean(sample.weight for sample in samples),
        "dialogs": {split: counts[split] for split in splits},
    }


def describe_reward_effects(
    scale: RewardScale, train: Sequence[Dialog], validation: Sequence[Dialog]
) -> list[str]:
    """Return a line for each way in which rewards change training and model selection."""
    lines, weights = [], [dialog.weight for dialog in train]
    if min(weights) < 1:
        lines.append(
            f"{weights.count(0)} of {len(weights)} training dialogs have a reward of "
            f"{scale.threshold:g} or less (data.reward_threshold), and are not trained on. "
            f"The others have a mean weight of {fmean(filter(None, weights)):.2f}."
        )
    successful_count = sum(not dialog.is_failed for dialog in validation)
    if not successful_count:
        lines.append(
            f"All {len(validation)} validation dialogs have failed, so they can't select a model, "
            "and the run keeps its last one. Raise data.held_out_share to get successful ones."
        )
    elif successful_count < len(validation):
        lines.append(
            f"The {successful_count} successful validation dialogs of {len(validation)} select "
            "the best model."
        )
    return lines
