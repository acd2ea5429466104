"""Canonical forms of states and responses, and inference of each turn's active domain."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ray_dialog.tasks.multiwoz.evaluation.aliases import (
    FOOD_ALIASES,
    NAME_ALIASES,
    PLACEHOLDER_ALIASES,
    TIME_ALIASES,
    TYPE_ALIASES,
)

State = dict[str, dict[str, str]]
"""A dialog state: {domain: {slot: value}}."""

NO_PREFERENCE = frozenset(
    ("dontcare", "not mentioned", "don't care", "dont care", "do n't care", "do not care")
)
"""Slot values that impose no constraint."""

PLACEHOLDER_PATTERN = re.compile(r"\[([\w\s]+)\](?:es|s|-s|-es|)")


def normalize_state(state: State) -> State:
    """Return `state` with canonical slot names and values."""
    return {domain: normalize_slots(slots) for domain, slots in state.items()}


def normalize_slots(slots: Mapping[str, str]) -> dict[str, str]:
    """Return one domain's `slots` with canonical names and values."""
    return dict(map(_normalize_slot, slots.items()))


def normalize_slot_name(slot: str) -> str:
    """Return the evaluation's name for `slot`, such as `leave` for `leaveAt`."""
    name = slot.lower().replace(" ", "")
    return {"arriveby": "arrive", "leaveat": "leave"}.get(name, name)


@lru_cache(maxsize=2**14)
def _normalize_slot(item: tuple[str, str]) -> tuple[str, str]:
    slot, value = normalize_slot_name(item[0]), item[1]
    lowercase = value.strip().lower()
    if slot in ("name", "destination", "departure"):
        name = re.sub(" & |&", " and ", lowercase).replace(" '", "'")
        return slot, NAME_ALIASES.get(name, name)
    if slot == "type":
        return slot, TYPE_ALIASES.get(value, value)
    if slot == "food":
        return slot, FOOD_ALIASES.get(lowercase, lowercase)
    if slot in ("arrive", "leave", "time"):
        return slot, TIME_ALIASES.get(lowercase) or _normalize_time(lowercase)
    if slot in ("parking", "internet") and value == "free":
        return slot, "yes"
    return slot, value


def _normalize_time(text: str) -> str:
    text = re.sub(r"^(by |after|afer)|(am|a\.m\.)$", "", text).strip()
    text, pm_count = re.subn(r"\s*(pm|p\.m\.)$", "", text)
    if pm_count and (match := re.fullmatch(r"([0-9]{1,4})(?: *:([^:]*))?", text)):
        return f"{int(match[1]) + 12}:{'00' if match[2] is None else match[2]}"
    if not text:
        return "00:00"
    if text[-1] in ".,?":
        text = text[:-1]
    if text.isdigit():
        return f"{text[:2]}:{text[2:]}" if len(text) == 4 else f"{text:0>2}:00"
    if ":" in text:
        text = text.replace(" ", "")
    return f"0{text}" if len(text) == 4 and text[1] == ":" else text


def parse_minutes(time: str) -> int:
    """Convert `HH:MM` to minutes since midnight; any other text gives 0."""
    match = re.match(r"([0-9]{2}):([0-9]{2})", time)
    return 60 * int(match[1]) + int(match[2]) if match else 0


class StateHistory(NamedTuple):
    """What the active domain and the database query need of a dialog's normalized states."""

    state: State = {}  # noqa: RUF012
    """The last one."""
    active_domain: str | None = None
    """Usually the domain whose slots changed last, and None before any has changed."""
    changed_domains: Sequence[str] = ()

    def append_state(self, state: State) -> "StateHistory":
        """Return the history after the next turn's `state`."""
        active_domain = self.active_domain
        changed_domains = [
            domain
            for domain, slots in state.items()
            if slots.items() - self.state.get(domain, {}).items()
        ]
        if changed_domains and active_domain not in changed_domains:
            active_domain = max(changed_domains, key=lambda domain: len(state[domain]))
        elif not changed_domains and len(self.changed_domains) > 1:
            candidates = (d for d in self.changed_domains if d in state and d != active_domain)
            active_domain = next(candidates, active_domain)
        return StateHistory(state, active_domain, changed_domains)


def iter_active_domains(states: Iterable[State]) -> Iterator[str | None]:
    """Yield the active domain for each of a dialog's normalized `states`."""
    history = StateHistory()
    for state in states:
        history = history.append_state(state)
        yield history.active_domain


def normalize_responses(responses: Iterable[str]) -> dict[str, str]:
    """Map each distinct response to its canonical form: placeholder classes and Moses spacing."""
    from sacremoses import MosesDetokenizer, MosesTokenizer  # slow to import

    tokenizer, detokenizer = MosesTokenizer(), MosesDetokenizer()
    return {
        text: detokenizer.detokenize(tokenizer.tokenize(replace_placeholders(text)))
        for text in set(responses)
    }


def replace_placeholders(text: str) -> str:
    """Lowercase `text`, and replace each placeholder with its class in capitals."""
    text = PLACEHOLDER_PATTERN.sub(
        lambda match: PLACEHOLDER_ALIASES.get(match[1], ""), text.lower()
    )
    return text.replace("-s", "").replace("-ly", "")


def count_unknown_placeholders(responses: Iterable[str]) -> Counter[str]:
    """Count the placeholders that normalization deletes, which therefore can never match."""
    names = (name for text in responses for name in PLACEHOLDER_PATTERN.findall(text.lower()))
    return Counter(name for name in names if name not in PLACEHOLDER_ALIASES)
