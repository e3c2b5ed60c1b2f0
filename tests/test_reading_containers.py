"""One table gives one answer, whatever holds it and however it is cut; and what is written back is what was read."""

import datetime as dt
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import sqlalchemy
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather
from support import Exact, approximate, assert_same_fit, run_cli, write_file, write_workbook

import leastwise as lw
from leastwise.sources.formats.delimited import DelimitedTable

FORMULA = "y ~ x + day + city"


def make_table(seed, rows=60):
    rng = np.random.default_rng(seed)
    x, days, city = rng.normal(500, 300, rows).round(2), rng.integers(0, 400, rows), np.arange(rows) % 3
    columns = {
        "y": (0.01 * x + 0.02 * days + city + rng.normal(size=rows)).round(3),
        "x": pl.Series(x).scatter([7, 31], None),
        "day": [dt.date(2023, 1, 1) + dt.timedelta(int(day)) for day in days],
        "city": np.array(["Lima", "Oslo", "São Paulo"])[rng.permutation(city)],
    }
    return pl.DataFrame(columns)


def format_as_german(part):
    x = pl.col("x").map_elements(lambda value: f"{value:,.2f}".translate(str.maketrans(",.", ".,")), pl.String)
    return part.with_columns(x, pl.col("day").dt.strftime("%m/%d/%Y"))


def make_file_writer(suffix, write):
    def make(parts, directory):
        paths = [directory / f"{i}.{suffix}" for i in range(len(parts))]
        for part, path in zip(parts, paths, strict=True):
            write(part, path)
        return paths

    return make


def store_in_sqlite(parts, directory):
    with closing(sqlite3.connect(directory / "a.db")) as connection, connection:
        pl.concat(parts).with_columns(pl.col("day").cast(pl.String)).to_pandas().to_sql("t", connection, index=False)
    return f"sqlite:///{directory}/a.db"


def write_partitions(parts, directory):
    for i, part in enumerate(parts):
        (directory / f"part={i}").mkdir()
        part.write_parquet(directory / f"part={i}/data.parquet")
    return directory


def make_dask_frame(parts):
    return dd.from_map(lambda i: parts[i].to_pandas(), range(len(parts)))


