"""A stored model that responds to chat messages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

import torch
from pydantic import ValidationError

from ray_dialog.dialogs import Dialog, Turn
from ray_dialog.encoding.packing import encode_last_turns
from ray_dialog.errors import UserError
from ray_dialog.formats.content_parts import Message
from ray_dialog.formats.message_layouts import MessageReader
from ray_dialog.formats.messages import build_transcript, read_tools
from ray_dialog.models.cpu_layers import attach_packed_weights
from ray_dialog.models.factory import build_policy
from ray_dialog.models.lora import merge_adapters
from ray_dialog.models.weights import load_weights
from ray_dialog.rollouts.runner import DialogRunner
from ray_dialog.serving.completion import Completion
from ray_dialog.serving.options import GenerationOptions, describe_first_error
from ray_dialog.storage.models import find_model, load_model, read_model_asset
from ray_dialog.storage.paths import StoragePath
from ray_dialog.tasks import create_serving_task
from ray_dialog.tasks.base import StateTrackingTask

_DIALOG_ID = "in these messages"
"""Errors name a turn as "Dialog {id}, turn {number}"."""

Conversation = Sequence[Mapping[str, Any]]


class Agent:
    """Stateless inference: a response depends on its request alone, in any order or thread."""

    def __init__(self, directory: StoragePath, device: str | None = None) -> None:
        model = load_model(directory)
        self._task = create_serving_task(
            tracks_state=bool(model.spec.tagged_slots),
            lossless_text=model.spec.vocabulary.lossless_text,
            read_asset=partial(read_model_asset, find_model(directory)),
        )
        with torch.random.fork_rng([]):  # weight initialization must not advance the caller's RNG
            policy: Any = build_policy(model.spec)
        load_weights(policy, model.weights)
        merge_adapters(policy)
        if model.spec.is_causal:
            policy.merges_prefixes = True
        policy.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        attach_packed_weights(policy)
        self._spec = replace(model.spec, frozen_weights={})
        self._runner = DialogRunner(policy, self._spec, self._task)

    @overload
    def respond(self, messages: Conversation, **options: Any) -> dict[str, Any]: ...
    @overload
    def respond(self, messages: Sequence[Conversation], **options: Any) -> list[dict[str, Any]]: ...
    def respond(self, messages: Any, **options: Any) -> Any:
        """Return the assistant's next message in OpenAI's format.

        For a list of conversations, return one message for each, generated as a batch. `options`
        are `tools`, `temperature` (by default 0, which is greedy), `top_p`, `seed` and
        `max_tokens`. Raises UserError for an invalid message or option.
        """
        try:
            checked_options = GenerationOptions(**options)
        except ValidationError as error:
            raise UserError(f"Can't respond: {describe_first_error(error)[1]}") from None
        is_batch = _is_list(messages) and bool(messages) and _is_list(messages[0])
        completions = []
        for number, conversation in enumerate(messages if is_batch else [messages], 1):
            try:
                parsed = MessageReader(self._task.settings, Counter()).read_messages(conversation)
                completions.append(self.create_completion(parsed, checked_options))
            except (ValueError, RecursionError) as error:
                location = f"conversation {number}: " if is_batch else ""
                raise UserError(f"Can't respond: {location}{error}.") from None
        self.run_completions(completions)
        responses = [completion.build_message() for completion in completions]
        return responses if is_batch else responses[0]

    def create_completion(
        self, messages: Sequence[Message], options: GenerationOptions
    ) -> Completion:
        """Return a completion for `run_completions`.

        Raises ValueError or UserError if the model can't read `messages`, so that an invalid
        request never fails its batch.
        """
        task, spec = self._task, self._spec
        system, history, last_turn = build_transcript(messages, task, Counter())
        turns, first_turn = (*history, last_turn), len(history)
        if isinstance(task, StateTrackingTask):
            # The model reads its earlier states and acts. Messages lack them, so they are
            # generated again from the user's turns.
            turns, first_turn = tuple(Turn((), turn.user, "") for turn in turns), 0
        dialog = Dialog(_DIALOG_ID, turns)
        if task.lossless_text:
            dialog = replace(dialog, system=system, tools=read_tools(options.tools))
        encode_last_turns([dialog], task, spec.vocabulary, spec.settings)
        capacity = spec.vocabulary.get_max_response_tokens(spec.settings.window_tokens)
        max_tokens = min(options.max_tokens or 0, capacity) or spec.response_limit
        return Completion(dialog, first_turn, max_tokens, options, task, spec.vocabulary)

    def run_completions(self, completions: Sequence[Completion]) -> None:
        """Generate `completions` together. Each one finishes as soon as its own response ends."""
        with torch.inference_mode():
            self._runner.run_requests(completions)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
