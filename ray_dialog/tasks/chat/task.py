"""The `chat` task, which is also the base class of `sgd` and of custom tasks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ray_dialog.config import DataSettings
from ray_dialog.config.values import HUB_DATASET_PREFIX
from ray_dialog.dialogs import Dialog, Split
from ray_dialog.disk_list import DiskList, Subset
from ray_dialog.errors import UserError
from ray_dialog.formats.fields import normalize_key
from ray_dialog.formats.named_calls import NamedCallFormat
from ray_dialog.redaction.values import Kind, hide_quoted_data
from ray_dialog.tasks.base import Task, compute_fingerprint, serialize_turns
from ray_dialog.tasks.chat.conversations import Signature
from ray_dialog.tasks.chat.dataset_reader import read_hub_records
from ray_dialog.tasks.chat.deduplication import LossMask, split_records
from ray_dialog.tasks.chat.file_discovery import find_chat_files, read_file_records
from ray_dialog.tasks.chat.record_formats import check_named_columns, parse_record
from ray_dialog.tasks.chat.records import (
    MAX_RECORD_LENGTH,
    TOO_LONG_REASON,
    Record,
    make_record_error,
)
from ray_dialog.tasks.chat.splitting import SPLIT_ALIASES, SplitKey, TooFewDialogsError
from ray_dialog.tasks.reward_scale import RewardScale

MAX_LISTED_ERRORS = 20
_ID_COLUMN = re.compile(r"(.*_)?(id|uuid)|conversation|session|thread|ticket|customer")


class ChatCorpus(NamedTuple):
    """The dialogs that remain after deduplication, and their splits."""

    dialogs: Sequence[Dialog]
    """In the order of their records."""
    split_indices: dict[Split, list[int]]
    """Indices into `dialogs`."""
    declares_splits: bool
    """Whether the path or the `split` column of any record names a split."""
    id_values: list[dict[str, str]]
    """With `is_inspected`, the values of each dialog's ID columns."""
    personal_counts: list[Mapping[Kind, int]]
    """With `is_inspected`, the number of personal values of each kind in each original dialog."""


