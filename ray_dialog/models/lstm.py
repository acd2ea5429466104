"""The attention LSTM of the mixed policy gradient paper, by default with a copy mechanism."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from ray_dialog.config import ModelSettings
from ray_dialog.encoding.collation import Batch, PackedResponses, RaggedIndex
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.models.base import (
    MASKED_LOGIT,
    DecoderOutput,
    IncrementalDecoder,
    IncrementalEncoder,
    Policy,
    ResponseDecoder,
    drop_finished_rows,
)
from ray_dialog.models.copy_head import CopyHead
from ray_dialog.models.cpu_layers import Dropout, Linear, Lstm
from ray_dialog.models.prefix_cache import CachedEncoder, DialogCache
from ray_dialog.models.state_tracking import StateTracker

LstmState = tuple[Tensor, Tensor]
"""The hidden state and the cell state, each [1, sequences, units]."""


def check_lstm_size(settings: ModelSettings, vocabulary_size: int) -> None:
    """Raise UserError if the weights, gradients and optimizer state exceed this machine's RAM."""
    # A lower bound: three LSTMs of four gates, the embeddings and the output projection.
    parameter_count = (12 * settings.units + vocabulary_size) * (
        settings.embedding + settings.units
    )
    required_gib, total_gib = 16 * parameter_count // 2**30, psutil.virtual_memory().total // 2**30
    if required_gib > total_gib:
        raise UserError(
            f"model.units={settings.units} and model.embedding={settings.embedding} need at least "
            f"{required_gib:,} GiB to train, but this machine has {total_gib:,} GiB. Lower them."
        )


class LstmPolicy(Policy):
    """A bidirectional LSTM encoder, and LSTM decoders that attend to its output."""

    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary, tagged_slots: int) -> None:
        super().__init__(vocabulary)
        units = settings.units
        self.dropout = Dropout(0.2 if settings.dropout is None else settings.dropout)
        self.embedding = nn.Embedding(vocabulary.size, settings.embedding)
        self.forward_lstm = Lstm(settings.embedding, units)
        self.backward_lstm = Lstm(settings.embedding, units)
        self.encoder_norm = nn.LayerNorm(2 * units) if settings.copying else nn.Identity()
        self.response_decoder = _LstmDecoder(settings, self)
        self.state_tracker = None
        if tagged_slots:
            self.state_tracker = StateTracker(_LstmDecoder(settings, self), 2 * units, tagged_slots)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the embeddings of `tokens`, with dropout."""
        return self.dropout(self.embedding(tokens))

    def get_blocks(self) -> list[nn.Module]:
        """Return the LSTM layers."""
        return [module for module in self.modules() if isinstance(module, Lstm)]

    def encode_batch(self, batch: Batch) -> Tensor:
        """Run forward over each row and backward within each line; return [R, S, 2 × units]."""
        is_token = batch.line >= 0
        row_index = is_token.nonzero()[:, 0]
        by_row = RaggedIndex(row_index, len(is_token))
        embedded = self.embed_tokens(batch.context[is_token])
        backward = self.encode_lines(embedded, row_index, batch.line[is_token])
        if is_token.is_cpu and _is_mostly_padding(is_token):  # as in a batch of random turns
            forward = by_row.pad_groups(_run_bucketed(self.forward_lstm, embedded, is_token.sum(1)))
        else:
            forward, _ = self.forward_lstm(by_row.pad_groups(embedded))
        return self.encoder_norm(torch.cat([forward, by_row.pad_groups(backward)], -1))

    def encode_lines(self, embedded: Tensor, row_index: Tensor, line: Tensor) -> Tensor:
        """Run the backward LSTM on each line of `embedded` [N, size], given each token's line."""
        _, lengths = (row_index * (line.max() + 1) + line).unique_consecutive(return_counts=True)
        return _run_bucketed(self.backward_lstm, embedded.flip(0), lengths.flip(0)).flip(0)

    def create_incremental_encoder(self) -> IncrementalEncoder:
        """Return an encoder that continues each dialog from its forward LSTM state."""
        return _CachedLstmEncoder(self)


