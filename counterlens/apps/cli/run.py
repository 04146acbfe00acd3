"""`run`: answer one question."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterlens.apps.cli.options import AsJson, ImageFiles, Overwrite, QuestionText, with_settings
from counterlens.apps.cli.terminal import TracePrinter, console, escape_control_characters
from counterlens.errors import InputError
from counterlens.graph.settings import Settings
from counterlens.runtime.files import check_overwrite, write_atomically
from counterlens.runtime.jobs import format_json_line

if TYPE_CHECKING:
    from counterlens.apps.ui.turn import Turn
    from counterlens.graph.graph_cache import GraphCache

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_VALIDATION_EDGE = 64  # pixels; a large JPEG decodes fastest at its smallest scale

commands = typer.Typer()


@commands.command()
@with_settings
def run(
    settings: Settings,
    images: ImageFiles,
    question: QuestionText,
    rationale: Annotated[str | None, typer.Option(help="Use this rationale instead of writing one.")] = None,
    choices: Annotated[
        list[str] | None, typer.Option(help="The allowed answers: separate them with commas, or repeat the option.")
    ] = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also save the chat page's view, as one HTML file.")] = None,
    annotate: Annotated[
        Path | None, typer.Option(help="Also save the image with the evidence drawn on it: .png, .jpg or .webp.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Answer one question, and show each step."""
    from counterlens.images.loading import ImageInput

    for option_name, output_path in (("--html", html), ("--annotate", annotate)):
        if output_path:
            _check_output_path(option_name, output_path, images, overwrite)
    if annotate and annotate.suffix.lower() not in _IMAGE_FORMATS:
        raise InputError(f"{annotate}: end the name for --annotate with one of {', '.join(_IMAGE_FORMATS)}")
    if html and annotate and html.resolve() == annotate.resolve():
        raise InputError(f"{html}: --html and --annotate name the same file")
    image_inputs = [ImageInput.read(image) for image in images]
    for image_input in image_inputs:  # Reports a bad file before the slow imports. Only decoding detects truncation.
        image_input.get_page(0).decode(max_edge=_VALIDATION_EDGE)

    with console.status("loading the model") as spinner:
        from counterlens.apps.ui.turn import EVIDENCE_OPTIONS, Turn
        from counterlens.graph.graph_cache import GraphCache

        graph_cache = GraphCache(settings)
        graph = graph_cache.get_graph()
        graph_input = {
            "images": images,
            "question": question,
            "rationale": rationale,
            "choices": _parse_choices(choices),
            "options": EVIDENCE_OPTIONS if html or annotate else {},
        }
        turn = Turn(question, image_inputs, settings.method, graph.context.model_name)
        trace_printer = TracePrinter()
        for stream_mode, event in turn.stream_events(graph, graph_input):
            spinner.stop()
            trace_printer.handle_event(stream_mode, event)

    if as_json:
        result = {key: turn.state[key] for key in graph.output_channels}
        sys.stdout.write(format_json_line({"id": images[0].name, **result}))
    elif not (sys.stdout.isatty() and console.is_terminal):  # Otherwise the trace has just printed the answer.
        print(escape_control_characters(turn.state["answer"]))
    if annotate:
        _save_annotated_image(turn, annotate)
    if html:
        _save_page(turn, graph_cache, html)


def _parse_choices(values: list[str] | None) -> list[str] | None:
    """A single `--choices` value is a comma-separated list. Repeated values are literal, so they may have commas."""
    if not values:
        return None
    choices = values[0].split(",") if len(values) == 1 else values
    return [choice.strip() for choice in choices if choice.strip()]


def _check_output_path(option_name: str, output_path: Path, images: list[Path], overwrite: bool) -> None:
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise InputError(f"{output_path}: not a file name in a directory that exists; choose another for {option_name}")
    if output_path.exists() and any(image.exists() and output_path.samefile(image) for image in images):
        raise InputError(f"{output_path}: this is one of the images; choose another for {option_name}")
    check_overwrite(output_path, overwrite)


def _save_annotated_image(turn: Turn, output_path: Path) -> None:
    from counterlens.apps.ui.annotated_image import encode_annotated_image
    from counterlens.apps.ui.evidence import arrange_evidence

    _, figures = arrange_evidence(turn.images, turn.state["evidence"] or [])
    _save_file(output_path, encode_annotated_image(figures, _IMAGE_FORMATS[output_path.suffix.lower()]))
    if not any(figure.annotations for figure in figures):
        console.print("nothing is marked on it, because this answer has no evidence with a box", style="yellow")


def _save_page(turn: Turn, graph_cache: GraphCache, output_path: Path) -> None:
    from counterlens.apps.ui.view import render_saved_page

    turn.generate_direct_answer(graph_cache)
    _save_file(output_path, render_saved_page(turn).encode(errors="replace"))


def _save_file(output_path: Path, data: bytes) -> None:
    write_atomically(output_path, data)
    console.print(escape_control_characters(f"saved {output_path}"))
