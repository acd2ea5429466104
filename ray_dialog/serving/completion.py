"""One response in progress: its sampling, its tokens so far, and the message that they form."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.formats.messages import build_assistant_message
from ray_dialog.models.base import compute_log_probs
from ray_dialog.models.generation import sample_tokens
from ray_dialog.serving.options import GenerationOptions
from ray_dialog.tasks.base import StateTrackingTask, Task

FinishReason = Literal["stop", "length", "cancelled", "error"]

_MIN_TEMPERATURE = 1e-5
"""Below this, decoding is greedy, since dividing by the temperature may overflow."""


class Completion:
    """A `ResponseRequest` of the runner. One thread generates it, and another may read it."""

    def __init__(
        self,
        dialog: Dialog,
        first_turn: int,
        max_tokens: int,
        options: GenerationOptions,
        task: Task,
        vocabulary: Vocabulary,
    ) -> None:
        self.dialog, self.first_turn, self.max_tokens = dialog, first_turn, max_tokens
        self._options, self._task, self._vocabulary = options, task, vocabulary
        # With a generator of its own, a response doesn't depend on the rest of its batch.
        self._generator = torch.Generator()
        if options.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(options.seed)
        self._tokens: list[int] = []
        self._prompt_token_count = 0
        self.finish_reason: FinishReason | None = None
        self.on_progress: Callable[[], object] = lambda: None
        """Called after each token and at the end, from any thread."""

    @property
    def is_finished(self) -> bool:
        """Whether no more tokens will be generated."""
        return self.finish_reason is not None

    def finish_generation(self, reason: FinishReason) -> None:
        """End generation. Only the first call has an effect."""
        if not self.is_finished:
            self.finish_reason = reason
            self.on_progress()

    def start_response(self, dialog: Dialog, prompt_token_count: int) -> None:
        """Record the context of the response, which includes any generated history."""
        self.dialog, self._prompt_token_count = dialog, prompt_token_count

    def choose_token(self, log_probs: Tensor, greedy_token: int) -> int:
        """Choose and record the next token. Return it, or the end token to stop."""
        if self.is_finished:
            return self._vocabulary.end_id
        token, temperature = greedy_token, self._options.temperature or 0
        if temperature >= _MIN_TEMPERATURE:
            probabilities = compute_log_probs(log_probs[None], temperature).exp()
            token = int(sample_tokens(probabilities, 1, self._generator, self._options.top_p or 1))
        self._tokens.append(token)
        if token in self._vocabulary.end_ids:
            self.finish_generation("stop")
        elif len(self._tokens) == self.max_tokens:
            self.finish_generation("length")
        else:
            self.on_progress()
            return token
        return self._vocabulary.end_id

    def get_usage(self) -> dict[str, int]:
        """Return the token counts of the context that the model read, and of the response."""
        return {
            "prompt_tokens": self._prompt_token_count,
            "completion_tokens": len(self._tokens),
            "total_tokens": self._prompt_token_count + len(self._tokens),
        }

    def get_stable_fields(self) -> dict[str, str]:
        """Return the start of each text field of the message that later tokens can't change."""
        tokens, vocabulary = self._tokens.copy(), self._vocabulary
        if isinstance(self._task, StateTrackingTask):  # its placeholders are filled at the end
            return {}
        return {
            "reasoning_content": vocabulary.decode_reasoning(tokens, is_partial=True),
            "content": self._task.find_stable_words(vocabulary.decode(tokens, is_partial=True)),
        }

    def build_message(self, drops_invalid_calls: bool = False) -> dict[str, Any]:
        """Return the finished response in OpenAI's format.

        The text of a malformed or truncated call is content, unless `drops_invalid_calls`.
        """
        task, (*history, turn) = self._task, self.dialog.turns
        response = self._vocabulary.decode(self._tokens, drops_invalid_calls=drops_invalid_calls)
        if isinstance(task, StateTrackingTask):
            response = task.lexicalize_response([*history, replace(turn, response=response)])
        elif drops_invalid_calls and self.finish_reason == "length":
            response = task.format_response(self.get_stable_fields()["content"], [])
        elif drops_invalid_calls:
            response = task.remove_invalid_calls(response)
        message = build_assistant_message(response, len(history), task)
        if reasoning := self._vocabulary.decode_reasoning(self._tokens):
            message["reasoning_content"] = reasoning
        return message
