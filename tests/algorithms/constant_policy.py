"""A stub policy whose losses can be computed in closed form."""

import torch

from ray_dialog.models.base import TokenScores, compute_log_probs


class ConstantPolicy:
    """Predicts `word_probabilities` at every position. The end token has the remaining mass."""

    def __init__(self, fixture, **word_probabilities):
        probabilities = torch.full((fixture.vocabulary.size,), 1e-30)
        token_ids = fixture.encode_text(" ".join(word_probabilities))
        probabilities[token_ids] = torch.tensor(list(word_probabilities.values()))
        probabilities[fixture.vocabulary.end_id] = 1 - sum(word_probabilities.values())
        self.logits, self.response_decoder = probabilities.log(), self

    def encode_batch(self, batch):
        return None

    def compute_logits(self, batch, encoder_output, responses):
        return self.logits.expand(len(responses.tokens), -1)

    def score_responses(self, batch, encoder_output, responses):
        logits = self.compute_logits(batch, encoder_output, responses)
        return TokenScores.from_log_probs(compute_log_probs(logits), responses.tokens)
