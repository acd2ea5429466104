"""Logged rewards take effect in every algorithm."""

from dataclasses import replace

import pytest
import torch

import ray_dialog
from ray_dialog.algorithms import MultiTurnPg
from ray_dialog.config import load_settings
from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.rows import iter_dialog_ids
from ray_dialog.errors import UserError
from ray_dialog.search.data_cache import DataCache
from ray_dialog.storage.search_directory import SearchState, Trial, ValidationResult
from ray_dialog.training.best_model import Candidate, select_candidate
from tests.chats import make_chat_overrides, make_records, make_user_message, write_jsonl
from tests.helpers import ExperimentFixture, assert_close, make_dialog, train_tiny
from tests.request_logs import POLITE, make_complaints

FIRST = replace(make_dialog(("hi", "api_call thai"), ("no", "bye")), id="first")
SECOND = replace(make_dialog(("hi there", "hello")), id="second")
SHORT = "data.max_dialogs=null", "train.phi_epochs=5", "train.epochs=1", "train.lr=0.03"


def create_fixture(weight, *overrides):
    return ExperimentFixture(*overrides, dialogs=[replace(FIRST, weight=weight), SECOND])


def train_on_complaints(directory, records, *overrides, name="run"):
    path = write_jsonl(directory / "chats.jsonl", records)
    overrides = *make_chat_overrides(path), *SHORT, "train.batch_tokens=25", *overrides
    return train_tiny(directory / name, *overrides)


def test_a_dialog_of_weight_0_has_no_training_row():
    assert list(iter_dialog_ids(create_fixture(0).rows)) == ["second"]


