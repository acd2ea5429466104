"""A simulated user at an OpenAI-compatible endpoint."""

import hashlib
from functools import partial
from typing import Any

from ray_dialog.config import Settings
from ray_dialog.endpoints.client import get_client
from ray_dialog.endpoints.endpoint import Endpoint
from ray_dialog.endpoints.replies import ReplyLog
from ray_dialog.environments.simulator import SYSTEM_PROMPT, SimulatedUser


class EndpointUser(SimulatedUser):
    """Replies go to the call's `ReplyLog`, from which a repeat reads them."""

    calls_endpoint = True
    sha256 = hashlib.sha256(SYSTEM_PROMPT.encode()).hexdigest()

    def __init__(self, url: str, settings: Settings) -> None:
        self._endpoint = Endpoint.from_settings("environment.simulator", url, settings.cluster)
        self._settings = settings.environment
        self.max_wait_seconds = self._endpoint.retry_seconds + self._endpoint.timeout

    def generate_reply(self, messages: list[dict[str, str]], seed: int, log: ReplyLog) -> str:
        body = self._build_body(messages, seed)
        return log.fetch_reply(body, partial(get_client(self._endpoint).complete_chat, body))

    def check_available(self) -> None:
        """Request the reply to a greeting."""
        body = self._build_body([{"role": "user", "content": "Hello."}], 0)
        get_client(self._endpoint).complete_chat(body, is_probe=True)

    def _build_body(self, messages: list[dict[str, str]], seed: int) -> dict[str, Any]:
        model, temperature = self._settings.simulator_model, self._settings.simulator_temperature
        return {"model": model, "messages": messages, "temperature": temperature, "seed": seed}
