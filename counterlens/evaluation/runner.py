"""Runs several methods on the same items, into a directory from which a later run resumes."""

import argparse
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from counterlens.batch.answers_file import AnswersFile, ResumeMode, Row, hash_questions
from counterlens.batch.runner import answer_with_graph, split_into_blocks
from counterlens.datasets.embedded_images import get_image_name
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.questions import Question
from counterlens.decoders.combiners import create_red_combiner
from counterlens.errors import InputError
from counterlens.evaluation.leaks import check_store_leakage
from counterlens.evaluation.response_cache import ResponseCache
from counterlens.graph.builder import build_graph
from counterlens.graph.context import GraphContext
from counterlens.graph.methods import METHODS
from counterlens.graph.settings import Settings
from counterlens.retrieval.store import PairStore
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock
from counterlens.runtime.ray_executor import map_distributed

BLOCK_SIZE = 128  # every method answers one block before the next starts, while the block's images are cached


def expand_method_settings(
    settings: Settings, methods: Sequence[str], weights: Sequence[float] = ()
) -> dict[str, Settings]:
    """Return `settings` for each of `methods`, by name. A method that has a λ gets an entry for each of `weights`.

    A method may be followed by options that apply to it alone, as in "direct --brief --image-edge 512".
    """
    settings_by_name = {}
    for method in methods:
        name = " ".join(method.split())
        overrides = _parse_method(method)
        fields = dict(settings) | overrides
        method_settings = Settings.model_validate(fields)
        has_free_weight = METHODS[method_settings.method].uses_rationale_weight and "rationale_weight" not in overrides
        if not (weights and has_free_weight):
            settings_by_name[name] = method_settings
            continue
        for weight in weights:
            settings_by_name[f"{name} λ={weight:g}"] = Settings.model_validate(fields | {"rationale_weight": weight})
    return settings_by_name


def _parse_method(text: str) -> dict[str, Any]:
    """Return the `Settings` fields that `text` sets: a method's name, then command-line options."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("method")
    parser.add_argument("--lambda", dest="rationale_weight")
    for name, field in Settings.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        if field.annotation is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        elif name != "method":
            parser.add_argument(flag, action="append" if isinstance(field.default, tuple) else "store")
    try:
        return vars(parser.parse_args(shlex.split(text)))
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(f"the method {text!r}: {error}") from error


@dataclass(frozen=True)
class EvaluationRunner:
    """Answers `items` under each entry of `settings_by_name`."""

    items: Sequence[EvaluationItem]
    settings_by_name: dict[str, Settings]

    def run(
        self,
        output_directory: Path,
        resume_mode: ResumeMode = ResumeMode.VERIFY,
        progress: ProgressCallback | None = None,
        worker_count: int | None = None,
    ) -> dict[str, list[Row]]:
        """Return each method's result rows, in the order of the items.

        Args:
            output_directory: Receives one answers file for each method.
            resume_mode: What to do with the answers of an earlier run.
            progress: Called after each answer.
            worker_count: The number of Ray workers. None answers in this process.
        """
        self._validate_items()
        questions = [_create_question(item) for item in self.items]
        question_digests = hash_questions(questions)
        paths = {name: output_directory / _get_file_name(name) for name in self.settings_by_name}
        if len(set(paths.values())) < len(paths):
            raise InputError(f"two of the methods {', '.join(paths)} would share an answers file; drop one")
        output_directory.mkdir(parents=True, exist_ok=True)
        with acquire_writer_lock(output_directory / "answers"):
            files = {
                name: AnswersFile(paths[name], question_digests, GraphContext(settings), resume_mode)
                for name, settings in self.settings_by_name.items()
            }
            jobs = [
                {name: file.select_unanswered(block) for name, file in files.items()}
                for block in split_into_blocks(questions, BLOCK_SIZE)
            ]
            jobs = [job for job in jobs if any(job.values())]
            total_count = len(questions) * len(files)
            completed_count = total_count - sum(len(pending) for job in jobs for pending in job.values())
            for name, row in map_distributed(partial(EvaluationWorker, self.settings_by_name), jobs, worker_count):
                files[name].add_row(row)
                completed_count += 1
                if progress:
                    progress(completed_count, total_count)
            return {name: file.finalize(questions) for name, file in files.items()}

    def describe_settings(self, name: str) -> dict[str, Any]:
        """Return the settings of the entry `name` that are not defaults, with the models that they select."""
        context = GraphContext(self.settings_by_name[name])
        fields = context.settings.model_dump(mode="json", exclude_defaults=True, exclude={"model", "rationale_model"})
        models = {"model": context.model_name}
        if context.settings.rationale_model:
            models["rationale_model"] = context.writer_name
        return {"method": context.settings.method, **models, **fields}

    def _validate_items(self) -> None:
        if item := next((item for item in self.items if not item.question), None):
            raise InputError(f"the row with id {item.id} has no question; such a file serves only `counterlens score`")
        if item := next((item for item in self.items if not (item.images or item.is_text_only)), None):
            raise InputError(f"the question with id {item.id} has no image; name one in its column `image`")
        store_directories = {
            settings.store
            for settings in self.settings_by_name.values()
            if settings.store and METHODS[settings.method].uses_planner
        }
        for directory in store_directories:
            check_store_leakage(PairStore(directory), self.items)


def _create_question(item: EvaluationItem) -> Question:
    image_names = tuple(map(get_image_name, item.images))
    return Question(item.id, item.images, item.question, item.rationale, item.choices, image_names)


def _get_file_name(name: str) -> str:
    """Return red-0.5.jsonl for "red λ=0.5", and direct-brief.jsonl for "direct --brief"."""
    return re.sub(r"[^\w.]+", "-", name.replace("λ=", "")) + ".jsonl"


class EvaluationWorker:
    """Holds a graph for each entry of `settings_by_name`. Graphs on the same model share a response cache."""

    def __init__(self, settings_by_name: dict[str, Settings]) -> None:
        red_combiners = {
            create_red_combiner(settings.rationale_weight)
            for settings in settings_by_name.values()
            if METHODS[settings.method].combiner == "red" and settings.rationale_weight is not None
        }
        caches: dict[Hashable, ResponseCache] = defaultdict(lambda: ResponseCache(tuple(red_combiners)))
        self._graphs = {}
        for name, settings in settings_by_name.items():
            cache = caches[settings.precision, settings.device, settings.remote_url]  # a cache key has only the name
            self._graphs[name] = build_graph(context=GraphContext(settings, wrap_model=cache.wrap_model))

    def __call__(self, job: dict[str, list[Question]]) -> Iterator[tuple[str, Row]]:
        """Answer `job`. A row's `cost` is the time since the previous row, so that costs sum to the wall time."""
        previous_time = time.perf_counter()
        for name, questions in job.items():
            for row in answer_with_graph(self._graphs[name], questions):
                current_time = time.perf_counter()
                yield name, row | {"cost": round(current_time - previous_time, 4)}
                previous_time = current_time
