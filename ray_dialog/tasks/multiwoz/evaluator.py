"""Scoring of generated MultiWOZ dialogs and of prediction files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ray_dialog.dialogs import Dialog, Split, Turn
from ray_dialog.errors import UserError
from ray_dialog.tasks.evaluator import Scores, TaskEvaluator
from ray_dialog.tasks.metric_counts import MAX_FAILURES, DialogScores, Failure
from ray_dialog.tasks.multiwoz.corpus import MultiWozCorpus
from ray_dialog.tasks.multiwoz.evaluation.database import Database
from ray_dialog.tasks.multiwoz.evaluation.guards import GUARD_METRICS
from ray_dialog.tasks.multiwoz.evaluation.predictions import read_predictions
from ray_dialog.tasks.multiwoz.evaluation.scoring import (
    DIALOG_METRICS,
    GroundTruth,
    score_against_ground_truth,
)
from ray_dialog.tasks.multiwoz.serialization import parse_state, split_act

STANDARD_REFERENCES, DERIVED_REFERENCES = "2.2", "own"
"""The values of a report's "references" key."""

_PER_DIALOG_REPORT_KEYS = ("per_dialog", "failures")


class SplitGroundTruth(NamedTuple):
    """The ground truth of one split."""

    source: str
    """`STANDARD_REFERENCES` or `DERIVED_REFERENCES`."""
    dialogs: GroundTruth


@dataclass(frozen=True, eq=False)
class MultiWozEvaluator(TaskEvaluator):
    """Scores complete generated dialogs with the standard evaluation, under `data.protocol`."""

    protocol: str
    database: Database
    ground_truth: Mapping[Split, SplitGroundTruth]

    multi_turn = True

    def mask_annotations(self, dialog: Dialog) -> Dialog:
        """Keep the user's utterances, and the gold beliefs and acts that the protocol provides."""

        def mask_turn(turn: Turn) -> Turn:
            act = split_act(turn.response)[0] if self.protocol == "gold_state_and_act" else ""
            belief = None if self.protocol == "end_to_end" else turn.belief
            return Turn(results=(), user=turn.user, response=act, belief=belief)

        return replace(dialog, turns=tuple(map(mask_turn, dialog.turns)))

    def score_dialogs(
        self,
        split: Split,
        gold: Sequence[Dialog],
        generated: Sequence[Dialog],
        episodes: Sequence[Dialog] = (),
    ) -> Scores:
        source, ground_truth = self.ground_truth[split]
        predictions = {
            dialog.id: list(map(_build_prediction, dialog.turns)) for dialog in generated
        }
        report, metric_counts = score_against_ground_truth(predictions, ground_truth, self.database)
        report |= {"split": split, "references": source, "protocol": self.protocol}
        failures = [
            _build_failure(gold_dialog, generated_dialog, report["failures"][gold_dialog.id])
            for gold_dialog, generated_dialog in zip(gold, generated, strict=True)
            if gold_dialog.id in report["failures"]
        ]
        return Scores(
            metrics={name: report[name] for name in (*DIALOG_METRICS.names, *GUARD_METRICS)},
            report=report,
            summary={key: report[key] for key in report if key not in _PER_DIALOG_REPORT_KEYS},
            predictions=predictions,
            dialog_scores=DialogScores(
                [metric_counts[dialog.id] for dialog in gold], failures[:MAX_FAILURES]
            ),
        )


def _build_prediction(turn: Turn) -> dict[str, Any]:
    state = parse_state(turn.belief.state if turn.belief else "")
    return {"response": split_act(turn.response)[1], "state": state}


def _build_failure(gold: Dialog, generated: Dialog, reasons: Mapping[str, str]) -> Failure:
    turns = [
        (gold_turn.user, split_act(gold_turn.response)[1], split_act(generated_turn.response)[1])
        for gold_turn, generated_turn in zip(gold.turns, generated.turns, strict=True)
    ]
    description = "; ".join(f"{domain}: {reason}" for domain, reason in reasons.items())
    return Failure(gold.id, description, turns)


def score_prediction_file(path: Path, data_directory: Path, split: Split) -> dict[str, Any]:
    """Score the prediction file `path` against the standard ground truth; return the report."""
    predictions = read_predictions(path)
    corpus = MultiWozCorpus(data_directory)
    try:
        ground_truth = corpus.load_standard_ground_truth(split)
        report, _ = score_against_ground_truth(predictions, ground_truth, corpus.database)
    except UserError as error:
        raise UserError(f"Can't score {path} on the {split} split. {error}") from None
    return report | {"split": split, "references": STANDARD_REFERENCES}
