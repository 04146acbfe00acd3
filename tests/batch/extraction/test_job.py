import csv
import json
import shutil
from datetime import date

import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from pydantic import BaseModel, Field

from counterlens import extract
from counterlens.batch.extraction.fields import AMBIGUOUS_DATE_NOTE
from counterlens.batch.extraction.table import ExtractionTable, create_cells
from counterlens.datasets.tables import read_rows
from counterlens.errors import InputError, SetupError
from counterlens.evaluation.tasks import TASKS
from tests.fake_models import ScriptedModel


class Receipt(BaseModel):
    shop: str = Field(description="Which shop is it?")
    day: date
    total: float
    tip: float = 1.0


@pytest.fixture
def model():
    return ScriptedModel({"shop": "=cmd()", "day": "31/01/2024", "total": "12.50", "tip": "Not shown"})


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "project" / "receipts"
    (directory / "june").mkdir(parents=True)
    for name, color in {"a.png": "red", "june/b.PNG": "blue"}.items():
        Image.new("RGB", (32, 32), color).save(directory / name)
    return directory


@pytest.fixture
def table(image_directory, model):
    path = image_directory.parent / "receipts.csv"
    extract(image_directory, Receipt, path, context=model.create_context())
    return ExtractionTable.open(path)


def get_cell(table, field, row_index=0):
    return next(cell for cell in table.cells if (cell.field, cell.row_index) == (field, row_index))


def test_a_pydantic_class_gives_typed_rows_in_which_a_missing_field_is_none(image_directory, model):
    rows = extract(image_directory, Receipt, context=model.create_context())
    assert [row.image for row in rows] == ["a.png", "june/b.PNG"]
    assert isinstance(rows[0].parsed, Receipt)
    assert dict(rows[0].parsed) == {"shop": "=cmd()", "day": date(2024, 1, 31), "total": 12.5, "tip": None}


def test_the_table_has_a_value_and_a_confidence_column_for_each_field(table):
    header, row, _ = csv.reader(table.path.read_text().splitlines())
    assert header == ["image", *(name for field in Receipt.model_fields for name in (field, f"{field}_confidence"))]
    assert [row[0], *row[1::2]] == ["a.png", "'=cmd()", "2024-01-31", "12.5", ""]


def test_a_resume_asks_only_for_new_images_and_changed_fields(table, image_directory, model):
    class ChangedReceipt(Receipt):
        total: float = Field(description="What is the grand total?")

    model.prompts.clear()
    Image.new("RGB", (32, 32), "green").save(image_directory / "c.png")
    extract(image_directory, ChangedReceipt, table.path, context=model.create_context())
    assert (len(model.prompts), sum("grand" in prompt for prompt in model.prompts)) == (6, 3)


def test_a_pattern_and_a_table_are_sources(image_directory, model, tmp_path):
    [row] = extract(f"{image_directory}/*.png", Receipt, context=model.create_context())
    assert row.image.endswith("receipts/a.png")
    (image_directory / "list.csv").write_text("ID;File name\nr1;a.png\nr2;")
    extract(image_directory / "list.csv", Receipt, tmp_path / "out.jsonl", context=model.create_context())
    actual = [(row["id"], row["image"], row["error"]) for row in read_rows(tmp_path / "out.jsonl")]
    assert actual == [("r1", "a.png", None), ("r2", "", "line 3: no image is named")]


def test_corrections_reach_the_table_and_the_labels_and_survive_a_resume_and_a_move(table, image_directory, model):
    assert table.correct(get_cell(table, "total"), "13,20").value == 13.2
    table.correct(get_cell(table, "shop"), "")
    assert table.accept(get_cell(table, "day", 1)).reviewed
    project = shutil.move(image_directory.parent, image_directory.parent.with_name("moved"))
    extract(project / "receipts", Receipt, project / "receipts.csv", context=model.create_context())
    first_row, second_row = read_rows(project / "receipts.csv", ["image"])
    assert [first_row[name] for name in ("shop", "total", "total_confidence")] == ["", "13.2", "1.0"]
    assert second_row["total"] == "12.5"
    items = TASKS["custom"].load_items(ExtractionTable.open(project / "receipts.csv").labels_path)
    assert [item.gold for item in items] == [("none",), ("13.2",), ("2024-01-31",)]
    assert items[2].images[0].samefile(project / "receipts" / "june" / "b.PNG")


