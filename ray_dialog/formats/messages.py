"""Group messages into turns, and convert a response to an OpenAI-style assistant message."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ray_dialog.dialogs import ToolResult, Turn
from ray_dialog.formats.base import MessageFormat
from ray_dialog.formats.call_layouts import LoggedCall
from ray_dialog.formats.content_parts import Message, join_lines
from ray_dialog.formats.json_values import dump_json
from ray_dialog.formats.message_layouts import MessageReader

_SURROGATE = re.compile("[\ud800-\udfff]")


class Transcript(NamedTuple):
    """A parsed list of messages."""

    system: str
    turns: tuple[Turn, ...]
    pending_turn: Turn
    """The results and user text after the last response. Its response is empty."""


@dataclass
class _PartialTurn:
    """The messages of one turn. Results are paired with their call IDs."""

    results: list[tuple[Any, ToolResult]] = field(default_factory=list)
    user_texts: list[str] = field(default_factory=list)
    assistant_texts: list[str] = field(default_factory=list)
    calls: list[LoggedCall] = field(default_factory=list)
    is_target: bool = True
    reasoning: str = ""


def parse_messages(
    messages: Any, message_format: MessageFormat, skip_counts: Counter[str]
) -> Transcript:
    """Group `messages`, in any layout, into turns. Count omitted content in `skip_counts`.

    Raises ValueError with the number of the invalid message and the cause.
    """
    reader = MessageReader(message_format.settings, skip_counts)
    return build_transcript(reader.read_messages(messages), message_format, skip_counts)


def build_transcript(
    messages: Sequence[Message], message_format: MessageFormat, skip_counts: Counter[str]
) -> Transcript:
    """Group `messages` into turns. Raises ValueError if the format can't express one."""
    builder = _TranscriptBuilder(message_format, skip_counts)
    for message in messages:
        try:
            builder.add_message(message)
        except ValueError as error:
            raise ValueError(f"message {message.number}: {error}") from None
    return builder.build_transcript()


def build_assistant_message(
    response: str, turn_index: int, message_format: MessageFormat
) -> dict[str, Any]:
    """Convert a response's text to a message. `turn_index` makes its call IDs unique."""
    words, calls = message_format.parse_response(response)
    if not calls:
        return {"role": "assistant", "content": words}
    tool_calls = [
        {
            "id": format_call_id(turn_index, call_index),
            "type": "function",
            "function": {"name": name, "arguments": dump_json(arguments)},
        }
        for call_index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": words or None, "tool_calls": tool_calls}


def format_call_id(turn_index: int, call_index: int) -> str:
    """Return the ID that `build_assistant_message` gives to a call."""
    return f"call_{turn_index}_{call_index}"


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Return the tool definitions in `value`, a list of objects or None. Raises ValueError."""
    tools = [] if value is None else value
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"tools must be a list of objects, got {value!r:.60}")
    check_surrogates(dump_json(tools))
    return tuple(tools)


def check_surrogates(text: str) -> None:
    """Raise ValueError if `text` has half of a surrogate pair, which UTF-8 can't encode."""
    if not text.isascii() and (match := _SURROGATE.search(text)):
        raise ValueError(f"its text has an unpaired surrogate, {match[0]!a}")


class _TranscriptBuilder:
    """Accumulates messages into a system prompt and turns."""

    def __init__(self, message_format: MessageFormat, skip_counts: Counter[str]) -> None:
        self._format, self._skip_counts = message_format, skip_counts
        self._system_texts: list[str] = []
        self._turns = [_PartialTurn()]
        self._follows_call_item = False
        self._call_ids: set[str] = set()
        self._open_call_count = 0
        self._pending_reasoning = ""

    def add_message(self, message: Message) -> None:
        """Add `message` to the current turn, or start a new turn with it."""
        role, text = message.role, message.text
        check_surrogates(text + dump_json(message.calls) if message.calls else text)
        check_surrogates(message.reasoning)
        # A message with only reasoning belongs to the response that follows it at once.
        reasoning = join_lines([self._pending_reasoning, message.reasoning])
        is_empty = role == "assistant" and not (text or message.calls)
        self._pending_reasoning = reasoning if is_empty else ""
        if is_empty:
            if not message.reasoning:
                self._skip_counts["responses that are empty"] += 1
            return
        if self._ends_response(message):
            self._turns.append(_PartialTurn())
        self._follows_call_item = message.is_call_item
        turn = self._turns[-1]
        if role == "system" and self._turns == [_PartialTurn()]:
            self._system_texts.append(text)
        elif role == "user":
            turn.user_texts.append(text)
        elif role == "assistant":
            turn.assistant_texts.append(text)
            turn.reasoning = join_lines([turn.reasoning, reasoning])
            turn.calls += message.calls
            turn.is_target = message.is_target
            self._call_ids.update(str(logged.id) for logged in message.calls)
            self._open_call_count += len(message.calls)
        else:  # A later system message is treated as a result: only the agent sees either.
            if role == "tool":
                self._match_call(message.call_id)
            for result in self._format.parse_results(text):
                check_surrogates(result.text)  # JSON text may have one as an escape.
                turn.results.append((message.call_id, replace(result, role=role)))

    def build_transcript(self) -> Transcript:
        """Finish the last turn, and return the transcript."""
        if self._turns[-1].assistant_texts:
            self._turns.append(_PartialTurn())
        *turns, pending_turn = self._build_turns()
        if masked_count := sum(not turn.is_target for turn in turns):
            self._skip_counts["responses that are context only"] += masked_count
        return Transcript(join_lines(self._system_texts), tuple(turns), pending_turn)

    def _ends_response(self, message: Message) -> bool:
        turn = self._turns[-1]
        if not turn.assistant_texts:
            return False
        if message.role != "assistant" or message.is_target != turn.is_target:
            return True
        return bool(turn.calls) and not (message.is_call_item and self._follows_call_item)

    def _match_call(self, call_id: Any) -> None:
        """Match a result to a call, by ID if both have one, and count it if there is none."""
        if call_id is not None and "None" not in self._call_ids:
            has_call = str(call_id) in self._call_ids
        else:
            has_call = self._open_call_count > 0
        if not has_call:
            self._skip_counts["tool results without a call, which stay in the context"] += 1
        elif self._open_call_count:
            self._open_call_count -= 1

    def _build_turns(self) -> Iterator[Turn]:
        previous_calls: list[LoggedCall] = []
        for turn in self._turns:
            results = tuple(_sort_results(turn.results, previous_calls))
            calls = [logged.call for logged in turn.calls]
            response = self._format.format_response(join_lines(turn.assistant_texts), calls)
            user_text = self._format.normalize_user_text(join_lines(turn.user_texts))
            parsed_calls = self._format.parse_calls(response)
            yield Turn(
                results,
                user_text,
                response,
                parsed_calls,
                is_target=turn.is_target,
                reasoning=turn.reasoning,
            )
            previous_calls = turn.calls


def _sort_results(
    results: list[tuple[Any, ToolResult]], calls: list[LoggedCall]
) -> Iterator[ToolResult]:
    """Yield `results` in the order of `calls`, because the model never sees call IDs."""
    call_indices = {str(logged.id): index for index, logged in enumerate(calls)}
    index = -1
    for call_id, result in sorted(
        results, key=lambda pair: call_indices.get(str(pair[0]), len(call_indices))
    ):
        if call_id is None or "None" in call_indices:
            index = index + 1 if result.role == "tool" else len(calls)
        else:
            index = max(index, call_indices.get(str(call_id), len(calls)))
        yield replace(result, call_index=index) if index < len(calls) else result
