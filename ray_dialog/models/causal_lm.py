"""Decoder-only policies with prefix sharing: one pass over each row, from which responses branch.

A gold response is part of the next block, so that pass has computed its states already. Any other
response attends to the pass's keys and values, of which there is one copy per row.
transformers receives all tokens as a single sequence, so only attention handles padding.
`parity` checks whether that is right for a model, and `stock_lm` runs the others.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from ray_dialog.encoding.collation import Batch, PackedResponses, RaggedIndex
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.models.attention import AttentionOverride, build_additive_mask, compute_attention
from ray_dialog.models.backbone import BackboneHead, BackbonePolicy
from ray_dialog.models.base import (
    CACHE_COMPACTION_THRESHOLD,
    DecoderOutput,
    IncrementalDecoder,
    ResponseDecoder,
)
from ray_dialog.models.prefix_tree import PrefixTree
from ray_dialog.models.state_tracking import StateTracker

MODEL_TYPES = tuple(
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
)
"""The types of `AutoModelForCausalLM`, without encoders such as BERT."""


class PrefixCache(NamedTuple):
    """A decoder-only model's encoder output: the result of the pass over the contexts."""

    hidden: Tensor  # [R, S, width]
    keys_values: dict[int, tuple[Tensor, Tensor]]  # by layer id, each [R, key heads, S, size]


def _pad_rows(by_row: RaggedIndex | PrefixTree, projection: Tensor) -> Tensor:
    """Convert [1, heads, N, size] to [R, heads, positions, size]."""
    return by_row.pad_groups(projection[0].transpose(0, 1)).transpose(1, 2)


def _unpad_rows(by_row: RaggedIndex | PrefixTree, output: Tensor) -> Tensor:
    """Convert [R, heads, positions, size] to [1, N, heads, size]."""
    return by_row.unpad_groups(output.transpose(1, 2))[None]


class CausalDecoder(ResponseDecoder):
    """The backbone's stack and head, run on tokens that continue a `PrefixCache`."""

    def __init__(self, vocabulary: Vocabulary, model: Any) -> None:
        super().__init__(vocabulary)
        self.stack = model.model if model.base_model is model else model.base_model  # for Llama 4
        self.head = BackboneHead(vocabulary, vocabulary.size, model, model.get_output_embeddings())

    def run_stack(self, tokens: Tensor, positions: Tensor, attend: AttentionOverride) -> Tensor:
        """Return hidden states [N, width] for `tokens` [N], with `attend` as the attention."""
        return self.stack(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=torch.zeros(1, 1, 1, 1, device=tokens.device),
            use_cache=False,
            attention_override=attend,
        )[0][0]

    def compute_states(
        self, batch: Batch, encoder_output: PrefixCache, responses: PackedResponses
    ) -> DecoderOutput:
        target_index = responses.target_index[responses.response_index]
        by_response, row_length = responses.ragged_index, batch.context.shape[1]
        inputs, row_index = responses.build_inputs(batch.start), batch.row_index[target_index]
        position = batch.context_length[target_index] + by_response.position
        flat_index = row_index * row_length + position.clamp(max=row_length - 1)
        context = batch.context.where(batch.block >= 0, -1).flatten()
        # A response reuses the row's states until it first differs from the row's continuation.
        matches_row = (position < row_length) & (context[flat_index] == inputs)
        is_shared = by_response.pad_groups(matches_row.long()).cumprod(1)
        hidden = encoder_output.hidden.flatten(0, 1).index_select(0, flat_index)
        branch_tokens = (by_response.unpad_groups(is_shared) == 0).nonzero()[:, 0]
        if len(branch_tokens) == 0:
            return DecoderOutput(hidden)

        by_row = RaggedIndex(row_index[branch_tokens], len(batch.context))
        response_index = responses.response_index[branch_tokens]
        shared_lengths = batch.context_length[responses.target_index] + is_shared.sum(1)
        prefix_lengths = by_row.pad_groups(shared_lengths[response_index])
        padded_index = by_row.pad_groups(response_index, -1)
        row_positions = torch.arange(row_length, device=inputs.device)
        prefix_mask = row_positions < prefix_lengths[..., None]
        branch_mask = (padded_index[..., None] == padded_index[:, None]).tril()
        allowed = torch.cat([prefix_mask, branch_mask], -1)

        @cache
        def build_mask(window: int | None) -> Tensor:
            if window is None:
                return build_additive_mask(allowed)
            query_positions = by_row.pad_groups(position[branch_tokens])
            key_positions = torch.cat([row_positions.expand(len(allowed), -1), query_positions], 1)
            distance = query_positions[..., None] - key_positions[:, None]
            return build_additive_mask(allowed & (distance < window))

        def attend(
            layer_id: int, *projections: Tensor, window: int | None = None, **options: Any
        ) -> Tensor:
            query, key, value = (_pad_rows(by_row, projection) for projection in projections)
            prefix_key, prefix_value = encoder_output.keys_values[layer_id]
            key, value = torch.cat([prefix_key, key], 2), torch.cat([prefix_value, value], 2)
            output = compute_attention(query, key, value, build_mask(window), **options)
            return _unpad_rows(by_row, output)

        branch_hidden = self.run_stack(inputs[branch_tokens], position[branch_tokens], attend)
        return DecoderOutput(hidden.index_copy(0, branch_tokens, branch_hidden))

    def create_incremental_decoder(
        self, batch: Batch, encoder_output: PrefixCache, target_index: Tensor
    ) -> IncrementalDecoder:
        return _CausalIncrementalDecoder(
            self, encoder_output, batch.row_index[target_index], batch.context_length[target_index]
        )


