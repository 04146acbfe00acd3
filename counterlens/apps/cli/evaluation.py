"""`eval`, `score` and `calibrate`: measuring against known answers."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from counterlens.apps.cli.batch import KeepAnswers, get_resume_mode, print_errors
from counterlens.apps.cli.options import AsJson, Images, Overwrite, Workers, with_settings
from counterlens.apps.cli.terminal import console, escape_control_characters, print_metrics, show_progress
from counterlens.errors import InputError
from counterlens.graph.methods import METHODS
from counterlens.graph.settings import Settings
from counterlens.runtime.files import check_overwrite, write_atomically

if TYPE_CHECKING:
    from counterlens.evaluation.judge import ModelJudge

commands = typer.Typer()

Benchmark = Annotated[str, typer.Argument(help="custom, pairs, gqa, pope, mme and so on; a wrong name lists them all.")]
GoldPath = Annotated[Path, typer.Argument(help="The benchmark's file, or rows of id, image, question and answer.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Use a random sample of this many items.")]
SampleSeed = Annotated[int, typer.Option(help="Picks the sample.")]
JudgeName = Annotated[str | None, typer.Option("--judge", help="A remote model to grade free text, as provider:name.")]


@commands.command("eval")
@with_settings
def evaluate(
    settings: Settings,
    benchmark: Benchmark,
    gold: GoldPath,
    out: Annotated[Path, typer.Option(help="A directory for the answers and the report. A run resumes from it.")],
    images: Images = None,
    methods: Annotated[
        str | None,
        typer.Option(help='Comma-separated, the baseline first; or all. Each may have options: "direct --brief,auto".'),
    ] = None,
    lambdas: Annotated[str, typer.Option(help="Comma-separated values of λ to try.")] = "",
    limit: Limit = None,
    sample_seed: SampleSeed = 0,
    judge_name: JudgeName = None,
    overwrite: Overwrite = False,
    keep_answers: KeepAnswers = False,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Compare methods on the same questions. By default direct and --method."""
    from counterlens.evaluation.tasks import get_task, sample_items

    task = get_task(benchmark)
    judge = _load_judge(judge_name)
    task.validate_judge(judge)
    items = sample_items(task.load_items(gold, images), limit, sample_seed)
    from counterlens.apps.reports import evaluation_report

    for path in (out / "report.json", out / "report.html"):
        check_overwrite(path, overwrite or evaluation_report.is_report(path))
    from counterlens.evaluation.runner import EvaluationRunner, expand_method_settings
    from counterlens.evaluation.summary import summarize_results

    names = ["direct", *METHODS] if methods == "all" else _split_list(methods or f"direct,{settings.method}")
    runner = EvaluationRunner(items, expand_method_settings(settings, names, _parse_weights(lambdas)))
    with show_progress("answering") as progress:
        results = runner.run(out, get_resume_mode(overwrite, keep_answers), progress, workers)
    summary = summarize_results(task, items, results, judge)
    for name, method in summary["methods"].items():
        method["settings"] = runner.describe_settings(name)
    page = evaluation_report.render_html_report(summary, f"{benchmark}: {gold.name}")
    write_atomically(out / "report.json", json.dumps(summary, indent=1).encode())
    write_atomically(out / "report.html", page.encode(errors="replace"))
    if as_json:
        print(json.dumps(summary))
    else:
        table = evaluation_report.render_terminal_table(summary)
        Console(width=max(console.width, 140), markup=False, highlight=False).print(table)
    for name, method in summary["methods"].items():
        console.print(escape_control_characters(f"{name}: {evaluation_report.format_settings(method['settings'])}"))
        print_errors(evaluation_report.format_tool_errors(method))
        print_errors([f"{failure['id']}: {failure['error']}" for failure in method["failed"]])
    console.print(escape_control_characters(f"the report is {out / 'report.html'}"))
    raise typer.Exit(1 if any(method["failed"] for method in summary["methods"].values()) else 0)


@commands.command("score")
def score_answers(
    benchmark: Benchmark,
    answers: Annotated[Path, typer.Argument(help="From `counterlens batch`, or LLaVA's answers file.")],
    gold: Annotated[Path, typer.Option(help="The benchmark's file, or rows of id, question and answer.")],
    judge_name: JudgeName = None,
    grades: Annotated[list[Path] | None, typer.Option(help="A judge's recorded grades, instead of --judge.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score an answers file, with no model."""
    from counterlens.evaluation.judge import RecordedJudge
    from counterlens.evaluation.scoring import score_file
    from counterlens.evaluation.tasks import get_task

    judge = RecordedJudge.from_files(grades) if grades else _load_judge(judge_name)
    metrics = score_file(get_task(benchmark), answers, gold, judge)
    print_metrics(metrics, as_json)
    raise typer.Exit(1 if metrics["failed"] else 0)


@commands.command()
@with_settings
def calibrate(
    settings: Settings,
    benchmark: Annotated[str, typer.Argument(help="A benchmark's name, `custom`, or the directory of a pair store.")],
    out: Annotated[Path, typer.Option(help="The profile to write. Use it with --profile.")],
    gold: Annotated[Path | None, typer.Argument(help="The gold file or directory, or a pair store.")] = None,
    images: Images = None,
    limit: Limit = None,
    sample_seed: SampleSeed = 0,
    writer_questions: Annotated[
        int, typer.Option(min=0, help="Questions on which the rationale writer's λ is chosen. 0 skips that stage.")
    ] = 160,
    overwrite: Overwrite = False,
) -> None:
    """Fit λ and confidence for a model, on questions with known answers or on a pair store."""
    from counterlens.evaluation.calibration import Calibration, load_store_items
    from counterlens.evaluation.tasks import get_task, sample_items
    from counterlens.graph.context import GraphContext
    from counterlens.retrieval.store import DATABASE

    check_overwrite(out, overwrite)
    if gold is None and not Path(benchmark).is_dir():
        raise InputError(f"{benchmark}: not a pair store; give a store, or a benchmark's name and its gold file")
    task = get_task(benchmark if gold else "pairs")
    source = gold or Path(benchmark)
    is_store = gold is None or (source / DATABASE).exists()
    items = sample_items(load_store_items(source) if is_store else task.load_items(source, images), limit, sample_seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    with show_progress("calibrating") as on_progress:
        profile = Calibration(task, items, GraphContext(settings), writer_questions, on_progress).fit_profile()
    write_atomically(out, f"{profile.model_dump_json(indent=1)}\n".encode())
    evidence_weights = {key: calibrator.weight for key, calibrator in profile.evidence.items()}
    metrics = {"lambda": profile.rationale_weights | evidence_weights, "shots": profile.shots, "profile": out}
    print_metrics(metrics, as_json=False)


def _load_judge(name: str | None) -> ModelJudge | None:
    if not name:
        return None
    from counterlens.decoders.backends.langchain import LangChainBackend
    from counterlens.evaluation.judge import ModelJudge

    return ModelJudge(LangChainBackend.from_model(name), name)


def _split_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _parse_weights(text: str) -> list[float]:
    try:
        return [*map(float, _split_list(text))]
    except ValueError as error:
        raise InputError(f"--lambdas {text}: write numbers such as 0.1,0.5,1") from error
