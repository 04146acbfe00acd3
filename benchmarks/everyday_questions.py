"""Questions in everyday wording whose answers follow from an annotation file, and `auto`'s results on them.

    python -m benchmarks.everyday_questions DATA/coco-panoptic [--tuning] [--out results.jsonl]

For each image it asks about one absent and one present class, a side, a count, and which of five classes is shown.
The last `TUNING_IMAGE_COUNT` images belong to the tuning set, and are scored only with --tuning.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

from counterlens import Settings, build_graph
from counterlens.agents.candidates import get_value_key
from counterlens.datasets.sources import find_annotation_file, read_annotated_images
from counterlens.evaluation.summary import compute_calibration_error
from counterlens.programs.inflection import is_countable, is_plural, pluralize
from counterlens.programs.ontology import are_compatible_nouns
from counterlens.programs.verbalizer import add_indefinite_article

TUNING_IMAGE_COUNT = 25
MIN_REFERENT_AREA = 0.01
MIN_COUNTED_AREA = 0.002
MIN_SIDE_OFFSET = 0.1
SIDE_TEMPLATES = (
    "Is the {} on the left or the right?",
    "Which side of the photo is the {} on?",
    "is the {} on the right or left side",
)
PREMISE_TEMPLATES = ("What color is the {}?", "what colour's the {}", "What is next to the {}?", *SIDE_TEMPLATES[:1])
COUNT_TEMPLATES = ("How many {} are there?", "How many {} can you see in this photo?", "Count the {}.")
CHOICE_TEMPLATES = (
    "Which of these is in the picture: {}, {}, {}, {} or {}?",
    "What can you see in this photo? (A) {} (B) {} (C) {} (D) {} (E) {}",
    "Which one does this photo show: {}, {}, {}, {} or {}?",
)


def generate_questions(graph, all_names, rng):
    """Yield (kind, question, expected value). A present referent's question expects only a value that is not None."""
    instances = defaultdict(list)
    for entity in graph.entities:
        if entity.name in all_names:
            instances[entity.name].append(entity)
    absent = [name for name in all_names if not any(are_compatible_nouns(name, e.name) for e in graph.entities)]
    countable = {name: group for name, group in instances.items() if all(entity.is_countable for entity in group)}
    visible = [name for name, group in countable.items() if max(e.box.area for e in group) > MIN_REFERENT_AREA]
    unique = [name for name in visible if len(countable[name]) == 1]
    off_center = [name for name in unique if abs(countable[name][0].box.center[0] - 0.5) > MIN_SIDE_OFFSET]
    counted = [name for name, group in countable.items() if min(e.box.area for e in group) > MIN_COUNTED_AREA]

    yield "false premise", rng.choice(PREMISE_TEMPLATES).format(rng.choice(absent)), None
    if unique:
        yield "true premise", rng.choice(PREMISE_TEMPLATES).format(rng.choice(unique)), ...
    if off_center:
        name = rng.choice(off_center)
        yield (
            "side",
            rng.choice(SIDE_TEMPLATES).format(name),
            "left" if countable[name][0].box.center[0] < 0.5 else "right",
        )
    if counted:
        name = rng.choice(counted)
        yield "count", rng.choice(COUNT_TEMPLATES).format(pluralize(name)), len(countable[name])
    if visible:
        name = rng.choice(visible)
        options = rng.sample([name, *rng.sample(absent, 4)], 5)
        yield (
            "choice",
            rng.choice(CHOICE_TEMPLATES).format(*(add_indefinite_article(each, each) for each in options)),
            name,
        )


def read_source(source):
    """Return the annotated images in `source`, and the names of their countable classes."""
    images = read_annotated_images(find_annotation_file(source))
    names = {entity.name for image in images for entity in image.graph.entities if entity.is_countable}
    return images, sorted(name for name in names if is_countable(name) and not is_plural(name))


def is_correct(value, expected):
    if expected is None or expected is ... or value is None:
        return (value is None) == (expected is None)
    return get_value_key(value) == get_value_key(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    images, all_names = read_source(arguments.source)
    graph = build_graph(Settings())
    rows = []
    for image in images[-TUNING_IMAGE_COUNT:] if arguments.tuning else images[:-TUNING_IMAGE_COUNT]:
        questions = list(generate_questions(image.graph, all_names, random.Random(image.name)))
        results = graph.batch([{"images": [image.load_image()], "question": question} for _, question, _ in questions])
        for (kind, question, expected), result in zip(questions, results, strict=True):
            row = {"image": image.name, "kind": kind, "question": question, "expected": str(expected)}
            rows.append(row | {"is_correct": is_correct(result["value"], expected)} | result)
    if arguments.out:
        arguments.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for kind in dict.fromkeys(row["kind"] for row in rows):
        scores = [row["is_correct"] for row in rows if row["kind"] == kind]
        print(f"{kind}: {sum(scores) / len(scores):.1%} of {len(scores)}")
    labeled = [row for row in rows if row["kind"] != "true premise"]
    error = compute_calibration_error([row["confidence"] for row in labeled], [row["is_correct"] for row in labeled])
    print(f"calibration error: {error:.3f} on {len(labeled)}")


if __name__ == "__main__":
    main()
