"""Metrics as functions of additive per-dialog counts, which makes bootstrap resampling cheap.

NumPy and sacrebleu are imported on first use: settings validation reads metric names, and every
command would otherwise pay for these imports at start-up.
"""

from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

MetricCounts = list[int]
"""The sufficient statistics of one dialog, or their element-wise sum over several."""
MetricFunction = Callable[[MetricCounts], dict[str, float]]
"""Computes a task's metrics from summed counts."""

_Value = TypeVar("_Value")

SUCCESSFUL_PREFIX = "successful_"
RESAMPLE_COUNT = 1000
MAX_FAILURES = 20
_BLEU_ORDER = 4
BLEU_STATISTIC_COUNT = 2 + 2 * _BLEU_ORDER


class MetricSet(NamedTuple):
    """The metrics of a task."""

    names: tuple[str, ...]
    """The headline metrics, the main one first. `compute` may return additional ones."""
    compute: MetricFunction
    guard_names: tuple[str, ...] = ()
    """Metrics that expose a gamed score. A higher value is not a better one."""


class Failure(NamedTuple):
    """A dialog that the model got wrong, for display in reports."""

    dialog: str
    reason: str
    turns: list[tuple[str, str, str]]
    """(user utterance, gold response, generated response) for each turn."""


class DialogScores(NamedTuple):
    """Per-dialog results on one split."""

    metric_counts: list[MetricCounts]
    """One entry per dialog, in the split's order."""
    failures: list[Failure]
    """The first `MAX_FAILURES` failed dialogs."""
    failed_references: Sequence[int] = ()
    """The indices of the logged dialogs that have failed, according to their rewards."""

    def apply_to_subsets(
        self, function: Callable[[Sequence[MetricCounts]], dict[str, _Value]]
    ) -> dict[str, _Value]:
        """Return `function` of all dialogs' counts and, with prefixed keys, of the successful ones.

        The others' counts are then zeros, so both results have the same bootstrap resamples.
        """
        values = function(self.metric_counts)
        if self.failed_references:
            counts = list(self.metric_counts)
            for index in self.failed_references:
                counts[index] = [0] * len(counts[index])
            values |= add_successful_prefix(function(counts))
        return values


def add_successful_prefix(metrics: dict[str, _Value]) -> dict[str, _Value]:
    """Rename `metrics` to those of the successful reference dialogs."""
    return {SUCCESSFUL_PREFIX + name: value for name, value in metrics.items()}


def resolve_metric(name: str, metric_names: Container[str]) -> str:
    """Return the metric that ranks models: `name` on successful dialogs, if any dialog failed."""
    return SUCCESSFUL_PREFIX + name if SUCCESSFUL_PREFIX + name in metric_names else name


def compute_percentage(numerator: float, denominator: float) -> float:
    """Return 100 * numerator / denominator, or 0 if `denominator` is 0."""
    return 100 * numerator / denominator if denominator else 0.0


@cache
def _get_bleu_scorer() -> Any:
    from sacrebleu.metrics import BLEU

    # `effective_order` changes sentence scores, but not their counts.
    # `force` suppresses the warning about tokenized input, which bAbI is.
    return BLEU(effective_order=True, force=True)


def count_bleu_statistics(responses: Sequence[str], references: Sequence[str]) -> MetricCounts:
    """Return [response length, reference length, *matched n-grams, *total n-grams], n = 1 to 4."""
    if not responses:
        return [0] * BLEU_STATISTIC_COUNT
    result = _get_bleu_scorer().corpus_score(responses, [references])
    return [result.sys_len, result.ref_len, *result.counts, *result.totals]


def compute_corpus_bleu(bleu_statistics: Sequence[int]) -> float:
    """Compute BLEU (0 to 100) from a sum of `count_bleu_statistics` results."""
    response_length, reference_length, *ngram_counts = bleu_statistics
    matched, totals = ngram_counts[:_BLEU_ORDER], ngram_counts[_BLEU_ORDER:]
    bleu = _get_bleu_scorer().compute_bleu(
        matched, totals, response_length, reference_length, "exp"
    )
    return min(bleu.score, 100.0)


def aggregate_metrics(
    compute: MetricFunction, metric_counts: Sequence[MetricCounts]
) -> dict[str, float]:
    """Apply `compute` to the sum of the per-dialog `metric_counts`."""
    return compute([sum(column) for column in zip(*metric_counts, strict=True)])


def bootstrap_metrics(
    compute: MetricFunction, metric_counts: Sequence[MetricCounts]
) -> dict[str, "NDArray[np.float64]"]:
    """Return each metric's value on `RESAMPLE_COUNT` bootstrap resamples of the dialogs.

    The seed is fixed, so inputs with the same dialog count get the same resamples, and their
    differences are paired.
    """
    import numpy as np

    generator = np.random.default_rng(0)
    dialog_count = len(metric_counts)
    count_matrix = np.array(metric_counts, float)
    probabilities = np.full(dialog_count, 1 / dialog_count)
    samples = []
    for _ in range(RESAMPLE_COUNT):
        summed_counts = generator.multinomial(dialog_count, probabilities) @ count_matrix
        samples.append(compute(summed_counts.astype(int).tolist()))
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def compute_confidence_interval(samples: "ArrayLike") -> list[float]:
    """Return [low, high], the 95% percentile interval of bootstrap `samples`."""
    import numpy as np

    return np.percentile(np.asarray(samples), [2.5, 97.5]).tolist()
