"""Convert a record in any layout to a dialog, and a dialog to an OpenAI-style record."""

from collections import Counter
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from ray_dialog.config import DataSettings
from ray_dialog.dialogs import Dialog, Split, ToolResult, Turn
from ray_dialog.errors import UserError
from ray_dialog.formats.base import MessageFormat
from ray_dialog.formats.fields import (
    count_ignored_keys,
    is_empty,
    normalize_key,
    normalize_keys,
    parse_number,
)
from ray_dialog.formats.json_values import parse_json
from ray_dialog.formats.messages import (
    build_assistant_message,
    build_transcript,
    format_call_id,
    read_tools,
)
from ray_dialog.tasks.chat.record_layouts import RecordReader
from ray_dialog.tasks.chat.records import Record

TOOL_DEFINITIONS = "tool definitions"
"""The name under which tool definitions are counted, since most models leave them out."""

_MAX_REWARD = 1e6
_DEFAULT_REWARD_COLUMN = DataSettings.model_fields["reward_column"].default
_OPTIONAL_COLUMN_SETTINGS = "reward_column", "system_column", "speaker_column", "text_column"


class ParsedRecord(NamedTuple):
    """A record's dialog, and its other columns."""

    dialog: Dialog
    """It may have no turn, or no target."""
    fields: dict[str, Any]
    """The columns that don't hold messages, by normalized key."""
    column_names: frozenset[str]
    """The normalized keys of the record and of its messages."""
    pending_turn: Turn
    """The results and user text after the last response."""


def parse_record(record: Record, task: MessageFormat, skip_counts: Counter[str]) -> ParsedRecord:
    """Read `record`, and count what the dialog omits in `skip_counts` by name.

    Raises ValueError, without the record's location, if it is invalid.
    """
    settings = task.settings
    fields = _normalize_columns(record.fields, settings)
    column_names = set(fields)
    try:
        reader = RecordReader(fields, settings, skip_counts)
        system, turns, pending_turn = build_transcript(reader.pop_messages(), task, skip_counts)
        tools = _pop_tools(fields, skip_counts)
    except RecursionError:
        raise ValueError("the record nests too deeply") from None
    if "completion" in column_names - fields.keys():
        _rename_kto_label(fields, settings)
    reward = _read_reward(fields, settings, skip_counts)
    used_columns = settings.reward_column, settings.split_by, settings.conversation_column
    used_keys = {"split", *(normalize_key(column) for column in used_columns if column)}
    count_ignored_keys(fields, used_keys, "column", skip_counts)
    dialog = Dialog(
        str(record.id),
        turns,
        system,
        reward=1.0 if reward is None else reward,
        has_reward=reward is not None,
        tools=tools,
    )
    column_names.update(fields, reader.message_reader.seen_keys)
    return ParsedRecord(dialog, fields, frozenset(column_names), pending_turn)


def check_named_columns(settings: DataSettings, column_names: Set[str]) -> None:
    """Raise UserError if a setting names a column that is not among the corpus's `column_names`."""
    if settings.reader_version == 1:
        return
    for setting in _OPTIONAL_COLUMN_SETTINGS:
        column = getattr(settings, setting)
        if (
            column not in (None, _DEFAULT_REWARD_COLUMN)
            and normalize_key(column) not in column_names
        ):
            raise UserError(
                f"No record has the column {column!r}, which is data.{setting}. "
                f"The data has {', '.join(sorted(column_names)):.300}."
            )


def format_record(dialog: Dialog, split: Split, task: MessageFormat) -> dict[str, Any]:
    """Return an OpenAI-style record that reads as `dialog`. Serialize it with `dump_json`."""
    messages = list(format_messages(dialog, task))
    record: dict[str, Any] = {"id": dialog.id, "split": split, "messages": messages}
    if dialog.tools:
        record["tools"] = list(dialog.tools)
    if dialog.has_reward or dialog.reward != 1:
        record["reward"] = dialog.reward
    return record


