"""Which rows and columns of a file are its table: titles, names, units, totals, notes and stray cells."""

import json
import re
import tracemalloc

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import CoveredTableCell, Table, TableCell, TableRow
from odf.text import P
from support import REFERENCE, approximate, format_delimited, solve_least_squares, write_file, write_workbook

import leastwise as lw
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.parsing.parse_schema import ColumnSchema
from leastwise.sources.parsing.total_evidence import TotalRowEvidence

FORMULA = "sales ~ ads + staff"
NAMES = ["name", "region", "ads", "staff", "sales"]


def make_shop_rows(count=24, seed=0):
    rng = np.random.default_rng(seed)
    ads, staff = rng.integers(10, 60, count), rng.integers(3, 12, count)
    sales = (100 + 2 * ads + 15 * staff + rng.normal(0, 20, count)).round(2)
    regions = [["East", "North", "West"][3 * i // count] for i in range(count)]
    return [
        [f"S{i}", *cells]
        for i, cells in enumerate(zip(regions, ads.tolist(), staff.tolist(), sales.tolist(), strict=True))
    ]


def make_total_row(rows, label, region=None, statistic=np.sum):
    return [label, region, *(round(float(statistic([row[i] for row in rows])), 2) for i in (2, 3, 4))]


def assert_fits(data, rows, formula=FORMULA):
    _, _, ads, staff, sales = zip(*rows, strict=True)
    model = lw.fit(formula, data)
    assert model.stats.n == model.to_dict()["rows"]["read"] == len(rows)
    assert list(model.coef.values()) == approximate(solve_least_squares(sales, ads, staff))
    return " ".join(model.notes)


ROWS = make_shop_rows()
STORED = json.loads((REFERENCE / "files/answers.json").read_text())
AMBIGUOUS = {"ditto-marks.tsv", "hyphen-name.csv", "dot-thousands.csv", "race-times.csv"}


@pytest.mark.parametrize("case", STORED, ids=lambda case: case["file"])
def test_stored_files(case):
    path = REFERENCE / "files" / case["file"]
    if case["file"] in AMBIGUOUS:
        with pytest.raises(lw.LeastwiseError, match=case["may_refuse"][0]):
            lw.fit(case["formula"], path)
    else:
        model = lw.fit(case["formula"], path)
        assert model.stats.n == case["n"] and list(model.coef.values())[1:] == approximate(case["slopes"])


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("ditto-marks.tsv", {"quotes": False}),
        ("dot-thousands.csv", {"decimal": ","}),
        ("race-times.csv", {"clock": "m:ss"}),
    ],
)
def test_the_named_option_settles_a_stored_file(file, options):
    (case,) = (each for each in STORED if each["file"] == file)
    model = lw.fit(case["formula"], lw.source(REFERENCE / "files" / file, **options))
    assert list(model.coef.values())[1:] == approximate(case["slopes"])


def add_subtotals(rows, label, above=False):
    table = []
    for region in ("East", "North", "West"):
        group = [row for row in rows if row[1] == region]
        subtotal = [make_total_row(group, label and label.format(region))]
        table += subtotal + group if above else group + subtotal
    return table


