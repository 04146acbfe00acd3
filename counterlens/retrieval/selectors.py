"""CoCT's example selection (section 4.2): similar function sequences, different entities."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from typing import Protocol

from counterlens.programs.ontology import get_hypernym_path
from counterlens.programs.pairs import Pair
from counterlens.programs.schema import Program, get_entity_names, get_function_names
from counterlens.retrieval.alignment import needleman_wunsch
from counterlens.retrieval.index import TextIndex
from counterlens.retrieval.store import PairStore, get_parameter_string
from counterlens.runtime.caches import MIB, MemoryCache

Tier = tuple[str, ...]  # the function sequences that have one alignment score
GroupKey = tuple[str, str]  # a function sequence and a parameter string
Candidate = tuple[str, list[str]]  # a pair's id and its entity names

MAX_DIVERSITY_CANDIDATES = 500  # pairs of a tier that are tried for new entities before repeated ones are accepted
_INITIAL_SEARCH_SIZE = 16


class ExampleSelector(Protocol):
    """Selects the example pairs for a program."""

    @property
    def store(self) -> PairStore:
        """The store that holds the selected pairs and their images."""

    def select(self, program: Program, count: int, test_images: Collection[str] = ()) -> list[tuple[Pair, int]]:
        """Return up to `count` pairs for `program` with their scores, best first.

        No pair may contain an image whose digest is in `test_images`.
        """


class AlignmentSelector:
    """An `ExampleSelector` that ranks the training pairs of `store` by Needleman-Wunsch score."""

    def __init__(self, store: PairStore) -> None:
        self.store = store
        self._sequences = store.list_function_sequences()
        self._get_tiers = lru_cache(maxsize=1024)(self._rank_sequences)
        self._index_cache: MemoryCache[tuple[list[GroupKey], TextIndex]] = MemoryCache(256 * MIB)
        self._index_lock = threading.Lock()

    def select(self, program: Program, count: int, test_images: Collection[str] = ()) -> list[tuple[Pair, int]]:
        """Return the `count` pairs best aligned with `program`, and their scores. None shows one of `test_images`."""
        selected: list[tuple[Pair, int]] = []
        used_entities = _canonicalize_names(get_entity_names(program))
        for score, tier in self._get_tiers(get_function_names(program)):
            if len(selected) == count:
                break
            candidates = self._iterate_candidates(tier, get_parameter_string(program))
            pairs = self._order_by_diversity(candidates, used_entities, set(test_images))
            selected += [(pair, score) for pair in islice(pairs, count - len(selected))]
        return selected

    def _rank_sequences(self, functions: tuple[str, ...]) -> list[tuple[int, Tier]]:
        """A store has few distinct function sequences, so each is aligned once and the ranking is exact."""
        tiers = defaultdict(list)
        for sequence in self._sequences:
            tiers[needleman_wunsch(functions, sequence.split())].append(sequence)
        return [(score, tuple(tiers[score])) for score in sorted(tiers, reverse=True)]

    def _iterate_candidates(self, tier: Tier, parameters: str) -> Iterator[Candidate]:
        """Yield the pairs of `tier` in descending order of their parameter string's similarity to `parameters`."""
        group_keys, text_index = self._get_index(tier)
        visited: set[int] = set()
        for search_size in (_INITIAL_SEARCH_SIZE, len(group_keys)):
            for index, _ in text_index.search(parameters, search_size):
                if index not in visited:
                    visited.add(index)
                    yield from self.store.iterate_examples(*group_keys[index])

    def _order_by_diversity(
        self, candidates: Iterator[Candidate], used_entities: set[str], test_images: set[str]
    ) -> Iterator[Pair]:
        """Yield the pairs that have none of `used_entities`, adding their entities to it, and then the others."""
        deferred_ids = []
        for candidate_index, (pair_id, names) in enumerate(candidates):
            entities = _canonicalize_names(names)
            if used_entities & entities:
                deferred_ids.append(pair_id)
            else:
                for pair in self._load_pairs([pair_id], test_images):
                    used_entities |= entities
                    yield pair
            if candidate_index >= MAX_DIVERSITY_CANDIDATES:
                yield from self._load_pairs(deferred_ids, test_images)
                deferred_ids.clear()
        yield from self._load_pairs(deferred_ids, test_images)

    def _load_pairs(self, pair_ids: list[str], test_images: set[str]) -> Iterator[Pair]:
        pairs = (self.store[pair_id] for pair_id in pair_ids)
        return (pair for pair in pairs if not pair.images & test_images)

    def _get_index(self, tier: Tier) -> tuple[list[GroupKey], TextIndex]:
        with self._index_lock:
            cached = self._index_cache.get(tier)
            if cached is not None:
                return cached
            group_keys = [(sequence, text) for sequence in tier for text in self.store.list_parameter_strings(sequence)]
            text_index = TextIndex(self.store.directory, [text for _, text in group_keys])
            self._index_cache.put(tier, (group_keys, text_index), text_index.nbytes)
            return group_keys, text_index


def _canonicalize_names(names: list[str]) -> set[str]:
    return {get_hypernym_path(name)[0] for name in names}
