"""Chat text through each kind of tokenizer, and truncation of long prompts and tool results."""

from random import Random

import pytest
from transformers import AutoTokenizer

from ray_dialog.config import ModelSettings
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.models.pretrained import fetch_tokenizer
from tests.chats import (
    create_chat_task,
    make_assistant_message,
    make_chat_overrides,
    make_conversation,
    make_tool_message,
    make_user_message,
    write_jsonl,
)
from tests.helpers import ExperimentFixture

HUB_MODELS = "google-t5/t5-small", "distilbert/distilgpt2"
HUB_MARKS = pytest.mark.hub, pytest.mark.slow
TEXT_FRAGMENTS = (
    *("word", " ", "  ", "\n", "\t", "{", "}", "\\", "<", "é", "📦", "…", "ﬁ", "日本", "\xa0", "."),
    *("</s>", "<pad>", "<extra_id_0>", "<0x41>", "<|endoftext|>", "<user turn>", "<|im_end|>"),
)


def create_chat_fixture(messages, directory, *overrides):
    for split in ("train", "dev", "test"):
        write_jsonl(directory / f"{split}.jsonl", [messages])
    return ExperimentFixture(*make_chat_overrides(directory), "data.deduplicate=false", *overrides)


@pytest.mark.parametrize(
    "kind", ["lstm", "bart", "llama", *(pytest.param(name, marks=HUB_MARKS) for name in HUB_MODELS)]
)
def test_any_text_round_trips_without_special_tokens(kind, backbone, tmp_path):
    if kind in HUB_MODELS:
        *_, vocabulary = fetch_tokenizer(ModelSettings(name=kind), create_chat_task())
    else:
        override = f"model.name={backbone(kind)}"
        vocabulary = create_chat_fixture(make_conversation(0), tmp_path, override).vocabulary
    rng = Random(0)
    texts = ["".join(rng.choices(TEXT_FRAGMENTS, k=6)).strip() for _ in range(500)]
    for text, encoded in zip(texts, vocabulary.encode(texts), strict=True):
        assert vocabulary.decode(encoded.ids) == text
        assert not {vocabulary.end_id, *vocabulary.suppressed_token_ids} & set(encoded.ids)


@pytest.mark.hub
@pytest.mark.slow
def test_byte_fallback_keeps_the_t5_tokens_of_ordinary_words():
    _, stock, vocabulary = fetch_tokenizer(ModelSettings(name=HUB_MODELS[0]), create_chat_task())
    text = '[call] book(city: San José, at: "11:30, Friday")'
    assert vocabulary.encode([text])[0].ids == stock(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("first_message", [0, 1], ids=["system prompt", "no system prompt"])
def test_affixes_equal_the_output_of_the_chat_template(first_message, backbone, tmp_path):
    messages = [
        *make_conversation(0)[first_message:2],
        make_assistant_message("Wait."),
        make_tool_message("f", "none"),
        make_assistant_message("No."),
    ]
    fixture = create_chat_fixture(
        messages, tmp_path, f"model.name={backbone('llama')}", "data.reader_version=1"
    )
    stock = AutoTokenizer.from_pretrained(backbone("llama"))
    expected = stock.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert [*fixture.rows[0].context[0], fixture.vocabulary.start_id] == expected
    assert fixture.vocabulary.end_id == stock.convert_tokens_to_ids("<|im_end|>")


@pytest.mark.parametrize(
    ("template", "expected_prefix"),
    [
        ("{{ messages[-1].content }}", "Tool:\n"),
        (
            "{% for m in messages %}{{ raise_exception('no') if m.role == 'tool' }}"
            "{{ m.role }}>{{ m.content }}</s>{% endfor %}"
            "{{ 'assistant>' if add_generation_prompt }}",
            "user>",
        ),
    ],
    ids=["unusable template", "no tool role"],
)
def test_unsupported_templates_and_roles_get_fallback_affixes(
    template, expected_prefix, backbone, tmp_path, caplog
):
    tokenizer = AutoTokenizer.from_pretrained(backbone("llama"), chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").symlink_to(f"{backbone('llama')}/config.json")
    task = create_chat_task(reader_version=1)
    *_, vocabulary = fetch_tokenizer(ModelSettings(name=str(tmp_path)), task)
    assert ("can't be used" in caplog.text) == (expected_prefix == "Tool:\n")
    assert vocabulary.template.result == (expected_prefix, "</s>")


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_every_row_has_the_system_prompt_and_part_of_every_result(kind, backbone, tmp_path):
    exchange = [
        make_user_message("thanks"),
        make_assistant_message(None, ("f", {}), ("g", {})),
        make_tool_message("f", "first " * 500),
        make_tool_message("g", "second " * 500),
        make_assistant_message("goodbye"),
    ]
    messages = [{"role": "system", "content": "rules " * 500}, *exchange * 4]
    overrides = f"model.name={backbone(kind)}", "model.window=256"
    fixture = create_chat_fixture(messages, tmp_path, *overrides)
    assert len(fixture.rows) > 1
    for row in fixture.rows:
        assert row.length <= 256
        assert row.context[0, :64].tolist() == fixture.rows[0].context[0, :64].tolist()
        for target in row.targets:
            if not target.reference.calls:
                end = target.context_length
                recent_text = fixture.vocabulary.decode(row.context[0, end - 140 : end])
                assert "first" in recent_text
                assert "second" in recent_text
    counts = encode_dialogs(
        fixture.dialogs, fixture.task, fixture.vocabulary, fixture.settings.model
    ).truncation_counts
    assert min(counts["system_tokens"], counts["result_tokens"]) > 400
