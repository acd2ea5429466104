"""Multi-turn policy gradient on the synthetic MultiWOZ corpus."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ray_dialog
from benchmarks.faults import Fault, FaultInjector
from ray_dialog import UserError
from ray_dialog.algorithms.multi_turn_pg import compute_response_terms
from ray_dialog.dialogs import Belief, Dialog, Turn
from ray_dialog.rewards.episodes import align_turns, compute_turn_credits
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.tasks.multiwoz.serialization import SLOTS
from ray_dialog.workers.base import Snapshot
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer
from tests.helpers import (
    TINY_OVERRIDES,
    CrashAfter,
    CrashError,
    ExperimentFixture,
    assert_close,
    assert_same_run,
    make_multiwoz_overrides,
    read_metrics,
    train_tiny,
)

THAI = "[restaurant] [value_food] thai [value_area] north"
GREEK = "[restaurant] [value_food] greek [value_area] north"
OFFER, BOOKING = "[value_name] is nice", "[value_reference] and [value_phone]"


@pytest.fixture
def overrides(multiwoz_directory):
    algorithm = "algorithm.name=multi_turn_pg", "algorithm.samples=2", "algorithm.sync_every=2"
    return *make_multiwoz_overrides(multiwoz_directory), *algorithm, "model.max_response_tokens=12"


def make_turns(*states_and_responses):
    return tuple(
        Turn((), "", f"[response] {response}", belief=Belief(state, "[db_1]"))
        for state, response in states_and_responses
    )


def sample_episodes(fixture, dialog_count=2):
    """Return the scored rollout of the first training dialogs, and the snapshot."""
    experiment = fixture.experiment
    scenarios = list(experiment.scenarios.values())[:dialog_count]
    evaluator, snapshot = experiment.evaluator, Snapshot.from_weights(experiment.initial_weights)
    dialogs = [evaluator.mask_annotations(scenario.dialog) for scenario in scenarios]
    rollout = Sampler(fixture.config, 0).sample_episodes(snapshot, dialogs, seed=0)
    return Scorer(fixture.config, 0).score_episodes(snapshot, scenarios, rollout), snapshot


def test_turn_credits_match_a_hand_worked_case(overrides):
    # The goal is thai food in the north, a phone number and a booking, which exists from turn 2.
    fixture = ExperimentFixture(*overrides)
    goal = fixture.experiment.scenarios["sng0"].goal
    episodes = [
        make_turns((THAI, OFFER), (THAI, BOOKING)),  # Inform and Success
        make_turns((THAI, OFFER), (THAI, "done")),  # Inform only
        make_turns((GREEK, OFFER), (THAI, BOOKING)),  # the wrong venue, so neither
    ]

    def compute_outcome(turns):
        return fixture.task.compute_outcome(goal, turns)

    assert list(map(compute_outcome, episodes)) == [1, 0.5, 0]
    responses = compute_turn_credits(episodes, compute_outcome, "response")
    assert responses == [[0, 0.25], [0, -0.5], [0, 0]]
    assert compute_turn_credits(episodes, compute_outcome, "belief") == [
        [0.5, 0],
        [0.25, 0],
        [-1, 0],
    ]


def test_advantages_add_the_credit_to_the_leave_one_out_response_reward(overrides):
    fixture = ExperimentFixture(*overrides, "algorithm.bleu_weight=0")
    scenario = fixture.experiment.scenarios["sng0"]
    early_reference = f"{OFFER} [value_reference] [value_address]"
    episodes = [
        Dialog("sng0", make_turns((THAI, OFFER), (THAI, BOOKING))),
        Dialog("sng0", make_turns((THAI, early_reference), (THAI, "done"))),
    ]
    responses, states, metrics = fixture.algorithm._score_group(scenario, episodes, fixture.context)
    assert responses == pytest.approx([0.8, 0.5, -0.8, -0.5])
    assert not any(states)
    assert metrics["outcome"] == 0.75
    assert metrics["unrequested_slots"] == metrics["unbooked_references"] == 0.5


def test_appending_every_placeholder_earns_less_than_the_logged_agent(overrides):
    fixture = ExperimentFixture(*overrides)
    suffix = "".join(f" [value_{slot}]" for slot in SLOTS)
    for scenario in fixture.experiment.scenarios.values():
        logged = scenario.dialog
        turns = tuple(replace(turn, response=turn.response + suffix) for turn in logged.turns)
        gamed = replace(logged, turns=turns)
        logged_reward, gamed_reward = (
            fixture.algorithm._score_group(scenario, [dialog] * 2, fixture.context)[2]["reward"]
            for dialog in (logged, gamed)
        )
        assert gamed_reward < logged_reward - 1
        for dialog, expected in (logged, [(0, 0)] * 3), (gamed, [(2, 1), (2, 0), (2, 0)]):
            terms = compute_response_terms(scenario, align_turns(logged, dialog), fixture.task)
            assert [(t["unrequested_slots"], t["unbooked_references"]) for t in terms] == expected


@pytest.mark.parametrize("window", [48, 512])
@pytest.mark.parametrize("kind", ["lstm", "t5", "bart", "llama"])
def test_the_learner_has_the_samplers_log_probabilities(overrides, backbone, kind, window):
    model = (
        f"model.name={backbone(kind)}",
        f"model.window={window if kind == 'lstm' else 2 * window}",
    )
    fixture = ExperimentFixture(*overrides, *model, "cluster.micro_batches=3")
    rollout, snapshot = sample_episodes(fixture)
    targets = [target for row in rollout.rows for target in row.targets]
    assert len(targets) == 2 * 2 * 3
    assert [t for target in targets for t in target.tokens] == rollout.responses.tokens.tolist()
    assert [
        t for target in targets for t in target.state
    ] == rollout.states.responses.tokens.tolist()
    # The learner skips a state whose advantage is 0.
    rollout.states.advantages.fill_(1)
    learner = fixture.create_learner(snapshot)
    report = learner.compute_episode_gradients(rollout, 0, fixture.rows[:2])
    metrics = learner.apply_update(1e-3, 100, [report])
    assert metrics["ratio_error"] < 1e-4
    assert abs(metrics["kl"]) < 1e-5


def test_skipping_states_without_an_advantage_leaves_the_gradient_unchanged(overrides, monkeypatch):
    fixture = ExperimentFixture(*overrides, "algorithm.kl_weight=0")
    rollout, _ = sample_episodes(fixture)
    advantages = (rollout.states.responses.response_index % 3 - 1).float()
    rollout = replace(rollout, states=replace(rollout.states, advantages=advantages))
    assert len(rollout.states.drop_zero_advantages().responses.lengths) == 8

    def compute_gradient():
        learner = fixture.create_learner()
        learner.compute_rl_gradients(rollout, 0)
        parameters = learner.policy.parameters()
        return torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])

    actual = compute_gradient()
    monkeypatch.setattr(Rollout, "drop_zero_advantages", lambda states: states)
    assert_close(actual, compute_gradient())


def test_states_and_responses_move_toward_their_advantages(overrides):
    fixture = ExperimentFixture(*overrides, "algorithm.kl_weight=0")
    rollout, _ = sample_episodes(fixture)
    for part in "response", "state":
        rewarded = replace(
            rollout,
            advantages=torch.full_like(rollout.advantages, part == "response"),
            states=replace(
                rollout.states,
                advantages=torch.full_like(rollout.states.advantages, part == "state"),
            ),
        )
        learner = fixture.create_learner()
        first, second = (
            learner.apply_update(1e-3, 100, [learner.compute_rl_gradients(rewarded, 0)])
            for _ in range(2)
        )
        assert second["policy_loss"] < first["policy_loss"] < 0


def test_the_policy_receives_no_goal_or_annotation(tmp_path, overrides, monkeypatch):
    payloads, sample_episodes = [], Sampler.sample_episodes

    def record_payload(sampler, snapshot, dialogs, seed):
        payloads.append((sampler.config, dialogs))
        return sample_episodes(sampler, snapshot, dialogs, seed)

    monkeypatch.setattr(Sampler, "sample_episodes", record_payload)
    train_tiny(tmp_path / "run", *overrides, "train.epochs=1")
    turns = [turn for _, dialogs in payloads for dialog in dialogs for turn in dialog.turns]
    assert len(turns) == 6 * 3
    assert all(turn == Turn((), turn.user, "") for turn in turns)
    assert b"Goal" not in pickle.dumps(payloads)


def test_a_run_resumed_within_a_round_is_bit_identical(tmp_path, overrides):
    run, reference_run = tmp_path / "run", tmp_path / "uninterrupted"
    overrides = *overrides, "train.checkpoint_every=1", "train.batch_tokens=300"
    expected = train_tiny(reference_run, *overrides)
    first = next(record for record in read_metrics(reference_run) if record["phase"] == "rl")
    assert {"outcome", "cross_entropy", "state_loss", "policy_loss"} <= first.keys()
    with pytest.raises(CrashError):
        train_tiny(run, *overrides, callback=CrashAfter(first["step"]))
    assert_same_run(run, train_tiny(run, *overrides), reference_run, expected)


@pytest.mark.ray
@pytest.mark.parametrize(("sampler_count", "target"), [(1, "sampler"), (3, "learner")])
def test_ray_with_a_kill_gives_the_weights_of_local_mode(
    tmp_path, overrides, sampler_count, target
):
    overrides = [*overrides, "algorithm.shards=2", "train.test=false", "train.epochs=4"]
    overrides += ["train.checkpoint_every=3", "train.validate_every=4"]
    expected = train_tiny(tmp_path / "local", *overrides)
    overrides = [*TINY_OVERRIDES, *overrides, f"cluster.samplers={sampler_count}"]
    faults = [Fault(target, "KILL", "rl")]
    FaultInjector(overrides, tmp_path / "ray", faults, 3, 0).run_to_completion()
    actual = json.loads((tmp_path / "ray/result.json").read_text())
    assert (actual["weights_sha256"], actual["recoveries"]) == (expected["weights_sha256"], 1)


def test_a_custom_episode_reward_sees_the_goal_states_and_matches(tmp_path, overrides, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "episode_rewards.py").write_text(
        "def count_words(episode, logged, goal):\n"
        "    assert episode.turns[0].belief.matches.startswith('[db_')\n"
        "    assert logged.id == episode.id and 'restaurant' in goal.domains\n"
        "    return sum(len(turn.response) for turn in episode.turns)\n"
    )
    weights = [f"algorithm.{key}=0" for key in ("outcome_weight", "bleu_weight")]
    weights += [f"algorithm.{key}_penalty=0" for key in ("unrequested", "unbooked")]
    custom = "algorithm.episode_reward=episode_rewards:count_words"
    rollout, _ = sample_episodes(ExperimentFixture(*overrides, *weights, custom), dialog_count=1)
    first, second = (sum(len(turn.response) for turn in e.turns) for e in rollout.episodes)
    assert first != second
    for part in rollout, rollout.states:
        by_turn = part.advantages[part.responses.last_index].tolist()
        assert by_turn == [first - second] * 3 + [second - first] * 3


@pytest.mark.slow
def test_the_report_shows_episodes_and_guard_metrics(tmp_path, overrides):
    train_tiny(tmp_path / "run", *overrides, "train.epochs=1")
    page = Path(ray_dialog.report(tmp_path / "run")).read_text(encoding="utf-8")
    assert page.count("> [db_") == 3 * 3
    assert "unrequested slots" in page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.samples=1", "algorithm.samples to be 2 or more, got 1"),
        ("model.context=turn", "model.context to be dialog"),
        ("data.protocol=gold_state", "data.protocol to be end_to_end"),
    ],
)
def test_unsuitable_settings_are_refused(overrides, override, message):
    with pytest.raises(UserError, match=message):
        ExperimentFixture(*overrides, override)
