"""The worker that generates from a snapshot of the policy, for training and for evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch

from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.rows import Row
from ray_dialog.rollouts.prediction import Predictions, predict_turns
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.rollouts.runner import DialogRunner
from ray_dialog.workers.base import Snapshot, Worker, WorkerConfig, move_to_device


class Sampler(Worker):
    """Every call is a pure function of its arguments, and returns CPU tensors."""

    def __init__(self, config: WorkerConfig, gpus: float) -> None:
        super().__init__(config, gpus)
        if config.environments and config.environments.simulated_user:
            config.environments.simulated_user.move_to_device(self.device)

    def sample_rollout(self, snapshot: Snapshot, rows: Sequence[Row], seed: int) -> Rollout:
        """Return the algorithm's unscored rollout for `rows`."""
        batch = Batch.from_rows(rows, self.device)
        return self._run_sampling(self.algorithm.sample_rollout, snapshot, batch, seed)

    def sample_episodes(self, snapshot: Snapshot, dialogs: Sequence[Dialog], seed: int) -> Rollout:
        """Return the algorithm's unscored episodes of `dialogs`, which have no annotations."""
        return self._run_sampling(self.algorithm.sample_episodes, snapshot, dialogs, seed)

    def _run_sampling(
        self, method: Callable[..., Rollout], snapshot: Snapshot, inputs: object, seed: int
    ) -> Rollout:
        start_time, generator = perf_counter(), torch.Generator().manual_seed(seed)
        with self.use_inference_mode(), self.use_snapshot(snapshot) as policy:
            rollout = method(policy, inputs, generator, self.config.algorithm_context)
        rollout = move_to_device(rollout, "cpu")
        timing = {"sampler_seconds": perf_counter() - start_time}
        return replace(rollout, metrics=rollout.metrics | timing)

    def predict_turns(self, snapshot: Snapshot, rows: Sequence[Row], generate: bool) -> Predictions:
        """Return teacher-forced statistics for `rows` and, if `generate`, greedy responses."""
        max_tokens = self.config.spec.response_limit if generate else None
        with self.use_inference_mode(), self.use_snapshot(snapshot) as policy:
            predictions = predict_turns(policy, Batch.from_rows(rows, self.device), max_tokens)
            return move_to_device(predictions, "cpu")

    def run_dialogs(self, snapshot: Snapshot, dialogs: Sequence[Dialog]) -> list[Dialog]:
        """Complete every turn of `dialogs` greedily, on the policy's own history."""
        config, batch_tokens = self.config, self.config.settings.train.batch_tokens
        with self.use_inference_mode(), self.use_snapshot(snapshot) as policy:
            runner = DialogRunner(
                policy, config.spec, config.task, batch_tokens, config.environments
            )
            return runner.run_dialogs(dialogs)
