"""Aggregation of item scores into a benchmark's official metrics. The first metric is the primary one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.evaluation.metrics import is_pope_positive

Metrics = dict[str, float]
GroupKey = Callable[[EvaluationItem], str]
_MME_COGNITION_TASKS = {"commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"}


@dataclass(frozen=True)
class ScoredAnswer:
    """The `answer` to `item`, with its score.

    Attributes:
        score: From 0 to 1. A judge's grade is scaled to that range.
        error: Why the item failed. A failed item scores 0 and is still counted.
        is_unanswered: The answer is empty or null, so it is neither a yes nor a no.
        reference_score: The judge's score for the reference answer, if the rubric asks for one.
    """

    item: EvaluationItem
    answer: str
    score: float
    error: str = ""
    is_unanswered: bool = False
    reference_score: float = 1.0


def compute_percentage(values: Iterable[float]) -> float:
    """Return 100 times the mean of `values`, or 0 if there are none."""
    return 100 * mean(list(values) or [0])


def _compute_mean_score(rows: Iterable[ScoredAnswer]) -> float:
    return compute_percentage(row.score for row in rows)


def _group_rows(rows: Iterable[ScoredAnswer], key: GroupKey) -> dict[str, list[ScoredAnswer]]:
    """Group `rows` by `key`, without those whose key is empty."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row.item)].append(row)
    groups.pop("", None)
    return groups


def _group_by_category(rows: Iterable[ScoredAnswer]) -> dict[str, list[ScoredAnswer]]:
    return _group_rows(rows, lambda item: item.category)


def _compute_group_accuracy(rows: Sequence[ScoredAnswer], key: GroupKey = lambda item: item.group_id) -> float:
    """Return the percentage of groups in which every answer is correct."""
    return compute_percentage(all(row.score == 1 for row in group) for group in _group_rows(rows, key).values())


def aggregate_accuracy(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the mean score of `rows`, overall and for each category."""
    by_category = {name: _compute_mean_score(group) for name, group in _group_by_category(rows).items()}
    by_category.pop("accuracy", None)
    return {"accuracy": _compute_mean_score(rows), **by_category}


def aggregate_anls(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the average normalized Levenshtein similarity of `rows`, overall and for each category."""
    return {"anls" if name == "accuracy" else name: value for name, value in aggregate_accuracy(rows).items()}


def _aggregate_with_gap(rows: Sequence[ScoredAnswer], first_category: str, second_category: str) -> Metrics:
    metrics = aggregate_accuracy(rows)
    if first_category in metrics and second_category in metrics:
        metrics["gap"] = metrics[first_category] - metrics[second_category]
    return metrics


def aggregate_gqa_ood(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the accuracy of `rows` on head and tail answers, and their gap."""
    return _aggregate_with_gap(rows, "head", "tail")


def aggregate_pairs(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the accuracy of `rows` on originals, on counterfactuals and on whole pairs."""
    return _aggregate_with_gap(rows, "original", "counterfactual") | {"both_right": _compute_group_accuracy(rows)}


def aggregate_pope(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the binary classification metrics of `rows`, averaged over POPE's splits."""
    rows_by_split = defaultdict(list)
    for row in rows:
        for name in row.item.category.split(","):
            rows_by_split[name.strip()].append(row)
    splits = [_compute_binary_metrics(split) for split in rows_by_split.values()]
    return {name: mean(split[name] for split in splits) for name in splits[0]}


def _compute_binary_metrics(rows: Sequence[ScoredAnswer]) -> Metrics:
    predicted_positives = [row for row in rows if not row.is_unanswered and is_pope_positive(row.answer)]
    precision = _compute_mean_score(predicted_positives)
    recall = _compute_mean_score(row for row in rows if row.item.gold[0] == "yes")
    return {
        "f1": 2 * precision * recall / (precision + recall or 1),
        "accuracy": _compute_mean_score(rows),
        "precision": precision,
        "recall": recall,
        "yes_share": 100 * len(predicted_positives) / len(rows),
    }


def aggregate_mme(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return MME's score (accuracy plus per-image accuracy) for each task in `rows`, and the two sums."""
    tasks = _group_by_category(rows)
    scores = {name: _compute_mean_score(task) + _compute_group_accuracy(task) for name, task in tasks.items()}
    cognition = sum(score for name, score in scores.items() if name in _MME_COGNITION_TASKS)
    return {"perception": sum(scores.values()) - cognition, "cognition": cognition, **scores}


def aggregate_circular(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return MMBench's circular accuracy of `rows`: a question counts only if every rotation is correct."""
    return {"accuracy": _compute_group_accuracy(rows), "single_rotations": _compute_mean_score(rows)}


def aggregate_hallusionbench(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the accuracy of `rows` per question, per figure and per question pair."""
    figure_accuracy = _compute_group_accuracy(rows, lambda item: item.metadata["figure"])
    return aggregate_accuracy(rows) | {"figure": figure_accuracy, "pair": _compute_group_accuracy(rows)}


def aggregate_llava_bench(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the mean score of `rows` relative to the mean score of the reference answers."""
    groups = {"score": rows, **_group_by_category(rows)}
    return {
        name: _compute_mean_score(group) / mean(row.reference_score for row in group) for name, group in groups.items()
    }


def aggregate_mmhal(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the mean grade of `rows`, from 0 to 6, and the percentage of grades below 3."""
    hallucination_rate = compute_percentage(row.score < 0.5 for row in rows)
    return {"score": 6 * mean(row.score for row in rows), "hallucination": hallucination_rate}


def aggregate_bingo(rows: Sequence[ScoredAnswer]) -> Metrics:
    """Return the mean grade of `rows`, from 1 to 5, overall and for each category."""
    return {name.replace("accuracy", "score"): 1 + 4 * value / 100 for name, value in aggregate_accuracy(rows).items()}
