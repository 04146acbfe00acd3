"""Selects and loads the few-shot examples of a method."""

import threading
from collections.abc import Callable
from dataclasses import replace

from counterlens.agents.baseline_selectors import BaselineSelectors
from counterlens.agents.prompts import FewShotExample, PromptTemplates
from counterlens.decoders.base import TextGenerator
from counterlens.graph.methods import Method
from counterlens.programs.pairs import Pair
from counterlens.programs.schema import Program, get_function_names
from counterlens.retrieval.alignment import needleman_wunsch
from counterlens.retrieval.selectors import ExampleSelector

EXAMPLE_IMAGE_EDGE = 512


class ExampleProvider:
    """Provides the example pairs that a method puts in its prompt.

    Args:
        selector: Selects pairs by alignment, and owns the store.
        method: Names the selection strategy and the sides of a pair to show.
        pair_count: The number of pairs to select.
        image_edge: The user's limit on an image's longest edge, if any.
        get_model: Returns the answering model, which two of the baselines query.
        prompts: The prompt templates.
    """

    def __init__(
        self,
        selector: ExampleSelector,
        method: Method,
        pair_count: int,
        image_edge: int | None,
        get_model: Callable[[], TextGenerator],
        prompts: PromptTemplates,
    ) -> None:
        self.store = selector.store
        self._selector = selector
        self._method = method
        self._pair_count = pair_count
        self._image_edge = min(EXAMPLE_IMAGE_EDGE, image_edge or EXAMPLE_IMAGE_EDGE)
        self._baselines = BaselineSelectors(self.store, pair_count, get_model, prompts, self._load_sides)
        self._examples_with_reasoning: dict[str, list[FewShotExample]] = {}
        self._baseline_lock = threading.Lock()

    def select_pairs(self, program: Program, question: str, test_images: set[str]) -> list[tuple[Pair, int]]:
        """Return pairs for `question` with their alignment to `program`. None shows a digest in `test_images`."""
        strategy = self._method.example_strategy
        if strategy == "none" or not self._pair_count:
            return []
        if strategy == "aligned":
            return self._selector.select(program, self._pair_count, test_images)
        with self._baseline_lock:
            ranked_pairs = self._baselines.rank_pairs(strategy, question)
        pairs = [pair for pair in ranked_pairs if not pair.images & test_images][: self._pair_count]
        functions = get_function_names(program)
        return [(pair, needleman_wunsch(functions, get_function_names(pair.original.program))) for pair in pairs]

    def load_examples(self, pair_id: str) -> list[FewShotExample]:
        """Return the sides of the pair `pair_id` that the method shows."""
        examples = self._load_sides(self.store[pair_id])
        if self._method.example_strategy != "clusters":
            return examples
        with self._baseline_lock:
            if pair_id not in self._examples_with_reasoning:
                self._examples_with_reasoning[pair_id] = list(map(self._baselines.add_generated_reasoning, examples))
            return self._examples_with_reasoning[pair_id]

    def _load_sides(self, pair: Pair) -> list[FewShotExample]:
        examples = []
        for name, side in pair.sides.items():
            if name in self._method.sides:
                image = replace(self.store.load_image(side.image), edge=self._image_edge, persist_features=True)
                examples.append(FewShotExample(image, side))
        return examples
