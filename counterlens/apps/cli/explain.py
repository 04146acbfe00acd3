"""The `explain` command, which prints the diagnostics of one answer."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from counterlens.apps.cli.options import AsJson, ImageFiles, QuestionText, with_settings
from counterlens.apps.cli.terminal import console, escape_control_characters
from counterlens.graph.settings import Settings

commands = typer.Typer()


@commands.command("explain")
@with_settings
def print_explanation(
    settings: Settings,
    images: ImageFiles,
    question: QuestionText,
    stronger: Annotated[str | None, typer.Option(help="A better rationale to swap in.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show each answer token's support, where attention goes, and what other rationales change."""
    with console.status("explaining"):
        from counterlens.evaluation.diagnostics import explain_answer

        report = explain_answer(settings, images, question, stronger)
    if as_json:
        print(json.dumps(report))
        return
    stdout = Console(markup=False, highlight=False, emoji=False)
    stdout.print(_create_table(f"Support for RED's answer, at λ={report['rationale_weight']:g}", report["support"]))
    attention_rows = [{"given": stream, **shares} for stream, shares in report["attention"].items()]
    stdout.print(report.get("attention_error") or _create_table("Attention, %", attention_rows))
    swap_rows = [{"whose": source, **answers} for source, answers in report["swap"].items()]
    stdout.print(_create_table(f"Swapping the rationale (direct: {report['direct']})", swap_rows))


def _create_table(title: str, rows: list[dict[str, Any]]) -> Table:
    headers = list(rows[0]) if rows else []
    table = Table(*headers, title=escape_control_characters(title), title_justify="left", min_width=60)
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row.values()))
    return table
