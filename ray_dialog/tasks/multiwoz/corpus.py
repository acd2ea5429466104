"""Cached preparation of a MultiWOZ data directory: dialogs, and the ground truth for scoring."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from ray_dialog.dialogs import Belief, Dialog, Split, Turn
from ray_dialog.errors import UserError
from ray_dialog.tasks.cache import load_or_build
from ray_dialog.tasks.multiwoz.delexicalization import (
    Delexicalizer,
    find_tagged_spans,
    replace_spans,
    tokenize_text,
)
from ray_dialog.tasks.multiwoz.evaluation.database import Database, find_database_files
from ray_dialog.tasks.multiwoz.evaluation.inform_success import Goal
from ray_dialog.tasks.multiwoz.evaluation.normalization import (
    NO_PREFERENCE,
    State,
    normalize_responses,
    normalize_state,
)
from ray_dialog.tasks.multiwoz.evaluation.scoring import DialogGroundTruth, GroundTruth
from ray_dialog.tasks.multiwoz.file_readers import wrap_parse_errors
from ray_dialog.tasks.multiwoz.goals import DialogGoal
from ray_dialog.tasks.multiwoz.releases import RawDialog, RawTurn, Release, Release22, find_release
from ray_dialog.tasks.multiwoz.serialization import (
    RESPONSE_SYMBOL,
    STATE_DOMAINS,
    STATE_SLOTS,
    append_state,
    get_canonical_slot,
    get_match_symbol,
    parse_state,
    serialize_act,
    serialize_state,
    split_act,
)

_PACKAGE_FILES = sorted(Path(__file__).parent.rglob("*.py"))
"""Part of every cache key, so that any change to this package invalidates the prepared data."""

_PreparedSplit = tuple[list[Dialog], dict[str, int]]


class MultiWozCorpus:
    """A MultiWOZ data directory. Each split is prepared once, and cached on disk and in memory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.database = Database.from_directory(directory)
        self._releases: dict[str, Release] = {}
        self._splits: dict[tuple[str, Split], _PreparedSplit] = {}

    def get_release(self, release_name: str) -> Release:
        """Return the release's reader, which is reused because 2.1 has all splits in one file."""
        if release_name not in self._releases:
            self._releases[release_name] = find_release(self.directory, release_name)
        return self._releases[release_name]

    def load_dialogs(self, release_name: str, split: Split) -> _PreparedSplit:
        """Return the split's delexicalized dialogs, and its skip counts by reason."""
        if (release_name, split) not in self._splits:
            self._splits[release_name, split] = self._prepare_split(release_name, split)
        return self._splits[release_name, split]

    def _prepare_split(self, release_name: str, split: Split) -> _PreparedSplit:
        release = self.get_release(release_name)

        def build_split() -> Any:
            skip_counts: Counter[str] = Counter()
            delexicalizer = Delexicalizer(self.database, skip_counts)
            turns_by_id = {}
            for dialog in release.iter_dialogs(split, skip_counts):
                skip_counts["dialogs without a turn"] += not dialog.turns
                skip_counts["acts that are missing"] += sum(not turn.acts for turn in dialog.turns)
                with wrap_parse_errors(
                    f"{release.path}: dialog {dialog.id} has a malformed annotation"
                ):
                    turns = _prepare_turns(dialog, delexicalizer, self.database)
                    turns_by_id[dialog.id] = list(turns)
            return turns_by_id, +skip_counts

        data_files = [*release.list_files(split), *find_database_files(self.directory)]
        turns_by_id, skip_counts = _load_cached(f"{release_name}-{split}", data_files, build_split)
        dialogs = [
            Dialog(dialog_id, tuple(map(_deserialize_turn, turns)))
            for dialog_id, turns in turns_by_id.items()
            if turns
        ]
        return dialogs, skip_counts

    def load_goals(self, split: Split) -> dict[str, DialogGoal]:
        """Return the goals and bookings of `split` by dialog ID. Release 2.2 has none."""
        release = self.get_release("2.1")

        def build_goals() -> Any:
            dialogs = release.iter_dialogs(split, Counter())
            return {dialog.id: astuple(_parse_goal(release, dialog)) for dialog in dialogs}

        goals = _load_cached(f"goals-{split}", release.list_files(split), build_goals)
        return {
            dialog_id: DialogGoal({name: Goal(*goal) for name, goal in domains.items()}, bookings)
            for dialog_id, (domains, bookings) in goals.items()
        }

    def has_standard_ground_truth(self, split: Split) -> bool:
        """Return whether the directory has the 2.2 files of `split`."""
        return bool(Release22(self.directory).list_files(split))

    def load_standard_ground_truth(self, split: Split) -> GroundTruth:
        """Return goals and bookings from 2.1, with states and reference responses from 2.2."""
        release_21, release_22 = self.get_release("2.1"), Release22(self.directory)

        def build_ground_truth() -> Any:
            states, references = {}, {}
            for dialog in release_22.iter_dialogs(split, Counter()):
                states[dialog.id] = [_extract_gold_state(turn) for turn in dialog.turns]
                references[dialog.id] = [
                    replace_spans(turn.system, "[{}]".format) for turn in dialog.turns
                ]
            return _assemble_ground_truth(release_21, split, states, references)

        if not release_22.list_files(split):
            raise UserError(f"{release_22.path} has no {split} dialogs, which scoring requires.")
        data_files = [*release_21.list_files(split), *release_22.list_files(split)]
        name = f"ground-truth-{split}"
        return _deserialize_ground_truth(_load_cached(name, data_files, build_ground_truth))

    def derive_ground_truth(self, release_name: str, split: Split) -> GroundTruth:
        """Return ground truth with the prepared states and responses, for use without 2.2."""
        release = self.get_release(release_name)

        def build_ground_truth() -> Any:
            states, references = {}, {}
            for dialog in self.load_dialogs(release_name, split)[0]:
                states[dialog.id] = [
                    parse_state(turn.belief.state) for turn in dialog.turns if turn.belief
                ]
                references[dialog.id] = [split_act(turn.response)[1] for turn in dialog.turns]
            return _assemble_ground_truth(release, split, states, references)

        data_files = [*release.list_files(split), *find_database_files(self.directory)]
        name = f"derived-ground-truth-{release_name}-{split}"
        return _deserialize_ground_truth(_load_cached(name, data_files, build_ground_truth))


