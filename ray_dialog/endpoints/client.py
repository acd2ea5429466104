"""Chat completions over HTTP, with bounded concurrency and retries. No error quotes the API key."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from threading import BoundedSemaphore, Event
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import requests
import tenacity
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ray_dialog.config.endpoint_urls import API_KEY_VARIABLES, is_loopback
from ray_dialog.endpoints.endpoint import Endpoint
from ray_dialog.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
ChatMessage = dict[str, Any]

_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=30)
_FIRST_CONNECTION_SECONDS = 10.0
_WARNING_INTERVAL_SECONDS = 30.0
_MAX_QUOTED_CHARACTERS = 300
_MIN_SECRET_LENGTH = 8
"""A shorter key, such as `none` or `1`, is a placeholder that ordinary replies may contain."""
_logger = logging.getLogger(__name__)


class EndpointError(RunError):
    """An endpoint gave no usable reply."""


class _TransientError(Exception):
    """A failure that a retry may not repeat. `delay` is the server's Retry-After, in seconds."""

    def __init__(self, cause: str, delay: float = 0.0, is_unreachable: bool = False) -> None:
        super().__init__(cause)
        self.delay, self.is_unreachable = delay, is_unreachable


class ChatClient:
    """Sends the requests of all threads of a process to one endpoint. It follows no redirect."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._session = endpoint, requests.Session()
        self._session.mount(endpoint.url, HTTPAdapter(pool_maxsize=endpoint.concurrency))
        self._session.auth = self._add_api_key  # with `auth` set, requests ignores ~/.netrc
        host = urlsplit(endpoint.url).hostname or ""
        self._proxies = {"no_proxy": host} if is_loopback(host) else {}
        self._request_slots = BoundedSemaphore(endpoint.concurrency)
        self._pause_end_time, self._last_warning_time = 0.0, -math.inf

    def complete_chat(
        self, body: dict[str, Any], cancellation: Event | None = None, is_probe: bool = False
    ) -> str:
        """Return the text of the reply to the request `body`. Raises EndpointError.

        Setting `cancellation` ends the retries. With `is_probe`, an unreachable host fails early.
        """
        cancellation, retry_seconds = cancellation or Event(), self._endpoint.retry_seconds

        def is_exhausted(state: tenacity.RetryCallState) -> bool:
            seconds = (state.seconds_since_start or 0) + state.upcoming_sleep
            fails_early = is_probe and _get_error(state).is_unreachable
            return seconds > retry_seconds or (fails_early and seconds > _FIRST_CONNECTION_SECONDS)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=lambda state: _get_error(state).delay + _BACKOFF(state),
            stop=is_exhausted,
            sleep=tenacity.sleep_using_event(cancellation),
            before_sleep=self._warn_of_retries,
            reraise=True,
        )
        try:
            return retrying(self._send_request, body, cancellation)
        except _TransientError as error:
            limit = f"cluster.endpoint_retry_seconds={retry_seconds:g}"
            advice = (
                "Check the URL" if error.is_unreachable else f"The retries are limited by {limit}"
            )
            raise self.create_error(f"{error}. {advice}") from None

    def create_error(self, cause: str) -> EndpointError:
        """Return an error that names the endpoint, followed by the predicate `cause`."""
        return EndpointError(f"{self._endpoint.setting_key}: {self._endpoint.url} {cause}.")

    def _add_api_key(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if api_key := self._endpoint.api_key.get_secret_value():
            request.headers["Authorization"] = f"Bearer {api_key}"
        return request

    def _send_request(self, body: dict[str, Any], cancellation: Event) -> str:
        endpoint = self._endpoint
        with self._request_slots:
            if cancellation.wait(max(0.0, self._pause_end_time - time.monotonic())):
                raise self.create_error("got no request, because it was cancelled")
            try:
                response = self._session.post(
                    f"{endpoint.url}/chat/completions",
                    json=body,
                    timeout=endpoint.timeout,
                    allow_redirects=False,
                    proxies=dict(self._proxies),  # requests adds those of the environment
                )
            except requests.ReadTimeout:
                cause = f"did not reply within cluster.endpoint_timeout={endpoint.timeout:g}"
                raise _TransientError(cause) from None
            except requests.RequestException as error:
                cause = f"had a connection error: {self._quote_text(_describe_root_cause(error))}"
                raise _TransientError(cause, is_unreachable=True) from None
            self._check_status(response)
        return self._read_reply(response)

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        cause = f"returned HTTP {status}"
        if status == 200:
            return
        if status < 400:
            raise self.create_error(f"{cause}. Redirects are not followed: name the final URL")
        if status in (401, 403):  # the body may quote a part of the key
            variable = API_KEY_VARIABLES[self._endpoint.setting_key]
            raise self.create_error(f"{cause}. Set {variable} to a key that it accepts")
        cause += f": {self._quote_text(_read_error_message(response))}"
        if status not in (408, 409, 429) and (status < 500 or status == 501):
            raise self.create_error(cause)
        if delay := _parse_retry_after(response.headers.get("Retry-After", "0")):
            cause += f", with Retry-After {delay:g} s"
        if delay <= self._endpoint.retry_seconds:  # a rate limit applies to all threads
            self._pause_end_time = max(self._pause_end_time, time.monotonic() + delay)
        raise _TransientError(cause, delay)

    def _read_reply(self, response: requests.Response) -> str:
        try:
            choice = response.json()["choices"][0]
            text = choice["message"].get("content") or ""
            finish_reason = choice.get("finish_reason")
        except (AttributeError, LookupError, TypeError, ValueError):
            text = finish_reason = None
        if not isinstance(text, str):
            quoted = self._quote_text(_read_error_message(response))
            raise _TransientError(f"returned no chat completion: {quoted}", is_unreachable=True)
        text = text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair
        # An incomplete reply may end in a part of a number, so it counts as empty.
        return "" if finish_reason in ("length", "content_filter") else self._remove_api_key(text)

    def _remove_api_key(self, text: str) -> str:
        api_key = self._endpoint.api_key.get_secret_value()
        if len(api_key) < _MIN_SECRET_LENGTH:
            return text
        for spelling in (api_key, quote(api_key, safe=""), api_key.replace("/", "\\/")):
            text = text.replace(spelling, "[API key]")
        return text

    def _quote_text(self, text: str) -> str:
        return repr(self._remove_api_key(text)[:_MAX_QUOTED_CHARACTERS])

    def _warn_of_retries(self, state: tenacity.RetryCallState) -> None:
        now, seconds = time.monotonic(), (state.seconds_since_start or 0) + state.upcoming_sleep
        if min(seconds, now - self._last_warning_time) > _WARNING_INTERVAL_SECONDS:
            self._last_warning_time = now
            _logger.warning("%s Retrying.", self.create_error(str(_get_error(state))))


@lru_cache(maxsize=8)
def get_client(endpoint: Endpoint) -> ChatClient:
    """Return this process's client of `endpoint`."""
    return ChatClient(endpoint)


