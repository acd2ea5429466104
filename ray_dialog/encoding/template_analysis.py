"""Derive a chat template's response syntax and capabilities by rendering probe messages."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray_dialog.dialogs import Call
from ray_dialog.encoding.chat_format import ChatFormat
from ray_dialog.encoding.renderer import (
    PROBE_QUESTION,
    PROBE_TOOL,
    build_response_message,
    format_template_call_id,
    render_messages,
    render_response,
)
from ray_dialog.encoding.templates import add_tool_calls
from ray_dialog.formats.native_syntax import CALL_ID_PLACEHOLDER

_WORDS, _REASONING = "Some words", "Some reasoning"
_CALL = Call("probe_tool", {"probe_key": "probe value"})
_NAME_OR_ARGUMENTS = re.compile(r'probe_tool|\{\s*"probe_key":\s*"probe value"\s*\}')


def analyze_template(template: str, variables: dict[str, str], tokenizer: Any) -> ChatFormat:
    """Return the format of `template`, which is extended if it doesn't read tool calls.

    `tokenizer` is from the `tokenizers` library. Raises ValueError with the reason if the
    template can't render a plain response.
    """
    if not re.search(r"""(\.|["'])tool_calls\b""", template):
        template = add_tool_calls(template, _has_system_role(ChatFormat(template, variables, ())))
    control_tokens = tuple(
        token.content
        for _, token in sorted(tokenizer.get_added_tokens_decoder().items())
        if token.special or (token.content.strip() and token.content in template)
    )
    chat_format = _analyze_words(ChatFormat(template, variables, control_tokens))
    for analyze_feature in (_analyze_reasoning, _analyze_call, _analyze_parallel_calls):
        with suppress(ValueError):  # the format then lacks the feature
            chat_format = analyze_feature(chat_format)
    with suppress(ValueError):
        reads_tools = _CALL.name in render_messages(chat_format, [PROBE_QUESTION], [PROBE_TOOL])
        chat_format = replace(chat_format, reads_tools=reads_tools)
    with suppress(ValueError):
        _check_round_trip(chat_format, _WORDS, [_CALL])
        chat_format = replace(chat_format, keeps_words_with_calls=True)
    delimiters = " ".join(vars(chat_format.syntax).values())
    return replace(chat_format, syntax_tokens=tuple(_find_tokens(chat_format, delimiters).values()))


def _has_system_role(chat_format: ChatFormat) -> bool:
    try:
        messages = [{"role": "system", "content": _WORDS}, PROBE_QUESTION]
        return _WORDS in render_messages(chat_format, messages)
    except ValueError:
        return False


def _analyze_words(chat_format: ChatFormat) -> ChatFormat:
    prompt, text = render_response(chat_format, build_response_message(_WORDS))
    prefix, words, suffix = text.partition(_WORDS)
    if not words or PROBE_QUESTION["content"] not in prompt:
        raise ValueError("the chat template omits the text of messages")
    tokens = _find_tokens(chat_format, suffix)
    if not tokens or suffix[: min(tokens)].strip():
        raise ValueError(f"the chat template ends a response with {suffix!r}, not a special token")
    syntax = replace(chat_format.syntax, words_open=prefix.strip())
    return replace(chat_format, syntax=syntax, end_tokens=(tokens[min(tokens)],))


def _analyze_reasoning(chat_format: ChatFormat) -> ChatFormat:
    text = _render_probe(chat_format, _WORDS, [], _REASONING)
    opening, closing, _ = re.split(f"{_REASONING}|{_WORDS}", text)
    closing = closing.strip().removesuffix(chat_format.syntax.words_open) or closing
    syntax = replace(
        chat_format.syntax, reasoning_open=opening.strip(), reasoning_close=closing.strip()
    )
    chat_format = replace(chat_format, syntax=syntax)
    _check_round_trip(chat_format, _WORDS, [], _REASONING)
    _check_round_trip(chat_format, _WORDS, [])
    return chat_format


def _analyze_call(chat_format: ChatFormat) -> ChatFormat:
    opening, middle, closing = _split_calls(chat_format, 1)
    end_tokens, tokens = chat_format.end_tokens, _find_tokens(chat_format, closing)
    if end_tokens[0] not in closing:
        end_tokens = (*end_tokens, tokens[max(tokens)])
    closing = closing.partition(end_tokens[-1])[0]
    opening = opening.removeprefix(chat_format.syntax.words_open).strip()
    syntax = replace(chat_format.syntax, call_open=opening, call_middle=middle, call_close=closing)
    chat_format = replace(chat_format, syntax=syntax, end_tokens=end_tokens)
    _check_round_trip(chat_format, "", [_CALL])
    return chat_format


def _analyze_parallel_calls(chat_format: ChatFormat) -> ChatFormat:
    _, _, separator, _, _ = _split_calls(chat_format, 2)
    chat_format = replace(chat_format, syntax=replace(chat_format.syntax, call_separator=separator))
    _check_round_trip(chat_format, "", [_CALL] * 3)
    return chat_format


def _split_calls(chat_format: ChatFormat, call_count: int) -> list[str]:
    """Return the text around the names and arguments of a response with `call_count` calls."""
    _, text = render_response(chat_format, build_response_message("", [_CALL] * call_count))
    for index in range(call_count):
        text = text.replace(format_template_call_id(0, index), CALL_ID_PLACEHOLDER)
    return [part.strip() for part in _NAME_OR_ARGUMENTS.split(text)]


def _render_probe(chat_format: ChatFormat, words: str, calls: list[Call], reasoning: str) -> str:
    """Return the text of a response, up to its end token."""
    _, text = render_response(chat_format, build_response_message(words, calls, reasoning))
    return re.split("|".join(map(re.escape, chat_format.end_tokens)), text)[0]


def _check_round_trip(
    chat_format: ChatFormat, words: str, calls: list[Call], reasoning: str = ""
) -> None:
    parsed = chat_format.syntax.parse_response(_render_probe(chat_format, words, calls, reasoning))
    if (parsed.words, parsed.calls, parsed.reasoning) != (words, calls, reasoning):
        raise ValueError("the response doesn't parse back")


def _find_tokens(chat_format: ChatFormat, text: str) -> Mapping[int, str]:
    """Return the control tokens in `text`, by their first offset."""
    return {text.index(token): token for token in chat_format.control_tokens if token in text}
