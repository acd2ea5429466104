"""Measure multi-turn policy gradient on one core, and how its rollouts scale with the samplers.

python -m benchmarks.multi_turn model.init_from=RUN [key=value ...] [--only training,samplers]

It needs two idle cores. Episode lengths depend on the weights, so RUN must be a trained model.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.experiments import load_experiment
from benchmarks.rates import CLI_COMMAND, compute_training_rate, run_process
from benchmarks.workloads import ONE_THREAD
from ray_dialog.distributed.launch import start_executor
from ray_dialog.distributed.restart_tracker import RestartTracker
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.training.experiment import Experiment
from ray_dialog.training.step_rollouts import submit_step_rollout
from ray_dialog.workers.base import Snapshot

BASE_ARGUMENTS = "multiwoz-multi-turn-lstm", "train.test=false", "train.select_phi=false"
_WARMUP_STEPS = 2


def measure_training(train_arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Run `ray-dialog train` in local mode, and yield its episode rate and validation time."""
    with TemporaryDirectory() as output_directory:
        options = "cluster.mode=local", "--out", output_directory
        run_process(*CLI_COMMAND, "train", *train_arguments, *options)
        directory = RunDirectory(output_directory)
        records, samples = directory.read_metrics(), directory.read_settings().algorithm.samples
    rate = samples * compute_training_rate(records)["turns_per_second"]
    yield {"name": "episode turns per second", "value": rate, "target": 84}
    yield {"name": "validation seconds", "value": records[-1]["validation_seconds"], "target": 60}


def measure_samplers(train_arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the rollout rate of two samplers over that of one, in the order 1, 2, 2, 1."""
    experiment = load_experiment(train_arguments)
    rates = [measure_rollout_rate(experiment, count) for count in (1, 2, 2, 1)]
    ratio = (rates[1] + rates[2]) / (rates[0] + rates[3])
    yield {"name": "two samplers over one", "value": ratio, "target": 1.7, "rates": rates}


def measure_rollout_rate(experiment: Experiment, sampler_count: int) -> float:
    """Return the episode turns per second that Ray's samplers and scorer deliver."""
    settings = experiment.config.settings
    cluster = settings.cluster.model_copy(update={"samplers": sampler_count})
    config = replace(experiment.config, settings=settings.model_copy(update={"cluster": cluster}))
    with start_executor(config, RestartTracker(0)) as executor:
        snapshot = executor.put_value(Snapshot.from_weights(experiment.initial_weights))

        def count_sampled_turns(step_slice: slice) -> float:
            steps = experiment.steps[step_slice]
            refs = [submit_step_rollout(experiment, s, executor, snapshot, None) for s in steps]
            return sum(executor.get_result(ref).metrics["episode_turns"] for ref in refs)

        count_sampled_turns(slice(_WARMUP_STEPS))
        start_time = perf_counter()
        return count_sampled_turns(slice(_WARMUP_STEPS, None)) / (perf_counter() - start_time)


def main() -> None:
    """Print one JSON row per figure."""
    measures = {"training": measure_training, "samplers": measure_samplers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="model.init_from=RUN, and any other settings")
    parser.add_argument("--only", choices=measures)
    options = parser.parse_args()
    train_arguments = [*BASE_ARGUMENTS, *ONE_THREAD, "train.max_steps=16", *options.overrides]
    for name in [options.only] if options.only else measures:
        for row in measures[name](train_arguments):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
