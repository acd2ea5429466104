"""Our own server as the judge and as the simulated user of another run."""

import pytest

import ray_dialog
from tests.chats import (
    make_assistant_message,
    make_chat_overrides,
    make_user_message,
    write_jsonl,
)
from tests.helpers import read_metrics, train_tiny
from tests.judges import API_KEY, make_judge_overrides
from tests.serving.servers import serve_agent


@pytest.mark.slow
def test_a_served_run_is_a_judge_and_a_simulated_user(tmp_path, monkeypatch):
    records = (
        {"messages": [make_user_message(f"Grade {n}"), make_assistant_message("Score: 7")]}
        for n in range(20)
    )
    data = make_chat_overrides(write_jsonl(tmp_path / "grades.jsonl", records))
    schedule = "train.epochs=20", "train.validate_every=20", "train.lr=0.05", "model.window=2048"
    train_tiny(tmp_path / "served", *data, "algorithm.name=supervised", *schedule)
    for role in ("JUDGE", "SIMULATOR"):
        monkeypatch.setenv(f"RAY_DIALOG_{role}_API_KEY", API_KEY)
    with serve_agent(ray_dialog.load(tmp_path / "served"), API_KEY) as connection:
        url = f"http://127.0.0.1:{connection.port}/v1"
        train_tiny(
            tmp_path / "run",
            *make_judge_overrides(url),
            *("environment.name=simulator", f"environment.simulator={url}"),
            *("environment.simulator_model=user", "environment.max_simulated_turns=1"),
            *("algorithm.name=multi_turn_pg", "algorithm.start=backbone", "algorithm.samples=2"),
            *("data.max_dialogs=1", "model.max_response_tokens=3"),
            *("train.epochs=1", "train.test=false"),
        )
    (record,) = read_metrics(tmp_path / "run")
    assert (record["model_reward"], record["episode_turns"]) == (0.7, 4)