def _load_cached(name: str, data_files: list[Path], build: Callable[[], Any]) -> Any:
    return load_or_build(f"multiwoz-{name}", [*_PACKAGE_FILES, *data_files], build)


def _prepare_turns(
    dialog: RawDialog, delexicalizer: Delexicalizer, database: Database
) -> Iterator[Any]:
    """Yield each turn in its cached form: (user, response, (state, match symbol, spans))."""
    state: State = {}
    history = None
    for turn in dialog.turns:
        new_state = {domain: _prepare_slots(turn.state.get(domain, {})) for domain in STATE_DOMAINS}
        # Domains keep their order of first appearance, so the newest is serialized last.
        state = {domain: new_state[domain] for domain in state | new_state if new_state[domain]}
        history = append_state(history, serialized_state := serialize_state(state))
        belief = serialized_state, get_match_symbol(history, database), find_tagged_spans(turn.user)
        act, text = serialize_act(turn.acts), delexicalizer.delexicalize_response(turn)
        yield tokenize_text(turn.user.text), f"{act} {RESPONSE_SYMBOL} {text}".strip(), belief


def _prepare_slots(slots: dict[str, str]) -> dict[str, str]:
    """Return the constraining state slots, tokenized. Of alternatives `a|b`, keep the first."""
    values = {
        get_canonical_slot(slot): tokenize_text(value.partition("|")[0])
        for slot, value in slots.items()
        if value and value not in NO_PREFERENCE and value != "none"
    }
    return {slot: value for slot, value in values.items() if value and slot in STATE_SLOTS}


def _deserialize_turn(cached_turn: Any) -> Turn:
    user, response, (state, match_symbol, spans) = cached_turn
    return Turn((), user, response, belief=Belief(state, match_symbol, tuple(map(tuple, spans))))


def _extract_gold_state(turn: RawTurn) -> State:
    state = {
        domain: {slot: value for slot, value in slots.items() if value != "dontcare"}
        for domain, slots in turn.state.items()
    }
    return {domain: slots for domain, slots in state.items() if slots}


def _assemble_ground_truth(
    goal_release: Release,
    split: Split,
    states: dict[str, list[State]],
    references: dict[str, list[str]],
) -> GroundTruth:
    """Join `states` and `references`, by dialog ID, with `goal_release`'s goals and bookings."""
    normalized = normalize_responses(text for texts in references.values() for text in texts)
    dialogs = {dialog.id: dialog for dialog in goal_release.iter_dialogs(split, Counter())}
    ground_truth = {}
    for dialog_id, texts in references.items():
        dialog = dialogs.get(dialog_id)
        if dialog is None or len(dialog.turns) < len(texts):
            raise UserError(
                f"{goal_release.path} lacks dialog {dialog_id}, or turns of it, which 2.2 has."
            )
        goal = _parse_goal(goal_release, dialog)
        ground_truth[dialog_id] = DialogGroundTruth(
            goals=goal.domains,
            booked_domains=goal.booked_domains,
            states=[normalize_state(state) for state in states[dialog_id]],
            references=[normalized[text] for text in texts],
        )
    return ground_truth


def _parse_goal(release: Release, dialog: RawDialog) -> DialogGoal:
    with wrap_parse_errors(f"{release.path}: dialog {dialog.id} has a malformed goal"):
        domains = {name: Goal.from_annotation(name, goal) for name, goal in dialog.goal.items()}
    bookings = (turn.bookings.items() for turn in dialog.turns)
    return DialogGoal(domains, [[name for name, ids in items if ids] for items in bookings])


def _deserialize_ground_truth(cached: dict[str, Any]) -> GroundTruth:
    return {
        dialog_id: DialogGroundTruth(
            {domain: Goal(*goal) for domain, goal in goals.items()}, *turn_fields
        )
        for dialog_id, (goals, *turn_fields) in cached.items()
    }
