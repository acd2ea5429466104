"""Validated value types for the settings schema."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

BUILTIN_TASKS = "demo", "babi", "multiwoz", "sgd", "chat"
BUILTIN_ALGORITHMS = "supervised", "krlm", "mixed_pg", "multi_turn_pg"
BUILTIN_ENVIRONMENTS = "replay", "simulator"
BUILTIN_REWARDS = "prob", "error", "static", "bertscore", "zero"
HUB_DATASET_PREFIX = "hf://"

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")


def _resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _resolve_unless_url(path: str) -> str:
    return path if "://" in path else _resolve_path(path)


def _resolve_unless_hub_dataset(path: str) -> str:
    return path if path.startswith(HUB_DATASET_PREFIX) else _resolve_path(path)


def _check_gpu_fraction(gpus: float) -> float:
    if gpus > 1:
        raise ValueError("a worker uses at most one GPU")
    return gpus


def _check_import_path(path: str) -> str:
    if not _IMPORT_PATH.fullmatch(path):
        raise ValueError("expected an import path of the form module:name")
    return path


def _make_name_validator(builtin_names: tuple[str, ...], path_form: str) -> AfterValidator:
    """Return a validator that accepts a built-in name or an import path, without importing it."""

    def check_name(name: str) -> str:
        if name not in builtin_names and not _IMPORT_PATH.fullmatch(name):
            raise ValueError(
                f"expected {', '.join(builtin_names)}, or an import path of the form {path_form}"
            )
        return name

    return AfterValidator(check_name)


def _parse_strings(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return tuple(str(item).strip() for item in items)


def _parse_speakers(value: Any) -> tuple[str, ...]:
    return tuple(name.casefold() for name in _parse_strings(value))


Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
GpuFraction = Annotated[NonNegativeFloat, AfterValidator(_check_gpu_fraction)]

NonEmptyString = Annotated[str, Field(min_length=1)]
PathOrUrl = Annotated[NonEmptyString, AfterValidator(_resolve_unless_url)]
DataPath = Annotated[NonEmptyString, AfterValidator(_resolve_unless_hub_dataset)]
StringList = Annotated[tuple[str, ...], BeforeValidator(_parse_strings)]
SpeakerNames = Annotated[tuple[str, ...], BeforeValidator(_parse_speakers)]

ImportPath = Annotated[str, AfterValidator(_check_import_path)]
TaskName = Annotated[str, _make_name_validator(BUILTIN_TASKS, "module:Class")]
AlgorithmName = Annotated[str, _make_name_validator(BUILTIN_ALGORITHMS, "module:Class")]
EnvironmentName = Annotated[str, _make_name_validator(BUILTIN_ENVIRONMENTS, "module:Class")]
RewardName = Annotated[str, _make_name_validator(BUILTIN_REWARDS, "module:function")]
