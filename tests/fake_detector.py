"""A detector that finds what a test tells it to, in the `photo` fixture."""

from counterlens.execution.tools.base import Detection
from counterlens.images.boxes import Box

CIRCLE = Box.from_pixels(30, 60, 140, 140, (384, 256))
SQUARE = Box.from_pixels(220, 65, 130, 130, (384, 256))


class ScriptedDetector:
    """Takes a list of (probability, box) for each phrase. A third item restricts a box to one image's digest."""

    def __init__(self, boxes_by_phrase):
        self.boxes_by_phrase = boxes_by_phrase

    def detect(self, images, phrases):
        return [
            [
                Detection(phrase, box, probability)
                for phrase in phrases
                for probability, box, *digest in self.boxes_by_phrase.get(phrase, [])
                if digest in ([], [image.digest])
            ]
            for image in images
        ]
