"""Parquet and Arrow files, and Arrow's in-memory containers.

Polars reads Parquet, which it does faster, unless a column has a type that it would reject or alter. PyArrow reads the
rest. No input is memory-mapped: truncating a mapped file kills the process with SIGBUS.
"""

import base64
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy from pyarrow import feather

from leastwise.sources.formats.arrow_columns import (
    INTERVAL,
    MAX_DECIMAL_DIGITS,
    convert_table,
    convert_temporal_columns,
    enable_interval_import,
    is_importable,
)
from leastwise.sources.formats.spool import Spool, TemporaryCopy
from leastwise.sources.formats.table import (
    FormatMetadata,
    FrameTable,
    LazyTable,
    ScanOptions,
    Table,
    translate_read_errors,
)
from leastwise.sources.names import Header

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")

_MAX_UNMAPPED_BATCH_BYTES = 128 << 20
_PARSE_ERRORS = (ValueError, TypeError, KeyError, NotImplementedError)  # of PyArrow
# PyArrow cannot parse a schema that has Polars' Int128, or the levels of pandas.cut. Polars reads such a file.
_SCHEMA_ERRORS = (TypeError, NotImplementedError)


def read_parquet(path: Path, name: str) -> Table:
    enable_interval_import()
    with translate_read_errors(name, *_PARSE_ERRORS):
        try:
            metadata = pl.read_parquet_metadata(path)
        except pl.exceptions.ComputeError:  # a VARIANT column, or a damaged file
            return _open_parquet_with_pyarrow(path, name, ())
        fields = ()
        if encoded_schema := metadata.get("ARROW:schema"):
            with suppress(*_SCHEMA_ERRORS):
                fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
        if all(map(_is_read_losslessly, fields)):
            lazy = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            dtypes = lazy.collect_schema().dtypes()
            if not any(dtype == INTERVAL or getattr(dtype, "precision", 0) > MAX_DECIMAL_DIGITS for dtype in dtypes):
                return _open_with_polars(lazy, name, metadata.get("pandas"), fields)
        return _open_parquet_with_pyarrow(path, name, fields)


def read_arrow(path: Path, name: str) -> Table:
    enable_interval_import()
    with translate_read_errors(name, *_PARSE_ERRORS):
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"FEA1"):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return _convert_arrow_table(feather.read_table(path, memory_map=False), name)
        with suppress(*_SCHEMA_ERRORS):
            if magic == b"ARROW1":
                return _open_ipc_with_pyarrow(path, name)
            return _convert_arrow_table(pa.ipc.open_stream(path.read_bytes()).read_all(), name)
        if magic == b"ARROW1":  # Polars maps a path, but not a file: URL
            return _open_with_polars(pl.scan_ipc(path.resolve().as_uri(), glob=False, hive_partitioning=False), name)
        return _open_with_polars(pl.read_ipc_stream(path.read_bytes()).lazy(), name)


def read_arrow_object(data: Any) -> Table:
    """Read an Arrow table, or any object that exports a stream of Arrow batches."""
    enable_interval_import()
    with translate_read_errors("the data", *_PARSE_ERRORS):
        if hasattr(data, "num_rows"):
            return _convert_arrow_table(pa.table(data), "the data")
        stream = pa.RecordBatchReader.from_stream(data)
        header, declared, _ = _describe_columns(stream.schema.names, "the data", _get_pandas_metadata(stream.schema))
        frames = (
            convert_table(table, header.labels)
            for table in _group_batches(stream, stream.schema, ScanOptions.batch_size)
        )
        as_bytes = pl.col(pl.Object).map_elements(lambda scalar: str(scalar).encode(), pl.Binary)
        return Spool((frame.with_columns(as_bytes) for frame in frames), header, declared)  # it cannot store objects


def _is_read_losslessly(field: Any) -> bool:
    """Whether Polars reads a Parquet column as it was written. It keeps the order of levels only for its own Enum."""
    is_polars_enum = any(key.startswith(b"_PL_ENUM") for key in field.metadata or ())
    return is_importable(field.type) and (is_polars_enum or not getattr(field.type, "ordered", False))


def _open_with_polars(lazy: pl.LazyFrame, name: str, pandas_metadata: str | None = None, fields: Any = ()) -> Table:
    row_count = lazy.select(pl.len()).collect().item()
    header, declared, ranges = _describe_columns(
        lazy.collect_schema().names(), name, pandas_metadata, row_count, fields
    )
    for label, values in ranges.items():
        lazy = lazy.with_row_index(label).with_columns(
            pl.selectors.by_name(label).cast(pl.Int64) * values.step + values.start
        )
    table = LazyTable(convert_temporal_columns(lazy), header, declared)
    table.size = row_count
    return table


class _PyArrowFileTable(Table):
    """A file that PyArrow reads. `read_tables` takes the column indices and the batch size in rows."""

    def __init__(
        self,
        read_tables: Callable[[list[int], int], Iterator[Any]],
        name: str,
        schema: Any,
        row_count: int,
        fields: Any = (),
    ) -> None:
        self.read_tables, self.size, self.column_count = read_tables, row_count, len(schema.names)
        self.header, self.format_metadata, self.ranges = _describe_columns(
            schema.names, name, _get_pandas_metadata(schema), row_count, fields
        )

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        requested_labels, stored_labels, offset = set(scan_options.labels), self.header.labels[: self.column_count], 0
        indices = [index for index, label in enumerate(stored_labels) if label in requested_labels] or [0]
        with translate_read_errors(self.header.owner, *_PARSE_ERRORS):
            for table in self.read_tables(indices, scan_options.batch_size):
                for start in range(0, max(len(table), 1), scan_options.batch_size):
                    frame = convert_table(
                        table.slice(start, scan_options.batch_size), [stored_labels[index] for index in indices]
                    )
                    yield _append_ranges(frame, self.ranges, offset)
                    offset += len(frame)


