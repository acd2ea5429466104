"""Sources of tool results: a logged dialog, or Python functions."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ray_dialog.dialogs import Call, ToolCall, ToolResult, Turn
from ray_dialog.formats.base import MessageFormat

TRANSIENT_ERRORS = ConnectionError, TimeoutError
"""Faults of the infrastructure, which say nothing about a call, so they never become results."""
NO_MATCH_RESULT = "error: the call failed"

Tool = Callable[..., Any]


class LoggedResults(NamedTuple):
    """The results of the call that the logged turn at `turn_index` made."""

    turn_index: int
    results: tuple[ToolResult, ...]


class CallLog:
    """The calls of one logged dialog, with their results."""

    def __init__(self, turns: Sequence[Turn], message_format: MessageFormat) -> None:
        self._format = message_format
        self._entries = defaultdict[tuple[ToolCall, ...], deque[LoggedResults]](deque)
        for turn_index, turn in enumerate(turns):
            calls = message_format.parse_response(turn.response)[1] if turn.calls else []
            results = turns[turn_index + 1].results if turn_index + 1 < len(turns) else ()
            # A result that names no call belongs to the last one.
            by_call: list[list[ToolResult]] = [[] for _ in calls]
            for result in results if calls else ():
                by_call[-1 if result.call_index is None else result.call_index].append(result)
            for call, call_results in zip(calls, by_call, strict=True):
                entry = LoggedResults(turn_index, tuple(call_results))
                self._entries[self._get_key(call)].append(entry)

    def pop_results(self, call: Call) -> LoggedResults | None:
        """Return the results of the next logged call that equals `call`. The last one repeats."""
        if not (entries := self._entries.get(self._get_key(call))):
            return None
        return entries.popleft() if len(entries) > 1 else entries[0]

    def _get_key(self, call: Call) -> tuple[ToolCall, ...]:
        with suppress(ValueError):  # a generated value that no log can contain
            return self._format.parse_calls(self._format.format_response("", [call]))
        return ()


def call_function(tools: Iterable[Tool], call: Call) -> str:
    """Return the result of the function that `call` names, as text or JSON, or its exception."""
    function = next((tool for tool in tools if tool.__name__ == call.name), None)
    if function is None:
        return f"error: no tool is named {call.name}"
    try:
        result = function(**call.arguments)
    except TRANSIENT_ERRORS:
        raise
    except Exception as error:  # A policy makes invalid calls, and must learn from the error.
        return f"error: {error}"
    return (
        result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    )
