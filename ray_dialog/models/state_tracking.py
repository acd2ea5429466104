"""Dialog state tracking as an auxiliary task: the extra heads and loss of MTTOD (Lee, 2021)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ray_dialog.config import AlgorithmSettings
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.encoding.rows import UNTAGGED, Row
from ray_dialog.models.base import EncoderOutput, Policy, ResponseDecoder
from ray_dialog.models.losses import Loss, LossMetrics, PartialMetric, compute_mean


class StateTracker(nn.Module):
    """A decoder of dialog states, and a tagger of slot values in the user's text."""

    def __init__(self, decoder: ResponseDecoder, width: int, slot_count: int) -> None:
        super().__init__()
        self.decoder = decoder
        self.tagger = nn.Linear(width, 2 * slot_count + 1)

    def build_state_batch(self, batch: Batch) -> Batch:
        """Return a batch with the same contexts, whose gold sequences are the targets' states."""
        state_tokens = [target.state for row in batch.rows for target in row.targets]
        states = PackedResponses.from_lists(state_tokens, batch.start.device)
        start = torch.full_like(batch.start, self.decoder.vocabulary.start_id)
        keyword = torch.zeros_like(states.tokens, dtype=torch.bool)
        return replace(batch, start=start, gold=states, keyword=keyword)

    def add_loss(
        self,
        response_loss: Loss,
        policy: Policy,
        batch: Batch,
        encoder_output: EncoderOutput,
        update_rows: Sequence[Row],
        settings: AlgorithmSettings,
    ) -> Loss:
        """Return state loss + `span_weight` × span loss + `response_weight` × `response_loss`.

        `batch` is a micro-batch of `update_rows`. The two added terms are supervised, and are
        scaled by the micro-batch's fraction of the update's state and tagged tokens.
        """
        state_batch = self.build_state_batch(batch)
        scores = self.decoder.score_responses(state_batch, encoder_output, state_batch.gold)
        state_loss = -scores.log_probs.mean()
        span_loss = self._compute_span_loss(policy.get_context_states(encoder_output), batch)
        fractions = _count_tokens(batch.rows) / np.maximum(_count_tokens(update_rows), 1)
        state_fraction, span_fraction = fractions.tolist()
        loss = state_fraction * state_loss + span_fraction * settings.span_weight * span_loss
        metrics: LossMetrics = {
            "state_loss": PartialMetric(state_fraction * compute_mean(state_loss)),
            "span_loss": PartialMetric(span_fraction * compute_mean(span_loss)),
        }
        loss = loss + settings.response_weight * response_loss.value
        return Loss(loss, response_loss.metrics | metrics)

    def _compute_span_loss(self, context_states: Tensor, batch: Batch) -> Tensor:
        padded_tags = np.full(batch.context.shape, UNTAGGED)
        for index, row in enumerate(batch.rows):
            padded_tags[index, : row.length] = row.tags
        tags = torch.tensor(padded_tags, device=batch.context.device)
        is_tagged = tags != UNTAGGED
        logits = self.tagger(context_states[is_tagged]).float()
        return cross_entropy(logits, tags[is_tagged], reduction="sum") / max(1, len(logits))


def _count_tokens(rows: Sequence[Row]) -> np.ndarray:
    """Return the number of state tokens and of tagged context tokens."""
    state_count = sum(len(target.state) for row in rows for target in row.targets)
    return np.array([state_count, sum((row.tags != UNTAGGED).sum() for row in rows)])
