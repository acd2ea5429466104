"""The end of a search: select the best trial, test it once, and write the result files."""

import logging
from collections import Counter
from typing import Any

from ray_dialog.config import Settings
from ray_dialog.errors import RunError
from ray_dialog.reports.search_page import render_search_page
from ray_dialog.reports.trials_csv import format_trials_csv
from ray_dialog.results import summarize_search
from ray_dialog.search.trial_queue import TrialQueue
from ray_dialog.search.winner_model import copy_winner_model
from ray_dialog.storage.json_files import read_json, write_json
from ray_dialog.storage.paths import write_text
from ray_dialog.storage.run_directory import RunDirectory, write_settings
from ray_dialog.training.evaluation_api import evaluate
from ray_dialog.training.settings import resolve_settings

_logger = logging.getLogger(__name__)


def finalize_search(queue: TrialQueue) -> dict[str, Any]:
    """Write trials.csv, best.yaml, model/, report.html and result.json, and return the result.

    Raises RunError, after writing trials.csv, if no trial finished.
    """
    search, state, directory = queue.search, queue.state, queue.directory
    write_text(directory.trials_csv, format_trials_csv(search, state))
    summary = summarize_search(search, state, directory)
    if summary.winner is None:
        failed = next(trial for trial in state.trials if trial.error)
        raise RunError(f"No trial finished. Trial {failed.name} {failed.status}: {failed.error}")
    best_trial = max(
        (trial for trial in summary.winner.trials if trial.status == "finished"),
        key=lambda trial: trial.get_score(search.metric) or 0,
    )
    finished_points = [point for point in summary.scored_points if point.status == "finished"]
    if len({point.epochs_seen for point in finished_points}) > 1:
        _logger.warning(
            "The finished trials saw unequal amounts of data: see `epochs` in trials.csv."
        )
    settings, run = queue.build_settings(best_trial), directory.get_run_directory(best_trial)
    write_settings(directory.best_settings, resolve_settings(run.inherit_settings(settings)))
    copy_winner_model(directory, best_trial.name)
    run_result = read_json(run.result)
    result = {
        "metric": summary.metric,
        "score": summary.winner.latest_score,
        "winner": {
            "trial": best_trial.name,
            "params": best_trial.params,
            "baseline": best_trial.baseline,
        },
        "weights_sha256": run_result["weights_sha256"],
        "best_stage": run_result.get("best_stage", "main"),
        "phi_trials": [t.name for t in state.trials if t.keeps_phi(search.metric)],
        "validation": run_result["validation"],
        "test": _evaluate_on_test(run, settings, search.address) if settings.train.test else None,
        "against": summary.compare_winner(),
        "trials": dict(Counter(trial.status for trial in state.trials)),
        "cost": summary.compute_cost(),
    }
    write_text(directory.report, render_search_page(summary, result))
    write_json(directory.result, result)
    return read_json(directory.result)


def _evaluate_on_test(
    run: RunDirectory, settings: Settings, address: str | None
) -> dict[str, float]:
    cluster = settings.cluster.model_dump()
    if address:  # the driver may have no GPU
        cluster |= {"mode": "ray", "address": address}
    overrides = {
        "data.task": settings.data.task,
        "data.path": settings.data.path,
        "cluster": cluster,
    }
    evaluation = evaluate(str(run.path), overrides, split="test")
    return {key: value for key, value in evaluation.items() if isinstance(value, float)}
