"""A reward model's scores of KRLM's samples, which align with the gold tokens."""

import torch
from torch import Tensor

from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.rewards.reward_model import ModelScorer


class ModelSampleScores:
    """Like `SampleScores`, but it scores only the k samples [N, k] and the gold of each target."""

    def __init__(
        self, scorer: ModelScorer, vocabulary: Vocabulary, batch: Batch, samples: Tensor
    ) -> None:
        gold = self._gold = batch.gold
        self._is_changed = samples != gold.tokens[:, None]
        columns = gold.split_values(torch.cat([gold.tokens[:, None], samples], 1))
        responses = [
            (reference, vocabulary.decode(tokens))
            for reference, ids in zip(batch.references, columns, strict=True)
            for tokens in zip(*ids, strict=True)
        ]
        scores = torch.tensor(scorer.score_responses(responses), device=samples.device)
        self._scores = scores.view(len(columns), -1)

    def compute_scores(self) -> Tensor:
        """Return the score of each sample, [T, k]."""
        return self._scores[:, 1:]

    def compute_effects(self) -> Tensor:
        """Return each sample's score minus the gold's, divided among its non-gold tokens, [N, k].

        That is the exact effect if one token differs. Otherwise each would cost another score.
        """
        change_counts = self._gold.ragged_index.pad_groups(self._is_changed.float()).sum(1)
        effects = (self._scores[:, 1:] - self._scores[:, :1]) / change_counts.clamp(min=1)
        return effects[self._gold.response_index] * self._is_changed
