"""Convert between text and token ids, and define the ids that delimit messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from ray_dialog.dialogs import Dialog, Span
from ray_dialog.encoding.affixes import ChatTemplate
from ray_dialog.encoding.chat_format import ChatFormat
from ray_dialog.formats.named_calls import format_response
from ray_dialog.formats.native_syntax import NativeResponse

# Each special token contains a space, so no word of a dialog can equal one.
USER_MARKER, SYSTEM_MARKER, RESULT_MARKER = "<user turn>", "<system turn>", "<tool result>"
MARKERS = (USER_MARKER, SYSTEM_MARKER, RESULT_MARKER)
TOKEN_BREAK = "\ufdd0"
"""A Unicode noncharacter. `Vocabulary.template_tokenizer` drops it, and no token spans it."""
_UNKNOWN_TOKEN, _END_TOKEN = "<unknown word>", "<end of response>"
_BPE_VOCABULARY_SIZE = 8000
_MAX_WORD_LENGTH = 1000
_BPE_WORD = re.compile(r"[^\W\d_]+|\d+|[\W_]+")


class EncodedText(NamedTuple):
    """A text's token ids, and the `tokenizers` encoding that locates them in the text."""

    ids: list[int]
    encoding: Any
    prefix_length: int
    """The number of characters that were prepended to the text before it was encoded."""

    @property
    def offsets(self) -> list[Span]:
        """Each token's character span in the original text."""
        shift = self.prefix_length
        return [(start - shift, end - shift) for start, end in self.encoding.offsets]


class MessageDelimiters(NamedTuple):
    """The token ids before and after a message's content."""

    prefix: list[int]
    suffix: list[int]

    @property
    def token_count(self) -> int:
        """The combined length of the prefix and the suffix."""
        return len(self.prefix) + len(self.suffix)


