"""Files as people save them give the result of a clean one, or a message that names the cause."""

import csv
import datetime as dt
import gzip
import io
import sqlite3
import unicodedata
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import sqlalchemy
import xlsxwriter
import xlwt
from support import approximate, assert_same_fit, run_cli, write_file
from xopen import xopen

import leastwise as lw

FORMULA = "price ~ area + rate + city + sold"
_random = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {
        "price": _random.uniform(5e4, 3e5, 40).round(2),
        "area": _random.integers(600, 3000, 40),
        "rate": _random.uniform(-0.05, 0.09, 40).round(4),
        "city": _random.choice(["None", "NA", "São Paulo"], 40),
        "sold": [dt.date(2024, 1, 1) + dt.timedelta(int(day)) for day in _random.integers(0, 300, 40)],
        "memo": [f"row {i}" for i in range(40)],
    }
)
CLEAN = lw.fit(FORMULA, TABLE)


def format_cells(**spellings):
    return [
        TABLE.columns,
        *([spellings.get(name, str)(value) for name, value in row.items()] for row in TABLE.to_dicts()),
    ]


def format_csv(separator=",", quoting=csv.QUOTE_MINIMAL, **spellings):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", quoting=quoting).writerows(format_cells(**spellings))
    return out.getvalue()


def format_as_german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


SPELLINGS = {
    "thousands": {"price": "{:,}".format, "area": "{:,}".format},
    "German": {"price": format_as_german, "area": format_as_german, "rate": format_as_german},
    "French": {"price": lambda v: format_as_german(v).replace(".", "\u202f") + "\xa0€", "rate": format_as_german},
    "Swiss": {"price": lambda v: f"CHF {v:,}".replace(",", "'")},
    "dollars": {"price": "${:,}".format},
    "percent": {"rate": "{:.2%}".format},
    "accountants": {"rate": lambda v: f"({-v})" if v < 0 else str(v)},
    "typographic minus": {"rate": lambda v: str(v).replace("-", "−")},
    "units": {"area": "{} m²".format},
    "exponents": {"price": "{:.10e}".format},
    "padding": dict.fromkeys(TABLE.columns, " {} ".format),
    "decomposed accents": {"city": lambda v: unicodedata.normalize("NFD", v)},
    **{
        form: {"sold": lambda day, form=form: day.strftime(form)}
        for form in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%A, %d %B %Y",
            "%Y-%m-%dT01:30:00+01:30",
            "%m/%d/%Y 12:00 AM",
        )
    },
}
LAYOUTS = {
    "semicolons": format_csv(";"),
    "tabs": format_csv("\t"),
    "bars": format_csv("|"),
    "sep line": "sep=;\n" + format_csv(";"),
    "Windows": "\ufeff" + format_csv().replace("\n", "\r\n"),
    "old Mac": format_csv().replace("\n", "\r"),
    "no last line end": format_csv().rstrip(),
    "title": "Sales, 2024\n\n" + format_csv(";", price=format_as_german),
    "details": "Exported by,someone,,,,\nRows,40,,,,\n,,,,,\n" + format_csv(),
    "empty rows": format_csv().replace("row 3\n", "row 3\n\n  \n,,,,,\n") + ",,,,,\n\n",
    "trailing separators": format_csv().replace("\n", ",\n"),
    "trailing separators below the header": format_csv().replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces before quotes": format_csv(quoting=csv.QUOTE_ALL, memo="{}, more".format).replace('","', '", "'),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "capitals": format_csv().replace("price,area", " PRICE , Area"),
    "line breaks in cells": format_csv(memo='{}\n"a", b'.format),
    "details in words": "Report,Sales,a,b,c,d\nAuthor,Kim,a,b,c,d\n\n" + format_csv(),
    "totals": format_csv() + "Total,71234,1.5,,,\n\n",
    "inch marks": format_csv().replace("row 7", '7" pipe'),
    "nameless index": TABLE.to_pandas().to_csv(),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tmp_path, name):
    path = write_file(tmp_path, LAYOUTS[name])
    assert_same_fit(lw.fit(FORMULA, path), CLEAN)
    assert lw.fit(FORMULA, path).to_dict()["rows"]["read"] == 40


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_cut_into_tiny_chunks(tmp_path, name, monkeypatch):
    monkeypatch.setattr("leastwise.sources.formats.delimited.CHUNK_BYTES", 150)
    monkeypatch.setattr("leastwise.sources.formats.delimited.LOOKAHEAD_BYTES", 60)
    assert_same_fit(lw.fit(FORMULA, write_file(tmp_path, LAYOUTS[name])), CLEAN)


