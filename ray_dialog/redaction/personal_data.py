"""The personal data of one dialog: its counts, and the dialog without it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from ray_dialog.dialogs import Dialog
from ray_dialog.formats.base import MessageFormat
from ray_dialog.formats.fields import normalize_key
from ray_dialog.redaction.dialog_texts import iter_json_passages, iter_passages, rewrite_dialog
from ray_dialog.redaction.names import COMMON_WORDS, detect_names
from ray_dialog.redaction.numbers import NumberDetector
from ray_dialog.redaction.occurrences import Occurrence, ValueIndex
from ray_dialog.redaction.surrogates import Surrogates
from ray_dialog.redaction.values import EMAIL_PATTERN, Kind, Passage, Value, normalize_text

_MIN_EMBEDDED_NAME_LENGTH = 4
_MASK = "0"
"""Valid both as text and as a JSON number."""


class PersonalData:
    """Detects the values of `dialog`. Those in its record's `columns` count as known."""

    def __init__(
        self, dialog: Dialog, columns: Mapping[str, Any], message_format: MessageFormat
    ) -> None:
        self._dialog, self._format, settings = dialog, message_format, message_format.settings
        self._passages = dict.fromkeys(iter_passages(dialog, message_format))
        name_keys = tuple(normalize_key(key).replace("_", " ") for key in settings.redact_name_keys)
        passages = chain(iter_json_passages(columns), self._passages, [Passage(dialog.id)])
        self._index = ValueIndex(_detect_values(passages, name_keys), settings.redact_keep)
        self._find_occurrences = cache(self._index.find_occurrences)

    def count_values(self) -> Counter[Kind]:
        """Count the distinct values that occur in the dialog. Each word of a name is a value."""
        occurrences = (o for p in self._passages for o in self._find_occurrences(p.text, False))
        return Counter(kind for kind, _ in {(_get_kind(o), o.value) for o in occurrences})

    def mask_dialog(self) -> Dialog:
        """Return the dialog with one constant in place of all values."""
        return self._replace_occurrences(lambda occurrence, text: _MASK)

    def redact_dialog(self, seed: str) -> Dialog:
        """Return the dialog with surrogates. `seed` must not depend on its personal data."""
        return self._replace_occurrences(Surrogates(seed, self._index).format_surrogate)

    def _replace_occurrences(self, format_surrogate: Callable[[Occurrence, str], str]) -> Dialog:
        def rewrite_text(text: str, is_key: bool) -> str:
            parts, offset = list[str](), 0
            for occurrence in self._find_occurrences(text, is_key) if text else ():
                start, end = occurrence.start, occurrence.end
                parts += text[offset:start], format_surrogate(occurrence, text[start:end])
                offset = end
            return "".join(parts) + text[offset:]

        dialog = rewrite_dialog(self._dialog, rewrite_text, self._format)
        return replace(dialog, id=rewrite_text(dialog.id, True))


def _get_kind(occurrence: Occurrence) -> Kind:
    if occurrence.domain:
        return "email"
    return "account" if occurrence.value.kind == "email" else occurrence.value.kind


def _detect_values(passages: Iterable[Passage], name_keys: tuple[str, ...]) -> list[Value]:
    values: list[Value] = []
    number_detector = NumberDetector()

    def add_email(match: re.Match[str]) -> str:
        # A local part such as "info" or "john" is no user name where it occurs alone.
        if not match["local"].isalpha() and len(match["local"]) > _MIN_EMBEDDED_NAME_LENGTH:
            values.append(Value("email", normalize_text(match["local"])))
        return " " * len(match[0])

    for passage in passages:
        if "@" in passage.text:
            passage = passage._replace(text=EMAIL_PATTERN.sub(add_email, passage.text))
        number_detector.add_passage(passage)
        values += detect_names(passage, name_keys)
    names = {value.text for value in values if value.kind == "name"} - COMMON_WORDS
    user_names = _find_user_names(sorted(number_detector.unlabeled_tokens), names)
    return [*number_detector.get_values(), *values, *user_names]


def _find_user_names(tokens: Iterable[str], names: Collection[str]) -> Iterator[Value]:
    """Yield the tokens whose letters start or end with one of `names`, such as jsmith42."""
    for token in tokens:
        text = normalize_text(token)
        letters = text.strip("0123456789")
        lengths = range(_MIN_EMBEDDED_NAME_LENGTH, len(letters) + 1)
        if letters != text and any(letters[:n] in names or letters[-n:] in names for n in lengths):
            yield Value("account", text)
