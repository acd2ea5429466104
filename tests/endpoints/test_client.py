"""Retries, limits and errors of the client, against a local server."""

import json
import time
import traceback
from dataclasses import replace
from email.utils import formatdate
from threading import Barrier, Lock

import pytest

from benchmarks.chat_server import HttpResponse, serve_chat
from ray_dialog.config import ClusterSettings
from ray_dialog.endpoints import client as client_module
from ray_dialog.endpoints.client import ChatClient, EndpointError, map_concurrently
from ray_dialog.endpoints.endpoint import Endpoint
from ray_dialog.errors import UserError
from tests.judges import API_KEY

KEY_VARIABLE = "RAY_DIALOG_JUDGE_API_KEY"


@pytest.fixture(autouse=True)
def _api_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, f"{API_KEY}\n")


def create_endpoint(url, **limits):
    return replace(
        Endpoint.from_settings("algorithm.reward_model", url, ClusterSettings()), **limits
    )


def create_client(server, **limits):
    return ChatClient(create_endpoint(server.url, **limits))


def serve_sequence(*responses):
    remaining = iter(responses)
    return serve_chat(lambda body: next(remaining))


@pytest.mark.parametrize(
    "failure",
    [
        HttpResponse(0),
        HttpResponse(200, '{"choices": [', {"Content-Length": "100"}),
        HttpResponse(200, "<html>"),
        HttpResponse(200, '{"choices": []}'),
        HttpResponse(408),
        HttpResponse(429, headers={"Retry-After": "soon"}),
        HttpResponse(502),
    ],
)
def test_a_transient_failure_is_retried(failure):
    with serve_sequence(failure, "text") as server:
        assert create_client(server).complete_chat({"seed": 1}) == "text"
    assert server.bodies == [{"seed": 1}] * 2
    assert server.authorizations == {f"Bearer {API_KEY}"}


def test_a_late_reply_is_replaced_by_that_of_a_retry():
    barrier = Barrier(2, timeout=60)

    def respond(body):
        is_first = len(server.bodies) == 1
        if len(server.bodies) <= 2:
            barrier.wait()
        return "late" if is_first else "retried"

    with serve_chat(respond) as server:
        assert create_client(server, timeout=0.2).complete_chat({}) == "retried"


def test_retry_after_pauses_all_requests_of_the_client():
    rate_limit = HttpResponse(429, headers={"Retry-After": "0.3"})
    with serve_sequence(rate_limit, "text") as server:
        client, start_time = create_client(server), time.monotonic()
        with pytest.raises(client_module._TransientError):
            client._send_request({}, client_module.Event())
        assert client.complete_chat({}) == "text"
    assert time.monotonic() - start_time >= 0.3


@pytest.mark.parametrize("value", ["7200", formatdate(time.time() + 7200, usegmt=True)], ids=len)
def test_a_retry_after_beyond_the_retry_limit_fails_at_once(value):
    with (
        serve_sequence(HttpResponse(429, headers={"Retry-After": value})) as server,
        pytest.raises(EndpointError, match=r"Retry-After .*endpoint_retry_seconds=600"),
    ):
        create_client(server).complete_chat({})


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (401, f"HTTP 401. Set {KEY_VARIABLE}"),
        (400, "HTTP 400: 'bad key [API key]'"),
        (500, "HTTP 500: 'bad key [API key]'. The retries"),
        (200, "no chat completion: 'bad key [API key]'"),
    ],
)
def test_an_error_names_its_cause_and_never_the_key(status, expected):
    body = json.dumps({"error": {"message": f"bad key {API_KEY}"}})
    with serve_sequence(HttpResponse(status, body)) as server, pytest.raises(EndpointError) as info:
        create_client(server, retry_seconds=0).complete_chat({})
    assert expected in str(info.value)
    assert API_KEY not in "".join(traceback.format_exception(info.value))


def test_a_reply_or_an_endpoint_never_shows_the_key():
    with serve_sequence(f"You sent {API_KEY}") as server:
        assert create_client(server).complete_chat({}) == "You sent [API key]"
    assert API_KEY not in repr(create_endpoint(server.url))


def test_a_redirect_or_a_proxy_gets_no_request_for_a_loopback_endpoint(monkeypatch):
    with serve_sequence("text") as other_server:
        monkeypatch.setenv("http_proxy", other_server.url)
        monkeypatch.setenv("no_proxy", "")
        redirect = HttpResponse(307, headers={"Location": f"{other_server.url}/chat/completions"})
        with serve_sequence(redirect) as server, pytest.raises(EndpointError, match="Redirects"):
            create_client(server).complete_chat({})
    assert other_server.bodies == []


def test_no_other_variable_supplies_a_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    with serve_sequence("text") as server:
        create_client(server).complete_chat({})
    assert server.authorizations == {None}


@pytest.mark.parametrize(("key", "path"), [("secret\nkey", "v1"), ("secret", "secret/v1")])
def test_a_malformed_or_misplaced_key_is_rejected_unquoted(key, path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(UserError, match=KEY_VARIABLE) as info:
        create_endpoint(f"http://127.0.0.1/{path}")
    assert "secret" not in str(info.value)


def test_a_probe_of_an_unreachable_endpoint_fails_early(monkeypatch):
    monkeypatch.setattr(client_module, "_FIRST_CONNECTION_SECONDS", 0)
    with serve_sequence(HttpResponse(0)) as server, pytest.raises(EndpointError, match="the URL"):
        create_client(server).complete_chat({}, is_probe=True)


def test_a_truncated_reply_counts_as_empty():
    choice = {"message": {"content": "Score: 1"}, "finish_reason": "length"}
    with serve_sequence(HttpResponse(200, json.dumps({"choices": [choice]}))) as server:
        assert create_client(server).complete_chat({}) == ""


def test_requests_are_concurrent_up_to_the_limit_and_results_keep_their_order():
    barrier, lock, active_counts = Barrier(3, timeout=60), Lock(), [0]

    def respond(body):
        with lock:
            active_counts.append(active_counts[-1] + 1)
        barrier.wait()
        with lock:
            active_counts.append(active_counts[-1] - 1)
        return str(body["seed"])

    with serve_chat(respond) as server:
        client = create_client(server, concurrency=3)
        replies = map_concurrently(client.complete_chat, [{"seed": n} for n in range(9)], 9)
    assert replies == list("012345678")
    assert max(active_counts) == 3


def test_an_error_cancels_the_other_requests():
    with serve_chat(lambda body: HttpResponse(body["status"])) as server:
        client, bodies = create_client(server), [{"status": 503}, {"status": 404}]
        with pytest.raises(EndpointError, match="HTTP 404"):
            map_concurrently(client.complete_chat, bodies, 2)
