import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pillow_heif import HeifImageFile, is_supported

from counterlens import Settings, build_graph
from counterlens.runtime.jobs import acquire_writer_lock
from tests.command_line import read_jsonl
from tests.serving import assert_image_variants_decoded, create_image_variants, get_request_images, record_requests

RESULT_FIELDS = {"id", "answer", "confidence", "program", "examples", "rationale", "rationale_tokens", "seconds"}


def test_help_does_not_import_torch():
    code = "import sys; from counterlens.apps.cli.main import app; app(['run', '--help'], standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True, capture_output=True)


def test_run_shows_each_node_and_prints_json(cli, model_options, photo):
    result = cli("run", photo, photo, "What color is the circle?", "--method", "full", "--json", *model_options)
    assert result.status == 0
    assert result.rows[0].keys() >= RESULT_FIELDS
    positions = [result.err.index(f"{node} ") for node in ("plan", "retrieve", "rationalise", "answer")]
    assert positions == sorted(positions)


@pytest.mark.parametrize(
    ("image", "question", "options", "expected_message"),
    [
        ("gone.png", "What?", [], "gone.png: No such file"),
        ("cut.png", "What?", [], "cut.png: the image is cut off"),
        ("text.png", "What?", [], "text.png: not an image"),
        ("whole.png", "  ", [], "the question is empty"),
        ("whole.png", "What?", ["--model", "./no/such/model"], "model ./no/such/model: cannot be loaded"),
        ("whole.png", "word " * 900, ["--method", "direct"], "maximum context length is 2048"),
        ("whole.png", "What?", ["--method", "guess"], "'guess' is not one of"),
        ("whole.png", "What?", ["--lambda", "-1"], "rationale_weight"),
        ("whole.png", "What?", ["--store", "."], "not a pair store"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_arguments_give_a_one_line_error(
    cli, model_options, photo, tmp_path, monkeypatch, image, question, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    for name, data in {"whole": photo.read_bytes(), "cut": photo.read_bytes()[:300], "text": b"hello"}.items():
        (tmp_path / f"{name}.png").write_bytes(data)
    result = cli("run", image, question, *model_options, *options)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert expected_message in result.err


def test_an_invalid_row_does_not_fail_other_rows(cli, model_options, questions_path, photo, tmp_path):
    invalid_rows = [
        {"id": "a", "image": "gone.png", "question": "?"},
        {"id": "b", "image": str(photo), "question": "x " * 2000},
    ]
    questions_path.write_text(questions_path.read_text() + "{broken\n" + "\n".join(map(json.dumps, invalid_rows)))
    result = cli("batch", questions_path, "--out", tmp_path / "out.jsonl", *model_options)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert (result.status, [row["id"] for row in rows]) == (1, [0, 1, 2, 3, 4, "line 6", "a", "b"])
    assert all(row.keys() >= RESULT_FIELDS for row in rows[:5])
    assert all(row.keys() == {"id", "image", "question", "error", "stamp"} for row in rows[5:])


def test_a_batch_resumes_after_a_crash_and_asks_changed_questions_again(cli, model_options, questions_path, tmp_path):
    output_path = tmp_path / "out.jsonl"
    assert cli("batch", questions_path, "--out", output_path, *model_options).status == 0
    first_rows = read_jsonl(output_path)
    output_path.write_text(
        "".join(json.dumps(row | {"answer": "kept"}) + "\n" for row in first_rows[:3]) + '{"id": 3, "ans'
    )
    questions_path.write_text(questions_path.read_text().replace("a 1?", "a dog?"))
    assert cli("batch", questions_path, "--out", output_path, *model_options).status == 0
    assert [row["answer"] == "kept" for row in read_jsonl(output_path)] == [True, False, True, False, False]
    assert read_jsonl(output_path)[4]["answer"] == first_rows[4]["answer"]


def test_batch_refuses_other_settings_and_foreign_files_without_overwrite(cli, model_options, questions_path, tmp_path):
    output_path = tmp_path / "out.jsonl"
    notes_path = tmp_path / "notes.txt"
    cli("batch", questions_path, "--out", output_path, *model_options)
    notes_path.write_text("mine")
    for target, expected_message in [
        (output_path, "other settings"),
        (notes_path, "not a results file"),
        (questions_path, "the questions file"),
    ]:
        before = target.read_bytes()
        result = cli("batch", questions_path, "--out", target, *model_options, "--brief")
        assert (result.status, expected_message in result.err, target.read_bytes()) == (2, True, before)
    with acquire_writer_lock(output_path):
        assert "another run" in cli("batch", questions_path, "--out", output_path, *model_options).err
    assert cli("batch", questions_path, "--out", output_path, *model_options, "--brief", "--overwrite").status == 0


def test_without_out_the_rows_go_to_standard_output(cli, model_options, questions_path):
    assert sorted(row["id"] for row in cli("batch", questions_path, "--method", "direct", *model_options).rows) == [
        0,
        1,
        2,
        3,
        4,
    ]


def open_pil_image(path):
    """Open `path` without registering the HEIF plugin, which would change Pillow for every other test."""
    return HeifImageFile(path) if is_supported(path) else Image.open(path)


def test_image_variants_are_decoded_upright_from_the_cli_and_from_python(cli, tiny_smolvlm, tmp_path, monkeypatch):
    requests = record_requests(str(tiny_smolvlm), monkeypatch)
    paths = [tmp_path / name for name in create_image_variants()]
    for path, variant in zip(paths, create_image_variants().values(), strict=True):
        path.write_bytes(variant[0])
    assert cli("run", *paths, "?", "--model", tiny_smolvlm, "--method", "direct", "--answer-tokens", 1).status == 0
    graph = build_graph(Settings(model=tiny_smolvlm, method="direct", answer_tokens=1))
    for convert_path in (str, Path.read_bytes, open_pil_image):
        graph.invoke({"images": [*map(convert_path, paths)], "question": "?"})
    assert len(requests) == 4
    for request in requests:
        assert_image_variants_decoded(get_request_images(request))


def test_a_batch_is_not_resumed_once_its_store_has_grown(
    cli, model_options, questions_path, annotation_directory, tmp_path
):
    build = "pairs", "build", annotation_directory / "panoptic_val.json", "--out", tmp_path / "store", "--limit"
    batch = "batch", questions_path, "--out", tmp_path / "out.jsonl", "--store", tmp_path / "store", *model_options
    assert [cli(*command).status for command in [(*build, 3), batch, batch, (*build, 6)]] == [0] * 4
    assert "before the store changed" in cli(*batch).err
