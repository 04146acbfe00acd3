"""Scoring of an answers file: the output of `batch`, LLaVA's format, or a benchmark's own template."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from counterlens.datasets.benchmarks import get_hallusionbench_id, normalize_question
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.questions import ID_COLUMNS
from counterlens.datasets.tables import format_id, read_rows
from counterlens.datasets.values import format_value
from counterlens.errors import InputError
from counterlens.evaluation.tasks import Judge, Task

# By precedence. In a file that has one of the earlier fields, `answer` holds the gold.
_ANSWER_FIELDS = (
    "model_answer",
    "model_prediction",
    "model_response",
    "model_output",
    "prediction",
    "pred",
    "response",
    "output",
    "answer",
    "text",
)
Row = Mapping[str, Any]


def score_file(task: Task, answers_path: Path, gold_path: Path, judge: Judge | None = None) -> dict[str, Any]:
    """Return the metrics of `task` over the questions in both `answers_path` and `gold_path`.

    A failed question counts as wrong, and so does a missing member of a group, such as one rotation of a question's
    choices. `judge` grades the tasks that have no scorer.
    """
    task.validate_judge(judge)
    items = task.load_items(gold_path)
    rows = _read_answer_rows(answers_path)
    answer_field = next((name for name in _ANSWER_FIELDS if any(name in row for row in rows)), "")
    if rows and not (answer_field or any(row.get("error") for row in rows)):
        raise InputError(f"{answers_path}: no row has a field named {', '.join(_ANSWER_FIELDS)}")
    rows_by_id = _join_rows(items, rows)
    if not rows_by_id:
        raise InputError(f"{answers_path}: none of its ids has an answer in {gold_path}")
    group_ids = {item.group_id for item in items if item.id in rows_by_id} - {""}
    scored_items = [item for item in items if item.id in rows_by_id or item.group_id in group_ids]
    missing_row = {"error": "the answers file has only a part of this question's group"}
    results = [_create_result(rows_by_id.get(item.id, missing_row), answer_field) for item in scored_items]
    scored_answers = task.score_results(scored_items, results, judge)
    return {
        **{name: round(value, 2) for name, value in task.aggregate(scored_answers).items()},
        "scored": len(scored_answers),
        "failed": sum(bool(scored.error) for scored in scored_answers),
        "not_in_gold": len(rows) - len(rows_by_id),
        "unanswered": len(items) - len(rows_by_id),
    }


def _read_answer_rows(path: Path) -> list[Row]:
    rows = read_rows(path, [ID_COLUMNS, ("answer", *_ANSWER_FIELDS)])
    if len(rows) == 1 and not rows[0].keys() & {*ID_COLUMNS, *_ANSWER_FIELDS}:
        return _unnest_rows(rows[0])
    return rows


def _unnest_rows(document: Row) -> list[Row]:
    """Return the rows of a JSON object that holds lists of rows, or answers by id."""
    if all(isinstance(value, list) for value in document.values()):
        return [row for rows in document.values() for row in rows if isinstance(row, dict)]
    return [{"id": key, "answer": text} for key, text in document.items()]


def _create_result(row: Row, answer_field: str) -> Row:
    """Convert `row` to the graph's result keys. In a CSV file, all of them are text."""
    result = {"answer": format_value(row.get(answer_field)), "error": row.get("error")}
    if answer_field == "answer" and "value" in row:
        result["value"] = None if row["value"] == "" else row["value"]
        result["abstained"] = str(row.get("abstained")).lower() == "true"
    return result


def _join_rows(items: Sequence[EvaluationItem], rows: Sequence[Row]) -> dict[str, Row]:
    """Return `rows` by the id of their item. Where several of `items` share an alias, the prompt must match too."""
    items_by_id = defaultdict(list)
    for item in items:
        for key in {item.id, item.alias} - {""}:
            items_by_id[key].append(item)
    rows_by_id: dict[str, Row] = {}
    for row_number, row in enumerate(rows, 1):
        for item in items_by_id[_get_row_id(row, row_number)]:
            prompt = normalize_question(row.get("prompt") or item.question)
            if item.id not in rows_by_id and prompt.startswith(normalize_question(item.question)):
                rows_by_id[item.id] = row
                break
    return rows_by_id


def _get_row_id(row: Row, row_number: int) -> str:
    if "figure_id" in row:
        return get_hallusionbench_id(row)
    row_id = next((row[name] for name in ID_COLUMNS if name in row), row_number)
    return format_id(row_id).replace("/images/", "/")