class CausalPolicy(BackbonePolicy):
    """A policy on a backbone of one of `MODEL_TYPES`."""

    decoder_class = CausalDecoder
    response_decoder: CausalDecoder
    merges_prefixes = False
    """Whether a prefix that several rows of a batch have is computed once. It needs `eval` mode."""

    def __init__(
        self,
        backbone: dict[str, Any],
        vocabulary: Vocabulary,
        dropout: float | None,
        tagged_slots: int,
    ) -> None:
        super().__init__(AutoModelForCausalLM, backbone, vocabulary, dropout)
        self.response_decoder = self.decoder_class(vocabulary, self.model)
        self.state_tracker = None
        if tagged_slots:  # the one decoder's first input selects a state or a response
            width = self.model.config.get_text_config().hidden_size
            self.state_tracker = StateTracker(self.response_decoder, width, tagged_slots)

    def encode_batch(self, batch: Batch) -> PrefixCache:
        """Run the model causally over the contexts, keeping every layer's keys and values."""
        is_token = batch.block >= 0
        by_row: RaggedIndex | PrefixTree
        if self.merges_prefixes:
            by_row = PrefixTree(batch)
        else:
            by_row = RaggedIndex(is_token.nonzero()[:, 0], len(is_token))
        keys_values = {}

        @cache
        def build_mask(window: int | None) -> Tensor | None:
            if window is None or is_token.shape[1] <= window:
                return None
            positions = torch.arange(is_token.shape[1], device=is_token.device)
            distance = positions[None, :, None] - positions
            return build_additive_mask((distance >= 0) & (distance < window))

        def attend(
            layer_id: int, *projections: Tensor, window: int | None = None, **options: Any
        ) -> Tensor:
            query, key, value = (_pad_rows(by_row, projection) for projection in projections)
            keys_values[layer_id] = key, value
            output = compute_attention(query, key, value, build_mask(window), **options)
            return _unpad_rows(by_row, output)

        tokens = by_row.unpad_groups(batch.context)
        hidden = self.response_decoder.run_stack(tokens, by_row.position, attend)
        return PrefixCache(by_row.pad_groups(hidden), keys_values)

    def get_context_states(self, encoder_output: PrefixCache) -> Tensor:
        """Return the last layer's states, [R, S, width]."""
        return encoder_output.hidden


