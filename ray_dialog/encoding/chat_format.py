"""The stored description of a chat template. This module does not import transformers."""

from dataclasses import dataclass, field

from ray_dialog.formats.native_syntax import NativeSyntax


@dataclass(frozen=True)
class ChatFormat:
    """A Jinja chat template, and what `template_analysis` has found out about it."""

    template: str
    variables: dict[str, str] = field(hash=False)
    """The special tokens that the template may name, such as `bos_token`."""
    control_tokens: tuple[str, ...]
    """The tokens that only the template may yield: in a message, they are encoded as text."""
    end_tokens: tuple[str, ...] = ()
    """The token that ends a response, then any other that ends one with calls."""
    syntax_tokens: tuple[str, ...] = ()
    """The control tokens that occur within responses, and which a model may therefore generate."""
    syntax: NativeSyntax = NativeSyntax()  # noqa: RUF009
    reads_tools: bool = False
    """Whether tool definitions appear in the prompt."""
    keeps_words_with_calls: bool = False
    """Whether a response with calls also has its words."""
