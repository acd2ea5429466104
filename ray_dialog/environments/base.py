"""The interface between the runner and an environment. Environments hold text, never tensors."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from ray_dialog.dialogs import Dialog

ActionKind = Literal["state", "response"]
SEED_LIMIT = 2**31
"""The exclusive upper bound of the seed that `Environment.reset` receives."""


class Action(NamedTuple):
    """Generated text: a dialog state to look up, or the response that ends the current turn."""

    kind: ActionKind
    text: str


class Observation(NamedTuple):
    """The episode so far. Unless it is `done`, its last turn awaits a response.

    Any `response` text that this turn already has is a prefix for the policy to continue.
    """

    dialog: Dialog
    done: bool = False


class Environment(ABC):
    """One episode at a time."""

    @abstractmethod
    def reset(self, dialog: Dialog, seed: int = 0) -> Observation:
        """Start an episode based on the logged `dialog`, with `seed` as the only randomness."""

    @abstractmethod
    def step(self, action: Action) -> Observation:
        """Apply the policy's `action` to the current turn."""

    @abstractmethod
    def get_outcome(self) -> float:
        """Return the reward of the episode, which has ended. 1 is a success, and 0 a failure."""
