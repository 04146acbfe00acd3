"""The chat page, in Chromium."""

import io
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect
from sse_starlette.sse import AppStatus

from counterlens import GraphContext, Settings
from counterlens.apps.ui.chat_app import build_chat_app
from counterlens.graph.graph_cache import GraphCache
from counterlens.retrieval.store import PairStore
from tests.apps.ui.helpers import (
    PHONE_VIEWPORT,
    RATIONALE_TOKENS,
    ChatPage,
    FirstPairSelector,
    FixedPlanner,
    TwoColorModel,
    get_prompt_text,
    has_horizontal_overflow,
)
from tests.fake_detector import CIRCLE, SQUARE, ScriptedDetector
from tests.fake_recognizer import ScriptedRecognizer
from tests.image_files import create_document, encode_image
from tests.serving import assert_image_variants_decoded, create_image_variants, run_server

QUESTION = "What color is the circle?"
CORRECTION = "The circle is green."
MARKUP = '<img src=x onerror="window.ran=1"></textarea><b>b</b> ${window.ran=1} {{value}}<script>window.ran=1</script>'


@pytest.fixture
def model():
    model = TwoColorModel()
    yield model
    model.can_finish.set()


@pytest.fixture(scope="module")
def selector(tmp_path_factory):
    store_directory = tmp_path_factory.mktemp("pairs") / "store"
    shutil.copytree(Path(__file__).parents[2] / "retrieval" / "store-format-1", store_directory)
    return FirstPairSelector(PairStore(store_directory))


@pytest.fixture
def graph_cache(model, selector):
    settings = Settings(method="red", rationale_tokens=RATIONALE_TOKENS, shots=1, device="cpu")
    detector = ScriptedDetector({"circle": [(0.95, CIRCLE)], "square": [(0.95, SQUARE)]})
    components = {"planner": FixedPlanner(), "selector": selector, "recognizer": ScriptedRecognizer("")}
    context = GraphContext(settings, model=model, detector=detector, **components)
    return GraphCache(settings, context=context)


@pytest.fixture
def url(graph_cache):
    with run_server(build_chat_app(graph_cache)) as url:
        yield url


@pytest.fixture
def chat(url, open_page):
    return ChatPage(open_page(url))


def get_weight_field(chat):
    return chat.card.get_by_role("spinbutton", name="λ")


def set_weight(chat, text):
    get_weight_field(chat).fill(text)
    get_weight_field(chat).press("Tab")


def download_displayed_images(chat):
    sources = [image.get_attribute("src") for image in chat.card.locator(".figure img").all()]
    return [Image.open(io.BytesIO(httpx.get(urljoin(chat.page.url, source)).content)) for source in sources]


def test_edited_rationale_gets_a_persons_weight_and_only_the_answer_runs_again(chat, model, photo):
    chat.ask_question(QUESTION, photo)
    expect(chat.card.locator(".answer")).to_have_text("It is red.")
    assert float(get_weight_field(chat).input_value()) < 1

    chat.redo_with_rationale(CORRECTION)
    expect(chat.card.locator(".answer")).to_have_text("It is green.")
    expect(chat.card.locator(".answer .token-rationale")).to_have_text("green.")
    expect(chat.card.locator(".direct-answer")).to_have_text("It is red.")
    expect(chat.card.locator(".rationale-status")).to_contain_text("Written by you")
    assert float(get_weight_field(chat).input_value()) > 1
    assert model.rationale_count == 1

    chat.ask_question("And the square?")
    assert [message.parts[-1] for message in model.last_prompt] == [QUESTION, "It is green.", "And the square?"]
    assert len(model.last_images) == 1


def test_edited_rationale_keeps_a_weight_that_the_user_set(chat, photo):
    chat.ask_question(QUESTION, photo)
    chat.card.get_by_role("slider").fill("0.1")
    expect(chat.card.get_by_role("button", name="Reset")).to_be_enabled()
    chat.wait_until_idle()
    chat.redo_with_rationale(CORRECTION)
    expect(chat.card.locator(".rationale-status")).to_contain_text("Written by you")
    chat.wait_until_idle()
    expect(chat.card.locator(".answer")).to_have_text("It is red.")
    expect(get_weight_field(chat)).to_have_value("0.1")


