"""Checkpoints, from which a run resumes with bit-identical results."""

import logging
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from typing import Any, NamedTuple

from ray_dialog.errors import UserError
from ray_dialog.models.spec import Weights
from ray_dialog.storage.json_files import KeyAliases
from ray_dialog.storage.paths import StoragePath, delete_file, list_directory
from ray_dialog.storage.tensor_files import CorruptFileError, read_arrays, write_arrays

RETAINED_CHECKPOINT_COUNT = 3
_LEARNER_PREFIX, _SNAPSHOT_PREFIX, _WEIGHTS_PREFIX = "learner/", "snapshot/", "weights/"
_STATE_ALIASES = KeyAliases(
    runtime_info="environment",
    step="steps",
    consecutive_skips="skipped_in_a_row",
    runtime_changes="environment_changes",
    pending_metrics="unvalidated",
)
_logger = logging.getLogger(__name__)


@dataclass
class TrainerState:
    """The trainer's counters. RNG state is not stored: it is derived from the seed and step."""

    runtime_info: dict[str, Any]
    step: int = 0
    """The number of completed steps."""
    seconds: float = 0.0
    metrics_bytes: int = 0
    """The size of metrics.jsonl after `step`."""
    consecutive_skips: int = 0
    runtime_changes: list[str] = field(default_factory=list)
    pending_metrics: dict[str, float] | None = None
    """The last step's metrics, if the run was stopped during that step's validation."""


class Checkpoint(NamedTuple):
    """The complete state of a run after one step."""

    trainer_state: TrainerState
    learner_state: Weights
    """Weights and optimizer state."""
    snapshot: Weights
    """The weights that the rest of the round samples from; empty between rounds."""


def save_checkpoint(directory: StoragePath, checkpoint: Checkpoint, best_step: int = 0) -> None:
    """Write `checkpoint`, then delete earlier ones except the last few and that of `best_step`."""
    arrays = _add_prefix(checkpoint.learner_state, _LEARNER_PREFIX)
    arrays |= _add_prefix(checkpoint.snapshot, _SNAPSHOT_PREFIX)
    state = checkpoint.trainer_state
    file_name = _format_file_name(state.step)
    write_arrays(directory / file_name, arrays, _STATE_ALIASES.to_stored(asdict(state)))
    paths_up_to_step = [path for path in _list_checkpoints(directory) if path.name <= file_name]
    for path in paths_up_to_step[:-RETAINED_CHECKPOINT_COUNT]:
        if path.name != _format_file_name(best_step):
            delete_file(path)


def load_latest_checkpoint(directory: StoragePath) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None if the run has not saved one.

    Raises UserError if there are checkpoints and all are corrupt.
    """
    paths = _list_checkpoints(directory)
    for path in reversed(paths):
        try:
            arrays, metadata = read_arrays(path)
        except CorruptFileError as error:
            _logger.warning("%s Looking for an earlier checkpoint.", error)
            continue
        return Checkpoint(
            TrainerState(**_STATE_ALIASES.from_stored(metadata)),
            _select_by_prefix(arrays, _LEARNER_PREFIX),
            _select_by_prefix(arrays, _SNAPSHOT_PREFIX),
        )
    if paths:
        raise UserError(f"Every checkpoint in {directory} is damaged. Train into a new --out.")
    return None


def load_checkpoint_weights(directory: StoragePath, step: int) -> Weights:
    """Return the policy's weights in the checkpoint of `step`. Raises CorruptFileError."""
    arrays, _ = read_arrays(directory / _format_file_name(step))
    return _select_by_prefix(arrays, _LEARNER_PREFIX + _WEIGHTS_PREFIX)


def _format_file_name(step: int) -> str:
    return f"step-{step:09d}.safetensors"


def _list_checkpoints(directory: StoragePath) -> list[StoragePath]:
    return [path for path in list_directory(directory) if fnmatch(path.name, "step-*.safetensors")]


def _add_prefix(arrays: Weights, prefix: str) -> Weights:
    return {prefix + name: array for name, array in arrays.items()}


def _select_by_prefix(arrays: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
