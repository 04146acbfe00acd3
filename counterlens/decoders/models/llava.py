"""LLaVA-NeXT. LLaVA-1.5 and InternVL need only the defaults of `ModelAdapter`."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from counterlens.decoders.models.adapter import ModelAdapter


class LlavaNextAdapter(ModelAdapter):
    """Encodes an overview of the image and a grid of tiles, or the overview alone at an edge of at most one tile.

    The processor's smallest grid has two tiles, so it cannot bound the number of tokens by itself.
    """

    def preprocess(self, image: Image.Image, max_edge: int) -> Any:
        image_inputs = super().preprocess(image, max_edge)
        if max_edge <= self.image_resizer.min_edge:
            return {"pixel_values": image_inputs["pixel_values"][:, 0]}
        return image_inputs

    def get_placeholder(self, image_inputs: Any) -> str:
        if "image_sizes" in image_inputs:
            return super().get_placeholder(image_inputs)
        processor = self.processor
        token_count = (image_inputs["pixel_values"].shape[-1] // processor.patch_size) ** 2
        token_count += processor.num_additional_image_tokens - (processor.vision_feature_select_strategy == "default")
        return processor.image_token * (token_count + 1)  # a newline embedding follows the overview

    def encode(self, image_inputs: Any) -> dict[str, Tensor]:
        if "image_sizes" in image_inputs:
            return super().encode(image_inputs)
        base_model = self.model.model
        config = self.model.config
        pixel_values = image_inputs["pixel_values"].to(self.model.device, self.model.dtype)
        hidden_states = base_model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        layers = config.vision_feature_layer
        features = torch.cat([hidden_states[index] for index in ([layers] if isinstance(layers, int) else layers)], -1)
        if config.vision_feature_select_strategy == "default":
            features = features[:, 1:]
        features = base_model.multi_modal_projector(features)[0]
        return {"features": torch.cat([features, base_model.image_newline[None].to(features)])}
