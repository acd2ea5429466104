"""The `environment` section of the settings schema. Field docstrings become docs/settings.md."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ray_dialog.config.endpoint_urls import ModelOrUrl, is_endpoint_url
from ray_dialog.config.section import Section
from ray_dialog.config.values import (
    Count,
    EnvironmentName,
    NonEmptyString,
    NonNegativeFloat,
    PositiveFloat,
)

SIMULATOR_KEYS = {"simulator", "simulator_model", "simulator_temperature", "max_simulated_turns"}


class EnvironmentSettings(Section):
    """The user and the tools of whole episodes, in training and in evaluation."""

    name: EnvironmentName | None = None
    """`replay`, `simulator` or a custom `module:Class`; see [Environments](environments.md). With
    one, validation also reports `dialog_success`. Unset: `replay` if the algorithm or
    `train.select_by` needs an environment. MultiWOZ has its own."""
    max_call_turns: Count = 4
    """Consecutive responses with calls after which the user continues. It is raised for a dialog
    whose log needs more."""
    timeout: PositiveFloat = 120.0
    """Seconds that a custom environment may take to answer one response."""
    retries: Annotated[int, Field(ge=0)] = 2
    """Times that a new environment repeats an episode after a timeout or a connection error."""
    simulator: ModelOrUrl | None = None
    """The simulated user: a chat model's Hub name or directory, or the base URL of an
    OpenAI-compatible endpoint."""
    simulator_model: NonEmptyString | None = None
    """The `model` of the requests to a simulator's endpoint."""
    simulator_temperature: NonNegativeFloat = 1.0
    """The simulated user's sampling temperature."""
    max_simulated_turns: Count | None = None
    """Simulated user turns after which an episode ends. Unset: twice the logged user's turns."""

    @model_validator(mode="after")
    def _check_simulator(self) -> Self:
        if self.name == "simulator" and not self.simulator:
            raise ValueError("environment.name=simulator needs environment.simulator")
        if self.simulator and self.name in (None, "replay"):
            raise ValueError("set environment.name=simulator, or environment.simulator=null")
        if is_endpoint_url(self.simulator) and not self.simulator_model:
            raise ValueError(
                "environment.simulator is a URL, so environment.simulator_model must be set"
            )
        return self
