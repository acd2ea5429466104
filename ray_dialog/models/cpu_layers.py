"""Faster replacements for stock layers, mostly for CPUs, and packed weights for decoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

_USE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_MAX_PACKED_BYTES = 2**30


class PackedWeights:
    """Copies of weights in oneDNN's layout, made on first use, up to `_MAX_PACKED_BYTES`.

    Without them, converting the layout takes half of each matrix product in decoding.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}
        self._free_bytes = _MAX_PACKED_BYTES

    def get_weight(self, weight: Tensor) -> Tensor:
        """Return the packed copy of `weight`, or `weight` itself if the budget is exhausted."""
        address = weight.data_ptr()
        if address not in self._copies and weight.nbytes <= self._free_bytes:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            if self._copies.setdefault(address, packed) is packed:  # or another thread was first
                self._free_bytes -= weight.nbytes
        return self._copies.get(address, weight)


class PackableLayer(nn.Module):
    """A layer that passes its `packed_weights` to `apply_linear`."""

    packed_weights: PackedWeights | None = None


def attach_packed_weights(module: nn.Module) -> list[PackableLayer]:
    """Give one new `PackedWeights` to the layers of `module` that have none, and return them.

    The weights must not change afterwards. Several threads may then run inference on `module`.
    """
    packed_weights = PackedWeights()
    layers = [
        layer
        for layer in module.modules()
        if isinstance(layer, PackableLayer) and layer.packed_weights is None
    ]
    for layer in layers:
        layer.packed_weights = packed_weights
    return layers


@contextmanager
def use_packed_weights(module: nn.Module) -> Iterator[None]:
    """Run `module` with packed weights and without gradients. No weight may change meanwhile.

    Layers that already have packed weights keep them, so this nests.
    """
    layers = attach_packed_weights(module)
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.packed_weights = None


def _multiply_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `left @ right.T + bias` with oneDNN, without autograd."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer whose forward and backward products run in oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _multiply_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        output_grad = output_grad.contiguous()
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            _multiply_transposed(output_grad, weight.T) if needs_input_grad else None,
            _multiply_transposed(output_grad.T, inputs.T) if needs_weight_grad else None,
            output_grad.sum(0) if needs_bias_grad else None,
        )


def apply_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    packed_weights: PackedWeights | None = None,
) -> Tensor:
    """Compute `functional.linear`, with oneDNN for fp32 on CPUs that have AVX-512.

    torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD cores.
    `packed_weights` applies only while gradients are disabled.
    """
    is_fp32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_USE_ONEDNN and inputs.is_cpu and is_fp32):
        return functional.linear(inputs, weight, bias)
    flat_inputs = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if packed_weights is None or torch.is_grad_enabled():
        outputs = _OneDnnLinear.apply(flat_inputs, weight, bias)
    else:
        outputs = _multiply_transposed(flat_inputs, packed_weights.get_weight(weight), bias)
    return outputs.unflatten(0, inputs.shape[:-1])


def sample_dropout_mask(inputs: Tensor, rate: float) -> Tensor:
    """Return a uint8 mask shaped like `inputs`, which is 0 with probability `rate`.

    Random number generation dominates the cost, so each 64-bit sample decides four elements.
    """
    random_bits = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    samples = random_bits.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    return (samples >= int(rate * 2**16) - 2**15).view(torch.uint8)


class _ByteMaskDropout(torch.autograd.Function):
    """Dropout that saves one byte per element, where torch's saves four on CPUs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, rate: float) -> Tensor:
        mask = sample_dropout_mask(inputs, rate)
        ctx.save_for_backward(mask)
        ctx.scale = 1 / (1 - rate)
        return mask.to(inputs.dtype).mul_(ctx.scale).mul_(inputs)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
        (mask,) = ctx.saved_tensors
        return mask.to(output_grad.dtype).mul_(ctx.scale).mul_(output_grad), None


def apply_dropout(inputs: Tensor, rate: float) -> Tensor:
    """Zero elements with probability `rate`, and scale the others by 1 / (1 − `rate`)."""
    if rate == 0:
        return inputs
    if inputs.is_cpu:
        return _ByteMaskDropout.apply(inputs, rate)
    return functional.dropout(inputs, rate)


class Linear(nn.Linear, PackableLayer):
    """`nn.Linear` through `apply_linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias, self.packed_weights)


class Dropout(nn.Dropout):
    """`nn.Dropout` through `apply_dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p) if self.training else input


class RmsNorm(nn.Module):
    """T5's layer norm, as a single kernel on GPUs."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.rms_norm(inputs, self.weight.shape, self.weight, self.variance_epsilon)


class Lstm(nn.LSTM):
    """A batch-first LSTM, in fp32 on CPUs because oneDNN's bf16 kernel needs AVX-512."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, batch_first=True)

    def train(self, mode: bool = True) -> Self:
        """Stay in training mode: cuDNN has no backward pass otherwise, and there is no dropout."""
        return self

    def forward(self, input: Any, hx: Any = None) -> Any:
        with torch.autocast("cpu", enabled=False):
            state = None if hx is None else tuple(tensor.float() for tensor in hx)
            return super().forward(input.float(), state)

    def run_step(self, inputs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Advance `state` by `inputs` [sequences, size], without `forward`'s set-up cost."""
        with torch.autocast("cpu", enabled=False):
            cell_state = [tensor[0].float() for tensor in state]
            hidden, cell = torch.lstm_cell(inputs.float(), cell_state, *self.parameters())
        return hidden[None], cell[None]


def replace_layers(model: nn.Module, extra_replacements: dict[type, type]) -> None:
    """Switch the linear and dropout layers of `model`, and `extra_replacements`, to new classes.

    Reassigning `__class__` preserves parameter names and tied weights.
    """
    replacements: dict[type, type] = {nn.Linear: Linear, nn.Dropout: Dropout, **extra_replacements}
    for module in model.modules():
        module.__class__ = replacements.get(type(module), type(module))
