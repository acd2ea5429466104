"""From logged rewards to failed dialogs and weights."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_dialog
from ray_dialog.config import DataSettings
from ray_dialog.dialogs import SPLITS, Dialog
from ray_dialog.tasks.reward_scale import RewardScale
from tests.chats import create_chat_task, write_jsonl
from tests.request_logs import make_exchanges, make_record


def load_records(directory, records, **settings):
    return create_chat_task(write_jsonl(directory / "chats.jsonl", records), **settings)


def make_rated_records(rewards, split="train", start=0):
    return [
        make_record(make_exchanges(number, 1), reward=reward, split=split)
        for number, reward in enumerate(rewards, start)
    ]


def read_dialogs(directory, train_records, validation_rewards=(None,), **settings):
    """Return the training and the validation dialogs."""
    records = train_records + make_rated_records(validation_rewards, "validation", 100)
    task = load_records(directory, records + make_rated_records([None], "test", 200), **settings)
    return list(task.load_dialogs("train")), list(task.load_dialogs("validation"))


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([True, False, "yes", "No"], [1, 0, 1, 0]),
        ([0, 0.5, 0.75, 1], [0, 0, 0.5, 1]),
        ([0.75, 1], [0.5, 1]),
        ([0, 0.25], [0, 1]),
        ([1, 2, 3, 4, 5], [0, 0, 0, 0.5, 1]),
        ([4, 5], [0.5, 1]),
        ([1, 5, None], [0, 1, 1]),
        ([1, 2, 3], [0, 0, 1]),
        ([0, 50, 75, 100], [0, 0, 0.5, 1]),
        ([-10, 0, 1, 2], [0, 0, 0.5, 1]),
        ([-1, 0], [0, 1]),
        ([-9, -3, -1], [0, 0.5, 1]),
        ([-1, None], [0, 1]),
        ([0, 0], [0, 0]),
        ([0.25, 0.25], [1, 1]),
        ([7, 7], [1, 1]),
    ],
)
def test_rewards_determine_weights_and_failures(rewards, expected, tmp_path):
    dialogs, _ = read_dialogs(tmp_path, make_rated_records(rewards))
    assert [(d.weight, d.is_failed) for d in dialogs] == [(w, w == 0) for w in expected]


@given(st.lists(st.integers(-(10**6), 10**6).map(lambda n: n / 1000), min_size=2, unique=True))
def test_weights_rise_with_rewards_and_reach_1(rewards):
    scale = RewardScale.from_rewards(rewards, DataSettings())
    dialogs = (Dialog("", (), reward=reward, has_reward=True) for reward in sorted(rewards))
    weights = [scale.label_dialog(dialog).weight for dialog in dialogs]
    assert weights == sorted(weights)
    assert (weights[0] >= 0, weights[-1]) == (True, 1)


@pytest.mark.parametrize(
    ("settings", "weights", "failed_count"),
    [
        ({"reward_threshold": 1.0}, [0, 0.25, 1], 1),
        ({"weight_by_reward": False}, [1, 1, 1], 2),
        ({"reward_column": None}, [1, 1, 1], 0),
        ({"reader_version": 2}, [1, 1, 1], 0),
    ],
)
def test_settings_change_the_rule(settings, weights, failed_count, tmp_path):
    dialogs, _ = read_dialogs(tmp_path, make_rated_records([1, 2, 5]), **settings)
    assert [dialog.weight for dialog in dialogs] == weights
    assert sum(dialog.is_failed for dialog in dialogs) == failed_count


@pytest.mark.parametrize(
    ("train_rewards", "expected"), [([1, 5], [0, 0.5, 1]), ([None], [0, 0, 1])]
)
def test_held_out_rewards_set_the_scale_only_if_training_has_none(
    train_rewards, expected, tmp_path
):
    _, dialogs = read_dialogs(tmp_path, make_rated_records(train_rewards), [2, 4, 100])
    assert [dialog.weight for dialog in dialogs] == expected


EXCHANGES = make_exchanges(0)
BRANCH = [*EXCHANGES[:2], ("ask 0 2", "other")]


@pytest.mark.parametrize(
    ("rated_exchanges", "expected"),
    [
        ([(EXCHANGES, 0), (BRANCH, 1)], BRANCH),
        ([(EXCHANGES, 0), (EXCHANGES[:2], 1)], EXCHANGES[:2]),
        ([([*EXCHANGES, ("ask 0 3", "rude")], 0), (BRANCH, 1)], BRANCH),
        ([(EXCHANGES, 1), (EXCHANGES[:2], 0)], EXCHANGES),
        ([(EXCHANGES, 0), (EXCHANGES[:2], None)], []),
        ([(EXCHANGES, None), (EXCHANGES, 0)], []),
        ([(EXCHANGES, None), (EXCHANGES[:1], 0)], EXCHANGES[1:]),
    ],
)
def test_a_shared_response_is_imitated_if_its_best_stated_reward_is_a_success(
    rated_exchanges, expected, tmp_path
):
    records = [make_record(exchanges, reward=reward) for exchanges, reward in rated_exchanges]
    dialogs, _ = read_dialogs(tmp_path, records + make_rated_records([1] * 9, start=1))
    turns = [turn for d in dialogs if d.weight for turn in d.turns if turn.is_target]
    assert [(t.user, t.response) for t in turns if t.user.startswith("ask 0")] == expected


def test_an_undesirable_completion_is_not_imitated_as_the_history_of_another(tmp_path):
    messages = make_record(EXCHANGES[:2])["messages"]
    records = [
        {"prompt": messages[:1], "completion": messages[1:2], "label": False},
        {"prompt": messages[:3], "completion": messages[3:], "label": True},
    ]
    dialogs, _ = read_dialogs(tmp_path, records)
    labels = [(dialog.weight, [turn.is_target for turn in dialog.turns]) for dialog in dialogs]
    assert labels == [(0, [True]), (1, [False, True])]


def test_converted_data_has_the_same_weights(tmp_path):
    def list_labels(task):
        dialogs = (dialog for split in SPLITS for dialog in task.load_dialogs(split))
        return [(dialog.turns, dialog.weight, dialog.is_failed) for dialog in dialogs]

    records = [
        make_record(make_exchanges(number)[:length], reward=[1, 4, 5, None, 2][number * length % 5])
        for number in range(15)
        for length in (1, 2, 3)
    ]
    task = load_records(tmp_path, records)
    ray_dialog.convert_data(task.path, out=tmp_path / "converted.jsonl")
    assert list_labels(create_chat_task(tmp_path / "converted.jsonl")) == list_labels(task)
    assert {weight for _, weight, _ in list_labels(task)} == {0, 0.5, 1}
