import json
from collections import Counter

import pytest
from hypothesis import given, settings, strategies

from ray_dialog.errors import UserError
from ray_dialog.formats.json_values import dump_json, parse_json
from ray_dialog.tasks.chat.record_formats import check_named_columns, format_record, parse_record
from ray_dialog.tasks.chat.records import Record
from tests.chats import (
    create_chat_task,
    make_assistant_message,
    make_tool_message,
    make_user_message,
)

SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [make_user_message("Hi"), make_assistant_message("Yes?"), make_user_message("Where?")]
QUESTION = HISTORY[-1]
ANSWER, REJECTED = make_assistant_message("In Oslo."), make_assistant_message("Go away.")
EXCHANGE = [QUESTION, ANSWER]
LAST_TURN = ("Where?", "In Oslo.", True)
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def read_record(fields, **settings):
    skip_counts = Counter()
    parsed = parse_record(Record("r", fields), create_chat_task(**settings), skip_counts)
    return parsed.dialog, dict(skip_counts)


def list_turns(dialog):
    return [(turn.user, turn.response, turn.is_target) for turn in dialog.turns]


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (EXCHANGE, {}),
        ({"traj": EXCHANGE, "taskId": 3}, {}),
        ({"Chat Log": json.dumps(EXCHANGE)}, {}),
        ({"prompt": "Where?", "completion": " In Oslo."}, {}),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ({"question": "Where?", "answer": "In Oslo."}, {}),
        ({"instruction": "Where?", "input": "", "output": "In Oslo.", "history": []}, {}),
        ({"messages": [QUESTION], "response": "In Oslo."}, {}),
        ({"messages": EXCHANGE, "response": ANSWER}, {}),
        ({"request": {"messages": [QUESTION]}, "response": {"choices": [{"message": ANSWER}]}}, {}),
        ({"a": EXCHANGE, "b": []}, {"messages_column": "A"}),
        ({"q": "Where?", "a": "In Oslo."}, {"prompt_column": "q", "completion_column": "a"}),
    ],
)
def test_every_layout_gives_the_same_dialog_and_omits_nothing(fields, settings):
    dialog, skip_counts = read_record(fields, **settings)
    assert (list_turns(dialog), skip_counts) == ([LAST_TURN], {})


def test_responses_in_a_prompt_are_context_only():
    dialog, _ = read_record({"prompt": HISTORY, "completion": [ANSWER]})
    assert list_turns(dialog) == [("Hi", "Yes?", False), LAST_TURN]


def test_alpaca_record_has_its_history_and_input():
    fields = {"instruction": "Where?", "input": "A7", "output": "Oslo", "history": [["Hi", "Yes?"]]}
    assert list_turns(read_record(fields)[0]) == [
        ("Hi", "Yes?", True),
        ("Where?\nA7", "Oslo", True),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HISTORY, "chosen": ANSWER, "rejected": REJECTED},
        {"conversations": HISTORY, "chosen": "In Oslo.", "rejected": "Go away."},
        {"messages": [*HISTORY, REJECTED], "chosen": [ANSWER], "rejected": [REJECTED]},
        {"chosen": [*HISTORY, ANSWER], "rejected": [*HISTORY, REJECTED]},
        {"prompt": "Hi", "chosen": [*HISTORY, ANSWER], "rejected": [*HISTORY, REJECTED]},
        {"prompt": "Where?", "chosen": [*HISTORY, ANSWER], "rejected": [*HISTORY, REJECTED]},
        {"messages": [*HISTORY, ANSWER], "chosen": [*HISTORY, ANSWER], "rejected": [REJECTED]},
        {
            "input": {"messages": HISTORY},
            "preferred_output": [ANSWER],
            "non_preferred_output": [REJECTED],
        },
        {
            "chosen": "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Where?\n\nAssistant: In Oslo.",
            "rejected": "\n\nHuman: Hi\n\nAssistant: Go away.",
        },
    ],
)
def test_chosen_is_the_last_target_and_rejected_is_counted(fields):
    dialog, skip_counts = read_record(fields)
    assert list_turns(dialog) == [("Hi", "Yes?", True), LAST_TURN]
    assert skip_counts == {"rejected responses": 1}


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"system": "Be brief.", "messages": EXCHANGE}, {}),
        ({"systemPrompt": [{"type": "text", "text": "Be brief."}], "messages": EXCHANGE}, {}),
        ({"system": "Be brief.", "messages": [SYSTEM, *EXCHANGE]}, {}),
        ({"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": EXCHANGE}, {}),
        ({"prompt": "Where?", "chosen": [SYSTEM, *EXCHANGE]}, {}),
        ({"policy": "Be brief.", "messages": EXCHANGE}, {"system_column": "policy"}),
    ],
)
def test_top_level_system_prompt_is_kept_once(fields, settings):
    dialog, skip_counts = read_record(fields, **settings)
    assert (dialog.system, list_turns(dialog), skip_counts) == ("Be brief.", [LAST_TURN], {})


@pytest.mark.parametrize(
    ("mask", "expected"),
    [({"loss_mask": [0, 0, 0, 1]}, [False, True]), ({"train": False}, [False, False])],
)
def test_record_level_masks_apply_to_its_responses(mask, expected):
    dialog, _ = read_record({"messages": [*HISTORY, ANSWER]} | mask)
    assert [turn.is_target for turn in dialog.turns] == expected


