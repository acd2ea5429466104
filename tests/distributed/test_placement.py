"""Default plans on a real Ray with fake GPUs."""

from contextlib import ExitStack

import pytest

from benchmarks.faults import start_local_cluster
from ray_dialog.distributed.ray_runtime import connect_ray
from tests.clusters import LONG_TIMEOUT
from tests.distributed.test_resources import plan_training_pools

NODE_GPUS = 4


@pytest.fixture(scope="module")
def node_ids():
    import ray

    options = {"num_cpus": 1, "num_gpus": NODE_GPUS}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")  # Ray rejects more GPUs than this variable lists
        with start_local_cluster(options, options) as cluster, connect_ray(cluster.address, None):
            yield [node["NodeID"] for node in ray.nodes()]


@pytest.mark.ray
@pytest.mark.parametrize("free_gpus", [(1, 0), (2, 0), (4, 0), (2, 2), (4, 4)], ids=str)
def test_the_default_plan_of_every_learner_count_is_placed(free_gpus, node_ids):
    """Reserving the other GPUs is much faster than starting nodes of each size."""
    from ray_dialog.distributed import placement_group

    def reserve_group(request, pools=()):
        return placement_group.reserve_placement_group(request, pools, LONG_TIMEOUT)

    with ExitStack() as stack:
        for node_id, count in zip(node_ids, free_gpus, strict=True):
            if count < NODE_GPUS:
                arguments = [{"GPU": NODE_GPUS - count}], [], "PACK", [{"ray.io/node-id": node_id}]
                stack.enter_context(reserve_group(placement_group.PlacementRequest(*arguments)))
        for learner_count in range(1, sum(free_gpus) + 1):
            for algorithm in ("krlm", "supervised"):
                overrides = f"cluster.learners={learner_count}", f"algorithm.name={algorithm}"
                pools = plan_training_pools(sum(free_gpus), overrides)
                request = placement_group.build_placement_request(pools)
                with reserve_group(request, pools) as group:
                    assert len(group.get_live_bundles()) == len(request.bundles)
