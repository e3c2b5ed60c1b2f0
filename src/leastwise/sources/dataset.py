"""The interface to all data: map a function over typed batches, and merge the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from leastwise.sources.batch import Batch, ColumnIssue, ReadRequest, TrainingFormat
from leastwise.sources.names import Header

T = TypeVar("T")


class ValueRange(NamedTuple):
    """A minimum and a maximum. The empty range is (inf, -inf)."""

    low: float
    high: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> ValueRange:
        """Return the range of `values`, ignoring NaN."""
        return cls(float(np.fmin.reduce(values, initial=np.inf)), float(np.fmax.reduce(values, initial=-np.inf)))

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def size(self) -> float:
        """The maximum absolute value."""
        return max(-self.low, self.high)

    def contains(self, other: ValueRange) -> bool:
        return self.low <= other.low and other.high <= self.high

    def merge(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))


Ranges = Mapping[str, ValueRange]  # by column


class Dataset(ABC):
    """Re-readable typed batches, for one job."""

    header: Header
    row_count: int | None = None  # approximate row count, if known
    is_in_memory = False
    is_on_host = True  # False on a GPU, which computes only the sufficient statistics
    is_ordered = True  # whether `reduce` merges only adjacent batches, in row order

    @abstractmethod
    def map_reduce(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> T:
        """Apply `map_batch` to every batch, of which there is at least one, and merge the results."""

    def fix_row_order(self, request: ReadRequest) -> None:  # noqa: B027 (arrays have one order)
        """Make every later pass over the columns of `request` return rows in the same order, or raise."""

    def find_missing_codes(self, request: ReadRequest, ranges: Ranges) -> dict[str, ColumnIssue]:
        """Return an issue for each column whose range in `ranges` suggests a missing-value code such as -999."""
        return {}

    def training_format(self, request: ReadRequest) -> TrainingFormat:
        """Return the format of the columns of `request`."""
        return request.training_format

    def list_notes(self) -> list[str]:
        """Return notes on what was inferred while reading."""
        return []
