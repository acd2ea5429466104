"""What both packers of dialogs share: the choice of targets, keyword masks and tool values."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ray_dialog.dialogs import Dialog, Span
from ray_dialog.encoding.rows import Row, Target
from ray_dialog.errors import UserError
from ray_dialog.tasks.base import Task

_MAX_VALUES_PER_ROW = 1024


class Packer(ABC):
    """Builds the rows of dialogs, and counts what it truncates."""

    truncation_counts: Counter[str]

    def select_targets(self, dialog: Dialog) -> set[int]:
        """Return the indices of the target turns, and count the responses that are too long."""
        target_turns = set()
        for index, turn in enumerate(dialog.turns):
            if self.is_response_too_long(dialog, index):
                self.truncation_counts.update(messages=1, targets=int(turn.is_target))
            elif turn.is_target:
                target_turns.add(index)
        return target_turns

    @abstractmethod
    def is_response_too_long(self, dialog: Dialog, turn_index: int) -> bool:
        """Return whether the response and its end token exceed what the model can generate."""

    @abstractmethod
    def iter_rows(self, dialog: Dialog, target_turns: set[int]) -> Iterator[Row]:
        """Yield the rows of `dialog` that have a target. No context depends on a later turn."""

    @abstractmethod
    def check_round_trips(self, dialog: Dialog, row: Row) -> None:
        """Raise UserError unless each response and state in `row` decodes to its original text."""


def make_round_trip_error(dialog: Dialog, target: Target, text: str, decoded: str) -> UserError:
    """Return the error for a `target` whose `text` the model could never generate."""
    return UserError(
        f"Dialog {dialog.id}, turn {target.reference.turn + 1}: the model's tokenizer turns "
        f"{text!r} into {decoded!r}. Change the text, or use a model whose vocabulary covers it."
    )


def mask_keywords(offsets: Sequence[Span], spans: Sequence[Span]) -> list[bool]:
    """Return whether each token, given by its character `offsets`, overlaps any of `spans`."""
    return [
        any(start < span_end and span_start < end for span_start, span_end in spans)
        for start, end in offsets
    ]


class ToolValues:
    """One dialog's tool result values, of which each row carries a bounded number.

    Rows are stored and sent separately, so carrying all would be quadratic in the dialog's length.
    """

    def __init__(self, arrival_turns: Mapping[str, int], task: Task) -> None:
        self._arrival_turns, self._task = arrival_turns, task
        self._items = list(arrival_turns.items())  # in order of arrival

    def limit_values(self, targets: list[Target]) -> tuple[Target, ...]:
        """Return `targets` with the most recent values, and those in their gold responses."""
        if len(self._items) <= _MAX_VALUES_PER_ROW:
            return tuple(targets)
        end = bisect_right(self._items, targets[-1].reference.turn, key=lambda item: item[1])
        values = dict(self._items[max(0, end - _MAX_VALUES_PER_ROW) : end])
        for reference in (target.reference for target in targets):
            keywords = self._task.count_keywords(reference.response, reference)
            values |= {
                key: self._arrival_turns[key] for key in keywords if reference.has_tool_value(key)
            }
        return tuple(
            target._replace(reference=replace(target.reference, value_arrival_turns=values))
            for target in targets
        )