class _CachedLstmEncoder(CachedEncoder):
    """The only layer state is the forward LSTM's hidden and cell state, [2, 1, units]."""

    def __init__(self, policy: LstmPolicy) -> None:
        super().__init__()
        self._policy = policy

    def encode_new_tokens(self, caches: Sequence[DialogCache], new_lengths: list[int]) -> Tensor:
        policy, lstm = self._policy, self._policy.forward_lstm
        tokens, _, line = torch.cat([cache.new_context for cache in caches], 1)
        embedded = policy.embed_tokens(tokens)
        row_index = torch.repeat_interleave(tokens.new_tensor(new_lengths))
        backward = policy.encode_lines(embedded, row_index, line)
        zeros = embedded.new_zeros(2, 1, lstm.hidden_size)
        states = torch.stack([cache.layer_states.get(id(lstm), zeros) for cache in caches], 2)
        # Packed, because padding would run on past each dialog's final state.
        packed = pack_sequence(list(embedded.split(new_lengths)), enforce_sorted=False)
        forward, final_states = lstm(packed, states.unbind())
        for cache, state in zip(caches, torch.stack(final_states).unbind(2), strict=True):
            cache.layer_states[id(lstm)] = state
        return policy.encoder_norm(torch.cat([torch.cat(unpack_sequence(forward)), backward], -1))


