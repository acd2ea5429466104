"""Build a decoder-only model's vocabulary from its tokenizer and chat template."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from ray_dialog.config import ModelSettings
from ray_dialog.encoding.affixes import PROBE_CONTENT, parse_template
from ray_dialog.encoding.byte_fallback import make_lossless
from ray_dialog.encoding.template_analysis import analyze_template
from ray_dialog.encoding.templates import PLAIN_TEMPLATE, fix_date
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.tasks.base import Task

_logger = logging.getLogger(__name__)

_PLAIN_LINES = "it reads `User:` and `Assistant:` lines"


def build_chat_vocabulary(settings: ModelSettings, tokenizer: Any, task: Task) -> Vocabulary:
    """Return the vocabulary of the transformers `tokenizer`, with any date in its template fixed.

    Sets `tokenizer.chat_template` to the template that the vocabulary uses, and logs any
    replacement or extension. Raises UserError if chat data can't be rendered in the template.
    """
    template = _get_template(tokenizer) if settings.chat_template == "own" else ""
    if not tokenizer.chat_template:
        _logger.warning("%s has no chat template, so %s.", settings.name, _PLAIN_LINES)
    if task.settings.reader_version == 1:
        return _build_affix_vocabulary(settings.name, tokenizer, template, task)
    day = date.fromisoformat(settings.template_date) if settings.template_date else date.today()
    dated_template = fix_date(template, day)
    build = _build_rendering_vocabulary if task.lossless_text else _build_affix_vocabulary
    vocabulary = build(settings.name, tokenizer, dated_template, task)
    return replace(vocabulary, template_date=str(day) if dated_template != template else None)


def _get_template(tokenizer: Any) -> str:
    """Return one template, which chooses between a tokenizer's templates as transformers does."""
    templates = tokenizer.chat_template or ""
    if isinstance(templates, str):
        return templates
    default = templates.get("default", "")
    if default and "tool_use" in templates:
        return f"{{% if tools %}}{templates['tool_use']}{{% else %}}{default}{{% endif %}}"
    return default


def _build_rendering_vocabulary(name: str, tokenizer: Any, template: str, task: Task) -> Vocabulary:
    backend = tokenizer.backend_tokenizer
    if not template:
        adds_start = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        template, backend = "{{ bos_token }}" * adds_start + PLAIN_TEMPLATE, make_lossless(backend)
    variables = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    try:
        chat_format = analyze_template(template, variables, backend)
    except ValueError as error:
        raise UserError(
            f"model.name: {name} can't be trained in its own format: {error}. With "
            f"model.chat_template=plain, {_PLAIN_LINES} instead."
        ) from None
    if chat_format.template != template:
        _logger.warning(
            "The chat template of %s has no tool calls, so it is extended with Hermes-style "
            "<tool_call> and <tool_response> tags. The model is stored with the extended template.",
            name,
        )
    tokenizer.chat_template = chat_format.template
    return Vocabulary.from_chat_format(backend, chat_format, task.symbols)


def _build_affix_vocabulary(name: str, tokenizer: Any, template: str, task: Task) -> Vocabulary:
    backend = tokenizer.backend_tokenizer
    if task.lossless_text:
        backend = make_lossless(backend)

    def render_probe(roles: Sequence[str], add_generation_prompt: bool) -> str:
        messages = [{"role": role, "content": PROBE_CONTENT} for role in roles]
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def build_from_template(source: str) -> Vocabulary:
        tokenizer.chat_template = source
        vocabulary = Vocabulary.from_template(backend, parse_template(render_probe), task.symbols)
        return replace(vocabulary, lossless_text=task.lossless_text)

    if template:
        try:
            return build_from_template(template)
        except Exception as error:  # a template is a program, and may raise anything
            message = "On data.task=%s, the chat template of %s can't be used (%s), so %s."
            _logger.warning(message, task.settings.task, name, error, _PLAIN_LINES)
    return build_from_template(PLAIN_TEMPLATE)