@pytest.mark.parametrize("form", [",", ";", "xlsx", "frame"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name, form):
    header, *rows = format_cells(**SPELLINGS[name])
    data = pl.DataFrame(rows, schema=header, orient="row")
    if form == "xlsx":
        data.write_excel(data := tmp_path / "table.xlsx")
    elif form != "frame":
        data = write_file(tmp_path, format_csv(form, **SPELLINGS[name]))
    assert_same_fit(lw.fit(FORMULA, data), CLEAN)
    assert CLEAN.predict(data)["prediction"].to_list() == approximate(CLEAN.predict(TABLE)["prediction"].to_list())


def write_xls(path):
    book = xlwt.Workbook()
    sheet, style = book.add_sheet("data"), xlwt.easyxf(num_format_str="yyyy-mm-dd")
    for i, row in enumerate([TABLE.columns, *TABLE.rows()]):
        for j, value in enumerate(row):
            sheet.write(i, j, value, *[style] * isinstance(value, dt.date))
    book.save(str(path))


def write_compressed(path):
    with xopen(path, "w", encoding="utf-8", threads=0) as file:
        file.write(format_csv())


WRITERS = {
    "a[1].csv": TABLE.write_csv,
    "a[1].parquet": TABLE.write_parquet,
    "a[1].jsonl": TABLE.write_ndjson,
    "a.arrow": TABLE.write_ipc,
    "a.csv.gz": write_compressed,
    "a.csv.zst": write_compressed,
    "A.XLSX": lambda path: TABLE.write_excel(str(path)),
    "a.xls": write_xls,
    "a.ods": lambda path: TABLE.to_pandas().to_excel(path, index=False, engine="odf"),
    "a.dta": lambda path: pyreadstat.write_dta(TABLE, path),
    "a.sav": lambda path: pyreadstat.write_sav(TABLE, path),
    "a.xpt": lambda path: pyreadstat.write_xport(TABLE, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_whole_and_cut_off(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert_same_fit(lw.fit(FORMULA, path), CLEAN)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 - 9])
    with pytest.raises(lw.DataError):
        lw.fit(FORMULA, path)


CONTAINERS = {
    "pandas": TABLE.to_pandas,
    "pandas on Arrow": lambda: TABLE.to_pandas(use_pyarrow_extension_array=True),
    "pandas objects": lambda: TABLE.to_pandas().astype(object),
    "pandas nullable": lambda: TABLE.to_pandas().convert_dtypes(),
    "lazy": TABLE.lazy,
    "arrays": lambda: {each.name: each.to_numpy() for each in TABLE},
    "lists": lambda: TABLE.to_dict(as_series=False),
    "records": TABLE.to_dicts,
    "Arrow table": TABLE.to_arrow,
    "Arrow stream": lambda: pa.RecordBatchReader.from_batches(
        TABLE.to_arrow().schema, iter(TABLE.to_arrow().to_batches(7))
    ),
    "generator": lambda: TABLE.iter_slices(9),
    "DuckDB": lambda: duckdb.from_arrow(TABLE.to_arrow()),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_over_several_passes(name):
    options = {"se": "HC3", "cv": 4}
    model, clean = lw.fit(FORMULA, CONTAINERS[name](), **options), lw.fit(FORMULA, TABLE, **options)
    assert_same_fit(model, clean)
    assert model.validation.rmse == approximate(clean.validation.rmse)


def test_a_spent_stream_is_refused():
    stream = CONTAINERS["Arrow stream"]()
    lw.fit(FORMULA, stream)
    with pytest.raises(lw.DataError, match="no rows"):
        lw.fit(FORMULA, stream)


def test_several_files_each_in_its_own_dialect(tmp_path):
    TABLE[:15].write_csv(tmp_path / "a.csv")
    TABLE[15:].select(reversed(TABLE.columns)).write_csv(tmp_path / "b.csv", separator=";", decimal_comma=True)
    assert_same_fit(lw.fit(FORMULA, tmp_path / "*.csv"), CLEAN)
    write_file(tmp_path, "price,area,rate,city,sold\n1,2,inf,NA,2024-01-01\n", "c.csv")
    with pytest.raises(lw.DataError, match="data row 1 of .*c.csv"):
        lw.fit(FORMULA, tmp_path / "*.csv")


def test_standard_input():
    assert f"R² {CLEAN.stats.r2:.4f}" in run_cli("fit", "-", FORMULA, "--se", "HC3", input=format_csv(";")).stdout


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_naming(tmp_path, encoding):
    path = write_file(tmp_path, format_csv().encode(encoding))
    with pytest.raises(lw.DataError, match="--encoding"):
        lw.fit(FORMULA, path)
    assert_same_fit(lw.fit(FORMULA, lw.source(path, encoding=encoding)), CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n\n", "is empty"),
        ("y,x\n", "no rows"),
        (bytes(range(256)), "binary"),
        (gzip.compress(b"y,x\n" + b"1,2\n" * 99, mtime=0)[:-12], "Cannot read"),
        ('y,x\n1,2\n3,"4', "Data row 2 .* cut off"),
        ("y,x,X,x\n1,2,3,4\n", "2 columns named 'x'"),
        ("y,x\n1,\n2,\n", "'x' is missing in 2 rows"),
        ("y;x\n1;1.234\n2;850\n", "'x' has '1.234' at data row 1, which is ambiguous.*--decimal"),
        ("y;x\n1;1.5\n2;2.5\n3;3,5\n", "'3,5' at data row 3"),
        ("y,x\n1,03/04/2024\n2,05/06/2024\n", "ambiguous.*--date-order"),
        ("y,x\n1,2024-01-05\n2,2024-01-06\n3,2024-02-31\n", "'2024-02-31' at data row 3"),
        ("y,x\n1,5%\n2,6%\n3,7\n", "row 3, which mixes bare numbers and '%'"),
        ("y,x\n1,$5\n2,$6\n3,€7\n", "mixes"),
        ("y,x\n1,5\n2,6\n3,7 million\n", "row 3, which mixes"),
        ("y,x\n1,tbd\n2,tbd\n3,tbd\n4,5\n5,6\n", "'tbd' at data row 1.*--missing-values"),
        ("y,x\n1,$100K\n2,$2.7M\n", "'.100K' at data row 1"),
        ("y,x\nyes,1\nno,2\n", "recode it"),
        ("y,x,memo\n1,2,\n3,1,200,\n4,5,a\n5,7,\n", "Data row 2 .* has 4 fields"),
        ("y:x\n1:2\n", "--separator"),
        ("y,x\n1,Oslo\n2,oslo\n3,Oslo\n", r"'Oslo' and 'oslo'.*lower\(x\).*C\(x\)"),
    ],
    ids=lambda each: str(each)[:25],
)
def test_refusals_name_the_cause(tmp_path, content, message):
    with pytest.raises(lw.DataError, match=message):
        lw.fit("y ~ x", write_file(tmp_path, content))


def test_a_folder_and_a_missing_file(tmp_path):
    for path, message in ((tmp_path, "no data files"), (tmp_path / "absent.csv", "no file")):
        with pytest.raises(lw.DataError, match=message):
            lw.fit("y ~ x", path)


def test_options_settle_ambiguity_and_inference_is_reported(tmp_path):
    path = write_file(tmp_path, "y;x;d\n1;1.000;01/02/2024\n2;2.000;02/02/2024\n3;3.000;03/02/2024\n9;?;-\n")
    for decimal, slope in ((",", 1e-3), (".", 1)):
        assert lw.fit("y ~ x", lw.source(path, decimal=decimal, missing_values=["?"])).coef["x"] == approximate(slope)
    notes = " ".join(lw.fit("y ~ d", lw.source(path, date_order="dmy")).notes)
    assert "semicolons" in notes and "Read 'd' with the day first" in notes


def test_missing_markers(tmp_path):
    markers = ["", "NA", "n/a", "NaN", "null", "#N/A", "-", "-999"]
    path = write_file(tmp_path, "y,x\n1,1\n2,2\n4,3\n" + "".join(f"5,{each}\n" for each in markers))
    model = lw.fit("y ~ x", lw.source(path, missing_values=["-999"]))
    assert model.stats.n == 3 and model.predict({"x": [-999]})["prediction"][0] is None


def write_long_file(tmp_path, odd, separator=",", usual="{y},{x},a"):
    lines = ["y,x,memo", *(usual.format(y=i % 11, x=i % 7) for i in range(310_000))]
    lines = [line.replace(",", separator).replace("_", ",") for line in lines]
    lines[300_000] = odd
    return write_file(tmp_path, "\n".join(lines))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("3,1,200,a", "Data row 300000 .* has 4 fields"),
        ("3,1", "Data row 300000 .* has 2 fields"),
        ("3,1,2,a\n4,5", "has 4 fields"),
        ("3,abc,a", "'abc' at data row 300000"),
    ],
)
def test_a_bad_row_far_down(tmp_path, odd, message):
    with pytest.raises(lw.DataError, match=message):
        lw.fit("y ~ x", write_long_file(tmp_path, odd))