class DialogDelimiters(NamedTuple):
    """The token ids that structure a dialog's context."""

    system: MessageDelimiters
    user: MessageDelimiters
    result: MessageDelimiters
    assistant: MessageDelimiters
    default_prompt: list[int]
    """Starts a dialog that has no system prompt."""
    generation_prompt: list[int]
    """Precedes a response. Its last token is omitted, since that is the decoder's first input."""


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer and its special ids. Model ids equal tokenizer ids unless it is restricted."""

    tokenizer_json: str
    """The tokenizer, serialized by the `tokenizers` library."""
    start_id: int
    """The decoder's first input."""
    end_id: int
    response_token_ids: tuple[int, ...] = ()
    """The tokenizer ids that responses may contain; empty if they may contain any.

    These get the lowest model ids, so a response head needs only that many rows.
    """
    lossless_text: bool = False
    """Whether decoding preserves whitespace, instead of collapsing it to single spaces."""
    template: ChatTemplate | None = None
    """A decoder-only model's affixes, if it has no `chat_format`. Other models use `MARKERS`."""
    max_positions: int | None = None
    """A decoder-only model's limit on the length of a context and its response together."""
    chat_format: ChatFormat | None = None
    """The template in which a decoder-only model reads chat data."""
    template_date: str | None = None
    """The date that is fixed in the template, if it has one."""

    @classmethod
    def from_dialogs(
        cls,
        dialogs: Iterable[Dialog],
        symbols: Sequence[str],
        lossless_text: bool,
        shortens_words: bool = True,
    ) -> Self:
        """Train a word-level tokenizer, or a byte-level BPE tokenizer if `lossless_text`.

        BPE training is quadratic in a word's length. With `shortens_words`, it reads only the start
        of a very long word; the tokenizer still encodes all of it.
        """
        trainer: Any
        special_tokens = [_UNKNOWN_TOKEN, _END_TOKEN, *MARKERS]
        options: Any = {"special_tokens": special_tokens, "show_progress": False}
        if lossless_text:
            tokenizer = Tokenizer(models.BPE())
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            trainer = trainers.BpeTrainer(
                vocab_size=_BPE_VOCABULARY_SIZE,
                initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
                **options,
            )
        else:
            tokenizer = Tokenizer(models.WordLevel(unk_token=_UNKNOWN_TOKEN))
            tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            trainer = trainers.WordLevelTrainer(vocab_size=2**31, **options)
        texts: Iterable[str] = chain(iter_texts(dialogs), symbols)
        if lossless_text and shortens_words:
            texts = map(_shorten_words, texts)
        tokenizer.train_from_iterator((f" {text}" for text in texts), trainer)
        ids = tokenizer.get_vocab()
        return cls(
            tokenizer.to_str(), ids[SYSTEM_MARKER], ids[_END_TOKEN], lossless_text=lossless_text
        )

    @classmethod
    def from_tokenizer(
        cls, pretrained: Any, start_id: int, end_id: int, symbols: Sequence[str]
    ) -> Self:
        """Extend an encoder-decoder's tokenizer with `MARKERS` and the task's `symbols`."""
        return cls(_extend_tokenizer(pretrained, MARKERS, symbols).to_str(), start_id, end_id)

    @classmethod
    def from_template(cls, pretrained: Any, template: ChatTemplate, symbols: Sequence[str]) -> Self:
        """Extend a decoder-only model's tokenizer with the task's `symbols`.

        Raises ValueError unless `template` ends an assistant message with a special token.
        """
        tokenizer = _extend_tokenizer(pretrained, (), symbols)
        prefix, suffix = (tokenizer.encode(text).ids for text in template.assistant)
        if not tokenizer.get_added_tokens_decoder()[suffix[0]].special:
            raise ValueError(
                f"the assistant suffix {template.assistant[1]!r} must start with a special token"
            )
        return cls(tokenizer.to_str(), prefix[-1], suffix[0], template=template)

    @classmethod
    def from_chat_format(
        cls, pretrained: Any, chat_format: ChatFormat, symbols: Sequence[str]
    ) -> Self:
        """Extend a decoder-only model's tokenizer with the task's `symbols`.

        `start_id` is unused, since each target starts from the last token of its prompt.
        """
        tokenizer = _extend_tokenizer(pretrained, (), symbols)
        end_id = tokenizer.token_to_id(chat_format.end_tokens[0])
        return cls(tokenizer.to_str(), end_id, end_id, lossless_text=True, chat_format=chat_format)

    def restrict_responses(self, texts: Sequence[str]) -> "Vocabulary":
        """Return a renumbered vocabulary whose responses contain only the tokens of `texts`."""
        used_ids = {self.end_id, *(token for text in self.encode(texts) for token in text.ids)}
        restricted = replace(
            self, response_token_ids=tuple(self.tokenizer_ids[token] for token in sorted(used_ids))
        )
        return replace(
            restricted,
            start_id=restricted._model_ids[self.tokenizer_ids[self.start_id]],
            end_id=restricted._model_ids[self.tokenizer_ids[self.end_id]],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled Tokenizer loses encode_special_tokens, so it is rebuilt instead.
        return Vocabulary, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        tokenizer.encode_special_tokens = True  # text that looks like a marker stays text
        return tokenizer

    @cached_property
    def template_tokenizer(self) -> Any:
        """A tokenizer for a template's output, in which it recognizes special tokens."""
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        steps = [pre_tokenizers.Split(TOKEN_BREAK, "removed"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        return tokenizer

    @cached_property
    def control_token_pattern(self) -> re.Pattern[str]:
        """Matches the control tokens of `chat_format`."""
        assert self.chat_format is not None
        return re.compile("|".join(map(re.escape, self.chat_format.control_tokens)))

    @cached_property
    def segment_token(self) -> str | None:
        """The end token, unless the text before it can affect how it is tokenized."""
        token = self._tokenizer.get_added_tokens_decoder()[self.end_id]
        return None if token.lstrip or token.normalized or token.single_word else token.content

    @property
    def is_causal(self) -> bool:
        """Whether the model is decoder-only."""
        return self.template is not None or self.chat_format is not None

    @cached_property
    def end_ids(self) -> list[int]:
        """The ids that end a response: `end_id`, then any that ends one with calls."""
        end_tokens = self.chat_format.end_tokens if self.chat_format else ()
        return [self.end_id, *map(self._tokenizer.token_to_id, end_tokens[1:])]

    @cached_property
    def syntax_ids(self) -> list[int]:
        """The ids of the control tokens that responses contain, with `end_ids`."""
        tokens = self.chat_format.syntax_tokens if self.chat_format else ()
        return sorted({*self.end_ids, *map(self._tokenizer.token_to_id, tokens)})

    @cached_property
    def size(self) -> int:
        """The number of token ids."""
        return max(self._tokenizer.get_vocab().values()) + 1

    @property
    def response_size(self) -> int:
        """The number of token ids that responses may contain."""
        return len(self.response_token_ids) or self.size

    @cached_property
    def tokenizer_ids(self) -> list[int]:
        """The tokenizer id of each model id."""
        return list(dict.fromkeys(chain(self.response_token_ids, range(self.size))))

    @cached_property
    def _model_ids(self) -> dict[int, int]:
        return {tokenizer_id: model_id for model_id, tokenizer_id in enumerate(self.tokenizer_ids)}

    @cached_property
    def suppressed_token_ids(self) -> list[int]:
        """The ids that a model never generates: every special token except `syntax_ids`."""
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        special_ids = {self._model_ids[i] for i, token in added_tokens.items() if token.special}
        return sorted(special_ids.difference(self.syntax_ids))

    def get_max_response_tokens(self, window: int) -> int:
        """Return the response length that fits alongside a context of `window` tokens."""
        return self.max_positions - window if self.max_positions else window

    def get_marker_id(self, marker: str) -> int:
        """Return the id of one of `MARKERS`."""
        return self._model_ids[self._tokenizer.token_to_id(marker)]

    @cached_property
    def message_delimiters(self) -> DialogDelimiters:
        """The delimiters of each role: the template's if there is one, otherwise markers."""
        if self.template is None:  # a system prompt is marked as an initial tool result
            system, user, result, assistant = (
                MessageDelimiters([self.get_marker_id(marker)], [])
                for marker in (RESULT_MARKER, USER_MARKER, RESULT_MARKER, SYSTEM_MARKER)
            )
            return DialogDelimiters(system, user, result, assistant, [], [])
        tokenizer = self.template_tokenizer
        default_prompt, *role_affixes = self.template
        system, user, result, assistant = (
            MessageDelimiters(tokenizer.encode(prefix).ids, tokenizer.encode(suffix).ids)
            for prefix, suffix in role_affixes
        )
        return DialogDelimiters(
            system,
            user,
            result,
            assistant=MessageDelimiters([self.start_id], assistant.suffix),
            default_prompt=tokenizer.encode(default_prompt).ids,
            generation_prompt=assistant.prefix[:-1],
        )

    def encode(self, texts: Sequence[str]) -> list[EncodedText]:
        """Tokenize `texts`, without special tokens.

        A space is prepended, so that the first word gets the same tokens as in mid-sentence.
        Chat messages in a template are exempt: they must get the tokens that other programs give.
        """
        prefix = "" if self.lossless_text and self.is_causal else " "
        prefixed_texts = [prefix + text if text else "" for text in texts]
        return [
            EncodedText(self._to_model_ids(encoding.ids), encoding, len(prefix))
            for encoding in self._tokenizer.encode_batch(prefixed_texts, add_special_tokens=False)
        ]

    def _to_model_ids(self, ids: list[int]) -> list[int]:
        return [self._model_ids[token] for token in ids] if self.response_token_ids else ids

    def decode(
        self, tokens: Sequence[int], is_partial: bool = False, drops_invalid_calls: bool = False
    ) -> str:
        """Return a response's text in the task's syntax, without reasoning or special tokens.

        With `is_partial`, more tokens may follow, and text that they could change is omitted.
        Malformed calls in a `chat_format` are words, unless `drops_invalid_calls`.
        """
        if self.chat_format is None:
            return self._decode_text(tokens, is_partial)
        response = self._parse_native(tokens, is_partial)
        end = response.invalid_call_start if drops_invalid_calls else None
        return format_response(response.words[:end].rstrip(), response.calls)

    def decode_reasoning(self, tokens: Sequence[int], is_partial: bool = False) -> str:
        """Return a response's reasoning, or "" if it has none. See `decode`."""
        return self._parse_native(tokens, is_partial).reasoning if self.chat_format else ""

    def _parse_native(self, tokens: Sequence[int], is_partial: bool) -> NativeResponse:
        assert self.chat_format is not None
        text = self._decode_text([i for i in tokens if i not in self.end_ids], is_partial)
        return self.chat_format.syntax.parse_response(text, is_partial)

    def _decode_text(self, tokens: Sequence[int], is_partial: bool = False) -> str:
        ids = [self.tokenizer_ids[token] for token in tokens]
        text = self._tokenizer.decode(ids, skip_special_tokens=self.chat_format is None)
        if is_partial:  # the last character may lack bytes
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        return text.strip() if self.lossless_text else " ".join(text.split())

    def decode_verbatim(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, with special tokens and whitespace."""
        ids = [self.tokenizer_ids[token] for token in tokens]
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def decode_pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return the substring that each token adds to the decoded text."""
        boundaries = [len(self._decode_text(tokens[:count])) for count in range(len(tokens) + 1)]
        text = self._decode_text(tokens)
        return [text[start:end] for start, end in pairwise(boundaries)]


def _shorten_words(text: str) -> str:
    if len(text) <= _MAX_WORD_LENGTH:
        return text
    return _BPE_WORD.sub(lambda word: word[0][:_MAX_WORD_LENGTH], text)


def _extend_tokenizer(pretrained: Any, markers: Sequence[str], symbols: Sequence[str]) -> Any:
    tokenizer = Tokenizer.from_str(pretrained.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    tokenizer.add_special_tokens(list(markers))
    # A symbol includes its leading space, which would otherwise be lost or be a separate token.
    tokenizer.add_tokens([AddedToken(f" {symbol}", normalized=False) for symbol in symbols])
    return tokenizer


def iter_texts(dialogs: Iterable[Dialog]) -> Iterator[str]:
    """Yield every text of `dialogs` that is tokenized."""
    for dialog in dialogs:
        yield dialog.system
        for turn in dialog.turns:
            yield from (result.text for result in turn.results)
            yield turn.user
            yield turn.response
            if turn.belief:
                yield from (turn.belief.state, turn.belief.matches)
