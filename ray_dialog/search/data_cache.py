"""The data that trials share: each corpus is read once, and encoded once per vocabulary.

Modules that import torch are imported on first use, so that errors in the data are raised quickly.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ray_dialog.config import DataSettings, Overrides, Settings
from ray_dialog.config.schema import CUSTOM_REWARD_KEYS
from ray_dialog.errors import UserError
from ray_dialog.storage.code_hashes import compute_code_hashes
from ray_dialog.storage.consent import check_named_endpoints
from ray_dialog.tasks.base import compute_corpus_sha256
from ray_dialog.tasks.metrics import get_metric_definition
from ray_dialog.training.task_data import TaskData, read_data

if TYPE_CHECKING:
    from ray_dialog.training.experiment import EncodingCache, Experiment

_logger = logging.getLogger(__name__)


class _CacheEntry(NamedTuple):
    data: TaskData
    corpus_sha256: str
    encodings: "EncodingCache"


class DataCache:
    """Prepares experiments on the driver, with one entry for each distinct `data` section.

    `overrides` are the user's, which may name the endpoints that trials contact.
    """

    def __init__(self, overrides: Overrides = ()) -> None:
        self._overrides = overrides
        self._entries: dict[DataSettings, _CacheEntry] = {}
        self._code_hashes: dict[tuple[object, ...], dict[str, str]] = {}

    def prepare_experiment(self, settings: Settings) -> "Experiment":
        """Return a trial's experiment, with `train.test` off: only the winner is tested."""
        from ray_dialog.training.experiment import prepare_experiment

        check_named_endpoints(settings, self._overrides)
        data, _, encodings = self._load_entry(settings)
        train = settings.train.model_copy(update={"test": False})
        settings = settings.model_copy(update={"train": train})
        experiment = prepare_experiment(settings, data, encodings)
        input_hashes = experiment.input_hashes | self._get_code_hashes(settings)
        return replace(experiment, input_hashes=input_hashes)

    def compute_phi_name(self, settings: Settings) -> str | None:
        """Return a name that is equal for trials with the same φ stage; None without the stage.

        Raises UserError if the algorithm rejects `settings`.
        """
        from ray_dialog.algorithms import create_algorithm
        from ray_dialog.training.schedule import describe_phi_stage

        if not create_algorithm(settings).trains_phi:
            return None
        inputs = [self._load_entry(settings).corpus_sha256, describe_phi_stage(settings)]
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode())
        return f"phi-{digest.hexdigest()[:12]}"

    def check_configs(self, configs: Sequence[Settings]) -> dict[str, str]:
        """Raise any UserError of the algorithms, data and models of `configs`, before training.

        Returns the search's input hashes: each input's distinct hashes, joined by spaces.
        """
        for settings in configs:
            check_named_endpoints(settings, self._overrides)
            self._load_entry(settings)
        self._check_same_validation(configs[0].train.select_by)

        from ray_dialog.algorithms import create_algorithm
        from ray_dialog.training.data_counts import format_data_counts

        distinct_configs = {}
        code_hashes: dict[str, str] = {}
        for settings in configs:
            algorithm = create_algorithm(settings)
            key = settings.data, settings.model, algorithm.phi_path, algorithm.trains_phi
            reward_model = algorithm.has_rl_phase and settings.algorithm.reward_model
            distinct_configs[
                *key, algorithm.samples_episodes, reward_model, settings.environment
            ] = settings
            code_hashes |= self._get_code_hashes(settings)
        input_hashes: dict[str, set[str]] = {}
        count_lines: list[str] = []
        for experiment in map(self.prepare_experiment, distinct_configs.values()):
            count_lines += format_data_counts(experiment)
            for name, sha256 in experiment.input_hashes.items():
                input_hashes.setdefault(name, set()).add(sha256)
        for line in dict.fromkeys(count_lines):
            _logger.warning("%s", line)
        data_hashes = {name: " ".join(sorted(hashes)) for name, hashes in input_hashes.items()}
        return data_hashes | code_hashes

    def _get_code_hashes(self, settings: Settings) -> dict[str, str]:
        """Hash code when it is first loaded: a later edit doesn't reach the running search."""
        from ray_dialog.algorithms import create_algorithm

        key = tuple(getattr(settings.algorithm, name) for name in ("name", *CUSTOM_REWARD_KEYS))
        key += (settings.environment.name,)
        if key not in self._code_hashes:
            has_rl_phase = create_algorithm(settings).has_rl_phase
            self._code_hashes[key] = compute_code_hashes(settings, has_rl_phase)
        return self._code_hashes[key]

    def _load_entry(self, settings: Settings) -> _CacheEntry:
        if settings.data not in self._entries:
            data = read_data(settings)
            self._entries[settings.data] = _CacheEntry(data, compute_corpus_sha256(data.corpus), {})
        return self._entries[settings.data]

    def _check_same_validation(self, metric: str | None) -> None:
        definitions = list(map(get_metric_definition, self._entries))
        if metric == "keyword_f1" and any(other != definitions[0] for other in definitions):
            raise UserError(
                "The space changes the keywords that define keyword_f1, so its trials can't be "
                "ranked by it. Choose another search.metric."
            )
        validation_keys = {
            (
                data.task.protocol,
                compute_corpus_sha256({"validation": data.corpus["validation"]}),
                tuple(dialog.is_failed for dialog in data.corpus["validation"]),
            )
            for data, _, _ in self._entries.values()
        }
        if len(validation_keys) > 1:
            raise UserError(
                "The space changes the validation dialogs or the protocol, so its trials "
                "can't be ranked. Run one search for each value of those data settings."
            )
        if any(all(is_failed) for *_, is_failed in validation_keys):
            raise UserError(
                "All validation dialogs have failed, according to their rewards, so trials can't "
                "be ranked. Raise data.held_out_share, or lower data.reward_threshold."
            )
