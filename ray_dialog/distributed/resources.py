"""The worker pools of a run, and their shares of the GPUs and CPUs."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from math import ceil, floor

from ray_dialog.algorithms.base import Algorithm
from ray_dialog.config import Settings
from ray_dialog.workers.base import Worker
from ray_dialog.workers.determinism import ThreadCounts
from ray_dialog.workers.learner import Learner
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer

_SHARED_LEARNER_GPUS = 0.6
"""A learner's fraction of a shared GPU: over half, so that two learners never share one."""


@dataclass(frozen=True)
class Pool:
    """`size` identical workers. `threads` and `gpus` are per worker."""

    worker_class: type[Worker]
    size: int
    threads: int
    gpus: float = 0.0
    workers_per_bundle: int = 1
    """Workers that are scheduled together, so that they fill a GPU and exclude other pools."""

    @property
    def name(self) -> str:
        """`sampler`, `scorer` or `learner`, as in the keys of the `cluster` settings."""
        return self.worker_class.__name__.lower()

    @property
    def gpu_setting(self) -> str:
        """`gpus` as a `key=value` override, for error messages."""
        return f"cluster.gpus_per_{self.name}={self.gpus:g}"


def plan_pools(
    settings: Settings, algorithm: Algorithm | None, threads: ThreadCounts, gpu_count: float
) -> list[Pool]:
    """Return the pools in the order sampler, scorer, learner; only samplers without `algorithm`.

    Pools whose `cluster.gpus_per_*` is unset divide the GPUs that the others leave of `gpu_count`.
    """
    cluster = settings.cluster
    pools = [Pool(Sampler, cluster.samplers, threads.worker)]
    if algorithm and algorithm.has_rl_phase:
        pools.append(Pool(Scorer, cluster.scorers, threads.worker))
    if algorithm:
        pools.append(Pool(Learner, cluster.learners, max(threads.lm, threads.rl)))
    assigned, unassigned = [], []
    for pool in pools:
        configured_gpus = getattr(cluster, f"gpus_per_{pool.name}")
        if configured_gpus is not None:
            assigned.append(_assign_gpus(pool, configured_gpus))
        elif pool.worker_class is Scorer and algorithm and not algorithm.scorers_run_model:
            assigned.append(pool)  # it runs no model
        else:
            unassigned.append(pool)
    used_gpus = sum(ceil(pool.size / floor(1 / pool.gpus)) for pool in assigned if pool.gpus)
    free_gpus = floor(gpu_count - used_gpus)
    assigned += _divide_gpus(unassigned, free_gpus) if free_gpus >= 1 else unassigned
    pools_by_name = {pool.name: pool for pool in assigned}
    return [pools_by_name[pool.name] for pool in pools]


def count_required_gpus(pools: Sequence[Pool], settings: Settings) -> float:
    """Return the total GPUs of `pools`; at most 1 in local mode, where workers share a device."""
    total = round(sum(pool.size * pool.gpus for pool in pools), 4)
    return min(total, 1.0) if settings.cluster.mode == "local" else total


def plan_bundles(
    pools: Sequence[Pool], node_cpus: Sequence[float], labeled_names: Container[str] = ()
) -> tuple[list[dict[str, float]], list[int]]:
    """Return the placement group's bundles, and the bundle index of each worker in pool order.

    Workers reserve a CPU per thread, scaled down to at most half of the cluster. Placement then
    never fails over a fraction of a CPU, and a lost node's bundles fit on the other nodes.

    Workers that share a GPU share a bundle, unless their pools' nodes differ: `labeled_names` are
    the pools with their own nodes. A bundle with over half of a GPU reserves all of it, because Ray
    chooses a node by its total free fraction, and then waits if no single GPU has enough.
    """
    thread_count = sum(pool.size * pool.threads for pool in pools)
    scale = min(1.0, sum(node_cpus) / 2 / thread_count) or 1.0  # an autoscaler may have no nodes
    bundles: list[dict[str, float]] = []
    bundle_indices: dict[int, int] = {}
    for group in _group_workers(pools, labeled_names):
        max_cpus = 1 if group.gpus else (max(node_cpus) or group.threads)
        cpus = min(group.threads * scale, max_cpus)
        cpus = floor(cpus) if cpus >= 1 else max(floor(cpus * 100), 1) / 100
        bundle_indices |= dict.fromkeys(group.worker_indices, len(bundles))
        gpus = {"GPU": 1.0 if group.gpus > 0.5 else group.gpus} if group.gpus else {}
        bundles.append({"CPU": cpus} | gpus)
    return bundles, [bundle_indices[index] for index in sorted(bundle_indices)]


