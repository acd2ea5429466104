"""The `ray-dialog serve` subcommand."""

from typing import Annotated

import typer

from ray_dialog.cli.common import exit_on_error
from ray_dialog.serving.limits import ServerLimits
from ray_dialog.workers.allocator import configure_local_memory

_DEFAULTS = ServerLimits()


def serve_model(
    run: Annotated[str, typer.Argument(help="A run, a search or a model directory.")],
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs RAY_DIALOG_API_KEY to be set.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    max_batch_size: Annotated[
        int, typer.Option(min=1, help="Requests that are generated together.")
    ] = _DEFAULTS.batch_size,
    max_queue_length: Annotated[
        int, typer.Option(min=0, help="Requests that are accepted beyond one batch.")
    ] = _DEFAULTS.queue_length,
    max_request_bytes: Annotated[
        int, typer.Option(min=1, help="The size of a request's body.")
    ] = _DEFAULTS.request_bytes,
    max_messages: Annotated[
        int, typer.Option(min=1, help="Messages in a request.")
    ] = _DEFAULTS.messages,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="Generated tokens in a response.")
    ] = _DEFAULTS.tokens,
) -> None:
    """Serve a run's best model with OpenAI's chat completions API."""
    from ray_dialog.serving.server import run_server

    limits = ServerLimits(
        max_batch_size, max_queue_length, max_request_bytes, max_messages, max_tokens
    )
    with exit_on_error(), configure_local_memory():
        run_server(run, host, port, limits)
