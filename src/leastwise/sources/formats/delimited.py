"""Delimited text, parsed in chunks by Polars, with validation of each row's field count."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
import polars as pl
from xopen import xopen

from leastwise.errors import DataError
from leastwise.formatting import format_count
from leastwise.sources.formats.dialect import TextDialect
from leastwise.sources.formats.headings import is_filled, make_header
from leastwise.sources.formats.layout import find_table_end
from leastwise.sources.formats.table import (
    LITERAL_PREFIX,
    FormatMetadata,
    ScanOptions,
    Table,
    split_frame,
    translate_read_errors,
)
from leastwise.sources.options import TEXT_OPTIONS, ReadOptions, format_flag, format_option
from leastwise.sources.threads import map_in_threads

CHUNK_BYTES = 12 << 20
LOOKAHEAD_BYTES = 1 << 20  # the maximum size of a footer
_SAMPLE_LINE_COUNTS = (100, 2_000)  # the second applies if the first sample is inconclusive
_SAMPLE_SIZE = 1 << 20
_FOOTER_LINES = 30
_BLANK_LINE = re.compile(rb"\n[ \t\r,;|]*\n")
_DOS_EOF = b"\x1a"
_MAX_SMALL_BATCH_ROWS = 10_000
_NO_QUOTES_HINT = f"or, to read quotation marks as text, pass {format_flag('quotes', False)}"


class _MalformedRowError(Exception):
    """A malformed row. The arguments are its number within the chunk and the message."""


@dataclass(frozen=True)
class _Chunk:
    lines: list[bytes]  # blocks that together form complete rows, concatenated on the parsing thread
    is_last: bool


class _Utf8Transcoder:
    """Transcodes text in another encoding, or with CR line endings, to the UTF-8 that Polars reads."""

    def __init__(self, text: TextIO) -> None:
        self.text = text

    def read(self, size: int) -> bytes:
        return self.text.read(size).encode()

    def readline(self) -> bytes:
        return self.text.readline().encode()


class DelimitedTable(Table):
    supported_options = TEXT_OPTIONS

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        self.path, self.name, self.options = path, name, options
        for line_count in _SAMPLE_LINE_COUNTS:
            lines = self._read_first_lines(line_count)
            self.has_bom = any(line.startswith("\ufeff") for line in lines[:1])
            lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
            self.dialect = dialect = TextDialect.from_lines(lines, name, options)
            if dialect.is_conclusive or len(lines) < line_count:
                break
        self.fields, self.width = dialect.fields, dialect.width
        header_hint = (
            "If those are not the names, pass --skip-rows, --separator, --header or --no-header "
            "(in Python, to lw.source)."
        )
        self.header = make_header(dialect.names, dialect.sample, name, header_hint)
        self.notes = dialect.notes
        # A comma separator excludes unquoted decimal commas, and so, in practice, does aligned text.
        decimal = "." if self.fields.separator == "," or self.fields.aligned else None
        self.format_metadata = FormatMetadata(
            decimal, has_nulls=False, missing_tokens=("NA",) if dialect.quotes_text else ()
        )
        self.has_cr_line_endings = any(line.endswith("\r") for line in lines[: dialect.body_line_offset + 1])
        body = lines[dialect.body_line_offset :]
        self.line_length = max(1, sum(map(len, body)) // max(1, len(body)))
        self.size = None if path.suffix.lower() in (".gz", ".zst") else path.stat().st_size // self.line_length

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        chunk_bytes = (
            min(CHUNK_BYTES, scan_options.batch_size * self.line_length)
            if scan_options.batch_size <= _MAX_SMALL_BATCH_ROWS
            else CHUNK_BYTES
        )
        row_count = 0
        try:
            for frame in map_in_threads(
                lambda chunk: self._parse_chunk(chunk, scan_options),
                self._read_chunks(chunk_bytes),
                scan_options.threads,
            ):
                yield from split_frame(frame, scan_options.batch_size)
                row_count += len(frame)
        except UnicodeError:
            raise self._make_encoding_error() from None
        except _MalformedRowError as error:
            row_number, message = error.args
            raise DataError(f"Data row {row_count + row_number} of {self.name} {message}") from None

    @contextmanager
    def _open_binary(self) -> Iterator[BinaryIO]:
        with translate_read_errors(self.name, Exception), xopen(self.path, "rb", threads=0) as binary:
            try:
                yield binary
            except UnicodeError:
                raise self._make_encoding_error() from None

    def _make_encoding_error(self) -> DataError:
        return DataError(
            f"{self.name} is not {self.options.encoding.upper()} text. If it is text, name its encoding with "
            f"{format_option('encoding', 'cp1252 or utf-16, say')}. If it is binary, give it its usual extension, "
            "such as .xlsx or .parquet; if it is a zip archive, unpack it."
        )

    def _read_first_lines(self, line_count: int) -> list[str]:
        lines: list[str] = []
        skipped_count, sample_size = self.options.skip_rows or 0, 0
        with self._open_binary() as binary:
            text = io.TextIOWrapper(binary, self.options.encoding, newline="")
            while len(lines) < skipped_count + (line_count if sample_size < _SAMPLE_SIZE else 5):
                if not (line := text.readline(CHUNK_BYTES)):
                    break
                lines.append(line)
                sample_size += len(line)
        if any("\0" in line for line in lines[:1]):
            raise self._make_encoding_error()
        return lines

    def _read_chunks(self, chunk_bytes: int) -> Iterator[_Chunk]:
        with self._open_binary() as binary:
            stream: BinaryIO | _Utf8Transcoder = binary
            if self.has_cr_line_endings or codecs.lookup(self.options.encoding).name != "utf-8":
                # Other line endings are not translated, since a quoted cell may contain them.
                stream = _Utf8Transcoder(
                    io.TextIOWrapper(binary, self.options.encoding, newline=None if self.has_cr_line_endings else "")
                )
            for _ in range(self.dialect.body_line_offset):
                stream.readline()
            lookahead = stream.read(3).removeprefix(codecs.BOM_UTF8)
            is_raw_file = stream is binary and isinstance(getattr(binary, "raw", None), io.FileIO)
            for chunk_index in itertools.count():
                if is_raw_file:
                    lines = [_read_complete_lines(binary, len(lookahead), chunk_bytes)]
                else:
                    lines = [lookahead, stream.read(chunk_bytes), stream.readline()]
                # Read to the end of a multiline quoted cell, up to a limit: an unpaired quote (inches) never closes.
                quote_count = sum(_count_character(block, '"') for block in lines if b'"' in block)
                extra_bytes = 0
                while quote_count % 2 and extra_bytes < CHUNK_BYTES // 8 and (line := stream.readline()):
                    lines.append(line)
                    quote_count, extra_bytes = quote_count + line.count(b'"'), extra_bytes + len(line)
                # The lookahead keeps the whole footer in the last chunk.
                lookahead = stream.read(LOOKAHEAD_BYTES)
                if len(lookahead) < LOOKAHEAD_BYTES:
                    data = b"".join([*lines, lookahead]).removesuffix(_DOS_EOF)
                    yield _Chunk([self._remove_footer(data, chunk_index * chunk_bytes)], is_last=True)
                    return
                yield _Chunk(lines, is_last=False)

    def _remove_footer(self, data: bytes, offset: int) -> bytes:
        """Remove the lines after the table. `offset` is the size in bytes of the chunks before `data`."""
        start = _find_last_lines_offset(data, 5 * (self.options.skip_footer or 0) + _FOOTER_LINES)
        # A second table follows an empty line, and can be long.
        if blank_line := _BLANK_LINE.search(data, max(len(data) - LOOKAHEAD_BYTES, 0), start):
            start = data.rfind(b"\n", 0, blank_line.start()) + 1
        lines = [line.decode() for line in data[start:].splitlines(keepends=True)]
        # A quoted cell opened before `start` would invert the quote state of the remaining lines.
        quote_count = "".join(lines).count('"') if self.fields.quotes else 0
        while quote_count % 2:
            quote_count -= lines.pop(0).count('"')
        rows, end_lines = self.fields.split_lines(lines)
        kept_count, notes = find_table_end(
            rows, self.dialect.sample, self.name, self.options, (offset + start) // self.line_length
        )
        if not any(map(is_filled, rows[kept_count:])):
            return data
        self.notes = self.dialect.notes + notes  # only a full pass reaches the footer and adds its note
        return data.removesuffix("".join(lines[end_lines[kept_count - 1] if kept_count else 0 :]).encode())

    def _parse_chunk(self, chunk: _Chunk, scan_options: ScanOptions) -> pl.DataFrame:
        data = b"".join(chunk.lines)
        if chunk.is_last:  # the first column has the label of any total row
            scan_options = replace(scan_options, labels=[*self.header.labels[:1], *scan_options.labels])
        if self.fields.aligned:
            data = self.fields.aligned.convert_to_tsv(data.decode()).encode()
        if self.dialect.quotes_text:
            data = data.replace(b'"NA"', f'"{LITERAL_PREFIX}NA"'.encode())
        types = dict(scan_options.parse_dtypes)
        if scan_options.code_candidates and _has_leading_zeros(data, self.fields.separator):
            types = {label: dtype for label, dtype in types.items() if label not in scan_options.code_candidates}
        frame = self._parse_with_polars(data, scan_options, types) if types else None
        if frame is None:
            frame = self._parse_with_polars(data, scan_options, {})
        if frame is None:
            frame = self._parse_with_csv_module(data, scan_options)
        if any(map(_is_certainly_non_blank, frame)):  # so no row is empty
            return frame
        non_empty_mask = ~_compute_empty_row_mask(frame)
        if not scan_options.aligned and len(self.header.names) > 1:
            return frame.filter(non_empty_mask)
        return frame.head(non_empty_mask.arg_true()[-1] + 1 if non_empty_mask.any() else 0) if chunk.is_last else frame

    def _parse_with_polars(
        self, data: bytes, scan_options: ScanOptions, types: Mapping[str, type[pl.DataType]]
    ) -> pl.DataFrame | None:
        """Parse a chunk in which every row has all its fields, or return None.

        Polars pads short rows and, when it reads only some columns, truncates long ones. But if no row is short or
        none is long, and the total separator count matches, then every row has the expected width.
        """
        separator, labels, width = self.fields.separator, self.header.labels, self.width
        has_quotes = self.fields.quotes and b'"' in data
        if has_quotes and _has_padded_quotes(data, separator):
            return None
        schema = {str(i): types.get(labels[i], pl.String) if i < len(labels) else pl.String for i in range(width)}
        requested_labels = set(scan_options.labels)
        selected_indices = [i for i in range(width) if i >= len(labels) - 1 or labels[i] in requested_labels]
        for columns in [None] if has_quotes or len(selected_indices) == width else [selected_indices, None]:
            try:
                frame = pl.read_csv(
                    data,
                    has_header=False,
                    separator=separator,
                    quote_char='"' if has_quotes else None,
                    schema=schema,
                    columns=columns,
                )
            except pl.exceptions.PolarsError:
                return None
            may_have_short_rows = _has_blanks(frame.to_series(-1))
            if not (columns and may_have_short_rows):
                break
        text_columns = [cells for cells in frame if cells.dtype == pl.String] if has_quotes else []
        if columns or may_have_short_rows:
            quoted_separator_count = sum(
                int(cells.str.count_matches(separator, literal=True).sum()) for cells in text_columns
            )
            if _count_character(data, separator) - quoted_separator_count != len(frame) * (width - 1):
                return None
        if has_quotes and _count_character(data, "\n") + (not data.endswith(b"\n")) > len(frame):
            for cells in text_columns:
                for row_index in cells.str.contains("\n", literal=True).arg_true():
                    self._check_multiline_cell(cells[row_index], row_index + 1)
        frame.columns = [labels[int(i)] if int(i) < len(labels) else f"\0{i}" for i in frame.columns]
        for _ in range(width - len(labels)):
            if frame.drop_in_place(frame.columns[-1]).count():
                return None
        return frame

    def _parse_with_csv_module(self, data: bytes, scan_options: ScanOptions) -> pl.DataFrame:
        text, column_count = data.decode(), len(self.header.names)
        # Without blanks in the last column, an extra empty field cannot be a value shifted right.
        valid_widths = (
            (column_count, self.width) if self.dialect.has_blanks_in_last_column else range(column_count, len(text) + 2)
        )
        has_padded_quotes = _has_padded_quotes(data, self.fields.separator)
        rows: list[list[str]] = []
        try:
            for row in self.fields.make_reader(list(io.StringIO(text, newline="")), has_padded_quotes, strict=True):
                if not is_filled(row):
                    if column_count == 1 or (scan_options.aligned and len(row) > 1):
                        rows.append([""] * column_count)
                    continue
                if row[0].startswith("#") and not row[0][1:2].isalnum() and len(row) not in (column_count, self.width):
                    continue  # a comment
                for cell in row:
                    if "\n" in cell:
                        self._check_multiline_cell(cell, len(rows) + 1)
                if len(row) not in valid_widths or is_filled(row[column_count:]):
                    raise _MalformedRowError(len(rows) + 1, self._format_field_count_error(len(row)))
                rows.append(row[:column_count])
        except csv.Error as error:
            message = f"has a broken quote ({error}). The file may be cut off: mend the cell; {_NO_QUOTES_HINT}."
            raise _MalformedRowError(len(rows) + 1, message) from None
        columns = zip(*rows, strict=True) if rows else [()] * column_count
        return pl.DataFrame(
            {
                label: pl.Series([cell or None for cell in cells], dtype=pl.String)
                for label, cells in zip(self.header.labels, columns, strict=True)
            }
        )

    def _check_multiline_cell(self, cell: str, row_number: int) -> None:
        """Raise _MalformedRowError if the multiline `cell` is several rows joined by an unpaired quotation mark."""
        separator, newline_count = self.fields.separator, cell.count("\n")
        if self.width < 2 or cell.count(separator) != newline_count * (self.width - 1):
            return
        inner_fields = re.split(f"[{re.escape(separator)}\n]", cell)
        has_numbers = any(re.fullmatch(r"-?[\d.,]+\s*", field) for field in inner_fields[1:-1])
        if not inner_fields[0].strip() or (has_numbers and len(inner_fields) > 4):
            raise _MalformedRowError(
                row_number,
                f"opens a quote that swallows the next {format_count(newline_count, 'line')}. If it is a ditto mark, "
                f"write the value out; {_NO_QUOTES_HINT}.",
            )

    def _format_field_count_error(self, field_count: int) -> str:
        column_count = len(self.header.names)
        separator = self.fields.separator
        if self.fields.aligned:
            hint = (
                "In aligned text, write NA for a blank, and put quotes round any value that holds spaces. "
                f"If the table has ended by then, pass {format_option('skip_footer', 'ROWS')}."
            )
        elif field_count > column_count:
            hint = f"Put quotes round any value that holds {separator!r}, such as a number with thousands marked."
        else:
            hint = (
                "The file may be cut off, or end in a note: mend the row, or pass "
                f"{format_option('skip_footer', 'ROWS')}."
            )
        if field_count == column_count + 1 == self.width:
            hint += f" If each row starts with a name that has no heading, pass {format_flag('row_names')}."
        return (
            f"has {format_count(field_count, 'field')}, "
            f"but the table has {format_count(column_count, 'column')}. {hint}"
        )


def _read_complete_lines(file: BinaryIO, rewind_bytes: int, size: int) -> bytes:
    """Read from `rewind_bytes` back to the first line end after `size` more bytes. One read avoids concatenation."""
    position = file.tell()
    file.seek(min(position + size, file.seek(0, io.SEEK_END)))
    end = file.tell() + len(file.readline())
    file.seek(position - rewind_bytes)
    return file.read(end - position + rewind_bytes)


def _count_character(data: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _has_leading_zeros(data: bytes, separator: str) -> bool:
    """Whether any field has a leading zero, as in 02134, which numeric parsing would lose."""
    first_block, block_size = np.frombuffer(b"\n" + data[:2], np.uint8), 1 << 18  # in blocks that stay in the cache
    blocks = [
        first_block,
        *(np.frombuffer(data, np.uint8)[i : i + block_size + 2] for i in range(0, len(data), block_size)),
    ]
    for block in blocks:
        preceding_bytes = block[:-2]
        field_start_mask = (preceding_bytes <= ord('"')) | (preceding_bytes == ord(separator))
        if (field_start_mask & (block[1:-1] == ord("0")) & (block[2:] - np.uint8(ord("0")) < 10)).any():
            return True
    return False


def _find_last_lines_offset(data: bytes, line_count: int) -> int:
    """Return the byte offset of the last `line_count` lines, or of fewer if they are very long."""
    start = len(data)
    for _ in range(line_count + 1):
        start = data.rfind(b"\n", 0, start)
        if start < 0 or (len(data) - start > LOOKAHEAD_BYTES and line_count == _FOOTER_LINES):
            break
    return start + 1


def _has_padded_quotes(data: bytes, separator: str) -> bool:
    """Whether a space precedes a cell's opening quote, which Polars would then parse as part of the text."""
    padded_quote = f'{separator} "'.encode()
    escaped_separator = re.escape(separator).encode()
    return padded_quote in data and padded_quote in re.sub(rb'(?<![^\n%s])(?:"[^"]*")+' % escaped_separator, b"", data)


def _has_blanks(cells: pl.Series) -> bool:
    return not _is_certainly_non_blank(cells) and (cells.has_nulls() or (cells.str.strip_chars() == "").any())


def _is_certainly_non_blank(cells: pl.Series) -> bool:
    """Fast check: `cells` has no blank if it has no null and every string starts with a visible ASCII character."""
    if cells.has_nulls():
        return False
    return cells.dtype != pl.String or (str(cells.min()) >= "!" and str(cells.max()) < "\x7f")


def _compute_empty_row_mask(frame: pl.DataFrame) -> pl.Series:
    empty_mask = pl.repeat(True, len(frame), eager=True)
    for cells in frame:
        empty_mask &= (cells.str.strip_chars() == "").fill_null(True) if cells.dtype == pl.String else cells.is_null()
        if not empty_mask.any():
            break
    return empty_mask
