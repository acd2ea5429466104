"""Tasks: corpus readers, their metrics and their evaluators.

The MultiWOZ package is imported on demand, because its dependencies are slow to import.
"""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from ray_dialog.config import DataSettings, Settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.config.values import HUB_DATASET_PREFIX
from ray_dialog.dialogs import Split
from ray_dialog.errors import UserError
from ray_dialog.plugins import import_object
from ray_dialog.tasks.babi import Babi
from ray_dialog.tasks.base import Task
from ray_dialog.tasks.cache import find_data_directory
from ray_dialog.tasks.chat.file_discovery import find_chat_files
from ray_dialog.tasks.chat.sgd_records import SGD_FILE_PATTERN
from ray_dialog.tasks.chat.task import ChatTask
from ray_dialog.tasks.demo import Demo
from ray_dialog.tasks.metric_counts import MetricSet
from ray_dialog.tasks.sgd import SgdTask, find_sgd_files

_TASK_CLASSES: dict[str, type[Task]] = {
    "demo": Demo,
    "babi": Babi,
    "chat": ChatTask,
    "sgd": SgdTask,
}


def _find_builtin_class(task_name: str) -> type[Task] | None:
    if task_name == "multiwoz":
        from ray_dialog.tasks.multiwoz.task import MultiWoz

        return MultiWoz
    return _TASK_CLASSES.get(task_name)


def _get_base_class(task_name: str) -> type[Task]:
    """Return the built-in class, or for a custom task its base class, without importing it."""
    return _find_builtin_class(task_name) or ChatTask


def create_task(settings: DataSettings) -> Task:
    """Create the task that `data.task` names: a built-in one, or a `ChatTask` subclass."""
    if settings.redact and not issubclass(_get_base_class(settings.task), ChatTask):
        raise UserError(f"data.redact needs chat or SGD data, got data.task={settings.task}.")
    if task_class := _find_builtin_class(settings.task):
        return task_class(settings)
    custom_class = import_object("data.task", settings.task)
    if not (isinstance(custom_class, type) and issubclass(custom_class, ChatTask)):
        raise UserError(f"data.task: {settings.task} must be a subclass of ray_dialog.ChatTask.")
    return custom_class(settings)


def create_serving_task(
    *, tracks_state: bool, lossless_text: bool, read_asset: Callable[[str], dict[str, Any]]
) -> Task:
    """Create a task with the message format of a stored model, without data or user code.

    `read_asset(name)` returns a file that `Task.get_model_assets` stored with the model.
    """
    if not tracks_state:
        return create_task(DataSettings(task="chat" if lossless_text else "babi"))
    from ray_dialog.tasks.multiwoz.task import DATABASE_ASSET, MultiWoz

    return MultiWoz(DataSettings(task="multiwoz"), read_asset(DATABASE_ASSET))


def detect_task(path: str) -> str:
    """Infer the task name from the file names at `path`: a file, directory or `hf://` URL."""
    if path.startswith(HUB_DATASET_PREFIX):
        return "chat"
    local_path = Path(path).expanduser()
    if any(local_path.glob("db")) or any(local_path.glob("MultiWOZ_2.*")):
        return "multiwoz"
    if any(part.startswith("MultiWOZ_2.") for part in local_path.parts[-3:]):
        raise UserError(
            f"{local_path} is a part of MultiWOZ. Pass the data directory, which contains db/."
        )
    if local_path.match(SGD_FILE_PATTERN) or find_sgd_files(local_path):
        return "sgd"
    if not local_path.is_dir():
        return "babi" if local_path.suffix.lower() in ("", ".txt") else "chat"
    if any(local_path.glob("dialog-babi-*")) or not find_chat_files(local_path):
        return "babi"
    return "chat"


def get_metric_set(task_name: str) -> MetricSet:
    """Return the metrics of a task, without reading data or importing user code."""
    return _get_base_class(task_name).metric_set


def has_goals(task_name: str) -> bool:
    """Return whether a task scores episodes itself, without reading data or importing user code."""
    return _get_base_class(task_name).has_goals


def check_task_settings(settings: Settings) -> None:
    """Raise UserError if a setting is incompatible with `data.task`. Reads no data."""
    task_name, select_by = settings.data.task, settings.train.select_by
    task_class = _get_base_class(task_name)
    metric_names = task_class.metric_set.names
    if select_by not in (None, MODEL_REWARD_METRIC, *metric_names):
        raise UserError(
            f"Bad setting train.select_by={select_by!r}: on {task_name}, "
            f"train.select_by must be one of {', '.join(metric_names)}."
        )
    if settings.environment.name and task_class.has_goals:
        raise UserError(
            f"Bad setting environment.name={settings.environment.name}: data.task={task_name} has "
            "its own environment, with its database and goals. Set environment.name=null."
        )
    if settings.model.response_vocabulary == "corpus" and not task_class.delexicalized:
        raise UserError(
            "Bad settings: model.response_vocabulary=corpus needs delexicalized responses, "
            f"as multiwoz has, but data.task={task_name}."
        )


def score_predictions(
    path: str | PathLike[str], data: str | PathLike[str] | None, split: Split
) -> dict[str, Any]:
    """Score the MultiWOZ prediction file `path` on `split`, and return the report.

    `data` is the data directory; None selects the downloaded copy.
    """
    from ray_dialog.tasks.multiwoz.evaluator import score_prediction_file

    data_directory = find_data_directory("multiwoz", data)
    return score_prediction_file(Path(path).expanduser(), data_directory, split)
