"""The `pairs` commands, which build, import, export and inspect pair stores."""

import random
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterlens.apps.cli.options import AsJson, Images, Overwrite, Workers
from counterlens.apps.cli.terminal import console, escape_control_characters, print_metrics, show_progress
from counterlens.errors import InputError
from counterlens.programs.pairs import Split
from counterlens.runtime.files import check_overwrite, write_atomically

if TYPE_CHECKING:
    from counterlens.agents.planner.base import Planner
    from counterlens.programs.schema import Program
    from counterlens.synthesis.building import BuildReport

commands = typer.Typer(help="Make and inspect stores of original/counterfactual pairs.", no_args_is_help=True)

StoreArgument = Annotated[Path, typer.Argument(help="A pair store.")]
OutputStoreOption = Annotated[Path, typer.Option(help="The store to make or add to.")]


@commands.command("build")
def build_pairs(
    source: Annotated[Path, typer.Argument(help="GQA, Visual Genome or COCO annotations, or a folder of photographs.")],
    out: OutputStoreOption,
    images: Images = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop when the store holds this many pairs.")] = None,
    triples: Annotated[Path | None, typer.Option(help="Facts: rows of subject, relation and object.")] = None,
    seed: int = 0,
    edits: Annotated[int | None, typer.Option(min=1, help="Tries a photograph: 96, or 12 if validated.")] = None,
    editor: Annotated[str, typer.Option(help="pixels, or a diffusers inpainting model.")] = "pixels",
    validator: Annotated[str, typer.Option(help="auto, none, local, or a CLIP or SigLIP model.")] = "auto",
    model: Annotated[str | None, typer.Option(help="The local model, which labels and validates.")] = None,
    labeler: Annotated[
        str | None, typer.Option("--labeller", help="A remote model to send photographs to: provider:name.")
    ] = None,
    detector: Annotated[str | None, typer.Option(help="The object detector for unlabelled photographs.")] = None,
    device: str = "auto",
    workers: Workers = None,
) -> None:
    """Turn photographs into pairs. Run it again to resume."""
    from counterlens.synthesis.job import BuildJob, ModelConfig

    models = ModelConfig(editor, validator, model, labeler, detector, device)
    with show_progress("building") as on_progress:
        report = BuildJob(source, images, triples, limit, seed, edits, models, workers).run(out, on_progress)
    _print_report_and_exit(report, out)


@commands.command("import")
def import_pairs(
    table: Annotated[Path, typer.Argument(help="JSON Lines, CSV or Parquet rows, or GQA's questions file.")],
    out: OutputStoreOption,
    images: Images = None,
    column: Annotated[list[str] | None, typer.Option(help="OURS=THEIRS, such as question=q. Repeat it.")] = None,
) -> None:
    """Add pairs, or single examples, from a table."""
    from counterlens.synthesis.io.importer import PairImporter

    column_mapping = _parse_column_mapping(column or [])
    with show_progress("importing") as on_progress:
        report = PairImporter(table, _plan_program, images, column_mapping).import_into(out, on_progress)
    _print_report_and_exit(report, out)


@commands.command("export")
def export_store(
    store: StoreArgument,
    out: Annotated[Path, typer.Option(help="A JSON Lines file. Its images go in a folder beside it.")],
    questions: Annotated[bool, typer.Option("--questions", help="A question row for each side.")] = False,
    split: Annotated[Split | None, typer.Option(help="Only this split.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a store's pairs to a file."""
    from counterlens.retrieval.store import PairStore
    from counterlens.synthesis.io.exporter import export_pairs

    if out.suffix.lower() != ".jsonl":
        raise InputError(f"{out}: pairs are exported as JSON Lines; end the name with .jsonl")
    check_overwrite(out, overwrite)
    pair_store = PairStore(store)
    pairs = (pair for pair in pair_store if split in (None, pair.split))
    row_count = export_pairs(pair_store, pairs, out, as_questions=questions)
    console.print(escape_control_characters(f"{row_count} rows in {out}"))


@commands.command("info")
def print_store_statistics(store: StoreArgument, as_json: AsJson = False) -> None:
    """Count a store's pairs, skills, edits and topics."""
    from counterlens.retrieval.store import PairStore
    from counterlens.synthesis.statistics import compute_statistics

    print_metrics(compute_statistics(PairStore(store)), as_json)


@commands.command("show")
def write_contact_sheet(
    store: StoreArgument,
    out: Annotated[Path, typer.Option(help="The HTML file.")] = Path("pairs.html"),
    count: Annotated[int, typer.Option(min=1, help="How many pairs, picked at random.")] = 60,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Save a contact sheet: both images, the edit, the program and the answers."""
    from counterlens.apps.reports.contact_sheet import render_contact_sheet
    from counterlens.retrieval.store import PairStore

    check_overwrite(out, overwrite)
    pair_store = PairStore(store)
    indices = random.Random(seed).sample(range(len(pair_store)), min(count, len(pair_store)))
    pairs = [pair_store.get_pair_at(index) for index in indices]
    write_atomically(out, render_contact_sheet(pair_store, pairs).encode())
    console.print(escape_control_characters(f"{len(indices)} pairs in {out}"))


def _parse_column_mapping(arguments: list[str]) -> dict[str, str]:
    column_mapping = {}
    for argument in arguments:
        field_name, separator, column_name = argument.partition("=")
        if not separator:
            raise InputError(f"--column {argument}: write it as OURS=THEIRS, such as question=q")
        column_mapping[field_name] = column_name
    return column_mapping


def _plan_program(question: str) -> Program:
    return _load_default_planner().plan(question).program


@cache
def _load_default_planner() -> Planner:
    from counterlens.agents.planner.loading import load_planner
    from counterlens.synthesis.starter import load_starter_store

    return load_planner(None, load_starter_store)


def _print_report_and_exit(report: BuildReport, store_directory: Path) -> None:
    for message in report.errors[:10]:
        console.print(escape_control_characters(message), style="red")
    summary = f"{report.added_count} pairs added to {store_directory}"
    if report.rejected_edit_count:
        summary += f", {report.rejected_edit_count} edits dropped by the validator"
    console.print(escape_control_characters(f"{summary}, {len(report.errors)} inputs skipped"))
    raise typer.Exit(1 if report.errors else 0)
