"""Exported models in plain transformers and peft, and the layout of a LoRA run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from ray_dialog import UserError, export
from ray_dialog.cli.commands import app
from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.models.factory import build_policy
from ray_dialog.models.weights import load_weights
from ray_dialog.storage.models import load_model
from tests.chats import create_chat_task, make_chat_overrides, write_chats
from tests.helpers import assert_close, compute_logits, train_tiny
from tests.templates import TOOLS, make_tool_dialog, read_dialog

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/0.1.0"
TEXT_FILES = {
    *("README.md", "chat_template.jinja", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json"),
}
SHORT_RUN = "train.max_steps=3", "train.test=false", "model.max_response_tokens=4", "train.lr=0.02"


@pytest.fixture(scope="module")
def get_run(tmp_path_factory, backbone):
    """Return a function from a name to a cached run, and to the directory of its base model."""
    root = tmp_path_factory.mktemp("export")
    data = make_chat_overrides(write_chats(root / "chats.jsonl"))

    def get_directories(name):
        run, base = root / name, root / f"{name}-base"
        if not run.exists():
            shutil.copytree(backbone("gpt2" if name == "gpt2" else "llama"), base)
            options = {"dtype": torch.bfloat16, "tie_word_embeddings": name in ("tied", "gpt2")}
            model = AutoModelForCausalLM.from_pretrained(base, **options)
            model.lm_head.weight = (
                model.get_input_embeddings().weight if name == "tied" else model.lm_head.weight
            )
            model.save_pretrained(base)
            rank = f"model.lora_rank={'null' if name == 'full' else 2}"
            algorithm = f"algorithm.name={'krlm' if name == 'untied' else 'supervised'}"
            train_tiny(run, *data, *SHORT_RUN, f"model.name={base}", rank, algorithm)
        return run, base

    return get_directories


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("full", False),
        *((name, flag) for name in ("untied", "tied", "gpt2") for flag in (False, True)),
    ],
)
@torch.no_grad()
def test_an_export_gives_the_runs_prompt_and_logits(name, adapter, get_run, tmp_path):
    with torch.enable_grad():
        run, base = get_run(name)
    files = export(run, out=tmp_path / "out", adapter=adapter)["files"]
    if adapter:
        assert files.keys() == TEXT_FILES | {"adapter_config.json", "adapter_model.safetensors"}
        base_model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        stock = PeftModel.from_pretrained(base_model, tmp_path / "out")
    else:
        assert files.keys() == TEXT_FILES | {"config.json", "model.safetensors"}
        stock, info = AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", output_loading_info=True
        )
        assert not any(info.values())

    spec, weights, *_ = load_model(run)
    policy = build_policy(spec).eval()
    load_weights(policy, weights)
    messages = make_tool_dialog(1, exchange_count=1)
    settings = spec.settings.model_copy(update={"window": 900})
    (row,) = encode_dialogs(
        [read_dialog(messages, TOOLS[:1])], create_chat_task(), spec.vocabulary, settings
    ).rows
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(messages[:-1], TOOLS[:1], add_generation_prompt=True)
    assert prompt["input_ids"] == [*row.context[0], row.targets[-1].start]
    actual = stock.eval()(torch.tensor([prompt["input_ids"]])).logits[0, -1]
    expected = compute_logits(policy, Batch.from_rows([row]))[-len(row.targets[-1].tokens)]
    assert_close(actual[expected > -1e8], expected[expected > -1e8])
    generation_config = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation_config["eos_token_id"] == [row.targets[-1].tokens[-1]]


def test_a_lora_run_stores_its_base_once_in_bf16_and_no_merged_model(get_run):
    run, base = get_run("untied")
    assert {path.name for path in (run / "model").iterdir()} == {
        *("policy.json", "tokenizer.json", "base.safetensors", "adapters.safetensors")
    }
    stored_base = run / "model/base.safetensors"
    assert stored_base.samefile(run / "phi/base.safetensors")
    assert stored_base.stat().st_size < 1.02 * (base / "model.safetensors").stat().st_size


def test_a_lora_model_of_version_0_1_exports_to_its_merged_weights(tmp_path):
    export(STORED_DIRECTORY / "lora", out=tmp_path)
    expected = load_file(STORED_DIRECTORY / "lora/model/model.safetensors")
    actual = load_file(tmp_path / "model.safetensors")
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(torch.tensor(actual[name]), array, 1e-6)
    assert "plain text, which inference servers don't parse" in (tmp_path / "README.md").read_text()


def test_the_command_prints_the_directory_or_exits_with_2(tmp_path):
    arguments = ["export", str(STORED_DIRECTORY / "lora"), "--out", str(tmp_path), "--adapter"]
    assert CliRunner().invoke(app, arguments).stdout == f"{tmp_path}\n"
    assert (tmp_path / "adapter_config.json").exists()
    assert CliRunner().invoke(app, arguments).exit_code == 2


def test_invalid_exports_are_refused_and_write_nothing(get_run, tmp_path):
    run, _ = get_run("full")
    with pytest.raises(UserError, match="--adapter needs a model that was trained with"):
        export(run, out=tmp_path / "out", adapter=True)
    with pytest.raises(UserError, match="lstm is not a decoder-only model"):
        export(STORED_DIRECTORY / "finished", out=tmp_path / "out")
    with pytest.raises(UserError, match="must be a new or empty directory"):
        export(run, out=run)
    assert not any(tmp_path.iterdir())
