"""The resources of one trial, and the number of trials that the cluster can run concurrently."""

from collections.abc import Sequence
from math import floor

from ray_dialog.algorithms import create_algorithm
from ray_dialog.config import Settings
from ray_dialog.distributed.placement_group import (
    PlacementRequest,
    build_placement_request,
    get_cluster_total,
    get_node_capacities,
    reserve_placement_group,
)
from ray_dialog.distributed.resources import Pool, count_required_gpus, plan_pools
from ray_dialog.workers.determinism import ThreadCounts


def plan_trial(settings: Settings, parallel: int | None) -> tuple[list[Pool], PlacementRequest]:
    """Return a trial's pools and placement request. `parallel` is `search.parallel`.

    Its workers share one GPU per learner, or an equal share of all GPUs if that is more.
    """
    cluster, cluster_gpus = settings.cluster, get_cluster_total("GPU")
    equal_share = cluster_gpus // parallel if parallel else 0
    gpu_count = min(cluster_gpus, max(cluster.learners, equal_share))
    threads = ThreadCounts.from_settings(cluster)
    pools = plan_pools(settings, create_algorithm(settings), threads, gpu_count)
    if cluster.mode == "ray":
        return pools, build_placement_request(pools)
    bundle = {"CPU": min(_count_cores(settings, pools), max(get_node_capacities("CPU")) or 1)}
    if gpus := count_required_gpus(pools, settings):
        bundle["GPU"] = gpus
    return pools, PlacementRequest([bundle], [], "PACK", [{}])


def compute_concurrency(boundary_configs: Sequence[Settings], parallel: int | None) -> int:
    """Return `parallel`, or if it is None, how many of the largest trials fit on the cluster.

    Raises UserError if a trial can't be scheduled; Tune would wait for it without a message.
    """
    distinct_configs = {}
    for settings in boundary_configs:
        algorithm = create_algorithm(settings)
        key = settings.cluster, algorithm.has_rl_phase, algorithm.scorers_run_model
        distinct_configs[key] = settings
    trial_limits = []
    for settings in distinct_configs.values():
        pools, request = plan_trial(settings, parallel)
        with reserve_placement_group(request, pools, settings.cluster.placement_timeout):
            trial_limits.append(get_cluster_total("CPU") / _count_cores(settings, pools))
            if gpus := sum(bundle.get("GPU", 0) for bundle in request.bundles):
                trial_limits.append(get_cluster_total("GPU") / gpus)
    return parallel or max(1, floor(min(trial_limits) + 1e-6))


def _count_cores(settings: Settings, pools: Sequence[Pool]) -> int:
    if settings.cluster.mode == "local":  # the workers run sequentially
        return max(pool.threads for pool in pools)
    return sum(pool.size * pool.threads for pool in pools)
