"""The data that passes from sampler to scorer to learner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from ray_dialog.dialogs import Dialog, Scenario
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.encoding.rows import Row
from ray_dialog.models.base import DecoderOutput
from ray_dialog.models.losses import Metrics


@dataclass(frozen=True)
class Rollout:
    """Sampled responses, with everything that the learner needs in order to train on them.

    Scorer and learner read the contexts from `rows`, which need not be logged ones. The sampled
    ids are never decoded and tokenized again, and no field is as wide as the vocabulary.

    `responses.tokens`, `log_probs`, `loss_mask` and `advantages` have one shape: [N] for N sampled
    tokens, or [N, k] for k samples at each position. The rows' targets have G tokens.
    """

    rows: tuple[Row, ...]
    responses: PackedResponses
    """Sorted by `target_index`, which counts the targets of `rows`."""
    log_probs: Tensor
    """Of the sampled tokens, under the snapshot that sampled them."""
    loss_mask: Tensor
    """True for the tokens that receive a policy gradient."""
    advantages: Tensor
    """Zero until the rollout is scored."""
    target_values: dict[str, Tensor] = field(default_factory=dict)
    """An algorithm's additional values for each target token, [G, ...]."""
    phi_states: DecoderOutput | None = None
    """φ's decoder states at the target tokens, from which the learner computes φ's logits."""
    metrics: Metrics = field(default_factory=dict)
    states: "Rollout | None" = None
    """The sampled dialog states, one for each target of the same rows."""
    episodes: tuple[Dialog, ...] = ()
    """The text of whole sampled dialogs, in the order of `rows`. `reward` is any outcome."""
    scenarios: tuple[Scenario, ...] = ()
    """On a scorer: the logged dialogs and goals from which `episodes` were sampled."""

    @classmethod
    def from_samples(cls, batch: Batch, responses: PackedResponses, log_probs: Tensor) -> Self:
        """Create an unscored rollout in the contexts of `batch`, with no token masked."""
        return cls.from_rows(batch.rows, responses, log_probs)

    @classmethod
    def from_rows(
        cls, rows: tuple[Row, ...], responses: PackedResponses, log_probs: Tensor
    ) -> Self:
        """Like `from_samples`, for rows that have not been collated."""
        loss_mask = torch.ones_like(responses.tokens, dtype=torch.bool)
        return cls(rows, responses, log_probs, loss_mask, torch.zeros_like(log_probs))

    @classmethod
    def concatenate_shards(cls, shards: Sequence[Self]) -> Self:
        """Join unscored rollouts in order, and sum their metrics."""
        offsets = accumulate((_count_targets(shard.rows) for shard in shards), initial=0)
        responses = [
            replace(shard.responses, target_index=shard.responses.target_index + offset)
            for shard, offset in zip(shards, offsets, strict=False)
        ]
        states = [shard.states for shard in shards if shard.states]
        return cls(
            states=Rollout.concatenate_shards(states) if states else None,
            episodes=tuple(episode for shard in shards for episode in shard.episodes),
            rows=tuple(row for shard in shards for row in shard.rows),
            responses=PackedResponses.concatenate_parts(responses),
            log_probs=torch.cat([shard.log_probs for shard in shards]),
            loss_mask=torch.cat([shard.loss_mask for shard in shards]),
            advantages=torch.cat([shard.advantages for shard in shards]),
            target_values={
                key: torch.cat([shard.target_values[key] for shard in shards])
                for key in shards[0].target_values
            },
            metrics={key: sum(shard.metrics[key] for shard in shards) for key in shards[0].metrics},
        )

    @property
    def masked_advantages(self) -> Tensor:
        """`advantages`, with 0 where `loss_mask` is false."""
        return self.advantages * self.loss_mask

    def drop_zero_advantages(self) -> Self:
        """Return the rollout without the responses that have no policy gradient, for [N] tokens."""
        responses = self.responses
        is_kept = responses.ragged_index.pad_groups(self.masked_advantages).any(1)
        is_kept_token = is_kept[responses.response_index]
        return replace(
            self,
            responses=PackedResponses(
                responses.tokens[is_kept_token],
                responses.lengths[is_kept],
                responses.target_index[is_kept],
            ),
            log_probs=self.log_probs[is_kept_token],
            loss_mask=self.loss_mask[is_kept_token],
            advantages=self.advantages[is_kept_token],
        )

    def select_rows(self, row_slice: slice) -> Self:
        """Return the part of the rollout that belongs to a contiguous range of its rows."""
        start, stop, _ = row_slice.indices(len(self.rows))
        prefixes = self.rows[:start], self.rows[:stop]
        target_index, lengths = self.responses.target_index, self.responses.lengths
        target_bounds = [_count_targets(rows) for rows in prefixes]
        response_bounds = [int((target_index < bound).sum()) for bound in target_bounds]
        selected = slice(*response_bounds)
        sampled_tokens = slice(*(int(lengths[:bound].sum()) for bound in response_bounds))
        target_tokens = slice(*map(_count_target_tokens, prefixes))
        return replace(
            self,
            rows=self.rows[start:stop],
            responses=PackedResponses(
                self.responses.tokens[sampled_tokens],
                lengths[selected],
                target_index[selected] - target_bounds[0],
            ),
            log_probs=self.log_probs[sampled_tokens],
            loss_mask=self.loss_mask[sampled_tokens],
            advantages=self.advantages[sampled_tokens],
            target_values={key: value[target_tokens] for key, value in self.target_values.items()},
            phi_states=self.phi_states and self.phi_states.select_tokens(target_tokens),
            states=self.states and self.states.select_rows(row_slice),
        )


def _count_targets(rows: Sequence[Row]) -> int:
    return sum(len(row.targets) for row in rows)


def _count_target_tokens(rows: Sequence[Row]) -> int:
    return sum(len(target.tokens) for row in rows for target in row.targets)
