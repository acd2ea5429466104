"""A scripted OpenAI-compatible endpoint on a loopback port, for tests and benchmarks."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any, NamedTuple


class HttpResponse(NamedTuple):
    """A response other than a chat completion. A `status` of 0 closes the connection instead."""

    status: int
    body: str = ""
    headers: dict[str, str] = {}  # noqa: RUF012


Responder = Callable[[dict[str, Any]], str | HttpResponse]
"""From the body of a request to the text of the reply, or to another response."""


class ChatServer(ThreadingHTTPServer):
    """Answers with `responder`, and keeps the body and the Authorization header of each request."""

    request_queue_size = 256

    def __init__(self, responder: Responder) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.responder, self.url = responder, f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies: list[dict[str, Any]] = []
        self.authorizations: set[str | None] = set()


class _Handler(BaseHTTPRequestHandler):
    server: ChatServer
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client timed out
            super().handle()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.authorizations.add(self.headers["Authorization"])
        response = self.server.responder(body)
        if isinstance(response, str):
            choice = {"message": {"content": response}, "finish_reason": "stop"}
            response = HttpResponse(200, json.dumps({"choices": [choice]}))
        self.close_connection = response.status != 200 or "Content-Length" in response.headers
        if response.status:
            content = response.body.encode()
            self.send_response(response.status)
            headers = {"Connection": "close"} if self.close_connection else {}
            headers |= {"Content-Length": str(len(content))} | response.headers
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serve_chat(responder: Responder) -> Iterator[ChatServer]:
    """Yield a server that runs in a thread of this process."""
    with ChatServer(responder) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class FaultInjector:
    """Wraps `responder`. Each of `FAULTS` happens to a request with the probability `rate`."""

    FAULTS = "dropped", "truncated", "delayed", "rate_limited", "server_error"

    def __init__(self, responder: Responder, rate: float, delay: float, retry_after: float) -> None:
        self._responder, self._delay, self._retry_after = responder, delay, retry_after
        self._weights = [rate] * len(self.FAULTS) + [1 - rate * len(self.FAULTS)]
        self._random = random.Random(0)
        self.counts: Counter[str] = Counter()

    def __call__(self, body: dict[str, Any]) -> str | HttpResponse:
        (fault,) = self._random.choices([*self.FAULTS, "answered"], self._weights)
        self.counts[fault] += 1
        if fault == "delayed":
            time.sleep(self._delay)
        failures = {
            "dropped": HttpResponse(0),
            "truncated": HttpResponse(200, '{"choices": [', {"Content-Length": "100"}),
            "rate_limited": HttpResponse(429, headers={"Retry-After": f"{self._retry_after:g}"}),
            "server_error": HttpResponse(503),
        }
        return failures.get(fault) or self._responder(body)
