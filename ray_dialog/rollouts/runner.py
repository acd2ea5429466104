"""Multi-turn generation: many episodes advance together, each on the policy's own history."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.batching import batch_by_tokens
from ray_dialog.encoding.collation import Batch, PackedResponses
from ray_dialog.encoding.packing import encode_all_turns, encode_last_turns
from ray_dialog.encoding.rows import Row
from ray_dialog.environments.base import SEED_LIMIT, Action, ActionKind
from ray_dialog.environments.factory import EnvironmentFactory, create_scripted_environment
from ray_dialog.environments.hosts import EnvironmentHost
from ray_dialog.models.base import EncoderOutput, Policy, ResponseDecoder
from ray_dialog.models.cpu_layers import use_packed_weights
from ray_dialog.models.generation import generate_responses
from ray_dialog.models.spec import PolicySpec
from ray_dialog.rollouts.requests import ResponseRequest, choose_request_tokens
from ray_dialog.rollouts.rollout import Rollout
from ray_dialog.tasks.base import Task, compute_fingerprint

_MIN_BATCH_TOKENS, _INFERENCE_BATCH_FACTOR = 32_768, 8
"""A decoding step costs little more for many dialogs than for a few, and keeps no activations."""


class _Sample(NamedTuple):
    """The generated ids of one action, and their log-probabilities."""

    tokens: tuple[int, ...]
    log_probs: list[float]


class _Episode:
    """An environment, its latest observation, and the policy's samples so far."""

    def __init__(
        self,
        index: int,
        host: EnvironmentHost,
        dialog: Dialog,
        seed: int = 0,
        request: ResponseRequest | None = None,
    ) -> None:
        self.index, self._request, self._turn_count = index, request, len(dialog.turns)
        self.host = host
        self.samples: dict[ActionKind, list[_Sample]] = {"state": [], "response": []}
        # Copies of a dialog get one seed, so that their rewards differ only by their responses.
        host.start_reset(dialog, compute_fingerprint(f"{seed} {dialog.id}") % SEED_LIMIT)

    def apply_action(self, action: Action, sample: _Sample) -> None:
        self.samples[action.kind].append(sample)
        self.host.start_step(action)

    @property
    def dialog(self) -> Dialog:
        return self.host.wait_for_observation().dialog

    @property
    def is_active(self) -> bool:
        is_done = self.host.wait_for_observation().done
        return not (is_done or (self._request and self._request.is_finished))

    def get_request(self, kind: ActionKind) -> ResponseRequest | None:
        """Return the episode's request if the next action, of `kind`, is its response."""
        is_last_action = kind == "response" and len(self.dialog.turns) == self._turn_count
        return self._request if is_last_action else None


