"""Compare ray-dialog's speed with textbook trainers and libraries, on equal data and weights.

python -m benchmarks.run [key=value ...] [--only krlm,mixed] [--repeats 3] [--json]
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import strftime
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for `python benchmarks/run.py`

from benchmarks.rates import DATA_DIRECTORY
from benchmarks.workloads import Ratio, Workloads

GROUPS = "start", "krlm", "mixed", "supervised", "prediction", "sampled", "ppo"


def measure_groups(
    workloads: Workloads, groups: Sequence[str], repeat_count: int
) -> list[dict[str, Any]]:
    """Run each group `repeat_count` times, interleaved, and return one summary row per ratio."""
    repeats_by_name: dict[str, list[Ratio]] = defaultdict(list)
    for group in list(groups) * repeat_count:
        for ratio in getattr(workloads, f"measure_{group}")():
            values = f"{ratio.numerator:.3g} / {ratio.denominator:.3g} {ratio.unit}"
            print(strftime("%X"), f"{ratio.name}: {values}", file=sys.stderr)
            repeats_by_name[ratio.name].append(ratio)
    return [summarize_repeats(repeats) for repeats in repeats_by_name.values()]


def summarize_repeats(repeats: Sequence[Ratio]) -> dict[str, Any]:
    """Return the median and range of one ratio, and the medians of its two measurements."""
    quotients = [repeat.numerator / repeat.denominator for repeat in repeats]
    return {
        "name": repeats[0].name,
        "ratio": median(quotients),
        "target": repeats[0].target,
        "range": [min(quotients), max(quotients)],
        "figures": [
            median(repeat.numerator for repeat in repeats),
            median(repeat.denominator for repeat in repeats),
        ],
        "unit": repeats[0].unit,
    }


def main() -> None:
    """Print the results as a Markdown table, or as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both sides, such as cluster.precision")
    parser.add_argument(
        "--data", type=Path, default=DATA_DIRECTORY, help="contains babi, multiwoz and sgd"
    )
    parser.add_argument("--work", type=Path, default="runs/bench", help="caches the warm starts")
    parser.add_argument("--only", default=",".join(GROUPS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    groups = options.only.split(",")
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"--only accepts {', '.join(GROUPS)}; got {unknown.pop()}")
    workloads = Workloads(options.data, options.work, options.overrides)
    rows = measure_groups(workloads, groups, options.repeats)
    if options.json:
        print(json.dumps(rows, indent=2))
        return
    print("| Work | Medians | Ratio (range) | Target |\n|---|---|---|---|")
    for row in rows:
        medians = "{:.3g} / {:.3g} {unit}".format(*row["figures"], **row)
        ratio = "{ratio:.2f} ({:.2f} to {:.2f})".format(*row["range"], **row)
        print(f"| {row['name']} | {medians} | {ratio} | {row['target'] or ''} |")


if __name__ == "__main__":
    main()
