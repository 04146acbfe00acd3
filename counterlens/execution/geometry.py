"""The probabilities that spatial words hold of bounding boxes."""

import math

from scipy.special import expit

from counterlens.images.boxes import Box
from counterlens.programs.predicates import COMPARATIVES, DIRECTIONS, SIDES

SIDE_SHARPNESS = 20  # logits for each image width of offset
CENTER_RADIUS = 0.25
PROXIMITY_RELATIONS = {"near", "next to", "beside", "by", "close to", "around", "at"}
DEPTH_RELATIONS = {"in front of": 1, "behind": -1}
BELOW_RELATIONS = {"under", "underneath", "beneath"}


def is_position(value: str) -> bool:
    """Return whether `value` names a part of the image."""
    return value in SIDES or value == "middle"


def score_position(box: Box, position: str) -> float:
    """Return the probability that `box` is at `position`: a side of the image, or "middle"."""
    if position == "middle":
        x, y = box.center
        return math.exp(-((x - 0.5) ** 2 + 0.3 * (y - 0.5) ** 2) / CENTER_RADIUS**2)
    axis, sign = SIDES[position]
    return float(expit(SIDE_SHARPNESS * sign * (box.center[axis] - 0.5)))


def is_direction(relation: str) -> bool:
    """Return whether two boxes alone decide `relation`."""
    return relation in DIRECTIONS


def score_relation(subject: Box, relation: str, other: Box) -> float:
    """Return the probability that `subject` is `relation` `other`.

    For a direction this is a measurement. For any other relation it is only how plausible the two boxes make it:
    wearing, holding, riding and most others need contact.
    """
    if relation in DIRECTIONS:
        axis, sign = DIRECTIONS[relation]
        return float(expit(SIDE_SHARPNESS * sign * (subject.center[axis] - other.center[axis])))
    proximity = math.exp(-_compute_gap(subject, other) / 0.1)
    if relation in DEPTH_RELATIONS:  # on level ground, the nearer object ends lower in the image
        return proximity * float(expit(10 * DEPTH_RELATIONS[relation] * (subject.bottom - other.bottom)))
    if relation in BELOW_RELATIONS:
        return proximity * score_relation(subject, "below", other)
    if relation in PROXIMITY_RELATIONS:
        return proximity
    return proximity * (0.3 + 0.7 * subject.compute_overlap(other))


def score_comparative(first: Box, comparative: str, second: Box) -> float:
    """Return the probability that `first` is `comparative` than `second`, for one of `COMPARATIVES`."""
    dimension, is_greater = COMPARATIVES[comparative]
    log_ratio = math.log((getattr(first, dimension) + 1e-6) / (getattr(second, dimension) + 1e-6))
    return float(expit(3 * (log_ratio if is_greater else -log_ratio)))


def describe_position(box: Box) -> str:
    """Return where `box` is, in words: "on the left", "at the top right" or "in the middle"."""
    x, y = box.center
    column = "left" if x < 0.42 else "right" if x > 0.58 else ""
    row = "top" if y < 0.3 else "bottom" if y > 0.7 else ""
    if row:
        return f"at the {row} {column}".rstrip()
    return f"on the {column}" if column else "in the middle"


def _compute_gap(first: Box, second: Box) -> float:
    horizontal_gap = max(first.left - second.right, second.left - first.right, 0)
    vertical_gap = max(first.top - second.bottom, second.top - first.bottom, 0)
    return math.hypot(horizontal_gap, vertical_gap)
