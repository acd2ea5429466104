"""Token and truncation counts of a corpus, under a model's tokenizer and window."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.disk_list import Subset
from ray_dialog.encoding.byte_fallback import find_lost_characters
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.encoding.rows import EncodedSplit, Row, get_row_sizes
from ray_dialog.encoding.vocabulary import Vocabulary, iter_texts
from ray_dialog.models.context_window import choose_context_window, fit_context_window
from ray_dialog.tasks.base import Task
from ray_dialog.training.template_inputs import count_skipped_inputs


def compute_token_statistics(
    task: Task, splits: Mapping[str, Sequence[Dialog]], model: ModelSettings, example_count: int = 0
) -> dict[str, Any]:
    """Return the `tokens` section of `data inspect`. The LSTM's vocabulary is the first split's.

    `examples` has the rows of the first `example_count` dialogs, as text with the loss mask.
    `skipped` is what this model leaves out. Training dialogs of weight 0 are not included.
    """
    lost_counts: dict[str, int] = {}
    backbone_config: dict[str, Any] = {}
    if model.is_lstm:
        first_split = next(iter(splits.values()))
        vocabulary = Vocabulary.from_dialogs(first_split, task.symbols, task.lossless_text)
    else:
        from ray_dialog.models.pretrained import fetch_tokenizer  # transformers is slow to import

        config, tokenizer, vocabulary = fetch_tokenizer(model, task)
        backbone_config = config.to_dict()
        character_counts = Counter[str]()
        for text in iter_texts(chain.from_iterable(splits.values())):
            character_counts.update(text)
        characters = (character for character, _ in character_counts.most_common())
        lost_characters = find_lost_characters(tokenizer.backend_tokenizer, characters)
        lost_counts = {character: character_counts[character] for character in lost_characters}
    model = choose_context_window(model, task, vocabulary, backbone_config, splits)
    all_dialogs = chain.from_iterable(splits.values())
    model = fit_context_window(model, vocabulary, backbone_config, all_dialogs)
    read_splits = dict(splits)
    if task.reward_scale and (train := splits.get("train")):
        read_splits["train"] = Subset(train, [i for i, dialog in enumerate(train) if dialog.weight])
    labeled_dialogs = ((name, d) for name, dialogs in read_splits.items() for d in dialogs)
    examples = []
    for name, dialog in islice(labeled_dialogs, example_count):
        rows = encode_dialogs([dialog], task, vocabulary, model).rows
        split_row = _split_template_row if vocabulary.chat_format else _split_row
        segments = [
            [
                {"text": vocabulary.decode_verbatim(tokens), "is_target": is_target}
                for tokens, is_target in split_row(row, vocabulary)
            ]
            for row in rows
        ]
        examples.append({"dialog": dialog.id, "split": name, "rows": segments})
    return {
        "model": model.name,
        "window": model.window_tokens,
        "splits": {
            name: _count_tokens(encode_dialogs(dialogs, task, vocabulary, model))
            for name, dialogs in read_splits.items()
        },
        "lost_characters": lost_counts,
        "repaired": task.lossless_text,
        "examples": examples,
        "skipped": count_skipped_inputs(task, vocabulary, splits.values()),
    }


def _split_template_row(row: Row, vocabulary: Vocabulary) -> list[tuple[Sequence[int], bool]]:
    """Like `_split_row`. A response is shown again as history if the template renders it anew."""
    segments: list[tuple[Sequence[int], bool]] = []
    ids, offset = row.context[0].tolist(), 0
    for target in row.targets:
        context = [*ids[offset : target.context_length], target.start]
        segments += [(context, False), (target.tokens, True)]
        offset = target.context_length + 1
        if tuple(ids[offset : offset + len(target.tokens)]) == target.tokens:
            offset += len(target.tokens)
    return segments


def _split_row(row: Row, vocabulary: Vocabulary) -> list[tuple[Sequence[int], bool]]:
    """Return the row as consecutive segments of ids, each with whether it is a target."""
    ids, prefix = row.context[0].tolist(), vocabulary.message_delimiters.assistant.prefix
    segments: list[tuple[Sequence[int], bool]] = []
    offset = 0
    for target in row.targets:
        segments.append((ids[offset : target.context_length] + prefix, False))
        if target.state:
            segments += [(target.state, True), ([target.start], False)]
        segments.append((target.tokens, True))
        # The next block starts with this response as history, which is not shown twice.
        belief = [*target.state[:-1], target.start] if target.state else []
        end_token_count = int(vocabulary.template is not None)
        history_length = len(prefix) + len(belief) + len(target.tokens) - 1 + end_token_count
        offset = target.context_length + history_length
    return segments


def _count_tokens(split: EncodedSplit) -> dict[str, int]:
    sizes = get_row_sizes(split.rows)
    return {
        "rows": len(split.rows),
        "context_tokens": int(sizes.context_tokens.sum()),
        "response_tokens": int(sizes.target_tokens.sum()),
        "max_response_tokens": int(sizes.max_target_tokens.max(initial=0)),
    } | {f"cut_{key}": count for key, count in split.truncation_counts.items()}
