"""Convert a message in any supported layout to `Message`s, and count what they leave out."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import chain, pairwise
from typing import Any

from ray_dialog.config import DataSettings
from ray_dialog.formats.call_layouts import extract_inline_calls, read_calls
from ray_dialog.formats.content_parts import (
    REASONING_KEYS,
    ContentReader,
    Message,
    split_inline_results,
)
from ray_dialog.formats.fields import (
    CALL_ITEM_TYPES,
    CALL_KEYS,
    CONTENT_KEYS,
    MASK_KEYS,
    METADATA_KEYS,
    RESULT_ITEM_TYPES,
    RESULT_KEYS,
    SPEAKER_KEYS,
    count_ignored_keys,
    find_key,
    is_empty,
    normalize_keys,
    pop_value,
    prepend_key,
)
from ray_dialog.formats.masks import pop_is_private, pop_is_target

_ROLE_ALIASES = {
    "user": ("user", "customer", "client", "human"),
    "assistant": ("assistant", "agent", "bot", "gpt", "chatgpt", "ai", "model"),
    "system": ("system", "developer"),
    "tool": (
        *("tool", "function", "ipython", "observation"),
        *("function_response", "tool_response", "tool_result", *RESULT_ITEM_TYPES),
    ),
    "function_call": ("tool_call", *CALL_ITEM_TYPES),
    "note": ("note", "private_note", "internal_note", "private note", "internal note"),
}
_ORDINARY_TYPES = "message", "text", "chat", "comment", *chain(*_ROLE_ALIASES.values())
_TIMESTAMP_KEYS = "timestamp", "created_at", "create_time", "sent_at", "created", "time", "ts"
_LANGCHAIN_CLASS_SUFFIX = re.compile(r"Message(?:Chunk)?$")


def resolve_role(speaker: Any, settings: DataSettings) -> str:
    """Return the role of `speaker`: by configured name, then built-in alias, then `*`.

    Besides the roles of a `Message`, this may be `function_call` or `note`.
    """
    name = str(speaker).strip().casefold()
    configured_names = {"user": settings.user_speakers, "assistant": settings.agent_speakers}
    wildcard = "*" if name else ""  # An empty speaker doesn't match the wildcard.
    lookups = (name, configured_names), (name, _ROLE_ALIASES), (wildcard, configured_names)
    for key, names_by_role in lookups:
        for role, names in names_by_role.items():
            if key in names:
                return role
    raise ValueError(
        f"the role or speaker {speaker!r:.60} is not user, assistant, system or tool. "
        "List custom names in data.user_speakers and data.agent_speakers"
    )


class MessageReader:
    """Reads logged messages, and counts omitted content in `skip_counts` by name."""

    def __init__(self, settings: DataSettings, skip_counts: Counter[str]) -> None:
        self._settings, self._skip_counts = settings, skip_counts
        self._speaker_keys = prepend_key(settings.speaker_column, SPEAKER_KEYS)
        self._content_keys = prepend_key(settings.text_column, CONTENT_KEYS)
        self._content_reader = ContentReader(settings.reader_version, skip_counts)
        self._timestamps: list[Any] = []
        self.seen_keys: set[str] = set()
        """The normalized keys of all messages read so far."""

    def read_messages(self, values: Any) -> list[Message]:
        """Read a list. Raises ValueError with the number of the invalid message and the cause."""
        if not isinstance(values, list | tuple):
            raise ValueError(f"messages must be a list, got {values!r:.60}")
        groups = []
        self._timestamps.clear()
        for number, value in enumerate(values, 1):
            try:
                groups.append(self._read_message(value))
            except ValueError as error:
                raise ValueError(f"message {number}: {error}") from None
            for message in groups[-1]:
                message.number = number
        if self._is_newest_first(values):
            groups.reverse()
        return [message for group in groups for message in group]

    def _is_newest_first(self, values: Sequence[Any]) -> bool:
        """Return whether the timestamps only decrease. Count any other disorder."""
        if not self._timestamps:
            return False
        try:
            times = [_parse_timestamp(timestamp) for timestamp in self._timestamps]
            pairs = list(pairwise(times))
            decreases = any(later < earlier for earlier, later in pairs)
        except (ValueError, TypeError):
            self._skip_counts[
                "message orders that timestamps in an unknown form can't confirm"
            ] += 1
            return False
        if not decreases:
            return False
        if len(times) == len(values) and all(later <= earlier for earlier, later in pairs):
            return True
        self._skip_counts["timestamp orders that differ from the message list's"] += 1
        return False

    def _read_message(self, value: Any) -> list[Message]:
        """Return the tool results that a message contains, and the message itself."""
        fields = _unwrap_langchain_message(normalize_keys(value, "a message"))
        self.seen_keys.update(fields)
        if (timestamp := pop_value(fields, _TIMESTAMP_KEYS)) is not None:
            self._timestamps.append(timestamp)
        if fields.get("type") in ("reasoning", "thinking") or fields.get("channel") == "analysis":
            message = Message("assistant")
            self._content_reader.add_reasoning(fields, message)
            return [message] if message.reasoning else []
        if fields.get("type") in CALL_ITEM_TYPES and fields.keys().isdisjoint(CALL_KEYS):
            is_target = pop_is_target(fields, self._skip_counts)
            calls = read_calls(fields, self._skip_counts)
            return [Message("assistant", calls=calls, is_target=is_target, is_call_item=True)]

        role = self._pop_role(fields)
        message = Message("assistant" if role in ("function_call", "note") else role)
        is_private = role == "note"
        if not MASK_KEYS.isdisjoint(fields):
            is_private |= pop_is_private(fields)
            message.is_target = pop_is_target(fields, self._skip_counts)
        results: list[Message] = []
        if role == "tool":
            results = self._content_reader.pop_results(fields, self._content_keys + RESULT_KEYS)
        else:
            content = pop_value(fields, (*self._content_keys, "refusal"))
            if role == "function_call" and not str(content).lstrip().startswith("<"):
                message.calls = [] if content is None else read_calls(content, self._skip_counts)
            else:
                message.text = self._content_reader.read_text(content, message, results)
        self._read_remainder(fields, message, results)

        if is_private and message.role in ("user", "assistant"):
            self._skip_counts["private notes"] += 1
            message.text, message.reasoning, message.is_target = "", "", False
        if role == "tool" or ((results or is_private) and not (message.text or message.calls)):
            return results
        # Results inside a response answer its own calls; any others answer the previous response.
        return [message, *results] if message.role == "assistant" else [*results, message]

    def _pop_role(self, fields: dict[str, Any]) -> str:
        speaker_key = find_key(fields, self._speaker_keys)
        content_keys = *self._content_keys, *CALL_KEYS, *RESULT_KEYS, "refusal"
        if speaker_key is None or fields.keys().isdisjoint(content_keys):
            raise ValueError(
                f"expected role and content, got {', '.join(fields) or 'no keys':.200}. "
                "Name other keys with data.speaker_column and data.text_column"
            )
        speaker = fields.pop(speaker_key)
        if isinstance(speaker, dict):
            speaker = pop_value(normalize_keys(speaker, "a speaker"), ("role", "type", "name"))
        return resolve_role(speaker, self._settings)

    def _read_remainder(
        self, fields: dict[str, Any], message: Message, results: list[Message]
    ) -> None:
        """Move calls, results and reasoning out of the text and `fields`, and count other keys."""
        call_lists = [message.calls]
        while (value := pop_value(fields, CALL_KEYS)) is not None:
            call_lists.append(read_calls(value, self._skip_counts))
        if message.role == "assistant":
            if (reasoning := pop_value(fields, REASONING_KEYS)) is not None:
                self._content_reader.add_reasoning(reasoning, message)
            words = self._content_reader.strip_reasoning(message)
            message.text, inline_calls = extract_inline_calls(words, self._skip_counts)
            call_lists.append(inline_calls)
        elif any(call_lists):
            raise ValueError(f"only the assistant can make calls, but the role is {message.role}")
        elif message.role == "user":
            result_texts, message.text = split_inline_results(message.text)
            results += [Message("tool", text) for text in result_texts]
        for calls in filter(None, call_lists[1:]):  # LangChain logs each call in several forms.
            known_calls = [logged.call for logged in message.calls]
            message.calls += [logged for logged in calls if logged.call not in known_calls]
        if (kind := fields.get("type")) and kind not in _ORDINARY_TYPES:
            self._skip_counts[f"message types {kind!r:.40}"] += 1
        count_ignored_keys(fields, METADATA_KEYS, "message key", self._skip_counts)


def _unwrap_langchain_message(fields: dict[str, Any]) -> dict[str, Any]:
    """Flatten the output of LangChain's `dumpd` and `messages_to_dict`, and `additional_kwargs`."""
    if fields.get("type") == "constructor" and isinstance(class_path := fields.get("id"), list):
        role = _LANGCHAIN_CLASS_SUFFIX.sub("", str((class_path or [""])[-1])).lower()
        fields = normalize_keys(fields.get("kwargs"), "kwargs") | {"type": role}
    elif "type" in fields and "content" not in fields and isinstance(fields.get("data"), dict):
        fields = normalize_keys(fields.pop("data"), "data") | fields
    if not is_empty(additional_fields := fields.pop("additional_kwargs", None)):
        for key, value in normalize_keys(additional_fields, "additional_kwargs").items():
            if is_empty(fields.get(key)):
                fields[key] = value
    return fields


def _parse_timestamp(value: Any) -> Any:
    """Convert ISO 8601 or numeric text to a comparable value. Raises ValueError for other text."""
    if not isinstance(value, str):
        return value
    return float(value) if value.replace(".", "", 1).isdigit() else datetime.fromisoformat(value)
