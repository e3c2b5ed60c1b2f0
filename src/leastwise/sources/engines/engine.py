"""The execution interface: map a function over batches of rows, and merge the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from leastwise.sources.batch import RawBatch
from leastwise.sources.engines.versions import FileVersion
from leastwise.sources.formats.spool import FrameCache
from leastwise.sources.formats.table import ScanOptions, TableMetadata

T = TypeVar("T")


@dataclass(frozen=True)
class Scan:
    """The options of one pass over one table."""

    scan_options: ScanOptions
    totals: tuple[int, ...] = ()  # indices of total rows: dropped, or flagged if `reading.aligned`
    cache: FrameCache | None = None  # of a text file
    will_rescan: bool = False


Scans = Sequence[Scan | None]  # for each table, or None to skip it


class Engine(ABC):
    tables: Sequence[TableMetadata]
    versions: Mapping[Path, FileVersion | None] = {}  # of the input files when opened; a change is an error
    ordered = True  # whether `reduce` merges only adjacent batches, in row order

    @property
    def size(self) -> int | None:
        """The approximate row count, if known."""
        sizes = [table.size for table in self.tables]
        return None if None in sizes else sum(filter(None, sizes))

    @abstractmethod
    def map_reduce(self, scans: Scans, map_batch: Callable[[RawBatch], T]) -> T:
        """Apply `map_batch` to every batch, of which there is at least one, and merge the results."""

    @abstractmethod
    def map_to_frame(self, scans: Scans, map_batch: Callable[[RawBatch], pl.DataFrame]) -> Any:
        """Return the rows that `map_batch` computes from the batches, in the engine's native frame type."""

    def in_fixed_order(self, scans: Scans) -> Engine:
        """Return an engine of these columns whose rows come in the same order on every pass."""
        return self
