import base64
import json
import pickle
import tracemalloc
from random import Random

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from counterlens.datasets.embedded_images import load_table_images
from counterlens.datasets.questions import read_questions
from counterlens.errors import InputError

ROWS = [{"id": "1", "image": "a/b.jpg", "question": "Red, or blue?"}, {"id": "2", "image": "c.jpg", "question": "Où?"}]
EQUIVALENT_FILES = {
    "rows.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "rows.json": json.dumps(ROWS, indent=2),
    "keyed.json": json.dumps({row["id"]: row for row in ROWS}),
    "plain.csv": 'id,image,question\n1,a/b.jpg,"Red, or blue?"\n2,c.jpg,Où?\n',
    "excel.csv": "\ufeffMine;;\r\n;;\r\nID; Image ;Question\r\n1;a\\b.jpg;Red, or blue?\r\n;;\r\n2;c.jpg;Où?\r\n",
    "aliases.csv": 'Question ID,Image Path,Prompt\n1,a/b.jpg,"Red, or blue?"\n2,c.jpg,Où?\n',
    "llava.jsonl": "\n".join(
        json.dumps({"question_id": row["id"], "images": [row["image"]], "text": row["question"]}) for row in ROWS
    ),
    "tabs.txt": "question\tid\timage\tnotes\nRed,\xa0or blue?\t1\ta/b.jpg\nOù?\t2.0\tc.jpg\tx\n",
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_variants_give_the_same_questions(name, tmp_path):
    (tmp_path / name).write_bytes(EQUIVALENT_FILES[name].encode())
    actual = [(row.id, row.images, row.question) for row in read_questions(tmp_path / name)]
    assert actual == [(row["id"], (str(tmp_path / row["image"]),), row["question"]) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "data", "expected_message"),
    [
        ("q.csv", b"id,image,question\n1,a,x\n1,b,y", "id 1 is used more than once"),
        ("q.csv", b"id,thing,question\n1,a,x", "no header row"),
        ("q.csv", b'id,image,question\n1,a,"x\n2,b,y', "quotes"),
        ("q.csv", "id,image,question\n1,a,Où".encode("cp1252"), "UTF-8"),
        ("q.jsonl", b"", "no questions"),
        ("q.xlsx", b"PK", "not a readable .xlsx"),
        ("q.parquet", b"PAR1", "not a readable Parquet"),
        ("q.ods", b"PK", "save the sheet as .xlsx or CSV"),
    ],
)
def test_an_invalid_file_raises_an_error_with_the_cause(name, data, expected_message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=expected_message):
        read_questions(tmp_path / name)


def read_row(tmp_path, **fields):
    (tmp_path / "q.jsonl").write_text(json.dumps({"id": 1, "question": "Q?"} | fields))
    return read_questions(tmp_path / "q.jsonl")[0]


def test_a_workbook_is_read_from_the_sheet_that_has_the_header(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for cells in [["My questions"], [], ["ID", "Image", "Question"], *[list(row.values()) for row in ROWS], [None]]:
        sheet.append(cells)
    workbook.save(tmp_path / "q.xlsx")
    actual = [(row.id, *row.image_names, row.question) for row in read_questions(tmp_path / "q.xlsx")]
    assert actual == [tuple(row.values()) for row in ROWS]


def test_hugging_face_parquet_cells_give_bytes_or_a_path(tmp_path, photo):
    cells = [{"bytes": photo.read_bytes(), "path": "a.png"}, {"bytes": None, "path": str(photo)}, None]
    table = pyarrow.table({"question_id": [7, 8, 9], "image": cells, "question": ["Q?"] * 3})
    parquet.write_table(table, tmp_path / "q.parquet")
    embedded, linked, missing = read_questions(tmp_path / "q.parquet")
    assert (embedded.id, embedded.image_names) == (7, ("a.png",))
    assert load_table_images(embedded.images) == [photo.read_bytes()]
    assert load_table_images(pickle.loads(pickle.dumps(embedded)).images) == [photo.read_bytes()]
    assert linked.images == (str(photo),)
    assert missing.error == "line 3: no image is named"


def test_vlmevalkit_cells_give_base64_a_list_or_another_rows_image(tmp_path, photo):
    encoded = base64.b64encode(photo.read_bytes()).decode()
    lines = ["index\timage\tquestion\tA\tB\tC", "0\t1\tQ?\tx\ty\t", f"1\t{encoded}\tQ?", f"2\t{[encoded] * 2}\tQ?"]
    (tmp_path / "q.tsv").write_text("\n".join(lines))
    questions = read_questions(tmp_path / "q.tsv")
    assert [load_table_images(row.images) for row in questions] == [[photo.read_bytes()] * count for count in (1, 1, 2)]
    assert [row.choices for row in questions] == [("x", "y"), (), ()]


@pytest.mark.parametrize("suffix", [".tsv", ".jsonl"])
def test_embedded_images_are_not_held_in_memory(tmp_path, suffix):
    path = tmp_path / f"q{suffix}"
    images = [base64.b64encode(Random(seed).randbytes(100_000)).decode() for seed in range(100)]
    lines = [f"{image}\tQ?" if suffix == ".tsv" else json.dumps({"image": image, "question": "Q?"}) for image in images]
    path.write_text("\n".join(["image\tquestion"] * (suffix == ".tsv") + lines))
    tracemalloc.start()
    questions = read_questions(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4
    assert load_table_images(questions[99].images) == [Random(99).randbytes(100_000)]


def test_data_and_file_urls_are_read_and_web_urls_name_the_cause(tmp_path, photo):
    data_url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    assert load_table_images(read_row(tmp_path, image=data_url).images) == [photo.read_bytes()]
    assert read_row(tmp_path, image=photo.as_uri()).images == (str(photo),)
    assert "not fetched from URLs" in read_row(tmp_path, image="http://localhost/a.jpg").error


@pytest.mark.parametrize("name", ["a.png", "images/a.png"])
def test_an_image_is_found_beside_the_file_or_in_images(tmp_path, name):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.png").touch()
    assert read_row(tmp_path, image=name).images == (str(tmp_path / "images" / "a.png"),)


@pytest.mark.parametrize(
    "cell", [["1,000", "b"], '["1,000", "b"]', "['1,000', 'b']", "1,000|b", "1,000; b", "1,000, b"]
)
def test_choices_are_a_list_or_delimited_text(tmp_path, cell):
    assert read_row(tmp_path, image="a.png", choices=cell).choices == ("1,000", "b")
