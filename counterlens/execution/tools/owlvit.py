"""OWL-ViT (Minderer et al., 2022): regions of an image that any phrase can be scored against."""

from collections.abc import Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import OwlViTForObjectDetection, OwlViTProcessor
from transformers.image_transforms import center_to_corners_format

from counterlens.decoders.kernels.cpu import apply_encoder_kernels
from counterlens.images.loading import ImageInput
from counterlens.runtime.hub import load_pretrained, load_pretrained_model

MAX_DECODED_EDGE = 1536
MAX_PHRASE_TOKENS = 16  # the context of its text model


class OwlVit:
    """Wraps an OWL-ViT `model` and its `processor`. Call its methods on the compute thread."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        self.device: torch.device = model.device
        self._phrase_embeddings: LRUCache[str, Tensor] = LRUCache(8192)

    @classmethod
    def load(cls, name: str, device: torch.device, exact: bool) -> OwlVit:
        """Load the checkpoint `name` on `device`. Unless `exact`, a CPU uses the fast kernels."""
        model = load_pretrained_model(OwlViTForObjectDetection, name).requires_grad_(False).to(device)
        if device.type == "cpu" and not exact:
            apply_encoder_kernels(model.owlvit)  # not the heads, which magnify rounding errors
        return cls(model, load_pretrained(OwlViTProcessor.from_pretrained, name))

    def preprocess(self, image: ImageInput) -> Tensor:
        """Return the pixel values of `image`, [1, 3, height, width]. It may run on any thread."""
        return self._processor.image_processor(image.decode(MAX_DECODED_EDGE), return_tensors="pt")["pixel_values"]

    def encode_regions(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features [images, regions, width] and boxes [images, regions, 4] for `pixel_values`."""
        feature_map = self._model.image_embedder(pixel_values.to(self._model.device))[0]
        features = feature_map.flatten(1, 2)
        boxes = self._model.box_predictor(features, feature_map)
        return features, center_to_corners_format(boxes).clamp(0, 1).cpu()

    def score_phrases(self, features: Tensor, phrases: Sequence[str]) -> Tensor:
        """Return the logits [regions, phrases] of `phrases` for one image's region `features`."""
        embeddings = {phrase: self._phrase_embeddings.get(phrase) for phrase in phrases}
        new_phrases = [phrase for phrase, embedding in embeddings.items() if embedding is None]
        if new_phrases:
            new_embeddings = dict(zip(new_phrases, self._embed_phrases(new_phrases), strict=True))
            embeddings.update(new_embeddings)
            self._phrase_embeddings.update(new_embeddings)
        queries = torch.stack([embedding for phrase in phrases if (embedding := embeddings[phrase]) is not None])
        return self._model.class_predictor(features, queries)[0].float().cpu()

    def _embed_phrases(self, phrases: list[str]) -> Tensor:
        inputs = self._processor.tokenizer(
            [f"a photo of a {phrase}" for phrase in phrases],
            padding=True,
            truncation=True,
            max_length=MAX_PHRASE_TOKENS,
            split_special_tokens=True,
            return_tensors="pt",
        )
        pooled = self._model.owlvit.text_model(**inputs.to(self._model.device)).pooler_output
        return self._model.owlvit.text_projection(pooled)
