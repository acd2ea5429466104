"""The attention implementation of Hugging Face backbones, and its choice of kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

from ray_dialog.encoding.collation import RaggedIndex
from ray_dialog.models.base import MASKED_LOGIT
from ray_dialog.models.cpu_attention import compute_tiled_attention

ATTENTION_IMPLEMENTATION = "ray_dialog"

# Not cuDNN: it builds a plan for each new shape, and nearly every batch or decoding step has one.
_FUSED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MASK_STRIDE_ALIGNMENT = 8

AttentionOverride = Callable[..., Tensor]
"""Replaces a layer's attention: called with (layer id, query, key, value, scaling=, dropout=),
and with window= if the layer has a sliding window."""


class QueryLayout(NamedTuple):
    """Two groupings of a decoder's tokens, between which cross-attention converts its queries."""

    by_sequence: RaggedIndex
    """By decoder input sequence, as self-attention needs them."""
    by_row: RaggedIndex
    """By context row, as cross-attention needs them."""


class BiasedMaskCache:
    """The sum of mask and position bias for one forward pass; a stack's layers all share it."""

    def __init__(self) -> None:
        # Weak keys: with gradient checkpointing the graph holds this cache, and a sum holds the
        # graph, so a strong reference would be a cycle that is never collected.
        self._sums = WeakIdKeyDictionary()

    def get_sum(self, mask: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `mask + bias` in `dtype`, with the stride alignment that fused kernels need."""
        if bias not in self._sums:
            key_count = bias.shape[3]
            biased_mask = mask.to(dtype) + bias.to(dtype).contiguous()
            padding = (0, -key_count % _MASK_STRIDE_ALIGNMENT)
            self._sums[bias] = functional.pad(biased_mask, padding)[..., :key_count]
        return self._sums[bias]


def build_additive_mask(allowed: Tensor) -> Tensor:
    """Convert booleans [batch, queries, keys] to an additive mask [batch, 1, queries, keys]."""
    return torch.where(allowed, 0.0, MASKED_LOGIT)[:, None]


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    mask_cache: BiasedMaskCache | None = None,
) -> Tensor:
    """Compute attention over [batch, heads, positions, size] with the device's fastest kernel.

    `mask` is additive; None means causal. `bias` is T5's position bias [1, heads, queries, keys].
    Several query heads may share each key head. Only GPUs use `mask_cache`.
    """
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1:
        key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
    if not query.is_cpu:
        return compute_fused_attention(query, key, value, mask, scaling, dropout, bias, mask_cache)
    query_count, key_count = query.shape[2], key.shape[2]
    if dropout or (bias is not None and query_count > 1):
        if mask is None:
            mask = torch.full((1, 1, key_count, key_count), MASKED_LOGIT).triu(1)
        return compute_tiled_attention(query * scaling, key, value, mask, bias, dropout)
    if mask is not None and bias is not None:
        mask = mask + bias
    # The fused CPU kernel is several times slower for a single query in bf16.
    if query.dtype == torch.bfloat16 and query_count == 1 and mask is not None:
        return ((query * scaling) @ key.mT + mask).softmax(-1) @ value
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scaling
    )


def compute_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    mask_cache: BiasedMaskCache | None = None,
) -> Tensor:
    """Run `compute_attention` with a mask in the layout that torch's fused GPU kernels accept."""
    if mask is not None and bias is not None:
        mask = (mask_cache or BiasedMaskCache()).get_sum(mask, bias, query.dtype)
    elif mask is not None:
        mask = mask.expand(-1, -1, -1, key.shape[2]).contiguous()
    with sdpa_kernel(_FUSED_KERNELS):
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scaling
        )


def _run_attention_layer(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout: float = 0.0,
    scaling: float = 1.0,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    query_layout: QueryLayout | None = None,
    mask_cache: BiasedMaskCache | None = None,
    attention_override: AttentionOverride | None = None,
    **other_options: Any,
) -> tuple[Tensor, None]:
    """Map [batch, heads, positions, size] to [batch, positions, heads, size] for transformers.

    transformers forwards the last three named arguments from the call of the encoder or decoder.
    """
    if attention_override:
        # A parity check may miss these, since their effect can be small on short inputs.
        if any(other_options.get(name) is not None for name in ("softcap", "s_aux")):
            raise NotImplementedError("attention with a soft cap or sinks")
        options = {"window": sliding_window} if sliding_window else {}
        output = attention_override(
            id(module), query, key, value, scaling=scaling, dropout=dropout, **options
        )
        return output, None
    if query_layout is None or module.is_causal:
        output = compute_attention(
            query, key, value, mask, scaling, dropout, position_bias, mask_cache
        )
        return output.transpose(1, 2), None
    by_sequence, by_row = query_layout  # cross-attention, whose position bias is zero
    query = by_row.pad_groups(by_sequence.unpad_groups(query.transpose(1, 2))).transpose(1, 2)
    output = compute_attention(query, key, value, mask, scaling, dropout).transpose(1, 2)
    return by_sequence.pad_groups(by_row.unpad_groups(output)), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _run_attention_layer)
