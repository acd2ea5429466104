"""The order and status of a search's trials. The state is saved after every change."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ray_dialog.analysis.ranking import rank_points
from ray_dialog.config import Settings
from ray_dialog.config.search import Params, Search
from ray_dialog.errors import UserError
from ray_dialog.search.data_cache import DataCache
from ray_dialog.search.space import PointHistory, SearchSpace
from ray_dialog.storage.paths import delete_file, list_directory
from ray_dialog.storage.search_directory import (
    SearchDirectory,
    SearchState,
    Trial,
    TrialStatus,
    ValidationResult,
)
from ray_dialog.tasks import check_task_settings

SearchCallback = Callable[[Search, SearchState], None]


class TrialQueue:
    """Schedules the baselines, and then the points; each φ stage precedes its trials.

    The constructor samples all points, unless they depend on scores (`optuna`), and raises
    UserError if the settings of one are invalid.
    """

    def __init__(
        self,
        search: Search,
        space: SearchSpace,
        directory: SearchDirectory,
        data_cache: DataCache,
        callback: SearchCallback | None = None,
    ) -> None:
        self.search, self.directory, self.data_cache = search, directory, data_cache
        self.state = SearchState()
        self._space, self._callback = space, callback
        self._stored_phi_names: dict[str | None, str] = {}
        """By the name that this version computes, which changes when a setting is added."""
        for baseline in search.baselines:
            self._add_point({}, baseline)
        history: list[tuple[Params, None]] = []
        while search.options.method != "optuna" and self._has_unsampled_points:
            if (params := self._sample_point(history)) is not None:
                history.append((params, None))
        if invalid_trials := [trial for trial in self.state.trials if trial.error]:
            raise UserError(invalid_trials[0].error)

    @property
    def is_exhausted(self) -> bool:
        """Whether every trial has ended or is running."""
        return not (self._has_unsampled_points or self._waiting_trials)

    def restore_state(self) -> None:
        """Load any stored state, and requeue its running and failed trials. Needs the lock."""
        if (stored_state := self.directory.read_state()).trials:
            self.state = stored_state
            self._stored_phi_names = {
                self.data_cache.compute_phi_name(self.build_settings(trial)): name
                for name, trial in stored_state.phi_trials.items()
            }
        for trial in (*self.state.trials, *self.state.phi_trials.values()):
            if trial.status in ("running", "failed"):
                trial.status, trial.error = "waiting", ""
        self._save_state()

    def build_settings(self, trial: Trial) -> Settings:
        """Return the settings of `trial`. Raises UserError if the schema or task rejects them."""
        settings = self.search.build_settings(trial.params, trial.seed, trial.baseline)
        check_task_settings(settings)
        return settings

    def start_next_trial(self) -> Trial | None:
        """Mark the next trial, or the φ stage that it needs first, as running and return it.

        Returns None if no trial is left, or all are waiting for a running φ stage.
        """
        while self._has_unsampled_points and not self._waiting_trials:
            self._sample_point(self._build_history())
        for trial in self._waiting_trials:
            phi_trial = self.state.phi_trials.get(trial.phi or "")
            if phi_trial and phi_trial.status in ("diverged", "failed"):
                error = f"Its φ {phi_trial.status}. {phi_trial.error}"
                self.end_trial(trial, phi_trial.status, error)
            elif not phi_trial or phi_trial.status != "running":
                next_trial = phi_trial if phi_trial and phi_trial.status == "waiting" else trial
                next_trial.status = "running"
                next_trial.validations = []  # a resumed trial reports its earlier ones again
                self._save_state()
                return next_trial
        return None

    def record_validation(self, trial: Trial, validation: ValidationResult) -> None:
        """Append `validation`, replacing any at the same or a later step, as after a retry."""
        earlier = [result for result in trial.validations if result.step < validation.step]
        trial.validations = [*earlier, validation]
        self._save_state()

    def end_trial(self, trial: Trial, status: TrialStatus, error: str = "") -> None:
        """Record the final status. Delete the checkpoints of a finished or stopped trial."""
        trial.status, trial.error = status, error
        self._save_state()
        if status in ("finished", "stopped"):  # checkpoints are most of a run directory's size
            for path in list_directory(self.directory.get_run_directory(trial).checkpoints):
                with suppress(OSError):
                    delete_file(path)

    @property
    def _has_unsampled_points(self) -> bool:
        return self.state.sampled_count < self._space.size

    @property
    def _waiting_trials(self) -> list[Trial]:
        return [trial for trial in self.state.trials if trial.status == "waiting"]

    def _build_history(self) -> PointHistory:
        points = sorted(rank_points(self.search, self.state), key=lambda point: point.number)
        return [
            (point.params, (point.main_score or 0.0) if point.has_ended else None)
            for point in points
            if not point.baseline
        ]

    def _sample_point(self, history: PointHistory) -> Params | None:
        params = self._space.sample_point(self.state.sampled_count, history)
        self.state.sampled_count += 1
        if params is not None:
            self._add_point(params)
        return params

    def _add_point(self, params: Params, baseline: str | None = None) -> None:
        trials, phi_trials = self.state.trials, self.state.phi_trials
        point_number = trials[-1].point + 1 if trials else 1
        for seed in self.search.seeds:
            trial = Trial(f"{point_number:03d}-seed{seed}", point_number, params, seed, baseline)
            trials.append(trial)
            try:
                phi_name = self.data_cache.compute_phi_name(self.build_settings(trial))
                trial.phi = self._stored_phi_names.get(phi_name, phi_name)
            except UserError as error:
                trial.status, trial.error = "failed", str(error)
            if trial.phi and trial.phi not in phi_trials:
                phi_trials[trial.phi] = replace(trial, name=trial.phi, validations=[])

    def _save_state(self) -> None:
        self.directory.write_state(self.state)
        if self._callback is not None:
            self._callback(self.search, self.state)
