"""Actor heartbeats and restarts.

A slot has no actor, a starting actor or a ready actor. Ray's automatic restarts are off, because
a learner would restart without its weights and the driver would not be notified.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ray_dialog.distributed.placement_group import ReservedGroup
from ray_dialog.distributed.resources import Pool
from ray_dialog.distributed.restart_tracker import DEATH_CAUSE, RestartTracker
from ray_dialog.errors import RunError
from ray_dialog.workers.allocator import tune_allocator
from ray_dialog.workers.base import MachineInfo, Worker, WorkerConfig
from ray_dialog.workers.learner import Learner

POLL_INTERVAL = 0.5
"""Seconds between two checks of the actors."""
_STARTUP_TIMEOUT_FACTOR = 10
"""An actor's start-up timeout, as a multiple of `cluster.heartbeat_timeout`."""
_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ActorSlot:
    """One worker of a pool, across restarts of its actor."""

    pool: Pool
    name: str
    assigned_bundle: int
    current_bundle: int | None = None
    """Differs from `assigned_bundle` while that bundle has no live node."""
    node_id: str | None = None
    actor: Any = None
    host: str | None = None
    """The IP address of the actor's node; None until the actor is ready."""
    probe_ref: Any = None
    """The pending start-up or heartbeat call."""
    unresponsive_seconds: float = 0.0

    @property
    def is_ready(self) -> bool:
        """Whether the actor has started."""
        return self.host is not None

    @property
    def is_learner(self) -> bool:
        """Whether the slot is in the learner pool."""
        return self.pool.worker_class is Learner

    def stop_actor(self) -> None:
        """Kill the actor, if there is one: a hung actor would otherwise keep its GPU."""
        if self.actor is not None:
            ray.kill(self.actor)
        self.current_bundle = self.node_id = self.actor = self.host = self.probe_ref = None


class _WorkerActor(Worker):
    """A mixin that tunes the allocator for the life of the actor's process."""

    def __init__(self, config: WorkerConfig, gpus: float) -> None:
        tune_allocator()
        super().__init__(config, gpus)


def _create_actor_class(worker_class: type[Worker]) -> Any:
    # The name is kept for the process title, such as ray::Sampler.
    actor_class = type(worker_class.__name__, (_WorkerActor, worker_class), {})
    # Heartbeats have a separate thread, so that a long batch is not mistaken for a hang.
    options: Any = {"num_cpus": 0, "concurrency_groups": {"heartbeat": 1}}
    return ray.remote(**options)(actor_class)


def _describe_actor(worker: Worker) -> tuple[str, MachineInfo]:
    return ray.util.get_node_ip_address(), worker.describe_machine()