TOTALS = {
    "another label": lambda rows: [*rows, make_total_row(rows, "Whole company", "All regions")],
    "another language": lambda rows: [*rows, make_total_row(rows, "Gesamt")],
    "no label": lambda rows: [*rows, make_total_row(rows, None)],
    "after an empty row": lambda rows: [*rows, [None] * 5, make_total_row(rows, "Total")],
    "on top": lambda rows: [make_total_row(rows, "Nation", "Everywhere"), *rows],
    "an average alone": lambda rows: [*rows, make_total_row(rows, "Avg", statistic=np.mean)],
    "a block of statistics": lambda rows: [
        *rows,
        *(make_total_row(rows, *each) for each in (("Sum", None), ("Mean", None, np.mean), ("Max", None, np.max))),
    ],
    "notes after it": lambda rows: [
        *rows,
        make_total_row(rows, "Total"),
        [None] * 5,
        ["Source: our books", *[None] * 4],
    ],
    "subtotals": lambda rows: [*add_subtotals(rows, "{} Total"), make_total_row(rows, "Grand Total")],
    "subtotals alone": lambda rows: add_subtotals(rows, None),
    "subtotals named as groups": lambda rows: add_subtotals(rows, "{}"),
    "a pivot table": lambda rows: [*add_subtotals(rows, "{}", above=True), make_total_row(rows, "Grand Total")],
    "sorted among its rows": lambda rows: [*rows[:16], make_total_row(rows, "Total", "Any"), *rows[16:]],
    "as pandas describes": lambda rows: [
        *rows,
        *(
            [name, None, *cells]
            for name, *cells in pl.DataFrame(rows, NAMES, orient="row").to_pandas().describe().itertuples()
        ),
    ],
    "subtotals above": lambda rows: [make_total_row(rows, "Total"), *add_subtotals(rows, "{}", above=True)],
}


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame", "parquet"])
@pytest.mark.parametrize("name", TOTALS)
def test_totals_are_not_data(tmp_path, name, form):
    rows = TOTALS[name](ROWS)
    if form == "csv":
        data = write_file(tmp_path, format_delimited([NAMES, *rows]))
    elif form == "xlsx":
        data = write_workbook(tmp_path / "a.xlsx", [NAMES, *rows])
    else:
        data = pl.DataFrame(
            [row for row in rows if row[2]], NAMES, orient="row", strict=False, infer_schema_length=None
        )
        if form == "parquet":
            data.write_parquet(data := tmp_path / "a.parquet")
    assert "totals" in assert_fits(data, ROWS)


@pytest.mark.parametrize("name", TOTALS)
def test_totals_of_a_long_table(tmp_path, name):
    rows = make_shop_rows(18_000)
    path = write_file(tmp_path, format_delimited([NAMES, *TOTALS[name](rows)]))
    assert_fits(lw.source(path, batch_rows=1500), rows)


def test_folds_are_those_of_the_clean_table(tmp_path):
    clean, dirty = (
        write_file(tmp_path, format_delimited([NAMES, *rows]), name)
        for rows, name in ((ROWS, "a.csv"), (TOTALS["subtotals"](ROWS), "b.csv"))
    )
    assert lw.fit(FORMULA, dirty, cv=4).validation == lw.fit(FORMULA, clean, cv=4).validation


def test_a_total_in_the_column_of_years(tmp_path):
    rows = [[2001 + i, *row[2:]] for i, row in enumerate(ROWS)]
    path = write_file(
        tmp_path, format_delimited([["year", *NAMES[2:]], *rows, ["Total", *make_total_row(ROWS, None)[2:]]])
    )
    assert lw.fit("sales ~ year", path).coef["year"] == approximate(
        solve_least_squares([row[3] for row in rows], range(24))[1]
    )


def test_a_total_that_does_not_add_up_is_data(tmp_path):
    rows = [*ROWS, make_total_row(ROWS + ROWS[:3], "Total", "West")]
    path = write_file(tmp_path, format_delimited([NAMES, *rows]))
    assert "--skip-footer 1" in assert_fits(path, rows)
    assert_fits(lw.source(path, skip_footer=1), ROWS)
    assert "remove the last 1 row" in assert_fits(pl.DataFrame(rows, NAMES, orient="row", strict=False), rows)


def test_subtotals_that_add_up_in_part_are_ambiguous(tmp_path):
    stale = add_subtotals(ROWS, "Total")
    stale[17] = make_total_row(ROWS[8:15], "Total")
    with_rates = [[*row[:3], 7.77, row[4]] if row[1] is None else row for row in add_subtotals(ROWS, "{} Total")]
    for rows, row_number in ((stale, 18), (with_rates, 9)):
        path = write_file(tmp_path, format_delimited([NAMES, *rows]))
        with pytest.raises(lw.DataError, match=f"data row {row_number}, but .* only in part.*--keep-totals"):
            lw.fit(FORMULA, path)
        assert_fits(lw.source(path, keep_totals=True), rows)


