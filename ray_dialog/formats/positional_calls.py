"""bAbI's call syntax: `api_call`, followed by one word per argument."""

import re
from collections.abc import Sequence

from ray_dialog.dialogs import Call, Reference, Span, ToolCall
from ray_dialog.formats.base import MessageFormat, find_value_spans

API_CALL = "api_call"


def parse_positional_calls(text: str) -> tuple[ToolCall, ...]:
    """Return the call in `text`, if any, with its arguments named "1", "2", and so on."""
    words = text.split()
    if words[:1] != [API_CALL]:
        return ()
    arguments = tuple((str(position), word) for position, word in enumerate(words[1:], 1))
    return (ToolCall(API_CALL, arguments),)


class PositionalCallFormat(MessageFormat):
    """A response is either words or exactly one call."""

    def format_response(self, words: str, calls: Sequence[Call]) -> str:
        """Return `words`, or the call with its argument values in order."""
        if len(calls) + bool(words) > 1:
            raise ValueError("this model's responses are either words or one call")
        text = " ".join([API_CALL, *map(str, calls[0].arguments.values())]) if calls else words
        return " ".join(text.split())

    def parse_response(self, text: str) -> tuple[str, list[Call]]:
        """Return the call with no words, or `text` with no calls."""
        calls = [Call(call.name, dict(call.arguments)) for call in parse_positional_calls(text)]
        return "" if calls else text, calls

    def find_stable_words(self, text: str) -> str:
        """Return `text`, unless it may be the start of a call."""
        return "" if API_CALL.startswith(text) else self.parse_response(text)[0]

    def parse_calls(self, text: str) -> tuple[ToolCall, ...]:
        """Return the response's call, if it has one."""
        return parse_positional_calls(text)

    def find_keyword_spans(self, text: str, reference: Reference) -> list[Span]:
        """Return the spans of a call's arguments, or else of values that tools have returned."""
        call_text = text if parse_positional_calls(text) else ""
        argument_spans = [match.span() for match in re.finditer(r"\S+", call_text)][1:]
        return argument_spans or find_value_spans(text, reference)
