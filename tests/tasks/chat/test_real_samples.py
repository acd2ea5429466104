import json

import pytest

import ray_dialog
from ray_dialog import UserError
from tests.chats import create_chat_task, write_chats

AIRLINE_SAMPLE = "tau-airline/conversations.jsonl"


@pytest.mark.slow
def test_all_responses_and_calls_of_the_airline_sample_are_read(real_data):
    summary = ray_dialog.inspect_data(real_data / AIRLINE_SAMPLE, ["model.name=lstm"])
    assert [summary[key] for key in ("dialogs", "turns", "calls")] == [140, 2023, 1001]
    assert sum(summary["tools"].values()) == 1001


@pytest.mark.slow
def test_sgd_turn_with_a_service_call_becomes_two_turns(real_data):
    files = sorted((real_data / "sgd/train").glob("dialogues_*"))
    dialogs = [dialog for file in files for dialog in json.loads(file.read_text())]
    turns = [turn for dialog in dialogs for turn in dialog["turns"]]
    calls = [frame for turn in turns for frame in turn["frames"] if "service_call" in frame]
    summary = ray_dialog.inspect_data(real_data / "sgd", ["model.name=lstm"])
    assert (summary["dialogs"], summary["calls"]) == (256, len(calls))
    assert summary["turns"] == len(turns) // 2 + len(calls)
    dialog = create_chat_task(real_data / "sgd", task="sgd").read_split("train")[0]
    call_index = next(index for index, turn in enumerate(dialog.turns) if turn.calls)
    assert dialog.turns[call_index].response.startswith("[call] FindRestaurants(city: ")
    assert "restaurant_name: " in dialog.turns[call_index + 1].results[0].text


def test_sgd_task_rejects_a_chat_file(tmp_path):
    with pytest.raises(UserError, match="line 1: this is not an SGD dialog"):
        create_chat_task(write_chats(tmp_path / "a.json"), task="sgd").read_split("train")


@pytest.mark.hub
@pytest.mark.slow
def test_longest_airline_response_fits_gpt2(real_data):
    # The longest response is in a failed dialog, which has no row by default.
    overrides = ["model.name=distilbert/distilgpt2", "data.weight_by_reward=false"]
    tokens = ray_dialog.inspect_data(real_data / AIRLINE_SAMPLE, overrides)["tokens"]
    max_response_tokens = max(split["max_response_tokens"] for split in tokens["splits"].values())
    assert 512 < max_response_tokens < 1024 - tokens["window"]


@pytest.mark.hub
@pytest.mark.slow
def test_inspection_reports_characters_lost_by_t5_and_fits_the_system_prompt(real_data):
    tokens = ray_dialog.inspect_data(real_data / AIRLINE_SAMPLE, ["data.max_dialogs=5"])["tokens"]
    assert "\n" in tokens["lost_characters"]
    assert (tokens["window"], tokens["splits"]["train"]["cut_system_tokens"]) == (3072, 0)
