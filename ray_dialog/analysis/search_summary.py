"""Summary of a search: the winner's margins, ablations and compute cost."""

from functools import cached_property
from math import inf
from typing import Any

from ray_dialog.analysis.comparison import RunGroup
from ray_dialog.analysis.ranking import Point, rank_points
from ray_dialog.analysis.stored_run import StoredRun
from ray_dialog.config.search import LIST_KINDS, Search
from ray_dialog.storage.search_directory import SearchDirectory, SearchState


class SearchSummary:
    """Statistics of a running or finished search. `points` is ranked, best first."""

    def __init__(self, search: Search, state: SearchState, directory: SearchDirectory) -> None:
        self.search = search
        self.state = state
        self.directory = directory
        self.metric = state.resolve_metric(search.metric)
        self.points = rank_points(search, state)
        self.comparison_errors: dict[int, str] = {}
        """By point number, why a finished point has no per-dialog scores."""
        self._run_groups: dict[int, RunGroup] = {}

    @cached_property
    def winner(self) -> Point | None:
        """The best point with at least one finished trial."""
        for point in self.points:
            if any(trial.status == "finished" for trial in point.trials):
                return point
        return None

    @cached_property
    def scored_points(self) -> list[Point]:
        """The points that have a score, best first, without the baselines."""
        return [p for p in self.points if not p.baseline and p.latest_score is not None]

    @cached_property
    def common_epochs(self) -> float:
        """The highest epoch count that all `scored_points` have reached; inf if all finished."""
        if all(point.status == "finished" for point in self.scored_points):
            return inf
        return min(point.epochs_seen for point in self.scored_points)

    def get_run_group(self, point: Point) -> RunGroup:
        """Return the runs of a finished point."""
        if point.number not in self._run_groups:
            runs = [StoredRun(self.directory.get_run_directory(trial)) for trial in point.trials]
            self._run_groups[point.number] = RunGroup(runs)
        return self._run_groups[point.number]

    def compare_points(self, point: Point, other: Point | None) -> dict[str, Any] | None:
        """Return `point`'s difference from `other`, or None unless they are two finished points."""
        if other is None or point is other or {point.status, other.status} != {"finished"}:
            return None
        if {point.number, other.number} & self.comparison_errors.keys():
            return None
        return self.get_run_group(point).compare_with(self.get_run_group(other), self.metric)

    def compare_winner(self) -> dict[str, dict[str, Any]]:
        """Compare the winner with the best other non-baseline point, and with each baseline."""
        if self.winner is None:
            return {}
        others = [point for point in self.points if point is not self.winner]
        runner_up = [point for point in others if not point.baseline][:1]
        baselines = [point for point in others if point.baseline]
        comparisons = {
            point.display_name: self.compare_points(self.winner, point)
            for point in runner_up + baselines
        }
        return {name: comparison for name, comparison in comparisons.items() if comparison}

    def find_ablations(self) -> dict[str, list[tuple[Any, Point]]]:
        """Map each setting with listed values to its (value, point) pairs.

        Each point is the best point that has the setting, with only that setting changed.
        Settings with fewer than two such points are omitted.
        """
        ablations = {}
        for key, dimension in self.search.space.items():
            if dimension.kind not in LIST_KINDS:
                continue
            candidates = [point for point in self.scored_points if key in point.params]
            rows = [
                (value, point)
                for value in dimension.values
                if (point := _find_variant(candidates, key, value))
            ]
            if len(rows) > 1:
                ablations[key] = rows
        return ablations

    def compute_cost(self) -> dict[str, float]:
        """Return the seconds and steps used, and estimates without φ sharing or early stopping."""
        phi_validations = {
            name: trial.validations[-1]
            for name, trial in self.state.phi_trials.items()
            if trial.validations
        }
        seconds: float = sum(validation.seconds for validation in phi_validations.values())
        steps = sum(validation.step for validation in phi_validations.values())
        seconds_from_scratch, steps_from_scratch = 0.0, 0
        for trial in self.state.trials:
            if not trial.validations:
                continue
            phi = phi_validations.get(trial.phi or "")
            phi_seconds, phi_steps = (phi.seconds, phi.step) if phi else (0.0, 0)
            main_seconds = trial.validations[-1].seconds - phi_seconds
            main_steps = trial.validations[-1].step - phi_steps
            planned_main_steps = trial.total_steps - phi_steps
            seconds += main_seconds
            steps += main_steps
            seconds_from_scratch += phi_seconds + main_seconds * planned_main_steps / main_steps
            steps_from_scratch += trial.total_steps
        return {
            "seconds": seconds,
            "seconds_from_scratch": seconds_from_scratch,
            "steps": steps,
            "steps_from_scratch": steps_from_scratch,
        }


def _find_variant(points: list[Point], key: str, value: Any) -> Point | None:
    """Return the first point that equals `points[0]` with `key` set to `value`.

    A conditional setting that is active in only one of two points is not a difference.
    """
    for point in points:
        expected = points[0].params | {key: value}
        if all(expected.get(name, actual) == actual for name, actual in point.params.items()):
            return point
    return None
