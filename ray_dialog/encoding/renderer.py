"""Render messages in a chat template, to the token ids that `apply_chat_template` gives."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ray_dialog.dialogs import Call, Span, Turn
from ray_dialog.encoding.chat_format import ChatFormat
from ray_dialog.encoding.vocabulary import TOKEN_BREAK, Vocabulary
from ray_dialog.formats.named_calls import parse_response

JsonObject = dict[str, Any]

PROBE_QUESTION = {"role": "user", "content": "Some question"}
PROBE_TOOL: JsonObject = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Some description",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "Some parameter"}},
            "required": ["probe_key"],
        },
    },
}


class RenderedResponse(NamedTuple):
    """A response as the model generates it."""

    text: str
    """Without the end token."""
    ids: list[int]
    """With the end token."""
    offsets: list[Span]
    """The character span of each of `ids`."""


def render_messages(
    chat_format: ChatFormat,
    messages: Sequence[JsonObject],
    tools: Sequence[JsonObject] = (),
    add_generation_prompt: bool = True,
) -> str:
    """Run the template in transformers' sandbox. Raises ValueError if it rejects the input."""
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    try:
        (text,), _ = render_jinja_template(
            [messages],
            tools=list(tools) or None,
            chat_template=chat_format.template,
            add_generation_prompt=add_generation_prompt,
            **chat_format.variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template raises {str(error)!r:.200}") from None
    return text


def render_response(chat_format: ChatFormat, message: JsonObject) -> tuple[str, str]:
    """Return the prompt of a one-turn dialog, and the text that the response `message` adds."""
    tools = [PROBE_TOOL] if "tool_calls" in message else []
    prompt = render_messages(chat_format, [PROBE_QUESTION], tools)
    text = render_messages(chat_format, [PROBE_QUESTION, message], tools, False)
    if not text.startswith(prompt):
        raise ValueError("the chat template's responses don't start with its generation prompt")
    return prompt, text.removeprefix(prompt)


def build_response_message(
    words: str, calls: Sequence[Call] = (), reasoning: str = "", turn_index: int = 0
) -> JsonObject:
    """Return an assistant message in the form that templates take."""
    message: JsonObject = {"role": "assistant", "content": words}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": format_template_call_id(turn_index, call_index),
                "type": "function",
                "function": call._asdict(),
            }
            for call_index, call in enumerate(calls)
        ]
    return message


def format_template_call_id(turn_index: int, call_index: int) -> str:
    """Return nine letters and digits, as Mistral requires. A log's random IDs can't be learned."""
    return f"call{turn_index % 1000:03d}{call_index % 100:02d}"


