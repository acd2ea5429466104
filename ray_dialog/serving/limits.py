"""The server's limits. This module is imported for `--help`, so it imports no library."""

from typing import NamedTuple


class ServerLimits(NamedTuple):
    """The bounds on the memory and time that requests can take."""

    batch_size: int = 16
    """Requests that are generated together."""
    queue_length: int = 64
    """Requests that are accepted beyond `batch_size`."""
    request_bytes: int = 2**20
    messages: int = 512
    """Messages in a request."""
    tokens: int = 1024
    """Generated tokens in a response."""
