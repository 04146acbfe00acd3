"""The default planner: CoCT's TLM, with the bundled weights or those in a directory."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import torch

from counterlens.agents.planner.base import Plan
from counterlens.agents.planner.decoding import Translation, translate_batch
from counterlens.agents.planner.encoder import get_word_encoder
from counterlens.agents.planner.network import TranslationModel
from counterlens.agents.planner.operations import assemble_program
from counterlens.agents.planner.storage import DEFAULT_PLANNER_DIRECTORY, load_model
from counterlens.agents.planner.tokenization import MAX_WORDS, SpellingCorrector, Words, split_words
from counterlens.programs.schema import OPEN_ENDED
from counterlens.runtime.compute_thread import DynamicBatcher, run_on_compute_thread
from counterlens.runtime.executors import run_on_temporary_thread

MIN_FUNCTION_CONFIDENCE = 0.4  # below it, the open-ended plan does less harm than the predicted program
_BATCH_SIZE = 64
_FALLBACK_PLAN = Plan(OPEN_ENDED, 0.0)


class TrainedPlanner:
    """A `Planner` that decodes programs with `model`. It is thread-safe.

    Example:
        >>> TrainedPlanner.load().plan("How many green frogs are there?").program
    """

    def __init__(self, model: TranslationModel) -> None:
        self.model = model
        self._encoder = get_word_encoder()
        self._corrector = SpellingCorrector(model.config.words, self._encoder.vocabulary)
        self._batcher = DynamicBatcher(self.plan_all)

    @classmethod
    def load(cls, directory: Path = DEFAULT_PLANNER_DIRECTORY) -> TrainedPlanner:
        """Load the planner that `counterlens train` wrote to `directory`, by default the bundled one."""
        return cls(run_on_temporary_thread(partial(load_model, directory)))

    def plan(self, question: str) -> Plan:
        """Return the plan for `question`. Concurrent calls are batched."""
        return self._batcher(question)

    def plan_all(self, questions: Sequence[str]) -> list[Plan]:
        """Return one plan for each of `questions`, in order."""
        texts = [self._corrector.correct_words(split_words(question)) for question in questions]
        valid_texts = {words for words in texts if 0 < len(words) <= MAX_WORDS}
        sorted_texts = sorted(valid_texts, key=lambda words: (len(words), words))  # minimizes padding
        plans: dict[Words, Plan] = {}
        for batch in batched(sorted_texts, _BATCH_SIZE, strict=False):
            translations = run_on_compute_thread(partial(self._translate_batch, batch))
            plans.update(zip(batch, map(_create_plan, translations), strict=True))
        return [plans.get(words, _FALLBACK_PLAN) for words in texts]

    @torch.inference_mode()
    def _translate_batch(self, texts: Sequence[Words]) -> list[Translation]:
        return translate_batch(self.model, self.model.shared(self._encoder(texts)), texts)


def _create_plan(translation: Translation) -> Plan:
    if translation.function_confidence < MIN_FUNCTION_CONFIDENCE:
        return _FALLBACK_PLAN
    confidence = min(translation.function_confidence * translation.parameter_confidence, 1.0)
    return Plan(assemble_program(translation.operations, translation.parameters), confidence)
