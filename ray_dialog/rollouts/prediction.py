"""Single-turn prediction: each response follows the gold history."""

from typing import NamedTuple

from ray_dialog.encoding.collation import Batch
from ray_dialog.models.base import Policy
from ray_dialog.models.generation import generate_text
from ray_dialog.models.losses import TeacherForcedStats


class Predictions(NamedTuple):
    """A batch's greedy responses, in target order, and its teacher-forced statistics."""

    responses: list[str]
    stats: TeacherForcedStats


def predict_turns(policy: Policy, batch: Batch, max_tokens: int | None) -> Predictions:
    """Predict every target of `batch`. If `max_tokens` is None, generate no responses."""
    decoder, encoder_output = policy.response_decoder, policy.encode_batch(batch)
    responses = generate_text(decoder, batch, encoder_output, max_tokens) if max_tokens else []
    scores = decoder.score_responses(batch, encoder_output, batch.gold)
    return Predictions(responses, TeacherForcedStats.from_scores(scores, batch))
