import json
from collections import Counter

import pytest

from ray_dialog.formats.messages import parse_messages
from tests.chats import create_chat_task

ARGUMENTS = {"order": "A7"}
FUNCTION = {"name": "find", "arguments": json.dumps(ARGUMENTS)}
INLINE_CALL = f"<tool_call>\n{json.dumps({'name': 'find', 'arguments': ARGUMENTS})}\n</tool_call>"
LANGCHAIN_CALL = {"id": "1", "name": "find", "args": ARGUMENTS, "type": "tool_call"}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "find", "input": ARGUMENTS}


def make_message(role, content=None, **fields):
    return {"role": role, "content": content} | fields


def make_langchain_dump(class_name, **fields):
    class_path = ["langchain", "schema", "messages", class_name]
    return {"lc": 1, "type": "constructor", "id": class_path, "kwargs": fields}


QUESTION, ANSWER = make_message("user", "Where?"), make_message("assistant", "In Oslo.")
RESULT = make_message("tool", "Oslo", tool_call_id="1")
LAYOUTS = {
    "openai": [
        QUESTION,
        make_message(
            "assistant", tool_calls=[{"id": "1", "type": "function", "function": FUNCTION}]
        ),
        RESULT | {"name": "find"},
        ANSWER | {"refusal": None, "annotations": []},
    ],
    "llama": [
        QUESTION,
        make_message("assistant", tool_calls=[{"name": "find", "parameters": ARGUMENTS}]),
        make_message("ipython", "Oslo"),
        ANSWER,
    ],
    "responses API": [
        make_message("user", [{"type": "input_text", "text": "Where?"}], type="message"),
        {"type": "function_call", "id": "fc", "call_id": "1", "status": "completed"} | FUNCTION,
        {"type": "function_call_output", "call_id": "1", "output": "Oslo"},
        make_message("assistant", [{"type": "output_text", "text": "In Oslo."}]),
    ],
    "anthropic": [
        QUESTION,
        make_message("assistant", [TOOL_USE]),
        make_message(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "1",
                    "is_error": False,
                    "content": [{"type": "text", "text": "Oslo"}],
                }
            ],
        ),
        ANSWER,
    ],
    "sharegpt": [
        {"from": "human", "value": "Where?"},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": "Oslo"},
        {"from": "gpt", "value": "In Oslo."},
    ],
    "langchain dicts": [
        {"type": "human", "data": {"content": "Where?", "example": False, "type": "human"}},
        {
            "type": "ai",
            "data": {
                "content": [TOOL_USE],
                "tool_calls": [LANGCHAIN_CALL],
                "additional_kwargs": {"tool_calls": [{"id": "1", "function": FUNCTION}]},
            },
        },
        {"type": "tool", "content": "Oslo", "tool_call_id": "1", "status": "success"},
        {"type": "ai", "content": "In Oslo.", "invalid_tool_calls": []},
    ],
    "langchain dumps": [
        make_langchain_dump("HumanMessage", content="Where?"),
        make_langchain_dump("AIMessage", content="", additional_kwargs={"function_call": FUNCTION}),
        make_langchain_dump("ToolMessage", content="Oslo", tool_call_id="1"),
        make_langchain_dump("AIMessageChunk", content="In Oslo."),
    ],
    "camel case": [
        QUESTION,
        {"role": "assistant", "tool_calls": None, "toolCalls": [{"id": "1", "function": FUNCTION}]},
        {"role": "tool", "toolCallId": "1", "content": "Oslo"},
        ANSWER,
    ],
    "camel case parts": [
        QUESTION,
        make_message(
            "assistant",
            [{"type": "tool-call", "toolCallId": "1", "toolName": "find", "args": ARGUMENTS}],
        ),
        make_message("tool", [{"type": "tool-result", "toolCallId": "1", "result": "Oslo"}]),
        ANSWER,
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Where?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "find", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": "Oslo"}}]},
        {"role": "model", "parts": [{"text": "In Oslo."}]},
    ],
    "inline tags": [
        QUESTION,
        make_message("assistant", INLINE_CALL),
        make_message("user", "<tool_response>\nOslo\n</tool_response>"),
        ANSWER,
    ],
    "parts with value": [
        make_message("user", [{"type": "text", "value": "Where?"}]),
        make_message("assistant", tool_calls=json.dumps([LANGCHAIN_CALL])),
        make_message("tool", [{"type": "text", "value": "Oslo"}]),
        make_message("assistant", [{"type": "text", "value": "In Oslo."}]),
    ],
}


