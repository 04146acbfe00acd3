"""Makes `image_edge` bound the number of image tokens, for each way in which image processors size their input."""

import math
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from counterlens.images.transforms import resize_to_fit

_MAX_ASPECT_RATIO = 200  # the processors of the Qwen-VL kind reject larger ratios
_MIN_PRESCALED_EDGE = 1344
_MIN_VARIABLE_EDGE = 256
_DEFAULT_VARIABLE_EDGE = 1024
_DEFAULT_GRID_EDGE = 1344
_DEFAULT_SPLIT_EDGE = 512
_MIN_INPUT_EDGE = 64  # a smaller `size` is that of a patch
_MAX_INPUT_EDGE = 10_000  # a larger `longest_edge` is an area
_SOFT_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the values that Gemma 4's image processor accepts
_TILE_COUNT_PARAMETERS = ("max_patches", "max_tiles", "max_num_tiles", "max_crops", "max_slice_nums")


@dataclass(frozen=True)
class ImageResizer:
    """Shrinks an image, which suffices if the number of tokens is constant or follows the image's size.

    Attributes:
        min_edge: The edge below which an image is not reduced to fit the context.
        default_edge: The edge for an image whose `edge` is None.
        max_edge: The edge of the largest square that the processor passes to the model without loss.
    """

    min_edge: int
    default_edge: int
    max_edge: int

    def resize(self, image: Image.Image, edge: int) -> Image.Image:
        """Return `image` as the processor should receive it for a longest edge of `edge` pixels."""
        if edge == self.max_edge:  # the processor applies its own limit, so this only bounds its work
            edge = max(2 * edge, _MIN_PRESCALED_EDGE)
        image = resize_to_fit(image, edge)
        min_side = max(image.size) // _MAX_ASPECT_RATIO + 1
        if min(image.size) < min_side:
            return ImageOps.pad(image, (max(image.width, min_side), max(image.height, min_side)))
        return image

    def get_processor_kwargs(self, edge: int) -> dict[str, Any]:
        """Return the image processor's arguments for a longest edge of `edge` pixels."""
        return {}


class SplitImageResizer(ImageResizer):
    """For SmolVLM and Idefics3, whose processor scales an image to a given edge and splits it into tiles."""

    def resize(self, image: Image.Image, edge: int) -> Image.Image:
        return image

    def get_processor_kwargs(self, edge: int) -> dict[str, Any]:
        return {"size": {"longest_edge": edge}}


@dataclass(frozen=True)
class TileCountResizer(ImageResizer):
    """For processors that choose a tile grid by aspect ratio, whatever the image's size. `min_edge` is a tile's.

    Attributes:
        parameter_name: The processor's parameter for the maximum number of tiles.
        min_tile_count: The smallest value that it accepts.
    """

    parameter_name: str
    min_tile_count: int

    def get_processor_kwargs(self, edge: int) -> dict[str, Any]:
        if edge >= self.max_edge:
            return {}
        return {self.parameter_name: max(edge**2 // self.min_edge**2, self.min_tile_count)}


@dataclass(frozen=True)
class TokenBudgetResizer(ImageResizer):
    """For Gemma 4, whose processor scales every image up or down to a budget of tokens.

    Attributes:
        token_edge: The edge of the square that one token represents.
    """

    token_edge: int

    def resize(self, image: Image.Image, edge: int) -> Image.Image:
        return super().resize(image, self.max_edge)

    def get_processor_kwargs(self, edge: int) -> dict[str, Any]:
        budgets = [budget for budget in _SOFT_TOKEN_BUDGETS if budget * self.token_edge**2 <= edge**2]
        return {"max_soft_tokens": max(budgets, default=_SOFT_TOKEN_BUDGETS[0])}


def create_image_resizer(image_processor: Any) -> ImageResizer:
    """Return the resizer that matches the parameters of `image_processor`."""
    size = dict(getattr(image_processor, "size", None) or {})
    input_edge = size.get("height") or size.get("shortest_edge")
    longest_edge = size.get("longest_edge")
    tile_size = getattr(image_processor, "max_image_size", None)
    if longest_edge and tile_size:
        return SplitImageResizer(dict(tile_size)["longest_edge"], _DEFAULT_SPLIT_EDGE, longest_edge)
    if hasattr(image_processor, "max_soft_tokens"):
        token_edge = image_processor.patch_size * image_processor.pooling_kernel_size
        budgets = _SOFT_TOKEN_BUDGETS[0], image_processor.max_soft_tokens, _SOFT_TOKEN_BUDGETS[-1]
        min_edge, default_edge, max_edge = (_get_square_edge(budget, token_edge) for budget in budgets)
        return TokenBudgetResizer(min_edge, default_edge, max_edge, token_edge)
    pinpoints = getattr(image_processor, "image_grid_pinpoints", None)
    if pinpoints and input_edge:
        max_edge = max(min(resolution) for resolution in pinpoints)
        return ImageResizer(input_edge, min(_DEFAULT_GRID_EDGE, max_edge), max_edge)
    tile_edge = getattr(image_processor, "tile_size", getattr(image_processor, "scale_resolution", size.get("height")))
    for parameter_name in _TILE_COUNT_PARAMETERS:
        if tile_edge and (max_tile_count := getattr(image_processor, parameter_name, None)):
            max_edge = _get_square_edge(max_tile_count, tile_edge)
            min_tile_count = getattr(image_processor, parameter_name.replace("max", "min"), 1)
            return TileCountResizer(tile_edge, max_edge, max_edge, parameter_name, min_tile_count)
    if longest_edge and longest_edge >= _MIN_INPUT_EDGE:
        return _create_variable_size_resizer(
            math.isqrt(longest_edge) if longest_edge > _MAX_INPUT_EDGE else longest_edge
        )
    if input_edge and input_edge >= _MIN_INPUT_EDGE:
        return ImageResizer(input_edge, input_edge, input_edge)
    return _create_variable_size_resizer(2 * _DEFAULT_VARIABLE_EDGE)


def _create_variable_size_resizer(max_edge: int) -> ImageResizer:
    return ImageResizer(min(_MIN_VARIABLE_EDGE, max_edge), min(_DEFAULT_VARIABLE_EDGE, max_edge), max_edge)


def _get_square_edge(cell_count: int, cell_edge: int) -> int:
    """Return the edge of a square with the area of `cell_count` square cells."""
    return math.ceil(math.sqrt(cell_count) * cell_edge)
