"""Reservation of a run's single placement group."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_dialog.distributed.resources import Pool, plan_bundles
from ray_dialog.errors import UserError

NODE_LABEL = "ray-dialog-role"
"""A node with this label runs only the kind of worker that the label's value names."""
_POOL_NAMES = "sampler", "scorer", "learner"


class PlacementRequest(NamedTuple):
    """The JSON-serializable arguments of a placement group."""

    bundles: list[dict[str, float]]
    bundle_indices: list[int]
    """The bundle of each worker, in pool order."""
    strategy: str
    label_selectors: list[dict[str, str]]
    """One per bundle."""


class ReservedGroup(NamedTuple):
    """A placement group that Ray has created."""

    handle: PlacementGroup
    bundle_indices: list[int]
    """The bundle of each worker, in pool order."""

    def get_scheduling_strategy(self, bundle_index: int) -> PlacementGroupSchedulingStrategy:
        """Return the strategy that schedules an actor in one bundle."""
        return PlacementGroupSchedulingStrategy(self.handle, bundle_index)

    def get_live_bundles(self) -> dict[int, str]:
        """Map each bundle on a live node to its node ID. Ray reschedules the others if it can."""
        live_node_ids = {node["NodeID"] for node in _get_live_nodes()}
        node_ids = placement_group_table(self.handle)["bundles_to_node_id"]
        return {index: node_id for index, node_id in node_ids.items() if node_id in live_node_ids}


def get_node_capacities(resource: str) -> list[float]:
    """Return each live node's total of `resource`, such as `CPU` or `GPU`."""
    return [node["Resources"].get(resource, 0) for node in _get_live_nodes()]


def get_cluster_total(resource: str) -> float:
    """Return the total of `resource` over the live nodes, whether free or in use."""
    return sum(get_node_capacities(resource))


def build_placement_request(pools: Sequence[Pool]) -> PlacementRequest:
    """Plan the bundles of `pools` for the connected cluster's nodes and labels."""
    labels = {node["Labels"].get(NODE_LABEL) for node in _get_live_nodes()}
    bundles, bundle_indices = plan_bundles(pools, get_node_capacities("CPU"), labels)
    worker_pool_names = [pool.name for pool in pools for _ in range(pool.size)]
    bundle_pool_names = [set[str]() for _ in bundles]
    for index, name in zip(bundle_indices, worker_pool_names, strict=True):
        bundle_pool_names[index].add(name)
    # GPUs communicate fastest within a node, while CPU actors are faster with a node each.
    strategy = "PACK" if any(pool.gpus for pool in pools) else "SPREAD"
    label_selectors = [_build_label_selector(names, labels) for names in bundle_pool_names]
    return PlacementRequest(bundles, bundle_indices, strategy, label_selectors)


@contextmanager
def reserve_placement_group(
    request: PlacementRequest, pools: Sequence[Pool], timeout: float
) -> Iterator[ReservedGroup]:
    """Create the placement group, and remove it with its actors on exit.

    Raises UserError after `timeout` seconds, in which an autoscaler may add nodes. Ray itself
    would wait indefinitely, without a message.
    """
    handle = placement_group(
        request.bundles, request.strategy, bundle_label_selector=request.label_selectors
    )
    try:
        if not handle.wait(timeout):
            raise UserError(_format_timeout_message(request, pools, timeout))
        yield ReservedGroup(handle, request.bundle_indices)
    finally:
        remove_placement_group(handle)


def _get_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _build_label_selector(pool_names: Set[str], labels: Set[str]) -> dict[str, str]:
    """Select the nodes labeled with a bundle's pool if any exist, or else the unlabeled nodes."""
    if pool_names <= labels:
        return {NODE_LABEL: min(pool_names)}  # a labeled pool shares no bundle
    # An autoscaler may still add a node with the label of the bundle's only pool.
    other_names = ",".join(name for name in _POOL_NAMES if {name} != pool_names)
    return {NODE_LABEL: f"!in({other_names})"}


def _format_timeout_message(
    request: PlacementRequest, pools: Sequence[Pool], timeout: float
) -> str:
    available = ray.available_resources()
    details = [
        f"{sum(bundle.get(resource, 0) for bundle in request.bundles):g} {resource}(s) needed, "
        f"{available.get(resource, 0):g} free"
        for resource in ("GPU", "CPU")
    ]
    if any(NODE_LABEL in node["Labels"] for node in _get_live_nodes()):
        details.append(f"a node labeled {NODE_LABEL} runs only that kind of worker")
    keys = [f"cluster.{pool.name}s={pool.size}" for pool in pools]
    keys += [pool.gpu_setting for pool in pools if pool.gpus]
    return (
        f"The cluster could not schedule the actors within {timeout:g} s: {'; '.join(details)}. "
        f"Add nodes, lower one of {', '.join(keys)}, or raise cluster.placement_timeout for an "
        "autoscaler."
    )
