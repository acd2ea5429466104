"""Runs that join a multi-node cluster with fake GPUs."""

import os
import shutil
import signal
import socket
import time
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import torch

import ray_dialog
from benchmarks.faults import find_processes_by_title, start_local_cluster
from ray_dialog.algorithms import MixedPg
from ray_dialog.distributed.executor import LearnerLostError
from ray_dialog.distributed.launch import start_executor
from ray_dialog.distributed.restart_tracker import RestartTracker
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.training.callbacks import TrainerCallback
from ray_dialog.workers.base import Snapshot, WorkerConfig
from ray_dialog.workers.sampler import Sampler
from tests.clusters import FAST_HEALTH_CHECKS, LONG_TIMEOUT, LONG_TIMEOUT_OVERRIDES
from tests.custom_code import CUSTOM_CODE_OVERRIDES, import_driver_only_module
from tests.helpers import (
    ExperimentFixture,
    assert_same_run,
    make_multiwoz_overrides,
    read_metrics,
    train_tiny,
    wait_until,
)

POOL_NAMES = "sampler", "scorer", "learner"
CPU_ONLY = [f"cluster.gpus_per_{name}=0" for name in POOL_NAMES]


@pytest.fixture(scope="module")
def cluster():
    head_options = {"num_cpus": 2} | FAST_HEALTH_CHECKS
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")  # Ray rejects more GPUs than this variable lists
        with start_local_cluster(head_options, {"num_cpus": 2, "num_gpus": 2}) as local_cluster:
            yield local_cluster


@pytest.fixture
def cluster_overrides(cluster):
    cluster.restore_nodes()
    address = f"cluster.address={cluster.address}"
    return "cluster.mode=ray", address, "cluster.samplers=1", *LONG_TIMEOUT_OVERRIDES


def start_test_executor(*overrides):
    return start_executor(ExperimentFixture(*overrides).config, RestartTracker(max_restarts=5))


def override_cluster_settings(target, **values):
    """Change a running executor's or supervisor's timeouts, to limit a short one to one call."""
    target._cluster = target._cluster.model_copy(update=values)


class LearnerKiller(TrainerCallback):
    """Kills one of two learners, by rank, once after each step in `ranks_by_step`."""

    def __init__(self, ranks_by_step):
        self.ranks_by_step = ranks_by_step
        self.local_addresses = set()

    def on_step(self, record):
        if record["step"] not in self.ranks_by_step:
            return
        wait_until(lambda: len(find_processes_by_title("ray::Learner")) == 2, LONG_TIMEOUT)
        listener_counts = {}
        for learner in find_processes_by_title("ray::Learner"):
            connections = learner.net_connections()
            self.local_addresses.update(connection.laddr.ip for connection in connections)
            listener_counts[learner] = [c.status for c in connections].count(psutil.CONN_LISTEN)
        # Rank 0 has one more listening socket, for the rendezvous.
        learners = sorted(listener_counts, key=listener_counts.get, reverse=True)
        learner = learners[self.ranks_by_step.pop(record["step"])]
        learner.send_signal(signal.SIGKILL)
        wait_until(lambda: not find_processes_by_title("ray::Learner", [learner]), LONG_TIMEOUT)


@pytest.mark.ray
def test_two_learners_match_one_and_survive_the_loss_of_either(cluster_overrides, tmp_path):
    # Batches have 1 to 3 rows: some divide unevenly, and some leave a learner without a row.
    overrides = "model.dropout=0", "train.batch_tokens=800", "train.checkpoint_every=2"
    overrides += ("train.epochs=1",)
    steps = ExperimentFixture(*overrides).experiment.steps
    assert {1, 3} <= {len(step.row_indices) for step in steps}
    train_tiny(tmp_path / "one", *overrides)
    overrides += ("cluster.learners=2",)
    expected = train_tiny(tmp_path / "local", *overrides)

    killer = LearnerKiller({3: 0, 7: 1})
    run = tmp_path / "two"
    result = train_tiny(
        run, *overrides, *cluster_overrides, callback=killer
    )  # the default GPU plan

    assert result["weights_sha256"] == expected["weights_sha256"]
    events = RunDirectory(run).read_recovery_events()
    assert [event["process"] for event in events] == ["learner 0", "learner 1"]
    # Rounding may flip a sampled token, so test_learner.py compares RL gradients on one rollout.
    for key, step_count, tolerance in [("grad_norm", 5, 1e-5), ("cross_entropy", None, 1e-4)]:
        expected_values, actual_values = (
            [record[key] for record in read_metrics(directory)[:step_count]]
            for directory in (tmp_path / "one", run)
        )
        assert actual_values == pytest.approx(expected_values, rel=tolerance)
    assert killer.local_addresses
    assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in killer.local_addresses)


