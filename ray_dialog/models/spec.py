"""The description of a policy and the type of its weights. This module does not import torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_dialog.config import ModelSettings
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.tasks.base import Task

Weights = dict[str, NDArray[Any]]
"""Arrays by stored key. Ray shares them without copying, and safetensors stores them."""

_ALIGNMENT_BYTES = 64


def align_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array`, copied if necessary to the 64-byte alignment of torch's allocator.

    Kernels may round differently on unaligned data.
    """
    if array.ctypes.data % _ALIGNMENT_BYTES == 0:
        return array
    buffer = np.empty(array.nbytes + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    aligned = np.ndarray(array.shape, array.dtype, buffer.data, offset)
    aligned[...] = array
    return aligned


@dataclass(frozen=True)
class PolicySpec:
    """The picklable description from which `factory.build_policy` builds a policy."""

    settings: ModelSettings
    vocabulary: Vocabulary
    backbone: dict[str, Any] | None
    """A pretrained model's configuration and tied weight names; None for the LSTM."""
    tagged_slots: int
    """The number of slots that the state tracker tags; 0 for a policy without one."""
    response_limit: int = 64
    """The maximum number of tokens in a generated response."""
    frozen_weights: Weights = field(default_factory=dict, compare=False, repr=False)
    """With LoRA, the backbone's weights. They reach an actor once, and no snapshot holds them."""

    @property
    def is_causal(self) -> bool:
        """Whether the backbone is a decoder-only model."""
        return self.vocabulary.is_causal

    @property
    def backbone_config(self) -> dict[str, Any]:
        """The backbone's transformers configuration; empty for the LSTM."""
        return self.backbone["config"] if self.backbone else {}

    def check_task(self, task: Task) -> None:
        """Raise UserError if the policy was trained on a kind of task other than `task`."""
        for name, meaning, actual, expected in (
            ("tagged_slots", "state tracking", self.tagged_slots, task.tagged_slots),
            ("lossless_text", "chat messages", self.vocabulary.lossless_text, task.lossless_text),
        ):
            if actual != expected:
                raise UserError(
                    f"The stored model was trained on another kind of task: it has {name}={actual} "
                    f"({meaning}), but data.task={task.settings.task} requires {expected}."
                )
