"""Read and rewrite every text of a dialog, including those in calls and JSON results."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ray_dialog.dialogs import Call, Dialog, ToolResult, Turn
from ray_dialog.formats.base import MessageFormat
from ray_dialog.formats.fields import normalize_key
from ray_dialog.formats.json_values import dump_json, parse_json
from ray_dialog.redaction.values import Passage

Rewrite = Callable[[str, bool], str]
"""From a text, and whether it is a JSON key, to its replacement."""

_MAX_REQUEST_LENGTH = 1000
_JSON_LITERAL = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:)?|\d[\d.eE+-]*+')


def iter_passages(dialog: Dialog, message_format: MessageFormat) -> Iterator[Passage]:
    """Yield the texts of `dialog` in order."""
    yield Passage(dialog.system)
    request = ""
    for turn in dialog.turns:
        for result in turn.results:
            if result.json_text:
                yield from iter_json_passages(parse_json(result.json_text))
            else:
                yield Passage(result.text)
        yield Passage(turn.user, request=request)
        yield Passage(turn.reasoning)
        words, calls = message_format.parse_response(turn.response)
        yield Passage(words)
        for call in calls:
            yield from iter_json_passages(call.arguments)
        request = words[-_MAX_REQUEST_LENGTH:] or request


def iter_json_passages(content: Any) -> Iterator[Passage]:
    """Yield the strings and integers in `content` with their keys, and any key that is data."""
    stack = [(content, "", "")]
    while stack:
        value, parent_key, key = stack.pop()
        if isinstance(value, dict):
            for name, member in reversed(value.items()):
                stack.append((member, key, normalize_key(str(name)).replace("_", " ")))
                if not str(name).isidentifier():
                    yield Passage(str(name))
        elif isinstance(value, list):
            stack += ((item, parent_key, key) for item in reversed(value))
        elif isinstance(value, str | int) or (isinstance(value, float) and value.is_integer()):
            text = value if isinstance(value, str) else str(int(value))
            yield Passage(text, f"{parent_key} {key}".strip())


def rewrite_dialog(dialog: Dialog, rewrite_text: Rewrite, message_format: MessageFormat) -> Dialog:
    """Apply `rewrite_text` to each text but `id`, in order, and rebuild what is derived from it."""
    system = rewrite_text(dialog.system, False)
    turns = tuple(_rewrite_turn(turn, rewrite_text, message_format) for turn in dialog.turns)
    return replace(dialog, system=system, turns=turns)


def _rewrite_turn(turn: Turn, rewrite_text: Rewrite, message_format: MessageFormat) -> Turn:
    results = tuple(
        _rewrite_result(result, rewrite_text, message_format) for result in turn.results
    )
    user, reasoning = rewrite_text(turn.user, False), rewrite_text(turn.reasoning, False)
    words, calls = message_format.parse_response(turn.response)
    new_words = rewrite_text(words, False)
    new_calls = [
        Call(name, parse_json(_rewrite_json(dump_json(arguments), rewrite_text)))
        for name, arguments in calls
    ]
    if (new_words, new_calls) != (words, calls):
        response = message_format.format_response(new_words, new_calls)
        turn = replace(turn, response=response, calls=message_format.parse_calls(response))
    return replace(turn, results=results, user=user, reasoning=reasoning)


def _rewrite_result(
    result: ToolResult, rewrite_text: Rewrite, message_format: MessageFormat
) -> ToolResult:
    original = result.json_text or result.text
    text = (
        _rewrite_json(original, rewrite_text) if result.json_text else rewrite_text(original, False)
    )
    if text == original:
        return result
    (parsed,) = message_format.parse_results(text)
    return replace(result, text=parsed.text, values=parsed.values, json_text=parsed.json_text)


def _rewrite_json(json_text: str, rewrite_text: Rewrite) -> str:
    """Rewrite each string and number in place, so that the spacing and types remain."""

    def rewrite_literal(match: re.Match[str]) -> str:
        literal, colon = match.groups("")
        if not literal:
            return re.sub(r"^0+(?=\d)", "", rewrite_text(match[0], False))
        text = json.loads(literal) if "\\" in literal else literal[1:-1]
        if (new_text := rewrite_text(text, bool(colon))) == text:
            return match[0]
        return json.dumps(new_text, ensure_ascii=literal.isascii()) + colon

    return _JSON_LITERAL.sub(rewrite_literal, json_text)