def test_reset_button_and_empty_field_restore_the_initial_weight_and_answer_again(chat, model, photo):
    model.rationale = CORRECTION
    chat.ask_question(QUESTION, photo)
    initial_weight = get_weight_field(chat).input_value()
    for reset_weight in (chat.card.get_by_role("button", name="Reset").click, lambda: set_weight(chat, "")):
        set_weight(chat, "4")
        expect(chat.card.locator(".answer")).to_have_text("It is green.")
        reset_weight()
        expect(chat.card.locator(".answer")).to_have_text("It is red.")
        expect(get_weight_field(chat)).to_have_value(initial_weight)
    expect(chat.page.locator(".error:visible")).to_have_count(0)


def test_auto_draws_labelled_boxes_that_light_up_with_their_step(chat, photo):
    chat.select_method("auto")
    chat.ask_question("Is the circle to the left or to the right of the square?", photo)
    image_bounds = chat.card.locator(".figure img").bounding_box()
    boxes = {name: chat.card.locator(".box", has_text=name) for name in ("circle", "square")}
    for name, expected_box in (("circle", CIRCLE), ("square", SQUARE)):
        bounds = boxes[name].bounding_box()
        left = (bounds["x"] - image_bounds["x"]) / image_bounds["width"]
        top = (bounds["y"] - image_bounds["y"]) / image_bounds["height"]
        expected = (expected_box.left, expected_box.top, expected_box.width)
        assert (left, top, bounds["width"] / image_bounds["width"]) == pytest.approx(expected, abs=0.01)

    steps = {name: chat.card.locator(".step", has=chat.page.locator("code", has_text=name)).first for name in boxes}
    steps["circle"].focus()
    expect(boxes["circle"]).to_have_css("opacity", "1")
    expect(boxes["square"]).not_to_have_css("opacity", "1")
    steps["square"].hover()
    expect(boxes["square"]).to_have_css("opacity", "1")
    expect(boxes["circle"]).not_to_have_css("opacity", "1")
    expect(steps["circle"].locator(".close-up").first).not_to_have_js_property("naturalWidth", 0)
    expect(chat.card.locator(".direct-answer")).to_be_visible()
    expect(chat.card).not_to_contain_text("blurred")


def test_answer_that_overrules_its_rationale_says_so(chat, model, photo):
    model.rationale = CORRECTION
    chat.ask_question(QUESTION, photo)
    expect(chat.card.locator(".answer")).to_have_text("It is red.")
    expect(chat.card.locator(".overruled")).to_be_visible()
    set_weight(chat, "4")
    expect(chat.card.locator(".answer")).to_have_text("It is green.")
    expect(chat.card.locator(".overruled")).to_have_count(0)


def test_edited_rationale_is_checked_again(chat, photo):
    chat.ask_question(QUESTION, photo)
    chat.redo_with_rationale('{"objects": []}')
    expect(chat.card.locator(".note", has_text="failed its check")).to_be_visible()


@pytest.mark.slow
def test_corrected_rationale_changes_the_answer_on_real_weights(open_page, data_directory):
    graph_cache = GraphCache(Settings(model="HuggingFaceTB/SmolVLM-500M-Instruct"))
    graph_cache.warm_up()
    with run_server(build_chat_app(graph_cache)) as url:
        chat = ChatPage(open_page(url))
        chat.page.locator("#file-input").set_input_files(data_directory / "benchmarks/llava-bench/images/002.jpg")
        chat.start_question("What fruit is this?")
        expect(chat.card).to_have_attribute("aria-busy", "false", timeout=600_000)
        expect(chat.card).not_to_contain_text("mangosteen", ignore_case=True)
        chat.redo_with_rationale("These are mangosteens: purple shells with white segments inside.")
        expect(chat.card.locator(".answer")).to_contain_text("mangosteen", ignore_case=True, timeout=600_000)


def test_conversation_survives_a_reload_during_an_answer(chat, model, photo):
    model.can_finish.clear()
    chat.start_question(QUESTION, photo)
    expect(chat.card.locator(".answer")).to_have_text("It is")
    chat.page.reload()
    expect(chat.card.locator(".question")).to_have_text(QUESTION)
    model.can_finish.set()
    expect(chat.card.locator(".answer")).to_have_text("It is red.")

    chat.ask_question("And the square?")
    assert [message.parts[-1] for message in model.last_prompt] == [QUESTION, "It is red.", "And the square?"]
    assert len(model.last_images) == 1


def test_question_without_a_picture_asks_for_one_and_is_kept(chat, model, photo):
    chat.ask_question(QUESTION, photo)
    chat.page.get_by_role("button", name="New conversation").click()
    expect(chat.page.locator("#welcome")).to_be_visible()
    request_count = len(model.answer_streams)
    chat.submit_question("What is in the picture?")
    expect(chat.message).to_contain_text("add a picture")
    expect(chat.question_field).to_have_value("What is in the picture?")
    assert (chat.cards.count(), len(model.answer_streams)) == (0, request_count)


