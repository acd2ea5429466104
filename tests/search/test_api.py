"""Complete searches, which share one private Ray."""

import os
from pathlib import Path

import pandas
import pytest
import yaml

import ray_dialog
from ray_dialog.config import parse_overrides
from ray_dialog.distributed.ray_runtime import connect_ray
from ray_dialog.storage.json_files import read_json
from ray_dialog.storage.models import load_model
from tests.clusters import LONG_TIMEOUT_OVERRIDES
from tests.custom_code import CUSTOM_CODE_OVERRIDES, import_driver_only_module
from tests.helpers import CrashError, read_files, read_metrics
from tests.searches import TINY_SETTINGS, read_trials_csv, write_search

pytestmark = pytest.mark.ray

SHIPPED_SEARCHES = sorted((Path(__file__).parents[2] / "tune_configs").glob("*.yaml"))
ACTOR_SETTINGS = parse_overrides(["cluster.samplers=1", *LONG_TIMEOUT_OVERRIDES])


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    with connect_ray(None, cpu_count=2):
        yield


def read_untimed_metrics(run):
    return [
        {key: value for key, value in record.items() if "seconds" not in key}
        for record in read_metrics(run)
    ]


def assert_trial_equals_run(trial_run, reference_run):
    result, expected = (read_json(run / "result.json") for run in (trial_run, reference_run))
    assert result["weights_sha256"] == expected["weights_sha256"]
    assert read_untimed_metrics(trial_run) == read_untimed_metrics(reference_run)
    assert (result["test"], result["recoveries"]) == (None, 0)


def test_trials_share_phi_and_equal_train_and_only_the_winner_is_tested(tmp_path):
    space = {"algorithm.name": ["krlm", "mixed_pg"], "cluster.mode": ["local", "ray"]}
    settings, out = ACTOR_SETTINGS | {"algorithm.start": "phi"}, tmp_path / "out"
    baselines = {"lm": {"algorithm.name": "supervised"}}
    path = write_search(tmp_path, space, settings, baselines=baselines)
    environment = dict(os.environ)
    result = ray_dialog.tune(path, out=out)
    assert dict(os.environ) == environment

    assert out.stat().st_mode & 0o777 == 0o700
    rows = read_trials_csv(out)
    assert len(list((out / "shared").iterdir())) == 1
    assert [row["status"] for row in rows] == 5 * ["finished"]
    for name in ("krlm", "mixed_pg", "supervised"):
        overrides = TINY_SETTINGS | settings | {"algorithm.name": name}
        ray_dialog.train("demo", overrides, out=tmp_path / name)
    for row in rows:
        reference_run = tmp_path / (row["algorithm.name"] or "supervised")
        assert_trial_equals_run(out / "trials" / row["trial"], reference_run)
    tested_trials = [scores.parents[1].name for scores in out.glob("trials/*/scores/test.json")]
    assert tested_trials == [result["winner"]["trial"]] == [rows[0]["trial"]]

    rerun = ray_dialog.train(out / "best.yaml", ["cluster.mode=local"], out=tmp_path / "best")
    assert (rerun["weights_sha256"], rerun["test"]) == (result["weights_sha256"], result["test"])
    assert load_model(out).validation == rerun["validation"]
    stored_files = read_files(out)
    assert ray_dialog.tune(path, ["search.parallel=1"], out=out) == result
    with pytest.raises(ray_dialog.UserError, match=r"different search: algorithm.gamma was 0.99"):
        ray_dialog.tune(path, ["algorithm.gamma=0.5"], out=out)
    assert read_files(out) == stored_files


def test_asha_stops_poor_trials_after_a_resume_and_failures_are_recorded(tmp_path, monkeypatch):
    # Tune copies its files in the background, so a trial's error must not depend on that copy.
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "9999")
    variants = {
        "good": {"train.lr": 0.03},
        "poor": {"train.lr": 1e-9},
        "diverging": {"algorithm.keyword_weight": 3e38, "train.validate_every": 9},
        "failing": {"algorithm.keyword_weight": 1e300},  # overflows float32
    }
    path = write_search(
        tmp_path,
        {"kind": {"grid": variants}},
        {"algorithm.name": "supervised", "train.epochs": 4, "data.max_dialogs": 30},
        baselines={"untrained": {"train.lr": 1e-10}},
        search={"asha": True, "parallel": 1, "metric": "bleu", "retries": 1},
    )

    def crash_after_good_trial(search, state):
        if state.trials[1].status == "finished":
            raise CrashError

    with pytest.raises(CrashError):
        ray_dialog.tune(path, out=tmp_path / "out", callback=crash_after_good_trial)
    result = ray_dialog.tune(path, out=tmp_path / "out")
    rows = read_trials_csv(tmp_path / "out")
    assert [(row["kind"] or row["baseline"], row["status"], row["epochs"]) for row in rows] == [
        ("good", "finished", "4.0"),
        ("untrained", "finished", "4.0"),
        ("poor", "stopped", "1.0"),
        ("diverging", "diverged", ""),
        ("failing", "failed", ""),
    ]
    assert "Training diverged" in rows[-2]["error"]
    assert "Step 1 failed on dialogs" in rows[-1]["error"]
    assert result["against"]["untrained"]["verdict"] == "better"
    assert result["cost"]["steps"] < result["cost"]["steps_from_scratch"]


