"""What a cell is taken for: numbers, dates, levels and gaps, wherever in a column the telling cell stands."""

import datetime as dt
import sqlite3
from contextlib import closing
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from support import approximate, format_delimited, run_cli, solve_least_squares, write_file, write_workbook

import leastwise as lw

LATE = 7_000  # rows: past those from which the first plan is made
THIS_YEAR = dt.date.today().year


def count_epoch_days(*parts):
    return (dt.date(*parts) - dt.date(1970, 1, 1)).days


def write_column_file(tmp_path, cells, values, name="x", separator=","):
    """A file whose y is the value that each cell of x should have."""
    quoted = [f'"{cell}"' if separator in str(cell) else cell for cell in cells]
    return write_file(tmp_path, format_delimited([["y", name], *zip(values, quoted, strict=True)], separator))


def assert_reads(data, name="x", **options):
    model = lw.fit(f"y ~ {name}", lw.source(data, keep_totals=True, **options))
    assert list(model.coef.values()) == approximate([0, 1], floor=1e-6) and model.stats.rmse < 1e-9
    assert model.stats.n == model.to_dict()["rows"]["read"]
    return model


QUARTERS = [count_epoch_days(2022, 10, 1), count_epoch_days(2023, 1, 1), count_epoch_days(2023, 4, 1)]
MONTHS = [count_epoch_days(2022, 12, 1), count_epoch_days(2023, 1, 1), count_epoch_days(2023, 4, 1)]
DAYS = [count_epoch_days(2022, 12, 31), count_epoch_days(2023, 1, 9), count_epoch_days(2023, 4, 3)]
SPELLINGS = [
    (["1200.-", "35.-", "7.50"], [1200, 35, 7.5]),
    (["1.200,–", "35,--", "7,50"], [1200, 35, 7.5]),
    (["Fr. 1'200.-", "Fr. 35.-", "Fr. 7.50"], [1200, 35, 7.5]),
    (["1200-", "35", "7.50-"], [-1200, 35, -7.5]),
    (["1.200.000", "35.000", "750"], [1_200_000, 35_000, 750]),
    (["1.125", "2", "3.375"], [1.125, 2, 3.375]),
    (["１２．５", "3", "4"], [12.5, 3, 4]),
    (["20221231", "20230109", "20230403"], DAYS),
    (["20221231120000", "20230109000000", "20230403060000"], [DAYS[0] + 0.5, DAYS[1], DAYS[2] + 0.25]),
    (["20221231T1200", "20230109T0000", "20230403T0600"], [DAYS[0] + 0.5, DAYS[1], DAYS[2] + 0.25]),
    ([f"2023{month:02}" for month in range(1, 9)], [count_epoch_days(2023, month, 1) for month in range(1, 9)]),
    (["31DEC2022", "09JAN2023", "03APR2023"], DAYS),
    (["2022年12月31日", "2023年1月9日", "2023年4月3日"], DAYS),
    (["12.31.2022", "01.09.2023", "04.03.2023"], DAYS),
    (["1/1/23", "1/2/23", "1/13/23"], [count_epoch_days(2023, 1, day) for day in (1, 2, 13)]),
    (["12.2022", "01.2023", "04.2023"], MONTHS),
    (["4Q22", "1Q23", "2Q23"], QUARTERS),
    (["9 am", "12 pm", "3 pm"], [0.375, 0.5, 0.625]),
    (["2022-Q4", "2023-Q1", "2023-Q2"], QUARTERS),
    (["2022q4", "2023q1", "2023q2"], QUARTERS),
    (["Q4 2022", "Q1 2023", "Q2 2023"], QUARTERS),
    (["2022M12", "2023M01", "2023M04"], MONTHS),
    (["2022 Dec", "2023 Jan", "2023 Apr"], MONTHS),
    (["2022/12", "2023/01", "2023/04"], MONTHS),
    (
        ["2022-W52", "2023-W02", "2023-W14"],
        [count_epoch_days(2022, 12, 26), count_epoch_days(2023, 1, 9), count_epoch_days(2023, 4, 3)],
    ),
    (
        ["13-Jan-55", "14-Feb-68", "15-Mar-81"],
        [count_epoch_days(1955, 1, 13), count_epoch_days(1968, 2, 14), count_epoch_days(1981, 3, 15)],
    ),
    ([f"Jan-{(THIS_YEAR + i) % 100}" for i in (-1, 0, 3)], [count_epoch_days(THIS_YEAR + i, 1, 1) for i in (-1, 0, 3)]),
    (["1:01:06", "45:10", "19:40"], [3666 / 86400, 2710 / 86400, 1180 / 86400]),
    (["3:45.5", "4:01.25", "12:00.0"], [225.5 / 86400, 241.25 / 86400, 720 / 86400]),
    (["25:30:00", "100:00:00", "1:30:00"], [25.5 / 24, 100 / 24, 1.5 / 24]),
    (["08:30", "19:30", "12:00"], [8.5 / 24, 19.5 / 24, 0.5]),
]


