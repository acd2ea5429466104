"""Check a model directory for lost or damaged files, and clear it for a replacement."""

import json
from collections.abc import Iterable

from ray_dialog.errors import UserError
from ray_dialog.storage.models import TRANSFORMERS_FILES, SavedModel, load_model
from ray_dialog.storage.paths import StoragePath, delete_file, list_directory


def load_intact_model(directory: StoragePath, asset_names: Iterable[str] = ()) -> SavedModel | None:
    """Return the model in `directory`, or None if any of its files is missing or damaged."""
    try:
        model = load_model(directory)
        has_configs = model.spec.is_causal and not model.spec.frozen_weights
        # Loading doesn't read the following files, which are for inference and other programs.
        for name in (*asset_names, *(TRANSFORMERS_FILES if has_configs else ())):
            json.loads((directory / name).read_bytes())
    except (UserError, FileNotFoundError, ValueError):
        return None
    return model


def delete_weights(directory: StoragePath) -> None:
    """Delete a damaged model's weights: `save_model` would keep those of a LoRA base."""
    for path in list_directory(directory):
        if path.suffix == ".safetensors":
            delete_file(path)
