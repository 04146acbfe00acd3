"""The review page, in Chromium."""

import csv
import io

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect
from pydantic import BaseModel

from counterlens import extract
from counterlens.apps.ui.review_app import build_review_app
from counterlens.batch.extraction.table import ExtractionTable
from counterlens.batch.result_table import ResultTable
from counterlens.runtime.jobs import JsonlWriter
from tests.apps.ui.helpers import PHONE_VIEWPORT, has_horizontal_overflow
from tests.fake_models import ScriptedModel
from tests.serving import run_server

SHOP = "</textarea><b>Shop</b>"
CONFIDENCES = {"0.png#total": 0.9, "0.png#shop": 0.4, "1.png#total": 0.2, "1.png#shop": 0.7}
EVIDENCE = [
    {"step": "Read()", "text": "Cash 112.50", "probability": 0.9, "image": 0, "box": [0.2, 0.1, 0.8, 0.3]},
    {"step": "Read()", "text": "Total 12.50", "probability": 0.9, "image": 0, "box": [0.2, 0.7, 0.8, 0.9]},
]


class Receipt(BaseModel):
    shop: str
    total: float


def create_table(directory, image_count=2):
    """Extract a table from images with a red top half and a blue bottom half, and give it confidences and evidence."""
    (directory / "receipts").mkdir()
    for image_index in range(image_count):
        image = Image.new("RGB", (100 + image_index, 100), "red")
        image.paste("blue", (0, 50, image.width, 100))
        image.save(directory / "receipts" / f"{image_index}.png")
    path = directory / "receipts.csv"
    context = ScriptedModel({"shop": SHOP, "total": "12.50"}).create_context()
    extract(directory / "receipts", Receipt, path, context=context)
    answers_file = JsonlWriter(ResultTable(path).answers_path)
    answers = answers_file.read()
    answers_file.rewrite([row | {"confidence": CONFIDENCES.get(row["id"], 1), "evidence": EVIDENCE} for row in answers])
    return path


@pytest.fixture
def table_path(tmp_path):
    return create_table(tmp_path)


@pytest.fixture
def url(table_path):
    with run_server(build_review_app(ExtractionTable.open(table_path))) as url:
        yield url


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_cells_are_reviewed_by_keyboard_from_the_least_confident_and_saved(url, open_page, table_path):
    page = open_page(url)
    cells = page.locator(".cell")
    expect(cells.locator(".cell-status")).to_have_text([f"{percent}% confident" for percent in (20, 40, 70, 90)])
    expect(cells.first.get_by_role("textbox")).to_be_focused()
    expect(cells.nth(1).get_by_role("textbox")).to_have_value(SHOP)
    expect(page.locator("#preview .box")).to_have_count(2)

    page.keyboard.type("21.75\n")  # Corrects the total of 1.png.
    page.keyboard.press("Enter")  # Accepts the shop of 0.png.
    page.keyboard.type("discarded")
    for key in ("Escape", "ArrowDown", "Backspace", "Enter"):  # Skips a cell, and empties the total of 0.png.
        page.keyboard.press(key)
    expect(page.locator("#reviewed-count")).to_have_text("3")
    rows = read_csv_rows(table_path)
    assert [(row["shop"], row["total"]) for row in rows] == [(SHOP, ""), (SHOP, "21.75")]
    assert [float(row["shop_confidence"]) for row in rows] == [1, 0.7]
    assert len(JsonlWriter(ExtractionTable.open(table_path).labels_path).read()) == 3

    page.reload()
    expect(cells.locator(".cell-status")).to_have_text(["70% confident", *["✓ Reviewed"] * 3])


def test_correction_of_the_wrong_type_is_reported_and_can_be_fixed(url, open_page, table_path):
    page = open_page(url, viewport=PHONE_VIEWPORT)
    cell = page.locator(".cell").first
    expect(cell.get_by_role("textbox")).to_be_focused()
    page.keyboard.type("plenty\n")
    expect(cell.get_by_role("alert")).to_contain_text("plenty")
    expect(page.locator("#message")).to_have_text("Not saved: total of 1.png")
    assert read_csv_rows(table_path)[1]["total"] == "12.5"

    cell.get_by_role("textbox").fill("7")
    cell.get_by_role("button", name="Save").click()
    expect(cell.locator(".cell-status")).to_have_text("✓ Reviewed")
    expect(page.locator("#message")).to_be_hidden()
    assert float(read_csv_rows(table_path)[1]["total"]) == 7
    assert not has_horizontal_overflow(page)


def test_more_cells_load_as_the_focus_approaches_the_last(tmp_path, open_page):
    with run_server(build_review_app(ExtractionTable.open(create_table(tmp_path, image_count=21)))) as url:
        page = open_page(url)
        expect(page.locator(".cell")).to_have_count(40)
        page.get_by_role("textbox").nth(35).focus()
        expect(page.locator(".cell")).to_have_count(42)


def test_crop_is_the_line_that_quotes_the_value(url):
    crop = Image.open(io.BytesIO(httpx.get(f"{url}/cells/0/crop").content))
    assert crop.height < 30 and crop.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=8)


def test_page_from_an_earlier_server_cannot_change_a_cell(url, table_path):
    original_table = table_path.read_bytes()
    response = httpx.put(f"{url}/cells/0", json={"session_id": "earlier", "correction": "1"})
    assert response.status_code == 409 and table_path.read_bytes() == original_table
