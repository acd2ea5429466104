"""Replay of logged users and tool results, and its outcome."""

from collections import Counter
from dataclasses import replace

import pytest

from ray_dialog import ReplayEnvironment
from ray_dialog.config import DataSettings, EnvironmentSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.environments.base import Action
from ray_dialog.environments.tools import NO_MATCH_RESULT
from ray_dialog.formats.messages import parse_messages
from ray_dialog.tasks import create_task
from ray_dialog.tasks.call_outcome import CallCounts, classify_calls

CHAT = create_task(DataSettings(task="chat"))
FIND, REFUND = "[call] find(name: Ann)", "[call] refund(order: 7, reason: late)"


def make_chat(*messages):
    """Return the dialog of (role, text) pairs. An assistant's text may contain calls."""
    records = []
    for role, text in messages:
        words, calls = CHAT.parse_response(text) if role == "assistant" else (text, [])
        tool_calls = [{"function": call._asdict()} for call in calls]
        records.append({"role": role, "content": words, "tool_calls": tool_calls or None})
    return Dialog("chat", parse_messages(records, CHAT, Counter()).turns)


DIALOG = make_chat(
    ("user", "I am Ann."),
    ("assistant", FIND),
    ("tool", "order 7"),
    ("assistant", "Why?"),
    ("user", "It is late."),
    ("assistant", REFUND),
    ("tool", "refunded"),
    ("user", "Thanks."),
    ("assistant", "Bye."),
)


def run_episode(responses, dialog=DIALOG, task=CHAT, environment_class=ReplayEnvironment):
    """Return the environment and its last observation."""
    environment = environment_class(task, EnvironmentSettings())
    observation = environment.reset(dialog, 0)
    for response in responses:
        assert not observation.done
        assert (observation.dialog.turns[-1].response, observation.dialog.turns[-1].calls) == (
            "",
            (),
        )
        observation = environment.step(Action("response", response))
    return environment, observation


def get_inputs(observation):
    return [([r.text for r in turn.results], turn.user) for turn in observation.dialog.turns]


def test_the_logged_responses_reproduce_the_logged_dialog():
    demo = create_task(DataSettings())
    ending_in_a_call = replace(DIALOG, turns=DIALOG.turns[:3])
    cases = [(CHAT, DIALOG), (CHAT, ending_in_a_call)]
    for task, dialog in cases + [(demo, dialog) for dialog in demo.read_split("validation")]:
        environment, observation = run_episode([t.response for t in dialog.turns], dialog, task)
        assert observation == (dialog, True)
        assert environment.get_outcome() == 1


def test_a_wrong_call_gets_an_error_and_a_late_call_its_logged_result():
    reordered = "[call] refund(reason: late, order: 7)"
    responses = "[call] find(name: Bob)", "Why?", FIND, reordered, "Bye."
    environment, observation = run_episode(responses)
    assert observation.done
    assert get_inputs(observation) == [
        ([], "I am Ann."),
        ([NO_MATCH_RESULT], ""),
        ([], "It is late."),
        (["order 7"], ""),
        (["refunded"], "Thanks."),
    ]
    assert environment.get_outcome() == (2 - 1) / 2


def test_a_result_is_withheld_until_its_call_is_made():
    environment, observation = run_episode(["a", "b", "c"])
    assert observation.done
    assert get_inputs(observation) == [([], "I am Ann."), ([], "It is late."), ([], "Thanks.")]
    assert environment.get_outcome() == 0


def test_parallel_calls_get_their_own_results_in_the_order_of_the_response():
    dialog = make_chat(
        ("user", "Hi."),
        ("assistant", f"{FIND}\n{REFUND}"),
        ("tool", "order 7"),
        ("tool", "refunded"),
        ("assistant", "Done."),
    )
    _, observation = run_episode([f"{REFUND}\n[call] wait()\n{FIND}"], dialog)
    results = [(r.call_index, r.text) for r in observation.dialog.turns[-1].results]
    assert results == [(0, "refunded"), (1, NO_MATCH_RESULT), (2, "order 7")]


def test_a_call_that_is_logged_twice_gets_its_results_in_order():
    call = ("assistant", FIND)
    dialog = make_chat(
        ("user", "Hi."), call, ("tool", "a"), call, ("tool", "b"), ("assistant", ".")
    )
    _, observation = run_episode([FIND] * 3, dialog)
    assert [results for results, _ in get_inputs(observation)] == [[], ["a"], ["b"], ["b"]]


def test_the_user_continues_after_max_call_turns_so_every_episode_ends():
    environment, observation = run_episode(["[call] wait()"] * 3 * 4)
    assert observation.done
    assert get_inputs(observation)[4] == ([NO_MATCH_RESULT], "It is late.")
    assert environment.get_outcome() == 0


def test_leading_context_only_turns_are_history_and_their_calls_are_not_goals():
    history = [replace(turn, is_target=False) for turn in DIALOG.turns[:2]]
    dialog = replace(DIALOG, turns=(*history, *DIALOG.turns[2:]))
    environment, observation = run_episode([REFUND, "Bye."], dialog)
    assert observation == (dialog, True)
    assert environment.get_outcome() == 1


def test_calls_are_correct_once_and_otherwise_wrong_or_needless():
    responses = FIND, FIND, "[call] find(name: Bob)\n[call] wait()"
    environment, _ = run_episode(responses)
    assert classify_calls(DIALOG.turns, environment.turns[:3]) == [
        CallCounts(correct_calls=1),
        CallCounts(needless_calls=1),
        CallCounts(wrong_calls=1, needless_calls=1),
    ]


@pytest.mark.parametrize(("responses", "expected"), [(["Hi."], 1), ([FIND, "Hi."], 0)])
def test_a_dialog_without_logged_calls_succeeds_by_making_none(responses, expected):
    environment, _ = run_episode(responses, make_chat(("user", "Hi."), ("assistant", "Hello.")))
    assert environment.get_outcome() == expected


def test_a_subclass_replaces_the_tools_and_the_user():
    class Shop(ReplayEnvironment):
        def get_tools(self):
            return [self.find]

        def find(self, name):
            if name != "Ann":
                raise ValueError(f"no customer {name}")
            return {"order": 8}

        def get_user_turn(self):
            return "More." if len(self.turns) < 6 else None

    responses = FIND, "[call] find(name: Bob)", "[call] reset(seed: 1)", "Well.", "a", "b"
    _, observation = run_episode(responses, environment_class=Shop)
    assert observation.done
    assert get_inputs(observation)[1:5] == [
        (["(order: 8)"], ""),
        (["error: no customer Bob"], ""),
        (["error: no tool is named reset"], ""),
        ([], "More."),
    ]
