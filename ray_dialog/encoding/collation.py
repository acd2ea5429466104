"""Collate rows into tensors. Responses are concatenated, so they need no padding.

Shapes: R rows of up to S context tokens hold T targets. M responses hold N tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ray_dialog.dialogs import Reference
from ray_dialog.encoding.rows import Row


class RaggedIndex:
    """Convert between a flat list of items and padded groups, keeping each group's order.

    `group_index` [items] assigns each item to one of `group_count` groups. `position` [items] is
    each item's index within its group, and `shape` is (`group_count`, largest group size).
    """

    def __init__(self, group_index: Tensor, group_count: int) -> None:
        counts = torch.bincount(group_index, minlength=group_count)
        rank = group_index.argsort(stable=True).argsort()
        self.position = rank - (counts.cumsum(0) - counts)[group_index]
        self.shape = (group_count, int(counts.max()))
        self._flat_index = group_index * self.shape[1] + self.position

    def pad_groups(self, items: Tensor, padding_value: float = 0) -> Tensor:
        """Convert [items, ...] to [groups, largest group size, ...]."""
        padded = items.new_full((self.shape[0] * self.shape[1], *items.shape[1:]), padding_value)
        return padded.index_copy_(0, self._flat_index, items).unflatten(0, self.shape)

    def unpad_groups(self, padded: Tensor) -> Tensor:
        """Convert [groups, largest group size, ...] to [items, ...]."""
        return padded.flatten(0, 1).index_select(0, self._flat_index)


@dataclass(frozen=True)
class PackedResponses:
    """Token sequences, concatenated without padding. A target may have any number of them."""

    tokens: Tensor  # [N]
    lengths: Tensor  # [M]
    target_index: Tensor  # [M], the target of each response

    @cached_property
    def response_index(self) -> Tensor:
        """[N]: the response that each token belongs to."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def ragged_index(self) -> RaggedIndex:
        """The grouping of the tokens by response."""
        return RaggedIndex(self.response_index, len(self.lengths))

    @cached_property
    def last_index(self) -> Tensor:
        """[M]: the index of each response's last token."""
        return self.lengths.cumsum(0) - 1

    def build_inputs(self, start: Tensor) -> Tensor:
        """Return the decoder inputs [N]: each response shifted right, after its `start` [T]."""
        first_inputs = start[self.target_index[self.response_index]]
        return self.tokens.roll(1).where(self.ragged_index.position > 0, first_inputs)

    def split_values(self, values: Tensor) -> list[list[Any]]:
        """Split per-token `values` [N] into one list for each response."""
        flat_values = iter(values.tolist())
        return [list(islice(flat_values, length)) for length in self.lengths.tolist()]

    def deduplicate(self) -> tuple["PackedResponses", Tensor]:
        """Drop the repeated responses of each target, keeping the first occurrences in order.

        Returns the unique responses, and the index [N] of each original token in their tokens.
        """
        offsets: dict[tuple[int, tuple[int, ...]], int] = {}
        token_indices: list[int] = []
        token_count = 0
        responses = zip(self.target_index.tolist(), self.split_values(self.tokens), strict=True)
        for target, tokens in responses:
            offset = offsets.setdefault((target, tuple(tokens)), token_count)
            token_indices += range(offset, offset + len(tokens))
            token_count = max(token_count, offset + len(tokens))
        targets, token_lists = zip(*offsets, strict=True)
        unique = PackedResponses.from_lists(token_lists, self.tokens.device)
        unique = replace(unique, target_index=self.tokens.new_tensor(targets))
        return unique, self.tokens.new_tensor(token_indices)

    @classmethod
    def from_lists(cls, token_lists: Sequence[Sequence[int]], device: torch.device | str) -> Self:
        """Pack one response for each target, in the targets' order."""
        columns = (
            [token for tokens in token_lists for token in tokens],
            [len(tokens) for tokens in token_lists],
            range(len(token_lists)),
        )
        return cls(*(torch.tensor(column, dtype=torch.long, device=device) for column in columns))

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, leaving their target indices unchanged."""
        return cls(
            torch.cat([part.tokens for part in parts]),
            torch.cat([part.lengths for part in parts]),
            torch.cat([part.target_index for part in parts]),
        )


class TokenFractions(NamedTuple):
    """The fractions of an update's response tokens and keyword tokens that a batch holds.

    The batches' per-token means, weighted by these, sum to the mean over the update.
    """

    response: float = 1.0
    keyword: float = 1.0

    @classmethod
    def from_rows(cls, part: Sequence[Row], whole: Sequence[Row]) -> Self:
        """Divide the gold token counts of the rows in `part` by those of the rows in `whole`."""
        return cls(*(_count_tokens(part) / np.maximum(_count_tokens(whole), 1)).tolist())


def _count_tokens(rows: Sequence[Row]) -> Any:
    targets = (target for row in rows for target in row.targets)
    return np.sum([(len(target.tokens), sum(target.keyword)) for target in targets], axis=0)


@dataclass(frozen=True)
class Batch:
    """Rows, and their padded contexts and packed gold responses as tensors."""

    context: Tensor  # [R, S], 0 at padding
    block: Tensor  # [R, S], -1 at padding
    line: Tensor  # [R, S], -1 at padding
    row_index: Tensor  # [T], the row of each target
    context_length: Tensor  # [T], the number of context tokens that each target attends to
    start: Tensor  # [T], the first decoder input of each target
    gold: PackedResponses
    keyword: Tensor  # [N], the keyword mask over the gold tokens
    references: tuple[Reference, ...]  # [T]
    rows: tuple[Row, ...]  # [R]
    fractions: TokenFractions = TokenFractions()  # noqa: RUF009

    @classmethod
    def from_rows(cls, rows: Sequence[Row], device: torch.device | str = "cpu") -> Self:
        """Collate at least one row on `device`."""
        rows = tuple(rows)
        padded = np.full((3, len(rows), max(row.length for row in rows)), -1)
        for index, row in enumerate(rows):
            padded[:, index, : row.length] = row.context[:3]
        targets = [target for row in rows for target in row.targets]

        def to_tensor(values: Any) -> Tensor:
            return torch.tensor(values, device=device)

        context, block, line = to_tensor(padded)
        return cls(
            context=context.clamp(min=0),
            block=block,
            line=line,
            row_index=to_tensor([index for index, row in enumerate(rows) for _ in row.targets]),
            context_length=to_tensor([target.context_length for target in targets]),
            start=to_tensor([target.start for target in targets]),
            gold=PackedResponses.from_lists([target.tokens for target in targets], device),
            keyword=to_tensor([flag for target in targets for flag in target.keyword]),
            references=tuple(target.reference for target in targets),
            rows=rows,
        )

    def get_token_weights(self, responses: PackedResponses) -> Tensor:
        """Return the `Reference.weight` of each token of `responses`, [N]."""
        weights = [reference.weight for reference in self.references]
        target_index = responses.target_index[responses.response_index]
        return torch.tensor(weights, device=target_index.device)[target_index]

    def group_queries(self, target_index: Tensor) -> tuple[RaggedIndex, Tensor]:
        """Group attention queries by row, given the target of each query.

        Returns the grouping, and distances [R, queries, S] from each context token to the last
        one that the query may attend to. The distance is negative where attention is masked.
        """
        by_row = RaggedIndex(self.row_index[target_index], len(self.context))
        last_positions = by_row.pad_groups(self.context_length[target_index] - 1)
        positions = torch.arange(self.context.shape[1], device=target_index.device)
        return by_row, last_positions[..., None] - positions
