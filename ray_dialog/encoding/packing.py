"""Pack dialogs into rows.

A line is one message with its delimiters. Block t holds the lines of the response at turn t − 1,
any tool results, and user turn t. Target t attends to blocks up to t, so never to itself. If
turns have beliefs, a response's line starts with its state and database matches. The system
prompt starts every row of its dialog. `template_packing` has the rows of a chat template.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog, Reference, Turn
from ray_dialog.encoding.lines import LineEncoder
from ray_dialog.encoding.packer import Packer, ToolValues, make_round_trip_error, mask_keywords
from ray_dialog.encoding.rows import (
    TRUNCATION_FORMATS,
    UNTAGGED,
    EncodedSplit,
    Row,
    RowList,
    Target,
)
from ray_dialog.encoding.template_packing import TemplatePacker
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.tasks.base import Task

_DIALOGS_PER_CHUNK = 200


def encode_dialogs(
    dialogs: Sequence[Dialog],
    task: Task,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    *,
    training: bool = False,
) -> EncodedSplit:
    """Encode `dialogs` in rows of at most `model.window` tokens.

    Every response is a target, unless it is context only or too long. With `training`, a dialog
    of weight 0 has no row, and a target that the vocabulary cannot represent raises UserError,
    because the model could never generate it.
    """
    rows, counts = RowList(), Counter[str]()
    for offset in range(0, len(dialogs), _DIALOGS_PER_CHUNK):
        chunk = list(dialogs[offset : offset + _DIALOGS_PER_CHUNK])
        if training and not (chunk := [dialog for dialog in chunk if dialog.weight]):
            continue
        packer = _create_packer(chunk, task, vocabulary, settings)
        for dialog in chunk:
            for row in packer.iter_rows(dialog, packer.select_targets(dialog)):
                rows.append(row)
                if training:
                    packer.check_round_trips(dialog, row)
        counts += packer.truncation_counts
    return EncodedSplit(dialogs, rows, {key: counts[key] for key in TRUNCATION_FORMATS})


def encode_last_turns(
    dialogs: Sequence[Dialog], task: Task, vocabulary: Vocabulary, settings: ModelSettings
) -> list[Row]:
    """Return one row per dialog, whose only target is its last turn, windowed as in training."""
    packer = _create_packer(dialogs, task, vocabulary, settings)
    return [row for dialog in dialogs for row in packer.iter_rows(dialog, {len(dialog.turns) - 1})]


def encode_all_turns(
    dialogs: Sequence[Dialog], task: Task, vocabulary: Vocabulary, settings: ModelSettings
) -> list[Row]:
    """Return rows with every target turn, however long, in the context of `encode_last_turns`."""
    packer = _create_packer(dialogs, task, vocabulary, settings)
    return [
        row
        for dialog in dialogs
        for row in packer.iter_rows(dialog, {i for i, t in enumerate(dialog.turns) if t.is_target})
    ]


def _create_packer(
    dialogs: Sequence[Dialog], task: Task, vocabulary: Vocabulary, settings: ModelSettings
) -> Packer:
    packer_class = TemplatePacker if vocabulary.chat_format else _LinePacker
    return packer_class(dialogs, task, vocabulary, settings)


class _LinePacker(Packer):
    """Builds the rows of any of `dialogs` from lines that are encoded separately."""

    def __init__(
        self, dialogs: Sequence[Dialog], task: Task, vocabulary: Vocabulary, settings: ModelSettings
    ) -> None:
        self.lines = LineEncoder(dialogs, vocabulary, settings, shares_results=task.lossless_text)
        self.task, self.vocabulary = task, vocabulary
        self.truncation_counts = self.lines.truncation_counts
        self.window = settings.window_tokens
        self.packs_turns = settings.context == "dialog"
        self._checked_texts: set[tuple[str, int]] = set()

    def is_response_too_long(self, dialog: Dialog, turn_index: int) -> bool:
        return self.lines.is_response_too_long(dialog.turns[turn_index])

    def iter_rows(self, dialog: Dialog, target_turns: set[int]) -> Iterator[Row]:
        prompt_ids = self.lines.encode_prompt(dialog)
        capacity = self.window - len(prompt_ids)
        context, block_ends = self._build_context(prompt_ids, dialog, capacity)
        prompt, history = context[:, : len(prompt_ids)], context[:, len(prompt_ids) :]
        references = list(dialog.iter_references())
        tool_values = ToolValues(references[0].value_arrival_turns, self.task)

        def build_row(start: int, targets: list[Target]) -> Row:
            end = start + targets[-1].context_length - len(prompt_ids)
            return Row(
                np.hstack([prompt, history[:, start:end]]), tool_values.limit_values(targets)
            )

        # A packed row restarts half full, which leaves capacity for several more turns.
        retained_tokens = capacity // 2 if self.packs_turns else capacity
        row_start = block_start = 0
        targets: list[Target] = []
        for block_end, turn, reference in zip(block_ends, dialog.turns, references, strict=True):
            if not self.packs_turns or block_end - row_start > capacity:
                if targets:
                    yield build_row(row_start, targets)
                row_start = max(0, block_start - retained_tokens, block_end - capacity)
                targets = []
            if reference.turn in target_turns:
                self.truncation_counts["turns"] += row_start > 0
                context_length = len(prompt_ids) + block_end - row_start
                targets.append(self._build_target(turn, reference, context_length))
            block_start = block_end
        if targets:
            yield build_row(row_start, targets)

    def _build_context(
        self, prompt_ids: list[int], dialog: Dialog, capacity: int
    ) -> tuple[NDArray[np.int32], list[int]]:
        """Return the dialog as one `Row.context`, and each block's end offset after the prompt."""
        ids = list(prompt_ids)
        lines = [(0, len(prompt_ids))] if prompt_ids else []  # (block index, token count)
        tags: list[int] = []
        block_ends = []
        for block, turn in enumerate(dialog.turns):
            previous_turns = dialog.turns[max(0, block - 1) : block]
            responses = (self.lines.encode_response(t, capacity) for t in previous_turns)
            user_line, user_tags = self.lines.encode_user(turn, capacity)
            for line in (*responses, *self.lines.encode_results(turn), user_line):
                ids += line
                lines.append((block, len(line)))
            tags += [UNTAGGED] * (len(ids) - len(user_line) - len(tags)) + user_tags
            block_ends.append(len(ids) - len(prompt_ids))
        if not self.packs_turns:
            # One block and one line, so that the encoder is bidirectional over the entire row.
            lines = [(0, len(ids))]
        line_blocks, line_lengths = np.array(lines).T
        block_index = line_blocks.repeat(line_lengths)
        line_index = np.arange(len(lines)).repeat(line_lengths)
        return np.array([ids, block_index, line_index, tags], dtype=np.int32), block_ends

    def _build_target(self, turn: Turn, reference: Reference, context_length: int) -> Target:
        response, end_id = self.lines.encoded[turn.response], self.vocabulary.end_id
        keyword = [False] * len(response.ids)
        if spans := self.task.find_keyword_spans(turn.response, reference):
            keyword = mask_keywords(response.offsets, spans)
        start_id, state = self.vocabulary.start_id, tuple[int, ...]()
        if turn.belief:
            (start_id,) = self.lines.encoded[turn.belief.matches].ids
            state = (*self.lines.encoded[turn.belief.state].ids, end_id)
        tokens = (*response.ids, end_id)
        return Target(context_length, tokens, (*keyword, False), reference, start_id, state)

    def check_round_trips(self, dialog: Dialog, row: Row) -> None:
        vocabulary = self.vocabulary
        for target in row.targets:
            turn = dialog.turns[target.reference.turn]
            texts = [(turn.response, vocabulary.response_size)]
            if turn.belief:
                texts.append((turn.belief.state, vocabulary.size))
            for text, head_size in texts:
                if (text, head_size) in self._checked_texts:
                    continue
                self._checked_texts.add((text, head_size))
                ids = [token for token in self.lines.encoded[text].ids if token < head_size]
                if (decoded := vocabulary.decode(ids)) != text:
                    raise make_round_trip_error(dialog, target, text, decoded)
