"""Open a path, URL, data frame or iterator as a `Source`."""

import glob
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from leastwise.errors import DataError, make_missing_extra_error, require
from leastwise.formatting import escape_unprintable
from leastwise.sources.engines.engine import Engine
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.engines.versions import FileVersion, read_version
from leastwise.sources.formats import columnar, json_files
from leastwise.sources.formats.databases import is_url, read_query, redact_url
from leastwise.sources.formats.delimited import DelimitedTable
from leastwise.sources.formats.frames import build_table_from_mapping, build_table_from_pandas, build_table_from_records
from leastwise.sources.formats.lineage import find_input_files, get_library
from leastwise.sources.formats.partitions import PartitionedTable, list_data_files, parse_partition_values
from leastwise.sources.formats.spool import Spool, TemporaryCopy
from leastwise.sources.formats.statistical import READERS, StatisticalTable
from leastwise.sources.formats.table import FrameTable, LazyTable, ScanOptions, Table, translate_read_errors
from leastwise.sources.names import Header
from leastwise.sources.options import ReadOptions
from leastwise.sources.source import Source
from leastwise.sources.threads import check_polars_pool, collect_resources

_STANDARD_INPUT = Path("-")


def open_source(data: Any, options: ReadOptions | None = None) -> Source:
    """With `options`, return a source for the user to keep. Without, return one for a single call of `Source.read`."""
    check_polars_pool()
    if isinstance(data, Source):
        is_default = options in (None, ReadOptions())
        require(is_default, "The data has its options already. Give them all in one call of lw.source.")
        if options or data.reopen is None:
            return data
    with collect_resources() as resources:
        source = (
            data.reopen() if isinstance(data, Source) and data.reopen else _open_data(data, options or ReadOptions())
        )
        unreleased = resources.pop_all()
    return source if options else replace(source, resources=unreleased)


