"""An environment that repeats the logged user turns and results, whatever the policy responds."""

from dataclasses import replace

from ray_dialog.dialogs import Dialog, Turn
from ray_dialog.environments.base import Action, Environment, Observation


class ScriptedEnvironment(Environment):
    """Turns before index `first_turn` keep their logged responses, as history."""

    _logged_dialog: Dialog
    _turns: list[Turn]

    def __init__(self, first_turn: int = 0) -> None:
        self._first_turn = first_turn

    def reset(self, dialog: Dialog, seed: int = 0) -> Observation:
        """Start at `first_turn`. From there on, `dialog` must hold only what the policy may see."""
        self._logged_dialog, self._turns = dialog, list(dialog.turns[: self._first_turn])
        return self._start_next_turn()

    def step(self, action: Action) -> Observation:
        """Record the response, and return the next logged turn."""
        if action.kind != "response":
            raise ValueError(f"Expected an action of kind 'response', got {action.kind!r}.")
        self._turns[-1] = replace(self._turns[-1], response=action.text)
        return self._start_next_turn()

    def get_outcome(self) -> float:
        """Return the logged dialog's reward, which no response changes."""
        return self._logged_dialog.reward

    def _start_next_turn(self) -> Observation:
        if len(self._turns) == len(self._logged_dialog.turns):
            return self._build_observation(done=True)
        self._turns.append(self._logged_dialog.turns[len(self._turns)])
        return self._build_observation()

    def _build_observation(self, done: bool = False) -> Observation:
        return Observation(replace(self._logged_dialog, turns=tuple(self._turns)), done)
