"""Counterfactual edits of box-annotated images, for `tuning_set`: an inpainted object, or a recolored background.

The masks are estimated from boxes, and some leave part of the object. The edits serve for fitting, not as a score.
"""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from counterlens.images.colors import COLOR_RGB, recolor_image
from counterlens.programs.inflection import is_plural
from counterlens.programs.ontology import are_compatible_nouns, get_category, is_kind_of
from counterlens.programs.verbalizer import add_indefinite_article
from counterlens.synthesis.editing.canvas import Canvas, create_box_mask, is_multi_instance_class, is_object
from counterlens.synthesis.editing.editors import dilate_mask, inpaint_region

KEPT_CATEGORIES = ("body part", "clothing", "building", "plant", "drink", "person")
BACKGROUND_NAMES = ("sky", "grass", "water", "field", "ocean", "tree", "trees", "plants", "leaves", "bush", "bushes")
HUE_RANGES = {"blue": (180, 250), "green": (45, 170)}


class Edit(NamedTuple):
    kind: str
    image: Image.Image
    question: str
    original_answer: str
    edited_answer: str


def generate_edits(annotated_image, kinds, rng):
    """Return at most one edit of each of `kinds`."""
    generators = {"removal": remove_object, "recoloring": recolor_background}
    edits = (generators[kind](annotated_image.load_image().decode(), annotated_image.graph, rng) for kind in kinds)
    return [edit for edit in edits if edit]


def is_removable(entity, graph):
    has_category = get_category(entity.name) and not any(is_kind_of(entity.name, kept) for kept in KEPT_CATEGORIES)
    is_unique = sum(are_compatible_nouns(entity.name, other.name) for other in graph.entities) == 1
    is_single = not is_plural(entity.name) and not is_multi_instance_class(entity.name)
    return has_category and is_unique and is_single and is_object(entity) and 0.005 < entity.box.area < 0.3


def remove_object(image, graph, rng):
    entities = [entity for entity in graph.entities if is_removable(entity, graph)]
    for entity in rng.sample(entities, len(entities)):
        mask = Canvas(image, graph, {}).get_mask(entity)
        if mask is None:
            continue
        if rng.random() < 0.5:
            edited = inpaint_region(image, dilate_mask(mask))
        else:
            edited = Image.fromarray(cv2.inpaint(np.array(image), np.array(dilate_mask(mask)), 5, cv2.INPAINT_TELEA))
        question = f"Is there {add_indefinite_article(entity.name, entity.name)} in the image?"
        return Edit("removal", edited, question, "yes", "no")
    return None


def recolor_background(image, graph, rng):
    for entity in graph.entities:
        colors = entity.get_values("color")
        if (
            entity.name not in BACKGROUND_NAMES
            or entity.box.area <= 0.06
            or len(colors) != 1
            or colors[0] not in HUE_RANGES
        ):
            continue
        hsv = np.array(image.convert("HSV"))
        min_hue, max_hue = HUE_RANGES[colors[0]]
        box_masks = [create_box_mask(each.box.expand(0.1), image.size) for each in graph.find_entities(entity.name)]
        hue = hsv[..., 0] * (360 / 255)
        mask = np.any(box_masks, axis=0) & (hsv[..., 1] > 25) & (min_hue < hue) & (hue < max_hue)
        if mask.mean() < entity.box.area / 2:
            continue
        mask = cv2.medianBlur(mask.astype(np.uint8), 9) > 0
        color = rng.choice([name for name in COLOR_RGB if name != colors[0]])
        if rng.random() < 0.4:
            recolored = recolor_image(image, mask, color)
        else:
            hsv[..., 0] = Image.new("RGB", (1, 1), COLOR_RGB[color]).convert("HSV").getpixel((0, 0))[0]
            hsv[..., 1] = hsv[..., 1].clip(min=110 if color == "pink" else rng.choice([110, 150, 190]))
            recolored = Image.fromarray(hsv, "HSV").convert("RGB")
        edited = Image.composite(recolored, image, Image.fromarray(mask))
        return Edit("recoloring", edited, f"What color is the {entity.name}?", colors[0], color)
    return None
