"""Named-argument call syntax: `Sure.⏎[call] book(city: San Jose, seats: [2, "3"])`.

Arguments and JSON results are JSON without braces and backslashes, which T5's vocabulary lacks,
and without most quotes, so that a value has the same tokens in a call as in the text that it is
copied from.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from ray_dialog.dialogs import Call, Reference, Span, ToolCall, ToolResult
from ray_dialog.formats.base import MessageFormat, find_value_spans
from ray_dialog.formats.json_values import parse_float, parse_json
from ray_dialog.formats.keywords import KeywordMatcher

MAX_DEPTH = 32
"""Maximum nesting depth of lists and objects."""

_CALL_MARKER = "[call]"
# In the agent's words, the marker and each of its escaped forms are escaped with one more dot.
_MARKER_TO_ESCAPE = re.compile(r"\[call(\.*)\]")
_ESCAPED_MARKER = re.compile(r"\[call\.(\.*)\]")
_MARKER_START = re.compile(r"\[call\]|\[(c(a(l(l\.*)?)?)?)?\Z")
_UNQUOTED_NAME = re.compile(r'[^\s",:()\[\]]+')
_UNQUOTED_VALUE = re.compile(r'[^\s",()\[\]]+(?: [^\s",()\[\]]+)*')
_QUOTED_STRING = re.compile(r'"([^"]*)"')
_LITERAL = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]+)?(?:e[-+][0-9]{2,3})?")
# SentencePiece encodes a space as ▁, so it can't distinguish the two.
_UNSAFE_CHARACTER = re.compile(r'["▁\x00-\x1f\x7f-\x9f]|[^\S ]|%(?=[0-9A-Fa-f]{2})')
_WHITESPACE = re.compile(r"\s*")
_TRIMMED_VALUE = re.compile(r"\w(?:.*\w)?", re.DOTALL)
_IDENTIFIER = re.compile(r"\w+(?:[-.:/@]\w+)*")

NumberFormatter = Callable[[float | Decimal], str]


class ParsedResponse(NamedTuple):
    """The parts of a response, and their character offsets in its text."""

    words: str
    calls: list[Call]
    value_spans: list[Span]
    """Spans of the strings, numbers and constants in the calls' arguments."""
    calls_start: int
    """Offset of the first call, or the length of the text if there is none."""


def _format_argument_number(number: float | Decimal) -> str:
    """Keep the spelling, unless it would parse as a string, as the ID `1e3` must."""
    return str(number) if _LITERAL.fullmatch(str(number)) else _format_canonical_number(number)


def _format_canonical_number(number: float | Decimal) -> str:
    if not _LITERAL.fullmatch(text := repr(float(number))):
        raise ValueError(f"{number!r:.40} is not a JSON value")
    return text


def format_response(
    words: str, calls: Sequence[Call], format_number: NumberFormatter = _format_argument_number
) -> str:
    """Return `words`, with call markers escaped, followed by one line per call."""
    call_lines = [
        f"{_CALL_MARKER} {_format_string(name, _UNQUOTED_NAME)}"
        f"{format_value(arguments, format_number)}"
        for name, arguments in calls
    ]
    return "\n".join(filter(None, [_MARKER_TO_ESCAPE.sub(r"[call.\1]", words), *call_lines]))