@dataclass
class _WorkerGroup:
    """The workers of one bundle, by their indices over all pools."""

    worker_indices: list[int]
    threads: int
    gpus: float
    node_label: str | None


def _group_workers(pools: Sequence[Pool], labeled_names: Container[str]) -> list[_WorkerGroup]:
    """Pack GPU fractions first-fit decreasing, which fits every default plan on its GPUs."""
    parts, offset = [], 0
    for pool in pools:
        node_label = pool.name if pool.name in labeled_names else None
        for start in range(0, pool.size, pool.workers_per_bundle):
            indices = range(
                offset + start, offset + min(start + pool.workers_per_bundle, pool.size)
            )
            gpus = round(len(indices) * pool.gpus, 4)
            parts.append(_WorkerGroup(list(indices), pool.threads, gpus, node_label))
        offset += pool.size
    groups: list[_WorkerGroup] = []
    for part in sorted(parts, key=lambda part: -part.gpus):
        for group in groups if part.gpus else ():
            gpus = round(group.gpus + part.gpus, 4)
            if gpus <= 1 and group.node_label == part.node_label:
                group.worker_indices += part.worker_indices
                group.gpus = gpus
                break
        else:
            groups.append(part)
    return sorted(groups, key=lambda group: min(group.worker_indices))


def _assign_gpus(pool: Pool, gpus: float) -> Pool:
    workers_per_bundle = floor(1 / gpus) if gpus and pool.worker_class is Scorer else 1
    return replace(pool, gpus=gpus, workers_per_bundle=workers_per_bundle)


def _divide_gpus(pools: Sequence[Pool], gpu_count: int) -> list[Pool]:
    """Give whole GPUs to the learners first, which do most of the work, and then to the scorers."""
    learner_pools = [pool for pool in pools if pool.worker_class is Learner]
    inference_pools = [pool for pool in pools if pool.worker_class is not Learner]
    inference_worker_count = sum(pool.size for pool in inference_pools)
    spare_gpus = gpu_count - sum(pool.size for pool in learner_pools)
    if spare_gpus < 1 and inference_pools:
        gpus = _compute_gpu_fraction(inference_worker_count, gpu_count, 1 - _SHARED_LEARNER_GPUS)
        return [
            replace(pool, gpus=_SHARED_LEARNER_GPUS if pool in learner_pools else gpus)
            for pool in pools
        ]
    assigned = [replace(pool, gpus=1.0) for pool in learner_pools]
    if len(inference_pools) == 2 and spare_gpus >= 2:
        samplers, scorers = inference_pools
        scorer_gpus = min(scorers.size, max(spare_gpus // 2, spare_gpus - samplers.size))
        return [
            *assigned,
            _assign_gpus(scorers, _compute_gpu_fraction(scorers.size, scorer_gpus)),
            replace(samplers, gpus=_compute_gpu_fraction(samplers.size, spare_gpus - scorer_gpus)),
        ]
    return assigned + [
        replace(pool, gpus=_compute_gpu_fraction(inference_worker_count, spare_gpus))
        for pool in inference_pools
    ]


def _compute_gpu_fraction(worker_count: int, gpu_count: int, usable_fraction: float = 1.0) -> float:
    """Return each worker's GPU fraction, rounded down to 0.001. No worker spans two GPUs."""
    workers_per_gpu = ceil(worker_count / gpu_count)
    return floor(round(1000 * usable_fraction) / workers_per_gpu) / 1000
