"""The worker that owns the trained weights and the optimizer.

An update is two calls. Computing gradients leaves weights and optimizer unchanged, so it can be
retried after a fault. `apply_update` starts only when every learner has its gradients, so none
blocks in the all-reduce on a learner that is still waiting for its rollout.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ray_dialog.algorithms.base import Phase
from ray_dialog.algorithms.supervised import compute_supervised_loss
from ray_dialog.encoding.batching import split_evenly
from ray_dialog.encoding.collation import Batch, TokenFractions
from ray_dialog.encoding.rows import Row, compute_mean_weight, get_row_sizes
from ray_dialog.models.base import EncoderOutput, Head
from ray_dialog.models.losses import Loss, Metrics, PartialMetric, merge_metrics
from ray_dialog.models.spec import Weights
from ray_dialog.models.weights import (
    copy_arrays,
    export_weights,
    get_named_tensors,
    load_weights,
    to_arrays,
)
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.workers.base import Snapshot, Worker, WorkerConfig, move_to_device
from ray_dialog.workers.determinism import derive_seed, use_deterministic_mode
from ray_dialog.workers.process_group import Address, LearnerGroup

_LossFunction = Callable[[Batch, EncoderOutput, slice], Loss]
"""The response loss of a micro-batch, given its slice of the update's rows."""


class GradientReport(NamedTuple):
    """One learner's summary of its micro-batches. The gradients stay on that learner."""

    micro_batch_metrics: list[dict[str, PartialMetric]]
    has_gradient: list[bool]
    """For each trained parameter."""
    token_count: int
    """The target tokens of the whole update."""
    thread_count: int
    seconds: float
    rollout_metrics: Metrics
    mean_weight: float = 1.0
    """The mean dialog weight of the whole update's response tokens."""