def _open_parquet_with_pyarrow(path: Path, name: str, written_fields: Any) -> Table:
    with pq.ParquetFile(path) as file:
        fields, row_count = file.schema_arrow, file.metadata.num_rows
        intervals = {column.path for column in file.schema if column.converted_type == "INTERVAL"}

    def decode_intervals(table: Any) -> Any:
        """PyArrow leaves an INTERVAL as stored: the months, days and milliseconds, each a little-endian uint32."""
        for label in intervals.intersection(table.column_names):
            parts = pl.Series(table[label].cast(pa.binary())).bin.reinterpret(dtype=pl.Array(pl.UInt32, 3))
            months, days, milliseconds = (parts.arr.get(index).cast(pl.Int64) for index in range(3))
            durations = ((30 * months + days) * 86_400_000 + milliseconds).cast(pl.Duration("ms"))
            table = table.set_column(table.column_names.index(label), label, durations.to_arrow())
        return table

    def read_tables(indices: list[int], batch_size: int) -> Iterator[Any]:
        selected = pa.schema(map(fields.field, indices))
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            batches = (
                batch.select(selected.names)
                for group in range(file.num_row_groups)  # so that batches end at the same rows for any columns
                for batch in file.iter_batches(batch_size, [group], selected.names)
            )
            yield from map(decode_intervals, _group_batches(batches, selected, batch_size))

    return _PyArrowFileTable(read_tables, name, fields, row_count, written_fields)


def _open_ipc_with_pyarrow(path: Path, name: str) -> Table:
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        schema, row_count, batch_bytes = (
            reader.schema,
            reader.count_rows(),
            file.size() / max(reader.num_record_batches, 1),
        )
    copy = None
    if batch_bytes > _MAX_UNMAPPED_BATCH_BYTES:  # a batch that is not mapped is read whole, so map a private copy
        with path.open("rb") as stream:
            copy = TemporaryCopy(stream, name)

    def read_tables(indices: list[int], batch_size: int) -> Iterator[Any]:
        with pa.memory_map(str(copy.path)) if copy else pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=indices))
            yield from _group_batches(
                map(reader.get_batch, range(reader.num_record_batches)), reader.schema, batch_size
            )

    return _PyArrowFileTable(read_tables, name, schema, row_count)


def _group_batches(batches: Iterable[Any], fields: Any, batch_size: int) -> Iterator[Any]:
    """Join small record batches into PyArrow tables, of which there is at least one."""
    pending, pending_row_count, is_first = [], 0, True
    for batch in batches:
        pending.append(batch)
        pending_row_count += len(batch)
        if 4 * pending_row_count >= batch_size:
            yield pa.Table.from_batches(pending)
            pending, pending_row_count, is_first = [], 0, False
    if pending_row_count or is_first:
        yield pa.Table.from_batches(pending, fields)


def _convert_arrow_table(table: Any, name: str) -> Table:
    header, declared, ranges = _describe_columns(
        table.column_names, name, _get_pandas_metadata(table.schema), len(table)
    )
    frame = convert_table(table, header.labels[: table.num_columns])
    return FrameTable(_append_ranges(frame, ranges, 0), header, declared)


def _get_pandas_metadata(schema: Any) -> bytes | None:
    return (schema.metadata or {}).get(b"pandas")


def _describe_columns(
    names: Sequence[str],
    source_name: str,
    pandas_metadata: str | bytes | None,
    row_count: int | None = None,
    fields: Any = (),
) -> tuple[Header, FormatMetadata, dict[str, range]]:
    """Return the header and the categories, and the values of a named RangeIndex, for which pandas stores no column."""
    try:
        metadata = json.loads(pandas_metadata or "")
        index = [level for level in metadata["index_columns"] if isinstance(level, str)]
        categories = [column["field_name"] for column in metadata["columns"] if column["pandas_type"] == "categorical"]
        ranges = {
            str(level["name"]): range(level["start"], level["stop"], level["step"])
            for level in metadata["index_columns"]
            if isinstance(level, dict) and level["name"] is not None
        }
    except ValueError, LookupError, TypeError:
        index, categories, ranges = [], [], {}
    # The metadata is stale after a filter, so keep only ranges whose length equals `row_count`.
    ranges = {label: values for label, values in ranges.items() if len(values) == row_count and label not in names}
    categories += [field.name for field in fields if pa.types.is_dictionary(field.type)]  # Parquet decodes integers
    declared = FormatMetadata(categories=frozenset(categories), virtual_columns=frozenset(ranges))
    return Header([*names, *ranges], source_name, index=[*index, *ranges]), declared, ranges


def _append_ranges(frame: pl.DataFrame, ranges: dict[str, range], offset: int) -> pl.DataFrame:
    for label, values in ranges.items():
        frame = frame.with_columns(pl.Series(label, values[offset : offset + len(frame)], pl.Int64))
    return frame
