"""Mixed on-policy and off-policy policy gradient (Zhou et al.), eq. 1 to 4, with γ = 1."""

from collections.abc import Sequence
from dataclasses import replace
from math import log

import torch
from torch import Tensor

from ray_dialog.algorithms.base import Algorithm, AlgorithmContext
from ray_dialog.config import Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.models.base import (
    EncoderOutput,
    Head,
    Policy,
    TokenScores,
    gather_token_values,
)
from ray_dialog.models.generation import generate_responses
from ray_dialog.models.losses import Loss, compute_mean, compute_teacher_forced_metrics
from ray_dialog.rewards.bleu import PrefixBleu
from ray_dialog.rewards.token_level import PhiOutputs
from ray_dialog.rewards.tool_calls import compute_call_reward
from ray_dialog.rollouts.rollout import Rollout


class MixedPg(Algorithm):
    """Policy gradient on sampled responses, mixed with policy gradient on the gold ones."""

    phases = ("rl",)
    uses_dropout = True  # the off-policy term is this algorithm's supervised learning

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Clipped importance weights take φ as the behavior policy q.
        self.scores_with_phi = self.prefers_phi_start = self.settings.importance == "clipped"

    def get_round_length(self, epoch_batches: int) -> int:
        """Return `algorithm.sync_every`."""
        return self.settings.sync_every

    def sample_rollout(
        self, policy: Policy, batch: Batch, generator: torch.Generator, context: AlgorithmContext
    ) -> Rollout:
        """Sample k responses for each target (line 4 of Algorithm 1)."""
        max_tokens = torch.tensor(context.spec.response_limit)
        if context.task.lossless_text:
            # Cap samples at 2 × gold length + 16 tokens; `response_limit` is corpus-wide.
            max_tokens = (2 * batch.gold.lengths + 16).clamp(max=context.spec.response_limit)
        decoder, encoder_output = policy.response_decoder, policy.encode_batch(batch)
        responses, log_probs = generate_responses(
            decoder, batch, encoder_output, max_tokens, self.settings.samples, generator
        )
        return Rollout.from_samples(batch, responses, log_probs)

    def score_rollout(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> Rollout:
        """Compute Q − b for the sampled tokens, and Q and log q for the gold ones (line 5)."""
        responses, gold, bleus = rollout.responses, batch.gold, _create_bleu_scorers(batch)
        returns, rewards = self._compute_returns(responses, batch, bleus, context)
        metrics = {
            "reward": sum(rewards) / len(rewards),
            "sample_length": compute_mean(responses.lengths),
        }
        if model := context.reward_model:  # not for the gold: a negative return has no minimum loss
            references = (batch.references[index] for index in responses.target_index.tolist())
            texts = map(context.spec.vocabulary.decode, responses.split_values(responses.tokens))
            scores = returns.new_tensor(
                model.score_responses([*zip(references, texts, strict=True)])
            )
            returns = returns + scores[responses.response_index]
            metrics[MODEL_REWARD_METRIC] = compute_mean(scores)
            metrics["reward"] += metrics[MODEL_REWARD_METRIC]
        gold_returns, _ = self._compute_returns(gold, batch, bleus, context)
        if not context.task.settings.has_reward_scale:  # a negative factor would unbound the loss
            logged = gold_returns.new_tensor([reference.reward for reference in batch.references])
            gold_returns = gold_returns * logged.clamp(min=0)[gold.response_index]
        target_values = {"gold_returns": gold_returns * batch.get_token_weights(gold)}
        if self.settings.importance == "clipped":
            target_values["behavior_log_probs"] = gather_token_values(phi.log_probs, gold.tokens)
        # With one sample per target, the baseline is the mean over the batch's other targets.
        group_size = self.settings.samples if self.settings.samples > 1 else len(rewards)
        advantages = returns - compute_leave_one_out_baseline(returns, responses, group_size)
        advantages = advantages * batch.get_token_weights(responses)  # BLEU imitates the gold too
        return replace(rollout, advantages=advantages, target_values=target_values, metrics=metrics)

    def compute_rl_loss(
        self,
        policy: Policy,
        batch: Batch,
        encoder_output: EncoderOutput,
        rollout: Rollout,
        phi_head: Head | None,
    ) -> Loss:
        """Mix both terms by λe (lines 6 and 7). Each is a sum divided by the gold token count."""
        settings, gold_count = self.settings, len(batch.gold.tokens)
        # Many samples equal the gold response or each other, and are decoded only once.
        responses = PackedResponses.concatenate_parts([batch.gold, rollout.responses])
        unique, inverse = responses.deduplicate()
        scores = policy.response_decoder.score_responses(batch, encoder_output, unique)
        token_log_probs = scores.log_probs.index_select(0, inverse)
        gold, sampled = token_log_probs[:gold_count], token_log_probs[gold_count:]

        advantages, bound = rollout.masked_advantages, settings.importance_clip
        if settings.sync_every > 1:  # the samples come from an older snapshot
            log_ratio = sampled.detach() - rollout.log_probs
            advantages = advantages * compute_clipped_ratio(log_ratio, bound)
        on_policy = -(advantages * sampled).sum() / (gold_count * settings.samples)  # eq. 2

        returns = rollout.target_values["gold_returns"]
        if settings.importance == "clipped":
            log_ratio = gold.detach() - rollout.target_values["behavior_log_probs"]
            returns = returns * compute_importance_weights(log_ratio, batch.gold, bound)
        off_policy = -(returns * gold).sum() / gold_count  # eq. 3

        metrics = compute_teacher_forced_metrics(
            TokenScores(gold, scores.is_argmax[:gold_count]), batch
        )
        metrics["on_policy_loss"] = compute_mean(on_policy)
        metrics["off_policy_loss"] = compute_mean(off_policy)
        return Loss((1 - settings.lambda_e) * off_policy + settings.lambda_e * on_policy, metrics)

    def compute_token_rewards(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> tuple[PackedResponses, Tensor]:
        """Return all samples, and their shaped rewards: the differences of consecutive returns."""
        responses = rollout.responses
        returns, _ = self._compute_returns(responses, batch, _create_bleu_scorers(batch), context)
        return responses, returns - returns.roll(-1).index_fill(0, responses.last_index, 0)

    def _compute_returns(
        self,
        responses: PackedResponses,
        batch: Batch,
        bleus: Sequence[PrefixBleu],
        context: AlgorithmContext,
    ) -> tuple[Tensor, list[float]]:
        """Return Q at each token, and r(z, D) for each response."""
        task, vocabulary = context.task, context.spec.vocabulary
        returns: list[float] = []
        rewards = []
        targets = responses.target_index.tolist()
        for tokens, target in zip(responses.split_values(responses.tokens), targets, strict=True):
            potentials = bleus[target](tokens[:-1] if tokens[-1] in vocabulary.end_ids else tokens)
            text, reference = vocabulary.decode(tokens), batch.references[target]
            calls = task.parse_calls(text)
            reward = potentials[-1] + compute_call_reward(calls, reference, self.settings)
            if self.reward_function:
                reward += self.reward_function(task, reference, text)
            returns += compute_shaped_returns(potentials[: len(tokens)], reward)  # eq. 1
            rewards.append(reward)
        return torch.tensor(returns, device=responses.tokens.device), rewards


def _create_bleu_scorers(batch: Batch) -> list[PrefixBleu]:
    return [PrefixBleu(gold[:-1]) for gold in batch.gold.split_values(batch.gold.tokens)]


def compute_shaped_returns(potentials: Sequence[float], reward: float) -> list[float]:
    """Return Q at tokens 1 to T, from `potentials` Φ(z_0) to Φ(z_T−1).

    The reward of token t < T is Φ(z_t) − Φ(z_t−1), and that of token T is `reward`, r(z, D).
    """
    return [potentials[-1] - potential + reward for potential in potentials]


def compute_leave_one_out_baseline(
    returns: Tensor, responses: PackedResponses, group_size: int
) -> Tensor:
    """Return, at each token, the mean return of the group's other responses at that position.

    A group is `group_size` consecutive responses. The mean is 0 if no other one is that long.
    """
    ragged = responses.ragged_index
    values = ragged.pad_groups(returns).unflatten(0, (-1, group_size))
    is_present = ragged.pad_groups(torch.ones_like(returns)).unflatten(0, (-1, group_size))
    other_count = (is_present.sum(1, keepdim=True) - is_present).clamp(min=1)
    baselines = (values.sum(1, keepdim=True) - values) / other_count
    return ragged.unpad_groups(baselines.flatten(0, 1))


def compute_clipped_ratio(log_ratio: Tensor, bound: float) -> Tensor:
    """Return min(exp(`log_ratio`), `bound`) without overflow."""
    return log_ratio.clamp(max=log(bound)).exp()


def compute_importance_weights(
    log_ratio: Tensor, responses: PackedResponses, bound: float
) -> Tensor:
    """Return eq. 3's π/q times eq. 4's product of π/q from each token on, each clipped."""
    ragged = responses.ragged_index
    log_product = ragged.unpad_groups(ragged.pad_groups(log_ratio).flip(1).cumsum(1).flip(1))
    return compute_clipped_ratio(log_ratio, bound) * compute_clipped_ratio(log_product, bound)
