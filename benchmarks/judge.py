"""Train the shop of docs/environments.md on a judge's scores alone, with and without faults.

python -m benchmarks.judge [key=value ...]

The judge is a script behind a local endpoint. It reads only the transcript. The command prints one
JSON line for each run, and fails unless both end with the same weights.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.chat_server import FaultInjector, serve_chat
from benchmarks.rates import CLI_COMMAND

_DOCS_PAGE = Path(__file__).parents[1] / "docs/environments.md"
_EXPECTED_TOOLS = {"packed": "cancel", "delivered": "refund"}
_FAULT_RATE, _DELAY_SECONDS, _TIMEOUT_SECONDS, _RETRY_AFTER_SECONDS = 0.02, 1.0, 0.5, 0.2


def write_shop_example(directory: Path) -> None:
    """Write shop.py and shop.yaml as the docs print them."""
    page = _DOCS_PAGE.read_text(encoding="utf-8")
    for name, text in re.findall(r"^```\w+\n# (shop\.\w+)\n(.*?)^```", page, re.M | re.S):
        (directory / name).write_text(text, encoding="utf-8")


def make_shop_overrides(url: str) -> list[str]:
    """Return the overrides that replace the environment's outcome with the judge at `url`."""
    return [
        f"algorithm.reward_model={url}",
        "algorithm.judge_model=script",
        "algorithm.judge_rubric=Find the order. Cancel it if it is packed, or else refund it.",
        "algorithm.outcome_weight=0",
    ]


def grade_episode(body: dict[str, Any]) -> str:
    """Give 10 if the first call that changes the user's order suits the status that `find` gave."""
    messages = json.loads(body["messages"][1]["content"])["messages"]
    results = {m["tool_call_id"]: m["content"] for m in messages if "tool_call_id" in m}
    order, status = re.findall(r"\d+", messages[0]["content"]), None
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        if list(arguments) == ["order"] and [str(arguments["order"])] == order:
            if name == "find":
                status = results.get(call["id"])
            elif name in _EXPECTED_TOOLS.values():
                return f"Score: {10 * (name == _EXPECTED_TOOLS.get(status))}"
    return "Score: 0"


def measure_run(directory: Path, fault_rate: float, overrides: Sequence[str]) -> dict[str, Any]:
    """Time the `train` command. Each kind of fault has the probability `fault_rate`."""
    judge = FaultInjector(grade_episode, fault_rate, _DELAY_SECONDS, _RETRY_AFTER_SECONDS)
    out = directory / f"run-{fault_rate}"
    with serve_chat(judge) as server:
        settings = *make_shop_overrides(server.url), f"cluster.endpoint_timeout={_TIMEOUT_SECONDS}"
        command = *CLI_COMMAND, "train", "shop.yaml", *settings, *overrides, "--out", str(out)
        start_time = perf_counter()
        subprocess.run(command, cwd=directory, stdout=sys.stderr, check=True)
        seconds = perf_counter() - start_time
    result = json.loads((out / "result.json").read_text(encoding="utf-8"))
    return {
        "seconds": round(seconds, 1),
        "phi_success": result["phi_validation"]["dialog_success"],
        "validation_success": result["validation"]["dialog_success"],
        "test_success": (result["test"] or {}).get("dialog_success"),
        "requests": judge.counts,
        "weights_sha256": result["weights_sha256"],
    }


def main() -> None:
    hashes = set()
    with TemporaryDirectory() as name:
        write_shop_example(directory := Path(name))
        subprocess.run([sys.executable, "shop.py"], cwd=directory, check=True)
        for fault_rate in (0.0, _FAULT_RATE):
            row = measure_run(directory, fault_rate, sys.argv[1:])
            hashes.add(row["weights_sha256"])
            print(json.dumps(row), flush=True)
    if len(hashes) > 1:
        sys.exit("The run with faults has other weights than the fault-free one.")


if __name__ == "__main__":
    main()
