"""Comparison of groups of runs, with a paired bootstrap over dialogs and seeds."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_dialog.analysis.stored_run import StoredRun
from ray_dialog.dialogs import Split
from ray_dialog.errors import UserError
from ray_dialog.storage.scores import diff_definitions
from ray_dialog.tasks import get_metric_set
from ray_dialog.tasks.metric_counts import (
    RESAMPLE_COUNT,
    SUCCESSFUL_PREFIX,
    aggregate_metrics,
    bootstrap_metrics,
    compute_confidence_interval,
    resolve_metric,
)


class RunGroup:
    """Runs that differ only in their seed. Every run must have stored scores for `split`."""

    def __init__(self, runs: Sequence[StoredRun], split: Split = "validation") -> None:
        self.runs = sorted(runs, key=lambda run: run.settings.seed)
        self.split = split
        _, self._compute_metrics, self._guard_names = get_metric_set(runs[0].settings.data.task)

    @cached_property
    def mean_metrics(self) -> dict[str, float]:
        """Each metric's mean over the runs."""
        per_run = self._apply_to_runs(aggregate_metrics)
        # The scores of version 0.1 lack the guard metrics.
        return {key: mean(metrics[key] for metrics in per_run) for key in min(per_run, key=len)}

    @cached_property
    def bootstrap_samples(self) -> dict[str, NDArray[np.float64]]:
        """Each metric's mean under resampled dialogs and seeds, as [RESAMPLE_COUNT].

        Groups with equal seeds resample them identically. Runs with the same seed share φ and
        the data order, so their differences are paired.
        """
        per_run = self._apply_to_runs(bootstrap_metrics)
        run_count = len(per_run)
        generator = np.random.default_rng([1, *(run.settings.seed for run in self.runs)])
        uniform = np.full(run_count, 1 / run_count)
        weights = generator.multinomial(run_count, uniform, RESAMPLE_COUNT).T / run_count
        return {
            key: (weights * [samples[key] for samples in per_run]).sum(0)
            for key in self.mean_metrics
        }

    def compare_with(self, other: "RunGroup", metric: str) -> dict[str, Any]:
        """Return this group's `difference` from `other`, its 95% `interval` and a `verdict`."""
        differences = self.bootstrap_samples[metric] - other.bootstrap_samples[metric]
        low, high = compute_confidence_interval(differences)
        is_guard = metric.removeprefix(SUCCESSFUL_PREFIX) in self._guard_names
        verdict = "within noise"
        if low > 0:
            verdict = "higher" if is_guard else "better"
        elif high < 0:
            verdict = "lower" if is_guard else "worse"
        return {
            "difference": self.mean_metrics[metric] - other.mean_metrics[metric],
            "interval": [low, high],
            "verdict": verdict,
        }

    def _apply_to_runs(self, function: Callable[..., dict[str, Any]]) -> list[dict[str, Any]]:
        """Call `function(compute_metrics, metric_counts)` on each run's subsets of dialogs."""
        scores = (run.get_scores(self.split).dialog_scores for run in self.runs)
        return [s.apply_to_subsets(partial(function, self._compute_metrics)) for s in scores]


def compare_groups(groups: Sequence[RunGroup]) -> dict[str, Any]:
    """Compare each group with the first. Returns the output of `ray-dialog compare --json`."""
    reference = groups[0]
    runs = [run for group in groups for run in group.runs]
    # Scores of version 0.1 have no definition, so they can't be the ones to check against.
    definitions = [(run, run.get_scores(reference.split).definition) for run in runs]
    _check_definitions([(run, definition) for run, definition in definitions if definition])
    scores = reference.runs[0].get_scores(reference.split)
    return {
        "split": reference.split,
        "protocol": scores.protocol,
        "dialogs": len(scores.dialog_scores.metric_counts),
        "metric": resolve_metric(reference.runs[0].selection_metric, reference.mean_metrics),
        "groups": [_describe_group(group, reference) for group in groups],
    }


def _describe_group(group: RunGroup, reference: RunGroup) -> dict[str, Any]:
    compared_metrics = (
        []
        if group is reference
        else [key for key in group.mean_metrics if key in reference.mean_metrics]
    )
    return {
        "runs": [str(run.directory.path) for run in group.runs],
        "seeds": [run.settings.seed for run in group.runs],
        "settings": group.runs[0].diff_settings(reference.runs[0]),
        "metrics": group.mean_metrics,
        "intervals": {
            key: compute_confidence_interval(samples)
            for key, samples in group.bootstrap_samples.items()
        },
        "against_first": {key: group.compare_with(reference, key) for key in compared_metrics},
        "compute": {
            key: mean(run.compute_usage[key] for run in group.runs)
            for key in reference.runs[0].compute_usage
        },
    }


def check_comparable(runs: Sequence[StoredRun]) -> None:
    """Raise UserError unless all runs have finished with the same protocol, data and metrics."""
    first = runs[0]
    for run in runs[1:]:
        paths = f"{first.directory.path} and {run.directory.path}"
        expected, actual = first.result["protocol"], run.result["protocol"]
        if actual != expected:
            raise UserError(f"{paths} have different protocols: {expected} and {actual}.")
        if run.result["data_sha256"] != first.result["data_sha256"]:
            values, first_values = dict(run.settings.data), dict(first.settings.data)
            keys = [f"data.{k}" for k in values if k != "path" and values[k] != first_values[k]]
            cause = f"They differ in {', '.join(keys)}." if keys else "Their dialogs differ."
            raise UserError(f"{paths} have different data, so they can't be compared. {cause}")
    _check_definitions([(run, run.metric_definition) for run in runs])


def _check_definitions(definitions: Sequence[tuple[StoredRun, dict[str, Any]]]) -> None:
    """Raise UserError unless the metric definitions of all (run, definition) pairs are equal."""
    for (first, first_definition), (second, second_definition) in pairwise(definitions):
        if differences := diff_definitions(first_definition, second_definition):
            raise UserError(
                f"{first.directory.path} and {second.directory.path} define their metrics "
                f"differently, so they can't be compared: {'; '.join(differences)}. "
                "`ray-dialog evaluate RUN data.keywords=...` scores a run with given keywords."
            )


def group_by_seed(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Group runs that differ only in their seed.

    If that leaves a single group, return one group per run so that the seeds are compared.
    """
    groups: list[list[StoredRun]] = []
    for run in runs:
        for group in groups:
            is_new_seed = all(run.settings.seed != other.settings.seed for other in group)
            if is_new_seed and not run.diff_settings(group[0]) and run.has_same_code(group[0]):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups if len(groups) > 1 else [[run] for run in runs]
