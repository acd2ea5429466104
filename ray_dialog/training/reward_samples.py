"""Samples from a run's best model on validation turns, with the reward of each token."""

from collections.abc import Sequence

from ray_dialog.algorithms import create_algorithm
from ray_dialog.config.schema import flatten_keys
from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.collation import Batch
from ray_dialog.encoding.packing import encode_dialogs
from ray_dialog.errors import UserError
from ray_dialog.reports.token_rewards import RewardSample
from ray_dialog.rewards.episodes import align_turns
from ray_dialog.rollouts.environment_loading import load_environment_factory
from ray_dialog.storage.consent import Consent
from ray_dialog.storage.models import load_model
from ray_dialog.storage.paths import resolve_path
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.tasks import create_task
from ray_dialog.training.task_data import Scenarios
from ray_dialog.workers.base import Snapshot, WorkerConfig
from ray_dialog.workers.determinism import ThreadCounts
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer

_MAX_DIALOGS, _MAX_TURNS = 3, 24
_END_TOKEN_TEXT = " ⏎"


def sample_token_rewards(directory: RunDirectory, trust: bool = False) -> list[RewardSample]:
    """Sample one response per turn on the CPU. The rewards leave out `algorithm.reward_model`.

    Raises UserError if rewards or data are missing, or if they need consent.
    """
    settings, consent = directory.read_settings(), Consent(directory, trust=trust)
    consent.check_values(flatten_keys(settings.algorithm.model_dump(exclude={"phi"}), "algorithm."))
    algorithm = create_algorithm(settings)
    if not algorithm.has_rl_phase:
        raise UserError("Supervised training has no rewards.")
    if algorithm.samples_episodes and settings.environment.simulator:
        raise UserError("Episodes need environment.simulator, which a report doesn't run.")
    consent.check_data(settings.data)
    consent.check_environment(settings.environment)
    model, task, phi = load_model(directory.path), create_task(settings.data), None
    if algorithm.scores_with_phi or (algorithm.samples_episodes and algorithm.uses_kl):
        phi_key = "algorithm.phi" if settings.algorithm.phi else "model.init_from"
        consent.check_values({phi_key: algorithm.phi_path})
        phi_path = resolve_path(algorithm.phi_path) if algorithm.phi_path else directory.phi
        phi = Snapshot.from_weights(load_model(phi_path).weights)
    dialogs, vocabulary = task.read_split("validation")[:_MAX_DIALOGS], model.spec.vocabulary
    rows = encode_dialogs(dialogs, task, vocabulary, model.spec.settings).rows[:_MAX_TURNS]
    environments = load_environment_factory(settings, task) if algorithm.samples_episodes else None
    threads = ThreadCounts.from_settings(settings.cluster)
    config = WorkerConfig(settings, model.spec, task, threads, algorithm, environments)
    snapshot = Snapshot.from_weights(model.weights)
    if algorithm.samples_episodes:
        return _sample_turn_advantages(config, snapshot, phi, dialogs)
    rollout = Sampler(config, gpus=0).sample_rollout(snapshot, rows, settings.seed)
    batch, context = Batch.from_rows(rollout.rows), config.algorithm_context
    with Scorer(config, gpus=0).use_phi(phi, batch) as phi_outputs:
        responses, rewards = algorithm.compute_token_rewards(phi_outputs, batch, rollout, context)

    samples: dict[int, RewardSample] = {}  # a target's last sample replaces its earlier ones
    columns = responses.split_values(responses.tokens), responses.split_values(rewards)
    for target, token_ids, values in zip(responses.target_index.tolist(), *columns, strict=True):
        pieces = zip(token_ids, vocabulary.decode_pieces(token_ids), values, strict=True)
        tokens = [
            (_END_TOKEN_TEXT if token_id in vocabulary.end_ids else text, reward)
            for token_id, text, reward in pieces
        ]
        reference = batch.references[target]
        samples[target] = RewardSample(reference.user, reference.response, tokens)
    return list(samples.values())[:_MAX_TURNS]


def _sample_turn_advantages(
    config: WorkerConfig, snapshot: Snapshot, phi: Snapshot | None, dialogs: Sequence[Dialog]
) -> list[RewardSample]:
    """Return the turns of one episode per dialog: state, database result and response."""
    scenarios = Scenarios(config.task, "validation", dialogs)
    masked = list(map(config.task.create_evaluator([]).mask_annotations, dialogs))
    rollout = Sampler(config, gpus=0).sample_episodes(snapshot, masked, config.settings.seed)
    rollout = Scorer(config, gpus=0).score_episodes(phi, list(scenarios.values()), rollout)
    advantages = zip(
        *(
            p.advantages[p.responses.last_index].tolist()
            for p in (rollout.states or rollout, rollout)
        ),
        strict=True,
    )
    samples: dict[str, list[RewardSample]] = {}  # a dialog's last episode replaces the others
    for episode in rollout.episodes:
        samples[episode.id] = []
        for _, turn, reference in align_turns(scenarios[episode.id].dialog, episode):
            state_advantage, response_advantage = next(advantages)
            spans = [(turn.response + _END_TOKEN_TEXT, response_advantage)]
            if turn.belief:
                spans[:0] = (turn.belief.state, state_advantage), (f" {turn.belief.matches} ", 0.0)
            samples[episode.id].append(RewardSample(turn.user, reference.response, spans))
    return [sample for turns in samples.values() for sample in turns]
