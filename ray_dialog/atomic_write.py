"""Atomic file replacement: a crash leaves the existing file or the complete new one.

Files may quote dialogs, so only their owner has access to what this module creates.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_PRIVATE_FILE_MODE, _PRIVATE_DIRECTORY_MODE = 0o600, 0o700


def make_private_directory(path: Path) -> None:
    """Create `path` with mode 0700, and any missing parents. An existing one keeps its mode."""
    path.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then sync it to disk and rename it to `path`.

    The file has mode 0600 from its creation. Parent directories are created. If the block raises,
    `path` is left unchanged.
    """
    make_private_directory(path.parent)
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    partial_path.unlink(missing_ok=True)  # a file that a crash left would keep its mode
    partial_path.touch(_PRIVATE_FILE_MODE)
    try:
        yield partial_path
        _sync_to_disk(partial_path)
        partial_path.replace(path)
        _sync_to_disk(path.parent)
    finally:
        partial_path.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
