"""Bounding boxes in normalized coordinates."""

from typing import NamedTuple


class Box(NamedTuple):
    """A bounding box whose edges are fractions of the image's width and height."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_pixels(cls, x: float, y: float, width: float, height: float, size: tuple[int, int]) -> Box:
        """Normalize the rectangle `x`, `y`, `width`, `height` by the image `size`, and clip it to the image."""
        edges = x / size[0], y / size[1], (x + width) / size[0], (y + height) / size[1]
        return cls(*(round(_clip_to_unit_interval(edge), 4) for edge in edges))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def center(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def expand(self, margin: float) -> Box:
        """Add `margin`, a fraction of the box's own size, on every side, and clip the result to the image."""
        x_margin = margin * self.width
        y_margin = margin * self.height
        edges = self.left - x_margin, self.top - y_margin, self.right + x_margin, self.bottom + y_margin
        return Box(*map(_clip_to_unit_interval, edges))

    def compute_coverage(self, other: Box) -> float:
        """Return the fraction of this box's area that lies inside `other`."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return width * height / self.area if width > 0 and height > 0 else 0.0

    def compute_overlap(self, other: Box) -> float:
        """Return the intersection with `other` over the area of the smaller box."""
        return max(self.compute_coverage(other), other.compute_coverage(self))

    def compute_iou(self, other: Box) -> float:
        """Return the intersection with `other` over the union."""
        intersection = self.compute_coverage(other) * self.area
        return intersection / (self.area + other.area - intersection) if intersection else 0.0

    def to_pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the edges in an image of `size`, at least one pixel apart."""
        image_width, image_height = size
        left = min(int(self.left * image_width), image_width - 1)
        top = min(int(self.top * image_height), image_height - 1)
        right = max(round(self.right * image_width), left + 1)
        bottom = max(round(self.bottom * image_height), top + 1)
        return left, top, right, bottom


def _clip_to_unit_interval(value: float) -> float:
    return min(max(value, 0.0), 1.0)
