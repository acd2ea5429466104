"""The `multiwoz` task: splits, keywords, database access and evaluator construction."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog, Reference, Span, Split, Turn
from ray_dialog.errors import UserError
from ray_dialog.tasks.base import StateTrackingTask
from ray_dialog.tasks.cache import find_data_directory
from ray_dialog.tasks.multiwoz.corpus import MultiWozCorpus
from ray_dialog.tasks.multiwoz.delexicalization import tokenize_text
from ray_dialog.tasks.multiwoz.evaluation.database import Database
from ray_dialog.tasks.multiwoz.evaluation.guards import count_guards
from ray_dialog.tasks.multiwoz.evaluation.normalization import StateHistory
from ray_dialog.tasks.multiwoz.evaluation.scoring import DIALOG_METRICS
from ray_dialog.tasks.multiwoz.evaluator import (
    DERIVED_REFERENCES,
    STANDARD_REFERENCES,
    MultiWozEvaluator,
    SplitGroundTruth,
)
from ray_dialog.tasks.multiwoz.goals import DialogGoal, compute_outcome
from ray_dialog.tasks.multiwoz.lexicalization import lexicalize_response
from ray_dialog.tasks.multiwoz.serialization import (
    RESPONSE_SYMBOL,
    SYMBOLS,
    TAGGED_SLOTS,
    append_state,
    get_match_symbol,
    split_act,
)

DATABASE_ASSET = "database.json"
"""The name of the model asset that contains the database records."""

_PICKLED_ATTRIBUTES = ("settings", "skip_counts", "protocol", "database")


class MultiWoz(StateTrackingTask):
    """MultiWOZ with delexicalized responses, each preceded by its act.

    With `database_records` (a model's `DATABASE_ASSET`), serving needs no data directory.
    """

    metric_set = DIALOG_METRICS
    has_goals = True
    delexicalized = True
    symbols = SYMBOLS
    tagged_slots = len(TAGGED_SLOTS)

    def __init__(
        self, settings: DataSettings, database_records: dict[str, Any] | None = None
    ) -> None:
        super().__init__(settings)
        self.protocol = settings.protocol
        if database_records is None:
            self.database = self._corpus.database
        else:
            self.database = Database(database_records)

    @cached_property
    def _corpus(self) -> MultiWozCorpus:
        return MultiWozCorpus(find_data_directory("multiwoz", self.settings.path))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the database but not the corpus, so that workers receive no ground truth."""
        return {name: vars(self)[name] for name in _PICKLED_ATTRIBUTES}

    def load_dialogs(self, split: Split) -> list[Dialog]:
        """Return `split`. With `data.held_out`, the other validation dialogs move to train."""
        dialogs = self._load_official_split(split)
        held_out = self.settings.held_out
        if held_out is None or split == "test":
            return dialogs
        validation = dialogs if split == "validation" else self._load_official_split("validation")
        if held_out > len(validation):
            raise UserError(
                f"data.held_out={held_out}, but validation has only {len(validation)} dialogs."
            )
        return validation[-held_out:] if split == "validation" else dialogs + validation[:-held_out]

    def _load_official_split(self, split: Split) -> list[Dialog]:
        dialogs, self.skip_counts[split] = self._corpus.load_dialogs(self.settings.release, split)
        return dialogs

    def _describe_empty_split(self, split: Split) -> str:
        path = self._corpus.get_release(self.settings.release).path
        return f"{path} has no {split} dialogs. Check data.path and data.release."

    def normalize_user_text(self, text: str) -> str:
        return tokenize_text(text)

    def find_keyword_spans(self, text: str, reference: Reference) -> list[Span]:
        """Return the spans of placeholders and, with `data.act_keywords`, of the act's words."""
        act = text.partition(RESPONSE_SYMBOL)[0] if self.settings.act_keywords else ""
        return [
            word.span()
            for word in re.finditer(r"\[\w+\]|[^\s\[]+", text)
            if word.end() <= len(act) or word[0].startswith("[value_")
        ]

    def append_state(self, history: StateHistory | None, state: str) -> StateHistory:
        return append_state(history, state)

    def query_database(self, history: StateHistory) -> str:
        return get_match_symbol(history, self.database)

    def lexicalize_response(self, turns: Sequence[Turn]) -> str:
        states = [turn.belief.state for turn in turns if turn.belief]
        return lexicalize_response(turns[-1].response, states, self.database)

    def load_goals(self, split: Split) -> dict[str, DialogGoal]:
        goals = self._corpus.load_goals(split)
        if split == "train" and self.settings.held_out:
            goals |= self._corpus.load_goals("validation")
        vars(self).pop("_corpus")  # frees the parsed files
        return goals

    def compute_outcome(self, goal: DialogGoal, turns: Sequence[Turn]) -> float:
        return compute_outcome(goal, turns, self.database)

    def count_violations(self, goal: DialogGoal, turn_index: int, turn: Turn) -> dict[str, int]:
        response = split_act(turn.response)[1]
        counts = count_guards(response, goal.domains, goal.booked_domains[turn_index])
        return {
            name: getattr(counts, name) for name in ("unrequested_slots", "unbooked_references")
        }

    def get_response_words(self, turn: Turn) -> list[str]:
        return split_act(turn.response)[1].split()

    def get_model_assets(self) -> dict[str, dict[str, Any]]:
        return {DATABASE_ASSET: dict(self.database.records)}

    def create_evaluator(self, splits: Iterable[Split]) -> MultiWozEvaluator:
        ground_truth = {split: self._load_ground_truth(split) for split in splits}
        vars(self).pop("_corpus", None)  # frees the parsed files; reloaded on demand
        return MultiWozEvaluator(self.protocol, self.database, ground_truth)

    def _load_ground_truth(self, split: Split) -> SplitGroundTruth:
        """Load the standard ground truth of `split`, or derive one if 2.2 is absent."""
        if split == "train" and self.settings.held_out:
            raise UserError("With data.held_out, only validation and test can be scored.")
        if self._corpus.has_standard_ground_truth(split):
            source = STANDARD_REFERENCES
            ground_truth = self._corpus.load_standard_ground_truth(split)
        else:
            source = DERIVED_REFERENCES
            ground_truth = self._corpus.derive_ground_truth(self.settings.release, split)
        dialogs = self.load_dialogs(split)
        for dialog in dialogs:
            gold = ground_truth.get(dialog.id)
            if gold is None or len(dialog.turns) > len(gold.states):
                raise UserError(f"MultiWOZ_2.2 lacks {split} dialog {dialog.id}, or turns of it.")
        if split == "validation" and self.settings.held_out:
            ground_truth = {dialog.id: ground_truth[dialog.id] for dialog in dialogs}
        return SplitGroundTruth(source, ground_truth)
