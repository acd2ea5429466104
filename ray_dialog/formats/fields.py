"""The key names that exports use for the parts of a message, and access to such keys."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from math import isfinite
from typing import Any

from ray_dialog.config import DataSettings

SPEAKER_KEYS = "role", "from", "speaker", "sender", "author", "type"
CONTENT_KEYS = "content", "value", "text", "parts", "message", "utterance", "body"
RESULT_KEYS = "content", "output", "result", "response"
CALL_KEYS = "tool_calls", "function_call", "tool_call", "function_calls"
METADATA_KEYS = frozenset(
    (
        *("type", "index", "model", "usage", "finish_reason", "stop_reason"),
        *("cache_control", "response_metadata", "usage_metadata", "example", "eot", "ipython"),
    )
)
"""Keys of messages, parts and calls that can't change what is learned, and are not counted."""

WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss"),
    *("train", "training", "trainable"),
)
"""Keys whose value is zero or false for a response that is context only."""
PUBLIC_KEYS = "public", "is_public"
PRIVATE_KEYS = "private", "is_private", "internal", "is_internal", "is_note", "private_note"
KIND_KEYS = "visibility", "type", "message_type", "part_type"
"""Keys whose value is in `PRIVATE_KINDS` for a private note."""
PRIVATE_KINDS = "private", "internal", "note", "private_note", "internal_note"
MASK_KEYS = frozenset((*WEIGHT_KEYS, "masked", *PUBLIC_KEYS, *PRIVATE_KEYS, *KIND_KEYS))
"""All keys that can make a message something other than a target."""

CALL_ITEM_TYPES = "function_call", "custom_tool_call"
RESULT_ITEM_TYPES = "function_call_output", "custom_tool_call_output"
"""With `CALL_ITEM_TYPES`, the items of OpenAI's Responses API that have no role."""

_OUTCOME_KEYS = frozenset(
    ("resolved", "is_resolved", "solved", "success", "csat", "satisfaction", "rating", "score")
)
"""Columns that may be rewards. None is a default, because it may also rate a product or a risk."""
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\s-]+")
_DEFAULT_VALUES = ("status", "completed"), ("status", "success"), ("is_error", False)
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n"), 0.0),
}
# A decimal comma, but not 1,000, which is ambiguous.
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")


@lru_cache(maxsize=1024)
def normalize_key(name: str) -> str:
    """Convert `name` to snake case: "Task ID", "taskId" and "task-id" all give "task_id"."""
    return _WORD_BOUNDARY.sub("_", name.strip()).casefold()


def normalize_keys(mapping: Any, description: str) -> dict[str, Any]:
    """Copy `mapping` with normalized keys. If it is none, raise ValueError with `description`.

    Of two keys with one normal form, the last non-null value keeps it. The other value gets a
    key that no layout reads, so that it is counted as ignored.
    """
    if not isinstance(mapping, Mapping):
        raise ValueError(f"{description} must be an object, got {mapping!r:.60}")
    fields: dict[str, Any] = {}
    for name, value in mapping.items():
        key = normalize_key(str(name))
        if fields.get(key) is None:
            fields[key] = value
        elif value is not None:
            fields[f"{key} (duplicate)"], fields[key] = fields[key], value
    return fields


def is_empty(value: Any) -> bool:
    """Return whether `value` is null, or an empty string, list or object. 0 and false are not."""
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def find_key(fields: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """Return the first of `keys` that has a non-empty value."""
    for key in keys:
        if key in fields and not is_empty(fields[key]):
            return key
    return None


def pop_value(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    """Remove and return the first non-empty value under `keys`, or else return None."""
    key = find_key(fields, keys)
    return None if key is None else fields.pop(key)


def prepend_key(column: str | None, default_keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return `default_keys`, after the key of `column` if that setting is set."""
    return (normalize_key(column), *default_keys) if column else default_keys


def count_ignored_keys(
    fields: Mapping[str, Any], metadata_keys: Collection[str], kind: str, skip_counts: Counter[str]
) -> None:
    """Count by name each non-empty value in `fields`, apart from IDs and `metadata_keys`."""
    for key, value in fields.items():
        is_metadata = key in metadata_keys or key.rpartition("_")[2] == "id"
        if not (is_metadata or is_empty(value) or _has_default_value(key, value)):
            is_outcome = kind == "column" and key in _OUTCOME_KEYS and isfinite(parse_number(value))
            hint = f" (data.reward_column={key} reads them as rewards)" if is_outcome else ""
            skip_counts[f"values of the {kind} {key[:60]!r}{hint}"] += 1


def _has_default_value(key: str, value: Any) -> bool:
    return isinstance(value, str | bool) and (key, value) in _DEFAULT_VALUES


def parse_number(value: Any) -> float:
    """Convert a number, a boolean, or a table cell with either. Returns NaN for anything else."""
    text = str(value).strip().lower()
    try:
        return (
            _BOOLEAN_WORDS[text] if text in _BOOLEAN_WORDS else float(_DECIMAL_COMMA.sub(".", text))
        )
    except ValueError:
        return float("nan")


def is_message(value: Any, settings: DataSettings) -> bool:
    """Return whether `value` has the keys of a message in any supported layout."""
    if not isinstance(value, Mapping):
        return False
    fields = normalize_keys(value, "a message")
    if fields.get("type") in (*CALL_ITEM_TYPES, *RESULT_ITEM_TYPES, "constructor"):
        return True
    has_content = not fields.keys().isdisjoint(
        prepend_key(settings.text_column, (*CONTENT_KEYS, *CALL_KEYS))
    )
    speaker_key = find_key(fields, prepend_key(settings.speaker_column, SPEAKER_KEYS))
    if speaker_key == "type" and not settings.speaker_column:
        # Many objects have a type, such as content parts, so require one of LangChain's.
        is_langchain_type = fields["type"] in ("human", "ai", "system", "tool", "user", "assistant")
        return is_langchain_type and (has_content or "data" in fields)
    return speaker_key is not None and has_content
