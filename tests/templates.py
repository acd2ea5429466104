"""The real chat templates that the `trl` package ships, on small tokenizers, and tool dialogs."""

import json
import re
from collections import Counter
from functools import cache
from importlib.metadata import distribution
from random import Random

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from ray_dialog.config import ModelSettings
from ray_dialog.models.chat_vocabulary import build_chat_vocabulary
from ray_dialog.tasks.chat.record_formats import parse_record
from ray_dialog.tasks.chat.records import Record
from tests.chats import CITIES, create_chat_task, make_user_message

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"The {name} tool.",
            "parameters": {
                "type": "object",
                "properties": {"id": {"type": "string", "description": "An ID."}},
                "required": ["id"],
            },
        },
    }
    for name in ("find", "track")
]
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
_ADDED_TOKEN = re.compile(r"</?(?:think|tool_call|tool_response)>")
_SENTENCEPIECE_STYLES = {
    **dict.fromkeys(("mistral", "mistral_7b_v0_3", "phi3"), "metaspace"),
    "tinyllama": "legacy",
}


def read_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


@cache
def _train_tokenizer(style):
    """Both SentencePiece styles prepend a space: to the text, or after each special token too."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = [*map(chr, range(10, 256)), *"▁📦"]
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=450, initial_alphabet=alphabet, show_progress=False)
    texts = [json.dumps(make_tool_dialog(seed), ensure_ascii=False) for seed in range(9)]
    tokenizer.train_from_iterator([*texts, "\n\n\n"] * 3, trainer)
    if style == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    return tokenizer.to_str()


def create_tokenizer(name):
    """Return a transformers tokenizer with the template `name`, whose markers are single tokens."""
    template = read_template(name)
    tokenizer = Tokenizer.from_str(_train_tokenizer(_SENTENCEPIECE_STYLES.get(name, "bytes")))
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *_SPECIAL_TOKEN.findall(template)}))
    tags = sorted(set(_ADDED_TOKEN.findall(template)))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@cache
def create_vocabulary(name, **settings):
    model = ModelSettings(name=name, **settings)
    return build_chat_vocabulary(model, create_tokenizer(name), create_chat_task())


def make_tool_dialog(seed, max_calls=1, exchange_count=3):
    """Return messages as templates take them. Each exchange has up to two rounds of calls."""
    random, turn_index = Random(seed), 0
    messages = [{"role": "system", "content": "You track parcels."}] * (seed % 2)

    def add_response(content, call_count=0):
        nonlocal turn_index
        message = {"role": "assistant", "content": content}
        messages.append(message)
        if seed % 3 == 0 and not (content and call_count):
            message["reasoning_content"] = f"Step {turn_index}.\nGo on."
        for index in range(call_count):
            name, call_id = random.choice(["find", "track"]), f"call{turn_index:03d}{index:02d}"
            arguments = {
                "id": f"A{random.randrange(99)}",
                "days": [1, 2.5],
                "at": {"note": 'a "b"}'},
            }
            function = {"name": name, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
            result = json.dumps({"city": random.choice(CITIES)}, ensure_ascii=False)
            messages.append(
                {"role": "tool", "name": name, "tool_call_id": call_id, "content": result}
            )
        turn_index += 1

    for exchange in range(exchange_count):
        messages.append(make_user_message(f"Where is order {exchange}? 📦"))
        for _ in range((seed + exchange) % 3):
            add_response(random.choice(["", "One moment."]), random.randint(1, max_calls))
        add_response(f"It is in {random.choice(CITIES)}.\n\n- Status: [call] {{ok}}")
    return messages


def read_dialog(messages, tools=TOOLS):
    record = Record("example", {"messages": messages, "tools": tools})
    return parse_record(record, create_chat_task(), Counter()).dialog
