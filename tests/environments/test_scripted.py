from dataclasses import replace

import pytest

from ray_dialog.config import DataSettings
from ray_dialog.environments.base import Action, Observation
from ray_dialog.environments.factory import create_scripted_environment
from ray_dialog.environments.scripted import ScriptedEnvironment
from ray_dialog.tasks import create_task
from tests.helpers import make_dialog

DIALOG = replace(
    make_dialog(("hi", "hello"), ("thai", "try", "luigi"), ("thanks", "")),
    system="Be brief.",
    reward=0.5,
)


def replace_responses(dialog, *responses):
    """Return the first turns of `dialog`, with `responses` as their responses."""
    pairs = zip(dialog.turns, responses, strict=False)
    return replace(dialog, turns=tuple(replace(turn, response=text) for turn, text in pairs))


def test_each_step_records_the_response_and_adds_one_logged_turn():
    environment = ScriptedEnvironment()
    observations = [environment.reset(DIALOG)]
    observations += [environment.step(Action("response", text)) for text in "abc"]
    # Checked afterwards, since a step must not change an earlier observation.
    assert observations == [
        Observation(replace_responses(DIALOG, "hello"), done=False),
        Observation(replace_responses(DIALOG, "a", "try"), done=False),
        Observation(replace_responses(DIALOG, "a", "b", ""), done=False),
        Observation(replace_responses(DIALOG, "a", "b", "c"), done=True),
    ]


def test_turns_before_first_turn_keep_their_logged_responses():
    environment = create_scripted_environment(create_task(DataSettings()), first_turn=2)
    assert environment.reset(DIALOG) == Observation(DIALOG, done=False)
    expected = replace_responses(DIALOG, "hello", "try", "c")
    assert environment.step(Action("response", "c")) == Observation(expected, done=True)


@pytest.mark.parametrize(("dialog", "first_turn"), [(DIALOG, 3), (DIALOG, 4), (make_dialog(), 0)])
def test_an_episode_without_turns_to_generate_is_done_at_once(dialog, first_turn):
    assert ScriptedEnvironment(first_turn).reset(dialog) == Observation(dialog, done=True)


def test_reset_discards_the_previous_episode():
    environment = ScriptedEnvironment()
    first_observation = environment.reset(DIALOG)
    environment.step(Action("response", "a"))
    assert environment.reset(DIALOG) == first_observation


def test_a_state_action_is_rejected():
    environment = ScriptedEnvironment()
    environment.reset(DIALOG)
    with pytest.raises(ValueError, match="Expected an action of kind 'response', got 'state'"):
        environment.step(Action("state", "[restaurant]"))
