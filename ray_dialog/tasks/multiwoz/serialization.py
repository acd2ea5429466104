"""Serialization of states, database matches and acts to and from the model's text."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ray_dialog.tasks.multiwoz.evaluation.database import DATABASE_DOMAINS, Database
from ray_dialog.tasks.multiwoz.evaluation.normalization import (
    State,
    StateHistory,
    normalize_slot_name,
    normalize_state,
)

STATE_DOMAINS = (*DATABASE_DOMAINS, "taxi", "hospital", "police", "bus")
STATE_SLOTS = (
    *("name", "type", "food", "area", "pricerange", "stars", "parking", "internet", "department"),
    *("departure", "destination", "day", "leave", "arrive", "time", "people", "stay"),
)
SLOTS = (
    *STATE_SLOTS,
    *("address", "postcode", "phone", "price", "id", "reference", "choice", "car", "duration"),
)
TAGGED_SLOTS = ("leave", "arrive", "destination", "departure", "type", "name", "food")
_ACT_DOMAINS = (*STATE_DOMAINS, "booking", "general")
_INTENTS = (
    *("nooffer", "nobook", "inform", "recommend", "select", "book", "offerbook", "offerbooked"),
    *("request", "greet", "welcome", "reqmore", "bye"),
)
_SLOT_ALIASES = {
    "addr": "address",
    "post": "postcode",
    "ref": "reference",
    "dest": "destination",
    "depart": "departure",
    "trainid": "id",
    "ticket": "price",
    "fee": "price",
    "entrancefee": "price",
}
_NO_QUERY_SYMBOL = "[db_none]"
_MATCH_SYMBOLS = ("[db_0]", "[db_1]", "[db_2]", "[db_3]")
RESPONSE_SYMBOL = "[response]"
"""Separates the act from the response text."""
SYMBOLS = (
    *(f"[{name}]" for name in (*_ACT_DOMAINS, *_INTENTS)),
    *(f"[value_{slot}]" for slot in SLOTS),
    _NO_QUERY_SYMBOL,
    *_MATCH_SYMBOLS,
    RESPONSE_SYMBOL,
)


def get_canonical_slot(name: str) -> str:
    """Map the slot name of any release to the name used in `SLOTS`."""
    if name == "Price":  # 2.1's price range; 2.2's `price` is a ticket price
        return "pricerange"
    name = normalize_slot_name(name).removeprefix("book")
    return _SLOT_ALIASES.get(name, name)


def serialize_state(state: State) -> str:
    """Serialize `state`, as in `[hotel] [value_area] north [value_stars] 4`."""
    parts = []
    for domain, slots in state.items():
        parts.append(f"[{domain}]")
        parts.extend(f"[value_{slot}] {slots[slot]}" for slot in STATE_SLOTS if slot in slots)
    return " ".join(parts)


def parse_state(text: str) -> State:
    """Parse a serialized state. Invalid parts are skipped, so any generated text is accepted."""
    state: State = {}
    domain = None
    for symbol, raw_value in re.findall(r"\[(\w+)\]([^\[]*)", text):
        slot = symbol.removeprefix("value_")
        value = raw_value.strip().replace(" - ", "-")
        if symbol in STATE_DOMAINS:
            domain = symbol
        elif domain and value and slot in STATE_SLOTS:
            state.setdefault(domain, {})[slot] = value
    return state


@lru_cache(maxsize=2**12)
def parse_normalized_state(text: str) -> State:
    """Parse and normalize a serialized state. The result is cached, so it must not be modified."""
    return normalize_state(parse_state(text))


def append_state(history: StateHistory | None, text: str) -> StateHistory:
    """Return a dialog's `history`, which is None at its start, after the state in `text`."""
    return (history or StateHistory()).append_state(parse_normalized_state(text))


def get_match_symbol(history: StateHistory, database: Database) -> str:
    """Return the symbol for how many rows match the last state in its active domain."""
    state, domain, _ = history
    if domain not in DATABASE_DOMAINS:
        return _NO_QUERY_SYMBOL
    row_count = len(database.find_rows(domain, state.get(domain, {})))
    thresholds = (0, 5, 10) if domain == "train" else (0, 1, 3)
    return _MATCH_SYMBOLS[sum(row_count > threshold for threshold in thresholds)]


def serialize_act(acts: Mapping[str, Sequence[str]]) -> str:
    """Serialize {"Domain-Intent": slots}, as in `[hotel] [inform] choice [request] price`.

    Domains, intents and slots have a fixed order, so that the model need not predict one.
    """
    slots_by_act = {name.lower(): slots for name, slots in acts.items()}
    parts = []
    for domain in _ACT_DOMAINS:
        intents = [intent for intent in _INTENTS if f"{domain}-{intent}" in slots_by_act]
        if intents:
            parts.append(f"[{domain}]")
        for intent in intents:
            act_slots = set(map(get_canonical_slot, slots_by_act[f"{domain}-{intent}"]))
            parts.append(f"[{intent}]")
            parts.extend(slot for slot in SLOTS if slot in act_slots)
    return " ".join(parts)


def split_act(text: str) -> tuple[str, str]:
    """Split `text` into (act including `RESPONSE_SYMBOL`, response text).

    Without that symbol, the entire text is the act.
    """
    act, symbol, response = text.partition(RESPONSE_SYMBOL)
    return act + symbol, response.strip()
