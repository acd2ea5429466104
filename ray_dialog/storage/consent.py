"""Consent to import the modules, and contact the remote locations, that a stored run names.

Training signs those settings with a secret that is kept outside the run. A run with a valid
signature is the user's own; any other needs consent on each command. An endpoint receives the
user's transcripts and API key, so even training contacts none that only a settings file names.
"""

import hmac
import json
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from platformdirs import user_config_path

from ray_dialog.config import (
    DataSettings,
    EnvironmentSettings,
    Overrides,
    Settings,
    parse_overrides,
)
from ray_dialog.config.endpoint_urls import (
    API_KEY_VARIABLES,
    is_endpoint_url,
    normalize_endpoint_url,
)
from ray_dialog.config.schema import CUSTOM_REWARD_KEYS, flatten_keys
from ray_dialog.errors import UserError
from ray_dialog.storage.code_hashes import find_module_paths, read_sources
from ray_dialog.storage.run_directory import RunDirectory

LOCAL_CLUSTER_OVERRIDES = {
    "cluster.mode": "local",
    "cluster.address": None,
    "cluster.gpus_per_learner": None,
    "cluster.gpus_per_sampler": None,
    "cluster.gpus_per_scorer": None,
}
"""Evaluate on this machine, whatever cluster trained the run."""

ENDPOINTS_VARIABLE = "RAY_DIALOG_ENDPOINTS"
"""Lists the endpoint URLs that a settings file may name, separated by commas."""

_ADDRESS_KEY, _SIMULATOR_KEY = "cluster.address", "environment.simulator"
_ALGORITHM_KEYS = [f"algorithm.{key}" for key in ("name", *CUSTOM_REWARD_KEYS)]
_CODE_KEYS = "data.task", "environment.name", *_ALGORITHM_KEYS
_MARKERS = {_ADDRESS_KEY: "", _SIMULATOR_KEY: ""} | dict.fromkeys(_CODE_KEYS, ":")
_MARKERS |= dict.fromkeys(("data.path", "model.init_from", "algorithm.phi"), "://")
"""For each setting that may need consent, a substring of the values that do."""
_logger = logging.getLogger(__name__)


