"""Runs with `algorithm.reward_model`: its effect, stored replies, resumes, keys and consent."""

import json
import shutil

import pytest
import torch

import ray_dialog
from benchmarks.chat_server import FaultInjector, HttpResponse, serve_chat
from ray_dialog import RunError, UserError
from ray_dialog.config import parse_overrides
from ray_dialog.distributed.resources import plan_pools
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.training.reward_samples import sample_token_rewards
from ray_dialog.workers.base import Snapshot
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer
from tests.backbones import save_classifier
from tests.chats import (
    make_assistant_message,
    make_chat_overrides,
    make_user_message,
    write_jsonl,
)
from tests.clusters import LONG_TIMEOUT_OVERRIDES
from tests.helpers import (
    CrashAfter,
    CrashError,
    ExperimentFixture,
    assert_same_run,
    read_files,
    read_metrics,
    train_tiny,
)
from tests.judges import (
    API_KEY,
    make_inconsistent_judge,
    make_judge_overrides,
    read_transcript,
    score_by_hash,
)
from tests.searches import write_search

SMALL = "data.max_dialogs=2", "model.max_response_tokens=3", "train.test=false"
MIXED_PG = *SMALL, "algorithm.name=mixed_pg", "train.batch_tokens=100", "train.max_steps=3"


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("RAY_DIALOG_JUDGE_API_KEY", API_KEY)
    with serve_chat(score_by_hash) as server:
        yield server


def sample_and_score(*overrides):
    """Return the fixture, and the scored rollout of its first dialog."""
    fixture = ExperimentFixture(*SMALL, "algorithm.start=backbone", *overrides)
    snapshot = Snapshot.from_weights(fixture.experiment.initial_weights)
    sampler, scorer = Sampler(fixture.config, gpus=0), Scorer(fixture.config, gpus=0)
    scenarios = list((fixture.experiment.scenarios or {}).values())[:1]
    if fixture.algorithm.samples_episodes:
        rollout = sampler.sample_episodes(snapshot, fixture.dialogs[:1], 0)
    else:
        rollout = sampler.sample_rollout(snapshot, fixture.rows[:1], 0)
    return fixture, scorer.score_episodes(snapshot, scenarios, rollout)


def score_length(words):
    return len(words) % 11 / 10


def reward_response_length(words, calls, reference):
    return -2 * score_length(words)


def reward_episode_length(episode, logged, goal):
    return -2 * score_length(episode.turns[-1].response)


@pytest.mark.parametrize(
    ("algorithm", "function"),
    [
        (["algorithm.advantage=leave_one_out"], "reward_function={}:reward_response_length"),
        (["algorithm.name=mixed_pg"], "reward_function={}:reward_response_length"),
        (["algorithm.name=multi_turn_pg"], "episode_reward={}:reward_episode_length"),
    ],
)
def test_a_judge_gives_the_advantages_of_an_equal_function(algorithm, function, judge):
    def respond(body):
        transcript = read_transcript(body)
        message = transcript.get("response") or transcript["messages"][-1]
        return f"{10 * score_length(message['content'] or ''):.0f}"

    judge.responder = respond
    overrides = *make_judge_overrides(judge.url), "algorithm.reward_model_weight=-2"
    _, actual = sample_and_score(*algorithm, *overrides)
    _, expected = sample_and_score(*algorithm, f"algorithm.{function.format(__name__)}")
    torch.testing.assert_close(actual.advantages, expected.advantages)
    assert actual.metrics["reward"] == pytest.approx(expected.metrics["reward"], abs=1e-5)
    assert actual.metrics["model_reward"] < 0


def test_a_judge_and_a_classifier_reach_only_scorers_and_only_a_classifier_takes_a_gpu(
    judge, tmp_path
):
    classifier = [f"algorithm.reward_model={save_classifier('bert', tmp_path)}"]
    for overrides, has_gpu in ((make_judge_overrides(judge.url), False), (classifier, True)):
        config = ExperimentFixture(*MIXED_PG, *overrides).config
        pools = plan_pools(config.settings, config.algorithm, config.threads, gpu_count=3)
        assert bool(pools[1].gpus) == has_gpu
        assert [p.name for p in pools if config.select_for_pool(p.name).reward_model] == ["scorer"]
    assert judge.bodies == []


@pytest.mark.parametrize(
    "scheme",
    [
        "file",
        "memory",
        pytest.param("ray", marks=pytest.mark.ray),
    ],
)
def test_a_resume_repeats_the_steps_of_an_inconsistent_judge(scheme, judge, tmp_path):
    """No checkpoint precedes the crash, so every step is repeated from its stored replies."""
    judge.responder, records = make_inconsistent_judge(), []
    out = f"memory://{tmp_path.name}" if scheme == "memory" else tmp_path
    overrides = *MIXED_PG, *make_judge_overrides(judge.url), "train.validate_every=9"
    cluster = "cluster.mode=ray", "cluster.samplers=1", *LONG_TIMEOUT_OVERRIDES

    class Recorder(CrashAfter):
        def on_step(self, record):
            records.append([record[key] for key in ("model_reward", "loss", "grad_norm")])
            super().on_step(record)

    with pytest.raises(CrashError):
        train_tiny(out, *overrides, *(cluster if scheme == "ray" else ()), callback=Recorder(2))
    assert judge.authorizations == {f"Bearer {API_KEY}"}
    judge.bodies.clear()
    with pytest.raises(CrashError):
        train_tiny(out, *overrides, callback=Recorder(2))
    assert records[2:] == records[:2]
    assert len(judge.bodies) == 1  # the test request at the start


