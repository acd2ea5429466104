"""Build a policy from its `PolicySpec`."""

from typing import Any

from ray_dialog.errors import UserError
from ray_dialog.models.base import Policy
from ray_dialog.models.lstm import LstmPolicy
from ray_dialog.models.spec import PolicySpec
from ray_dialog.models.weights import load_weights

CAUSAL_BACKENDS = None, "stock", "uncached"
"""The values of `backbone.get("backend")`, fastest first. None is prefix sharing."""


def import_backbone_class(spec: PolicySpec) -> Any:
    """Return the policy class for `spec.backbone`. This imports transformers, which is slow."""
    from ray_dialog.models import causal_lm, seq2seq, stock_lm

    assert spec.backbone is not None
    model_types = causal_lm.MODEL_TYPES if spec.is_causal else seq2seq.MODEL_TYPES
    if (model_type := spec.backbone["config"]["model_type"]) not in model_types:
        expected = "a decoder-only type" if spec.is_causal else f"one of {model_types}"
        raise UserError(f"The stored model has type {model_type}; expected {expected}.")
    if not spec.is_causal:
        return seq2seq.Seq2SeqPolicy
    classes = causal_lm.CausalPolicy, stock_lm.StockPolicy, stock_lm.UncachedPolicy
    return classes[CAUSAL_BACKENDS.index(spec.backbone.get("backend"))]


def build_policy(spec: PolicySpec) -> Policy:
    """Build the policy of `spec` on the CPU, advancing torch's global random generator.

    A backbone's weights are uninitialized, except that `spec.frozen_weights` are loaded.
    """
    if spec.backbone is None:
        return LstmPolicy(spec.settings, spec.vocabulary, spec.tagged_slots)
    policy_class = import_backbone_class(spec)
    policy = policy_class(spec.backbone, spec.vocabulary, spec.settings.dropout, spec.tagged_slots)
    if spec.frozen_weights and spec.settings.lora_rank:
        load_weights(policy.get_pretrained_module(), spec.frozen_weights)
        policy.enable_lora(spec.settings.lora_rank, spec.backbone.get("trained_tokens", []))
    return policy
