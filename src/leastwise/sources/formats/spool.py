"""Temporary copies of inputs that can be read only once, and a cache of parsed frames."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import polars as pl

from leastwise.errors import DataError
from leastwise.sources.formats.table import (
    FormatMetadata,
    ScanOptions,
    Table,
    TableHead,
    format_error_reason,
    split_frame,
    translate_read_errors,
)
from leastwise.sources.names import Header
from leastwise.sources.threads import close_after_job, release_after_job

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 50e6, 2e9  # bytes


class _ScratchDirectory:
    """A temporary directory that is removed when the job that made it ends, or else when it is garbage collected."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="leastwise-")
        self.cleanup = weakref.finalize(self, _remove_directory, self.name, os.getpid())
        release_after_job(self.cleanup)


def _remove_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the finalizer
        shutil.rmtree(directory, ignore_errors=True)


class Spool(Table):
    """Frames kept in temporary Arrow files. Their types may differ."""

    may_change = False

    def __init__(
        self,
        frames: Iterable[pl.DataFrame],
        header: Header | None = None,
        declared: FormatMetadata = Table.format_metadata,
    ) -> None:
        with _translate_write_errors():
            self._directory = _ScratchDirectory()
        self.paths: list[Path] = []
        self.format_metadata, self.size = declared, 0
        for frame in close_after_job(frames):
            header = header or Header(frame.columns)
            if set(frame.columns) != set(header.labels):
                raise DataError(f"The columns change at data row {self.size + 1}. Give every batch the same ones.")
            if len(frame) or not self.paths:
                self._store_frame(frame)
                self.size += len(frame)
        if header is None:
            raise DataError("The data has no rows. If it is a stream that has been read already, open it again.")
        if not self.paths:
            self._store_frame(pl.DataFrame(schema=dict.fromkeys(header.labels, pl.String)))
        self.header = header

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        for path in self.paths:
            yield from split_frame(
                _scan_frame(path).select(pl.selectors.by_name(scan_options.labels)).collect(), scan_options.batch_size
            )

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        frames: list[pl.DataFrame] = []
        row_count = 0
        for frame in self.iterate_frames(scan_options):
            if frames and (row_count >= scan_options.batch_size or frame.schema != frames[0].schema):
                break
            frames.append(frame)
            row_count += len(frame)
        return TableHead(pl.concat(frames), is_complete=row_count == self.size)

    def scan_frames(self) -> pl.LazyFrame:
        parts = list(map(_scan_frame, self.paths))
        enums = {pair for part in parts for pair in part.collect_schema().items() if isinstance(pair[1], pl.Enum)}
        # Enums of different levels have no common type.
        conflicting_labels = [label for label, count in Counter(label for label, _ in enums).items() if count > 1]
        as_categories = pl.selectors.by_name(conflicting_labels).cast(pl.Categorical())
        return pl.concat((part.with_columns(as_categories) for part in parts), how="vertical_relaxed", parallel=False)

    def _store_frame(self, frame: pl.DataFrame) -> None:
        self.paths.append(Path(self._directory.name, f"{len(self.paths)}.arrow"))
        with _translate_write_errors():
            _write_frame(frame, self.paths[-1])


class FrameCache:
    """The frames that one job has parsed from a long text file, so that its later passes need not parse them again."""

    def __init__(self) -> None:
        self.scan_options: ScanOptions | None = None
        self.directory: _ScratchDirectory | None = None
        self.paths: list[Path] = []

    def iterate_frames(self, table: Table, scan_options: ScanOptions, will_rescan: bool) -> Iterator[pl.DataFrame]:
        if scan_options == self.scan_options:
            return (_scan_frame(path).collect() for path in self.paths)
        estimated_bytes = 8 * (table.size or 0) * len(scan_options.labels)
        if will_rescan and _MIN_CACHE_BYTES < estimated_bytes < min(_MAX_CACHE_BYTES, _get_free_disk_bytes() / 4):
            return self._read_and_cache(table, scan_options)
        return table.iterate_frames(scan_options)

    def _read_and_cache(self, table: Table, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        self.scan_options, self.directory, self.paths = None, None, []
        is_complete = True
        for frame in table.iterate_frames(scan_options):
            is_complete = is_complete and self._try_store_frame(frame)
            yield frame
        self.scan_options = scan_options if is_complete else None

    def _try_store_frame(self, frame: pl.DataFrame) -> bool:
        try:
            self.directory = self.directory or _ScratchDirectory()
            self.paths.append(Path(self.directory.name, f"{len(self.paths)}.arrow"))
            _write_frame(frame, self.paths[-1])
        except OSError, pl.exceptions.PolarsError:  # the file itself can still be read
            return False
        return True


def _get_free_disk_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0


class TemporaryCopy:
    """A stream's bytes in a temporary file, until it is removed."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        with _translate_write_errors():
            self._directory = _ScratchDirectory()
            self.path = Path(self._directory.name, "copy")
            with self.path.open("wb") as file:
                while True:
                    with translate_read_errors(name):
                        block = stream.read(1 << 20)
                    if not block:
                        break
                    file.write(block)

    def remove(self) -> None:
        self._directory.cleanup()


def _write_frame(frame: pl.DataFrame, path: Path) -> None:
    # Given the path, Polars would truncate the file, which some file systems take as a sign to send it to the disk.
    with path.open("xb") as file:
        frame.write_ipc(file)


def _scan_frame(path: Path) -> pl.LazyFrame:
    return pl.scan_ipc(path, glob=False)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.PolarsError) as error:
        raise DataError(
            f"Cannot write a temporary copy of the rows: {format_error_reason(error)}. "
            "Free some disk space, or set TMPDIR to a directory that has room."
        ) from None
