"""The paired bootstrap, and `compare` on stored runs."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import ray_dialog
from ray_dialog.analysis.comparison import RunGroup
from ray_dialog.analysis.stored_run import StoredRun
from ray_dialog.cli.commands import app
from ray_dialog.config import load_settings
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.tasks.metric_counts import DialogScores
from tests.helpers import train_tiny

SUPERVISED = "algorithm.name=supervised", "model.max_response_tokens=8", "train.test=false"


def make_group(*correct_counts_by_seed):
    """Each argument is one seed's count of correct responses, out of 10, in each dialog."""

    def make_run(seed, correct_counts):
        metric_counts = [[10, count, *[0] * 16] for count in correct_counts]
        scores = SimpleNamespace(dialog_scores=DialogScores(metric_counts, []))
        settings = load_settings("demo", {"seed": seed})
        return SimpleNamespace(settings=settings, get_scores=lambda _: scores)

    return RunGroup([make_run(seed, counts) for seed, counts in enumerate(correct_counts_by_seed)])


def test_pairing_detects_a_small_gain_despite_high_variance_between_dialogs():
    correct_counts = np.random.default_rng(0).integers(0, 10, 200)
    gains = np.arange(200) % 10 == 0
    baseline, improved = make_group(correct_counts), make_group(correct_counts + gains)
    comparison = improved.compare_with(baseline, "accuracy")
    margin = 1.96 * 10 * gains.std() / 200**0.5
    assert comparison["difference"] == pytest.approx(1)
    assert comparison["interval"] == pytest.approx([1 - margin, 1 + margin], abs=0.1)
    assert comparison["verdict"] == "better"
    assert baseline.compare_with(improved, "accuracy")["verdict"] == "worse"
    unpaired = make_group(correct_counts[::-1] + gains)
    assert unpaired.compare_with(baseline, "accuracy")["verdict"] == "within noise"


def test_a_gain_from_a_single_seed_is_within_noise():
    counts = np.full(50, 5)
    baseline = make_group(counts, counts, counts)
    comparison = make_group(counts + 4, counts - 1, counts - 1).compare_with(baseline, "accuracy")
    assert comparison["difference"] > 5
    assert comparison["verdict"] == "within noise"


@pytest.mark.slow
def test_compare_groups_seeds_and_matches_the_stored_results(tmp_path):
    results = {}
    for seed in (0, 1):
        for lr in (0.001, 0.05):
            run = tmp_path / f"{lr}-{seed}"
            results[str(run)] = train_tiny(run, *SUPERVISED, f"train.lr={lr}", f"seed={seed}")
    runs = list(results)
    shutil.rmtree(f"{runs[0]}/scores")  # `compare` must recompute them
    stdout = CliRunner().invoke(app, ["compare", *runs, "--json"]).stdout
    first, second = json.loads(stdout)["groups"]
    assert (first["runs"], second["runs"]) == (runs[::2], runs[1::2])
    assert second["settings"]["train.lr"] == 0.05
    bleu_scores = [result["validation"]["bleu"] for result in results.values()]
    expected_difference = np.mean(bleu_scores[1::2]) - np.mean(bleu_scores[::2])
    assert first["against_first"] == {}
    assert second["against_first"]["bleu"]["difference"] == pytest.approx(expected_difference)
    assert first["compute"]["steps"] == np.mean([results[run]["steps"] for run in runs[::2]])
    assert len(ray_dialog.compare(runs[::2], split="test")["groups"]) == 2
    assert ray_dialog.compare([tmp_path, runs[:1]])["groups"][0]["seeds"] == [0, 0, 1, 1]
    assert "train.lr=0.05" in CliRunner().invoke(app, ["compare", *runs]).stdout


@pytest.mark.slow
def test_compare_rejects_different_data_or_protocols(multiwoz_directory, tmp_path):
    multiwoz = *SUPERVISED, "data.task=multiwoz", f"data.path={multiwoz_directory}"
    result = train_tiny(tmp_path / "a", *multiwoz)
    train_tiny(tmp_path / "b", *multiwoz, "data.protocol=gold_state")
    train_tiny(tmp_path / "c", *multiwoz, "data.max_dialogs=2")
    with pytest.raises(ray_dialog.UserError, match="protocols: end_to_end and gold_state"):
        ray_dialog.compare([tmp_path / "a", tmp_path / "b"])
    with pytest.raises(ray_dialog.UserError, match=r"different data.*data\.max_dialogs"):
        ray_dialog.compare([tmp_path / "a", tmp_path / "c"])
    identical = ray_dialog.compare([tmp_path / "a", tmp_path / "a"])["groups"][1]
    assert identical["metrics"].items() <= result["validation"].items()
    assert identical["against_first"]["combined"]["interval"] == [0, 0]


def test_scores_of_other_data_are_not_stored_and_analysis_does_not_evaluate(tmp_path):
    train_tiny(tmp_path, *SUPERVISED)
    ray_dialog.evaluate(tmp_path, ["data.demo_seed=5"], split="test")
    with pytest.raises(ray_dialog.UserError, match="has no test scores"):
        StoredRun(RunDirectory(tmp_path)).get_scores("test")
    assert not (tmp_path / "scores/test.json").exists()
