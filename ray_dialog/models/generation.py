"""Sample tokens and generate responses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.models.base import (
    EncoderOutput,
    ResponseDecoder,
    compute_log_probs,
    gather_token_values,
)
from ray_dialog.models.cpu_layers import use_packed_weights

TokenChooser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps a step's active response indices [A], log-probabilities and tokens [A] to new tokens."""


def sample_tokens(
    probabilities: Tensor, count: int, generator: torch.Generator, top_p: float = 1.0
) -> Tensor:
    """Sample ids [N, count] from the `top_p` nucleus of `probabilities` [N, vocabulary].

    `generator` is a CPU generator, whatever the device of `probabilities`.
    """
    device, vocabulary_size = probabilities.device, probabilities.shape[1]
    # In (0, 1], so that a token with zero probability is never the first to reach a quantile.
    quantiles = 1 - torch.rand(len(probabilities), count, generator=generator).to(device)
    if top_p == 1:
        return _invert_cdf(probabilities, quantiles)
    tokens = torch.empty_like(quantiles, dtype=torch.long)
    pending, top_k = torch.arange(len(quantiles), device=device), 1
    # Most positions reach top_p within a few tokens, so top_k grows only for the others.
    while len(pending):
        top_probabilities, top_ids = probabilities.topk(min(top_k, vocabulary_size))
        cumulative = top_probabilities.cumsum(1)
        nucleus = top_probabilities * (cumulative - top_probabilities < top_p)
        tokens[pending] = top_ids.gather(1, _invert_cdf(nucleus, quantiles[pending]))
        incomplete = (cumulative[:, -1] < top_p) & (top_k < vocabulary_size)
        pending, probabilities = pending[incomplete], probabilities[incomplete]
        top_k *= 16
    return tokens


def _invert_cdf(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Return the index at each of `quantiles` [N, count] of unnormalized `weights` [N, k]."""
    cumulative = weights.cumsum(1)
    indices = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])
    return indices.clamp(max=weights.shape[1] - 1)


def generate_responses(
    decoder: ResponseDecoder,
    batch: Batch,
    encoder_output: EncoderOutput,
    max_tokens: int | Tensor,
    count: int = 1,
    generator: torch.Generator | None = None,
    prefixes: PackedResponses | None = None,
    choose_tokens: TokenChooser | None = None,
) -> tuple[PackedResponses, Tensor]:
    """Generate `count` consecutive responses for each target of `batch`, without gradients.

    Args:
        max_tokens: The limit on a response's length: one value, or one per target, [T].
        generator: Samples the tokens. Without it, decoding is greedy.
        prefixes: For each target, the tokens with which its responses must start.
        choose_tokens: Called at every step, to observe or replace its tokens.

    Returns:
        The responses, and the log-probability [N] of each token. At a prefix token, it is that
        of the token that the model chose instead.
    """
    with use_packed_weights(decoder):
        target_index = batch.gold.target_index.repeat_interleave(count)
        device = target_index.device
        incremental = decoder.create_incremental_decoder(batch, encoder_output, target_index)
        active = torch.arange(len(target_index), device=device)
        tokens = batch.start[target_index]
        forced_tokens: Sequence[Tensor] = ()  # per step, [M]; -1 after the end of a prefix
        if prefixes is not None:
            padded_prefixes = prefixes.ragged_index.pad_groups(prefixes.tokens, -1)
            forced_tokens = padded_prefixes[target_index].unbind(1)
        limits = torch.as_tensor(max_tokens, device=device).expand(len(batch.start))[target_index]
        steps = []
        for step in range(int(limits.max())):
            log_probs = compute_log_probs(decoder.head(incremental.decode_step(tokens)))
            if generator is None:
                tokens = log_probs.argmax(-1)
            else:
                tokens = sample_tokens(log_probs.exp(), 1, generator)[:, 0]
            if choose_tokens is not None:
                tokens = choose_tokens(active, log_probs, tokens)
            token_log_probs = gather_token_values(log_probs, tokens)
            if step < len(forced_tokens):
                forced = forced_tokens[step][active]
                tokens = tokens.where(forced < 0, forced)
            steps.append((active, tokens, token_log_probs))
            continues = (tokens != decoder.vocabulary.end_id) & (step + 1 < limits[active])
            unfinished = continues.nonzero()[:, 0]
            if len(unfinished) == 0:
                break
            if len(unfinished) < len(active):
                active, tokens = active[unfinished], tokens[unfinished]
                incremental.select_responses(unfinished)
    response_index, tokens, token_log_probs = map(torch.cat, zip(*steps, strict=True))
    order = response_index.argsort(stable=True)
    responses = PackedResponses(tokens[order], torch.bincount(response_index), target_index)
    return responses, token_log_probs[order]


def generate_text(
    decoder: ResponseDecoder,
    batch: Batch,
    encoder_output: EncoderOutput,
    max_tokens: int,
    prefixes: PackedResponses | None = None,
) -> list[str]:
    """Return each target's greedy response as text; see `generate_responses`."""
    responses, _ = generate_responses(decoder, batch, encoder_output, max_tokens, prefixes=prefixes)
    return list(map(decoder.vocabulary.decode, responses.split_values(responses.tokens)))
