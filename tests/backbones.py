"""Tiny random Hugging Face models with a BPE tokenizer, saved with `save_pretrained`."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ray_dialog.config import DataSettings
from ray_dialog.encoding.vocabulary import iter_texts
from ray_dialog.tasks import create_task

PAD_ID, END_ID = 2, 1
CHAT_TEMPLATE = """{% if messages[0].role != 'system' %}<|im_start|>system
Be brief.<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_WINDOW = {"sliding_window": 12}
_MIXED_LAYERS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
CAUSAL_CONFIGS = {
    **{model_type: {} for model_type in ("gpt2", "gpt_neox", "llama", "qwen3", "phi", "mamba")},
    "qwen2": _MIXED_LAYERS | {"use_sliding_window": True},
    "mistral": _WINDOW,
    "phi3": _WINDOW | {"pad_token_id": PAD_ID},
    "gemma2": _MIXED_LAYERS | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0},
    "gemma3_text": _MIXED_LAYERS | {"final_logit_softcapping": 1.0},
    "gpt_oss": _MIXED_LAYERS | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "granite": {"logits_scaling": 2.0},
}
"""By decoder-only model type, the settings that turn on its special features."""


def save_backbone(kind, directory):
    """Save a model and its tokenizer. `kind` is a model type, `t5-no-pad` or `t5-pad-is-end`."""
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    if kind in CAUSAL_CONFIGS:
        auto_class, (config, tokenizer) = AutoModelForCausalLM, _configure_causal_lm(kind)
    else:
        auto_class, (config, tokenizer) = AutoModelForSeq2SeqLM, _configure_seq2seq(kind)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        auto_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _train_tokenizer(pad_token, add_prefix_space=True):
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=560,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    dialogs = create_task(DataSettings(max_dialogs=100)).read_split("train")
    tokenizer.train_from_iterator(iter_texts(dialogs), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token=pad_token
    )


def _configure_causal_lm(model_type):
    """Only llama has a chat template. Types that support it use grouped-query attention."""
    from transformers import AutoConfig

    tokenizer = _train_tokenizer(None, add_prefix_space=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = CHAT_TEMPLATE if model_type == "llama" else None
    values = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type != "gpt2":
        values |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    values |= {"vocab_size": len(tokenizer), "initializer_range": 0.1, "bos_token_id": 0}
    values |= CAUSAL_CONFIGS.get(model_type, {})
    return AutoConfig.for_model(model_type, eos_token_id=END_ID, **values), tokenizer


def _configure_seq2seq(kind):
    from transformers import AutoConfig

    model_type, _, variant = kind.partition("-")
    tokenizer = _train_tokenizer({"": "<pad>", "no-pad": None, "pad-is-end": "</s>"}[variant])
    if model_type in ("t5", "mt5"):
        # As in T5, the matrix has unused rows. As in GODEL, the config's pad id is wrong.
        values = {"d_kv": 8, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
        values |= {"vocab_size": len(tokenizer) + 28, "pad_token_id": 0}
    else:
        values = {"vocab_size": len(tokenizer), "pad_token_id": PAD_ID, "init_std": 0.2}
        values["max_position_embeddings"] = 1024
        for side in ("encoder", "decoder"):
            values |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
    config = AutoConfig.for_model(
        model_type, d_model=32, eos_token_id=END_ID, decoder_start_token_id=0, **values
    )
    return config, tokenizer


def save_classifier(model_type, directory, labels=("score",), seed=0, **values):
    """Save a sequence classifier and its tokenizer, and return the directory as a string."""
    from transformers import AutoModelForSequenceClassification

    config, tokenizer = _configure_causal_lm(model_type)
    config.update({"id2label": dict(enumerate(labels)), "label2id": None} | values)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