class _LstmDecoder(ResponseDecoder):
    """An LSTM decoder with Luong attention. It shares the embeddings of `policy`."""

    def __init__(self, settings: ModelSettings, policy: LstmPolicy) -> None:
        super().__init__(policy.vocabulary)
        units = settings.units
        self.embedding, self.dropout = policy.embedding, policy.dropout
        self.bridge = Linear(2 * units, 2 * units)
        self.lstm = Lstm(settings.embedding, units)
        self.norm = nn.LayerNorm(units) if settings.copying else nn.Identity()
        self.query_projection = Linear(units, 2 * units, bias=False)
        self.recency_slope = nn.Linear(units, 1) if settings.copying else None
        self.merge_projection = Linear(3 * units, units)
        self.context_attention = (
            _ContextAttention(units, settings.heads, self.dropout) if settings.heads else None
        )
        self.head = CopyHead(policy.vocabulary, units, settings.copying)

    def compute_states(
        self, batch: Batch, encoder_output: Tensor, responses: PackedResponses
    ) -> DecoderOutput:
        inputs = self.dropout(self.embedding(responses.build_inputs(batch.start)))
        initial_state = self.compute_initial_state(batch, encoder_output, responses.target_index)
        lstm_output = _run_bucketed(self.lstm, inputs, responses.lengths, initial_state)
        target_index = responses.target_index[responses.response_index]
        return _BatchAttention(self, batch, encoder_output, target_index)(lstm_output)

    def create_incremental_decoder(
        self, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> IncrementalDecoder:
        return _LstmIncrementalDecoder(self, batch, encoder_output, target_index)

    def compute_initial_state(
        self, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> LstmState:
        """Project the encoder output at each target's last context token."""
        row_offset = batch.row_index[target_index] * encoder_output.shape[1]
        last_index = row_offset + batch.context_length[target_index] - 1
        last_output = encoder_output.flatten(0, 1).index_select(0, last_index)
        hidden, cell = self.bridge(last_output)[None].chunk(2, -1)
        return hidden.tanh(), cell.contiguous()


class _ContextAttention(nn.Module):
    """Multi-head attention that precedes the copy attention.

    It retrieves what the copy depends on, such as the venue whose address is to be copied.
    """

    def __init__(self, units: int, head_count: int, dropout: Dropout) -> None:
        super().__init__()
        self.head_count = head_count
        self.query_projection = Linear(units, 2 * units, bias=False)
        self.recency_slope = nn.Linear(units, head_count)
        # The heads start with a range of distance penalties, from none to strongly local.
        self.recency_slope.bias.data = -torch.linspace(0, 2, head_count)
        self.merge_projection = nn.Sequential(
            Linear(3 * units, 2 * units), nn.ReLU(), Linear(2 * units, units), dropout
        )
        self.norm = nn.LayerNorm(units)

    def split_heads(self, values: Tensor) -> Tensor:
        """Convert [R, positions, width] to [R × heads, positions, width / heads]."""
        return values.unflatten(2, (self.head_count, -1)).transpose(1, 2).flatten(0, 1)

    def forward(
        self, hidden: Tensor, keys: Tensor, by_row: RaggedIndex, mask: Tensor, log_distance: Tensor
    ) -> Tensor:
        query = self.query_projection(hidden) * keys.shape[-1] ** -0.5
        query = self.split_heads(by_row.pad_groups(query))
        slopes = by_row.pad_groups(self.recency_slope(hidden)).mT[..., None]
        bias = torch.addcmul(mask[:, None], slopes, log_distance[:, None]).flatten(0, 1)
        attended = torch.baddbmm(bias, query, keys.mT).softmax(-1) @ keys
        attended = attended.unflatten(0, (-1, self.head_count)).transpose(1, 2).flatten(2)
        merged = self.merge_projection(torch.cat([hidden, by_row.unpad_groups(attended)], -1))
        return self.norm(hidden + merged)


class _BatchAttention:
    """A decoder's attention over one batch, for queries that each belong to a fixed target."""

    def __init__(
        self, decoder: _LstmDecoder, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> None:
        self.decoder = decoder
        self.context_token_ids, token_index = batch.context.unique(return_inverse=True)
        self._set_rows(batch, encoder_output, token_index)
        self._set_targets(target_index)

    def select_queries(self, indices: Tensor) -> None:
        """Keep only the queries at `indices`."""
        target_index = self.target_index[indices]
        if compacted := drop_finished_rows(self.batch, target_index):
            batch, rows = compacted
            self._set_rows(batch, self.encoder_output.index_select(0, rows), self.token_index[rows])
        self._set_targets(target_index)

    def _set_rows(self, batch: Batch, encoder_output: Tensor, token_index: Tensor) -> None:
        self.batch, self.encoder_output, self.token_index = batch, encoder_output, token_index
        if self.decoder.context_attention is not None:
            self.keys = self.decoder.context_attention.split_heads(encoder_output)

    def _set_targets(self, target_index: Tensor) -> None:
        self.target_index = target_index
        self.by_row, distance = self.batch.group_queries(target_index)
        self.mask = (distance < 0) * MASKED_LOGIT
        self.log_distance = distance.clamp(min=0).float().log1p()

    def __call__(self, lstm_output: Tensor) -> DecoderOutput:
        decoder, by_row = self.decoder, self.by_row
        hidden = decoder.norm(lstm_output)
        if decoder.context_attention is not None:
            hidden = decoder.context_attention(
                hidden, self.keys, by_row, self.mask, self.log_distance
            )
        query, bias = decoder.query_projection(hidden), self.mask
        if decoder.recency_slope is not None:
            query = query * query.shape[-1] ** -0.5
            slopes = by_row.pad_groups(decoder.recency_slope(hidden))
            bias = torch.addcmul(bias, slopes, self.log_distance)
        weights = torch.baddbmm(bias, by_row.pad_groups(query), self.encoder_output.mT).softmax(-1)
        attended = by_row.unpad_groups(weights @ self.encoder_output)
        hidden = decoder.merge_projection(torch.cat([hidden, attended], -1)).tanh()
        if decoder.recency_slope is None:  # no copy mechanism
            return DecoderOutput(hidden)
        token_weights = weights.new_zeros(*by_row.shape, len(self.context_token_ids)).scatter_add(
            2, self.token_index[:, None].expand_as(weights), weights
        )
        return DecoderOutput(
            decoder.dropout(hidden), by_row.unpad_groups(token_weights), self.context_token_ids
        )


class _LstmIncrementalDecoder:
    """The LSTM state and attention masks of the active responses."""

    def __init__(
        self, decoder: _LstmDecoder, batch: Batch, encoder_output: Tensor, target_index: Tensor
    ) -> None:
        self.decoder = decoder
        self.state = decoder.compute_initial_state(batch, encoder_output, target_index)
        self.attention = _BatchAttention(decoder, batch, encoder_output, target_index)

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        self.state = self.decoder.lstm.run_step(self.decoder.embedding(tokens), self.state)
        return self.attention(self.state[0][0])

    def select_responses(self, indices: Tensor) -> None:
        self.state = _select_states(self.state, indices)
        self.attention.select_queries(indices)


def _is_mostly_padding(is_token: Tensor) -> bool:
    return bool(2 * is_token.sum() < is_token.numel())


def _select_states(state: LstmState, sequences: Tensor) -> LstmState:
    return state[0].index_select(1, sequences), state[1].index_select(1, sequences)


def _run_bucketed(
    lstm: Lstm, inputs: Tensor, lengths: Tensor, initial_state: LstmState | None = None
) -> Tensor:
    """Run `lstm` on concatenated sequences [N, size], padded in power-of-two length buckets.

    A `PackedSequence` would avoid the padding, but torch has no fused CPU kernel for one.
    """
    buckets = lengths.clamp(min=4).float().log2().ceil()
    sequence_index = torch.repeat_interleave(lengths)
    outputs, token_indices = [], []
    for bucket in buckets.unique():
        in_bucket = buckets == bucket
        sequences, tokens = in_bucket.nonzero()[:, 0], in_bucket[sequence_index].nonzero()[:, 0]
        by_sequence = RaggedIndex(torch.repeat_interleave(lengths[sequences]), len(sequences))
        state = None if initial_state is None else _select_states(initial_state, sequences)
        output, _ = lstm(by_sequence.pad_groups(inputs.index_select(0, tokens)), state)
        outputs.append(by_sequence.unpad_groups(output))
        token_indices.append(tokens)
    return torch.cat(outputs).index_select(0, torch.cat(token_indices).argsort())
