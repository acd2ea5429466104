"""The `ray-dialog export` command."""

from typing import Annotated

import typer

import ray_dialog
from ray_dialog.cli import output
from ray_dialog.cli.common import JsonOption, exit_on_error


def export_model(
    run: Annotated[str, typer.Argument(help="A run, a search or a model directory.")],
    out: Annotated[str, typer.Option(metavar="DIRECTORY", help="A new or empty directory.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter, in peft's format.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a decoder-only model as a Hugging Face directory, for other programs."""
    with exit_on_error():
        summary = ray_dialog.export(run, out=out, adapter=adapter)
    if as_json:
        output.print_json(summary)
    else:
        print(summary["path"])
