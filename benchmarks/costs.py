"""The processor time of `auto` beside `direct`, or of five values of λ beside one. Loading is excluded.

python -m benchmarks.costs auto|sweep GQA_QUESTIONS [--limit 64]
"""

import argparse
import tempfile
import time
from pathlib import Path

from counterlens import Settings
from counterlens.decoders.loading import load_engine
from counterlens.evaluation.runner import EvaluationRunner, expand_method_settings
from counterlens.evaluation.tasks import TASKS, sample_items

RED = Settings(brief=True)
COMPARISONS = {
    "auto": [{"direct": Settings(method="direct", brief=True, image_edge=512)}, {"auto": Settings()}],
    "sweep": [expand_method_settings(RED, ["red"], weights) for weights in ([0.5], [0.1, 0.3, 0.5, 1, 10])],
}


def measure_seconds(engine, items, settings_by_name):
    engine.clear_caches()
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        EvaluationRunner(items, settings_by_name).run(Path(directory))
        return time.process_time() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--limit", type=int, default=64)
    arguments = parser.parse_args()
    all_items = TASKS["gqa"].load_items(arguments.questions)
    items = sample_items(all_items, arguments.limit, 0)
    measured_images = {item.images for item in items}
    warm_up_items = [item for item in all_items if item.images not in measured_images][:1]
    baseline, candidate = COMPARISONS[arguments.comparison]
    engine = load_engine()
    measure_seconds(engine, warm_up_items, candidate)
    candidate_seconds = measure_seconds(engine, items, candidate)
    baseline_seconds = measure_seconds(engine, items, baseline)
    print(f"{baseline_seconds:.1f} s against {candidate_seconds:.1f} s: {candidate_seconds / baseline_seconds:.2f}x")


if __name__ == "__main__":
    main()
