"""A loaded checkpoint of any architecture."""

from typing import Any

from counterlens.decoders.models.image_resizer import create_image_resizer
from counterlens.decoders.prompting.renderer import PromptRenderer


class LoadedModel:
    """A model with the conventions of its checkpoint, which is all that the general core needs.

    Args:
        model: The transformers model.
        processor: Its processor.

    Attributes:
        renderer: Applies the chat template.
        image_resizer: Applies an image's edge.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor
        self.renderer = PromptRenderer(model, processor)
        self.image_resizer = create_image_resizer(processor.image_processor)

    @property
    def default_image_edge(self) -> int:
        """The longest edge, in pixels, of an image whose `edge` is None."""
        return self.image_resizer.default_edge
