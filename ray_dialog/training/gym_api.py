"""The public `create_gym_env` function, which checks its input before it imports torch."""

from os import PathLike
from typing import TYPE_CHECKING

from ray_dialog.config import Overrides, load_settings
from ray_dialog.dialogs import Scenario, Split
from ray_dialog.disk_list import DiskList
from ray_dialog.plugins import restore_import_path
from ray_dialog.storage.consent import check_named_endpoints
from ray_dialog.tasks import check_task_settings, has_goals
from ray_dialog.tasks.chat.in_memory import materialize_overrides
from ray_dialog.training.evaluation_api import check_split
from ray_dialog.training.task_data import Scenarios, read_data

if TYPE_CHECKING:
    from ray_dialog.rollouts.gym_env import DialogEnv


@restore_import_path()
def create_gym_env(
    source: str | PathLike[str], overrides: Overrides = (), *, split: Split = "train"
) -> "DialogEnv":
    """Return the environment of a preset or YAML file as a `gymnasium.Env`, on `split`'s dialogs.

    The vocabulary, window and response limit are those that `train` would use.
    """
    check_split(split)
    values = materialize_overrides(overrides)
    settings = load_settings(source, values)
    if not (settings.environment.name or has_goals(settings.data.task)):
        settings = load_settings(source, values | {"environment.name": "replay"})
    check_named_endpoints(settings, overrides)
    check_task_settings(settings)
    task, corpus, evaluator = data = read_data(settings)

    from ray_dialog.rollouts.gym_env import DialogEnv
    from ray_dialog.training.experiment import prepare_experiment

    config = prepare_experiment(settings, data).config
    scenarios = DiskList(
        Scenario(evaluator.mask_annotations(dialog), goal)
        for dialog, goal in Scenarios(task, split, corpus[split]).values()
        if dialog.weight or split != "train"
    )
    return DialogEnv(scenarios, task, config.spec, config.environments)
