"""Find the records that repeat, extend or branch from one conversation, in linear time.

Two records belong to one conversation if they share a prefix that is more than half of either, if
they differ only in their last response, or if one starts with the last turns of the other. A prefix
that many conversations share, such as a greeting, links none of them.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from ray_dialog.dialogs import Dialog
from ray_dialog.tasks.base import compute_fingerprint, compute_turn_fingerprints

_MAX_BRANCH_COUNT = 8
"""A prefix with more branches than this is common to several conversations."""
_MIN_CONVERSATION_COUNT = 3
"""So is a prefix of more than 1 / this of all branches, which leaves one for each split."""


class Signature(NamedTuple):
    """The 64-bit hashes by which a dialog is compared with others."""

    system_hash: int
    context_hash: int
    """Of everything before the last response."""
    turn_hashes: "array[int]"

    @classmethod
    def from_dialog(cls, dialog: Dialog) -> Self:
        """Hash `dialog`, which must have a turn. Its ID, reward and loss mask are ignored.

        So are its surrogates, which differ between a dialog and its continuation.
        """
        if hashes := dialog.masked_hashes:
            return cls(hashes[0], hashes[1], array("Q", hashes[2:]))
        turn_hashes, last_turn = compute_turn_fingerprints(dialog), dialog.turns[-1]
        system_hash = compute_fingerprint(dialog.system)
        last_input = [result.text for result in last_turn.results], last_turn.user
        context_hash = compute_fingerprint(repr((system_hash, turn_hashes[:-1], last_input)))
        return cls(system_hash, context_hash, array("Q", turn_hashes))


class Conversations:
    """The partition of `signatures` into conversations. Records are indices into `signatures`."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self.common_prefixes: dict[int, int] = {}
        """For each record that is only a common prefix, one record that extends it."""
        self.overlaps: dict[int, tuple[int, int]] = {}
        """For each record that starts within another, that record and the turn offset in it."""
        self._signatures = signatures
        self._turn_counts = [len(signature.turn_hashes) for signature in signatures]
        self._parents = list(range(len(signatures)))
        branches = self._find_branches()
        self._link_shared_prefixes(branches)
        self._link_overlaps(sorted(branches))

    def get_id(self, record: int) -> int:
        """Return a number that is equal for the records of one conversation."""
        parents = self._parents
        while parents[record] != record:
            parents[record] = parents[parents[record]]
            record = parents[record]
        return record

    def link_records(self, record: int, other: int) -> None:
        """Merge the conversations of two records."""
        self._parents[self.get_id(record)] = self.get_id(other)

    def _iter_shared_prefixes(self) -> Iterator[tuple[int, list[int]]]:
        """Yield (turn count, records) for each prefix of several records, before its extensions."""
        stack = [(0, list(range(len(self._signatures))))]
        while stack:
            depth, records = stack.pop()
            by_next_turn = defaultdict(list)
            for record in records:
                if self._turn_counts[record] > depth:
                    by_next_turn[self._signatures[record].turn_hashes[depth]].append(record)
            prefixes = [(depth + 1, group) for group in by_next_turn.values() if len(group) > 1]
            yield from prefixes
            stack += prefixes

    def _find_branches(self) -> set[int]:
        """Return the records that no other extends, with one of each set of exact duplicates."""
        branches = set(range(len(self._signatures)))
        for depth, records in self._iter_shared_prefixes():
            ending = [record for record in records if self._turn_counts[record] == depth]
            branches.difference_update(ending)
            if len(ending) == len(records):
                branches.update(self._find_longest_by_system(ending).values())
        return branches

    def _find_longest_by_system(self, records: list[int]) -> dict[int, int]:
        longest: dict[int, int] = {}
        for record in records:
            system_hash = self._signatures[record].system_hash
            other = longest.setdefault(system_hash, record)
            longest[system_hash] = max(other, record, key=self._turn_counts.__getitem__)
        return longest

    def _link_shared_prefixes(self, branches: set[int]) -> None:
        linked: set[int] = set()
        for depth, records in self._iter_shared_prefixes():
            if records[0] in linked:
                continue
            if self._is_common_prefix(depth, records, branches):
                self._link_common_prefix(depth, records)
            elif self._is_one_conversation(depth, records):
                linked.update(records)
                for record in records:
                    self.link_records(record, records[0])

    def _is_common_prefix(self, depth: int, records: list[int], branches: set[int]) -> bool:
        branch_count = sum(record in branches for record in records)
        # Regenerations of one last response have one context, so any number of them stay together.
        context_hashes = {
            self._signatures[record].context_hash
            for record in records
            if record in branches or self._turn_counts[record] == depth
        }
        max_branch_count = max(1, len(branches) // _MIN_CONVERSATION_COUNT)
        return branch_count > max_branch_count or len(context_hashes) > _MAX_BRANCH_COUNT

    def _is_one_conversation(self, depth: int, records: list[int]) -> bool:
        if any(self._turn_counts[record] < 2 * depth for record in records):
            return True
        context_hashes = [
            self._signatures[record].context_hash
            for record in records
            if self._turn_counts[record] == depth + 1
        ]
        return len(set(context_hashes)) < len(context_hashes)

    def _link_common_prefix(self, depth: int, records: list[int]) -> None:
        """Link each record that ends at `depth` to one that contains it, system prompt included."""
        longest = self._find_longest_by_system(records)
        for record in records:
            if self._turn_counts[record] == depth:
                container = longest[self._signatures[record].system_hash]
                self.link_records(record, container)
                if self._turn_counts[container] > depth:
                    self.common_prefixes[record] = container

    def _link_overlaps(self, branches: list[int]) -> None:
        """Link the sliding windows of one conversation, if they overlap by at least two turns."""
        by_first_turns = defaultdict[tuple[int, ...], list[int]](list)
        for record in branches:
            by_first_turns[tuple(self._signatures[record].turn_hashes[:2])].append(record)
        predecessors = defaultdict[int, list[tuple[int, int]]](list)
        for record in branches:
            turn_hashes = self._signatures[record].turn_hashes
            for offset, turn_pair in enumerate(pairwise(turn_hashes[1:]), 1):
                if len(successors := by_first_turns.get(turn_pair, [])) == 1:
                    successor_hashes = self._signatures[successors[0]].turn_hashes
                    overlap = turn_hashes[offset : offset + len(successor_hashes)]
                    if overlap == successor_hashes[: len(overlap)]:
                        predecessors[successors[0]].append((record, offset))
                    break
        for record, matches in predecessors.items():
            predecessor, offset = matches[0]
            # Turns that end several records are a common closing. A cycle would mask every turn.
            if len(matches) == 1 and self.get_id(record) != self.get_id(predecessor):
                self.link_records(record, predecessor)
                self.overlaps[record] = predecessor, offset
