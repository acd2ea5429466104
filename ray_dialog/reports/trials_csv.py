"""The trials.csv table of a search."""

from typing import Any

from ray_dialog.analysis.ranking import format_value, rank_points
from ray_dialog.config.search import Search
from ray_dialog.storage.search_directory import SearchState, Trial
from ray_dialog.tasks.metric_counts import resolve_metric

_BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to decode non-ASCII text, such as φ, as UTF-8
_FORMULA_PREFIXES = "=", "+", "-", "@"


def format_trials_csv(search: Search, state: SearchState) -> str:
    """Return CSV text with one row per trial in ranking order, and `error` as the last column."""
    import pandas as pd  # slow to import

    rows = [
        {key: _format_cell(value) for key, value in _build_row(search, trial, rank).items()}
        for rank, point in enumerate(rank_points(search, state), 1)
        for trial in point.trials
    ]
    table = pd.DataFrame(rows, dtype=object)
    table = table.reindex(columns=[*(key for key in table.columns if key != "error"), "error"])
    csv_text = table.rename(columns=_format_cell).to_csv(index=False, lineterminator="\r\n")
    return _BYTE_ORDER_MARK + csv_text


def _build_row(search: Search, trial: Trial, rank: int) -> dict[str, Any]:
    row = {"rank": rank, "trial": trial.name, "status": trial.status, "seed": trial.seed}
    row |= {"baseline": trial.baseline or ""} | dict.fromkeys(search.space, "") | trial.params
    if best_metrics := trial.get_best_metrics(search.metric):
        last = trial.validations[-1]
        row |= {"epochs": last.epochs, "steps": last.step, "seconds": round(last.seconds, 1)}
        row |= best_metrics
        if trial.validations[0].phi_metrics:
            row["best_stage"] = "phi" if trial.keeps_phi(search.metric) else "main"
            metric = resolve_metric(search.metric, best_metrics)
            row[f"main_{metric}"] = trial.get_score(search.metric, include_phi=False)
    return row | {"error": trial.error}


def _format_cell(value: Any) -> str:
    """Format `value`, with a leading quote on text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return format_value(value)
