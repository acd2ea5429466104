"""Episodes with a simulated user: at a scripted endpoint, at our own server, and local."""

import json
from itertools import count

import pytest

import ray_dialog
from benchmarks.chat_server import HttpResponse, serve_chat
from ray_dialog import RunError, SimulatorEnvironment, UserError
from ray_dialog.config import load_settings
from ray_dialog.endpoints.replies import ReplyLog
from ray_dialog.environments.base import Action
from ray_dialog.rollouts import local_user
from ray_dialog.rollouts.environment_loading import load_environment_factory
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.training.reward_samples import sample_token_rewards
from tests.chats import create_chat_task, write_chats
from tests.helpers import CrashAfter, CrashError, read_files, read_metrics, train_tiny
from tests.judges import API_KEY, read_transcript

MULTI_TURN = (
    *("algorithm.name=multi_turn_pg", "algorithm.start=backbone", "algorithm.samples=2"),
    *("data.max_dialogs=2", "model.max_response_tokens=3", "environment.max_simulated_turns=2"),
)


class ToolSimulator(SimulatorEnvironment):
    def get_tools(self):
        def find(id, days):
            return "in transit"

        return [find]


def make_simulator_overrides(url):
    return (
        "environment.name=simulator",
        f"environment.simulator={url}",
        "environment.simulator_model=user",
    )


@pytest.fixture
def run_episode(tmp_path):
    """Return a function from the policy's responses and overrides to the last observation."""
    task = create_chat_task(write_chats(tmp_path / "chats.jsonl"))
    dialog = task.read_split("train")[0]

    def run(responses, *overrides):
        host = load_environment_factory(load_settings(None, overrides), task).create_host()
        host.start_reset(dialog, 7)
        for response in responses:
            assert not host.wait_for_observation().done
            host.start_step(Action("response", response or dialog.turns[0].response))
        observation = host.wait_for_observation()
        host.close()
        return dialog, observation

    return run


def test_the_user_reads_the_goal_and_the_agents_words_and_ends_the_episode(run_episode):
    replies = iter(["", "It's\nthe first", "Thanks. [END]"])
    with serve_chat(lambda body: next(replies)) as server:
        responses = "Which <b>one</b>?", None, "Soon."
        logged, (episode, done) = run_episode(responses, *make_simulator_overrides(server.url))
    assert (done, episode.reward) == (True, 1)
    assert [turn.user for turn in episode.turns] == [logged.turns[0].user, "It's\nthe first", ""]
    assert episode.turns[2].results == logged.turns[1].results
    assert [body["seed"] for body in server.bodies] == [7, 8, 7]
    transcript = read_transcript(server.bodies[-1])
    assert transcript["logged_conversation"][-2] == {"role": "user", "content": "Thanks"}
    assert transcript["conversation"][1] == {"role": "assistant", "content": responses[0]}
    assert not any(text in json.dumps(server.bodies) for text in ("days", "late", "parcels", "<b>"))


def test_a_subclass_has_its_own_tools_and_a_limit_on_user_turns(run_episode):
    with serve_chat(lambda body: "More") as server:
        overrides = (
            *make_simulator_overrides(server.url),
            f"environment.name={__name__}:ToolSimulator",
        )
        _, (episode, done) = run_episode([None, *["Yes"] * 5], *overrides)
    assert done
    assert episode.turns[1].results[0].text == "in transit"
    assert [turn.user for turn in episode.turns[2:]] == ["More"] * 4


@pytest.mark.parametrize(("reply", "expected"), [("", "3 empty"), (HttpResponse(400), "HTTP 400")])
def test_a_failing_user_stops_the_run(reply, expected, run_episode):
    with serve_chat(lambda body: reply) as server, pytest.raises(RunError, match=expected):
        run_episode(["Yes"], *make_simulator_overrides(server.url))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["environment.name=simulator"], "needs environment.simulator"),
        (["environment.simulator=name"], "set environment.name=simulator"),
        (make_simulator_overrides("http://127.0.0.1/v1")[:2], "simulator_model must be set"),
        (make_simulator_overrides("http://key@127.0.0.1/v1"), "RAY_DIALOG_SIMULATOR_API_KEY"),
        ([f"environment.name={__name__}:ToolSimulator"], "environment.simulator is set"),
    ],
)
def test_invalid_simulator_settings_are_rejected(overrides, expected):
    with pytest.raises(UserError, match=expected):
        load_environment_factory(load_settings(None, overrides), None)


@pytest.mark.slow
def test_a_resume_reads_stored_user_turns_and_a_foreign_run_needs_consent(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_DIALOG_SIMULATOR_API_KEY", API_KEY)
    numbers, run = count(), tmp_path / "run"
    with serve_chat(lambda body: f"a table for {next(numbers)}") as server:
        overrides = *MULTI_TURN, *make_simulator_overrides(server.url), "algorithm.shards=2"
        overrides += "train.epochs=1", "train.batch_tokens=4000"
        with pytest.raises(CrashError):
            train_tiny(run, *overrides, callback=CrashAfter(1))
        expected = read_metrics(run)
        for path in run.glob("checkpoints/*"):
            path.unlink()
        assert "validation" in expected[-1]
        server.bodies.clear()
        train_tiny(run, *overrides)
        for record, expected_record in zip(read_metrics(run), expected, strict=True):
            assert all(record.get(k) == expected_record.get(k) for k in ("loss", "validation"))
        assert len(server.bodies) == 1 + 2 * 2  # the test request, and the test split's episodes
        assert not any(API_KEY.encode() in content for content in read_files(run).values())
        assert server.authorizations == {f"Bearer {API_KEY}"}
        assert "dialog_success" in ray_dialog.evaluate(run)

        server.bodies.clear()
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other user"))
        with pytest.raises(UserError, match="--trust"):
            ray_dialog.evaluate(run)
        with pytest.raises(UserError, match=r"Only a file names environment\.simulator"):
            ray_dialog.evaluate(run / "config.yaml")
        with pytest.raises(UserError, match="a report doesn't run"):
            sample_token_rewards(RunDirectory(run), trust=True)
        assert server.bodies == []
        assert "dialog_success" in ray_dialog.evaluate(
            run, [f"environment.simulator={server.url}/"]
        )


@pytest.mark.slow
def test_a_local_user_is_seeded_and_trains_reproducibly(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(local_user, "MAX_REPLY_TOKENS", 4)
    overrides = "environment.name=simulator", f"environment.simulator={backbone('llama')}"
    user = load_environment_factory(load_settings(None, overrides), None).simulated_user
    messages = [{"role": "user", "content": "hi"}]
    first, second, third = (user.generate_reply(messages, seed, ReplyLog()) for seed in (0, 0, 1))
    assert first == second != third
    with pytest.raises(RunError, match="exceeds"):
        user.generate_reply(messages * 1000, 0, ReplyLog())
    overrides += *MULTI_TURN, "train.max_steps=1", "train.test=false", "data.max_dialogs=1"
    results = [train_tiny(tmp_path / name, *overrides)["weights_sha256"] for name in "ab"]
    assert results[0] == results[1]
    with pytest.raises(UserError, match="no chat template"):
        train_tiny(tmp_path / "c", *overrides, f"environment.simulator={backbone('gpt2')}")
