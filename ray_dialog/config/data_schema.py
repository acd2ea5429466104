"""The `data` section of the settings schema. Field docstrings become docs/settings.md."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ray_dialog.config.patterns import KeywordPatterns
from ray_dialog.config.section import Section
from ray_dialog.config.values import (
    Count,
    DataPath,
    NonEmptyString,
    Seed,
    SpeakerNames,
    StringList,
    TaskName,
)


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected a text encoding, such as utf-8, cp1250 or shift_jis") from None
    return name


TextEncoding = Annotated[NonEmptyString, AfterValidator(_check_encoding)]


class DataSettings(Section):
    """The corpus, and how it is read and split."""

    task: TaskName = "demo"
    """`demo` (synthetic), `babi`, `multiwoz`, `sgd`, `chat`, or a custom `module:Class`."""
    path: DataPath | None = None
    """The data directory, a chat or SGD file, or a chat dataset as `hf://datasets/OWNER/NAME`.
    Unset: the directory that `ray-dialog data download` created."""
    babi_task: Annotated[int, Field(ge=1, le=6)] = 6
    """Number of the bAbI dialog task."""
    demo_seed: Seed = 0
    """Seed of the `demo` dialog generator."""
    max_dialogs: Count | None = None
    """Truncate each split to its first `max_dialogs` dialogs."""
    release: Annotated[Literal["2.1", "2.2", "convlab"], BeforeValidator(str)] = "2.1"
    """MultiWOZ: the release that the model reads. Scoring uses 2.1's goals and 2.2's references."""
    held_out: Count | None = None
    """MultiWOZ: validate on the last `held_out` validation dialogs, and train on the others."""
    protocol: Literal["end_to_end", "gold_state", "gold_state_and_act"] = "end_to_end"
    """MultiWOZ: which gold annotations the model receives during evaluation."""
    act_keywords: bool = True
    """MultiWOZ: count the words of the dialog act as keywords, in addition to placeholders."""
    held_out_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """Chat and SGD: fraction held out for each of validation and test, if the data lacks it."""
    split_by: NonEmptyString | None = None
    """Chat and SGD: the column whose hash selects the [split](splits.md). Unset: the text is
    hashed."""
    deduplicate: bool = True
    """Chat and SGD: keep the [records of one conversation](splits.md#repeated-conversations) in one
    split, and each of their turns once. If false, every record is a dialog."""
    reward_column: NonEmptyString | None = "reward"
    """Chat: the column of dialog [rewards](your-data.md#rewards). Only the default may be
    absent."""
    reward_threshold: float | None = None
    """Chat: a dialog with this reward or less has failed. Unset:
    [inferred](your-data.md#rewards) from the training split."""
    weight_by_reward: bool = True
    """Chat: leave failed dialogs out of training, and weight the others by their rewards. If false,
    all are imitated equally."""
    keywords: KeywordPatterns = ()
    """Chat and SGD: regular expressions for additional keywords: one, or a list as `[a,b]`."""
    redact: bool = False
    """Chat and SGD: replace [personal data](privacy.md#redaction) by surrogates."""
    redact_name_keys: StringList = ()
    """Additional comma-separated columns, call arguments and result keys that hold people's
    names."""
    redact_keep: StringList = ()
    """Comma-separated values that are not personal data, such as your support number."""
    messages_column: NonEmptyString | None = None
    """Chat: the column of message lists. Unset: a [default name](your-data.md#records), or the
    only column that has one."""
    system_column: NonEmptyString | None = None
    """Chat: the column of system prompts. Unset: a default name."""
    prompt_column: NonEmptyString | None = None
    """Chat: the column of prompts, in prompt/completion records. Unset: a default name."""
    completion_column: NonEmptyString | None = None
    """Chat: the column of completions. Unset: a default name."""
    speaker_column: NonEmptyString | None = None
    """Chat: the column, or the key of a message, that has the speaker. Unset: a default name."""
    text_column: NonEmptyString | None = None
    """Chat: the column, or the key of a message, that has the text. Unset: a default name."""
    user_speakers: SpeakerNames = ()
    """Chat: additional comma-separated names for the user. `*` matches any unrecognized speaker."""
    agent_speakers: SpeakerNames = ()
    """Chat: additional names for the agent, in the same form as `user_speakers`."""
    encoding: TextEncoding | None = None
    """Chat: the [encoding](data-files.md#encodings) of text files, such as `cp1250`. Unset: UTF-8,
    UTF-16 or cp1252."""
    quoting: Literal["checked", "trusted", "none"] = "checked"
    """CSV: `checked` rejects a quoted cell that seems to contain rows, and `trusted` accepts it.
    With `none`, quotes are text."""
    conversation_column: NonEmptyString | None = None
    """Message tables: the column of conversation IDs. Unset: a
    [default name](data-files.md#message-tables)."""
    conversation_scope: Literal["split", "file"] = "split"
    """Message tables: where a conversation ID is unique. `file` if IDs restart in each file."""
    row_order: Literal["timestamp", "file"] = "timestamp"
    """Message tables: `timestamp` sorts a conversation by its timestamp column, if there is one.
    `file` keeps the order of the rows, and of the files by name."""
    timestamp_column: NonEmptyString | None = None
    """Message tables: the column of timestamps or sequence numbers. Unset: a default name."""
    timestamp_format: NonEmptyString | None = None
    """Message tables: a `strptime` format, such as `%d/%m/%Y %H:%M`. Unset: inferred, if
    unambiguous."""
    message_id_column: NonEmptyString | None = None
    """Reply chains: the column of message IDs. Unset: a default name."""
    reply_column: NonEmptyString | None = None
    """Reply chains: the column with the ID of the message that a row answers. Unset: a default
    name."""
    reader_version: Annotated[int, Field(ge=1, le=3)] = 3
    """A stored run keeps its value. 1 reads and renders data, and sets up LoRA, as version 0.1 did.
    With 1 or 2, rewards only multiply mixed PG's off-policy term."""

    @property
    def has_reward_scale(self) -> bool:
        """Whether rewards determine failed dialogs and loss weights."""
        return self.reader_version > 2
