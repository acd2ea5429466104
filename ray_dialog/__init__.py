"""Offline reinforcement learning for task-oriented dialog, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_dialog.errors import RunError, UserError

if TYPE_CHECKING:
    from ray_dialog.environments.replay import ReplayEnvironment as ReplayEnvironment
    from ray_dialog.environments.simulator import SimulatorEnvironment as SimulatorEnvironment
    from ray_dialog.results import compare as compare
    from ray_dialog.results import report as report
    from ray_dialog.search.api import tune as tune
    from ray_dialog.serving.api import export as export
    from ray_dialog.serving.api import load as load
    from ray_dialog.tasks.chat.records import Record as Record
    from ray_dialog.tasks.chat.task import ChatTask as ChatTask
    from ray_dialog.tasks.downloads import download as download
    from ray_dialog.training.api import train as train
    from ray_dialog.training.callbacks import TrainerCallback as TrainerCallback
    from ray_dialog.training.data_api import convert_data as convert_data
    from ray_dialog.training.data_api import inspect_data as inspect_data
    from ray_dialog.training.evaluation_api import evaluate as evaluate
    from ray_dialog.training.evaluation_api import score as score
    from ray_dialog.training.gym_api import create_gym_env as create_gym_env

_EXPORT_MODULES = {
    "load": "serving.api",
    "export": "serving.api",
    "compare": "results",
    "report": "results",
    "tune": "search.api",
    "Record": "tasks.chat.records",
    "ChatTask": "tasks.chat.task",
    "ReplayEnvironment": "environments.replay",
    "SimulatorEnvironment": "environments.simulator",
    "download": "tasks.downloads",
    "evaluate": "training.evaluation_api",
    "convert_data": "training.data_api",
    "inspect_data": "training.data_api",
    "create_gym_env": "training.gym_api",
    "score": "training.evaluation_api",
    "train": "training.api",
    "TrainerCallback": "training.callbacks",
}
__all__ = ["RunError", "UserError"]
__all__ += _EXPORT_MODULES


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that commands start quickly."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
