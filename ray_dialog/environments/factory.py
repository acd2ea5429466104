"""Construction of the environment that a task or `environment.name` specifies."""

from copy import copy
from functools import partial
from typing import Any, Self

from ray_dialog.config import Settings
from ray_dialog.config.endpoint_urls import is_endpoint_url
from ray_dialog.config.environment_schema import SIMULATOR_KEYS
from ray_dialog.config.schema import flatten_keys
from ray_dialog.endpoints.replies import ReplyLog, get_reply_log
from ray_dialog.environments.base import Environment
from ray_dialog.environments.database import DatabaseEnvironment
from ray_dialog.environments.hosts import EnvironmentHost, ThreadHost
from ray_dialog.environments.replay import ReplayEnvironment
from ray_dialog.environments.scripted import ScriptedEnvironment
from ray_dialog.environments.simulator import SimulatedUser, SimulatorEnvironment
from ray_dialog.errors import UserError
from ray_dialog.plugins import import_object
from ray_dialog.tasks.base import StateTrackingTask, Task

ENVIRONMENT_KEY = "environment.name"
_ENVIRONMENTS = {"replay": ReplayEnvironment, "simulator": SimulatorEnvironment}


def create_scripted_environment(task: Task, first_turn: int = 0) -> Environment:
    """Return an environment that keeps the logged turns, from index `first_turn` of its dialog."""
    if isinstance(task, StateTrackingTask):
        return DatabaseEnvironment(task, first_turn)
    return ScriptedEnvironment(first_turn)


class EnvironmentFactory:
    """Imports `environment.name` on the driver, and is then pickled to the samplers."""

    def __init__(
        self, name: str, settings: Settings, task: Task, simulated_user: SimulatedUser | None = None
    ) -> None:
        self._settings, self._task, self.simulated_user = settings.environment, task, simulated_user
        self._class = _ENVIRONMENTS.get(name) or import_object(ENVIRONMENT_KEY, name)
        if not (isinstance(self._class, type) and issubclass(self._class, ReplayEnvironment)):
            raise UserError(
                f"{ENVIRONMENT_KEY}: {name} must be a subclass of ray_dialog.ReplayEnvironment."
            )
        if issubclass(self._class, SimulatorEnvironment) != (simulated_user is not None):
            raise UserError(
                f"{ENVIRONMENT_KEY}={name}: if environment.simulator is set, it must be a subclass "
                "of ray_dialog.SimulatorEnvironment, and such a subclass needs that setting."
            )

    def drop_simulated_user(self) -> Self:
        """Return a copy for a worker that runs no episode."""
        factory = copy(self)
        factory.simulated_user = None
        return factory

    @property
    def metric_definition(self) -> dict[str, Any]:
        """The settings that the metrics of episodes depend on, by dotted key."""
        excluded = {"timeout", "retries"}
        if (simulator := self._settings.simulator) is None:
            excluded |= SIMULATOR_KEYS
        elif is_endpoint_url(simulator):
            excluded.add("simulator")  # an endpoint may move
        values = self._settings.model_dump(exclude=excluded)
        return flatten_keys(values, "environment.")

    @property
    def scores_logged_calls(self) -> bool:
        """Whether the outcome is replay's, to which each call contributes separately."""
        return self._class.get_outcome is ReplayEnvironment.get_outcome

    def create_environment(self, log: ReplyLog | None = None) -> Environment:
        """Return a new environment, whose simulated user's replies go to `log`."""
        environment = self._class(self._task, self._settings)
        if self.simulated_user and isinstance(environment, SimulatorEnvironment):
            environment.connect_user(self.simulated_user, log or ReplyLog())
        return environment

    def create_host(self) -> EnvironmentHost:
        """Return a host for one episode. Only an environment that may block gets a thread."""
        if self._class is ReplayEnvironment:
            return EnvironmentHost(self.create_environment())
        settings = self._settings
        if user := self.simulated_user:
            timeout = settings.timeout + user.max_wait_seconds
            settings = settings.model_copy(update={"timeout": timeout})
        return ThreadHost(partial(self.create_environment, get_reply_log()), settings)
