"""Answers many questions concurrently, in this process or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from counterlens.batch.answers_file import AnswersFile, ResumeMode, Row, get_echoed_fields, hash_questions
from counterlens.batch.result_table import ResultTable
from counterlens.datasets.embedded_images import EmbeddedImage, load_table_images
from counterlens.datasets.questions import Question
from counterlens.datasets.table_writer import check_table_suffix
from counterlens.datasets.tables import TABLE_SUFFIXES
from counterlens.datasets.values import format_value
from counterlens.errors import SetupError, format_error
from counterlens.graph.builder import build_graph
from counterlens.graph.compiled import CPU_MAX_CONCURRENCY, CounterlensGraph, get_max_concurrency
from counterlens.graph.context import GraphContext
from counterlens.graph.settings import Settings
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock, run_jobs
from counterlens.runtime.ray_executor import map_distributed

AnswerFunction = Callable[[CounterlensGraph, Any], Row]  # receives a `Question`, or an instance of a subclass
_TABLE_COLUMNS = (
    "id",
    "image",
    "question",
    "value",
    "answer",
    "confidence",
    "abstained",
    "rationale",
    "notes",
    "error",
)


def invoke_graph(graph: CounterlensGraph, question: Question) -> Row:
    """Return the result of `graph` for `question`."""
    request = {
        "images": load_table_images(question.images),
        "question": question.question,
        "rationale": question.rationale,
        "choices": list(question.choices) or None,
    }
    return graph.invoke(request)


@dataclass(frozen=True)
class BatchRunner:
    """Answers questions with the graph of `context`.

    Attributes:
        worker_count: The number of Ray workers, which receive only the settings of `context`. None uses this process.
        progress: Called after each row.
        answer: Gives the row of one question.
    """

    context: GraphContext
    worker_count: int | None = None
    progress: ProgressCallback | None = None
    answer: AnswerFunction = invoke_graph

    def iterate_rows(self, questions: Sequence[Question], completed_count: int = 0) -> Iterator[Row]:
        """Yield a row for each of `questions` as it completes. Progress starts at `completed_count`."""
        total_count = completed_count + len(questions)
        jobs = list(split_into_blocks(questions, CPU_MAX_CONCURRENCY if self.worker_count else len(questions)))
        context = None if self.worker_count else self.context
        create_handler = partial(_create_handler, self.context.settings, context, self.answer)
        for row in map_distributed(create_handler, jobs, self.worker_count):
            yield row
            completed_count += 1
            if self.progress:
                self.progress(completed_count, total_count)

    def complete_answers_file(self, path: Path, questions: Sequence[Question], resume_mode: ResumeMode) -> list[Row]:
        """Answer the `questions` that `path` lacks, and return all rows in order. The caller holds the writer lock."""
        file = AnswersFile(path, hash_questions(questions), self.context, resume_mode)
        pending = file.select_unanswered(questions)
        for row in self.iterate_rows(pending, len(questions) - len(pending)):
            file.add_row(row)
        return file.finalize(questions)

    def write_answers(self, path: Path, questions: Sequence[Question], resume_mode: ResumeMode) -> list[Row]:
        """Answer `questions` into `path`: a CSV, TSV, .xlsx or Parquet table by its suffix, or else an answers file."""
        check_table_suffix(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with acquire_writer_lock(path):
            if path.suffix.lower() not in TABLE_SUFFIXES:
                return self.complete_answers_file(path, questions, resume_mode)
            table = ResultTable(path)
            table.prepare(resume_mode)
            rows = self.complete_answers_file(table.answers_path, questions, resume_mode)
            table.write(_TABLE_COLUMNS, [_create_table_row(row) for row in rows], metadata={})
            return rows


def answer_questions(questions: Sequence[Question], settings: Settings) -> Iterator[Row]:
    """Yield a row for each of `questions` as it completes in this process, under `settings`."""
    return BatchRunner(GraphContext(settings)).iterate_rows(questions)


def split_into_blocks(questions: Sequence[Question], block_size: int) -> Iterator[list[Question]]:
    """Split `questions` into blocks of about `block_size`. An image's questions stay together, to share its cache."""
    block: list[Question] = []
    for _, image_questions in groupby(sorted(questions, key=_get_image_keys), _get_image_keys):
        block += image_questions
        if len(block) >= block_size:
            yield block
            block = []
    if block:
        yield block


def answer_with_graph(
    graph: CounterlensGraph, questions: Sequence[Question], answer: AnswerFunction = invoke_graph
) -> Iterator[Row]:
    """Yield the row that `answer` gives with `graph`, or an error row, for each of `questions`.

    A `SetupError` would fail every row, so it propagates.
    """

    def create_row(question: Question) -> Row:
        try:
            result = {"error": question.error} if question.error else answer(graph, question)
        except SetupError:
            raise
        except Exception as error:
            result = {"error": format_error(error)}
        return get_echoed_fields(question) | result

    jobs = [(str(question.id), question) for question in questions]
    return (row for _, row in run_jobs(jobs, create_row, (), get_max_concurrency(), _count_embedded_bytes))


def _create_handler(
    settings: Settings, context: GraphContext | None, answer: AnswerFunction
) -> Callable[[Sequence[Question]], Iterator[Row]]:
    return partial(answer_with_graph, build_graph(context=context or GraphContext(settings)), answer=answer)


def _get_image_keys(question: Question) -> list[str]:
    return [image.digest if isinstance(image, EmbeddedImage) else str(image) for image in question.images]


def _count_embedded_bytes(question: Question) -> int:
    return sum(image.size for image in question.images if isinstance(image, EmbeddedImage))


def _create_table_row(row: Row) -> Row:
    """One column holds values of all types, so they become text."""
    value = format_value(row["value"], row["answer"]) if "value" in row else row.get("answer")
    return row | {"value": value or None, "notes": "; ".join(row.get("notes") or []) or None}
