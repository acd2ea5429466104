"""Load a run's environment on the driver, with any simulated user."""

from ray_dialog.config import Settings
from ray_dialog.config.endpoint_urls import is_endpoint_url
from ray_dialog.environments.factory import EnvironmentFactory
from ray_dialog.environments.simulator import SimulatedUser
from ray_dialog.tasks.base import Task


def load_environment_factory(settings: Settings, task: Task) -> EnvironmentFactory | None:
    """Return the factory for `environment.name`, or None if that is unset. Raises UserError."""
    if (name := settings.environment.name) is None:
        return None
    return EnvironmentFactory(name, settings, task, _load_simulated_user(settings))


def _load_simulated_user(settings: Settings) -> SimulatedUser | None:
    if (name := settings.environment.simulator) is None:
        return None
    # Both modules are slow to import.
    if is_endpoint_url(name):
        from ray_dialog.environments.endpoint_user import EndpointUser

        return EndpointUser(name, settings)
    from ray_dialog.rollouts.local_user import LocalUser

    return LocalUser(name, settings)
