"""The private Ray, mostly through complete `ray-dialog train` commands."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil
import pytest

from benchmarks.faults import ACTOR_TITLES, send_signal
from ray_dialog.distributed.ray_runtime import isolate_ray
from ray_dialog.storage.checkpoints import load_latest_checkpoint
from ray_dialog.storage.json_files import read_json
from tests.clusters import LONG_TIMEOUT, LONG_TIMEOUT_OVERRIDES
from tests.helpers import (
    CLI_PATH,
    TINY_OVERRIDES,
    make_multiwoz_overrides,
    read_metrics,
    train_tiny,
    wait_until,
)

ALGORITHM_OVERRIDES = {
    "krlm": ["algorithm.name=krlm"],
    "mixed_pg": ["algorithm.name=mixed_pg", "algorithm.sync_every=3", "algorithm.shards=2"],
}
BASE_OVERRIDES = ["data.max_dialogs=24", "train.checkpoint_every=5", "train.test=false"]


def find_run_processes(run):
    """Return the live processes of a command, including orphans, by their working directory."""
    processes = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            if process.cwd() == str(run.parent) and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


@contextmanager
def start_training(run, *overrides, samplers=1, scorers=1):
    """Yield the command's process. On exit, kill every process that it has left."""
    pools = "cluster.mode=ray", f"cluster.samplers={samplers}", f"cluster.scorers={scorers}"
    overrides = [*TINY_OVERRIDES, *BASE_OVERRIDES, *LONG_TIMEOUT_OVERRIDES, *overrides, *pools]
    with subprocess.Popen(
        [CLI_PATH, "train", "demo", *overrides, "--out", run],
        cwd=run.parent,
        env=os.environ | {"HOME": str(run.parent)},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            send_signal(find_run_processes(run), signal.SIGKILL)


def wait_for_step(process, run, step):
    def has_reached_step():
        assert process.poll() is None, "the run ended early"
        path = run / "metrics.jsonl"
        return path.exists() and path.read_bytes().count(b"\n") >= step

    wait_until(has_reached_step, LONG_TIMEOUT, interval=0.02)


def wait_for_weights_sha256(process, run):
    assert process.wait(LONG_TIMEOUT) == 0
    assert not find_run_processes(run)
    return read_json(run / "result.json")["weights_sha256"]


@pytest.mark.ray
@pytest.mark.parametrize("overrides", ALGORITHM_OVERRIDES.values(), ids=ALGORITHM_OVERRIDES)
def test_a_killed_run_resumes_on_larger_pools_with_the_weights_of_local_mode(overrides, tmp_path):
    """One sampler and scorer compute the steps up to the checkpoint, and larger pools the rest."""
    expected = train_tiny(tmp_path / "local", *BASE_OVERRIDES, *overrides)
    run, kill_step = tmp_path / "run", expected["steps"] * 3 // 5
    with start_training(run, *overrides) as process:
        wait_for_step(process, run, kill_step)
        process.kill()
        wait_until(lambda: not find_run_processes(run), timeout=30)
    assert not (run / "result.json").exists()
    checkpoint_step = load_latest_checkpoint(run / "checkpoints").trainer_state.step
    saved_records = read_metrics(tmp_path / "local")[:checkpoint_step]
    assert "rl" in {record["phase"] for record in saved_records}

    with start_training(run, *overrides, samplers=3, scorers=2) as process:
        assert wait_for_weights_sha256(process, run) == expected["weights_sha256"]
    logged_steps = [record["step"] for record in read_metrics(run)]
    assert logged_steps == list(range(1, expected["steps"] + 1))


@pytest.mark.ray
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_the_cluster_is_private_and_a_group_signal_saves_and_stops_it(tmp_path, signal_number):
    run = tmp_path / "run"
    with start_training(run, "train.epochs=1000", "train.checkpoint_every=1000") as process:
        wait_for_step(process, run, 40)
        titles, addresses, priorities = [], set(), set()
        for run_process in find_run_processes(run):
            titles.append(" ".join(run_process.info["cmdline"] or []))
            with suppress(psutil.NoSuchProcess):
                priorities.add(run_process.nice())
                for connection in run_process.net_connections():
                    addresses.update(end.ip for end in (connection.laddr, connection.raddr) if end)
        os.killpg(process.pid, signal_number)  # as a terminal or a job scheduler does
        assert process.wait(LONG_TIMEOUT) == 128 + signal_number
        assert not find_run_processes(run)
    state = load_latest_checkpoint(run / "checkpoints").trainer_state
    assert state.step == len(read_metrics(run)) + (state.pending_metrics is not None)
    assert all(any(title.startswith(prefix) for title in titles) for prefix in ACTOR_TITLES)
    assert not any("dashboard.py" in title for title in titles)
    assert priorities == {psutil.Process().nice()}
    assert addresses
    assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert not (tmp_path / ".ray").exists()


@pytest.mark.ray
def test_sigint_during_ray_startup_leaves_no_process(tmp_path):
    run = tmp_path / "run"
    with start_training(run) as process:
        wait_until(lambda: len(find_run_processes(run)) > 1, LONG_TIMEOUT, interval=0.02)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(LONG_TIMEOUT) == 130
        assert not find_run_processes(run)


@pytest.mark.ray
def test_samplers_generate_the_multiwoz_dialogs_of_local_mode(multiwoz_directory, tmp_path):
    overrides = *make_multiwoz_overrides(multiwoz_directory), "train.test=true"
    run, local_run = tmp_path / "run", tmp_path / "local"
    expected = train_tiny(local_run, *BASE_OVERRIDES, *overrides)
    with start_training(run, *overrides, samplers=2) as process:
        assert wait_for_weights_sha256(process, run) == expected["weights_sha256"]
    predictions = expected["test_details"]["predictions"]
    assert (run / predictions).read_text() == (local_run / predictions).read_text()


def test_isolation_is_undone_on_exit():
    from ray._private import ray_constants
    from ray._private.node import Node

    def get_process_state():
        return dict(os.environ), Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER

    expected = get_process_state()
    with isolate_ray():
        assert Node.start_api_server is not expected[1]
        assert not ray_constants.ENABLE_RAY_CLUSTER
        os.environ["VARIABLE_SET_BY_RAY"] = "1"
    assert get_process_state() == expected
