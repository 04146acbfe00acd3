"""The protocol of an object detector."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput


class Detection(NamedTuple):
    """A `box` that shows what `phrase` names, with a calibrated `probability`."""

    phrase: str
    box: Box
    probability: float


class ObjectDetector(Protocol):
    """An open-vocabulary object detector."""

    def detect(self, images: Sequence[ImageInput], phrases: Sequence[str]) -> list[list[Detection]]:
        """Return, for each of `images`, the detections of all `phrases`.

        A phrase is a singular noun, perhaps with adjectives. Each object appears once for a phrase. Improbable
        detections are useful too: they locate an object that is known to be present.
        """
