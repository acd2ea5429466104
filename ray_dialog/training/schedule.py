"""Every step of a run, computed in advance, so that resuming needs only the step count.

A stage is a sequence of rounds. A round takes the algorithm's phases in turn over the same
batches: supervised (`lm`) steps, then `rl` steps that all sample from one snapshot.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from math import ceil
from typing import Any, Literal

import numpy as np

from ray_dialog.algorithms import create_algorithm
from ray_dialog.algorithms.base import Algorithm, Phase
from ray_dialog.algorithms.supervised import Supervised
from ray_dialog.config import Settings, TrainSettings
from ray_dialog.encoding.batching import Indices, batch_by_count, batch_by_tokens
from ray_dialog.encoding.rows import Row, get_row_sizes
from ray_dialog.errors import UserError
from ray_dialog.training.settings import resolve_settings
from ray_dialog.workers.determinism import derive_seed

Stage = Literal["phi", "main"]


@dataclass(frozen=True, slots=True)
class Step:
    """One optimizer update. `epoch` and `round` count from 1 within the stage."""

    stage: Stage
    epoch: int
    round: int
    phase: Phase
    row_indices: Indices
    turn_count: int
    lr: float
    mean_token_count: float
    """The stage's mean target tokens per batch, relative to which the update is weighted."""
    seed: int
    validate: bool = False
    number: int = 0
    """Counts from 1 over the whole run."""

    @property
    def phase_key(self) -> tuple[Stage, int, Phase]:
        """Equal for the steps of one phase of one round."""
        return self.stage, self.round, self.phase


def plan_steps(settings: Settings, rows: Sequence[Row]) -> list[Step]:
    """Return the steps of φ's stage, if the run has one, and then those of the main stage."""
    settings, algorithm = resolve_settings(settings), create_algorithm(settings)
    max_steps, steps = settings.train.max_steps, []
    if algorithm.trains_phi:
        max_phi_steps = _get_max_phi_steps(settings.train, algorithm)
        steps = _plan_stage("phi", Supervised(settings), max_phi_steps, settings, rows)
    max_main_steps = None if max_steps is None else max_steps - len(steps)
    steps += _plan_stage("main", algorithm, max_main_steps, settings, rows)
    return [replace(step, number=number) for number, step in enumerate(steps, 1)]


def describe_phi_stage(settings: Settings) -> dict[str, Any]:
    """Return what determines φ: runs on the same data with equal results train the same bits."""
    main_stage_keys = {"epochs", "lr", "max_steps", "checkpoint_every"}
    main_stage_keys |= {"select_by", "select_phi", "test"}
    loss_keys = {"response_weight", "span_weight"}
    rounding_keys = {"learners", "micro_batches", "precision", "lm_threads", "gpus_per_learner"}
    max_phi_steps = _get_max_phi_steps(settings.train, create_algorithm(settings))
    resolved_settings = resolve_settings(settings)
    return settings.model_dump(exclude={"data": {"path"}, "train": main_stage_keys}) | {
        "environment": resolved_settings.environment.model_dump(),
        "algorithm": settings.algorithm.model_dump(include=loss_keys),
        "cluster": settings.cluster.model_dump(include=rounding_keys),
        "stage": [resolved_settings.train.phi_lr, max_phi_steps],
    }


def count_epochs_seen(steps: Sequence[Step], rows: Sequence[Row]) -> list[float]:
    """Return the main stage's epochs after each step. Only a round's first phase sees new data."""
    first_phase = next(step.phase for step in steps if step.stage == "main")
    new_turns = (s.turn_count if (s.stage, s.phase) == ("main", first_phase) else 0 for s in steps)
    epoch_turns = int(get_row_sizes(rows).turn_count.sum())
    return [turn_count / epoch_turns for turn_count in accumulate(new_turns)]


