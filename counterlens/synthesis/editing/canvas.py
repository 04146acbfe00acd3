"""An image that is open for editing, with its scene graph and its entities' masks."""

import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from counterlens.datasets.photos import AnnotatedImage
from counterlens.errors import import_extra
from counterlens.images.boxes import Box
from counterlens.images.colors import COLOR_RGB, compute_color_fractions, find_dominant_color
from counterlens.images.loading import ImageInput
from counterlens.images.raster import open_raster_file
from counterlens.images.transforms import resize_to_fit
from counterlens.programs.ontology import ATTRIBUTES, is_kind_of
from counterlens.programs.scene_graph import Entity, SceneGraph

MAX_STORED_EDGE = 768  # in pixels; few-shot examples are shown at a low resolution
MIN_VISIBLE_AREA = 0.01  # the fraction of the image that the subject of a question must cover
_BACKGROUND_CLASSES = (
    *ATTRIBUTES["place"], *ATTRIBUTES["room"], "wall", "floor", "ceiling", "hill", "court", "smoke", "shadow",
)  # fmt: skip
# An incomplete graph often lists one instance of these classes where the image has several.
_MULTI_INSTANCE_CLASSES = (
    "plant", "building", "spectator", "pedestrian", "window", "door", "cabinet", "counter", "shelf", "pole", "post",
    "rock", "cloud", "wheel", "tire", "fence", "branch", "leaf", "tile", "wave", "mountain", "line", "pillow",
    "dessert", "fruit", "vegetable",
)  # fmt: skip


@dataclass(frozen=True)
class Canvas:
    """An `image` with its `graph` and annotated `masks`, by entity id. A source with only boxes has no masks."""

    image: Image.Image
    graph: SceneGraph
    masks: dict[str, np.ndarray]
    _estimated_masks: dict[str, np.ndarray | None] = field(default_factory=dict, init=False)

    def get_mask(self, entity: Entity) -> np.ndarray | None:
        """Return the annotated mask of `entity`, or GrabCut's estimate, or None if the estimate is implausible."""
        if entity.id in self.masks:
            return self.masks[entity.id]
        if entity.id not in self._estimated_masks:
            self._estimated_masks[entity.id] = _segment_with_grabcut(self.image, get_box(entity))
        return self._estimated_masks[entity.id]

    def has_small_mask(self, entity: Entity) -> bool:
        """Return whether the annotated mask of `entity` is too small, whatever the size of its box."""
        mask = self.masks.get(entity.id)
        return mask is not None and int(np.count_nonzero(mask)) <= 0.012 * mask.size

    def get_covering_mask(self, entity: Entity) -> np.ndarray:
        """Return a mask that contains all of `entity`: its annotated mask, or else its box."""
        return self.masks[entity.id] if entity.id in self.masks else create_box_mask(get_box(entity), self.image.size)


def open_canvas(annotated_image: AnnotatedImage) -> Canvas:
    """Load and downscale `annotated_image`, and check its entities' colors against the pixels."""
    image = resize_to_fit(annotated_image.load_image().decode(), MAX_STORED_EDGE)
    masks = {entity_id: _resize_mask(mask, image.size) for entity_id, mask in annotated_image.load_masks().items()}
    graph = annotated_image.graph
    canvas = Canvas(image, graph, {entity_id: mask for entity_id, mask in masks.items() if mask.any()})
    entities = tuple(_correct_color(entity, canvas, annotated_image.model_labelled) for entity in graph.entities)
    return Canvas(image, graph.model_copy(update={"entities": entities}), canvas.masks)


def normalize_for_storage(image: ImageInput) -> ImageInput:
    """Return `image` small, upright and without metadata. A file that already is keeps its bytes and digest."""
    pixels = image.decode()
    if image.mime_type in ("image/jpeg", "image/png") and max(pixels.size) <= MAX_STORED_EDGE:
        file_info = open_raster_file(io.BytesIO(image.data)).info
        if not {"exif", "xmp", "comment"} & file_info.keys():
            return image
    return ImageInput.from_pil(resize_to_fit(pixels, MAX_STORED_EDGE), lossless=False)