def _open_data(data: Any, options: ReadOptions) -> Source:
    if isinstance(data, str) and is_url(data):
        is_remote = data.lower().startswith(("http", "ftp", "s3:", "gs:"))
        require(
            not is_remote, f"Cannot read {redact_url(data)}. Download it, or pass a Polars lazy frame that scans it."
        )
        result = read_query(data, options)
        return Source(LocalEngine([result]), options, [result.file] if result.file else [])
    require(options.query is None and options.table is None, "A query or table needs a URL, such as sqlite:///a.db.")
    if get_library(data) == "dask":
        from leastwise.sources.engines.dask import DaskEngine

        return _open_lazy_source(DaskEngine(data), options, [data])
    if type(data).__module__.startswith("pyspark.pandas"):
        from leastwise.sources.engines.pandas_on_spark import PandasOnSparkEngine

        engine = PandasOnSparkEngine(data)
        _reject_spark_connect(engine.data)
        return _open_lazy_source(engine, options, [engine.data])
    if get_library(data) == "pyspark":
        _reject_spark_connect(data)
        from leastwise.sources.engines.spark import SparkEngine

        return _open_lazy_source(SparkEngine(data), options, [data])
    if get_library(data) == "pandas" and data.ndim == 1:
        data = [data.to_dict()]  # one row
    if isinstance(data, Iterator) and not hasattr(data, "readline") and not hasattr(data, "__arrow_c_stream__"):
        first = list(islice(data, 1))
        data = chain(first, data)
        if first and isinstance(first[0], str | os.PathLike):
            data = list(data)
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not items:
        raise DataError("The list of files is empty.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return _open_file_source([os.fspath(item) for item in items], options, {})
    if all(map(_is_record, items)):
        return Source(LocalEngine([build_table_from_records(items)]), options)
    copied_paths: list[Path] = []
    tables = [_open_memory_table(item, copied_paths) for item in items]
    lazy_frames = [item for item in items if isinstance(item, pl.LazyFrame)]
    return _open_lazy_source(LocalEngine(tables), options, lazy_frames, copied_paths)


def _open_lazy_source(
    engine: Engine, options: ReadOptions, lazy_frames: Sequence[Any], copied_paths: Sequence[Path] = ()
) -> Source:
    """Every pass reads the files of `lazy_frames`. The rows of `copied_paths` are spooled, so those may change."""
    if not lazy_frames:
        return Source(engine, options, copied_paths)
    engine = copy(engine)
    with translate_read_errors("the data"):
        engine.versions = {path: read_version(path) for frame in lazy_frames for path in find_input_files(frame)}
    reopen = partial(_open_lazy_source, engine, options, lazy_frames, copied_paths)
    return Source(engine, options, [*engine.versions, *copied_paths], reopen)


def _reject_spark_connect(frame: Any) -> None:
    require(
        not type(frame).__module__.startswith("pyspark.sql.connect"),
        "A Spark Connect session cannot merge results on its workers. Use a classic session, started without "
        "remote(); or, if the rows fit on this machine, pass frame.toPandas(), which keeps the session's local times.",
    )


@contextmanager
def open_on_cluster(address: str, patterns: Sequence[str]) -> Iterator[tuple[Any, list[Path]]]:
    """Yield Parquet files as a frame of a running Dask scheduler, whose workers must see them at the same paths."""
    try:
        import pyarrow as pa
        from dask.dataframe import concat, read_parquet
        from dask.utils import natural_sort_key
        from distributed import Client
    except ImportError:
        raise make_missing_extra_error("--dask", "dask") from None
    paths = [path.absolute() for pattern in patterns for path in _expand_pattern(pattern)]
    require(all(path.suffix.lower() in columnar.PARQUET_SUFFIXES for path in paths), "--dask reads Parquet files only.")
    try:
        client = Client(address, timeout=10)
    except OSError, ValueError:
        raise DataError(f"No Dask scheduler answers at {address}. Start one, or correct the address.") from None
    with client:
        with translate_read_errors("the Parquet files", ValueError):
            # As in a local read, partition values are strings until type inference, and a stored column takes priority.
            names = dict.fromkeys(name for values in _find_partition_values(patterns, paths) for name in values)
            stored_names = pl.read_parquet_schema(paths[0])
            schema = pa.schema([(name, pa.string()) for name in names if name not in stored_names])
            partitioning = {"flavor": "hive", "schema": schema} if schema else None
            # Dask sorts each list of files, with month=2 before month=10, so each list holds a run that stays in order.
            runs = [[str(paths[0])]]
            for path in map(str, paths[1:]):
                if natural_sort_key(path) <= natural_sort_key(runs[-1][-1]):
                    runs.append([])
                runs[-1].append(path)
            frames = [read_parquet(run, dataset={"partitioning": partitioning}) for run in runs]
            frame = concat(frames, ignore_unknown_divisions=True)
        yield frame, paths


def _is_record(item: object) -> bool:
    """Whether `item` maps names to scalars (one row), not to columns."""
    if not isinstance(item, Mapping):
        return False
    is_column = [hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in item.values()]
    return not any(is_column)


def _open_memory_table(data: Any, copied_paths: list[Path]) -> Table:
    """Add the files whose rows the table copies to `copied_paths`."""
    if isinstance(data, pl.DataFrame):
        return FrameTable(data)
    if isinstance(data, pl.LazyFrame):
        with translate_read_errors("the data"):
            return LazyTable(data, Header(data.collect_schema().names()), keeps_order=False)
    if isinstance(data, Mapping):
        return build_table_from_mapping(data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return build_table_from_pandas(data)
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pl.Series):
        copied_paths += find_input_files(data)
        return columnar.read_arrow_object(data)
    if isinstance(data, Iterator) and not hasattr(data, "readline"):
        tables = _iterate_tables(data, copied_paths)
        if (first := next(tables, None)) is None:
            return Spool([])
        frames = (
            frame
            for table in chain([first], tables)
            for frame in table.iterate_frames(ScanOptions(table.header.labels))
        )
        return Spool(frames, first.header, first.format_metadata)
    raise DataError(
        f"Cannot read a {type(data).__name__}. Pass a path, a data frame, an Arrow stream or a dict of columns; "
        "for a bare matrix, use lw.LinearRegression().fit(X, y)."
    )


def _iterate_tables(items: Iterator[Any], copied_paths: list[Path]) -> Iterator[Table]:
    for item in items:
        table = _open_memory_table(item, copied_paths)
        if isinstance(item, pl.LazyFrame):
            copied_paths += find_input_files(item)
        yield table


def _open_file_source(
    patterns: Sequence[str], options: ReadOptions, previous: Mapping[Path, tuple[FileVersion | None, Table]]
) -> Source:
    """Reuse the `previous` tables of unchanged files, and of pipes, which have no version and can be read only once."""
    pipes = {path for path, (version, _) in previous.items() if version is None}
    paths = [
        path
        for pattern in patterns
        for path in ([Path(pattern)] if Path(pattern) in pipes else _expand_pattern(pattern))
    ]
    opened = {}
    for path in paths:
        version = None if path in pipes or path == _STANDARD_INPUT or not path.is_file() else read_version(path)
        old_version, table = previous.get(path, (None, None))
        if table is None or (old_version and not old_version.is_certainly_same(version)):
            table = _open_file_table(path, options)
        opened[path] = version, table
    pairs = zip((opened[path][1] for path in paths), _find_partition_values(patterns, paths), strict=True)
    engine = LocalEngine([PartitionedTable(table, values) if values else table for table, values in pairs])
    engine.versions = {path: version for path, (version, _) in opened.items() if version}
    # The shell may have opened a file as standard input.
    input_paths = [Path("/dev/stdin") if path == _STANDARD_INPUT else path for path in paths]
    return Source(engine, options, input_paths, partial(_open_file_source, patterns, options, opened))


def _find_partition_values(patterns: Sequence[str], paths: Sequence[Path]) -> list[dict[str, str | None]]:
    return parse_partition_values(
        paths, [path for pattern in patterns if (path := Path(pattern).expanduser()).is_dir()]
    )


def _expand_pattern(pattern: str) -> list[Path]:
    if is_url(pattern):
        raise DataError(f"Expected a file, not the URL {redact_url(pattern)}. Give a database alone, as the data.")
    path = Path(pattern).expanduser()
    if path == _STANDARD_INPUT or os.path.exists(path):  # an existing path takes priority over a glob match
        matched_paths = [path]
    else:
        matched_paths = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    if not matched_paths:
        raise DataError(f"There is no file {escape_unprintable(pattern)}. Check the name and the directory.")
    return list(
        dict.fromkeys(
            file for match in matched_paths for file in (list_data_files(match) if match.is_dir() else [match])
        )
    )


def _open_file_table(path: Path, options: ReadOptions) -> Table:
    name, suffix = escape_unprintable(str(path)), path.suffix.lower()
    if path == _STANDARD_INPUT or not path.is_file():
        return _open_pipe_table(path, options)
    if path.stat().st_size == 0:
        raise DataError(f"{name} is empty. It needs a row of column names and rows of data.")
    if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
        from leastwise.sources.formats.workbooks import SheetTable

        return SheetTable(path, name, options)
    if suffix in READERS:
        return StatisticalTable(path, name, options)
    if suffix in columnar.PARQUET_SUFFIXES:
        return columnar.read_parquet(path, name)
    if suffix in columnar.ARROW_SUFFIXES:
        return columnar.read_arrow(path, name)
    if any(extension.lower() in json_files.JSON_SUFFIXES for extension in path.suffixes[-2:]):
        return json_files.read_json(path, name)
    return DelimitedTable(path, name, options)


def _open_pipe_table(path: Path, options: ReadOptions) -> Table:
    """Keep a copy of standard input or a pipe, which can be read only once."""
    if path == _STANDARD_INPUT:
        name = "standard input"
        stream_copy = TemporaryCopy(sys.stdin.buffer, name)
    else:
        name = escape_unprintable(str(path))
        with translate_read_errors(name), path.open("rb") as stream:
            stream_copy = TemporaryCopy(stream, name)
    table = DelimitedTable(stream_copy.path, name, options)
    weakref.finalize(table, stream_copy.remove)
    return table
