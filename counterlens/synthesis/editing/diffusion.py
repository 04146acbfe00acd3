"""The paper's editor: a diffusion model inpaints the edited region."""

from dataclasses import replace

import torch
from PIL import Image

from counterlens.errors import import_extra
from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.devices import select_device, select_dtype
from counterlens.runtime.hub import load_pretrained
from counterlens.synthesis.editing.canvas import Canvas
from counterlens.synthesis.editing.editors import (
    EditOperation,
    Erase,
    Insert,
    Mirror,
    PixelEditor,
    Recolor,
    dilate_mask,
)


class DiffusionEditor:
    """An `ImageEditor` that runs the diffusers inpainting model `model_name` on `device` for `num_inference_steps`."""

    def __init__(self, model_name: str, device: str = "auto", num_inference_steps: int = 30) -> None:
        torch_device = select_device(device)
        pipeline_class = import_extra("diffusers", "pairs").AutoPipelineForInpainting
        pipeline = load_pretrained(pipeline_class.from_pretrained, model_name, use_safetensors=True)
        self._pipeline = pipeline.to(torch_device, select_dtype(torch_device, False))
        self._pipeline.set_progress_bar_config(disable=True)
        self._num_inference_steps = num_inference_steps

    def apply_operation(self, canvas: Canvas, operation: EditOperation, seed: int) -> Canvas | None:
        """Inpaint the region of `operation` on `canvas` from `seed`. Return None if the safety checker rejects it."""
        match operation:
            case Erase(entity):
                prompt = "an empty background"
                negative_prompt = entity.name
            case Insert(entity, _):
                prompt = f"a photo of a {entity}"
                negative_prompt = ""
            case Recolor(entity, color):
                prompt = f"a photo of a {color} {entity.name}"
                negative_prompt = str(entity)
            case Mirror():
                return PixelEditor().apply_operation(canvas, operation, seed)
        mask = dilate_mask(canvas.get_covering_mask(entity))
        output = run_on_compute_thread(
            lambda: self._pipeline(
                prompt=prompt,
                negative_prompt=negative_prompt,
                image=canvas.image,
                mask_image=mask,
                num_inference_steps=self._num_inference_steps,
                generator=torch.Generator().manual_seed(seed),
            )
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):  # the pipeline returned a black image
            return None
        # The pipeline resamples and slightly alters every pixel, but only the masked region may change.
        return replace(canvas, image=Image.composite(output.images[0].resize(mask.size), canvas.image, mask))
