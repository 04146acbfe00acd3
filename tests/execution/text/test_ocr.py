"""The default recognizer, on drawn images."""

import socket

import pytest
from PIL import Image, ImageDraw, ImageFont

from counterlens.execution.tools.ocr import RapidOcrRecognizer
from counterlens.images.loading import ImageInput


@pytest.fixture(scope="module")
def recognizer():
    return RapidOcrRecognizer()


def draw_text(text):
    image = Image.new("RGB", (320, 120), "white")
    ImageDraw.Draw(image).text((30, 70), text, "black", ImageFont.load_default(28))
    return image


def test_text_and_box_are_recognized_offline_and_once(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the recognizer opened a connection"))
    recognizer = RapidOcrRecognizer()
    image = ImageInput.read(draw_text("Invoice KX-4821"))
    spans = recognizer.recognize(image)
    assert [span.text for span in spans] == ["Invoice KX-4821"]
    assert spans[0].box == pytest.approx((0.09, 0.6, 0.76, 0.85), abs=0.08)
    assert recognizer.recognize(image) is spans


def test_upside_down_text_is_recognized(recognizer):
    spans = recognizer.recognize(ImageInput.read(draw_text("Fragile glassware").rotate(180)))
    assert [span.text for span in spans] == ["Fragile glassware"]


@pytest.mark.parametrize("size", [(1, 1), (1, 201), (3000, 2), (64, 64)])
def test_blank_image_of_any_shape_has_no_text(recognizer, size):
    assert recognizer.recognize(ImageInput.read(Image.new("RGB", size, "gray"))) == []
