"""A source reads its files as they are now, lists them all, and leaves nothing behind when its job ends."""

import gc
import gzip
import importlib.util
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyreadstat
import pytest
from distributed import Client, LocalCluster
from support import approximate, run_cli, skip_unless
from threadpoolctl import threadpool_info, threadpool_limits

import leastwise as lw
from leastwise.sources import opening
from leastwise.sources.formats import spool
from leastwise.sources.threads import progress_callback

FORMULA = "y ~ a + b"


def make_table(seed=0, row_count=120):
    a, b, noise = np.random.default_rng(seed).normal(size=(3, row_count)).round(3)
    return pl.DataFrame({"y": (1 + 2 * a - 3 * b + noise).round(3), "a": a, "b": b})


TABLE = make_table()
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "csv.gz": lambda table, path: path.write_bytes(gzip.compress(table.write_csv().encode())),
    "parquet": pl.DataFrame.write_parquet,
    "arrow": pl.DataFrame.write_ipc,
    "jsonl": pl.DataFrame.write_ndjson,
    "json": pl.DataFrame.write_json,
    "xlsx": pl.DataFrame.write_excel,
    "dta": pyreadstat.write_dta,
}


def assert_least_squares(model, table, columns=("a", "b")):
    matrix = np.column_stack([np.ones(len(table)), table.select(columns).to_numpy()])
    assert model.stats.n == len(table)
    assert list(model.coef.values()) == approximate(np.linalg.lstsq(matrix, table["y"].to_numpy())[0].tolist())


def write_parts(directory, extension, table=TABLE):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"part-{index}.{extension}" for index in range(3)]
    for part, path in zip(table.iter_slices(40), paths, strict=True):
        WRITERS[extension](part, path)
    return paths


@pytest.fixture
def on_batch():
    """Set a function that a job calls after each batch."""
    default = progress_callback.get()
    yield lambda callback: progress_callback.set(lambda completed, total: callback())
    progress_callback.set(default)


@pytest.fixture
def temp_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    return directory


@pytest.fixture(scope="module")
def spark():
    skip_unless(shutil.which("java") and importlib.util.find_spec("pyspark"), "Java and the spark extra")
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.session.timeZone": "Asia/Tokyo",
    }
    session = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.mark.parametrize("extension", WRITERS)
def test_each_use_reads_the_current_file(tmp_path, extension):
    WRITERS[extension](TABLE, path := tmp_path / f"data.{extension}")
    source = lw.source(path)
    for table in (TABLE.select("b", "y", "a"), make_table(1, 150).select("a", "b", "y")):
        WRITERS[extension](table, path)
        assert_least_squares(lw.fit(FORMULA, source), table)
    path.unlink()
    with pytest.raises(lw.DataError, match="no file"):
        lw.fit(FORMULA, source)


def test_only_changed_files_are_opened_again(tmp_path, monkeypatch):
    paths = write_parts(tmp_path, "csv")
    monkeypatch.setattr("time.time_ns", lambda: 2**63)  # the files are old
    source = lw.source(tmp_path)
    opened_paths, open_file = [], opening._open_file_table
    monkeypatch.setattr(opening, "_open_file_table", lambda *given: opened_paths.append(given[0]) or open_file(*given))
    TABLE[:30].select("b", "a", "y").write_csv(paths[0])
    TABLE[30:40].write_csv(added_path := tmp_path / "part-3.csv")
    assert_least_squares(lw.fit(FORMULA, source), TABLE)
    assert opened_paths == [paths[0], added_path]


@pytest.mark.parametrize("extension", WRITERS)
def test_file_replaced_during_a_single_pass_is_refused(tmp_path, on_batch, extension):
    paths = write_parts(tmp_path / "data", extension)
    model = lw.fit(FORMULA, TABLE)

    def replace_last_file():
        WRITERS[extension](TABLE[80:].select("y", "b", "a"), draft := tmp_path / f"draft.{extension}")
        draft.replace(paths[-1])

    on_batch(replace_last_file)
    with pytest.raises(lw.DataError, match=f"part-2.{extension} changed while"):
        lw.fit(FORMULA, paths)
    with pytest.raises(lw.DataError, match="changed while"):
        model.predict(paths, output=tmp_path / "out.csv")
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize("open_data", [list, pl.scan_csv, dd.read_csv])
def test_file_deleted_during_a_job_is_refused(tmp_path, open_data):
    paths = write_parts(tmp_path, "csv")

    def delete_and_inspect(reader):
        paths[0].unlink()
        return reader.infer_types(["a"])

    with pytest.raises(lw.DataError, match="part-0.csv changed while"):
        lw.source(open_data(paths)).read(delete_and_inspect)


