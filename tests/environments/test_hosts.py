"""Custom environments on threads: timeouts, retries and errors."""

import sqlite3
from itertools import count
from threading import Barrier, Event

import pytest

from ray_dialog import ReplayEnvironment, RunError, UserError
from ray_dialog.config import DataSettings, EnvironmentSettings
from ray_dialog.environments import hosts
from ray_dialog.environments.base import Action
from ray_dialog.tasks import create_task
from tests.helpers import make_dialog

DIALOG = make_dialog(("hi", "api_call a"), ("", "api_call b", "x"), ("", "bye", "y"))


@pytest.fixture(autouse=True)
def skip_backoff(monkeypatch):
    monkeypatch.setattr(hosts, "sleep", lambda _: None)


def start_host(tool=lambda: "ok", timeout=60, **methods):
    """Return a host whose environment answers every call with `tool()`."""

    def api_call(**_):
        return tool()

    cls = type("Custom", (ReplayEnvironment,), {"get_tools": lambda _: [api_call], **methods})
    settings = EnvironmentSettings(name="custom:Custom", timeout=timeout)
    host = hosts.ThreadHost(lambda: cls(create_task(DataSettings()), settings), settings)
    host.start_reset(DIALOG, 0)
    return host


def finish_episode(host):
    for turn in DIALOG.turns:
        host.wait_for_observation()
        host.start_step(Action("response", turn.response))
    observation = host.wait_for_observation()
    host.close()
    return observation.dialog


def test_the_steps_of_episodes_overlap():
    barrier = Barrier(3, timeout=30)
    episode_hosts = [start_host(barrier.wait) for _ in range(3)]
    for host in episode_hosts:
        host.wait_for_observation()
        host.start_step(Action("response", "api_call a"))
    results = [host.wait_for_observation().dialog.turns[1].results[0] for host in episode_hosts]
    assert sorted(result.text for result in results) == ["0", "1", "2"]


def test_an_environment_stays_on_one_thread_and_its_outcome_is_the_reward():
    def reset(self, dialog, seed):
        self.database = sqlite3.connect(":memory:")
        return ReplayEnvironment.reset(self, dialog, seed)

    def get_outcome(self):
        return self.database.execute("select 0.25").fetchone()[0]

    assert finish_episode(start_host(reset=reset, get_outcome=get_outcome)).reward == 0.25


def test_a_hang_and_a_connection_error_leave_the_episode_unchanged():
    call_numbers, release = count(1), Event()

    def call_unreliable_tool():
        if (number := next(call_numbers)) == 2:
            release.wait()
        elif number == 4:
            raise ConnectionResetError
        return "ok"

    assert finish_episode(start_host(call_unreliable_tool, 0.5)) == finish_episode(start_host())
    assert next(call_numbers) == 7
    release.set()


def test_a_tool_that_always_hangs_stops_the_run_and_is_never_a_result():
    release = Event()
    with pytest.raises(RunError, match=r"failed 3 time.* dialog example.*environment.timeout=0.2"):
        finish_episode(start_host(release.wait, 0.2))
    release.set()


def test_a_retry_with_other_results_is_an_error():
    call_numbers = count(1)

    def call_stateful_tool():
        if (number := next(call_numbers)) == 2:
            raise TimeoutError
        return number

    with pytest.raises(UserError, match="gave other results when dialog example was retried"):
        finish_episode(start_host(call_stateful_tool))


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"get_outcome": lambda _: None}, UserError, "Custom.get_outcome returned None"),
        ({"get_outcome": lambda _: 1 / 0}, RunError, r"ZeroDivision.*line \d+ of .*test_hosts"),
        ({"reset": lambda *_: None}, UserError, r"must return the result of super\(\)"),
    ],
)
def test_a_fault_in_the_environment_is_named(methods, error, message):
    with pytest.raises(error, match=message):
        finish_episode(start_host(**methods))
