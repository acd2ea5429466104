"""The layout of a search directory, and the stored state of its trials."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import inf
from os import PathLike
from typing import Any, Literal

from ray_dialog.config import load_settings
from ray_dialog.config.schema import flatten_keys
from ray_dialog.config.search import Dimension, Params, Search, SearchSettings
from ray_dialog.errors import UserError
from ray_dialog.storage.json_files import KeyAliases, read_json, write_json
from ray_dialog.storage.output_directory import OutputDirectory
from ray_dialog.storage.paths import StoragePath
from ray_dialog.storage.run_directory import (
    RunDirectory,
    complete_stored_settings,
    get_selection_key,
)
from ray_dialog.tasks.metric_counts import resolve_metric

TrialStatus = Literal["waiting", "running", "finished", "stopped", "diverged", "failed"]

_ALIASES = KeyAliases(
    fixed_settings="fixed",
    phi_trials="phis",
    sampled_count="drawn",
    total_steps="steps",
    validations="readings",
)


@dataclass
class ValidationResult:
    """The metrics of one validation of a trial."""

    step: int
    epochs: float
    """Epochs of training data seen in the main stage."""
    seconds: float
    metrics: dict[str, float]
    phi_metrics: dict[str, float] | None = None
    """In the first validation of a trial that may keep φ: the metrics of φ."""


@dataclass
class Trial:
    """One point with one seed, or a φ stage that such trials share."""

    name: str
    point: int
    params: Params
    seed: int
    baseline: str | None = None
    phi: str | None = None
    """The name of the trial that trains φ for this one."""
    status: TrialStatus = "waiting"
    total_steps: int = 0
    """The planned steps of both stages; 0 until the trial starts."""
    validations: list[ValidationResult] = field(default_factory=list)
    error: str = ""

    @property
    def has_ended(self) -> bool:
        """Whether the trial is neither waiting nor running."""
        return self.status not in ("waiting", "running")

    @property
    def is_phi(self) -> bool:
        """Whether the trial is a shared φ stage."""
        return self.name == self.phi

    @property
    def epochs_seen(self) -> float:
        """The epoch count at the last validation."""
        return self.validations[-1].epochs if self.validations else 0.0

    def get_best_metrics(
        self, metric: str, epochs: float = inf, include_phi: bool = True
    ) -> dict[str, float] | None:
        """Return the validation metrics of the model that the run would keep after `epochs`.

        Without `include_phi`, they are those of the main stage's best model.
        """
        candidates = (
            metrics
            for validation in self.validations
            for metrics in (validation.phi_metrics if include_phi else None, validation.metrics)
            if metrics and validation.epochs <= epochs
        )
        return max(candidates, key=lambda metrics: get_selection_key(metrics, metric), default=None)

    def get_score(self, metric: str, epochs: float = inf, include_phi: bool = True) -> float | None:
        """Return `metric` of `get_best_metrics`, or None without a validation."""
        best_metrics = self.get_best_metrics(metric, epochs, include_phi)
        return best_metrics[resolve_metric(metric, best_metrics)] if best_metrics else None

    def keeps_phi(self, metric: str) -> bool:
        """Return whether φ is the best model so far."""
        return self.get_best_metrics(metric) is not self.get_best_metrics(metric, include_phi=False)


@dataclass
class SearchState:
    """The contents of trials.json."""

    trials: list[Trial] = field(default_factory=list)
    phi_trials: dict[str, Trial] = field(default_factory=dict)
    sampled_count: int = 0
    """Indices of the space that have been sampled, including those that gave no new point."""

    def resolve_metric(self, name: str) -> str:
        """Return the metric that ranks the trials, given `search.metric`."""
        validations = (v.metrics for trial in self.trials for v in trial.validations)
        return resolve_metric(name, next(validations, {}))


class SearchDirectory(OutputDirectory):
    """The files of one search. search.json has its definition and input hashes."""

    kind = "search"

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path)
        self.trials_csv = self.path / "trials.csv"
        self.best_settings = self.path / "best.yaml"
        self._state_path = self.path / "trials.json"

    def get_run_directory(self, trial: Trial) -> RunDirectory:
        """Return the directory that `trial` trains in."""
        return self.get_trial_directory(trial.name, trial.is_phi)

    def get_trial_directory(self, name: str, is_phi: bool = False) -> RunDirectory:
        """Return the directory of the trial or the shared φ stage called `name`."""
        return RunDirectory(str(self.path / ("shared" if is_phi else "trials") / name))

    def check_compatible(self, search: Search, input_hashes: dict[str, str] | None = None) -> None:
        """Raise UserError unless the directory is unused or holds the same search."""
        if not self.identity.exists():
            self.check_unused()
            return
        stored_values = _flatten_search(self.read_search())
        self._check_unchanged(stored_values, _flatten_search(search), input_hashes)

    def inherit_settings(self, search: Search) -> Search:
        """Return `search` with values for the settings whose defaults differ between versions.

        They are the stored ones on a resume, and else the defaults.
        """
        stored_values = self.read_search().fixed_settings if self.identity.exists() else {}
        values = flatten_keys(load_settings(None, stored_values).model_dump())
        inherited = {key: values[key] for key in complete_stored_settings({})}
        return replace(search, fixed_settings=inherited | search.fixed_settings)

    @contextmanager
    def acquire_lock(self, search: Search, input_hashes: dict[str, str]) -> Iterator[None]:
        """Lock the directory, check that it is compatible, and write search.json."""
        with self._hold_lock():
            self.check_compatible(search, input_hashes)
            input_hashes = self._merge_input_hashes(input_hashes)
            values = _ALIASES.to_stored(asdict(search))
            values |= {"options": search.options.model_dump(), "inputs": input_hashes}
            write_json(self.identity, values)
            yield

    def read_search(self) -> Search:
        """Return the stored search, whose options are resolved."""
        values = _ALIASES.from_stored(self._read_identity("fixed", "space", "options"))
        with _report_damage(self.identity):
            return Search(
                complete_stored_settings(values["fixed_settings"]),
                {name: Dimension(**dimension) for name, dimension in values["space"].items()},
                values["baselines"],
                SearchSettings.model_validate(values["options"]),
                values["address"],
            )

    def read_state(self) -> SearchState:
        """Return the stored state, or an empty one if the search has not started."""
        if not self._state_path.exists():
            return SearchState()
        values = _ALIASES.from_stored(read_json(self._state_path))
        with _report_damage(self._state_path):
            return SearchState(
                list(map(_deserialize_trial, values["trials"])),
                {name: _deserialize_trial(trial) for name, trial in values["phi_trials"].items()},
                values["sampled_count"],
            )

    def write_state(self, state: SearchState) -> None:
        """Replace trials.json atomically. Raises RunError if the lock was lost."""
        self.confirm_lock()
        values = asdict(state)
        values["trials"] = list(map(_ALIASES.to_stored, values["trials"]))
        values["phi_trials"] = {
            name: _ALIASES.to_stored(trial) for name, trial in values["phi_trials"].items()
        }
        write_json(self._state_path, _ALIASES.to_stored(values), indent=None)


@contextmanager
def _report_damage(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from None


def _deserialize_trial(stored_values: dict[str, Any]) -> Trial:
    values = _ALIASES.from_stored(stored_values)
    if "/" in values["name"]:  # it could name a URL, or a directory outside the search
        raise ValueError(f"invalid trial name {values['name']}")
    values["validations"] = [ValidationResult(**result) for result in values["validations"]]
    return Trial(**values)


def _flatten_search(search: Search) -> dict[str, Any]:
    """Return the values that are compared on resume, by dotted key."""
    values = load_settings(None, search.fixed_settings).model_dump()
    values["space"] = {name: asdict(dimension) for name, dimension in search.space.items()}
    values["search"] = search.options.model_dump(exclude={"parallel", "retries"})
    return flatten_keys(values) | {"baselines": search.baselines}
