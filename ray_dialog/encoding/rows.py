"""Rows: a context window, and every response that is predicted from it."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_dialog.dialogs import Dialog, Reference
from ray_dialog.disk_list import DiskList

UNTAGGED = -1
"""The span tag of a token that the span loss ignores."""

TRUNCATION_FORMATS = {
    "result_tokens": "{} tokens of tool results",
    "turns": "the history of {} turns",
    "system_tokens": "{} tokens of system prompts",
    "messages": "{} long messages",
    "targets": "{} responses that are too long to train on or score",
}
"""The keys of `EncodedSplit.truncation_counts`, and the description of each count."""


class Target(NamedTuple):
    """One response to predict from a prefix of its row's context."""

    context_length: int
    """The number of the row's context tokens that precede this response."""
    tokens: tuple[int, ...]
    """The gold response, with the end token."""
    keyword: tuple[bool, ...]
    """The keyword mask over `tokens`."""
    reference: Reference
    start: int
    """The response decoder's first input: the database matches, if the turn has a belief."""
    state: tuple[int, ...]
    """The gold state, with the end token. Empty without a belief."""


@dataclass(frozen=True, slots=True)
class Row:
    """A context window of one dialog, and its targets."""

    context: NDArray[np.int32]
    """[4, tokens]: token ids, then each token's block index, line index and span tag."""
    targets: tuple[Target, ...]

    @property
    def length(self) -> int:
        """The number of context tokens."""
        return self.context.shape[1]

    @property
    def tags(self) -> NDArray[np.int32]:
        """[tokens]: span tags, `UNTAGGED` outside the user text of turns with a belief."""
        return self.context[3]


class RowSizes(NamedTuple):
    """The sizes that batching and scheduling need, as arrays of shape [rows]."""

    context_tokens: NDArray[np.int64]
    turn_count: NDArray[np.int64]
    target_tokens: NDArray[np.int64]
    """The total length of the row's responses and states."""
    max_target_tokens: NDArray[np.int64]
    """The length of its longest response or state."""


def _measure_row(row: Row) -> tuple[int, int, int, int]:
    lengths = [len(tokens) for target in row.targets for tokens in (target.tokens, target.state)]
    return row.length, len(row.targets), sum(lengths), max(lengths)


class RowList(DiskList[Row]):
    """A disk-backed list of rows that keeps their sizes in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.flat_sizes = array("q")

    def append(self, item: Row) -> None:
        """Store a row and record its sizes."""
        super().append(item)
        self.flat_sizes.extend(_measure_row(item))


def get_row_sizes(rows: Sequence[Row]) -> RowSizes:
    """Return the sizes of `rows`. No row of a `RowList` is read from disk."""
    sizes = rows.flat_sizes if isinstance(rows, RowList) else list(map(_measure_row, rows))
    return RowSizes(*np.array(sizes, dtype=np.int64).reshape(-1, len(RowSizes._fields)).T)


def compute_mean_weight(rows: Iterable[Row]) -> float:
    """Return the mean `Reference.weight` of the response tokens of `rows`."""
    targets = [target for row in rows for target in row.targets]
    return fmean([t.reference.weight for t in targets], [len(t.tokens) for t in targets])


def iter_dialog_ids(rows: Iterable[Row]) -> Iterator[str]:
    """Yield the dialog id of each row."""
    return (row.targets[0].reference.dialog for row in rows)


class EncodedSplit(NamedTuple):
    """A split's dialogs and their rows."""

    dialogs: Sequence[Dialog]
    rows: RowList
    truncation_counts: dict[str, int]
    """By the keys of `TRUNCATION_FORMATS`."""


def describe_truncations(counts: Mapping[str, int]) -> str:
    """List the nonzero `counts` as the object of "truncated". Return "" if there are none."""
    return ", ".join(TRUNCATION_FORMATS[key].format(n) for key, n in counts.items() if n)
