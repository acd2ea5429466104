"""`ray-dialog serve` as a process: its address, its log and its shutdown."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ray_dialog.cli.commands import app
from ray_dialog.serving.server import open_socket
from tests.chats import make_user_message
from tests.helpers import wait_until
from tests.serving.servers import TIMEOUT_SECONDS, Connection, read_response

RUN = str(Path(__file__).parents[1] / "stored/0.1.0-chat/finished")
SERVER_SCRIPT = """
import sys
from ray_dialog.cli.commands import app
from ray_dialog.serving.agent import Agent

def run_completions(agent, completions, original=Agent.run_completions):
    for completion in completions:
        text = completion.dialog.turns[-1].user
        if "fail" in text:
            raise ValueError(text)
        sys.stdin.readline()
    original(agent, completions)

Agent.run_completions = run_completions
app()
"""


def test_another_address_needs_a_key_and_a_used_port_is_reported(monkeypatch):
    monkeypatch.setenv("RAY_DIALOG_API_KEY", " ")
    monkeypatch.setattr("ray_dialog.workers.allocator._GLIBC", None)
    result = CliRunner().invoke(app, ["serve", "missing", "--host", "0.0.0.0"])
    assert (result.exit_code, "RAY_DIALOG_API_KEY" in result.stderr) == (2, True)
    with open_socket("127.0.0.1", 0, has_api_key=False) as listener:
        result = CliRunner().invoke(app, ["serve", RUN, "--port", str(listener.getsockname()[1])])
    assert (result.exit_code, "Address already in use" in result.stderr) == (2, True)


@pytest.mark.slow
def test_sigterm_finishes_an_accepted_request_and_the_log_has_no_message_text(tmp_path):
    log_path = tmp_path / "log"
    command = [sys.executable, "-c", SERVER_SCRIPT, "serve", RUN, "--port", "0"]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
    ):
        try:
            address = wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)/v1", log_path.read_text()))
            server, message = Connection(int(address[1])), make_user_message("PRIVATE")
            assert server.send_request({"messages": [make_user_message("PRIVATE fail")]})[0] == 500
            assert server.send_request({"messages": [message], "top_p": "PRIVATE"})[0] == 400
            pending = server.start_request({"messages": [message]})
            wait_until(server.count_requests)
            process.terminate()
            wait_until(lambda: "Waiting for connections to close" in log_path.read_text())
            process.communicate(b"\n", TIMEOUT_SECONDS)
            assert read_response(pending)[0] == 200
        finally:
            process.kill()
    assert process.returncode == -signal.SIGTERM
    text = log_path.read_text()
    assert all(part in text for part in ("ValueError", '" 400', "shutdown complete"))
    assert "PRIVATE" not in text
