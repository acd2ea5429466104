"""The HTML report of a run."""

from collections.abc import Iterator

from ray_dialog.analysis.stored_run import TIMED_COMPONENTS, StoredRun
from ray_dialog.config.schema import flatten_keys
from ray_dialog.reports.html import render_template
from ray_dialog.reports.plots import Chart, Series, plot_bars, plot_lines
from ray_dialog.reports.token_rewards import RewardSample
from ray_dialog.tasks import get_metric_set
from ray_dialog.tasks.metric_counts import SUCCESSFUL_PREFIX, Failure

_PHASE_LABELS = {("phi", "lm"): "φ", ("main", "lm"): "supervised steps", ("main", "rl"): "RL steps"}
_RESULT_KEYS = {"φ, validation": "phi_validation", "validation": "validation", "test": "test"}
_MAX_PLOTTED_TASK_METRICS = 4


def render_run_page(
    run: StoredRun, failures: list[Failure] | str, samples: list[RewardSample] | str
) -> str:
    """Render the report of a running or finished run that has at least one step.

    A string in place of `failures` or `samples` is shown as the reason that they are unavailable.
    """
    result = run.result if run.is_finished else None
    keeps_phi = result and result.get("best_stage") == "phi"
    main_metrics = {"main stage, validation": run.result["main_validation"]} if keeps_phi else {}
    return render_template(
        "run.html",
        name=run.directory.path.name,
        usage=run.compute_usage,
        result=result,
        metrics={name: result[key] for name, key in _RESULT_KEYS.items() if result and result[key]}
        | main_metrics,
        charts=list(_iter_charts(run)),
        recoveries=run.directory.read_recovery_events(),
        failures=failures,
        samples=samples,
        settings=flatten_keys(run.settings.model_dump()),
    )


def _iter_charts(run: StoredRun) -> Iterator[Chart | None]:
    yield _plot_by_step(run, "Cross-entropy of the gold responses", "cross_entropy")
    yield _plot_by_step(run, "Keyword accuracy by step", "keyword_accuracy")
    task_metrics = get_metric_set(run.settings.data.task).names[:_MAX_PLOTTED_TASK_METRICS]
    series = {
        metric: _get_validation_series(run, "seconds", metric)
        for metric in (
            run.selection_metric,
            SUCCESSFUL_PREFIX + run.selection_metric,
            *task_metrics,
        )
    }
    yield plot_lines("Validation by wall time", "seconds", "score", series)
    yield _plot_by_step(run, "Reward of the samples", "reward")
    yield _plot_by_step(run, "KL to φ", "kl")
    usage = run.compute_usage
    seconds = {component: usage[f"{component}_seconds"] for component in TIMED_COMPONENTS}
    yield plot_bars("Time per worker", "seconds", seconds | {"wall time": usage["seconds"]})


def _plot_by_step(run: StoredRun, title: str, metric: str) -> Chart | None:
    """Plot `metric` with one line per training phase, and one for validation."""
    by_phase: dict[str, list[tuple[float, float]]] = {name: [] for name in _PHASE_LABELS.values()}
    for record in run.metric_records:
        if metric in record:
            label = _PHASE_LABELS[record["stage"], record["phase"]]
            by_phase[label].append((record["step"], record[metric]))
    validation = _get_validation_series(run, "step", metric)
    return plot_lines(title, "step", metric, {**by_phase, "validation": validation})


def _get_validation_series(run: StoredRun, x_key: str, metric: str) -> Series:
    return [
        (record[x_key], record["validation"][metric])
        for record in run.metric_records
        if metric in record.get("validation", {})
    ]
