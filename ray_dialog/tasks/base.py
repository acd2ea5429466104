"""The `Task` interface that every corpus implements, and content hashes of dialogs."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog, Split, Turn
from ray_dialog.errors import UserError
from ray_dialog.formats.base import MessageFormat
from ray_dialog.tasks.evaluator import TaskEvaluator, TurnEvaluator
from ray_dialog.tasks.metric_counts import MetricSet
from ray_dialog.tasks.metrics import TURN_METRICS
from ray_dialog.tasks.reward_scale import RewardScale

Corpus = Mapping[Split, Sequence[Dialog]]


class Task(MessageFormat, ABC):
    """A corpus reader, with the message format and the metrics of that corpus.

    Tasks are pickled for workers that may have no access to the data files, so the pickled state
    must be small and must exclude ground truth, which belongs in the `TaskEvaluator`.
    """

    metric_set: ClassVar[MetricSet] = TURN_METRICS
    delexicalized: ClassVar[bool] = False
    """Whether responses have placeholders in place of slot values."""
    protocol = "gold_history"
    """The evaluation protocol. By default, each response is conditioned on the gold history."""
    symbols: Sequence[str] = ()
    """Strings that must each be encoded as a single token."""
    has_goals: ClassVar[bool] = False
    """Whether the task scores episodes by annotated goals. If not, `environment.name` does."""
    tagged_slots = 0
    """The number of slot types in `Belief.spans`; 0 if turns have no beliefs."""
    reward_scale: RewardScale | None = None
    """Set when the dialogs are read, if they have rewards."""

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self.skip_counts: dict[str, dict[str, int]] = {}
        """For each split read so far, the number of items that the reader skipped, by reason."""

    @abstractmethod
    def load_dialogs(self, split: Split) -> Sequence[Dialog]:
        """Return the dialogs of `split`, which may be empty or exceed `data.max_dialogs`."""

    def read_split(self, split: Split) -> Sequence[Dialog]:
        """Return the first `data.max_dialogs` dialogs of `split`. Raises UserError if empty."""
        if dialogs := self.load_dialogs(split)[: self.settings.max_dialogs]:
            return dialogs
        raise UserError(self._describe_empty_split(split))

    def _describe_empty_split(self, split: Split) -> str:
        return f"{self.settings.path} has no {split} dialogs."

    def create_evaluator(self, splits: Iterable[Split]) -> TaskEvaluator:
        """Create the evaluator for `splits`.

        Ground truth is loaded at once, so that invalid data raises UserError before training.
        """
        return TurnEvaluator(self)

    def check_protocol(self) -> None:
        """Raise UserError unless the task has `data.protocol`. Call it if the user set that key."""
        if self.settings.protocol != self.protocol:
            raise UserError(
                f"data.task={self.settings.task} has no data.protocol={self.settings.protocol}: "
                f"its only protocol is {self.protocol}."
            )

    def load_goals(self, split: Split) -> Mapping[str, Any]:
        """Return each dialog's goal by ID, for the next two methods. No policy ever reads one."""
        raise NotImplementedError

    def compute_outcome(self, goal: Any, turns: Sequence[Turn]) -> float:
        """Return how much of `goal` an episode's `turns` achieve."""
        raise NotImplementedError

    def count_violations(self, goal: Any, turn_index: int, turn: Turn) -> dict[str, int]:
        """Return a response's `unrequested_slots` and `unbooked_references`."""
        raise NotImplementedError

    def get_response_words(self, turn: Turn) -> list[str]:
        """Return the words of a response that the task's BLEU covers."""
        return turn.response.split()

    def get_model_assets(self) -> dict[str, dict[str, Any]]:
        """Return the files to store with a model for serving, as {file name: JSON object}."""
        return {}


class StateTrackingTask(Task):
    """A task whose turns have beliefs, and whose responses depend on a database."""

    @abstractmethod
    def append_state(self, history: Any, state: str) -> Any:
        """Return the immutable summary of a dialog's states after `state`. It starts as None."""

    @abstractmethod
    def query_database(self, history: Any) -> str:
        """Return the match symbol for the last state of `history`."""

    @abstractmethod
    def lexicalize_response(self, turns: Sequence[Turn]) -> str:
        """Return the user-facing text of the response in the last of a dialog's `turns`."""


def compute_fingerprint(text: str) -> int:
    """Return the first 64 bits of the SHA-256 of `text`."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def serialize_turns(dialog: Dialog) -> str:
    """Return the turns as JSON, which is equal for duplicate dialogs."""
    return json.dumps(_get_turn_contents(dialog), ensure_ascii=False)


def compute_turn_fingerprints(dialog: Dialog) -> list[int]:
    """Return a hash of each turn's input and response. They are stored in splits.json."""
    return [compute_fingerprint(json.dumps(content)) for content in _get_turn_contents(dialog)]


def _get_turn_contents(dialog: Dialog) -> list[Any]:
    return [
        ([result.text for result in turn.results], turn.user, turn.response, turn.belief)
        for turn in dialog.turns
    ]


def compute_corpus_sha256(corpus: Corpus) -> str:
    """Hash the content of the dialogs, independent of their IDs, file names and line endings."""
    digest = hashlib.sha256()
    for split, dialogs in corpus.items():
        for dialog in dialogs:
            content: list[Any] = [split, _get_turn_contents(dialog)]
            if dialog.system or dialog.reward != 1:
                content += [dialog.system, dialog.reward]
            if not all(turn.is_target for turn in dialog.turns):
                content.append([turn.is_target for turn in dialog.turns])
            digest.update(json.dumps(content).encode())
    return digest.hexdigest()
