"""Rollout prefetching, which keeps samplers and scorers ahead of an in-order consumer."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from ray_dialog.dialogs import Dialog, Scenario
from ray_dialog.distributed.executor import Executor, Method, Ref
from ray_dialog.encoding.batching import split_evenly
from ray_dialog.encoding.rows import Row
from ray_dialog.workers.determinism import derive_seed
from ray_dialog.workers.sampler import Sampler
from ray_dialog.workers.scorer import Scorer

T = TypeVar("T")


def prefetch_items(items: Iterable[T], depth: int) -> Iterator[T]:
    """Yield the lazy iterable `items` in order, evaluating up to `depth` items in advance."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > depth:
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()


def submit_rollout(
    executor: Executor,
    snapshot: Ref,
    phi: Ref,
    rows: Sequence[Row],
    seed: int,
    shard_count: int,
    scenarios: Sequence[Scenario] = (),
) -> Ref:
    """Sample `rows` in shards and pass them by reference to a scorer. Return the scorer's call.

    Seeds depend on `shard_count`, which is a setting, and not on the number of samplers.
    `scenarios` hold the dialogs of `rows`, for a reward model.
    """
    shards = _submit_shards(executor, Sampler.sample_rollout, snapshot, rows, seed, shard_count)
    return executor.submit_call(Scorer, Scorer.score_episodes, phi, scenarios, *shards)


def submit_episodes(
    executor: Executor,
    snapshot: Ref,
    phi: Ref,
    dialogs: Sequence[Dialog],
    scenarios: Sequence[Scenario],
    seed: int,
    shard_count: int,
) -> Ref:
    """Like `submit_rollout`. Samplers get the masked `dialogs`, and only the scorer `scenarios`."""
    shards = _submit_shards(executor, Sampler.sample_episodes, snapshot, dialogs, seed, shard_count)
    return executor.submit_call(Scorer, Scorer.score_episodes, phi, scenarios, *shards)


def _submit_shards(
    executor: Executor, method: Method, snapshot: Ref, items: Sequence[T], seed: int, count: int
) -> list[Ref]:
    return [
        executor.submit_call(Sampler, method, snapshot, items[part], derive_seed(seed, index))
        for index, part in enumerate(split_evenly(len(items), min(count, len(items))))
    ]
