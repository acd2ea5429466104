"""Turn-level metrics: the six of the mixed policy gradient paper, and keyword F1.

All range from 0 to 100.
"""

import hashlib
import inspect
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Reference
from ray_dialog.formats.base import MessageFormat
from ray_dialog.tasks.episode_metrics import (
    EPISODE_GUARD_METRICS,
    SUCCESS_METRIC,
    compute_episode_metrics,
)
from ray_dialog.tasks.metric_counts import (
    BLEU_STATISTIC_COUNT,
    MAX_FAILURES,
    DialogScores,
    Failure,
    MetricCounts,
    MetricSet,
    compute_corpus_bleu,
    compute_percentage,
    count_bleu_statistics,
)

ResponsePairs = Sequence[tuple[Reference, str]]
"""(reference, generated response) for each scored turn of one dialog."""

_TURN_STATISTIC_COUNT = 7
_TURN_BLOCK_SIZE = 1 + _TURN_STATISTIC_COUNT + BLEU_STATISTIC_COUNT
_METRIC_METHODS = "parse_response", "parse_calls", "count_keywords", "find_keyword_spans"


def get_metric_definition(settings: DataSettings) -> dict[str, Any]:
    """Return the settings that the metrics of given responses depend on, by dotted key.

    A custom task may override how calls and keywords are found, so its name is one of them.
    """
    task = "chat" if settings.task == "sgd" else settings.task
    has_patterns = task not in ("demo", "babi", "multiwoz")
    patterns = sorted(set(settings.keywords)) if has_patterns else []
    return {"data.task": task, "data.keywords": patterns}


def describe_metric_code(message_format: MessageFormat) -> dict[str, str]:
    """Return a hash of the source of each custom method that the metrics call."""
    hashes = {}
    for name in _METRIC_METHODS:
        method = getattr(message_format, name)
        if not method.__module__.startswith("ray_dialog."):
            with suppress(OSError):  # A class from an interactive session has no source.
                source = inspect.getsource(method).encode()
                hashes[f"the hash of {name}"] = hashlib.sha256(source).hexdigest()[:12]
    return hashes


def score_responses(
    message_format: MessageFormat, dialogs: Sequence[ResponsePairs]
) -> DialogScores:
    """Return each dialog's counts for `compute_turn_metrics`, and the first failed dialogs."""
    metric_counts = [_count_dialog_statistics(message_format, pairs) for pairs in dialogs]
    failures = filter(None, (_find_failure(message_format, pairs) for pairs in dialogs))
    return DialogScores(metric_counts, list(islice(failures, MAX_FAILURES)))


def _is_correct(message_format: MessageFormat, reference: Reference, response: str) -> bool:
    words = message_format.parse_response(response)[0].split()
    gold_words = message_format.parse_response(reference.response)[0].split()
    return words == gold_words and message_format.parse_calls(response) == reference.calls


def _find_failure(message_format: MessageFormat, pairs: ResponsePairs) -> Failure | None:
    error_count = sum(not _is_correct(message_format, *pair) for pair in pairs)
    if not error_count or pairs[0][0].is_failed:  # Differing from a failed dialog is no error.
        return None
    return Failure(
        dialog=pairs[0][0].dialog,
        reason=f"{error_count} of {len(pairs)} responses differ from the gold ones",
        turns=[(reference.user, reference.response, response) for reference, response in pairs],
    )


def _count_dialog_statistics(message_format: MessageFormat, pairs: ResponsePairs) -> MetricCounts:
    turn_counts = [[0] * _TURN_STATISTIC_COUNT]  # A dialog may have no scored turn.
    turn_counts += [_count_turn_statistics(message_format, *pair) for pair in pairs]
    bleu_statistics = count_bleu_statistics(
        [response for _, response in pairs], [reference.response for reference, _ in pairs]
    )
    return [len(pairs), *map(sum, zip(*turn_counts, strict=True)), *bleu_statistics]


def _count_turn_statistics(
    message_format: MessageFormat, reference: Reference, response: str
) -> MetricCounts:
    """Return one turn's counts, in the order that `compute_turn_metrics` unpacks them."""
    calls = message_format.parse_calls(response)
    keywords = message_format.count_keywords(response, reference)
    gold_keywords = message_format.count_keywords(reference.response, reference)
    return [
        _is_correct(message_format, reference, response),
        (keywords & gold_keywords).total(),
        keywords.total() + gold_keywords.total(),
        bool(calls),
        bool(reference.calls),
        bool(calls and reference.calls),
        bool(calls) and calls == reference.calls,
    ]


def compute_turn_metrics(counts: MetricCounts) -> dict[str, float]:
    """Compute the turn-level metrics from summed per-dialog counts."""
    (
        turn_count,
        correct_turns,
        matched_keywords,
        total_keywords,  # generated plus gold
        generated_call_turns,
        gold_call_turns,
        true_positive_turns,  # both responses make a call
        exact_match_turns,
        *bleu_statistics,
    ) = counts
    return {
        "accuracy": compute_percentage(correct_turns, turn_count),
        "bleu": compute_corpus_bleu(bleu_statistics),
        "keyword_f1": compute_percentage(2 * matched_keywords, total_keywords),
        "api_precision": compute_percentage(true_positive_turns, generated_call_turns),
        "api_recall": compute_percentage(true_positive_turns, gold_call_turns),
        "api_f1": compute_percentage(
            2 * true_positive_turns, generated_call_turns + gold_call_turns
        ),
        "api_exact_match": compute_percentage(exact_match_turns, true_positive_turns),
    }


def compute_tool_metrics(
    message_format: MessageFormat, dialogs: Sequence[ResponsePairs]
) -> dict[str, dict[str, float]]:
    """Return call counts and metrics by tool name, the tool with the most gold calls first.

    A generated call matches at most one gold call of its turn: by name, or exactly.
    """
    gold, generated, matched, exact = (Counter[str]() for _ in range(4))
    for reference, response in chain.from_iterable(dialogs):
        calls = message_format.parse_calls(response)
        gold_names, names = (Counter(c.name for c in group) for group in (reference.calls, calls))
        gold += gold_names
        generated += names
        matched += gold_names & names
        exact.update(call.name for call in (Counter(reference.calls) & Counter(calls)).elements())
    return {
        name: {
            "gold": gold[name],
            "generated": generated[name],
            "precision": compute_percentage(matched[name], generated[name]),
            "recall": compute_percentage(matched[name], gold[name]),
            "f1": compute_percentage(2 * matched[name], generated[name] + gold[name]),
            "exact_match": compute_percentage(exact[name], matched[name]),
        }
        for name in sorted(gold | generated, key=lambda name: (-gold[name], name))
    }


def compute_dialog_metrics(counts: MetricCounts) -> dict[str, float]:
    """Compute the turn-level metrics, and those of episodes if `counts` continue with theirs."""
    turn_counts, episode_counts = counts[:_TURN_BLOCK_SIZE], counts[_TURN_BLOCK_SIZE:]
    episode_metrics = compute_episode_metrics(episode_counts) if episode_counts else {}
    return episode_metrics | compute_turn_metrics(turn_counts)


TURN_METRICS = MetricSet(
    ("accuracy", "bleu", "keyword_f1", "api_f1", "api_exact_match", SUCCESS_METRIC),
    compute_dialog_metrics,
    EPISODE_GUARD_METRICS,
)
