"""The interface through which a caller of the runner controls and observes one response."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from ray_dialog.dialogs import Dialog


class ResponseRequest(Protocol):
    """A request for the response of the last turn of `dialog`.

    The turns from index `first_turn` up to that one are generated greedily, as its history.
    """

    dialog: Dialog
    first_turn: int
    max_tokens: int

    @property
    def is_finished(self) -> bool:
        """Whether the runner may drop the request."""

    def start_response(self, dialog: Dialog, prompt_token_count: int) -> None:
        """Receive the dialog with its generated history, before the response's first token."""

    def choose_token(self, log_probs: Tensor, greedy_token: int) -> int:
        """Return the next token, given `log_probs` [vocabulary]. An end token ends the response."""


def choose_request_tokens(
    requests: Mapping[int, ResponseRequest], active: Tensor, log_probs: Tensor, tokens: Tensor
) -> Tensor:
    """A `TokenChooser` that lets `requests`, by response index, replace their greedy `tokens`."""
    chosen = tokens.tolist()
    for row, index in enumerate(active.tolist()):
        if index in requests:
            chosen[row] = requests[index].choose_token(log_probs[row], chosen[row])
    return tokens.new_tensor(chosen)
