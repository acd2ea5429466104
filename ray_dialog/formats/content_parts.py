"""Read the content of a message: text, or parts with text, calls, results, media and reasoning."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ray_dialog.formats.call_layouts import CALL_ID_KEYS, LoggedCall, read_calls
from ray_dialog.formats.fields import (
    METADATA_KEYS,
    RESULT_KEYS,
    count_ignored_keys,
    find_key,
    normalize_key,
    normalize_keys,
    pop_value,
)
from ray_dialog.formats.json_values import dump_json
from ray_dialog.formats.masks import pop_is_target

REASONING = "reasoning passages"
"""The name under which reasoning is counted, since most models leave it out."""
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"

_TEXT_KEYS = "text", "value", "content", "refusal"
_TEXT_TYPES = "text", "input_text", "output_text"
_MEDIA_TYPES = "image", "image_url", "input_image", "input_audio", "audio", "file", "input_file"
_DOCUMENT_TYPES = "document", "video", "video_url", "audio_url", "inline_data", "file_data"
_REASONING_TYPES = "thinking", "redacted_thinking", "reasoning", "reasoning_content"
_CALL_TYPES = "tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call"
_RESULT_TYPES = "tool_result", "function_response"
_NON_TEXT_TYPES = *_MEDIA_TYPES, *_DOCUMENT_TYPES, *_REASONING_TYPES, *_CALL_TYPES, *_RESULT_TYPES

_LEADING_REASONING = re.compile(r"<(think|thinking)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)
_INLINE_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>\s*|\Z)", re.DOTALL)


@dataclass
class Message:
    """One message, independent of the layout that it was logged in."""

    role: str
    """`user`, `assistant`, `system` or `tool`."""
    text: str = ""
    calls: list[LoggedCall] = field(default_factory=list)
    call_id: Any = None
    """For a tool message, the ID of the call that it answers."""
    is_target: bool = True
    is_call_item: bool = False
    """Whether it is one call of a response whose parallel calls are separate list items."""
    number: int = 0
    """The one-based index in its source list, for error messages."""
    reasoning: str = ""


class ContentReader:
    """Reads message content, and counts what it omits in `skip_counts` by name."""

    def __init__(self, reader_version: int, skip_counts: Counter[str]) -> None:
        self._is_version_1, self._skip_counts = reader_version == 1, skip_counts

    def read_text(self, content: Any, message: Message, results: list[Message]) -> str:
        """Return the text of `content`. Add its calls to `message`, and results to `results`."""
        if isinstance(content, str | None):
            return unicodedata.normalize("NFC", (content or "").replace("\r\n", "\n").strip())
        if not isinstance(content, list | tuple | dict):
            raise ValueError(f"content must be text, a list of parts or null, got {content!r:.60}")
        parts = [content] if isinstance(content, dict) else content
        return join_lines(self._read_part(part, message, results) for part in parts)

    def pop_results(self, fields: dict[str, Any], content_keys: Iterable[str]) -> list[Message]:
        """Remove a tool's output and call ID from `fields`, and return them as tool messages."""
        present_keys = [key for key in content_keys if fields.get(key) is not None]
        content = fields.pop(present_keys[0]) if present_keys else None
        call_id = pop_value(fields, CALL_ID_KEYS)
        for key in ("name", "tool_name"):  # The call already has the tool's name.
            fields.pop(key, None)
        if _is_parsed_json(content):
            text = (
                json.dumps(content, default=str) if self._is_version_1 else dump_json(content, True)
            )
            return [Message("tool", text, call_id=call_id)]
        results: list[Message] = []
        text = self.read_text(content, Message("tool"), results)
        result_texts, text = ([], text) if self._is_version_1 else split_inline_results(text)
        if text or not (results or result_texts):
            result_texts.append(text)
        return results + [Message("tool", text, call_id=call_id) for text in result_texts]

    def add_reasoning(self, value: Any, message: Message) -> None:
        """Add to `message` the text of one passage. An encrypted passage has none."""
        self._skip_counts[REASONING] += 1
        text = self.read_text(_find_reasoning_text(value), message, [])
        message.reasoning = join_lines([message.reasoning, text])

    def strip_reasoning(self, message: Message) -> str:
        """Return a response's text without its leading `<think>` blocks, its reasoning."""
        text = message.text
        if self._is_version_1:
            return text
        if "</think>" in text and "<think>" not in text:  # The opening tag was in the prompt.
            text = "<think>" + text
        offset = 0
        while match := _LEADING_REASONING.match(text, offset):
            self.add_reasoning(match[2], message)
            offset = match.end()
        return text[offset:]

    def _read_part(self, part: Any, message: Message, results: list[Message]) -> str:
        part_type, fields = _unwrap_part({"text": part} if isinstance(part, str) else part)
        if not pop_is_target(fields, self._skip_counts):
            message.is_target = False
        if part_type in (*_MEDIA_TYPES, *_DOCUMENT_TYPES):
            self._skip_counts["images, audio and files"] += 1
            return ""
        if part_type in _REASONING_TYPES or fields.get("thought"):
            self.add_reasoning(fields, message)
            return ""
        if part_type in _CALL_TYPES:
            if message.role != "assistant":
                raise ValueError(
                    f"only the assistant can make calls, but the role is {message.role}"
                )
            message.calls += read_calls(fields, self._skip_counts)
            return ""
        if part_type.endswith(_RESULT_TYPES):  # Anthropic also has web_search_tool_result, etc.
            fields.setdefault("call_id", fields.get("id"))  # Gemini's name for it
            results += self.pop_results(fields, RESULT_KEYS)
            text = ""
        elif fields.keys().isdisjoint(_TEXT_KEYS):
            raise ValueError(f"a content part of type {part_type!r:.40} has no text")
        else:
            text = self.read_text(pop_value(fields, _TEXT_KEYS), message, results)
        count_ignored_keys(fields, METADATA_KEYS, "content part key", self._skip_counts)
        return text


