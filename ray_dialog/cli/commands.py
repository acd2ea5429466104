"""The `ray-dialog` command. Each subcommand imports its dependencies, to keep `--help` fast."""

import atexit
import gc
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

import ray_dialog
from ray_dialog.cli import output
from ray_dialog.cli.chat import run_chat
from ray_dialog.cli.common import (
    DryRunOption,
    JsonOption,
    OverridesArgument,
    TrustOption,
    exit_on_error,
)
from ray_dialog.cli.data_commands import data_app
from ray_dialog.cli.export_command import export_model
from ray_dialog.cli.serve_command import serve_model
from ray_dialog.dialogs import Split
from ray_dialog.workers.allocator import claim_process

# Avoid repeated garbage collections while large libraries are imported, and the last one at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

app = typer.Typer(
    help="Offline reinforcement learning for task-oriented dialog, on Ray.",
    no_args_is_help=True,
    rich_markup_mode=None,  # rich's formatting takes a quarter of the time of --help
    pretty_exceptions_enable=False,
)
app.add_typer(data_app, name="data")


def _list_bundled_files(directory_name: str) -> list[str]:
    """List the package's presets or searches without importing `config`, which is slow."""
    directory = Path(ray_dialog.__file__).with_name(directory_name)
    return [path.stem for path in sorted(directory.glob("*.yaml"))]


PRESET_NAMES = _list_bundled_files("presets")
SEARCH_NAMES = _list_bundled_files("searches")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"ray-dialog {version('ray-dialog')}")
        raise typer.Exit


@app.callback()
def _configure_process(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    claim_process()
    if isinstance(sys.stdout, TextIOWrapper):  # dialog text may not fit stdout's encoding
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command("train")
def train_policy(
    source: Annotated[
        str,
        typer.Argument(
            metavar="PRESET|FILE.yaml",
            help=f"Presets: {', '.join(PRESET_NAMES)}.",
            autocompletion=lambda: PRESET_NAMES,
        ),
    ],
    out: Annotated[str, typer.Option(metavar="RUN", help="The run directory, or an fsspec URL.")],
    overrides: OverridesArgument = None,
    dry_run: DryRunOption = False,
) -> None:
    """Train a policy. Repeat the command to resume."""
    from ray_dialog.config import load_settings

    with exit_on_error():
        settings = load_settings(source, overrides or ())

        # Imported after validation, so that an invalid setting is reported quickly.
        from ray_dialog.cli.progress import TrainingProgressBar
        from ray_dialog.training.api import train_from_settings

        with TrainingProgressBar(settings.data.task) as progress_bar:
            result = train_from_settings(
                settings, overrides or (), out=out, dry_run=dry_run, callback=progress_bar
            )
    if dry_run:
        output.print_plan(result)
    else:
        output.print_training_result(result, out)


@app.command("tune")
def tune_settings(
    file: Annotated[
        str,
        typer.Argument(
            metavar="NAME|FILE.yaml",
            help=f"Bundled searches: {', '.join(SEARCH_NAMES)}.",
            autocompletion=lambda: SEARCH_NAMES,
        ),
    ],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The search directory, or an fsspec URL.")
    ],
    overrides: OverridesArgument = None,
    dry_run: DryRunOption = False,
) -> None:
    """Search settings with Ray Tune. Repeat the command to resume."""
    from ray_dialog.cli.search_output import LiveRankingTable, print_search_result

    with exit_on_error(), LiveRankingTable() as table:
        result = ray_dialog.tune(file, overrides or (), out=out, dry_run=dry_run, callback=table)
    if dry_run:
        output.print_plan(result)
    else:
        print_search_result(result, out)


@app.command("compare")
def compare_runs(
    runs: Annotated[
        list[str], typer.Argument(help="Runs. Those that differ only in seed are grouped.")
    ],
    split: Annotated[Split, typer.Option(help="The split to compare on.")] = "validation",
    as_json: JsonOption = False,
    trust: TrustOption = False,
) -> None:
    """Compare runs with the first, with 95% confidence intervals."""
    from ray_dialog.cli.search_output import print_comparison

    with exit_on_error():
        result = ray_dialog.compare(runs, split=split, trust=trust)
    if as_json:
        output.print_json(result)
    else:
        print_comparison(result)


@app.command("report")
def write_report(
    source: Annotated[str, typer.Argument(metavar="RUN|DIR", help="A run or a search.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Default: report.html in RUN or DIR.")
    ] = None,
    trust: TrustOption = False,
) -> None:
    """Write a self-contained HTML report of a run or a search."""
    with exit_on_error():
        path = ray_dialog.report(source, out, trust=trust)
    output.print_line(path)


@app.command("evaluate")
def evaluate_run(
    run: Annotated[
        str, typer.Argument(help="A run directory; or a preset or YAML file, for an untuned model.")
    ],
    overrides: OverridesArgument = None,
    split: Annotated[Split, typer.Option(help="The split to score.")] = "validation",
    as_json: JsonOption = False,
    trust: TrustOption = False,
) -> None:
    """Score a run's best model, or with model.name=NAME an untuned model as a baseline."""
    with exit_on_error():
        result = ray_dialog.evaluate(run, overrides or (), split=split, trust=trust)
    if as_json:
        output.print_json(result)
    else:
        output.print_evaluation(result, run)


@app.command("chat")
def chat_with_model(
    run: Annotated[str, typer.Argument(help="A run, a search or a model directory.")],
    system: Annotated[str, typer.Option(metavar="TEXT", help="The system prompt.")] = "",
) -> None:
    """Chat with a run's best model. You type the tool results. Ctrl-D exits."""
    with exit_on_error():
        agent = ray_dialog.load(run)
    run_chat(agent, system)


app.command("serve")(serve_model)
app.command("export")(export_model)


@app.command("score")
def score_predictions(
    predictions: Annotated[str, typer.Argument(help="A JSON file in the standard format.")],
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="The data directory. Default: the download.")
    ] = None,
    split: Annotated[Split, typer.Option(help="The split that was predicted.")] = "test",
    failures: Annotated[
        bool, typer.Option("--failures", help="List each failed dialog, with the reason.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Score any system's MultiWOZ predictions: Inform, Success, BLEU and Combined."""
    with exit_on_error():
        result = ray_dialog.score(predictions, data, split)
    if as_json:
        output.print_json(result)
        return
    if failures:
        output.print_failures(result["failures"])
    output.print_multiwoz_scores(result)