def test_picture_and_answer_are_in_view_on_a_phone(url, open_page, photo):
    chat = ChatPage(open_page(url, viewport=PHONE_VIEWPORT))
    for question, image_path in ((QUESTION, photo), ("And the square?", None)):
        chat.ask_question(question, image_path)
        expect(chat.card.locator(".figure img")).to_be_in_viewport(ratio=1)
        expect(chat.card.locator(".answer")).to_be_in_viewport(ratio=1)
        answer_bounds = chat.card.locator(".answer").bounding_box()
        assert answer_bounds["y"] + answer_bounds["height"] < chat.page.locator(".composer").bounding_box()["y"]
    expect(get_weight_field(chat)).to_be_hidden()
    expect(chat.page.locator("#options")).to_be_hidden()
    assert not has_horizontal_overflow(chat.page)


@contextmanager
def run_interruptible_server(app, port=0):
    """Serve `app` on `port`. On exit, end its event streams as Ctrl-C does."""
    try:
        with run_server(app, port) as url:
            try:
                yield url
            finally:
                AppStatus.should_exit = True
    finally:
        AppStatus.should_exit = False


def test_lost_server_is_reported_and_the_question_can_be_retried_after_a_restart(graph_cache, open_page, model, photo):
    with run_interruptible_server(build_chat_app(graph_cache)) as url:
        chat = ChatPage(open_page(url))
        model.can_finish.clear()
        chat.start_question(QUESTION, photo)
        expect(chat.card.locator(".answer")).to_have_text("It is")
    expect(chat.page.get_by_text("The server is not answering")).to_be_visible()

    model.can_finish.set()
    with run_interruptible_server(build_chat_app(graph_cache), urlsplit(url).port):
        expect(chat.page.get_by_text("The server is not answering")).to_be_hidden()
        expect(chat.card.get_by_text("The server stopped before this answer was finished")).to_be_visible()
        chat.card.get_by_role("button", name="Ask again").click()
        expect(chat.card.locator(".answer")).to_have_text("It is red.")
        assert len(model.last_images) == 1


def test_question_during_a_redo_leaves_both_answers_whole(chat, model, photo):
    chat.ask_question(QUESTION, photo)
    model.can_finish.clear()
    chat.redo_with_rationale(CORRECTION)
    expect(chat.card.locator(".answer")).to_have_text("It is")
    chat.start_question("And the square?")
    model.can_finish.set()
    expect(chat.cards.locator(".answer")).to_have_text(["It is green.", "It is red."])


def test_stopped_answer_can_be_retried(chat, model, photo):
    model.can_finish.clear()
    chat.start_question(QUESTION, photo)
    chat.page.get_by_role("button", name="Stop").click()
    expect(chat.card.locator(".error:visible")).to_have_text("stopped")
    model.can_finish.set()
    chat.card.get_by_role("button", name="Ask again").click()
    expect(chat.card.locator(".answer")).to_have_text("It is red.")


def test_drop_area_opens_a_file_chooser_and_a_refused_file_keeps_the_question(chat, photo):
    chat.question_field.fill(QUESTION)
    with chat.page.expect_file_chooser() as chooser:
        chat.page.locator("#drop-area").click()
    chooser.value.set_files({"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Not an image."})
    expect(chat.message).to_contain_text("notes.txt: not an image")
    expect(chat.question_field).to_have_value(QUESTION)
    expect(chat.page.locator(".attachment")).to_have_count(0)

    with chat.page.expect_file_chooser() as chooser:
        chat.page.get_by_role("button", name="Add a picture or a PDF").click()
    chooser.value.set_files(photo)
    chat.question_field.press("Enter")
    expect(chat.card.locator(".answer")).to_have_text("It is red.")


