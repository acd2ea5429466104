"""Corpus statistics for `data inspect`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray_dialog.dialogs import SPLITS, Dialog
from ray_dialog.tasks.babi import Babi, read_babi_file
from ray_dialog.tasks.base import Task, compute_turn_fingerprints
from ray_dialog.tasks.chat.task import ChatCorpus, ChatTask
from ray_dialog.tasks.reward_statistics import summarize_rewards

_TOP_KEYWORD_COUNT = 20
_COUNT_KEYS = (
    "turns",
    "targets",
    "calls",
    "results",
    "keywords",
    "duplicates",
    "also_in_earlier_split",
    "turns_in_earlier_split",
    "exchanges_in_earlier_split",
)


def read_inspected_splits(task: Task, single_file: Path | None) -> dict[str, Sequence[Dialog]]:
    """Return the non-empty splits by name, each truncated to `data.max_dialogs`.

    `single_file` is the path that the user passed, if any. A lone bAbI file belongs to no split,
    so it is returned under its file name. A chat task skips bad records, and may omit splits.
    """
    if isinstance(task, ChatTask):
        task.is_inspected = task.allows_empty_splits = True
    max_dialogs = task.settings.max_dialogs
    if isinstance(task, Babi) and single_file is not None and not single_file.is_dir():
        return {single_file.name: read_babi_file(single_file)[:max_dialogs]}
    return {
        split: dialogs for split in SPLITS if (dialogs := task.load_dialogs(split)[:max_dialogs])
    }


def summarize_corpus(task: Task, splits: Mapping[str, Sequence[Dialog]]) -> dict[str, Any]:
    """Return totals, per-split statistics, and what was skipped, invalid or shared, as JSON."""
    collector = _StatisticsCollector(task)
    split_statistics = {
        name: collector.summarize_split(name, dialogs) for name, dialogs in splits.items()
    }
    totals = {
        key: sum(statistics[key] for statistics in split_statistics.values())
        for key in ("dialogs", "turns", "calls")
    }
    chat_task = task if isinstance(task, ChatTask) else None
    return totals | {
        "splits": split_statistics,
        "tools": dict(collector.tool_counts.most_common()),
        "commonest_keywords": dict(collector.keyword_counts.most_common(_TOP_KEYWORD_COUNT)),
        "rewards": summarize_rewards(task.reward_scale, splits) if task.reward_scale else None,
        "skipped": task.skip_counts,
        "crossing_id_columns": _find_crossing_id_columns(chat_task.chat_corpus)
        if chat_task
        else {},
        "bad_records": chat_task.bad_records if chat_task else [],
        "bad_record_count": chat_task.bad_record_count if chat_task else 0,
        "split_warning": chat_task.split_warning if chat_task else None,
    }


def _find_crossing_id_columns(corpus: ChatCorpus) -> dict[str, dict[str, int]]:
    """Return the ID columns with a value in several splits, and their counts of distinct values."""
    splits_by_column = defaultdict[str, dict[str, set[str]]](lambda: defaultdict(set))
    for split, indices in corpus.split_indices.items() if corpus.id_values else ():
        for index in indices:
            for column, value in corpus.id_values[index].items():
                splits_by_column[column][value].add(split)
    return {
        column: {"values": len(splits_by_value), "crossing_values": crossing_count}
        for column, splits_by_value in splits_by_column.items()
        if (crossing_count := sum(len(splits) > 1 for splits in splits_by_value.values()))
    }


class _StatisticsCollector:
    """Accumulates tool counts, keyword counts and dialog fingerprints across splits."""

    def __init__(self, task: Task) -> None:
        self.tool_counts = Counter[str]()
        self.keyword_counts = Counter[str]()
        self._task = task
        # The first split of each dialog, of each turn with its history, and of each turn alone.
        self._dialog_splits: dict[int, str] = {}
        self._turn_splits: dict[int, str] = {}
        self._exchange_splits: dict[int, str] = {}

    def summarize_split(self, split_name: str, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        """Return the counts and word lengths of one split, and update the corpus-wide counts."""
        counts = dict.fromkeys(_COUNT_KEYS, 0)
        context_lengths, response_lengths = Counter[int](), Counter[int]()
        for dialog in dialogs:
            self._count_repeats(dialog, split_name, counts)
            context_length = len(dialog.system.split())
            for turn, reference in zip(dialog.turns, dialog.iter_references(), strict=True):
                context_length += len(turn.user.split())
                context_length += sum(len(result.text.split()) for result in turn.results)
                context_lengths[context_length] += 1
                response_length = len(turn.response.split())
                response_lengths[response_length] += 1
                context_length += response_length
                keywords = self._task.count_keywords(turn.response, reference)
                self.keyword_counts.update(keywords)
                self.tool_counts.update(call.name for call in turn.calls)
                counts["turns"] += 1
                counts["targets"] += turn.is_target
                counts["calls"] += len(turn.calls)
                counts["results"] += len(turn.results)
                counts["keywords"] += keywords.total()
        return {
            "dialogs": len(dialogs),
            **counts,
            **_summarize_lengths("context_words", context_lengths),
            **_summarize_lengths("response_words", response_lengths),
        }

    def _count_repeats(self, dialog: Dialog, split_name: str, counts: dict[str, int]) -> None:
        def is_in_earlier_split(first_splits: dict[int, str], fingerprint: int) -> bool:
            return first_splits.setdefault(fingerprint, split_name) != split_name

        prefix_hash = 0
        for turn_hash in compute_turn_fingerprints(dialog):
            prefix_hash = hash((prefix_hash, turn_hash))
            counts["turns_in_earlier_split"] += is_in_earlier_split(self._turn_splits, prefix_hash)
            is_shared_exchange = is_in_earlier_split(self._exchange_splits, turn_hash)
            counts["exchanges_in_earlier_split"] += is_shared_exchange
        counts["duplicates"] += prefix_hash in self._dialog_splits
        counts["also_in_earlier_split"] += is_in_earlier_split(self._dialog_splits, prefix_hash)


def _summarize_lengths(name: str, histogram: Counter[int]) -> dict[str, Any]:
    mean = sum(length * count for length, count in histogram.items()) / histogram.total()
    return {f"mean_{name}": round(mean, 1), f"max_{name}": max(histogram)}
