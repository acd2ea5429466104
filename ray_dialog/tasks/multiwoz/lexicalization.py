"""Replacement of a response's placeholders with database and state values."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce

from ray_dialog.tasks.multiwoz.evaluation.database import DATABASE_DOMAINS, Database
from ray_dialog.tasks.multiwoz.evaluation.normalization import NO_PREFERENCE, StateHistory
from ray_dialog.tasks.multiwoz.serialization import (
    STATE_DOMAINS,
    append_state,
    get_canonical_slot,
    split_act,
)


def lexicalize_response(response: str, states: Sequence[str], database: Database) -> str:
    """Return the text of `response`, without its act and with its placeholders replaced.

    Values come from the rows that match the last of `states`, or else from that state. A repeated
    placeholder takes the next distinct value. One that neither source defines, such as a booking
    reference, is left for the caller.
    """
    act, text = split_act(response)
    state, active_domain, _ = reduce(append_state, states, StateHistory())
    act_domains = (symbol for symbol in re.findall(r"\[(\w+)\]", act) if symbol in STATE_DOMAINS)
    domain = next(act_domains, active_domain or "")
    values_by_slot = _collect_slot_values(domain, state.get(domain, {}), database)

    def pop_value(match: re.Match[str]) -> str:
        remaining = values_by_slot.get(match[1], [match[0]])
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    text = re.sub(r"\[value_(\w+)\]", pop_value, text)
    return re.sub(r" (?=[.,?!:;]|'s\b)", "", text)


def _collect_slot_values(
    domain: str, constraints: Mapping[str, str], database: Database
) -> dict[str, list[str]]:
    """Return each slot's distinct candidate values, in order of preference."""
    values_by_slot: dict[str, list[str]] = {}
    if domain in DATABASE_DOMAINS:
        row_indices = sorted(database.find_rows(domain, constraints))
        rows = [database.records[domain][index] for index in row_indices]
        values_by_slot["choice"] = [str(len(rows))]
        if domain == "train":  # prefer the train nearest to the requested time
            by_arrival = "arrive" in constraints and "leave" not in constraints
            sort_column = "arriveBy" if by_arrival else "leaveAt"
            rows.sort(key=lambda row: row[sort_column], reverse=by_arrival)
        for row in rows:
            for column, value in row.items():
                if column != "id" and isinstance(value, str) and value != "?":
                    values_by_slot.setdefault(get_canonical_slot(column), []).append(value)
    for slot, value in constraints.items():
        if value not in NO_PREFERENCE:
            values_by_slot.setdefault(slot, [value])
    return {slot: list(dict.fromkeys(values)) for slot, values in values_by_slot.items()}