def test_unused_columns_and_tool_definitions_are_counted():
    fields = {"messages": EXCHANGE, "label": False, "answer": "Oslo", "tools": json.dumps(TOOLS)}
    dialog, skip_counts = read_record(fields | {"id": 1, "split": "test", "note": None})
    assert (list_turns(dialog), dialog.tools) == ([LAST_TURN], tuple(TOOLS))
    assert skip_counts == {
        "tool definitions": 1,
        "values of the column 'label'": 1,
        "values of the column 'answer'": 1,
    }


@pytest.mark.parametrize(
    ("value", "reward"), [(-1, -1), (False, 0), ("yes", 1), ("0,5", 0.5), (None, 1)]
)
def test_reward_is_read(value, reward):
    dialog, _ = read_record({"messages": EXCHANGE, "myLabel": value}, reward_column="mylabel")
    assert (dialog.reward, dialog.has_reward) == (reward, value is not None)


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"label": False}, {}, 0),
        ({"label": "TRUE"}, {}, 1),
        ({"label": 0}, {}, None),  # It may be a class index.
        ({"label": False, "reward": 3}, {}, 3),
        ({"label": False}, {"reward_column": None}, None),
        ({"label": False}, {"reader_version": 2}, None),
    ],
)
def test_boolean_label_of_a_completion_is_its_reward(columns, settings, expected):
    dialog, _ = read_record({"prompt": "Where?", "completion": "Oslo"} | columns, **settings)
    assert (dialog.reward if dialog.has_reward else None) == expected


@pytest.mark.parametrize("setting", ["reward_column", "system_column", "text_column"])
def test_named_column_must_exist_in_some_record(setting):
    task = create_chat_task(**{setting: "lable"})
    parsed = parse_record(Record("r", {"messages": EXCHANGE, "label": 1}), task, Counter())
    with pytest.raises(UserError, match=f"'lable', which is data.{setting}.*label"):
        check_named_columns(task.settings, parsed.column_names)
    check_named_columns(task.settings, parsed.column_names | {"lable"})


@pytest.mark.parametrize(
    ("fields", "settings", "cause"),
    [
        ({"a": EXCHANGE, "b": EXCHANGE}, {}, "lists under a and b. .* data.messages_column"),
        ({"messages": EXCHANGE}, {"messages_column": "traj"}, "no traj, which is data.messages_"),
        ({"text": "Hi"}, {}, "has no messages, only text"),
        ({"chosen": "a", "rejected": "b"}, {}, "has no messages, only chosen, rejected"),
        ({"prompt": "Hi", "output": ["good", "bad"]}, {}, "output has 2 texts"),
        ({"messages": EXCHANGE, "loss_mask": [0, 0, 1]}, {}, "3 values, but there are 2 messages"),
        ({"messages": EXCHANGE, "reward": "NaN"}, {}, "the reward is 'NaN'"),
        ({"messages": EXCHANGE, "tools": [{"name": "\ud83d"}]}, {}, "unpaired surrogate"),
        ({"messages": "[" * 100_000}, {}, "nests too deeply"),
    ],
)
def test_ambiguous_record_is_refused(fields, settings, cause):
    with pytest.raises(ValueError, match=cause):
        read_record(fields, **settings)


def test_formatted_record_has_openai_messages():
    call = make_assistant_message(None, ("f", {}), ("g", {})) | {"train": False}
    messages = [SYSTEM, QUESTION, call, make_tool_message("g", '{"a": 1.10}'), ANSWER]
    dialog, _ = read_record({"traj": messages, "tools": TOOLS, "reward": True})
    tool_calls = [
        {"id": f"call_0_{index}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        for index, name in enumerate("fg")
    ]
    expected_messages = [
        SYSTEM,
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": tool_calls, "weight": 0},
        make_tool_message("call_0_1", '{"a": 1.10}'),
        ANSWER,
    ]
    assert format_record(dialog, "test", create_chat_task()) == {
        "id": "r",
        "split": "test",
        "messages": expected_messages,
        "tools": TOOLS,
        "reward": 1,
    }


TEXTS = strategies.sampled_from(["", "a", "[call] f()", '{"a": 1.50, "b": "e\\u0301"}', "(a: 1)"])
CALL_IDS = strategies.sampled_from([None, "1", "2", "3"])
CALLS = strategies.fixed_dictionaries(
    {"id": CALL_IDS, "name": strategies.just("f"), "args": strategies.just('{"a": 2.50}')}
)
MESSAGES = strategies.one_of(
    strategies.fixed_dictionaries(
        {"role": strategies.sampled_from(["user", "system"]), "content": TEXTS}
    ),
    strategies.fixed_dictionaries(
        {"role": strategies.just("tool"), "content": TEXTS, "tool_call_id": CALL_IDS}
    ),
    strategies.fixed_dictionaries(
        {"role": strategies.just("assistant"), "content": TEXTS},
        optional={"weight": strategies.just(0), "tool_calls": strategies.lists(CALLS, max_size=3)},
    ),
)


@settings(max_examples=150)
@given(strategies.lists(MESSAGES, max_size=8))
def test_formatted_record_reads_as_the_same_dialog(messages):
    dialog, _ = read_record({"messages": [*messages, ANSWER], "reward": -0.5})
    text = dump_json(format_record(dialog, "train", create_chat_task()))
    assert read_record(parse_json(text))[0] == dialog