@pytest.mark.ray
def test_scorers_get_a_dedicated_gpu_and_a_lost_gpu_node_is_reported(
    cluster, cluster_overrides, caplog
):
    import ray

    overrides = "cluster.scorers=2", "cluster.gpus_per_scorer=0.5", "cluster.gpus_per_sampler=0.5"
    overrides += ("cluster.gpus_per_learner=0",)
    with start_test_executor(*cluster_overrides, *overrides) as executor:
        supervisor = executor._supervisor
        supervisor.wait_until(lambda: all(slot.is_ready for slot in supervisor.slots), "all actors")
        gpu_ids = {
            slot.name: ray.get(slot.actor.__ray_call__.remote(lambda _: ray.get_gpu_ids()))
            for slot in supervisor.slots
        }
        assert gpu_ids["scorer 0"] == gpu_ids["scorer 1"] != gpu_ids["sampler 0"]
        assert [len(gpu_ids[f"{name} 0"]) for name in POOL_NAMES] == [1, 1, 0]
        assert torch.cuda.is_available() or "torch can't use the scorer's GPU" in caplog.text

        (node,) = cluster.worker_nodes
        cluster.kill_node(node)
        cluster.wait_for_node_death(node)
        gpu_slots = [slot for slot in supervisor.slots if slot.pool.gpus]
        supervisor.wait_until(lambda: not any(slot.is_ready for slot in gpu_slots), "the failures")
        override_cluster_settings(supervisor, recovery_timeout=1)
        with pytest.raises(ray_dialog.RunError, match=r"no node with 1.5 GPU\(s\).*scorer 0"):
            executor.get_result(executor.submit_call(Sampler, Sampler.describe_machine))

        cluster.restore_nodes()
        override_cluster_settings(supervisor, recovery_timeout=LONG_TIMEOUT)
        assert executor.get_result(executor.submit_call(Sampler, Sampler.describe_machine)).cpu


@pytest.mark.ray
def test_a_labeled_node_runs_only_its_kind_of_worker(cluster, cluster_overrides):
    overrides = *cluster_overrides, *(f"cluster.gpus_per_{name}=1" for name in POOL_NAMES)
    labels = {"ray-dialog-role": "scorer"}
    with cluster.add_temporary_node(num_cpus=2, num_gpus=4, labels=labels) as node:
        with start_test_executor(*overrides) as executor:
            slots = executor._supervisor.slots
            assert [slot.name for slot in slots if slot.node_id == node.node_id] == ["scorer 0"]
        infeasible = "cluster.samplers=2", "cluster.placement_timeout=1"
        with pytest.raises(ray_dialog.UserError, match="runs only that kind of worker"):
            start_test_executor(*overrides, *infeasible).__enter__()


