"""Incremental T5 encoding, with a cache of each layer's keys and values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ray_dialog.models.attention import build_additive_mask, compute_attention
from ray_dialog.models.prefix_cache import CachedEncoder, DialogCache


class CachedT5Encoder(CachedEncoder):
    """Runs a T5 `encoder`. A layer's state is its keys and values, [2, heads, S, size]."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self._encoder = encoder

    def encode_new_tokens(self, caches: Sequence[DialogCache], new_lengths: list[int]) -> Tensor:
        compute_bias, masks = self._encoder.block[0].layer[0].SelfAttention.compute_bias, []
        for cache, new_length in zip(caches, new_lengths, strict=True):
            block, offset = cache.context[1], cache.encoded_length
            bias = compute_bias(new_length, len(block), past_seen_tokens=offset)
            masks.append(build_additive_mask(block[None, offset:, None] >= block) + bias)

        def attend(layer_id: int, *projections: Tensor, **_: float) -> Tensor:
            stacked = torch.stack(projections)[:, :, :, 0].transpose(1, 2)  # [3, heads, N, size]
            outputs = []
            for cache, mask, part in zip(caches, masks, stacked.split(new_lengths, 2), strict=True):
                query, new_keys_values = part[:1], part[1:]
                cached = cache.layer_states.get(layer_id, new_keys_values[:, :, :0])
                keys_values = cache.layer_states[layer_id] = torch.cat([cached, new_keys_values], 2)
                key, value = keys_values[:1], keys_values[1:]
                outputs.append(compute_attention(query, key, value, mask, scaling=1.0)[0])
            return torch.cat(outputs, 1).transpose(0, 1)[:, None]

        # transformers gets each token as a sequence of length 1, so nothing is padded.
        return self._encoder(
            input_ids=torch.cat([cache.new_context[0] for cache in caches])[:, None],
            attention_mask=masks[0].new_zeros(1, 1, 1, 1),  # ignored by `attend`
            attention_override=attend,
        )[0][:, 0]
