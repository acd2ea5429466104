"""Detect phone, card and account numbers by their format, and by the labels near them.

A format or an adjacent label is definite evidence. A bare number is only possibly personal: it is
kept if the dialog labels it as something else anywhere, such as an order ID.
"""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Literal

import phonenumbers
from stdnum import iban, luhn

from ray_dialog.redaction.names import COMMON_WORDS
from ray_dialog.redaction.values import Kind, Passage, Value, normalize_text

Label = Literal["phone", "card", "suffix", "account", "other"]

SUFFIX_LENGTH = 4
"""The number of digits in "the card ending in 1234"."""
_MIN_ACCOUNT_LENGTH, _MAX_LENGTH = 5, 64
_MIN_FORMATTED_LENGTH = 10
"""Of a phone number without a label. A ZIP+4 code has one digit fewer."""
_PHONE_LENGTHS, _CARD_LENGTHS = range(7, 16), range(13, 20)

_NUMBER_WORD = r"[ _-]?(?:id|number|num|no|nr|#)"
_LABEL = re.compile(
    r"(?<![a-z])(?:"
    r"(?P<phone>(?:tele|cell)?phone|mobile|cell|tel|fax|msisdn|whatsapp|(?:call|text|reach) (?:me"
    r"|us|you)|my number|contact number|callback)"
    r"|(?P<suffix>end(?:ing|s) (?:in|with)|last[ _]?(?:four|4)(?: digits)?|[*x•]{4})"
    rf"|(?P<card>card(?!_\d)|visa|mastercard|amex|cc{_NUMBER_WORD})"
    rf"|(?P<account>(?:account|acct|routing|customer|client|member(?:ship)?|loyalty|user|policy)"
    rf"{_NUMBER_WORD}|user[ _]?name|iban|ssn)|(?P<bare_account>account|acct)"
    r"|(?P<other>order|tracking|item|product|invoice|confirmation|booking|reservation|reference"
    r"|ticket|transaction|serial|sku|isbn|zip|code|pin|price|amount|total|balance|time(?:stamp)?)"
    r")s?(?![a-z])(?:[\s:#='\"*_-]|(?:is|was|it|s|be|at|on|number|num|no\.?|id)s?(?![a-z])){0,12}+",
    re.IGNORECASE,
)
_SEPARATOR = "[ \u00a0.\u2010-\u2013-]"
_FORMAT = re.compile(
    r"(?=[\d(+A-Za-z])(?:(?<![\w$€£])(?<!\d[-.:/])(?:"
    r"(?P<date>\d{4}-\d\d-\d\d|\d\d?[-./]\d\d?[-./](?:19|20)\d\d)"
    r"|(?P<iban>[A-Za-z]{2}\d\d(?: ?[A-Za-z\d]{4}){2,7}(?: ?[A-Za-z\d]{1,3})?)"
    r"|(?P<card>\d{4}(?:[ -]\d{4}){3}(?:[ -]\d{3}(?=\d*+\W*+$))?|3\d{3}[ -]\d{6}[ -]\d{4,5})"
    r"|(?P<account>\d{3}-\d\d-\d{4})"
    rf"|(?P<international>(?:\+ ?|00)[1-9](?:[()]?{_SEPARATOR}?[()]?\d){{6,15}})"
    r"|(?!\d{5} \d{3}\D\d{3})"  # a ZIP code before a phone number
    rf"(?P<national>(?:\(0\d{{1,4}}\) ?|0\d{{1,4}}{_SEPARATOR})\d{{2,8}}"
    rf"(?:{_SEPARATOR}\d{{2,4}}){{0,3}}(?<!\d{{9}}))"
    r")(?!\d|-\d)"
    rf"|(?P<phone>(?:(?<![\w$€£])(?<!\d[-.])(?:1{_SEPARATOR})?|\()(?!\d{{8}})\d{{3}}\)?"
    rf"{_SEPARATOR}{{0,3}}\d{{3}}{_SEPARATOR}{{0,3}}\d{{4}})(?!\d|-\d))",
    re.ASCII,
)
_TOKEN = re.compile(
    r"(?<![\w$€£])(?<!\w[.-])(?=[\w.-]{0,63}?\d|[A-Z]{8})[^\W_]++(?:[._-][^\W_]++)*+", re.ASCII
)
_DIGIT_GROUPS = re.compile(rf"(?<![\w$€£])\d{{1,6}}(?:{_SEPARATOR}\d{{1,8}}\b){{1,7}}", re.ASCII)
_CANDIDATE_HINT = re.compile(r"[0-9]|[A-Z]{8}")
_DECIMAL = re.compile(r"\d+\.\d\d?")


