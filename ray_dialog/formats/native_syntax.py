"""Parse a response in the syntax of a model's own chat template."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ray_dialog.dialogs import Call, Span
from ray_dialog.formats.json_values import dump_json, parse_float
from ray_dialog.formats.messages import check_surrogates
from ray_dialog.formats.named_calls import format_value

CALL_ID_PLACEHOLDER = "__call_id__"
"""In a delimiter, stands for any call ID."""

_DECODER = json.JSONDecoder(parse_float=parse_float)
_TAG = re.compile(r"<[^<>\s]+>|\[\w+\]")
_DELIMITER_PIECE = re.compile(r"\w+|\S")
# Group 1 is the content of a string, and group 2 the colon after a key.
_JSON_SCALAR = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|[-+.\w]+')


class NativeResponse(NamedTuple):
    """The parts of a response, and their character offsets in its text."""

    reasoning: str
    words: str
    words_start: int
    calls: list[Call]
    value_spans: list[Span]
    """Spans of the strings, numbers and constants in the calls' arguments."""
    invalid_call_start: int | None
    """The offset in `words` of malformed calls, if there are any."""


@dataclass(frozen=True)
class NativeSyntax:
    """The delimiters of a response. Whitespace within and around a delimiter is optional.

    [reasoning_open REASONING reasoning_close] [words_open] WORDS
    [call_open NAME call_middle JSON (call_separator NAME call_middle JSON)* call_close]
    """

    words_open: str = ""
    reasoning_open: str = ""
    """Empty if the generation prompt opens the reasoning."""
    reasoning_close: str = ""
    """Empty if responses have no reasoning."""
    call_open: str = ""
    """Empty if responses have no calls."""
    call_middle: str = ""
    call_separator: str = ""
    """Empty if a response has at most one call."""
    call_close: str = ""

    def parse_response(self, text: str, is_partial: bool = False) -> NativeResponse:
        """Parse any generated text. If a call is malformed, all calls are treated as words.

        With `is_partial`, more text may follow. The result then has no calls, and its reasoning
        and words are prefixes of the final ones.
        """
        reasoning, offset = "", 0
        if self.reasoning_close and (opening := _match(self.reasoning_open, text, 0, is_partial)):
            closing = _search(self.reasoning_close, text, opening.end(), is_partial)
            end, offset = closing.span() if closing else (len(text), len(text))
            reasoning = text[opening.end() : end].strip()
        opening = _match(self.words_open, text, offset, is_partial) or _match("", text, offset)
        words_start = opening.end()
        # A tag starts a call even if the rest of `call_open` doesn't follow it.
        marker = tag[0] if (tag := _TAG.match(self.call_open)) else self.call_open
        call = marker and _search(marker, text, words_start, is_partial)
        words, calls, value_spans = text[words_start:], list[Call](), list[Span]()
        invalid_call_start = None
        if call and is_partial:
            words = text[words_start : call.start()]
        elif call:
            try:
                calls, value_spans, end = self._parse_calls(text, call.start())
                words = f"{text[words_start : call.start()].rstrip()}\n{text[end:]}"
            except (ValueError, RecursionError):
                invalid_call_start = call.start() - words_start
        return NativeResponse(
            reasoning, words.strip(), words_start, calls, value_spans, invalid_call_start
        )

    def _parse_calls(self, text: str, offset: int) -> tuple[list[Call], list[Span], int]:
        """Return the calls that start at `offset`, and their end offset. Raises ValueError."""
        calls, value_spans, opening = [], [], _match(self.call_open, text, offset)
        while opening and (middle := _search(self.call_middle, text, opening.end())):
            name = text[opening.end() : middle.start()].strip()
            arguments, end = _DECODER.raw_decode(text, middle.end())
            if not (name and isinstance(arguments, dict)):
                break
            # Both raise ValueError for JSON that no message can hold.
            format_value(arguments)
            check_surrogates(dump_json(arguments))
            calls.append(Call(name, arguments))
            scalars = _JSON_SCALAR.finditer(text, middle.end(), end)
            value_spans += [
                scalar.span(scalar.lastindex or 0) for scalar in scalars if not scalar[2]
            ]
            opening = self.call_separator and _match(self.call_separator, text, end)
            if not opening and (closing := _match(self.call_close, text, end)):
                return calls, value_spans, closing.end()
        raise ValueError("malformed call")


def _match(delimiter: str, text: str, offset: int, is_partial: bool = False) -> Any:
    """Match `delimiter` at `offset`. With `is_partial`, `text` may end within it."""
    return _compile_delimiter(delimiter, r"\s*+").match(text, offset, partial=is_partial)


def _search(delimiter: str, text: str, offset: int, is_partial: bool = False) -> Any:
    """Find `delimiter` from `offset` on. With `is_partial`, `text` may end within it."""
    return _compile_delimiter(delimiter, "").search(text, offset, partial=is_partial)


@lru_cache(maxsize=256)
def _compile_delimiter(delimiter: str, prefix_pattern: str) -> Any:
    import regex  # type: ignore[import-untyped]  # `re` has no partial matches

    pieces = (re.escape(piece) + r"\s*+" for piece in _DELIMITER_PIECE.findall(delimiter))
    return regex.compile(prefix_pattern + "".join(pieces).replace(CALL_ID_PLACEHOLDER, r"\w+"))
