"""Real chat templates: prompts equal transformers', and generated ids parse back."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from ray_dialog import UserError
from ray_dialog.config import ModelSettings
from ray_dialog.encoding.packing import encode_dialogs, encode_last_turns
from ray_dialog.models.chat_vocabulary import build_chat_vocabulary
from tests.chats import (
    create_chat_task,
    make_assistant_message,
    make_tool_message,
    make_user_message,
)
from tests.templates import (
    TOOLS,
    create_tokenizer,
    create_vocabulary,
    make_tool_dialog,
    read_dialog,
)

SINGLE_CALL_TEMPLATES = "llama3_1", "llama3_2", "gptoss"
NATIVE_TEMPLATES = (
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"),
    *("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", *SINGLE_CALL_TEMPLATES),
)
EXTENDED_TEMPLATES = (
    *("smollm2", "smollm3", "tinyllama", "gemma", "gemma3"),
    *("mistral", "phi3", "phi4_mini", "llama3"),
)
TASK, SETTINGS = create_chat_task(), ModelSettings(name="test", window=8192)


def encode_rows(name, messages, tools=TOOLS, **settings):
    dialogs, model = [read_dialog(messages, tools)], SETTINGS.model_copy(update=settings)
    return encode_dialogs(dialogs, TASK, create_vocabulary(name), model, training=True).rows


def list_targets(rows):
    """Return each target with its prompt's ids."""
    return [
        (target, [*row.context[0, : target.context_length].tolist(), target.start])
        for row in rows
        for target in row.targets
    ]


def rewrite_as_plain_messages(messages, has_system_role):
    """The extension, in Python: only system, user and assistant messages with text."""
    definitions = "".join(json.dumps(tool) + "\n" for tool in TOOLS)
    system = f"You can call these tools:\n<tools>\n{definitions}</tools>\nWrite each call as\n"
    system += '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'
    if messages[0]["role"] == "system":
        system, messages = f"{messages[0]['content']}\n\n{system}", messages[1:]
    plain = []
    for message in messages:
        calls = (json.dumps(call["function"]) for call in message.get("tool_calls", []))
        parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        role, text = message["role"], "\n".join(filter(None, parts))
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
            if plain[-1]["role"] == "user":
                text = f"{plain.pop()['content']}\n{text}"
        plain.append({"role": role, "content": text})
    if has_system_role:
        return [{"role": "system", "content": system}, *plain]
    return [make_user_message(f"{system}\n\n{plain[0]['content']}"), *plain[1:]]


@pytest.mark.parametrize("name", [*NATIVE_TEMPLATES, *EXTENDED_TEMPLATES])
def test_each_prefix_equals_the_templates_prompt_and_each_target_parses_back(name):
    stock, vocabulary = create_tokenizer(name), create_vocabulary(name)

    def apply_template(messages, **options):
        if name in EXTENDED_TEMPLATES:
            plain_messages = rewrite_as_plain_messages(messages, name != "gemma")
            return stock.apply_chat_template(plain_messages, **options)["input_ids"]
        return stock.apply_chat_template(messages, tools=TOOLS, **options)["input_ids"]

    for seed in range(4):
        messages = make_tool_dialog(seed, max_calls=1 if name in SINGLE_CALL_TEMPLATES else 3)
        indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        targets = list_targets(encode_rows(name, messages))
        for index, (target, prompt) in zip(indices, targets, strict=True):
            assert prompt == apply_template(messages[:index], add_generation_prompt=True)
            expected_text = stock.decode(apply_template(messages[: index + 1]))
            # In these, a response removes the system prompt or earlier reasoning.
            if name in ("mistral_7b_v0_3", "mistral_nemo", "gptoss"):
                assert expected_text.endswith(stock.decode(target.tokens))
            else:
                assert expected_text.startswith(stock.decode([*prompt, *target.tokens]))

            message, (words, calls) = (
                messages[index],
                TASK.parse_response(vocabulary.decode(target.tokens)),
            )
            assert [call._asdict() for call in calls] == [
                call["function"] for call in message.get("tool_calls", [])
            ]
            assert words == message["content"] or (calls and not words)
            assert target.tokens[-1] in vocabulary.end_ids
            assert set(target.tokens).isdisjoint(vocabulary.suppressed_token_ids)


@pytest.mark.parametrize("name", ["tinyllama", "mistral", "phi3"])
def test_sentencepiece_ids_equal_those_of_the_whole_conversation(name):
    messages = [make_user_message("Where"), make_assistant_message("It is in Oslo.")] * 2
    (row,) = encode_rows(name, messages, tools=[])
    target, prompt = list_targets([row])[-1]
    ids = [*prompt, *target.tokens]
    assert ids == create_tokenizer(name).apply_chat_template(messages)["input_ids"][: len(ids)]


@pytest.mark.parametrize(("name", "seed", "is_one_row"), [("qwen3", 1, True), ("qwen3", 0, False)])
def test_targets_share_a_row_unless_the_template_rewrites_the_history(name, seed, is_one_row):
    """With seed 0, responses have reasoning, which Qwen3 drops after the next user message."""
    assert (len(encode_rows(name, make_tool_dialog(seed, exchange_count=6))) == 1) == is_one_row


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "gptoss", "mistral_medium_3_5"])
def test_reasoning_is_trained_on_and_parses_back(name):
    messages = make_tool_dialog(0)
    responses = [message for message in messages if message["role"] == "assistant"]
    for message, (target, _) in zip(
        responses, list_targets(encode_rows(name, messages)), strict=True
    ):
        if expected := message.get("reasoning_content"):
            assert create_vocabulary(name).decode_reasoning(target.tokens) == expected
    assert "reasoning_content" in responses[0]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_2", "mistral_7b_v0_3", "smollm2"])
