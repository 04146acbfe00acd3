"""Samples training batches of original and counterfactual examples."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from counterlens.agents.planner.network import PlannerConfig
from counterlens.agents.planner.operations import get_slots
from counterlens.agents.planner.tokenization import MAX_SPAN_LENGTH, find_copy_indices
from counterlens.programs.schema import CLOSED_ARGUMENTS
from counterlens.training.augmentation import add_typing_noise, create_counterfactual
from counterlens.training.dataset import DatasetItem, TrainingExample
from counterlens.training.grammar import Grammar
from counterlens.training.scene_examples import sample_scene_example
from counterlens.training.vocabulary import Vocabulary

ExamplePair = tuple[TrainingExample, TrainingExample]

DATASET_FRACTION = 0.3
SCENE_FRACTION = 0.08  # the grammar generates the remainder
TYPING_NOISE_PROBABILITY = 0.3
_BATCHES_PER_BUCKET = 6  # sampled together and sorted by length, to reduce padding
_MAX_VOCABULARY_SAMPLES = 30_000  # examples from which a planner's words and phrases are counted
_MAX_KNOWN_WORDS = 3000
_MAX_PHRASES = 1000


class BatchSampler:
    """Mixes the dataset's `items` with examples that are generated from `vocabulary`."""

    def __init__(self, items: Sequence[DatasetItem], vocabulary: Vocabulary) -> None:
        self.items = items
        self.vocabulary = vocabulary
        self.grammar = Grammar(vocabulary)
        self._get_bucket = lru_cache(maxsize=1)(self._sample_bucket)

    def get_batch(self, seed: int, step: int, batch_size: int) -> list[ExamplePair]:
        """Return `batch_size` pairs, which `seed` and `step` determine."""
        bucket_index, batch_index = divmod(step, _BATCHES_PER_BUCKET)
        return self._get_bucket(seed, bucket_index, batch_size)[batch_index]

    def sample_pair(self, rng: random.Random) -> ExamplePair:
        """Return an original and its counterfactual, sampled with `rng`. Each may have typing noise."""
        item = self._sample_item(rng)
        counterfactual = item.counterfactual or create_counterfactual(item.original, self.vocabulary, rng)
        return self._maybe_add_noise(item.original, rng), self._maybe_add_noise(counterfactual, rng)

    def build_planner_config(self, rng: random.Random, steps: int) -> PlannerConfig:
        """Return a config with the frequent words, and the parameters that cannot be copied, for a run of `steps`."""
        examples = [self._sample_item(rng).original for _ in range(min(_MAX_VOCABULARY_SAMPLES, 100 * steps))]
        word_counts = Counter(
            word for example in examples for word in example.words if word.isascii() and word.isalpha()
        )
        phrase_counts = Counter(
            (slot, parameter)
            for example in dict.fromkeys(examples)
            for slot, parameter in zip(get_slots(example.operations), example.parameters or (), strict=False)
            if len(parameter.split()) <= MAX_SPAN_LENGTH and not find_copy_indices(parameter, example.words)
        )
        closed_phrases = [(slot, value) for slot, values in CLOSED_ARGUMENTS.items() for value in values]
        phrases = [phrase for phrase, count in phrase_counts.most_common(_MAX_PHRASES) if count > 1]
        words = [word for word, count in word_counts.most_common(_MAX_KNOWN_WORDS) if count > 2]
        return PlannerConfig(phrases=tuple(dict.fromkeys([*closed_phrases, *phrases])), words=tuple(words))

    def _sample_bucket(self, seed: int, bucket_index: int, batch_size: int) -> list[list[ExamplePair]]:
        rng = random.Random(f"{seed} pool {bucket_index}")
        pairs = [self.sample_pair(rng) for _ in range(_BATCHES_PER_BUCKET * batch_size)]
        pairs.sort(key=lambda pair: max(len(example.words) for example in pair))
        batches = [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
        return rng.sample(batches, len(batches))

    def _sample_item(self, rng: random.Random) -> DatasetItem:
        uniform_sample = rng.random()
        if uniform_sample < DATASET_FRACTION and self.items:
            return rng.choice(self.items)
        if uniform_sample > 1 - SCENE_FRACTION:
            return DatasetItem(sample_scene_example(self.vocabulary, rng))
        return DatasetItem(*self.grammar.sample_pair(rng))

    def _maybe_add_noise(self, example: TrainingExample, rng: random.Random) -> TrainingExample:
        return add_typing_noise(example, self.grammar, rng) if rng.random() < TYPING_NOISE_PROBABILITY else example