class _CausalIncrementalDecoder:
    """Attend to one shared prefix cache per row, and to one generated cache per response.

    Subscripts: r rows, q a row's responses, h key heads, g query heads per key head, s positions,
    d head size.
    """

    def __init__(
        self,
        decoder: CausalDecoder,
        prefix: PrefixCache,
        row_index: Tensor,
        context_length: Tensor,
    ) -> None:
        self.decoder, self.step_count = decoder, 0
        # Keys and values by layer id: [2, r, h, s, d] and [2, responses, h, steps, d].
        self.prefix_cache = {layer: torch.stack(pair) for layer, pair in prefix.keys_values.items()}
        self.generated_cache: dict[int, Tensor] = {}
        self.row_count, self.row_length = prefix.hidden.shape[:2]
        self._set_responses(row_index, context_length)

    def _set_responses(self, row_index: Tensor, context_length: Tensor) -> None:
        self.row_index, self.context_length = row_index, context_length
        self.by_row = RaggedIndex(row_index, self.row_count)
        allowed = torch.arange(self.row_length, device=row_index.device) < context_length[:, None]
        self.mask = build_additive_mask(allowed[:, None])

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        positions = self.context_length + self.step_count
        self.step_count += 1
        return DecoderOutput(self.decoder.run_stack(tokens, positions, self._attend))

    def _attend(
        self,
        layer_id: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        dropout: float,
        window: int | None = None,
    ) -> Tensor:
        by_row, prefix = self.by_row, self.prefix_cache[layer_id]
        current = torch.stack([key, value]).permute(0, 3, 2, 1, 4)
        previous = self.generated_cache.get(layer_id, current[..., :0, :])
        generated = self.generated_cache[layer_id] = torch.cat([previous, current], 3)
        query = (query[0] * scaling).transpose(0, 1).unflatten(1, (key.shape[1], -1))
        prefix_scores = by_row.unpad_groups(
            torch.einsum("rqhgd,rhsd->rqhgs", by_row.pad_groups(query), prefix[0])
        )
        scores = torch.cat([prefix_scores + self.mask, query @ generated[0].mT], -1)
        if window is not None and self.row_length + self.step_count > window:
            scores = scores + self._build_window_mask(window)
        weights = scores.softmax(-1)
        prefix_weights, generated_weights = weights.split([self.row_length, self.step_count], -1)
        prefix_output = by_row.unpad_groups(
            torch.einsum("rqhgs,rhsd->rqhgd", by_row.pad_groups(prefix_weights), prefix[1])
        )
        return (prefix_output + generated_weights @ generated[1]).flatten(1, 2)[None]

    def _build_window_mask(self, window: int) -> Tensor:
        """Mask the prefix and generated keys that are `window` or more before the query."""
        index = torch.arange(self.row_length + self.step_count, device=self.row_index.device)
        length = self.context_length[:, None]
        positions = index.where(index < self.row_length, index - self.row_length + length)
        return build_additive_mask((positions >= length + self.step_count - window)[:, None])

    def select_responses(self, indices: Tensor) -> None:
        self.generated_cache = _select_cache_entries(self.generated_cache, indices)
        row_index = self.row_index[indices]
        active_rows, compact_row_index = row_index.unique(return_inverse=True)
        if len(active_rows) < CACHE_COMPACTION_THRESHOLD * self.row_count:
            self.prefix_cache = _select_cache_entries(self.prefix_cache, active_rows)
            row_index, self.row_count = compact_row_index, len(active_rows)
        self._set_responses(row_index, self.context_length[indices])


def _select_cache_entries(cache: dict[int, Tensor], indices: Tensor) -> dict[int, Tensor]:
    return {layer_id: keys_values[:, indices] for layer_id, keys_values in cache.items()}
