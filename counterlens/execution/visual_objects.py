"""Sets of detected objects, and the constraints that a program's steps put on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from counterlens.execution.base import MissingObjectError
from counterlens.execution.tools.base import ObjectDetector
from counterlens.execution.values import EvidenceSource, ObjectSet, ScoredObject
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput

WHOLE_IMAGE = Box(0.0, 0.0, 1.0, 1.0)
DUPLICATE_IOU = 0.6
MAX_OBJECTS = 100


@dataclass(frozen=True)
class Constraint:
    """A condition on the members of a set.

    Attributes:
        score: Returns the probability that an object satisfies the condition.
        source: What `score` measures. For `MODEL` it is only a plausibility, and `question` decides.
        question: The yes-or-no question that verifies the condition on one object.
        negated: Whether the members are the objects for which the answer to `question` is no.
    """

    score: Callable[[ScoredObject], float]
    source: EvidenceSource
    question: str = ""
    negated: bool = False


@dataclass(frozen=True)
class VisualObjectSet(ObjectSet):
    """An `ObjectSet` that remembers how it was selected, so that other detections can be tested alike.

    Attributes:
        detections: The objects of its class, before any constraint.
        constraints: The conditions that `objects` were scored by.
        images: The indices of the images that it is restricted to.
        categories: The classes that its members are expected to be kinds of.
        missing_anchor: Set if it was selected by a relation to an object that is absent.
    """

    detections: tuple[ScoredObject, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    images: tuple[int, ...] = ()
    categories: tuple[str, ...] = ()
    missing_anchor: MissingObjectError | None = None

    @property
    def reliability(self) -> float:
        """The probability that a measurement on the best object is a measurement on the referent."""
        return math.sqrt(self.max_probability)

    @property
    def best_image(self) -> int:
        """The index of the image that most probably shows the referent."""
        best_object = self.best_object
        return best_object.image if best_object else self.images[0]

    def add_constraint(self, constraint: Constraint) -> VisualObjectSet:
        """Return the set of the members that also satisfy `constraint`."""
        objects = [
            replace(member, probability=member.probability * constraint.score(member)) for member in self.objects
        ]
        return replace(self, objects=tuple(objects), constraints=(*self.constraints, constraint))

    def restrict_to_image(self, index: int) -> VisualObjectSet:
        """Return the set of the members in image number `index`."""
        objects = tuple(member for member in self.objects if member.image == index)
        detections = tuple(member for member in self.detections if member.image == index)
        return replace(self, objects=objects, detections=detections, images=(index,))

    def score_constraints(self, candidate: ScoredObject, sources: Iterable[EvidenceSource] = EvidenceSource) -> float:
        """Return the probability that `candidate` satisfies the constraints whose source is in `sources`."""
        included = set(sources)
        return math.prod(
            constraint.score(candidate) for constraint in self.constraints if constraint.source in included
        )

    def has_constraint(self, *sources: EvidenceSource) -> bool:
        """Return whether any constraint's source is in `sources`."""
        return any(constraint.source in sources for constraint in self.constraints)


def detect_objects(
    detector: ObjectDetector, images: Sequence[ImageInput], indices: Sequence[int], phrases: Sequence[str]
) -> list[ScoredObject]:
    """Return the detections of `phrases` in the `images` at `indices`, most probable first."""
    detections = detector.detect([images[index] for index in indices], phrases)
    objects = [
        ScoredObject(detection.phrase, detection.probability, detection.box, index)
        for index, image_detections in zip(indices, detections, strict=True)
        for detection in image_detections
    ]
    return sorted(objects, key=lambda member: -member.probability)


def remove_duplicates(objects: Sequence[ScoredObject]) -> tuple[ScoredObject, ...]:
    """Keep one name for each box of `objects`, which are sorted by descending probability."""
    kept: list[ScoredObject] = []
    for candidate in objects:
        if not any(other.name != candidate.name and is_same_object(candidate, other) for other in kept):
            kept.append(candidate)
        if len(kept) == MAX_OBJECTS:
            break
    return tuple(kept)


def is_same_object(first: ScoredObject, second: ScoredObject) -> bool:
    """Return whether `first` and `second` are nearly the same box of one image."""
    return first.image == second.image and get_box(first).compute_iou(get_box(second)) > DUPLICATE_IOU


def get_box(member: ScoredObject) -> Box:
    """Return the box of `member`. The scene as a whole has none of its own."""
    return member.box or WHOLE_IMAGE