def get_box(entity: Entity) -> Box:
    """Return the box of `entity`, or an empty box if it has none."""
    return entity.box or Box(0, 0, 0, 0)


def is_visible(entity: Entity) -> bool:
    """Return whether `entity` is large enough to be the subject of a question."""
    return get_box(entity).area >= MIN_VISIBLE_AREA


def is_object(entity: Entity) -> bool:
    """Return whether `entity` is a countable foreground object."""
    return entity.is_countable and not any(is_kind_of(entity.name, name) for name in _BACKGROUND_CLASSES)


def is_multi_instance_class(name: str) -> bool:
    """Return whether an image with one instance of the class `name` usually has more."""
    return any(is_kind_of(name, class_name) for class_name in _MULTI_INSTANCE_CLASSES)


def has_reliable_label(entity: Entity) -> bool:
    """Return whether the name of `entity` can be trusted in an incomplete graph. Names without attributes cannot."""
    return bool(entity.attributes) and not is_multi_instance_class(entity.name) and not is_kind_of(entity.name, "meat")


def create_box_mask(box: Box, size: tuple[int, int]) -> np.ndarray:
    """Return the boolean mask of `box` in an image of `size`."""
    left, top, right, bottom = box.to_pixels(size)
    mask = np.zeros(size[::-1], dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


def matches_annotated_color(canvas: Canvas, entity: Entity, mask: np.ndarray) -> bool:
    """Return whether `entity` has one color, and most pixels of `canvas` under `mask` have it."""
    colors = entity.get_values("color")
    return len(colors) == 1 and compute_color_fractions(canvas.image, mask).get(colors[0], 0) >= 0.52


def _correct_color(entity: Entity, canvas: Canvas, is_model_labeled: bool) -> Entity:
    """Take the color from the pixels if it is missing or model-labeled. Drop an annotated one that they lack."""
    colors = entity.get_values("color")
    attributes = tuple(value for value in entity.attributes if value not in colors)
    if (colors or entity.id not in canvas.masks) and not is_model_labeled:
        if len(colors) == 1 and is_visible(entity) and _is_color_absent(canvas, entity, colors[0]):
            return entity.model_copy(update={"attributes": attributes})
        return entity
    attributes = (*attributes, _estimate_color(entity, canvas) or "")
    return entity.model_copy(update={"attributes": tuple(filter(None, attributes))})


def _estimate_color(entity: Entity, canvas: Canvas) -> str | None:
    if not is_visible(entity) or is_kind_of(entity.name, "person"):  # a person's pixels are mostly clothing
        return None
    mask = canvas.get_mask(entity)
    color = None if mask is None else find_dominant_color(canvas.image, mask)
    if color in ("black", "white") and not entity.is_countable:  # an underexposed or overexposed background
        return None
    return color


def _is_color_absent(canvas: Canvas, entity: Entity, color: str) -> bool:
    return color in COLOR_RGB and compute_color_fractions(canvas.image, canvas.get_covering_mask(entity))[color] < 0.12


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def _segment_with_grabcut(image: Image.Image, box: Box) -> np.ndarray | None:
    cv2 = import_extra("cv2", "pairs")
    left, top, right, bottom = box.expand(0.2).to_pixels(image.size)
    crop = image.crop((left, top, right, bottom))
    thumbnail = resize_to_fit(crop, 112)
    initial_mask = _resize_mask(create_box_mask(box, image.size)[top:bottom, left:right], thumbnail.size)
    if min(initial_mask.sum(), (~initial_mask).sum()) < 50:
        return None
    labels = np.where(initial_mask, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(np.array(thumbnail), labels, None, np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_MASK)
    foreground = labels == cv2.GC_PR_FGD
    if foreground.sum() < 0.42 * initial_mask.sum():
        return None
    upsampled_foreground = Image.fromarray(foreground).convert("L").resize(crop.size, Image.Resampling.BILINEAR)
    mask = np.zeros(image.size[::-1], dtype=bool)
    mask[top:bottom, left:right] = np.asarray(upsampled_foreground) > 127
    return mask