def _normalize_columns(raw_fields: Any, settings: DataSettings) -> dict[str, Any]:
    if isinstance(raw_fields, list):
        return {"messages": raw_fields}
    fields = normalize_keys(raw_fields, "a record")
    # Letter case is irrelevant in a column's name, so `customerid` also names `customerId`.
    for column in filter(None, (settings.reward_column, settings.split_by)):
        if (named_key := normalize_key(column)) not in fields:
            for key in list(fields):
                if key.replace("_", "") == named_key.replace("_", ""):
                    fields[named_key] = fields.pop(key)
    return fields


def _pop_tools(fields: dict[str, Any], skip_counts: Counter[str]) -> tuple[dict[str, Any], ...]:
    """Remove and return the tool definitions. Any other value under their key stays a column."""
    for key in ("tools", "functions"):
        try:
            value = fields.get(key)
            tools = parse_json(value) if isinstance(value, str) else value
        except ValueError:
            continue
        if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
            del fields[key]
            if tools:
                skip_counts[TOOL_DEFINITIONS] += len(tools)
                return read_tools(tools)
    return ()


def _rename_kto_label(fields: dict[str, Any], settings: DataSettings) -> None:
    """Make a completion's boolean `label` its reward, unless it has one or a column is named."""
    has_default_column = settings.reward_column == _DEFAULT_REWARD_COLUMN
    is_boolean = str(fields.get("label")).strip().lower() in ("true", "false")
    is_missing = is_empty(fields.get(_DEFAULT_REWARD_COLUMN))
    if settings.has_reward_scale and has_default_column and is_boolean and is_missing:
        fields[_DEFAULT_REWARD_COLUMN] = fields.pop("label")


def _read_reward(
    fields: dict[str, Any], settings: DataSettings, skip_counts: Counter[str]
) -> float | None:
    if settings.reward_column is None:
        return None
    key = normalize_key(settings.reward_column)
    if is_empty(value := fields.get(key)):
        if key in fields or settings.reward_column != _DEFAULT_REWARD_COLUMN:
            skip_counts["missing rewards, whose dialogs have the weight 1"] += 1
        return None
    reward = parse_number(value)
    if not abs(reward) < _MAX_REWARD:
        raise ValueError(
            f"the reward is {value!r:.40}. It must be a boolean, or a number between "
            f"-{_MAX_REWARD:,.0f} and {_MAX_REWARD:,.0f}. To ignore it, set data.reward_column=null"
        )
    return reward


def format_messages(dialog: Dialog, task: MessageFormat) -> Iterator[dict[str, Any]]:
    """Yield the OpenAI-style messages of `dialog`."""
    if dialog.system:
        yield {"role": "system", "content": dialog.system}
    previous_turn = None
    for turn_index, turn in enumerate(dialog.turns):
        results = [_format_result(result, turn_index) for result in turn.results]
        user_message = {"role": "user", "content": turn.user}
        if previous_turn is None:
            # A system message before the user's would be read as part of the system prompt.
            has_user_message = turn.user or (results and results[0]["role"] == "system")
            yield from [user_message, *results] if has_user_message else results
        else:
            # Without a message between them, two responses would be joined.
            is_separate = (
                results or previous_turn.calls or previous_turn.is_target != turn.is_target
            )
            yield from [*results, user_message] if turn.user or not is_separate else results
        response = build_assistant_message(turn.response, turn_index, task)
        if turn.reasoning:
            response["reasoning_content"] = turn.reasoning
        yield response if turn.is_target else response | {"weight": 0}
        previous_turn = turn


def _format_result(result: ToolResult, turn_index: int) -> dict[str, Any]:
    message = {"role": result.role, "content": result.json_text or result.text}
    if result.call_index is not None:
        message["tool_call_id"] = format_call_id(turn_index - 1, result.call_index)
    return message
