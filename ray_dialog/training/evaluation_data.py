"""Select the dialogs that `evaluate` scores, so that none is both trained on and held out."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import SPLITS, Dialog, Split
from ray_dialog.disk_list import Subset
from ray_dialog.errors import UserError
from ray_dialog.storage.consent import Consent
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.scores import read_scores
from ray_dialog.storage.split_record import (
    SplitRecord,
    create_split_record,
    ensure_split_record,
    find_recorded_splits,
    read_split_record,
)
from ray_dialog.tasks import create_task
from ray_dialog.tasks.base import Corpus, Task, compute_corpus_sha256
from ray_dialog.tasks.chat.task import ChatTask

_logger = logging.getLogger(__name__)

_OTHER_DATA_VALUES = {"max_dialogs": None, "split_by": None, "reward_column": None}
"""These settings describe the training data, and another file need not have their columns."""
_REDACTION_KEYS = {"redact", "redact_name_keys", "redact_keep"}


class Selection(NamedTuple):
    """The dialogs to score, and the task that read them."""

    task: Task
    dialogs: Sequence[Dialog]
    kind: Literal["run's split", "changed data", "named split", "whole file"]
    trained_count: int | None = 0
    """The dialogs that were left out because the run trained on them. None if that is unknown."""


def select_dialogs(
    directory: RunDirectory,
    consent: Consent,
    data: DataSettings,
    overridden_keys: Collection[str],
    split: Split,
) -> Selection:
    """Return what `evaluate` scores as `split`. `data` has the user's `overridden_keys` applied."""
    run_redaction = directory.read_settings().data.model_dump(include=_REDACTION_KEYS)
    if data.model_dump(include=_REDACTION_KEYS) != run_redaction:
        # The run's hashes match only dialogs that are redacted as its own were.
        run_data = data.model_copy(update=run_redaction)
        selection = select_dialogs(directory, consent, run_data, overridden_keys, split)
        return _apply_redaction(selection, data.model_dump(include=_REDACTION_KEYS))
    task = _create_checked_task(data, overridden_keys)
    is_other_data = isinstance(task, ChatTask) and data.path != directory.read_settings().data.path
    # An unchanged split of other data proves nothing: that data may be the run's plus new dialogs.
    is_scored_split = not is_other_data and _has_scored_split(directory, task, split)
    if is_scored_split or _read_run_corpus(directory, task):
        _warn_of_overlap(task, split)
        return Selection(task, task.read_split(split), "run's split")

    record = _load_record(directory, consent, data.path)
    if not isinstance(task, ChatTask):
        selection = _select_from_fixed_split(task, record, split)
    elif is_other_data:
        values: dict[str, Any] = _OTHER_DATA_VALUES | {"deduplicate": True}
        if data.reward_column == DataSettings().reward_column:  # the default may be absent
            del values["reward_column"]
        update = {name: values[name] for name in values if f"data.{name}" not in overridden_keys}
        known_record = record or _assume_all_trained(directory, consent)
        selection = _select_from_other_data(data.model_copy(update=update), known_record, split)
    else:
        selection = _select_from_changed_data(data, record, split)
    if not selection.dialogs:
        raise UserError(
            f"{data.path or data.task} has no {split} dialogs to score, other than "
            f"{selection.trained_count} that {directory.path} was trained on."
        )
    if record is None and split != "train":
        selection = selection._replace(trained_count=selection.trained_count or None)
        _logger.warning(
            f"{directory.path} has no splits.json, and its data has changed or moved, so these "
            "dialogs could not be checked against all that it was trained on."
        )
    return selection._replace(dialogs=selection.dialogs[: selection.task.settings.max_dialogs])


def select_split(data: DataSettings, overridden_keys: Collection[str], split: Split) -> Selection:
    """Return the `split` that a new run on `data` would have."""
    task = _create_checked_task(data, overridden_keys)
    return Selection(task, task.read_split(split), "named split")


def _apply_redaction(selection: Selection, redaction: dict[str, Any]) -> Selection:
    """Return the same records, read with the `data` settings `redaction`."""
    task = create_task(selection.task.settings.model_copy(update=redaction))
    if not (isinstance(task, ChatTask) and isinstance(selection.task, ChatTask)):
        return selection
    task.allows_empty_splits = True
    indices = {dialog.id: i for i, dialog in enumerate(selection.task.chat_corpus.dialogs)}
    dialogs = Subset(task.chat_corpus.dialogs, [indices[d.id] for d in selection.dialogs])
    return selection._replace(task=task, dialogs=dialogs)


def _create_checked_task(data: DataSettings, overridden_keys: Collection[str]) -> Task:
    task = create_task(data)
    if "data.protocol" in overridden_keys:
        task.check_protocol()
    return task


def _has_scored_split(directory: RunDirectory, task: Task, split: Split) -> bool:
    """Return whether the task's `split` is the one of the run's stored scores."""
    scores = read_scores(directory.get_scores_path(split), step=None)
    with suppress(UserError):
        if scores:
            return scores.split_sha256 == compute_corpus_sha256({split: task.read_split(split)})
    return False


