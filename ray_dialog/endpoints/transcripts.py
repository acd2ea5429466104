"""Transcripts as data in a model's prompt."""

import re
from typing import Any

from ray_dialog.formats.json_values import dump_json

# Servers parse control tokens such as <|im_end|> and [INST] anywhere in a message. In JSON, these
# characters occur only within strings, where an escape has the same value.
_CONTROL_TOKEN_START = re.compile(r"<|\[(?=/?[A-Z_]+\])|[\x85\u2028\u2029]")


def quote_as_json(value: Any) -> str:
    """Return one line of JSON in which no text can end a string, the line or the message."""
    return _CONTROL_TOKEN_START.sub(lambda match: f"\\u{ord(match[0]):04x}", dump_json(value))
