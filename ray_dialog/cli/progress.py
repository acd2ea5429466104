"""Progress bars for downloads and training runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn

from ray_dialog.cli.output import print_message, stderr_console
from ray_dialog.config.schema import MODEL_REWARD_METRIC
from ray_dialog.tasks import get_metric_set
from ray_dialog.tasks.metric_counts import resolve_metric
from ray_dialog.training.callbacks import TrainerCallback

if TYPE_CHECKING:
    from ray_dialog.tasks.downloads import ProgressCallback
    from ray_dialog.training.schedule import Step

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def show_download_progress() -> Iterator["ProgressCallback"]:
    """Show a progress bar, and yield the callback that updates it."""
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn()
    disable = not stderr_console.is_terminal
    with Progress(*columns, console=stderr_console, transient=True, disable=disable) as bar:
        task_id = bar.add_task("checking", total=None)

        def update_bar(file_name: str, completed_bytes: int, total_bytes: int | None) -> None:
            bar.update(task_id, description=file_name, completed=completed_bytes, total=total_bytes)

        yield update_bar


class TrainingProgressBar(TrainerCallback):
    """Shows the phase, throughput and remaining time, and prints each validation's metrics.

    If stderr is not a terminal, it prints a line every `_LOG_INTERVAL_SECONDS` instead of a bar.
    """

    def __init__(self, task_name: str) -> None:
        self._task_name = task_name
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[throughput]}"),
            console=stderr_console,
            transient=True,
            refresh_per_second=4,
            disable=not stderr_console.is_terminal,
        )
        self._task_id = self._bar.add_task("preparing", total=None, throughput="")
        # These three are keyed by phase.
        self._remaining_turns: Counter[str] = Counter()
        self._timed_turns: Counter[str] = Counter()
        self._timed_seconds: defaultdict[str, float] = defaultdict(float)
        self._last_step_time: float | None = None
        self._last_log_time = monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._bar.live.stop()

    def on_start(self, steps: Sequence["Step"], completed_steps: int) -> None:
        """Reset the bar to `completed_steps`."""
        self._remaining_turns, self._last_step_time = Counter(), None
        for step in steps[completed_steps:]:
            self._remaining_turns[step.phase] += step.turn_count
        self._bar.update(self._task_id, total=len(steps), completed=completed_steps)
        if completed_steps:
            print_message(f"Resuming after step {completed_steps} of {len(steps)}.")

    def on_activity(self, activity: str) -> None:
        """Show `activity` as the bar's description."""
        self._bar.update(self._task_id, description=activity)

    def on_step(self, record: dict[str, Any]) -> None:
        """Advance the bar, and print the record's validation metrics if it has any."""
        now, phase, step = monotonic(), record["phase"], record["step"]
        self._remaining_turns[phase] -= record["turns"]
        if self._last_step_time is not None:  # the first step's time includes start-up
            self._timed_turns[phase] += record["turns"]
            self._timed_seconds[phase] += now - self._last_step_time
        self._last_step_time = now

        stage_prefix = "φ " if record["stage"] == "phi" else ""
        epoch = f"{stage_prefix}epoch {record['epoch']}"
        description, throughput = f"{epoch} {phase.upper()}", self._format_throughput(phase)
        self._bar.update(
            self._task_id, description=description, completed=step, throughput=throughput
        )
        if metrics := record.get("validation"):
            print_message(f"{epoch} validation: {self._format_metrics(metrics)}")
        elif self._bar.disable and now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            print_message(f"{description}, step {step}/{self._bar.tasks[0].total}, {throughput}")
            self._last_log_time = now

    def _format_metrics(self, metrics: dict[str, float]) -> str:
        names = get_metric_set(self._task_name).names
        digits = {resolve_metric(name, metrics): 1 for name in names} | {MODEL_REWARD_METRIC: 3}
        return ", ".join(
            f"{name} {value:.{digits[name]}f}" for name, value in metrics.items() if name in digits
        )

    def _format_throughput(self, phase: str) -> str:
        """Format `phase`'s turns per second, and the remaining time at each phase's rate."""
        rates = {name: n / self._timed_seconds[name] for name, n in self._timed_turns.items()}
        if phase not in rates:
            return ""
        remaining_seconds = sum(
            turns / rates.get(name, rates[phase]) for name, turns in self._remaining_turns.items()
        )
        return f"{rates[phase]:,.1f} turns/s, {timedelta(seconds=round(remaining_seconds))} left"
