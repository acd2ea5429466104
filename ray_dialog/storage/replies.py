"""A run's stored replies of outside services: one file for each step or evaluation."""

from pydantic import TypeAdapter, ValidationError

from ray_dialog.errors import RunError, UserError
from ray_dialog.storage.json_files import read_json, write_json
from ray_dialog.storage.run_directory import RunDirectory

StoredReplies = dict[str, dict[str, str]]
"""The text of each reply, by the ID of the worker call and the hash of the request."""

_VALIDATOR = TypeAdapter(StoredReplies)


def read_replies(directory: RunDirectory, name: str) -> StoredReplies:
    """Return the replies that are stored as `name`, if any. Raises UserError if damaged."""
    path = directory.replies / f"{name}.json"
    try:
        return _VALIDATOR.validate_python(read_json(path).get("calls")) if path.exists() else {}
    except (UserError, ValidationError):
        raise UserError(f"{path} is damaged. Delete it to send its requests again.") from None


def write_replies(directory: RunDirectory, name: str, replies: StoredReplies) -> None:
    """Replace the replies that are stored as `name`. Raises RunError."""
    directory.confirm_lock()
    try:
        write_json(directory.replies / f"{name}.json", {"calls": replies})
    except OSError as error:
        raise RunError(f"Can't store replies: {error}. The same command resumes.") from None
