"""Assign conversations to splits, by name or by hash."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ray_dialog.dialogs import SPLITS, Split
from ray_dialog.errors import UserError
from ray_dialog.tasks.chat.conversations import Signature

SPLIT_ALIASES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_HELD_OUT_SPLITS = SPLITS[1:]


class TooFewDialogsError(UserError):
    """The data has too few conversations to fill the splits that it lacks."""


class SplitKey(NamedTuple):
    """What determines the split of one dialog, and whether it repeats another."""

    content_hash: int
    """A 64-bit hash of the turns, which is equal for duplicates."""
    group_hash: int
    """A 64-bit hash that is equal for dialogs that must be in the same split."""
    declared_split: Split | None
    signature: Signature
    mask: bytes
    """`Turn.is_target` of each turn."""
    reward: float | None
    """None if the record states none."""
    record_group: str | None
    """Equal for records that the reader knows to be one conversation, such as reply branches."""


def infer_split(name: str) -> Split | None:
    """Return the split of the last word in a path or name that is in `SPLIT_ALIASES`, if any."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next(filter(None, map(SPLIT_ALIASES.get, words)), None)


def map_dataset_splits(split_names: Iterable[str], source: str) -> dict[str, Split]:
    """Map a dataset's split names to splits. An unknown name is a UserError that names `source`."""
    splits = {}
    for name in split_names:
        if (split := infer_split(str(name))) is None:
            raise UserError(
                f"{source} has the unknown split {name!r}: expected a name that contains one of "
                f"{', '.join(SPLIT_ALIASES)}. Rename or remove it in a DatasetDict."
            )
        splits[name] = split
    return splits


def assign_splits(
    keys: Mapping[int, SplitKey], held_out_share: float | None, skip_counts: Counter[str]
) -> dict[Split, list[int]]:
    """Return each split's record indices, given `keys` by record index.

    A held-out split that no key declares is taken from the training data, by group hash, or is
    empty if `held_out_share` is None. Its duplicates of an earlier split's dialogs are dropped, and
    counted in `skip_counts`.
    """
    declared_splits = {key.declared_split for key in keys.values()}
    missing_splits = [split for split in _HELD_OUT_SPLITS if split not in declared_splits]
    group_hashes = {k.group_hash for k in keys.values() if k.declared_split not in _HELD_OUT_SPLITS}
    group_splits = {}
    if held_out_share and group_hashes:
        group_splits = _hold_out_groups(sorted(group_hashes), missing_splits, held_out_share)

    split_indices: dict[Split, list[int]] = {split: [] for split in SPLITS}
    for index, key in keys.items():
        if key.declared_split in _HELD_OUT_SPLITS:
            split_indices[key.declared_split].append(index)
        else:
            split_indices[group_splits.get(key.group_hash, "train")].append(index)
    first_splits: dict[int, Split] = {}
    for split, indices in split_indices.items():
        for index in indices:
            first_splits.setdefault(keys[index].content_hash, split)
        if split in missing_splits:  # Declared splits are left unchanged.
            retained = [
                index for index in indices if first_splits[keys[index].content_hash] == split
            ]
            dropped_count = len(indices) - len(retained)
            skip_counts["held-out duplicates of another split's dialogs"] += dropped_count
            split_indices[split] = retained
    return split_indices


def _hold_out_groups(
    group_hashes: list[int], splits: Sequence[Split], held_out_share: float
) -> dict[int, Split]:
    """Assign a range of the sorted `group_hashes` to each split, and leave the rest to training."""
    if len(group_hashes) <= len(splits):
        raise TooFewDialogsError(
            f"The data has {len(group_hashes)} distinct conversation(s), or values of "
            f"data.split_by, but at least {len(splits) + 1} are required to create the splits."
        )
    group_splits: dict[int, Split] = {}
    for split_number, split in enumerate(splits, 1):
        # A fixed threshold keeps a dialog in its split as the data grows. It moves only if a
        # split would be empty.
        start = len(group_splits)
        threshold_index = bisect_left(group_hashes, split_number * held_out_share * 2**64)
        max_end = len(group_hashes) - 1 - (len(splits) - split_number)
        end = min(max(threshold_index, start + 1), max_end)
        group_splits |= dict.fromkeys(group_hashes[start:end], split)
    return group_splits
