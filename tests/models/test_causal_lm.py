"""Decoder-only policies: parity with transformers, windows, checkpointing and LoRA."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from ray_dialog import UserError
from ray_dialog.encoding.collation import Batch
from ray_dialog.models.backbone import BackboneHead
from ray_dialog.models.base import gather_token_values
from ray_dialog.models.generation import generate_responses
from ray_dialog.workers.learner import Learner
from tests.backbones import CAUSAL_CONFIGS
from tests.helpers import (
    ExperimentFixture,
    assert_close,
    compute_logits,
    make_dialog,
    make_generator,
)

EXPECTED_BACKENDS = {"gemma2": "stock", "gpt_oss": "stock", "mamba": "uncached"}


@pytest.mark.parametrize("kind", CAUSAL_CONFIGS)
@torch.no_grad()
def test_logits_match_stock_transformers(kind, backbone):
    """Contexts and samples both exceed the sliding windows."""
    turns = [("hello there, can you book a table", "yes" + " yes" * 13), ("thanks", "bye")]
    dialogs = [make_dialog(*turns), make_dialog(turns[1])]
    fixture = ExperimentFixture(f"model.name={backbone(kind)}", dialogs=dialogs)
    stock = AutoModelForCausalLM.from_pretrained(backbone(kind), attn_implementation="eager").eval()
    policy, batch, vocabulary = fixture.policy, fixture.batch, fixture.vocabulary
    token_ids = sorted(set(range(vocabulary.size)) - set(vocabulary.suppressed_token_ids))

    def compute_stock_logits(responses):
        inputs = responses.split_values(responses.build_inputs(batch.start))
        for target, tokens in zip(responses.target_index, inputs, strict=True):
            context = batch.context[batch.row_index[target], : batch.context_length[target]]
            yield stock(torch.tensor([[*context, *tokens]])).logits[0, len(context) :]

    decoder, max_tokens = policy.response_decoder, torch.tensor([15, 3, 8])
    samples, log_probs = generate_responses(
        decoder, batch, policy.encode_batch(batch), max_tokens, 2, make_generator()
    )
    for responses in (batch.gold, samples):
        actual = compute_logits(policy, batch, responses)
        expected = torch.cat(list(compute_stock_logits(responses)))
        assert_close(actual[:, token_ids], expected[:, token_ids])
    assert_close(log_probs, gather_token_values(actual.log_softmax(-1), samples.tokens))
    assert fixture.spec.backbone.get("backend") == EXPECTED_BACKENDS.get(kind)


def test_a_model_whose_head_is_not_reproduced_is_refused(backbone, monkeypatch):
    compute_scores = BackboneHead.compute_scores
    monkeypatch.setattr(BackboneHead, "compute_scores", lambda *args: 2 * compute_scores(*args))
    with pytest.raises(UserError, match=r"llama model, whose logits can't be .* differ by"):
        ExperimentFixture(f"model.name={backbone('llama')}")


def test_each_dialog_token_is_processed_once(backbone):
    fixture, token_counts = ExperimentFixture(f"model.name={backbone('llama')}"), []
    embedding = fixture.policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    compute_logits(fixture.policy, fixture.batch)
    expected = sum(row.length + len(row.targets[-1].tokens) for row in fixture.batch.rows)
    assert sum(token_counts) == expected


@pytest.mark.parametrize(("word_count", "expected_window"), [(1, 768), (600, 422)])
def test_window_shrinks_to_fit_the_longest_response(word_count, expected_window, backbone):
    turns = [("hello " * 50, "yes")] * 20 + [("go on", " ".join(["the"] * word_count))]
    fixture = ExperimentFixture(f"model.name={backbone('gpt2')}", dialogs=[make_dialog(*turns)])
    assert fixture.spec.settings.window_tokens == expected_window
    assert expected_window + fixture.spec.response_limit <= 1024
    assert fixture.compute_loss(Batch.from_rows(fixture.rows[-1:])).isfinite()


def test_max_response_tokens_beyond_the_positions_is_rejected(backbone):
    with pytest.raises(UserError, match="max_response_tokens=768 at most, got 900"):
        ExperimentFixture(f"model.name={backbone('gpt2')}", "model.max_response_tokens=900")


@pytest.mark.parametrize("lora_rank", ["null", 2])
def test_gradient_checkpointing_does_not_change_gradients(lora_rank, backbone):
    fixture = ExperimentFixture(f"model.name={backbone('llama')}", f"model.lora_rank={lora_rank}")
    batch = Batch.from_rows(fixture.rows[:2])
    expected = fixture.compute_gradient(fixture.compute_loss(batch))
    fixture.policy.enable_gradient_checkpointing()
    assert_close(fixture.compute_gradient(fixture.compute_loss(batch)), expected, 1e-6)
    assert expected.abs().sum() > 0


def test_lora_snapshots_and_checkpoints_hold_only_the_adapters(backbone):
    fixture = ExperimentFixture(f"model.name={backbone('gpt2')}", "model.lora_rank=2")
    learner = Learner(fixture.config, gpus=0)
    learner.start_stage(fixture.experiment.initial_weights, None)
    weights = learner.create_snapshot().weights
    assert len(weights) == 2 * 4 * 2  # blocks × linear layers × adapter matrices
    assert all(".lora_" in key for key in (*weights, *learner.export_state()))


def test_lora_is_rejected_for_the_lstm():
    with pytest.raises(UserError, match="lora_rank needs a pretrained model"):
        ExperimentFixture("model.lora_rank=2")
