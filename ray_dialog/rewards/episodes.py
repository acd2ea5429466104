"""Rewards of whole episodes, and their assignment to turns."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

from ray_dialog.dialogs import Dialog, Reference, Turn, TurnPosition, iter_turn_positions
from ray_dialog.tasks.call_outcome import classify_calls, count_target_calls

K = TypeVar("K")
Turns = Sequence[Turn]


class AlignedTurn(NamedTuple):
    """A generated turn, and the logged turn at the nearest position."""

    position: TurnPosition
    turn: Turn
    reference: Reference


def align_turns(logged: Dialog, episode: Dialog) -> list[AlignedTurn]:
    """Pair each target turn of `episode` with a turn that follows the same user turn in the log."""
    exchanges = defaultdict[int, list[Reference]](list)
    positions = iter_turn_positions(logged.turns)
    for (exchange, _), reference in zip(positions, logged.iter_references(), strict=True):
        exchanges[exchange].append(reference)
    aligned = []
    for position, turn in zip(iter_turn_positions(episode.turns), episode.turns, strict=True):
        if turn.is_target:
            references = exchanges[min(position.exchange, len(exchanges) - 1)]
            reference = references[min(position.offset, len(references) - 1)]
            aligned.append(AlignedTurn(position, turn, reference))
    return aligned


def subtract_other_episodes(rewards: Sequence[Mapping[K, float]]) -> list[list[float]]:
    """Subtract from each episode's reward at a key the mean of the others that have that key."""

    def compute_advantage(index: int, key: K) -> float:
        others = (other for n, other in enumerate(rewards) if n != index and key in other)
        return fmean([rewards[index][key] - other[key] for other in others] or [0.0])

    return [[compute_advantage(n, key) for key in values] for n, values in enumerate(rewards)]


def compute_episode_advantages(rewards: Sequence[float]) -> list[float]:
    """Subtract from each of k episodes' `rewards` the mean of the other k − 1."""
    return [value for [value] in subtract_other_episodes([{None: r} for r in rewards])]


def compute_call_credits(
    logged: Dialog, episodes: Sequence[Sequence[AlignedTurn]]
) -> list[list[float]]:
    """Return each turn's term of `compute_call_outcome`, minus the other episodes' at its position.

    The terms are not clamped as the outcome is, so episodes that all fail still have a gradient.
    """
    logged_count = max(1, count_target_calls(logged.turns))
    rewards = []
    for turns in episodes:
        counts = classify_calls(logged.turns, [aligned.turn for aligned in turns])
        pairs = zip(turns, counts, strict=True)
        rewards.append({aligned.position: c.net_count / logged_count for aligned, c in pairs})
    return subtract_other_episodes(rewards)


def compute_turn_credits(
    episodes: Sequence[Turns],
    compute_outcome: Callable[[Turns], float],
    field: Literal["response", "belief"],
) -> list[list[float]]:
    """Return the credit of `field` at each turn of k ≥ 2 episodes of one dialog, as [k][turns].

    It is the episode's outcome minus the mean outcome when only that value is replaced by each
    other episode's at the same turn.
    """

    def compute_credit(index: int, turn_index: int, outcome: float) -> float:
        turns, differences = list(episodes[index]), []
        turn = turns[turn_index]
        for other in (*episodes[:index], *episodes[index + 1 :]):
            turns[turn_index] = replace(turn, **{field: getattr(other[turn_index], field)})
            differences.append(
                0.0 if turns[turn_index] == turn else outcome - compute_outcome(turns)
            )
        return fmean(differences)

    outcomes = list(map(compute_outcome, episodes))
    return [
        [compute_credit(index, turn_index, outcomes[index]) for turn_index in range(len(turns))]
        for index, turns in enumerate(episodes)
    ]