@pytest.mark.parametrize(
    ("odd", "separator", "usual", "value"),
    [
        ("3,9.5,a", ",", "{y},{x},a", 9.5),
        ("3, 9.5 ,a", ",", "{y},{x},a", 9.5),
        ("3;9,5;a", ";", "{y},{x},a", 9.5),
        ("3;9.5;a", ";", "{y},{x},a", 9.5),
        ("3;1.234;a", ";", "{y},{x}_5,a", 1234),
    ],
)
def test_an_unusual_number_far_down(tmp_path, odd, separator, usual, value):
    assert (
        lw.explore(write_long_file(tmp_path, odd, separator, usual), "y").columns.filter(column="x")["max"].item()
        == value
    )


def test_late_values_decide_what_a_column_is(tmp_path):
    early = "y,x,d\n" + "1,,01/02/2024\n" * 3000
    assert lw.fit("y ~ x", write_file(tmp_path, early + "1,a,\n2,b,\n")).coef["x[b]"] == 1
    assert lw.fit("y ~ d", write_file(tmp_path, early + "2,,21/02/2024\n")).coef["d"] == approximate(1 / 20)
    with pytest.raises(lw.DataError, match="'unknown' at data row 1, which is not a number"):
        lw.fit("y ~ x", write_file(tmp_path, "y,x\n" + "1,unknown\n" * 3000 + "2,5\n3,6\n4,7\n"))


