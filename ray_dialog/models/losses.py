"""Losses, their logged metrics, and the reduction of metrics over an update's micro-batches."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from torch import Tensor

from ray_dialog.encoding.collation import Batch
from ray_dialog.models.base import MASKED_LOGIT, TokenScores

Metrics = dict[str, float]


class PartialMetric(NamedTuple):
    """One micro-batch's contribution to a metric of the whole update."""

    value: float
    reduce: Callable[[float, float], float] = operator.add


LossMetrics = dict[str, float | PartialMetric]
"""A plain float is a mean over the micro-batch's response tokens."""


class Loss(NamedTuple):
    """A scalar to minimize, and the metrics to log with it."""

    value: Tensor
    metrics: LossMetrics

    def get_partial_metrics(self, response_fraction: float) -> dict[str, PartialMetric]:
        """Return the metrics and the loss of a micro-batch with this fraction of the tokens."""
        metrics = {
            key: m if isinstance(m, PartialMetric) else PartialMetric(response_fraction * m)
            for key, m in self.metrics.items()
        }
        return metrics | {"loss": PartialMetric(self.value.item())}


def merge_metrics(micro_batches: Iterable[Mapping[str, PartialMetric]]) -> Metrics:
    """Reduce the contributions to each metric, starting from 0."""
    merged: Metrics = {}
    for metrics in micro_batches:
        for key, metric in metrics.items():
            merged[key] = metric.reduce(merged.get(key, 0.0), metric.value)
    return merged


def compute_mean(values: Tensor) -> float:
    """Return the mean of a tensor of any dtype, for logging."""
    return values.detach().float().mean().item()


class TeacherForcedStats(NamedTuple):
    """The prediction of each gold token from its gold prefix (KRLM §5.1). All fields are [N]."""

    log_probs: Tensor
    is_correct: Tensor
    is_keyword: Tensor

    @classmethod
    def from_scores(cls, scores: TokenScores, batch: Batch) -> Self:
        """Label the `scores` of the batch's gold tokens."""
        return cls(scores.log_probs.detach(), scores.is_argmax, batch.keyword)

    def compute_metrics(self) -> Metrics:
        """Return the cross-entropy, and the token and keyword accuracies in percent."""
        # An out-of-vocabulary token counts as incorrect, but has no finite loss.
        has_finite_loss = self.log_probs > MASKED_LOGIT / 1000
        metrics = {
            "cross_entropy": -compute_mean(self.log_probs[has_finite_loss]),
            "token_accuracy": 100 * compute_mean(self.is_correct),
        }
        if self.is_keyword.any():
            metrics["keyword_accuracy"] = 100 * compute_mean(self.is_correct[self.is_keyword])
        return metrics


def compute_teacher_forced_metrics(scores: TokenScores, batch: Batch) -> LossMetrics:
    """Return the metrics of `TeacherForcedStats` for one micro-batch of an update."""
    metrics = TeacherForcedStats.from_scores(scores, batch).compute_metrics()
    if (accuracy := metrics.get("keyword_accuracy")) is None:
        return {**metrics}
    return {**metrics, "keyword_accuracy": PartialMetric(batch.fractions.keyword * accuracy)}
