from dataclasses import replace

import pytest

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Belief, Dialog, Turn
from ray_dialog.environments.base import Action, Observation
from ray_dialog.environments.database import DatabaseEnvironment
from ray_dialog.environments.factory import create_scripted_environment
from ray_dialog.tasks import create_task

DIALOG = Dialog("example", (Turn((), "thai food", ""), Turn((), "in the north", "")))


class StubTask:
    """Its match symbol lists the states that it was queried with."""

    def append_state(self, history, state):
        return *(history or ()), state

    def query_database(self, history):
        return "+".join(history)


def test_a_state_action_sets_the_belief_and_stays_in_the_turn():
    environment = DatabaseEnvironment(StubTask())
    environment.reset(DIALOG)
    turn = replace(DIALOG.turns[0], belief=Belief("thai", "thai"))
    expected = Observation(replace(DIALOG, turns=(turn,)), done=False)
    assert environment.step(Action("state", "thai")) == expected


def test_the_query_has_the_states_of_earlier_turns_and_only_the_last_one_of_this_turn():
    environment = DatabaseEnvironment(StubTask())
    environment.reset(DIALOG)
    for action in ("state", "thai"), ("response", "where ?"), ("state", "x"), ("state", "north"):
        assert not environment.step(Action(*action)).done
    dialog, done = environment.step(Action("response", "amber fig"))
    assert done
    assert [(turn.belief, turn.response) for turn in dialog.turns] == [
        (Belief("thai", "thai"), "where ?"),
        (Belief("north", "thai+north"), "amber fig"),
    ]


@pytest.mark.parametrize("first_turn", [0, 1])
def test_gold_states_give_the_gold_database_matches(multiwoz_directory, first_turn):
    task = create_task(DataSettings(task="multiwoz", path=str(multiwoz_directory)))
    for gold in task.read_split("train"):
        history, remaining = gold.turns[:first_turn], gold.turns[first_turn:]
        masked_turns = tuple(Turn((), turn.user, "") for turn in remaining)
        environment = create_scripted_environment(task, first_turn)
        environment.reset(replace(gold, turns=history + masked_turns))
        for turn in remaining:
            dialog, _ = environment.step(Action("state", turn.belief.state))
            assert dialog.turns[-1].belief == Belief(turn.belief.state, turn.belief.matches)
            _, done = environment.step(Action("response", turn.response))
        assert done
