"""`extract` with default settings against one constrained generation for the whole schema.

python -m benchmarks.extraction receipts SROIE_JSONL [--limit N]
python -m benchmarks.extraction photos COCO_PANOPTIC_JSON [--limit 50]

Each run has a process of its own, so that none finds an image in a cache. Loading the models is not timed.
"""

import argparse
import json
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean

from counterlens import GraphContext, Settings, build_graph, extract
from counterlens.batch.extraction.parsing import format_cell_value
from counterlens.datasets.labeled_tables import EvaluationItem
from counterlens.datasets.tables import read_json
from counterlens.evaluation.tasks import TASKS

RECEIPT_TYPES = {"date": {"type": "string", "format": "date"}, "total": {"type": "number"}}
SUBJECTS = ["person", "animal", "vehicle", "food", "furniture"]
PHOTO_PROPERTIES = {
    "has_person": {"type": "boolean", "description": "Is there a person?"},
    "people_count": {"type": "integer", "description": "How many people are there?"},
    "has_vehicle": {"type": "boolean", "description": "Is there a vehicle?"},
    "subject": {"enum": SUBJECTS, "description": "What kind of thing is the largest object?"},
}
REVIEWED_FRACTION = 0.2


def load_receipts(path):
    """Return the schema's properties, and each image's gold items by field."""
    properties = {}
    items_by_image = defaultdict(dict)
    for item in TASKS["sroie"].load_items(path):
        properties[item.category] = RECEIPT_TYPES.get(item.category, {"type": "string"}) | {
            "description": item.question
        }
        items_by_image[item.images[0]][item.category] = item
    return properties, items_by_image


def load_photos(path):
    """Like `load_receipts`, for the photographs without a crowd whose largest object is one of `SUBJECTS`."""
    coco = read_json(path)
    supercategories = {
        category["id"]: category["supercategory"] for category in coco["categories"] if category["isthing"]
    }
    image_directory = path.with_name(path.stem.partition("_")[2])
    items_by_image = {}
    for annotation in coco["annotations"]:
        segments = [segment for segment in annotation["segments_info"] if segment["category_id"] in supercategories]
        kinds = [supercategories[segment["category_id"]] for segment in sorted(segments, key=lambda row: -row["area"])]
        if not kinds or kinds[0] not in SUBJECTS or any(segment["iscrowd"] for segment in segments):
            continue
        values = ["person" in kinds, kinds.count("person"), "vehicle" in kinds, kinds[0]]
        items_by_image[image_directory / Path(annotation["file_name"]).with_suffix(".jpg")] = {
            name: EvaluationItem(name, (), "", (format_cell_value(value),))
            for name, value in zip(PHOTO_PROPERTIES, values, strict=True)
        }
    return PHOTO_PROPERTIES, items_by_image


def run_extraction(context, images, schema):
    return [(row.values, row.confidence) for row in extract(images, schema, context=context)]


def run_constrained_generation(context, images, schema):
    requests = [
        {"images": [image], "question": "Fill in the fields.", "options": {"json_schema": schema}} for image in images
    ]
    rows = []
    for result in build_graph(context=context).batch(requests):
        values = {}
        with suppress(ValueError):  # an answer that was cut off has no fields
            values = json.loads(result["answer"])
        rows.append((values, {}))
    return rows


def run_single_question(context, images, schema):
    question = next(iter(schema["properties"].values()))["description"]
    build_graph(context=context).batch([{"images": [image], "question": question} for image in images])
    return []


def measure_run(run, settings, images, schema):
    """Return the rows and the seconds of `run`, after a warm-up on another image."""
    context = GraphContext(settings)
    run(context, [Path(__file__).parents[1] / "examples" / "coffee.jpg"], schema)
    start = time.perf_counter()
    rows = run(context, images, schema)
    return rows, time.perf_counter() - start


def summarize_rows(task, rows, gold_rows):
    """Return the percentage of exactly right cells, and of the errors that are among the least confident cells."""
    cells = []
    for (values, confidences), items in zip(rows, gold_rows, strict=True):
        for name, item in items.items():
            is_right = task.score_answer(item, format_cell_value(values.get(name))).score == 1
            cells.append((confidences.get(name) or 0, name, is_right))
    summary = {name: 100 * mean(is_right for _, field, is_right in cells if field == name) for name in gold_rows[0]}
    summary["all"] = 100 * mean(is_right for *_, is_right in cells)
    errors = [not is_right for *_, is_right in sorted(cells, key=lambda cell: cell[0])]
    if rows[0][1] and any(errors):
        summary["errors found by review"] = 100 * sum(errors[: round(REVIEWED_FRACTION * len(errors))]) / sum(errors)
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["receipts", "photos"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--limit", type=int, default=50)
    parser.add_argument("--model")
    options = parser.parse_args()
    is_receipts = options.workload == "receipts"
    properties, items_by_image = (load_receipts if is_receipts else load_photos)(options.path)
    images = list(items_by_image)[: options.limit]
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    default_settings = Settings(model=options.model)
    baseline_settings = Settings(model=options.model, method="direct", image_edge=2048 if is_receipts else None)
    runs = {
        "extract": (run_extraction, default_settings),
        "one generation": (run_constrained_generation, baseline_settings),
    }
    if not is_receipts:
        runs["one question"] = run_single_question, default_settings
    print(f"{len(images)} images")
    for name, (run, settings) in runs.items():
        with ProcessPoolExecutor(1) as pool:
            rows, seconds = pool.submit(measure_run, run, settings, images, schema).result()
        task = TASKS["sroie" if is_receipts else "custom"]
        summary = summarize_rows(task, rows, [items_by_image[image] for image in images]) if rows else {}
        print(
            f"{name:<15} {seconds:>6.1f} s ",
            ", ".join(f"{key} {value:.1f}%" for key, value in summary.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