def test_custom_code_reaches_trials_and_actors_that_cannot_import_it(tmp_path):
    settings = ACTOR_SETTINGS | parse_overrides(CUSTOM_CODE_OVERRIDES)
    settings |= {"train.epochs": 1, "train.test": False}
    space, out = {"cluster.mode": ["local", "ray"]}, tmp_path / "out"
    path = write_search(tmp_path, space, settings, search={"parallel": 1, "retries": 0})
    with import_driver_only_module(tmp_path):
        result = ray_dialog.tune(path, out=out)
        ray_dialog.train("demo", TINY_SETTINGS | settings, out=tmp_path / "reference")
    assert result["trials"] == {"finished": 2}
    assert read_metrics(tmp_path / "reference")[-1]["advantage_scale"] == 0.5
    for trial_run in (out / "trials").iterdir():
        assert_trial_equals_run(trial_run, tmp_path / "reference")


def test_a_search_trains_on_a_data_frame_and_recognizes_it_on_resume(tmp_path):
    conversations = [
        [
            {"role": "user", "content": f"Where is order {number}?"},
            {"role": "assistant", "content": f"Order {number} has shipped."},
        ]
        for number in range(60)
    ]
    frame, out = pandas.DataFrame({"messages": conversations}), tmp_path / "out"
    settings = {"data.task": "chat", "algorithm.name": "supervised", "train.epochs": 1}
    path = write_search(tmp_path, {"train.lr": [0.01]}, settings)
    result = ray_dialog.tune(path, {"data.path": frame}, out=out)
    overrides = TINY_SETTINGS | settings | {"train.lr": 0.01, "data.path": frame}
    expected = ray_dialog.train("demo", overrides, out=tmp_path / "reference")
    assert result["weights_sha256"] == expected["weights_sha256"]
    assert result["test"] == expected["test"]
    assert ray_dialog.tune(path, {"data": {"path": frame.copy()}}, out=out) == result
    with pytest.raises(ray_dialog.UserError, match="the data changed"):
        ray_dialog.tune(path, {"data.path": frame[10:]}, out=out)


def test_infeasible_trials_are_rejected_before_any_starts(tmp_path):
    settings = {"cluster.placement_timeout": 1, "cluster.mode": "ray", "cluster.scorers": 99}
    path = write_search(tmp_path, {"cluster.gpus_per_scorer": [0, 1]}, settings)
    with pytest.raises(ray_dialog.UserError, match=r"needs 99 GPU\(s\)"):
        ray_dialog.tune(path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", SHIPPED_SEARCHES, ids=lambda path: path.stem)
def test_a_shipped_search_runs_at_reduced_size(path, multiwoz_directory, real_data, tmp_path):
    overrides = TINY_SETTINGS | {"train.epochs": 1, "data.max_dialogs": 3}
    # With one trial at a time, a single process imports torch and runs them all.
    overrides |= {"search.samples": 2, "search.seeds": [0], "search.parallel": 1}
    multiwoz = {"data.path": multiwoz_directory, "data.held_out": None, "model.name": "lstm"}
    overrides |= {
        "demo": {},
        "babi-mixed-pg": {"data.path": real_data / "babi"},
        "babi-krlm": {"data.path": real_data / "babi"},
        "multiwoz-krlm": multiwoz,
        "multiwoz-multi-turn-lstm": multiwoz,
    }[yaml.safe_load(path.read_text())["base"]]
    plan = ray_dialog.tune(path, overrides, out=tmp_path / "out", dry_run=True)
    result = ray_dialog.tune(path, overrides, out=tmp_path / "out")
    assert result["trials"] == {"finished": plan["trials"]}
    assert len(list(tmp_path.glob("out/shared/*"))) == 1
    assert result["metric"] in result["test"]
