"""Merged prefixes give the logits of separate rows, from fewer tokens."""

import pytest
import torch

from ray_dialog.encoding.collation import Batch
from ray_dialog.models.prefix_tree import PrefixTree
from tests.helpers import ExperimentFixture, assert_close, compute_logits, split_row_by_turn


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_each_distinct_prefix_is_computed_once(kind, backbone):
    fixture = ExperimentFixture(f"model.name={backbone(kind)}")
    rows = [*fixture.rows[:3], *split_row_by_turn(fixture.rows[1])[:2], fixture.rows[0]]
    batch = Batch.from_rows(rows)
    prefixes = {tuple(row.context[0, : end + 1]) for row in rows for end in range(row.length)}
    assert sorted(PrefixTree(batch).position.tolist()) == sorted(len(p) - 1 for p in prefixes)

    expected = compute_logits(fixture.policy, batch)
    fixture.policy.merges_prefixes = True
    assert_close(compute_logits(fixture.policy, batch), expected)
