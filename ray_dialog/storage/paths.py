"""Whole-file reads and atomic writes, on a local disk or at an fsspec URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from glob import has_magic
from os import PathLike, fspath
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Union

from ray_dialog.atomic_write import PARTIAL_SUFFIX, replace_atomically
from ray_dialog.errors import UserError

if TYPE_CHECKING:
    from upath import UPath

StoragePath = Union[Path, "UPath"]


def resolve_path(location: str | PathLike[str]) -> StoragePath:
    """Return an absolute local path, or a `UPath` for a URL.

    A URL is accessed at once, so a missing package or credential raises UserError before any work.
    """
    text = fspath(location).removeprefix("file://")
    if "://" not in text:
        return Path(text).expanduser().resolve()
    try:
        path = _create_url_path(text)
        path.fs.dircache.use_listings_cache = False  # other machines may write to the directory
        path.fs.info(path.path)
    except FileNotFoundError:
        pass
    except Exception as error:  # each file system has its own exception types
        raise UserError(f"Can't reach {text}: {error}") from None
    return path


def _create_url_path(url: str) -> "UPath":
    from upath import UPath  # slow to import

    path = UPath(url)
    if "s3" in path.fs.protocol:  # `fs` raises ImportError without s3fs
        from ray_dialog.storage.s3 import PrefixFileSystem

        # Derived paths inherit it. Registering it with fsspec would affect the calling program.
        path._fs_cached = PrefixFileSystem()
    return path


@contextmanager
def stage_write(path: StoragePath) -> Iterator[Path]:
    """Yield a local path to write. The file replaces `path` when the block exits normally."""
    if isinstance(path, Path):
        with replace_atomically(path) as partial_path:
            yield partial_path
        return
    with TemporaryDirectory() as staging_directory:
        local_path = Path(staging_directory, path.name)
        yield local_path
        with _wrap_transfer_errors("write", path):
            make_directory(path.parent)
            partial_key = path.path + PARTIAL_SUFFIX
            path.fs.put_file(str(local_path), partial_key)
            if has_magic(partial_key):  # `mv` would expand it as a glob
                path.fs.cp_file(partial_key, path.path)
                path.fs.rm_file(partial_key)
            else:
                path.fs.mv(partial_key, path.path)


@contextmanager
def stage_read(path: StoragePath) -> Iterator[Path]:
    """Yield `path` if it is local, or else a temporary local copy."""
    if isinstance(path, Path):
        yield path
        return
    with TemporaryDirectory() as staging_directory:
        local_path = Path(staging_directory, path.name)
        with _wrap_transfer_errors("read", path):
            path.fs.info(path.path)  # raises FileNotFoundError, where a GET might return 403
            path.fs.get_file(path.path, str(local_path))
        yield local_path


@contextmanager
def _wrap_transfer_errors(operation: str, path: StoragePath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        raise OSError(f"Can't {operation} {path}: {error}") from error


def make_directory(directory: "UPath") -> None:
    """Create `directory` and its parents, except in an object store, which has no directories.

    There, the parents may be outside the permitted prefix, and a typo would create a bucket.
    """
    from upath.implementations.cloud import CloudPath

    if len(directory.parts) > 1 and not (isinstance(directory, CloudPath) or directory.exists()):
        make_directory(directory.parent)
        directory.fs.mkdir(directory.path, create_parents=False)


def delete_file(path: StoragePath) -> None:
    """Delete `path` if it exists. `UPath.unlink` would expand `[` and `*` as a glob."""
    if isinstance(path, Path):
        path.unlink(missing_ok=True)
    elif path.exists():
        path.fs.rm_file(path.path)


def write_text(path: StoragePath, text: str) -> None:
    """Replace `path` atomically with `text`, in UTF-8."""
    with stage_write(path) as local_path:
        local_path.write_text(text, encoding="utf-8")


def copy_path(source: StoragePath, destination: StoragePath) -> None:
    """Copy a file, or a directory recursively. Each file is replaced atomically."""
    if source.is_dir():
        for child in list_directory(source):
            copy_path(child, destination / child.name)
        return
    with stage_read(source) as local_source, stage_write(destination) as local_destination:
        copyfile(local_source, local_destination)


def list_directory(directory: StoragePath) -> list[StoragePath]:
    """Return the children of `directory`, sorted by name.

    A missing directory is treated as empty, because object stores have no empty directories.
    """
    try:
        return sorted(directory.iterdir(), key=lambda child: child.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
