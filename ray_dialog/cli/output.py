"""Result tables and messages. Text from data or settings is never interpreted as markup."""

import json
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ray_dialog.training.best_model_text import describe_best_model

stderr_console = Console(stderr=True, markup=False, emoji=False, highlight=False)
stdout_console = Console(markup=False, emoji=False, highlight=False)


def escape_control_characters(text: str) -> str:
    """Escape all control characters except newline, so that `text` can't control the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_message(message: str) -> None:
    """Print a status or error message to stderr."""
    stderr_console.print(escape_control_characters(message), soft_wrap=True)


def print_line(text: str) -> None:
    """Print a line of a result to stdout."""
    stdout_console.print(escape_control_characters(text), soft_wrap=True)


class _WarningHandler(logging.Handler):
    """Prints log records to stderr as warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(f"Warning: {record.getMessage()}")


@contextmanager
def redirect_messages_to_stderr() -> Iterator[None]:
    """Send warnings, and the output of libraries and actors, to stderr. Stdout is for results."""
    logger, handler = logging.getLogger("ray_dialog"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)


def print_json(result: Mapping[str, Any]) -> None:
    """Print the output of a command with `--json`."""
    print(json.dumps(result, indent=2))


def print_plan(plan: Mapping[str, Any]) -> None:
    """Print the plan of a dry run as YAML."""
    import yaml

    print(yaml.safe_dump(plan, sort_keys=False), end="")


