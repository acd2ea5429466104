"""KRLM (Yu et al.), Algorithm 1. Lines 7 to 16 are the RL phase.

Every sampled token follows a gold prefix, so the k samples of a turn share their logits, and
each worker makes one forward pass. Per-token values are [N, k], over the N gold positions.
"""

from dataclasses import replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from ray_dialog.algorithms.base import Algorithm, AlgorithmContext
from ray_dialog.config import Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.errors import UserError
from ray_dialog.models.base import (
    EncoderOutput,
    Head,
    Policy,
    TokenScores,
    compute_log_probs,
    gather_token_values,
)
from ray_dialog.models.generation import sample_tokens
from ray_dialog.models.losses import (
    Loss,
    PartialMetric,
    compute_mean,
    compute_teacher_forced_metrics,
)
from ray_dialog.rewards.aligned_samples import ModelSampleScores
from ray_dialog.rewards.keyword_f1 import SampleScores, create_keyword_scorer
from ray_dialog.rewards.token_level import PhiOutputs, load_token_reward
from ray_dialog.rollouts.rollout import Rollout

_TerminalRewards = list[tuple[float, SampleScores | ModelSampleScores]]


class Krlm(Algorithm):
    """Supervised steps over κ of an epoch, then token-level PPO on the same batches."""

    uses_dropout = False  # with dropout, the ratio of eq. 5 would not be 1 at equal weights
    prefers_phi_start = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if self.settings.advantage != "return" and self.settings.samples < 2:
            raise UserError(
                f"algorithm.advantage={self.settings.advantage} compares samples, so "
                f"algorithm.samples must be 2 or more, got {self.settings.samples}. "
                "Raise it, or set algorithm.advantage=return."
            )
        self.token_reward = load_token_reward(self.settings.reward)
        self.phases = ("rl",) if self.settings.rl_only else ("lm", "rl")
        self.scores_with_phi = self.token_reward.needs_phi
        self.uses_kl = self.fine_tunes and self.settings.kl_weight > 0

    def get_round_length(self, epoch_batches: int) -> int:
        """Return κ of an epoch, rounded up."""
        return max(1, ceil(self.settings.kappa * epoch_batches - 1e-9))

    def sample_rollout(
        self, policy: Policy, batch: Batch, generator: torch.Generator, context: AlgorithmContext
    ) -> Rollout:
        """Sample k tokens at each gold position (eq. 3)."""
        settings = self.settings
        log_probs = self._compute_log_probs(policy, batch, policy.encode_batch(batch))
        tokens = sample_tokens(log_probs.exp(), settings.samples, generator, settings.top_p)
        if settings.rl_only:  # §6.1: the gold response is one more sample
            tokens = torch.cat([tokens, batch.gold.tokens[:, None]], 1)
        responses = replace(batch.gold, tokens=tokens)
        return Rollout.from_samples(batch, responses, gather_token_values(log_probs, tokens))

    def score_rollout(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> Rollout:
        """Compute rewards and advantages (lines 10 to 12)."""
        settings, tokens = self.settings, rollout.responses.tokens
        immediate, terminals, rewards = self._compute_rewards(phi, batch, tokens, context)
        if settings.advantage == "local":
            advantages = immediate + sum(w * scores.compute_effects() for w, scores in terminals)
        else:
            advantages = compute_discounted_returns(rewards, batch.gold, settings.gamma)
        if settings.advantage != "return":
            advantages = subtract_leave_one_out_mean(advantages)
        advantages = advantages * batch.get_token_weights(batch.gold)[:, None]

        sampled = slice(settings.samples)  # excludes the gold response that `rl_only` adds
        _, keyword_f1 = terminals[0]
        metrics = {
            "reward": compute_mean(rewards[:, sampled]),
            "sample_keyword_f1": 100 * compute_mean(keyword_f1.compute_scores()[:, sampled]),
            "sample_agreement": compute_mean((tokens[:, sampled] == tokens[:, :1]).all(1)),
        }
        if context.reward_model:
            metrics[MODEL_REWARD_METRIC] = compute_mean(
                terminals[-1][1].compute_scores()[:, sampled]
            )
        phi_states = phi.decoder_output if self.uses_kl else None
        return replace(rollout, advantages=advantages, phi_states=phi_states, metrics=metrics)

    def compute_rl_loss(
        self,
        policy: Policy,
        batch: Batch,
        encoder_output: EncoderOutput,
        rollout: Rollout,
        phi_head: Head | None,
    ) -> Loss:
        """Return `rl_weight` × the policy loss + `kl_weight` × KL to φ (line 15)."""
        settings, advantages = self.settings, rollout.masked_advantages
        log_probs = self._compute_log_probs(policy, batch, encoder_output)
        sample_log_probs = gather_token_values(log_probs, rollout.responses.tokens)
        ratio = (sample_log_probs - rollout.log_probs).exp()  # eq. 5
        if settings.objective == "ppo":
            policy_loss = compute_ppo_loss(ratio, advantages, settings.clip)
        else:
            policy_loss = -(advantages * sample_log_probs).mean()  # eq. 2
        loss = settings.rl_weight * policy_loss
        gold_scores = TokenScores.from_log_probs(log_probs.detach(), batch.gold.tokens)
        metrics = compute_teacher_forced_metrics(gold_scores, batch)
        metrics["policy_loss"] = compute_mean(policy_loss)
        metrics["clip_fraction"] = compute_mean((ratio - 1).abs() > settings.clip)
        metrics["ratio_error"] = PartialMetric((ratio.detach() - 1).abs().max().item(), max)
        if phi_head is not None and rollout.phi_states is not None:  # appendix A
            phi_log_probs = compute_log_probs(phi_head(rollout.phi_states), settings.temperature)
            kl = compute_kl_divergence(log_probs, phi_log_probs)
            loss = loss + settings.kl_weight * kl
            metrics["kl"] = compute_mean(kl)
        return Loss(loss, metrics)

    def compute_token_rewards(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> tuple[PackedResponses, Tensor]:
        """Return the first sample of each target, and its rewards."""
        tokens = rollout.responses.tokens
        *_, rewards = self._compute_rewards(phi, batch, tokens, context)
        return replace(rollout.responses, tokens=tokens[:, 0]), rewards[:, 0]

    def _compute_log_probs(
        self, policy: Policy, batch: Batch, encoder_output: EncoderOutput
    ) -> Tensor:
        logits = policy.response_decoder.compute_logits(batch, encoder_output, batch.gold)
        return compute_log_probs(logits, self.settings.temperature)

    def _compute_rewards(
        self, phi: PhiOutputs, batch: Batch, tokens: Tensor, context: AlgorithmContext
    ) -> tuple[Tensor, _TerminalRewards, Tensor]:
        """Return the per-token rewards, the (weight, terminal reward) pairs, and their sum."""
        task, vocabulary = context.task, context.spec.vocabulary
        immediate = self.token_reward(phi, tokens, self.settings.mu)  # eq. 6
        keyword_f1 = SampleScores(partial(create_keyword_scorer, task), vocabulary, batch, tokens)
        terminals: _TerminalRewards = [(self.settings.terminal_scale, keyword_f1)]  # §4.3
        if custom := self.reward_function:
            scores = SampleScores(lambda ref: partial(custom, task, ref), vocabulary, batch, tokens)
            terminals.append((1.0, scores))
        if model := context.reward_model:
            terminals.append((1.0, ModelSampleScores(model, vocabulary, batch, tokens)))
        rewards = immediate
        for weight, term in terminals:
            rewards = rewards.index_add(0, batch.gold.last_index, weight * term.compute_scores())
        return immediate, terminals, rewards


def compute_discounted_returns(rewards: Tensor, responses: PackedResponses, gamma: float) -> Tensor:
    """Return G_t for `rewards` [N, k], within each response."""
    ragged = responses.ragged_index
    position = torch.arange(ragged.shape[1], device=rewards.device)
    discounts = (gamma ** (position - position[:, None]).clamp(min=0)).triu()
    with torch.autocast(rewards.device.type, enabled=False):  # bf16 is for the models only
        return ragged.unpad_groups(discounts @ ragged.pad_groups(rewards))


def subtract_leave_one_out_mean(values: Tensor) -> Tensor:
    """Subtract from each of `values` [N, k] the mean of the other k − 1 in its row."""
    # Shift first, so that equal samples give exactly 0 and not rounding noise for Adam to scale.
    values = values - values[:, :1]
    return values - (values.sum(1, keepdim=True) - values) / (values.shape[1] - 1)


def compute_ppo_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return the negated clipped surrogate objective (eq. 4), with ε = `clip`."""
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()


def compute_kl_divergence(log_probs: Tensor, phi_log_probs: Tensor) -> Tensor:
    """Return the mean of KL(π ‖ φ) over N positions, from two [N, vocabulary] tensors."""
    return (log_probs.exp() * (log_probs - phi_log_probs)).sum(-1).mean()
