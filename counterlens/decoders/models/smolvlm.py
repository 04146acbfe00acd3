"""SmolVLM and Idefics3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterlens.decoders.models.adapter import ModelAdapter

_MAX_TILES_PER_BATCH = 32


class SmolVLMAdapter(ModelAdapter):
    """Splits an image into square tiles with a fixed number of tokens each, and adds one tile for the whole image."""

    def encode(self, image_inputs: Any) -> dict[str, Tensor]:
        return self.encode_batch([image_inputs])[0]

    def encode_batch(self, batch: Sequence[Any]) -> list[dict[str, Tensor]]:
        device = self.model.device
        tiles = [image_inputs["pixel_values"].to(device, self.model.dtype) for image_inputs in batch]
        # Tiles do not attend to each other. On a CPU, a batch of them would only take more memory.
        chunks = torch.cat(tiles, dim=1).split(1 if device.type == "cpu" else _MAX_TILES_PER_BATCH, dim=1)
        outputs = [self.model.get_image_features(chunk).pooler_output for chunk in chunks]
        features = torch.cat([features for output in outputs for features in output])
        tile_counts = [image_tiles.shape[1] for image_tiles in tiles]
        features_by_image = features.view(sum(tile_counts), -1, features.shape[-1]).split(tile_counts)
        return [{"features": image_features.flatten(0, 1).clone()} for image_features in features_by_image]