CONTAINERS = {
    "CSV": make_file_writer("csv", pl.DataFrame.write_csv),
    "German CSV": make_file_writer(
        "csv", lambda part, path: format_as_german(part).write_csv(path, separator=";", decimal_comma=True)
    ),
    "Parquet": make_file_writer("parquet", pl.DataFrame.write_parquet),
    "Arrow": make_file_writer("arrow", pl.DataFrame.write_ipc),
    "Arrow stream": make_file_writer("arrows", pl.DataFrame.write_ipc_stream),
    "JSON lines": make_file_writer("jsonl", pl.DataFrame.write_ndjson),
    "JSON array": make_file_writer("json", pl.DataFrame.write_json),
    "workbooks": make_file_writer("xlsx", lambda part, path: write_workbook(path, [part.columns, *part.rows()])),
    "SPSS": make_file_writer("sav", pyreadstat.write_sav),
    "directory": write_partitions,
    "SQLite": store_in_sqlite,
    "Polars": lambda parts, _: parts,
    "lazy": lambda parts, _: [part.lazy() for part in parts],
    "pandas": lambda parts, _: [part.to_pandas() for part in parts],
    "German frames": lambda parts, _: list(map(format_as_german, parts)),
    "mixed": lambda parts, _: [[part, part.lazy(), part.to_arrow()][i % 3] for i, part in enumerate(parts)],
    "iterator": lambda parts, _: iter(parts),
    "records": lambda parts, _: pl.concat(parts).to_dicts(),
    "DuckDB": lambda parts, _: duckdb.from_arrow(pl.concat(parts).to_arrow()),
    "Dask": lambda parts, _: make_dask_frame(parts),
    "German Dask": lambda parts, _: make_dask_frame(list(map(format_as_german, parts))),
}


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 1000),
    cuts=st.sets(st.integers(1, 29), max_size=3),
    batch_rows=st.sampled_from([None, 1, 7, 25]),
    head_rows=st.sampled_from([3, 5000]),
    cv=st.sampled_from([None, 4]),
    se=st.sampled_from(["classical", "HC0"]),
)
def test_one_answer(tmp_path_factory, name, seed, cuts, batch_rows, head_rows, cv, se):
    table, ends = make_table(seed), [0, *sorted(2 * cut for cut in cuts), 60]
    data = CONTAINERS[name](
        [table[a:b] for a, b in zip(ends, ends[1:], strict=False)], tmp_path_factory.mktemp("parts")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leastwise.sources.schema_inference.HEAD_ROWS", head_rows)
        options = {"table": "t"} if name == "SQLite" else {}
        model = lw.fit(FORMULA, lw.source(data, batch_rows=batch_rows, **options), cv=cv, se=se)

    used = table.drop_nulls().with_columns(pl.col("day").to_physical())
    exact = Exact([(1, x, day, city == "Oslo", city == "São Paulo") for _, x, day, city in used.rows()], used["y"])
    assert list(model.coef.values()) == approximate(exact.coef) and model.stats.n == 58
    errors = exact.se if se == "classical" else exact.sandwich(exact.residuals)
    assert model.coefficients()["std_error"].to_list() == approximate(errors)
    if cv and "Dask" not in name:  # whose folds go by partition
        assert model.validation.rmse == approximate(lw.fit(FORMULA, table, cv=cv).validation.rmse)
    if cv:
        assert model.validation.n == 58


TABLE = make_table(0)
CLEAN = lw.fit(FORMULA, TABLE)


def test_a_source_keeps_nothing_from_one_job_to_the_next(tmp_path):
    source = lw.source(write_file(tmp_path, "y,a,b\n1,1 kg,5\n2,2 kg,3\n4,3 kg,4\n"))
    assert "kg" in " ".join(lw.fit("y ~ a", source).notes)
    assert lw.fit("y ~ b", source).notes == ()


def test_dask_has_one_plan_and_its_notes():
    parts = [
        pl.DataFrame({"y": [1.5, 2.25, 3], "x": ["1,500", "2,250", "3,000"]}),
        pl.DataFrame({"y": [4.5], "x": ["4,5"]}),
    ]
    model = lw.fit("y ~ x", make_dask_frame(parts))
    assert model.coef["x"] == approximate(1) and "Read 'x' with a decimal comma." in model.notes
    assert model.predict(make_dask_frame(parts)).compute()["prediction"].tolist() == approximate([1.5, 2.25, 3, 4.5])
    weights = [pl.DataFrame({"y": [1, 2, 4], "x": [f"{i} {unit}" for i in (3, 5, 9)]}) for unit in ("kg", "lb")]
    with pytest.raises(lw.DataError, match="mixes 'kg' and 'lb'"):
        lw.fit("y ~ x", make_dask_frame(weights))


def test_dask_reads_only_the_columns_in_use(tmp_path):
    TABLE.with_columns(unused=pl.col("y") * 3).write_parquet(path := tmp_path / "a.parquet", statistics=False)
    start = pq.ParquetFile(path).metadata.row_group(0).column(4).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 40 + content[start + 40 :])
    with pytest.raises(OSError):
        pq.read_table(path)
    assert_same_fit(lw.fit(FORMULA, dd.read_parquet(path)), CLEAN)


