"""Cross-entropy on the gold responses: KRLM's eq. 1, and the baseline of both papers."""

import torch

from ray_dialog.algorithms.base import Algorithm
from ray_dialog.encoding.collation import Batch
from ray_dialog.models.base import EncoderOutput, Policy
from ray_dialog.models.losses import Loss, compute_teacher_forced_metrics


class Supervised(Algorithm):
    """A round is one epoch of supervised steps."""

    phases = ("lm",)


def compute_supervised_loss(
    policy: Policy, batch: Batch, encoder_output: EncoderOutput, keyword_weight: float = 1.0
) -> Loss:
    """Return the loss of every `lm` phase: cross-entropy, times the dialog's weight.

    At keywords it is also multiplied by `keyword_weight`.
    """
    scores = policy.response_decoder.score_responses(batch, encoder_output, batch.gold)
    weights = batch.get_token_weights(batch.gold) * torch.where(batch.keyword, keyword_weight, 1.0)
    loss = -(weights * scores.log_probs).mean()
    return Loss(loss, compute_teacher_forced_metrics(scores, batch))
