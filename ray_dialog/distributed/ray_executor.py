"""Calls on Ray actors, retried after actor and node failures.

RLlib's actor manager is not used: it exposes a call's reference only after the call has ended, so
a rollout could not pass from a sampler to a scorer while the driver waits for the learner.
"""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from ray_dialog.config import ClusterSettings
from ray_dialog.distributed.executor import Executor, LearnerLostError, Method, Ref
from ray_dialog.distributed.resources import Pool
from ray_dialog.distributed.supervisor import POLL_INTERVAL, ActorSlot, ActorSupervisor
from ray_dialog.errors import RunError
from ray_dialog.workers.base import MachineInfo, Worker
from ray_dialog.workers.learner import Learner
from ray_dialog.workers.process_group import PeerLostError

_POLLS_BEFORE_RETRY = 3
"""Enough for one round trip of heartbeats, which shows the actors that have died."""


@dataclass(eq=False)
class _Call:
    """An actor call, with everything that is needed to retry it."""

    slot: ActorSlot
    method: Method
    args: tuple[Any, ...]
    object_ref: Any = None
    actor: Any = None
    """The actor that the call was last sent to. `slot` may have a newer one."""
    sent_args: list[Any] = field(default_factory=list)
    """`args` as they were last sent, with each `_Call` replaced by its `object_ref`."""

    def send_to_actor(self) -> None:
        """Start the call on the slot's current actor."""
        self.sent_args = [arg.object_ref if isinstance(arg, _Call) else arg for arg in self.args]
        self.actor = self.slot.actor
        self.object_ref = getattr(self.actor, self.method.__name__).remote(*self.sent_args)

    def iter_dependencies(self) -> Iterator[tuple["_Call", Any]]:
        """Yield each sampler or scorer call in `args`, with the reference that was sent for it."""
        for arg, sent_arg in zip(self.args, self.sent_args, strict=True):
            if isinstance(arg, _Call) and not arg.slot.is_learner:
                yield arg, sent_arg

    def find_blocking_call(self) -> "_Call":
        """Return the innermost unfinished dependency, or this call if there is none."""
        for dependency, object_ref in self.iter_dependencies():
            ready_refs, _ = ray.wait([object_ref], timeout=0, fetch_local=False)
            if not ready_refs:
                return dependency.find_blocking_call()
        return self