def format_value(
    value: Any, format_number: NumberFormatter = _format_argument_number, depth: int = 0
) -> str:
    """Serialize a JSON value. Raises ValueError for any other value, and beyond `MAX_DEPTH`."""
    if isinstance(value, str):
        return f'"{value}"' if _LITERAL.fullmatch(value) else _format_string(value, _UNQUOTED_VALUE)
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        raise ValueError(f"values nest deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, dict):
        members = (
            f"{_format_string(key, _UNQUOTED_NAME)}: "
            + format_value(member, format_number, depth + 1)
            for key, member in value.items()
        )
        return f"({', '.join(members)})"
    if isinstance(value, list):
        return f"[{', '.join(format_value(item, format_number, depth + 1) for item in value)}]"
    if isinstance(value, float | Decimal):
        return format_number(value)
    if isinstance(value, int | None) and _LITERAL.fullmatch(text := json.dumps(value)):
        return text
    raise ValueError(f"{value!r:.40} is not a JSON value")


def _format_string(text: str, unquoted_pattern: re.Pattern[str]) -> str:
    if unquoted_pattern.fullmatch(text) and not _UNSAFE_CHARACTER.search(text):
        return text
    return '"' + _UNSAFE_CHARACTER.sub(lambda match: "%" + match[0].encode().hex("%"), text) + '"'


def parse_response(text: str) -> ParsedResponse:
    """Parse any generated text. If a call is malformed, the entire text is treated as words."""
    calls_start = text.find(_CALL_MARKER) if _CALL_MARKER in text else len(text)
    parser = _CallParser(text, calls_start)
    try:
        calls, value_spans = list(parser.parse_calls()), parser.value_spans
    except ValueError:
        calls, value_spans, calls_start = [], [], len(text)
    words = _ESCAPED_MARKER.sub(r"[call\1]", text[:calls_start]).strip()
    return ParsedResponse(words, calls, value_spans, calls_start)


class _CallParser:
    """A recursive-descent parser that raises ValueError at a syntax error."""

    def __init__(self, text: str, offset: int) -> None:
        self._text, self._offset = text, offset
        self.value_spans: list[Span] = []

    def parse_calls(self) -> Iterator[Call]:
        """Yield the calls from the current offset to the end of the text."""
        while self._offset < len(self._text):
            self._expect_symbol(_CALL_MARKER)
            name = self._parse_name()
            self._expect_symbol("(")
            yield Call(name, self._parse_object(1))

    def _parse_object(self, depth: int) -> dict[str, Any]:
        def parse_member() -> tuple[str, Any]:
            name = self._parse_name()
            self._expect_symbol(":")
            return name, self._parse_value(depth)

        return dict(self._parse_items(parse_member, ")"))

    def _parse_value(self, depth: int) -> Any:
        if depth < MAX_DEPTH and self._accept_symbol("("):
            return self._parse_object(depth + 1)
        if depth < MAX_DEPTH and self._accept_symbol("["):
            return self._parse_items(lambda: self._parse_value(depth + 1), "]")
        match = self._match_string(_UNQUOTED_VALUE)
        self.value_spans.append(match.span(match.lastindex or 0))
        if match.lastindex:
            return unquote(match[1])
        return parse_json(match[0]) if _LITERAL.fullmatch(match[0]) else match[0]

    def _parse_name(self) -> str:
        match = self._match_string(_UNQUOTED_NAME)
        return unquote(match[1]) if match.lastindex else match[0]

    def _parse_items(self, parse_item: Callable[[], Any], closing_symbol: str) -> list[Any]:
        items: list[Any] = []
        while not self._accept_symbol(closing_symbol):
            if items:
                self._expect_symbol(",")
            items.append(parse_item())
        return items

    def _match_string(self, unquoted_pattern: re.Pattern[str]) -> re.Match[str]:
        """Consume a string. The match has a group 1 only if the string is quoted."""
        text, offset = self._text, self._offset
        match = _QUOTED_STRING.match(text, offset) or unquoted_pattern.match(text, offset)
        if not match:
            raise ValueError
        self._advance_to(match.end())
        return match

    def _accept_symbol(self, symbol: str) -> bool:
        if is_next := self._text.startswith(symbol, self._offset):
            self._advance_to(self._offset + len(symbol))
        return is_next

    def _expect_symbol(self, symbol: str) -> None:
        if not self._accept_symbol(symbol):
            raise ValueError

    def _advance_to(self, offset: int) -> None:
        """Move to `offset`, and skip the whitespace there."""
        whitespace = _WHITESPACE.match(self._text, offset)
        self._offset = whitespace.end() if whitespace else offset


_parse_response_cached = lru_cache(maxsize=64)(parse_response)


class NamedCallFormat(MessageFormat):
    """A response is arbitrary text, followed by any number of calls with named arguments."""

    lossless_text = True

    def format_response(self, words: str, calls: Sequence[Call]) -> str:
        """Return `words`, followed by one line per call."""
        if self.settings.reader_version == 1:
            return format_response(words, calls, _format_canonical_number)
        return format_response(words, calls)

    def parse_response(self, text: str) -> tuple[str, list[Call]]:
        """Split a response into its words and calls."""
        return _parse_response_cached(text)[:2]

    def find_stable_words(self, text: str) -> str:
        """Return the words before the first call marker, or before an incomplete one at the end."""
        return parse_response(_MARKER_START.split(text, maxsplit=1)[0]).words

    def remove_invalid_calls(self, text: str) -> str:
        """Return `text` up to the first call marker, unless the calls parse."""
        return text if self.parse_response(text)[1] else text.partition(_CALL_MARKER)[0].rstrip()

    def parse_calls(self, text: str) -> tuple[ToolCall, ...]:
        """Return the calls with both calls and arguments sorted, so that order is irrelevant."""
        calls = []
        for name, arguments in _parse_response_cached(text).calls:
            pairs = ((key, json.dumps(value, sort_keys=True)) for key, value in arguments.items())
            calls.append((name, tuple(sorted(pairs))))
        return tuple(ToolCall(*call) for call in sorted(calls))

    def normalize_user_text(self, text: str) -> str:
        """Return `text` unchanged."""
        return text

    def parse_results(self, text: str) -> list[ToolResult]:
        """Return one result. Its values are JSON's strings and numbers, or words with a digit."""
        parse_number = float if self.settings.reader_version == 1 else parse_float
        try:
            content = json.loads(text, parse_float=parse_number, parse_constant=str)
        except ValueError:
            content = None
        if isinstance(content, dict | list):
            # A result is never parsed back, so its numbers may have any spelling.
            result_text = format_value(content, str)
            return [ToolResult(result_text, tuple(dict.fromkeys(_iter_values(content))), text)]
        words = (word for word in _IDENTIFIER.findall(text) if re.search(r"\d", word))
        return [ToolResult(text, tuple(dict.fromkeys(words)))]

    def find_keyword_spans(self, text: str, reference: Reference) -> list[Span]:
        """Return the spans of `data.keywords` and tool values in the words, and of arguments."""
        response = _parse_response_cached(text)
        words = text[: response.calls_start]
        candidates = self._keyword_matcher.find_spans(words)
        candidates += [*find_value_spans(words, reference), *response.value_spans]
        spans: list[Span] = []
        for start, end in sorted(candidates, key=lambda span: (span[0], -span[1])):
            if start < end and (not spans or spans[-1][1] <= start):
                spans.append((start, end))
        return spans

    @cached_property
    def _keyword_matcher(self) -> KeywordMatcher:
        return KeywordMatcher(self.settings.keywords)


def _iter_values(value: Any) -> Iterator[str]:
    """Yield the strings and numbers of a JSON value, without surrounding punctuation."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_values(item)
    elif not isinstance(value, bool | None) and (match := _TRIMMED_VALUE.search(str(value))):
        yield match[0]
