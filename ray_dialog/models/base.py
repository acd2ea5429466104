"""The interface between algorithms and models. `encoding.collation` defines the shape symbols."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.encoding.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ray_dialog.models.state_tracking import StateTracker

MASKED_LOGIT = -1e9
"""A logit whose probability is 0. Unlike −∞, it keeps differences of log-probabilities finite."""

CACHE_COMPACTION_THRESHOLD = 0.7
"""Below this fraction of active rows, attending to the others costs more than copying the cache."""

EncoderOutput = Any
"""A batch's encoded contexts, opaque to everything but the policy and its decoders."""

IncrementalEncoder = Callable[[Batch, Sequence[int]], EncoderOutput]
"""Encodes a batch, given the index of each row's dialog, under which it may cache state."""


class DecoderOutput(NamedTuple):
    """The input of a head, which is much smaller than the logits that it yields."""

    hidden: Tensor  # [N, width]
    attention: Tensor | None = None  # [N, U], the weight on each distinct context token
    context_token_ids: Tensor | None = None  # [U], the ids of those tokens

    def select_tokens(self, tokens: slice) -> "DecoderOutput":
        """Return the output for a slice of the N tokens."""
        attention = None if self.attention is None else self.attention[tokens]
        return DecoderOutput(self.hidden[tokens], attention, self.context_token_ids)


class TokenScores(NamedTuple):
    """How a model predicts N given tokens. Both fields are [N]."""

    log_probs: Tensor
    is_argmax: Tensor

    @classmethod
    def from_log_probs(cls, log_probs: Tensor, tokens: Tensor) -> Self:
        """Evaluate `log_probs` [N, size] at `tokens`. An id of `size` or more has probability 0."""
        in_range = tokens < log_probs.shape[1]
        token_log_probs = gather_token_values(log_probs, tokens * in_range)
        is_argmax = log_probs.detach().max(-1).indices == tokens
        return cls(token_log_probs.where(in_range, MASKED_LOGIT), is_argmax)


class IncrementalDecoder(Protocol):
    """The cached state of responses that are generated in parallel, one token at a time."""

    def decode_step(self, tokens: Tensor) -> DecoderOutput:
        """Consume one token per active response, and return the states that predict the next."""

    def select_responses(self, indices: Tensor) -> None:
        """Keep only the active responses at `indices`."""


class Head(nn.Module, ABC):
    """Map decoder output to fp32 logits for the first `size` tokens, masking suppressed ones."""

    logit_mask: Tensor

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        super().__init__()
        logit_mask = torch.zeros(vocabulary.size)
        logit_mask[vocabulary.suppressed_token_ids] = MASKED_LOGIT
        self.register_buffer("logit_mask", logit_mask[:size], persistent=False)

    def forward(self, states: DecoderOutput) -> Tensor:
        """Return masked logits [N, size]."""
        return self.compute_scores(states).float() + self.logit_mask

    def score_tokens(self, states: DecoderOutput, tokens: Tensor) -> TokenScores:
        """Score one of `tokens` [N] at each state, for losses that need no whole distribution."""
        return TokenScores.from_log_probs(compute_log_probs(self(states)), tokens)

    @abstractmethod
    def compute_scores(self, states: DecoderOutput) -> Tensor:
        """Return unmasked logits [N, size]."""


class ResponseDecoder(nn.Module, ABC):
    """A decoder and its head."""

    head: Head

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @abstractmethod
    def compute_states(
        self, batch: Batch, encoder_output: EncoderOutput, responses: PackedResponses
    ) -> DecoderOutput:
        """Return the state that predicts each token of `responses`, under teacher forcing."""

    @abstractmethod
    def create_incremental_decoder(
        self, batch: Batch, encoder_output: EncoderOutput, target_index: Tensor
    ) -> IncrementalDecoder:
        """Start one response for each entry of `target_index` [M]."""

    def compute_logits(
        self, batch: Batch, encoder_output: EncoderOutput, responses: PackedResponses
    ) -> Tensor:
        """Return logits [N, vocabulary] for the tokens of `responses`, under teacher forcing."""
        return self.head(self.compute_states(batch, encoder_output, responses))

    def score_responses(
        self, batch: Batch, encoder_output: EncoderOutput, responses: PackedResponses
    ) -> TokenScores:
        """Score the tokens of `responses`, under teacher forcing."""
        states = self.compute_states(batch, encoder_output, responses)
        return self.head.score_tokens(states, responses.tokens)


class Policy(nn.Module, ABC):
    """An encoder, whose output the response decoder and the optional state tracker share."""

    response_decoder: ResponseDecoder
    state_tracker: "StateTracker | None"

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @abstractmethod
    def encode_batch(self, batch: Batch) -> EncoderOutput:
        """Encode the contexts so that no position depends on a later block."""

    def get_context_states(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the hidden state of each context token, [R, S, width]."""
        return encoder_output

    def create_incremental_encoder(self) -> IncrementalEncoder:
        """Return an `encode_batch` for dialogs that grow turn by turn, which may reuse work."""
        return lambda batch, _: self.encode_batch(batch)

    @abstractmethod
    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the input embeddings of `tokens`."""

    @abstractmethod
    def get_blocks(self) -> list[nn.Module]:
        """Return the layers that hold most of the activations."""

    def enable_gradient_checkpointing(self) -> None:
        """Recompute each block's activations in the backward pass.

        transformers' checkpointing is not used, because evaluation mode (no dropout) disables it.
        """
        for block in self.get_blocks():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def drop_finished_rows(batch: Batch, target_index: Tensor) -> tuple[Batch, Tensor] | None:
    """Return `batch` with only the rows of `target_index`, and their indices, if that saves time.

    Only the fields that `Batch.group_queries` reads are updated.
    """
    active_rows = batch.row_index[target_index].unique()
    if len(active_rows) >= CACHE_COMPACTION_THRESHOLD * len(batch.context):
        return None
    row_index = torch.searchsorted(active_rows, batch.row_index)
    return replace(batch, context=batch.context[active_rows], row_index=row_index), active_rows


def compute_log_probs(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Normalize `logits` at `temperature`. Samplers and learners both use this, so they agree."""
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def gather_token_values(values: Tensor, tokens: Tensor) -> Tensor:
    """Index `values` [N, vocabulary] at `tokens` [N] or [N, k]; the result has their shape."""
    return values.gather(1, tokens.reshape(len(tokens), -1)).reshape(tokens.shape)
