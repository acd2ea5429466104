"""The base class of workers. A worker holds no corpus: each call brings its rows and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple, Self, TypeVar
from uuid import UUID, uuid4

import torch

from ray_dialog.algorithms.base import Algorithm, AlgorithmContext
from ray_dialog.config import Settings
from ray_dialog.endpoints.replies import RecordedResult, Replies, ReplyLog, use_reply_log
from ray_dialog.environments.factory import EnvironmentFactory
from ray_dialog.environments.simulator import SimulatedUser
from ray_dialog.models.base import Policy
from ray_dialog.models.factory import build_policy, import_backbone_class
from ray_dialog.models.spec import PolicySpec, Weights
from ray_dialog.models.weights import borrow_weights, load_weights
from ray_dialog.rewards.reward_model import RewardModel
from ray_dialog.tasks.base import Task
from ray_dialog.workers.allocator import release_free_memory
from ray_dialog.workers.determinism import ThreadCounts, get_cpu_name, use_deterministic_mode

T = TypeVar("T")
_MEMORY_RELEASE_SECONDS = 45.0


@dataclass(frozen=True)
class WorkerConfig:
    """The picklable description from which every worker of a run builds itself."""

    settings: Settings
    spec: PolicySpec
    task: Task
    threads: ThreadCounts
    algorithm: Algorithm | None = None
    """None for workers that only evaluate."""
    environments: EnvironmentFactory | None = None
    reward_model: RewardModel | None = None

    @property
    def calls_endpoints(self) -> bool:
        """Whether workers get replies from outside services, which the run must store."""
        return any(service.calls_endpoint for service in self._get_services())

    def check_services(self) -> None:
        """Raise RunError if the endpoint of a judge or a simulated user gives no usable reply."""
        for service in self._get_services():
            service.check_available()

    def _get_services(self) -> list[RewardModel | SimulatedUser]:
        user = self.environments.simulated_user if self.environments else None
        return [service for service in (self.reward_model, user) if service]

    def select_for_pool(self, pool_name: str) -> Self:
        """Drop the weights and API keys that a `sampler`, `scorer` or `learner` doesn't use."""
        environments = self.environments
        if environments and pool_name != "sampler":
            environments = environments.drop_simulated_user()
        reward_model = self.reward_model if pool_name == "scorer" else None
        return replace(self, environments=environments, reward_model=reward_model)

    @property
    def algorithm_context(self) -> AlgorithmContext:
        """The argument of the algorithm's sampling and scoring methods."""
        return AlgorithmContext(self.task, self.spec, self.environments)


class Snapshot(NamedTuple):
    """An immutable version of a policy's weights."""

    version: UUID
    """Lets a worker on a GPU skip copying weights that it already holds."""
    weights: Weights

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        """Give `weights` a new version."""
        return cls(uuid4(), weights)


class MachineInfo(NamedTuple):
    """The hardware on which a worker computes."""

    cpu: str
    device: str


class Worker:
    """Owns one policy instance, on a GPU if `gpus` is not 0 and one is visible."""

    def __init__(self, config: WorkerConfig, gpus: float) -> None:
        self.config = config
        self.device = "cuda" if gpus and torch.cuda.is_available() else "cpu"
        self._snapshot_version: UUID | None = None
        self._last_release_time = monotonic()
        if not config.spec.settings.is_lstm:
            import_backbone_class(config.spec)  # slow, so all actors do it in parallel at start-up

    def describe_machine(self) -> MachineInfo:
        """Return the CPU model and the device."""
        return MachineInfo(get_cpu_name(), self.device)

    def heartbeat(self) -> None:
        """Answer a liveness check, busy or idle, and release free memory periodically."""
        if monotonic() - self._last_release_time > _MEMORY_RELEASE_SECONDS:
            self._last_release_time = monotonic()
            release_free_memory()

    def run_recorded_call(
        self, method_name: str, call_id: str, stored_replies: Replies, *args: Any
    ) -> RecordedResult:
        """Call a method with a `ReplyLog` of `stored_replies`. `args` may be recorded results."""
        log, values = ReplyLog(stored_replies), []
        replies: dict[str, Replies] = {}
        for arg in args:
            result = arg if isinstance(arg, RecordedResult) else RecordedResult(arg, {})
            replies |= result.replies
            values.append(result.value)
        with use_reply_log(log):
            value = getattr(self, method_name)(*values)
        return RecordedResult(
            value, replies | ({call_id: dict(log.replies)} if log.replies else {})
        )

    @cached_property
    def algorithm(self) -> Algorithm:
        """The algorithm of a training run."""
        assert self.config.algorithm is not None, "WorkerConfig.algorithm is needed for training"
        return self.config.algorithm

    @cached_property
    def policy(self) -> Policy:
        """The worker's model, whose weights come from a snapshot or a checkpoint."""
        with use_deterministic_mode(self.config.threads.worker):
            return build_policy(self.config.spec).to(self.device).eval()

    def use_precision(self) -> torch.autocast:
        """Return a context that applies `cluster.precision`."""
        is_bf16 = self.config.settings.cluster.precision == "bf16"
        return torch.autocast(self.device, torch.bfloat16, enabled=is_bf16)

    @contextmanager
    def use_inference_mode(self) -> Iterator[None]:
        """Compute deterministically, at `cluster.precision` and without gradients."""
        thread_count = self.config.threads.worker
        with use_deterministic_mode(thread_count), self.use_precision(), torch.no_grad():
            yield

    @contextmanager
    def use_snapshot(self, snapshot: Snapshot) -> Iterator[Policy]:
        """Yield the policy with the snapshot's weights: borrowed on a CPU, copied to a GPU."""
        if self.device == "cpu":
            with borrow_weights(self.policy, snapshot.weights):
                yield self.policy
            return
        if snapshot.version != self._snapshot_version:
            load_weights(self.policy, snapshot.weights)
            self._snapshot_version = snapshot.version
        yield self.policy


def move_to_device(value: T, device: str) -> T:
    """Move the tensors in nested named tuples, dataclasses and dicts. Other values are shared."""
    nested: Any = value
    if isinstance(value, torch.Tensor):
        nested = value.to(device)
    elif isinstance(value, dict):
        nested = {key: move_to_device(item, device) for key, item in value.items()}
    elif hasattr(value, "_fields"):
        nested = nested._make(move_to_device(item, device) for item in nested)
    elif is_dataclass(value):
        members = {field.name: getattr(value, field.name) for field in fields(value)}
        nested = replace(nested, **move_to_device(members, device))
    return nested