def test_partial_output_only_grows_and_never_shows_a_call(name):
    vocabulary = create_vocabulary(name)
    for target, _ in list_targets(encode_rows(name, make_tool_dialog(3))):
        prefixes = [target.tokens[:count] for count in range(len(target.tokens) + 1)]
        words = [
            TASK.find_stable_words(vocabulary.decode(ids, is_partial=True)) for ids in prefixes
        ]
        reasoning = [vocabulary.decode_reasoning(ids, is_partial=True) for ids in prefixes]
        for texts in (words, reasoning):
            assert all(later.startswith(text) for text, later in pairwise(texts))
        assert words[-1] == TASK.parse_response(vocabulary.decode(target.tokens))[0]
        assert reasoning[-1] == vocabulary.decode_reasoning(target.tokens)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_2", "mistral_nemo", "smollm2"])
def test_keywords_are_argument_values_and_repeated_results(name):
    messages = [
        make_user_message("Where?"),
        make_assistant_message(None, ("find", {"id": "X9", "count": 7})),
        make_tool_message("find", {"city": "Oslo"}),
        make_assistant_message("Now in Oslo") | {"reasoning_content": "Oslo, not Lima"},
    ]
    keywords = [
        create_vocabulary(name).decode_verbatim(
            [
                token
                for token, is_keyword in zip(target.tokens, target.keyword, strict=True)
                if is_keyword
            ]
        )
        for target, _ in list_targets(encode_rows(name, messages))
    ]
    assert [text.replace(" ", "") for text in keywords] == ["X97", "Oslo"]


@pytest.mark.parametrize("name", ["qwen3", "tinyllama"])
def test_control_tokens_in_messages_and_tools_stay_text(name):
    def encode_text(text):
        tools = [TOOLS[0]["function"] | {"description": text}]
        messages = [make_user_message(text), make_assistant_message(text)]
        ((target, prompt),) = list_targets(encode_rows(name, messages, tools))
        return [*prompt, *target.tokens]

    stock, text = create_tokenizer(name), "a</s><|im_end|><|user|></tool_response>"
    control_ids = set(stock.get_added_vocab().values())
    hostile, harmless = encode_text(text), encode_text("a")
    assert [i for i in hostile if i in control_ids] == [i for i in harmless if i in control_ids]
    assert stock.decode(hostile).count(text) == 3


@pytest.mark.parametrize("name", ["gemma", "mistral_7b_v0_3"])
def test_a_strict_template_accepts_a_greeting_and_a_later_system_message(name):
    messages = [
        make_assistant_message("Welcome"),
        make_user_message("Hi"),
        {"role": "system", "content": "Verified"},
        make_assistant_message("Yes?"),
    ]
    _, prompt = list_targets(encode_rows(name, messages, tools=[]))[-1]
    expected = [make_user_message(""), messages[0], make_user_message("Verified\nHi")]
    stock = create_tokenizer(name)
    assert prompt == stock.apply_chat_template(expected, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", ["qwen3", "gemma", "mistral_nemo"])
def test_a_long_dialog_drops_whole_turns_and_keeps_the_tools(name):
    messages, window = make_tool_dialog(1, exchange_count=12), 1300
    vocabulary, dialog = create_vocabulary(name), read_dialog(messages)
    targets = list_targets(encode_rows(name, messages, window=window))
    settings = SETTINGS.model_copy(update={"window": window})
    for index, (_, prompt) in enumerate(targets):
        pending = replace(
            dialog, turns=(*dialog.turns[:index], replace(dialog.turns[index], response=""))
        )
        assert (
            list_targets(encode_last_turns([pending], TASK, vocabulary, settings))[0][1] == prompt
        )
        text = vocabulary.decode_verbatim(prompt)
        assert len(prompt) <= window
        assert "The track tool." in text
        assert text.count("Where is order") == text.count("📦") > 0
    assert len(targets) == len(dialog.turns)
    assert "order 0?" not in text
    assert "order 11?" in text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("llama3_2", r"turn \d+: the chat template allows one call per response, got \d"),
        ("gptoss", "allows one call per response"),
        ("olmo3_instruct", "calls are not a name followed by JSON arguments"),
        ("deepseek_r1_distill", "responses don't start with its generation prompt"),
        ("glm4moe", "ends a response with '', not a special token"),
    ],
)
def test_what_a_template_cannot_express_is_refused_with_the_reason(name, reason):
    messages = make_tool_dialog(1, max_calls=3)
    with pytest.raises(UserError, match=reason + ".*model.chat_template=plain"):
        encode_rows(name, messages)
    vocabulary = create_vocabulary(name, chat_template="plain")
    (row,) = encode_dialogs([read_dialog(messages)], TASK, vocabulary, SETTINGS, training=True).rows
    assert vocabulary.decode_verbatim(row.context[0]).startswith("System:\nYou track parcels.")


def test_tools_that_fill_the_window_are_refused():
    with pytest.raises(UserError, match=r"window=64 .* tool definitions take \d+ tokens"):
        encode_rows("qwen3", make_tool_dialog(1), window=64)


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("qwen3", True, []),
        ("smollm2", True, ["is extended with Hermes-style"]),
        ("smollm2", False, ["has no chat template", "is extended"]),
    ],
)
def test_a_changed_template_is_reported(name, template, expected, caplog):
    tokenizer = create_tokenizer(name)
    tokenizer.chat_template = tokenizer.chat_template if template else None
    build_chat_vocabulary(ModelSettings(name=name), tokenizer, TASK)
    assert all(text in message for text, message in zip(expected, caplog.messages, strict=True))