def parse_turns(*messages, **settings):
    """Return each turn as (results, user text, response, is_target), and the skip counts."""
    skip_counts = Counter()
    transcript = parse_messages(messages, create_chat_task(**settings), skip_counts)
    turns = [
        ([result.text for result in turn.results], turn.user, turn.response, turn.is_target)
        for turn in transcript.turns
    ]
    return turns, dict(skip_counts)


def parse_response(message, **settings):
    ((_, _, response, _),), skip_counts = parse_turns(QUESTION, message, **settings)
    return response, skip_counts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_turns_and_omits_nothing(layout):
    expected = [([], "Where?", "[call] find(order: A7)", True), (["Oslo"], "", "In Oslo.", True)]
    assert parse_turns(*LAYOUTS[layout]) == (expected, {})


def test_custom_call_has_its_text_as_the_input_argument():
    call = {"id": "1", "type": "custom", "custom": {"name": "run", "input": "ls -l"}}
    message = make_message("assistant", tool_calls=[call])
    assert parse_response(message) == ("[call] run(input: ls -l)", {})


def test_consecutive_call_items_are_one_response_with_sorted_results():
    calls = [{"type": "function_call", "call_id": name, "name": name} for name in "fg"]
    results = [{"type": "function_call_output", "call_id": name, "output": name} for name in "gf"]
    turns, _ = parse_turns(QUESTION, *calls, *results, ANSWER)
    assert (turns[0][2], turns[1][0]) == ("[call] f()\n[call] g()", ["f", "g"])


def test_inline_calls_keep_the_words_and_may_contain_their_closing_tag():
    second_call = '<tool_call>{"name": "say", "arguments": {"text": "</tool_call>"}}</tool_call>'
    response, _ = parse_response(make_message("assistant", f"Wait. {INLINE_CALL}{second_call} OK"))
    assert response == "Wait.\nOK\n[call] find(order: A7)\n[call] say(text: </tool_call>)"


def test_settings_name_the_keys_of_a_message():
    messages = {"who": "Ann", "said": "Where?"}, {"who": "Bo", "said": "Here."}
    settings = {"user_speakers": "Ann", "agent_speakers": "Bo"}
    assert parse_turns(*messages, speaker_column="Who", text_column="said", **settings) == (
        [([], "Where?", "Here.", True)],
        {},
    )


@pytest.mark.parametrize(
    "mask",
    [
        {"weight": 0},
        {"loss_weight": 0.0},
        {"lossMask": False},
        {"train": "FALSE"},
        {"weight": 1, "loss_mask": "0"},
        {"masked": True},
        {"content": [{"type": "text", "value": "No idea.", "weight": 0}]},
    ],
)
def test_masked_response_is_context_and_is_not_joined_to_a_target(mask):
    turns, skip_counts = parse_turns(QUESTION, make_message("assistant", "No idea.") | mask, ANSWER)
    assert turns == [([], "Where?", "No idea.", False), ([], "", "In Oslo.", True)]
    assert skip_counts == {"responses that are context only": 1}


def test_mask_of_a_user_message_has_no_effect():
    turns = [([], "Where?", "In Oslo.", True)]
    assert parse_turns(QUESTION | {"weight": 0}, ANSWER | {"weight": 1}) == (turns, {})


@pytest.mark.parametrize(
    "flag",
    [
        {"public": False},
        {"isPublic": "no"},
        {"private": True},
        {"internal": 1},
        {"visibility": "Internal"},
        {"type": "note"},
        {"role": "note"},
    ],
)
def test_private_note_is_left_out(flag):
    note = make_message("assistant", "A difficult customer.") | flag
    assert parse_turns(QUESTION, note, ANSWER | {"public": True}) == (
        [([], "Where?", "In Oslo.", True)],
        {"private notes": 1},
    )


