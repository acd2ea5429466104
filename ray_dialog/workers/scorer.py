"""The worker that computes rewards and advantages, with the frozen model φ if they need it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from time import perf_counter

from ray_dialog.dialogs import Dialog, Scenario
from ray_dialog.encoding.collation import Batch
from ray_dialog.rewards.reward_model import ModelScorer
from ray_dialog.rewards.token_level import PhiOutputs
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.workers.base import Snapshot, Worker, move_to_device


class Scorer(Worker):
    """Every call is a pure function of its arguments, and returns CPU tensors."""

    def score_rollout(self, phi: Snapshot | None, *shards: Rollout) -> Rollout:
        """Concatenate the samplers' `shards` of one batch, and score them."""
        return self.score_episodes(phi, (), *shards)

    def score_episodes(
        self, phi: Snapshot | None, scenarios: Sequence[Scenario], *shards: Rollout
    ) -> Rollout:
        """Like `score_rollout`, with the logged dialogs and goals, which go no further."""
        start_time = perf_counter()
        sampled = move_to_device(Rollout.concatenate_shards(shards), self.device)
        sampled = replace(sampled, scenarios=tuple(scenarios))
        batch, context = Batch.from_rows(sampled.rows, self.device), self.config.algorithm_context
        context = context._replace(reward_model=self._create_model_scorer(scenarios))
        with self.use_phi(phi, batch) as phi_outputs:
            scored = self.algorithm.score_rollout(phi_outputs, batch, sampled, context)
        timing = {"scorer_seconds": perf_counter() - start_time}
        metrics = scored.metrics | sampled.metrics | timing
        return move_to_device(replace(scored, metrics=metrics, scenarios=()), "cpu")

    def score_dialogs(self, dialogs: Sequence[Dialog], is_episode: bool) -> list[float]:
        """Return the reward model's reward of each episode, or of each dialog's last response."""
        scorer = self._create_model_scorer(())
        assert scorer is not None, "WorkerConfig.reward_model is needed"
        with self.use_inference_mode():
            return scorer.score_dialogs(dialogs, is_episode)

    def _create_model_scorer(self, scenarios: Sequence[Scenario]) -> ModelScorer | None:
        if (model := self.config.reward_model) is None:
            return None
        dialogs = {scenario.dialog.id: scenario.dialog for scenario in scenarios}
        weight = self.config.settings.algorithm.reward_model_weight
        return ModelScorer(model, weight, self.config.task, self.device, dialogs)

    @contextmanager
    def use_phi(self, phi: Snapshot | None, batch: Batch) -> Iterator[PhiOutputs]:
        """Yield φ's lazy outputs on `batch`, in inference mode."""
        with self.use_inference_mode(), self.use_snapshot(phi) if phi else nullcontext() as policy:
            yield PhiOutputs(policy, batch)
