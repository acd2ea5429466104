"""Decoder-only policies on transformers' stock forward pass, which is right for any architecture.

Each response is a separate sequence after its own copy of the context, unless another sequence
starts with it. So this costs more than `causal_lm` for every sample, and for every prediction.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.models.base import DecoderOutput, IncrementalDecoder
from ray_dialog.models.causal_lm import CausalDecoder, CausalPolicy


class _StockDecoder(CausalDecoder):
    def compute_tail_states(
        self, sequences: Sequence[Sequence[int]], offsets: Sequence[int]
    ) -> Tensor:
        """Return the states of each sequence from its offset on, concatenated as [N, width]."""
        # In descending order, a sequence directly follows one that starts with it, if any does.
        distinct: list[Sequence[int]] = []
        row_indices = [0] * len(sequences)
        for index in sorted(range(len(sequences)), key=lambda i: [*sequences[i]], reverse=True):
            tokens = sequences[index]
            if not distinct or distinct[-1][: len(tokens)] != tokens:
                distinct.append(tokens)
            row_indices[index] = len(distinct) - 1
        # No token attends to the padding after it, so no mask is needed.
        input_ids = pad_sequence(list(map(torch.tensor, distinct)), batch_first=True)
        hidden = self.stack(input_ids=input_ids.to(self.stack.device), use_cache=False)[0]
        flat_index = [
            row_index * hidden.shape[1] + position
            for row_index, tokens, offset in zip(row_indices, sequences, offsets, strict=True)
            for position in range(offset, len(tokens))
        ]
        return hidden.flatten(0, 1).index_select(0, torch.tensor(flat_index, device=hidden.device))

    def compute_states(
        self, batch: Batch, encoder_output: Any, responses: PackedResponses
    ) -> DecoderOutput:
        contexts = _list_contexts(batch, responses.target_index)
        inputs = responses.split_values(responses.build_inputs(batch.start))
        sequences = [context + tokens for context, tokens in zip(contexts, inputs, strict=True)]
        return DecoderOutput(self.compute_tail_states(sequences, list(map(len, contexts))))

    def create_incremental_decoder(
        self, batch: Batch, encoder_output: Any, target_index: Tensor
    ) -> IncrementalDecoder:
        return _CachedDecoder(self.stack, batch, target_index)


class _UncachedStockDecoder(_StockDecoder):
    def create_incremental_decoder(
        self, batch: Batch, encoder_output: Any, target_index: Tensor
    ) -> IncrementalDecoder:
        return _RecomputingDecoder(self, _list_contexts(batch, target_index))


def _list_contexts(batch: Batch, target_index: Tensor) -> list[list[int]]:
    rows, lengths = batch.context.tolist(), batch.context_length[target_index].tolist()
    row_indices = batch.row_index[target_index].tolist()
    return [rows[index][:length] for index, length in zip(row_indices, lengths, strict=True)]


class _CachedDecoder:
    """Left-padded contexts and transformers' cache. A target's responses share one prefill."""

    def __init__(self, stack: Any, batch: Batch, target_index: Tensor) -> None:
        targets, response_rows = target_index.unique(return_inverse=True)
        contexts = [targets.new_tensor(context) for context in _list_contexts(batch, targets)]
        input_ids = pad_sequence(contexts, True, padding_value=-1, padding_side="left")
        self.stack, self.cache, self.mask = stack, None, input_ids[:, :0]
        self._run_stack(input_ids)
        self.select_responses(response_rows)

    def _run_stack(self, input_ids: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, (input_ids >= 0).long()], 1)
        output = self.stack(
            input_ids=input_ids.clamp(min=0),
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1)[:, -input_ids.shape[1] :] - 1).clamp(min=0),
            cache=self.cache,
            use_cache=True,
        )
        self.cache = output.cache
        return output[0][:, -1]

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        return DecoderOutput(self._run_stack(tokens[:, None]))

    def select_responses(self, indices: Tensor) -> None:
        cache: Any = self.cache
        cache.reorder_cache(indices)
        self.mask = self.mask[indices]


class _RecomputingDecoder:
    """Runs the whole sequences again for each token."""

    def __init__(self, decoder: _StockDecoder, contexts: list[list[int]]) -> None:
        self.decoder, self.sequences = decoder, contexts

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            sequence.append(token)
        offsets = [len(sequence) - 1 for sequence in self.sequences]
        return DecoderOutput(self.decoder.compute_tail_states(self.sequences, offsets))

    def select_responses(self, indices: Tensor) -> None:
        self.sequences = [self.sequences[index] for index in indices.tolist()]


class StockPolicy(CausalPolicy):
    """A policy whose decoder reads the contexts itself, so its encoder output is the batch."""

    decoder_class: type[CausalDecoder] = _StockDecoder
    uses_stock_attention = True

    def encode_batch(self, batch: Batch) -> Any:
        """Return `batch`."""
        return batch

    def get_context_states(self, encoder_output: Any) -> Tensor:
        """Return the last layer's states, [R, S, width]."""
        return self.response_decoder.stack(input_ids=encoder_output.context, use_cache=False)[0]


class UncachedPolicy(StockPolicy):
    """For an architecture whose cache doesn't support left padding, such as a state-space model."""

    decoder_class = _UncachedStockDecoder
