"""Exclusive write access to a directory: a file lock on a local disk, or a lease at a URL."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ray_dialog.atomic_write import make_private_directory
from ray_dialog.errors import RunError, UserError
from ray_dialog.storage.paths import StoragePath, list_directory, make_directory

if TYPE_CHECKING:
    from upath import UPath

LOCK_FILE, LEASE_DIRECTORY = ".lock", ".leases"
RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
_RELEASED = b"released"


@contextmanager
def lock_directory(directory: StoragePath) -> Iterator[Callable[[], None]]:
    """Lock `directory`, or raise UserError if another process holds it.

    Yields a function to call before each write, which raises RunError if the lock was lost.
    """
    with ExitStack() as stack:
        lease = None
        try:
            if isinstance(directory, Path):
                make_private_directory(directory)
                # The operating system releases this lock when the process exits.
                stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
            else:
                lease = _Lease(directory / LEASE_DIRECTORY)
                stack.enter_context(lease.renew_in_background())
        except (Timeout, FileExistsError):
            raise UserError(f"Another process is training in {directory}.") from None
        except OSError as error:
            reason = error.strerror or error
            raise UserError(f"--out: can't write to {directory}: {reason}.") from None
        yield lease.confirm_ownership if lease else lambda: None


class _Lease:
    """A lock for object stores, which have none: the holder keeps rewriting a numbered file.

    A successor creates the file with the next number, which only one process can do. Clocks need
    not be synchronized. The constructor raises FileExistsError if the lease is held.
    """

    def __init__(self, directory: "UPath") -> None:
        self._directory = directory
        latest_number = self._find_latest_number()
        if latest_number and self._is_being_renewed(directory / str(latest_number)):
            raise FileExistsError
        self._number = latest_number + 1
        self._path = directory / str(self._number)
        make_directory(directory)
        self._path.fs.pipe_file(self._path.path, b"0", mode="create")

    def _find_latest_number(self) -> int:
        return max((int(path.name) for path in list_directory(self._directory)), default=0)

    @staticmethod
    def _is_being_renewed(path: "UPath") -> bool:
        # cat_file is a single request; open() makes several, and could race with a renewal.
        read_content = partial(path.fs.cat_file, path.path)
        deadline = time.monotonic() + EXPIRY_SECONDS
        content = initial_content = read_content()
        while content != _RELEASED:
            if content != initial_content:
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(RENEWAL_SECONDS / 3)
            content = read_content()
        return False

    def confirm_ownership(self) -> None:
        """Raise RunError if another process has acquired a later lease."""
        if self._find_latest_number() > self._number:
            raise RunError(f"Another process has taken over {self._directory.parent}.")

    @contextmanager
    def renew_in_background(self) -> Iterator[None]:
        """Renew the lease every `RENEWAL_SECONDS`, and release it on exit."""
        stop_event = threading.Event()

        def renew_until_stopped() -> None:
            for renewal_count in count(1):
                is_stopped = stop_event.wait(RENEWAL_SECONDS)
                with suppress(Exception):  # the next save reports a persistent outage
                    self._path.write_bytes(_RELEASED if is_stopped else str(renewal_count).encode())
                if is_stopped:
                    return

        thread = threading.Thread(target=renew_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(EXPIRY_SECONDS)
