"""Inference with stored models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import ray_dialog
from ray_dialog import UserError
from ray_dialog.cli.commands import app
from ray_dialog.config import DataSettings
from ray_dialog.tasks import create_task
from tests.chats import (
    make_chat_overrides,
    make_conversation,
    make_user_message,
    write_chats,
)
from tests.helpers import train_tiny
from tests.serving.statelessness import assert_responses_are_independent

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
ONE_STEP = "algorithm.name=supervised", "train.max_steps=1", "model.max_response_tokens=8"


def list_requests(messages):
    """Return the messages that precede each assistant message."""
    return [messages[:i] for i, message in enumerate(messages) if message["role"] == "assistant"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "t5", "llama", "gpt2"])
def test_a_copied_model_responds_as_evaluate_predicted(kind, chat_run, tmp_path):
    run = chat_run(kind)
    predictions_path = run / ray_dialog.evaluate(run, split="train")["predictions"]
    predictions = json.loads(predictions_path.read_text())
    agent = ray_dialog.load(shutil.copytree(run / "model", tmp_path / "copy"))
    for dialog_id, predicted in predictions.items():
        line_number = int(dialog_id.rpartition(" ")[2])
        requests = list_requests(make_conversation(line_number - 1))
        assert list(map(agent.respond, requests)) == predicted
    assert len(predictions) == 8
    if kind != "gpt2":  # LoRA freezes its random embeddings, so it can't fit the data
        assert predicted[0]["tool_calls"][0]["function"]["name"] == "find"
        assert predicted[2] == {"role": "assistant", "content": "Bye!"}


@pytest.mark.slow
def test_responding_does_not_import_ray(chat_run):
    code = "import ray_dialog, sys; ray_dialog.load(sys.argv[1]).respond([])"
    code += "; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, chat_run("llama")], check=True, timeout=300)


@pytest.mark.slow
def test_the_chat_command_prompts_for_a_tool_result_and_continues_after_bad_input(chat_run):
    system, user, _, tool_result, *_ = make_conversation(0)
    lines = user["content"], "[" * 40 + "]" * 40, tool_result["content"], "Thanks"
    arguments = ["chat", str(chat_run("llama")), "--system", system["content"]]
    result = CliRunner().invoke(app, arguments, "\n".join(lines), catch_exceptions=False)
    assert result.exit_code == 0
    assert "Error: Can't respond" in result.stderr
    assert 'call: find {"id": "A0' in result.stdout
    assert result.stdout.endswith("agent: Bye!\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_report_of_a_chat_run_shows_its_messages(kind, chat_run):
    assert "Where is order" in Path(ray_dialog.report(chat_run(kind))).read_text(encoding="utf-8")


def test_invalid_messages_raise_a_user_error_and_do_not_affect_later_requests(tmp_path):
    train_tiny(tmp_path, *ONE_STEP)
    agent, messages = ray_dialog.load(tmp_path), [make_user_message("hi")]
    expected = agent.respond(messages)
    with pytest.raises(UserError, match="Can't respond: messages must be a list"):
        agent.respond("hello")
    assert agent.respond(messages) == expected


@pytest.mark.parametrize("kind", ["lstm", "t5", "llama"])
def test_a_response_does_not_depend_on_earlier_or_concurrent_requests(kind, backbone, tmp_path):
    overrides = *make_chat_overrides(write_chats(tmp_path / "chats.jsonl")), "train.test=false"
    train_tiny(tmp_path / "run", f"model.name={backbone(kind)}", *overrides, *ONE_STEP)
    # The first two conversations have the same first message, and the last two the same last one.
    conversations = ["thai food", "book it"], ["thai food", "thanks"], ["greek", "thanks"]
    assert_responses_are_independent(tmp_path / "run", *conversations)


@pytest.mark.slow
def test_a_model_with_positional_calls_responds_as_evaluate_predicted(tmp_path):
    overrides = "train.epochs=40", "train.validate_every=40", "train.lr=0.03"
    train_tiny(tmp_path, "algorithm.name=supervised", *overrides)
    predictions = json.loads((tmp_path / ray_dialog.evaluate(tmp_path)["predictions"]).read_text())
    agent, messages = ray_dialog.load(tmp_path), []
    dialog = create_task(DataSettings()).read_split("validation")[0]
    for turn, predicted in zip(dialog.turns, predictions[dialog.id], strict=True):
        tool_output = "\n".join(result.text for result in turn.results)
        messages += [{"role": "tool", "content": tool_output}, make_user_message(turn.user)]
        assert agent.respond(messages) == predicted
        calls = [{"name": call.name, "arguments": dict(call.arguments)} for call in turn.calls]
        content = None if calls else turn.response
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
    assert any("tool_calls" in message for turns in predictions.values() for message in turns)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "t5", "llama"])
def test_a_batch_gives_each_conversation_its_own_response(kind, chat_run):
    agent = ray_dialog.load(chat_run(kind))
    requests = [*list_requests(make_conversation(0)), *list_requests(make_conversation(1))[::-1]]
    for options in {}, {"temperature": 2, "seed": 1, "max_tokens": 12}:
        expected = [agent.respond(request, **options) for request in requests]
        assert agent.respond(requests, **options) == expected
        assert len(set(map(json.dumps, expected))) > 2


@pytest.mark.slow
def test_sampling_depends_on_the_seed_and_leaves_the_global_generator_alone(chat_run):
    agent, messages = ray_dialog.load(chat_run("gpt2")), [make_user_message("Thanks")]
    random_state = torch.get_rng_state()

    def respond(**options):
        return agent.respond(messages, max_tokens=12, **options)["content"]

    assert respond(temperature=2, seed=1) == respond(temperature=2, seed=1)
    assert respond(temperature=2, seed=1) != respond(temperature=2, seed=2)
    assert respond(temperature=2) != respond(temperature=2)
    assert respond(temperature=2, top_p=1e-9) == respond(temperature=1e-40) == respond()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        ([], {"temperature": -1}, "temperature: Input should be greater than or equal to 0"),
        ([], {"max_new_tokens": 5}, "max_new_tokens: This parameter is not supported"),
        ([], {"tools": [{"type": "function"}]}, "tools.0.function: Field required"),
        ([[], [{"role": "nobody", "content": ""}]], {}, "conversation 2: message 1: the role"),
    ],
)
def test_an_invalid_option_or_conversation_is_named(messages, options, expected):
    with pytest.raises(UserError, match=expected):
        ray_dialog.load(STORED_DIRECTORY / "0.1.0-chat/finished").respond(messages, **options)