class NumberDetector:
    """Collects the numbers of one dialog."""

    def __init__(self) -> None:
        self._definite_values: list[Value] = []
        self._possible_values: list[Value] = []
        self._ambiguous_values: list[Value] = []
        self._unlabeled_numbers: list[str] = []
        self._other_numbers: set[str] = set()
        self._labels_near_numbers: set[Label] = set()
        self.unlabeled_tokens: set[str] = set()
        """Tokens with both letters and digits, which may be user names."""

    def get_values(self) -> list[Value]:
        """Return the personal values of all passages so far."""
        possible = list(self._possible_values)
        # Of the replies to "your account ID and order ID", one is the account.
        kinds = {value.kind for value in (*self._definite_values, *possible)}
        possible += (value for value in self._ambiguous_values if value.kind not in kinds)
        if "other" not in self._labels_near_numbers or "phone" in self._labels_near_numbers:
            for digits in self._unlabeled_numbers:
                if digits not in self._other_numbers and _is_american_phone(digits):
                    possible += _create_values("phone", digits)
        possible = [value for value in possible if value.text not in self._other_numbers]
        return [*self._definite_values, *possible]

    def add_passage(self, passage: Passage) -> None:
        """Detect the numbers in `passage`, whose e-mail addresses must be blanked."""
        text = passage.text
        if text.isdigit() and _find_key_label(passage.key) == "other":  # most values of results
            self._other_numbers.add(text.lstrip("0"))
            return
        labels = _Labels(passage)
        if labels.key_label == "account" and " " not in text and text.lower() not in COMMON_WORDS:
            self._definite_values += _create_values("account", text)
        if not _CANDIDATE_HINT.search(text):
            return
        text = _FORMAT.sub(lambda match: self._add_formatted(match, labels), text)
        text = _DIGIT_GROUPS.sub(lambda match: self._add_digit_groups(match, labels), text)
        for match in _TOKEN.finditer(text):
            self._add_token(match[0], labels.get_adjacent(match.start()), labels)

    def _add_formatted(self, match: re.Match[str], labels: "_Labels") -> str:
        """Add a match of `_FORMAT`, and return it with spaces in place of what was recognized."""
        text, values = match[0], list[Value]()
        is_other = labels.get_adjacent(match.start()) == "other"
        if match.lastgroup == "date":
            return " " * len(text)
        if match.lastgroup == "iban":
            text = next(filter(iban.is_valid, _iter_group_prefixes(text)), "")
            values = [Value("account", normalize_text(text))] if text else []
        elif match.lastgroup == "international" and not text.isdigit():
            text, values = _parse_international(text)
        elif match.lastgroup in ("card", "account"):
            kind: Kind = "card" if match.lastgroup == "card" else "account"
            values = (
                [] if is_other and kind not in labels.nearby_labels else _create_values(kind, text)
            )
        elif not text.isdigit() and len(normalize_text(text)) >= _MIN_FORMATTED_LENGTH:
            values = (
                []
                if is_other and "phone" not in labels.nearby_labels
                else _create_values("phone", text)
            )
        self._definite_values += values
        return " " * len(text) + match[0][len(text) :] if values else match[0]

    def _add_digit_groups(self, match: re.Match[str], labels: "_Labels") -> str:
        """Add digits in groups of any size, if a label leaves no doubt that they are one number."""
        label = labels.get_adjacent(match.start())
        if label is None and labels.nearby_labels == {"phone"}:
            label = "phone"
        if label in ("phone", "card", "account") and not _DECIMAL.fullmatch(match[0]):
            values = _create_values(label, match[0])
            self._definite_values += values
            return " " * len(match[0]) if values else match[0]
        return match[0]

    def _add_token(self, token: str, label: Label | None, labels: "_Labels") -> None:
        text = normalize_text(token)
        if len(text) < SUFFIX_LENGTH or _DECIMAL.fullmatch(token):
            return
        self._labels_near_numbers |= labels.nearby_labels
        if label == "other":
            self._other_numbers.add(text.lstrip("0"))
        elif label == "suffix" and len(text) == SUFFIX_LENGTH and text.isdigit():
            self._definite_values.append(Value("card", text))
        elif label and label != "suffix" and (values := _create_values(label, token)):
            self._definite_values += values
        elif token.isdigit():
            self._add_bare_number(token, labels.nearby_labels)
        elif len(text) > _MIN_ACCOUNT_LENGTH and labels.is_about_account():
            self._possible_values += _create_values("account", token)
        elif len(text) <= _MAX_LENGTH:
            self.unlabeled_tokens.add(token)

    def _add_bare_number(self, digits: str, nearby_labels: set[Label]) -> None:
        if len(digits) in _CARD_LENGTHS and digits[0] in "23456" and luhn.is_valid(digits):
            self._possible_values += _create_values("card", digits)
            return
        values = self._ambiguous_values if "other" in nearby_labels else self._possible_values
        kinds: tuple[Literal["card", "phone", "account"], ...] = "card", "phone", "account"
        for kind in kinds if len(digits) > _MIN_ACCOUNT_LENGTH else ():
            if kind in nearby_labels and (new_values := _create_values(kind, digits)):
                values += new_values
                return
        self._unlabeled_numbers.append(digits)


