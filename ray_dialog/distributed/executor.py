"""The interface through which a run calls its workers, and its in-process implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ray_dialog.distributed.resources import Pool
from ray_dialog.workers.base import MachineInfo, Worker, WorkerConfig
from ray_dialog.workers.determinism import TORCH_STATE_LOCK
from ray_dialog.workers.learner import Learner

Ref = Any
"""A handle to a result that may be pending. Passed as an argument, it arrives as its value."""
Method = Callable[..., Any]
"""An unbound method of a worker class."""


class LearnerLostError(Exception):
    """The learners' state is lost. `Executor.initialize_learners` gives new, empty learners."""


class Executor(ABC):
    """Runs worker methods. The calls of a lost sampler or scorer are retried transparently."""

    @abstractmethod
    def initialize_learners(self) -> None:
        """Block until all learners are running and have joined one process group."""

    @abstractmethod
    def describe_machines(self) -> list[tuple[Pool, MachineInfo]]:
        """Return the distinct hardware on which each pool's workers have run so far."""

    @abstractmethod
    def submit_call(self, worker_class: type[Worker], method: Method, *args: Any) -> Ref:
        """Start `method` on the next sampler or scorer, or on the first learner."""

    @abstractmethod
    def call_learners(self, method: Method, *args: Any) -> list[Any]:
        """Run `method` on every learner, and return the results in rank order."""

    @abstractmethod
    def get_result(self, ref: Ref) -> Any:
        """Block until `ref` is ready, and return its value."""

    @abstractmethod
    def put_value(self, value: Any) -> Ref:
        """Store a large `value` once, for use as an argument of many calls."""

    def record_replies(self, name: str) -> AbstractContextManager[None]:
        """Return a context whose calls store their outside replies as `name`, if the run has any.

        A repeat of the context must submit the same calls in the same order.
        """
        return nullcontext()


class LocalExecutor(Executor):
    """One worker per pool, in this process. Calls are synchronous, so a `Ref` is its value."""

    def __init__(self, config: WorkerConfig, pools: Sequence[Pool]) -> None:
        self._pools = pools
        with TORCH_STATE_LOCK:
            self._workers = {p.worker_class: p.worker_class(config, p.gpus) for p in pools}

    def initialize_learners(self) -> None:
        pass

    def describe_machines(self) -> list[tuple[Pool, MachineInfo]]:
        return [(pool, self._workers[pool.worker_class].describe_machine()) for pool in self._pools]

    def submit_call(self, worker_class: type[Worker], method: Method, *args: Any) -> Ref:
        # A heartbeat releases the whole process's free memory, so one worker's is enough.
        self._workers[self._pools[0].worker_class].heartbeat()
        with TORCH_STATE_LOCK:  # another thread may be training too
            return method(self._workers[worker_class], *args)

    def call_learners(self, method: Method, *args: Any) -> list[Any]:
        return [self.submit_call(Learner, method, *args)]

    def get_result(self, ref: Ref) -> Any:
        return ref

    def put_value(self, value: Any) -> Ref:
        return value
