"""The example selection strategies of CoCT's baselines and ablations."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from scipy.cluster.vq import kmeans2

from counterlens.agents.prompts import FewShotExample, PromptTemplates
from counterlens.decoders.base import TextGenerator
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.programs.pairs import Pair
from counterlens.retrieval.index import TextIndex, get_embeddings
from counterlens.retrieval.store import PairStore

MAX_POOL_SIZE = 5000
OVERSAMPLING_FACTOR = 4  # ranked pairs for each requested one, since some may show the test image
UNCERTAINTY_QUESTION_COUNT = 32
UNCERTAINTY_SAMPLE_COUNT = 5
MAX_REASONING_TOKENS = 48


@dataclass(frozen=True)
class BaselineSelectors:
    """Ranks the training pairs of `store` without alignment.

    Args:
        store: The pair store.
        pair_count: The number of pairs that the prompt takes.
        get_model: Returns the model that AutoCoT and Active Prompting query.
        prompts: The prompt templates.
        load_examples: Loads the sides of a pair.
    """

    store: PairStore
    pair_count: int
    get_model: Callable[[], TextGenerator]
    prompts: PromptTemplates
    load_examples: Callable[[Pair], list[FewShotExample]]

    def rank_pairs(self, strategy: str, question: str) -> list[Pair]:
        """Return pairs for `question`, best first, by the `Method.example_strategy` named `strategy`."""
        ranked_count = OVERSAMPLING_FACTOR * self.pair_count
        match strategy:
            case "random":
                return random.Random(question).sample(self._pool, min(len(self._pool), ranked_count))
            case "knowledge":
                return [self._pool[index] for index, _ in self._knowledge_index.search(question, ranked_count)]
            case "clusters":
                return self._cluster_representatives
            case "uncertain":
                return self._pairs_by_uncertainty
        raise ValueError(f"unknown example strategy {strategy!r}")

    def add_generated_reasoning(self, example: FewShotExample) -> FewShotExample:
        """Return `example` with the model's own chain of thought as its knowledge, as AutoCoT does."""
        text = self.prompts.fill("step-by-step", question=example.example.question)
        output = self.get_model().generate(
            create_user_prompt(example.image, text), SamplingParams(MAX_REASONING_TOKENS)
        )
        reasoning = " ".join(output.text.split())
        return replace(example, example=example.example.model_copy(update={"knowledge": reasoning}))

    @cached_property
    def _pool(self) -> list[Pair]:
        indices = random.Random(0).sample(range(len(self.store)), min(MAX_POOL_SIZE, len(self.store)))
        return [pair for pair in map(self.store.get_pair_at, indices) if pair.split == "train"]

    @cached_property
    def _knowledge_index(self) -> TextIndex:
        texts = [pair.original.knowledge or pair.original.question for pair in self._pool]
        return TextIndex(self.store.directory, texts)

    @cached_property
    def _cluster_representatives(self) -> list[Pair]:
        """AutoCoT: the question nearest to each cluster's centroid."""
        if len(self._pool) <= self.pair_count:
            return self._pool
        embeddings = get_embeddings([pair.original.question for pair in self._pool], self.store.directory)
        centroids, _ = kmeans2(embeddings, self.pair_count, minit="++", rng=0)
        return [self._pool[index] for index in (centroids @ embeddings.T).argmax(1)]

    @cached_property
    def _pairs_by_uncertainty(self) -> list[Pair]:
        """Active Prompting: first the questions on which sampled answers disagree most."""
        return sorted(self._pool[:UNCERTAINTY_QUESTION_COUNT], key=self._count_distinct_answers, reverse=True)

    def _count_distinct_answers(self, pair: Pair) -> int:
        example = self.load_examples(pair)[0]
        prompt = create_user_prompt(example.image, self.prompts.fill("brief", question=example.example.question))
        answers = set()
        for seed in range(UNCERTAINTY_SAMPLE_COUNT):
            sampling_params = SamplingParams(max_tokens=6, temperature=1.0, seed=seed)
            answers.add(self.get_model().generate(prompt, sampling_params).text.lower())
        return len(answers)
