"""Store a `Dataset`, `DatasetDict` or `DataFrame` in the cache directory, for use as `data.path`.

A run records only a path, so resuming, evaluating and reporting read the stored files.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray_dialog.atomic_write import make_private_directory, replace_atomically
from ray_dialog.config import Overrides, parse_overrides
from ray_dialog.errors import UserError
from ray_dialog.formats.json_values import dump_json
from ray_dialog.tasks.cache import get_cache_directory
from ray_dialog.tasks.chat.dataset_reader import drop_null_fields, iter_dataset_rows
from ray_dialog.tasks.chat.splitting import map_dataset_splits


def materialize_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return `parse_overrides(overrides)`, with in-memory data at `data.path` stored as files."""
    if not isinstance(overrides, Mapping):
        return parse_overrides(overrides)
    values = dict(overrides)
    if values.get("data.path") is not None:
        values["data.path"] = materialize_data(values["data.path"])
    if isinstance(section := values.get("data"), Mapping) and section.get("path") is not None:
        values["data"] = {**section, "path": materialize_data(section["path"])}
    return parse_overrides(values)


def materialize_data(value: Any) -> str:
    """Return a path or URL as a string. Store any other `value`, and return its path.

    A table becomes a JSON Lines file, and a `DatasetDict` a directory with one such file per split.
    The path depends only on the content, and only the current user can read it.
    """
    if isinstance(value, str | PathLike):
        return fspath(value)
    tables = {"data": value}
    if isinstance(value, Mapping):
        map_dataset_splits(value, "data.path")
        tables = {re.sub(r"\W", "_", str(name)): table for name, table in value.items()}
    root = get_cache_directory() / "in_memory"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root) as staging_directory:
            files = [
                _write_table(table, Path(staging_directory, name)) for name, table in tables.items()
            ]
            directory = root / _compute_files_sha256(files)[:24]
            make_private_directory(directory)
            paths = [file.replace(directory / file.name) for file in files]
    except OSError as error:
        raise UserError(
            f"Can't store the data of data.path in {root}: {error.strerror}. "
            "Set RAY_DIALOG_CACHE to a writable directory."
        ) from None
    return str(directory if isinstance(value, Mapping) else paths[0])


def _write_table(table: Any, stem: Path) -> Path:
    """Write `table` to `stem` plus `.jsonl`, and return that path."""
    column_names, rows = _read_table(table)
    if len(set(column_names)) < len(column_names):
        repeated_name = max(column_names, key=column_names.count)
        raise UserError(f"data.path has two columns that are named {repeated_name}.")
    path = stem.with_suffix(".jsonl")
    with replace_atomically(path) as partial, partial.open("w", encoding="ascii") as file:
        for row in rows:
            record = dict(zip(column_names, map(_convert_to_json, row), strict=True))
            file.write(dump_json(record, ensure_ascii=True) + "\n")
    return path


def _read_table(table: Any) -> tuple[list[str], Iterable[Sequence[Any]]]:
    """Return the column names and the rows, in which a missing value is None."""
    import pandas

    if isinstance(table, pandas.DataFrame):
        index_names = [name for name in table.index.names if name and name not in table.columns]
        frame = table.reset_index(index_names) if index_names else table
        return list(map(str, frame.columns)), _iter_frame_rows(frame)

    import datasets

    if isinstance(table, datasets.Dataset):
        return table.column_names, (list(row.values()) for row in iter_dataset_rows(table))
    raise UserError(
        "data.path must be a path, a Dataset, a DatasetDict or a DataFrame, "
        f"got {type(table).__name__}."
    )


def _iter_frame_rows(frame: Any) -> Iterator[Sequence[Any]]:
    columns = []
    for _, column in frame.items():
        # pandas stores integers with missing values as floats, which would turn 7 into 7.0.
        values = column.convert_dtypes() if column.dtype.kind == "f" else column
        columns.append(values.astype(object).where(values.notna(), None))
    return zip(*columns, strict=True)


def _convert_to_json(value: Any) -> Any:
    """Replace NumPy's arrays and scalars by Python's, and bytes by None."""
    import numpy

    if isinstance(value, numpy.ndarray):  # pandas holds a list that came from Arrow as an array.
        value = [_drop_nested_nulls(item) for item in value.tolist()]
    if isinstance(value, dict):
        return {key: _convert_to_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    if isinstance(value, numpy.generic):
        return value.item()
    return None if isinstance(value, bytes) else value


def _drop_nested_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nested_nulls(member) for key, member in drop_null_fields(value).items()}
    return value


def _compute_files_sha256(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
