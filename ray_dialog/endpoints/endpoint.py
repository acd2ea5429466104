"""The picklable description of an OpenAI-compatible endpoint, with its API key."""

import os
from dataclasses import dataclass
from typing import Self

from pydantic import SecretStr

from ray_dialog.config import ClusterSettings
from ray_dialog.config.endpoint_urls import API_KEY_VARIABLES
from ray_dialog.errors import UserError


@dataclass(frozen=True)
class Endpoint:
    """Created on the driver, so that other nodes need no environment variable."""

    setting_key: str
    """The dotted key of the setting that names `url`."""
    url: str
    api_key: SecretStr
    """Empty if the endpoint needs none."""
    concurrency: int
    timeout: float
    retry_seconds: float

    @classmethod
    def from_settings(cls, setting_key: str, url: str, cluster: ClusterSettings) -> Self:
        """Read the API key of `setting_key` from the environment. Raises UserError."""
        variable = API_KEY_VARIABLES[setting_key]
        api_key = os.environ.get(variable, "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise UserError(f"{variable} must be one line of printable ASCII characters.")
        if api_key and api_key in url.split("/")[3:]:
            raise UserError(
                f"{setting_key}: the URL contains the value of {variable}, and the run would "
                "store it. Remove it from the URL."
            )
        limits = cluster.endpoint_concurrency, cluster.endpoint_timeout
        return cls(setting_key, url, SecretStr(api_key), *limits, cluster.endpoint_retry_seconds)
