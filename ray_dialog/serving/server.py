"""Run the HTTP server: its socket, its log and its shutdown."""

import gc
import logging
import os
import socket
import traceback
from typing import Any

import uvicorn

from ray_dialog.config.endpoint_urls import is_loopback
from ray_dialog.errors import UserError
from ray_dialog.serving.access import API_KEY_VARIABLE
from ray_dialog.serving.api import load
from ray_dialog.serving.limits import ServerLimits
from ray_dialog.storage.paths import resolve_path

_SHUTDOWN_SECONDS = 25
"""Below the 30 s after which Kubernetes kills a process."""
_GC_THRESHOLD = 700
"""CPython's default."""

_logger = logging.getLogger(__name__)


class _RedactingFormatter(logging.Formatter):
    """Formats a traceback without the exception's message, which may quote a request."""

    def formatException(self, exc_info: Any) -> str:
        exception_type, _, frames = exc_info
        return "".join(traceback.format_tb(frames)) + exception_type.__name__


_LOG_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"redacting": {"()": _RedactingFormatter, "fmt": "%(asctime)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "redacting"}},
    "loggers": {
        name: {"handlers": ["stderr"], "level": "INFO", "propagate": False}
        for name in ("uvicorn", "asyncio", "ray_dialog.serving")
    },
}


def run_server(run: str, host: str, port: int, limits: ServerLimits) -> None:
    """Serve the model of `run` until SIGINT or SIGTERM, then finish the accepted requests."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    with open_socket(host, port, has_api_key=bool(api_key)) as listener:
        agent, model_name = load(run), resolve_path(run).name

        from ray_dialog.serving.app import create_app  # imports torch

        config = uvicorn.Config(
            create_app(agent, model_name, limits, api_key),
            log_config=_LOG_CONFIG,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        # Each closed connection leaves reference cycles, which the command line's high threshold
        # would keep for thousands of requests. Collections skip the frozen libraries and model.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        url_host = f"[{host}]" if ":" in host else host
        _logger.info("Serving %s at http://%s:%d/v1", run, url_host, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def open_socket(host: str, port: int, has_api_key: bool) -> socket.socket:
    """Listen on `host` and `port`. This precedes the model's loading, so that errors are quick."""
    if not (has_api_key or is_loopback(host)):
        raise UserError(
            f"--host {host} is not a loopback address, so it needs an API key. Set the "
            f"environment variable {API_KEY_VARIABLE}."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Can't listen on --host {host} --port {port}: {error.strerror}.") from None
