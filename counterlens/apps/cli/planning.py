"""The `plan` and `train` commands."""

from enum import StrEnum
from itertools import batched
from pathlib import Path
from typing import Annotated

import typer

from counterlens.agents.planner.question_plan import QuestionPlan, plan_questions
from counterlens.apps.cli.options import AsJson
from counterlens.apps.cli.terminal import console, escape_control_characters, print_metrics, show_progress
from counterlens.errors import InputError
from counterlens.graph.settings import Settings
from counterlens.programs.schema import format_program, program_to_json
from counterlens.runtime.files import read_text
from counterlens.runtime.jobs import format_json_line
from counterlens.training.config import LOSS_TERMS, TrainingConfig

commands = typer.Typer()

_CHUNK_SIZE = 1024  # questions per call of `plan_all`
_MAX_REPORTED_ERRORS = 10
_DEFAULTS = TrainingConfig()
LossChoice = StrEnum("LossChoice", LOSS_TERMS)  # type: ignore[misc]


@commands.command("plan")
def print_plans(
    question: Annotated[str | None, typer.Argument(help="One question.")] = None,
    file: Annotated[Path | None, typer.Option(help="A text file, one question a line. Prints JSON Lines.")] = None,
    planner: Annotated[str | None, typer.Option(help="A directory from `counterlens train`, or nearest.")] = None,
    store: Annotated[Path | None, typer.Option(help="The pair store that the nearest planner reads.")] = None,
    as_json: AsJson = False,
) -> None:
    """Turn questions into reasoning programs, with no image."""
    questions = _read_questions(question, file)
    from counterlens.graph.context import GraphContext

    loaded_planner = GraphContext(Settings(planner=planner, store=store)).get_planner()
    for chunk in batched(questions, _CHUNK_SIZE, strict=False):
        for text, plan in zip(chunk, plan_questions(loaded_planner, chunk), strict=True):
            print(_format_json_row(text, plan) if file or as_json else _format_summary(plan), end="")


def _read_questions(question: str | None, file: Path | None) -> list[str]:
    if (question is None) == (file is None):
        raise InputError("give one question, or --file with one question a line")
    lines = read_text(file).split("\n") if file else [question or ""]
    questions = [line.strip() for line in lines if line.strip()]
    if not questions:
        raise InputError(f"{file}: contains no questions" if file else "the question is empty")
    return questions


def _format_json_row(question: str, plan: QuestionPlan) -> str:
    row = {
        "question": question,
        "program": program_to_json(plan.program),
        "confidence": round(plan.confidence, 4),
        "choices": plan.choices,
        "skip_reason": plan.skip_reason,
    }
    return format_json_line(row)


def _format_summary(plan: QuestionPlan) -> str:
    lines = [f"{format_program(plan.program, ' -> ')}  (confidence {plan.confidence:.2f})"]
    if plan.choices:
        lines.append(f"choices: {'; '.join(plan.choices)}")
    if plan.skip_reason:
        lines.append(f"not executed: {plan.skip_reason}")
    return "".join(f"{escape_control_characters(line)}\n" for line in lines)


@commands.command("train")
def run_training(
    sources: Annotated[list[Path], typer.Argument(help="Pair stores, GQA question files, or directories of them.")],
    out: Annotated[Path, typer.Option(help="The planner's directory. A run resumes from its checkpoint there.")],
    steps: Annotated[int, typer.Option(help="The number of optimizer steps.")] = _DEFAULTS.steps,
    batch_size: Annotated[int, typer.Option(help="Pairs of questions per step.")] = _DEFAULTS.batch_size,
    checkpoint_interval: Annotated[
        int, typer.Option(help="Steps between checkpoints.")
    ] = _DEFAULTS.checkpoint_interval,
    learning_rate: Annotated[float, typer.Option(help="The peak learning rate.")] = _DEFAULTS.learning_rate,
    init: Annotated[str | None, typer.Option(help="Start from this planner: a directory, or default.")] = None,
    seed: Annotated[int, typer.Option(help="Fixes the initial weights and the batches.")] = _DEFAULTS.seed,
    without: Annotated[list[LossChoice] | None, typer.Option(help="A loss to disable. May be repeated.")] = None,
    held_out: Annotated[float, typer.Option(help="The fraction of questions for validation.")] = _DEFAULTS.held_out,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a planner or another run there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a planner on your questions, mixed with generated ones."""
    config = TrainingConfig(
        steps=steps,
        batch_size=batch_size,
        checkpoint_interval=checkpoint_interval,
        learning_rate=learning_rate,
        initial_planner=_resolve_planner_directory(init) if init else None,
        seed=seed,
        loss_terms=tuple(term for term in LOSS_TERMS if term not in (without or [])),
        held_out=held_out,
    )
    from counterlens.training.dataset import load_dataset

    dataset = load_dataset(sources)
    for error in dataset.errors[:_MAX_REPORTED_ERRORS]:
        console.print(escape_control_characters(f"skipped {error}"), style="yellow")
    from counterlens.training.run import train_planner

    with show_progress("training") as on_progress:
        metrics = train_planner(dataset, out, config, on_progress, overwrite=overwrite)
    print_metrics(metrics, as_json)


def _resolve_planner_directory(name: str) -> Path:
    from counterlens.agents.planner.storage import DEFAULT_PLANNER_DIRECTORY

    return DEFAULT_PLANNER_DIRECTORY if name == "default" else Path(name).expanduser()
