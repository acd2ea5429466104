"""Per-dialog scores of a run's best model on one split, for comparisons and reports."""

from typing import Any, NamedTuple

from ray_dialog.storage.json_files import KeyAliases, read_json, write_json
from ray_dialog.storage.paths import StoragePath
from ray_dialog.tasks.metric_counts import DialogScores, Failure

_ALIASES = KeyAliases(dialog_scores="sheet", metric_counts="tallies")


class StoredScores(NamedTuple):
    """Per-dialog scores, with the model's step and the data that they were computed on."""

    step: int
    protocol: str
    split_sha256: str
    dialog_scores: DialogScores
    definition: dict[str, Any] | None = None
    """What the metrics depend on besides the dialogs. None in the files of version 0.1."""


def diff_definitions(first: dict[str, Any] | None, second: dict[str, Any] | None) -> list[str]:
    """Describe each entry that both metric definitions have, with different values."""
    first, second = first or {}, second or {}
    return [
        f"{key} is {value} and {second[key]}"
        for key, value in first.items()
        if second.get(key, value) != value
    ]


def write_scores(path: StoragePath, scores: StoredScores) -> None:
    """Replace `path` atomically with `scores`."""
    dialog_scores = _ALIASES.to_stored(scores.dialog_scores._asdict())
    if not dialog_scores["failed_references"]:
        del dialog_scores["failed_references"]
    values = scores._asdict() | {"dialog_scores": dialog_scores}
    if scores.definition is None:
        del values["definition"]
    write_json(path, _ALIASES.to_stored(values), indent=None)


def read_scores(path: StoragePath, step: int | None) -> StoredScores | None:
    """Return the scores at `path`, or None if they are missing or of a `step` other than given."""
    if not path.exists():
        return None
    values = _ALIASES.from_stored(read_json(path))
    if step not in (None, values["step"]):
        return None
    dialog_scores = _ALIASES.from_stored(values["dialog_scores"])
    failures = [Failure(*failure) for failure in dialog_scores["failures"]]
    values["dialog_scores"] = DialogScores(**dialog_scores)._replace(failures=failures)
    return StoredScores(**values)
