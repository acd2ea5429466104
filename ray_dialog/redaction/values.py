"""Personal values, and the texts in which they are searched."""

import re
import unicodedata
from typing import Literal, NamedTuple, get_args

Kind = Literal["email", "phone", "card", "account", "name"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# Every pattern in this package starts only at a token's start, or has bounded repetitions.
EMAIL_PATTERN = re.compile(
    r"(?<![\w.+%-])[.+%-]*+(?P<local>\w[\w.+%-]*+)"
    r"(?:@(?=[\w-]*?[^\W\d])| ?@ ?(?=[\w-]++\.[^\W\d_]{2}))"
    r"(?P<domain>(?:[\w-]++\.)+[^\W\d_]{2,}+|[\w-]++)"
)
_QUOTED_DATA = re.compile(r"""(?<=, got ).*|(?<!\w)(?:'[^']*+'?|"[^"]*+"?)""", re.DOTALL)
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")


class Value(NamedTuple):
    """One personal value, whatever its case and formatting."""

    kind: Kind
    text: str
    """In `normalize_text` form. One word of a name, the local part of an e-mail address, or a
    number without its country code and leading zeros."""
    country_code: str = ""
    """Of a phone number that was written with one."""
    is_surname: bool = False


class Passage(NamedTuple):
    """A message, or one value in a call, a tool result or a record's columns."""

    text: str
    key: str | None = None
    """For a value, its key after its parent's key, as lowercase words."""
    request: str | None = None
    """For a user's message, the agent's words before it."""


def normalize_text(text: str) -> str:
    """Return the letters and digits of `text`, in lowercase and without accents."""
    if text.isascii() and text.isalnum():
        return text.lower()
    return _NON_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", text.casefold()))


def hide_quoted_data(error: Exception) -> str:
    """Return a bad record's message without the data that it quotes, which may be cut mid-value."""
    return EMAIL_PATTERN.sub("[redacted]", _QUOTED_DATA.sub("[redacted]", str(error)))
