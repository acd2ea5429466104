"""Account for the parts of dialogs that only a chat template reads: tools and reasoning."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain

from ray_dialog.dialogs import Dialog
from ray_dialog.encoding.chat_format import ChatFormat
from ray_dialog.encoding.vocabulary import Vocabulary
from ray_dialog.formats.content_parts import REASONING
from ray_dialog.formats.json_values import dump_json
from ray_dialog.tasks.base import Corpus, Task
from ray_dialog.tasks.chat.record_formats import TOOL_DEFINITIONS

_WORDS_WITH_CALLS = "words beside calls, which the chat template has no place for"


def count_skipped_inputs(
    task: Task, vocabulary: Vocabulary, splits: Iterable[Sequence[Dialog]]
) -> dict[str, dict[str, int]]:
    """Return `task.skip_counts`, corrected for what the model's chat template reads and omits."""
    if not (chat_format := vocabulary.chat_format):
        return task.skip_counts
    is_read = {
        TOOL_DEFINITIONS: chat_format.reads_tools,
        REASONING: chat_format.syntax.reasoning_close,
    }
    skip_counts = {
        name: {reason: count for reason, count in counts.items() if not is_read.get(reason)}
        for name, counts in task.skip_counts.items()
    }
    if not chat_format.keeps_words_with_calls:
        turns = (turn for dialog in chain.from_iterable(splits) for turn in dialog.turns)
        if count := sum(all(task.parse_response(turn.response)) for turn in turns):
            skip_counts.setdefault("the data", {})[_WORDS_WITH_CALLS] = count
    return {name: counts for name, counts in skip_counts.items() if counts}


def compute_template_sha256(chat_format: ChatFormat, corpus: Corpus) -> str:
    """Hash the template, and the tools and reasoning that `compute_corpus_sha256` leaves out."""
    digest = hashlib.sha256(chat_format.template.encode())
    for dialog in chain.from_iterable(corpus.values()):
        digest.update(dump_json([dialog.tools, [turn.reasoning for turn in dialog.turns]]).encode())
    return digest.hexdigest()
