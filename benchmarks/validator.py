"""Tune the threshold of the pair validator.

    python -m benchmarks.validator SCENE_GRAPHS [--validator google/siglip2-base-patch16-224] [--edits 90]

Each sampled edit is rendered twice: correctly, and as a failing editor would render it. A failed removal leaves the
object slightly blurred, a failed insertion pastes another class, and a failed recoloring uses another color. The
labels thus follow from the construction. Each edit is of another photograph. The threshold is fitted on the
even-numbered edits of each operation, and is reported on the odd-numbered ones.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

from counterlens.datasets.photos import AnnotatedImage
from counterlens.datasets.sources import read_annotated_images
from counterlens.images.colors import COLOR_RGB
from counterlens.programs.ontology import are_compatible_nouns
from counterlens.programs.predicates import are_similar_colors
from counterlens.synthesis.editing.canvas import Canvas, open_canvas
from counterlens.synthesis.editing.editors import EditOperation, Erase, Insert, PixelEditor, Recolor, dilate_mask
from counterlens.synthesis.editing.instance_bank import InstanceBank
from counterlens.synthesis.editing.rules import EditRules, GraphEdit
from counterlens.synthesis.editing.validator import DEFAULT_MIN_LOGIT_SHIFT, EditValidator
from counterlens.synthesis.job import ModelConfig

RULES = (EditRules.remove_entity, EditRules.replace_property, EditRules.add_entity)
THRESHOLDS = np.arange(0.25, 6.01, 0.25)


@dataclass(frozen=True)
class RenderedEdit:
    edit: GraphEdit
    original: Image.Image
    correct: Image.Image
    incorrect: Image.Image


def render_failure(rules: EditRules, operation: EditOperation) -> Canvas | None:
    canvas = rules.canvas
    match operation:
        case Erase(entity):
            mask = dilate_mask(canvas.get_covering_mask(entity))
            blurred_image = canvas.image.filter(ImageFilter.GaussianBlur(1.5))
            return replace(canvas, image=Image.composite(blurred_image, canvas.image, mask))
        case Insert(entity, _):
            instance = rules.instance_bank.sample_instance(
                rules.rng, rules.split, lambda name: not are_compatible_nouns(name, entity.name)
            )
            return instance and PixelEditor().apply_operation(canvas, Insert(entity, instance.cutout), 0)
        case Recolor(entity, color):
            excluded_colors = [color, *entity.get_values("color")]
            colors = [
                name
                for name in COLOR_RGB
                if not any(name == other or are_similar_colors(name, other) for other in excluded_colors)
            ]
            return PixelEditor().apply_operation(canvas, Recolor(entity, rules.rng.choice(colors)), 0)
    return None


def sample_edits(images: list[AnnotatedImage], edits_per_rule: int) -> Iterator[RenderedEdit]:
    instance_bank = InstanceBank(images)
    rule_counts: Counter = Counter()
    for index, image in enumerate(images):
        rules = EditRules(open_canvas(image), random.Random(index), instance_bank, "train", {})
        pending_rules = [
            rule for rule in sorted(RULES, key=rule_counts.__getitem__) if rule_counts[rule] < edits_per_rule
        ]
        if not pending_rules:
            return
        for rule in pending_rules:
            edit = rule(rules)
            correct = edit and PixelEditor().apply_operation(rules.canvas, edit.operations[0], 0)
            incorrect = correct and render_failure(rules, edit.operations[0])
            if incorrect:
                rule_counts[rule] += 1
                yield RenderedEdit(edit, rules.canvas.image, correct.image, incorrect.image)
                break


def compute_shifts(validator: EditValidator, rendered_edit: RenderedEdit) -> list[float]:
    return [
        next(validator.compute_logit_shifts(rendered_edit.original, image, [rendered_edit.edit]))
        for image in (rendered_edit.correct, rendered_edit.incorrect)
    ]


def summarize_shifts(shifts: np.ndarray, threshold: float) -> dict[str, float]:
    """`shifts` has a row for each edit: the shift of its correct rendering, then of its incorrect one."""
    return {
        "edits": len(shifts),
        "correct_accepted": int((shifts[:, 0] >= threshold).sum()),
        "incorrect_accepted": int((shifts[:, 1] >= threshold).sum()),
        "auc": round(roc_auc_score([1, 0] * len(shifts), shifts.ravel()), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene_graphs", type=Path)
    parser.add_argument("--validator", default="google/siglip2-base-patch16-224")
    parser.add_argument("--edits", type=int, default=90)
    options = parser.parse_args()
    validator = ModelConfig().load_validator(options.validator)
    shifts_by_operation: dict[str, list[list[float]]] = {}
    for rendered_edit in sample_edits(read_annotated_images(options.scene_graphs, None), options.edits // len(RULES)):
        operation_name = type(rendered_edit.edit.operations[0]).__name__
        edit_shifts = compute_shifts(validator, rendered_edit)
        shifts_by_operation.setdefault(operation_name, []).append(edit_shifts)
        print(rendered_edit.edit.label, np.round(edit_shifts, 2), file=sys.stderr)

    tuning_shifts = np.concatenate([shifts[0::2] for shifts in shifts_by_operation.values()])
    held_out_shifts = {name: np.array(shifts[1::2]) for name, shifts in shifts_by_operation.items()}
    held_out_shifts["all"] = np.concatenate(list(held_out_shifts.values()))
    youden_indexes = [(tuning_shifts >= threshold).mean(0) @ [1, -1] for threshold in THRESHOLDS]
    fitted_threshold = float(THRESHOLDS[np.argmax(youden_indexes)])
    for label, threshold in (("default", DEFAULT_MIN_LOGIT_SHIFT), ("fitted", fitted_threshold)):
        for name, shifts in held_out_shifts.items():
            print(json.dumps({label: threshold, "operation": name} | summarize_shifts(shifts, threshold)))


if __name__ == "__main__":
    main()
