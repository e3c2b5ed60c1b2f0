"""Re-readable tables of raw cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from leastwise.errors import DataError
from leastwise.formatting import escape_unprintable
from leastwise.sources.names import Header

# In a text column, this prefix marks a cell whose type the format specifies: a stored number among numbers entered as
# text, or a quoted "NA" among unquoted ones. It is a Unicode noncharacter, reserved for internal use.
LITERAL_PREFIX = "\ufdd0"


@dataclass(frozen=True)
class FormatMetadata:
    """Metadata that a format declares. It takes precedence over inference from the values."""

    decimal: str | None = "."  # the default decimal mark, for ambiguous cells
    has_nulls: bool = True  # whether the format has native nulls, and so needs no missing-value tokens
    missing_tokens: tuple[str, ...] = ()  # the missing-value tokens that the format writes
    categories: frozenset[str] = frozenset()  # categorical columns, in addition to those with a categorical dtype
    value_labels: Mapping[str, Mapping[Any, str]] = field(default_factory=dict)  # by column, then by code
    virtual_columns: frozenset[str] = frozenset()  # pandas index levels that it has no column for; outputs omit them


@dataclass(frozen=True)
class ScanOptions:
    """The columns to read from a table, and the batching and parsing options."""

    labels: Sequence[str]
    batch_size: int = 1 << 16  # the maximum row count of a frame
    threads: int = 1
    aligned: bool = False  # keep the empty rows inside the table
    parse_dtypes: Mapping[str, type[pl.DataType]] = field(default_factory=dict)  # text columns to parse early
    code_candidates: frozenset[str] = frozenset()  # the subset that must stay text if it has leading zeros
    has_fixed_batch_size: bool = False  # split frames at the same rows for any column selection


@dataclass(frozen=True, eq=False)
class TableHead:
    cells: pl.DataFrame
    is_complete: bool  # whether these are all the rows


class TableMetadata(ABC):
    """The properties of a local or distributed table that are known without a scan."""

    header: Header
    format_metadata = FormatMetadata()
    size: int | None = None  # the approximate row count, if known
    notes: Sequence[str] = ()
    supported_options: frozenset[str] = frozenset()  # which of the formats' options apply
    batch_cells = 1 << 22
    keeps_order = True  # whether the rows come in the same order on every pass
    may_change = True  # whether another pass could find other values
    context_column_count = 40  # the number of columns sampled for type inference, in addition to those requested

    @abstractmethod
    def read_head(self, scan_options: ScanOptions) -> TableHead:
        """Return the first rows."""

    def copy_shared_buffers(self) -> None:  # noqa: B027
        """Copy the memory that the caller could still modify."""


class Table(TableMetadata):
    @abstractmethod
    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        """Yield the rows of at least the requested columns, in order, in one frame or more."""

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        frames = self.iterate_frames(scan_options)
        return TableHead(next(frames), is_complete=next(frames, None) is None)


class FrameTable(Table):
    batch_cells = 3 << 22  # its batches are views, so they can be fewer and larger
    may_change = False
    shares_buffers = False  # whether its numeric columns may be views of NumPy arrays

    def __init__(
        self, frame: pl.DataFrame, header: Header | None = None, declared: FormatMetadata = Table.format_metadata
    ) -> None:
        self.frame, self.size = frame.clone(), len(frame)  # a clone copies no data, and hides in-place changes
        self.header = header or Header(frame.columns)
        self.format_metadata = declared

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        return split_frame(self._select_columns(scan_options), scan_options.batch_size, scan_options.threads)

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        selected = self._select_columns(scan_options)
        return TableHead(selected.head(scan_options.batch_size), is_complete=len(selected) <= scan_options.batch_size)

    def copy_shared_buffers(self) -> None:
        if self.shares_buffers:
            row_indices = pl.int_range(len(self.frame), dtype=pl.get_index_type(), eager=True)
            views = (column for column in self.frame if column.dtype.is_numeric() or column.dtype.is_temporal())
            self.frame, self.shares_buffers = self.frame.with_columns(view.gather(row_indices) for view in views), False

    def _select_columns(self, scan_options: ScanOptions) -> pl.DataFrame:
        if len(scan_options.labels) == self.frame.width:
            return self.frame
        return pl.DataFrame({label: self.frame[label] for label in scan_options.labels})


class LazyTable(Table):
    def __init__(
        self,
        lazy: pl.LazyFrame,
        header: Header,
        declared: FormatMetadata = Table.format_metadata,
        keeps_order: bool = True,
    ) -> None:
        self.lazy, self.header, self.format_metadata, self.keeps_order = lazy, header, declared, keeps_order

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        with translate_read_errors(self.header.owner):
            if self.size is not None and self.size <= scan_options.batch_size:  # starting a stream would take longer
                yield self._select_columns(scan_options).collect(engine="in-memory")
                return
            frames = stream_batches(self._select_columns(scan_options), scan_options.batch_size)
            yield from _rebatch_frames(frames, scan_options.batch_size) if scan_options.has_fixed_batch_size else frames

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        with translate_read_errors(self.header.owner):
            cells = self._select_columns(scan_options).head(scan_options.batch_size).collect()
        return TableHead(cells, is_complete=len(cells) < scan_options.batch_size)

    def _select_columns(self, scan_options: ScanOptions) -> pl.LazyFrame:
        # In the table's own order: reordering adds a stage to the query, which buffers many batches.
        requested_labels = set(scan_options.labels)
        if len(requested_labels) == len(self.header.labels):
            return self.lazy
        return self.lazy.select(
            pl.selectors.by_name([label for label in self.header.labels if label in requested_labels])
        )


def split_frame(frame: pl.DataFrame, max_rows: int, thread_count: int = 1) -> Iterator[pl.DataFrame]:
    """Split `frame` into equal slices of at most `max_rows` rows. The slice count is a multiple of `thread_count`."""
    if len(frame) <= max_rows:
        return iter([frame])
    slice_count = thread_count * -(-len(frame) // (max_rows * thread_count))
    return frame.iter_slices(-(-len(frame) // slice_count))


def stream_batches(lazy: pl.LazyFrame, batch_size: int = ScanOptions.batch_size) -> Iterator[pl.DataFrame]:
    """Run a query in batches, of which there is at least one."""
    # Polars' own batches are contiguous, so using them saves a copy; only small ones are joined.
    pending, pending_row_count = [lazy.collect_schema().to_frame()], 0
    for batch in lazy.collect_batches(engine="streaming"):
        pending = [*pending, batch] if pending_row_count else [batch]
        pending_row_count += len(batch)
        if 4 * pending_row_count >= batch_size:
            yield from split_frame(pl.concat(pending), batch_size)
            pending, pending_row_count = [], 0
    if pending:
        yield pl.concat(pending)


def _rebatch_frames(frames: Iterator[pl.DataFrame], batch_size: int) -> Iterator[pl.DataFrame]:
    """Split `frames` every `batch_size` rows, since Polars' batch boundaries may depend on the columns read."""
    pending = next(frames)
    for frame in frames:
        pending = pl.concat([pending, frame])
        while len(pending) > batch_size:
            yield pending.head(batch_size)
            pending = pending.slice(batch_size)
    yield pending


@contextmanager
def translate_read_errors(name: str, *error_types: type[BaseException]) -> Iterator[None]:
    """Convert I/O errors, Polars errors and `error_types` to a DataError about `name`."""
    error_types += (OSError, EOFError, pl.exceptions.PolarsError, pl.exceptions.PanicException)
    try:
        yield
    except DataError:
        raise
    except error_types as error:
        raise DataError(
            f"Cannot read {name}: {format_error_reason(error)}. Check that it is whole, and of the type that it claims."
        ) from None


def format_error_reason(error: BaseException) -> str:
    return escape_unprintable(str(getattr(error, "strerror", None) or error).split("\n")[0][:200].rstrip("."))
