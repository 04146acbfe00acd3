"""Parameter types that commands share, and a decorator that adds one option per `Settings` field."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from counterlens.graph.settings import Settings

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Images = Annotated[Path | None, typer.Option(help="The images' directory, if it is not beside the file.")]
ImageFiles = Annotated[list[Path], typer.Argument(help="One image file or several.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")]
Workers = Annotated[int | None, typer.Option("--ray", min=1, help="Spread the work over this many Ray workers.")]
QuestionText = Annotated[str, typer.Argument(help="What to ask about them.")]

_SETTINGS_FIELDS = {name: field for name, field in Settings.model_fields.items() if name != "review"}
# Fields whose annotation in `Settings` includes types that cannot be given on a command line.
_OPTION_TYPES: dict[str, Any] = {"model": str | None, "rationale_model": str | None, "stop": list[str] | None}
_FLAG_ALIASES = {"rationale_weight": ["--lambda"]}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `settings` parameter of `command` with one option per field: `--method`, `--shots` and so on."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        option_values = {name: arguments.pop(name) for name in _SETTINGS_FIELDS}
        overrides = {name: value for name, value in option_values.items() if value is not None}
        if arguments.get("methods"):  # Each method is validated separately, and the model may not support the default.
            overrides["method"] = "direct"
        command(settings=Settings(**overrides), **arguments)

    parameters = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
    parameters += map(_create_option_parameter, _SETTINGS_FIELDS)
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _create_option_parameter(field_name: str) -> inspect.Parameter:
    field = _SETTINGS_FIELDS[field_name]
    flags = [*_FLAG_ALIASES.get(field_name, []), f"--{field_name.replace('_', '-')}"]
    option = typer.Option(*flags, help=field.description, rich_help_panel="Settings")
    annotation = Annotated[_OPTION_TYPES.get(field_name, field.annotation), option]  # type: ignore[valid-type]
    default = None if field_name in _OPTION_TYPES else field.default
    return inspect.Parameter(field_name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