@pytest.mark.parametrize(("cells", "values"), SPELLINGS, ids=lambda each: str(each[0]))
def test_spellings(tmp_path, cells, values):
    assert_reads(write_column_file(tmp_path, cells, values))
    assert_reads({"y": [float(each) for each in values], "x": cells})


@pytest.mark.parametrize(
    ("cells", "flag", "options", "values"),
    [
        (["16.000", "450", "1.250"], "--decimal", {"decimal": ","}, [16_000, 450, 1250]),
        (["1.234", "850", "1.567"], "--decimal", {"decimal": "."}, [1.234, 850, 1.567]),
        (["1:01:06", "19:40", "22:25"], "--clock", {"clock": "h:mm"}, [3666 / 86400, 1180 / 1440, 1345 / 1440]),
        (["37:30", "40:00", "8:15"], "--clock", {"clock": "h:mm"}, [37.5 / 24, 40 / 24, 8.25 / 24]),
        (
            ["Jan-50", "Jan-55", "Jan-60"],
            "--latest-year",
            {"latest_year": 1999},
            [count_epoch_days(y, 1, 1) for y in (1950, 1955, 1960)],
        ),
        (
            ["Jan-20", "Jan-45", "Jan-60"],
            "--latest-year",
            {"latest_year": 2068},
            [count_epoch_days(y, 1, 1) for y in (2020, 2045, 2060)],
        ),
    ],
)
def test_ambiguous_cells_name_their_option(tmp_path, cells, flag, options, values):
    path = write_column_file(tmp_path, cells, values)
    with pytest.raises(lw.DataError, match=f"has .* at data row .*ambiguous.*{flag}"):
        lw.fit("y ~ x", path)
    assert_reads(path, **options)


