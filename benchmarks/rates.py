"""Throughput and peak memory of `ray-dialog` or a baseline, each in a subprocess.

`train_arguments` is a preset or YAML file followed by `key=value` overrides.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from time import perf_counter
from typing import Any

from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.tasks import create_task

_REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = Path(os.getenv("RAY_DIALOG_TEST_DATA", _REPOSITORY_ROOT.parent / "shared/data"))
CLI_COMMAND = sys.executable, "-c", "from ray_dialog.cli.commands import app; app()"
Measurement = dict[str, float]


def run_process(
    *command: Any, expected_exit_code: int = 0, stdin: Any = subprocess.DEVNULL
) -> Measurement:
    """Run `command`, and return its `seconds` and the `peak_bytes` of its largest process.

    Exits with the end of the command's output if its exit code is not `expected_exit_code`.
    """
    start_time = perf_counter()
    python_path = os.pathsep.join(filter(None, [str(_REPOSITORY_ROOT), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=stdin, stdout=log, stderr=log, env=environment) as process,
    ):
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - start_time
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code != expected_exit_code:
            log.seek(0)
            sys.exit(
                f"{' '.join(map(str, command))} exited with {exit_code}, expected "
                f"{expected_exit_code}:\n{log.read()[-3000:]}"
            )
    return {"seconds": seconds, "peak_bytes": 1024 * usage.ru_maxrss}


def compute_training_rate(records: Sequence[dict[str, Any]]) -> Measurement:
    """Return `turns_per_second` and `turns_per_batch` from the records of metrics.jsonl.

    The first round and validation are excluded. Only the last phase's turns count, so a KRLM turn
    counts once for its supervised step and its RL step together.
    """
    last_warmup = [record for record in records if record["round"] == 1][-1]
    timed = records[last_warmup["step"] :]
    seconds = timed[-1]["seconds"] - last_warmup["seconds"]
    seconds -= sum(record.get("validation_seconds", 0) for record in timed)
    turn_counts = [record["turns"] for record in timed if record["phase"] == timed[-1]["phase"]]
    return {
        "turns_per_second": sum(turn_counts) / seconds,
        "turns_per_batch": sum(turn_counts) / len(turn_counts),
    }


def compute_learning_curve(records: Sequence[dict[str, Any]]) -> list[tuple[float, float]]:
    """Return the training seconds since φ, and `dialog_success`, at each main-stage validation."""
    untimed_seconds, curve = 0.0, []
    for record in records:
        if record["stage"] == "phi":
            untimed_seconds = record["seconds"]
        elif "validation" in record:
            untimed_seconds += record["validation_seconds"]
            success = record["validation"]["dialog_success"]
            curve.append((record["seconds"] - untimed_seconds, success))
    return curve


def measure_training(train_arguments: Sequence[str]) -> Measurement:
    """Run `ray-dialog train`, and return its resource usage and training rate."""
    with TemporaryDirectory() as output_directory:
        usage = run_process(*CLI_COMMAND, "train", *train_arguments, "--out", output_directory)
        return usage | compute_training_rate(RunDirectory(output_directory).read_metrics())


def measure_prediction(train_arguments: Sequence[str]) -> Measurement:
    """Return the rate of a run's validation, including scoring and a teacher-forced pass."""
    one_step = "algorithm.name=supervised", "train.max_steps=1", "train.lr=1e-9"
    with TemporaryDirectory() as output_directory:
        run_process(*CLI_COMMAND, "train", *train_arguments, *one_step, "--out", output_directory)
        directory = RunDirectory(output_directory)
        seconds = directory.read_metrics()[-1]["validation_seconds"]
        dialogs = create_task(directory.read_settings().data).read_split("validation")
    return {"turns_per_second": sum(len(dialog.turns) for dialog in dialogs) / seconds}


def measure_baseline(name: str, **arguments: Any) -> Measurement:
    """Call `name`, a `MODULE.FUNCTION` of `benchmarks.baselines`, with JSON-encodable arguments."""
    with TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        usage = run_process(
            sys.executable, "-m", "benchmarks.baselines", name, result_path, json.dumps(arguments)
        )
        return usage | json.loads(result_path.read_text())
