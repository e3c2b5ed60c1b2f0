"""Per-row results, streamed to a file beside the input's own columns."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
from xopen import xopen

from leastwise.errors import LeastwiseError
from leastwise.files import PathLike, write_atomically
from leastwise.formatting import escape_unprintable
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.formats.delimited import DelimitedTable
from leastwise.sources.formats.spool import Spool
from leastwise.sources.formats.table import LITERAL_PREFIX, FrameTable, ScanOptions
from leastwise.sources.missing_tokens import PROGRAM_TOKENS
from leastwise.sources.names import deduplicate_names
from leastwise.sources.options import ReadOptions
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source
from leastwise.workbook import MAX_DIGITS, check_row_count, create_workbook

STANDARD_OUTPUT = "-"
_FORMATS = re.compile(
    r"\.(?:(?P<binary>parquet|pq|arrow|feather|ipc)|(?P<sheet>xlsx)|(?P<text>csv|tsv|txt)(\.gz|\.zst)?)$"
)


@dataclass(frozen=True)
class WriteResult:
    """Row counts and notes for an output file."""

    rows: int
    unanswered: int  # rows that have no result
    notes: tuple[str, ...]  # on how the input was read
    doubtful: int = 0  # rows that have a result, and a note on it


def write_rows(
    reader: Reader,
    request: ReadRequest,
    map_batch: Callable[[Batch], pl.DataFrame],
    path: PathLike,
    inputs: Sequence[Path],
) -> WriteResult:
    """Write CSV, a workbook, Parquet or Arrow, by the extension of `path`; "-" is CSV on standard output."""
    format_match = _FORMATS.search(str(path).lower())
    if format_match is None and str(path) != STANDARD_OUTPUT:
        raise LeastwiseError(f"Cannot write {path}: end its name in .csv, .tsv, .xlsx, .parquet or .arrow.")
    labels = list(_get_input_columns(reader))
    declared = [table.format_metadata for table in reader.tables]
    rows = unanswered = doubtful = 0

    def append_results(batch: Batch) -> pl.DataFrame:
        results = map_batch(batch)
        value_labels = declared[batch.location.table].value_labels
        table = reader.tables[batch.location.table]
        has_literal_marks = not isinstance(table, DelimitedTable) or table.dialect.quotes_text
        columns = [
            *(
                _restore_input_values(batch.original[label], value_labels.get(label), has_literal_marks)
                for label in labels
            ),
            *results,
        ]
        return pl.DataFrame(dict(zip(deduplicate_names([*labels, *results.columns]), columns, strict=True)))

    def frames() -> Iterator[pl.DataFrame]:
        nonlocal rows, unanswered, doubtful
        for frame in reader.map_batches(replace(request, reads_all_columns=True), append_results):
            result = frame.to_series(len(labels))
            last = frame.to_series(-1)
            rows = rows + len(frame)
            unanswered = unanswered + result.null_count()
            if last.dtype == pl.String:
                doubtful += int((result.is_not_null() & last.is_not_null()).sum())
            yield frame

    try:
        if format_match is None:
            _write_text(frames(), sys.stdout.buffer, reader, None, to_terminal=sys.stdout.isatty())
        else:
            with write_atomically(path, inputs) as temporary_path:
                if format_match["text"]:
                    with xopen(temporary_path, "wb", threads=0) as file:
                        _write_text(frames(), file, reader, "\t" if format_match["text"] == "tsv" else None)
                elif format_match["sheet"]:
                    _write_sheet(frames(), temporary_path, reader, request)
                else:
                    spool = Spool(frames())  # which reconciles the types of the batches
                    lazy = spool.scan_frames()
                    (lazy.sink_parquet if format_match["binary"] in ("parquet", "pq") else lazy.sink_ipc)(
                        temporary_path
                    )
    except pl.exceptions.PolarsError as error:
        raise LeastwiseError(f"Cannot write {path}: {str(error).splitlines()[0]}. Try a .parquet output.") from None
    return WriteResult(rows, unanswered, tuple(reader.list_notes()), doubtful)


def write_table(table: pl.DataFrame, first_result: str, path: PathLike, inputs: Sequence[Path]) -> WriteResult:
    """Write an in-memory `table`. The columns before `first_result` identify the rows."""
    key_columns = table.columns[: table.get_column_index(first_result)]
    results = table.drop(key_columns)

    def write_results(reader: Reader) -> WriteResult:
        return write_rows(
            reader, ReadRequest({}), lambda batch: results.slice(batch.location.start, batch.row_count), path, inputs
        )

    return Source(LocalEngine([FrameTable(table.select(key_columns))]), ReadOptions(keep_totals=True)).read(
        write_results
    )


def _get_input_columns(reader: Reader) -> dict[str, str]:
    """Return the name for each label of the columns that an output repeats."""
    pairs = zip(reader.header.labels, reader.header.names, strict=True)
    return {label: name for label, name in pairs if label not in reader.tables[0].format_metadata.virtual_columns}


def _restore_input_values(
    cells: pl.Series, value_labels: Mapping[Any, str] | None, has_literal_marks: bool
) -> pl.Series:
    if value_labels:
        codes = cells.unique().drop_nulls()
        if len(codes) and all(code in value_labels for code in codes):
            return cells.replace_strict(codes, [value_labels[code] for code in codes], return_dtype=pl.String)
    if has_literal_marks and cells.dtype == pl.String and cells.str.contains(LITERAL_PREFIX, literal=True).any():
        return cells.str.replace_all(LITERAL_PREFIX, "", literal=True)
    return cells


def _write_text(
    frames: Iterable[pl.DataFrame], file: BinaryIO, reader: Reader, separator: str | None, to_terminal: bool = False
) -> None:
    """Write in the dialect of the input, so that the program which saved that can open this."""
    table, names = reader.tables[0], list(_get_input_columns(reader).values())
    text_table = table if isinstance(table, DelimitedTable) else None
    separator = separator or (text_table.fields.separator if text_table else ",")
    for i, frame in enumerate(frames):
        has_decimal_comma = text_table is not None and reader.decimal == ","
        parts = [frame.with_columns(pl.col(pl.Duration).dt.to_string("iso"))]
        if not i:  # the header is a row of cells, since names may repeat
            header = [name or None for name in (*names, *frame.columns[len(names) :])]
            parts.insert(0, pl.DataFrame([header], dict.fromkeys(frame.columns, pl.String), orient="row"))
            if text_table and text_table.has_bom and not to_terminal:
                file.write("\ufeff".encode())
        for part in map(_escape_control_characters, parts) if to_terminal else parts:
            text = io.BytesIO()  # Polars would bypass a compressor and write to the underlying file
            part.write_csv(text, include_header=False, separator=separator, decimal_comma=has_decimal_comma)
            file.write(text.getbuffer())


def _write_sheet(frames: Iterable[pl.DataFrame], temporary_path: Path, reader: Reader, request: ReadRequest) -> None:
    """The rows are counted first, since a workbook takes far longer to write."""
    labels = _get_input_columns(reader)
    names = list(labels.values())
    is_text_file = isinstance(reader.tables[0], DelimitedTable)
    column_types = {**request.column_types, **reader.options.types}
    text_columns = {
        match
        for name, column_type in column_types.items()
        if column_type == "text"
        for match in reader.header.matches(name)
    }
    numeric_labels = set(labels) - text_columns if is_text_file else set()

    def scan_frames() -> Iterator[pl.DataFrame]:
        row_count = 0
        for frame in frames:
            row_count += len(frame)
            check_row_count(row_count)
            numeric_labels.intersection_update(
                [label for label in numeric_labels if _is_numeric_text(frame[label], reader.decimal)]
            )
            yield frame

    spool = Spool(scan_frames())
    decimal_mark = reader.decimal or "."
    as_numbers = (
        pl.col(list(numeric_labels))
        .cast(pl.String)
        .str.replace(decimal_mark, ".", literal=True)
        .cast(pl.Float64, strict=False)
    )
    with create_workbook(temporary_path) as book:
        add_rows = book.add_sheet("Rows", [*names, *spool.header.labels[len(names) :]])
        for frame in spool.iterate_frames(ScanOptions(spool.header.labels)):
            add_rows(frame.with_columns(as_numbers).iter_rows())


def _is_numeric_text(cells: pl.Series, decimal_mark: str | None) -> bool:
    """Whether all `cells` are plain numbers or missing. 007 is a code, and a long number would lose digits."""
    text = cells.cast(pl.String)
    number_pattern = (
        rf"^-?(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}})({re.escape(decimal_mark or '.')}[0-9]+)?([eE][-+][0-9]{{1,2}})?$"
    )
    return (text.str.contains(number_pattern) | text.is_in(["", *PROGRAM_TOKENS])).all()


def _escape_control_characters(frame: pl.DataFrame) -> pl.DataFrame:
    text_columns = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    return frame.with_columns(text_columns.map_elements(escape_unprintable, pl.String))
