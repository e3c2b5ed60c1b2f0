"""A sample of a few thousand rows, independent of batch boundaries, for searches too costly on a whole table."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.numerics.sampling import select_bottom_k
from leastwise.sources.batch import Batch, BatchLocation
from leastwise.sources.parsing.text import to_enum

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 300, 4_000
_MAX_SAMPLE_VALUES = 2_000_000


@dataclass(frozen=True, eq=False)
class RowSample:
    size: int  # at most
    positions: np.ndarray  # in order
    cells: pl.DataFrame  # with levels as text, since each batch has its own codes
    timing: pl.DataFrame

    @classmethod
    def from_batch(cls, batch: Batch, index: np.ndarray, size: int | None = None) -> RowSample:
        """Sample at most `size` of the rows of `batch` at `index`."""
        size = size or min(max(_MAX_SAMPLE_VALUES // len(batch.columns), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        selected_indices = index[select_bottom_k(batch.location.start + index, size)]
        return cls(
            size,
            batch.location.start + selected_indices,
            _gather_frame(batch.columns, selected_indices),
            _gather_frame(batch.timing, selected_indices),
        )

    def merge(self, other: RowSample) -> RowSample:
        positions = np.concatenate([self.positions, other.positions])
        selected_indices = select_bottom_k(positions, self.size)
        cells, timing = pl.concat([self.cells, other.cells]), pl.concat([self.timing, other.timing])
        return RowSample(
            self.size,
            positions[selected_indices],
            cells[selected_indices],
            timing[selected_indices] if timing.width else timing,
        )

    def batch(self) -> Batch:
        return Batch(
            _to_batch_columns(self.cells), len(self.positions), BatchLocation(0), timing=_to_batch_columns(self.timing)
        )


def _gather_frame(columns: Mapping[str, pl.Series], selected_indices: np.ndarray) -> pl.DataFrame:
    table = pl.DataFrame({name: values.gather(selected_indices) for name, values in columns.items()})
    return table.with_columns(pl.col(pl.Enum).cast(pl.String))


def _to_batch_columns(table: pl.DataFrame) -> dict[str, pl.Series]:
    return {series.name: to_enum(series) if series.dtype == pl.String else series for series in table}
