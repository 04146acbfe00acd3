"""An image with its scene graph, from any source."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from counterlens.images.loading import ImageInput
from counterlens.programs.scene_graph import SceneGraph


@dataclass(frozen=True)
class AnnotatedImage:
    """An image `name` with its scene `graph`. `load_image` and `load_masks` are lazy, so a source can exceed memory."""

    name: str
    graph: SceneGraph
    load_image: Callable[[], ImageInput]
    load_masks: Callable[[], dict[str, np.ndarray]] = dict  # by entity id, at the image's size
    model_labelled: bool = False
