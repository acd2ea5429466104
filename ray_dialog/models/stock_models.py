"""Frozen Hugging Face models beside the policy, such as a classifier, which read messages."""

import json
import re
from collections.abc import Sequence
from typing import Any

from transformers.utils import logging

from ray_dialog.models.pretrained import load_pretrained_model, load_tokenizer
from ray_dialog.models.spec import Weights

_DEFAULT_MAX_TOKENS = 4096


class StockModel:
    """An unmodified model and its tokenizer. The driver loads it, and workers get it pickled."""

    def __init__(self, key: str, name: str, auto_class: Any) -> None:
        """Load `name`, the value of the setting `key`. Raises UserError."""
        logging.disable_progress_bar()
        self.model = load_pretrained_model(auto_class, name, key).eval().requires_grad_(False)
        self.tokenizer = tokenizer = load_tokenizer(name, key)
        tokenizer.truncation_side = "left"
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        # RoBERTa's first two positions are unusable.
        self.max_tokens = min(tokenizer.model_max_length, (positions or _DEFAULT_MAX_TOKENS) - 2)
        special_tokens = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._special_token = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    def describe_contents(self) -> tuple[Weights, str]:
        """Return the weights, and the vocabulary, template and labels as text, for a hash."""
        weights = {key: tensor.numpy() for key, tensor in self.model.state_dict().items()}
        tokenizer, labels = self.tokenizer, self.model.config.id2label
        description = [tokenizer.get_vocab(), tokenizer.chat_template, labels]
        return weights, json.dumps(description, sort_keys=True)

    def encode_messages(
        self, messages: Sequence[dict[str, str]], add_generation_prompt: bool = False
    ) -> list[int]:
        """Return the last `max_tokens` ids of `messages`, whose text gives no special token.

        Without a chat template, each message is a line of the form `role: content`.
        """
        messages = [m | {"content": self._special_token.sub(" ", m["content"])} for m in messages]
        if has_template := bool(self.tokenizer.chat_template):
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,
            )
        else:
            text = "\n".join(f"{m['role']}: {' '.join(m['content'].split())}" for m in messages)
        options = {"truncation": True, "max_length": self.max_tokens}
        return self.tokenizer(text, add_special_tokens=not has_template, **options).input_ids
