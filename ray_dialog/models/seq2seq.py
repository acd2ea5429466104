"""Encoder-decoder policies, with block masks and one encoder output per row.

The decoder's input is a batch of sequences, each holding one or more responses. Cross-attention
regroups their queries by row, so any number of responses share one copy of a row's keys and values.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from ray_dialog.encoding.collation import Batch, PackedResponses, RaggedIndex
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.models.attention import BiasedMaskCache, QueryLayout, build_additive_mask
from ray_dialog.models.backbone import BackboneHead, BackbonePolicy
from ray_dialog.models.base import (
    DecoderOutput,
    IncrementalDecoder,
    IncrementalEncoder,
    ResponseDecoder,
    drop_finished_rows,
)
from ray_dialog.models.cpu_layers import RmsNorm, replace_layers
from ray_dialog.models.encoder_cache import CachedT5Encoder
from ray_dialog.models.lora import add_adapters
from ray_dialog.models.state_tracking import StateTracker

T5_MODEL_TYPES = ("t5", "mt5")
"""The types with relative positions; the others have absolute positions."""
MODEL_TYPES = (*T5_MODEL_TYPES, "bart", "mbart", "blenderbot")


class Seq2SeqPolicy(BackbonePolicy):
    """A policy on a backbone of one of `MODEL_TYPES`."""

    def __init__(
        self,
        backbone: dict[str, Any],
        vocabulary: Vocabulary,
        dropout: float | None,
        tagged_slots: int,
    ) -> None:
        super().__init__(AutoModelForSeq2SeqLM, backbone, vocabulary, dropout)
        model = self.model
        stack = model.get_decoder()
        if model.config.model_type in T5_MODEL_TYPES:
            replace_layers(model, {type(stack.final_layer_norm): RmsNorm})
        head = BackboneHead(vocabulary, vocabulary.size, model, model.get_output_embeddings())
        backbone_decoder = _Seq2SeqDecoder(vocabulary, stack, head)
        self.response_decoder, self.state_tracker = backbone_decoder, None
        if tagged_slots:  # the backbone's decoder generates states, and a copy of it responses
            width, size = model.config.d_model, vocabulary.response_size
            response_head = BackboneHead(
                vocabulary, size, model, nn.Linear(width, size, bias=False)
            )
            embedding = stack.get_input_embeddings()
            response_stack = deepcopy(stack, memo={id(embedding): embedding})  # shares `embedding`
            self.response_decoder = _Seq2SeqDecoder(vocabulary, response_stack, response_head)
            self.state_tracker = StateTracker(backbone_decoder, width, tagged_slots)
        model.final_logits_bias = None  # the heads hold it instead

    @torch.no_grad()
    def load_pretrained(self, pretrained: Any) -> None:
        """Copy a stock transformers model's weights into the encoder and every decoder."""
        weights = pretrained.state_dict()
        bias = weights.pop("final_logits_bias", None)
        self.model.load_state_dict(weights)
        for module in self.modules():
            if isinstance(module, _Seq2SeqDecoder):
                module.stack.load_state_dict(pretrained.get_decoder().state_dict())
                module.head.load_pretrained(pretrained.get_output_embeddings().weight, bias)

    def get_pretrained_module(self) -> nn.Module:
        """Return the policy, because its heads and second decoder have pretrained weights too."""
        return self

    def enable_lora(self, rank: int, trained_token_ids: Sequence[int]) -> None:
        """Also add adapters to a separate response decoder, whose head stays trainable."""
        if self.state_tracker is not None:
            decoder: Any = self.response_decoder
            add_adapters(decoder.stack, rank)
        super().enable_lora(rank, trained_token_ids)

    def encode_batch(self, batch: Batch) -> Tensor:
        """Attend bidirectionally within a block, and to earlier blocks; return [R, S, width]."""
        block = batch.block.masked_fill(batch.block < 0, torch.iinfo(batch.block.dtype).max)
        mask = build_additive_mask(block[:, :, None] >= block[:, None, :])
        return self.model.get_encoder()(
            input_ids=batch.context, attention_mask=mask, mask_cache=BiasedMaskCache()
        )[0]

    def create_incremental_encoder(self) -> IncrementalEncoder:
        """Return an encoder that caches earlier turns for T5, and recomputes them otherwise."""
        if self.model.config.model_type in T5_MODEL_TYPES:
            return CachedT5Encoder(self.model.get_encoder())
        return super().create_incremental_encoder()


