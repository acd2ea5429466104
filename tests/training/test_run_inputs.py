"""What a run reads and reports before its first step, and what a resume takes from the run."""

import pytest

from ray_dialog import TrainerCallback, UserError
from tests.chats import make_chat_overrides, make_records, make_user_message, write_jsonl
from tests.helpers import CrashAfter, CrashError, train_tiny

SHORT = "algorithm.name=supervised", "train.max_steps=2", "model.max_response_tokens=2"


def test_the_output_may_be_inside_the_data_directory(tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", make_records(20))
    overrides = *make_chat_overrides(tmp_path), *SHORT
    with pytest.raises(CrashError):
        train_tiny(tmp_path / "runs/a", *overrides, callback=CrashAfter(1))
    first, second = (train_tiny(tmp_path / name, *overrides) for name in ("runs/a", "b"))
    for key in ("data_sha256", "weights_sha256", "skipped"):
        assert first[key] == second[key]


def test_counts_are_logged_before_training_starts(tmp_path, caplog):
    class StopAtStart(TrainerCallback):
        def on_activity(self, activity):
            raise CrashError

    records = [*make_records(20), {"messages": [make_user_message("Hello?")]}]
    data = make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records))
    with pytest.raises(CrashError):
        train_tiny(tmp_path / "run", *data, *SHORT, "model.window=64", callback=StopAtStart())
    assert "Skipped or changed in" in caplog.text
    assert "In train, model.window=64 truncates" in caplog.text


def test_a_resume_takes_a_window_that_was_sized_to_the_data_from_the_run(tmp_path):
    records = [record | {"reward": 1} for record in make_records(20)]
    for record in records:
        record["messages"][0]["content"] = "rule " * 2100
    data = make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records))
    run, overrides = tmp_path / "run", (*data, *SHORT, "data.max_dialogs=1")
    result = train_tiny(run, *overrides)
    assert result["cuts"]["train"]["system_tokens"] == 0
    assert train_tiny(run, *overrides) == result
    with pytest.raises(UserError, match=r"model\.window was \d+ and is now 512"):
        train_tiny(run, *overrides, "model.window=512")