@dataclass(frozen=True)
class DialogRunner:
    """Generation for training, evaluation and serving. It keeps no state between calls."""

    policy: Policy
    spec: PolicySpec
    task: Task
    training_batch_tokens: int = 0
    """`train.batch_tokens`. Where memory allows large training batches, these grow with them."""
    environments: EnvironmentFactory | None = None
    """If None, the inputs of every turn are those of the given dialog."""

    def run_dialogs(self, dialogs: Sequence[Dialog]) -> list[Dialog]:
        """Return `dialogs` with every turn completed greedily.

        A belief is generated unless one is given, and a given response is the prefix of the
        generated one. With `environments`, the result's `reward` is its outcome.
        """
        episodes = self._start_episodes(dialogs, seed=0)
        self._run_episodes(episodes, None)
        return [episode.dialog for episode in episodes]

    def run_requests(self, requests: Sequence[ResponseRequest]) -> None:
        """Generate the responses of `requests` together. Each request receives its own tokens."""
        episodes = [
            _Episode(index, self._create_host(request.first_turn), request.dialog, request=request)
            for index, request in enumerate(requests)
        ]
        self._run_episodes(episodes, None)

    def sample_episodes(self, dialogs: Sequence[Dialog], generator: torch.Generator) -> Rollout:
        """Sample every state and response of an episode for each of `dialogs`.

        The rollout's rows have the contexts that the policy read, and the sampled ids as targets.
        """
        episodes = self._start_episodes(dialogs, generator.initial_seed())
        self._run_episodes(episodes, generator)
        generated = tuple(episode.dialog for episode in episodes)
        states = [sample for episode in episodes for sample in episode.samples["state"]]
        responses = [sample for episode in episodes for sample in episode.samples["response"]]
        rows = encode_all_turns(generated, self.task, self.spec.vocabulary, self.spec.settings)
        sampled_rows = _replace_targets(rows, responses, states)
        return replace(
            _build_rollout(sampled_rows, responses),
            states=_build_rollout(sampled_rows, states) if states else None,
            episodes=generated,
        )

    def _start_episodes(self, dialogs: Sequence[Dialog], seed: int) -> list[_Episode]:
        return [_Episode(i, self._create_host(), dialog, seed) for i, dialog in enumerate(dialogs)]

    def _create_host(self, first_turn: int = 0) -> EnvironmentHost:
        if self.environments:
            return self.environments.create_host()
        return EnvironmentHost(create_scripted_environment(self.task, first_turn))

    def _run_episodes(
        self, episodes: Sequence[_Episode], generator: torch.Generator | None
    ) -> None:
        vocabulary, device = self.spec.vocabulary, next(self.policy.parameters()).device
        encode_incrementally = self.policy.create_incremental_encoder()
        max_tokens = max(_MIN_BATCH_TOKENS, _INFERENCE_BATCH_FACTOR * self.training_batch_tokens)
        with use_packed_weights(self.policy), ExitStack() as stack:
            for episode in episodes:
                stack.callback(episode.host.close)
            while active := [episode for episode in episodes if episode.is_active]:
                histories = [episode.dialog for episode in active]
                rows = encode_last_turns(histories, self.task, vocabulary, self.spec.settings)
                for indices in batch_by_tokens(rows, max_tokens):
                    batch = Batch.from_rows([rows[index] for index in indices], device)
                    members = [active[index] for index in indices]
                    if batch.context.is_cpu:
                        output = encode_incrementally(batch, [episode.index for episode in members])
                    else:  # a GPU encodes a batch again faster than it extends each dialog's cache
                        output = self.policy.encode_batch(batch)
                    self._generate_turn(members, batch, output, generator)

    def _generate_turn(
        self,
        episodes: Sequence[_Episode],
        batch: Batch,
        encoder_output: EncoderOutput,
        generator: torch.Generator | None,
    ) -> None:
        """Generate the current turn of each episode: its state if it needs one, then a response."""
        vocabulary, tracker = self.spec.vocabulary, self.policy.state_tracker

        def generate_actions(kind: ActionKind, decoder: ResponseDecoder, batch: Batch) -> None:
            prefix_tokens = [ids[:-1] for ids in batch.gold.split_values(batch.gold.tokens)]
            prefixes = PackedResponses.from_lists(prefix_tokens, batch.start.device)
            limits, requests = [self.spec.response_limit] * len(episodes), {}
            for index, episode in enumerate(episodes):
                if request := episode.get_request(kind):
                    # The decoder's first input completes the prompt.
                    request.start_response(episode.dialog, batch.rows[index].length + 1)
                    limits[index], requests[index] = request.max_tokens, request
            chooser = partial(choose_request_tokens, requests) if requests else None
            responses, log_probs = generate_responses(
                decoder,
                batch,
                encoder_output,
                torch.tensor(limits),
                1,
                generator,
                prefixes,
                chooser,
            )
            columns = responses.split_values(responses.tokens), responses.split_values(log_probs)
            for episode, ids, values in zip(episodes, *columns, strict=True):
                action = Action(kind, vocabulary.decode(ids))
                episode.apply_action(action, _Sample(tuple(ids), values))

        if tracker is not None and episodes[0].dialog.turns[-1].belief is None:
            generate_actions("state", tracker.decoder, tracker.build_state_batch(batch))
            # The database's answer is the response decoder's first input.
            beliefs = filter(None, (episode.dialog.turns[-1].belief for episode in episodes))
            symbols = vocabulary.encode([belief.matches for belief in beliefs])
            batch = replace(batch, start=batch.start.new_tensor([s.ids[0] for s in symbols]))
        generate_actions("response", self.policy.response_decoder, batch)


def _replace_targets(
    rows: Sequence[Row], responses: Sequence[_Sample], states: Sequence[_Sample]
) -> tuple[Row, ...]:
    """Put the sampled ids in the targets: tokenizing their text again may give other ids."""
    response_ids, state_ids = ((s.tokens for s in samples) for samples in (responses, states))
    sampled_rows = []
    for row in rows:
        targets = (
            target._replace(tokens=ids, keyword=(False,) * len(ids), state=next(state_ids, ()))
            for target, ids in zip(row.targets, response_ids, strict=False)
        )
        sampled_rows.append(replace(row, targets=tuple(targets)))
    return tuple(sampled_rows)


def _build_rollout(rows: tuple[Row, ...], samples: Sequence[_Sample]) -> Rollout:
    responses = PackedResponses.from_lists([sample.tokens for sample in samples], "cpu")
    log_probs = torch.tensor(list(chain.from_iterable(sample.log_probs for sample in samples)))
    return Rollout.from_rows(rows, responses, log_probs)
