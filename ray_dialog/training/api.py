"""The public `train` function, which checks its input before it imports torch."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any

from ray_dialog.config import Overrides, Settings, load_settings
from ray_dialog.patching import discard_new_variable
from ray_dialog.plugins import restore_import_path
from ray_dialog.storage.code_hashes import compute_code_hashes
from ray_dialog.storage.consent import check_named_endpoints, sign_settings
from ray_dialog.storage.json_files import read_json
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.tasks import check_task_settings
from ray_dialog.tasks.chat.in_memory import materialize_overrides
from ray_dialog.training.callbacks import TrainerCallback
from ray_dialog.training.settings import resolve_settings
from ray_dialog.training.task_data import read_data

_logger = logging.getLogger(__name__)


def train(
    source: str | PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | PathLike[str],
    dry_run: bool = False,
    callback: TrainerCallback | None = None,
) -> dict[str, Any]:
    """Train from a preset or YAML file into the directory `out`, or resume the run that is there.

    `data.path` may be a `Dataset`, `DatasetDict` or `DataFrame`. Returns the contents of
    result.json. A dry run checks everything, writes nothing to `out`, and returns the plan.
    """
    overrides = materialize_overrides(overrides)
    settings = load_settings(source, overrides)
    return train_from_settings(settings, overrides, out=out, dry_run=dry_run, callback=callback)


@restore_import_path()
@discard_new_variable("TORCHINDUCTOR_CACHE_DIR")  # torch sets it when it creates an optimizer
def train_from_settings(
    settings: Settings,
    overrides: Overrides = (),
    *,
    out: str | PathLike[str],
    dry_run: bool = False,
    callback: TrainerCallback | None = None,
) -> dict[str, Any]:
    """`train`, for settings that are already loaded with the user's `overrides`."""
    check_named_endpoints(settings, overrides)
    check_task_settings(settings)
    directory = RunDirectory(out)
    if directory.identity.exists():
        settings = directory.inherit_settings(settings)
        directory.check_compatible(resolve_settings(settings))
    else:
        directory.check_unused()
    data = read_data(settings)

    from ray_dialog.algorithms import create_algorithm
    from ray_dialog.distributed.launch import plan_local_pools
    from ray_dialog.training.data_counts import format_data_counts
    from ray_dialog.training.dry_run import describe_plan
    from ray_dialog.training.experiment import prepare_experiment
    from ray_dialog.training.trainer import Trainer

    algorithm = create_algorithm(settings)
    code_hashes = compute_code_hashes(settings, algorithm.has_rl_phase)
    plan_local_pools(settings, algorithm)  # rejects missing GPUs before slow work
    experiment = prepare_experiment(settings, data)
    experiment = replace(experiment, input_hashes=experiment.input_hashes | code_hashes)
    if directory.identity.exists():
        directory.check_compatible(experiment.resolved_settings, experiment.input_hashes)
    for line in format_data_counts(experiment):
        _logger.warning("%s", line)
    if dry_run:
        return describe_plan(experiment)
    with Trainer(experiment, directory, callback, signatures=sign_settings(settings)) as trainer:
        trainer.train()
    return read_json(directory.result)