@pytest.mark.slow
def test_a_failing_judge_stops_the_run_and_the_resume_has_the_fault_free_result(judge, tmp_path):
    overrides = *MIXED_PG, *make_judge_overrides(judge.url), "train.select_by=model_reward"
    expected = train_tiny(tmp_path / "expected", *overrides)
    request_limit = len(judge.bodies) * 3 // 2
    judge.responder = lambda body: (
        score_by_hash(body) if len(judge.bodies) < request_limit else HttpResponse(500, API_KEY)
    )
    with pytest.raises(RunError, match="HTTP 500"):
        train_tiny(tmp_path / "run", *overrides, "cluster.endpoint_retry_seconds=0")
    with serve_chat(FaultInjector(score_by_hash, 0.05, 0.02, 0.01)) as moved_judge:
        result = train_tiny(tmp_path / "run", *overrides, *make_judge_overrides(moved_judge.url))
    assert_same_run(tmp_path / "run", result, tmp_path / "expected", expected)
    assert 0 < result["validation"]["model_reward"] < 1
    assert not any(API_KEY.encode() in content for content in read_files(tmp_path).values())
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("run/replies/*")} == {0o600}


def test_a_wrong_key_is_reported_before_the_run_directory_exists(judge, tmp_path):
    judge.responder = lambda body: HttpResponse(401)
    with pytest.raises(RunError, match="RAY_DIALOG_JUDGE_API_KEY"):
        train_tiny(tmp_path / "run", *SMALL, *make_judge_overrides(judge.url))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("content", ['{"format": 1, "calls": {"1": [3]}}', '{"format": 1, "ca'])
def test_a_resume_refuses_another_rubric_and_names_damaged_replies(content, judge, tmp_path):
    overrides = *MIXED_PG, *make_judge_overrides(judge.url)
    with pytest.raises(CrashError):
        train_tiny(tmp_path, *overrides, callback=CrashAfter(1))
    with pytest.raises(UserError, match="judge_rubric was"):
        train_tiny(tmp_path, *overrides, "algorithm.judge_rubric=Reward long answers.")
    (tmp_path / "replies/step-000000001.json").write_text(content)
    with pytest.raises(UserError, match=r"step-000000001\.json is damaged"):
        train_tiny(tmp_path, *overrides)


def test_a_classifier_may_move_but_not_change_on_resume(tmp_path):
    name = save_classifier("bert", tmp_path / "classifier")
    overrides = *SMALL, "train.max_steps=3"
    train_tiny(tmp_path / "run", *overrides, f"algorithm.reward_model={name}")
    assert read_metrics(tmp_path / "run")[-1]["model_reward"] != 0
    assert not (tmp_path / "run/replies").exists()
    moved = shutil.move(name, tmp_path / "moved")
    train_tiny(tmp_path / "run", *overrides, f"algorithm.reward_model={moved}")
    save_classifier("bert", moved, seed=1)
    with pytest.raises(UserError, match="the reward model changed"):
        train_tiny(tmp_path / "run", *overrides, f"algorithm.reward_model={moved}")


@pytest.mark.slow
def test_an_endpoint_that_only_a_file_names_is_not_contacted(judge, tmp_path, monkeypatch):
    overrides = make_judge_overrides(f"{judge.url}/")
    train_tiny(tmp_path / "run", *MIXED_PG, *overrides)
    judge.bodies.clear()
    ray_dialog.evaluate(tmp_path / "run")
    assert sample_token_rewards(RunDirectory(tmp_path / "run"))
    settings = parse_overrides([*MIXED_PG, *overrides])
    space = {"algorithm.reward_model": {"grid": [None, settings.pop("algorithm.reward_model")]}}
    for command, file in (
        (ray_dialog.train, tmp_path / "run/config.yaml"),
        (ray_dialog.tune, write_search(tmp_path, space, settings)),
    ):
        monkeypatch.setenv("RAY_DIALOG_ENDPOINTS", f"{judge.url}0")
        with pytest.raises(
            UserError, match=f"Only a file names algorithm.reward_model={judge.url}"
        ):
            command(file, out=tmp_path / "copy")
        monkeypatch.setenv("RAY_DIALOG_ENDPOINTS", f"{judge.url}0, {judge.url}")
        command(file, out=tmp_path / "copy", dry_run=True)
    assert judge.bodies == []


@pytest.mark.slow
def test_without_logged_calls_the_reward_model_selects_the_best_model(judge, tmp_path):
    records = (
        {"messages": [make_user_message(f"Hi {n}"), make_assistant_message("Hello")]}
        for n in range(20)
    )
    data = make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records))
    overrides = *SMALL, *data, "algorithm.name=multi_turn_pg", "train.test=true"
    with pytest.raises(UserError, match="no training dialog has a call"):
        train_tiny(tmp_path / "run", *overrides)
    with pytest.raises(UserError, match=r"model_reward needs algorithm\.reward_model"):
        train_tiny(tmp_path / "run", *overrides, "train.select_by=model_reward")
    overrides += make_judge_overrides(judge.url)
    judge.responder = make_inconsistent_judge()
    result = train_tiny(tmp_path / "run", *overrides)
    scores = [r["validation"]["model_reward"] for r in read_metrics(tmp_path / "run")]
    assert result["validation"]["model_reward"] == max(scores) > min(scores)
    assert result["test"]["model_reward"] > 0
    assert train_tiny(tmp_path / "run", *overrides) == result
    identity = json.loads((tmp_path / "run/run.json").read_text())
    assert identity["settings"]["train"]["select_by"] == "model_reward"
    assert ray_dialog.compare([tmp_path / "run", tmp_path / "run"])["groups"]