class _Seq2SeqDecoder(ResponseDecoder):
    """A transformers decoder stack and its head."""

    head: BackboneHead

    def __init__(self, vocabulary: Vocabulary, stack: Any, head: BackboneHead) -> None:
        super().__init__(vocabulary)
        self.stack, self.head = stack, head

    def compute_states(
        self, batch: Batch, encoder_output: Tensor, responses: PackedResponses
    ) -> DecoderOutput:
        target_index = responses.target_index[responses.response_index]
        if self.stack.config.model_type in T5_MODEL_TYPES:
            by_sequence = RaggedIndex(batch.row_index[target_index], len(encoder_output))
        else:  # with absolute positions, each response must start a sequence
            by_sequence = responses.ragged_index
        response_index = by_sequence.pad_groups(responses.response_index, -1)
        same_response = response_index[:, :, None] == response_index[:, None, :]
        mask = build_additive_mask(same_response.tril())
        inputs, queries = responses.build_inputs(batch.start), batch.group_queries(target_index)
        return self.run_stack(inputs, by_sequence, mask, encoder_output, queries)

    def create_incremental_decoder(
        self, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> IncrementalDecoder:
        return _Seq2SeqIncrementalDecoder(self, batch, encoder_output, target_index)

    def run_stack(
        self,
        inputs: Tensor,
        by_sequence: RaggedIndex,
        self_attention_mask: Tensor,
        encoder_output: Tensor,
        queries: tuple[RaggedIndex, Tensor],
        cache: Any = None,
    ) -> DecoderOutput:
        """Decode `inputs` [N], padded by `by_sequence`. `queries` is from `Batch.group_queries`."""
        by_row, distance = queries
        output = self.stack(
            input_ids=by_sequence.pad_groups(inputs),
            attention_mask=self_attention_mask,
            encoder_hidden_states=encoder_output,
            encoder_attention_mask=build_additive_mask(distance >= 0),
            cache=cache,
            use_cache=cache is not None,
            query_layout=QueryLayout(by_sequence, by_row),
            mask_cache=BiasedMaskCache(),
        )
        return DecoderOutput(by_sequence.unpad_groups(output[0]))


class _Seq2SeqIncrementalDecoder:
    """A self-attention cache per response, and a cross-attention cache per row."""

    def __init__(
        self, decoder: _Seq2SeqDecoder, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> None:
        self.decoder, self.batch, self.encoder_output = decoder, batch, encoder_output
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.zero_mask = encoder_output.new_zeros(1, 1, 1, 1)
        self._set_targets(target_index)

    def _set_targets(self, target_index: Tensor) -> None:
        self.target_index, count = target_index, len(target_index)
        self.by_sequence = RaggedIndex(torch.arange(count, device=target_index.device), count)
        self.queries = self.batch.group_queries(target_index)

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        return self.decoder.run_stack(
            tokens, self.by_sequence, self.zero_mask, self.encoder_output, self.queries, self.cache
        )

    def select_responses(self, indices: Tensor) -> None:
        self.cache.self_attention_cache.batch_select_indices(indices)
        target_index = self.target_index[indices]
        if compacted := drop_finished_rows(self.batch, target_index):
            self.batch, active_rows = compacted
            self.cache.cross_attention_cache.batch_select_indices(active_rows)
            self.encoder_output = self.encoder_output[active_rows]
        self._set_targets(target_index)
