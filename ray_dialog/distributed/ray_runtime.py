"""Ray start-up: join an existing cluster, or run a private one that contacts no other host."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil

from ray_dialog.errors import RunError, UserError
from ray_dialog.patching import override_attribute, override_environment
from ray_dialog.plugins import get_local_modules

# Ray caches the first token that a process uses, so all of its private clusters share one.
_AUTH_TOKEN = secrets.token_hex(32)
_CONNECTION_LOCK = threading.RLock()
_JOBS_HINT = (
    "Run the command on a node of the cluster, or submit it with `ray job submit --address "
    "http://HOST:8265 -- ray-dialog ... cluster.address=auto`."
)


@contextmanager
def connect_ray(address: str | None, cpu_count: int | None) -> Iterator[None]:
    """Join the cluster at `address`, or else run a private one with `cpu_count` logical CPUs.

    None means one CPU per core. If the calling program has already connected to Ray, that
    connection is used and stays open. Threads take turns, since a process has one connection.
    """
    with _CONNECTION_LOCK, ExitStack() as stack:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            connection = _join_cluster(address) if address else _run_private_cluster(cpu_count)
            stack.enter_context(connection)
        elif sys.modules["ray"].util.client.ray.is_connected():
            raise UserError(f"This process uses Ray Client, which is not supported. {_JOBS_HINT}")
        stack.enter_context(pickle_local_modules_by_value())
        yield


@contextmanager
def pickle_local_modules_by_value() -> Iterator[None]:
    """Serialize the code of custom tasks, algorithms and rewards, for nodes that lack its files.

    This applies to the modules that `import_object` has loaded so far.
    """
    from ray import cloudpickle

    with ExitStack() as stack:
        for module in get_local_modules():
            if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@contextmanager
def isolate_ray() -> Iterator[None]:
    """Make a head node that starts in this context listen on loopback only, and contact no host.

    By default it listens on the LAN, and its API server queries cloud metadata addresses for the
    provider's name, even with the dashboard and usage statistics off.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,  # or Ray would write one to the home directory
        # At Ray's default of 15, other programs starve the actors, which then count as hung.
        "RAY_worker_niceness": "0",
    }
    with (
        _restore_environment(),
        override_environment(variables),
        # Ray read these two from the environment when it was imported.
        override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        override_attribute(Node, "start_api_server", lambda *_args, **_kwargs: None),
    ):
        yield


@contextmanager
def _restore_environment() -> Iterator[None]:
    """On exit, undo all changes to the environment, including those that Ray makes."""
    previous = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


@contextmanager
def _run_private_cluster(cpu_count: int | None) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        stack.enter_context(isolate_ray())
        # Not under TMPDIR: this holds Ray's sockets, whose paths are limited to 107 bytes.
        temporary_directory = stack.enter_context(
            TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        )
        stack.enter_context(_use_separate_process_group(temporary_directory))
        stack.callback(_stop_private_cluster, temporary_directory)
        received_signals: list[int] = []
        try:
            # Ray forks, and Python discards a KeyboardInterrupt that is raised in a fork hook.
            with _capture_sigint(received_signals):
                ray.init(
                    "local",
                    num_cpus=cpu_count,  # only for scheduling: workers set their thread counts
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=temporary_directory,
                )
        except Exception as error:  # Ray raises the base class on an overloaded machine
            raise RunError(f"The private Ray did not start: {error}") from None
        finally:
            if received_signals:
                signal.raise_signal(signal.SIGINT)
        yield


@contextmanager
def _use_separate_process_group(temporary_directory: str) -> Iterator[None]:
    """Start Ray's processes in a new group, so that the driver's signals don't reach them.

    The learner then stays alive for a last checkpoint. The group's leader cleans up when its stdin
    closes, which also happens if the driver gets SIGKILL.
    """
    from ray._private import services

    command = ["sh", "-c", 'read _; rm -rf -- "$0"; kill -KILL 0', temporary_directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        start_process = partial(services.ConsolePopen, process_group=leader.pid)
        with override_attribute(services, "ConsolePopen", start_process):
            yield


def _stop_private_cluster(temporary_directory: str) -> None:
    """Kill every process of the cluster, even if its start-up was interrupted."""
    import ray

    with _capture_sigint([]):
        processes = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if temporary_directory in " ".join(child.cmdline()):
                    processes += [child, *child.children(recursive=True)]
        ray.shutdown()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


@contextmanager
def _capture_sigint(received_signals: list[int]) -> Iterator[None]:
    """Append each SIGINT to `received_signals`, instead of raising KeyboardInterrupt."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(
                signal.SIGINT, lambda number, _: received_signals.append(number)
            )
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    import ray
    from ray.exceptions import AuthenticationError

    try:
        if address != "auto":
            _check_address(address)
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, AuthenticationError) as error:
        raise UserError(f"cluster.address: can't join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Raise OSError or ValueError where `ray.init` would retry for minutes, or abort."""
    if "://" in address:
        raise ValueError(
            f"expected host:port or auto. Ray Client (ray://) is not supported. {_JOBS_HINT}"
        )
    url = urlsplit(f"//{address}")
    if not (url.hostname and url.port):
        raise ValueError("expected host:port, or auto")
    socket.create_connection((url.hostname, url.port), timeout=10).close()
    if not _has_local_raylet(url.port):
        raise ValueError(f"no node of that cluster runs on this machine. {_JOBS_HINT}")


def _has_local_raylet(gcs_port: int) -> bool:
    """Return whether this process can reach the socket of a raylet whose head has `gcs_port`."""
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(argument.partition("=")[::2] for argument in process.info["cmdline"] or ())
        is_member = flags.get("--gcs-address", "").endswith(f":{gcs_port}")
        if is_member and Path(flags.get("--raylet_socket_name", "")).is_socket():
            return True
    return False
