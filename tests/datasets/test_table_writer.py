import csv
import io
from datetime import date

import openpyxl
import pytest

from counterlens.datasets.table_writer import encode_table
from counterlens.datasets.tables import read_rows

FORMULAS = ["=1+1", "+60 3 1234", "-2+3", "@SUM(A1)", "\t=1+1", '=HYPERLINK("a","b")']


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"])
def test_text_is_read_back_unchanged(suffix, tmp_path):
    texts = [*FORMULAS, "007", 'a,"b"\nc', "Où ✓", "#N/A"]
    path = tmp_path / f"table{suffix}"
    path.write_bytes(encode_table(suffix, ["text"], [{"text": text} for text in texts]))
    assert [row["text"] for row in read_rows(path, ["text"])] == texts


def test_no_csv_cell_starts_a_formula_and_negative_numbers_stay_numbers():
    data = encode_table(".csv", ["=name"], [{"=name": value} for value in [*FORMULAS, -5, "-5.5"]])
    cells = [row[0] for row in csv.reader(io.StringIO(data.decode()))]
    assert cells == [f"'{text}" for text in ["=name", *FORMULAS]] + ["-5", "-5.5"]


def test_a_workbook_has_typed_cells_and_no_formula():
    values = [*FORMULAS, "a\x00b", 10**17 + 1, 12.5, True, date(2024, 1, 31), ["a", "b"]]
    data = encode_table(".xlsx", ["value"], [{"value": value} for value in values])
    cells = openpyxl.load_workbook(io.BytesIO(data)).active["A"][1:]
    assert [cell.data_type for cell in cells] == [*"s" * len(FORMULAS), "s", "s", "n", "b", "d", "s"]
    assert [cell.value for cell in cells[len(FORMULAS) :][:2]] == ["ab", "100000000000000001"]


def test_a_parquet_column_of_mixed_types_becomes_text(tmp_path):
    rows = [{"id": 1, "total": 1, "day": date(2024, 1, 31)}, {"id": "line 2", "total": 2.5}]
    (tmp_path / "table.parquet").write_bytes(encode_table(".parquet", ["id", "total", "day"], rows))
    assert read_rows(tmp_path / "table.parquet") == [rows[0] | {"id": "1"}, rows[1] | {"day": None}]
