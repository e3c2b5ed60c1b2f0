"""What Arrow, pandas, NumPy, Dask, Spark and the statistical packages hand over, as their documentation allows."""

import ctypes
import datetime as dt
import json
import subprocess
import sys
import warnings
from decimal import Decimal
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pyreadstat
import pytest
from pyarrow import feather
from support import approximate, run_cli

import leastwise as lw

X = np.arange(48.0)
Y = 2 * X + np.sin(X)
SLOPE = np.polyfit(X, Y, 1)[0]
CODES = np.arange(48) * 5 % 3
INSTANTS = [dt.datetime(2024, 3, 9, 0, 45, tzinfo=dt.UTC) + dt.timedelta(hours=5 * index) for index in range(48)]


def write_parquet(table, directory):
    pq.write_table(table, path := directory / "table.parquet", row_group_size=20)
    return path


def write_ipc(table, directory, open_writer=pa.ipc.new_file):
    with open_writer(path := directory / "table 100%20.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=20)
    return path


CONTAINERS = {
    "table": lambda table, _: table,
    "stream": lambda table, _: table.to_reader(20),
    "columns": lambda table, _: dict(zip(table.column_names, table.columns, strict=True)),
    "pandas": lambda table, _: table.to_pandas(types_mapper=pd.ArrowDtype),
    "parquet": write_parquet,
    "ipc_file": write_ipc,
    "ipc_stream": lambda table, directory: write_ipc(table, directory, pa.ipc.new_stream),
}


@pytest.fixture(params=CONTAINERS)
def build_input(request, tmp_path):
    return lambda **columns: CONTAINERS[request.param](pa.table(columns), tmp_path)


def compute_level_contrasts(term, levels, values):
    """Return the coefficients of Y on one category, whose reference is the first of `levels`."""
    means = [Y[np.asarray(values) == level].mean() for level in levels]
    return {"Intercept": means[0]} | {f"{term}[{levels[i]}]": means[i] - means[0] for i in range(1, len(levels))}


def assert_coefficients(model, expected):
    assert list(model.coef) == list(expected) and model.coef == approximate(expected, floor=1e-9)


def test_integer_dictionary_is_a_category(build_input):
    values = np.array([10, 2, 30])[CODES]
    model = lw.fit("y ~ g", build_input(g=pa.array(values).dictionary_encode(), y=Y))
    assert_coefficients(model, compute_level_contrasts("g", [2, 10, 30], values))


@pytest.mark.parametrize("is_ordered", [True, False])
def test_only_an_ordered_dictionary_sets_the_order_of_levels(build_input, is_ordered):
    levels = ["low", "medium", "high"]
    dose = pa.DictionaryArray.from_arrays(2 - CODES, [*levels, "unused"], ordered=is_ordered)
    expected = compute_level_contrasts("dose", levels if is_ordered else sorted(levels), dose.to_pylist())
    assert_coefficients(lw.fit("y ~ dose", build_input(dose=dose, y=Y)), expected)


def test_chunks_may_have_different_dictionaries():
    names = [f"level{index}" for index in range(200)]
    indices = pa.array([99, None, 0, 0] * 6, pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(indices, names[start : start + 100]) for start in (0, 100)]
    table = pa.table({"g": pa.chunked_array(chunks), "y": Y})
    expected = compute_level_contrasts("g", ["level0", "level100", "level199", "level99"], table["g"].to_pylist())
    assert_coefficients(lw.fit("y ~ g", table), expected)


@pytest.mark.parametrize("time_zone", [None, "Europe/Oslo"])
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_datetime_levels_do_not_depend_on_the_unit(unit, time_zone):
    levels = ["2024-01-01", "2024-01-01 06:30:00", "2024-01-02"]
    values = pd.to_datetime(levels, format="ISO8601", utc=True).tz_convert(time_zone).as_unit(unit)[CODES]
    model = lw.fit("y ~ g", pd.DataFrame({"g": pd.Categorical(values), "y": Y}))
    assert_coefficients(model, compute_level_contrasts("g", levels, np.array(levels)[CODES]))
    assert model.evaluate({"g": values, "y": Y}).rmse == approximate(np.sqrt(np.mean(np.square(Y - Y.mean()))), 0.01)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA], ids=str)