def test_subtotals_may_repeat_their_year(tmp_path):
    rows = [[year, row[0], *row[2:]] for year, row in zip(np.repeat([2021, 2022, 2023], 8), ROWS, strict=True)]
    groups = [rows[start : start + 8] for start in (0, 8, 16)]
    table = [row for group in groups for row in (*group, [group[0][0], "Total", *make_total_row(group, None)[2:]])]
    assert_fits(write_file(tmp_path, format_delimited([["year", "name", *NAMES[2:]], *table])), rows)


def test_a_table_without_labels_has_no_totals():
    values = np.array([row[2:] for row in [*ROWS, make_total_row(ROWS, None)]])
    assert lw.fit(FORMULA, dict(zip(NAMES[2:], values.T, strict=True))).stats.n == 25


def test_a_long_clean_table_is_read_once(monkeypatch):
    rng = np.random.default_rng(0)
    table = {"rating": rng.choice(["Poor", "Average", "Total"], 80_000), "x": rng.integers(1, 6, 80_000)}
    table["y"] = rng.standard_t(2, 80_000)
    passes = []
    original = LocalEngine.map_batches
    monkeypatch.setattr(LocalEngine, "map_batches", lambda *arguments: passes.append(1) or original(*arguments))
    assert lw.fit("y ~ x + rating", table).stats.n == 80_000 and len(passes) == 1


def test_a_total_among_rows_of_no_fixed_order_is_refused():
    frame = pl.DataFrame(TOTALS["no label"](make_shop_rows(9000)), NAMES, orient="row", strict=False)
    for data in (frame.lazy(), dd.from_pandas(frame.to_pandas(), npartitions=3)):
        with pytest.raises(lw.DataError, match="total of other rows"):
            lw.fit(FORMULA, data)


def test_predict_keeps_a_row_for_a_total_and_scores_its_namesake(tmp_path):
    model = lw.fit(FORMULA, pl.DataFrame(ROWS, NAMES, orient="row"))
    scored = model.predict(write_file(tmp_path, format_delimited([NAMES, *ROWS, make_total_row(ROWS, "Total")])))
    assert scored["prediction"].is_null().to_list() == [False] * 24 + [True]
    assert scored["note"][-1] == "This row holds totals or averages of other rows."
    namesake = write_file(tmp_path, format_delimited([NAMES, *ROWS[:5], ["Total", "West", 70, 14, 480]]))
    assert model.predict(namesake)["prediction"].count() == 6


@given(st.integers(0, 10**6), st.sampled_from([4, 8, 30, 300]), st.integers(1, 4))
def test_no_row_of_a_clean_table_is_a_total(seed, count, width):
    rng = np.random.default_rng(seed)
    makers = [
        lambda: np.arange(1, count + 1) * 2.5,
        lambda: rng.poisson(3, count),
        lambda: rng.normal(0, 10, count).round(1),
        lambda: rng.lognormal(3, 2, count).round(),
        lambda: np.append(1, 2.0 ** np.arange(count - 1)),
    ]
    # Each of the doubling values is the sum of those before it, so one that is labelled Total would be a total.
    table = {f"x{i}": makers[rng.integers(len(makers) - (count >= 30))]() for i in range(width)}
    names = ["other"] * count if count < 30 else [*["other"] * (count - 3), "Max", "All", "Total"]
    assert lw.explore(table | {"name": rng.permutation(names)}).rows == count