def test_lazy_source_may_change_between_uses(tmp_path):
    TABLE.write_csv(path := tmp_path / "data.csv")
    source = lw.source(pl.scan_csv(path))
    (table := make_table(1)).write_csv(path)
    assert_least_squares(lw.fit(FORMULA, source), table)


def query_duckdb_view(directory):
    connection = duckdb.connect()
    connection.sql(f"CREATE VIEW parts AS FROM '{directory}/*.parquet'; CREATE VIEW sales AS FROM parts")
    return connection.sql("FROM sales")


LAZY_READERS = {
    "Polars glob": ("csv", lambda directory: pl.scan_csv(directory / "*.csv").head(3)),
    "Polars directory": ("parquet", lambda directory: pl.scan_parquet(directory).filter(pl.col("a") > 0)),
    "Polars no rows": ("parquet", lambda directory: pl.scan_parquet(directory).head(0)),
    "Polars Arrow glob": ("arrow", lambda directory: pl.scan_ipc(directory / "*.arrow")),
    "Polars Arrow list": ("arrow", lambda directory: pl.scan_ipc(sorted(directory.iterdir()))),
    "Polars Arrow directory": ("arrow", pl.scan_ipc),
    "Polars function": ("jsonl", lambda directory: pl.scan_ndjson(directory / "*").map_batches(lambda rows: rows)),
    "Polars join": ("csv", lambda directory: TABLE.lazy().join(pl.scan_csv(directory / "*"), on="a")),
    "Polars list": ("csv", lambda directory: [TABLE, *map(pl.scan_csv, directory.iterdir())]),
    "Polars iterator": ("csv", lambda directory: map(pl.scan_csv, directory.iterdir())),
    "Dask Parquet": ("parquet", lambda directory: dd.read_parquet(directory)[["y", "a"]]),
    "Dask Arrow file system": ("parquet", lambda directory: dd.read_parquet(str(directory), filesystem="arrow")),
    "Dask join": ("csv", lambda directory: dd.from_pandas(TABLE.to_pandas()).merge(dd.read_csv(directory / "*"))),
    "Dask JSON": ("jsonl", lambda directory: dd.read_json(directory / "*", lines=True)),
    "Dask map": ("csv", lambda directory: dd.from_map(pd.read_csv, list(directory.iterdir()))),
    "Dask delayed": ("csv", lambda directory: dd.from_delayed([*map(dask.delayed(pd.read_csv), directory.iterdir())])),
    "DuckDB SQL": ("csv", lambda directory: duckdb.sql(f"FROM '{directory}/*.csv' LIMIT 3")),
    "DuckDB relation": ("parquet", lambda directory: duckdb.read_parquet(f"{directory}/*").filter("a > 0")),
    "DuckDB view": ("parquet", query_duckdb_view),
}


@pytest.mark.parametrize("name", LAZY_READERS)
def test_paths_list_the_files_of_a_lazy_frame(tmp_path, name):
    extension, read = LAZY_READERS[name]
    paths = write_parts(directory := tmp_path / "sales, größe", extension)
    write_parts(tmp_path, extension)
    assert sorted(lw.source(read(directory)).paths) == paths


def test_paths_list_a_duckdb_database(tmp_path):
    with duckdb.connect(tmp_path / "sales.db") as connection:
        connection.sql("CREATE TABLE sales AS SELECT 1 AS y")
        assert lw.source(connection.table("sales")).paths == [tmp_path / "sales.db"]


def test_paths_list_the_files_of_a_spark_frame(tmp_path, spark):
    parquet_paths, csv_paths = write_parts(tmp_path / "my sales", "parquet"), write_parts(tmp_path / "text", "csv")
    frame = spark.read.parquet(str(tmp_path / "my sales")).join(spark.read.csv(str(tmp_path / "text")).limit(1))
    assert sorted(lw.source(frame).paths) == parquet_paths + csv_paths
    assert sorted(lw.source(frame.cache().crossJoin(spark.range(1))).paths) == parquet_paths + csv_paths


