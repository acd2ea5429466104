"""Chat completions through OpenAI's client: calls, streaming, batching and cancellation."""

import json
from pathlib import Path
from threading import Event
from unittest.mock import Mock

import openai
import pytest

import ray_dialog
from ray_dialog.rollouts.runner import DialogRunner
from tests.chats import make_assistant_message, make_conversation, make_user_message
from tests.helpers import wait_until
from tests.serving.servers import TIMEOUT_SECONDS, read_response, serve_agent

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/0.1.0"
HELLO = {"messages": [make_user_message("hello")]}


def summarize_completion(completion):
    (choice,) = completion.choices
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason, completion.usage


class GatedAgent:
    """Records each batch, and holds it until `gate` is set."""

    def __init__(self, run):
        self.agent, self.gate, self.batches = ray_dialog.load(run), Event(), []
        self.completions = []

    def create_completion(self, *arguments):
        self.completions.append(completion := self.agent.create_completion(*arguments))
        return completion

    def run_completions(self, completions):
        if completions:
            self.batches.append(completions)
            assert self.gate.wait(TIMEOUT_SECONDS)
            self.agent.run_completions(completions)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "t5", "llama"])
def test_a_tool_conversation_is_the_same_with_and_without_streaming(kind, chat_run):
    agent = ray_dialog.load(chat_run(kind))
    conversations = map(make_conversation, range(20))  # the LSTM doesn't learn all of them
    conversation = next(c for c in conversations if "tool_calls" in agent.respond(c[:2]))
    with serve_agent(agent) as server:
        messages = conversation[:2]
        first = server.create_completion(messages)
        assert summarize_completion(server.stream_completion(messages)[0]) == (
            summarize_completion(first)
        )
        message = first.choices[0].message
        assert message.model_dump(exclude_unset=True) == agent.respond(messages)
        assert (first.choices[0].finish_reason, first.model) == ("tool_calls", "tiny")
        assert json.loads(message.tool_calls[0].function.arguments)["id"].startswith("A0")

        result = conversation[3] | {"tool_call_id": message.tool_calls[0].id}
        messages += [message.model_dump(), result]
        second = server.create_completion(messages)
        streamed, _ = server.stream_completion(messages)
        assert summarize_completion(streamed) == summarize_completion(second)
        assert second.choices[0].message.content.startswith("It is in")
        assert second.choices[0].finish_reason == "stop"
        assert second.usage.prompt_tokens > first.usage.total_tokens


@pytest.mark.slow
def test_text_is_streamed_before_the_response_ends(chat_run):
    agent, has_read_text = ray_dialog.load(chat_run("llama")), Event()
    run_completions = agent.run_completions

    def pause_after_first_word(completions):
        for completion in completions:
            notify = completion.on_progress

            def notify_and_wait(completion=completion, notify=notify):
                notify()
                if completion.get_stable_fields()["content"]:
                    assert has_read_text.wait(TIMEOUT_SECONDS)

            completion.on_progress = notify_and_wait
        run_completions(completions)

    agent.run_completions, pieces = pause_after_first_word, []
    with serve_agent(agent) as server:
        for chunk in server.create_completion(make_conversation(0)[:4], stream=True):
            if text := chunk.choices[0].delta.content:
                pieces.append(text)
                has_read_text.set()
    assert "".join(pieces).startswith("It is in")
    assert len(pieces) > 1


@pytest.mark.parametrize("name", ["finished", "lora", "multiwoz"])
def test_a_batch_of_concurrent_requests_gives_the_unbatched_responses(name):
    agent = GatedAgent(STORED_DIRECTORY / name)
    history = [make_user_message("I'd like thai food."), make_assistant_message("Where?")]
    requests = [
        HELLO,
        {"messages": [*history, make_user_message("in the north")]},
        HELLO | {"max_tokens": 2},
        HELLO | {"temperature": 2, "seed": 1},
        {"messages": history[:1], "temperature": 2, "top_p": 0.9, "seed": 2},
    ]
    with serve_agent(agent, batch_size=4, queue_length=1) as server:
        connections = [server.start_request(requests[0])]
        wait_until(lambda: agent.batches)
        connections += map(server.start_request, requests[1:])
        wait_until(lambda: len(agent.completions) == len(requests))
        status, body = server.send_request(HELLO)
        assert (status, body["error"]["code"]) == (429, "queue_full")
        agent.gate.set()
        bodies = [read_response(connection)[1] for connection in connections]
        assert list(map(len, agent.batches)) == [1, 4]
        unbatched = [server.send_request(request)[1] for request in requests]
    actual, expected = (
        [(b["choices"], b["usage"]) for b in group] for group in (bodies, unbatched)
    )
    assert actual == expected
    assert len(set(map(json.dumps, actual))) > 2
    assert bodies[2]["usage"]["completion_tokens"] == 2


def test_a_dialog_with_too_many_turns_to_generate_again_is_refused():
    messages = [make_user_message("hello"), make_assistant_message("hi")] * 32
    with (
        serve_agent(ray_dialog.load(STORED_DIRECTORY / "multiwoz")) as server,
        pytest.raises(openai.BadRequestError, match="all 33 turns again, and the limit is 32"),
    ):
        server.create_completion([*messages, make_user_message("bye")])


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnected_client_frees_its_slot_and_stops_its_generation(stream):
    agent = GatedAgent(STORED_DIRECTORY / "finished")
    with serve_agent(agent, batch_size=1, queue_length=1) as server:
        running = server.start_request(HELLO | {"stream": stream})
        wait_until(lambda: agent.batches)
        queued = server.start_request(HELLO | {"stream": stream})
        wait_until(lambda: len(agent.completions) == 2)
        running.close()
        queued.close()
        wait_until(lambda: server.count_requests() == 0)
        agent.gate.set()
        assert server.send_request(HELLO)[0] == 200
    assert len(agent.batches) == 2
    assert [c.get_usage()["completion_tokens"] > 0 for c in agent.completions] == [0, 0, 1]


def test_a_failed_batch_gives_errors_and_the_next_one_succeeds(monkeypatch):
    agent = ray_dialog.load(STORED_DIRECTORY / "finished")
    with serve_agent(agent) as server:
        with monkeypatch.context() as patch:
            patch.setattr(DialogRunner, "run_requests", Mock(side_effect=MemoryError))
            with pytest.raises(openai.InternalServerError, match="Generation failed"):
                server.create_completion(**HELLO)
            with pytest.raises(openai.APIError, match="Generation failed"):
                server.stream_completion(**HELLO)
        assert server.send_request(HELLO)[0] == 200
