"""What run and search directories share: an identity file, a lock and the checks on resume."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

from ray_dialog.atomic_write import PARTIAL_SUFFIX
from ray_dialog.errors import UserError
from ray_dialog.storage.code_hashes import CODE_KEY_PREFIX
from ray_dialog.storage.json_files import read_json
from ray_dialog.storage.locks import LEASE_DIRECTORY, LOCK_FILE, lock_directory
from ray_dialog.storage.paths import list_directory, resolve_path

# Input paths may change on resume, because the hashes of their contents are compared instead.
_INPUT_PATH_KEYS = (
    "data.path",
    "model.init_from",
    "algorithm.phi",
    "algorithm.reward_model",
    "environment.simulator",
)
_logger = logging.getLogger(__name__)


def is_mutable_setting(key: str) -> bool:
    """Return whether the dotted setting `key` may change when a run or search is resumed."""
    return key in _INPUT_PATH_KEYS or key.startswith("cluster.")


class OutputDirectory:
    """The `--out` directory of one run or search, written by one process at a time."""

    kind: str
    """`run` or `search`, which is also the stem of the identity file."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = resolve_path(path)
        self.identity = self.path / f"{self.kind}.json"
        self.result = self.path / "result.json"
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self._confirm_ownership: Callable[[], None] = lambda: None

    def confirm_lock(self) -> None:
        """Raise RunError if another process has taken over the directory."""
        self._confirm_ownership()

    def check_unused(self) -> None:
        """Raise UserError if the directory has any file except locks and a partial identity."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UserError(f"--out: {self.path} is a file, not a directory.")
        allowed_names = {LOCK_FILE, LEASE_DIRECTORY, self.identity.name + PARTIAL_SUFFIX}
        if other_names := {path.name for path in list_directory(self.path)} - allowed_names:
            raise UserError(
                f"--out: {self.path} is not a {self.kind}, and contains other files, such as "
                f"{min(other_names)}. Choose a new or empty directory."
            )

    def read_input_hashes(self) -> dict[str, str]:
        """Return the hashes of the data, stored models and custom code."""
        return self._read_identity("inputs")["inputs"]

    def _read_identity(self, *mapping_keys: str) -> dict[str, Any]:
        """Return the identity file's values. Those of `mapping_keys` must be non-empty dicts."""
        if not self.identity.exists():
            raise UserError(
                f"{self.path} is not a {self.kind} directory: it has no {self.identity.name}."
            )
        values = read_json(self.identity)
        for key in mapping_keys:
            if not (isinstance(values.get(key), dict) and values[key]):
                raise UserError(f"{self.identity} is damaged: it has no {key}.")
        return values

    def _merge_input_hashes(self, input_hashes: dict[str, str]) -> dict[str, str]:
        """Return the hashes to store. Only unfinished training adopts those that it predates."""
        if not self.identity.exists():
            return input_hashes
        stored_hashes = self.read_input_hashes()
        for key in input_hashes.keys() - stored_hashes.keys():
            _logger.warning(
                "%s has no hash of the %s, so an edit can't be detected.", self.path, key
            )
        return stored_hashes if self.result.exists() else input_hashes

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        with lock_directory(self.path) as self._confirm_ownership:
            yield

    def _check_unchanged(
        self,
        stored_settings: Mapping[str, Any],
        settings: Mapping[str, Any],
        input_hashes: Mapping[str, str] | None,
    ) -> None:
        """Raise UserError if an immutable setting or, unless None, an input hash has changed."""
        differences = [
            f"{key} was {stored_settings.get(key)} and is now {settings.get(key)}"
            for key in _find_changed_keys(stored_settings, settings)
            if not is_mutable_setting(key)
        ]
        stored_hashes = self.read_input_hashes()
        for key in _find_changed_keys(stored_hashes, input_hashes or stored_hashes):
            if not key.startswith(CODE_KEY_PREFIX):
                differences.append(f"the {key.replace('_', ' ')} changed")
            elif key in stored_hashes:  # version 0.1 stored no hash of code
                differences.append(f"the {key} changed")
        if differences:
            raise UserError(
                f"{self.path} holds a different {self.kind}: {'; '.join(differences)}. "
                "Undo the change to resume it, or choose another --out."
            )


def _find_changed_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [key for key in {**current, **stored} if stored.get(key) != current.get(key)]