def test_numpy_string_dtype(missing):
    values = np.array(["a", "b", missing], np.dtypes.StringDType(na_object=missing))[CODES]
    expected = compute_level_contrasts("g", ["a", "b"], np.array(["a", "b", ""])[CODES])
    assert_coefficients(lw.fit("y ~ g", {"g": values, "y": Y}), expected)


def test_a_source_ignores_edits_of_pandas_frames_and_numpy_arrays():
    frame = pd.DataFrame({"x": X, "nullable": pd.array(X, "Float64"), "y": Y})
    arrays = {"x": X.copy(), "nullable": pd.Series(X), "y": Y.copy()}
    sources = [lw.source(frame), lw.source([frame]), lw.source(arrays)]
    frame.iloc[0, :] = 1e6
    for values in arrays.values():
        values[0] = 1e6
    for source in sources:
        assert [lw.fit(f"y ~ {name}", source).coef[name] for name in ("x", "nullable")] == approximate([SLOPE, SLOPE])


def test_a_source_ignores_in_place_edits_of_a_polars_frame():
    frame = pl.DataFrame({"x": X.copy(), "y": Y.copy()})
    source = lw.source(frame)
    frame[0, "y"] = 1e6
    frame.extend(frame).drop_in_place("x")
    assert lw.fit("y ~ x", source).coef["x"] == approximate(SLOPE)


DAYS = pd.date_range("2024-01-01", periods=48, name="day")
LAG_SLOPE = np.polyfit(X[:-1], Y[1:], 1)[0]
PANDAS_CONTAINERS = {
    "pandas": lambda frame, _: frame,
    "dask": lambda frame, _: dd.from_map(lambda start: frame.iloc[start : start + 24], [0, 24]),
    **{
        name: lambda frame, directory, name=name: CONTAINERS[name](pa.Table.from_pandas(frame), directory)
        for name in ("table", "parquet", "ipc_file", "ipc_stream")
    },
}