def test_small_numbers_that_cancel_make_no_totals():
    y = [1, 3, 1, 0, -2, -2, 2, 2, -1, 1, 5, -3, 1, 2, 5, 7, 6, 7, 1, -4, *range(-5, 5)]
    x = [4, 2, 3, 0, 3, 0, 1, 1, 4, 0, 4, 2, 0, 4, 3, 4, 3, 3, 1, 3, *[1, 2] * 5]
    assert lw.fit("y ~ x", {"y": y, "x": x, "one": [1] * 30}).stats.n == 30


UNDER_THE_HEADER = {
    "units": [[None, None, "kEUR", "people", "kEUR"]],
    "units in brackets": [["(text)", "(text)", "(EUR)", "(n)", "(EUR)"]],
    "one unit": [[None, None, "-", "-", "$"]],
    "a scale": [[None, None, "1000 EUR", 1, "1000 EUR"]],
    "questions": [[f"What is your {name}?" for name in NAMES], [f"Q{i} of the survey" for i in range(5)]],
    "years": [[None, None, 2022, 2023, 2024]],
    "column numbers": [["(1)", "(2)", "(3)", "(4)", "(5)"]],
    "thousands": [[None, None, "£000", "%", "'000"]],
    "a rule": [["---"] * 5],
}


@pytest.mark.parametrize("name", UNDER_THE_HEADER)
def test_rows_that_describe_the_columns(tmp_path, name):
    rows = [NAMES, *UNDER_THE_HEADER[name], *ROWS]
    for path in (write_file(tmp_path, format_delimited(rows)), write_workbook(tmp_path / "a.xlsx", rows)):
        assert "under the header" in assert_fits(path, ROWS)


def test_a_bad_cell_in_the_first_row_is_not_a_unit(tmp_path):
    for content in (
        format_delimited([NAMES, ["S", "East", "lots", 4, 200], *ROWS]),
        "sales,ads\n5,lots\n" + "1,2\n3,5\n4,4\n",
    ):
        with pytest.raises(lw.DataError, match="'lots' at data row 1"):
            lw.fit("sales ~ ads", write_file(tmp_path, content))


def format_aligned(rows, widths=(-10, -8, 6, 6, 10)):
    return "".join(
        "".join(f"{cell!s:{'<' if w < 0 else '>'}{abs(w)}}" for cell, w in zip(row, widths, strict=True)) + "\n"
        for row in rows
    )


def format_r_table(rows, separator, names=range(1, 25)):
    def spelt(row):
        return [f'"{cell}"' if isinstance(cell, str) else cell for cell in row]

    return format_delimited(
        [spelt(NAMES), *(spelt([str(name), *row]) for name, row in zip(names, rows, strict=True))], separator
    )