@pytest.mark.ray
def test_actors_read_no_data_backbone_or_custom_module_from_disk(
    cluster_overrides, multiwoz_directory, backbone, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_DIALOG_CACHE", str(tmp_path / "cache"))
    model_directory = shutil.copytree(backbone("t5"), tmp_path / "t5")
    overrides = *make_multiwoz_overrides(multiwoz_directory), f"model.name={model_directory}"
    overrides += "train.max_steps=4", "model.max_response_tokens=6", "train.test=false"
    overrides += CUSTOM_CODE_OVERRIDES

    class InputRemover(TrainerCallback):
        def on_activity(self, activity):
            if activity == "starting":
                for path in (model_directory, multiwoz_directory, os.environ["RAY_DIALOG_CACHE"]):
                    shutil.rmtree(path)

    run, local_run = tmp_path / "run", tmp_path / "local"
    with import_driver_only_module(tmp_path):
        expected = train_tiny(local_run, *overrides)
        result = train_tiny(run, *overrides, *cluster_overrides, *CPU_ONLY, callback=InputRemover())
    assert_same_run(run, result, local_run, expected)
    assert read_metrics(run)[-1]["advantage_scale"] == 0.5


@pytest.mark.ray
def test_an_infeasible_request_times_out_and_names_its_setting(cluster_overrides, tmp_path):
    overrides = "cluster.scorers=3", "cluster.gpus_per_scorer=1", "cluster.placement_timeout=1"
    with pytest.raises(ray_dialog.UserError, match=r"3 GPU\(s\) needed.*gpus_per_scorer=1"):
        train_tiny(tmp_path, *cluster_overrides, *overrides)


@pytest.mark.ray
def test_an_exception_is_not_retried_and_a_hanging_call_exhausts_the_restarts(cluster_overrides):
    fixture = ExperimentFixture(*cluster_overrides, *CPU_ONLY)
    config = WorkerConfig(fixture.settings, fixture.spec, fixture.task, fixture.config.threads)
    restart_tracker = RestartTracker(max_restarts=1)

    class HangsWhenUnpickled:
        def __reduce__(self):
            return time.sleep, (3600,)

    with start_executor(config, restart_tracker) as executor:

        def predict_no_turns(snapshot):
            call = executor.submit_call(Sampler, Sampler.predict_turns, snapshot, [], True)
            return executor.get_result(call)

        snapshot = executor.put_value(Snapshot.from_weights(fixture.experiment.initial_weights))
        with pytest.raises(ValueError, match="empty") as raised:
            predict_no_turns(snapshot)
        assert "in from_rows" in raised.value.__notes__[0]
        assert not restart_tracker.events

        override_cluster_settings(executor, call_timeout=1)
        with pytest.raises(ray_dialog.RunError, match="did not finish predict_turns within 1 s"):
            predict_no_turns(HangsWhenUnpickled())
    assert len(restart_tracker.events) == 1


def test_an_exception_in_a_worker_names_the_batch_and_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(MixedPg, "score_rollout", lambda *_: 1 / 0)
    with pytest.raises(ray_dialog.RunError, match=r"Step 1 failed on dialogs train-\d.*ZeroDiv"):
        train_tiny(tmp_path, "algorithm.name=mixed_pg")


def test_an_unreachable_address_is_rejected(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"cluster.address=127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(ray_dialog.UserError, match="can't join Ray"):
            train_tiny(tmp_path, "cluster.mode=ray", address)


def test_a_ray_client_address_is_rejected_with_the_alternative(tmp_path):
    with pytest.raises(ray_dialog.UserError, match=r"Ray Client.*ray job submit"):
        train_tiny(tmp_path, "cluster.mode=ray", "cluster.address=ray://127.0.0.1:10001")


@pytest.mark.ray
def test_a_driver_outside_the_cluster_is_rejected(cluster, cluster_overrides, tmp_path):
    """Another machine can reach the head's port, but no raylet's socket."""
    (node,) = cluster.worker_nodes
    sockets = Path(node.raylet_socket_name).parent
    hidden_sockets = sockets.rename(sockets.with_name("hidden"))
    try:
        with pytest.raises(ray_dialog.UserError, match=r"no node of that cluster.*ray job submit"):
            train_tiny(tmp_path, *cluster_overrides)
    finally:
        hidden_sockets.rename(sockets)


@pytest.mark.ray
def test_an_error_of_torch_distributed_is_reported(cluster_overrides):
    import ray

    def break_process_group(_):
        def raise_error(*_args, **_kwargs):
            raise RuntimeError("Connection refused by 127.0.0.1\nframe #0")

        torch.distributed.init_process_group = raise_error

    def call_last_learner(function):
        supervisor.wait_until(lambda: all(slot.is_ready for slot in supervisor.slots), "all actors")
        ray.get(supervisor.slots[-1].actor.__ray_call__.remote(function))

    overrides = *cluster_overrides, "algorithm.name=supervised", "cluster.learners=2"
    restart_tracker = RestartTracker(max_restarts=1)
    with start_executor(ExperimentFixture(*overrides).config, restart_tracker) as executor:
        supervisor = executor._supervisor
        call_last_learner(break_process_group)  # rank 0 keeps waiting for it
        with pytest.raises(LearnerLostError):
            executor.initialize_learners()
        (event,) = restart_tracker.events
        assert event["process"] == "learner 1"
        assert event["cause"].endswith("(Connection refused by 127.0.0.1)")

        call_last_learner(lambda _: os.environ.update(GLOO_SOCKET_IFNAME="eth99"))
        with pytest.raises(ray_dialog.UserError, match=r"GLOO_SOCKET_IFNAME=eth99.* has .*lo"):
            executor.initialize_learners()
