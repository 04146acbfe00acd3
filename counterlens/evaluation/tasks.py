"""The benchmark registry: each task's loader, scorer and aggregation."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from counterlens.datasets import benchmarks, labeled_tables
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.questions import check_ids
from counterlens.datasets.tables import TABLE_SUFFIXES
from counterlens.errors import CounterlensError, InputError, SetupError, format_error
from counterlens.evaluation import aggregation, metrics
from counterlens.evaluation.aggregation import Metrics, ScoredAnswer
from counterlens.evaluation.judge import Grade
from counterlens.evaluation.predictions import get_prediction, is_correctly_absent

Judge = Callable[[str, EvaluationItem, str], Grade]  # from a rubric name, an item and its answer
Scorer = Callable[[str, Sequence[str]], float]  # from an answer and the gold answers
MAX_JUDGE_CONCURRENCY = 8
SAMPLE_CHUNK_SIZE = 8  # questions of one image that are sampled together, so that they share its encoding


@dataclass(frozen=True)
class Task:
    """A benchmark.

    Attributes:
        scorer: Scores an answer against the gold answers; or the name of a judge's rubric.
        aggregate: Computes the metrics from the scored answers.
        native_loader: Reads the benchmark's own format, if it has one.
        table_loader: Reads CSV, TSV, .xlsx and Parquet, and any other file if there is no `native_loader`.
        category_scorers: Replace `scorer` for the items of some categories.
    """

    scorer: Scorer | str
    aggregate: Callable[[Sequence[ScoredAnswer]], Metrics] = aggregation.aggregate_accuracy
    native_loader: Callable[[Path, Path], Iterator[EvaluationItem]] | None = None
    table_loader: Callable[[Path, Path | None], Iterator[EvaluationItem]] | None = labeled_tables.load_labeled_table
    category_scorers: Mapping[str, Scorer] = field(default_factory=dict)

    @property
    def needs_judge(self) -> bool:
        """Whether a judge grades the answers."""
        return isinstance(self.scorer, str)

    def load_items(self, gold_path: Path, image_directory: Path | None = None) -> list[EvaluationItem]:
        """Read `gold_path`. By default its images are beside it, or in images/ beside it."""
        try:
            items = list(self._iterate_items(gold_path, image_directory))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{gold_path}: not in this benchmark's format ({format_error(error)})") from error
        check_ids([item.id for item in items], gold_path)
        return items

    def validate_judge(self, judge: Judge | None) -> None:
        """Raise `SetupError` if the task needs a judge and `judge` is None."""
        if self.needs_judge and judge is None:
            raise SetupError(f"{self.scorer} is graded by a model; name one with --judge provider:name")

    def score_results(
        self, items: Sequence[EvaluationItem], results: Sequence[Mapping[str, Any]], judge: Judge | None = None
    ) -> list[ScoredAnswer]:
        """Score each of `results` against its entry of `items`. Calls to `judge` run concurrently."""
        with ThreadPoolExecutor(MAX_JUDGE_CONCURRENCY if judge else 1) as pool:
            return list(pool.map(self.score_result, items, results, [judge] * len(items)))

    def score_result(self, item: EvaluationItem, result: Mapping[str, Any], judge: Judge | None = None) -> ScoredAnswer:
        """Score the `value` of a graph's `result`. Its `answer` is scored if it has none, or if `judge` grades it."""
        if result.get("error"):
            return ScoredAnswer(item, "", 0.0, str(result["error"]), is_unanswered=True)
        if self.needs_judge:
            return self.score_answer(item, result["answer"], judge)
        if is_correctly_absent(item, result):
            return ScoredAnswer(item, "", 1.0, is_unanswered=True)
        return self.score_answer(item, get_prediction(item, result))

    def score_answer(self, item: EvaluationItem, answer: str, judge: Judge | None = None) -> ScoredAnswer:
        """Score the text `answer` to `item`, with `judge` if the task needs one."""
        if isinstance(self.scorer, str):
            assert judge, "call validate_judge first"
            try:
                score, reference_score = judge(self.scorer, item, answer)
            except CounterlensError as error:
                return ScoredAnswer(item, answer, 0.0, str(error))
            return ScoredAnswer(item, answer, score, reference_score=reference_score)
        if not answer.strip():
            return ScoredAnswer(item, answer, 0.0, is_unanswered=True)
        scorer = self.category_scorers.get(item.category, self.scorer)
        return ScoredAnswer(item, answer, scorer(answer, item.gold))

    def _iterate_items(self, gold_path: Path, image_directory: Path | None) -> Iterator[EvaluationItem]:
        if self.native_loader and gold_path.suffix.lower() not in TABLE_SUFFIXES:
            parent = gold_path if gold_path.is_dir() else gold_path.parent
            default_directory = parent / "images" if (parent / "images").is_dir() else parent
            return self.native_loader(gold_path, image_directory or default_directory)
        if self.table_loader is None:
            raise InputError(f"{gold_path}: this benchmark's metrics need fields of its own JSON files; give those")
        return self.table_loader(gold_path, image_directory)


