"""Incremental encoding for dialogs that grow turn by turn: each token is encoded once.

No position depends on a later block, so a dialog's cached outputs stay valid.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ray_dialog.encoding.collation import Batch


@dataclass
class DialogCache:
    """One dialog's context, of which the first `encoded_length` tokens have been encoded."""

    context: Tensor  # [3, S]: token ids, block indices and line indices
    encoded_length: int = 0
    outputs: list[Tensor] = field(default_factory=list)  # per call, [new tokens, width]
    layer_states: dict[int, Tensor] = field(default_factory=dict)  # by layer id

    @property
    def new_context(self) -> Tensor:
        """The columns of `context` that are still to be encoded."""
        return self.context[:, self.encoded_length :]

    def is_prefix_of(self, context: Tensor) -> bool:
        """Return whether `context` only appends blocks: not if the window moved or a block grew."""
        length = self.context.shape[1]
        if context.shape[1] <= length or not context[:, :length].equal(self.context):
            return False
        return bool(context[1, length] > context[1, length - 1])


class CachedEncoder(ABC):
    """An `IncrementalEncoder` that encodes only the new tokens of each dialog."""

    def __init__(self) -> None:
        self._caches: dict[int, DialogCache] = {}

    def __call__(self, batch: Batch, dialog_indices: Sequence[int]) -> Tensor:
        """Return the encoder output [R, S, width], given the index of each row's dialog."""
        caches = []
        padded_contexts = torch.stack([batch.context, batch.block, batch.line], 1)
        for index, padded, row in zip(dialog_indices, padded_contexts, batch.rows, strict=True):
            context, cache = padded[:, : row.length], self._caches.get(index)
            if cache is None or not cache.is_prefix_of(context):
                cache = self._caches[index] = DialogCache(context)
            cache.context = context
            caches.append(cache)
        new_lengths = [cache.new_context.shape[1] for cache in caches]
        outputs = self.encode_new_tokens(caches, new_lengths).split(new_lengths)
        for cache, output in zip(caches, outputs, strict=True):
            cache.outputs.append(output)
            cache.encoded_length += len(output)
        return pad_sequence([torch.cat(cache.outputs) for cache in caches], batch_first=True)

    @abstractmethod
    def encode_new_tokens(self, caches: Sequence[DialogCache], new_lengths: list[int]) -> Tensor:
        """Return the outputs [N, width] of each cache's new tokens, and update its layer states."""