def test_compared_methods_are_named_and_a_saved_page_fits_a_phone(chat, model, open_page, photo, tmp_path):
    chat.select_method("full")
    expect(chat.page.locator("#method-description")).to_contain_text("example pairs")
    model.rationale = '{"objects": [{"name": "circle", "attributes": ["red"]}], "relations": []}'
    chat.ask_question(f"{QUESTION} {'x' * 80}", photo)
    expect(chat.card.locator(".entity")).to_have_text("circlered")
    expect(get_weight_field(chat)).to_be_visible()
    with chat.page.expect_download() as download:
        chat.card.get_by_role("link", name="Save as a page").click()
    download.value.save_as(tmp_path / "answer.html")

    for method, editor_count in (("cot", 1), ("direct", 0)):  # λ has no effect on either.
        chat.select_method(method)
        chat.ask_question(f"{QUESTION} {'x' * 80}")
        assert len(model.last_prompt) == 1, "a repeated question must not see the previous answer"
        expect(get_weight_field(chat)).to_have_count(0)
        expect(chat.card.get_by_role("textbox", name="Rationale")).to_have_count(editor_count)
    expect(chat.cards.locator(".method")).to_have_text(["full", "cot", "direct"])
    expect(chat.cards.locator(".model")).to_have_text(["SmolVLM-500M-Instruct"] * 3)

    saved_page = open_page((tmp_path / "answer.html").as_uri(), viewport=PHONE_VIEWPORT, color_scheme="dark")
    expect(saved_page.locator(".answer")).to_have_text("It is red.")
    expect(saved_page.locator(".pair img")).to_have_count(2)
    expect(saved_page.locator(".pair-description")).to_be_visible()
    assert not has_horizontal_overflow(saved_page)
    background = saved_page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert all(int(channel) < 40 for channel in re.findall(r"\d+", background))


def test_examples_are_answered_on_a_click_and_nothing_is_loaded_from_elsewhere(chat, url):
    request_urls = []
    chat.page.on("request", lambda request: request_urls.append(request.url))
    chat.page.reload()
    expect(chat.page.locator(".example")).to_have_count(3)
    for image in chat.page.locator(".example img").all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
    chat.page.get_by_role("button", name="What color is the banana?").click()
    expect(chat.cards.locator(".answer")).to_have_text(["It is red."] * 2)
    assert all(request_url.startswith((url, "data:")) for request_url in request_urls)


def test_every_image_variant_is_decoded_and_displayed_upright(chat, model):
    chat.attach_files({name: variant[0] for name, variant in create_image_variants().items()})
    chat.ask_question(QUESTION)
    assert_image_variants_decoded(model.last_images)
    assert_image_variants_decoded(download_displayed_images(chat))


def test_every_page_of_a_dropped_pdf_reaches_the_model(chat, model):
    chat.attach_files({"scan.pdf": create_document(["red", "blue"], "PDF")})
    chat.ask_question(QUESTION)
    expect(chat.card.locator("figcaption")).to_have_text("Page 1 of 2")
    pixels = [image.getpixel((9, 9)) for image in [*model.last_images, *download_displayed_images(chat)]]
    assert pixels == [pytest.approx(color, abs=8) for color in [(255, 0, 0), (0, 0, 255), (255, 0, 0)]]


def test_concurrent_users_see_only_their_own_conversation(url, open_page, model):
    chats = {color: ChatPage(open_page(url)) for color in ("red", "blue")}
    model.can_finish.clear()
    for color, chat in chats.items():
        chat.attach_files({"mine.png": encode_image(Image.new("RGB", (30, 30), color), "PNG")}, "paste")
        chat.start_question(f"Is this secret-{color}?")
    model.can_finish.set()
    for chat in chats.values():
        chat.wait_until_idle()
    for (color, chat), other_color in zip(chats.items(), ("blue", "red"), strict=True):
        chat.ask_question("Are you sure?")
        expected_pixel = Image.new("RGB", (1, 1), color).getpixel((0, 0))
        assert f"secret-{other_color}" not in chat.page.content() + get_prompt_text(model.last_prompt)
        assert f"secret-{color}" in get_prompt_text(model.last_prompt)
        assert [image.getpixel((0, 0)) for image in model.last_images] == [expected_pixel]
        assert download_displayed_images(chat)[0].getpixel((0, 0)) == pytest.approx(expected_pixel, abs=4)


def test_markup_in_a_question_a_rationale_or_a_file_name_stays_text(chat, model, photo):
    model.rationale = MARKUP
    chat.ask_question(MARKUP, photo)
    expect(chat.card.locator(".question")).to_have_text(MARKUP)
    expect(chat.card.get_by_role("textbox", name="Rationale")).to_have_value(MARKUP)
    chat.attach_files({"<img src=x>.png": photo.read_bytes()[:200]})
    expect(chat.message).to_contain_text("<img src=x>.png")
    assert chat.page.evaluate("window.ran") is None
    assert chat.page.locator("img[src=x], .question *").count() == 0


def test_page_works_behind_its_password(graph_cache, open_page, photo):
    with run_server(build_chat_app(graph_cache, api_key="open sesame")) as url:
        chat = ChatPage(open_page(url, http_credentials={"username": "anyone", "password": "open sesame"}))
        chat.ask_question(QUESTION, photo)
        expect(chat.card.locator(".answer")).to_have_text("It is red.")