def test_dotted_dates_follow_the_option(tmp_path):
    cells = ["01.02.2024", "03.04.2024", "05.11.2024"]
    assert_reads(
        write_column_file(
            tmp_path, cells, [count_epoch_days(2024, 2, 1), count_epoch_days(2024, 4, 3), count_epoch_days(2024, 11, 5)]
        )
    )
    assert_reads(
        write_column_file(
            tmp_path, cells, [count_epoch_days(2024, 1, 2), count_epoch_days(2024, 3, 4), count_epoch_days(2024, 5, 11)]
        ),
        date_order="mdy",
    )


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        (["1.250", "2.500"], "1.200.000", [1250, 2500, 1_200_000]),
        (["3", "4"], "$5.50", [3, 4, 5.5]),
        (
            ["01.02.2024", "03.04.2024"],
            "05.20.2024",
            [count_epoch_days(2024, 1, 2), count_epoch_days(2024, 3, 4), count_epoch_days(2024, 5, 20)],
        ),
        (["19:40", "22:25"], "3:45.5", [1180 / 86400, 1345 / 86400, 225.5 / 86400]),
        (["20230403", "20230403"], "20240101", None),
    ],
)
def test_a_late_cell_settles_the_early_ones(tmp_path, early, late, values):
    cells = [*early * (LATE // 2), late]
    if values is None:
        cells, values = (
            [*cells, "20240102"],
            [count_epoch_days(2023, 4, 3)] * LATE + [count_epoch_days(2024, 1, 1), count_epoch_days(2024, 1, 2)],
        )
    else:
        values = [*values[:2] * (LATE // 2), values[2]]
    assert_reads(write_column_file(tmp_path, cells, values))


def test_late_cells_that_make_early_ones_ambiguous(tmp_path):
    for cells in (["1.250", "2.500"] * LATE + ["850"], ["850", "920"] * LATE + ["1.250"]):
        with pytest.raises(lw.DataError, match="ambiguous"):
            lw.fit("y ~ x", write_column_file(tmp_path, cells, range(len(cells))))


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_late_leading_zero_makes_a_category(tmp_path, separator):
    path = write_column_file(tmp_path, ["60614", "94110"] * LATE + ["02134"], [1, 2] * LATE + [5], separator=separator)
    assert lw.fit("y ~ x", path, cv=3).coef == approximate({"Intercept": 5, "x[60614]": -4, "x[94110]": -3})
    assert list(lw.fit("y ~ I(x)", path).coef) == ["Intercept", "I(x)"]


def test_serial_numbers(tmp_path):
    cells = [day + 25569 for day in DAYS]
    model = assert_reads(write_column_file(tmp_path, cells, DAYS, "sale_date"), "sale_date")
    assert model.predict({"sale_date": ["2023-04-03"]})["prediction"][0] == approximate(DAYS[2])
    write_column_file(tmp_path, cells, DAYS, "opened")
    assert_reads(tmp_path / "table.csv", "opened", types={"opened": "date"})
    for name in (
        "opened",
        "day",
        "paid",
        "created_at",
        "salary",
        "sales_per_month",
        "sales_to_date",
        "votes_candidate",
        "miles_travelled",
    ):
        assert_reads(write_column_file(tmp_path, cells, cells, name), name)


@pytest.mark.parametrize("cells", [[20221231, 20230109, 20230403], [44926, 44935, 45019]])
def test_dates_stored_as_numbers_are_scored_alike_in_sql(cells):
    table = pl.DataFrame({"y": DAYS, "date": cells})
    model = assert_reads(table, "date")
    with closing(sqlite3.connect(":memory:")) as lite, lite:
        table.to_pandas().to_sql("t", lite, index=False)
        assert [row[-1] for row in lite.execute(model.to_sql("t", "sqlite"))] == approximate(DAYS)
    duck = duckdb.connect()
    duck.register("t", table)
    assert [row[-1] for row in duck.sql(model.to_sql("t", "duckdb")).fetchall()] == approximate(DAYS)


def test_a_period_keeps_its_spelling_as_a_level():
    table = {"y": [1, 2, 4], "q": ["2023-Q1", "2023-Q2", "2023-Q3"], "d": [20230101, 20230102, 20230103]}
    assert list(lw.fit('y ~ C(q, ref="2023-Q2")', table).coef)[1:] == ["C(q)[2023-Q1]", "C(q)[2023-Q3]"]
    assert list(lw.fit("y ~ C(d, ref=20230102)", table).coef)[1:] == ["C(d)[20230101]", "C(d)[20230103]"]


def test_a_model_remembers_how_times_and_years_were_meant(tmp_path):
    for cells, values, new, expected in (
        (["1:01:06", "45:10", "19:40"], [3666 / 86400, 2710 / 86400, 1180 / 86400], "12:00", 720 / 86400),
        (
            ["Jan-55", "Jan-68", "Jan-81"],
            [count_epoch_days(year, 1, 1) for year in (1955, 1968, 1981)],
            "Jan-60",
            count_epoch_days(1960, 1, 1),
        ),
    ):
        assert_reads(write_column_file(tmp_path, cells, values)).save(tmp_path / "model.json")
        assert lw.load(tmp_path / "model.json").predict({"x": [new]})["prediction"][0] == approximate(expected)


def make_table_with_code(code, real):
    x = np.array(real, float)
    y = 2 * x + np.sin(np.arange(len(x)))
    return {"x": np.where(np.arange(len(x)) % 10 == 3, code, x), "y": y}, np.arange(len(x)) % 10 != 3


@pytest.mark.parametrize(
    ("code", "real"),
    [
        (-999, range(20, 80)),
        (-200, range(2, 1500, 9)),
        (9999, range(60)),
        (-99.9, range(-20, 40)),
    ],
)
def test_far_off_codes_are_ambiguous(code, real):
    table, kept = make_table_with_code(code, real)
    for attempt in (
        lambda: lw.fit("y ~ x", table),
        lambda: lw.fit("I(x / 2) ~ y", table),
        lambda: lw.fit(table, target="y"),
        lambda: lw.fit("y ~ x", {name: values[kept] for name, values in table.items()}).update(table),
        lambda: lw.fit("y ~ x", {name: values[kept] for name, values in table.items()}).evaluate(table),
    ):
        with pytest.raises(lw.DataError, match=f"'x' has {code} in .* data row 4 .*--missing-values={code}.*x=number"):
            attempt()
    dropped, real = (
        lw.fit("y ~ x", lw.source(table, **each)) for each in ({"missing_values": [code]}, {"types": {"x": "number"}})
    )
    assert list(dropped.coef.values()) == approximate(solve_least_squares(table["y"][kept], table["x"][kept]))
    assert list(real.update(table).coef.values()) == approximate(solve_least_squares(table["y"], table["x"]))


@pytest.mark.parametrize(
    ("code", "real"),
    [
        (-1, range(150, 200)),
        (999, range(60)),
        (-100, range(60)),
        (9999, [49, 99, 199] * 20),
        (99, range(18, 90)),
        (-100, range(-90, 400, 7)),
        (0, range(500, 560)),
        (-1, [1] * 40),
        (-3, range(-2, 30)),
    ],
)
def test_values_that_only_look_like_codes(code, real):
    table, _ = make_table_with_code(code, real)
    assert lw.fit("y ~ x", table).stats.n == len(table["y"])


def test_a_code_that_comes_late(tmp_path):
    with pytest.raises(lw.DataError, match="-9999 in 2 rows, from data row 7001"):
        lw.fit("y ~ x", write_column_file(tmp_path, [*np.arange(LATE) % 50, -9999, -9999], np.arange(LATE + 2) % 7))


def test_missing_values_with_a_comma(tmp_path):
    points = write_file(tmp_path, "y,x\n1,1.5\n2,2.5\n4,3.5\n9,-999\n9,0\n", "points.csv")
    commas = write_file(tmp_path, "y;x\n1;1,5\n2;2,5\n4;3,5\n9;-999,0\n9;-999\n9;0\n", "commas.csv")
    assert "Left out 2 of 5 rows" in run_cli("fit", points, "y ~ x", "--missing-values=-999,0").stdout
    assert lw.fit("y ~ x", lw.source(commas, missing_values=["-999,0"])).stats.n == 4


@pytest.mark.parametrize(
    ("content", "levels"),
    [
        ("y,g\n1,East\n2,West\n3,NA\n", ["East", "West"]),
        ("y,g\n1,East\n2,West\n3,#REF!\n4,<NA>\n5,NULL\n", ["East", "West"]),
        ("y,g\n1,POS\n2,NEG\n3,NA\n", ["NEG", "POS"]),
        ("y,g\n1,DE\n2,US\n3,NA\n", ["DE", "NA", "US"]),
        ('"y","g"\n1,"DE"\n2,"NA"\n3,NA\n4,"US"\n', ["DE", "NA", "US"]),
        ('"y","g"\n1,"DE"\n3,NA\n4,"US"\n', ["DE", "US"]),
        ("y,g\n1,yes\n2,no\n3,N/A\n", ["N/A", "no", "yes"]),
        ("y,g,z\n1,yes,1\n2,no,?\n3,?,2\n", ["no", "yes"]),
    ],
)
@pytest.mark.parametrize("repeats", [1, LATE])
def test_words_for_gaps_among_levels(tmp_path, content, levels, repeats):
    header, first, *rest = content.splitlines(keepends=True)
    rows = [*rest[:1], *[first] * repeats, *rest[1:]]
    model = lw.fit("y ~ 0 + g", write_file(tmp_path, "".join([header, *rows])))
    assert list(model.coef) == [f"g[{level}]" for level in levels] and model.stats.n == repeats + len(levels) - 1


def test_namibia_beside_missing_numbers_is_ambiguous(tmp_path):
    path = write_file(tmp_path, "y,g,z\n1,DE,1\n2,US,NA\n3,NA,2\n")
    with pytest.raises(lw.DataError, match="'NA' at data row 3.*g=text.*--missing-values NA"):
        lw.fit("y ~ g", path)
    model = lw.fit("y ~ g", lw.source(path, types={"g": "text"}))
    assert model.predict(write_file(tmp_path, "g\nNA\n", "new.csv"))["prediction"][0] == approximate(3)


@pytest.mark.parametrize(
    "levels",
    [
        ["136", "136A", "137"],
        ["136A", "140B", "150"],
        ["1", "2", "25+"],
        ["24-", "25+"],
        ["<1", "1", "2", "5 or more"],
        ["1 virgin", "8 virgin", "1 pregnant", "none"],
        ["0_no", "1_yes"],
        ["1. East", "2. West"],
        ["K", "1", "2"],
        ["2000-1", "2000-2", "2001-1"],
    ],
    ids=str,
)
def test_levels_that_look_like_numbers(levels):
    model = lw.fit("y ~ 0 + x", {"y": np.arange(3 * len(levels)) % len(levels), "x": levels * 3})
    assert model.coef == approximate({f"x[{level}]": i for i, level in enumerate(levels)}, floor=1e-12)


@pytest.mark.parametrize("odd", ["<5", "12O", "unknown", "5k"])
def test_one_odd_cell_makes_no_category(odd):
    with pytest.raises(lw.DataError, match=f"'{odd}' at data row 41"):
        lw.fit("y ~ x", {"y": np.arange(41) % 7, "x": [*map(str, range(20))] * 2 + [odd]})


@pytest.mark.parametrize("twin", ["Oslo.", "Ｏｓｌｏ"])
def test_levels_that_differ_only_in_form(twin):
    table = {"y": [1, 2, 4], "x": ["Oslo", twin, "Rome"]}
    with pytest.raises(lw.DataError, match=r"differ only.*C\(x\)"):
        lw.fit("y ~ x", table)
    assert len(lw.fit("y ~ C(x)", table).coef) == 3


HOURS = [1.5, 23, 25, 49.25]


@pytest.mark.parametrize(("suffix", "write"), [("sav", pyreadstat.write_sav), ("xpt", pyreadstat.write_xport)])
def test_durations_of_statistical_files_do_not_wrap(tmp_path, suffix, write):
    table = pd.DataFrame({"y": np.array(HOURS) / 24, "x": np.array(HOURS) * 3600})
    write(table, path := tmp_path / f"a.{suffix}", variable_format={"x": "TIME11"})
    assert_reads(path)


@pytest.mark.parametrize("date_1904", [False, True])
def test_durations_in_workbooks(tmp_path, date_1904):
    values = [hours / 24 for hours in (*HOURS, 1700)]

    def change(book, sheet):
        sheet.write_column("B2", values, book.add_format({"num_format": "h:mm"}))

    assert_reads(
        write_workbook(tmp_path / "a.xlsx", [["y", "x"], *([each] for each in values)], change, date_1904=date_1904)
    )


def test_durations_keep_their_nanoseconds():
    nanoseconds = np.array([100, 250, 900, 1500])
    durations = pd.to_timedelta(nanoseconds)
    for x in (durations, durations.to_numpy(), pl.Series(durations.to_numpy()), list(durations)):
        assert lw.fit("y ~ x", {"y": nanoseconds, "x": x}).coef["x"] == approximate(86_400e9)


@pytest.mark.parametrize("kind", ["DATE", "TIMESTAMP", "TIMESTAMP_NS", "TEXT"])
def test_an_infinite_date(kind):
    rows = "(19723, '2024-01-01'), (19725, '2024-01-03'), (19728, '2024-01-06'), (5, 'infinity')"
    table = duckdb.sql(f"SELECT y, CAST(x AS {kind}) AS x FROM (VALUES {rows}) t(y, x)").to_arrow_table()
    with pytest.raises(lw.DataError, match="data row 4, but infinity"):
        lw.fit("y ~ x", table)
    assert lw.fit("y ~ x", lw.source(table, missing_values=["infinity"])).coef["x"] == approximate(1)


def test_long_identifiers_stay_apart(tmp_path):
    ids = [10**19 + 1, 10**19 + 2] * 2
    for x in (ids, list(map(Decimal, ids)), pl.Series(list(map(Decimal, ids))).cast(pl.Decimal(30, 2))):
        assert lw.fit("y ~ C(x)", {"y": [1, 2, 1, 4], "x": x}).coef[f"C(x)[{ids[1]}]"] == approximate(2)


def write_labelled_file(path, codes, labels):
    table = pd.DataFrame({"y": [10.0 * code for code in codes], "size": codes})
    pyreadstat.write_sav(table, path, variable_value_labels={"size": labels} if labels else None)
    return path


def test_labelled_codes_are_numbers_on_request(tmp_path):
    path = write_labelled_file(tmp_path / "a.sav", [1, 2, 3, 2], {1: "small", 2: "medium", 3: "big"})
    assert lw.fit("y ~ I(size)", path).coef["I(size)"] == approximate(10)
    assert lw.fit("size ~ y", path).coef["y"] == approximate(0.1)
    assert lw.fit("y ~ size", lw.source(path, types={"size": "number"})).coef["size"] == approximate(10)


def test_labels_across_files(tmp_path):
    first = write_labelled_file(tmp_path / "a.sav", [1, 2, 1], {1: "small", 2: "big"})
    bare = write_labelled_file(tmp_path / "b.sav", [2, 1], None)
    for files in ([first, bare], [bare, first]):
        assert lw.fit("y ~ size", files).coef == approximate({"Intercept": 10, "size[big]": 10})
    renumbered = write_labelled_file(tmp_path / "c.sav", [1, 1], {1: "big", 2: "small"})
    assert lw.fit("y ~ 0 + size", [first, renumbered]).coef == approximate({"size[small]": 10, "size[big]": 40 / 3})
    reworded = write_labelled_file(tmp_path / "d.sav", [1, 2], {1: "little", 2: "big"})
    with pytest.raises(lw.DataError, match="code 1 is labelled 'little' and 'small'"):
        lw.fit("y ~ size", [first, reworded])
    assert len(lw.fit("y ~ size", lw.source([first, reworded], types={"size": "text"})).coef) == 3


def test_a_transport_file_in_latin_1(tmp_path):
    pyreadstat.write_xport(pd.DataFrame({"y": [1.0, 3.0], "g": ["Cafe", "Bar"]}), path := tmp_path / "a.xpt")
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin1")))
    with pytest.raises(lw.DataError, match="--encoding"):
        lw.fit("y ~ g", path)
    assert lw.fit("y ~ g", lw.source(path, encoding="latin1")).coef["g[Café]"] == approximate(-2)


@pytest.mark.parametrize("rows", [40, LATE])
def test_explore_reports_a_bad_cell_and_goes_on(tmp_path, rows):
    table = [[i % 9, i % 7 + 0.5, i % 5] for i in range(rows)] + [[1, "ask Kim", 2]]
    path = write_file(tmp_path, format_delimited([["y", "x", "z"], *table]))
    result = lw.explore(path, "y")
    assert dict(result.columns["column", "left_out"].rows()) == {
        "x": f"'ask Kim' at data row {rows + 1} is not a number",
        "z": None,
    }
    with pytest.raises(lw.DataError, match="'ask Kim'.*exclude"):
        lw.fit(path, target="y")
    assert lw.fit(path, target="y", exclude=["x"]).stats.n == rows + 1


def test_explore_describes_a_table_too_wide_to_fit():
    values = np.random.default_rng(0).normal(size=(20, 5100))
    result = lw.explore(pl.DataFrame(values), "column_0")
    expected = np.corrcoef(values[:, 0], values[:, 5099])[0, 1]
    assert result.columns.filter(column="column_5099")["correlation"].item() == approximate(expected)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_row_that_is_left_out_is_not_judged(gap):
    table = {"y": [1, 2, 4, 5, 9], "x": [1, 2, 3, 5, 0], "z": pl.Series([1.0, 0, 1, 0, gap]), "w": [1, 1, 1, 1, -1]}
    assert lw.fit("y ~ log(x) + z", table).stats.n == lw.fit("y ~ x + z", table, weights="w").stats.n == 4


@pytest.mark.parametrize("codes", [[-999], [9.96921e36] * 4, [-666666666], [float(np.float32(-999.9))]], ids=str)
def test_codes_that_are_rare_or_huge(codes):
    with pytest.raises(lw.DataError, match="If it means missing"):
        lw.fit("y ~ x", {"y": np.arange(40 + len(codes)) % 7, "x": [1.0, 2, 3, 5] * 10 + codes})


def test_a_placeholder_for_a_date():
    table = {"y": [*range(30), 0, 0], "x": [*(f"2023-01-{day:02}" for day in range(1, 31)), "1900-01-01", "1900-01-01"]}
    with pytest.raises(lw.DataError, match="--missing-values=1900-01-01"):
        lw.fit("y ~ x", table)
    assert lw.fit("y ~ x", lw.source(table, missing_values=["1900-01-01"])).coef["x"] == approximate(1)


def test_what_other_columns_say_holds_for_all_the_parts(tmp_path):
    parts = [pl.DataFrame({"y": [1250, 2500], "x": ["1.250", "2.500"], "z": ["9", z]}) for z in ("9,50", "8")]
    assert lw.fit("y ~ x", parts).coef["x"] == approximate(1)
    files = [write_file(tmp_path, f"y,g,z\n1,a,{z}\n2,b,2\n3,?,5\n", f"{i}.csv") for i, z in enumerate("?1")]
    assert list(lw.fit("y ~ g", files).coef) == ["Intercept", "g[b]"]


def test_an_unused_column_of_pandas_may_hold_anything():
    frame = pd.DataFrame(
        {"y": [1, 2, 4], "x": [1, 2, 3], "complex": [1j] * 3, "huge": pd.Series([10**400] * 3, dtype=object)}
    )
    assert lw.fit("y ~ x", frame).coef["x"] == approximate(1.5)
    with pytest.raises(lw.DataError, match="'complex' holds"):
        lw.fit("y ~ complex", frame)
