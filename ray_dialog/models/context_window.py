"""Size the context window to the corpus and to the model's positions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from math import ceil
from typing import Any

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.renderer import Renderer
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.formats.json_values import dump_json
from ray_dialog.tasks.base import Task

_SIZE_MULTIPLE = 128


def choose_context_window(
    settings: ModelSettings,
    task: Task,
    vocabulary: Vocabulary,
    config: dict[str, Any],
    splits: Mapping[Any, Sequence[Dialog]],
) -> ModelSettings:
    """Return `settings` with `window` set. An unset one grows to hold system prompts and tools.

    A prompt gets at most twice the default window, which bounds attention's quadratic memory.
    `config` is the backbone's configuration.
    """
    window, system_tokens = settings.window_tokens, settings.max_system_tokens
    if settings.window is None and task.settings.reader_version > 1:
        prompt_tokens = system_tokens or _measure_longest_prompt(vocabulary, splits.values())
        if prompt_tokens > window // 4:
            system_tokens = system_tokens or min(_round_up(prompt_tokens), 2 * window)
            window = system_tokens + max(system_tokens, window * 3 // 4)
        if vocabulary.chat_format:
            window += _round_up(_measure_longest_tools(vocabulary, splits.values()))
        window = min(window, config.get("max_position_embeddings") or window)
    return settings.model_copy(update={"window": window, "max_system_tokens": system_tokens})


def _round_up(token_count: int) -> int:
    return _SIZE_MULTIPLE * ceil(token_count / _SIZE_MULTIPLE)


def _measure_longest_tools(vocabulary: Vocabulary, splits: Iterable[Sequence[Dialog]]) -> int:
    """Return the most tokens that one dialog's tool definitions take."""
    renderer, lengths = Renderer(vocabulary), {hash(dump_json([])): 0}
    for dialog in chain.from_iterable(splits):
        if (key := hash(dump_json(dialog.tools))) not in lengths:
            with suppress(ValueError):  # packing reports it, with the dialog's ID
                lengths[key] = renderer.count_tool_tokens(renderer.build_tools(dialog.tools))
    return max(lengths.values())


def _measure_longest_prompt(vocabulary: Vocabulary, splits: Iterable[Sequence[Dialog]]) -> int:
    """Return the token count of the longest system prompt, with its delimiters."""
    lengths = {hash(""): 0}  # by hash, since every dialog may have a different prompt
    for dialog in chain.from_iterable(splits):
        if hash(dialog.system) not in lengths:
            lengths[hash(dialog.system)] = len(vocabulary.encode([dialog.system])[0].ids)
    delimiters = 0 if vocabulary.chat_format else vocabulary.message_delimiters.system.token_count
    return max(lengths.values()) + delimiters


def _measure_targets(vocabulary: Vocabulary, dialog: Dialog) -> Iterator[int]:
    """Yield the token count of each target of `dialog`, without the end token."""
    targets = {index: turn for index, turn in enumerate(dialog.turns) if turn.is_target}
    if not vocabulary.chat_format:
        responses = vocabulary.encode([turn.response for turn in targets.values()])
        yield from (len(response.ids) for response in responses)
        return
    renderer = Renderer(vocabulary)
    for index, turn in targets.items():
        with suppress(ValueError):
            yield len(renderer.encode_response(renderer.build_response(turn, index)).ids) - 1


def fit_context_window(
    settings: ModelSettings,
    vocabulary: Vocabulary,
    config: dict[str, Any],
    dialogs: Iterable[Dialog],
) -> ModelSettings:
    """Return `settings` with a window that fits the positions of the backbone with `config`.

    A decoder-only model's response shares positions with its context, so the window shrinks to
    fit the longest response of `dialogs`. Raises UserError if the settings cannot fit.
    """
    window, requested_tokens = settings.window_tokens, settings.max_response_tokens or 0
    positions = vocabulary.max_positions
    if not positions:
        positions = config.get("max_position_embeddings")
        if positions and max(window, requested_tokens) > positions:
            raise UserError(
                f"{settings.name} has {positions} positions. Set model.window ({window}) and "
                f"model.max_response_tokens ({settings.max_response_tokens or 'unset'}) to that "
                "or less."
            )
        return settings
    if positions < window + max(window, requested_tokens):
        lengths = (length for dialog in dialogs for length in _measure_targets(vocabulary, dialog))
        # A response that can't fit even beside the smallest window is not a target.
        longest_response = max(
            (n for n in lengths if n + 1 < positions - positions // 4), default=0
        )
        reserved = max(longest_response + 2, requested_tokens, positions // 4)
        window = min(window, max(positions - reserved, positions // 4))
    if requested_tokens > positions - window:
        raise UserError(
            f"{settings.name} allows model.max_response_tokens={positions - window} at most, "
            f"got {requested_tokens}."
        )
    return settings.model_copy(update={"window": window})