class RayExecutor(Executor):
    """Distributes calls round-robin over the ready actors of an `ActorSupervisor`."""

    def __init__(self, supervisor: ActorSupervisor, cluster: ClusterSettings) -> None:
        self._supervisor, self._cluster = supervisor, cluster
        self._call_counts: Counter[type[Worker]] = Counter()

    def initialize_learners(self) -> None:
        supervisor, slots = self._supervisor, self._supervisor.get_slots(Learner)
        supervisor.wait_until(lambda: all(slot.is_ready for slot in slots), "its learners")
        supervisor.learners_initialized = True
        if len(slots) > 1:
            rendezvous_call = self._start_call(slots[0], Learner.open_rendezvous, slots[0].host)
            rendezvous = self.get_result(rendezvous_call)
            calls = [
                self._start_call(slot, Learner.join_group, rank, slot.host, rendezvous)
                for rank, slot in enumerate(slots)
            ]
            for call in self._iter_as_completed(calls):  # the others would wait for a failed one
                self.get_result(call)

    def describe_machines(self) -> list[tuple[Pool, MachineInfo]]:
        return self._supervisor.machines

    def submit_call(self, worker_class: type[Worker], method: Method, *args: Any) -> Ref:
        if worker_class is Learner:
            return self._start_call(self._supervisor.get_slots(Learner)[0], method, *args)
        return self._start_call(self._select_next_slot(worker_class), method, *args)

    def call_learners(self, method: Method, *args: Any) -> list[Any]:
        slots = self._supervisor.get_slots(Learner)
        calls = [self._start_call(slot, method, *args) for slot in slots]
        return [self.get_result(call) for call in calls]

    def put_value(self, value: Any) -> Ref:
        return ray.put(value)

    def get_result(self, ref: Ref) -> Any:
        if not isinstance(ref, _Call):
            return ray.get(ref)
        # A call that crashes its actors reaches `max_restarts` first. This bounds other retries.
        max_attempts = (self._cluster.max_restarts + 2) * len(self._supervisor.slots)
        for _ in range(max_attempts):
            try:
                return self._wait_for_call(ref)
            except RayError as error:
                fault = _unwrap_cluster_fault(error)
            self._recover_call(ref, fault)
        raise RunError(
            f"Ray failed a call of {ref.method.__qualname__} {max_attempts} times: {fault}"
        )

    def _start_call(self, slot: ActorSlot, method: Method, *args: Any) -> _Call:
        if slot.is_learner and not self._supervisor.learners_initialized:
            raise LearnerLostError
        call = _Call(slot, method, args)
        call.send_to_actor()
        return call

    def _select_next_slot(self, worker_class: type[Worker]) -> ActorSlot:
        supervisor, description = self._supervisor, f"a {worker_class.__name__.lower()}"
        supervisor.wait_until(lambda: supervisor.get_ready_slots(worker_class), description)
        slots = supervisor.get_ready_slots(worker_class)
        self._call_counts[worker_class] += 1
        return slots[self._call_counts[worker_class] % len(slots)]

    def _iter_as_completed(self, calls: list[_Call]) -> Iterator[_Call]:
        pending = {call.object_ref: call for call in calls}
        while pending:
            self._supervisor.poll_actors()
            yield from map(pending.pop, ray.wait(list(pending), timeout=POLL_INTERVAL)[0])

    def _wait_for_call(self, call: _Call) -> Any:
        """Return the result. A hung actor also raises RayError, because it is killed."""
        elapsed, timeout = 0.0, self._cluster.call_timeout
        while True:
            elapsed += self._supervisor.poll_actors()
            try:
                return ray.get(call.object_ref, timeout=POLL_INTERVAL)
            except GetTimeoutError:
                if elapsed <= timeout:
                    continue
                blocking_call = call.find_blocking_call()
                if blocking_call.actor is blocking_call.slot.actor:
                    cause = f"did not finish {blocking_call.method.__name__} within {timeout:g} s"
                    self._supervisor.mark_failed(blocking_call.slot, cause)
                    elapsed = 0.0

    def _recover_call(self, call: _Call, fault: BaseException) -> None:
        supervisor = self._supervisor
        for _ in range(_POLLS_BEFORE_RETRY):
            time.sleep(POLL_INTERVAL / 5)
            supervisor.poll_actors(min_interval=0)
        # The only learner call that is safe to repeat computes the gradients of a rollout.
        is_repeatable = not call.slot.is_learner or any(call.iter_dependencies())
        if supervisor.learners_initialized and not is_repeatable:
            supervisor.mark_failed(call.slot, _describe_fault(fault))
        self._retry_call(call)

    def _retry_call(self, call: _Call) -> None:
        for dependency, object_ref in call.iter_dependencies():
            if dependency.object_ref is object_ref:  # else it was retried for another learner
                self._retry_call(dependency)
        if not call.slot.is_learner:
            call.slot = self._select_next_slot(call.slot.pool.worker_class)
        # A snapshot is stored on its learner's node, so it may have been lost with the learner.
        involves_learner = any(
            isinstance(item, _Call) and item.slot.is_learner for item in (call, *call.args)
        )
        if involves_learner and not self._supervisor.learners_initialized:
            raise LearnerLostError
        call.send_to_actor()


def _describe_fault(fault: BaseException) -> str:
    """Return the cause of a learner's loss, with torch's message but not its stack trace."""
    if not isinstance(fault, PeerLostError):
        return "became unreachable"
    message = " ".join(re.split(r"\n(?:Exception raised from|frame #)", str(fault))[0].split())
    return f"failed in torch.distributed ({message:.1000})"


def _unwrap_cluster_fault(error: RayError) -> BaseException:
    """Return the infrastructure failure behind `error`, or raise the worker's own exception."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, RayError | PeerLostError):
        return cause
    cause.add_note("In the actor:\n" + str(error).partition("\n")[2])
    raise cause from None
