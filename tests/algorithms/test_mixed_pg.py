from dataclasses import replace
from math import exp, log

import pytest
import torch

from ray_dialog.algorithms.mixed_pg import (
    compute_importance_weights,
    compute_leave_one_out_baseline,
    compute_shaped_returns,
)
from ray_dialog.encoding.collation import PackedResponses
from ray_dialog.models.base import compute_log_probs, gather_token_values
from ray_dialog.rollouts.rollout import Rollout
from tests.algorithms.constant_policy import ConstantPolicy
from tests.chats import make_chat_overrides, make_conversation, write_jsonl
from tests.helpers import ExperimentFixture, assert_close, compute_logits, make_dialog


def make_responses(*lengths):
    target_index = torch.arange(len(lengths))
    return PackedResponses(torch.zeros(sum(lengths)), torch.tensor(lengths), target_index)


def make_fixture(turns, *algorithm_overrides):
    overrides = (f"algorithm.{override}" for override in ("name=mixed_pg", *algorithm_overrides))
    return ExperimentFixture(*overrides, dialogs=[make_dialog(*turns)])


def make_rollout(fixture, *texts_by_target):
    """Return an unscored rollout with these samples for each target, and log-probabilities 0."""
    token_lists = [fixture.encode_response(text) for texts in texts_by_target for text in texts]
    target_index = [index for index, texts in enumerate(texts_by_target) for _ in texts]
    responses = PackedResponses.from_lists(token_lists, "cpu")
    responses = replace(responses, target_index=torch.tensor(target_index))
    return Rollout.from_samples(fixture.batch, responses, torch.zeros(len(responses.tokens)))


def test_the_last_token_gets_the_response_reward_and_the_others_their_bleu_gain():
    # The token rewards are 0.1, 0.3 and 1.
    assert compute_shaped_returns([0, 0.1, 0.4], 1.0) == pytest.approx([1.4, 1.3, 1.0])


def test_the_baseline_is_the_mean_of_the_other_responses_that_reach_the_position():
    returns = torch.tensor([1.0, 2, 3, 10, 20, 100, 7, 8, 9])
    responses = make_responses(3, 2, 1, 1, 1, 1)
    baselines = compute_leave_one_out_baseline(returns, responses, group_size=3)
    assert_close(baselines, [55, 20, 0, 50.5, 2, 5.5, 8.5, 8, 7.5])


def test_importance_weights_are_clipped_products_within_each_response():
    ratios = torch.tensor([4.0, 0.25, 1.5, 0.5])
    weights = compute_importance_weights(ratios.log(), make_responses(3, 1), bound=2)
    assert_close(weights, [2 * 1.5, 0.25 * 0.375, 1.5 * 1.5, 0.5 * 0.5])


def test_a_long_product_of_ratios_does_not_overflow():
    weights = compute_importance_weights(torch.full((500,), 5.0), make_responses(500), bound=2)
    assert weights.tolist() == [4] * 500


def test_returns_match_their_closed_form():
    fixture = make_fixture([("no", "api_call thai")], "samples=2", "lambda_a=0.3", "lambda_d=0.2")
    rollout = fixture.score_rollout(make_rollout(fixture, ["api_call thai", "no"]))
    # Φ is 0, 1/e and 1 along the gold response; r is a BLEU of 1 plus one correct argument.
    gold = [1 + 1.2, 1 - exp(-1) + 1.2, 1.2]
    missed = -0.3
    assert_close(rollout.target_values["gold_returns"], gold)
    assert_close(
        rollout.advantages,
        [gold[0] - missed, gold[1] - missed, gold[2], missed - gold[0], missed - gold[1]],
    )
    assert rollout.metrics == pytest.approx({"reward": (1.2 - 0.3) / 2, "sample_length": 2.5})


@pytest.mark.parametrize(
    ("overrides", "behavior_probabilities", "on_policy_weights", "off_policy_weights"),
    [
        ([], None, (1, 1), (1, 1)),
        (["sync_every=2"], None, (2, 0.5), (1, 1)),  # the ratios are 2.5, clipped to 2, and 0.5
        (["importance=clipped"], [1.0, 0.2], (1, 1), (0.5 * 0.625, 1.25 * 1.25)),
    ],
)
def test_the_loss_matches_its_closed_form(
    overrides, behavior_probabilities, on_policy_weights, off_policy_weights
):
    fixture = make_fixture([("no", "yes")], "samples=1", "lambda_e=0.3", *overrides)
    target_values = {"gold_returns": torch.tensor([2.0, 1.0])}
    if behavior_probabilities:
        target_values["behavior_log_probs"] = torch.tensor(behavior_probabilities).log()
    rollout = replace(
        make_rollout(fixture, ["no"]),
        log_probs=torch.tensor([0.1, 0.5]).log(),
        advantages=torch.tensor([-1.0, 3.0]),
        target_values=target_values,
    )
    loss = fixture.compute_rl_loss(rollout, ConstantPolicy(fixture, yes=0.5, no=0.25)).value
    on_policy = -(on_policy_weights[0] * -1 + on_policy_weights[1] * 3) * log(0.25) / 2
    off_policy = -(off_policy_weights[0] * 2 * log(0.5) + off_policy_weights[1] * log(0.25)) / 2
    assert loss.item() == pytest.approx(0.3 * on_policy + 0.7 * off_policy, abs=1e-6)


def test_duplicate_samples_share_a_forward_pass_and_each_contributes_its_gradient():
    fixture = make_fixture([("no", "yes"), ("yes", "yes no")], "samples=3", "lambda_e=1")
    rollout = make_rollout(fixture, ["yes", "no", "no"], ["no", "yes no", "yes"])
    samples = rollout.responses
    unique, _ = PackedResponses.concatenate_parts([fixture.batch.gold, samples]).deduplicate()
    assert unique.target_index.tolist() == [0, 1, 0, 1, 1]

    advantages = torch.linspace(-1, 2, len(samples.tokens))
    rollout = replace(rollout, advantages=advantages, target_values={"gold_returns": torch.ones(5)})
    loss = fixture.compute_rl_loss(rollout).value
    log_probs = compute_log_probs(compute_logits(fixture.policy, fixture.batch, samples))
    expected = -(advantages * gather_token_values(log_probs, samples.tokens)).sum() / (5 * 3)
    assert_close(fixture.compute_gradient(loss), fixture.compute_gradient(expected))


def test_with_reader_version_2_a_reward_scales_only_the_off_policy_returns(tmp_path):
    def create_rollout(reward):
        records = [{"messages": make_conversation(index), "reward": reward} for index in range(5)]
        overrides = make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records))
        fixture = ExperimentFixture(*overrides, "algorithm.name=mixed_pg", "data.reader_version=2")
        return fixture.score_rollout(fixture.sample_rollout())

    default, halved = create_rollout(None), create_rollout("0,5")
    assert_close(halved.target_values["gold_returns"], default.target_values["gold_returns"] / 2)
    assert_close(halved.advantages, default.advantages)
