"""Multi-turn policy gradient: whole episodes on the policy's own history, rewarded by outcome.

Each update adds a clipped on-policy term, on k episodes of each dialog, to the supervised loss of
the logged dialogs. With the default environment, users and tools are replayed from the log.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from statistics import fmean

import torch

from ray_dialog.algorithms.base import Algorithm, AlgorithmContext
from ray_dialog.algorithms.krlm import compute_kl_divergence, compute_ppo_loss
from ray_dialog.config import Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.dialogs import Dialog, Scenario
from ray_dialog.encoding.batching import split_evenly
from ray_dialog.encoding.collation import Batch
from ray_dialog.errors import UserError
from ray_dialog.models.base import EncoderOutput, Head, Policy, compute_log_probs
from ray_dialog.models.losses import Loss, LossMetrics, Metrics, PartialMetric, compute_mean
from ray_dialog.rewards.bleu import PrefixBleu
from ray_dialog.rewards.episodes import (
    AlignedTurn,
    align_turns,
    compute_call_credits,
    compute_episode_advantages,
    compute_turn_credits,
    subtract_other_episodes,
)
from ray_dialog.rewards.token_level import PhiOutputs
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.rollouts.runner import DialogRunner
from ray_dialog.tasks.base import Task
from ray_dialog.tasks.call_outcome import classify_calls


class MultiTurnPg(Algorithm):
    """PPO on sampled states and responses, with credit for each turn's effect on the outcome."""

    samples_episodes = True
    prefers_phi_start = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key, actual, is_valid, expected in (
            ("algorithm.samples", self.settings.samples, self.settings.samples > 1, "2 or more"),
            ("model.context", settings.model.context, settings.model.context == "dialog", "dialog"),
            (
                "data.protocol",
                settings.data.protocol,
                settings.data.protocol == "end_to_end",
                "end_to_end",
            ),
        ):
            if not is_valid:
                raise UserError(f"multi_turn_pg needs {key} to be {expected}, got {actual}.")
        self._batch_tokens = settings.train.batch_tokens
        self.uses_kl = self.fine_tunes and self.settings.kl_weight > 0

    def get_round_length(self, epoch_batches: int) -> int:
        """Return `algorithm.sync_every`."""
        return self.settings.sync_every

    def sample_episodes(
        self,
        policy: Policy,
        dialogs: Sequence[Dialog],
        generator: torch.Generator,
        context: AlgorithmContext,
    ) -> Rollout:
        """Sample k consecutive episodes of each dialog, at temperature 1."""
        copies = [dialog for dialog in dialogs for _ in range(self.settings.samples)]
        runner = DialogRunner(
            policy, context.spec, context.task, self._batch_tokens, context.environments
        )
        return runner.sample_episodes(copies, generator)

    def score_rollout(
        self, phi: PhiOutputs, batch: Batch, rollout: Rollout, context: AlgorithmContext
    ) -> Rollout:
        """Give each state and response its turn's advantage, at all of its tokens."""
        episodes, model = rollout.episodes, context.reward_model
        model_rewards = model.score_dialogs(episodes) if model else []
        parts = split_evenly(len(episodes), len(rollout.scenarios))
        groups = [
            self._score_group(scenario, episodes[part], context, model_rewards[part])
            for scenario, part in zip(rollout.scenarios, parts, strict=True)
        ]
        response_advantages, state_advantages, metrics = zip(*groups, strict=True)

        def assign_advantages(part: Rollout, by_group: Sequence[list[float]]) -> Rollout:
            by_turn = part.log_probs.new_tensor(list(chain.from_iterable(by_group)))
            return replace(part, advantages=by_turn[part.responses.response_index])

        return replace(
            assign_advantages(rollout, response_advantages),
            states=rollout.states and assign_advantages(rollout.states, state_advantages),
            phi_states=phi.decoder_output if self.uses_kl else None,
            metrics={key: fmean(values[key] for values in metrics) for key in metrics[0]}
            | {"episode_turns": len(batch.references)}
            | ({MODEL_REWARD_METRIC: fmean(model_rewards)} if model else {}),
        )

    def _score_group(
        self,
        scenario: Scenario,
        episodes: Sequence[Dialog],
        context: AlgorithmContext,
        model_rewards: Sequence[float] = (),
    ) -> tuple[list[float], list[float], Metrics]:
        """Return the advantages of the responses and states of k episodes, in order, and metrics.

        An advantage is the sum of three parts, each relative to the other episodes: the turn's own
        reward, its credit for the outcome, and the rewards that belong to no single turn.
        """
        task, outcome_weight = context.task, self.settings.outcome_weight
        aligned = [align_turns(scenario.dialog, episode) for episode in episodes]
        terms = [compute_response_terms(scenario, turns, task) for turns in aligned]
        turn_rewards = [
            {t.position: self._weigh_terms(t, values, task) for t, values in zip(*p, strict=True)}
            for p in zip(aligned, terms, strict=True)
        ]
        episode_rewards = [
            reward + (self.episode_reward(episode, scenario) if self.episode_reward else 0.0)
            for episode, reward in zip(episodes, model_rewards or repeat(0.0), strict=False)
        ]
        outcomes, *credits = _assign_outcomes(scenario, episodes, aligned, context)

        response_advantages, state_advantages = [], []
        for shared, *by_turn in zip(
            compute_episode_advantages(episode_rewards),
            subtract_other_episodes(turn_rewards),
            *credits,
            strict=True,
        ):
            for own, response_credit, state_credit in zip(*by_turn, strict=True):
                response_advantages.append(own + outcome_weight * response_credit + shared)
                state_advantages.append(outcome_weight * state_credit + shared)

        all_terms = list(chain.from_iterable(terms))
        totals = {name: sum(values[name] for values in all_terms) for name in all_terms[0]}
        turn_reward = fmean(sum(rewards.values()) for rewards in turn_rewards)
        metrics = {
            "reward": outcome_weight * fmean(outcomes) + turn_reward + fmean(episode_rewards),
            "outcome": fmean(outcomes),
            "sample_bleu": 100 * totals.pop("sample_bleu") / len(all_terms),
        } | {name: total / len(episodes) for name, total in totals.items()}
        return response_advantages, state_advantages, metrics

    def _weigh_terms(self, aligned: AlignedTurn, terms: Metrics, task: Task) -> float:
        """Return the reward of one response, apart from its effect on the outcome."""
        settings, custom = self.settings, self.reward_function
        return (
            settings.bleu_weight * terms["sample_bleu"]
            - settings.unrequested_penalty * terms.get("unrequested_slots", 0)
            - settings.unbooked_penalty * terms.get("unbooked_references", 0)
            + (custom(task, aligned.reference, aligned.turn.response) if custom else 0)
        )

    def compute_rl_loss(
        self,
        policy: Policy,
        batch: Batch,
        encoder_output: EncoderOutput,
        rollout: Rollout,
        phi_head: Head | None,
    ) -> Loss:
        """Return the on-policy term: a sum over state and response tokens, per response token."""
        settings, decoder, responses = self.settings, policy.response_decoder, rollout.responses
        output = decoder.compute_states(batch, encoder_output, responses)
        parts = [(decoder.head.score_tokens(output, responses.tokens), rollout)]
        if (tracker := policy.state_tracker) and rollout.states:
            states = rollout.states.drop_zero_advantages()  # most states don't affect the outcome
            if len(states.log_probs):
                inputs = tracker.build_state_batch(batch), encoder_output, states.responses
                parts.append((tracker.decoder.score_responses(*inputs), states))
        ratio = torch.cat([scores.log_probs - part.log_probs for scores, part in parts]).exp()
        advantages = torch.cat([part.masked_advantages for _, part in parts])
        tokens_per_response_token = len(ratio) / len(rollout.log_probs)
        policy_loss = tokens_per_response_token * compute_ppo_loss(ratio, advantages, settings.clip)
        loss = settings.episode_weight * policy_loss
        metrics: LossMetrics = {
            "policy_loss": compute_mean(policy_loss),
            "clip_fraction": compute_mean((ratio - 1).abs() > settings.clip),
            "ratio_error": PartialMetric((ratio.detach() - 1).abs().max().item(), max),
        }
        if phi_head is not None and rollout.phi_states is not None:
            phi_log_probs = compute_log_probs(phi_head(rollout.phi_states))
            kl = compute_kl_divergence(compute_log_probs(decoder.head(output)), phi_log_probs)
            loss = loss + settings.kl_weight * kl
            metrics["kl"] = compute_mean(kl)
        return Loss((settings.response_weight if tracker else 1) * loss, metrics)


