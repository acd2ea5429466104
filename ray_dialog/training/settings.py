"""The checks and defaults of settings that depend on the task or the algorithm."""

from typing import Any

from ray_dialog.config import Settings
from ray_dialog.errors import UserError
from ray_dialog.tasks import check_task_settings, get_metric_set, has_goals
from ray_dialog.tasks.episode_metrics import SUCCESS_METRIC

_LSTM_LR, _BACKBONE_LR, _FINE_TUNING_LR_DIVISOR = 2e-3, 5e-4, 4


def resolve_settings(settings: Settings) -> Settings:
    """Check `settings`, and fill in learning rates, environment, selection metric and window."""
    check_task_settings(settings)

    from ray_dialog.algorithms import create_algorithm  # imports torch

    train, model, algorithm = settings.train, settings.model, create_algorithm(settings)
    needs_environment = algorithm.samples_episodes or train.select_by == SUCCESS_METRIC
    if needs_environment and not (settings.environment.name or has_goals(settings.data.task)):
        environment = settings.environment.model_copy(update={"name": "replay"})
        settings = settings.model_copy(update={"environment": environment})
    divisor = _FINE_TUNING_LR_DIVISOR if algorithm.fine_tunes else 1
    default_lr = _LSTM_LR if model.is_lstm else _BACKBONE_LR
    train_defaults = {
        "lr": train.lr or default_lr / divisor,
        "phi_lr": train.phi_lr or train.lr or default_lr,
        "select_by": get_selection_metric(settings),
    }
    sections = {
        "train": train.model_copy(update=train_defaults),
        "model": model.model_copy(update={"window": model.window_tokens}),
    }
    return settings.model_copy(update=sections)


def get_selection_metric(settings: Settings) -> str:
    """Return the validation metric that selects the best model."""
    task_metric = get_metric_set(settings.data.task).names[0]
    return settings.train.select_by or (
        SUCCESS_METRIC if settings.environment.name else task_metric
    )


def check_override_sections(overrides: dict[str, Any], *sections: str) -> None:
    """Raise UserError if a dotted key of `overrides` is outside `sections`."""
    for key in overrides:
        if key.partition(".")[0] not in sections:
            raise UserError(f"{key} can't be set here, only {' and '.join(sections)} settings.")
