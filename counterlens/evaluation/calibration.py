"""Fits a profile for one model, on questions with known answers or on the pairs of a store."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from counterlens.agents.candidates import QuestionType
from counterlens.agents.decision import align_streams
from counterlens.agents.prediction import Prediction
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.errors import InputError, SetupError
from counterlens.evaluation.fitting import MIN_QUESTIONS, Observation, fit_calibrators
from counterlens.evaluation.runner import EvaluationRunner, expand_method_settings
from counterlens.evaluation.tasks import Task, sample_items
from counterlens.execution.values import EvidenceSource
from counterlens.graph.builder import build_graph
from counterlens.graph.compiled import CounterlensGraph, get_max_concurrency
from counterlens.graph.context import GraphContext
from counterlens.graph.profile import Profile
from counterlens.graph.settings import Settings
from counterlens.graph.state import State
from counterlens.retrieval.store import PairStore
from counterlens.runtime.jobs import ProgressCallback, run_jobs

RATIONALE_WEIGHTS = (0.1, 0.3, 0.5, 1.0, 2.0)
SHOT_COUNTS = (1, 2)
WRITER_QUESTION_COUNT = 160  # on which a writer's λ and the number of pairs are chosen


def load_store_items(directory: Path) -> list[EvaluationItem]:
    """Return both sides of every pair of the store in `directory`, as items of one group a pair."""
    store = PairStore(directory)
    return [
        EvaluationItem(
            f"{pair.id}-{name}",
            (store.get_image_path(side.image),),
            side.question,
            (side.answer,),
            category=name,
            group_id=pair.id,
        )
        for pair in store
        for name, side in pair.sides.items()
    ]


@dataclass(frozen=True)
class Calibration:
    """Fits a profile for the model of `context` on `items`, which `task` scores.

    Attributes:
        writer_question_count: The number of items on which the rationale writer's λ is chosen. 0 keeps it.
        on_progress: Receives the number of finished and of all questions.
    """

    task: Task
    items: Sequence[EvaluationItem]
    context: GraphContext
    writer_question_count: int = WRITER_QUESTION_COUNT
    on_progress: ProgressCallback | None = None

    def fit_profile(self) -> Profile:
        """Return the fitted profile. What the items are too few to fit keeps its present value."""
        context = self.context
        if self.task.needs_judge or context.answers_remotely:
            raise SetupError("calibrating needs a local model, and a benchmark that is scored without a judge")
        observations = self.collect_observations()
        question_count = sum(observation.source is None for observation in observations)
        if question_count < MIN_QUESTIONS:
            raise InputError(
                f"only {question_count} questions could be used; calibrating needs {MIN_QUESTIONS} or more"
            )
        direct, evidence = fit_calibrators(observations)
        profile = context.profile
        update: dict[str, Any] = {
            "model": context.model_name,
            "fingerprint": context.get_model_fingerprint(),
            "direct": profile.direct | direct,
            "evidence": profile.evidence | evidence,
            "shots": context.shots,
        }
        if self.writer_question_count:
            update["shots"], weight = self._select_writer_settings()
            update["rationale_weights"] = profile.rationale_weights | {context.writer_name: weight}
        return profile.model_copy(update=update)

    def collect_observations(self) -> list[Observation]:
        """Run `auto` on every item, and return what its glance and its evidence said."""
        overrides = {
            "method": "auto",
            "early_exit": False,
            "brief": True,
            "rationale_model": None,
            "rationale_kind": None,
        }
        settings = self.context.settings.model_copy(update=overrides | {"temperature": 0.0, "rationale_weight": None})
        graph = build_graph(settings, context=self.context)
        jobs = [(item.id, item) for item in sorted(self.items, key=lambda item: str(item.images))]
        observations_by_id = {}
        for item_id, observations in run_jobs(jobs, partial(self._observe, graph), (), get_max_concurrency()):
            observations_by_id[item_id] = observations
            if self.on_progress:
                self.on_progress(len(observations_by_id), len(jobs))
        return [observation for item_id in sorted(observations_by_id) for observation in observations_by_id[item_id]]

    def _observe(self, graph: CounterlensGraph, item: EvaluationItem) -> list[Observation]:
        request = {"images": item.load_images(), "question": item.question, "choices": list(item.choices)}
        state: Any = graph.invoke(request, output_keys=list(State.__annotations__))
        if not state["glance"]:
            return []
        prediction = Prediction.from_json(state["glance"])
        execution = state["execution"] or {}
        streams: list[tuple[dict, EvidenceSource | None, float]] = [({}, None, 0.0)]
        if state["route"] == "evidence" and "candidates" in execution:
            streams.append(
                (dict(execution["candidates"]), EvidenceSource(execution["source"]), execution["reliability"])
            )
        observations = []
        for probabilities, source, reliability in streams:
            scores = align_streams(prediction, probabilities)
            correctness = [
                self.task.score_result(item, {"value": value, "answer": str(value)}).score for value in scores.values
            ]
            if prediction.question_type != QuestionType.BOOLEAN or any(correctness):
                is_deciding = source is not None or len(streams) == 1
                observations.append(Observation(item.cluster, scores, correctness, source, reliability, is_deciding))
        return observations

    def _select_writer_settings(self) -> tuple[int, float]:
        """Return the number of pairs and the λ with which `full` scores best. Ties go to fewer and smaller."""
        settings = self.context.settings
        items = sample_items(self.items, self.writer_question_count, 0)
        scores = {}
        for shot_count in SHOT_COUNTS if settings.shots is None else [settings.shots]:
            candidate_settings: Settings = settings.model_copy(update={"shots": shot_count, "brief": True})
            settings_by_name = expand_method_settings(candidate_settings, ["full"], RATIONALE_WEIGHTS)
            with tempfile.TemporaryDirectory() as directory:
                results = EvaluationRunner(items, settings_by_name).run(Path(directory), progress=self.on_progress)
            for weight, rows in zip(RATIONALE_WEIGHTS, results.values(), strict=True):
                scores[shot_count, weight] = mean(scored.score for scored in self.task.score_results(items, rows))
        return max(scores, key=scores.__getitem__)
