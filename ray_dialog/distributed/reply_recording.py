"""An executor that stores the replies that workers get from outside services.

Workers may share no disk with the driver. So a call brings its stored replies, and returns its new
ones, which the driver writes before anything uses the result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ray_dialog.distributed.executor import Executor, Method, Ref
from ray_dialog.distributed.resources import Pool
from ray_dialog.endpoints.replies import RecordedResult, Replies
from ray_dialog.storage.replies import read_replies, write_replies
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.workers.base import MachineInfo, Worker
from ray_dialog.workers.learner import Learner


@dataclass
class _Scope:
    """The calls of one step or evaluation, whose IDs are their indices."""

    name: str
    replies: dict[str, Replies]
    call_count: int = 0


@dataclass(frozen=True)
class _RecordedCall:
    scope: _Scope
    ref: Ref


class RecordingExecutor(Executor):
    """Wraps `executor`, and records the sampler and scorer calls within `record_replies`."""

    def __init__(self, executor: Executor, directory: RunDirectory) -> None:
        self._executor, self._directory = executor, directory
        self._scope: _Scope | None = None

    @contextmanager
    def record_replies(self, name: str) -> Iterator[None]:
        self._scope = _Scope(name, read_replies(self._directory, name))
        try:
            yield
        finally:
            self._scope = None

    def initialize_learners(self) -> None:
        self._executor.initialize_learners()

    def describe_machines(self) -> list[tuple[Pool, MachineInfo]]:
        return self._executor.describe_machines()

    def submit_call(self, worker_class: type[Worker], method: Method, *args: Any) -> Ref:
        scope, submit_call = self._scope, self._executor.submit_call
        if scope is None or worker_class is Learner:
            return submit_call(worker_class, method, *map(self._resolve_argument, args))
        call_id = str(scope.call_count)
        scope.call_count += 1
        refs = (arg.ref if isinstance(arg, _RecordedCall) else arg for arg in args)
        recording = method.__name__, call_id, scope.replies.get(call_id, {})
        return _RecordedCall(
            scope, submit_call(worker_class, Worker.run_recorded_call, *recording, *refs)
        )

    def call_learners(self, method: Method, *args: Any) -> list[Any]:
        return self._executor.call_learners(method, *map(self._resolve_argument, args))

    def get_result(self, ref: Ref) -> Any:
        if not isinstance(ref, _RecordedCall):
            return self._executor.get_result(ref)
        result: RecordedResult = self._executor.get_result(ref.ref)
        if (replies := ref.scope.replies | result.replies) != ref.scope.replies:
            write_replies(self._directory, ref.scope.name, replies)
            ref.scope.replies = replies
        return result.value

    def put_value(self, value: Any) -> Ref:
        return self._executor.put_value(value)

    def _resolve_argument(self, arg: Any) -> Any:
        """Pass a recorded result by value: a retry of its call could get other replies."""
        return self.put_value(self.get_result(arg)) if isinstance(arg, _RecordedCall) else arg
