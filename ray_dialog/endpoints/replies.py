"""The outside replies of one worker call. The driver stores them, and a repeat reads them."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

Replies = dict[str, str]
"""The text of each reply, by the hash of its request."""


class RecordedResult(NamedTuple):
    """The result of a worker call, with its replies and those of the calls that it depends on."""

    value: Any
    replies: dict[str, Replies]
    """By the ID of the call."""


class ReplyLog:
    """Gives equal requests equal replies, in any thread."""

    def __init__(self, stored_replies: Mapping[str, str] | None = None) -> None:
        self.replies: Replies = dict(stored_replies or {})

    def fetch_reply(self, request: Any, send_request: Callable[[], str]) -> str:
        """Return the logged reply to the JSON value `request`, or else log `send_request()`."""
        key = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
        if key in self.replies:
            return self.replies[key]
        return self.replies.setdefault(key, send_request())


_current_log: ContextVar[ReplyLog] = ContextVar("reply_log")


@contextmanager
def use_reply_log(log: ReplyLog) -> Iterator[None]:
    """Make `get_reply_log` return `log` in this thread."""
    token = _current_log.set(log)
    try:
        yield
    finally:
        _current_log.reset(token)


def get_reply_log() -> ReplyLog:
    """Return the log of the worker call in this thread, or a new one if it is not recorded."""
    return _current_log.get(None) or ReplyLog()
