"""LoRA adapters on every linear layer of a backbone except its head, and trainable token rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ray_dialog.errors import UserError
from ray_dialog.models.spec import Weights
from ray_dialog.models.weights import copy_arrays

_ADAPTER_SCALE = 2
"""LoRA's alpha divided by its rank."""


class TokenDeltas(nn.Module):
    """A trainable change to the rows `token_ids` of a frozen embedding matrix.

    peft's trainable tokens copy the whole matrix in each call, and so in each decoding step.
    """

    token_ids: Tensor

    def __init__(self, token_ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.delta = nn.Parameter(torch.zeros(len(token_ids), width))

    def add_to_embeddings(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """A forward hook for an embedding `layer`, which may scale its output."""
        is_token = (inputs[0][..., None] == self.token_ids).to(self.delta.dtype)
        return output + is_token @ self.delta * getattr(layer, "embed_scale", 1)

    def add_to_logits(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Correct the `logits` [N, tokens] that the frozen matrix gives for `hidden` [N, width]."""
        return logits.index_add(1, self.token_ids, (hidden @ self.delta.T).to(logits.dtype))


def _build_lora_config(model: Any, rank: int, **options: Any) -> Any:
    from peft import LoraConfig  # slow to import

    return LoraConfig(
        r=rank,
        lora_alpha=_ADAPTER_SCALE * rank,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
        **options,
    )


def add_adapters(model: Any, rank: int) -> None:
    """Add adapters of `rank` to a transformers `model` in place, and freeze its other weights."""
    from peft import inject_adapter_in_model

    try:
        inject_adapter_in_model(_build_lora_config(model, rank), model)
    except ValueError as error:
        raise UserError(f"model.lora_rank: peft can't adapt this model. {error}") from None


def add_token_deltas(model: Any, token_ids: Sequence[int]) -> dict[nn.Module, TokenDeltas]:
    """Make the rows `token_ids` trainable, and return the deltas by embedding layer.

    Input embeddings apply them at once. The caller applies those of the output layer.
    """
    layers, matrices = _get_embedding_layers(model), get_embedding_matrices(model)
    deltas = {matrix: TokenDeltas(token_ids, matrix.shape[1]) for matrix in matrices}
    model.token_deltas = nn.ModuleList(deltas.values())
    for layer in layers[:-1]:
        layer.register_forward_hook(deltas[layer.weight].add_to_embeddings)
    return {layer: deltas[layer.weight] for layer in layers}


def build_peft_model(model: Any, rank: int, token_ids: Sequence[int], weights: Weights) -> Any:
    """Wrap a stock decoder-only `model` in a `PeftModel` with a policy's trained `weights`.

    `weights` has transformers' keys, and the deltas of the rows `token_ids`.
    """
    from peft import get_peft_model

    trained_rows = {}
    if token_ids:  # peft stores whole rows, and takes their initial values from the matrices
        names = {parameter: name for name, parameter in model.named_parameters()}
        for index, matrix in enumerate(get_embedding_matrices(model)):
            matrix.data[token_ids] += torch.tensor(weights[f"token_deltas.{index}.delta"])
            trained_rows[names[matrix].removesuffix(".weight")] = token_ids
    options = {"task_type": "CAUSAL_LM", "trainable_token_indices": trained_rows or None}
    peft_model = get_peft_model(model, _build_lora_config(model, rank, **options))
    adapters = {name: array for name, array in weights.items() if ".lora_" in name}
    copy_arrays({name: p for name, p in model.named_parameters() if ".lora_" in name}, adapters)
    return peft_model


def get_embedding_matrices(model: Any) -> list[Any]:
    """Return the distinct input and output embedding parameters of `model`."""
    return list(dict.fromkeys(layer.weight for layer in _get_embedding_layers(model)))


def _get_embedding_layers(model: Any) -> list[Any]:
    """Return the distinct input embedding layers of `model`, and last its output layer."""
    modules = [model]
    if model.config.is_encoder_decoder:
        modules += [model.get_encoder(), model.get_decoder()]
    input_layers = dict.fromkeys(module.get_input_embeddings() for module in modules)
    return [*input_layers, model.get_output_embeddings()]


def merge_adapters(module: nn.Module) -> None:
    """Add any adapters of `module` into its frozen weights, for faster inference only."""
    for layer in module.modules():
        if hasattr(layer, "lora_A"):
            layer.merge()  # type: ignore[operator]
