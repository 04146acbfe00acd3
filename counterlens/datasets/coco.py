"""COCO's instance and panoptic annotations (Lin et al., 2014) as scene graphs with masks."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from counterlens.datasets.photos import AnnotatedImage
from counterlens.errors import import_extra
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.scene_graph import Entity, SceneGraph

Segments = list[dict[str, Any]]
_UNCOUNTABLE_CATEGORIES = ("banana", "broccoli", "carrot")  # one segment may be a single piece or a pile
_MIN_POLYGON_LENGTH = 6  # three points; pycocotools reads four coordinates as a box


def read_coco_images(coco: Mapping[str, Any], image_directory: Path, mask_directory: Path) -> list[AnnotatedImage]:
    """Convert the annotation document `coco`. `mask_directory` holds the PNG masks of panoptic annotations."""
    categories = {category["id"]: category for category in coco["categories"]}
    segments_by_image: dict[int, Segments] = defaultdict(list)
    mask_names = {}
    for annotation in coco["annotations"]:
        segments_by_image[annotation["image_id"]] += annotation.get("segments_info", [annotation])
        mask_names[annotation["image_id"]] = annotation.get("file_name")
    annotated_images = []
    for image in coco["images"]:
        size = image["width"], image["height"]
        segments = segments_by_image[image["id"]]
        entities = tuple(_create_entity(segment, categories[segment["category_id"]], size) for segment in segments)
        if mask_name := mask_names.get(image["id"]):
            load_masks = partial(_load_panoptic_masks, mask_directory / mask_name, segments)
        else:
            load_masks = partial(_decode_instance_masks, size, segments)
        load_image = partial(ImageInput.read, image_directory / image["file_name"])
        graph = SceneGraph(entities=entities, complete=True)
        annotated_images.append(AnnotatedImage(image["file_name"], graph, load_image, load_masks))
    return annotated_images


def _create_entity(segment: Mapping[str, Any], category: Mapping[str, Any], size: tuple[int, int]) -> Entity:
    words = re.sub("-(other|merged|stuff)", "", category["name"].lower()).split("-")
    has_material = words[0] in ("wall", "floor")  # as in wall-brick
    name = words[0] if has_material else " ".join(words)
    is_single_object = bool(category.get("isthing", 1)) and not segment.get("iscrowd")
    x, y, width, height = segment["bbox"]
    return Entity(
        id=str(segment["id"]),
        name=name.replace("playingfield", "field"),
        attributes=tuple(words[1:]) if has_material else (),
        box=Box.from_pixels(x, y, width, height, size),
        is_countable=is_single_object and name not in _UNCOUNTABLE_CATEGORIES,
    )


def _load_panoptic_masks(path: Path, segments: Segments) -> dict[str, np.ndarray]:
    segment_ids = np.asarray(ImageInput.read(path).decode(), dtype=np.int32) @ [1, 256, 256**2]
    return {str(segment["id"]): segment_ids == segment["id"] for segment in segments}


def _decode_instance_masks(size: tuple[int, int], segments: Segments) -> dict[str, np.ndarray]:
    """Decode polygons and run-length encodings. A crowd gets no mask, because it is not one object."""
    mask_utils = import_extra("pycocotools.mask", "pairs")
    width, height = size
    masks = {}
    for segment in segments:
        segmentation = segment.get("segmentation")
        if isinstance(segmentation, list):
            segmentation = [polygon for polygon in segmentation if len(polygon) >= _MIN_POLYGON_LENGTH]
        if not segmentation or segment.get("iscrowd"):
            continue
        if isinstance(segmentation, list):
            segmentation = mask_utils.merge(mask_utils.frPyObjects(segmentation, height, width))
        elif isinstance(segmentation["counts"], list):
            segmentation = mask_utils.frPyObjects(segmentation, height, width)
        masks[str(segment["id"])] = np.ascontiguousarray(mask_utils.decode(segmentation), dtype=bool)
    return masks
