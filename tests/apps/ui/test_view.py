"""The view of an answer, and the files that `run --html` and `run --annotate` save."""

import io
import json
import math
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor
from typer.testing import CliRunner

from counterlens.apps.cli.main import app
from counterlens.apps.ui.annotated_image import encode_annotated_image
from counterlens.apps.ui.evidence import arrange_evidence
from counterlens.apps.ui.turn import Turn
from counterlens.apps.ui.view import render_saved_page
from counterlens.errors import InputError
from counterlens.images.loading import ImageInput
from tests.image_files import create_document

QUESTION = "What color is the <b>circle</b>?"
WHITE_IMAGE = ImageInput.from_pil(Image.new("RGB", (400, 200), "white"))
BLACK_IMAGE = ImageInput.from_pil(Image.new("RGB", (100, 100), "black"))


class HtmlDocument(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self._open_elements = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})
        if tag not in ("img", "meta"):
            self._open_elements.append(self.elements[-1])

    def handle_endtag(self, tag):
        self._open_elements.pop()

    def handle_data(self, text):
        for element in self._open_elements:
            element["text"] += text

    def get_texts(self, class_name):
        return [element["text"] for element in self.elements if class_name in element.get("class", "").split()]


def create_evidence(step, box, image=0, text="Found it."):
    return {"step": step, "text": text, "probability": 0.9, "image": image, "box": box}


@pytest.fixture
def run_command(tiny_smolvlm, photo):
    def invoke_run(*options):
        defaults = ["--model", tiny_smolvlm, "--answer-tokens", "8", "--rationale-tokens", "8", "--json"]
        arguments = ["run", str(photo), QUESTION, *defaults, *map(str, options)]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    return invoke_run


def test_saved_page_has_every_step_and_is_self_contained(run_command, tmp_path):
    result = run_command("--method", "full", "--shots", "1", "--html", tmp_path / "trace.html")
    html = (tmp_path / "trace.html").read_text(encoding="utf-8")
    document = HtmlDocument(html)
    assert document.get_texts("question") == [QUESTION]
    assert document.get_texts("answer") == [result["answer"]]
    assert document.get_texts("rationale") == [result["rationale"]]
    assert document.get_texts("direct-answer") == [run_command("--method", "direct")["answer"]]
    assert len(document.get_texts("call")) == len(result["program"])
    urls = [element[name] for element in document.elements for name in ("src", "href") if name in element]
    assert len(urls) == 3 and all(url.startswith("data:image/jpeg") for url in urls)
    assert "<script" not in html and str(tmp_path.parent) not in html


@pytest.mark.parametrize(
    "method", [pytest.param("auto", marks=pytest.mark.slow), "direct", "cot", "ccot", "coct", "vcd"]
)
def test_saved_page_shows_the_answer_of_every_method(run_command, tmp_path, method):
    result = run_command("--method", method, "--html", tmp_path / "trace.html")
    document = HtmlDocument((tmp_path / "trace.html").read_text(encoding="utf-8"))
    assert (document.get_texts("answer"), document.get_texts("method")) == ([result["answer"]], [method])