def test_codes_keep_their_zeros_in_any_dialect(tmp_path):
    path = write_file(tmp_path, "y,zip,year\n1,02134,2007\n2,02134,2008\n5,10001,2007\n7,10001,2008\n")
    model = lw.fit("y ~ zip + C(year)", path)
    assert list(model.coef) == ["Intercept", "zip[10001]", "C(year)[2008]"]
    expected = model.predict(path)["prediction"][-1]
    for new in (write_file(tmp_path, "YEAR;Zip\n2008,0;10001\n", "new.csv"), {"zip": [10001], "year": [2008.0]}):
        assert model.predict(new)["prediction"].item() == expected


def test_booleans_and_times():
    moments = [dt.datetime(2024, 1, 1, hour, tzinfo=dt.timezone(dt.timedelta(hours=2))) for hour in (2, 8, 14, 20)]
    table = {"y": [0, 1.25, 0.5, 1.75], "flag": [False, True] * 2, "at": moments}
    for data in (table, pd.DataFrame(table), {name: list(map(str, values)) for name, values in table.items()}):
        assert lw.fit("y ~ flag + at", data).coef == approximate({"Intercept": -19723, "flag": 1, "at": 1})


def test_workbook_sheets_titles_and_text_far_down(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        book.add_worksheet("Notes").write("A1", "Read me")
        for name, odd in (("Good", "1,234.5"), ("Bad", "ask Kim")):
            sheet = book.add_worksheet(name)
            sheet.write("B1", "A title")
            sheet.write_column("B3", ["y", *range(3000)])
            sheet.write_column("C3", ["x", *[1.234] * 2999, odd])
    assert lw.explore(path, "y").columns.select("min", "max").row(0) == (1.234, 1234.5)
    with pytest.raises(lw.DataError, match="'ask Kim' at data row 3000"):
        lw.fit("y ~ x", lw.source(path, sheet="bad"))
    with pytest.raises(lw.DataError, match="Did you mean 'Good'"):
        lw.source(path, sheet="God")


def test_value_labels_make_categories(tmp_path):
    table = pd.DataFrame({"y": [1.0, 2, 4, 6], "size": [1, 1, 2, 2], "age": [20, 31, 40, 99]})
    pyreadstat.write_sav(
        table, tmp_path / "a.sav", variable_value_labels={"size": {1: "small", 2: "big"}, "age": {99: "99+"}}
    )
    assert list(lw.fit("y ~ .", tmp_path / "a.sav").coef) == ["Intercept", "size[big]", "age"]


def check_database(url):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    TABLE.to_pandas().to_sql("house sales", engine, index=False, if_exists="replace")
    assert_same_fit(lw.fit(FORMULA, lw.source(url, table="house sales")), CLEAN)
    query = """SELECT * FROM "house sales" WHERE memo LIKE 'row%' ORDER BY random()"""
    shuffled = lw.source(url, query=query)
    assert_same_fit(lw.fit(FORMULA, shuffled, se="HC3"), lw.fit(FORMULA, TABLE, se="HC3"))
    assert lw.fit("price ~ memo", shuffled, cv=4).validation.n == 0  # no held-out row was also in training
    with pytest.raises(lw.DataError, match="absent"):
        lw.source(url, table="absent")


def test_sqlite(tmp_path):
    url = f"sqlite:///{tmp_path}/a.db"
    with pytest.raises(lw.DataError, match="no database file"):
        lw.source(url, table="t")
    check_database(url)
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection, connection:
        connection.execute("""UPDATE "house sales" SET area = 'big' WHERE rowid = 30""")
    with pytest.raises(lw.DataError, match="'big' at data row 30"):
        lw.fit(FORMULA, lw.source(url, table="house sales"))


def test_reading_a_database_never_writes_to_it(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection, connection:
        connection.execute("CREATE TABLE t AS SELECT 1 AS x")
    with pytest.raises(lw.DataError):
        lw.source(f"sqlite:///{tmp_path}/a.db", query="DROP TABLE t")
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        assert connection.execute("SELECT x FROM t").fetchall() == [(1,)]


def test_postgres_and_its_password(postgres, tmp_path):
    check_database(postgres)
    password = sqlalchemy.make_url(postgres).password
    completed = run_cli(
        "fit", postgres, FORMULA, "--table", "house sales", "--save", "m.json", "--report", "r.html", cwd=tmp_path
    )
    wrong = run_cli("fit", postgres.replace(password, password + "x"), FORMULA, "--table", "t")
    assert (completed.returncode, wrong.returncode) == (0, 1)
    outputs = [
        completed.stdout,
        completed.stderr,
        wrong.stderr,
        *(each.read_text(encoding="utf-8") for each in tmp_path.iterdir()),
    ]
    assert not any(password in each for each in outputs)


@pytest.mark.parametrize(
    "url",
    [
        "nodriver://me:s3cret@localhost/db",
        "nodriver://me:a@s3cret@localhost/db",
        "nodriver://localhost/db?password=a@s3cret",
    ],
)
def test_passwords_stay_out_of_messages(url):
    for arguments in (
        [url, "y ~ x", "--table", "t"],
        [url, "y ~ x"],
        [url, url, "y ~ x"],
        [url, "--target", "y", "--dask", "nowhere://"],
        ["--table", "t", "-", url],
    ):
        result = run_cli("fit", *arguments, input="y\n1\n")
        assert result.returncode and "s3cret" not in result.stderr


def test_units_must_agree_between_files_and_with_the_model(tmp_path):
    kg, lb = (
        write_file(tmp_path, f"y,x\n1,1 {a}\n2,2 {b}\n4,3 {b}\n", f"{a}.csv") for a, b in (("KG", "kg"), ("lb", "lbs"))
    )
    lw.fit("y ~ x", kg).save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    assert model.predict({"x": [2]})["prediction"][0] == approximate(7 / 3)
    for action in (
        lambda: lw.fit("y ~ x", [kg, lb]),
        lambda: model.predict(lb),
        lambda: model.update(lb),
        lambda: model.update(lw.fit("y ~ x", lb)),
    ):
        with pytest.raises(lw.LeastwiseError, match="'lb'|different units"):
            action()


def test_a_file_of_one_column(tmp_path):
    model = lw.fit("y ~ x", write_file(tmp_path, "x;y\n1.000;1,0\n2.000;2,0\n"))
    assert model.predict(write_file(tmp_path, "x\n1500,5\n\n2000\n"))["prediction"].to_list() == approximate(
        [1.5005, None, 2]
    )
    assert model.predict(write_file(tmp_path, "x\n1.500\n"))["prediction"][0] == approximate(1.5)


def test_footers(tmp_path):
    rows = [["name", "x", "y"], ["a", 1, 1], ["b", 2, 3], ["c", 3, 4], ["Total", 6, 8]]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for i, row in enumerate(rows):
            sheet.write_row(i, 0, row)
    content = "".join(",".join(map(str, row)) + "\n" for row in rows)
    for path in (tmp_path / "a.xlsx", write_file(tmp_path, content)):
        assert lw.fit("y ~ x", path).stats.n == 3 and "totals" in lw.fit("y ~ x", path).notes[0]
        assert [lw.fit("y ~ x", lw.source(path, skip_footer=k)).stats.n for k in (0, 2)] == [4, 2]
    assert lw.fit("y ~ x", write_file(tmp_path, content.replace("6,8", "2,2"))).stats.n == 4


def test_workbook_times_past_midnight(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["y", *range(1, 27)])
        sheet.write_column("B1", ["x", *(hour / 24 for hour in range(1, 27))], book.add_format({"num_format": "h:mm"}))
    assert lw.fit("y ~ x", tmp_path / "a.xlsx").coef["x"] == approximate(24)


@pytest.mark.parametrize(
    ("values", "terms"),
    [
        (["2010-11", "2011-12", "2012-13"], ["x[2011-12]", "x[2012-13]"]),
        (["2010-11", "2010-12", "2011-01"], ["x"]),
        (["Jan-17", "Feb-17", "Mar-18"], ["x"]),
        (["1/2022", "2/2022", "11/2022"], ["x"]),
        (["$5.00", "$ -", "$7.00"], ["x"]),
        (["1Fam", "2fmCon", "Duplex"], ["x[2fmCon]", "x[Duplex]"]),
    ],
)
def test_what_a_column_is_taken_for(values, terms):
    model = lw.fit("y ~ x", {"y": [1, 2, 4], "x": values})
    assert list(model.coef)[1:] == terms and model.stats.n == 3


def test_codes_that_are_one_number_are_ambiguous(tmp_path):
    path = write_file(tmp_path, "y,x\n1,1.1\n2,1.10\n3,1.2\n")
    with pytest.raises(lw.DataError, match="'1.1' and '1.10'"):
        lw.fit("y ~ C(x)", path)
    assert len(lw.fit("y ~ x", lw.source(path, types={"x": "text"})).coef) == 3


def test_one_pandas_row_and_a_wrapped_header():
    assert CLEAN.predict(TABLE.to_pandas().iloc[0]).equals(CLEAN.predict(TABLE[0]))
    assert "ad spend" in lw.fit("y ~ `ad spend`", {"y": [1, 2], "Ad\nspend": [1, 3]}).coef