def test_output_does_not_replace_a_file_that_a_filter_excludes(tmp_path):
    TABLE.with_columns(year=pl.int_range(pl.len()) % 2).write_parquet(tmp_path, partition_by="year")
    (path,) = (tmp_path / "year=1").iterdir()
    expected = path.read_bytes()
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        lw.fit(FORMULA, TABLE).predict(pl.scan_parquet(tmp_path).filter(year=0), output=path)
    assert path.read_bytes() == expected


def get_blas_thread_counts():
    return {each["filepath"]: each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def interrupt_after(call_count):
    calls = iter(range(call_count))

    def interrupt(*_, **__):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    return interrupt


JOBS = {
    "fit": lambda model, data, directory: lw.fit(FORMULA, data, se="HC3"),
    "cross-validation": lambda model, data, directory: lw.fit(FORMULA, data, cv=3),
    "predict": lambda model, data, directory: model.predict(data),
    "predict to Parquet": lambda model, data, directory: model.predict(data, output=directory / "out.parquet"),
    "predict to a workbook": lambda model, data, directory: model.predict(data, output=directory / "out.xlsx"),
    "influence": lambda model, data, directory: model.influence(data, output=directory / "out.arrow"),
    "check": lambda model, data, directory: model.check(data),
}


@pytest.mark.parametrize("kind", ["text file", "Stata file", "lazy frame", "stream"])
@pytest.mark.parametrize("job", JOBS)
def test_interrupted_job_releases_its_resources(tmp_path, temp_directory, monkeypatch, on_batch, job, kind):
    table = make_table(row_count=6_000)
    table.write_csv(tmp_path / "data.csv")
    pyreadstat.write_dta(table, tmp_path / "data.dta")
    model = lw.fit(FORMULA, table)
    monkeypatch.setattr(spool, "_MIN_CACHE_BYTES", 0)
    open_data = {
        "text file": lambda: lw.source(tmp_path / "data.csv", batch_rows=500, threads=2),
        "Stata file": lambda: [tmp_path / "data.dta"] * 4,
        "lazy frame": lambda: lw.source(table.lazy(), batch_rows=500, threads=2),
        "stream": lambda: table.iter_slices(500),
    }[kind]
    expected = get_blas_thread_counts()
    on_batch(interrupt_after(2))
    with pytest.raises(KeyboardInterrupt) as raised:
        JOBS[job](model, open_data(), tmp_path)
    assert raised.tb and os.listdir(temp_directory) == []
    assert get_blas_thread_counts().items() >= expected.items()


def test_interrupted_output_restores_blas_and_closes_its_input(tmp_path, monkeypatch):
    make_table(row_count=20_000).write_csv(path := tmp_path / "data.csv")
    model, expected = lw.fit(FORMULA, TABLE), get_blas_thread_counts()
    monkeypatch.setattr(pl.DataFrame, "write_csv", interrupt_after(3))
    with pytest.raises(KeyboardInterrupt) as raised:
        model.predict(lw.source(path, batch_rows=500, threads=2), output=tmp_path / "out.csv")
    assert raised.tb and get_blas_thread_counts().items() >= expected.items()
    assert path not in [Path(each.path) for each in psutil.Process().open_files()]


def test_interrupted_stream_leaves_no_copy(temp_directory):
    def generate_frames():
        yield TABLE
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        lw.source(generate_frames())
    assert raised.tb and os.listdir(temp_directory) == []


def test_forecast_reads_and_releases_a_future_stream(temp_directory):
    table = TABLE.with_columns(year=1900 + pl.int_range(pl.len()))
    model = lw.fit(FORMULA, table[:110], time="year")
    forecast = model.forecast(table[:110].iter_slices(50), 10, future=table[110:].drop("y").iter_slices(5))
    expected = model.coef["Intercept"] + model.coef["a"] * table["a"] + model.coef["b"] * table["b"]
    assert forecast["prediction"].to_list() == approximate(expected[110:].to_list())
    assert os.listdir(temp_directory) == []


@pytest.mark.parametrize("kind", ["stream", "query", "pipe"])
def test_kept_source_outlives_an_interrupted_job(tmp_path, temp_directory, on_batch, kind):
    if kind == "stream":
        source = lw.source(TABLE.iter_slices(40))
    elif kind == "query":
        with closing(sqlite3.connect(tmp_path / "data.db")) as connection:
            TABLE.to_pandas().to_sql("sales", connection, index=False)
        source = lw.source(f"sqlite:///{tmp_path}/data.db", table="sales")
    else:
        skip_unless(hasattr(os, "mkfifo"), "named pipes")
        os.mkfifo(path := tmp_path / "pipe")
        threading.Thread(target=path.write_text, args=[TABLE.write_csv()], daemon=True).start()
        source = lw.source(path)
        path.unlink()
    on_batch(interrupt_after(0))
    with pytest.raises(KeyboardInterrupt):
        lw.fit(FORMULA, source)
    on_batch(lambda: None)
    assert_least_squares(lw.fit(FORMULA, source), TABLE)
    del source
    gc.collect()
    assert os.listdir(temp_directory) == []


FORK_SCRIPT = """
import os, signal, sys
import polars as pl, leastwise as lw
from leastwise.sources import threads
exec(sys.argv[2])
if not os.fork():
    signal.alarm(60)
    try:
        print(lw.fit("y ~ a + b", sys.argv[1]).stats.n)
    except lw.LeastwiseError as error:
        print(error)
    sys.exit()
os.wait()
assert "source" not in globals() or lw.fit("y ~ a", source).stats.n == 120
"""


@pytest.mark.parametrize(
    ("parent_code", "expected"),
    [
        ("pass", "120"),
        ("lw.load(sys.argv[1] + '.json')", "120"),
        ("lw.fit('y ~ a', sys.argv[1])", '"spawn"'),
        ("pl.read_csv(sys.argv[1]).sort('a'); threads._POOL_TIMEOUT_SECONDS = 0.2", '"spawn"'),
        ("source = lw.source(pl.read_csv(sys.argv[1]).iter_slices()); lw.fit('y ~ a', source)", '"spawn"'),
    ],
)
def test_forked_child_fits_or_names_the_cure(tmp_path, parent_code, expected):
    skip_unless(hasattr(os, "fork"), "fork")
    TABLE.write_csv(path := tmp_path / "data.csv")
    lw.fit(FORMULA, TABLE).save(f"{path}.json")
    result = subprocess.run([sys.executable, "-c", FORK_SCRIPT, path, parent_code], capture_output=True, text=True)
    assert result.returncode == 0 and expected in result.stdout, result.stderr


def test_blas_limit_of_the_user_is_not_raised(monkeypatch, on_batch):
    monkeypatch.setattr("leastwise.sources.engines.local.get_cpu_count", lambda: 16)
    thread_counts = []
    on_batch(lambda: thread_counts.extend(get_blas_thread_counts().values()))
    # A limit whose thread has ended is in force but has no owner, like one from an environment variable.
    original = threadpool_limits(None)
    limiter = threading.Thread(target=threadpool_limits, args=(1, "blas"))
    limiter.start()
    limiter.join()
    with original:
        lw.fit(FORMULA, lw.source(TABLE, batch_rows=20, threads=2))
    assert set(thread_counts) == {1}


def test_thread_counts_follow_the_cpu_quota(monkeypatch, on_batch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr("polars.thread_pool_size", lambda: 1)  # which Polars derives from the quota
    threads_before, new_threads, thread_counts = set(threading.enumerate()), set(), []

    def record_threads():
        new_threads.update(each.name for each in set(threading.enumerate()) - threads_before)
        thread_counts.extend(get_blas_thread_counts().values())

    on_batch(record_threads)
    lw.fit(FORMULA, lw.source(TABLE, batch_rows=20))
    assert set(thread_counts) == {1} and not any("ThreadPoolExecutor" in name for name in new_threads)


def test_dask_option_types_partition_columns_as_a_local_read_does(tmp_path):
    row = pl.int_range(pl.len())
    table = TABLE.with_columns(size=5 + row % 3 * 3, city=pl.Series(["São Paulo", "Oslo"] * 60))
    table = table.with_columns(size=pl.when(row < 114).then("size"))
    directory = tmp_path / "run=1" / "sales"
    table.to_pandas().astype({"size": "Int64"}).to_parquet(directory, partition_cols=["size", "city"])
    options = {"n_workers": 1, "processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster):
        result = run_cli("fit", directory, "y ~ .", "--se", "newey-west", "--dask", cluster.scheduler_address, "--json")
    assert result.returncode == 0, result.stderr
    local_model = lw.fit("y ~ .", directory, se="newey-west")  # whose errors depend on the order of the files
    assert json.loads(result.stdout)["coefficients"] == approximate(local_model.coefficients().to_dicts())
    assert_least_squares(local_model, table[:114].with_columns(pl.col("city") != "Oslo"), ["a", "b", "size", "city"])


@pytest.mark.filterwarnings("ignore:::pyspark")
def test_advice_for_spark_connect_keeps_the_hours(spark):
    connect_frame = type("DataFrame", (), {"__module__": "pyspark.sql.connect.dataframe"})()
    with pytest.raises(lw.LeastwiseError, match=r"frame\.toPandas\(\)"):
        lw.fit(FORMULA, connect_frame)
    frame = spark.range(48).selectExpr("timestamp_seconds(id * 3600) AS at").selectExpr("at", "hour(at) AS y")
    assert lw.fit("y ~ 0 + C(hour(at))", frame.toPandas()).coef["C(hour(at))[7]"] == approximate(7)


@pytest.mark.filterwarnings("ignore:::pyspark")
def test_pandas_on_spark_frame(spark, monkeypatch):
    # PySpark 4.3 imports two names that pandas 3.1 lacks, and calls neither here.
    monkeypatch.setattr("pandas.tseries.frequencies.DateOffset", pd.DateOffset, raising=False)
    monkeypatch.setattr("pandas.core.dtypes.common.infer_dtype_from_object", None, raising=False)
    import pyspark.pandas

    table = TABLE.with_columns(size=pl.Series(["small", "large", "medium", None] * 30))
    categories = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)
    frame = pyspark.pandas.from_pandas(table.to_pandas().astype({"size": categories}))
    model = lw.fit("y ~ .", frame)
    expected = table.drop_nulls().with_columns(medium=pl.col("size") == "medium", large=pl.col("size") == "large")
    assert list(model.coef) == ["Intercept", "a", "b", "size[medium]", "size[large]"]
    assert_least_squares(model, expected, ["a", "b", "medium", "large"])
    assert model.predict(frame).dropna(subset="prediction").count() == len(expected)
    with pytest.raises(lw.LeastwiseError, match="Pass a DataFrame"):
        lw.fit(FORMULA, frame["y"])


@pytest.mark.parametrize("extension", WRITERS)
def test_directory_reads_like_a_glob(tmp_path, extension):
    paths = write_parts(tmp_path, extension)
    paths[0].rename(tmp_path / f"_first.{extension}")
    paths[1].rename(tmp_path / f"SECOND.{extension.upper()}")
    for name in ("README", "README.txt", "notes.md", "plot.png", "_SUCCESS", ".DS_Store", f"~$part-0.{extension}"):
        (tmp_path / name).write_text("no data")
    for name in (".ipynb_checkpoints", "_temporary"):
        write_parts(tmp_path / name, extension)
    assert_least_squares(lw.fit(FORMULA, tmp_path), TABLE)


def test_directory_includes_subdirectories_and_links(tmp_path):
    write_parts(tmp_path / "data" / "2023", "csv")
    write_parts(tmp_path / "elsewhere", "csv", other_table := make_table(1))
    (tmp_path / "data" / "2024").symlink_to(tmp_path / "elsewhere")
    assert_least_squares(lw.fit(FORMULA, tmp_path / "data"), pl.concat([TABLE, other_table]))


@pytest.mark.parametrize("other_name", ["z.parquet", "z.csv.gz", "z.txt", "z.zip", "z", "z/old.csv"])
def test_ambiguous_directory_is_refused_with_a_pattern_that_works(tmp_path, other_name):
    write_parts(tmp_path, "csv")
    (tmp_path / other_name).parent.mkdir(exist_ok=True)
    (tmp_path / other_name).write_text(TABLE.write_csv())
    with pytest.raises(lw.DataError, match=f"part-0.csv and {other_name}") as raised:
        lw.fit(FORMULA, tmp_path)
    assert_least_squares(lw.fit(FORMULA, str(raised.value).split('"')[1]), TABLE)
