"""`evaluate` with an untuned model as the baseline."""

import json

import pytest
from typer.testing import CliRunner

import ray_dialog
from ray_dialog.cli.commands import app
from tests.chats import make_chat_overrides, write_chats
from tests.helpers import make_multiwoz_overrides, read_files, train_tiny

SIZE_OVERRIDES = "data.max_dialogs=8", "model.max_response_tokens=4", "cluster.mode=local"


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_the_baseline_scores_as_a_run_that_learned_nothing(kind, backbone, tmp_path):
    run, model = tmp_path / "run", f"model.name={backbone(kind)}"
    overrides = [*make_chat_overrides(write_chats(tmp_path / "chats.jsonl")), *SIZE_OVERRIDES]
    training = "algorithm.name=supervised", "train.max_steps=1", "train.lr=1e-12"
    train_tiny(run, model, *overrides, *training, "train.test=false")
    tuned, run_files = ray_dialog.evaluate(run), read_files(run)

    baseline = ray_dialog.evaluate(run, [model])
    assert (baseline["untuned_model"], baseline["step"]) == (backbone(kind), 0)
    assert baseline["cross_entropy"] == pytest.approx(tuned["cross_entropy"])
    assert baseline["split_sha256"] == tuned["split_sha256"]
    assert baseline["tools"]["find"]["gold"] == baseline["dialogs"]
    predictions = {run / baseline["predictions"]: run_files[run / tuned["predictions"]]}
    assert read_files(run) == run_files | predictions
    assert baseline["predictions"] != tuned["predictions"]

    arguments = ["evaluate", "chat", model, *overrides]
    without_run = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert without_run["cross_entropy"] == pytest.approx(tuned["cross_entropy"])
    table = CliRunner().invoke(app, arguments).stdout
    assert all(text in table for text in ("find", "exact_match", f"untuned {backbone(kind)}"))


def test_the_baseline_of_a_run_ignores_its_trained_weights(backbone, tmp_path):
    model = f"model.name={backbone('llama')}"
    training = "algorithm.name=supervised", "train.max_steps=2", "train.lr=0.02"
    train_tiny(tmp_path, model, "model.lora_rank=2", *training, *SIZE_OVERRIDES)
    baseline = ray_dialog.evaluate(tmp_path, [model])["cross_entropy"]
    without_run = ray_dialog.evaluate("demo", [model, *SIZE_OVERRIDES])["cross_entropy"]
    assert baseline == pytest.approx(without_run)
    assert baseline > ray_dialog.evaluate(tmp_path)["cross_entropy"]


def test_a_baseline_that_would_be_random_is_refused(multiwoz_directory):
    with pytest.raises(ray_dialog.UserError, match="lstm has no pretrained weights"):
        ray_dialog.evaluate("demo")
    with pytest.raises(ray_dialog.UserError, match="multiwoz needs states and placeholders"):
        ray_dialog.evaluate("multiwoz-krlm", make_multiwoz_overrides(multiwoz_directory))
