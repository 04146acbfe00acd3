"""An evaluation summary as a table for the terminal, and as one HTML page."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment
from rich.table import Table

from counterlens.runtime.files import read_package_text

Summary = dict[str, Any]
_PAGE_SIGNATURE = b"Work that methods share is charged to the first that needs it."  # every release's page has it


def is_report(path: Path) -> bool:
    """Return whether `path` is a report.json or a report.html that an evaluation wrote."""
    with suppress(OSError, ValueError, AttributeError):
        if path.suffix == ".html":
            return _PAGE_SIGNATURE in path.read_bytes()
        return json.loads(path.read_bytes()).keys() >= {"format", "baseline", "methods"}
    return False


def format_settings(settings: dict[str, Any]) -> str:
    """Return `settings` as the command-line options that select them."""
    arguments = []
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            arguments += [flag] if item is True else [flag, str(item)]
    return shlex.join(arguments)


def format_tool_errors(method: dict[str, Any]) -> list[str]:
    """Return a line for each tool that failed under `method`, an entry of the summary's "methods"."""
    return ["the {tool} failed on {items} items: {error}".format(**entry) for entry in method["tool_errors"]]


def _format_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of the comparison table."""
    metric_names = list(summary["methods"][summary["baseline"]]["figures"])[:5]
    header = ["method", *metric_names, f"gain on {summary['baseline']} (95%)", "s an item", "tokens", "failed"]
    rows = []
    for name, method in summary["methods"].items():
        metrics = [f"{method['figures'][metric_name]:.1f}" for metric_name in metric_names]
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(method["gain"], *method["gain_interval"])
        costs = [f"{method['seconds']:.2f}", f"{method['tokens']:.0f}"]
        rows.append([name, *metrics, "" if name == summary["baseline"] else gain, *costs, str(len(method["failed"]))])
    return [title.replace("_", " ") for title in header], rows


def render_terminal_table(summary: Summary) -> Table:
    """Return the comparison table of `summary`."""
    header, rows = _format_table(summary)
    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*row)
    return table


def render_html_report(summary: Summary, title: str) -> str:
    """Return `summary` as a self-contained page with the heading `title`."""
    template = Environment(autoescape=True).from_string(read_package_text(__package__, "report.html"))
    header, rows = _format_table(summary)
    formatters = {"format_settings": format_settings, "format_tool_errors": format_tool_errors}
    return template.render(title=title, header=header, rows=rows, **formatters, **summary)
