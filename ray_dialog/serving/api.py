"""The public `load` and `export`. They import torch only when called, and never import Ray."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from ray_dialog.storage.paths import resolve_path

if TYPE_CHECKING:
    from ray_dialog.serving.agent import Agent


def load(run: str | PathLike[str], *, device: str | None = None) -> "Agent":
    """Load the best model of a run or a search, or a model directory.

    `device` defaults to a GPU if there is one.
    """
    from ray_dialog.serving.agent import Agent

    return Agent(resolve_path(run), device)


def export(
    run: str | PathLike[str], *, out: str | PathLike[str], adapter: bool = False
) -> dict[str, Any]:
    """Write the best model of a run or a search, or a model directory, to the new directory `out`.

    LoRA adapters are merged into the weights, or with `adapter` written alone in peft's format.
    Returns the `path`, its `files` with their sizes in bytes, and the model's training `step`.
    """
    from ray_dialog.serving.export import write_export

    return write_export(run, out, adapter)
