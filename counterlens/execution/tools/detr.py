"""DETR (Carion et al., 2020): a closed set of everyday classes, with one box for each instance."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, DetrForObjectDetection
from transformers.image_transforms import center_to_corners_format

from counterlens.execution.tools.base import Detection
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.runtime.hub import load_pretrained, load_pretrained_model

IMAGE_SIZE = {"shortest_edge": 640, "longest_edge": 1066}
# COCO reserves these labels, but annotates no instance of them.
UNTRAINED_LABELS = {
    "N/A", "street sign", "hat", "shoe", "eye glasses", "plate", "mirror", "window", "desk", "door", "blender",
}  # fmt: skip


class _DetrCheckpoint:
    """Loads DETR without a warning about the batch counters that its frozen normalization layers do not use."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        if load_pretrained(AutoConfig.from_pretrained, name).model_type != "detr":  # `pairs build --detector`
            return AutoModelForObjectDetection.from_pretrained(name, **options)

        class QuietDetr(DetrForObjectDetection):
            _keys_to_ignore_on_load_unexpected = (r"num_batches_tracked",)

        return QuietDetr.from_pretrained(name, **options)


class Detr:
    """Wraps a DETR `model` and its `processor`. `class_indices` maps each trained label to its logit's index."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        labels = model.config.id2label.items()
        self.class_indices = {label: index for index, label in labels if label not in UNTRAINED_LABELS}

    @classmethod
    def load(cls, name: str, device: torch.device) -> Detr:
        """Load the checkpoint `name` on `device`."""
        model = load_pretrained_model(_DetrCheckpoint, name).requires_grad_(False)
        model = model.to(device, memory_format=torch.channels_last)
        return cls(model, load_pretrained(AutoImageProcessor.from_pretrained, name))

    def preprocess(self, image: ImageInput) -> Tensor:
        """Return the pixel values of `image`, [1, 3, height, width]. It may run on any thread."""
        pixels = image.decode(IMAGE_SIZE["longest_edge"])
        min_edge = max(pixels.size) // 16 + 1  # a thinner image would be resized to an empty feature map
        if min(pixels.size) < min_edge:
            pixels = pixels.resize((max(pixels.width, min_edge), max(pixels.height, min_edge)))
        return self._processor(pixels, size=IMAGE_SIZE, return_tensors="pt")["pixel_values"]

    def detect_objects(self, pixel_values: Tensor, min_score: float) -> list[Detection]:
        """Return every object in one image's `pixel_values` whose score exceeds `min_score`, with its class label."""
        output = self._model(pixel_values.to(self._model.device, memory_format=torch.channels_last))
        objects = self._processor.post_process_object_detection(output, threshold=min_score)[0]
        labels = [self._model.config.id2label[label] for label in objects["labels"].tolist()]
        boxes = [Box(*edges) for edges in objects["boxes"].clamp(0, 1).tolist()]
        return list(map(Detection, labels, boxes, objects["scores"].tolist(), strict=True))

    def predict(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class probabilities [queries, classes] and boxes [queries, 4] for one image's `pixel_values`."""
        output = self._model(pixel_values.to(self._model.device, memory_format=torch.channels_last))
        boxes = center_to_corners_format(output.pred_boxes[0]).clamp(0, 1)
        return output.logits[0].softmax(-1).cpu(), boxes.cpu()
