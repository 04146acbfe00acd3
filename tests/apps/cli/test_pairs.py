import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from counterlens.programs.schema import format_program
from counterlens.retrieval.store import PairStore
from counterlens.synthesis.starter import load_starter_store


@pytest.fixture
def working_directory(tmp_path, photo, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photo, "a.png")
    shutil.copy(load_starter_store().get_image_path(load_starter_store().get_pair_at(0).original.image), "b.jpg")
    return tmp_path


def test_export_import_round_trip(cli, working_directory):
    assert cli("pairs", "export", load_starter_store().directory, "--out", "all.jsonl").status == 0
    for _ in range(2):
        assert cli("pairs", "import", "all.jsonl", "--out", "copy").status == 0
    assert {pair.id: pair for pair in PairStore(working_directory / "copy")} == {
        pair.id: pair for pair in load_starter_store()
    }
    assert cli("pairs", "info", "copy", "--json").rows[0]["pairs"] == len(load_starter_store())
    assert "--overwrite" in cli("pairs", "export", "copy", "--out", "all.jsonl").err


def test_question_export_has_both_sides_and_their_images(cli, working_directory):
    cli("pairs", "export", load_starter_store().directory, "--out", "q.jsonl", "--questions", "--split", "train")
    rows = [json.loads(line) for line in (working_directory / "q.jsonl").read_text().splitlines()]
    assert len(rows) == 2 * sum(pair.split == "train" for pair in load_starter_store())
    assert [row["side"] for row in rows[:2]] == ["original", "counterfactual"]
    assert all((working_directory / row["image"]).is_file() for row in rows)


def test_import_applies_the_column_mapping_and_skips_invalid_rows(cli, working_directory):
    (working_directory / "t.csv").write_text(
        "Pic;Q;Answer;Steps;Edited;New answer;Split\n"
        "a.png;How many frogs?;6;Find(frogs), Count();b.jpg;0;train\n"
        "gone.png;How many?;1;Find(x), Count();;;\n"
        "a.png;Why?;x;Ponder(frogs);;;\n"
        "b.jpg;Is there a cat?;no;;;;val\n"
    )
    mappings = (
        "image=pic",
        "question=Q",
        "program=steps",
        "counterfactual_image=edited",
        "counterfactual_answer=new answer",
    )
    result = cli("pairs", "import", "t.csv", "--out", "s", *(f"--column={mapping}" for mapping in mappings))
    assert result.status == 1
    assert "line 3: gone.png" in result.err
    assert "line 4: no function fits Ponder" in result.err
    single_example, full_pair = PairStore(working_directory / "s")
    assert (format_program(single_example.original.program), single_example.counterfactual) == (
        "Find(cat) → Exist()",
        None,
    )
    assert (full_pair.counterfactual.question, full_pair.counterfactual.answer) == ("How many frogs?", "0")
    assert single_example.split == full_pair.split == "validation"  # they share an image, so both are held out


def test_import_reads_image_bytes_from_parquet(cli, working_directory):
    row = {"image": {"bytes": (working_directory / "a.png").read_bytes()}, "question": "?", "answer": 2}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"program": ["Find(x)", "Count()"]}]), "t.parquet")
    assert cli("pairs", "import", "t.parquet", "--out", "s").status == 0
    store = PairStore(working_directory / "s")
    assert (
        store.get_pair_at(0).original.answer,
        store.load_image(store.get_pair_at(0).original.image).decode().size,
    ) == ("2", (384, 256))


def test_gqa_questions_import_as_unpaired_examples(cli, working_directory):
    steps = [("select", "star (12)", []), ("query", "color", [0])]
    semantic = [dict(zip(("operation", "argument", "dependencies"), step, strict=True)) for step in steps]
    question = {"imageId": "b", "question": "Which hue has the star?", "answer": "red", "semantic": semantic}
    (working_directory / "gqa.json").write_text(json.dumps({"07": question}))
    assert cli("pairs", "import", "gqa.json", "--out", "s").status == 0
    assert (
        format_program(PairStore(working_directory / "s").get_pair_at(0).original.program)
        == "Find(star) → Query(color)"
    )


@pytest.mark.parametrize(
    ("column", "expected_message"), [("question=nope", "no column nope"), ("q=x", "not a column"), ("q", "OURS=")]
)
def test_invalid_column_mapping_is_rejected(cli, working_directory, column, expected_message):
    (working_directory / "t.jsonl").write_text('{"image": "a.png", "question": "?", "answer": "x"}')
    result = cli("pairs", "import", "t.jsonl", "--out", "s", "--column", column)
    assert result.status == 2
    assert expected_message in result.err
    assert not (working_directory / "s").exists()


def test_contact_sheet_escapes_markup(cli, working_directory):
    row = {"image": "a.png", "question": "<script>x</script>", "answer": "<i>", "program": "Find(<b>), Exist()"}
    (working_directory / "t.jsonl").write_text(
        json.dumps(row | {"counterfactual_image": "b.jpg", "counterfactual_answer": "no"})
    )
    cli("pairs", "import", "t.jsonl", "--out", "s")
    assert cli("pairs", "show", "s").status == 0
    html = (working_directory / "pairs.html").read_text()
    assert html.count("data:image/jpeg") == 2
    assert "&lt;script&gt;" in html
    assert not any(markup in html for markup in ("<script>", "<i>", "Find(<b>"))
