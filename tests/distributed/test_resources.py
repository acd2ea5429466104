import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_dialog import UserError
from ray_dialog.algorithms import create_algorithm
from ray_dialog.config import load_settings
from ray_dialog.distributed.resources import plan_bundles, plan_pools
from ray_dialog.workers.determinism import ThreadCounts
from tests.helpers import train_tiny

THREADS = ThreadCounts(lm=8, rl=4, worker=2)


def plan_training_pools(gpu_count, overrides=()):
    run_settings = load_settings("demo", overrides)
    return plan_pools(run_settings, create_algorithm(run_settings), THREADS, gpu_count)


@pytest.mark.parametrize(
    ("gpu_count", "overrides", "sampler_scorer_learner_gpus"),
    [
        (0, [], [0, 0, 0]),
        (1, [], [0.133, 0.133, 0.6]),
        (2, [], [0.333, 0.333, 1]),
        (3, [], [0.5, 1, 1]),
        (8, [], [1, 1, 1]),
        (8, ["cluster.learners=6", "cluster.scorers=2"], [0.5, 0.5, 1]),
        (2, ["cluster.learners=2"], [0.2, 0.2, 0.6]),
        (2, ["cluster.gpus_per_scorer=1"], [0.2, 1, 0.6]),
        (1, ["cluster.gpus_per_learner=1"], [0, 0, 1]),
        (2, ["algorithm.name=mixed_pg"], [0.5, 0, 1]),
    ],
)
def test_pools_without_a_gpu_setting_divide_the_gpus(
    gpu_count, overrides, sampler_scorer_learner_gpus
):
    pools = plan_training_pools(gpu_count, overrides)
    assert [pool.gpus for pool in pools] == sampler_scorer_learner_gpus


def test_evaluation_gives_every_gpu_to_the_samplers():
    assert [pool.gpus for pool in plan_pools(load_settings("demo"), None, THREADS, 1)] == [0.5]


def test_an_algorithm_without_an_rl_phase_has_no_scorers():
    pools = plan_training_pools(0, ["algorithm.name=supervised"])
    assert [pool.name for pool in pools] == ["sampler", "learner"]


@settings(max_examples=200)
@given(st.data(), st.integers(1, 16), st.integers(1, 9), st.integers(1, 9))
def test_any_default_plan_fits_its_gpus_with_at_most_one_learner_per_gpu(
    data, gpu_count, sampler_count, scorer_count
):
    learner_count = data.draw(st.integers(1, gpu_count))
    sizes = {"samplers": sampler_count, "scorers": scorer_count, "learners": learner_count}
    pools = plan_training_pools(gpu_count, {"cluster": sizes})
    bundles, bundle_indices = plan_bundles(pools, [64])
    # Whole GPUs, and at most one fraction, fit in any order and on nodes of any sizes.
    assert len(bundles) <= gpu_count
    assert sum(bundle["GPU"] < 1 for bundle in bundles) <= 1
    worker_gpus = [pool.gpus for pool in pools for _ in range(pool.size)]
    used_gpus = np.bincount(bundle_indices, worker_gpus).round(4)
    assert all(used_gpus <= [bundle["GPU"] for bundle in bundles])
    assert pools[-1].gpus > 0.5


def test_fractional_scorers_share_a_bundle_until_they_fill_a_gpu():
    pools = plan_training_pools(0, ["cluster.scorers=3", "cluster.gpus_per_scorer=0.5"])
    bundles, bundle_indices = plan_bundles(pools, [64])
    assert [bundle.get("GPU") for bundle in bundles] == [None, None, 1, 0.5, None]
    assert bundle_indices == [0, 1, 2, 2, 3, 4]


@pytest.mark.parametrize(
    ("node_cpus", "expected_cpus"),
    [([64], [2, 2, 2, 8]), ([4] * 10, [2, 2, 2, 4]), ([1, 1], [0.14] * 3 + [0.57])],
)
def test_actors_reserve_their_threads_up_to_the_nodes_capacity(node_cpus, expected_cpus):
    bundles, _ = plan_bundles(plan_training_pools(0), node_cpus)
    assert [bundle["CPU"] for bundle in bundles] == expected_cpus


def test_a_pool_with_labeled_nodes_shares_no_bundle():
    pools = plan_training_pools(2)
    assert plan_bundles(pools, [64])[1] == [0, 0, 0, 1]
    assert plan_bundles(pools, [64], {"scorer"})[1] == [0, 0, 1, 2]


def test_two_learners_on_one_gpu_are_rejected():
    with pytest.raises(UserError, match="two learners on one GPU"):
        plan_training_pools(1, ["cluster.learners=2", "cluster.gpus_per_learner=0.5"])


def test_a_dry_run_returns_the_pools_for_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    plan = train_tiny(tmp_path, "cluster.mode=ray", "cluster.learners=2", dry_run=True)
    pools = {name: (pool["count"], pool["gpus"]) for name, pool in plan["actors"].items()}
    assert pools == {"Sampler": (2, 0.5), "Scorer": (1, 1), "Learner": (2, 1)}