TEXTS = {
    "aligned": format_aligned([NAMES, *ROWS]),
    "aligned, under a title": "Sales by shop, 2024\n\n" + format_aligned([NAMES, *ROWS]).replace("\n", "\r\n"),
    "aligned, with spaces in names": format_aligned([NAMES, *([f"No {row[0]}", *row[1:]] for row in ROWS)]),
    "aligned, with blanks": format_aligned(
        [NAMES, *([row[0], "" if i % 5 else row[1], *row[2:]] for i, row in enumerate(ROWS))]
    ),
    "as pandas prints it": pl.DataFrame(ROWS, NAMES, orient="row").to_pandas().to_string(),
    "as NumPy saves it": "# " + format_delimited([NAMES, *ROWS], " "),
    "a source with a comma": format_delimited([NAMES, *ROWS]) + "Source: our books, 2024\n",
    "a double index": format_delimited([["", "", *NAMES[2:]], *ROWS]),
    "single spaces": format_delimited([NAMES, *ROWS], " "),
    "R's write.table": format_r_table(ROWS, " "),
    "R's, with commas": format_r_table(ROWS, ",", [f"shop {i}" for i in range(24)]),
    "R's, of a subset": format_r_table(ROWS, "\t", range(3, 51, 2)),
    "row names without quotes": format_delimited([NAMES, *([f"r{i}", *row] for i, row in enumerate(ROWS))], "\t"),
    "a note at the end": format_delimited([NAMES, *ROWS]) + "\nAll figures are in thousands\n* provisional\n",
    "DOS": format_delimited([NAMES, *ROWS]).replace("\n", "\r\n") + "\x1a",
    "a long cell": format_delimited([NAMES, ["x" * 200_000, *ROWS[0][1:]], *ROWS[1:]]),
    "an address on two lines": format_delimited([NAMES, ['"12 Main St,\nOslo"', *ROWS[0][1:]], *ROWS[1:]]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(tmp_path, name):
    assert_fits(write_file(tmp_path, TEXTS[name], "table.dat"), ROWS)


def test_a_counter_with_trailing_separators_is_no_row_name(tmp_path):
    content = "week,sales\n" + "".join(f"{i},{i * i},\n" for i in range(1, 21))
    assert lw.fit("sales ~ week", write_file(tmp_path, content)).coef["week"] == approximate(21)


@pytest.mark.parametrize("separator", [",", ";", " "])
def test_no_header(tmp_path, separator):
    formula = "column_5 ~ column_3 + column_4"
    assert "no header" in assert_fits(write_file(tmp_path, "\ufeff" + format_delimited(ROWS, separator)), ROWS, formula)
    assert_fits(write_workbook(tmp_path / "a.xlsx", ROWS), ROWS, formula)


@pytest.mark.parametrize("names", [(2022, 2023, 2024), (0, 1, 2), (400, 410, 420)])
def test_names_that_are_numbers(tmp_path, names):
    formula = "`{2}` ~ `{0}` + `{1}`".format(*names)
    assert_fits(write_file(tmp_path, format_delimited([names, *(row[2:] for row in ROWS)])), ROWS, formula)


def test_options_overrule_the_layout(tmp_path):
    path = write_file(tmp_path, format_delimited([[7, 3, 9], *(row[2:] for row in ROWS)]))
    assert_fits(lw.source(path, header=True), ROWS, "`9` ~ `7` + `3`")
    path = write_file(tmp_path, format_delimited([NAMES, *([f"r{i}", *row] for i, row in enumerate(ROWS))]))
    with pytest.raises(lw.DataError, match="--row-names"):
        lw.fit(FORMULA, path)
    assert_fits(lw.source(path, row_names=True), ROWS)


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("marked", [(5, 6), (5, 17), (5,), (5, 9, 20)])
def test_ditto_marks_swallow_nothing(tmp_path, column, marked):
    rows = [[*row[:column], '"', *row[column + 1 :]] if i in marked else row for i, row in enumerate(ROWS)]
    path = write_file(tmp_path, format_delimited([NAMES, *rows]))
    with pytest.raises(lw.DataError, match=r"Data row 6 .*\bquote\b.*--no-quotes"):
        lw.fit(FORMULA, path)
    assert_fits(lw.source(path, quotes=False), ROWS)


def test_a_ditto_mark_is_no_level():
    with pytest.raises(lw.DataError, match="data row 2, which is a ditto mark"):
        lw.fit("y ~ g", {"y": [1, 2, 4, 5], "g": ["a", '"', "b", "b"]})


def test_skip_footer_counts_alike_in_text_and_workbooks(tmp_path):
    empty = [None] * 5
    rows = [NAMES, *ROWS, empty, ["checked", "by", "Kim", None, None], empty, ["page", None, 1, None, None], empty]
    for path in (write_file(tmp_path, format_delimited(rows)), write_workbook(tmp_path / "a.xlsx", rows)):
        assert_fits(lw.source(path, skip_footer=2), ROWS)
        assert_fits(lw.source(path, skip_footer=4), ROWS[:-2])


def test_merged_cells_and_hidden_rows(tmp_path):
    def change(book, sheet):
        for first in (1, 9, 17):
            sheet.merge_range(first, 1, first + 7, 1, ROWS[first][1])
        sheet.set_row(3, None, None, {"hidden": True})

    path = write_workbook(tmp_path / "a.xlsx", [NAMES, *([row[0], None, *row[2:]] for row in ROWS)], change)
    model = lw.fit("sales ~ region", path)
    assert model.coef["region[West]"] == approximate(
        np.mean([w[4] - e[4] for w, e in zip(ROWS[16:], ROWS[:8], strict=True)])
    )
    assert "1 hidden or filtered row" in " ".join(model.notes)


def test_merged_cells_and_hidden_rows_in_open_document(tmp_path):
    document, table = OpenDocumentSpreadsheet(), Table(name="Data")
    for i, (group, y) in enumerate([("g", "y"), ("a", 1), (None, 3), ("b", 6), (None, 8)]):
        table.addElement(row := TableRow(visibility="filter" if i == 2 else "visible"))
        for value in (group, y):
            spanned = {"numberrowsspanned": 2} if value in ("a", "b") else {}
            cell = CoveredTableCell() if value is None else TableCell(valuetype="string", **spanned)
            if value is not None:
                cell.addElement(P(text=str(value)))
            row.addElement(cell)
    document.spreadsheet.addElement(table)
    document.save(path := tmp_path / "a.ods")
    model = lw.fit("y ~ g", path)
    assert model.coef == approximate({"Intercept": 2, "g[b]": 5}) and "1 hidden" in " ".join(model.notes)


@pytest.mark.parametrize("cell", ["XFD5000", "C1048576", "XFD1"])
def test_a_stray_cell_far_from_the_table(tmp_path, cell):
    path = write_workbook(tmp_path / "a.xlsx", [NAMES, *make_shop_rows(80)], lambda book, sheet: sheet.write(cell, "x"))
    tracemalloc.start()
    notes = assert_fits(path, make_shop_rows(80))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cell in notes and peak < 20e6


def test_a_name_that_reads_as_terms():
    table = {"y": [1, 2, 4, 7], "ads": [1, 2, 3, 5], "ads-1": [0, 1, 2, 2]}
    with pytest.raises(lw.FormulaError, match=re.escape("`ads-1`")):
        lw.fit("y ~ ADS-1", table)
    assert list(lw.fit("y ~ `ads-1`", table).coef) == ["Intercept", "ads-1"]
    assert list(lw.fit("y ~ ads - 1", table).coef) == ["ads"]


def test_an_option_that_does_not_apply_is_refused(tmp_path):
    pl.DataFrame(ROWS, NAMES, orient="row").write_parquet(path := tmp_path / "a.parquet")
    for options in ({"skip_rows": 1}, {"separator": ";"}, {"sheet": 1}):
        with pytest.raises(lw.LeastwiseError, match="does not apply"):
            lw.source(path, **options)
    with pytest.raises(lw.LeastwiseError, match="Did you mean 'skip_rows'"):
        lw.source(path, skiprows=1)


def test_subtotals_without_labels_are_refused(tmp_path):
    content = "Row Labels,x,y\nNorth,68,705\nAsh,12,130\nBirch,31,305\nCedar,25,270\nWest,22,215\nPine,22,215\n"
    with pytest.raises(lw.DataError, match="data row 7, .* subtotals that have no label"):
        lw.fit("y ~ x", write_file(tmp_path, content + "Grand Total,90,920\n"))
    regions = [make_total_row(ROWS[start : start + 8], f"Region {start}", "Any") for start in (0, 8, 16)]
    with pytest.raises(lw.DataError, match="data row 1, .* subtotals that have no label"):
        lw.fit(
            FORMULA,
            write_file(tmp_path, format_delimited([NAMES, make_total_row(ROWS, "Nation", "Any"), *regions, *ROWS])),
        )


def test_rows_beyond_the_total_are_ambiguous(tmp_path):
    path = write_file(
        tmp_path, format_delimited([NAMES, *ROWS, make_total_row(ROWS, "Total"), ["Last year", None, 790, 170, 7900]])
    )
    with pytest.raises(lw.DataError, match="beyond the total.*--skip-footer 1"):
        lw.fit(FORMULA, path)
    assert_fits(lw.source(path, skip_footer=1), ROWS)


def test_a_named_total_among_more_rates_than_sums(tmp_path):
    rng = np.random.default_rng(5)
    counts, rates = rng.integers(20, 900, (30, 4)), rng.uniform(1, 9, (30, 6)).round(1)
    rows = [[f"Council {i}", *counts[i], *rates[i]] for i in range(30)]
    nation = ["Nation", *counts.sum(axis=0), *np.average(rates, axis=0, weights=counts[:, 0]).round(1)]
    path = write_file(tmp_path, format_delimited([["place", *"abcdefghij"], nation, *rows]))
    assert list(lw.fit("a ~ e", path).coef.values()) == approximate(
        solve_least_squares(counts[:, 0].tolist(), rates[:, 0])
    )


def test_a_level_with_the_word_total_is_data():
    operations = ["Arthroscopy", "Injection", "Total knee replacement"] * 20
    costs = np.tile([900, 300, 15_000], 20) + np.arange(60) * 7
    assert lw.fit("cost ~ op", {"op": operations, "cost": costs}).stats.n == 60


def test_predict_keeps_rows_that_only_lack_their_figures(tmp_path):
    model = lw.fit(FORMULA, pl.DataFrame(ROWS, NAMES, orient="row"))
    rows = [NAMES, ["Q", "East", "ND", "ND", "ND"], *ROWS, ["Bosnia and Herzegovina", *[None] * 4]]
    path = write_file(tmp_path, format_delimited(rows))
    assert len(model.predict(lw.source(path, missing_values=["ND"]))) == 26
    with pytest.raises(lw.DataError, match="'ND' at data row 1"):
        model.predict(path)


def test_no_header_below_skipped_rows(tmp_path):
    path = write_file(tmp_path, "24,5,shops\n" + format_delimited(ROWS))
    assert_fits(lw.source(path, skip_rows=1), ROWS, "column_5 ~ column_3 + column_4")


def test_a_total_before_empty_rows_or_alone_in_its_batch():
    rows = make_shop_rows(6_000)
    frame = pl.DataFrame([*rows, make_total_row(rows, "Total"), *[[None] * 5] * 30], NAMES, orient="row", strict=False)
    expected = solve_least_squares(*([row[index] for row in rows] for index in (4, 2, 3)))
    assert list(lw.fit(FORMULA, frame).coef.values()) == approximate(expected)
    partitions = [dd.from_pandas(part.to_pandas(), npartitions=1) for part in (frame[:6_000], frame[6_000:6_001])]
    with pytest.raises(lw.DataError, match="total of other rows"):
        lw.fit(FORMULA, dd.concat(partitions))


def test_a_labelled_calibration_whose_last_standard_is_the_sum():
    table = {"id": list("ABCDEFGHI"), "x": [0, 5, 10, 20, 40, 50, 75, 100, 300]}
    table["y"] = [0.022, 0.061, 0.089, 0.223, 0.388, 0.522, 0.729, 1.021, 3.055]
    assert lw.fit("y ~ x", table).stats.n == 9


def test_a_late_level_named_like_a_statistic_is_not_kept_row_by_row():
    cells = pl.DataFrame({"g": ["Bad"] * 300 + ["Average"] * 5_000 + [None] * 5_000, "x": np.arange(10_300.0)})
    evidence = TotalRowEvidence.from_cells(cells, {"x": ColumnSchema("x", "number")}, 0).compress(frozenset())
    assert len(evidence) < 300 and evidence.sums.sum() == cells["x"].sum()