def _read_run_corpus(directory: RunDirectory, task: Task) -> Corpus | None:
    """Return the task's splits if they are those that the run was trained with."""
    try:
        corpus = {split: task.read_split(split) for split in SPLITS}
    except UserError:  # For example, a directory with only test dialogs.
        return None
    is_equal = compute_corpus_sha256(corpus) == directory.read_input_hashes()["data"]
    return corpus if is_equal else None


def _warn_of_overlap(task: Task, split: Split) -> None:
    """A run without `data.deduplicate` keeps its splits, even if they share conversations."""
    if isinstance(task, ChatTask) and not task.settings.deduplicate and split != "train":
        record = create_split_record({"train": task.load_dialogs("train")})
        if count := find_recorded_splits(record, task.read_split(split)).count("train"):
            _logger.warning(
                f"{count} of the run's {split} dialogs repeat or extend its training dialogs, so "
                "this score is too high. A new run with data.deduplicate=true separates them."
            )


def _load_record(directory: RunDirectory, consent: Consent, path: str | None) -> SplitRecord | None:
    """Return the run's split record. Its `train` includes that of a local run that it started from.

    A missing record is rebuilt if the run's data is unchanged, at its stored path or at `path`.
    """
    record, stored = read_split_record(directory.path), directory.read_settings()
    for candidate_path in () if record else dict.fromkeys([stored.data.path, path]):
        with suppress(UserError):
            data = stored.data.model_copy(update={"path": candidate_path})
            consent.check_data(data)
            if corpus := _read_run_corpus(directory, create_task(data)):
                record = create_split_record(corpus)
                with suppress(OSError):  # The run may be read-only.
                    ensure_split_record(directory, corpus)
                break
    for model_path in map(Path, filter(None, {stored.model.init_from, stored.algorithm.phi})):
        parent_record = read_split_record(model_path) or read_split_record(model_path.parent)
        if record and parent_record:
            record["train"] += parent_record["train"]
    return record


def _assume_all_trained(directory: RunDirectory, consent: Consent) -> SplitRecord:
    """Return a record whose `train` is every dialog that is now at the run's `data.path`."""
    data = directory.read_settings().data
    with suppress(UserError):
        consent.check_data(data)
        if isinstance(task := create_task(data), ChatTask):
            task.allows_empty_splits = True
            return create_split_record({"train": task.chat_corpus.dialogs})
    return {}


def _select_from_fixed_split(task: Task, record: SplitRecord | None, split: Split) -> Selection:
    """Benchmarks repeat dialogs across their official splits, so only exact copies are left out."""
    dialogs = task.read_split(split)
    if record is None or split == "train":
        return Selection(task, dialogs, "named split")
    trained, held_out = (
        {signature.turn_hashes.tobytes() for signature in record[name]} for name in ("train", split)
    )
    signatures = create_split_record({split: dialogs})[split]
    excluded = trained - held_out
    indices = [i for i, s in enumerate(signatures) if s.turn_hashes.tobytes() not in excluded]
    return Selection(task, Subset(dialogs, indices), "named split", len(dialogs) - len(indices))


def _select_from_other_data(data: DataSettings, record: SplitRecord, split: Split) -> Selection:
    task = _create_chat_task(data)
    selection = Selection(task, task.chat_corpus.dialogs, "whole file")
    if task.chat_corpus.declares_splits:
        selection = Selection(
            task, task.load_dialogs(split) or task.read_split(split), "named split"
        )
    if split == "train":
        return selection
    recorded_splits = find_recorded_splits(record, selection.dialogs)
    indices = [index for index, name in enumerate(recorded_splits) if name != "train"]
    dialogs = Subset(selection.dialogs, indices)
    return selection._replace(dialogs=dialogs, trained_count=recorded_splits.count("train"))


def _select_from_changed_data(
    data: DataSettings, record: SplitRecord | None, split: Split
) -> Selection:
    """A conversation that the run knows keeps its split; a new one has the split it gets now."""
    task = _create_chat_task(data)
    corpus = task.chat_corpus
    if record is None:
        raise UserError(
            f"{data.path} has changed since training, or version 0.1 misread it, and the run has "
            f"no splits.json, so its {split} dialogs are unknown. result.json has their scores. "
            "Set data.path to the original data, or to a file of new dialogs."
        )
    recorded_splits = find_recorded_splits(record, corpus.dialogs)
    assigned = set(corpus.split_indices[split])
    indices = [
        index
        for index, name in enumerate(recorded_splits)
        if name == split or (name is None and index in assigned)
    ]
    trained_count = sum(recorded_splits[i] == "train" for i in assigned.difference(indices))
    return Selection(task, Subset(corpus.dialogs, indices), "changed data", trained_count)


def _create_chat_task(data: DataSettings) -> ChatTask:
    task = create_task(data)
    assert isinstance(task, ChatTask)
    task.allows_empty_splits = True
    return task
