"""The public `evaluate` and `score` functions, which check their input before importing torch."""

from contextlib import nullcontext, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ray_dialog.config import Overrides, Settings, load_settings
from ray_dialog.config.loading import PRESETS
from ray_dialog.dialogs import SPLITS, Split
from ray_dialog.environments.factory import ENVIRONMENT_KEY
from ray_dialog.errors import UserError
from ray_dialog.plugins import restore_import_path
from ray_dialog.storage.consent import Consent, check_named_endpoints
from ray_dialog.storage.models import SavedModel, load_model
from ray_dialog.storage.paths import StoragePath
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.scores import StoredScores, diff_definitions, read_scores, write_scores
from ray_dialog.tasks import check_task_settings, score_predictions
from ray_dialog.tasks.base import Corpus, Task
from ray_dialog.tasks.chat.in_memory import materialize_overrides
from ray_dialog.training.evaluation_data import select_dialogs, select_split
from ray_dialog.training.settings import check_override_sections

_UNTUNED_OVERRIDES = {"model.init_from": None, "model.lora_rank": None}
"""A run's or preset's settings that don't apply to a model that is not trained."""


@restore_import_path()
def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    split: Split = "validation",
    trust: bool = False,
) -> dict[str, Any]:
    """Score a run's best model on `split`.

    `overrides` may change `data`, `environment` and `cluster` settings. With `model.name` in them,
    that pretrained model is scored instead, untuned, on the same dialogs. So is the model of a
    preset or YAML file that is passed as `run`.

    Another `data.path` is scored whole unless it names splits. Dialogs that the run was trained on
    are never part of a held-out split. `trust` consents to the code and the remote locations that
    someone else's run names.
    """
    check_split(split)
    directory, overrides = RunDirectory(run), materialize_overrides(overrides)
    is_run = directory.identity.exists() or not _is_settings_source(run)
    is_untuned = "model.name" in overrides or not is_run
    if is_untuned:
        overrides = _UNTUNED_OVERRIDES | overrides
    consent = Consent(directory, overrides, trust)
    settings = consent.read_settings() if is_run else load_settings(run, overrides)
    check_override_sections(overrides, "data", "environment", "cluster", *["model"] * is_untuned)
    check_task_settings(settings)
    if not is_run:  # evaluation runs no reward model
        check_named_endpoints(Settings(environment=settings.environment), overrides)
    if is_run:
        selection = select_dialogs(directory, consent, settings.data, overrides, split)
    else:
        selection = select_split(settings.data, overrides, split)
    task, dialogs, kind, trained_count = selection
    task_evaluator = task.create_evaluator([split])
    if is_untuned:
        model = _load_untuned_model(settings, task, {split: dialogs})
    else:
        model = load_model(directory.path)

    from ray_dialog.training.evaluation import evaluate_model
    from ray_dialog.training.template_inputs import count_skipped_inputs

    evaluation = evaluate_model(model, settings, task, task_evaluator, split, dialogs)
    if kind == "run's split" and not is_untuned:
        run_data = directory.read_settings({"data.path": settings.data.path}).data
        if settings.data == run_data:
            _store_scores(directory.get_scores_path(split), evaluation.to_stored_scores(model.step))
    details, untuned_name = evaluation.scores.summary, settings.model.name if is_untuned else None
    if is_run:
        with nullcontext() if evaluation.scores.report else suppress(OSError):
            details = evaluation.write_predictions(directory, untuned_name)
    return {
        **evaluation.metrics,
        **details,
        "split": split,
        "step": model.step,
        "untuned_model": untuned_name,
        "dialogs": len(dialogs),
        "turns": evaluation.turn_count,
        "protocol": task.protocol,
        "split_sha256": evaluation.split_sha256,
        "selection": kind,
        "trained_dialogs": trained_count,
        "skipped": count_skipped_inputs(task, model.spec.vocabulary, [dialogs]),
        "cuts": evaluation.truncation_counts,
    }


def _is_settings_source(source: str | PathLike[str]) -> bool:
    return fspath(source) in PRESETS or Path(source).suffix in (".yaml", ".yml")


def _load_untuned_model(settings: Settings, task: Task, corpus: Corpus) -> SavedModel:
    """Load `settings.model.name`, with the window and response limit that `corpus` needs."""
    if task.tagged_slots:
        raise UserError(
            f"data.task={settings.data.task} needs states and placeholders, which an untuned model "
            "can't generate. Evaluate a run instead."
        )
    if settings.model.is_lstm:
        raise UserError(
            "model.name=lstm has no pretrained weights to evaluate. Set model.name to a Hub name "
            "or a model directory."
        )
    from ray_dialog.training.experiment import create_untuned_model  # imports torch

    return create_untuned_model(settings, task, corpus)


def _store_scores(path: StoragePath, scores: StoredScores) -> None:
    """Write `scores`, unless `path` has those of the same model and metric definition."""
    stored_scores = read_scores(path, scores.step)
    stored_definition = (stored_scores and stored_scores.definition) or {}
    adds_episodes = ENVIRONMENT_KEY in (scores.definition or {}).keys() - stored_definition.keys()
    if not stored_scores or adds_episodes or diff_definitions(stored_definition, scores.definition):
        with suppress(OSError):  # The scores are only a cache, and the run may be read-only.
            write_scores(path, scores)


def score(
    predictions: str | PathLike[str], data: str | PathLike[str] | None = None, split: Split = "test"
) -> dict[str, Any]:
    """Score a file of MultiWOZ predictions by the standard protocol. It needs no model."""
    check_split(split)
    return score_predictions(predictions, data, split)


def check_split(split: str) -> None:
    """Raise UserError unless `split` is the name of a split."""
    if split not in SPLITS:
        raise UserError(f"Unknown split {split}. The splits are {', '.join(SPLITS)}.")
