"""Settings that name either a model or the URL of an OpenAI-compatible endpoint."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, ValidationInfo

from ray_dialog.config.values import NonEmptyString
from ray_dialog.errors import UserError

API_KEY_VARIABLES = {
    "algorithm.reward_model": "RAY_DIALOG_JUDGE_API_KEY",
    "environment.simulator": "RAY_DIALOG_SIMULATOR_API_KEY",
}
"""For each setting that may name an endpoint, the environment variable with its API key."""


def is_endpoint_url(value: str | None) -> bool:
    """Return whether `value` is a URL, rather than unset, a Hub name or a directory."""
    return "://" in (value or "")


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    with suppress(ValueError):
        return host == "localhost" or ip_address(host).is_loopback
    return False


def normalize_endpoint_url(url: str) -> str:
    """Return the base URL, to which a client appends `/chat/completions`."""
    return url.strip().rstrip("/").removesuffix("/chat/completions")


def _check_model_or_url(value: str, info: ValidationInfo) -> str:
    """Raise UserError for an invalid URL. The message of a ValueError would quote any key in it."""
    if not is_endpoint_url(value):
        return value
    key = next(key for key in API_KEY_VARIABLES if key.endswith(f".{info.field_name}"))
    if any(character in value for character in "@?#"):
        raise UserError(
            f"{key}: the URL must have no user, password, query or fragment, because the run "
            f"stores it. Put the API key in {API_KEY_VARIABLES[key]}."
        )
    url = normalize_endpoint_url(value)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or any(character.isspace() or character == "\\" for character in url):
        raise UserError(f"{key}: expected a URL of the form http[s]://HOST[:PORT]/v1.")
    return url


ModelOrUrl = Annotated[NonEmptyString, AfterValidator(_check_model_or_url)]
