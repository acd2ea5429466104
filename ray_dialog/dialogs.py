"""The dialog data model that every task produces."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

Span = tuple[int, int]
"""Character offsets (start, end) into a text; `end` is exclusive."""


class Call(NamedTuple):
    """A tool call as it appears in a message, with JSON argument values."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call in comparable form, with (name, value as text) argument pairs.

    Positional arguments are named "1", "2" and so on.
    """

    name: str
    arguments: tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class ToolResult:
    """One line of tool output, and the values in it that a response may repeat."""

    text: str
    values: tuple[str, ...] = ()
    # The remaining fields restore the original message, for chat templates and `data convert`.
    json_text: str = field(default="", compare=False)
    """The JSON that `text` was formatted from, if any."""
    role: str = field(default="tool", compare=False)
    """`tool`, or `system` for a system message after the start of the dialog."""
    call_index: int | None = field(default=None, compare=False)
    """Which call of the previous response this answers, if any."""


class Belief(NamedTuple):
    """The annotations that a state-tracking model produces before its response."""

    state: str
    """The serialized dialog state."""
    matches: str
    """One symbol that encodes how many database rows match `state`."""
    spans: tuple[tuple[int, int, int], ...] = ()
    """Slot values in the user's utterance, as (start, end, slot index)."""


@dataclass(frozen=True, slots=True)
class Turn:
    """Tool results, then the user's utterance (empty for silence), then the system's response."""

    results: tuple[ToolResult, ...]
    user: str
    response: str
    calls: tuple[ToolCall, ...] = ()
    belief: Belief | None = None
    is_target: bool = True
    """False if the response is context only: it is neither trained on nor scored."""
    reasoning: str = field(default="", compare=False)
    """The reasoning before the response. Only a chat template with reasoning reads it."""


@dataclass(frozen=True, slots=True)
class Reference:
    """The gold data of one turn, against which rewards and metrics score a generated response."""

    dialog: str
    """The dialog's ID."""
    turn: int
    """The zero-based turn index."""
    user: str
    response: str
    calls: tuple[ToolCall, ...]
    has_later_call: bool
    """Whether a later gold turn of the dialog makes a tool call."""
    value_arrival_turns: Mapping[str, int]
    """The first turn index of each tool result value; shared by all turns of the dialog."""
    reward: float = 1.0
    """The dialog-level reward, which may be negative."""
    weight: float = 1.0
    """`Dialog.weight`."""
    is_failed: bool = False
    """`Dialog.is_failed`."""

    def has_tool_value(self, value: str) -> bool:
        """Return whether a tool has returned `value` at or before this turn."""
        return self.value_arrival_turns.get(value, self.turn + 1) <= self.turn


@dataclass(frozen=True, slots=True)
class Dialog:
    """One conversation."""

    id: str
    turns: tuple[Turn, ...]
    system: str = ""
    """The system prompt."""
    reward: float = 1.0
    """The dialog's outcome, as logged. It is 1 unless `has_reward`."""
    has_reward: bool = field(default=False, compare=False)
    """Whether the record states `reward`."""
    tools: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """The record's tool definitions. Only a chat template reads them."""
    masked_hashes: tuple[int, ...] = field(default=(), compare=False)
    """With `data.redact`, the flattened `Signature` of the dialog without its personal data."""
    weight: float = field(default=1.0, compare=False)
    """In [0, 1]: the factor of every loss that imitates the dialog. With 0 it is not trained on."""
    is_failed: bool = field(default=False, compare=False)
    """Whether `reward` is at or below the corpus's `RewardScale.threshold`."""

    def iter_references(self) -> Iterator[Reference]:
        """Yield the `Reference` of each turn, in order."""
        value_arrival_turns: dict[str, int] = {}
        last_call_index = -1
        for index, turn in enumerate(self.turns):
            for result in turn.results:
                for value in result.values:
                    value_arrival_turns.setdefault(value, index)
            if turn.calls:
                last_call_index = index
        for index, turn in enumerate(self.turns):
            yield Reference(
                dialog=self.id,
                turn=index,
                user=turn.user,
                response=turn.response,
                calls=turn.calls,
                has_later_call=index < last_call_index,
                value_arrival_turns=value_arrival_turns,
                reward=self.reward,
                weight=self.weight,
                is_failed=self.is_failed,
            )


class Scenario(NamedTuple):
    """A logged dialog and its user's goal, against which generated episodes are scored."""

    dialog: Dialog
    goal: Any
    """None if the task has no goals, and an environment scores the episodes."""


class TurnPosition(NamedTuple):
    """A turn's location in terms that episodes with different numbers of calls share."""

    exchange: int
    """The number of user turns before the one that this turn follows."""
    offset: int
    """The number of responses since that user turn, all of which made calls."""


def iter_turn_positions(turns: Iterable[Turn]) -> Iterator[TurnPosition]:
    """Yield each turn's position. Every turn is a user turn, except a silent one after a call."""
    exchange, offset, follows_call = -1, 0, False
    for turn in turns:
        is_user_turn = bool(turn.user) or not follows_call
        exchange, offset = (exchange + 1, 0) if is_user_turn else (exchange, offset + 1)
        follows_call = bool(turn.calls)
        yield TurnPosition(exchange, offset)
