"""Incremental encoding, against encoding each context from scratch."""

from dataclasses import replace

import pytest
import torch

from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.packing import encode_last_turns
from tests.helpers import ExperimentFixture, assert_close


@pytest.mark.parametrize(
    ("override", "encodes_tokens_once"),
    [("model.window=1024", True), ("model.window=48", False), ("model.context=turn", False)],
)
@pytest.mark.parametrize("kind", ["lstm", "t5"])
@torch.no_grad()
def test_incremental_encoding_matches_a_full_pass(kind, override, encodes_tokens_once, backbone):
    fixture = ExperimentFixture(f"model.name={backbone(kind)}", override)
    encode_incrementally = fixture.policy.create_incremental_encoder()
    policy, token_counts = fixture.policy, []
    embedding = policy.embedding if kind == "lstm" else policy.model.get_encoder().embed_tokens
    for turn_count in range(1, 7):
        indices = [2, 1, 0] if turn_count % 2 else [0, 1, 2]
        dialogs = [fixture.dialogs[index] for index in indices]
        prefixes = [replace(dialog, turns=dialog.turns[:turn_count]) for dialog in dialogs]
        rows = encode_last_turns(prefixes, fixture.task, fixture.vocabulary, fixture.settings.model)
        batch = Batch.from_rows(rows)
        with embedding.register_forward_pre_hook(lambda _, ids: token_counts.append(len(ids[0]))):
            actual = encode_incrementally(batch, indices)
        expected = policy.encode_batch(batch)
        assert_close(actual[batch.block >= 0], expected[batch.block >= 0])
    assert (sum(token_counts) == sum(row.length for row in rows)) == encodes_tokens_once
