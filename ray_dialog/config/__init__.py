"""Strict settings, read from presets, YAML files and overrides."""

from ray_dialog.config.data_schema import DataSettings
from ray_dialog.config.environment_schema import EnvironmentSettings
from ray_dialog.config.loading import Overrides, load_settings, parse_overrides
from ray_dialog.config.model_schema import ModelSettings
from ray_dialog.config.schema import AlgorithmSettings, ClusterSettings, Settings, TrainSettings

__all__ = [
    "AlgorithmSettings",
    "ClusterSettings",
    "DataSettings",
    "EnvironmentSettings",
    "ModelSettings",
    "Overrides",
    "Settings",
    "TrainSettings",
    "load_settings",
    "parse_overrides",
]
