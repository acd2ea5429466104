"""Write a stored model as a standard Hugging Face directory."""

import json
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from ray_dialog.errors import UserError
from ray_dialog.models.backbone import build_stock_model
from ray_dialog.models.lora import build_peft_model
from ray_dialog.models.spec import PolicySpec
from ray_dialog.models.weights import load_weights
from ray_dialog.serving.model_card import format_model_card
from ray_dialog.storage.models import (
    SavedModel,
    build_transformers_configs,
    load_model,
    to_transformers_keys,
)
from ray_dialog.storage.paths import resolve_path


def write_export(
    run: str | PathLike[str], out: str | PathLike[str], adapter: bool
) -> dict[str, Any]:
    """Implement `ray_dialog.export`, which documents the arguments and the result."""
    if "://" in str(out):
        raise UserError(f"--out must be a local directory, got {out}.")
    directory = Path(out).expanduser().resolve()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"--out must be a new or empty directory, got {directory}.")
    model = load_model(resolve_path(run))
    _check_exportable(model.spec, adapter)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory.parent, prefix=".export-") as staging_directory:
        staged = Path(staging_directory, "model")
        with torch.random.fork_rng([]):  # initialization must not advance the caller's generator
            _write_weights(model, staged, adapter)
        _write_text_files(model, staged, adapter)
        staged.replace(directory)
    files = {path.name: path.stat().st_size for path in sorted(directory.iterdir())}
    return {"path": str(directory), "files": files, "step": model.step}


def _check_exportable(spec: PolicySpec, adapter: bool) -> None:
    if not spec.is_causal or spec.tagged_slots:
        reason = "queries a database" if spec.is_causal else "is not a decoder-only model"
        raise UserError(
            f"{spec.settings.name} {reason}, so other programs can't run it. Use `ray-dialog "
            "serve` or ray_dialog.load with a copy of the run's model directory."
        )
    if adapter and not spec.settings.lora_rank:
        raise UserError("--adapter needs a model that was trained with model.lora_rank.")


def _write_weights(saved: SavedModel, directory: Path, adapter: bool) -> None:
    logging.disable_progress_bar()
    spec, weights = saved.spec, to_transformers_keys(saved.weights)
    assert spec.backbone is not None
    model = build_stock_model(AutoModelForCausalLM, spec.backbone)
    model.name_or_path, model.config.eos_token_id = spec.settings.name, spec.vocabulary.end_ids
    load_weights(model, spec.frozen_weights or weights)
    if not spec.settings.lora_rank:
        model.save_pretrained(directory)
        return
    token_ids = spec.backbone.get("trained_tokens", [])
    peft_model = build_peft_model(model, spec.settings.lora_rank, token_ids, weights)
    if adapter:
        peft_model.save_pretrained(directory, save_embedding_layers=False)
    else:
        peft_model.merge_and_unload().save_pretrained(directory)


def _write_text_files(model: SavedModel, directory: Path, adapter: bool) -> None:
    configs = build_transformers_configs(model.spec)
    del configs["config.json"]  # an adapter has none, and `save_pretrained` writes a model's
    texts = {
        "chat_template.jinja": configs["tokenizer_config.json"].pop("chat_template"),
        "tokenizer.json": model.spec.vocabulary.tokenizer_json,
        "README.md": format_model_card(model, adapter),
        **{name: json.dumps(config, indent=2) + "\n" for name, config in configs.items()},
    }
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
