"""Merge the common prefixes of a batch's rows, such as a system prompt and tool definitions."""

from torch import Tensor

from ray_dialog.encoding.collation import Batch


class PrefixTree:
    """A `RaggedIndex` over a batch's context tokens, with one item for each distinct prefix.

    A causal model without dropout gives equal states to the tokens that end equal prefixes, so it
    needs to compute only one of them. `position` [items] is each item's index within its rows.
    """

    def __init__(self, batch: Batch) -> None:
        row_count, row_length = batch.context.shape
        items: dict[tuple[int, int], int] = {}  # by (preceding item, token)
        item_index, first_occurrences = [0] * (row_count * row_length), list[int]()
        for row_index, row in enumerate(batch.rows):
            item = -1
            for flat_index, token in enumerate(row.context[0].tolist(), row_index * row_length):
                item = item_index[flat_index] = items.setdefault((item, token), len(items))
                if item == len(first_occurrences):
                    first_occurrences.append(flat_index)
        self._item_index = batch.context.new_tensor(item_index).view(row_count, row_length)
        self._flat_index = batch.context.new_tensor(first_occurrences)
        self.position = self._flat_index % row_length

    def pad_groups(self, items: Tensor) -> Tensor:
        """Convert [items, ...] to [R, S, ...]. Padding repeats the first item."""
        return items[self._item_index]

    def unpad_groups(self, padded: Tensor) -> Tensor:
        """Convert [R, S, ...] to [items, ...]."""
        return padded.flatten(0, 1).index_select(0, self._flat_index)
