"""The time to plan and retrieve for one question, and the rate of planning in batch. Loading is excluded.

python -m benchmarks.planner_speed DATA [--store STORE]
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median, quantiles

from benchmarks.planner import load_gqa_references
from counterlens.agents.trained_planner import TrainedPlanner
from counterlens.retrieval.selectors import AlignmentSelector
from counterlens.retrieval.store import PairStore
from counterlens.synthesis.starter import load_starter_store

NUM_WARMUP_QUESTIONS = 20
NUM_SEQUENTIAL_QUESTIONS = 500
NUM_CONCURRENT_QUESTIONS = 600
NUM_EXAMPLES = 2
NUM_THREADS = 64


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path)
    options = parser.parse_args()
    questions = sorted(
        {reference.question for reference in load_gqa_references(options.data)}
    )  # a repeat would be planned only once
    random.Random(0).shuffle(questions)
    planner = TrainedPlanner.load()
    selector = AlignmentSelector(PairStore(options.store) if options.store else load_starter_store())

    def plan_and_retrieve(question):
        return selector.select(planner.plan(question).program, NUM_EXAMPLES)

    latencies = [
        1000 * measure_seconds(plan_and_retrieve, question)
        for question in questions[: NUM_WARMUP_QUESTIONS + NUM_SEQUENTIAL_QUESTIONS]
    ][NUM_WARMUP_QUESTIONS:]
    p95_latency = quantiles(latencies, n=20)[-1]
    print(f"plan and retrieve {NUM_EXAMPLES} of {len(selector.store)} pairs, {len(latencies)} questions sequentially:")
    print(f"  mean {mean(latencies):.1f} ms, median {median(latencies):.1f} ms, 95% within {p95_latency:.1f} ms")
    rate = len(questions) / measure_seconds(planner.plan_all, questions)
    print(f"plan_all, {len(questions)} questions: {rate:.0f} a second")
    with ThreadPoolExecutor(NUM_THREADS) as pool:
        rate = NUM_CONCURRENT_QUESTIONS / measure_seconds(
            lambda: list(pool.map(planner.plan, questions[:NUM_CONCURRENT_QUESTIONS]))
        )
    print(f"plan, from {NUM_THREADS} threads: {rate:.0f} a second")


if __name__ == "__main__":
    main()