def map_concurrently(
    function: Callable[[T, Event], R], items: Sequence[T], thread_count: int
) -> list[R]:
    """Return `function(item, cancellation)` for `items`, in order. An error cancels the others."""
    cancellation = Event()

    def call_function(index: int) -> tuple[int, R]:
        return index, function(items[index], cancellation)

    # Unlike a ThreadPoolExecutor's, these threads don't delay the exit of an interrupted process.
    with ThreadPool(max(1, min(thread_count, len(items)))) as pool:
        try:
            results = dict(pool.imap_unordered(call_function, range(len(items))))
        finally:
            cancellation.set()
    return [results[index] for index in range(len(items))]


def _get_error(state: tenacity.RetryCallState) -> _TransientError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _TransientError)
    return error


def _describe_root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)


def _read_error_message(response: requests.Response) -> str:
    with suppress(LookupError, TypeError, ValueError):
        return str(response.json()["error"]["message"])
    return response.text


def _parse_retry_after(value: str) -> float:
    """Return the seconds of a number or an HTTP date, or 0 if `value` is neither."""
    with suppress(ValueError):
        return seconds if 0 < (seconds := float(value)) < math.inf else 0.0
    with suppress(InvalidHeader):
        return Retry().parse_retry_after(value)
    return 0.0
