"""The starter store: pairs synthesized from drawn shapes, so that the default settings need no data set."""

import logging
import math
import random
import threading

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from counterlens.datasets.photos import AnnotatedImage
from counterlens.images.boxes import Box
from counterlens.images.colors import COLOR_RGB
from counterlens.images.loading import ImageInput
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.retrieval.store import PairStore
from counterlens.runtime.caches import get_cache_directory
from counterlens.synthesis.building import PairSource, build_store
from counterlens.synthesis.pipeline import SynthesisConfig

logger = logging.getLogger(__name__)

STARTER_VERSION = 1  # Increment when the drawings or the pipeline change, to invalidate cached stores.
SCENE_COUNT = 24
_IMAGE_SIZE = 256
_VERTEX_COUNTS = {"circle": 64, "triangle": 3, "square": 4, "hexagon": 6, "star": 10}
_SHAPE_FACTS = (
    Triple("circle", "has", "no corners"),
    Triple("triangle", "has", "three corners"),
    Triple("square", "has", "four corners"),
    Triple("hexagon", "has", "six corners"),
    Triple("star", "has", "five points"),
)
_build_lock = threading.Lock()


def load_starter_store() -> PairStore:
    """Return the starter store. The first call builds it in the cache directory."""
    store_directory = get_cache_directory() / f"starter-{STARTER_VERSION}"
    store_directory.parent.mkdir(parents=True, exist_ok=True)
    with _build_lock, FileLock(store_directory.with_suffix(".lock")):
        store = PairStore(store_directory, create=True)
        if len(store.get_finished_jobs()) < SCENE_COUNT:
            logger.info("Building the starter store in %s", store_directory)
            scenes = [draw_scene(seed) for seed in range(SCENE_COUNT)]
            build_store(
                store, PairSource("starter", scenes, SynthesisConfig(edits_per_image=6, max_questions_per_edit=8))
            )
    return store


def draw_scene(seed: int) -> AnnotatedImage:
    """Draw three or four colored shapes on a plain background, with their scene graph and masks, from `seed`."""
    rng = random.Random(seed)
    canvas = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), (rng.randint(232, 250),) * 3)
    entities = []
    masks = {}
    for cell_index in rng.sample(range(9), rng.randint(3, 4)):
        shape = rng.choice(list(_VERTEX_COUNTS))
        color = rng.choice(list(COLOR_RGB))
        size, radius = rng.choice([("small", 0.1), ("large", 0.145)])
        row, column = divmod(cell_index, 3)
        mask = _draw_shape_mask(shape, (column + 0.5) / 3, (row + 0.5) / 3, radius)
        canvas.paste(COLOR_RGB[color], mask=mask)
        box = Box(*(coordinate / _IMAGE_SIZE for coordinate in mask.getbbox() or ()))
        entities.append(Entity(id=str(cell_index), name=shape, attributes=(size, color), box=box))
        masks[str(cell_index)] = np.asarray(mask)
    image = ImageInput.from_pil(canvas)
    graph = SceneGraph(entities=tuple(entities), facts=_SHAPE_FACTS, complete=True)
    return AnnotatedImage(f"shapes-{seed}", graph, lambda: image, lambda: masks)


def draw_demo_image() -> Image.Image:
    """Draw the three shapes that `make demo` and `doctor` ask about. The image is not in the starter store."""
    canvas = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), "white")
    shapes = [("circle", "green", 0.28, 0.3), ("star", "orange", 0.72, 0.4), ("square", "blue", 0.4, 0.75)]
    for shape, color, center_x, center_y in shapes:
        canvas.paste(COLOR_RGB[color], mask=_draw_shape_mask(shape, center_x, center_y, 0.2))
    return canvas


def _draw_shape_mask(shape: str, center_x: float, center_y: float, radius: float) -> Image.Image:
    """Return a binary mask of `shape`. The center and `radius` are fractions of the image size."""
    vertex_count = _VERTEX_COUNTS[shape]
    vertices = []
    for vertex_index in range(vertex_count):
        angle = 2 * math.pi * (vertex_index + 0.5) / vertex_count
        is_inner_vertex = shape == "star" and vertex_index % 2 == 1
        distance = radius * 0.5 if is_inner_vertex else radius
        x = center_x + distance * math.sin(angle)
        y = center_y + distance * math.cos(angle)
        vertices.append((_IMAGE_SIZE * x, _IMAGE_SIZE * y))
    mask = Image.new("1", (_IMAGE_SIZE, _IMAGE_SIZE))
    ImageDraw.Draw(mask).polygon(vertices, fill=1)
    return mask