@pytest.mark.parametrize("options", [{"se": "HC3"}, {"cv": 3}, {"cluster": "city"}], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table[:-1],
        lambda table: table.with_columns(pl.col("y") * 2),
        lambda table: table.with_columns(pl.col("y").reverse()),
        lambda table: table.with_columns(pl.col("city").reverse()),
    ],
)
def test_a_file_that_changes_between_passes(tmp_path, monkeypatch, options, change):
    TABLE.write_csv(path := tmp_path / "a.csv")
    frames = DelimitedTable.iterate_frames

    def then_changed(table, reading):
        yield from frames(table, reading)
        if reading.parse_dtypes:  # a pass, and not a look at the first rows
            change(TABLE).write_csv(path)

    monkeypatch.setattr(DelimitedTable, "iterate_frames", then_changed)
    monkeypatch.setattr("leastwise.sources.engines.versions.FileVersion.__eq__", lambda *_: True)  # stale metadata
    with pytest.raises(lw.DataError, match="changed between two passes"):
        lw.fit(FORMULA, path, **options)


def test_rows_in_another_order_spoil_only_folds():
    shuffled = dd.from_map(lambda _: TABLE.sample(fraction=1, shuffle=True).to_pandas(), [0])
    assert_same_fit(lw.fit(FORMULA, shuffled, se="HC3"), lw.fit(FORMULA, TABLE, se="HC3"))
    with pytest.raises(lw.DataError, match="another order"):
        lw.fit(FORMULA, shuffled, cv=3)


def test_influence_needs_the_training_rows(tmp_path):
    for other in (make_table(1), TABLE[:40], TABLE.with_columns(pl.col("x") + 100)):
        with pytest.raises(lw.DataError, match="differs from the 58 rows"):
            CLEAN.influence(other, output=tmp_path / "out.csv")
    assert os.listdir(tmp_path) == []


def test_series_are_paired_by_their_index():
    frame = TABLE.to_pandas()
    x, y = frame["x"], frame["y"].sort_values()
    assert_same_fit(lw.fit("y ~ x", {"x": x, "y": y}), lw.fit("y ~ x", TABLE))
    for columns in ({"x": x.set_axis(x.index + 1), "y": y}, {"x": x, "y": y, "z": x.to_numpy()}):
        with pytest.raises(lw.DataError, match="index"):
            lw.fit("y ~ x", columns)
    with pytest.raises(ValueError, match="index"):
        lw.LinearRegression().fit(frame[["y"]], y)


def test_masked_values_are_missing():
    x = np.ma.masked_equal([1, 2, -5, 4], -5)
    for values in (x, x.astype(float), x.astype(object), list(x)):
        assert lw.fit("y ~ x", {"y": [2, 4, 0, 8], "x": values}).coef["x"] == approximate(2)
    with pytest.raises(ValueError, match="masked"):
        lw.LinearRegression().fit(x[:, None], [2, 4, 0, 8])


def test_what_pandas_declares(tmp_path):
    frame = TABLE.to_pandas().dropna().assign(code=lambda rows: pd.Categorical(rows.index % 2 * 10))
    expected = lw.fit("y ~ x + day + city + code", frame)
    assert "code[10]" in expected.coef
    frame.to_parquet(tmp_path / "a.parquet")
    feather.write_feather(frame, tmp_path / "a.feather")
    for data in (tmp_path / "a.parquet", tmp_path / "a.feather", pa.Table.from_pandas(frame)):
        assert_same_fit(lw.fit("y ~ .", data), expected)
    frame.set_index("day").to_parquet(tmp_path / "b.parquet")
    assert "day" not in lw.fit("y ~ .", tmp_path / "b.parquet").coef
    assert_same_fit(lw.fit(FORMULA, tmp_path / "b.parquet"), CLEAN)


@pytest.mark.parametrize("frequency", ["M", "Q", "Y", "W", "D"])
def test_periods_are_their_first_days(tmp_path, frequency):
    periods = pd.period_range("2021-03-05", periods=5, freq=frequency)
    frame = pd.DataFrame({"y": (periods.start_time - pd.Timestamp(0)).days, "x": periods})
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, tmp_path / "a.parquet", {"y": frame["y"], "x": list(periods)}):
        assert list(lw.fit("y ~ x", data).coef.values()) == approximate([0, 1], floor=1e-7)