def _get_max_phi_steps(train: TrainSettings, algorithm: Algorithm) -> int | None:
    """Divide `train.max_steps` between the stages, in proportion to their unlimited lengths."""
    phase_count = len(algorithm.phases)
    if train.max_steps is None:
        return None
    if train.max_steps <= phase_count:
        raise UserError(
            f"train.max_steps must be at least {phase_count + 1} to train φ and then the policy, "
            f"got {train.max_steps}. Raise it, or name a trained model as algorithm.phi."
        )
    fraction = train.phi_epochs / (train.phi_epochs + train.epochs * phase_count)
    return min(max(1, round(fraction * train.max_steps)), train.max_steps - phase_count)


def _plan_stage(
    stage: Stage,
    algorithm: Algorithm,
    max_steps: int | None,
    settings: Settings,
    rows: Sequence[Row],
) -> list[Step]:
    train, phases, sizes = settings.train, algorithm.phases, get_row_sizes(rows)
    max_batches = None if max_steps is None else ceil(max_steps / len(phases))
    rounds: dict[tuple[int, int], list[Indices]] = {}
    for key, batch in islice(_iter_batches(stage, algorithm, settings, rows), max_batches):
        rounds.setdefault(key, []).append(batch)
    token_counts = [sizes.target_tokens[b].sum() for batches in rounds.values() for b in batches]
    mean_tokens = float(sum(token_counts) / len(token_counts))
    learning_rates = _iter_learning_rates(stage, len(token_counts), train)

    steps: list[Step] = []
    lr = 0.0
    for number, ((epoch, _), batches) in enumerate(rounds.items(), 1):
        for phase in phases:
            for index, batch in enumerate(batches):
                if phase == phases[0]:  # a second phase keeps the first one's last rate
                    lr = next(learning_rates)
                turns = int(sizes.turn_count[batch].sum())
                seed = derive_seed(settings.seed, stage, number, phase, index)
                steps.append(Step(stage, epoch, number, phase, batch, turns, lr, mean_tokens, seed))
    steps = steps[:max_steps]
    for epoch, last_index in {step.epoch: index for index, step in enumerate(steps)}.items():
        if epoch % train.validate_every == 0 or last_index == len(steps) - 1:
            steps[last_index] = replace(steps[last_index], validate=True)
    return steps


def _iter_batches(
    stage: Stage, algorithm: Algorithm, settings: Settings, rows: Sequence[Row]
) -> Iterator[tuple[tuple[int, int], Indices]]:
    """Yield ((epoch, round index within the epoch), batch)."""
    train, epochs_key = settings.train, "phi_epochs" if stage == "phi" else "epochs"
    for epoch in range(1, getattr(train, epochs_key) + 1):
        rng = np.random.default_rng(derive_seed(settings.seed, stage, "order", epoch))
        if train.batch_turns:
            batches = batch_by_count(rows, train.batch_turns, rng)
        else:
            batches = batch_by_tokens(rows, train.batch_tokens, rng)
        try:
            train.check_step_count(epochs_key, len(batches) * len(algorithm.phases))
        except ValueError as error:
            raise UserError(f"Bad settings: {error}.") from None
        round_length = algorithm.get_round_length(len(batches))
        if not (isinstance(round_length, int) and round_length >= 1):
            raise UserError(
                f"algorithm.name: get_round_length({len(batches)}) of {settings.algorithm.name} "
                f"returned {round_length!r}; expected a positive integer."
            )
        for index, batch in enumerate(batches):
            yield (epoch, index // round_length), batch


def _iter_learning_rates(stage: Stage, batch_count: int, train: TrainSettings) -> Iterator[float]:
    """Yield a linear warm-up to the stage's peak rate, and then `train.decay`."""
    peak_lr = train.phi_lr if stage == "phi" else train.lr
    assert peak_lr is not None, "the settings must be resolved"
    warmup_count = int(train.warmup * batch_count)
    for index in range(batch_count):
        if index < warmup_count:
            yield peak_lr * (index + 1) / warmup_count
        elif train.decay == "linear":
            yield peak_lr * (batch_count - index) / (batch_count - warmup_count)
        else:
            yield peak_lr