@pytest.mark.parametrize("container", PANDAS_CONTAINERS)
@pytest.mark.parametrize(
    "index",
    [
        DAYS[::-1],
        pd.period_range("2020-01", periods=48, freq="M", name="day")[::-1],
        pd.RangeIndex(2047, 1999, -1, name="day"),
        pd.MultiIndex.from_arrays([["a"] * 48, DAYS[::-1]], names=["unit", "day"]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_an_index_is_used_only_when_named(tmp_path, container, index):
    data = PANDAS_CONTAINERS[container](pd.DataFrame({"x": X[::-1], "y": Y[::-1]}, index), tmp_path)
    assert lw.fit("y ~ lag(x)", data, time="day").coef["lag(x)"] == approximate(LAG_SLOPE)
    assert list(lw.fit("y ~ .", data).coef) == ["Intercept", "x"]
    assert "day" not in lw.fit(data, target="y").formula


def test_a_range_index_beside_a_column_that_needs_pyarrow(tmp_path):
    frame = pd.DataFrame({"g": pd.Categorical(CODES.astype(str), ordered=True), "y": Y})
    table = pa.Table.from_pandas(frame.set_axis(pd.RangeIndex(0, 96, 2, name="step")))
    source = lw.source(write_parquet(table, tmp_path), batch_rows=7)
    assert lw.fit("y ~ step", source).coef["step"] == approximate(SLOPE / 2)
    with pytest.raises(lw.DataError, match="no column 'step'"):
        lw.fit("y ~ step", table[5:])


def test_an_unnamed_index_and_one_named_like_a_column():
    frame = pd.DataFrame({"x": X, "y": Y}, DAYS.rename(None)).iloc[::-1]
    assert lw.fit("y ~ lag(x)", frame, time="index").coef["lag(x)"] == approximate(LAG_SLOPE)
    assert lw.fit("y ~ .", frame.rename_axis("x")).coef["x"] == approximate(SLOPE)


def test_an_index_adds_no_column_to_a_frame_of_predictions():
    frame = pd.DataFrame({"y": Y}, pd.Index(X, name="x"))
    model = lw.fit("y ~ x", frame)
    assert model.predict(frame).columns == ["prediction", "note"]
    scored = model.predict(dd.from_pandas(frame, npartitions=2)).compute()
    assert list(scored) == ["y", "prediction", "note"] and scored.index.equals(frame.index)
    assert scored["prediction"].tolist() == approximate(np.polyval(np.polyfit(X, Y, 1), X).tolist())


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_an_index_adds_no_column_to_a_file_of_predictions(tmp_path, suffix):
    frame = pd.DataFrame({"y": Y}, pd.Index(X, name="x"))
    assert list(lw.fit("y ~ .", iter([frame.assign(z=CODES)] * 2)).coef) == ["Intercept", "z"]
    lw.fit("y ~ x", frame).predict(iter([frame[:9], frame[9:]]), output=(path := tmp_path / f"scored.{suffix}"))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from pandas' call of calamine
        scored = pd.read_excel(path, engine="calamine") if suffix == "xlsx" else getattr(pd, f"read_{suffix}")(path)
    assert list(scored) == ["y", "prediction", "note"]
    assert scored["prediction"].tolist() == approximate(np.polyval(np.polyfit(X, Y, 1), X).tolist())


def test_ordered_dictionaries_that_differ_are_written_to_one_file(tmp_path):
    parts = [pa.table({"x": [1.0], "g": pa.DictionaryArray.from_arrays([0], [level], ordered=True)}) for level in "ab"]
    lw.fit("y ~ x", {"x": X, "y": Y}).predict(parts, output=tmp_path / "scored.parquet")
    assert pl.read_parquet(tmp_path / "scored.parquet")["g"].to_list() == ["a", "b"]


TIME_ZONES = {
    "+05:30": dt.timezone(dt.timedelta(hours=5, minutes=30)),
    "-0330": dt.timezone(-dt.timedelta(hours=3, minutes=30)),
    "GMT+8": dt.timezone(dt.timedelta(hours=8)),
    "PST": ZoneInfo("America/Los_Angeles"),  # its clocks change within INSTANTS
    "Z": dt.UTC,
}


def assert_local_hours(data, time_zone):
    hours = [instant.astimezone(TIME_ZONES[time_zone]).hour for instant in INSTANTS]
    assert_coefficients(
        model := lw.fit("y ~ hour(at)", data), compute_level_contrasts("hour(at)", sorted({*hours}), hours)
    )
    return model


@pytest.mark.parametrize("time_zone", TIME_ZONES)
def test_time_zones_keep_the_instant_and_the_local_clock(build_input, time_zone):
    at = pa.array(INSTANTS, pa.timestamp("ms", "UTC")).cast(pa.timestamp("ms", time_zone))
    assert_local_hours(build_input(at=at, y=Y), time_zone)
    days = [instant.timestamp() / 86400 for instant in INSTANTS]
    assert_coefficients(lw.fit("y ~ at", build_input(at=at, y=days)), {"Intercept": 0, "at": 1})


def test_a_fixed_offset_is_not_replaced_by_a_zone_that_differs():
    wartime = pd.date_range("1943-01-01", periods=48, freq="5h", tz="+05:30")  # India was then at +06:30
    summer = pd.date_range("2024-07-01", periods=48, freq="5h", tz=dt.timezone(dt.timedelta(hours=-8), "PST"))
    for at in (wartime, summer):
        frame = pd.DataFrame({"at": at, "y": Y})
        for data in (frame, pa.Table.from_pandas(frame)):
            assert_coefficients(lw.fit("y ~ hour(at)", data), compute_level_contrasts("hour(at)", range(24), at.hour))


READABLE_COLUMNS = {
    "decimal256": pa.array(map(Decimal, X), pa.decimal256(20, 3)),
    "wide_decimal256": pa.array(map(Decimal, X), pa.decimal256(76, 38)),
    "run_end_encoded": pc.run_end_encode(X),
    "interval": pa.array([(0, int(days), 0) for days in X], pa.month_day_nano_interval()),
}
OPAQUE_COLUMNS = {
    "union": pa.UnionArray.from_sparse(pa.array([0] * 48, pa.int8()), [pa.array(X)]),
    "list_view": pa.array([[1]] * 48, pa.list_view(pa.int8())),
    "nested_time_zone": pa.array([[0]] * 48, pa.list_(pa.timestamp("us", "+05:30"))),
    "nested_decimal256": pa.array([[Decimal(1)]] * 48, pa.list_(pa.decimal256(50, 2))),
    "unknown_time_zone": pa.array(range(48), pa.timestamp("us", "Mars/Olympus")),
}


@pytest.mark.parametrize(
    ("container", "dtype"),
    [
        (container, dtype)
        for container in CONTAINERS
        for dtype in READABLE_COLUMNS | OPAQUE_COLUMNS
        if container != "parquet" or dtype not in ("run_end_encoded", "interval", "union")  # PyArrow writes none
    ],
)
def test_an_unusual_column_is_read_or_refused_by_name(tmp_path, capfd, container, dtype):
    table = pa.table({"other": (READABLE_COLUMNS | OPAQUE_COLUMNS)[dtype], "x": X, "y": Y})
    source = lw.source(CONTAINERS[container](table, tmp_path))
    assert lw.fit("y ~ x", source).coef["x"] == approximate(SLOPE)
    if dtype in READABLE_COLUMNS:
        assert lw.fit("y ~ other", source).coef["other"] == approximate(SLOPE)
    else:
        assert list(lw.fit(source, target="y").coef) == ["Intercept", "x"]
        with pytest.raises(lw.DataError, match="Column 'other' holds"):
            lw.fit("y ~ other", source)
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize("container", ["table", "stream", "ipc_file"])
@pytest.mark.parametrize(
    ("format_string", "stored", "days"),
    [
        (b"tiM", (X - 9).astype(np.int32), 30 * (X - 9)),
        (
            b"tiD",
            np.c_[X - 9, 43_200_000 * CODES - 43_200_000].astype(np.int32).view(np.int64).ravel(),
            X - 9.5 + CODES / 2,
        ),
    ],
    ids=["year_month", "day_time"],
)
def test_intervals_that_pyarrow_has_no_class_for(tmp_path, container, format_string, stored, days):
    c_schema, c_array = (ctypes.c_char_p * 9)(), (ctypes.c_void_p * 10)()  # the structs of Arrow's C data interface
    pa.int32()._export_to_c(ctypes.addressof(c_schema))
    c_schema[0] = format_string
    schema = pa.schema({"x": pa.DataType._import_from_c(ctypes.addressof(c_schema)), "y": pa.float64()})
    pa.record_batch({"x": stored, "y": days})._export_to_c(ctypes.addressof(c_array))
    table = pa.Table.from_batches([pa.RecordBatch._import_from_c(ctypes.addressof(c_array), schema)])
    assert_coefficients(lw.fit("y ~ x", CONTAINERS[container](table, tmp_path)), {"Intercept": 0, "x": 1})


@pytest.mark.parametrize("integer_type", [pl.Int64, pl.Int128])
def test_an_ipc_file_keeps_the_types_of_polars(tmp_path, integer_type):
    levels = ["low", "medium", "high"]
    dose = pl.Series(np.array(levels)[CODES], dtype=pl.Enum(levels))
    frame = pl.DataFrame({"dose": dose, "g": dose.cast(pl.Categorical), "x": pl.Series(X).cast(integer_type), "y": Y})
    frame.write_ipc(path := tmp_path / "table.arrow")
    assert_coefficients(lw.fit("y ~ dose", path), compute_level_contrasts("dose", levels, dose))
    assert_coefficients(lw.fit("y ~ g", path), compute_level_contrasts("g", sorted(levels), dose))
    assert lw.fit("y ~ x", path).coef["x"] == approximate(SLOPE)


def test_extension_types_of_pandas_are_read_where_pandas_is_not_imported(tmp_path):
    months = pd.period_range("2020-01", periods=48, freq="M")
    frame = pd.DataFrame({"month": months, "unused": pd.cut(X, 3), "y": (months.start_time - pd.Timestamp(0)).days})
    feather.write_feather(frame, path := tmp_path / "table.arrow")
    assert lw.fit("y ~ month", path).coef["month"] == approximate(1)
    assert json.loads(run_cli("fit", path, "y ~ month", "--json").stdout)["coefficients"][1]["estimate"] == approximate(
        1
    )


@pytest.mark.parametrize("unused", ["i::VARIANT", "union_value(a := i)", "i"])
def test_duckdb_relations_and_their_parquet_files(tmp_path, unused):
    query = f"SELECT {unused} AS unused, to_months(i::INT) + INTERVAL 36 HOUR AS x, 30 * i AS y FROM range(9) t(i)"
    duckdb.sql(query).write_parquet(path := str(tmp_path / "table.parquet"))
    for data in (duckdb.sql(query), path):
        assert_coefficients(lw.fit("y ~ x", data), {"Intercept": -1.5, "x": 1})


def write_feather_v1(directory):
    dose = pd.Categorical.from_codes(CODES, ["low", "medium", "high"], ordered=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        feather.write_feather(pd.DataFrame({"dose": dose, "y": Y}), path := directory / "v1.feather", version=1)
    return path, compute_level_contrasts("dose", list(dose.categories), dose)


def test_feather_version_1(tmp_path):
    path, expected = write_feather_v1(tmp_path)
    assert_coefficients(lw.fit("y ~ dose", path), expected)


@pytest.mark.parametrize("container", ["parquet", "ipc_file", "ipc_stream"])
def test_a_truncated_file_is_a_data_error(tmp_path, container):
    path = CONTAINERS[container](pa.table({"x": X, "y": Y}), tmp_path)
    content = path.read_bytes()
    for size in (3, 8, 40, len(content) // 2):
        path.write_bytes(content[:size])
        with pytest.raises(lw.DataError, match="Cannot read"):
            lw.fit("y ~ x", path)


@pytest.mark.parametrize("file_type", ["arrow", "pyarrow", "large_batch", "jsonl"])
def test_truncating_a_file_during_a_fit_does_not_kill_the_process(tmp_path, file_type):
    x = np.arange(800_000.0)
    frame = pl.DataFrame({"x": x, "y": 2 * x + np.sin(x)})
    path = tmp_path / ("table.jsonl" if file_type == "jsonl" else "table.arrow")
    if file_type == "jsonl":
        frame.write_ndjson(path)
    else:
        table = frame.to_arrow()
        table = table.append_column("unused", pc.run_end_encode(0 * x)) if file_type == "pyarrow" else table
        feather.write_feather(table, path, compression="uncompressed", chunksize=2000)
    program = """if True:
        import os, sys
        import leastwise as lw
        from leastwise.sources import threads
        from leastwise.sources.formats import columnar
        if sys.argv[2] == "large_batch":
            columnar._MAX_UNMAPPED_BATCH_BYTES = 0
        threads.progress_callback.set(lambda *_: os.truncate(sys.argv[1], 100))
        try:
            print(lw.fit("y ~ x", lw.source(sys.argv[1], batch_rows=4000), se="HC3").stats.n)
        except lw.DataError:
            print("DataError")
    """
    process = subprocess.run([sys.executable, "-c", program, path, file_type], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    # A private copy still has every row.
    assert process.stdout.strip() in (("DataError", "800000") if file_type == "large_batch" else ("DataError",))


def test_json_lines_take_their_types_from_every_chunk(tmp_path):
    padding = "a" * (1 << 20)
    records = [{"x": int(x), "y": y, "padding": padding} for x, y in zip(X[:20], Y, strict=False)]
    records += [{"x": x + 0.5, "y": y, "late": 1} for x, y in zip(X[20:], Y[20:], strict=True)]
    (path := tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert lw.fit("y ~ x", path).coef["x"] == approximate(np.polyfit(X + 0.5 * (X >= 20), Y, 1)[0])
    assert lw.fit("y ~ 0 + late", path).coef["late"] == approximate(Y[20:].mean())


def read_stored_value(path, write, display_format, count):
    """Return what leastwise makes of a number stored with a display format, beside a missing one."""
    write(pl.DataFrame({"x": [1.0, 2.0], "at": [float(count), None]}), path, variable_format={"at": display_format})
    lw.fit("y ~ x", {"x": X, "y": Y}).predict(path, output=(output := path.with_suffix(".parquet")))
    value, missing = pl.read_parquet(output)["at"]
    assert missing is None
    return value


@pytest.mark.parametrize(
    ("display_format", "count", "expected"),
    [  # counts from 1 January 1960
        ("%td", 18282, dt.date(2010, 1, 20)),
        ("%tdnn/dd/CCYY", -1, dt.date(1959, 12, 31)),
        ("%dD_m_Y", 18282, dt.date(2010, 1, 20)),
        ("%tw", 2601, dt.date(2010, 1, 8)),
        ("%tw", -1, dt.date(1959, 12, 24)),
        ("%tm", 600, dt.date(2010, 1, 1)),
        ("%-tmCCYY-NN", -1, dt.date(1959, 12, 1)),
        ("%tq", 201, dt.date(2010, 4, 1)),
        ("%th", 101, dt.date(2010, 7, 1)),
        ("%ty", 2010, dt.date(2010, 1, 1)),
        ("%tcCCYY.NN.DD_HH:MM", 1_579_598_122_120, dt.datetime(2010, 1, 20, 9, 15, 22, 120_000)),
        ("%tcHH:MM", 3_660_000, dt.time(1, 1)),
        ("%tg", 600, 600),
        ("%9.0g", 600, 600),
    ],
)
def test_stata_date_formats(tmp_path, display_format, count, expected):
    assert read_stored_value(tmp_path / "table.dta", pyreadstat.write_dta, display_format, count) == expected


DAY = dt.date(2010, 1, 20)
SAS_DAYS, SPSS_SECONDS = (DAY - dt.date(1960, 1, 1)).days, (DAY - dt.date(1582, 10, 14)).total_seconds()


@pytest.mark.parametrize(
    ("display_formats", "count", "expected"),
    [
        ("DATE9. MONYY7. YYQ6. YYQRS8. YYMMDDN8. YYMMDD10. YYMMN6. E8601DA10. WORDDATE18. YEAR4.", SAS_DAYS, DAY),
        (
            "DATETIME22.3 E8601DT19. E8601DZ25. DTDATE9. NLDATM30.",
            SAS_DAYS * 86400 + 60,
            dt.datetime(2010, 1, 20, 0, 1),
        ),
        ("TOD8. E8601TM8.", 3660, dt.time(1, 1)),
        ("TIME8. HHMM5. MMSS5.", 90_000, dt.timedelta(hours=25)),
        ("BEST12. DOLLAR8.2 E10. D8.", 600, 600),
    ],
)
def test_sas_date_formats(tmp_path, display_formats, count, expected):
    for display_format in display_formats.split():
        assert read_stored_value(tmp_path / "table.xpt", pyreadstat.write_xport, display_format, count) == expected


@pytest.mark.parametrize(
    ("display_formats", "count", "expected"),
    [
        ("DATE11 ADATE10 QYR8 MOYR8 WKYR10", SPSS_SECONDS, DAY),
        ("DATETIME20 YMDHMS19", SPSS_SECONDS + 60, dt.datetime(2010, 1, 20, 0, 1)),
        ("TIME8 DTIME11", 90_000, dt.timedelta(hours=25)),
        ("MONTH9 WKDAY9 F8.2", 3, 3),
    ],
)
def test_spss_date_formats(tmp_path, display_formats, count, expected):
    for display_format in display_formats.split():
        assert read_stored_value(tmp_path / "table.sav", pyreadstat.write_sav, display_format, count) == expected


@pytest.mark.parametrize("display_format", ["%tw", "%tm", "%tq", "%th", "%ty"])
def test_stata_periods_can_be_the_time(tmp_path, display_format):
    x = np.random.default_rng(0).normal(size=320)
    frame = pl.DataFrame({"at": 1700.0 + np.arange(320), "x": x, "y": np.roll(x, 1) + x}).reverse()
    pyreadstat.write_dta(frame, path := tmp_path / "table.dta", variable_format={"at": display_format})
    model = lw.fit("y ~ lag(x)", path, time="at")
    assert model.stats.n == 319 and model.coef["lag(x)"] == approximate(np.polyfit(x[:-1], x[:-1] + x[1:], 1)[0])


def test_stata_weeks_in_forecasts_and_sql():
    weeks = [dt.date(2008 + index // 52, 1, 1) + dt.timedelta(weeks=index % 52) for index in range(313)]
    y = np.random.default_rng(0).normal(size=311)
    frame = pl.DataFrame({"at": weeks[:311], "y": y})
    model = lw.fit("y ~ lag(y)", frame, time="at")
    assert model.forecast(frame, 2)["at"].to_list() == weeks[311:]
    with duckdb.connect() as connection:
        scored = connection.register("frame", frame).sql(model.to_sql("frame", dialect="duckdb")).pl().sort("at")
    assert scored["prediction"][1:].to_list() == approximate(np.polyval(np.polyfit(y[:-1], y[1:], 1), y[:-1]).tolist())


@pytest.mark.parametrize("time_zone", ["+05:30", "PST"])
def test_spark_session_time_zone(spark, time_zone):
    frame = spark.createDataFrame(list(zip(INSTANTS, Y.tolist(), strict=True)), "at timestamp, y double")
    original = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", time_zone)
    try:
        model = assert_local_hours(frame, time_zone)
        scored = model.predict(frame).selectExpr("unix_seconds(at)", "hour(at)", "prediction").collect()
    finally:
        spark.conf.set("spark.sql.session.timeZone", original)
    seconds, hours, predictions = map(np.array, zip(*sorted(scored), strict=True))
    assert seconds.tolist() == [instant.timestamp() for instant in INSTANTS]
    assert predictions.tolist() == approximate([Y[hours == hour].mean() for hour in hours])


def test_spark_interval_and_variant_columns(spark):
    expressions = {
        "months": "make_ym_interval(0, int(x) - 20)",
        "interval": "make_interval(0, -14, 0, int(x), 1, 2, 3.5)",
        "nested": "named_struct('interval', array(make_ym_interval(1, int(x))))",
        "variant": "parse_json(string(x))",
    }
    frame = spark.createDataFrame(pa.table({"x": X, "y": Y})).selectExpr(
        *(f"{expression} AS `{name}`" for name, expression in expressions.items()),
        *("make_dt_interval(int(x)) AS days", "x", "y"),
    )
    model = lw.fit("y ~ days", frame)
    assert model.coef["days"] == approximate(SLOPE)
    scored = model.predict(frame)
    assert scored.dtypes[: len(frame.columns)] == frame.dtypes
    as_text = [f"string(`{name}`)" for name in frame.columns]
    assert sorted(scored.selectExpr(as_text).collect()) == sorted(frame.selectExpr(as_text).collect())
    for name in ("months", "variant"):
        with pytest.raises(lw.DataError, match=f"Column '{name}' holds"):
            lw.fit(f"y ~ {name}", frame)