@pytest.mark.parametrize(("option", "signature"), [("--html", b"<!doctype html>"), ("--annotate", b"\x89PNG")])
def test_existing_file_is_replaced_only_with_overwrite(run_command, tmp_path, photo, option, signature):
    existing_path = tmp_path / "existing.png"
    existing_path.write_text("existing")
    for arguments, expected_message in [
        ([existing_path], "exists; choose another"),
        ([photo, "--overwrite"], "one of the images"),
        ([tmp_path / "a/b.png"], "directory"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            run_command(option, *arguments)
    assert existing_path.read_text() == "existing"
    run_command("--method", "direct", option, existing_path, "--overwrite")
    assert existing_path.read_bytes().startswith(signature)


def test_annotate_refuses_an_unknown_extension(run_command, tmp_path):
    with pytest.raises(InputError, match=r"\.png, \.jpg"):
        run_command("--annotate", tmp_path / "marked.txt")


@pytest.mark.parametrize(
    ("options", "expected_values"),
    [
        (["--choices", "teal, mauve"], {"teal", "mauve"}),
        (["--choices", "teal, dark", "--choices", "mauve, light"], {"teal, dark", "mauve, light"}),
    ],
)
def test_choices_restrict_the_value(run_command, options, expected_values):
    assert run_command("--method", "direct", *options)["value"] in expected_values


def test_steps_that_share_a_box_share_a_label():
    left_box, right_box = [0.1, 0.2, 0.4, 0.8], [0.6, 0.2, 0.9, 0.8]
    evidence = [
        create_evidence("Find(cup)", left_box, image=1),
        create_evidence("Find(cup)", right_box, image=1),
        create_evidence("Filter(red)", left_box, image=1),
        create_evidence("Count()", None, image=1),
    ]
    steps, figures = arrange_evidence([BLACK_IMAGE, WHITE_IMAGE], evidence)
    assert [(step.name, len(step.items)) for step in steps] == [("Find(cup)", 2), ("Filter(red)", 1), ("Count()", 1)]
    labels = [[annotation.label for annotation in figure.annotations] for figure in figures]
    assert labels == [[], ["1, 2  Find(cup)", "1"]]


@pytest.mark.parametrize(("bottom", "expected_label"), [(0.9, "1  Relate(cup, ...)"), (0.53, "1")])
def test_label_is_shortened_and_a_line_of_text_gets_only_its_number(bottom, expected_label):
    _, [figure] = arrange_evidence([WHITE_IMAGE], [create_evidence("Relate(cup, on, subject)", [0.5, 0.5, 1, bottom])])
    assert figure.annotations[0].label == expected_label


def test_evidence_on_a_later_page_displays_that_page():
    document = ImageInput(create_document(["red", "blue"], "TIFF"))
    _, [figure] = arrange_evidence([document], [create_evidence("Read(total)", [0, 0, 1, 1]) | {"page": 2}])
    assert (figure.caption, figure.image.decode().getpixel((0, 0))) == ("Page 2 of 2", (0, 0, 255))


def test_annotated_image_has_the_outline_on_the_box_and_leaves_the_source_unchanged():
    steps, figures = arrange_evidence([WHITE_IMAGE], [create_evidence("Find(cup)", [0.25, 0.25, 0.75, 0.75])])
    annotated = Image.open(io.BytesIO(encode_annotated_image(figures)))
    assert annotated.size == (400, 200)
    assert annotated.getpixel((100, 100)) == annotated.getpixel((200, 150)) == ImageColor.getrgb(steps[0].color)
    assert annotated.getpixel((200, 100)) == (255, 255, 255)
    assert WHITE_IMAGE.decode().getcolors() == [(400 * 200, (255, 255, 255))]


def test_token_is_attributed_to_the_stream_with_the_higher_probability():
    token_logprobs = [
        {"text": text, "logprobs": {"image": math.log(image), "rationale": math.log(rationale)}}
        for text, image, rationale in [(" A", 0.9, 0.1), (" red", 0.1, 0.8), (" END", 0.5, 0.5)]
    ]
    turn = Turn("?", [], state={"answer": "A red"}, token_logprobs=token_logprobs)
    document = HtmlDocument(render_saved_page(turn))
    assert (document.get_texts("token-image")[0], document.get_texts("token-rationale")[0]) == ("A", " red")
    assert document.get_texts("answer") == ["A red"]

    turn.state = {"answer": "I am not sure."}
    assert HtmlDocument(render_saved_page(turn)).get_texts("answer") == ["I am not sure."]


MARKUP_FRAGMENTS = ["<b>", "</div>", "</title>", "</style>", '"', "&lt;", "{{ 7*7 }}", "<script>", "x"]


@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1).map("".join), st.booleans())
def test_no_text_becomes_an_element(markup, has_scene_graph):
    def render_tags(text):
        relation = {"subject": text, "relation": text, "object": text}
        scene_graph = json.dumps({"objects": [{"name": text, "attributes": [text]}], "relations": [relation]})
        state = {
            "answer": text,
            "rationale": scene_graph if has_scene_graph else f"a {text}",
            "writer": text,
            "notes": [text],
            "program": [
                {"function": "Find", "args": [text], "inputs": []},
                {"function": "Count", "args": [], "inputs": [0]},
            ],
            "check": {"answer": text},
            "evidence": [create_evidence(text, [0, 0, 1, 1], text=text)],
        }
        turn = Turn(text, [BLACK_IMAGE], model_name=text, state=state, direct_answer=text, error=text)
        document = HtmlDocument(render_saved_page(turn))
        assert document.get_texts("question") == document.get_texts("answer") == [text]
        assert document.get_texts("finding-text") == [text]
        return [element["tag"] for element in document.elements]

    assert render_tags(markup) == render_tags("plain")
