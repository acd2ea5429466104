"""Extract the text that a decoder-only model's chat template puts around each message.

Tasks with their own call syntax (bAbI, MultiWOZ) and the models of version 0.1 use these affixes.
Chat data uses the whole template: see `renderer`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

PROBE_CONTENT = "Some content"
"""The content of every message that is rendered to analyze a template."""

Affixes = tuple[str, str]
"""The text before and after a message's content."""

RenderFunction = Callable[[Sequence[str], bool], str]
"""Renders one `PROBE_CONTENT` message per role, then the generation prompt if the flag is set."""


class ChatTemplate(NamedTuple):
    """The affixes of each message role."""

    default_prompt: str
    """The text that starts a dialog without a system prompt."""
    system: Affixes
    user: Affixes
    result: Affixes
    assistant: Affixes


def parse_template(render: RenderFunction) -> ChatTemplate:
    """Derive each role's affixes by rendering probe messages.

    Raises ValueError if a message's text depends on later messages, since the targets of a row
    share their history. A template without a tool role gets the user's affixes for tool results.
    """

    def probe_role(history: Sequence[str], role: str) -> Affixes:
        before, after = render(history, False), render([*history, role], False)
        if not after.startswith(before):
            raise ValueError(f"appending a {role} message changes the text of earlier messages")
        return _split_affixes(after.removeprefix(before))

    user, assistant = probe_role(["user", "assistant"], "user"), probe_role(["user"], "assistant")
    if render(["user"], True) != render(["user"], False) + assistant[0]:
        raise ValueError(f"the generation prompt is not the assistant prefix {assistant[0]!r}")

    def render_before_user(*roles: str) -> str:
        text, user_message = render([*roles, "user"], False), PROBE_CONTENT.join(user)
        if not text.endswith(user_message):
            raise ValueError("the first user message is merged with the text before it")
        return text.removesuffix(user_message)

    try:
        result = probe_role(["user", "assistant"], "tool")
    except Exception:  # templates reject a role by raising, or by omitting its message
        result = user
    default_prompt, system = render_before_user(), _split_affixes(render_before_user("system"))
    return ChatTemplate(default_prompt, system, user, result, assistant)


def _split_affixes(text: str) -> Affixes:
    prefix, suffix = text.split(PROBE_CONTENT)
    return prefix, suffix