class _Labels:
    """The labels of one passage, which are searched only if it has a number."""

    def __init__(self, passage: Passage) -> None:
        self._passage = passage
        self.key_label = _find_key_label(passage.key)
        self._exchange = f"{passage.request or ''}\n{passage.text}"

    @cached_property
    def _by_end_offset(self) -> dict[int, Label]:
        return _find_labels(self._passage.text)

    @cached_property
    def nearby_labels(self) -> set[Label]:
        """The labels anywhere in the passage or its request, but not "your account" alone."""
        return set(_find_labels(self._exchange, is_strict=True).values())

    def is_about_account(self) -> bool:
        """Return whether this is a user's message, and it or its request mentions an account."""
        return self._passage.request is not None and "account" in self._all_labels

    @cached_property
    def _all_labels(self) -> set[Label]:
        return set(_find_labels(self._exchange).values())

    def get_adjacent(self, offset: int) -> Label | None:
        """Return the label of the number that starts at `offset`."""
        return self._by_end_offset.get(offset) or (self.key_label if offset <= 1 else None)


@lru_cache(maxsize=256)
def _find_labels(text: str, is_strict: bool = False) -> dict[int, Label]:
    """Return each label by its end offset, which is after any filler such as "number is"."""
    labels: dict[int, Label] = {}
    for match in _LABEL.finditer(text):
        if not (is_strict and match["bare_account"]):
            labels[match.end()] = _LABELS_BY_GROUP[match.lastgroup]
    return labels


_LABELS_BY_GROUP: dict[str | None, Label] = {
    "phone": "phone",
    "card": "card",
    "suffix": "suffix",
    "account": "account",
    "bare_account": "account",
    "other": "other",
}


@lru_cache(maxsize=1024)
def _find_key_label(key: str | None) -> Label | None:
    if not key:
        return None
    default: Label | None = "other" if key.endswith((" id", " ids")) else None
    return _find_labels(key).get(len(key), default)


def _create_values(kind: Kind, number: str) -> list[Value]:
    """Return `number` as a value of `kind`, or nothing if it can't be one."""
    text = normalize_text(number)
    if kind == "account":
        is_valid = _MIN_ACCOUNT_LENGTH <= len(text) <= _MAX_LENGTH
    else:
        lengths = _PHONE_LENGTHS if kind == "phone" else _CARD_LENGTHS
        is_valid = text.isdigit() and len(text) in lengths
    if kind == "phone" and len(text) == 11:
        text = text.removeprefix("1")
    text = text.lstrip("0")
    return [Value(kind, text)] if is_valid and len(text) >= _MIN_ACCOUNT_LENGTH else []


def _is_american_phone(digits: str) -> bool:
    return len(digits) in (10, 11) and phonenumbers.is_valid_number(
        phonenumbers.parse(digits, "US")
    )


def _parse_international(text: str) -> tuple[str, list[Value]]:
    """Return the phone number at the start of `text`, and its value. Prefer a valid number."""
    for is_accepted in (phonenumbers.is_valid_number, phonenumbers.is_possible_number):
        for prefix in _iter_group_prefixes(text):
            try:
                number = phonenumbers.parse(re.sub("^00", "+", prefix))
            except phonenumbers.NumberParseException:
                continue
            if is_accepted(number):
                value = Value("phone", str(number.national_number), str(number.country_code))
                return prefix, [value]
        if not text.startswith("+"):  # 00 may also start a national number
            break
    return text, _create_values("phone", text)


def _iter_group_prefixes(text: str) -> Iterator[str]:
    """Yield `text`, and then drop its last group until none is left: it may be the next word."""
    while text:
        yield text
        text = text.rpartition(" ")[0]
