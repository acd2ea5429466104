"""Hosts run the calls of one episode's environment: inline, or on a thread under a timeout."""

import math
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from numbers import Real
from queue import SimpleQueue
from threading import Thread
from time import monotonic, sleep

from ray_dialog.config import EnvironmentSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.environments.base import Action, Environment, Observation
from ray_dialog.environments.tools import TRANSIENT_ERRORS
from ray_dialog.errors import RunError, UserError

_FIRST_BACKOFF_SECONDS = 0.5

_Operation = Callable[[Environment], Observation]


class EnvironmentHost:
    """Each `start_*` call is followed by `wait_for_observation`, so that episodes can overlap.

    The dialog of the last observation has the episode's outcome as its `reward`.
    """

    _observation: Observation

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def start_reset(self, dialog: Dialog, seed: int) -> None:
        """Start an episode based on `dialog`."""
        self._start_operation(lambda environment: environment.reset(dialog, seed))

    def start_step(self, action: Action) -> None:
        """Start applying `action`."""
        self._start_operation(lambda environment: environment.step(action))

    def wait_for_observation(self) -> Observation:
        """Return the result of the last operation."""
        return self._observation

    def close(self) -> None:
        """Release the environment."""

    def _start_operation(self, operation: _Operation) -> None:
        self._observation = _run_operation(operation, self._environment)


class ThreadHost(EnvironmentHost):
    """Creates and uses the environment on one thread, which objects such as SQLite's require.

    After a timeout or a transient error, a new environment repeats the episode's operations.
    """

    def __init__(
        self, create_environment: Callable[[], Environment], settings: EnvironmentSettings
    ) -> None:
        self._create_environment, self._settings = create_environment, settings
        self._operations: list[_Operation] = []
        self._observations: list[Observation] = []
        self._start_thread()

    def start_reset(self, dialog: Dialog, seed: int) -> None:
        self._dialog_id = dialog.id
        super().start_reset(dialog, seed)

    def wait_for_observation(self) -> Observation:
        """Raises RunError if `environment.retries` new environments fail too."""
        attempt = 0
        while len(self._observations) < len(self._operations):
            try:
                if attempt:
                    self._repeat_operations()
                self._observations.append(self._wait_for_result())
            except TRANSIENT_ERRORS as error:
                attempt += 1
                if attempt > self._settings.retries:
                    raise RunError(
                        f"environment.name={self._settings.name} failed {attempt} time(s) in "
                        f"dialog {self._dialog_id}: {error!r}. See environment.retries."
                    ) from error
                sleep(_FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1))
        return self._observations[-1]

    def close(self) -> None:
        """End the thread after its current operation."""
        self._queue.put(None)

    def _start_operation(self, operation: _Operation) -> None:
        self._operations.append(operation)
        self._submit_operation(operation)

    def _start_thread(self) -> None:
        self._queue = SimpleQueue[tuple[_Operation, Future[Observation]] | None]()
        # The interpreter would wait at exit for an executor's thread, even if it never returns.
        target = partial(_serve_operations, self._queue, self._create_environment)
        Thread(target=target, name="environment", daemon=True).start()

    def _submit_operation(self, operation: _Operation) -> None:
        self._future, self._deadline = Future[Observation](), monotonic() + self._settings.timeout
        self._queue.put((operation, self._future))

    def _wait_for_result(self) -> Observation:
        if not wait([self._future], max(0, self._deadline - monotonic())).done:
            raise TimeoutError(f"no result within environment.timeout={self._settings.timeout:g}")
        try:
            return self._future.result()
        except (UserError, RunError, *TRANSIENT_ERRORS):
            raise
        except BaseException as error:  # The user's code may raise anything.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RunError(
                f"environment.name={self._settings.name} raised {error!r} in dialog "
                f"{self._dialog_id}, at line {frame.lineno} of {frame.filename}."
            ) from error

    def _repeat_operations(self) -> None:
        self.close()
        self._start_thread()
        for operation, expected in zip(self._operations, self._observations, strict=False):
            self._submit_operation(operation)
            if self._wait_for_result() != expected:
                raise UserError(
                    f"environment.name={self._settings.name} gave other results when dialog "
                    f"{self._dialog_id} was retried. They may depend only on the dialog, the seed "
                    "and the responses."
                )
        self._submit_operation(self._operations[-1])


def _serve_operations(
    queue: "SimpleQueue[tuple[_Operation, Future[Observation]] | None]",
    create_environment: Callable[[], Environment],
) -> None:
    environment = None
    for operation, future in iter(queue.get, None):
        try:
            environment = environment or create_environment()
            future.set_result(_run_operation(operation, environment))
        except BaseException as error:  # `sys.exit` in the user's code would end only this thread
            future.set_exception(error)


def _run_operation(operation: _Operation, environment: Environment) -> Observation:
    name, observation = type(environment).__name__, operation(environment)
    if not isinstance(observation, Observation):
        raise UserError(f"{name}.reset and {name}.step must return the result of super()'s method.")
    if not observation.done:
        return observation
    outcome = environment.get_outcome()
    if not (isinstance(outcome, Real) and math.isfinite(outcome)):
        raise UserError(
            f"{name}.get_outcome returned {outcome!r:.60} in dialog {observation.dialog.id}; "
            "expected a finite number or a boolean."
        )
    return observation._replace(dialog=replace(observation.dialog, reward=float(outcome)))
