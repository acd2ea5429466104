"""The LSTM's output layer, against the mixture written out in probability space."""

import pytest
import torch

from ray_dialog.models.base import DecoderOutput, compute_log_probs, gather_token_values
from tests.helpers import ExperimentFixture, assert_close


def compute_reference_log_probs(head, states):
    gate = head.copy_gate(states.hidden).double().sigmoid()
    mixture = (1 - gate) * head.output_projection(states.hidden).double().softmax(-1)
    mixture = mixture.index_add(1, states.context_token_ids, gate * states.attention)
    return compute_log_probs(mixture.log() + head.logit_mask).float()


@pytest.mark.parametrize("suppressed_logit", [0.0, 15.0])
def test_scores_and_their_gradients_equal_those_of_the_mixture(suppressed_logit):
    fixture = ExperimentFixture()
    head, vocabulary = fixture.policy.response_decoder.head, fixture.vocabulary
    head.output_projection.bias.data[vocabulary.suppressed_token_ids] = suppressed_logit
    tokens = torch.tensor([i for i in range(vocabulary.size) if head.logit_mask[i] == 0])
    torch.manual_seed(0)
    hidden = (3 * torch.randn(len(tokens), fixture.settings.model.units)).requires_grad_()
    context_ids = torch.tensor([vocabulary.start_id, vocabulary.end_id, *tokens[5:9]])
    attention = torch.randn(len(tokens), len(context_ids)).softmax(-1).requires_grad_()
    states = DecoderOutput(hidden, attention, context_ids)
    inputs = hidden, attention, *head.parameters()

    log_probs = compute_reference_log_probs(head, states)
    assert_close(compute_log_probs(head(states))[:, tokens], log_probs[:, tokens])
    expected, actual = gather_token_values(log_probs, tokens), head.score_tokens(states, tokens)
    assert_close(actual.log_probs, expected)
    gradients = (torch.autograd.grad(x.mean(), inputs) for x in (actual.log_probs, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(actual_gradient, expected_gradient)
    assert actual.is_argmax.equal(log_probs.argmax(1) == tokens)
    assert head.score_tokens(states, log_probs.argmax(1)).is_argmax.all()
