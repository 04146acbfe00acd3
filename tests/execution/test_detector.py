"""The default detector, on its real weights."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from counterlens.errors import SetupError
from counterlens.execution.tools.detector import load_detector
from counterlens.images.loading import ImageInput

COFFEE = ImageInput.read(Path(__file__).parents[2] / "examples" / "coffee.jpg")


@pytest.fixture(scope="module")
def detector():
    try:
        detector = load_detector(torch.device("cpu"), False)
    except SetupError as error:
        pytest.skip(str(error))
    yield detector
    detector.close()


def get_best_detection(detector, phrase):
    return max(detector.detect([COFFEE], [phrase])[0], key=lambda detection: detection.probability)


def test_present_classes_score_above_absent_ones(detector):
    # DETR knows "cup", "spoon" and "dog". Only OWL-ViT knows "saucer" and "lantern".
    present = [get_best_detection(detector, phrase).probability for phrase in ("cup", "spoon", "saucer")]
    absent = [get_best_detection(detector, phrase).probability for phrase in ("dog", "lantern", "man")]
    assert min(present) > 0.4 > 0.2 > max(absent)


def test_each_instance_has_one_box_in_the_right_place(detector):
    [cup] = [detection for detection in detector.detect([COFFEE], ["cup"])[0] if detection.probability > 0.6]
    assert get_best_detection(detector, "spoon").box.center[0] > cup.box.center[0]


def test_a_phrase_scores_the_same_beside_other_phrases(detector):
    detections = detector.detect([COFFEE], ["a very long phrase <|endoftext|> " * 9, "saucer"])[0]
    saucer = next(detection for detection in detections if detection.phrase == "saucer")
    assert saucer.probability == pytest.approx(get_best_detection(detector, "saucer").probability, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 1), (1, 4000)])
def test_a_degenerate_image_has_no_probable_detection(detector, size):
    [detections] = detector.detect([ImageInput.from_pil(Image.new("RGB", size))], ["dog"])
    assert all(detection.probability < 0.5 for detection in detections)
