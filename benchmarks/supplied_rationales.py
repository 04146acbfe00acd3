"""How often a true rationale corrects a wrong direct answer. The rationale is GQA's full-sentence answer.

python -m benchmarks.supplied_rationales DATA/gqa-testdev/testdev_balanced_questions.json [--limit 200]
"""

import argparse
import json
from pathlib import Path

from counterlens import Settings, build_graph
from counterlens.evaluation.tasks import TASKS, sample_items


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_args()
    task = TASKS["gqa"]
    annotations = json.loads(arguments.questions.read_text())
    items = sample_items(task.load_items(arguments.questions), arguments.limit, 0)
    requests = [{"images": item.load_images(), "question": item.question} for item in items]
    direct_results = build_graph(Settings(method="direct", brief=True, image_edge=512)).batch(requests)
    errors = [
        (item, request | {"rationale": annotations[item.id]["fullAnswer"]})
        for item, request, result in zip(items, requests, direct_results, strict=True)
        if not task.score_result(item, result).score
    ]
    results = build_graph(Settings()).batch([request for _, request in errors])
    corrected_count = sum(
        task.score_result(item, result).score for (item, _), result in zip(errors, results, strict=True)
    )
    corrected_rate = corrected_count / len(errors)
    print(f"{corrected_count:.0f} of {len(errors)} wrong direct answers are corrected: {corrected_rate:.1%}")


if __name__ == "__main__":
    main()
