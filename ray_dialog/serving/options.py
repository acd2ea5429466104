"""The generation options that `respond` and the server share, with OpenAI's names and ranges."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError


class _FunctionDefinition(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _ToolDefinition(BaseModel):
    type: Literal["function"]
    function: _FunctionDefinition


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return `tool` itself, because a chat template renders all of its keys, in their order."""
    _ToolDefinition.model_validate(tool, strict=True)
    return tool


Tool = Annotated[dict[str, Any], AfterValidator(_check_tool)]


class GenerationOptions(BaseModel):
    """How one response is generated. None selects an option's default."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None


def describe_first_error(error: ValidationError) -> tuple[str, str]:
    """Return the dotted name of the first invalid field, and a message that starts with it."""
    detail = error.errors(include_input=False)[0]
    name = ".".join(map(str, detail["loc"]))[:200]
    reason = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        reason = "This parameter is not supported"
    return name, f"{name}: {reason}." if name else f"{reason}."
