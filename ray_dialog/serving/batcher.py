"""The queue that groups concurrent requests into batches for one generation thread."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from ray_dialog.serving.completion import Completion

_GATHER_SECONDS = 0.01
"""A batch starts after this long without a new request, so a burst isn't split in two."""

_logger = logging.getLogger(__name__)


class RequestBatcher:
    """Calls `run_batch` on the oldest `batch_size` queued completions, one batch at a time.

    Use it only from the event loop's thread.
    """

    def __init__(self, run_batch: Callable[[Sequence[Completion]], None], batch_size: int) -> None:
        self._run_batch, self._batch_size = run_batch, batch_size
        self._queue: list[Completion] = []
        self._has_arrival = asyncio.Event()

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Process batches until the block exits."""
        with ThreadPoolExecutor(1, "generation") as executor:
            task = asyncio.create_task(self._process_batches(executor))
            try:
                yield
            finally:
                task.cancel()

    def submit_completion(self, completion: Completion) -> None:
        """Queue `completion`, whose `on_progress` then reports its tokens and its end."""
        self._queue.append(completion)
        self._has_arrival.set()

    def cancel_completion(self, completion: Completion) -> None:
        """Dequeue `completion`, or stop it at its next token. A finished one is unaffected."""
        completion.finish_generation("cancelled")
        if completion in self._queue:
            self._queue.remove(completion)

    async def _process_batches(self, executor: ThreadPoolExecutor) -> None:
        while True:
            if not self._queue:
                await self._has_arrival.wait()
            for _ in range(self._batch_size):
                if not self._has_arrival.is_set() or len(self._queue) >= self._batch_size:
                    break
                self._has_arrival.clear()
                await asyncio.sleep(_GATHER_SECONDS)
            await self._process_next_batch(executor)

    async def _process_next_batch(self, executor: ThreadPoolExecutor) -> None:
        batch, self._queue = self._queue[: self._batch_size], self._queue[self._batch_size :]
        try:
            await asyncio.wrap_future(executor.submit(self._run_batch, batch))
        except Exception:  # for example, the device is out of memory; later batches may succeed
            _logger.exception("Generation failed for a batch of %d requests.", len(batch))
        finally:
            for completion in batch:
                completion.finish_generation("error")
