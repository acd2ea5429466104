"""Values for the settings that a stored run predates, chosen to reproduce its behavior."""

from collections.abc import Mapping
from typing import Any

from ray_dialog.config import Settings

_VERSION_KEY = "data.reader_version"
_VERSION_1_VALUES = {_VERSION_KEY: 1, "data.deduplicate": False}
"""By dotted key, the values of a run that was stored without `data.reader_version`."""


def migrate_settings(stored_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored run's or search's settings, by dotted key, with those that it predates."""
    return ({} if _VERSION_KEY in stored_values else _VERSION_1_VALUES) | dict(stored_values)


def inherit_settings(settings: Settings, stored_settings: Settings) -> Settings:
    """Return `settings` for a resume: an unset date or migrated key is the stored one."""
    names = {key.removeprefix("data.") for key in _VERSION_1_VALUES}
    inherited = stored_settings.data.model_dump(include=names - settings.data.model_fields_set)
    template_date = settings.model.template_date or stored_settings.model.template_date
    sections = {
        "data": settings.data.model_copy(update=inherited),
        "model": settings.model.model_copy(update={"template_date": template_date}),
    }
    return settings.model_copy(update=sections)