def test_other_values_of_pandas():
    assert lw.fit("y ~ x", {"y": [2, 4, 0, 8], "x": [1, np.float32(2), pd.NA, 4]}).coef["x"] == approximate(2)
    waits = pd.Categorical(pd.to_timedelta([2, 1, 2, 1], unit="h"))
    assert list(lw.fit("y ~ x", {"y": [3, 1, 5, 1], "x": waits}).coef.values()) == approximate([1, 3])


def test_partition_columns(tmp_path):
    TABLE.to_pandas().to_parquet(directory := tmp_path / "run=1" / "sales", partition_cols=["city"])
    (directory / "_SUCCESS").touch()
    for data in (directory, str(directory / "*/*.parquet"), sorted(directory.glob("*/*"))):
        assert_same_fit(lw.fit("y ~ .", data), CLEAN)
    (directory / "_delta_log").mkdir()
    with pytest.raises(lw.DataError, match="Delta"):
        lw.source(directory)


def test_intervals_of_duckdb():
    query = "SELECT i + 0.5 AS y, to_days(i::INT) + INTERVAL 12 HOUR AS x, [i] AS unused FROM range(5) t(i)"
    for data in (duckdb.sql(query), duckdb.sql(query).to_arrow_table()):
        assert list(lw.fit("y ~ x", data).coef.values()) == approximate([0, 1], floor=1e-12)
    assert list(lw.fit(duckdb.sql(query), target="y").coef) == ["Intercept", "x"]


def test_an_empty_result(tmp_path):
    source = lw.source(store_in_sqlite([TABLE], tmp_path), query="SELECT * FROM t WHERE 0")
    assert len(CLEAN.predict(source)) == 0
    with pytest.raises(lw.DataError, match="no rows"):
        lw.fit(FORMULA, source)


def test_types_of_postgres(postgres):
    query = """
        SELECT i % 2 + i / 100.0 AS y, 100000000000000000000::NUMERIC + i % 2 AS id, ARRAY[gen_random_uuid()] AS tags,
            jsonb_build_object('a', i) AS extra,
            (CASE WHEN i < 8 THEN '2024-01-01' ELSE 'infinity' END)::DATE + i AS due
        FROM generate_series(1, 8) AS i"""
    source = lw.source(postgres, query=query)
    assert lw.fit("y ~ C(id)", source).coef["C(id)[100000000000000000001]"] == approximate(0.99)
    with pytest.raises(lw.DataError, match="'due' has inf at data row 8"):
        lw.fit("y ~ due", source)
    packed = pl.DataFrame({"y": [19357, 19366, 19450], "date": [20221231, 20230109, 20230403]})
    engine = sqlalchemy.create_engine(postgres, poolclass=sqlalchemy.NullPool)
    packed.to_pandas().to_sql("packed", engine, index=False, if_exists="replace")
    scored = pd.read_sql(lw.fit("y ~ date", packed).to_sql("packed"), engine)
    assert scored["prediction"].tolist() == approximate(packed["y"].to_list())


def test_statistical_files_need_no_pandas(tmp_path):
    pyreadstat.write_dta(TABLE, path := tmp_path / "a.dta")
    program = "import sys; sys.modules['pandas'] = None; import leastwise.cli as cli; cli.main()"
    completed = subprocess.run([sys.executable, "-c", program, "fit", path, FORMULA, "--json"], capture_output=True)
    assert json.loads(completed.stdout)["stats"]["r2"] == approximate(CLEAN.stats.r2)


def test_a_full_disk_is_not_blamed_on_the_input():
    program = "import resource, leastwise.cli as cli; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); cli.main()"
    command = [sys.executable, "-B", "-c", program, "fit", "-", FORMULA]
    completed = subprocess.run(command, input=TABLE.write_csv(), capture_output=True, encoding="utf-8")
    assert "TMPDIR" in completed.stderr and "Traceback" not in completed.stderr


