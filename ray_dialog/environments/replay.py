"""An environment with a logged dialog's user turns and tool results. Subclasses replace either."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_dialog.config import EnvironmentSettings
from ray_dialog.dialogs import Call, Dialog, ToolResult, Turn, iter_turn_positions
from ray_dialog.environments.base import Action, Environment, Observation
from ray_dialog.environments.tools import NO_MATCH_RESULT, CallLog, Tool, call_function
from ray_dialog.tasks.base import Task
from ray_dialog.tasks.call_outcome import compute_call_outcome


class ReplayEnvironment(Environment):
    """Calls get their results, and a response without calls gets the user's next turn.

    A policy that repeats the logged responses reproduces the logged dialog. A subclass may override
    `reset`, `get_tools`, `get_user_turn` and `get_outcome`.
    """

    logged_dialog: Dialog
    turns: list[Turn]
    """The episode so far. Logged turns before the first target are context only."""

    def __init__(self, task: Task, settings: EnvironmentSettings) -> None:
        self.task, self.settings = task, settings

    def reset(self, dialog: Dialog, seed: int = 0) -> Observation:
        """Start at the first target turn of `dialog`. Any randomness must come from `seed`."""
        logged = dialog.turns
        start = next((i for i, turn in enumerate(logged) if turn.is_target), len(logged))
        self.logged_dialog, self.turns = dialog, list(logged[:start])
        self._call_log = CallLog(logged, self.task)
        for turn in self.turns:
            for call in self.task.parse_response(turn.response)[1]:
                self._call_log.pop_results(call)
        offsets = [offset for _, offset in iter_turn_positions(logged)]
        self._user_turn_indices = deque(i for i in range(start + 1, len(logged)) if not offsets[i])
        self._max_call_turns = max(self.settings.max_call_turns, max(offsets, default=0) + 2)
        self._call_turn_count = 0
        return self._start_turn(logged[start] if start < len(logged) else None)

    def step(self, action: Action) -> Observation:
        """Record the response, and return the results of its calls or the user's next turn."""
        text = action.text
        self.turns[-1] = replace(self.turns[-1], response=text, calls=self.task.parse_calls(text))
        self._has_reached_user_turn = False
        calls = self.task.parse_response(text)[1]
        results = tuple(self._iter_results(calls))
        self._call_turn_count += 1
        is_at_limit = self._call_turn_count >= self._max_call_turns
        if calls and not (self._has_reached_user_turn or is_at_limit):
            return self._start_turn(Turn(results, "", ""))
        self._call_turn_count, turn = 0, self.get_user_turn()
        if isinstance(turn, str):
            turn = Turn((), self.task.normalize_user_text(turn), "")
        return self._start_turn(turn and replace(turn, results=results + turn.results))

    def get_tools(self) -> Sequence[Tool]:
        """Return the functions that answer calls, by their names. Without any, the log does."""
        return ()

    def get_user_turn(self) -> Turn | str | None:
        """Return the user's reply to `turns`, or None to end the episode."""
        if not self._user_turn_indices:
            return None
        index = self._user_turn_indices.popleft()
        previous_turn, turn = self.logged_dialog.turns[index - 1 : index + 1]
        return replace(turn, results=()) if previous_turn.calls else turn

    def get_outcome(self) -> float:
        """Return the fraction of the logged calls that were made, less wrong and needless calls."""
        return compute_call_outcome(self.logged_dialog.turns, self.turns)

    def _iter_results(self, calls: Sequence[Call]) -> Iterator[ToolResult]:
        tools = self.get_tools()
        for call_index, call in enumerate(calls):
            logged = self._call_log.pop_results(call)
            self._has_reached_user_turn |= bool(logged and self._precedes_user(logged.turn_index))
            results: Sequence[ToolResult]
            if tools:
                results = self.task.parse_results(call_function(tools, call))
            else:
                results = logged.results if logged else self.task.parse_results(NO_MATCH_RESULT)
            for result in results:
                yield replace(result, call_index=call_index) if result.role == "tool" else result

    def _precedes_user(self, turn_index: int) -> bool:
        """Return whether the logged user speaks next, or leaves, right after this logged turn."""
        has_logged_user = type(self).get_user_turn is ReplayEnvironment.get_user_turn
        next_index = next(iter(self._user_turn_indices), len(self.logged_dialog.turns))
        return has_logged_user and turn_index + 1 == next_index

    def _start_turn(self, turn: Turn | None) -> Observation:
        """Add the inputs of `turn`, without its response. None ends the episode."""
        if turn:
            self.turns.append(Turn(turn.results, turn.user, ""))
        return Observation(replace(self.logged_dialog, turns=tuple(self.turns)), done=not turn)