@pytest.mark.parametrize(("field", "text"), [("total", "many"), ("day", "01/02/2024"), ("day", "June")])
def test_a_correction_of_the_wrong_type_is_refused(table, field, text):
    with pytest.raises(InputError, match=text):
        table.correct(get_cell(table, field), text)
    assert not any(cell.reviewed for cell in ExtractionTable.open(table.path).cells)


def test_a_review_replaces_neither_an_edit_nor_another_review(table):
    other_table = ExtractionTable.open(table.path)
    other_table.correct(get_cell(other_table, "total"), "1")
    with pytest.raises(SetupError, match="open it again"):
        table.accept(get_cell(table, "shop"))
    table.path.write_text("edited")
    with pytest.raises(SetupError, match="was edited"):
        other_table.accept(get_cell(other_table, "shop"))
    assert table.path.read_text() == "edited"


def test_embedded_images_can_be_reviewed_and_evaluated(model, photo, tmp_path):
    parquet.write_table(pyarrow.table({"image": [{"bytes": photo.read_bytes()}]}), tmp_path / "images.parquet")
    extract(tmp_path / "images.parquet", Receipt, tmp_path / "out.xlsx", context=model.create_context())
    table = ExtractionTable.open(tmp_path / "out.xlsx")
    assert table.load_images(table.accept(table.cells[0])) == [photo.read_bytes()]
    assert TASKS["custom"].load_items(table.labels_path)[0].load_images() == [photo.read_bytes()]


def test_an_ambiguous_date_follows_the_order_of_its_column():
    answers = [
        {"id": "0#day", "text": "01/02/2024", "value": "2024-02-01", "confidence": 0.4, "notes": [AMBIGUOUS_DATE_NOTE]},
        {"id": "1#day", "text": "12/25/2024", "value": "2024-12-25", "confidence": 0.8},
        {"id": "2#day", "text": "11/30/2024", "value": "2024-11-30", "confidence": 0.8},
    ]
    rows = [{"id": index, "image": ""} for index in range(3)]
    [cell], *_ = create_cells({"schema": {"properties": {"day": {"format": "date"}}}, "rows": rows}, answers)
    assert (cell.value, cell.confidence) == ("2024-01-02", pytest.approx(0.8 * 3 / 4))


def test_the_command_writes_a_table_in_which_a_bad_file_costs_only_its_row(
    cli, model_options, image_directory, tmp_path
):
    (image_directory / "broken.jpg").write_text("not an image")
    (tmp_path / "schema.json").write_text(json.dumps({"properties": {"shop": {"description": "Which shop?"}}}))
    options = "--schema", tmp_path / "schema.json", "--field", "size:small|large", "--method", "direct"
    result = cli("extract", image_directory, "--out", tmp_path / "out.parquet", *options, *model_options)
    rows = read_rows(tmp_path / "out.parquet")
    assert (result.status, "2 rows extracted, 1 failed" in result.err) == (1, True)
    assert [bool(row["error"]) for row in rows] == [False, True, False]
    assert 0 < rows[0]["shop_confidence"] <= 1
    confidences = [cell.confidence for cell in ExtractionTable.open(tmp_path / "out.parquet").cells]
    assert (len(confidences), confidences) == (4, sorted(confidences))


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        (".", [], "name the fields"),
        (".", ["--field", "total:money"], "TYPE is text, number"),
        (".", ["--field", "image"], "two columns named image"),
        ("gone", ["--field", "total"], "gone: not a directory"),
    ],
)
def test_invalid_arguments_give_one_line_and_no_file(cli, image_directory, tmp_path, source, options, expected_message):
    result = cli("extract", image_directory / source, "--out", tmp_path / "out.csv", *options)
    assert (result.status, len(result.err.splitlines()), list(tmp_path.glob("*out*"))) == (2, 1, [])
    assert expected_message in result.err
