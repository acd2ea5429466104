"""`data.redact` in splits, `data inspect`, `data convert`, training and `evaluate`."""

import re

import pytest
from typer.testing import CliRunner

import ray_dialog
from ray_dialog import UserError
from ray_dialog.cli.commands import app
from ray_dialog.dialogs import SPLITS
from tests.chats import (
    create_chat_task,
    make_assistant_message,
    make_chat_overrides,
    make_tool_message,
    make_user_message,
    read_splits,
    write_jsonl,
)
from tests.helpers import read_files, train_tiny

ORIGINALS = re.compile(rb"quux|977-625", re.IGNORECASE)


def make_messages(number, order_id="A1"):
    email = f"quux{number}@shop.com"
    return [
        make_user_message(f"My name is Ann Quux, {email}, 977-625-2{number:03d}. Order {order_id}"),
        make_assistant_message(None, ("find", {"email": email})),
        make_tool_message("find", {"email": email}),
        make_assistant_message("Done, Ms. Quux."),
    ]


def write_chats(path, numbers, suffix=()):
    return write_jsonl(path, [{"messages": [*make_messages(n, f"A{n}"), *suffix]} for n in numbers])


def test_splits_are_unchanged_and_dialogs_that_differ_only_in_values_still_differ(tmp_path):
    records = [{"messages": make_messages(number % 30)} for number in range(40)]
    path = write_jsonl(tmp_path / "chats.jsonl", records)
    plain, redacted = create_chat_task(path), create_chat_task(path, redact=True)
    for split in SPLITS:
        assert [d.id for d in plain.read_split(split)] == [d.id for d in redacted.read_split(split)]
    assert plain.skip_counts == redacted.skip_counts
    assert len({dialog.turns for dialog in redacted.chat_corpus.dialogs}) == 30
    with_duplicates = create_chat_task(path, redact=True, deduplicate=False).chat_corpus.dialogs
    assert (len(with_duplicates), len({dialog.turns for dialog in with_duplicates})) == (40, 30)


def test_converted_data_is_what_training_reads(tmp_path):
    path, out = write_chats(tmp_path / "chats.jsonl", range(20)), tmp_path / "out.jsonl"
    ray_dialog.convert_data(path, ["data.redact=true"], out=out)
    assert not ORIGINALS.search(out.read_bytes())
    assert read_splits(out) == read_splits(path, redact=True)


def test_a_conversation_id_is_redacted(tmp_path):
    path = tmp_path / "chats.csv"
    path.write_text("conversation_id,role,text\n+19776252661,user,Hi\n+19776252661,agent,Hello\n")
    task = create_chat_task(path, redact=True)
    task.allows_empty_splits = True
    assert re.search(r"\+1(?!9776252661)\d{10}", task.read_split("train")[0].id)


@pytest.mark.parametrize("redact", [False, True])
def test_inspect_counts_the_originals_and_shows_what_the_model_reads(tmp_path, redact):
    path = write_chats(tmp_path / "chats.jsonl", range(20))
    arguments = ["data", "inspect", str(path), "--show", "2", "model.name=lstm"]
    result = CliRunner().invoke(app, [*arguments, f"data.redact={redact}"])
    rows = re.findall(r"(email|phone|card|name)\W+(\d+)\W+(\d+)\W*\n", result.output)
    assert list(map(" ".join, rows)) == ["email 20 20", "phone 20 20", "card 0 0", "name 40 20"]
    assert ("Personal data replaced" if redact else "data.redact=true replaces") in result.output
    assert bool(ORIGINALS.search(result.stdout_bytes)) != redact


def test_errors_quote_no_data(tmp_path):
    messages = "Ann Quux, 977-625-2661", [{"role": "Ann Quux", "content": "Hi"}], [["Ann Quux"]]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": value} for value in messages])
    with pytest.raises(UserError, match=r"(?s)line 1.*line 2.*line 3") as plain_error:
        read_splits(path)
    with pytest.raises(UserError, match=r"(?s)line 1.*line 2.*line 3") as error:
        read_splits(path, redact=True)
    assert plain_error.match("Quux")
    assert not ORIGINALS.search(str(error.value).encode())


def test_a_task_without_redaction_refuses_the_setting():
    with pytest.raises(UserError, match=r"data.redact needs chat or SGD data, got data.task=demo"):
        ray_dialog.inspect_data("demo", ["data.redact=true"])


def test_a_run_stores_no_original_and_recognizes_its_dialogs_in_a_later_log(tmp_path):
    path, run = write_chats(tmp_path / "chats.jsonl", range(12)), tmp_path / "run"
    overrides = *make_chat_overrides(path), "data.redact=true", "algorithm.name=supervised"
    overrides += "data.max_dialogs=12", "train.epochs=1"
    result = train_tiny(run, *overrides)
    assert train_tiny(run, *overrides) == result
    assert not any(ORIGINALS.search(content) for content in read_files(run).values())

    suffix = make_user_message("Thanks"), make_assistant_message("Bye")
    later_path = write_chats(tmp_path / "later.jsonl", range(15, -1, -1), suffix)
    trained_count = len(read_splits(path)["train"])
    split_hashes = set()
    for redact in (True, False):
        scores = ray_dialog.evaluate(run, {"data.path": later_path, "data.redact": redact})
        assert (scores["trained_dialogs"], scores["dialogs"]) == (trained_count, 16 - trained_count)
        split_hashes.add(scores["split_sha256"])
    assert len(split_hashes) == 2
