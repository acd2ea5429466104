"""Who may use the server: a client with the API key or, if there is none, a local program."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request

from ray_dialog.config.endpoint_urls import is_loopback
from ray_dialog.serving.protocol import ApiError

API_KEY_VARIABLE = "RAY_DIALOG_API_KEY"
"""The key is not an option, because other users can read a process's command line."""


def check_access(request: Request, api_key: str | None) -> None:
    """Raise ApiError unless `request` has `api_key`, or that is None and the request is local.

    A web page can reach a loopback server through a DNS name of its own, which the browser then
    sends as `Host`.
    """
    if api_key:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            token.encode(), api_key.encode()
        ):
            message = "Send the server's API key in the header Authorization: Bearer KEY."
            raise ApiError(401, "invalid_api_key", message)
        return
    with suppress(ValueError):  # an invalid header
        if is_loopback(urlsplit("//" + request.headers.get("host", "")).hostname or ""):
            return
    message = f"The Host header must be a loopback address, unless {API_KEY_VARIABLE} is set."
    raise ApiError(403, "invalid_host", message)
