"""Runs in a chat template: its date, tools and reasoning."""

import shutil
from datetime import date

import pytest

import ray_dialog
from ray_dialog import UserError
from ray_dialog.models import chat_vocabulary
from ray_dialog.storage.models import load_model
from tests.chats import make_chat_overrides, write_jsonl
from tests.helpers import CrashAfter, CrashError, assert_same_run, train_tiny
from tests.templates import TOOLS, create_tokenizer, make_tool_dialog


@pytest.fixture
def prepare_run(tmp_path, backbone):
    """Return a function from a template's name to the overrides of a short run in it."""

    def get_overrides(name, tools=TOOLS[:1]):
        directory = shutil.copytree(backbone("llama"), tmp_path / name, dirs_exist_ok=True)
        create_tokenizer(name).save_pretrained(directory)
        records = (
            {"messages": make_tool_dialog(seed, exchange_count=1), "tools": tools, "split": split}
            for seed, split in ((1, "train"), (2, "train"), (3, "validation"), (4, "test"))
        )
        return [
            *make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records)),
            *(f"model.name={directory}", "model.max_response_tokens=2", "train.test=false"),
            *("algorithm.name=supervised", "train.epochs=1", "train.checkpoint_every=1"),
            "data.deduplicate=false",
        ]

    return get_overrides


def test_a_resume_on_another_day_gives_the_same_weights(prepare_run, tmp_path, monkeypatch):
    def set_today(day):
        today = classmethod(lambda _: date(2030, 1, day))
        monkeypatch.setattr(chat_vocabulary, "date", type("Date", (date,), {"today": today}))

    overrides, run = prepare_run("llama3_2"), tmp_path / "run"
    set_today(1)
    expected = train_tiny(tmp_path / "uninterrupted", *overrides)
    with pytest.raises(CrashError):
        train_tiny(run, *overrides, callback=CrashAfter(1))
    set_today(2)
    assert_same_run(run, train_tiny(run, *overrides), tmp_path / "uninterrupted", expected)
    assert "2030-01-01" in (run / "config.yaml").read_text()
    assert '"01 Jan 2030"' in load_model(run).spec.vocabulary.chat_format.template
    with pytest.raises(UserError, match="the template or tools or reasoning changed"):
        train_tiny(run, *prepare_run("llama3_2", TOOLS[1:]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen3", []), ("llama3_2", ["reasoning passages", "words beside calls"])],
)
def test_only_what_the_template_omits_is_counted(name, expected, prepare_run, tmp_path, caplog):
    plan = train_tiny(tmp_path / "run", *prepare_run(name), dry_run=True)
    skipped = [message for message in caplog.messages if message.startswith("Skipped")]
    assert all(text in message for text, message in zip(expected, skipped, strict=True))
    assert plan["settings"]["model"]["window"] > 1024  # it has grown for the tools


def test_data_inspect_shows_the_rendered_targets(prepare_run, tmp_path):
    overrides = [item for item in prepare_run("qwen3") if item.startswith(("model.", "data.d"))]
    summary = ray_dialog.inspect_data(tmp_path / "chats.jsonl", overrides, show=1)
    (row,) = summary["tokens"]["examples"][0]["rows"]
    assert [segment["is_target"] for segment in row] == [False, True, False, True]
    assert row[1]["text"].endswith("</tool_call><|im_end|>")
    assert "tool definitions" not in str(summary["skipped"])
