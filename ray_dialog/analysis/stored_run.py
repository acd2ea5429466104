"""Read-only access to a stored run, for comparisons and reports."""

from functools import cached_property
from typing import Any

from ray_dialog.config.schema import flatten_keys
from ray_dialog.dialogs import Split
from ray_dialog.errors import UserError
from ray_dialog.storage.code_hashes import CODE_KEY_PREFIX
from ray_dialog.storage.json_files import read_json
from ray_dialog.storage.run_directory import RunDirectory
from ray_dialog.storage.scores import StoredScores, diff_definitions, read_scores
from ray_dialog.tasks.metrics import get_metric_definition

WORKER_NAMES = "learner", "sampler", "scorer"
TIMED_COMPONENTS = *WORKER_NAMES, "validation"
"""Each has a `NAME_seconds` key in metrics.jsonl."""

_IGNORED_SETTING_PREFIXES = (
    "seed",
    "cluster.",
    "data.path",
    "model.template_date",
    "environment.timeout",
    "environment.retries",
    "train.test",
    "train.checkpoint_every",
    # These two differ between versions, and matter only if they change an input's hash.
    "data.reader_version",
    "data.deduplicate",
)


class StoredRun:
    """A run's resolved settings, result, metrics and per-dialog scores. Runs no inference."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.settings = directory.read_settings()
        self._scores: dict[Split, StoredScores] = {}

    @property
    def is_finished(self) -> bool:
        """Whether result.json exists."""
        return self.directory.result.exists()

    @property
    def selection_metric(self) -> str:
        """The validation metric that selected the best model."""
        assert self.settings.train.select_by is not None  # stored settings are resolved
        return self.settings.train.select_by

    @property
    def metric_definition(self) -> dict[str, Any]:
        """The settings that define the run's metrics."""
        return get_metric_definition(self.settings.data)

    @cached_property
    def result(self) -> dict[str, Any]:
        """The contents of result.json. Raises UserError if the run has not finished."""
        if not self.is_finished:
            raise UserError(
                f"{self.directory.path} has not finished. Repeat its command to resume it."
            )
        return read_json(self.directory.result)

    @cached_property
    def metric_records(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl, one per step."""
        return self.directory.read_metrics()

    @cached_property
    def compute_usage(self) -> dict[str, float]:
        """Steps, turns and seconds, including the φ stage but not a run used as initialization."""
        records = self.metric_records
        summed_keys = "turns", *(f"{component}_seconds" for component in TIMED_COMPONENTS)
        totals = {key: sum(record.get(key, 0) for record in records) for key in summed_keys}
        return {"steps": len(records), "seconds": records[-1]["seconds"]} | totals

    def find_scores(self, split: Split) -> StoredScores | None:
        """Return the best model's per-dialog scores on `split`, under the run's own definition."""
        if split not in self._scores:
            path = self.directory.get_scores_path(split)
            scores = read_scores(path, self.result["best_step"])
            if scores and not diff_definitions(scores.definition, self.metric_definition):
                self._scores[split] = scores
        return self._scores.get(split)

    def get_scores(self, split: Split) -> StoredScores:
        """Return the best model's per-dialog scores on `split`. Raises UserError if missing."""
        scores = self.find_scores(split)
        if scores is None:
            raise UserError(
                f"{self.directory.path} has no {split} scores, and its data has changed or its "
                f"directory is read-only. Run `ray-dialog evaluate RUN data.path=DIR --split "
                f"{split}` with the data that it was trained on."
            )
        return scores

    def has_same_code(self, other: "StoredRun") -> bool:
        """Return whether the custom algorithm and rewards are equal, where both runs hash them."""
        other_hashes = other.directory.read_input_hashes()
        return all(
            other_hashes.get(key, sha256) == sha256
            for key, sha256 in self.directory.read_input_hashes().items()
            if key.startswith(CODE_KEY_PREFIX)
        )

    def diff_settings(self, other: "StoredRun") -> dict[str, Any]:
        """Return this run's settings that differ from `other`'s and affect the result.

        Keys are dotted. `seed` is excluded.
        """
        other_values = flatten_keys(other.settings.model_dump())
        differences = {
            key: value
            for key, value in flatten_keys(self.settings.model_dump()).items()
            if value != other_values[key] and not key.startswith(_IGNORED_SETTING_PREFIXES)
        }
        if len({"reward_weighting" in r.directory.read_input_hashes() for r in (self, other)}) > 1:
            differences["data.reader_version"] = self.settings.data.reader_version
        return differences
