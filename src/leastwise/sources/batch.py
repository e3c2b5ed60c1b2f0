"""Batches of rows, and the read request of one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from leastwise.formatting import format_list
from leastwise.numerics.double_double import Array
from leastwise.sources.options import ColumnType

PARTITION_STRIDE = 1 << 40  # on Dask and Spark, the rows of partition i have positions from (i + 1) * PARTITION


@dataclass(frozen=True)
class ColumnFormat:
    """The format of one column of the training data."""

    unit: str = ""
    decimal: str | None = None
    date_order: str | None = None
    clock: str | None = None
    latest_year: int | None = None
    stored_as: Literal["packed", "serial"] | None = None  # of dates that were numbers, as 20230403 or 45019
    has_zone: bool = False  # of dates whose local clock may not be UTC
    missing_tokens: tuple[str, ...] = ()  # tokens such as NA that meant missing
    level_tokens: tuple[str, ...] = ()  # tokens such as NA that were category levels


@dataclass(frozen=True)
class TrainingFormat:
    """The format of the training data, for parsing new data consistently."""

    missing_values: tuple[str, ...] = ()
    columns: dict[str, ColumnFormat] = field(default_factory=dict)

    def get_column_format(self, name: str) -> ColumnFormat:
        return self.columns.get(name, ColumnFormat())


class RescanHint(Enum):
    """Whether a job will read the same columns again."""

    NEVER = auto()  # so this pass needs no fingerprint
    MAYBE = auto()
    SURELY = auto()  # so the parsed columns are worth caching


@dataclass(frozen=True)
class ReadRequest:
    """The columns that a pass needs, and how to read them."""

    column_types: Mapping[str, ColumnType]
    optional: frozenset[str] = frozenset()  # columns that the data may lack
    training_format: TrainingFormat = TrainingFormat()
    unencoded_columns: frozenset[str] = (
        frozenset()
    )  # categorical columns that may stay integers or strings, for label_keys.py
    width: int = 0  # values that `map_batch` derives from each row; determines the batch size
    reads_all_columns: bool = False  # read every column, not only those needed
    rescan_hint: RescanHint = RescanHint.MAYBE
    is_lenient: bool = False  # set unparsable cells to null, and report them in `Batch.faults`
    local_time_columns: frozenset[str] = frozenset()  # date columns that are also needed in local time
    fixed_width: int | None = None  # passes with the same value split the rows into the same batches


@dataclass(frozen=True)
class ColumnIssue:
    """Why a column is unusable, as a short and a full message."""

    brief: str
    message: str  # the error message, with its remedy

    def merge(self, other: ColumnIssue) -> ColumnIssue:
        return self


@dataclass(frozen=True)
class BatchLocation:
    """The location of a batch in its source."""

    start: int  # the position of its first row
    table: int = 0
    table_start: int = 0  # the position of that table's first row
    file: str | None = None  # the table's name, where there are several

    def describe(self, row: int) -> str:
        if self.file is None:
            return f"data row {format_row_position(self.start + row)}"
        return f"data row {self.start + row - self.table_start + 1} of {self.file}"


@dataclass(frozen=True, eq=False)
class RawBatch:
    """A batch of one table's rows, before conversion."""

    cells: pl.DataFrame
    location: BatchLocation
    totals: np.ndarray | None = None  # mask of total rows, if they were kept to align output with input


class Arrays(NamedTuple):
    features: Array
    target: Array
    weights: Array | None


@dataclass(frozen=True, eq=False)
class Batch:
    columns: Mapping[str, pl.Series]  # those requested, converted
    row_count: int
    location: BatchLocation
    original: pl.DataFrame = field(default_factory=pl.DataFrame)  # the rows as they were read
    totals: np.ndarray | None = None  # mask of total rows, whose cells count as missing
    issues: Mapping[str, ColumnIssue] = field(default_factory=dict)
    arrays: Arrays | None = None  # in place of columns
    timing: Mapping[str, pl.Series] = field(default_factory=dict)  # of a series, the time and any panel
    local_times: Mapping[str, pl.Series] = field(
        default_factory=dict
    )  # local times of requested dates that have a zone

    def get_local_times(self, name: str) -> pl.Series:
        return self.local_times.get(name, self.columns[name])


def format_row_position(position: int) -> str:
    partition, row = divmod(int(position), PARTITION_STRIDE)
    return f"{row + 1} of partition {partition - 1}" if partition else str(row + 1)


def format_row_positions(positions: Sequence[int]) -> str:
    return f"data row{'s' * (len(positions) > 1)} {format_list(map(format_row_position, positions), most=5)}"
