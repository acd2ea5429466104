"""Encode messages as lines of token ids, each within its share of the context window."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ray_dialog.config import ModelSettings
from ray_dialog.dialogs import Dialog, Turn
from ray_dialog.encoding.rows import UNTAGGED
from ray_dialog.encoding.vocabulary import MessageDelimiters, Vocabulary, iter_texts
from ray_dialog.errors import UserError


class LineEncoder:
    """Tokenizes all texts of `dialogs` in one call, and counts what it truncates.

    `shares_results` divides a turn's result tokens fairly, as parallel calls need. Otherwise the
    lines of one result fill them in order.
    """

    def __init__(
        self,
        dialogs: Iterable[Dialog],
        vocabulary: Vocabulary,
        settings: ModelSettings,
        shares_results: bool,
    ) -> None:
        texts = list(dict.fromkeys(iter_texts(dialogs)))
        self.encoded = dict(zip(texts, vocabulary.encode(texts), strict=True))
        self.truncation_counts = Counter[str]()
        self._delimiters, self._shares_results = vocabulary.message_delimiters, shares_results
        self._window = window = settings.window_tokens
        self._max_response_tokens = vocabulary.get_max_response_tokens(window)
        self._max_system_tokens, self._max_result_tokens = divide_window(window, settings)

    def encode_prompt(self, dialog: Dialog) -> list[int]:
        """Encode the start of the system prompt, or the template's default prompt."""
        max_tokens, delimiters = self._max_system_tokens, self._delimiters
        if not dialog.system:
            return delimiters.default_prompt[:max_tokens]
        return self._encode_start(delimiters.system, dialog.system, max_tokens, "system_tokens")

    def encode_results(self, turn: Turn) -> Iterator[list[int]]:
        """Yield a turn's tool results, truncated so that some history remains in the window."""
        delimiters, remaining = self._delimiters.result, self._max_result_tokens
        texts = [result.text for result in turn.results]
        sizes = [len(self.encoded[text].ids) + delimiters.token_count for text in texts]
        cap = compute_fair_cap(sizes, remaining) if self._shares_results else remaining
        for text in texts:
            if line := self._encode_start(delimiters, text, min(remaining, cap), "result_tokens"):
                remaining -= len(line)
                yield line

    def encode_user(self, turn: Turn, capacity: int) -> tuple[list[int], list[int]]:
        """Return the ids and span tags of the user's message and the generation prompt.

        A line of `capacity` tokens or more is shortened. Silence needs only the generation prompt.
        """
        (prefix, suffix), prompt = self._delimiters.user, self._delimiters.generation_prompt
        if prompt and not turn.user:
            prefix, suffix = [], []
        ids, tags = self.encoded[turn.user].ids, self._tag_spans(turn)
        available = capacity - len(prefix) - len(suffix) - len(prompt)
        if available < 1:
            raise make_full_window_error(self._window)
        if len(ids) >= available:
            self.truncation_counts["messages"] += 1
            ids, tags = (remove_middle(values, available // 2) for values in (ids, tags))
        line = [*prefix, *ids, *suffix, *prompt]
        tags = [UNTAGGED] * len(prefix) + tags
        return line, tags + [UNTAGGED] * (len(line) - len(tags))

    def encode_response(self, turn: Turn, capacity: int) -> list[int]:
        """Encode a response as history, after its belief. One that is too long is shortened."""
        ids = self.encoded[turn.response].ids
        if self.is_response_too_long(turn):
            ids = remove_middle(ids, capacity // 2)
        belief = (turn.belief.state, turn.belief.matches) if turn.belief else ()
        belief_ids = (token for text in belief for token in self.encoded[text].ids)
        prefix, suffix = self._delimiters.assistant
        return [*prefix, *belief_ids, *ids, *suffix]

    def is_response_too_long(self, turn: Turn) -> bool:
        """Return whether the response and its end token exceed what the model can generate."""
        return len(self.encoded[turn.response].ids) + 1 >= self._max_response_tokens

    def _encode_start(
        self, delimiters: MessageDelimiters, text: str, max_tokens: int, count_key: str
    ) -> list[int]:
        """Encode a line of at most `max_tokens`, which is empty if its delimiters don't fit."""
        ids, capacity = self.encoded[text].ids, max_tokens - delimiters.token_count
        if capacity < 0:
            self.truncation_counts[count_key] += len(ids) + delimiters.token_count
            return []
        self.truncation_counts[count_key] += max(0, len(ids) - capacity)
        return [*delimiters.prefix, *ids[:capacity], *delimiters.suffix]

    def _tag_spans(self, turn: Turn) -> list[int]:
        """Tag user tokens: 0 outside spans, 2s + 1 begins a span of slot s, 2s + 2 continues it."""
        if not turn.belief:
            return []
        offsets = self.encoded[turn.user].offsets
        tags = [0] * len(offsets)
        for span_start, span_end, slot in turn.belief.spans:
            tag = 2 * slot + 1
            for index, (start, end) in enumerate(offsets):
                if start < span_end and span_start < end:
                    tags[index] = tag
                    tag = 2 * slot + 2
        return tags


def divide_window(token_count: int, settings: ModelSettings) -> tuple[int, int]:
    """Return how much of `token_count` the system prompt, and one turn's results, may take."""
    if not settings.max_system_tokens:
        return token_count // 4, token_count // 2
    system_tokens = min(settings.max_system_tokens, token_count // 2)
    return system_tokens, (token_count - system_tokens) * 2 // 3


def make_full_window_error(window: int, tool_tokens: int = 0) -> UserError:
    """Return the error for a `window` that holds no message."""
    tools = f", whose tool definitions take {tool_tokens} tokens" if tool_tokens else ""
    return UserError(
        f"model.window={window} leaves no tokens for a user's message beside the system prompt "
        f"and the chat template{tools}. Raise it."
    )


def remove_middle(values: list[int], max_length: int) -> list[int]:
    """Keep both ends, since the request in a long message is usually at one of them."""
    if len(values) <= max_length:
        return values
    tail_length = max_length // 2
    return values[: max_length - tail_length] + values[len(values) - tail_length :]


def compute_fair_cap(sizes: list[int], capacity: int) -> int:
    """Return the largest cap for which the capped `sizes` sum to at most `capacity`."""
    for index, size in enumerate(sorted(sizes)):
        equal_share = capacity // (len(sizes) - index)
        if size > equal_share:
            return equal_share
        capacity -= size
    return max(sizes, default=0)
