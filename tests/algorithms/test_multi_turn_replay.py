"""Multi-turn policy gradient in replayed and custom environments."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import ray_dialog
from ray_dialog import UserError
from ray_dialog.dialogs import Scenario
from ray_dialog.workers.base import Snapshot
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer
from tests.helpers import (
    CrashAfter,
    CrashError,
    ExperimentFixture,
    assert_same_run,
    make_dialog,
    make_multiwoz_overrides,
    read_metrics,
    train_tiny,
)

OVERRIDES = "algorithm.name=multi_turn_pg", "algorithm.samples=2", "model.max_response_tokens=6"
LOGGED = make_dialog(("thai", "api_call a"), ("", "luigi", "x"), ("book", "api_call b"))
ENVIRONMENT_SOURCE = """
import random
import ray_dialog

class Brief(ray_dialog.ReplayEnvironment):
    def reset(self, dialog, seed):
        self.bonus = random.Random(seed).random()
        return super().reset(dialog, seed)

    def get_outcome(self):
        return self.bonus - sum(len(turn.response) for turn in self.turns) / 100
"""


@pytest.fixture
def custom_environment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{tmp_path.name}.py").write_text(ENVIRONMENT_SOURCE)
    return f"environment.name={tmp_path.name}:Brief"


def sample_episodes(fixture, dialogs):
    snapshot = Snapshot.from_weights(fixture.experiment.initial_weights)
    rollout = Sampler(fixture.config, 0).sample_episodes(snapshot, dialogs, seed=0)
    scenarios = [Scenario(dialog, None) for dialog in dialogs]
    return Scorer(fixture.config, 0).score_episodes(snapshot, scenarios, rollout), snapshot


def test_call_credits_match_a_worked_case_with_unequal_turn_counts():
    fixture = ExperimentFixture(*OVERRIDES, "algorithm.bleu_weight=0")
    wrong_then_correct = ("thai", "api_call c"), ("", "api_call a", "error"), ("", "luigi", "x")
    episodes = [LOGGED, replace(make_dialog(*wrong_then_correct, ("book", "no")), reward=0)]
    advantages, _, metrics = fixture.algorithm._score_group(
        Scenario(LOGGED, None), episodes, fixture.context
    )
    assert advantages == [1, -0.5, 0.5, -1, 0.5, 0, -0.5]
    assert [metrics[key] for key in ("outcome", "correct_calls", "wrong_calls")] == [0.5, 1.5, 0.5]


@pytest.mark.parametrize("kind", ["lstm", "llama"])
def test_the_learner_trains_on_the_sampled_turns_and_not_on_the_history(backbone, kind):
    fixture = ExperimentFixture(*OVERRIDES, f"model.name={backbone(kind)}", "model.window=256")
    first, *others = (dialog := fixture.dialogs[0]).turns
    dialog = replace(dialog, turns=(replace(first, is_target=False), *others))
    rollout, snapshot = sample_episodes(fixture, [dialog])
    assert [episode.turns[0] for episode in rollout.episodes] == [dialog.turns[0]] * 2
    assert len(rollout.responses.lengths) == sum(len(e.turns) - 1 for e in rollout.episodes)
    learner = fixture.create_learner(snapshot)
    report = learner.compute_episode_gradients(rollout, 0, fixture.rows[:2])
    assert learner.apply_update(1e-3, 100, [report])["ratio_error"] < 1e-4


def test_a_custom_outcome_is_every_turns_advantage_and_copies_share_a_seed(custom_environment):
    fixture = ExperimentFixture(*OVERRIDES, "algorithm.bleu_weight=0", custom_environment)
    rollout, _ = sample_episodes(fixture, fixture.dialogs[:1])
    first, second = rollout.episodes
    difference = sum(len(t.response) for t in second.turns) / 100
    difference -= sum(len(t.response) for t in first.turns) / 100
    assert difference
    expected = [difference] * len(first.turns) + [-difference] * len(second.turns)
    assert rollout.advantages[rollout.responses.last_index].tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.ray
def test_a_custom_environment_resumes_and_runs_on_ray_to_the_same_weights(
    tmp_path, custom_environment
):
    overrides = *OVERRIDES, custom_environment, "train.checkpoint_every=1", "train.epochs=1"
    expected = train_tiny(tmp_path / "local", *overrides)
    first = next(r for r in read_metrics(tmp_path / "local") if r["phase"] == "rl")
    with pytest.raises(CrashError):
        train_tiny(tmp_path / "run", *overrides, callback=CrashAfter(first["step"]))
    assert_same_run(
        tmp_path / "run", train_tiny(tmp_path / "run", *overrides), tmp_path / "local", expected
    )
    on_ray = train_tiny(tmp_path / "ray", *overrides, "cluster.mode=ray", "cluster.samplers=1")
    assert on_ray["weights_sha256"] == expected["weights_sha256"]
    identity = json.loads((tmp_path / "run/run.json").read_text())
    assert f"code of {tmp_path.name}:Brief" in str(identity)


@pytest.mark.slow
def test_a_supervised_run_gets_dialog_success_from_evaluate_and_can_be_compared(tmp_path):
    control, run = tmp_path / "control", tmp_path / "run"
    assert "dialog_success" not in train_tiny(control, "algorithm.name=supervised")["validation"]
    result = train_tiny(run, *OVERRIDES, "train.epochs=1")
    assert "select_by: dialog_success" in (run / "config.yaml").read_text()
    assert ray_dialog.evaluate(run)["dialog_success"] == result["validation"]["dialog_success"]
    assert "dialog_success" not in ray_dialog.compare([run, control])["groups"][1]["against_first"]
    expected = ray_dialog.evaluate(control, ["environment.name=replay"])["dialog_success"]
    group = ray_dialog.compare([run, control])["groups"][1]
    assert group["metrics"]["dialog_success"] == expected
    assert "dialog_success" in group["against_first"]
    assert "dialog success" in Path(ray_dialog.report(run)).read_text(encoding="utf-8")


def test_an_unsuitable_environment_is_refused(tmp_path, multiwoz_directory):
    with pytest.raises(UserError, match=r"must be a subclass of ray_dialog\.ReplayEnvironment"):
        train_tiny(tmp_path / "run", "environment.name=json:JSONDecoder")
    with pytest.raises(UserError, match="multiwoz has its own environment"):
        train_tiny(
            tmp_path / "run",
            *make_multiwoz_overrides(multiwoz_directory),
            "environment.name=replay",
        )
