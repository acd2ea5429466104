"""The LSTM's output layer: a softmax over the vocabulary, mixed with attention on the context."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.models.base import DecoderOutput, Head, TokenScores
from ray_dialog.models.cpu_layers import Linear, apply_linear

_MIN_ATTENTION = 1e-20
"""Keeps the logarithm finite for a token that only other rows contain."""


class CopyHead(Head):
    """With `copying`, p = (1 − gate) × softmax + gate × attention; otherwise only the softmax.

    Copying changes the U distinct context tokens, which are few, so only their columns are mixed.
    """

    probe_ids: Tensor
    """The end token, and then the suppressed tokens."""

    def __init__(self, vocabulary: Vocabulary, units: int, copying: bool) -> None:
        super().__init__(vocabulary, vocabulary.size)
        self.output_projection = Linear(units, vocabulary.size)
        self.copy_gate = nn.Linear(units, 1) if copying else None
        probe_ids = torch.tensor([vocabulary.end_id, *vocabulary.suppressed_token_ids])
        self.register_buffer("probe_ids", probe_ids, persistent=False)

    def compute_scores(self, states: DecoderOutput) -> Tensor:
        """Return log(p / (1 − gate)), [N, size]."""
        logits = self.output_projection(states.hidden)
        if (context_ids := states.context_token_ids) is None:
            return logits
        generated = logits.float().log_softmax(-1)
        mixed = generated.index_select(1, context_ids).logaddexp(self._compute_copy_scores(states))
        return generated.index_copy(1, context_ids, mixed)

    def score_tokens(self, states: DecoderOutput, tokens: Tensor) -> TokenScores:
        """Equal to `Head.score_tokens`, with a third of its passes over the vocabulary."""
        if (context_ids := states.context_token_ids) is None:
            return super().score_tokens(states, tokens)
        weight, bias, mask = (
            self.output_projection.weight,
            self.output_projection.bias,
            self.logit_mask,
        )
        # This softmax has only the allowed tokens, unlike that of `compute_scores`.
        generated = apply_linear(states.hidden, weight, bias + mask).float().log_softmax(-1)
        # One gather, because each has a vocabulary-wide gradient.
        shared_ids = torch.cat([self.probe_ids[:1], context_ids]).expand(len(tokens), -1)
        columns = generated.gather(1, torch.cat([tokens[:, None], shared_ids], 1))
        own, end, context = columns.split([1, 1, len(context_ids)], 1)

        # The end token's logit and probability give the normalizer, hence the allowed tokens' mass.
        probes = apply_linear(states.hidden, weight[self.probe_ids], bias[self.probe_ids]).float()
        log_odds = probes[:, :1] - end - probes[:, 1:].logsumexp(1, keepdim=True)
        copied = self._compute_copy_scores(states) - logsigmoid(log_odds) + mask[context_ids]
        mixed, is_own = context.logaddexp(copied), context_ids == tokens[:, None]
        scores = torch.where(is_own.any(1), (mixed * is_own).sum(1), own[:, 0])
        best = torch.maximum(mixed.detach().amax(1), generated.detach().amax(1))
        return TokenScores(scores - softplus(copied.logsumexp(1)), scores == best)

    def _compute_copy_scores(self, states: DecoderOutput) -> Tensor:
        """Return log(gate / (1 − gate) × attention), [N, U]."""
        assert self.copy_gate is not None
        assert states.attention is not None
        log_attention = (states.attention.float() + _MIN_ATTENTION).log()
        return self.copy_gate(states.hidden).float() + log_attention