class Consent:
    """What one command may use of a run's stored settings.

    `overrides` are the command's settings by dotted key: naming a value is consent to it. `trust`
    is consent to all values.
    """

    def __init__(
        self,
        directory: RunDirectory,
        overrides: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> None:
        self._directory, self._overrides, self._trust = directory, dict(overrides or {}), trust

    def read_settings(self) -> Settings:
        """Return the settings to evaluate with. Raises UserError if they lack consent.

        A stored cluster that lacks consent is replaced by this machine.
        """
        overrides, address = self._overrides, self._directory.read_settings().cluster.address
        if address and _ADDRESS_KEY not in overrides:
            if overrides.get("cluster.mode") == "local":
                overrides = LOCAL_CLUSTER_OVERRIDES | overrides
            elif not self._is_allowed(_ADDRESS_KEY, address):
                overrides = LOCAL_CLUSTER_OVERRIDES | overrides
                reason = self._format_refusal({_ADDRESS_KEY: address})
                _logger.warning("Evaluating on this machine. %s", reason)
        settings = self._directory.read_settings(overrides)
        self.check_data(settings.data)
        self.check_environment(settings.environment)
        return settings

    def check_data(self, data: DataSettings) -> None:
        """Raise UserError if `data` has a custom task or a remote path that lacks consent."""
        self.check_values(flatten_keys(data.model_dump(), "data."))

    def check_environment(self, environment: EnvironmentSettings) -> None:
        """Raise UserError if `environment` has custom code or a simulator that lacks consent."""
        self.check_values(flatten_keys(environment.model_dump(), "environment."))

    def check_values(self, values: Mapping[str, Any]) -> None:
        """Raise UserError if any of `values`, by dotted key, lacks the consent that it needs."""
        guarded_items = [item for item in values.items() if _needs_consent(*item)]
        if refused := dict(item for item in guarded_items if not self._is_allowed(*item)):
            raise UserError(self._format_refusal(refused))

    def _is_allowed(self, key: str, value: str) -> bool:
        if self._trust or self._overrides.get(key) == value:
            return True
        if key in API_KEY_VARIABLES and _is_named_endpoint(key, value, self._overrides):
            return True
        with suppress(OSError):  # a user without a secret has signed nothing
            secret, settings = _get_secret_path().read_bytes(), self._directory.read_settings()
            expected = _compute_signatures(_select_guarded_values(settings), key, secret)
            return any(signature in self._directory.read_signatures() for signature in expected)
        return False

    def _format_refusal(self, values: Mapping[str, str]) -> str:
        named_values = " and ".join(f"{key}={value}" for key, value in values.items())
        actions = {"import that code" if k in _CODE_KEYS else "connect there" for k in values}
        return (
            f"{self._directory.path} has {named_values}, which you did not sign by training it "
            f"here. To {' and '.join(sorted(actions))}, pass --trust (trust=True in Python)."
        )


def check_named_endpoints(settings: Settings, overrides: Overrides) -> None:
    """Raise UserError for an endpoint URL in neither `overrides` nor `ENDPOINTS_VARIABLE`."""
    values, named_values = flatten_keys(settings.model_dump()), parse_overrides(overrides)
    for key in API_KEY_VARIABLES:
        if is_endpoint_url(url := values[key]) and not _is_named_endpoint(key, url, named_values):
            raise UserError(
                f"Only a file names {key}={url}, which would receive your transcripts and "
                f"{API_KEY_VARIABLES[key]}. To allow that, repeat the setting in the command, or "
                f"list the URL in {ENDPOINTS_VARIABLE}."
            )


def _is_named_endpoint(key: str, url: str, overrides: Mapping[str, Any]) -> bool:
    named_urls = overrides.get(key) or "", *os.environ.get(ENDPOINTS_VARIABLE, "").split(",")
    return url in map(normalize_endpoint_url, named_urls)


def sign_settings(settings: Settings) -> list[str]:
    """Return the signatures for a run that the user trains with `settings`, if it needs any."""
    values = _select_guarded_values(settings)
    try:
        return [
            signature
            for key in values
            for signature in _compute_signatures(values, key, _load_or_create_secret())
        ]
    except OSError as error:
        _logger.warning("Can't sign the run (%s), so evaluating it may need --trust.", error)
        return []


def _needs_consent(key: str, value: Any) -> bool:
    return key in _MARKERS and value is not None and _MARKERS[key] in value


def _select_guarded_values(settings: Settings) -> dict[str, str]:
    return dict(i for i in flatten_keys(settings.model_dump()).items() if _needs_consent(*i))


def _compute_signatures(values: Mapping[str, str], key: str, secret: bytes) -> list[str]:
    """Sign the setting `key` as one of `values`. Code is signed by location, and by source.

    Either signature suffices, so the user may edit or move a module. Neither covers another module
    of the same name, which could come with a copy of the run.
    """
    descriptions: list[object] = [None]
    if key in _CODE_KEYS and key in values:
        module_name = values[key].partition(":")[0]
        descriptions = [[str(Path(path).resolve()) for path in find_module_paths(module_name)]]
        with suppress(UserError):  # a module that can't be parsed
            descriptions += filter(None, [read_sources(module_name)])
    messages = (json.dumps([values, key, item], sort_keys=True) for item in descriptions)
    return [hmac.new(secret, message.encode(), "sha256").hexdigest() for message in messages]


def _get_secret_path() -> Path:
    return user_config_path("ray_dialog") / "signing-key"


def _load_or_create_secret() -> bytes:
    path = _get_secret_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only the user can read a temporary file. Of concurrent links to `path`, the first wins.
        with NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
            file.write(secrets.token_bytes(32))
            path.hardlink_to(file.name)
    return path.read_bytes()
