"""Keep each conversation in one split, and each of its turns as a target once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import inf

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import SPLITS, Split
from ray_dialog.tasks.chat.conversations import Conversations
from ray_dialog.tasks.chat.splitting import SplitKey, assign_splits

LossMask = bytes
"""`Turn.is_target` of each turn of a dialog."""

_REPEAT_REASON = "records that another record repeats or extends"
_LOST_REWARD_REASON = "rewards of repeated records that differ from the remaining one's"


def split_records(
    keys: Sequence[SplitKey],
    settings: DataSettings,
    skip_counts: Counter[str],
    holds_out: bool = True,
) -> tuple[dict[int, Split], dict[int, LossMask]]:
    """Return the split and the loss mask of each remaining record, by ascending index in `keys`.

    Unless `holds_out`, records that declare no split are all in `train`.
    """
    held_out_share = settings.held_out_share if holds_out else None
    masks: dict[int, LossMask] = {}
    if settings.deduplicate:
        conversations = _find_conversations(keys)
        merged_keys = _merge_split_keys(keys, conversations, bool(settings.split_by), skip_counts)
        split_indices = assign_splits(merged_keys, held_out_share, skip_counts)
        for records in split_indices.values():
            masks |= _deduplicate_records(records, keys, conversations, settings, skip_counts)
    else:
        split_indices = assign_splits(dict(enumerate(keys)), held_out_share, skip_counts)
        masks = {index: keys[index].mask for records in split_indices.values() for index in records}
    splits = {index: split for split, records in split_indices.items() for index in records}
    masks = dict(sorted(masks.items()))
    return {index: splits[index] for index in masks}, masks


def _find_conversations(keys: Sequence[SplitKey]) -> Conversations:
    conversations = Conversations([key.signature for key in keys])
    first_records: dict[object, int] = {}
    for index, key in enumerate(keys):
        if key.record_group is not None and index not in conversations.common_prefixes:
            group = key.declared_split, key.record_group  # IDs may restart in each split.
            conversations.link_records(index, first_records.setdefault(group, index))
    return conversations


def _merge_split_keys(
    keys: Sequence[SplitKey],
    conversations: Conversations,
    keeps_group_hashes: bool,
    skip_counts: Counter[str],
) -> dict[int, SplitKey]:
    """Return, by record index, keys for which `assign_splits` keeps each conversation together.

    A conversation that is declared in several splits stays in the last of train, validation and
    test, so that a declared test split is never reduced. Its other records are omitted and counted.
    Unless `keeps_group_hashes`, its group hash is that of its shortest record, which doesn't change
    as a log grows.
    """
    records = (index for index in range(len(keys)) if index not in conversations.common_prefixes)
    groups = _group_records(records, conversations)
    shortest_keys = {
        conversation_id: min((keys[i] for i in group), key=lambda k: (len(k.mask), k.content_hash))
        for conversation_id, group in groups.items()
    }
    hash_counts = Counter(key.content_hash for key in shortest_keys.values())
    merged_keys = {}
    for conversation_id, group in groups.items():
        shortest = shortest_keys[conversation_id]
        group_hash = shortest.content_hash
        if hash_counts[group_hash] > 1:  # These conversations differ only in their system prompts.
            group_hash ^= shortest.signature.system_hash
        splits = [keys[index].declared_split or "train" for index in group]
        last_split = max(splits, key=SPLITS.index)
        for index, split in zip(group, splits, strict=True):
            if split != last_split:
                skip_counts[f"{split} records whose conversation is also in {last_split}"] += 1
                continue
            key = keys[index]._replace(content_hash=conversation_id)
            merged_keys[index] = key if keeps_group_hashes else key._replace(group_hash=group_hash)
    for index, container in conversations.common_prefixes.items():
        if container in merged_keys:
            merged_keys[index] = merged_keys[container]
        else:
            skip_counts[_REPEAT_REASON] += 1
    return dict(sorted(merged_keys.items()))


def _deduplicate_records(
    records: Sequence[int],
    keys: Sequence[SplitKey],
    conversations: Conversations,
    settings: DataSettings,
    skip_counts: Counter[str],
) -> dict[int, LossMask]:
    """Return the loss mask of each of one split's `records` that remains, in their order."""
    masks: dict[int, LossMask] = {}
    for group in _group_records(records, conversations).values():
        masks |= _merge_prefixes(group, keys, settings.has_reward_scale, skip_counts)
    remaining_masks = {}
    for index in filter(masks.__contains__, records):
        mask = bytearray(masks[index])
        predecessor, offset = conversations.overlaps.get(index, (-1, 0))
        for turn_index, is_target in enumerate(masks.get(predecessor, b"")[offset:][: len(mask)]):
            mask[turn_index] &= not is_target
        if any(mask):
            remaining_masks[index] = bytes(mask)
            masked_count = sum(old > new for old, new in zip(keys[index].mask, mask, strict=True))
            skip_counts["responses that are a target in another record"] += masked_count
        else:
            skip_counts[_REPEAT_REASON] += 1
    return remaining_masks


def _group_records(records: Iterable[int], conversations: Conversations) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for index in records:
        groups[conversations.get_id(index)].append(index)
    return groups


def _merge_prefixes(
    records: list[int],
    keys: Sequence[SplitKey],
    separates_rewards: bool,
    skip_counts: Counter[str],
) -> dict[int, LossMask]:
    """Return the loss masks of one conversation's `records`, which are all zero for a repeat.

    A turn that any record has as a target becomes one in the longest record that contains it, and
    among those in the one with the highest reward. With `separates_rewards`, a target never moves
    from a record with a reward to one with another reward, and the highest reward retains it.
    """
    default_reward = -inf if separates_rewards else 1.0
    rewards = {i: default_reward if (r := keys[i].reward) is None else r for i in records}
    # A prefix tree: (parent node, turn hash) to (node, the record that created it).
    nodes: dict[tuple[int, int], tuple[int, int]] = {}
    targets: dict[tuple[int, int], int] = {}  # (node, turn index) to the record with that target
    first_systems: dict[bytes, int] = {}
    conflicting_records = set()
    for index in sorted(records, key=lambda i: (-len(keys[i].mask), -rewards[i])):
        key, owner = keys[index], index
        system_hash, _, turn_hashes = key.signature
        # The same turns under another system prompt are another example. A prefix is not, because
        # a log's system prompt may contain the time of each request.
        is_variant = first_systems.get(turn_hashes.tobytes(), system_hash) != system_hash
        node = ~system_hash if is_variant else 0
        for turn_index, turn_hash in enumerate(turn_hashes):
            node, owner = nodes.setdefault((node, turn_hash), (len(nodes) + 1, index))
            if key.mask[turn_index]:
                is_separate = separates_rewards and rewards[index] not in (-inf, rewards[owner])
                candidate = index if is_separate else owner
                current = targets.get((node, turn_index), candidate)
                targets[node, turn_index] = max(current, candidate, key=rewards.__getitem__)
        if owner == index:
            first_systems.setdefault(turn_hashes.tobytes(), system_hash)
        elif rewards[index] not in (-inf, rewards[owner]):
            conflicting_records.add(index)
    masks = {index: bytearray(len(keys[index].mask)) for index in records}
    for (_, turn_index), index in targets.items():
        masks[index][turn_index] = 1
    if lost_count := len(conflicting_records.difference(targets.values())):
        skip_counts[_LOST_REWARD_REASON] += lost_count
    return {index: bytes(mask) for index, mask in masks.items()}
