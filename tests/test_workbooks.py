"""Results written as .xlsx, read back by calamine."""

import datetime as dt
import zipfile

import polars as pl
import pytest
from python_calamine import CalamineWorkbook
from support import approximate, run_cli, write_file

import leastwise as lw
from leastwise import workbook

TEXTS = ["=1+1", "@SUM(A1)", "http://example.org", "{=A1}", "<r><t>x</t></r>", "007", "a\x1b[31m & <b>", "-"]


def read_sheets(path):
    with zipfile.ZipFile(path) as archive:
        markup = b"".join(archive.read(name) for name in archive.namelist() if "worksheets/" in name)
    assert b"<f>" not in markup and b"<hyperlink" not in markup
    book = CalamineWorkbook.from_path(path)
    return {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in book.sheet_names}


def test_a_report_as_a_workbook(shop, tmp_path):
    table = shop.rename({"x": "=x"})
    model = lw.fit("y ~ `=x` + city", table)
    model.report(table, tmp_path / "results.xlsx", level=0.9)
    book = read_sheets(tmp_path / "results.xlsx")
    header, *rows = book["Coefficients"]
    assert header[-1] == "upper 90%" and rows == approximate(list(map(list, model.coefficients(0.9).rows())), 1e-14)
    assert dict(book["Statistics"])["held_out_rmse"] == approximate(lw.fit(model.formula, table, cv=5).validation.rmse)
    assert {"Summary", "In words", "Importance", "Checks"} <= book.keys()


def test_predictions_keep_text_as_text_and_numbers_as_numbers(shop, tmp_path):
    lines = [f"{text};{i},5;12345678901234567890" for i, text in enumerate(TEXTS)]
    path = write_file(tmp_path, "\n".join(["=name;x;serial", *lines]))
    model = lw.fit("y ~ x", shop)
    assert model.predict(path, output=tmp_path / "scored.xlsx").rows == len(TEXTS)
    header, *rows = read_sheets(tmp_path / "scored.xlsx")["Rows"]
    assert header == ["=name", "x", "serial", "prediction", "note"]
    assert [row[:3] for row in rows] == [[text, i + 0.5, "12345678901234567890"] for i, text in enumerate(TEXTS)]
    assert [row[3] for row in rows] == approximate(model.predict(path)["prediction"].to_list(), 1e-14)


def test_a_column_is_numbers_or_text_throughout(shop, tmp_path):
    path = write_file(tmp_path, "x,zip,icd,code\n50,02134,250.10,1\nNA,94110,250.1,2\n")
    lw.fit("y ~ x", shop).predict(lw.source(path, types={"icd": "text"}), output=tmp_path / "scored.xlsx")
    rows = [row[:4] for row in read_sheets(tmp_path / "scored.xlsx")["Rows"][1:]]
    assert rows == [[50, "02134", "250.10", 1], ["", "94110", "250.1", 2]]


def test_tables_of_every_type(tmp_path):
    table = pl.DataFrame(
        {"day": [dt.date(2024, 2, 29), dt.date(1850, 1, 1)], "id": [5, 2**60], "ratio": [float("inf"), None]}
    )
    lw.write_workbook({"a/b: " + "long" * 9: table, "A b  " + "long" * 9: table.clear()}, tmp_path / "tables.xlsx")
    full, empty = read_sheets(tmp_path / "tables.xlsx").values()
    assert full[1:] == [[dt.date(2024, 2, 29), 5, "inf"], ["1850-01-01", str(2**60), ""]] and empty == [table.columns]


def test_what_a_sheet_cannot_hold_is_refused_whole(shop, tmp_path, monkeypatch):
    model = lw.fit("y ~ x", shop)
    with pytest.raises(lw.LeastwiseError, match="'essay' has 40,000 characters at data row 1"):
        model.predict(shop.with_columns(essay=pl.lit("a" * 40_000)), output=tmp_path / "scored.xlsx")
    monkeypatch.setattr(workbook, "MAX_ROWS", 399)
    with pytest.raises(lw.LeastwiseError, match="at most 399 rows"):
        model.predict(shop, output=tmp_path / "scored.xlsx")
    assert not list(tmp_path.iterdir())


def test_the_command_line_writes_its_tables(shop, tmp_path):
    shop.write_csv(tmp_path / "shop.csv")
    for command, titles in [
        ("fit shop.csv y~x+city --save a.json --means city --test city --check --explain", {"Means", "Test", "Check"}),
        ("show a.json a.json", {"Comparison", "Coefficients"}),
        ("explore shop.csv --target y", {"Columns"}),
    ]:
        assert run_cli(*command.split(), "--tables", "out.xlsx", cwd=tmp_path).returncode == 0
        assert titles <= read_sheets(tmp_path / "out.xlsx").keys()


@pytest.mark.parametrize(
    "option", ["--report r.docx", "--report r.xls", "--report r.csv", "--save m.xlsx", "--tables t.ods"]
)
def test_an_extension_that_cannot_be_written_is_refused(shop, tmp_path, option):
    shop.write_csv(tmp_path / "shop.csv")
    result = run_cli("fit", "shop.csv", "y ~ x", *option.split(), cwd=tmp_path)
    assert result.returncode == 1 and "Cannot write" in result.stderr and len(list(tmp_path.iterdir())) == 1
