"""The `model` section of the settings schema. Field docstrings become docs/settings.md."""

from datetime import date
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ray_dialog.config.section import Section
from ray_dialog.config.values import Count, NonEmptyString, PathOrUrl

IsoDate = Annotated[str, BeforeValidator(lambda value: date.fromisoformat(str(value)).isoformat())]


class ModelSettings(Section):
    """The architecture, its initial weights and its context window."""

    name: NonEmptyString = "lstm"
    """`lstm`, or the Hub name or directory of an encoder-decoder or decoder-only model."""
    context: Literal["dialog", "turn"] = "dialog"
    """`dialog` encodes a dialog once for all turns; `turn` encodes per turn, as the papers do."""
    init_from: PathOrUrl | None = None
    """A run directory, or a model directory in one, that provides the initial weights."""
    window: Annotated[int, Field(ge=16)] | None = None
    """Context tokens per row. Unset: 8,192 for the LSTM and 1,024 otherwise, or
    [more for long system prompts](models.md#context-window)."""
    max_system_tokens: Count | None = None
    """The part of the window for the system prompt, at most half. Unset: a quarter, or more if
    `window` is unset too."""
    lora_rank: Count | None = None
    """Freeze the backbone, and train [LoRA adapters](models.md#lora) of this rank."""
    chat_template: Literal["own", "plain"] = "own"
    """Decoder-only models: `plain` replaces the [template](chat-templates.md) with `User:` and
    `Assistant:` lines."""
    template_date: IsoDate | None = None
    """The date, as `YYYY-MM-DD`, for a chat template that has one. Unset: the run's first day."""
    max_response_tokens: Count | None = None
    """Maximum generated tokens per response. Unset: 1.25 times the longest training response."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Dropout rate. Unset: 0.2 for the LSTM, otherwise the backbone's configured rate."""
    response_vocabulary: Literal["full", "corpus"] = "full"
    """MultiWOZ: `corpus` limits a backbone's response head to the tokens of training responses."""
    embedding: Count = 300
    """LSTM: word embedding size."""
    units: Count = 353
    """LSTM: hidden size of the decoder and of each encoder direction."""
    copying: bool = True
    """LSTM: enable the copy gate, distance bias, layer norms and scaled attention."""
    heads: Annotated[int, Field(ge=0)] = 0
    """LSTM: heads of a first attention hop, whose output conditions the second. 0 disables it."""

    @property
    def is_lstm(self) -> bool:
        """Whether the model is the built-in LSTM, and not a pretrained backbone."""
        return self.name == "lstm"

    @property
    def window_tokens(self) -> int:
        """`window`, or the model's default if it is unset."""
        return self.window or (8192 if self.is_lstm else 1024)

    @model_validator(mode="after")
    def _check_lstm_settings(self) -> Self:
        if self.is_lstm and self.heads and 2 * self.units % self.heads:
            raise ValueError(
                f"model.heads must divide 2 * model.units = {2 * self.units}, got {self.heads}"
            )
        if self.is_lstm and self.lora_rank:
            raise ValueError("model.lora_rank needs a pretrained model as model.name, got lstm")
        return self
