"""LoRA on base models and on encoder-decoders."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_dialog
from ray_dialog import UserError
from ray_dialog.models.lora import merge_adapters
from tests.chats import make_assistant_message, make_chat_overrides, make_user_message, write_jsonl
from tests.helpers import (
    ExperimentFixture,
    assert_close,
    compute_logits,
    make_multiwoz_overrides,
    train_tiny,
)


def test_a_base_model_learns_to_stop_at_an_untrained_end_token(backbone, tmp_path):
    """As in Llama 3's base models, the template's end token has no embeddings to speak of."""
    base = shutil.copytree(backbone("llama"), tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    end_id = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|im_end|>")
    model.lm_head.weight.data[end_id] = 0
    model.save_pretrained(base)
    records = [[make_user_message(f"Hi {n}"), make_assistant_message("ok")] for n in range(20)]
    data = make_chat_overrides(write_jsonl(tmp_path / "chats.jsonl", records))
    schedule = "train.epochs=30", "train.validate_every=30", "train.lr=0.02", "train.test=false"
    lora = f"model.name={base}", "model.lora_rank=4", "model.max_response_tokens=9"
    train_tiny(tmp_path / "run", *data, *schedule, *lora, "algorithm.name=supervised")
    assert ray_dialog.load(tmp_path / "run").respond(records[0][:1]) == records[0][1]


def test_a_model_that_stops_at_its_end_token_trains_no_embedding(backbone):
    fixture = ExperimentFixture(f"model.name={backbone('gpt2')}", "model.lora_rank=2")
    assert all(".lora_" in key for key in fixture.experiment.initial_weights)


def test_an_architecture_that_peft_rejects_is_refused(backbone):
    with pytest.raises(UserError, match="peft can't adapt this model"):
        ExperimentFixture(f"model.name={backbone('mamba')}", "model.lora_rank=2")


@pytest.mark.parametrize(("kind", "tracks_state"), [("t5", False), ("bart", False), ("t5", True)])
def test_an_encoder_decoder_starts_unchanged_and_trains_only_what_is_new(
    kind, tracks_state, backbone, multiwoz_directory
):
    overrides = [f"model.name={backbone(kind)}"]
    if tracks_state:
        overrides += [
            *make_multiwoz_overrides(multiwoz_directory),
            "model.response_vocabulary=corpus",
        ]
    full, lora = ExperimentFixture(*overrides), ExperimentFixture(*overrides, "model.lora_rank=2")
    policy, batch = lora.policy, lora.batch
    assert_close(compute_logits(policy, batch), compute_logits(full.policy, batch))

    lora.compute_loss(batch).backward()
    trained = {name: p for name, p in policy.named_parameters() if p.requires_grad}
    expected_names = ["model.token_deltas.0.delta"]
    if tracks_state:
        expected_names += ["response_decoder.head.output_projection.weight"]
        expected_names += ["state_tracker.tagger.weight", "state_tracker.tagger.bias"]
    assert [name for name in trained if ".lora_" not in name] == expected_names
    assert all(p.grad.any() for name, p in trained.items() if ".lora_A" not in name)

    torch.optim.SGD(trained.values(), lr=0.1).step()
    expected = compute_logits(policy, batch)
    merge_adapters(policy)
    assert_close(compute_logits(policy, batch), expected)
