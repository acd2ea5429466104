"""The README.md of an exported model."""

import re
from pathlib import Path

from ray_dialog.config.yaml_files import format_yaml
from ray_dialog.storage.models import SavedModel

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def format_model_card(model: SavedModel, is_adapter: bool) -> str:
    """Return Markdown with the Hub's metadata, the model's format and its validation metrics."""
    settings, vocabulary = model.spec.settings, model.spec.vocabulary
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["ray-dialog"],
    }
    base_name = Path(settings.name).name  # a local path means nothing to the reader
    if _HUB_NAME.fullmatch(settings.name) and not Path(settings.name).exists():
        base_name = metadata["base_model"] = settings.name
    method = f"LoRA of rank {settings.lora_rank}" if settings.lora_rank else "full fine-tuning"
    facts = [
        f"It was trained on contexts of up to {settings.window_tokens} tokens.",
        "Use `chat_template.jinja`, which may differ from the base model's template.",
    ]
    if vocabulary.template_date:
        facts.append(f"The template's date is fixed at {vocabulary.template_date}.")
    if not vocabulary.chat_format:
        facts.append("Its tool calls are plain text, which inference servers don't parse.")
    lines = [
        f"---\n{format_yaml(metadata)}---\n",
        f"# A dialog agent based on {base_name}\n",
        f"Trained with ray-dialog by {method}. The base model's license applies.\n",
        *(f"- {fact}" for fact in facts),
        f"\n## Validation at step {model.step}\n\n| Metric | Value |\n|---|---|",
        *(f"| `{name}` | {value:.4g} |" for name, value in model.validation.items()),
    ]
    return "\n".join(lines) + "\n"
