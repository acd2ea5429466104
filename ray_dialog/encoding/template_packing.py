"""Pack dialogs into rows, in a decoder-only model's chat template.

Each target's context is the template's own prompt for the history before it. Consecutive targets
share a row while each prompt extends the one before. The window is met by shortening and dropping
messages before they are rendered, so the template's structure stays intact.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog, Reference, Turn
from ray_dialog.encoding.lines import (
    compute_fair_cap,
    divide_window,
    make_full_window_error,
    remove_middle,
)
from ray_dialog.encoding.packer import Packer, ToolValues, make_round_trip_error, mask_keywords
from ray_dialog.encoding.renderer import PROBE_QUESTION, JsonObject, RenderedResponse, Renderer
from ray_dialog.encoding.rows import UNTAGGED, Row, Target
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.errors import UserError
from ray_dialog.formats.named_calls import format_response, parse_response
from ray_dialog.tasks.base import Task


class _History(NamedTuple):
    """A dialog's messages, each within its share of the window. Lists have one entry per turn."""

    system: list[JsonObject]
    tools: list[JsonObject]
    capacity: int
    """The tokens that remain for the turns."""
    inputs: list[list[JsonObject]]
    """The results and the user's message."""
    requests: list[list[JsonObject]]
    """The latest user message so far, which starts a history that lacks the earlier turns."""
    responses: list[JsonObject]
    offsets: list[int]
    """An estimate of the tokens before each turn."""

    def get_messages(self, first_turn: int, last_turn: int) -> list[JsonObject]:
        """Return the messages from `first_turn` up to the response of `last_turn`."""
        opening = self.requests[first_turn] if first_turn else self.inputs[0]
        turns = range(first_turn, last_turn)
        exchanges = ([self.responses[index], *self.inputs[index + 1]] for index in turns)
        return [*self.system, *opening, *chain.from_iterable(exchanges)]


