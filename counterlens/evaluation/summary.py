"""The summary of an evaluation (report.json): each method's metrics, compared with the first method's."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import mean
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.evaluation.aggregation import ScoredAnswer, compute_percentage
from counterlens.evaluation.tasks import Judge, Task

Row = Mapping[str, Any]
FORMAT_VERSION = 1
RESAMPLE_COUNT = 4000
BIN_COUNT = 10


def summarize_results(
    task: Task, items: Sequence[EvaluationItem], results: Mapping[str, Sequence[Row]], judge: Judge | None = None
) -> dict[str, Any]:
    """Score each method's `results` on `items` by the rules of `task`, with `judge` if the task needs one."""
    scored_by_name = {name: task.score_results(items, rows, judge) for name, rows in results.items()}
    baseline_name = next(iter(results))
    methods = {
        name: _summarize_method(task, scored_by_name[name], rows, scored_by_name[baseline_name])
        for name, rows in results.items()
    }
    return {"format": FORMAT_VERSION, "items": len(items), "baseline": baseline_name, "methods": methods}


def compute_confidence_interval(values: Sequence[float], items: Sequence[EvaluationItem]) -> list[float]:
    """Return the 95% bootstrap interval of the mean of `values`, in points. `items` are resampled by cluster."""
    sums: dict[Hashable, float] = defaultdict(float)
    for value, item in zip(values, items, strict=True):
        sums[item.cluster] += value
    if len(sums) == 1:
        return [round(compute_percentage(values), 2)] * 2
    sizes = Counter(item.cluster for item in items)
    result = bootstrap(
        (list(sums.values()), list(sizes.values())),
        lambda cluster_sums, cluster_sizes, axis: 100 * cluster_sums.sum(axis) / cluster_sizes.sum(axis),
        n_resamples=RESAMPLE_COUNT,
        batch=100,
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return np.round(result.confidence_interval, 2).tolist()


def compute_calibration_error(confidences: Sequence[float], scores: Sequence[float]) -> float:
    """Return the expected calibration error of `confidences` against `scores`, over ten bins of equal width."""
    gaps: dict[int, float] = defaultdict(float)
    for confidence, score in zip(confidences, scores, strict=True):
        gaps[min(int(confidence * BIN_COUNT), BIN_COUNT - 1)] += confidence - score
    return sum(map(abs, gaps.values())) / len(confidences)


def _summarize_method(
    task: Task, answers: list[ScoredAnswer], rows: Sequence[Row], baseline: list[ScoredAnswer]
) -> dict[str, Any]:
    items = [answer.item for answer in answers]
    scores = [answer.score for answer in answers]
    pairs = list(zip(baseline, answers, strict=True))
    gains = [after.score - before.score for before, after in pairs]
    confidence_pairs = [
        (row["confidence"], score) for row, score in zip(rows, scores, strict=True) if row.get("confidence") is not None
    ]
    calibration_error = None
    if confidence_pairs:
        calibration_error = round(compute_calibration_error(*zip(*confidence_pairs, strict=True)), 3)
    return {
        "figures": {name: round(value, 2) for name, value in task.aggregate(answers).items()},
        "credit": round(compute_percentage(scores), 2),
        "interval": compute_confidence_interval(scores, items),
        "gain": round(compute_percentage(gains), 2),
        "gain_interval": compute_confidence_interval(gains, items),
        "calibration_error": calibration_error,
        "seconds": round(mean(row.get("cost", 0) for row in rows), 3),
        "tokens": round(mean((row.get("rationale_tokens") or 0) + (row.get("answer_tokens") or 0) for row in rows), 1),
        "routes": _summarize_routes(rows, answers, baseline),
        "failed": [{"id": answer.item.id, "error": answer.error} for answer in answers if answer.error],
        "tool_errors": _summarize_tool_errors(rows),
        "wrong": [_describe_answer(answer) for answer in answers if answer.score < 1 and not answer.error],
        "fixed": [_describe_change(before, after) for before, after in pairs if after.score > before.score],
        "broken": [_describe_change(before, after) for before, after in pairs if after.score < before.score],
    }


def _summarize_routes(
    rows: Sequence[Row], answers: list[ScoredAnswer], baseline: list[ScoredAnswer]
) -> dict[str, dict[str, float]]:
    routes = [row.get("route", "failed") for row in rows]
    summary = {}
    for route, count in Counter(routes).most_common():
        indices = [index for index, row_route in enumerate(routes) if row_route == route]
        summary[route] = {
            "share": round(100 * count / len(rows), 2),
            "credit": round(compute_percentage(answers[index].score for index in indices), 2),
            "baseline": round(compute_percentage(baseline[index].score for index in indices), 2),
        }
    return summary


def _summarize_tool_errors(rows: Sequence[Row]) -> list[dict[str, Any]]:
    counts = Counter(entry for row in rows for entry in (row.get("tool_errors") or {}).items())
    return [{"tool": tool, "error": error, "items": count} for (tool, error), count in counts.most_common()]


def _describe_item(item: EvaluationItem) -> dict[str, str]:
    return {"id": item.id, "question": item.question, "gold": item.gold[0]}


def _describe_answer(answer: ScoredAnswer) -> dict[str, Any]:
    return _describe_item(answer.item) | {"answer": answer.answer, "score": round(answer.score, 2)}


def _describe_change(before: ScoredAnswer, after: ScoredAnswer) -> dict[str, str]:
    return _describe_item(after.item) | {"before": before.answer, "after": after.answer}
