"""The interface between messages and the text that a model reads and generates."""

import re
from collections import Counter
from collections.abc import Sequence

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Call, Reference, Span, ToolCall, ToolResult

_WORD = re.compile(r"\w+")
_MAX_VALUE_WORDS = 6


class MessageFormat:
    """A text syntax for responses, calls and tool results. The default has no calls."""

    lossless_text = False
    """Whether responses may contain any text, which tokenization must then preserve exactly."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings

    def format_response(self, words: str, calls: Sequence[Call]) -> str:
        """Return the text of an assistant message. Raises ValueError if it can't be expressed."""
        return " ".join(words.split())

    def parse_response(self, text: str) -> tuple[str, list[Call]]:
        """Split a response into its words and calls. The inverse of `format_response`."""
        return text, []

    def find_stable_words(self, text: str) -> str:
        """Return the start of the words of every response that starts with `text`."""
        return text

    def remove_invalid_calls(self, text: str) -> str:
        """Return the response `text` without its calls, if they are malformed."""
        return text

    def parse_calls(self, text: str) -> tuple[ToolCall, ...]:
        """Return a response's calls in the canonical form that rewards and metrics compare."""
        return ()

    def normalize_user_text(self, text: str) -> str:
        """Return a user message as the model reads it."""
        return " ".join(text.split())

    def parse_results(self, text: str) -> list[ToolResult]:
        """Convert the content of a tool message to results, by default one per non-empty line."""
        return [ToolResult(" ".join(line.split())) for line in text.splitlines() if line.strip()]

    def find_keyword_spans(self, text: str, reference: Reference) -> list[Span]:
        """Return the sorted, disjoint keyword spans of the response `text`."""
        return find_value_spans(text, reference)

    def count_keywords(self, text: str, reference: Reference) -> Counter[str]:
        """Count the occurrences of each keyword in the response `text`."""
        return Counter(text[start:end] for start, end in self.find_keyword_spans(text, reference))


def find_value_spans(text: str, reference: Reference) -> list[Span]:
    """Find the values that tools have returned up to the reference's turn.

    Matches start and end at word boundaries. The leftmost match wins, and then the longest.
    """
    if not reference.value_arrival_turns:
        return []
    word_spans = [match.span() for match in _WORD.finditer(text)]
    spans: list[Span] = []
    for index, (start, _) in enumerate(word_spans):
        if spans and start < spans[-1][1]:
            continue
        for _, end in reversed(word_spans[index : index + _MAX_VALUE_WORDS]):
            if reference.has_tool_value(text[start:end]):
                spans.append((start, end))
                break
    return spans
