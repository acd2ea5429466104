"""The default, turn-level evaluator."""

import pickle
from dataclasses import replace

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog, ToolCall, Turn
from ray_dialog.tasks import create_task, get_metric_set
from ray_dialog.tasks.metric_counts import Failure

CALL = ToolCall("api_call", (("1", "thai"),))
GOLD = [
    Dialog("b", (Turn((), "hi", "hello"), Turn((), "thai", "api_call thai", (CALL,)))),
    Dialog("a", (Turn((), "hi", "hello"), Turn((), "bye", "goodbye"))),
]


def test_turn_evaluator_returns_metrics_messages_and_failures():
    evaluator = pickle.loads(pickle.dumps(create_task(DataSettings()).create_evaluator(["test"])))
    incorrect_turn = replace(GOLD[1].turns[1], response="hello")
    generated = [GOLD[0], replace(GOLD[1], turns=(GOLD[1].turns[0], incorrect_turn))]
    scores = evaluator.score_dialogs("test", GOLD, generated)
    assert not evaluator.multi_turn
    assert evaluator.mask_annotations(GOLD[0]) == GOLD[0]
    assert (scores.metrics["accuracy"], scores.metrics["api_exact_match"]) == (75, 100)
    assert scores.metrics.keys() >= set(get_metric_set("demo").names) - {"dialog_success"}
    assert scores.report == {}
    assert list(scores.summary) == ["tools"]
    assert scores.summary["tools"]["api_call"]["exact_match"] == 100
    assert scores.predictions["a"] == [{"role": "assistant", "content": "hello"}] * 2
    assert scores.predictions["b"][1]["tool_calls"][0]["id"] == "call_1_0"
    assert [counts[:2] for counts in scores.dialog_scores.metric_counts] == [[2, 2], [2, 1]]
    failure_turns = [("hi", "hello", "hello"), ("bye", "goodbye", "hello")]
    assert scores.dialog_scores.failures == [
        Failure("a", "1 of 2 responses differ from the gold ones", failure_turns)
    ]


def test_successful_metrics_equal_those_of_the_successful_dialogs_alone():
    evaluator = create_task(DataSettings()).create_evaluator(["test"])
    gold = [GOLD[0], replace(GOLD[1], is_failed=True)]
    generated = [GOLD[0], replace(GOLD[1], turns=GOLD[0].turns, reward=0)]
    scores = evaluator.score_dialogs("test", gold, generated, generated)
    unlabeled = evaluator.score_dialogs("test", GOLD, generated, generated).metrics
    alone = evaluator.score_dialogs("test", gold[:1], generated[:1], generated[:1]).metrics
    assert scores.metrics == unlabeled | {f"successful_{key}": alone[key] for key in alone}
    assert (scores.metrics["dialog_success"], alone["dialog_success"]) == (50, 100)
    assert scores.dialog_scores.failures == []
