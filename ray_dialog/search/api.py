"""The `tune` API, which checks as much as it can before it imports torch or starts Ray."""

from dataclasses import replace
from os import PathLike
from typing import Any

from ray_dialog.config import Overrides, Settings, load_settings
from ray_dialog.config.loading import suggest_match
from ray_dialog.config.search import Search, load_search
from ray_dialog.errors import UserError
from ray_dialog.plugins import restore_import_path
from ray_dialog.search.data_cache import DataCache
from ray_dialog.search.space import SearchSpace
from ray_dialog.search.trial_queue import SearchCallback, TrialQueue
from ray_dialog.storage.json_files import read_json
from ray_dialog.storage.search_directory import SearchDirectory
from ray_dialog.tasks import check_task_settings, get_metric_set
from ray_dialog.tasks.chat.in_memory import materialize_overrides
from ray_dialog.tasks.episode_metrics import SUCCESS_METRIC
from ray_dialog.training.settings import get_selection_metric
from ray_dialog.training.signals import DeferredSignals


@restore_import_path()
def tune(
    file: str | PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | PathLike[str],
    dry_run: bool = False,
    callback: SearchCallback | None = None,
) -> dict[str, Any]:
    """Run a shipped search or a YAML file in the directory `out`, or resume the search there.

    `data.path` may be a `Dataset`, `DatasetDict` or `DataFrame`. `callback(search, state)` is
    called whenever a trial starts, validates or ends. Returns the contents of result.json. A dry
    run checks everything, writes nothing to `out`, and returns the numbers of points and trials.
    """
    overrides = materialize_overrides(overrides)
    search, directory = load_resolved_search(file, overrides), SearchDirectory(out)
    search = directory.inherit_settings(search)
    space = SearchSpace(search)
    boundary_configs = _build_boundary_configs(search, space)
    directory.check_compatible(search)
    data_cache = DataCache(overrides)
    input_hashes = data_cache.check_configs(boundary_configs)
    directory.check_compatible(search, input_hashes)
    queue = TrialQueue(search, space, directory, data_cache, callback)

    from ray_dialog.algorithms import create_algorithm
    from ray_dialog.distributed.launch import plan_local_pools
    from ray_dialog.distributed.ray_runtime import connect_ray
    from ray_dialog.search.winner_model import ensure_winner_model

    if not search.address:
        for settings in boundary_configs:
            plan_local_pools(settings, create_algorithm(settings))  # rejects missing GPUs
    if dry_run:
        return _describe_plan(search, space)
    if directory.result.exists():
        result = read_json(directory.result)
        ensure_winner_model(directory, result["winner"]["trial"])
        return result
    with connect_ray(search.address, cpu_count=None):
        from ray_dialog.search.finalization import finalize_search
        from ray_dialog.search.resources import compute_concurrency
        from ray_dialog.search.tuner import run_trials

        concurrency = compute_concurrency(boundary_configs, search.options.parallel)
        with (
            directory.acquire_lock(search, input_hashes),
            DeferredSignals() as signals,
            signals.allow_interrupts(),
        ):
            queue.restore_state()
            run_trials(queue, concurrency, boundary_configs[0].cluster.recovery_timeout)
            return finalize_search(queue)


def load_resolved_search(file: str | PathLike[str], overrides: Overrides = ()) -> Search:
    """Load a search, and fill in or check `search.metric` for its task. Imports no torch."""
    search = load_search(file, materialize_overrides(overrides))
    base_settings = load_settings(None, search.fixed_settings)
    check_task_settings(base_settings)
    task_name = base_settings.data.task
    metric = search.options.metric or get_selection_metric(base_settings)
    metric_names = get_metric_set(task_name).names
    if metric not in metric_names:
        raise UserError(
            f"Unknown metric search.metric={metric}.{suggest_match(metric, metric_names)} "
            f"On {task_name}, the metrics are {', '.join(metric_names)}."
        )
    if metric == SUCCESS_METRIC and not base_settings.environment.name:
        raise UserError(
            f"search.metric={metric} needs an environment. Set environment.name=replay."
        )
    return replace(search, options=search.options.model_copy(update={"metric": metric}))


def _build_boundary_configs(search: Search, space: SearchSpace) -> list[Settings]:
    """Return the settings of the space's boundary points and of the baselines, checked by task."""
    seed = search.seeds[0]
    configs = [search.build_settings(params, seed) for params in space.iter_boundary_points()]
    configs += [search.build_settings({}, seed, baseline) for baseline in search.baselines]
    for settings in configs:
        check_task_settings(settings)
    return configs


def _describe_plan(search: Search, space: SearchSpace) -> dict[str, Any]:
    point_count = space.size + len(search.baselines)
    return {
        "search": search.options.model_dump(),
        "points": point_count,
        "trials": point_count * len(search.seeds),
    }
