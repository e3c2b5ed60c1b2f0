"""Where the table is in a download: below comments and prose, and above notes and other tables."""

import re

import numpy as np
import pytest
from support import approximate, format_delimited, solve_least_squares, write_file, write_workbook

import leastwise as lw

_RANDOM = np.random.default_rng(3)
NAMES = ["year", "month", "x", "y"]
ROWS = [[2016 + i // 12, i % 12 + 1, *_RANDOM.normal(50, 9, 2).round(1).tolist()] for i in range(48)]
COMMENTS = "# Harbour station, north pier\n#\n# Covers 2016,2017,2018,2019\n# checked, and, in part, revised\n"
PROSE = "Harbour station, north pier\nRevised in 2020 and 2021\nFree to use, credited\n"
SECOND_TABLE = [[], ["Annual means"], ["year", "x", "y"], *([year, 50.5, 49.5] for year in range(2016, 2020))]


def format_aligned(rows):
    return "".join("".join(f"{cell!s:>9}" for cell in row) + "\n" for row in rows)


def assert_fits(data, rows=ROWS):
    model = lw.fit("y ~ x", data)
    assert model.stats.n == len(rows)
    assert list(model.coef.values()) == approximate(
        solve_least_squares([row[3] for row in rows], [row[2] for row in rows])
    )
    return " ".join(model.notes)


TEXTS = {
    "comments": COMMENTS + format_delimited([NAMES, *ROWS]),
    "300 lines of comments": COMMENTS * 75 + format_delimited([NAMES, *ROWS], ";"),
    "header in a comment": COMMENTS + "# " + format_delimited([NAMES, *ROWS]),
    "aligned header in a comment": COMMENTS + "#" + format_aligned([NAMES, *ROWS])[1:],
    "names and units in comments": "#"
    + format_aligned([NAMES])[1:]
    + "#"
    + format_aligned([["yr", "mo", "m", "s"], *ROWS])[1:],
    "a comment under the header": format_delimited([NAMES]) + "# in metres\n" + format_delimited(ROWS),
    "prose above aligned columns": PROSE + format_aligned([NAMES, ["", "", "degC", "hours"], *ROWS]),
    "150 lines of prose": PROSE * 50 + format_delimited([NAMES, *ROWS]),
    "details in two columns": format_delimited([*([f"key {i}", i] for i in range(60)), [], NAMES, *ROWS]),
    "units above the names": format_delimited([["units", "n", "m", "m"], NAMES, *ROWS]),
    "a small table above": format_delimited(
        [["site", "lat", "lon", "height"], ["pier", 59.9, 10.7, 4], [], NAMES, *ROWS]
    ),
    "a second table": format_delimited([NAMES, *ROWS, *SECOND_TABLE]),
    "a second table of the same columns": format_delimited(
        [NAMES, *ROWS, [], ["Forecast"], NAMES, *ROWS[:5], [], ["End"]]
    ),
    "a second aligned table": format_aligned([NAMES, *ROWS, *SECOND_TABLE]),
    "widths and types": format_delimited([NAMES, ["4n", "2n", "14n", "14n"], *ROWS], "\t"),
    "comments above and inside": COMMENTS
    + format_delimited([NAMES, *ROWS[:40], [], ["# sensor replaced"], *ROWS[40:]]),
    "footnotes": format_delimited([NAMES, *ROWS]) + "=====\nFootnotes\n1 - revised\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_layouts(tmp_path, name):
    assert "kipped" in assert_fits(write_file(tmp_path, TEXTS[name]))


def test_a_header_behind_a_comment_mark_keeps_its_first_name(tmp_path):
    for prefix in ("# ", COMMENTS + "# "):
        assert lw.fit("y ~ year", write_file(tmp_path, prefix + format_delimited([NAMES, *ROWS]))).stats.n == 48
    assert "# of rooms" in lw.fit("y ~ .", write_file(tmp_path, "# of rooms,y\n1,2\n2,5\n3,5\n")).coef


def test_a_comment_with_too_few_names_is_no_header(tmp_path):
    path = write_file(tmp_path, COMMENTS + "# month x y\n" + format_aligned(ROWS))
    assert lw.fit("column_4 ~ column_3", path).coef["column_3"] == approximate(
        solve_least_squares(*np.array(ROWS).T[[3, 2]])[1]
    )


def test_years_above_values_of_their_own_size_are_column_names(tmp_path):
    content = "country,2019,2020\nA,1700,1820\nB,2300,2250\nC,1800,1950\nD,1900,2010\nE,1200,1330\nF,2000,1980\n"
    assert lw.fit("`2020` ~ `2019`", write_file(tmp_path, content)).stats.n == 6


def test_a_long_second_table_below_a_longer_one(tmp_path):
    path = write_file(tmp_path, format_delimited([NAMES, *ROWS * 200, *SECOND_TABLE, *SECOND_TABLE[3:] * 500]))
    assert "from 'Annual means' on" in assert_fits(path, ROWS * 200)
    assert_fits(lw.source(path, batch_rows=500), ROWS * 200)


def test_a_key_below_a_sheet(tmp_path):
    rows = [["Harbour station"], [], NAMES, *ROWS, [], ["Key"], [":", "no figure"], ["p", "provisional"]]
    assert "from 'Key' on" in assert_fits(write_workbook(tmp_path / "a.xlsx", rows))


@pytest.mark.parametrize(("split", "title"), [(3, []), (45, []), (20, ["Later years"]), (40, ["Later years"])])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_two_parts_of_one_table_are_refused_with_the_option_that_reads_one(tmp_path, split, title, suffix):
    rows = [NAMES, *ROWS[:split], [], title, NAMES, *ROWS[split:]]
    path = (
        write_workbook(tmp_path / "a.xlsx", rows) if suffix == "xlsx" else write_file(tmp_path, format_delimited(rows))
    )
    with pytest.raises(lw.DataError, match="second table") as raised:
        lw.fit("y ~ x", path)
    row_count = int(re.search(r"--skip-footer (\d+)", str(raised.value))[1])
    assert_fits(lw.source(path, skip_footer=row_count), ROWS[:split])


@pytest.mark.parametrize("index", [1, 5, 40])
@pytest.mark.parametrize("bad_row", [[2016, 1, "broken", 5], [2016, 1, 5], ["broken"]], ids=str)
def test_a_bad_row_does_not_split_the_table(tmp_path, index, bad_row):
    with pytest.raises(lw.DataError, match=f"(?i)data row {index + 1}\\b"):
        lw.fit("y ~ x", write_file(tmp_path, format_delimited([NAMES, *ROWS[:index], [], bad_row, *ROWS[index:]])))


@pytest.mark.parametrize("token", ["***", "---", "*******", "...."])
def test_runs_of_marks_are_missing_values(tmp_path, token):
    rows = [[*row[:3], token] if index % 10 == 0 else row for index, row in enumerate(ROWS)]
    for content in (format_delimited([NAMES, *rows]), format_aligned([NAMES, *rows])):
        assert_fits(write_file(tmp_path, content), [row for row in rows if row[3] != token])


@pytest.mark.parametrize(
    ("heading", "time"),
    [
        ([["Price", "x", "y"], ["Ticker", "ABC", "ABC"], ["Date", "", ""]], "Date"),
        ([["", "x", "y"], ["Date", "", ""]], "Date"),
        ([["", "x", "y"]], None),
        ([["", "x", "y"]], "column_1"),
    ],
)
def test_an_index_of_dates_is_the_time(tmp_path, heading, time):
    rows = [[f"{year}-{month:02}-01", x, y] for year, month, x, y in ROWS]
    path = write_file(tmp_path, format_delimited([*heading, *rows[::-1]]))
    expected = solve_least_squares([row[2] for row in rows[1:]], [row[1] for row in rows[:-1]])
    assert list(lw.fit("y ~ lag(x)", path, time=time).coef.values()) == approximate(expected)
    assert ("Date" in lw.fit("y ~ .", path).coef) == (time == "Date") and "column_1" not in lw.fit("y ~ .", path).coef


@pytest.mark.parametrize("years", [(1850, 1860, 1870), (1790, 1800, 1825), (2020, 2010, 1995)])
@pytest.mark.parametrize("row_count", [3, 48])
def test_years_are_column_names(tmp_path, years, row_count):
    rows = [[f"County {i}", *_RANDOM.integers(100, 5000, 3).tolist()] for i in range(row_count)]
    for path in (
        write_file(tmp_path, format_delimited([["name", *years], *rows])),
        write_workbook(tmp_path / "a.xlsx", [["name", *years], *rows]),
    ):
        expected = solve_least_squares([row[3] for row in rows], [row[1] for row in rows])
        assert list(lw.fit(f"`{years[2]}` ~ `{years[0]}`", path).coef.values()) == approximate(expected)


def test_the_sheet_is_the_first_that_has_the_columns(tmp_path):
    def add_sheets(book, _):
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Data")
        for index, row in enumerate([NAMES, *ROWS]):
            sheet.write_row(index, 0, row)

    contents = [["Table", "Rows", "Updated"], ["Data", 48, 2024], ["Old", 12, 2023], ["Older", 7, 2021]]
    path = write_workbook(tmp_path / "a.xlsx", contents, add_sheets)
    assert "sheet 'Data'" in assert_fits(path)
    assert lw.fit("y ~ x", path).predict(path)["prediction"].count() == 48
    assert lw.fit("Rows ~ Updated", path).stats.n == 3
    for data, formula in ((lw.source(path, sheet=1), "y ~ x"), (path, "absent ~ x")):
        with pytest.raises(lw.DataError, match="no column .* sheet 'Sheet1'"):
            lw.fit(formula, data)


@pytest.mark.parametrize("index", [5, 40])
@pytest.mark.parametrize("separator_rows", [[], [[]]])
def test_a_row_of_missing_value_markers_is_no_header(tmp_path, index, separator_rows):
    rows = [NAMES, *ROWS[:index], *separator_rows, ["(D)", "(S)", "ND", "BDL"], *ROWS[index:]]
    for path in (write_file(tmp_path, format_delimited(rows)), write_workbook(tmp_path / "a.xlsx", rows)):
        assert_fits(lw.source(path, missing_values=["(D)", "(S)", "ND", "BDL"]))


@pytest.mark.parametrize("separator_rows", [[], [[]]])
def test_a_header_in_another_order_loses_no_rows(tmp_path, separator_rows):
    with pytest.raises(lw.DataError, match="second table|data row 21"):
        lw.fit(
            "y ~ x",
            write_file(tmp_path, format_delimited([NAMES, *ROWS[:20], *separator_rows, NAMES[::-1], *ROWS[20:]])),
        )


def test_years_above_rising_values_are_column_names(tmp_path):
    rows = [[f"City {i}", *np.sort(_RANDOM.integers(3_000, 90_000, 8)).tolist()] for i in range(20)]
    model = lw.fit("`1920` ~ `1850`", write_file(tmp_path, format_delimited([["city", *range(1850, 1930, 10)], *rows])))
    assert list(model.coef.values()) == approximate(
        solve_least_squares([row[8] for row in rows], [row[1] for row in rows])
    )


def test_a_first_line_with_a_comment_mark(tmp_path):
    assert_fits(write_file(tmp_path, "#source,lab,site,depth\n" + format_delimited([NAMES, *ROWS])))
    assert_fits(write_file(tmp_path, format_delimited([["#", *NAMES[1:]], ["(n)", "(n)", "(m)", "(s)"], *ROWS])))


def test_a_missing_predictor_does_not_switch_to_another_version_of_the_data(tmp_path):
    def add_sheet(book, _):
        sheet = book.add_worksheet("Old")
        for index, row in enumerate([[*NAMES, "z"], *([*row, i % 3] for i, row in enumerate(ROWS[:10]))]):
            sheet.write_row(index, 0, row)

    with pytest.raises(lw.DataError, match="no column 'z'"):
        lw.fit("y ~ x + z", write_workbook(tmp_path / "a.xlsx", [NAMES, *ROWS], add_sheet))
