"""Measure each worker's time per batch and the bytes transferred, for sizing the pools.

python -m benchmarks.workers PRESET [key=value ...] [--batches 6]

An untrained model takes longer to sample from, so set model.init_from to a trained one.
"""

import argparse
import json
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.experiments import load_experiment
from benchmarks.workloads import ONE_THREAD
from ray_dialog.distributed.launch import plan_local_pools
from ray_dialog.storage.checkpoints import Checkpoint, TrainerState, save_checkpoint
from ray_dialog.training.step_rollouts import get_step_rows
from ray_dialog.workers.allocator import tune_allocator
from ray_dialog.workers.learner import Learner
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer


def measure_workers(source: str, overrides: Sequence[str], batch_count: int) -> dict[str, Any]:
    """Return mean seconds and megabytes over `batch_count` RL batches, after one warm-up batch."""
    tune_allocator()
    experiment = load_experiment([source, *ONE_THREAD, *overrides, "cluster.mode=local"])
    config = experiment.config
    workers = {
        pool.worker_class: pool.worker_class(config, pool.gpus)
        for pool in plan_local_pools(config.settings, config.algorithm)
    }
    learner, sampler, scorer = workers[Learner], workers[Sampler], workers[Scorer]
    seconds: dict[str, list[float]] = defaultdict(list)
    byte_counts: dict[str, list[int]] = defaultdict(list)

    def time_call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start_time = perf_counter()
        result = function(*arguments)
        seconds[name].append(perf_counter() - start_time)
        return result

    learner.start_stage(experiment.initial_weights, None)
    snapshot = learner.create_snapshot()
    phi = snapshot if config.algorithm.scorers_run_phi else None
    learner.start_stage(experiment.initial_weights, phi)
    steps = [step for step in experiment.steps if step.phase == "rl"][: batch_count + 1]
    for step in steps:
        rows = get_step_rows(experiment, step)
        time_call("learner, supervised", learner.compute_supervised_gradients, rows, step.seed)
        sampled = time_call("sampler", sampler.sample_rollout, snapshot, rows, step.seed)
        scored = time_call("scorer", scorer.score_rollout, phi, sampled)
        report = time_call("learner, RL", learner.compute_rl_gradients, scored, step.seed)
        time_call("optimizer", learner.apply_update, step.lr, step.mean_token_count, [report])
        for name, value in {"rows": rows, "samples": sampled, "rollout": scored}.items():
            byte_counts[name].append(len(pickle.dumps(value)))
    with TemporaryDirectory() as directory:
        for _ in range(3):
            time_call("snapshot", learner.create_snapshot)
            learner_state = time_call("checkpoint, copying", learner.export_state)
            checkpoint = Checkpoint(TrainerState({}), learner_state, {})
            time_call("checkpoint, writing", save_checkpoint, Path(directory), checkpoint)
    for name, arrays in {"snapshot": snapshot.weights, "checkpoint": learner_state}.items():
        byte_counts[name].append(sum(array.nbytes for array in arrays.values()))
    return {
        "turns": mean(step.turn_count for step in steps[1:]),
        "seconds": {name: round(mean(times[1:]), 3) for name, times in seconds.items()},
        "megabytes": {name: round(mean(sizes) / 1e6, 3) for name, sizes in byte_counts.items()},
    }


def main() -> None:
    """Print the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--batches", type=int, default=6)
    options = parser.parse_args()
    print(json.dumps(measure_workers(options.source, options.overrides, options.batches), indent=2))


if __name__ == "__main__":
    main()
