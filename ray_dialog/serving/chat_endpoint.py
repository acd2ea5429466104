"""`POST /v1/chat/completions`: admit and validate a request, queue it, and send its response."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from ray_dialog.errors import UserError
from ray_dialog.serving.agent import Agent
from ray_dialog.serving.batcher import RequestBatcher
from ray_dialog.serving.completion import Completion
from ray_dialog.serving.limits import ServerLimits
from ray_dialog.serving.options import describe_first_error
from ray_dialog.serving.protocol import ApiError, ChatRequest, ResponseBuilder, format_event

_BODY_TIMEOUT_SECONDS = 30
_MAX_GENERATED_TURNS = 32
"""Bounds the time for which a MultiWOZ request holds up its batch. The corpus has up to 22."""
_TEXT_FIELDS = "reasoning_content", "content"


class ChatEndpoint:
    """The requests of one server to `agent`. Use it only from the event loop's thread."""

    def __init__(self, agent: Agent, model_name: str, limits: ServerLimits) -> None:
        self._agent, self._model_name, self._limits = agent, model_name, limits
        self.batcher = RequestBatcher(agent.run_completions, limits.batch_size)
        self.request_count = 0
        """The requests that are admitted, and not yet answered in full."""

    async def create_response(self, request: Request, cleanup: ExitStack) -> Response:
        """Answer `request`. Close `cleanup` once the response is sent, or the client is gone."""
        cleanup.enter_context(self._admit_request())
        body = await _read_body(request, self._limits.request_bytes)
        chat, completion = await asyncio.to_thread(self._parse_request, body)
        has_progress = asyncio.Event()
        notify = partial(asyncio.get_running_loop().call_soon_threadsafe, has_progress.set)
        completion.on_progress = notify
        self.batcher.submit_completion(completion)
        cleanup.callback(self.batcher.cancel_completion, completion)
        builder = ResponseBuilder(self._model_name)
        progress = _iter_progress(completion, has_progress)
        if chat.stream:
            events = _iter_events(chat, completion, builder, progress)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        # After the body, the only message that is left to receive is the disconnection.
        disconnection = asyncio.ensure_future(request.receive())
        disconnection.add_done_callback(lambda _: self.batcher.cancel_completion(completion))
        cleanup.callback(disconnection.cancel)
        async for _ in progress:
            pass
        message, finish_reason = _build_result(chat, completion)
        return JSONResponse(builder.build_body(message, finish_reason, completion.get_usage()))

    @contextmanager
    def _admit_request(self) -> Iterator[None]:
        if self.request_count >= self._limits.batch_size + self._limits.queue_length:
            message = f"The queue is full (--max-queue-length {self._limits.queue_length}). Retry."
            raise ApiError(429, "queue_full", message)
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1

    def _parse_request(self, body: bytearray) -> tuple[ChatRequest, Completion]:
        try:
            chat = ChatRequest.model_validate_json(body)
        except ValidationError as error:
            parameter, message = describe_first_error(error)
            raise ApiError(400, "invalid_request", message, parameter or None) from None
        try:
            return chat, self._create_completion(chat)
        except (ValueError, RecursionError, UserError) as error:
            message = f"Can't respond: {str(error).rstrip('.')}."
            raise ApiError(400, "invalid_request", message, "messages") from None

    def _create_completion(self, chat: ChatRequest) -> Completion:
        limits, count = self._limits, len(chat.messages)
        if count > limits.messages:
            raise ValueError(f"there are {count} messages, but --max-messages is {limits.messages}")
        completion = self._agent.create_completion(chat.read_messages(), chat)
        turn_count = len(completion.dialog.turns) - completion.first_turn
        if turn_count > _MAX_GENERATED_TURNS:
            raise ValueError(
                f"this model generates all {turn_count} turns again, and the limit is "
                f"{_MAX_GENERATED_TURNS}"
            )
        completion.max_tokens = min(completion.max_tokens, limits.tokens)
        return completion


async def _read_body(request: Request, max_bytes: int) -> bytearray:
    # Without CORS headers, a web page can't send this type to another origin.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "unsupported_media_type", "Content-Type must be application/json.")

    def check_size(byte_count: int) -> None:
        if byte_count > max_bytes:
            message = f"The request's body exceeds --max-request-bytes {max_bytes}."
            raise ApiError(413, "request_too_large", message)

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
    except (TimeoutError, ClientDisconnect):
        message = f"The request's body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds."
        raise ApiError(408, "request_timeout", message) from None
    return body


async def _iter_progress(completion: Completion, event: asyncio.Event) -> AsyncIterator[None]:
    """Yield whenever `completion` has new tokens, until it is finished."""
    while not completion.is_finished:
        await event.wait()
        event.clear()
        yield


def _build_result(chat: ChatRequest, completion: Completion) -> tuple[dict[str, Any], Any]:
    """Return the message and OpenAI's finish reason. Raises ApiError if there is no response."""
    if completion.finish_reason == "cancelled":
        raise ApiError(499, "client_disconnected", "The client closed the connection.")
    if completion.finish_reason == "error":
        raise ApiError(500, "generation_failed", "Generation failed. See the server's log.")
    message = completion.build_message(drops_invalid_calls=True)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = calls if chat.parallel_tool_calls else calls[:1]
    return message, "tool_calls" if calls else completion.finish_reason


async def _iter_events(
    chat: ChatRequest,
    completion: Completion,
    builder: ResponseBuilder,
    progress: AsyncIterator[None],
) -> AsyncIterator[str]:
    """Yield text as it is generated. Calls follow whole, since only a whole one can be parsed."""
    sent_lengths = Counter[str]()

    def take_new_text(fields: dict[str, Any]) -> dict[str, Any]:
        texts = {key: (fields.get(key) or "")[sent_lengths[key] :] for key in _TEXT_FIELDS}
        sent_lengths.update({key: len(text) for key, text in texts.items()})
        return {key: text for key, text in texts.items() if text}

    yield builder.format_delta({"role": "assistant", "content": ""})
    async for _ in progress:
        if delta := take_new_text(completion.get_stable_fields()):
            yield builder.format_delta(delta)
    try:
        message, finish_reason = _build_result(chat, completion)
    except ApiError as error:  # the status line is already sent
        yield format_event(error.body)
        return
    if delta := take_new_text(message):
        yield builder.format_delta(delta)
    for index, call in enumerate(message.get("tool_calls", ())):
        yield builder.format_delta({"tool_calls": [{"index": index} | call]})
    yield builder.format_delta({}, finish_reason)
    if chat.stream_options.include_usage:
        yield builder.format_usage(completion.get_usage())
    yield "data: [DONE]\n\n"