def _assign_outcomes(
    scenario: Scenario,
    episodes: Sequence[Dialog],
    aligned: Sequence[Sequence[AlignedTurn]],
    context: AlgorithmContext,
) -> tuple[list[float], list[list[float]], list[list[float]]]:
    """Return the outcomes [k], and the credit of each response and each state, [k][turns]."""
    if context.task.has_goals:
        turns = [episode.turns for episode in episodes]
        compute_outcome = partial(context.task.compute_outcome, scenario.goal)
        return (
            list(map(compute_outcome, turns)),
            compute_turn_credits(turns, compute_outcome, "response"),
            compute_turn_credits(turns, compute_outcome, "belief"),
        )
    outcomes = [episode.reward for episode in episodes]
    if context.environments and context.environments.scores_logged_calls:
        credits = compute_call_credits(scenario.dialog, aligned)
    else:  # The outcome is opaque, so every turn gets the episode's advantage.
        advantages = compute_episode_advantages(outcomes)
        credits = [[value] * len(t) for value, t in zip(advantages, aligned, strict=True)]
    return outcomes, credits, credits


def compute_response_terms(
    scenario: Scenario, turns: Sequence[AlignedTurn], task: Task
) -> list[Metrics]:
    """Return each response's sentence BLEU in [0, 1], and its guard counts or call counts."""
    logged_turns = scenario.dialog.turns
    call_counts = classify_calls(logged_turns, [aligned.turn for aligned in turns])
    terms = []
    for (_, turn, reference), calls in zip(turns, call_counts, strict=True):
        compute_bleu = PrefixBleu(task.get_response_words(logged_turns[reference.turn]))
        counts = calls._asdict()
        if task.has_goals:
            counts = task.count_violations(scenario.goal, reference.turn, turn)
        terms.append({"sample_bleu": compute_bleu(task.get_response_words(turn))[-1], **counts})
    return terms