def print_table(columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print named columns, with one row per key of the first column."""
    headers = (Column(escape_control_characters(name), justify="right") for name in columns)
    table = Table(Column(overflow="fold"), *headers)
    for key in next(iter(columns.values())):
        values = (column.get(key, "") for column in columns.values())
        cells = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
        table.add_row(escape_control_characters(key), *cells)
    stdout_console.print(table)


def print_corpus_summary(summary: Mapping[str, Any]) -> None:
    """Print the result of `inspect_data`."""
    print_line("{dialogs} dialogs, {turns} turns, {calls} calls".format(**summary))
    if summary["splits"]:
        print_table(summary["splits"])
    _print_counts("Tools", summary["tools"])
    _print_counts("Commonest keywords", summary["commonest_keywords"])
    if summary["rewards"]:
        _print_rewards(summary["rewards"])
    if tokens := summary.get("tokens"):
        print_line("With {model} and a window of {window} tokens:".format(**tokens))
        print_table(tokens["splits"])
        action = (
            "adds them to the vocabulary" if tokens["repaired"] else "refuses them in responses"
        )
        counts = {repr(character): count for character, count in tokens["lost_characters"].items()}
        _print_counts(f"Characters that its tokenizer loses (training {action})", counts)
        for example in tokens["examples"]:
            _print_example(example)
    _print_skip_counts(summary["skipped"])
    if (personal_data := summary["personal_data"]) and any(personal_data["values"].values()):
        action = "replaced" if personal_data["is_redacted"] else "that data.redact=true replaces"
        print_line(f"Personal data {action}:")
        print_table({name: personal_data[name] for name in ("values", "dialogs")})
    for column, counts in summary["crossing_id_columns"].items():
        print_line(
            f"{column}: {counts['crossing_values']} of {counts['values']} values are in more than "
            f"one split. data.split_by={column} keeps each in one."
        )
    if summary["split_warning"]:
        print_line(summary["split_warning"])
    for message in summary["bad_records"]:
        print_line(f"Bad record: {message}")
    if unlisted_count := summary["bad_record_count"] - len(summary["bad_records"]):
        print_line(f"{unlisted_count} more records are bad.")


def _print_rewards(rewards: Mapping[str, Any]) -> None:
    """Print the weight and the dialog counts of each range of rewards."""
    print_line(f"Dialogs by reward. Those with {rewards['threshold']:g} or less have failed:")
    columns = defaultdict[str, dict[str, float]](dict)
    for reward_bin in rewards["bins"]:
        bounds = dict.fromkeys([reward_bin["min_reward"], reward_bin["max_reward"]])
        label = "missing" if None in bounds else " to ".join(f"{bound:.10g}" for bound in bounds)
        for name, value in ({"weight": reward_bin["mean_weight"]} | reward_bin["dialogs"]).items():
            columns[name][label] = value
    print_table(columns)


def _print_example(example: Mapping[str, Any]) -> None:
    """Print a dialog's rows, with the loss mask in the margin of every line."""
    for row_number, segments in enumerate(example["rows"], 1):
        print_line(f"\n{example['dialog']} ({example['split']}), row {row_number}:")
        for segment in segments:
            label = "target " if segment["is_target"] else "context"
            for line in segment["text"].strip().split("\n"):
                print_line(f"{label} | {line}")


def print_conversion(summary: Mapping[str, Any]) -> None:
    """Print the result of `convert_data`."""
    counts = ", ".join(f"{count} {split}" for split, count in summary["splits"].items())
    print_line(f"Wrote {summary['dialogs']} dialogs ({counts}) to {summary['path']}.")
    _print_skip_counts(summary["skipped"])


def print_training_result(result: Mapping[str, Any], out: str) -> None:
    """Print the result of `train` for the run in `out`."""
    samples = Table("user", "gold", "model", title="Validation samples", show_lines=True)
    for sample in result["samples"]:
        texts = sample["user"], sample["gold"], sample["response"]
        samples.add_row(*map(escape_control_characters, texts))
    stdout_console.print(samples)
    columns = {
        "φ (validation)": result["phi_validation"],
        "main stage (validation)": result.get("best_stage") == "phi" and result["main_validation"],
        "validation": result["validation"],
        "test": result["test"],
    }
    print_table({name: metrics for name, metrics in columns.items() if metrics})
    test_details = result["test_details"]
    if "report" in test_details:
        _print_coverage(test_details)
        print_line(f"The test report is {test_details['report']} in {out}.")
    _print_skip_counts(result["skipped"])
    _print_truncations("training", result["cuts"]["train"])
    if result.get("recoveries"):
        print(f"The run recovered {result['recoveries']} time(s); recoveries.json lists them.")
    print_line(describe_best_model(result, out))
    print(f"weights_sha256 {result['weights_sha256']}")


def print_evaluation(result: Mapping[str, Any], run: str) -> None:
    """Print the result of `evaluate` for `run`."""
    if "intervals" in result:
        print_multiwoz_scores(result)
        print_line(f"Step {result['step']}. The report is {result['report']} in {run}.")
        return
    metrics = {key: value for key, value in result.items() if isinstance(value, float)}
    print_table({result["split"]: metrics})
    if tools := result["tools"]:
        metric_names = next(iter(tools.values()))
        print_table({key: {name: tools[name][key] for name in tools} for key in metric_names})
    model = "untuned {untuned_model}" if result["untuned_model"] else "step {step}"
    line = "{dialogs} dialogs, {turns} turns, " + model + ", protocol {protocol}"
    print_line(line.format(**result))
    print_line(f"Selection: {result['selection']}")
    if result["trained_dialogs"]:
        print_line(f"{result['trained_dialogs']} dialogs that the run trained on are left out.")
    _print_skip_counts(result["skipped"])
    _print_truncations("evaluation", result["cuts"])


def print_failures(failures: Mapping[str, Mapping[str, str]]) -> None:
    """Print each failed MultiWOZ dialog with its reason per domain."""
    for dialog_id, reasons in failures.items():
        details = "; ".join(f"{domain}: {reason}" for domain, reason in reasons.items())
        print_line(f"{dialog_id}: {details}")


def print_multiwoz_scores(scores: Mapping[str, Any]) -> None:
    """Print a report of the standard MultiWOZ evaluation."""
    from ray_dialog.tasks import get_metric_set  # too slow for `--help`

    table = Table("", Column("score", justify="right"), "95% interval")
    for name, (low, high) in scores["intervals"].items():
        table.add_row(name, f"{scores[name]:.2f}", f"{low:.1f} to {high:.1f}")
    if scores["joint_state_accuracy"] is not None:
        table.add_row("joint_state_accuracy", f"{scores['joint_state_accuracy']:.2f}")
    for name in get_metric_set("multiwoz").guard_names:
        table.add_row(name, f"{scores[name]:.2f}")
    stdout_console.print(table)
    if scores["domains"]:
        print_table(scores["domains"])
    print_table({"richness": scores["richness"]})
    _print_coverage(scores)


def _print_coverage(scores: Mapping[str, Any]) -> None:
    """Print what a MultiWOZ report covers, and where it departs from the standard evaluation."""
    protocol = f", protocol {scores['protocol']}" if "protocol" in scores else ""
    print_line(
        f"Scored {scores['dialogs']} {scores['split']} dialogs{protocol}; "
        f"{scores['missing_dialogs']} are missing."
    )
    if scores["short_dialogs"]:
        dialog_ids = ", ".join(scores["short_dialogs"][:10])
        print_line(f"{scores['missing_turns']} turn(s) are missing, from {dialog_ids}.")
    if scores["states"] == "gold":
        print_line("The predictions have no states, so Inform and Success use the gold ones.")
    if scores["references"] == "own":
        print_line(
            "The data directory has no 2.2 references for this split, so BLEU uses references "
            "that ray-dialog delexicalized."
        )
    if unknown := scores["unknown_placeholders"]:
        counts = ", ".join(f"[{name}] ×{count}" for name, count in unknown.items())
        print_line(f"Unknown placeholders, which are ignored: {counts}.")


def _print_skip_counts(skip_counts: Mapping[str, Mapping[str, int]]) -> None:
    for split, reasons in skip_counts.items():
        for reason, count in reasons.items():
            print_line(f"Skipped in {split}, {reason}: {count}")


def _print_truncations(activity: str, counts: Mapping[str, int]) -> None:
    from ray_dialog.encoding.rows import describe_truncations  # imports NumPy

    if description := describe_truncations(counts):
        print_line(f"In {activity}, model.window truncated {description}.")


def _print_counts(title: str, counts: Mapping[str, int]) -> None:
    if counts:
        items = ", ".join(f"{name:.60} ×{count}" for name, count in counts.items())
        print_line(f"{title}: {items}")