class ChatTask(NamedCallFormat, Task):
    """Dialogs from OpenAI-style messages. Override `records` to read another source."""

    allows_empty_splits = False
    """If set, data that is too small to split is all `train`, and `split_warning` says why."""
    is_inspected = False
    """If set, bad records are skipped instead of raised, and more data is collected."""
    split_warning: str | None = None

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self.bad_records: list[str] = []
        """The errors of the first `MAX_LISTED_ERRORS` bad records."""
        self.bad_record_count = 0
        self._reader_skip_counts = Counter[str]()

    def records(self) -> Iterable[Record]:
        """Return the conversations at `data.path`. Only the driver calls this."""
        arguments = self.settings, self._reader_skip_counts, self._report_error
        if self.settings.path and self.settings.path.startswith(HUB_DATASET_PREFIX):
            return read_hub_records(self.settings.path, *arguments)
        return read_file_records(self.path, find_chat_files, *arguments)

    @property
    def path(self) -> Path:
        """`data.path`. Raises UserError if it is unset or not local."""
        path = self.settings.path
        if path is None or path.startswith(HUB_DATASET_PREFIX):
            raise UserError(
                f"data.task={self.settings.task} needs data.path, a file or a directory; "
                f"got {path or 'null'}."
            )
        return Path(path)

    def load_dialogs(self, split: Split) -> Sequence[Dialog]:
        """Return the dialogs of `split`. The first call reads the entire corpus."""
        return Subset(self.chat_corpus.dialogs, self.chat_corpus.split_indices[split])

    @cached_property
    def chat_corpus(self) -> ChatCorpus:
        """All dialogs. Raises UserError for bad records, and for a named column that is missing."""
        dialogs, keys, id_values = DiskList[Dialog](), [], []
        personal_counts: list[Mapping[Kind, int]] = []
        for dialog, key, columns in self._iter_redacted_dialogs(personal_counts):
            dialogs.append(dialog)
            keys.append(key)
            if self.is_inspected:
                id_values.append(self._select_id_values(_flatten_columns(columns)))
        if not keys and not self.bad_records:
            raise UserError(f"{self.settings.path} has no conversation with an agent's response.")

        splits, masks = self._split_records(keys)
        scale = self.reward_scale = _fit_reward_scale(keys, splits, self.settings)
        stored_indices, split_indices = [], defaultdict(list)
        for position, (index, mask) in enumerate(masks.items()):
            split_indices[splits[index]].append(position)
            is_changed = mask != keys[index].mask or keys[index].reward is not None
            stored_indices.append(len(dialogs) if is_changed else index)
            if is_changed:
                dialog = _apply_mask(dialogs[index], mask)
                dialogs.append(scale.label_dialog(dialog) if scale else dialog)
        nonzero_counts = dict(+self._reader_skip_counts)
        self.skip_counts = {"the data": nonzero_counts} if nonzero_counts else {}
        return ChatCorpus(
            dialogs=Subset(dialogs, stored_indices),
            split_indices=split_indices,
            declares_splits=any(key.declared_split for key in keys),
            id_values=[id_values[index] for index in masks] if id_values else [],
            personal_counts=[personal_counts[index] for index in masks] if personal_counts else [],
        )

    def _split_records(self, keys: list[SplitKey]) -> tuple[dict[int, Split], dict[int, LossMask]]:
        skip_counts = Counter[str]()
        try:
            result = split_records(keys, self.settings, skip_counts)
        except TooFewDialogsError as error:
            if not self.allows_empty_splits:
                raise
            self.split_warning, skip_counts = str(error), Counter[str]()
            result = split_records(keys, self.settings, skip_counts, holds_out=False)
        self._reader_skip_counts.update(skip_counts)
        return result

    def _iter_redacted_dialogs(
        self, personal_counts: list[Mapping[Kind, int]]
    ) -> Iterator[tuple[Dialog, SplitKey, dict[str, Any]]]:
        """Apply `data.redact` to `_iter_dialogs`. Keys are the originals', so no split changes.

        With `is_inspected`, append each dialog's counts to `personal_counts`.
        """
        if not (self.settings.redact or self.is_inspected):
            yield from self._iter_dialogs()
            return
        from ray_dialog.redaction.personal_data import PersonalData  # slow to import
        from ray_dialog.tasks.chat.redactor import Redactor

        redactor = Redactor()
        for dialog, key, columns in self._iter_dialogs():
            personal_data = PersonalData(dialog, columns, self)
            if self.is_inspected:
                personal_counts.append(personal_data.count_values())
            if self.settings.redact:
                dialog = redactor.redact_dialog(personal_data, key.signature)
            yield dialog, key, columns

    def _iter_dialogs(self) -> Iterator[tuple[Dialog, SplitKey, dict[str, Any]]]:
        """Yield each valid record that has a target, with its columns."""
        record_ids, column_names = set(), set[str]()
        for record in self.records():
            try:
                if record.id in record_ids:
                    raise ValueError("two records have this ID")
                record_ids.add(record.id)
                parsed = parse_record(record, self, self._reader_skip_counts)
                columns = _flatten_columns(parsed.fields)
                column_names.update(parsed.column_names, columns)
                key = self._create_split_key(record, parsed.dialog, columns)
            except ValueError as error:
                self._report_error(make_record_error(record.id, error))
                continue
            if key:
                yield parsed.dialog, key, parsed.fields
        if self.bad_records and not self.is_inspected:
            raise self._make_bad_records_error()
        if column_names:
            check_named_columns(self.settings, column_names)
            if (split_by := self.settings.split_by) and normalize_key(split_by) not in column_names:
                raise UserError(
                    f"No record has {split_by}, which is data.split_by. The columns are "
                    f"{', '.join(sorted(column_names)):.300}."
                )

    def _create_split_key(
        self, record: Record, dialog: Dialog, columns: Mapping[str, Any]
    ) -> SplitKey | None:
        """Return None, and count it, if `dialog` has no target. Raises ValueError if invalid."""
        serialized_turns = serialize_turns(dialog)
        if len(serialized_turns) + len(dialog.system.encode()) > MAX_RECORD_LENGTH:
            raise ValueError(TOO_LONG_REASON)
        content_hash = group_hash = compute_fingerprint(serialized_turns)
        if split_by := self.settings.split_by:
            if (value := columns.get(normalize_key(split_by))) in (None, ""):
                raise ValueError(f"the record has no {split_by}, which is data.split_by")
            group_hash = compute_fingerprint(str(value))
        split = self._get_declared_split(record, columns.get("split"))
        if any(mask := bytes(turn.is_target for turn in dialog.turns)):
            signature = Signature.from_dialog(dialog)
            reward = dialog.reward if dialog.has_reward else None
            return SplitKey(content_hash, group_hash, split, signature, mask, reward, record.group)
        reason = "whose responses are all context only" if dialog.turns else "without a response"
        self._reader_skip_counts[f"conversations {reason}"] += 1
        return None

    def _get_declared_split(self, record: Record, value: Any) -> Split | None:
        """Return the split that `value`, the `split` column, names, or else that of the path."""
        if value in (None, "") or (record.split and self.settings.reader_version == 1):
            return record.split
        if split := SPLIT_ALIASES.get(str(value).strip().lower()):
            return split
        if record.split is None:
            raise ValueError(f"its split must be train, validation or test, got {value!r:.40}")
        self._reader_skip_counts["values of the split column that name no split"] += 1
        return record.split

    def _select_id_values(self, columns: Mapping[str, Any]) -> dict[str, str]:
        split_by = normalize_key(self.settings.split_by or "")
        return {
            name: str(value)
            for name, value in columns.items()
            if (name == split_by or _ID_COLUMN.fullmatch(name))
            and isinstance(value, str | int | float)
            and value != ""
        }

    def _report_error(self, error: UserError) -> None:
        """Record a bad record. Unless `is_inspected`, reading stops once the list is full."""
        self.bad_record_count += 1
        if len(self.bad_records) < MAX_LISTED_ERRORS:
            self.bad_records.append(hide_quoted_data(error) if self.settings.redact else str(error))
        elif not self.is_inspected:
            raise self._make_bad_records_error() from None

    def _make_bad_records_error(self) -> UserError:
        if self.bad_record_count == 1:
            return UserError(self.bad_records[0])
        qualifier = "more than " if self.bad_record_count > MAX_LISTED_ERRORS else ""
        title = f"The data has {qualifier}{len(self.bad_records)} bad records:"
        return UserError("\n".join([title, *self.bad_records]))

    def _describe_empty_split(self, split: Split) -> str:
        message = super()._describe_empty_split(split)
        for reason, count in self.skip_counts.get("the data", {}).items():
            if reason.startswith(f"{split} records"):
                message += f" Skipped {count} {reason}; data.deduplicate=false keeps them."
        return message

    def __getstate__(self) -> dict[str, Any]:
        """Omit the dialogs, because the task is sent to every worker."""
        return {name: value for name, value in vars(self).items() if name != "chat_corpus"}


def _flatten_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields`, and the members of those that are objects, as `metadata.session_id`."""
    members = {
        normalize_key(f"{name}.{key}"): member
        for name, value in fields.items()
        if isinstance(value, dict)
        for key, member in value.items()
    }
    return members | dict(fields)


def _fit_reward_scale(
    keys: Sequence[SplitKey], splits: Mapping[int, Split], settings: DataSettings
) -> RewardScale | None:
    """Fit the scale to the training split or, if that states no reward, to the other splits."""
    rewards = {index: reward for index in splits if (reward := keys[index].reward) is not None}
    train_rewards = [reward for index, reward in rewards.items() if splits[index] == "train"]
    return RewardScale.from_rewards(train_rewards or rewards.values(), settings)


def _apply_mask(dialog: Dialog, mask: LossMask) -> Dialog:
    turns = zip(dialog.turns, mask, strict=True)
    return replace(dialog, turns=tuple(replace(turn, is_target=bool(bit)) for turn, bit in turns))
