"""Logged user turns, and a database that answers the policy's dialog states."""

from dataclasses import replace
from typing import Any

from ray_dialog.dialogs import Belief, Dialog, Turn
from ray_dialog.environments.base import Action, Observation
from ray_dialog.environments.scripted import ScriptedEnvironment
from ray_dialog.tasks.base import StateTrackingTask


class DatabaseEnvironment(ScriptedEnvironment):
    """A turn takes a `state` action, unless its belief is given, and then a `response` action."""

    def __init__(self, task: StateTrackingTask, first_turn: int = 0) -> None:
        super().__init__(first_turn)
        self._task = task

    def reset(self, dialog: Dialog, seed: int = 0) -> Observation:
        """Start at `first_turn`, after the logged states."""
        self._history: Any = None
        for turn in dialog.turns[: self._first_turn]:
            self._record_state(turn)
        return super().reset(dialog)

    def step(self, action: Action) -> Observation:
        """For a `state` action, store the state and its database matches as the turn's belief."""
        if action.kind != "state":
            self._record_state(self._turns[-1])
            return super().step(action)
        matches = self._task.query_database(self._task.append_state(self._history, action.text))
        self._turns[-1] = replace(self._turns[-1], belief=Belief(action.text, matches))
        return self._build_observation()

    def _record_state(self, turn: Turn) -> None:
        if turn.belief:
            self._history = self._task.append_state(self._history, turn.belief.state)
