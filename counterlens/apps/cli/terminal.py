"""Terminal output. Results go to standard output; progress and traces go to standard error."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from rich import progress
from rich.console import Console

from counterlens.programs.schema import format_program, program_from_json
from counterlens.runtime.jobs import ProgressCallback

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_INDENT = " " * 13


def escape_control_characters(text: str) -> str:
    """Return `text` without the control characters that a terminal would interpret, except tab and newline."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar titled `label`."""
    columns = label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    progress_bar = progress.Progress(*columns, console=console)
    task_id = progress_bar.add_task(label, total=None)

    def update_progress(completed: int, total: int) -> None:
        progress_bar.update(task_id, completed=completed, total=total)
        progress_bar.start()  # Started lazily, so that an early error is the only output.

    try:
        yield update_progress
    finally:
        if progress_bar.live.is_started:
            progress_bar.stop()


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    """Print `metrics` to standard output: one per line, or as a JSON object if `as_json` is true."""
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        text = ", ".join(f"{key} {count}" for key, count in value.items()) if isinstance(value, dict) else value
        print(escape_control_characters(f"{name.replace('_', ' '):<22} {text}"))


class TracePrinter:
    """Prints each graph node's output as it is streamed."""

    def __init__(self) -> None:
        self._is_line_open = False
        self._evidence_lines: set[str] = set()

    def handle_event(self, stream_mode: str, event: dict[str, Any]) -> None:
        """Print `event`, whose `stream_mode` is "custom" or "updates"."""
        if stream_mode == "updates":
            for node, update in event.items():
                self._print_update(node, update)
        elif event.get("text") and not self._repeats_evidence(event):
            self._print_text(event["node"], event["text"])

    def _repeats_evidence(self, event: dict[str, Any]) -> bool:
        """Return whether `event` is a whole rationale that only restates the evidence printed above it."""
        return event["node"] == "rationalise" and set(event["text"].splitlines()) == self._evidence_lines

    def _print_text(self, node: str, text: str) -> None:
        if not self._is_line_open:
            console.print(node.ljust(len(_INDENT)), style="bold cyan", end="")
            self._is_line_open = True
        console.print(escape_control_characters(text).replace("\n", f"\n{_INDENT}"), end="")

    def _print_update(self, node: str, update: dict[str, Any]) -> None:
        if not self._is_line_open and (summary := _summarize_update(node, update)):
            self._print_text(node, summary)
        if self._is_line_open:
            confidence = f"confidence {update['confidence']:.2f}, " if update.get("confidence") else ""
            console.print(f"  ({confidence}{update['seconds'][node]:.2f} s)", style="dim")
        if node == "execute":
            self._evidence_lines = {line for item in update.get("evidence", []) for line in item["text"].splitlines()}
        if node == "answer" and update["value"] != update["answer"]:
            self._is_line_open = False
            self._print_text("value", json.dumps(update["value"], ensure_ascii=False))
            console.print()
        for note in update.get("notes", []):
            console.print(f"{_INDENT}{escape_control_characters(note)}", style="yellow")
        self._is_line_open = False


def _summarize_update(node: str, update: dict[str, Any]) -> str:
    match node:
        case _ if update.get("answer"):  # An answer that was not streamed.
            return update["answer"]
        case "glance" if update.get("glance"):
            return "{answer}, with confidence {confidence:.2f}".format(**update["glance"])
        case "plan":
            return format_program(program_from_json(update["program"]))
        case "execute":
            return _format_evidence(update.get("evidence", [])) or "no evidence"
        case "retrieve":
            return "\n".join(map(_format_example, update["examples"])) or "no examples"
        case "check" if update["check"]["problem"]:
            return f"failed: {update['check']['problem']}"
        case "check" if update["check"]["answer"]:
            return f"the program gives: {update['check']['answer']}"
    return ""


def _format_evidence(evidence: list[dict[str, Any]]) -> str:
    """Return each step and its findings. Consecutive items that differ only in their box are one finding."""
    lines = []
    for step_name, step_items in groupby(evidence, key=lambda item: item["step"]):
        lines.append(step_name)
        for text, items in groupby(step_items, key=lambda item: item["text"]):
            lines.append(f"  {text}  [{_format_finding_details(list(items))}]")
    return "\n".join(lines)


def _format_finding_details(items: list[dict[str, Any]]) -> str:
    first_item = items[0]
    details = [f"{len(items)} boxes" if len(items) > 1 else f"p={first_item['probability']:.2f}"]
    if first_item["image"]:
        details.append(f"image {first_item['image'] + 1}")
    if first_item.get("page"):
        details.append(f"page {first_item['page']}")
    return ", ".join(details)


def _format_example(example: dict[str, Any]) -> str:
    sides = [example[side] for side in ("original", "counterfactual") if side in example]
    return f"{sides[0]['question']} {' → '.join(side['answer'] for side in sides)}"
