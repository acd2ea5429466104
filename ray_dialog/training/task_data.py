"""A run's data, loaded and checked without importing torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ray_dialog.config import DataSettings, Settings
from ray_dialog.dialogs import SPLITS, Dialog, Scenario, Split
from ray_dialog.errors import UserError
from ray_dialog.tasks import create_task
from ray_dialog.tasks.base import Corpus, Task
from ray_dialog.tasks.evaluator import TaskEvaluator
from ray_dialog.tasks.reward_scale import check_has_weight


class TaskData(NamedTuple):
    """A task, all of its splits, and the evaluator of the splits that the run scores."""

    task: Task
    corpus: Corpus
    evaluator: TaskEvaluator


def read_data(settings: Settings) -> TaskData:
    """Read `settings.data`. Raise UserError if a split or its ground truth is missing."""
    task = create_task(settings.data)
    data = settings.data
    # Stored settings contain the default, and runs of version 0.1 may contain any value.
    if data.protocol != DataSettings().protocol and data.reader_version > 1:
        task.check_protocol()
    corpus = {split: task.read_split(split) for split in SPLITS}
    check_has_weight(corpus["train"], task.reward_scale)
    evaluator = task.create_evaluator(SPLITS[1:] if settings.train.test else ["validation"])
    return TaskData(task, corpus, evaluator)


class Scenarios(Mapping[str, Scenario]):
    """The dialogs of a split and their goals, by ID. The dialogs may stay on disk."""

    def __init__(self, task: Task, split: Split, dialogs: Sequence[Dialog]) -> None:
        """Raise UserError if the task has goals, and one is missing."""
        self._dialogs, self._indices = dialogs, {d.id: index for index, d in enumerate(dialogs)}
        self.goals: dict[str, Any] = {}
        if task.has_goals:
            goals = task.load_goals(split)
            if missing_ids := [key for key in self._indices if key not in goals]:
                path = task.settings.path
                raise UserError(f"{path} has no goal for {split} dialog {missing_ids[0]}.")
            self.goals = {key: goals[key] for key in self._indices}

    def __getitem__(self, key: str) -> Scenario:
        return Scenario(self._dialogs[self._indices[key]], self.goals.get(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)