@pytest.mark.parametrize(("rude_reward", "expected"), [(0, 8), (1, 1)])
def test_batches_shrink_only_if_dialogs_have_failed(rude_reward, expected, tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", make_complaints(90, 1, rude_reward))
    overrides = *make_chat_overrides(path), *SHORT, "train.batch_tokens=4000"
    plan = train_tiny(tmp_path / "run", *overrides, dry_run=True)
    assert plan["steps"]["main lm"] == pytest.approx(expected, rel=0.5)


def test_the_supervised_loss_weights_each_dialog():
    plain, weighted = create_fixture(1), create_fixture(0.25)
    first, second = (Batch.from_rows([row]) for row in plain.rows)
    first_sum, second_sum = (plain.compute_loss(b) * len(b.gold.tokens) for b in (first, second))
    expected = (0.25 * first_sum + second_sum) / len(plain.batch.gold.tokens)
    assert_close(weighted.compute_loss(weighted.batch), expected.detach())


@pytest.mark.parametrize("algorithm", ["krlm", "mixed_pg"])
def test_advantages_and_gold_returns_have_the_dialog_weight(algorithm):
    fixtures = (create_fixture(weight, f"algorithm.name={algorithm}") for weight in (1, 0.25))
    plain, weighted = (f.score_rollout(f.sample_rollout(), f.policy) for f in fixtures)
    responses = plain.responses
    is_first = responses.target_index[responses.response_index] < len(FIRST.turns)
    assert plain.advantages[is_first].any()
    assert_close(weighted.advantages[is_first], 0.25 * plain.advantages[is_first])
    assert_close(weighted.advantages[~is_first], plain.advantages[~is_first])
    for key, values in plain.target_values.items():
        assert_close(weighted.target_values[key], values * torch.tensor([0.25] * 5 + [1] * 2))


def test_gradient_clipping_keeps_the_dialog_weight():
    def compute_first_moment(weight):
        fixture = create_fixture(weight, "train.max_grad_norm=0.01")
        learner = fixture.create_learner()
        report = learner.compute_supervised_gradients(fixture.rows[:1], seed=0)
        assert learner.apply_update(0.1, report.token_count, [report])["grad_norm"] > 0.01
        return torch.cat([state["exp_avg"].flatten() for state in learner.optimizer.state.values()])

    assert_close(compute_first_moment(0.25), 0.25 * compute_first_moment(1), tolerance=1e-8)


@pytest.mark.parametrize(("rewards", "algorithm"), [((1, 0), "krlm"), ((4, 2), "mixed_pg")])
def test_the_response_of_the_successful_third_is_learned(rewards, algorithm, tmp_path):
    overrides = "algorithm.start=phi", f"algorithm.name={algorithm}"
    result = train_on_complaints(tmp_path, make_complaints(45, *rewards), *overrides)
    response = ray_dialog.load(tmp_path / "run").respond([make_user_message("Order 7 is late")])
    assert response["content"] == POLITE
    validation = result["validation"]
    assert validation["accuracy"] < validation["successful_accuracy"] == 100
    assert validation["cross_entropy"] > validation["successful_cross_entropy"]
    assert validation["successful_token_accuracy"] == 100


def test_no_episode_is_sampled_from_a_failed_dialog(tmp_path, monkeypatch):
    rewards, sample_episodes = set(), MultiTurnPg.sample_episodes

    def record_rewards(self, policy, dialogs, *arguments):
        rewards.update(dialog.reward for dialog in dialogs)
        return sample_episodes(self, policy, dialogs, *arguments)

    monkeypatch.setattr(MultiTurnPg, "sample_episodes", record_rewards)
    overrides = "algorithm.name=multi_turn_pg", "algorithm.start=backbone", "algorithm.samples=2"
    overrides += "model.max_response_tokens=3", "train.test=false", "data.held_out_share=0.3"
    result = train_on_complaints(tmp_path, make_records(12), *overrides)
    assert rewards == {2}
    assert "successful_dialog_success" in result["validation"]


def make_validation(score, successful_score, successful_loss):
    metrics = {"accuracy": score, "cross_entropy": 100 - score}
    metrics["successful_accuracy"] = successful_score
    return metrics | {"successful_cross_entropy": successful_loss}


def test_the_successful_dialogs_select_the_model_of_a_run_and_of_a_trial():
    validations = [make_validation(*values) for values in [(67, 0, 1), (33, 90, 2), (30, 90, 1)]]
    candidates = [Candidate(*item) for item in enumerate(validations)]
    assert select_candidate(create_fixture(1).experiment, candidates) == candidates[2]
    trial = Trial("1", 1, {}, 0, validations=[ValidationResult(1, 1, 1, v) for v in validations])
    assert (trial.get_best_metrics("accuracy"), trial.get_score("accuracy")) == (validations[2], 90)
    assert SearchState([trial]).resolve_metric("accuracy") == "successful_accuracy"


def test_with_only_failed_validation_dialogs_the_last_model_is_kept(tmp_path, caplog):
    records = [
        record | {"split": "train" if record["reward"] else "validation"}
        for record in make_complaints(9)
    ]
    result = train_on_complaints(tmp_path, records, "train.phi_epochs=1", "train.epochs=2")
    assert result["best_step"] == result["steps"]
    assert "All 6 validation dialogs have failed" in caplog.text
    settings = load_settings("demo", make_chat_overrides(tmp_path / "chats.jsonl"))
    with pytest.raises(UserError, match="All validation dialogs have failed"):
        DataCache().check_configs([settings])


def test_only_failed_training_dialogs_are_an_error(tmp_path):
    with pytest.raises(
        UserError, match=r"All \d+ training dialogs have failed, with a reward of 0"
    ):
        train_on_complaints(tmp_path, make_complaints(9, 0, 0))


def test_a_resume_detects_a_missing_rating_that_became_1(tmp_path):
    records, short = make_complaints(9, 5, None), ("algorithm.name=supervised", "train.max_steps=1")
    train_on_complaints(tmp_path, records, *short)
    with pytest.raises(UserError, match="run: the reward weighting changed"):
        train_on_complaints(tmp_path, make_complaints(9, 5, 1), *short)


def test_compare_separates_runs_by_their_use_of_rewards(tmp_path, caplog):
    variants = "data.reader_version=3", "data.weight_by_reward=false", "data.reader_version=2"
    results = [
        train_on_complaints(
            tmp_path, make_complaints(45), f"seed={n}", variant, "train.max_steps=3", name=str(n)
        )
        for n, variant in enumerate(variants)
    ]
    assert caplog.text.count("have a reward of 0.5 or less") == 1
    comparison = ray_dialog.compare([tmp_path / str(n) for n in range(3)])
    weighted, control, stored = comparison["groups"]
    assert comparison["metric"] == "successful_accuracy"
    assert weighted["metrics"]["successful_bleu"] == results[0]["validation"]["successful_bleu"]
    assert control["settings"] == {"data.weight_by_reward": False}
    assert "successful_bleu" in control["against_first"]
    assert stored["settings"] == {"data.reader_version": 2}
    assert "successful_bleu" not in stored["metrics"]

    other = write_jsonl(tmp_path / "other.jsonl", make_complaints(51)[45:])
    assert "successful_bleu" in ray_dialog.evaluate(tmp_path / "0", {"data.path": other})
