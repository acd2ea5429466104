"""Random replacements in the shape of personal values.

A surrogate depends on a seed, on the order in which values occur and on their shapes, but not on
their characters. So there is no key, and no guess at an original can be confirmed.
"""

import re
import string
from collections.abc import Container
from random import Random

from stdnum import iban, luhn

from ray_dialog.redaction.names import FIRST_NAMES, SURNAMES
from ray_dialog.redaction.numbers import SUFFIX_LENGTH
from ray_dialog.redaction.occurrences import Occurrence
from ray_dialog.redaction.values import Value, normalize_text

_RESERVED_DOMAINS = "example.com", "example.org", "example.net"
_ALPHABETS = "bcdfghjklmnprstvwz", "aeiou"
_MAX_DRAW_COUNT = 100
_ALPHANUMERIC = re.compile(r"[^\W_]")


class Surrogates:
    """The surrogates of one dialog. They differ from each other, and from all `originals`."""

    def __init__(self, seed: str, originals: Container[str]) -> None:
        self._random, self._originals = Random(seed), originals
        self._surrogates: dict[Value, str] = {}
        self._used_surrogates: set[str] = set()
        self._domain_indices: dict[str, int] = {}

    def format_surrogate(self, occurrence: Occurrence, text: str) -> str:
        """Return the surrogate with the case and formatting of `text`, the occurrence's span."""
        value, domain = occurrence.value, occurrence.domain
        surrogate = self._surrogates.get(value) or self._add_surrogate(value)
        if value.kind == "name":
            return _copy_case(surrogate, text)
        if domain is None:
            return _copy_format(surrogate, text)
        index = self._domain_indices.setdefault(domain.lower(), len(self._domain_indices))
        new_domain = _RESERVED_DOMAINS[index] if index < 3 else f"mail{index}.example.com"
        return _copy_format(surrogate, text.removesuffix(domain)) + _copy_case(new_domain, domain)

    def _add_surrogate(self, value: Value) -> str:
        # Only a dialog that exhausts the names, or the values of one shape, repeats a surrogate.
        for draw_index in range(_MAX_DRAW_COUNT):
            surrogate = self._draw_surrogate(value)
            if value.kind == "name" and draw_index >= _MAX_DRAW_COUNT // 2:
                surrogate += self._draw_surrogate(value)
            is_original = surrogate == value.text or surrogate in self._originals
            if not is_original and surrogate not in self._used_surrogates:
                break
        self._surrogates[value] = surrogate
        self._used_surrogates.add(surrogate)
        return surrogate

    def _draw_surrogate(self, value: Value) -> str:
        choose, text = self._random.choice, value.text
        if value.kind == "name":
            return choose(SURNAMES if value.is_surname else FIRST_NAMES).lower()
        characters = [
            choose(string.digits if character.isdigit() else _ALPHABETS[index % 2])
            for index, character in enumerate(text)
        ]
        if len(text) <= SUFFIX_LENGTH:
            return "".join(characters)
        if text.isdigit():  # A first digit of 0 or 1 would read as a dialing prefix.
            characters[0] = choose("45" if value.kind == "card" else "23456789")
        surrogate = "".join(characters)
        if value.kind == "card":
            return surrogate[:-1] + luhn.calc_check_digit(surrogate[:-1])
        if iban.is_valid(text, check_country=False):
            check_digits = iban.calc_check_digits(text[:2] + surrogate[2:])
            return text[:2] + check_digits + surrogate[4:]
        return surrogate


def _copy_case(surrogate: str, original: str) -> str:
    if original.isupper():
        return surrogate.upper()
    return surrogate if original[0].islower() else surrogate.capitalize()


def _copy_format(surrogate: str, original: str) -> str:
    """Replace the letters and digits of `original` from the right. A dialing prefix remains."""
    normalized = normalize_text(original)
    prefix = normalized[: max(len(normalized) - len(surrogate), 0)]
    characters = list(prefix + surrogate)
    parts = list(original)
    for match in reversed(list(_ALPHANUMERIC.finditer(original))):
        character = characters.pop() if characters else ""
        parts[match.start()] = character.upper() if match[0].isupper() else character
    return "".join(parts)
