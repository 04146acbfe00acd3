"""Object instances that can be cut from one image and pasted into another."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from PIL import Image

from counterlens.datasets.photos import AnnotatedImage
from counterlens.errors import InputError
from counterlens.images.boxes import Box
from counterlens.images.colors import find_dominant_color
from counterlens.programs.ontology import CATEGORIES, get_hypernym_path, is_kind_of
from counterlens.programs.pairs import assign_split
from counterlens.programs.scene_graph import Entity, SceneGraph
from counterlens.synthesis.editing.canvas import Canvas, get_box, open_canvas
from counterlens.synthesis.editing.editors import blur_mask

MAX_SAMPLING_ATTEMPTS = 12

# Free-standing objects, which can be removed or moved.
_MOVABLE_CLASSES = (
    "animal", "vehicle", "furniture", "appliance", "device", "food", "container", "tableware", "toy", "bag",
    "sports equipment", "shape", "stop sign", "umbrella", "clock", "fire hydrant", "toilet", "lamp", "person",
)  # fmt: skip
# Classes that are ambiguous without their original context.
_CONTEXT_DEPENDENT_CLASSES = (
    "tableware", "meat", "vegetable", "sandwich", "bread", "salad", "cheese", "table", "desk", "shelf", "cabinet",
    "drawer", "bed", "bag", "box", "appliance", "sink", "book", "remote", "screen", "sports equipment", "scissors",
    "tie", "lamp", "container", "trailer", "person", "couch", "donut", "orange",
)  # fmt: skip


class Instance(NamedTuple):
    """An `entity` with its RGBA `cutout`."""

    entity: Entity
    cutout: Image.Image


class InstanceBank:
    """Indexes the recognizable, unoccluded objects of `images` by class, and extracts them on demand."""

    def __init__(self, images: Sequence[AnnotatedImage]) -> None:
        self._images = images
        self._locations_by_class: dict[str, list[tuple[int, str]]] = defaultdict(list)  # (image index, entity id)
        for image_index, image in enumerate(images):
            graph = image.graph
            for entity in graph.entities:
                if is_isolated(entity, graph) and _is_recognizable(entity) and not _is_occluded(entity, graph):
                    self._locations_by_class[get_hypernym_path(entity.name)[0]].append((image_index, entity.id))
        self.class_names = sorted(self._locations_by_class)
        self._get_instance = lru_cache(maxsize=256)(self._extract_instance)
        self._get_split = cache(lambda image_index: assign_split(images[image_index].load_image().digest))

    def sample_instance(self, rng: random.Random, split: str, class_filter: Callable[[str], bool]) -> Instance | None:
        """Sample a class uniformly, then one of its instances. Return None if no attempt succeeds.

        Args:
            rng: The source of randomness.
            split: The split of the instance's image, so that no pixels leak between splits.
            class_filter: Selects the eligible class names.
        """
        class_names = [name for name in self.class_names if class_filter(name)]
        if not class_names:
            return None
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            image_index, entity_id = rng.choice(self._locations_by_class[rng.choice(class_names)])
            try:
                instance = self._get_instance(image_index, entity_id) if self._get_split(image_index) == split else None
            except InputError:  # reported when that image itself is processed
                continue
            if instance:
                return instance
        return None

    def _extract_instance(self, image_index: int, entity_id: str) -> Instance | None:
        canvas = open_canvas(self._images[image_index])
        entity = next(entity for entity in canvas.graph.entities if entity.id == entity_id)
        mask = canvas.get_mask(entity)
        if mask is None:  # an object that GrabCut cannot segment is usually occluded
            return None
        cutout = extract_cutout(canvas, entity)
        if cutout is None or max(cutout.size) >= 3 * min(cutout.size):  # an elongated cutout is seen edge-on
            return None
        color = find_dominant_color(canvas.image, mask)  # the annotated color may describe only a part
        attributes = (color,) if color in entity.attributes else ()
        return Instance(entity.model_copy(update={"attributes": attributes}), cutout)


def is_movable(entity: Entity, graph: SceneGraph) -> bool:
    """Return whether `entity` is a free-standing object. An incomplete `graph` also lists parts and surfaces."""
    is_ambiguous = entity.name == "glass"  # a window pane or a cup
    is_movable_class = not is_ambiguous and any(is_kind_of(entity.name, name) for name in _MOVABLE_CLASSES)
    return entity.is_countable and (graph.complete or is_movable_class)


def extract_cutout(canvas: Canvas, entity: Entity) -> Image.Image | None:
    """Return the RGBA crop of `entity` from `canvas`, or None if its mask fills too little of its box."""
    left, top, right, bottom = get_box(entity).to_pixels(canvas.image.size)
    mask = canvas.get_covering_mask(entity)[top:bottom, left:right]
    if mask.mean() < 0.42:
        return None
    cutout = canvas.image.crop((left, top, right, bottom))
    cutout.putalpha(blur_mask(mask, 1))
    return cutout


def is_isolated(entity: Entity, graph: SceneGraph) -> bool:
    """Return whether `entity` is large, movable and inside the frame, with no other object of `graph` in its box."""
    box = get_box(entity)
    is_inside_frame = min(box.left, box.top, 1 - box.right, 1 - box.bottom) > 0.005
    contains_object = any(
        other.compute_coverage(box) > 0.4 and box.compute_coverage(other) > 0.06
        for other in _get_other_object_boxes(entity, graph)
    )
    return is_movable(entity, graph) and is_inside_frame and box.area >= 0.025 and not contains_object


def _is_recognizable(entity: Entity) -> bool:
    is_generic = get_hypernym_path(entity.name)[0] in CATEGORIES and not is_kind_of(entity.name, "bird")
    needs_context = any(is_kind_of(entity.name, name) for name in _CONTEXT_DEPENDENT_CLASSES)
    return get_box(entity).area >= 0.04 and not is_generic and not needs_context


def _is_occluded(entity: Entity, graph: SceneGraph) -> bool:
    """Another object overlaps its box, so its mask may be incomplete."""
    box = get_box(entity)
    return graph.complete and any(
        box.compute_coverage(other) > 0.15 for other in _get_other_object_boxes(entity, graph)
    )


def _get_other_object_boxes(entity: Entity, graph: SceneGraph) -> list[Box]:
    return [get_box(other) for other in graph.entities if other.id != entity.id and is_movable(other, graph)]
