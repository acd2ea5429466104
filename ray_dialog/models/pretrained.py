"""Load a backbone and its tokenizer from the Hub or a directory. Only the driver does this."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.utils import logging

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.byte_fallback import make_lossless
from ray_dialog.encoding.vocabulary import MARKERS, Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.models import causal_lm, seq2seq
from ray_dialog.models.chat_vocabulary import build_chat_vocabulary
from ray_dialog.models.factory import build_policy
from ray_dialog.models.lora import get_embedding_matrices
from ray_dialog.models.parity import choose_backend
from ray_dialog.models.spec import PolicySpec, Weights
from ray_dialog.models.weights import export_weights
from ray_dialog.tasks.base import Task

_MODEL_KEY = "model.name"
_MIN_ORDINARY_TOKENS = 8
_MAX_COSINE = 0.99
"""Above this similarity, two output embeddings count as copies."""


def fetch_backbone(
    settings: ModelSettings, task: Task, train_dialogs: Sequence[Dialog]
) -> tuple[PolicySpec, Weights]:
    """Load the model `settings.name`, and return a policy spec for `task` and its initial weights.

    New embeddings, heads and adapters are initialized from torch's global random generator.
    """
    config, tokenizer, vocabulary = fetch_tokenizer(settings, task)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = load_pretrained_model(auto_class, settings.name)
    _extend_embeddings(model, tokenizer, vocabulary, task.symbols)
    if settings.response_vocabulary == "corpus":
        responses = {turn.response for dialog in train_dialogs for turn in dialog.turns}
        vocabulary = vocabulary.restrict_responses([*responses, *task.symbols])
        for table in _get_token_tables(model):
            table[: vocabulary.size] = table[vocabulary.tokenizer_ids]
    backbone = _describe_backbone(model)
    if vocabulary.is_causal:
        backbone["tokenizer"] = {
            "eos_token": tokenizer.eos_token,
            "bos_token": tokenizer.bos_token,
            "chat_template": tokenizer.chat_template,
        }
    if settings.lora_rank and task.settings.reader_version > 1:
        backbone["trained_tokens"] = _find_untrained_tokens(model, tokenizer, vocabulary)
    spec = PolicySpec(settings, vocabulary, backbone, task.tagged_slots)
    if vocabulary.is_causal:
        spec = choose_backend(spec, model)
    if settings.lora_rank and vocabulary.is_causal:
        weights = export_weights(model)
    else:
        policy: Any = build_policy(spec)
        policy.load_pretrained(model)
        del model  # lowers peak memory during the export
        weights = export_weights(policy)
    if not settings.lora_rank:
        return spec, weights
    spec = replace(spec, frozen_weights=weights)
    return spec, export_weights(build_policy(spec))


def fetch_tokenizer(settings: ModelSettings, task: Task) -> tuple[Any, Any, Vocabulary]:
    """Return the model's transformers configuration and tokenizer, and the task's vocabulary.

    No weights are read. Raises UserError if the model is unsupported or conflicts with `settings`.
    """
    logging.disable_progress_bar()
    name = settings.name
    config = _load_pretrained(AutoConfig, name)
    model_types = seq2seq.MODEL_TYPES if config.is_encoder_decoder else causal_lm.MODEL_TYPES
    if config.model_type not in model_types:
        raise UserError(
            f"model.name: {name} is a {config.model_type} model. Use lstm, a decoder-only model, "
            f"or an encoder-decoder of type {', '.join(seq2seq.MODEL_TYPES)}."
        )
    if settings.response_vocabulary == "corpus" and not config.is_encoder_decoder:
        raise UserError(
            f"model.response_vocabulary=corpus needs a separate response head, but {name} is "
            "decoder-only and has a single head: set model.response_vocabulary=full."
        )
    tokenizer = load_tokenizer(name)
    if tokenizer.eos_token_id is None or not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"model.name: {name} needs a tokenizer.json with an end token.")
    if config.is_encoder_decoder:
        return config, tokenizer, _build_seq2seq_vocabulary(tokenizer, config, task)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    vocabulary = build_chat_vocabulary(settings, tokenizer, task)
    return config, tokenizer, replace(vocabulary, max_positions=positions)


def _build_seq2seq_vocabulary(tokenizer: Any, config: Any, task: Task) -> Vocabulary:
    backend, end_id = tokenizer.backend_tokenizer, tokenizer.eos_token_id
    if task.lossless_text:
        backend = make_lossless(backend)
    # T5 starts from its pad token, and some configurations give another tokenizer's id for it.
    is_t5 = config.model_type in seq2seq.T5_MODEL_TYPES
    start_id = tokenizer.pad_token_id if is_t5 else config.decoder_start_token_id
    if start_id is None:
        start_id = end_id
    vocabulary = Vocabulary.from_tokenizer(backend, start_id, end_id, task.symbols)
    return replace(vocabulary, lossless_text=task.lossless_text)


def _find_untrained_tokens(model: Any, tokenizer: Any, vocabulary: Vocabulary) -> list[int]:
    """Return the ids whose embeddings LoRA must train: new tokens, and a base model's markers.

    A base model doesn't stop at its template's end token, whose output embedding is then often
    zero or a copy of another. No change to the hidden states can make that token likely.
    """
    pretrained_size = len(tokenizer)
    token_ids = {
        i for i, source in enumerate(vocabulary.tokenizer_ids) if source >= pretrained_size
    }
    if vocabulary.is_causal:
        matrix = functional.normalize(model.get_output_embeddings().weight.data)
        is_distinct = (matrix @ matrix[vocabulary.end_id] > _MAX_COSINE).sum() == 1
        stop_ids = model.generation_config.eos_token_id
        if not (is_distinct and vocabulary.end_id in np.ravel(stop_ids)):
            added_tokens, template = tokenizer.get_added_vocab(), tokenizer.chat_template
            token_ids.update(i for token, i in added_tokens.items() if token in template)
            token_ids.update(vocabulary.end_ids)
    return sorted(token_ids)


def load_tokenizer(name: str, key: str = _MODEL_KEY) -> Any:
    """Load the tokenizer of `name`, the value of the setting `key`. Raises UserError."""
    tokenizer = _load_pretrained(AutoTokenizer, name, key)
    # Without its files, transformers builds a tokenizer of hardly more than the special tokens.
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < _MIN_ORDINARY_TOKENS:
        raise UserError(
            f"{key}: {name} has no tokenizer files. Add its tokenizer.json or "
            "SentencePiece model, for example with tokenizer.save_pretrained."
        )
    return tokenizer


def load_pretrained_model(auto_class: Any, name: str, key: str = _MODEL_KEY) -> Any:
    """Load `name`, the value of `key`, in fp32. Raise UserError if any weight would be random."""
    model, loading_info = _load_pretrained(
        auto_class, name, key, dtype=torch.float32, output_loading_info=True
    )
    if not (missing_keys := loading_info["missing_keys"]):
        return model
    hint = ""
    if unexpected_keys := loading_info["unexpected_keys"]:
        hint = (
            f" It has other keys, such as {min(unexpected_keys)}. If a wrapper such as "
            "torch.compile added a prefix, save the unwrapped model."
        )
    raise UserError(
        f"{key}: {name} lacks {len(missing_keys)} of its weights, such as "
        f"{min(missing_keys)}, so they would be random.{hint}"
    )


def _describe_backbone(model: Any) -> dict[str, Any]:
    """Return the portable configuration of `model`, and the first name of each tied parameter."""
    first_names: dict[int, str] = {}
    tied_names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(id(parameter), name)
        if first_name != name:
            tied_names[name] = first_name
    config = json.loads(model.config.to_json_string(use_diff=False))
    for key in ("_name_or_path", "transformers_version"):
        config.pop(key, None)
    return {"config": config, "tied": tied_names}


def _load_pretrained(auto_class: Any, name: str, key: str = _MODEL_KEY, **options: Any) -> Any:
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        return auto_class.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # the Hub, the file formats and the network raise different types
        reason = str(error).strip().partition("\n")[0]
        alternative = "lstm" if key == _MODEL_KEY else "an http[s]:// URL"
        raise UserError(
            f"{key}: can't load {name}. Use {alternative}, a Hub name or a model directory. "
            f"({reason})"
        ) from None


def _get_token_tables(model: Any) -> list[Tensor]:
    """Return every tensor of `model` that has one row per token."""
    bias = [model.final_logits_bias[0]] if hasattr(model, "final_logits_bias") else []
    return [*(matrix.data for matrix in get_embedding_matrices(model)), *bias]


def _extend_embeddings(
    model: Any, tokenizer: Any, vocabulary: Vocabulary, symbols: Sequence[str]
) -> None:
    """Initialize the embeddings of the tokens that `vocabulary` adds to `tokenizer`.

    The matrices are resized in place, because `resize_token_embeddings` may re-tie the head.
    T5's embeddings have such large norms that training hardly changes them. So a marker or symbol
    is half the mean of the words in its name, for their meaning, and half noise, to differ from
    those words. A byte token gets only the noise.
    """
    markers = () if vocabulary.is_causal else MARKERS
    named_ids = {marker: vocabulary.get_marker_id(marker) for marker in markers}
    named_ids |= {symbol: vocabulary.encode([symbol])[0].ids[0] for symbol in symbols}
    pretrained_size = len(tokenizer)
    byte_ids = sorted(set(range(pretrained_size, vocabulary.size)) - set(named_ids.values()))
    config = model.config.get_text_config()
    extra_rows = max(0, vocabulary.size - config.vocab_size)
    for matrix in get_embedding_matrices(model):
        pretrained = matrix.data[:pretrained_size]
        mean, std = pretrained.mean(0), pretrained.std(0)
        matrix.data = functional.pad(matrix.data, (0, 0, 0, extra_rows))
        for name, token_id in named_ids.items():
            if token_id >= pretrained_size:
                words = tokenizer(re.sub(r"[\W_]+", " ", name).rstrip(), add_special_tokens=False)
                word_offset = pretrained[words.input_ids].mean(0) - mean
                matrix.data[token_id] = mean + (word_offset + std * torch.randn_like(mean)) / 2**0.5
        for token_id in byte_ids:
            matrix.data[token_id] = mean + std * torch.randn_like(mean) / 2**0.5
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = functional.pad(model.final_logits_bias, (0, extra_rows))
    config.vocab_size += extra_rows
