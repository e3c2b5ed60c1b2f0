"""An in-memory sample of the usable rows, over which the formula search makes repeated passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from leastwise.analysis.row_sample import RowSample
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import RowCounts, build_training_rows
from leastwise.fitting.checks import check_rows_remain
from leastwise.numerics.sampling import compute_sampling_keys
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.dataset import Dataset, T

MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 60_000, 5_000
_MAX_SAMPLE_ELEMENTS = 3_000_000


@dataclass(eq=False)
class InMemorySample(Dataset):
    batch: Batch
    usable_row_count: int  # in the full table
    is_complete: bool = False  # whether it has every row of the table, at its original index

    is_in_memory = True

    @classmethod
    def from_dataset(cls, spec: ModelSpec, dataset: Dataset) -> InMemorySample:
        sample_size = min(max(_MAX_SAMPLE_ELEMENTS // len(spec.column_types), _MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        sample, row_counts, usable_count = dataset.map_reduce(
            spec.build_request(), partial(_sample_batch, spec, sample_size)
        )
        check_rows_remain(usable_count, row_counts)
        return cls(
            sample.batch(), usable_count, usable_count == row_counts.read and len(sample.positions) < sample_size
        )

    def map_reduce(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> T:
        return map_batch(replace(self.batch, columns={name: self.batch.columns[name] for name in request.column_types}))

    def to_design_batch(self, spec: ModelSpec) -> DesignBatch:
        return self.map_reduce(spec.build_request(), partial(DesignBatch.from_batch, spec))

    def filter_rows(self, mask: np.ndarray) -> InMemorySample:
        batch, row_indices = self.batch, np.flatnonzero(mask)
        columns, timing = (
            {name: column[row_indices] for name, column in named_columns.items()}
            for named_columns in (batch.columns, batch.timing)
        )
        return InMemorySample(
            replace(batch, columns=columns, row_count=len(row_indices), timing=timing), len(row_indices)
        )

    def subsample_rows(self, row_count: int) -> InMemorySample:
        """Return a subsample of about `row_count` rows, or this sample if it is no larger."""
        if self.batch.row_count <= row_count:
            return self
        return self.filter_rows(
            compute_sampling_keys(np.arange(self.batch.row_count)) < row_count / self.batch.row_count
        )


def _sample_batch(spec: ModelSpec, sample_size: int, batch: Batch) -> tuple[RowSample, RowCounts, int]:
    rows, row_counts = build_training_rows(spec, batch, extended=False)
    return RowSample.from_batch(batch, rows.index, sample_size), row_counts, rows.total
