"""Turn-level metrics and keywords."""

import pytest
import sacrebleu

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog, Turn
from ray_dialog.tasks import create_task
from ray_dialog.tasks.metric_counts import aggregate_metrics
from ray_dialog.tasks.metrics import compute_tool_metrics, compute_turn_metrics, score_responses
from tests.chats import create_chat_task
from tests.helpers import make_dialog

TASK = create_task(DataSettings())
REFERENCES = list(
    make_dialog(
        ("hi", "what food would you like"),
        ("thai", "api_call thai north"),
        ("", "try luigi in the north", "luigi 555"),
        ("greek", "api_call greek north"),
        ("polish", "api_call polish north"),
    ).iter_references()
)


def compute_metrics(responses):
    pairs = list(zip(REFERENCES, responses, strict=True))
    dialog_scores = score_responses(TASK, [pairs[:2], pairs[2:]])
    return aggregate_metrics(compute_turn_metrics, dialog_scores.metric_counts)


def test_metrics_match_a_worked_example():
    responses = [
        "api_call thai",
        "api_call thai north",
        "try luigi in the north",
        "api_call greek south",
        "ring 555",
    ]
    gold = [reference.response for reference in REFERENCES]
    assert compute_metrics(responses) == pytest.approx(
        {
            "accuracy": 40,
            "bleu": sacrebleu.corpus_bleu(responses, [gold]).score,
            "keyword_f1": 100 * 2 * 4 / (7 + 7),
            "api_precision": 200 / 3,
            "api_recall": 200 / 3,
            "api_f1": 200 / 3,
            "api_exact_match": 50,
        }
    )


def test_empty_responses_score_zero_without_division_by_zero():
    assert set(compute_metrics([""] * 5).values()) == {0}


def test_keywords_match_at_word_boundaries_after_a_tool_returns_them():
    text = "luigi or luigis , 555"
    assert not TASK.count_keywords(text, REFERENCES[1])
    assert TASK.count_keywords(text, REFERENCES[2]) == {"luigi": 1, "555": 1}


def test_tool_metrics_match_each_parallel_call_once():
    task = create_chat_task()
    turns = [  # (gold, generated)
        ("[call] find(id: 1)\n[call] find(id: 2)", "[call] find(id: 2)\n[call] find(id: 2)"),
        ("[call] find(id: 3)", "[call] book(id: 3)"),
        ("[call] book(id: 4)", "[call] book(id: 4)\n[call] invent()"),
        ("Done.", "[call] find(id"),
    ]
    dialog = Dialog("a", tuple(Turn((), "", gold, task.parse_calls(gold)) for gold, _ in turns))
    pairs = list(zip(dialog.iter_references(), (response for _, response in turns), strict=True))
    tools = compute_tool_metrics(task, [pairs[:1], pairs[1:]])
    assert list(tools["find"]) == ["gold", "generated", "precision", "recall", "f1", "exact_match"]
    assert [(name, *map(round, values.values())) for name, values in tools.items()] == [
        ("find", 3, 2, 100, 67, 80, 50),
        ("book", 1, 2, 50, 100, 67, 100),
        ("invent", 0, 1, 0, 0, 0, 0),
    ]
