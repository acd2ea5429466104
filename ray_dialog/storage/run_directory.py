"""The layout of a run directory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from ray_dialog.atomic_write import PARTIAL_SUFFIX
from ray_dialog.config import Settings, load_settings
from ray_dialog.config.schema import MODEL_REWARD_METRIC, flatten_keys
from ray_dialog.config.yaml_files import format_yaml
from ray_dialog.dialogs import Split
from ray_dialog.errors import UserError
from ray_dialog.storage.json_files import read_json, write_json
from ray_dialog.storage.migrations import inherit_settings, migrate_settings
from ray_dialog.storage.output_directory import OutputDirectory
from ray_dialog.storage.paths import StoragePath, delete_file, list_directory, write_text
from ray_dialog.tasks.metric_counts import SUCCESSFUL_PREFIX, resolve_metric

_SAFETENSORS_TEMPORARY_PREFIX = ".tmp"
_SIZED_MODEL_KEYS = "window", "max_system_tokens"
"""The `model` settings whose defaults depend on the data and the version."""


def write_settings(path: StoragePath, resolved_settings: Settings) -> None:
    """Write a YAML file that `train` accepts as its source."""
    write_text(path, format_yaml(resolved_settings.model_dump()))


def complete_stored_settings(stored_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's or search's stored settings, by dotted key, with those that it predates."""
    return {"train.select_phi": False} | migrate_settings(stored_values)


def get_selection_key(validation: dict[str, float], metric: str) -> tuple[float, float]:
    """Return the key that the best model maximizes: `metric`, then lower cross-entropy.

    Both are those of the successful reference dialogs. If there are none, the key is constant.
    """
    if has_only_failed_references(validation):
        return 0.0, 0.0
    score, loss = (validation[resolve_metric(n, validation)] for n in (metric, "cross_entropy"))
    return score, -loss


def has_only_failed_references(validation: dict[str, float]) -> bool:
    """Return whether no successful dialog had a token to score."""
    has_subset = any(name.startswith(SUCCESSFUL_PREFIX) for name in validation)
    return has_subset and f"{SUCCESSFUL_PREFIX}cross_entropy" not in validation


class RunDirectory(OutputDirectory):
    """The files of one run. run.json has its resolved settings and input hashes."""

    kind = "run"

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.recoveries = self.path / "recoveries.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.phi = self.path / "phi"
        self.replies = self.path / "replies"
        self.predictions = self.path / "predictions"

    def get_scores_path(self, split: Split) -> StoragePath:
        """Return the path of the best model's per-dialog scores on `split`."""
        return self.path / "scores" / f"{split}.json"

    def check_compatible(
        self, resolved_settings: Settings, input_hashes: dict[str, str] | None = None
    ) -> None:
        """Raise UserError unless the directory is unused or holds the same run. Writes nothing."""
        if not self.identity.exists():
            self.check_unused()
            return
        self._check_unchanged(
            flatten_keys(self.read_settings().model_dump()),
            flatten_keys(resolved_settings.model_dump()),
            input_hashes,
        )

    def inherit_settings(self, settings: Settings) -> Settings:
        """Return `settings` for a resume: where a default may differ, with the stored value."""
        stored = self.read_settings()
        unset_names = {name for name in _SIZED_MODEL_KEYS if getattr(settings.model, name) is None}
        model = settings.model.model_copy(update=stored.model.model_dump(include=unset_names))
        train = settings.train.model_copy(
            update=stored.train.model_dump(include={"select_phi"} - settings.train.model_fields_set)
        )
        if train.select_by is None and stored.train.select_by == MODEL_REWARD_METRIC:
            train = train.model_copy(update={"select_by": MODEL_REWARD_METRIC})  # chosen by data
        settings = settings.model_copy(update={"model": model, "train": train})
        return inherit_settings(settings, stored)

    @contextmanager
    def acquire_lock(
        self,
        resolved_settings: Settings,
        input_hashes: dict[str, str],
        signatures: Sequence[str] = (),
    ) -> Iterator[None]:
        """Lock the directory, check that it is compatible, and update run.json and config.yaml."""
        with self._hold_lock():
            self.check_compatible(resolved_settings, input_hashes)
            input_hashes = self._merge_input_hashes(input_hashes)
            is_current = (
                self.identity.exists()
                and self.config.exists()
                and self.read_settings().model_dump() == resolved_settings.model_dump()
                and (self.read_input_hashes(), self.read_signatures())
                == (input_hashes, list(signatures))
            )
            if not is_current:
                identity = {"settings": resolved_settings.model_dump(), "inputs": input_hashes}
                write_json(self.identity, identity | {"signatures": signatures})
                write_settings(self.config, resolved_settings)
            self._remove_partial_files()
            yield

    def read_settings(self, overrides: dict[str, Any] | None = None) -> Settings:
        """Return the run's resolved settings, with `overrides` applied by dotted key."""
        stored_values = flatten_keys(self._read_identity("settings")["settings"])
        for key in ("data.task", "model.name", "algorithm.name", "train.select_by"):
            if not stored_values.get(key):
                raise UserError(f"{self.identity} is damaged: its settings have no {key}.")
        return load_settings(None, complete_stored_settings(stored_values) | (overrides or {}))

    def read_signatures(self) -> list[str]:
        """Return the signatures of the settings that name code or remote locations."""
        signatures = self._read_identity().get("signatures")
        return signatures if isinstance(signatures, list) else []

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the records of metrics.jsonl."""
        return list(self.iter_metrics())

    def iter_metrics(self, byte_count: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the complete records of metrics.jsonl, or of its first `byte_count` bytes."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        lines = content[:byte_count].split(b"\n")[:-1]
        try:
            yield from map(json.loads, lines)
        except ValueError as error:
            raise UserError(f"Can't read {self.metrics}: {error}") from None

    def read_recovery_events(self) -> list[dict[str, Any]]:
        """Return the events of recoveries.json, oldest first."""
        return read_json(self.recoveries)["events"] if self.recoveries.exists() else []

    def _remove_partial_files(self) -> None:
        """Delete the temporary files of an interrupted save, which may be gigabytes."""
        for directory in (self.checkpoints, self.model, self.phi):
            for path in list_directory(directory):
                name = path.name
                if name.endswith(PARTIAL_SUFFIX) or name.startswith(_SAFETENSORS_TEMPORARY_PREFIX):
                    delete_file(path)