class Learner(Worker):
    """Makes one optimizer update per batch, together with any other learners."""

    optimizer: torch.optim.AdamW
    phi_head: Head | None = None

    def __init__(self, config: WorkerConfig, gpus: float) -> None:
        super().__init__(config, gpus)
        self.group = LearnerGroup()
        if config.settings.cluster.recompute:
            self.policy.enable_gradient_checkpointing()

    def open_rendezvous(self, host: str) -> Address:
        """On rank 0: return the address at which the learners connect."""
        return self.group.open_rendezvous(host)

    def join_group(self, rank: int, host: str, rendezvous: Address) -> None:
        """Block until all `cluster.learners` have connected."""
        size = self.config.settings.cluster.learners
        self.group.join_group(rank, size, host, rendezvous, self.device)

    def start_stage(self, weights: Weights, phi: Snapshot | None) -> None:
        """Load `weights` and create a new optimizer. Keep `phi`'s head if the loss has a KL."""
        if phi is not None and self.algorithm.uses_kl:
            load_weights(self.policy, phi.weights)
            self.policy.zero_grad()
            self.phi_head = deepcopy(self.policy.response_decoder.head).requires_grad_(False)
        load_weights(self.policy, weights)
        parameters = [p for p in self.policy.parameters() if p.requires_grad]
        weight_decay = self.config.settings.train.weight_decay
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=weight_decay, fused=True)
        # AdamW creates its state lazily. Created now, it has the same keys in every checkpoint.
        for parameter in parameters:
            self.optimizer.state[parameter] = {
                "step": torch.zeros((), device=self.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def compute_supervised_gradients(
        self, rows: Sequence[Row], seed: int, keyword_weight: float = 1.0
    ) -> GradientReport:
        """Backpropagate the cross-entropy of `rows`. `seed` determines the dropout masks."""

        def compute_loss(batch: Batch, encoder_output: EncoderOutput, _: slice) -> Loss:
            return compute_supervised_loss(self.policy, batch, encoder_output, keyword_weight)

        self.policy.train()
        self.optimizer.zero_grad()
        return self._accumulate_gradients("lm", rows, seed, compute_loss)

    def compute_rl_gradients(self, rollout: Rollout, seed: int) -> GradientReport:
        """Backpropagate the algorithm's loss on a scored `rollout`, in the rollout's rows."""
        self.optimizer.zero_grad()
        return self._accumulate_rl_gradients(rollout, seed)

    def compute_episode_gradients(
        self, rollout: Rollout, seed: int, logged_rows: Sequence[Row]
    ) -> GradientReport:
        """Backpropagate the supervised loss of `logged_rows` plus the RL loss of their episodes."""
        keyword_weight = self.algorithm.settings.keyword_weight
        logged = self.compute_supervised_gradients(logged_rows, seed, keyword_weight)
        sampled = self._accumulate_rl_gradients(rollout, seed)
        return sampled._replace(
            micro_batch_metrics=logged.micro_batch_metrics + sampled.micro_batch_metrics,
            token_count=logged.token_count,
            mean_weight=logged.mean_weight,
            seconds=logged.seconds + sampled.seconds,
        )

    def _accumulate_rl_gradients(self, rollout: Rollout, seed: int) -> GradientReport:
        def compute_loss(batch: Batch, encoder_output: EncoderOutput, row_slice: slice) -> Loss:
            part = move_to_device(rollout.select_rows(row_slice), self.device)
            return self.algorithm.compute_rl_loss(
                self.policy, batch, encoder_output, part, self.phi_head
            )

        self.policy.train(self.algorithm.uses_dropout)
        report = self._accumulate_gradients("rl", rollout.rows, seed, compute_loss)
        return report._replace(rollout_metrics=rollout.metrics)

    def _accumulate_gradients(
        self, phase: Phase, rows: Sequence[Row], seed: int, compute_loss: _LossFunction
    ) -> GradientReport:
        """Accumulate over micro-batches, each weighted by its fraction of the update's tokens."""
        start_time, metrics = perf_counter(), []
        thread_count = getattr(self.config.threads, phase)
        # The auxiliary loss belongs to the supervised term, unless the algorithm has none.
        has_supervised_term = "lm" in self.algorithm.phases or self.algorithm.samples_episodes
        tracker = None if phase == "rl" and has_supervised_term else self.policy.state_tracker
        for row_slice in self._iter_micro_batches(len(rows)):
            fractions = TokenFractions.from_rows(rows[row_slice], rows)
            batch = replace(Batch.from_rows(rows[row_slice], self.device), fractions=fractions)
            batch_seed = derive_seed(seed, row_slice.start) if row_slice.start else seed
            with use_deterministic_mode(thread_count, batch_seed, self.device):
                with self.use_precision():
                    encoder_output = self.policy.encode_batch(batch)
                    loss = compute_loss(batch, encoder_output, row_slice)
                    loss = loss._replace(value=fractions.response * loss.value)
                    if tracker is not None:
                        settings = self.algorithm.settings
                        loss = tracker.add_loss(
                            loss, self.policy, batch, encoder_output, rows, settings
                        )
                del encoder_output  # lets the backward pass free it
                loss.value.backward()
            metrics.append(loss.get_partial_metrics(fractions.response))
        has_gradient = [parameter.grad is not None for parameter in self._trained_parameters]
        token_count = int(get_row_sizes(rows).target_tokens.sum())
        seconds = perf_counter() - start_time
        return GradientReport(
            metrics, has_gradient, token_count, thread_count, seconds, {}, compute_mean_weight(rows)
        )

    def _iter_micro_batches(self, row_count: int) -> Iterator[slice]:
        """Yield this rank's row slices. In local mode, the one learner takes those of all ranks."""
        cluster = self.config.settings.cluster
        slices = split_evenly(row_count, cluster.learners * cluster.micro_batches)
        local_slices = slices[split_evenly(len(slices), self.group.size)[self.group.rank]]
        return (row_slice for row_slice in local_slices if row_slice.stop > row_slice.start)

    def apply_update(
        self, lr: float, mean_token_count: float, reports: Sequence[GradientReport]
    ) -> Metrics:
        """All-reduce the gradients, clip them to `train.max_grad_norm` and step at `lr`.

        The update is scaled by its token count over `mean_token_count`, so that a token has the
        same weight in any batch. A non-finite update is skipped. `reports` are those of all ranks.
        """
        start_time, first_report = perf_counter(), reports[0]
        metrics = merge_metrics(m for report in reports for m in report.micro_batch_metrics)
        has_gradient = np.any([report.has_gradient for report in reports], 0)
        parameters = [self._trained_parameters[index] for index in np.flatnonzero(has_gradient)]
        with use_deterministic_mode(first_report.thread_count):
            self.group.sum_gradients(parameters)
            gradients = [p.grad for p in parameters if p.grad is not None]
            norm = get_total_norm(gradients).item()
            if np.isfinite([metrics["loss"], norm]).all():
                # Scale after clipping, which would otherwise cancel the weight.
                weight = first_report.token_count / mean_token_count
                # The loss has the dialog weights, so the bound must have them too.
                max_norm = self.config.settings.train.max_grad_norm * first_report.mean_weight
                torch._foreach_mul_(gradients, weight * max_norm / max(norm, max_norm))
                self.optimizer.param_groups[0]["lr"] = lr
                self.optimizer.step()
                metrics["grad_norm"] = norm
            else:
                metrics = {"skipped": 1}
        self.optimizer.zero_grad()  # frees memory for a snapshot or a checkpoint
        seconds = max(report.seconds for report in reports) + perf_counter() - start_time
        return first_report.rollout_metrics | metrics | {"learner_seconds": seconds}

    def create_snapshot(self) -> Snapshot:
        """Return a copy of the current weights."""
        return Snapshot.from_weights(export_weights(self.policy))

    def export_state(self) -> Weights:
        """Return a copy of the weights and the optimizer state, for a checkpoint."""
        return to_arrays(self._get_state_tensors())

    def restore_state(self, state: Weights) -> None:
        """Load the result of `export_state`, after `start_stage`."""
        copy_arrays(self._get_state_tensors(), state)

    @property
    def _trained_parameters(self) -> list[Tensor]:
        return self.optimizer.param_groups[0]["params"]

    def _get_state_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, tensor in get_named_tensors(self.policy).items():
            tensors[f"weights/{name}"] = tensor
            for state_key, value in self.optimizer.state.get(tensor, {}).items():
                tensors[f"{state_key}/{name}"] = value
        return tensors
