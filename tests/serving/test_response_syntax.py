"""What a client receives for given tokens, in the text syntax and in a chat template's."""

from pathlib import Path

import pytest

from ray_dialog.dialogs import Dialog, Turn
from ray_dialog.formats.content_parts import Message
from ray_dialog.serving.completion import Completion
from ray_dialog.serving.options import GenerationOptions
from ray_dialog.storage.models import load_model
from tests.chats import create_chat_task, make_user_message
from tests.serving.servers import serve_agent
from tests.templates import create_vocabulary

CALL = '<tool_call>\n{"name": "find", "arguments": {"id": "A1"}}\n</tool_call>'
QWEN_RESPONSE = f"<think>\nLook it up.\n</think>\n\nOne 📦 [moment].\n{CALL}\n{CALL}"
TEXT_RESPONSE = "One 📦 [moment].\n[call] find(id: A1)\n[call] find(id: A1)"


class ScriptedAgent:
    """Generates the text of each request's first message."""

    def __init__(self, syntax):
        if syntax == "text":
            run = Path(__file__).parents[1] / "stored/0.1.0-chat/finished"
            self.vocabulary = load_model(run).spec.vocabulary
        else:
            self.vocabulary = create_vocabulary(syntax)

    def create_completion(self, messages, options):
        dialog, task = Dialog("", (Turn((), messages[0].text, ""),)), create_chat_task()
        return Completion(dialog, 0, options.max_tokens or 999, options, task, self.vocabulary)

    def run_completions(self, completions):
        for completion in completions:
            text = completion.dialog.turns[0].user
            for token in *self.vocabulary.encode([text])[0].ids, self.vocabulary.end_id:
                completion.choose_token(None, token)


@pytest.fixture(scope="module", params=["text", "qwen3"])
def server_and_response(request):
    with serve_agent(ScriptedAgent(request.param)) as server:
        yield server, TEXT_RESPONSE if request.param == "text" else QWEN_RESPONSE


def request_choices(server, text, **options):
    """Return the choice for the generated `text`, without and with streaming."""
    messages = [make_user_message(text)]
    streamed, _ = server.stream_completion(messages, **options)
    return server.create_completion(messages, **options).choices[0], streamed.choices[0]


@pytest.mark.parametrize(("is_parallel", "call_count"), [(True, 2), (False, 1)])
def test_words_reasoning_and_calls_are_separate_fields(
    server_and_response, is_parallel, call_count
):
    server, text = server_and_response
    for choice in request_choices(server, text, parallel_tool_calls=is_parallel):
        message = choice.message
        assert (message.content, choice.finish_reason) == ("One 📦 [moment].", "tool_calls")
        calls = {call.id: call.function.arguments for call in message.tool_calls}
        assert list(calls.values()) == ['{"id": "A1"}'] * call_count
        reasoning = getattr(message, "reasoning_content", None)
        assert reasoning == ("Look it up." if text == QWEN_RESPONSE else None)


def test_a_malformed_call_is_left_out(server_and_response):
    server, text = server_and_response
    for choice in request_choices(server, text.replace("A1", '"A1', 1)):
        assert (choice.message.content, choice.message.tool_calls) == ("One 📦 [moment].", None)
        assert choice.finish_reason == "stop"


def test_text_that_only_starts_like_a_call_is_kept(server_and_response):
    for text in "Press [", "1 <":
        contents = [c.message.content for c in request_choices(server_and_response[0], text)]
        assert contents == [text, text]


@pytest.mark.parametrize(("syntax", "text"), [("text", TEXT_RESPONSE), ("qwen3", QWEN_RESPONSE)])
def test_a_response_cut_at_any_token_has_only_a_prefix_of_its_words(syntax, text):
    agent, contents = ScriptedAgent(syntax), set()
    for max_tokens in range(1, len(agent.vocabulary.encode([text])[0].ids) + 1):
        options = GenerationOptions(max_tokens=max_tokens)
        completion = agent.create_completion([Message("user", text)], options)
        agent.run_completions([completion])
        message = completion.build_message(drops_invalid_calls=True)
        assert (completion.finish_reason, message.get("tool_calls")) == ("length", None)
        contents.add(message["content"])
    assert max(contents) == "One 📦 [moment]."
    assert all(map(max(contents).startswith, contents))
