"""Generated text that no template would render."""

import pytest

from ray_dialog.formats.native_syntax import NativeSyntax

SYNTAX = NativeSyntax(
    reasoning_open="<think>",
    reasoning_close="</think>",
    call_open='<tool_call>\n{"name": "',
    call_middle='", "arguments":',
    call_separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    call_close="}\n</tool_call>",
)


def test_whitespace_is_optional_and_text_after_the_calls_is_kept():
    response = SYNTAX.parse_response('Hi<tool_call>{ "name":"f","arguments":{}}</tool_call> Bye')
    assert (response.words, response.calls) == ("Hi\nBye", [("f", {})])


def test_unfinished_reasoning_is_not_words():
    assert SYNTAX.parse_response("<think>Hm, the")[:2] == ("Hm, the", "")


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "f", "arguments": {"a": 1',
        '{"name": "f", "arguments": {"a": 1}}',
        '{"name": "f", "arguments": [1]}</tool_call>',
        '{"name": "", "arguments": {}}</tool_call>',
        '{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        '{"name": "f", "arguments": {"a": ' + "[" * 5000,
        '[{"name": "f", "arguments": {}}]</tool_call>',
    ],
    ids=lambda call: call[:45],
)
def test_a_malformed_call_is_words_from_a_known_offset(call):
    text = f"Wait. <tool_call>{call}"
    response = SYNTAX.parse_response(text)
    assert (response.words, response.calls, response.invalid_call_start) == (text, [], 6)
    assert SYNTAX.parse_response(text, is_partial=True).words == "Wait."
