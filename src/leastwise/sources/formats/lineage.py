"""The local files that another library's lazy frame reads, so that no output overwrites them."""

import gc
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

# A path in Polars' serialized plan, which is MessagePack: the key "inner", a length prefix, and the text.
_SERIALIZED_PATH = re.compile(
    rb"\xa5inner(?:[\xa0-\xbf]|\xd9.|\xda..)([^\0]*?)(?=\x81\xa5inner|\xb1unified_scan_args)", re.DOTALL
)
_SQL_TOKEN = re.compile(r"""'((?:[^']|'')*)'|"([^"]*)"|(\w+\.\w+)""")


def get_library(data: object) -> str:
    return type(data).__module__.partition(".")[0]


def find_input_files(data: Any) -> list[Path]:
    """Return the files behind a Polars lazy frame, a Dask or Spark frame, or a DuckDB relation."""
    if isinstance(data, pl.LazyFrame):
        locations = _iterate_polars_paths(data)
    elif get_library(data) == "dask":
        locations = _iterate_dask_paths(data)
    elif get_library(data) == "pyspark":
        locations = (str(Path.from_uri(uri)) for uri in _iterate_spark_uris(data) if uri.startswith("file:"))
    elif get_library(data) == "duckdb":
        locations = _iterate_duckdb_paths(data)
    else:
        return []
    paths = dict.fromkeys(location.removeprefix("file://") for location in locations)
    return [Path(path) for path in paths if os.path.isfile(path)]


def _iterate_polars_paths(lazy: pl.LazyFrame) -> Iterator[str]:
    # `explain` names only the first file of a scan, and optimization drops the files that a filter excludes.
    visitor = lazy._ldf.with_optimizations(pl.QueryOptFlags.none()._pyoptflags).visit()
    node_ids, has_hidden_scan = [visitor.get_node()], False
    while node_ids:
        visitor.set_node(node_ids.pop())
        if input_ids := visitor.get_inputs():
            node_ids += input_ids
            continue
        try:
            leaf = visitor.view_current_node()
        except NotImplementedError:  # an Arrow scan
            has_hidden_scan = True
        else:
            yield from getattr(leaf, "paths", ())
            has_hidden_scan |= hasattr(leaf, "df") and not leaf.df.height()  # what head(0) makes of a scan
    if has_hidden_scan:  # serializing is slower, since it copies in-memory frames
        with suppress(pl.exceptions.PolarsError):
            for pattern in _SERIALIZED_PATH.findall(lazy.serialize()):
                for path in _expand_pattern(os.fsdecode(pattern).removeprefix("file://")):
                    yield from map(str, Path(path).rglob("*")) if os.path.isdir(path) else [path]


def _iterate_dask_paths(frame: Any) -> Iterator[str]:
    """Dask has no list of inputs, so search the arguments of its expressions and tasks for file names."""
    pending = [operand for expression in frame.expr.walk() for operand in expression.operands]
    visited = {}
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, str | os.PathLike):
            if Path(value).suffix or Path(value).parent.name:  # a bare word is a column name
                yield os.fspath(value)
        elif get_library(value) in ("fsspec", "pyarrow"):  # an OpenFile, a FileInfo or a dataset
            pending += [getattr(value, "path", None), getattr(value, "files", None)]
        elif isinstance(value, list | tuple | dict | partial) or get_library(value) == "dask":
            pending += gc.get_referents(value)


def _iterate_spark_uris(frame: Any) -> Iterator[str]:
    from py4j.protocol import Py4JError

    yield from frame.inputFiles()
    # That omits the files of a cached frame, which the analyzed plan still has.
    leaves = frame._jdf.queryExecution().analyzed().collectLeaves()
    for index in range(leaves.size()):
        with suppress(Py4JError):  # a leaf that reads no files
            yield from leaves.apply(index).relation().inputFiles()


def _iterate_duckdb_paths(relation: Any) -> Iterator[str]:
    """Yield the attached databases, and the files that the SQL of the relation and of its views names."""
    sql = relation.sql_query()
    views = "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal ORDER BY view_oid DESC"
    for name, definition in relation.query("input", views).fetchall():
        if re.search(rf"\b{re.escape(name)}\b", sql, re.IGNORECASE):
            sql += definition
    for groups in _SQL_TOKEN.findall(sql):
        if "." in (token := "".join(groups).replace("''", "'")) or "/" in token:
            yield from _expand_pattern(token)
    for (path,) in relation.query("input", "SELECT path FROM duckdb_databases() WHERE path NOTNULL").fetchall():
        yield path


def _expand_pattern(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    return [pattern, *glob.glob(pattern, recursive=True)]
