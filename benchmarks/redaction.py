"""What `data.redact` leaves of the values in ABCD's `scenario` column.

    python -m benchmarks.redaction abcd/train.jsonl abcd/dev.jsonl

Each file is converted with and without that column, which is otherwise a source of known values.
A value is searched in the output without the detector: by its letters and digits alone, in any
case and formatting. Only values that the same search finds in the unredacted output are counted.
"""

import argparse
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray_dialog

_SCENARIO_KEYS = "email", "phone", "customer_name", "username", "account_id", "order_id"


def find_scenario_values(record: dict[str, Any], messages: list[Any]) -> Iterator[str]:
    """Yield the key of each value in the scenario of `record` that occurs in `messages`."""
    texts = [
        text.lower()
        for message in messages
        for text in (
            message["content"] or "",
            *(call["function"]["arguments"] for call in message.get("tool_calls", ())),
        )
    ]
    alphanumeric_text = " ".join(re.sub(r"[\W_]", "", text) for text in texts)
    digit_text = " ".join(re.sub(r"\D", "", text) for text in texts)
    scenario = record["scenario"]["order"] | record["scenario"]["personal"]
    for key in filter(scenario.get, _SCENARIO_KEYS):
        value = scenario[key].lower()
        if key == "phone":  # the last 7 digits suffice
            is_found = re.sub(r"\D", "", value)[-7:] in digit_text
        elif key == "email":  # the local part suffices, even as a user name
            is_found = re.sub(r"[\W_]", "", value.partition("@")[0]) in alphanumeric_text
        elif key == "customer_name":
            is_found = value.replace(" ", "") in alphanumeric_text
            if set(value.split()) & set(re.findall("[a-z]+", " ".join(texts))):
                yield "either word of customer_name"
        else:
            is_found = value in alphanumeric_text
        if is_found:
            yield key


def convert_records(
    records: list[dict[str, Any]], redact: bool, has_scenario: bool
) -> Iterator[list[Any]]:
    """Yield the messages that `data convert` writes for each of `records`, in order."""
    columns = ("messages", "scenario") if has_scenario else ("messages",)
    with TemporaryDirectory() as directory:
        source, output = Path(directory, "chats.jsonl"), Path(directory, "output.jsonl")
        source.write_text("".join(json.dumps({c: r[c] for c in columns}) + "\n" for r in records))
        overrides = {"data.redact": redact, "data.deduplicate": False}
        ray_dialog.convert_data(source, overrides, out=output)
        converted = {r["id"]: r["messages"] for r in map(json.loads, output.open())}
    for line_number in range(1, len(records) + 1):
        yield converted[f"{source.name}, line {line_number}"]


def measure_leftovers(path: Path) -> None:
    """Print the share of each kind of value that remains in the dialogs of the file `path`."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    originals = map(find_scenario_values, records, convert_records(records, False, False))
    original_keys = list(map(set, originals))
    totals = Counter(key for keys in original_keys for key in keys)
    for has_scenario in (True, False):
        start_time = time.process_time()
        converted = list(convert_records(records, True, has_scenario))
        seconds = time.process_time() - start_time
        leftovers = Counter[str]()
        for record, messages, keys in zip(records, converted, original_keys, strict=True):
            leftovers.update(keys.intersection(find_scenario_values(record, messages)))
        print(f"{path.name}, {'with' if has_scenario else 'without'} scenario, {seconds:.0f} s")
        for key, total in sorted(totals.items()):
            print(f"  {key:30} {leftovers[key]:5} of {total:5} {leftovers[key] / total:7.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path, help="ABCD as JSON Lines")
    for path in parser.parse_args().paths:
        measure_leftovers(path)
