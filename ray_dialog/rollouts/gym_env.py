"""Any environment as a `gymnasium.Env`, in which each action is one token."""

from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from numpy.typing import NDArray

from ray_dialog.dialogs import Dialog, Scenario
from ray_dialog.encoding.packing import encode_last_turns
from ray_dialog.environments.base import SEED_LIMIT, Action, ActionKind
from ray_dialog.environments.factory import EnvironmentFactory, create_scripted_environment
from ray_dialog.environments.hosts import EnvironmentHost
from ray_dialog.models.spec import PolicySpec
from ray_dialog.tasks.base import Task
from ray_dialog.tasks.call_outcome import compute_call_outcome

PADDING = -1

TokenArray = NDArray[np.float32]
"""Token ids, which are exact below 2**24. RLlib's default networks reject integers."""


class DialogEnv(gymnasium.Env[TokenArray, np.int64]):
    """The MDP of the mixed policy gradient paper, continued over the turns of a dialog.

    An observation is the state (c, z): `window` ids of the context c, and then the decoder's first
    input and the response z so far. Both parts end in `PADDING`. An end token, or the response
    limit, sends the response to the environment. An episode's rewards sum to its outcome.
    """

    def __init__(
        self,
        scenarios: Sequence[Scenario],
        task: Task,
        policy_spec: PolicySpec,
        factory: EnvironmentFactory | None,
    ) -> None:
        """Without a `factory`, the task's database answers, and its goals give the outcome."""
        self.scenarios, self.task, self.policy_spec = scenarios, task, policy_spec
        self.vocabulary, self.window = policy_spec.vocabulary, policy_spec.settings.window_tokens
        self.action_space = gymnasium.spaces.Discrete(self.vocabulary.size)
        shape = (self.window + policy_spec.response_limit,)
        self.observation_space = gymnasium.spaces.Box(
            PADDING, self.vocabulary.size - 1, shape, np.float32
        )
        self._factory = factory
        self._host: EnvironmentHost | None = None
        self._tokens: list[int] = []

    def create_copy(self) -> Self:
        """Return an independent environment that shares this one's dialogs."""
        return type(self)(self.scenarios, self.task, self.policy_spec, self._factory)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[TokenArray, dict[str, Any]]:
        """Start an episode of a random dialog, or of the one at `options["dialog_index"]`."""
        super().reset(seed=seed)
        self.close()
        index = (options or {}).get("dialog_index", self.np_random.integers(len(self.scenarios)))
        self._scenario, self._paid_reward = self.scenarios[int(index)], 0.0
        if self._factory:
            self._host = self._factory.create_host()
        else:
            self._host = EnvironmentHost(create_scripted_environment(self.task))
        self._host.start_reset(self._scenario.dialog, int(self.np_random.integers(SEED_LIMIT)))
        self.dialog: Dialog = self._host.wait_for_observation().dialog
        """The episode so far, as text."""
        self._start_action()
        return self._build_observation(), {"dialog_id": self.dialog.id}

    def step(self, action: np.int64) -> tuple[TokenArray, float, bool, bool, dict[str, Any]]:
        """Append the token `action`. The last step's info has the episode's `outcome`."""
        if self._host is None:
            raise gymnasium.error.ResetNeeded("No episode is in progress: call reset before step.")
        if not 0 <= (token := int(action)) < self.vocabulary.size:
            raise ValueError(f"action must be in [0, {self.vocabulary.size}), got {action}.")
        self._tokens.append(token)
        is_at_limit = len(self._tokens) >= self.policy_spec.response_limit
        if token not in self.vocabulary.end_ids and not is_at_limit:
            return self._build_observation(), 0.0, False, False, {}

        self._host.start_step(Action(self._action_kind, self.vocabulary.decode(self._tokens)))
        self.dialog, is_done = self._host.wait_for_observation()
        outcome = self._compute_outcome(is_done)
        reward, self._paid_reward = outcome - self._paid_reward, outcome
        if is_done:
            self._tokens = []
            self.close()
        else:
            self._start_action()
        info = {"outcome": outcome} if is_done else {}
        return self._build_observation(), reward, is_done, False, info

    def close(self) -> None:
        """End the episode in progress, if any."""
        if self._host is not None:
            self._host.close()
            self._host = None

    def _start_action(self) -> None:
        """Encode the context of the next state or response, as training does."""
        settings = self.policy_spec.settings
        (row,) = encode_last_turns([self.dialog], self.task, self.vocabulary, settings)
        needs_state = self.task.tagged_slots and self.dialog.turns[-1].belief is None
        self._action_kind: ActionKind = "state" if needs_state else "response"
        self._context, self._start_token = row.context[0], row.targets[0].start
        self._tokens = list(row.targets[0].tokens[:-1][: self.policy_spec.response_limit - 1])

    def _build_observation(self) -> TokenArray:
        observation = np.full(self.window + self.policy_spec.response_limit, PADDING, np.float32)
        observation[: len(self._context)] = self._context
        observation[self.window :][: 1 + len(self._tokens)] = [self._start_token, *self._tokens]
        return observation

    def _compute_outcome(self, is_done: bool) -> float:
        """Return the outcome so far. Before the end, only that of logged calls is known."""
        logged_dialog, goal = self._scenario
        if self._factory is None:
            return self.task.compute_outcome(goal, self.dialog.turns) if is_done else 0.0
        if is_done:
            return self.dialog.reward
        if self._factory.scores_logged_calls:
            return compute_call_outcome(logged_dialog.turns, self.dialog.turns)
        return 0.0
