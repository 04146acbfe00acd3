import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from counterlens.execution.tools.color import get_base_colors, predict_color
from counterlens.images.boxes import Box


# The CSS color keywords are the oracle: the tool's prototypes and its fitted layer do not come from them.
@pytest.mark.parametrize(
    "name", ["red", "orange", "yellow", "green", "blue", "purple", "pink", "tan", "black", "white", "gray", "silver"]
)
def test_a_css_color_gets_its_own_name(name):
    image = Image.new("RGB", (100, 100), "steelblue" if name == "green" else "darkgreen")
    ImageDraw.Draw(image).ellipse((30, 30, 70, 70), fill=name)
    probabilities = predict_color(image, Box(0.3, 0.3, 0.7, 0.7))
    assert max(probabilities, key=probabilities.get) == name


def test_metallic_gold_is_gold():
    probabilities = predict_color(Image.new("RGB", (40, 40), "#d4af37"), Box(0, 0, 1, 1))
    assert max(probabilities, key=probabilities.get) == "gold"


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.integers(1, 30))
def test_any_box_gives_a_distribution(edges, image_edge):
    (left, right), (top, bottom) = sorted(edges[:2]), sorted(edges[2:])
    probabilities = predict_color(Image.new("RGB", (image_edge, 7), "red"), Box(left, top, right, bottom))
    assert sum(probabilities.values()) == pytest.approx(1)


def test_a_description_is_split_into_base_colors():
    assert get_base_colors("Navy, grey and off-white") == ["blue", "gray", "white"]
