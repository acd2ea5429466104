"""The public functions that inspect and convert a corpus without training on it."""

from os import PathLike
from pathlib import Path
from typing import Any

from ray_dialog.atomic_write import replace_atomically
from ray_dialog.config import Overrides, load_settings, parse_overrides
from ray_dialog.dialogs import SPLITS
from ray_dialog.errors import UserError
from ray_dialog.formats.json_values import dump_json
from ray_dialog.plugins import restore_import_path
from ray_dialog.redaction.values import KINDS
from ray_dialog.tasks import check_task_settings, create_task, detect_task
from ray_dialog.tasks.base import Task
from ray_dialog.tasks.chat.in_memory import materialize_data
from ray_dialog.tasks.chat.record_formats import format_record
from ray_dialog.tasks.chat.task import ChatTask
from ray_dialog.tasks.corpus_statistics import read_inspected_splits, summarize_corpus
from ray_dialog.tasks.downloads import DOWNLOADS
from ray_dialog.training.settings import check_override_sections


@restore_import_path()
def inspect_data(path: Any, overrides: Overrides = (), *, show: int = 0) -> dict[str, Any]:
    """Count the contents of a path, a task's name, a `Dataset`, `DatasetDict` or `DataFrame`.

    For chat and SGD, with `model` overrides or with `show`, `tokens` has the model's token counts.
    Its `examples` are the first `show` dialogs as the model reads them.
    """
    values = _build_setting_values(path, overrides, "data", "model")
    task = create_task(load_settings(None, values).data)
    local_path = Path(values["data.path"]).expanduser() if values.get("data.path") else None
    splits = read_inspected_splits(task, local_path)
    summary = summarize_corpus(task, splits)
    summary["personal_data"] = _summarize_personal_data(task)
    if splits and (task.lossless_text or show or any(key.startswith("model.") for key in values)):
        from ray_dialog.training.token_statistics import compute_token_statistics

        settings = load_settings("chat" if task.lossless_text else None, values)
        check_task_settings(settings)
        summary["tokens"] = compute_token_statistics(task, splits, settings.model, show)
        summary["skipped"] = summary["tokens"].pop("skipped")
    return summary


@restore_import_path()
def convert_data(
    path: Any, overrides: Overrides = (), *, out: str | PathLike[str]
) -> dict[str, Any]:
    """Write the dialogs of chat or SGD data to the JSON Lines file `out`, and return their counts.

    Reading `out` gives the same dialogs in the same splits. No model or window is involved.
    """
    settings = load_settings(None, _build_setting_values(path, overrides, "data")).data
    output_path = Path(out).expanduser().resolve()
    if output_path.suffix != ".jsonl" or output_path.is_dir():
        raise UserError(f"--out must be a file whose name ends in .jsonl, got {out}.")
    if settings.path and output_path.is_relative_to(settings.path):
        raise UserError(f"--out must be outside the input, {settings.path}; got {output_path}.")
    task = create_task(settings)
    if not isinstance(task, ChatTask):
        raise UserError(f"Only chat and SGD data can be converted, got data.task={settings.task}.")
    task.allows_empty_splits = True
    splits = {split: task.load_dialogs(split)[: settings.max_dialogs] for split in SPLITS}
    with replace_atomically(output_path) as partial, partial.open("w", encoding="utf-8") as file:
        for split, dialogs in splits.items():
            file.writelines(dump_json(format_record(d, split, task)) + "\n" for d in dialogs)
    counts = {split: len(dialogs) for split, dialogs in splits.items()}
    return {
        "path": str(output_path),
        "dialogs": sum(counts.values()),
        "splits": counts,
        "skipped": task.skip_counts,
    }


def _summarize_personal_data(task: Task) -> dict[str, Any] | None:
    """Return the counts of each kind of personal value, or None if the task has no such data."""
    if not isinstance(task, ChatTask):
        return None
    counts = [
        task.chat_corpus.personal_counts[index]
        for indices in task.chat_corpus.split_indices.values()
        for index in indices[: task.settings.max_dialogs]
    ]
    return {
        "is_redacted": task.settings.redact,
        "values": {kind: sum(c.get(kind, 0) for c in counts) for kind in KINDS},
        "dialogs": {kind: sum(kind in c for c in counts) for kind in KINDS},
    }


def _build_setting_values(path: Any, overrides: Overrides, *sections: str) -> dict[str, Any]:
    """Return the dotted settings that read `path`. `overrides` must be within `sections`."""
    name, overrides = materialize_data(path), parse_overrides(overrides)
    values = {"data.task": name}
    if name != "demo" and (name not in DOWNLOADS or Path(name).exists()):
        values = {"data.task": detect_task(name), "data.path": name}
    load_settings(None, values | overrides)  # reports an unknown key before a misplaced one
    check_override_sections(overrides, *sections)
    return values | overrides
