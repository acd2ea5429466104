"""Model directories: weights, tokenizer and formatting, independent of the training machine.

Without LoRA, a decoder-only model's directory is also one that transformers loads.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from ray_dialog.config import ModelSettings
from ray_dialog.encoding.affixes import ChatTemplate
from ray_dialog.encoding.chat_format import ChatFormat
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.models.spec import PolicySpec, Weights
from ray_dialog.storage.frozen_weights import (
    FROZEN_WEIGHTS_FILE,
    read_frozen_weights,
    write_frozen_weights,
)
from ray_dialog.storage.json_files import read_json, write_json
from ray_dialog.storage.paths import StoragePath, delete_file, write_text
from ray_dialog.storage.tensor_files import read_arrays, write_arrays

_SPEC_FILE, _TOKENIZER_FILE, _WEIGHTS_FILE = "policy.json", "tokenizer.json", "model.safetensors"
_LORA_ADAPTERS_FILE = "adapters.safetensors"
TRANSFORMERS_FILES = "config.json", "tokenizer_config.json", "generation_config.json"
_BACKBONE_KEY_PREFIX, _STATE_TRACKER_KEY_PREFIX = "model.", "tracker."


class SavedModel(NamedTuple):
    """A policy's spec and weights, with the training step and validation metrics of the weights."""

    spec: PolicySpec
    weights: Weights
    step: int
    validation: dict[str, float]


def has_model(directory: StoragePath) -> bool:
    """Return whether `directory` has the file that `save_model` writes last."""
    uses_lora = (directory / FROZEN_WEIGHTS_FILE).exists()
    return (directory / (_LORA_ADAPTERS_FILE if uses_lora else _WEIGHTS_FILE)).exists()


def save_model(
    directory: StoragePath, model: SavedModel, assets: Mapping[str, dict[str, Any]]
) -> None:
    """Write `model` to `directory`, with the task's `assets` (JSON objects by file name).

    Of the files that `load_model` reads, only the last one written differs between a run's models,
    so replacing a model is atomic.
    """
    spec, weights, weights_file = model.spec, model.weights, _WEIGHTS_FILE
    write_text(directory / _TOKENIZER_FILE, spec.vocabulary.tokenizer_json)
    write_json(directory / _SPEC_FILE, _serialize_spec(spec))
    for name, asset in assets.items():
        write_json(directory / name, asset, indent=None)
    metadata = {"step": model.step, "validation": model.validation}
    if spec.is_causal:
        weights = to_transformers_keys(weights)
    if spec.frozen_weights:
        write_frozen_weights(directory, spec.frozen_weights)
        weights_file = _LORA_ADAPTERS_FILE
        for name in (*TRANSFORMERS_FILES, _WEIGHTS_FILE):  # version 0.1's merged model is stale now
            delete_file(directory / name)
    elif spec.is_causal:
        for name, config in build_transformers_configs(spec).items():
            write_text(directory / name, json.dumps(config, indent=2) + "\n")
    write_arrays(directory / weights_file, weights, metadata)


def find_model(directory: StoragePath) -> StoragePath:
    """Return the run's `model/` in `directory`, or `directory` itself if it is a model directory.

    Raises UserError if neither holds a model.
    """
    model_directory = next(filter(has_model, (directory / "model", directory)), None)
    if model_directory is None or not (model_directory / _SPEC_FILE).exists():
        raise UserError(f"{directory} holds no model that ray-dialog has trained and validated.")
    return model_directory


def load_model(directory: StoragePath) -> SavedModel:
    """Read the model of a run directory or a model directory."""
    model_directory = find_model(directory)
    try:
        spec, weights_file = _read_spec(model_directory), _WEIGHTS_FILE
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{model_directory / _SPEC_FILE} is invalid: {error!r}") from None
    if spec.settings.lora_rank:
        frozen_weights = read_frozen_weights(model_directory)
        spec, weights_file = replace(spec, frozen_weights=frozen_weights), _LORA_ADAPTERS_FILE
    weights, metadata = read_arrays(model_directory / weights_file)
    if spec.is_causal:
        weights = _from_transformers_keys(weights)
    return SavedModel(spec, weights, metadata["step"], metadata["validation"])


def read_model_asset(directory: StoragePath, name: str) -> dict[str, Any]:
    """Read the task asset `name` from a model directory. Raise UserError if it is missing."""
    return read_json(directory / name)


def _serialize_spec(spec: PolicySpec) -> dict[str, Any]:
    return {
        "settings": spec.settings.model_dump(exclude={"init_from"}),
        "start": spec.vocabulary.start_id,
        "end": spec.vocabulary.end_id,
        "response_tokens": spec.vocabulary.response_token_ids,
        "exact": spec.vocabulary.lossless_text,
        "template": spec.vocabulary.template,
        "chat_format": spec.vocabulary.chat_format and asdict(spec.vocabulary.chat_format),
        "template_date": spec.vocabulary.template_date,
        "positions": spec.vocabulary.max_positions,
        "tagged_slots": spec.tagged_slots,
        "response_limit": spec.response_limit,
        "backbone": spec.backbone,
    }


def _read_spec(directory: StoragePath) -> PolicySpec:
    stored = read_json(directory / _SPEC_FILE)
    try:
        tokenizer_json = (directory / _TOKENIZER_FILE).read_text(encoding="utf-8")
        Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # `tokenizers` raises the base class for invalid JSON
        raise UserError(f"Can't read {directory / _TOKENIZER_FILE}: {error}") from None
    template = None
    if stored.get("template"):
        default_prompt, *role_affixes = stored["template"]
        template = ChatTemplate(default_prompt, *map(tuple, role_affixes))
    chat_format = stored.get("chat_format")
    vocabulary = Vocabulary(
        tokenizer_json,
        start_id=stored["start"],
        end_id=stored["end"],
        response_token_ids=tuple(stored["response_tokens"]),
        lossless_text=stored.get("exact", False),
        template=template,
        max_positions=stored.get("positions"),
        chat_format=chat_format and TypeAdapter(ChatFormat).validate_python(chat_format),
        template_date=stored.get("template_date"),
    )
    settings = ModelSettings.model_validate(stored["settings"])
    return PolicySpec(
        settings, vocabulary, stored["backbone"], stored["tagged_slots"], stored["response_limit"]
    )


def build_transformers_configs(spec: PolicySpec) -> dict[str, Any]:
    """Return the contents of `TRANSFORMERS_FILES` for a decoder-only model, by file name."""
    assert spec.backbone is not None
    vocabulary, end_id = spec.vocabulary, spec.vocabulary.end_id
    tokenizer_config = {
        **(vocabulary.chat_format.variables if vocabulary.chat_format else {}),
        **spec.backbone["tokenizer"],
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": vocabulary.decode_verbatim([end_id]),
    }
    generation_config = {
        "eos_token_id": vocabulary.end_ids,
        "pad_token_id": end_id,
        "suppress_tokens": vocabulary.suppressed_token_ids or None,
        "max_new_tokens": spec.response_limit,
    }
    configs = spec.backbone_config, tokenizer_config, generation_config
    return dict(zip(TRANSFORMERS_FILES, configs, strict=True))


def to_transformers_keys(weights: Weights) -> Weights:
    """Rename a decoder-only policy's `weights` to the keys of its transformers model."""
    return {key.removeprefix(_BACKBONE_KEY_PREFIX): array for key, array in weights.items()}


def _from_transformers_keys(weights: Weights) -> Weights:
    return {
        key if key.startswith(_STATE_TRACKER_KEY_PREFIX) else _BACKBONE_KEY_PREFIX + key: array
        for key, array in weights.items()
    }