def test_call_of_a_private_note_is_context_only():
    note = make_message("assistant", "Checking.", public=False, tool_calls=[LANGCHAIN_CALL])
    turns, _ = parse_turns(QUESTION, note, RESULT, ANSWER)
    assert turns[0] == ([], "Where?", "[call] find(order: A7)", False)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"reasoning_content": "Hm."}, "reasoning passages"),
        ({"deleted": True}, "values of the message key 'deleted'"),
        ({"weight": "2 kg"}, "values of the message key 'weight'"),
        ({"weight": 0.5}, "loss weights other than 0 and 1, which are read as 1"),
        ({"type": "event"}, "message types 'event'"),
        ({"content": "<think>Hm.</think>\nIn Oslo."}, "reasoning passages"),
        ({"content": "Hm.</think>In Oslo."}, "reasoning passages"),
        ({"content": [{"type": "thinking", "thinking": "Hm."}, "In Oslo."]}, "reasoning passages"),
        ({"content": [{"type": "document"}, "In Oslo."]}, "images, audio and files"),
        ({"content": [{"text": "In Oslo.", "tone": 1}]}, "values of the content part key 'tone'"),
    ],
)
def test_omitted_content_is_counted_by_name(fields, reason):
    assert parse_response(ANSWER | fields) == ("In Oslo.", {reason: 1})


def test_unknown_call_key_beside_the_arguments_is_counted():
    message = make_message("assistant", tool_calls=[LANGCHAIN_CALL | {"region": "EU"}])
    assert parse_response(message)[1] == {"values of the call key 'region'": 1}


def test_unknown_call_syntax_is_counted():
    text = '[TOOL_CALLS] [{"name": "find"}]'
    expected_counts = {"calls in the unknown syntax '[TOOL_CALLS]', which stay text": 1}
    assert parse_response(make_message("assistant", text)) == (text, expected_counts)


@pytest.mark.parametrize(
    "messages",
    [
        [make_message("tool", "Oslo")],
        [make_message("assistant", tool_calls=[LANGCHAIN_CALL]), RESULT | {"tool_call_id": "2"}],
    ],
)
def test_result_without_a_call_is_kept_and_counted(messages):
    turns, skip_counts = parse_turns(QUESTION, *messages, ANSWER)
    assert turns[-1][0] == ["Oslo"]
    assert skip_counts == {"tool results without a call, which stay in the context": 1}


def test_newest_first_list_is_reversed():
    messages = (
        ANSWER | {"createdAt": "2026-03-01T10:00Z"},
        QUESTION | {"createdAt": "2026-03-01T09:00Z"},
    )
    assert parse_turns(*messages) == ([([], "Where?", "In Oslo.", True)], {})


def test_other_timestamp_disorder_is_counted():
    messages = QUESTION | {"ts": 2}, ANSWER | {"ts": 1}, QUESTION | {"ts": 3}
    assert parse_turns(*messages) == (
        [([], "Where?", "In Oslo.", True)],
        {"timestamp orders that differ from the message list's": 1},
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tool_calls": [{"name": "f", "payload": {"a": 1}}]},
            "the call of f has the keys payload",
        ),
        ({"tool_calls": [{"name": "f", "args": 0}]}, "arguments of f must be a JSON object"),
        ({"content": "<tool_call>{'name': 'f'}</tool_call>"}, "a <tool_call> is not JSON"),
        ({"loss_mask": [0, 1]}, "loss_mask must be a number or a boolean"),
        ({"public": "perhaps"}, "public must be a number or a boolean"),
        ({"content": "Cut \ud83d"}, r"unpaired surrogate, '\\ud83d'"),
        ({"tool_calls": [{"name": "f", "args": '{"a": "\\ud83d"}'}]}, "unpaired surrogate"),
        ({"role": "tool", "content": '{"a": "\\ude00"}'}, "unpaired surrogate"),
    ],
)
def test_ambiguous_message_is_refused(fields, cause):
    with pytest.raises(ValueError, match=f"message 2: .*{cause}"):
        parse_turns(QUESTION, ANSWER | fields)


def test_reader_version_1_keeps_reasoning_tags():
    text = "<think>Hm.</think>No."
    assert parse_response(make_message("assistant", text), reader_version=1) == (text, {})


@pytest.mark.parametrize(
    "messages",
    [
        [ANSWER | {"reasoning_content": "Hm."}],
        [ANSWER | {"content": "<think>\nHm.\n</think>\nIn Oslo."}],
        [ANSWER | {"content": [{"type": "thinking", "thinking": "Hm."}, "In Oslo."]}],
        [ANSWER | {"content": [{"text": "Hm.", "thought": True}, "In Oslo."]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, ANSWER],
        [ANSWER | {"channel": "analysis", "content": "Hm."}, ANSWER],
    ],
)
def test_reasoning_is_kept_apart_from_the_response(messages):
    (turn,) = parse_messages([QUESTION, *messages], create_chat_task(), Counter()).turns
    assert (turn.reasoning, turn.response) == ("Hm.", "In Oslo.")