_ANLS = Task(metrics.score_anls, aggregation.aggregate_anls)
_NORMALIZED_MATCH = Task(metrics.score_normalized_match)

TASKS = {
    "custom": _NORMALIZED_MATCH,
    "pairs": Task(metrics.score_normalized_match, aggregation.aggregate_pairs),
    "gqa": Task(metrics.score_exact_match),
    "gqa-ood": Task(metrics.score_exact_match, aggregation.aggregate_gqa_ood, benchmarks.load_gqa_ood, None),
    "textvqa": Task(metrics.score_vqa_accuracy, native_loader=benchmarks.load_textvqa),
    "vqa-cp": Task(metrics.score_vqa_accuracy, native_loader=benchmarks.load_vqa_cp),
    "pope": Task(metrics.score_pope, aggregation.aggregate_pope, benchmarks.load_pope, labeled_tables.load_pope_table),
    "mme": Task(metrics.score_mme, aggregation.aggregate_mme, benchmarks.load_mme, labeled_tables.load_mme_table),
    "seed": Task(
        metrics.score_choice_letter,
        native_loader=benchmarks.load_seed,
        table_loader=labeled_tables.load_multiple_choice_table,
    ),
    "scienceqa": Task(
        metrics.score_choice_letter,
        native_loader=benchmarks.load_scienceqa,
        table_loader=labeled_tables.load_multiple_choice_table,
    ),
    "mmbench": Task(
        metrics.score_choice_letter, aggregation.aggregate_circular, table_loader=labeled_tables.load_mmbench_table
    ),
    "hallusionbench": Task(
        metrics.score_normalized_match, aggregation.aggregate_hallusionbench, benchmarks.load_hallusionbench, None
    ),
    "docvqa": _ANLS,
    "stvqa": _ANLS,
    "chartqa": Task(metrics.score_relaxed_accuracy),
    "sroie": Task(metrics.score_anls, category_scorers={"date": metrics.score_date, "total": metrics.score_amount}),
    "openalpr": Task(metrics.score_alphanumeric_match),
    "tabmwp": Task(metrics.score_rounded_match),
    "clevr": _NORMALIZED_MATCH,
    "vlms-are-biased": _NORMALIZED_MATCH,
    "mm-vet": Task("mm-vet", native_loader=benchmarks.load_mm_vet),
    "llava-bench": Task("llava-bench", aggregation.aggregate_llava_bench, benchmarks.load_llava_bench, None),
    "mmhal": Task("mmhal", aggregation.aggregate_mmhal, benchmarks.load_mmhal, None),
    "bingo": Task("bingo", aggregation.aggregate_bingo, benchmarks.load_bingo, None),
}


def get_task(name: str) -> Task:
    """Return the task called `name`, ignoring case."""
    if name.lower() not in TASKS:
        raise InputError(f"{name} is not a benchmark; use one of {', '.join(TASKS)}")
    return TASKS[name.lower()]


def sample_items(items: Sequence[EvaluationItem], limit: int | None, seed: int) -> list[EvaluationItem]:
    """Return a uniform sample of `limit` of `items`, without splitting a group.

    For one `seed`, a larger `limit` extends the sample of a smaller one.
    """
    rng = random.Random(seed)
    clusters = defaultdict(list)
    for item in rng.sample(items, len(items)):
        clusters[item.cluster].append(item)
    chunks: list[Sequence[EvaluationItem]] = []
    for cluster in clusters.values():
        chunks += [cluster] if cluster[0].group_id else batched(cluster, SAMPLE_CHUNK_SIZE, strict=False)
    sample: list[EvaluationItem] = []
    for chunk in rng.sample(chunks, len(chunks)):
        remaining_count = (limit or len(items)) - len(sample)
        if remaining_count > 0:
            sample += chunk if chunk[0].group_id else chunk[:remaining_count]
    return sample
