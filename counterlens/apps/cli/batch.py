"""`batch`: a file of questions."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterlens.apps.cli.options import Images, Overwrite, Workers, with_settings
from counterlens.apps.cli.terminal import console, escape_control_characters, show_progress
from counterlens.errors import InputError
from counterlens.graph.settings import Settings
from counterlens.runtime.jobs import format_json_line

if TYPE_CHECKING:
    from counterlens.batch.answers_file import ResumeMode

commands = typer.Typer()

KeepAnswers = Annotated[
    bool, typer.Option("--keep-answers", help="Resume from answers of another release, or other weights or tools.")
]
_MAX_PRINTED_ERRORS = 10


@commands.command("batch")
@with_settings
def run_batch(
    settings: Settings,
    questions: Annotated[
        Path, typer.Argument(help="Rows of id, image and question: JSON Lines, JSON, CSV, TSV, .xlsx or Parquet.")
    ],
    images: Images = None,
    out: Annotated[
        Path | None, typer.Option(help="A .jsonl, .csv, .tsv, .xlsx or .parquet file. A run resumes from it.")
    ] = None,
    overwrite: Overwrite = False,
    keep_answers: KeepAnswers = False,
    workers: Workers = None,
) -> None:
    """Answer a file of questions."""
    from counterlens.datasets.questions import read_questions

    rows = read_questions(questions, images)
    if out and out.exists() and out.samefile(questions):
        raise InputError(f"{out}: this is the questions file; choose another for --out")
    from counterlens.batch.runner import BatchRunner
    from counterlens.graph.context import GraphContext

    with show_progress("answering") as progress:
        runner = BatchRunner(GraphContext(settings), workers, progress)
        if out:
            results = runner.write_answers(out, rows, get_resume_mode(overwrite, keep_answers))
        else:
            results = []
            for result in runner.iterate_rows(rows):
                print(format_json_line(result), end="", file=sys.__stdout__, flush=True)
                results.append(result)
    errors = [f"{result['id']}: {result['error']}" for result in results if "error" in result]
    print_errors(errors)
    tool_errors = {entry for result in results for entry in (result.get("tool_errors") or {}).items()}
    print_errors([f"the {tool} failed: {error}" for tool, error in sorted(tool_errors)])
    console.print(f"{len(results) - len(errors)} answered, {len(errors)} failed")
    raise typer.Exit(1 if errors else 0)


def get_resume_mode(overwrite: bool, keep_answers: bool) -> ResumeMode:
    """Return the mode that the flags `overwrite` and `keep_answers` select."""
    from counterlens.batch.answers_file import ResumeMode

    if overwrite and keep_answers:
        raise InputError("--overwrite discards the answers that --keep-answers keeps; use one of them")
    if overwrite:
        return ResumeMode.OVERWRITE
    return ResumeMode.KEEP if keep_answers else ResumeMode.VERIFY


def print_errors(errors: Sequence[str]) -> None:
    """Print the first few of `errors` to standard error."""
    for error in errors[:_MAX_PRINTED_ERRORS]:
        console.print(escape_control_characters(error), style="red")
    if len(errors) > _MAX_PRINTED_ERRORS:
        console.print(f"and {len(errors) - _MAX_PRINTED_ERRORS} more", style="red")
