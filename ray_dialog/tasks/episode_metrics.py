"""Metrics of whole episodes, which the policy generates in an environment on its own history."""

from collections import defaultdict
from collections.abc import Sequence

from ray_dialog.dialogs import Dialog, Turn, iter_turn_positions
from ray_dialog.formats.base import MessageFormat
from ray_dialog.tasks.call_outcome import CallCounts, classify_calls, count_target_calls
from ray_dialog.tasks.metric_counts import (
    MetricCounts,
    compute_corpus_bleu,
    compute_percentage,
    count_bleu_statistics,
)

SUCCESS_METRIC = "dialog_success"
EPISODE_GUARD_METRICS = "wrong_calls", "needless_calls"
_OUTCOME_SCALE = 10**6
"""Counts are integers, so an outcome is stored in millionths."""


def count_episode_statistics(
    message_format: MessageFormat, logged: Dialog, episode: Dialog
) -> MetricCounts:
    """Return the counts of `episode`, whose `reward` is its outcome, for the next function."""
    by_turn = classify_calls(logged.turns, episode.turns)
    references, responses = (_join_exchanges(message_format, d.turns) for d in (logged, episode))
    return [
        1,
        round(_OUTCOME_SCALE * episode.reward),
        count_target_calls(logged.turns),
        *map(sum, zip(CallCounts(), *by_turn, strict=True)),
        *count_bleu_statistics([responses[key] for key in references], list(references.values())),
    ]


def compute_episode_metrics(counts: MetricCounts) -> dict[str, float]:
    """Compute the metrics from summed per-dialog counts."""
    dialog_count, outcome, logged, correct, wrong, needless, *bleu_statistics = counts
    return {
        SUCCESS_METRIC: compute_percentage(outcome / _OUTCOME_SCALE, dialog_count),
        "call_recall": compute_percentage(correct, logged),
        "wrong_calls": wrong / max(dialog_count, 1),
        "needless_calls": needless / max(dialog_count, 1),
        "episode_bleu": compute_corpus_bleu(bleu_statistics),
    }


def _join_exchanges(message_format: MessageFormat, turns: Sequence[Turn]) -> dict[int, str]:
    """Return the agent's words, without calls, by the index of the user turn that they follow."""
    words = defaultdict[int, str](str)
    for turn, (exchange, _) in zip(turns, iter_turn_positions(turns), strict=True):
        if turn.is_target:
            words[exchange] += f" {message_format.parse_response(turn.response)[0]}"
    return words
