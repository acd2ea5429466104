"""The HTML report of a search."""

from collections.abc import Iterator
from math import isinf
from typing import Any

from ray_dialog.analysis.ranking import Point, format_value
from ray_dialog.analysis.search_summary import SearchSummary
from ray_dialog.config.search import RANGE_KINDS, Params
from ray_dialog.reports.html import render_template
from ray_dialog.reports.plots import (
    Chart,
    Series,
    plot_heat_map,
    plot_lines,
    plot_scatter,
    plot_strips,
)
from ray_dialog.tasks.metric_counts import resolve_metric

_MAX_RANKING_ROWS = 100
_MU_KEY, _KAPPA_KEY = "algorithm.mu", "algorithm.kappa"


def render_search_page(summary: SearchSummary, result: dict[str, Any] | None) -> str:
    """Render the report of a search. `result` is None while the search is running."""
    metric, epochs = summary.metric, summary.common_epochs
    curves = {f"point {point.number}": _compute_mean_curve(point) for point in summary.points}
    return render_template(
        "search.html",
        name=summary.directory.path.name,
        summary=summary,
        result=result,
        metric=metric,
        ranked_points=summary.points[:_MAX_RANKING_ROWS],
        common_epochs=None if isinf(epochs) else epochs,
        charts=[
            *_iter_effect_charts(summary),
            plot_lines("Validation of each point", "epochs since φ", metric, curves),
        ],
    )


def _compute_mean_curve(point: Point) -> Series:
    """Return (epochs, mean score over seeds) for each validation that all seeds have reached."""
    curve = []
    for validations in zip(*(trial.validations for trial in point.trials), strict=False):
        total = sum(v.metrics[resolve_metric(point.metric, v.metrics)] for v in validations)
        curve.append((validations[0].epochs, total / len(validations)))
    return curve


def _iter_effect_charts(summary: SearchSummary) -> Iterator[Chart]:
    """Yield a μ × κ heat map if both are searched, then one chart per setting that varies."""
    metric = summary.metric
    observations: list[tuple[Params, float]] = [
        (point.params, score)
        for point in summary.scored_points
        if (score := point.get_score_at(summary.common_epochs, include_phi=False)) is not None
    ]
    cells = [
        (params[_MU_KEY], params[_KAPPA_KEY], score)
        for params, score in observations
        if _MU_KEY in params and _KAPPA_KEY in params
    ]
    if cells:
        yield plot_heat_map(f"μ × κ: {metric}", "μ", "κ", cells)
    for key, dimension in summary.search.space.items():
        pairs = [(params[key], score) for params, score in observations if key in params]
        if len({value for value, _ in pairs}) < 2:
            continue
        if dimension.kind in RANGE_KINDS:
            yield plot_scatter(key, key, metric, pairs, log_x=dimension.kind == "log_uniform")
        else:
            groups = {
                format_value(choice): scores
                for choice in dimension.values
                if (scores := [score for value, score in pairs if value == choice])
            }
            yield plot_strips(key, key, metric, groups)
