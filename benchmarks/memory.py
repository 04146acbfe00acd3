"""Resident memory and elapsed time during a long batch. Each image is new, so every cache fills and must evict.

python -m benchmarks.memory QUESTIONS --images DIR [--count 2000] [--method direct]
"""

import argparse
import time
from pathlib import Path

import psutil

from counterlens import Settings
from counterlens.batch.runner import answer_questions, split_into_blocks
from counterlens.datasets.questions import read_questions

MAX_QUESTIONS_PER_IMAGE = 11


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--method", default="direct")
    options = parser.parse_args()
    blocks = split_into_blocks(read_questions(options.questions, options.images), 1)
    rows = [row for block in blocks for row in block[:MAX_QUESTIONS_PER_IMAGE]]
    start_time = time.perf_counter()
    results = answer_questions(rows[: options.count], Settings(method=options.method, brief=True))
    for num_completed, _ in enumerate(results, 1):
        if num_completed % (options.count // 10) == 0:
            gigabytes = psutil.Process().memory_info().rss / 1e9
            elapsed = time.perf_counter() - start_time
            print(f"{num_completed:>6} questions {gigabytes:>6.2f} GB {elapsed:>6.0f} s", flush=True)


if __name__ == "__main__":
    main()
