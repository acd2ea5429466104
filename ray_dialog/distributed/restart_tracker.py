"""The log of a run's recoveries, and the limit on actor restarts. This module imports no Ray."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ray_dialog.errors import RunError

RecoveryEvent = dict[str, Any]
"""An entry of recoveries.json: `time`, `step`, `process` and `cause`."""
DEATH_CAUSE = "died"
_logger = logging.getLogger(__name__)


@dataclass
class RestartTracker:
    """Counts each actor's restarts, and calls `on_event` with all `events` after each new one."""

    max_restarts: int
    events: list[RecoveryEvent] = field(default_factory=list)
    on_event: Callable[[list[RecoveryEvent]], None] = lambda events: None
    step: int = 0
    """The number of completed steps."""
    _restart_counts: Counter[str] = field(default_factory=Counter)

    def record_loss(self, actor: str, cause: str) -> None:
        """Log that `actor` is being replaced, or raise RunError if that exceeds `max_restarts`."""
        self._restart_counts[actor] += 1
        restart_count = self._restart_counts[actor]
        description = f"{actor.capitalize()} {cause} after step {self.step}."
        if restart_count > self.max_restarts:
            hint = " It may be out of memory." if cause == DEATH_CAUSE else ""
            raise RunError(
                f"{description} It has failed {restart_count} time(s) since the last checkpoint, "
                f"and cluster.max_restarts is {self.max_restarts}.{hint} "
                "The same command resumes the run."
            )
        _logger.warning("%s Replacing it.", description)
        self.record_event(actor, cause)

    def record_event(self, process: str, cause: str) -> None:
        """Append an event at the current time and step, without counting a restart."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"time": time, "step": self.step, "process": process, "cause": cause})
        self.on_event(self.events)

    def reset_restart_counts(self) -> None:
        """Reset restart counts; `cluster.max_restarts` applies per checkpoint interval."""
        self._restart_counts.clear()
