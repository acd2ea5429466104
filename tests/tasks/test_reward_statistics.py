"""The distribution of rewards in `data inspect`."""

import ray_dialog
from ray_dialog.cli.output import print_corpus_summary
from tests.chats import write_jsonl
from tests.request_logs import make_exchanges, make_record


def inspect_records(directory, columns, show=0):
    records = [
        make_record(make_exchanges(number, 1), split="train") | values
        for number, values in enumerate([*columns, {"split": "validation"}, {"split": "test"}])
    ]
    path = write_jsonl(directory / "chats.jsonl", records)
    return ray_dialog.inspect_data(path, ["model.name=lstm"], show=show)


def test_each_reward_has_its_weight_and_dialog_count(tmp_path, capsys):
    summary = inspect_records(tmp_path, [{"reward": r} for r in (1, 5, 1, 4)], show=1)
    assert summary["tokens"]["splits"]["train"]["rows"] == 2
    assert summary["tokens"]["examples"][0]["dialog"].endswith("line 2")
    print_corpus_summary(summary)
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "Those with 3 or less have failed" in text
    assert "1 0.00 2 0 0 4 0.50 1 0 0 5 1.00 1 0 0 missing 1.00 0 1 1" in text


def test_many_rewards_are_binned_on_each_side_of_the_threshold(tmp_path):
    rewards = inspect_records(tmp_path, [{"reward": r} for r in range(-10, 60)])["rewards"]
    *bins, _ = rewards["bins"]
    assert len(bins) == 12
    assert sum(reward_bin["dialogs"]["train"] for reward_bin in bins) == 70
    assert (bins[5]["max_reward"], bins[6]["min_reward"], rewards["threshold"]) == (0, 1, 0)


def test_a_column_that_may_be_a_reward_is_reported_with_its_setting(tmp_path):
    summary = inspect_records(tmp_path, [{"resolved": "no"}, {"resolved": "2027-01-09"}])
    assert summary["rewards"] is None
    assert summary["skipped"]["the data"] == {
        "values of the column 'resolved' (data.reward_column=resolved reads them as rewards)": 1,
        "values of the column 'resolved'": 1,
    }