def split_inline_results(text: str) -> tuple[list[str], str]:
    """Return the contents of the `<tool_response>` tags at the start of `text`, and the rest."""
    result_texts, offset = [], 0
    while match := _INLINE_RESULT.match(text, offset):
        result_texts.append(match[1].strip())
        offset = match.end()
    return result_texts, text[offset:]


def join_lines(texts: Iterable[str]) -> str:
    """Join the non-empty `texts` with line breaks."""
    return "\n".join(filter(None, texts))


def _find_reasoning_text(value: Any) -> str:
    if isinstance(value, list):
        return join_lines(map(_find_reasoning_text, value))
    if isinstance(value, dict):
        key = find_key(value, (*REASONING_KEYS, *_TEXT_KEYS, "summary"))
        return _find_reasoning_text(key and value[key])
    return value if isinstance(value, str) else ""


def _unwrap_part(part: Any) -> tuple[str, dict[str, Any]]:
    """Return a part's type and fields. Gemini and Bedrock nest the fields under the type."""
    fields = normalize_keys(part, "a content part")
    if fields.get("type"):
        return normalize_key(str(fields["type"])), fields
    part_type = find_key(fields, _NON_TEXT_TYPES) or "text"
    if isinstance(fields.get(part_type), dict) and part_type != "text":
        fields |= normalize_keys(fields.pop(part_type), "a content part")
    return part_type, fields


def _is_parsed_json(content: Any) -> bool:
    """Return whether a tool's content was logged as parsed JSON, not as text or content parts."""
    if content and isinstance(content, list):
        return not all(isinstance(part, dict) and _is_content_part(part) for part in content)
    return not isinstance(content, str | None)


def _is_content_part(part: dict[str, Any]) -> bool:
    part_type = normalize_key(str(part.get("type")))
    is_document = part_type == "document" and isinstance(part.get("source"), dict)
    is_result = part_type in _RESULT_TYPES or list(part) == ["functionResponse"]
    return part_type in (*_TEXT_TYPES, *_MEDIA_TYPES) or is_document or is_result
