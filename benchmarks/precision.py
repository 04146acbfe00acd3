"""The accuracy of `direct` on GQA questions at the default precision and at `exact`.

python -m benchmarks.precision QUESTIONS [--images DIR] [--limit 1000]
"""

import argparse
from pathlib import Path
from statistics import mean

from counterlens import Settings, build_graph
from counterlens.evaluation.tasks import get_task, sample_items


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--limit", type=int, default=1000)
    options = parser.parse_args()
    task = get_task("gqa")
    items = sample_items(task.load_items(options.questions, options.images), options.limit, seed=0)
    inputs = [{"images": list(item.images), "question": item.question} for item in items]
    answers = {}
    for precision in ("fast", "exact"):
        graph = build_graph(Settings(model=options.model, precision=precision, method="direct", brief=True))
        with graph.context:
            results = graph.batch(inputs)
        answers[precision] = [result["answer"] for result in results]
        accuracy = mean(scored.score for scored in task.score_results(items, results))
        print(f"{precision}: {100 * accuracy:.1f}% of {len(items)}", flush=True)
    num_equal = sum(fast == exact for fast, exact in zip(answers["fast"], answers["exact"], strict=True))
    print(f"same answer: {num_equal} of {len(items)}")


if __name__ == "__main__":
    main()
