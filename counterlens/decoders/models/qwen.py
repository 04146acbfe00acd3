"""Qwen2-VL to Qwen3-VL, which use three-dimensional rotary position embeddings (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from counterlens.decoders.models.adapter import EncodedImage, ModelAdapter


class Qwen2VLAdapter(ModelAdapter):
    """Qwen2-VL and Qwen2.5-VL, whose number of image tokens is proportional to the image area."""

    def encode(self, image_inputs: Any) -> dict[str, Tensor]:
        return self.encode_batch([image_inputs])[0]

    def encode_batch(self, batch: Sequence[Any]) -> list[dict[str, Tensor]]:
        device = self.model.device
        if device.type == "cpu" and len(batch) > 1:  # a batch would only take more memory
            return super().encode_batch(batch)
        pixel_values = torch.cat([image_inputs["pixel_values"].to(device) for image_inputs in batch])
        grids = [image_inputs["image_grid_thw"] for image_inputs in batch]
        output = self.model.get_image_features(pixel_values, torch.cat(grids).to(device))
        results = []
        for index, grid in enumerate(grids):
            tensors = {"features": output.pooler_output[index].clone(), "grid": grid}
            if deepstack_features := [features[index] for features in output.get("deepstack_features", [])]:
                tensors["deepstack"] = torch.stack(deepstack_features)
            results.append(tensors)
        return results

    def compute_position_ids(self, token_ids: Tensor, images: Sequence[EncodedImage]) -> Tensor:
        grids = torch.cat([image.tensors["grid"] for image in images]).cpu() if images else None
        token_type_ids = (token_ids == self.model.config.image_token_id).int()
        position_ids, _ = self.model.model.get_rope_index(token_ids[None], token_type_ids[None], grids)
        return position_ids


class Qwen3VLAdapter(Qwen2VLAdapter):
    """Qwen3-VL, which also adds DeepStack features to the hidden states of its first layers."""

    per_token_tensors = ("features", "deepstack")

    def get_extra_inputs(
        self, token_ids: Tensor, image_mask: Tensor | None, image_tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        if image_mask is None:
            return {}
        return {"visual_pos_masks": image_mask[None], "deepstack_visual_embeds": list(image_tensors["deepstack"])}
