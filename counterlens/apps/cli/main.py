"""The CLI entry point: registers the commands and maps errors to exit codes."""

import atexit
import gc
import os
import sys
import warnings

import typer
from pydantic import ValidationError

from counterlens.apps.cli import batch, doctor, evaluation, explain, extraction, pages, pairs, planning, run, serving
from counterlens.apps.cli.terminal import console, escape_control_characters
from counterlens.errors import CounterlensError, DecodingError, format_error

_SIGINT_EXIT_CODE = 130

app = typer.Typer(
    help="Answers about images that follow the picture and the reasoning shown.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (run, batch, extraction, pages, serving, planning, evaluation, explain, doctor):
    app.add_typer(module.commands)
app.add_typer(pairs.commands, name="pairs")


def main() -> None:
    """Run the CLI. Exits with 2 on invalid input, and with 1 on a decoding or operating-system error."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    # With the default threshold, cycle detection over torch's objects adds seconds to startup.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    try:
        app()
    except (CounterlensError, ValidationError, OSError) as error:
        console.print(escape_control_characters(f"error: {format_error(error)}"), style="red")
        sys.exit(1 if isinstance(error, DecodingError | OSError) else 2)
    except SystemExit as exit_request:
        if exit_request.code == _SIGINT_EXIT_CODE:  # Results are already on disk, so skip the requests in flight.
            sys.stdout.flush()
            os._exit(_SIGINT_EXIT_CODE)
        raise


def _skip_final_collection() -> None:
    """Exclude all objects from the garbage collection at interpreter exit, which takes seconds with torch loaded."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton reports its frozen objects as leaks on stderr.
