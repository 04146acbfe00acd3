"""Fills the templates of `prompts.toml`. A user's text is only ever a value, never a template."""

import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from counterlens.decoders.messages import ContentPart
from counterlens.errors import SetupError
from counterlens.images.loading import ImageInput
from counterlens.programs.pairs import Example
from counterlens.programs.schema import format_program
from counterlens.runtime.files import read_package_toml, read_text

_DEFAULT_TEMPLATES: dict[str, str] = read_package_toml(__package__, "prompts.toml")


@dataclass(frozen=True)
class FewShotExample:
    """One side of a retrieved pair, ready for a prompt."""

    image: ImageInput
    example: Example


class PromptTemplates:
    """The built-in prompt templates, of which the TOML file at `replacements_path` may replace some."""

    def __init__(self, replacements_path: Path | None = None) -> None:
        self.templates = _DEFAULT_TEMPLATES | (_read_templates(replacements_path) if replacements_path else {})

    def fill(self, name: str, omitted_fields: Collection[str] = (), /, **values: str) -> str:
        """Return the template `name` with `values`. Lines that hold a field in `omitted_fields` are dropped."""
        placeholders = [f"{{{field}}}" for field in omitted_fields]
        lines = self.templates[name].splitlines(keepends=True)
        kept_lines = [line for line in lines if not any(placeholder in line for placeholder in placeholders)]
        return "".join(kept_lines).format(**values)

    def format_examples(
        self, examples: Sequence[FewShotExample], omitted_fields: Collection[str] = ()
    ) -> list[ContentPart]:
        """Return the start of CoCT's prompt: V, Q, R, K and A for each of `examples`, without `omitted_fields`."""
        parts: list[ContentPart] = [self.fill("examples-head")]
        for example in examples:
            fields = example.example.model_dump(include={"question", "knowledge", "answer"})
            program = format_program(example.example.program, ", ")
            text = self.fill("example", omitted_fields, program=program, **fields)
            parts += [self.fill("example-image"), example.image, text]
        return parts


def _read_templates(path: Path) -> dict[str, str]:
    try:
        templates = tomllib.loads(read_text(path))
        for name, template in templates.items():
            if name not in _DEFAULT_TEMPLATES or not isinstance(template, str):
                raise ValueError(f"{name} is not a prompt; the prompts are {', '.join(_DEFAULT_TEMPLATES)}")
            if unknown_fields := _get_field_names(template) - _get_field_names(_DEFAULT_TEMPLATES[name]):
                raise ValueError(f"{name} has no field {{{unknown_fields.pop()}}}; write a literal brace twice")
    except ValueError as error:
        raise SetupError(f"prompts {path}: {error}") from error
    return templates


def _get_field_names(template: str) -> set[str]:
    return {field for _, field, _, _ in Formatter().parse(template) if field is not None}
