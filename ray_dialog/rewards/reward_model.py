"""The interface of `algorithm.reward_model`, a judge or a classifier, as algorithms use it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ray_dialog.dialogs import Dialog, Reference, Turn
from ray_dialog.tasks.base import Task


class RewardModel(ABC):
    """Loaded on the driver, and pickled to the scorers."""

    sha256: str
    """Of what determines the scores, which a resumed run must match."""
    calls_endpoint = False
    """Whether scores come from an outside service, through `get_reply_log`."""

    @abstractmethod
    def score_dialogs(
        self, dialogs: Sequence[Dialog], task: Task, device: str, is_episode: bool
    ) -> list[float]:
        """Return a finite score for each of `dialogs` if `is_episode`, else for its last response.

        A failure raises RunError, and never gives a score.
        """

    def check_available(self) -> None:  # noqa: B027
        """Raise RunError if the model can't score, before a run spends time on φ."""


@dataclass(frozen=True)
class ModelScorer:
    """A reward model within one scorer call. Pass a whole batch: its items are scored together."""

    model: RewardModel
    weight: float
    """`algorithm.reward_model_weight`, which multiplies each score."""
    task: Task
    device: str
    logged_dialogs: Mapping[str, Dialog]
    """The batch's dialogs by ID, which hold the contexts of its responses."""

    def score_dialogs(self, dialogs: Sequence[Dialog], is_episode: bool = True) -> list[float]:
        """Return the reward of each whole episode or, unless `is_episode`, of its last response."""
        scores = self.model.score_dialogs(dialogs, self.task, self.device, is_episode)
        return [self.weight * score for score in scores]

    def score_responses(self, responses: Sequence[tuple[Reference, str]]) -> list[float]:
        """Return the reward of each (turn, response text), after the logged history."""
        dialogs = [
            build_response_context(self.logged_dialogs[reference.dialog], reference.turn, text)
            for reference, text in responses
        ]
        return self.score_dialogs(dialogs, is_episode=False)


def build_response_context(dialog: Dialog, turn_index: int, response: str) -> Dialog:
    """Return `dialog` up to the turn at `turn_index`, with `response` as that turn's response."""
    *history, turn = dialog.turns[: turn_index + 1]
    return replace(dialog, turns=(*history, Turn(turn.results, turn.user, response)))
