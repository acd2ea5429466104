"""Find every spelling of a dialog's personal values in a text, in linear time."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

from ray_dialog.redaction.names import COMMON_WORDS
from ray_dialog.redaction.numbers import SUFFIX_LENGTH
from ray_dialog.redaction.values import EMAIL_PATTERN, Value, normalize_text

_LOCAL_NUMBER_LENGTH = 7
"""A phone number without its area code has this many digits."""
_MAX_ALIAS_LENGTH = 64
_CHUNK = re.compile(r"[0-9]+|[^\W\d_][^\W\d_]*+(?:[\u0300-\u036f]++[^\W\d_]*+)*+")
_SEPARATORS = re.compile(r"[ \u00a0()._+=/\u2010-\u2013-]{0,3}")
_NAME_SEPARATORS = " ", "  ", "_", "-", "."
_NUMBER_START = re.compile(r"[$€£]|[0-9][.,:/-]")
_NUMBER_END = re.compile(r"[.,:/-][0-9]")


class Occurrence(NamedTuple):
    """A span of a text that spells `value`, its last digits, or it after a dialing prefix."""

    start: int
    end: int
    value: Value
    domain: str | None = None
    """Set if the span is an e-mail address. Its local part may also occur alone."""


class ValueIndex:
    """The personal values of one dialog, by each normalized spelling."""

    def __init__(self, values: Iterable[Value], kept_values: Collection[str]) -> None:
        """`kept_values` are the words and values that are never matched, as the user wrote them."""
        self._kept = {normalize_text(text) for text in kept_values}
        self._kept.update(normalize_text(word) for text in kept_values for word in text.split())
        self._names: dict[str, Value] = {}
        self._aliases: dict[str, Value] = {}
        self._by_suffix: dict[str, Value] = {}
        # A longer value comes first, so that its last digits are not a separate value.
        for value in sorted(values, key=lambda v: (not v.country_code, -len(v.text))):
            if not self._is_kept(value):
                self._add_value(value)
        self._prefixes = {alias[:end] for alias in self._aliases for end in range(len(alias) + 1)}
        self._first_chunks = self._prefixes.union(self._names)

    def _is_kept(self, value: Value) -> bool:
        if value.kind == "phone":
            return any(text.endswith(value.text) for text in self._kept)
        return value.text in self._kept

    def _add_value(self, value: Value) -> None:
        text = value.text
        if value.kind == "name":
            self._names.setdefault(text, value)
            return
        if text in self._aliases or len(text) > _MAX_ALIAS_LENGTH:
            return
        aliases = [text]
        if len(text) == SUFFIX_LENGTH:
            value = self._by_suffix.get(text, value)
        elif text.isdigit():
            self._by_suffix.setdefault(text[-SUFFIX_LENGTH:], value)
        if value.kind == "phone":
            aliases += [(value.country_code or "1") + text, text[-_LOCAL_NUMBER_LENGTH:]]
        for alias in aliases:
            self._aliases.setdefault(alias, value)

    def __contains__(self, text: object) -> bool:
        return text in self._aliases or text in self._names

    def find_occurrences(self, text: str, is_key: bool = False) -> list[Occurrence]:
        """Return the sorted, disjoint occurrences. In a key, one word of a name is no match."""
        occurrences: list[Occurrence] = []
        offset = 0
        for match in EMAIL_PATTERN.finditer(text) if "@" in text else ():
            occurrences += self._match_chunks(text, offset, match.start("local"), is_key)
            offset = match.end()
            if normalize_text(match[0]) not in self._kept:
                local_part = normalize_text(match["local"])
                value = self._aliases.get(local_part) or Value("email", local_part)
                occurrences.append(Occurrence(match.start("local"), offset, value, match["domain"]))
        return [*occurrences, *self._match_chunks(text, offset, len(text), is_key)]

    def _match_chunks(self, text: str, start: int, end: int, is_key: bool) -> Iterator[Occurrence]:
        """Match runs of letters or of digits, and sequences of such runs."""
        words = _CHUNK.findall(text[start:end].lower())
        if not text.isascii():
            words = list(map(normalize_text, words))
        if self._first_chunks.isdisjoint(chain(words, map(str.lstrip, words, repeat("0")))):
            return
        chunks, index = list(_CHUNK.finditer(text, start, end)), 0
        while index < len(chunks):
            chunk, word = chunks[index], normalize_text(chunks[index][0])
            occurrence = None
            if word in self._prefixes or word.lstrip("0") in self._prefixes:
                occurrence = self._match_alias(text, chunks, index)
            if not occurrence and word in self._names and self._is_name(chunks, index, is_key):
                occurrence = Occurrence(*chunk.span(), self._names[word])
            index += 1
            if occurrence:
                yield occurrence
                while index < len(chunks) and chunks[index].end() <= occurrence.end:
                    index += 1

    def _match_alias(self, text: str, chunks: list[re.Match[str]], index: int) -> Occurrence | None:
        """Return the longest alias that starts at `chunks[index]`."""
        start = end = chunks[index].start()
        spelling, occurrence = "", None
        for chunk in chunks[index : index + _MAX_ALIAS_LENGTH]:
            spelling += normalize_text(chunk[0])
            alias = spelling if spelling in self._prefixes else spelling.lstrip("0")
            if alias not in self._prefixes or not _SEPARATORS.fullmatch(text, end, chunk.start()):
                break
            end = chunk.end()
            if (value := self._aliases.get(alias)) and _is_whole_value(text, start, end, alias):
                occurrence = Occurrence(start, end, value)
        return occurrence

    def _is_name(self, chunks: list[re.Match[str]], index: int, is_key: bool) -> bool:
        """Return whether a word of a name means that name here, unlike "will" in "I will"."""
        chunk, text = chunks[index], chunks[index].string
        if not is_key and (normalize_text(chunk[0]) not in COMMON_WORDS or chunk[0] == text):
            return True
        for neighbor in chunks[max(index - 1, 0) : index + 2]:
            gap = text[min(chunk.end(), neighbor.end()) : max(chunk.start(), neighbor.start())]
            if gap in _NAME_SEPARATORS and normalize_text(neighbor[0]) in self._names:
                return True
        before = text[max(chunk.start() - 5, 0) : chunk.start()]
        starts_sentence = re.search(r"(?<!M[rs])(?<!Mrs)(?<!Dr)[.!?\n] *$|^$", before)
        is_addressed = not text[chunk.end() :][:2].strip().isalpha()
        return not is_key and chunk[0].istitle() and (is_addressed or not starts_sentence)


def _is_whole_value(text: str, start: int, end: int, alias: str) -> bool:
    """Return whether the span is the value, and not separate words, or part of a price or date."""
    if alias.isalpha():
        return " " not in text[start:end]
    if len(alias) >= _LOCAL_NUMBER_LENGTH or not alias.isdigit():
        return True
    is_continued = _NUMBER_END.match(text, end) or any(
        _NUMBER_START.fullmatch(text, max(start - length, 0), start) for length in (1, 2)
    )
    return not is_continued and (text[start:end].isdigit() or len(alias) > SUFFIX_LENGTH)