def test_no_output_replaces_standard_input_or_a_database(tmp_path):
    TABLE.write_csv(path := tmp_path / "a.csv")
    with path.open() as file:
        assert "overwrite an input" in run_cli("fit", "-", FORMULA, "--save", path, stdin=file).stderr
    assert path.read_text() == TABLE.write_csv()
    url = store_in_sqlite([TABLE], tmp_path)
    assert "overwrite an input" in run_cli("fit", url, FORMULA, "--table", "t", "--save", tmp_path / "a.db").stderr


def test_hanging_up_leaves_no_draft(tmp_path):
    CLEAN.save(tmp_path / "model.json")
    pl.concat([TABLE] * 5000).write_csv(tmp_path / "new.csv")
    command = [sys.executable, "-m", "leastwise", "predict", "model.json", *["new.csv"] * 100, "-o", "out.csv"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.glob("*/out.csv")):
            time.sleep(0.02)
        process.send_signal(signal.SIGHUP)
    assert process.returncode and sorted(os.listdir(tmp_path)) == ["model.json", "new.csv"]


LINE = lw.fit("y ~ x", {"y": [1, 2, 3], "x": [1, 2, 3]})


def test_cells_pass_through_as_they_were(tmp_path):
    rows = ["\ufeff,x,a,a", '1,1,"two\r\nlines", padded ', '2,2,"said, ""so""", 007', '3,,"",NA']
    LINE.predict(write_file(tmp_path, "\r\n".join(rows)), output=tmp_path / "out.csv")
    added = [",prediction,note", ",1.0,", ",2.0,", ",,Column 'x' is missing."]
    assert (tmp_path / "out.csv").read_bytes().decode() == "".join(
        f"{a}{b}\n" for a, b in zip(rows, added, strict=True)
    )


def test_typed_cells_pass_through_as_they_were(tmp_path):
    LINE.predict(
        write_workbook(tmp_path / "a.xlsx", [["x", "mixed"], [1, 1.234], [2, "text"]]), output=tmp_path / "out.csv"
    )
    assert pl.read_csv(tmp_path / "out.csv")["mixed"].to_list() == ["1.234", "text"]
    moments = pd.date_range("2024-01-01", periods=2, tz="Europe/Oslo")
    frame = pd.DataFrame({"x": [1, 2], "at": moments, "id": [Decimal(10**20 + 1), Decimal("0.10")]})
    LINE.predict(frame, output=tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")[["x", "at", "id"]].astype(str).values.tolist() == [
        ["1", "2024-01-01 00:00:00+01:00", "100000000000000000001.00"],
        ["2", "2024-01-02 00:00:00+01:00", "0.10"],
    ]


def test_predict_counts_the_rows_without_an_answer(tmp_path):
    LINE.save(tmp_path / "model.json")
    write_file(tmp_path, "x,z\n1,a\n,b\n3,c\n")
    said = run_cli("predict", "model.json", "table.csv", "-o", "out.csv", cwd=tmp_path).stderr
    assert "Wrote 3 rows" in said and "1 of 3 rows got no prediction" in said


def test_printed_predictions_wait_for_the_whole_plan(tmp_path):
    LINE.save(tmp_path / "model.json")
    write_file(tmp_path, "x,z\n" + "1.250,a\n" * 7000 + "1.250.000,b\n")
    printed = pl.read_csv(
        run_cli("predict", "model.json", "table.csv", cwd=tmp_path).stdout.encode(), infer_schema=False
    )
    assert set(printed["prediction"]) == {"1250.0", "1250000.0"} and len(printed) == 7001


def test_paths_from_a_generator(tmp_path):
    for i in range(3):
        pl.DataFrame({"x": [i, i + 3], "y": [2 * i, 2 * i + 6]}).write_csv(tmp_path / f"{i}.csv")
    model = lw.fit("y ~ x", tmp_path.glob("*.csv"))
    assert model.stats.n == 6 and model.coef["x"] == approximate(2)
