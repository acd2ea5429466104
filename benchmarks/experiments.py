"""Experiment construction for the benchmarks that call workers and models directly."""

from collections.abc import Sequence

from ray_dialog.config import load_settings
from ray_dialog.training.experiment import Experiment, prepare_experiment
from ray_dialog.training.task_data import read_data


def load_experiment(train_arguments: Sequence[str]) -> Experiment:
    """Prepare the experiment of `train_arguments`: a preset or file, then `key=value` overrides."""
    settings = load_settings(train_arguments[0], train_arguments[1:])
    return prepare_experiment(settings, read_data(settings))
