"""The latency of selecting two examples from large stores, compared with a Biopython scan of every pair.

    python -m benchmarks.retrieval STORE [STORE ...]

The large stores repeat the given stores' pairs under new entities, values and image digests.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from Bio.Align import PairwiseAligner

from counterlens.programs.ontology import ATTRIBUTES, CATEGORIES
from counterlens.programs.pairs import Pair
from counterlens.programs.schema import get_function_names
from counterlens.retrieval.embeddings import embed_text
from counterlens.retrieval.selectors import AlignmentSelector
from counterlens.retrieval.store import PairStore, get_parameter_string

SLOT_VOCABULARY = {
    "name": [noun for members in CATEGORIES.values() for noun in members],
    "value": [value for values in ATTRIBUTES.values() for value in values],
}


def randomize_arguments(program, rng):
    def sample_arguments(step):
        slots = zip(step.signature.args, step.args, strict=True)
        return tuple(rng.choice(SLOT_VOCABULARY[slot]) if slot in SLOT_VOCABULARY else value for slot, value in slots)

    return tuple(step.model_copy(update={"args": sample_arguments(step)}) for step in program)


def fill_store(store, source_pairs, size, rng):
    """Add variants of `source_pairs` until `store` has `size` pairs, and return their function sequences."""
    sequences = []
    while len(store) < size:
        examples = [rng.choice(source_pairs).original for _ in range(min(20_000, size - len(store)))]
        pairs = []
        for example in examples:
            update = {"image": f"{rng.getrandbits(256):064x}", "program": randomize_arguments(example.program, rng)}
            pairs.append(Pair(original=example.model_copy(update=update)))
        store.add(pairs)
        sequences += [list(get_function_names(example.program)) for example in examples]
    return sequences


def time_call(function, *arguments):
    """Return the result of `function`, and its duration in milliseconds."""
    start_time = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - start_time)


def scan_sequences(sequences, program):
    aligner = PairwiseAligner(mode="global", match_score=1, mismatch_score=-1, gap_score=-1)
    functions = list(get_function_names(program))
    return sorted((aligner.score(functions, sequence) for sequence in sequences), reverse=True)[:2]


def benchmark_store(directory, sequences, queries):
    warmup_selector = AlignmentSelector(PairStore(directory))
    for query in queries:  # fills the store's embedding cache, which later runs reuse
        warmup_selector.select(query, 2)
        embed_text(get_parameter_string(query))
    selector, open_latency = time_call(lambda: AlignmentSelector(PairStore(directory)))
    selections, latencies = zip(*(time_call(selector.select, query, 2) for query in queries), strict=True)
    scan_queries = queries[: max(1, 400_000 // len(sequences))]
    scan_results = [time_call(scan_sequences, sequences, query) for query in scan_queries]
    match_count = sum(
        [score for _, score in selection] == expected_scores
        for selection, (expected_scores, _) in zip(selections, scan_results, strict=False)
    )
    scan_latency = median(latency for _, latency in scan_results)
    row = open_latency, median(latencies), quantiles(latencies, n=20)[-1], scan_latency
    columns = "".join(f"{value:>11.2f}" for value in row)
    print(f"{len(sequences):>9,}{columns}{match_count:>8} of {len(scan_queries)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[44_604, 1_000_000])
    options = parser.parse_args()
    rng = random.Random(0)
    source_pairs = [pair for directory in options.stores for pair in PairStore(directory)]
    queries = [randomize_arguments(rng.choice(source_pairs).original.program, rng) for _ in range(200)]
    print(f"{'pairs':>9}{'open ms':>11}{'median ms':>11}{'p95 ms':>11}{'scan ms':>11}  same scores")
    sequences = []
    with tempfile.TemporaryDirectory() as directory:
        for size in options.sizes:
            sequences += fill_store(PairStore(Path(directory), create=True), source_pairs, size, rng)
            benchmark_store(Path(directory), sequences, queries)


if __name__ == "__main__":
    main()
