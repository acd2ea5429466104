"""A reward model's effect on each of KRLM's sampled tokens."""

from types import SimpleNamespace

from ray_dialog.encoding.collation import Batch
from ray_dialog.rewards.aligned_samples import ModelSampleScores
from tests.helpers import ExperimentFixture, assert_close, make_dialog


def test_the_difference_from_the_gold_score_is_divided_among_the_changed_tokens():
    fixture = ExperimentFixture(dialogs=[make_dialog(("hi", "a b c"), ("hi", "c"))])
    batch = Batch.from_rows(fixture.rows)
    columns = [
        [*fixture.encode_response(first), *fixture.encode_response(second)]
        for first, second in (("a b c", "a"), ("c c c", "c"))
    ]
    scorer = SimpleNamespace(score_responses=lambda items: [3.0 * t.count("c") for _, t in items])
    samples = batch.gold.tokens.new_tensor(columns).T
    scores = ModelSampleScores(scorer, fixture.vocabulary, batch, samples)
    assert_close(scores.compute_scores(), [[3, 9], [0, 3]])
    assert_close(scores.compute_effects().T, [[0, 0, 0, 0, -3, 0], [3, 3, 0, 0, 0, 0]])
