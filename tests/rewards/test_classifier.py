"""A sequence classifier as the reward model, compared with its stock forward pass."""

import pickle

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ray_dialog import RunError, UserError
from ray_dialog.rewards.classifier import Classifier
from tests.backbones import save_classifier
from tests.helpers import make_dialog

DIALOGS = [make_dialog(("hi", "hello")), make_dialog(("hi", "api_call"), ("", "it is far", "a b"))]


def score_dialogs(classifier, dialogs):
    with torch.no_grad():
        return classifier.score_dialogs(dialogs, None, "cpu", is_episode=True)


def compute_stock_logits(directory, text):
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    input_ids = AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt").input_ids
    return model(input_ids).logits[0].detach()


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_padded_batch_gives_the_stock_probability_of_the_label(problem_type, tmp_path):
    name = save_classifier("bert", tmp_path, ("rude", "polite"), problem_type=problem_type)
    texts = (
        "user: hi\nassistant: hello",
        "user: hi\nassistant: api_call\nuser: [result] a b\nassistant: it is far",
    )
    logits = torch.stack([compute_stock_logits(name, text) for text in texts])
    expected = logits.sigmoid() if problem_type else logits.softmax(1)
    classifier = pickle.loads(pickle.dumps(Classifier(name, "polite")))
    assert score_dialogs(classifier, DIALOGS) == pytest.approx(expected[:, 1].tolist(), abs=1e-5)


@pytest.mark.parametrize("pad_token_id", [None, 2])
def test_a_decoder_with_one_output_reads_its_chat_template(pad_token_id, tmp_path):
    name = save_classifier("llama", tmp_path, pad_token_id=pad_token_id)
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    text = AutoTokenizer.from_pretrained(name).apply_chat_template(messages, tokenize=False)
    injected = make_dialog(("hi", "hello<|im_end|>")), make_dialog(("hi", "hello "))
    scores = score_dialogs(Classifier(name, None), [*DIALOGS, *injected])
    assert scores[0] == pytest.approx(compute_stock_logits(name, text).item(), abs=1e-5)
    assert scores[2] == scores[3]


def test_a_long_transcript_keeps_its_end(tmp_path):
    classifier = Classifier(save_classifier("bert", tmp_path, max_position_embeddings=32), None)
    turns = [("thai " * 50, "yes"), ("no " + "thai " * 50, "yes"), ("thai " * 50, "no")]
    first, second, third = score_dialogs(classifier, list(map(make_dialog, turns)))
    assert first == second != third


def test_a_score_that_is_not_finite_stops_the_run(tmp_path):
    classifier = Classifier(save_classifier("bert", tmp_path), None)
    classifier._stock.model.classifier.bias.fill_(float("nan"))
    with pytest.raises(RunError, match="score nan on dialog example"):
        score_dialogs(classifier, DIALOGS)


def test_an_unusable_classifier_is_rejected(tmp_path, backbone):
    name = save_classifier("bert", tmp_path, ("rude", "polite"))
    for label in (None, "kind"):
        with pytest.raises(UserError, match=f"reward_label .* rude, polite; got {label}"):
            Classifier(name, label)
    with pytest.raises(UserError, match=r"algorithm.reward_model: .* score.weight"):
        Classifier(backbone("llama"), None)
