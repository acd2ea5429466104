"""The base policy and head for Hugging Face backbones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GradientCheckpointingLayer
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.models.attention import ATTENTION_IMPLEMENTATION
from ray_dialog.models.base import DecoderOutput, Head, Policy
from ray_dialog.models.cpu_layers import PackableLayer, apply_linear, replace_layers
from ray_dialog.models.lora import TokenDeltas, add_adapters, add_token_deltas

_DROPOUT_KEYS = (
    *("dropout_rate", "dropout", "attention_dropout", "activation_dropout", "hidden_dropout"),
    *("attn_pdrop", "embd_pdrop", "resid_pdrop"),
)

_CODE_SELECTING_KEYS = (
    *("auto_map", "attn_implementation", "_attn_implementation"),
    *("experts_implementation", "_experts_implementation", "quantization_config"),
)


def build_stock_model(
    auto_class: Any, backbone: dict[str, Any], dropout: float | None = None, **options: Any
) -> Any:
    """Build the fp32 transformers model of `PolicySpec.backbone`, with uninitialized weights.

    `dropout`, if not None, replaces all its dropout rates. `options` go to `from_config`.
    """
    values = _prepare_config(backbone["config"], dropout)
    config = AutoConfig.for_model(**values)
    if "scale_decoder_outputs" in values:  # T5's constructor derives it and ignores the value
        config.scale_decoder_outputs = values["scale_decoder_outputs"]
    with no_init_weights():
        model = auto_class.from_config(config, dtype=torch.float32, **options)
    # Configurations don't say reliably which weights a checkpoint ties, so the spec does.
    for name, source_name in backbone["tied"].items():
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, model.get_parameter(source_name))
    return model


def _prepare_config(config: dict[str, Any], dropout: float | None) -> dict[str, Any]:
    # A stored configuration may be someone else's, so it must not select code to load.
    values = {
        key: _prepare_config(value, dropout) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _CODE_SELECTING_KEYS
    }
    if dropout is not None:
        values |= {key: dropout for key in _DROPOUT_KEYS if key in values}
    if values.get("model_type") == "gpt2" and values["activation_function"] == "gelu_new":
        values["activation_function"] = "gelu_pytorch_tanh"  # the same function, in one kernel
    return values


class _Conv1D(Conv1D, PackableLayer):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""

    weight: Tensor
    bias: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_linear(inputs, self.weight.T, self.bias, self.packed_weights)


class BackbonePolicy(Policy):
    """A policy around a transformers model, whose weights are uninitialized until loaded.

    The constructor's arguments are those of `build_stock_model`.
    """

    uses_stock_attention = False

    def __init__(
        self,
        auto_class: Any,
        backbone: dict[str, Any],
        vocabulary: Vocabulary,
        dropout: float | None,
    ) -> None:
        super().__init__(vocabulary)
        attention: str | None = ATTENTION_IMPLEMENTATION
        if self.uses_stock_attention:  # transformers' default, SDPA, ignores a soft cap
            text_config = backbone["config"].get("text_config") or backbone["config"]
            attention = "eager" if text_config.get("attn_logit_softcapping") else None
        self.model = build_stock_model(auto_class, backbone, dropout, attn_implementation=attention)
        replace_layers(self.model, {Conv1D: _Conv1D})

    def load_pretrained(self, pretrained: Any) -> None:
        """Copy the weights of a stock transformers model."""
        self.model.load_state_dict(pretrained.state_dict())

    def get_pretrained_module(self) -> nn.Module:
        """Return the module whose weights are `PolicySpec.frozen_weights`."""
        return self.model

    def enable_lora(self, rank: int, trained_token_ids: Sequence[int]) -> None:
        """Freeze the backbone, except for new adapters and the embeddings of the given tokens."""
        add_adapters(self.model, rank)
        deltas = add_token_deltas(self.model, trained_token_ids) if trained_token_ids else {}
        for head in list(self.modules()):
            if isinstance(head, BackboneHead):
                head.token_deltas = deltas.get(head.output_projection)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Look up `tokens` in the backbone's input embeddings."""
        return self.model.get_input_embeddings()(tokens)

    def get_blocks(self) -> list[nn.Module]:
        """Return the transformer blocks."""
        return [layer for layer in self.modules() if isinstance(layer, GradientCheckpointingLayer)]


class BackboneHead(Head, PackableLayer):
    """A language-model head, with the scaling, bias and soft cap that `model` has."""

    bias: Tensor | None

    def __init__(
        self, vocabulary: Vocabulary, size: int, model: Any, output_projection: nn.Linear
    ) -> None:
        super().__init__(vocabulary, size)
        self.output_projection = output_projection
        is_scaled = getattr(model.config, "scale_decoder_outputs", False)
        self.scale = model.config.d_model**-0.5 if is_scaled else 1.0
        config = model.config.get_text_config()
        self.scale *= getattr(config, "logit_scale", None) or 1  # Cohere
        self.scale /= getattr(config, "logits_scaling", None) or 1  # Granite
        self.soft_cap = getattr(config, "final_logit_softcapping", None)
        self.token_deltas: TokenDeltas | None = None
        has_bias = hasattr(model, "final_logits_bias")
        self.register_buffer("bias", torch.zeros(size) if has_bias else None)

    def load_pretrained(self, weight: Tensor, bias: Tensor | None) -> None:
        """Copy the leading tokens of `weight` [tokens, width] and `bias` [1, tokens]."""
        self.output_projection.weight.copy_(weight[: len(self.output_projection.weight)])
        if self.bias is not None and bias is not None:
            self.bias.copy_(bias[0, : len(self.bias)])

    def compute_scores(self, states: DecoderOutput) -> Tensor:
        """Project the hidden states onto the vocabulary."""
        hidden, projection = states.hidden * self.scale, self.output_projection
        logits = apply_linear(hidden, projection.weight, projection.bias, self.packed_weights)
        if self.token_deltas is not None:
            logits = self.token_deltas.add_to_logits(hidden, logits)
        logits = logits[:, : len(self.logit_mask)]  # the matrix may have unused extra rows
        if self.soft_cap:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        return logits if self.bias is None else logits + self.bias