class Renderer:
    """Converts turns to messages, and messages to token ids. It caches what it has tokenized.

    Its methods raise ValueError if the template can't express their input.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        assert vocabulary.chat_format is not None
        self._format, self._vocabulary = vocabulary.chat_format, vocabulary
        self._tokenizer = vocabulary.template_tokenizer
        self._segment_ids: dict[str, list[int]] = {}

    def build_response(self, turn: Turn, turn_index: int) -> JsonObject:
        """Return the assistant message of `turn`."""
        (words, calls, *_), syntax = parse_response(turn.response), self._format.syntax
        if calls and not syntax.call_open:
            raise ValueError("the chat template's calls are not a name followed by JSON arguments")
        if len(calls) > 1 and not syntax.call_separator:
            raise ValueError(f"the chat template allows one call per response, got {len(calls)}")
        if calls and turn.reasoning and not self._format.keeps_words_with_calls:
            words = ""  # gpt-oss renders these words as reasoning, and rejects having both
        return self.escape_tokens(build_response_message(words, calls, turn.reasoning, turn_index))

    def build_inputs(self, turn: Turn, previous_response: JsonObject) -> list[JsonObject]:
        """Return the messages of the results and the user's text in `turn`."""
        calls, messages = previous_response.get("tool_calls", []), []
        for result in turn.results:
            message = {"role": result.role, "content": result.json_text or result.text}
            if result.call_index is not None and result.call_index < len(calls):
                call = calls[result.call_index]
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(message)
        if turn.user:
            messages.append({"role": "user", "content": turn.user})
        return self.escape_tokens(messages)

    def build_tools(self, tools: Sequence[JsonObject]) -> list[JsonObject]:
        """Return tool definitions in the layout of OpenAI's Chat Completions."""
        return self.escape_tokens(list(map(_wrap_tool, tools)))

    def escape_tokens(self, value: Any) -> Any:
        """Break up the control tokens in the strings of a JSON `value`, so that they stay text."""
        if isinstance(value, str):
            return self._vocabulary.control_token_pattern.sub(_break_token, value)
        if isinstance(value, dict):
            return {self.escape_tokens(key): self.escape_tokens(v) for key, v in value.items()}
        return list(map(self.escape_tokens, value)) if isinstance(value, list) else value

    def encode_prompt(
        self, messages: Sequence[JsonObject], tools: Sequence[JsonObject]
    ) -> list[int]:
        """Return the ids of `messages` and the generation prompt."""
        try:
            text = render_messages(self._format, messages or [*_alternate_roles([])], tools)
        except ValueError:
            text = render_messages(self._format, list(_alternate_roles(messages)), tools)
        return list(chain.from_iterable(map(self._encode_segment, self._split_segments(text))))

    def count_tool_tokens(self, tools: Sequence[JsonObject]) -> int:
        """Return the number of tokens that `tools`, from `build_tools`, add to a prompt."""
        if not tools:
            return 0
        messages = [{"role": "system", "content": "."}, PROBE_QUESTION]
        return len(self.encode_prompt(messages, tools)) - len(self.encode_prompt(messages, ()))

    def count_delimiter_tokens(self) -> int:
        """Return the mean number of tokens that the template adds to a message of the history."""
        question, response = PROBE_QUESTION | {"content": "a"}, build_response_message("a")
        exchange = self.encode_prompt([question, response, question], ())
        return (len(exchange) - len(self.encode_prompt([question], ()))) // 2 - 1

    def encode_response(self, message: JsonObject) -> RenderedResponse:
        """Return what a model must generate for the assistant's `message`."""
        prompt, text = render_response(self._format, message)
        ends = [(text.index(token), token) for token in self._format.end_tokens if token in text]
        if not ends:
            raise ValueError("the chat template doesn't end this response with an end token")
        length, end_token = min(ends)
        # The first word's tokens depend on the text before it, which has its own tokens already.
        context = self._split_segments(prompt)[-1]
        context_ids = self._encode_segment(context)
        encoding = self._tokenizer.encode(context + text[:length] + end_token)
        if encoding.ids[: len(context_ids)] != context_ids:
            context += TOKEN_BREAK
            encoding = self._tokenizer.encode(context + text[:length] + end_token)
        offsets = [(start - len(context), end - len(context)) for start, end in encoding.offsets]
        count = len(context_ids)
        return RenderedResponse(text[:length], encoding.ids[count:], offsets[count:])

    def _split_segments(self, text: str) -> list[str]:
        """Split `text` into parts that have the same tokens alone, and recur in later prompts."""
        if not (token := self._vocabulary.segment_token):
            return [text]
        first, *others = text.split(token)
        return [first, *(token + segment for segment in others)]

    def _encode_segment(self, segment: str) -> list[int]:
        if segment not in self._segment_ids:
            self._segment_ids[segment] = self._tokenizer.encode(segment).ids
        return self._segment_ids[segment]


def _break_token(match: re.Match[str]) -> str:
    return match[0][0] + TOKEN_BREAK + match[0][1:]


def _wrap_tool(tool: JsonObject) -> JsonObject:
    """Convert the layouts of `functions`, the Responses API and Anthropic's API."""
    if "function" in tool:
        return tool
    function = {"parameters" if k == "input_schema" else k: v for k, v in tool.items()}
    function.pop("type", None)
    return {"type": "function", "function": function}


def _alternate_roles(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Precede each response by exactly one user message, or by the results of calls.

    Many templates accept nothing else. Later system messages and results without a call become
    the user's text, and silence becomes an empty message.
    """
    texts: list[str] = []
    follows_result = False
    for index, message in enumerate([*messages, {"role": "assistant"}]):
        role = message["role"]
        if role == "assistant":
            if texts or not follows_result:
                yield {"role": "user", "content": "\n".join(texts)}
            texts, follows_result = [], False
        elif "tool_call_id" in message:
            follows_result = True
        elif index or role != "system":
            texts.append(message["content"])
            continue
        if index < len(messages):
            yield message
