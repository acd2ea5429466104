"""The frozen backbone of a LoRA model, which a run stores once and in its original precision."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_dialog.models.spec import Weights, align_array
from ray_dialog.storage.paths import StoragePath
from ray_dialog.storage.tensor_files import (
    CorruptFileError,
    compute_arrays_sha256,
    read_arrays,
    write_arrays,
)

FROZEN_WEIGHTS_FILE = "base.safetensors"


def write_frozen_weights(directory: StoragePath, weights: Weights) -> None:
    """Write `weights`, unless the file exists. On a disk, it is a hard link to φ's if possible."""
    path = directory / FROZEN_WEIGHTS_FILE
    if path.exists():
        return
    arrays = {name: _compress_array(array) for name, array in weights.items()}
    if isinstance(directory, Path):
        phi_path = directory.with_name("phi") / FROZEN_WEIGHTS_FILE
        with suppress(CorruptFileError, OSError):
            if compute_arrays_sha256(read_arrays(phi_path)[0]) == compute_arrays_sha256(arrays):
                path.hardlink_to(phi_path)
                return
    write_arrays(path, arrays, {})


def read_frozen_weights(directory: StoragePath) -> Weights:
    """Return the weights in fp32. Raises CorruptFileError."""
    arrays, _ = read_arrays(directory / FROZEN_WEIGHTS_FILE)
    return {name: _expand_array(array) for name, array in arrays.items()}


def _compress_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return the bits of an fp32 `array` in bfloat16, which NumPy lacks, if that is lossless."""
    if array.dtype != np.float32 or not array.ndim or (array.view(np.uint32) & 0xFFFF).any():
        return array
    return (array.view(np.uint32) >> 16).astype(np.uint16)


def _expand_array(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype != np.uint16:
        return array
    return align_array((array.astype(np.uint32) << 16).view(np.float32))
