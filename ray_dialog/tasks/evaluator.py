"""The interface for scoring generated dialogs, and its turn-level default."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from ray_dialog.dialogs import Dialog, Split
from ray_dialog.formats.base import MessageFormat
from ray_dialog.formats.messages import build_assistant_message
from ray_dialog.tasks.episode_metrics import count_episode_statistics
from ray_dialog.tasks.metric_counts import DialogScores, aggregate_metrics
from ray_dialog.tasks.metrics import compute_dialog_metrics, compute_tool_metrics, score_responses


class Scores(NamedTuple):
    """The result of scoring one split."""

    metrics: dict[str, float]
    report: dict[str, Any]
    """The content of the task's report file; empty if it has none."""
    summary: dict[str, Any]
    """Results that `evaluate` returns beside `metrics`, without per-dialog entries."""
    predictions: Mapping[str, Any]
    """By dialog ID, the scored assistant messages or the task's standard prediction format."""
    dialog_scores: DialogScores


class TaskEvaluator(ABC):
    """Scores generated dialogs.

    It is picklable and may contain ground truth: it stays with the trainer, and must never be
    sent to a worker.
    """

    multi_turn: ClassVar[bool] = False
    """Whether responses are conditioned on the generated history instead of the gold one."""

    def mask_annotations(self, dialog: Dialog) -> Dialog:
        """Return `dialog` without the annotations that the protocol hides from the model."""
        return dialog

    @abstractmethod
    def score_dialogs(
        self,
        split: Split,
        gold: Sequence[Dialog],
        generated: Sequence[Dialog],
        episodes: Sequence[Dialog] = (),
    ) -> Scores:
        """Score the `generated` dialogs against the `gold` ones, which are in the same order.

        A generated turn whose `is_target` is False has no generated response, and is not scored.
        `episodes` are those of `environment.name`, if it is set.
        """


class TurnEvaluator(TaskEvaluator):
    """Compares each generated response with its gold response, as parsed by `message_format`."""

    def __init__(self, message_format: MessageFormat) -> None:
        self.message_format = message_format

    def score_dialogs(
        self,
        split: Split,
        gold: Sequence[Dialog],
        generated: Sequence[Dialog],
        episodes: Sequence[Dialog] = (),
    ) -> Scores:
        dialog_pairs, predictions = [], {}
        for gold_dialog, generated_dialog in zip(gold, generated, strict=True):
            turns = zip(gold_dialog.iter_references(), generated_dialog.turns, strict=True)
            pairs = [(reference, turn.response) for reference, turn in turns if turn.is_target]
            dialog_pairs.append(pairs)
            predictions[gold_dialog.id] = [
                build_assistant_message(response, reference.turn, self.message_format)
                for reference, response in pairs
            ]
        dialog_scores = score_responses(self.message_format, dialog_pairs)
        for counts, episode, logged in zip(
            dialog_scores.metric_counts, episodes, gold, strict=False
        ):
            counts += count_episode_statistics(self.message_format, logged, episode)
        failed_references = [index for index, dialog in enumerate(gold) if dialog.is_failed]
        dialog_scores = dialog_scores._replace(failed_references=failed_references)
        aggregate = partial(aggregate_metrics, compute_dialog_metrics)
        return Scores(
            metrics=dialog_scores.apply_to_subsets(aggregate),
            report={},
            summary={"tools": compute_tool_metrics(self.message_format, dialog_pairs)},
            predictions=predictions,
            dialog_scores=dialog_scores,
        )
