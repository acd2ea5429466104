"""Choose a decoder-only model's backend by comparing its logits with those of transformers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_dialog.dialogs import Reference
from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.rows import Row, Target
from ray_dialog.errors import UserError
from ray_dialog.models.factory import CAUSAL_BACKENDS, import_backbone_class
from ray_dialog.models.spec import PolicySpec
from ray_dialog.patching import override_attribute

_logger = logging.getLogger(__name__)

_WINDOW_ATTRIBUTES = "sliding_window", "attention_chunk_size"
_PROBE_WINDOW = 5
_TOLERANCE = 1e-3
"""Relative to the largest logit."""


def choose_backend(spec: PolicySpec, pretrained: Any) -> PolicySpec:
    """Return `spec` with the fastest backend that gives the logits of the model `pretrained`.

    Raises UserError if none does.
    """
    assert spec.backbone is not None
    pretrained.set_attn_implementation("eager")  # the only one with soft caps and sinks
    batch = _build_probe_batch(spec)
    with torch.no_grad(), _shrink_windows(pretrained):
        expected = torch.cat([_compute_stock_logits(pretrained, batch, t) for t in range(3)])
    for backend in CAUSAL_BACKENDS:
        # The first backend has no key, as in the models of version 0.1.
        candidate = replace(
            spec, backbone=spec.backbone | ({"backend": backend} if backend else {})
        )
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                _check_logits(candidate, pretrained, batch, expected)
        except Exception as error:  # an unknown architecture may raise anything
            reason = str(error).strip().partition("\n")[0]
            continue
        if backend:
            _logger.warning(
                "%s runs on transformers' stock forward pass, which is slower than prefix sharing.",
                spec.settings.name,
            )
        return candidate
    raise UserError(
        f"model.name: {spec.settings.name} is a {pretrained.config.model_type} model, whose logits "
        f"can't be computed from its hidden states and output embeddings ({reason:.200})."
    )


def _build_probe_batch(spec: PolicySpec) -> Batch:
    """Return two rows of unequal length. Of their three targets, the first continues its row."""
    ids = np.random.default_rng(0).integers(spec.vocabulary.size, size=40).tolist()
    reference = Reference("", 0, "", "", (), False, {})

    def build_row(context: list[int], *lengths: int) -> Row:
        targets = (
            Target(n, tuple(ids[n + 1 : n + 4]), (False,) * 3, reference, ids[n], ())
            for n in lengths
        )
        return Row(np.array([context, *[[0] * len(context)] * 3], dtype=np.int32), tuple(targets))

    return Batch.from_rows([build_row(ids[:16], 8, 16), build_row(ids[30:], 10)])


def _compute_stock_logits(pretrained: Any, batch: Batch, target_index: int) -> Tensor:
    length = int(batch.context_length[target_index])
    inputs = batch.gold.split_values(batch.gold.build_inputs(batch.start))[target_index]
    tokens = [*batch.context[batch.row_index[target_index], :length].tolist(), *inputs]
    return pretrained(torch.tensor([tokens]), use_cache=False).logits[0, length:]


def _check_logits(spec: PolicySpec, pretrained: Any, batch: Batch, expected: Tensor) -> None:
    """Raise ValueError unless teacher forcing and incremental decoding both give `expected`."""
    policy = import_backbone_class(spec)(spec.backbone, spec.vocabulary, None, 0).eval()
    policy.model.load_state_dict(pretrained.state_dict(), assign=True)
    decoder, gold = policy.response_decoder, batch.gold
    with _shrink_windows(policy.model):
        encoder_output = policy.encode_batch(batch)
        forced = decoder.head.compute_scores(decoder.compute_states(batch, encoder_output, gold))
        incremental = decoder.create_incremental_decoder(batch, encoder_output, gold.target_index)
        inputs = gold.ragged_index.pad_groups(gold.build_inputs(batch.start)).unbind(1)
        steps = [decoder.head.compute_scores(incremental.decode_step(step)) for step in inputs]
    actual = torch.stack([forced, torch.stack(steps, 1).flatten(0, 1)])
    difference = (actual - expected[:, : actual.shape[2]]).abs().max()
    if not difference <= _TOLERANCE * expected.abs().max():
        raise ValueError(f"they differ by {difference:.2g}")


@contextmanager
def _shrink_windows(model: Any) -> Iterator[None]:
    """Make the attention windows of `model` shorter than the probe's rows."""
    with ExitStack() as stack:
        for owner in (model.config.get_text_config(), *model.modules()):
            for name in _WINDOW_ATTRIBUTES:
                if isinstance(getattr(owner, name, None), int) and getattr(owner, name):
                    stack.enter_context(override_attribute(owner, name, _PROBE_WINDOW))
        yield
