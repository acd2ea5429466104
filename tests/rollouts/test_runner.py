"""Multi-turn generation with randomly initialized models."""

from dataclasses import replace

import pytest
import torch

from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.packing import encode_last_turns
from ray_dialog.rollouts import runner as runner_module
from ray_dialog.rollouts.prediction import predict_turns
from ray_dialog.rollouts.runner import DialogRunner
from ray_dialog.serving.completion import Completion
from ray_dialog.serving.options import GenerationOptions
from tests.helpers import ExperimentFixture, make_multiwoz_overrides, split_row_by_turn
from tests.multiwoz_files import query_database


def make_fixture(*overrides):
    fixture = ExperimentFixture("model.max_response_tokens=8", *overrides)
    # Without stronger cross-attention, a random T5 generates the same text in every context.
    for name, parameter in fixture.policy.named_parameters():
        if name.endswith(("EncDecAttention.q.weight", "EncDecAttention.o.weight")):
            parameter.data *= 8
    return fixture


def create_runner(fixture):
    return DialogRunner(fixture.policy, fixture.spec, fixture.task)


def replace_last_response(dialog, response):
    return replace(dialog, turns=(*dialog.turns[:-1], replace(dialog.turns[-1], response=response)))


def clear_responses(dialog, turn_count):
    turns = (replace(turn, response="", calls=()) for turn in dialog.turns[:turn_count])
    return replace(dialog, turns=tuple(turns))


def encode_prefixes(fixture, dialogs):
    """Return one row for each turn of `dialogs`, as generation encodes it."""
    prefixes = [
        replace(dialog, turns=dialog.turns[: index + 1])
        for dialog in dialogs
        for index in range(len(dialog.turns))
    ]
    return encode_last_turns(prefixes, fixture.task, fixture.vocabulary, fixture.settings.model)


@torch.no_grad()
def predict_responses(fixture, dialog):
    """Return the single-turn prediction for each turn, after the history in `dialog`."""
    batches = [Batch.from_rows([row]) for row in encode_prefixes(fixture, [dialog])]
    return [predict_turns(fixture.policy, batch, 8).responses[0] for batch in batches]


@pytest.mark.parametrize("kind", ["lstm", "t5", "llama"])
def test_each_response_follows_the_generated_history(kind, backbone):
    fixture = make_fixture(f"model.name={backbone(kind)}")
    masked = clear_responses(fixture.dialogs[0], turn_count=4)
    [generated] = create_runner(fixture).run_dialogs([masked])
    responses = [turn.response for turn in generated.turns]
    assert clear_responses(generated, turn_count=4) == masked
    assert responses == predict_responses(fixture, generated)
    assert responses != predict_responses(fixture, masked)


def create_request(fixture, dialog, first_turn):
    options = GenerationOptions()
    return Completion(dialog, first_turn, 8, options, fixture.task, fixture.vocabulary)


def test_turns_before_first_turn_are_history():
    fixture = make_fixture()
    dialog = replace_last_response(
        replace(fixture.dialogs[0], turns=fixture.dialogs[0].turns[:3]), ""
    )
    request = create_request(fixture, dialog, first_turn=2)
    create_runner(fixture).run_requests([request])
    assert request.dialog == dialog
    assert request.build_message()["content"] == predict_responses(fixture, dialog)[-1]
    assert request.get_usage()["prompt_tokens"] == encode_prefixes(fixture, [dialog])[-1].length + 1


def test_a_given_response_is_the_prefix_of_the_generated_one():
    fixture = make_fixture()
    dialog = replace_last_response(clear_responses(fixture.dialogs[0], turn_count=1), "api_call")
    [generated] = create_runner(fixture).run_dialogs([dialog])
    assert generated.turns[0].response.startswith("api_call ")


def test_dialogs_without_turns_to_generate_are_returned_unchanged():
    fixture = make_fixture()
    runner, dialog = create_runner(fixture), clear_responses(fixture.dialogs[0], turn_count=1)
    assert runner.run_dialogs([]) == []
    assert runner.run_dialogs([replace(dialog, turns=())]) == [replace(dialog, turns=())]


@pytest.mark.parametrize("kind", ["lstm", "t5"])
@pytest.mark.parametrize("context", ["dialog", "turn"])
def test_batching_does_not_change_generated_dialogs(
    kind, context, backbone, multiwoz_directory, monkeypatch
):
    overrides = f"model.name={backbone(kind)}", f"model.context={context}", "model.window=48"
    fixture = make_fixture(*make_multiwoz_overrides(multiwoz_directory), *overrides)
    dialogs = [
        fixture.experiment.evaluator.mask_annotations(replace(dialog, turns=dialog.turns[i % 3 :]))
        for i, dialog in enumerate(fixture.dialogs[:4])
    ]
    run_dialogs = create_runner(fixture).run_dialogs
    expected = [run_dialogs([dialog])[0] for dialog in dialogs]
    assert len({turn.response for dialog in expected for turn in dialog.turns}) > 1
    assert run_dialogs(dialogs) == expected
    monkeypatch.setattr(runner_module, "_MIN_BATCH_TOKENS", 64)  # several batches per turn
    assert run_dialogs(dialogs) == expected


@pytest.mark.parametrize("protocol", ["end_to_end", "gold_state"])
def test_a_belief_is_generated_unless_it_is_given(protocol, multiwoz_directory):
    overrides = *make_multiwoz_overrides(multiwoz_directory), f"data.protocol={protocol}"
    fixture = make_fixture(*overrides)
    gold = fixture.dialogs[0]
    masked = fixture.experiment.evaluator.mask_annotations(gold)
    [generated] = create_runner(fixture).run_dialogs([masked])
    states = [turn.belief.state for turn in generated.turns]
    expected_matches = [query_database(fixture.task, states[:count]) for count in (1, 2, 3)]
    assert [turn.belief.matches for turn in generated.turns] == expected_matches
    assert (states == [turn.belief.state for turn in gold.turns]) == (protocol == "gold_state")
    assert [turn.response for turn in generated.turns] == predict_responses(fixture, generated)


@pytest.mark.parametrize("window", [40, 1000])
def test_generation_encodes_the_same_contexts_as_training(multiwoz_directory, window):
    fixture = make_fixture(*make_multiwoz_overrides(multiwoz_directory), f"model.window={window}")
    expected = [turn.context.tolist() for row in fixture.rows for turn in split_row_by_turn(row)]
    assert [row.context.tolist() for row in encode_prefixes(fixture, fixture.dialogs)] == expected
