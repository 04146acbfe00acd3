"""`extract`: typed fields from many images, as a table."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from counterlens.apps.cli.batch import KeepAnswers, get_resume_mode, print_errors
from counterlens.apps.cli.options import Images, Overwrite, Workers, with_settings
from counterlens.apps.cli.terminal import console, escape_control_characters, show_progress
from counterlens.errors import InputError
from counterlens.graph.settings import Settings

commands = typer.Typer()


@commands.command("extract")
@with_settings
def extract_table(
    settings: Settings,
    source: Annotated[list[str], typer.Argument(help="A directory, a pattern, a table of images, or image files.")],
    out: Annotated[Path, typer.Option(help="A .csv, .tsv, .xlsx, .parquet or .jsonl table. A run resumes from it.")],
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema. Each property's description is its question.")
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            help="NAME:TYPE=QUESTION, where the last two are optional. "
            "TYPE is text, number, integer, boolean, date, time, list, or choices such as cash|card. Repeatable."
        ),
    ] = None,
    images: Images = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        typer.Option(help="How to read 01/02/2024. By default, as the column's other dates are written."),
    ] = None,
    overwrite: Overwrite = False,
    keep_answers: KeepAnswers = False,
    workers: Workers = None,
) -> None:
    """Ask the same typed questions about many images, and write a table."""
    json_schema = _load_schema(schema, field or [])
    if schema and out.exists() and out.samefile(schema):
        raise InputError(f"{out}: this is the schema file; choose another for --out")
    from counterlens.batch.extraction.fields import AMBIGUOUS_DATE_NOTE
    from counterlens.batch.extraction.job import ExtractedRow, extract

    with show_progress("extracting") as progress:
        rows: list[ExtractedRow] = extract(
            source,
            json_schema,
            out,
            settings,
            image_directory=images,
            date_order=date_order,
            resume_mode=get_resume_mode(overwrite, keep_answers),
            worker_count=workers,
            progress=progress,
        )
    errors = [row.error if row.image in row.error else f"{row.image}: {row.error}" for row in rows if row.error]
    print_errors(errors)
    if guess_count := sum(AMBIGUOUS_DATE_NOTE in notes for row in rows for notes in row.notes.values()):
        console.print(
            f"{guess_count} dates were read day first, and could be month first; set --date-order", style="yellow"
        )
    empty_count = sum(value is None for row in rows if not row.error for value in row.values.values())
    console.print(f"{len(rows) - len(errors)} rows extracted, {len(errors)} failed, {empty_count} cells empty")
    console.print(escape_control_characters(f"check the doubtful cells: counterlens review {shlex.quote(str(out))}"))
    raise typer.Exit(1 if errors else 0)


def _load_schema(path: Path | None, field_options: list[str]) -> dict[str, Any]:
    from counterlens.batch.extraction.schema import parse_field_options
    from counterlens.datasets.tables import read_json

    if not (path or field_options):
        raise InputError('name the fields with --schema FILE, or with --field "total:number=What is the total?"')
    schema = read_json(path) if path else {}
    if not (isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)):
        raise InputError(f'{path}: not a JSON Schema; write {{"type": "object", "properties": {{...}}}}')
    if not field_options:
        return schema
    return schema | {"properties": schema.get("properties", {}) | parse_field_options(field_options)}