class ActorSupervisor:
    """Starts an actor for each worker of `pools` in `group`, and replaces those that fail.

    It has no thread: it acts only during `poll_actors` and `wait_until`.
    """

    def __init__(
        self,
        config: WorkerConfig,
        pools: Sequence[Pool],
        group: ReservedGroup,
        restart_tracker: RestartTracker,
    ) -> None:
        self._config, self._cluster, self._group = config, config.settings.cluster, group
        self._restart_tracker, self._last_poll_time = restart_tracker, time.monotonic()
        self._actor_classes = {pool.name: _create_actor_class(pool.worker_class) for pool in pools}
        bundle_indices = iter(group.bundle_indices)
        self.slots = [
            ActorSlot(pool, f"{pool.name} {index}", next(bundle_indices))
            for pool in pools
            for index in range(pool.size)
        ]
        self.machines: list[tuple[Pool, MachineInfo]] = []
        self.learners_initialized = False
        """Whether no learner has been lost since `Executor.initialize_learners`."""

    def close(self) -> None:
        """Kill all actors."""
        for slot in self.slots:
            slot.stop_actor()

    def get_slots(self, worker_class: type[Worker]) -> list[ActorSlot]:
        """Return the slots of one pool."""
        return [slot for slot in self.slots if slot.pool.worker_class is worker_class]

    def get_ready_slots(self, worker_class: type[Worker]) -> list[ActorSlot]:
        """Return the slots of one pool whose actors have started."""
        return [slot for slot in self.get_slots(worker_class) if slot.is_ready]

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Poll the actors until `condition()` is true.

        Raises RunError, naming `description`, if the missing actors have had no node for
        `cluster.recovery_timeout` seconds.
        """
        elapsed, timeout = 0.0, self._cluster.recovery_timeout
        while not condition():
            seconds = self.poll_actors(min_interval=0)
            missing_slots = [slot for slot in self.slots if not slot.is_ready]
            if all(slot.actor is None for slot in missing_slots):  # start-up has its own timeout
                elapsed += seconds
            if missing_slots and elapsed > timeout:
                gpus = sum(slot.pool.gpus for slot in missing_slots)
                raise RunError(
                    f"The run waited {timeout:g} s for {description}: the cluster has no node "
                    f"with {gpus:g} GPU(s) and a CPU for "
                    f"{', '.join(slot.name for slot in missing_slots)}. Add nodes and repeat the "
                    "command, or raise cluster.recovery_timeout."
                )
            time.sleep(POLL_INTERVAL / 10)

    def poll_actors(self, min_interval: float = POLL_INTERVAL) -> float:
        """Replace failed actors, unless the last poll was under `min_interval` seconds ago.

        Returns the seconds since the last poll, or 0 if this one is skipped. They are capped, so
        that time in which the driver was paused or busy counts toward no timeout.
        """
        now = time.monotonic()
        if now - self._last_poll_time < min_interval:
            return 0.0
        seconds = min(now - self._last_poll_time, 2 * POLL_INTERVAL)
        self._last_poll_time = now
        for slot in self.slots:
            if slot.actor is not None and (cause := self._detect_failure(slot, seconds)):
                # Ray detects a dead node late, and schedules replacements on it until then.
                # Their failures don't count as restarts.
                if slot.is_ready or slot.node_id in self._group.get_live_bundles().values():
                    self.mark_failed(slot, cause)
                else:
                    slot.stop_actor()
        if any(not s.is_ready or s.current_bundle != s.assigned_bundle for s in self.slots):
            self._schedule_actors(self._group.get_live_bundles())
        return seconds

    def mark_failed(self, slot: ActorSlot, cause: str) -> None:
        """Kill the slot's actor and count a restart.

        Learners can't rejoin a process group individually, so all are killed if one fails.
        """
        if slot.is_learner and self.learners_initialized:
            for learner_slot in self.get_slots(Learner):
                learner_slot.stop_actor()
            self.learners_initialized = False
        else:
            slot.stop_actor()
        self._restart_tracker.record_loss(slot.name, cause)

    def _detect_failure(self, slot: ActorSlot, seconds: float) -> str | None:
        """Return the cause if the actor has failed. Send a new probe if it answered the last."""
        try:
            reply = ray.get(slot.probe_ref, timeout=0)
        except GetTimeoutError:
            slot.unresponsive_seconds += seconds
            factor = 1 if slot.is_ready else _STARTUP_TIMEOUT_FACTOR
            timeout = self._cluster.heartbeat_timeout * factor
            return f"was silent for {timeout:g} s" if slot.unresponsive_seconds > timeout else None
        except RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise RunError(f"{slot.name.capitalize()} could not start: {error}") from None
            return DEATH_CAUSE
        if not slot.is_ready:
            slot.host, machine = reply
            self._record_machine(slot.pool, machine)
        slot.probe_ref = slot.actor.heartbeat.options(concurrency_group="heartbeat").remote()
        slot.unresponsive_seconds = 0.0
        return None

    def _record_machine(self, pool: Pool, machine: MachineInfo) -> None:
        if (pool, machine) not in self.machines:
            self.machines.append((pool, machine))
            if pool.gpus and machine.device == "cpu":
                _logger.warning("torch can't use the %s's GPU, so it runs on the CPU.", pool.name)

    def _schedule_actors(self, live_bundles: Mapping[int, str]) -> None:
        """Start each missing actor in its assigned bundle, if that has a live node.

        Otherwise, a CPU worker that the run can't continue without uses the least occupied bundle.
        A sampler or scorer moves back later; a learner stays, to keep its state.
        """
        for slot in self.slots:
            is_assigned_bundle_live = slot.assigned_bundle in live_bundles
            is_on_dead_node = not slot.is_ready and slot.node_id not in live_bundles.values()
            is_displaced = slot.current_bundle != slot.assigned_bundle
            should_move = is_displaced and is_assigned_bundle_live and not slot.is_learner
            if is_on_dead_node or should_move:
                slot.stop_actor()
            if slot.actor is not None:
                continue
            pool_slots = self.get_slots(slot.pool.worker_class)
            is_required = slot.is_learner or all(other.actor is None for other in pool_slots)
            if is_assigned_bundle_live:
                self._start_actor(slot, slot.assigned_bundle, live_bundles)
            elif is_required and live_bundles and not slot.pool.gpus:
                occupied_bundles = [other.current_bundle for other in self.slots]
                self._start_actor(slot, min(live_bundles, key=occupied_bundles.count), live_bundles)

    def _start_actor(self, slot: ActorSlot, bundle: int, live_bundles: Mapping[int, str]) -> None:
        pool, strategy = slot.pool, self._group.get_scheduling_strategy(bundle)
        actor_class = self._actor_classes[pool.name]
        factory = actor_class.options(num_gpus=pool.gpus, scheduling_strategy=strategy)
        slot.actor = factory.remote(self._config.select_for_pool(pool.name), pool.gpus)
        slot.current_bundle, slot.node_id = bundle, live_bundles[bundle]
        slot.probe_ref = slot.actor.__ray_call__.remote(_describe_actor)
        slot.unresponsive_seconds = 0.0
