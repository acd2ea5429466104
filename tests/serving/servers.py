"""A real server in a thread of the test's process, on a free loopback port."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from threading import Thread

import uvicorn
from openai import OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

from ray_dialog.serving.app import create_app
from ray_dialog.serving.limits import ServerLimits
from ray_dialog.serving.server import open_socket

TIMEOUT_SECONDS = 60


class Connection:
    """Sends requests to a server, through OpenAI's client or as raw HTTP."""

    def __init__(self, port, api_key=None):
        self.port = port
        self.client = OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            timeout=TIMEOUT_SECONDS,
        )

    def create_completion(self, messages, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def stream_completion(self, messages, **options):
        """Return the completion that OpenAI's client assembles, and the pieces of its content."""
        options["stream_options"] = {"include_usage": True}
        state, pieces = ChatCompletionStreamState(), []
        for chunk in self.create_completion(messages, stream=True, **options):
            state.handle_chunk(chunk)
            pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
        return state.current_completion_snapshot, pieces

    def start_request(self, body, headers=None, method="POST", path="/v1/chat/completions"):
        """Send a request, and return its open connection. A dict `body` is sent as JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method, path, content, headers)
        return connection

    def send_request(self, *arguments, **options):
        """Return the status and the JSON body of the response to `start_request`."""
        return read_response(self.start_request(*arguments, **options))

    def count_requests(self):
        return self.send_request(None, method="GET", path="/health")[1]["requests"]


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


@contextmanager
def serve_agent(agent, api_key=None, **limits):
    """Yield a `Connection` to a new server of `agent`."""
    app = create_app(agent, "tiny", ServerLimits(**limits), api_key)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with open_socket("127.0.0.1", 0, has_api_key=False) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            connection = Connection(listener.getsockname()[1], api_key)
            with connection.client:
                yield connection
        finally:
            server.should_exit = True
            thread.join()
