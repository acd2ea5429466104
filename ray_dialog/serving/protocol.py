"""The request and response bodies of OpenAI's chat completions API."""

import json
import time
from collections import Counter
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ray_dialog.config import DataSettings
from ray_dialog.formats.call_layouts import read_calls
from ray_dialog.formats.content_parts import ContentReader, Message
from ray_dialog.serving.options import GenerationOptions

_NEUTRAL_VALUES = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "logit_bias": {},
    "stop": [],
    "tool_choice": "auto",
    "response_format": {"type": "text"},
}
"""Parameters that are not implemented, and the values at which they have no effect."""
_IGNORED_PARAMETERS = (
    *("model", "user", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "safety_identifier"),
)


class ApiError(Exception):
    """An error response. `code` identifies the cause, and `parameter` the field at fault."""

    def __init__(self, status: int, code: str, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _wrap_text(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _ChatMessage(BaseModel):
    """Other keys are ignored, since clients send back whole responses with their null fields."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[list[_TextPart], Field(fail_fast=True)] | None, BeforeValidator(_wrap_text)
    ] = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def to_message(self, number: int) -> Message:
        """Convert to a `Message`. Unlike in a log, tags in a text never become calls or results."""
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message must have content, and no tool_calls")
        role = "system" if self.role == "developer" else self.role
        calls = read_calls(self.tool_calls or [], Counter())
        message = Message(role, calls=calls, call_id=self.tool_call_id, number=number)
        reader = ContentReader(DataSettings().reader_version, Counter())
        message.text = reader.read_text([part.text for part in self.content or ()], message, [])
        message.reasoning = reader.read_text(self.reasoning_content, message, [])
        return message


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(GenerationOptions):
    """The body of `POST /v1/chat/completions`. A parameter is never dropped if it has an effect."""

    messages: Annotated[list[_ChatMessage], Field(min_length=1, fail_fast=True)]
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _normalize_parameters(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, neutral_value in _NEUTRAL_VALUES.items():
            if values.get(name) not in (None, neutral_value):
                raise ValueError(f"Only {name}={json.dumps(neutral_value)} is supported")
        if (limit := values.pop("max_completion_tokens", None)) is not None:
            values["max_tokens"] = limit
        dropped_names = *_NEUTRAL_VALUES, *_IGNORED_PARAMETERS
        return {k: v for k, v in values.items() if v is not None and k not in dropped_names}

    def read_messages(self) -> list[Message]:
        """Return the messages. Raises ValueError with the number of an invalid one."""
        messages = []
        for number, message in enumerate(self.messages, 1):
            try:
                messages.append(message.to_message(number))
            except ValueError as error:
                raise ValueError(f"message {number}: {error}") from None
        return messages


class ResponseBuilder:
    """Builds the body, or the chunks, of one response."""

    def __init__(self, model_name: str) -> None:
        self._header = {
            "id": f"chatcmpl-{uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def build_body(
        self, message: dict[str, Any], finish_reason: str, usage: dict[str, int]
    ) -> dict[str, Any]:
        """Return the response to a request without `stream`."""
        choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
        return self._header | {"object": "chat.completion", "choices": choices, "usage": usage}

    def format_delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        """Return the event that adds `delta` to the message."""
        return self._format_chunk(
            choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        )

    def format_usage(self, usage: dict[str, int]) -> str:
        """Return the event that `stream_options.include_usage` requests."""
        return self._format_chunk(choices=[], usage=usage)

    def _format_chunk(self, **fields: Any) -> str:
        return format_event(self._header | {"object": "chat.completion.chunk"} | fields)


def format_event(body: dict[str, Any]) -> str:
    """Return `body` as a server-sent event."""
    return f"data: {json.dumps(body)}\n\n"
