"""Terminal output of `tune` and `compare`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from rich.live import Live
from rich.table import Column, Table

from ray_dialog.analysis.ranking import format_value, rank_points
from ray_dialog.cli.output import (
    escape_control_characters,
    print_line,
    print_message,
    print_table,
    stderr_console,
    stdout_console,
)
from ray_dialog.config.search import Search
from ray_dialog.storage.search_directory import SearchState

_MAX_RANKING_ROWS = 15


class LiveRankingTable:
    """A search callback that keeps the ranking up to date in the terminal.

    If stderr is not a terminal, it prints a line when a trial ends, and the final ranking.
    """

    def __init__(self) -> None:
        self._live = Live(console=stderr_console, auto_refresh=False)
        self._ended_names: set[str] | None = None  # None until the first call

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._live.stop()
        if self._ended_names and not stderr_console.is_terminal:
            stderr_console.line()

    def __call__(self, search: Search, state: SearchState) -> None:
        ended = [trial for trial in (*state.phi_trials.values(), *state.trials) if trial.has_ended]
        # Trials that have ended by the first call were reported before the search was resumed.
        if self._ended_names is not None and not stderr_console.is_terminal:
            for trial in ended:
                if trial.name not in self._ended_names:
                    score = trial.get_score(search.metric) or 0
                    outcome = trial.error or f"{state.resolve_metric(search.metric)} {score:.2f}"
                    suffix = (
                        ", from φ" if trial.keeps_phi(search.metric) and not trial.error else ""
                    )
                    print_message(f"{trial.name} {trial.status}: {outcome}{suffix}")
        self._ended_names = {trial.name for trial in ended}
        self._live.update(_build_ranking_table(search, state), refresh=True)


def print_search_result(result: Mapping[str, Any], out: str) -> None:
    """Print the result of `tune` for the search in `out`."""
    winner, metric, cost = result["winner"], result["metric"], result["cost"]
    print_table({split: result[split] for split in ("validation", "test") if result[split]})
    winner_name = winner["baseline"] or " ".join(_format_settings(winner["params"]))
    print_line(f"The winner is {winner_name}, in trial {winner['trial']}.")
    if result.get("best_stage") == "phi":
        print_line("Its model is φ: no model of its main stage beat φ on validation.")
    if phi_trials := result.get("phi_trials"):
        print_line(f"{len(phi_trials)} trial(s) kept φ, and have its score; see trials.csv.")
    for name, comparison in result["against"].items():
        difference = _format_difference(comparison)
        print_line(f"Against {name}: {metric} {difference}, {comparison['verdict']}.")
    fraction = cost["seconds"] / cost["seconds_from_scratch"]
    print_line(
        f"The trials took {cost['seconds']:,.0f} s, {fraction:.0%} of running each from scratch."
    )
    print_line(f"See report.html, trials.csv, best.yaml and model/ in {out}.")


def print_comparison(result: Mapping[str, Any]) -> None:
    """Print the result of `compare`, with one numbered column per group."""
    groups = result["groups"]
    for number, group in enumerate(groups, 1):
        description = " ".join([", ".join(group["runs"]), *_format_settings(group["settings"])])
        print_line(f"{number}: {description}")
    table = Table("", *(Column(str(index + 1), justify="right") for index in range(len(groups))))
    for metric in groups[0]["metrics"]:
        table.add_row(metric, *(_format_group_metric(group, metric) for group in groups))
    table.add_section()
    for key in groups[0]["compute"]:
        table.add_row(key, *(f"{group['compute'][key]:,.0f}" for group in groups))
    stdout_console.print(table)
    for run in (run for group in groups for run in group["phi_runs"]):
        print_line(f"The scores of {run} are those of φ, which its main stage did not beat.")
    print_line(
        "{dialogs} {split} dialogs, protocol {protocol}. Differences are from the first, with 95% "
        "paired intervals; * marks those that exclude 0.".format(**result)
    )


def _build_ranking_table(search: Search, state: SearchState) -> Table:
    """Build a table of the best points and of all running points."""
    status_counts = Counter(trial.status for trial in state.trials)
    caption = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    if any(trial.status == "running" for trial in state.phi_trials.values()):
        caption += "; training φ"
    metric = state.resolve_metric(search.metric)
    numeric = (Column(name, justify="right") for name in ("epochs", metric))
    table = Table("point", Column("settings", overflow="fold"), "status", *numeric, caption=caption)
    for index, point in enumerate(rank_points(search, state)):
        if index < _MAX_RANKING_ROWS or point.status == "running":
            name = escape_control_characters(point.display_name)
            score = "" if point.latest_score is None else f"{point.latest_score:.2f}"
            score += f" (φ; main {point.main_score:.2f})" if score and point.keeps_phi else ""
            table.add_row(str(point.number), name, point.status, f"{point.epochs_seen:.3g}", score)
    return table


def _format_group_metric(group: Mapping[str, Any], metric: str) -> str:
    if metric not in group["metrics"]:
        return ""
    cell = f"{group['metrics'][metric]:.2f}"
    if comparison := group["against_first"].get(metric):
        marker = "" if comparison["verdict"] == "within noise" else " *"
        cell += f"\n{_format_difference(comparison)}{marker}"
    return cell


def _format_difference(comparison: Mapping[str, Any]) -> str:
    low, high = comparison["interval"]
    return f"{comparison['difference']:+.2f} ({low:+.2f} to {high:+.2f})"


def _format_settings(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={format_value(value)}" for key, value in settings.items()]
