"""The on-disk cache of downloaded and prepared corpora."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from ray_dialog.atomic_write import make_private_directory, replace_atomically
from ray_dialog.errors import UserError

_logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return `RAY_DIALOG_CACHE` if it is set, or else the platform's user cache directory."""
    if configured_path := os.environ.get("RAY_DIALOG_CACHE"):
        return Path(configured_path).expanduser().resolve()
    return user_cache_path("ray_dialog")


def find_data_directory(task_name: str, path: str | os.PathLike[str] | None) -> Path:
    """Return `path`, or the task's download directory if `path` is unset.

    Raises UserError if that directory does not exist.
    """
    directory = Path(path).expanduser() if path else get_cache_directory() / task_name
    if directory.is_dir():
        return directory
    if path:
        raise UserError(f"There is no data directory at {directory}.")
    raise UserError(
        f"There is no {task_name} data. Run `ray-dialog data download {task_name}`, "
        "or set data.path (--data for score) to your copy."
    )


def load_or_build(name: str, source_files: Iterable[Path], build: Callable[[], Any]) -> Any:
    """Return the cached result of `build()`, calling it on a cache miss.

    The cache key is `name` and the names and contents of `source_files`. The result always
    passes through JSON, so hits and misses return the same types.
    """
    digest = hashlib.sha256()
    for source_file in source_files:
        with source_file.open("rb") as file:
            digest.update(source_file.name.encode() + hashlib.file_digest(file, "sha256").digest())
    path = get_cache_directory() / "prepared" / f"{name}-{digest.hexdigest()[:24]}.json"
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        text = json.dumps(build())
    try:
        make_private_directory(path.parent)
        with FileLock(path.with_suffix(".lock")), replace_atomically(path) as partial_path:
            partial_path.write_text(text, encoding="utf-8")
    except OSError as error:
        _logger.warning(
            "Can't cache prepared data (%s). Set RAY_DIALOG_CACHE to a writable directory.", error
        )
    return json.loads(text)