class TemplatePacker(Packer):
    """Builds the rows of any of `dialogs` with a `Renderer`."""

    def __init__(
        self, dialogs: Sequence[Dialog], task: Task, vocabulary: Vocabulary, settings: ModelSettings
    ) -> None:
        assert vocabulary.chat_format is not None
        self.truncation_counts = Counter[str]()
        self._task, self._vocabulary, self._settings = task, vocabulary, settings
        self._format, self._renderer = vocabulary.chat_format, Renderer(vocabulary)
        self._window = settings.window_tokens
        self._max_response_tokens = vocabulary.get_max_response_tokens(self._window)
        self._responses: dict[tuple[str, str, int], RenderedResponse] = {}
        texts = list(dict.fromkeys(chain.from_iterable(map(_iter_texts, dialogs))))
        self._ids = {t: e.ids for t, e in zip(texts, vocabulary.encode(texts), strict=True)}

    def is_response_too_long(self, dialog: Dialog, turn_index: int) -> bool:
        return len(self._encode_response(dialog, turn_index).ids) >= self._max_response_tokens

    def iter_rows(self, dialog: Dialog, target_turns: set[int]) -> Iterator[Row]:
        history, references = self._build_history(dialog), list(dialog.iter_references())
        tool_values = ToolValues(references[0].value_arrival_turns, self._task)

        def build_row(ids: list[int], targets: list[Target]) -> Row:
            context = np.zeros((4, len(ids)), dtype=np.int32)
            context[0], context[3] = ids, UNTAGGED
            return Row(context, tool_values.limit_values(targets))

        row_ids: list[int] = []
        targets: list[Target] = []
        for index in sorted(target_turns):
            with _locate_errors(dialog, index):
                *ids, start_id = self._encode_prompt(history, index, dialog.turns[index])
            if targets and (self._settings.context == "turn" or ids[: len(row_ids)] != row_ids):
                yield build_row(row_ids, targets)
                targets = []
            row_ids = ids
            targets.append(self._build_target(dialog, references[index], len(ids), start_id))
        if targets:
            yield build_row(row_ids, targets)

    def check_round_trips(self, dialog: Dialog, row: Row) -> None:
        for target in row.targets:
            text, decoded = target.reference.response, self._vocabulary.decode(target.tokens)
            expected, actual = parse_response(text), parse_response(decoded)
            has_words = self._format.keeps_words_with_calls or not expected.calls
            if actual.calls != expected.calls or (has_words and actual.words != expected.words):
                raise make_round_trip_error(dialog, target, text, decoded)

    def _encode_response(self, dialog: Dialog, turn_index: int) -> RenderedResponse:
        turn = dialog.turns[turn_index]
        if not turn.response:  # it is yet to be generated, so no token is given
            return RenderedResponse("", [self._vocabulary.end_id], [(0, 0)])
        key = turn.response, turn.reasoning, turn_index if turn.calls else 0
        if key not in self._responses:
            with _locate_errors(dialog, turn_index):
                message = self._renderer.build_response(turn, turn_index)
                self._responses[key] = self._renderer.encode_response(message)
        return self._responses[key]

    def _build_target(
        self, dialog: Dialog, reference: Reference, context_length: int, start_id: int
    ) -> Target:
        text, ids, offsets = self._encode_response(dialog, reference.turn)
        native = self._format.syntax.parse_response(text)
        word_spans = [
            (native.words_start + start, native.words_start + end)
            for start, end in self._task.find_keyword_spans(reference.response, reference)
            if end <= len(native.words)
        ]
        keyword = mask_keywords(offsets, word_spans + native.value_spans)
        return Target(context_length, tuple(ids), tuple(keyword), reference, start_id, ())

    def _encode_prompt(self, history: _History, turn_index: int, turn: Turn) -> list[int]:
        """Encode the longest history that fits, of those that `_iter_first_turns` allows."""
        # Results need the call that they answer.
        last_first_turn = max(0, turn_index - bool(turn.results))
        for first_turn in self._iter_first_turns(history, turn_index, last_first_turn):
            messages = history.get_messages(first_turn, turn_index)
            ids = self._renderer.encode_prompt(messages, history.tools)
            if len(ids) <= self._window:
                self.truncation_counts["turns"] += first_turn > 0
                return ids
        self.truncation_counts["turns"] += 1
        return ids[: self._window - history.capacity] + ids[-history.capacity :]

    def _iter_first_turns(self, history: _History, turn_index: int, last: int) -> Iterator[int]:
        """Yield the turns up to `last` at which the history of `turn_index` may start.

        With `model.context=dialog` they are half a window apart, so that targets share a row.
        """
        offsets = history.offsets
        step = max(1, history.capacity // 2) if self._settings.context == "dialog" else 1
        first_turn = bisect_left(offsets, offsets[turn_index] - history.capacity * 5 // 4)
        for index in range(first_turn, last):
            is_boundary = index == 0 or offsets[index] // step > offsets[index - 1] // step
            if is_boundary or offsets[index] // step == offsets[last] // step:
                yield index
        yield last

    def _build_history(self, dialog: Dialog) -> _History:
        renderer = self._renderer
        with _locate_errors(dialog, 0):
            tools = renderer.build_tools(dialog.tools)
            tool_tokens = renderer.count_tool_tokens(tools)
            token_count = self._window - tool_tokens
            max_system_tokens, max_result_tokens = divide_window(token_count, self._settings)
            text = self._keep_start(dialog.system, max(0, max_system_tokens), "system_tokens")
            system = renderer.escape_tokens([{"role": "system", "content": text}] if text else [])
            question = PROBE_QUESTION | {"content": ""}
            capacity = self._window - len(renderer.encode_prompt([*system, question], tools))
            delimiter_tokens = renderer.count_delimiter_tokens()
        if capacity < 1:
            raise make_full_window_error(self._window, tool_tokens)
        history = _History(system, tools, capacity, [], [], [], [])
        request: list[JsonObject] = []
        response: JsonObject = {}
        sizes = []
        for index, original in enumerate(dialog.turns):
            turn = self._shorten_turn(original, capacity, max_result_tokens)
            history.inputs.append(renderer.build_inputs(turn, response))
            request = history.inputs[-1][-1:] if turn.user else request
            with _locate_errors(dialog, index):
                response = renderer.build_response(turn, index)
            history.requests.append(request)
            history.responses.append(response)
            texts = filter(None, _iter_turn_texts(turn))
            sizes.append(sum(len(self._encode_text(text)) + delimiter_tokens for text in texts))
        return history._replace(offsets=list(accumulate(sizes, initial=0)))

    def _shorten_turn(self, turn: Turn, capacity: int, max_result_tokens: int) -> Turn:
        texts = [result.json_text or result.text for result in turn.results]
        cap = compute_fair_cap([len(self._ids[text]) for text in texts], max_result_tokens)
        results = (
            replace(result, json_text="", text=self._keep_start(text, cap, "result_tokens"))
            for result, text in zip(turn.results, texts, strict=True)
        )
        user, response = turn.user, turn.response
        if len(self._ids[user]) >= capacity:
            self.truncation_counts["messages"] += 1
            user = self._keep_ends(user, capacity // 2)
        if len(self._ids[response]) + 1 >= self._max_response_tokens:
            words, calls, *_ = parse_response(response)
            response = format_response(self._keep_ends(words, capacity // 2), calls)
        return replace(turn, results=tuple(results), user=user, response=response)

    def _keep_start(self, text: str, max_tokens: int, count_key: str) -> str:
        ids = self._ids[text]
        if len(ids) <= max_tokens:
            return text
        self.truncation_counts[count_key] += len(ids) - max_tokens
        return self._vocabulary.decode_verbatim(ids[:max_tokens])

    def _keep_ends(self, text: str, max_tokens: int) -> str:
        return self._vocabulary.decode_verbatim(remove_middle(self._encode_text(text), max_tokens))

    def _encode_text(self, text: str) -> list[int]:
        return self._ids.get(text) or self._vocabulary.encode([text])[0].ids


def _iter_texts(dialog: Dialog) -> Iterator[str]:
    yield dialog.system
    for turn in dialog.turns:
        yield from _iter_turn_texts(turn)


def _iter_turn_texts(turn: Turn) -> Iterator[str]:
    yield from (result.json_text or result.text for result in turn.results)
    yield from (turn.user, turn.response)


@contextmanager
def _locate_errors(dialog: Dialog, turn_index: int) -> Iterator[None]:
    """Convert a `Renderer`'s ValueError to a UserError that names the turn."""
    try:
        yield
    except ValueError as error:
        raise UserError(
            f"Dialog {dialog.id}, turn {turn_index + 1}: {error}. Change the messages, or train "
            "with model.chat_template=plain."
        ) from None
