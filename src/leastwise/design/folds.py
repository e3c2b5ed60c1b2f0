"""Assigns rows to folds by position or time alone, so that each batch can be assigned independently."""

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import select_usable_rows
from leastwise.design.time.timeline import Timeline
from leastwise.errors import TooFewRows
from leastwise.formatting import format_count
from leastwise.formula.derived import get_source_columns
from leastwise.numerics.accumulators import BufferedAccumulator, create_unique_accumulator
from leastwise.numerics.lookup import KeyIndex, hash_splitmix64
from leastwise.sources.batch import Batch
from leastwise.sources.dataset import Dataset, ValueRange
from leastwise.sources.parsing.label_keys import compute_label_keys, to_labels

_MAX_RUN_LENGTH = 100


@dataclass(frozen=True, eq=False)
class RandomFolds:
    """`folds` folds; or, with `holdout`, that share of the rows in fold 0 and the rest in fold 1."""

    seed: int
    folds: int = 2
    holdout: float | None = None
    clusters: KeyIndex | None = None  # sorted by label; a cluster's index replaces its rows' positions

    def assign(self, rows: DesignBatch) -> np.ndarray:
        if self.clusters is None:
            return self._assign_positions(rows.positions)
        positions, inverse_indices = np.unique(self.clusters.find_indices(rows.clusters[0]), return_inverse=True)
        return self._assign_positions(positions.astype(np.int64))[inverse_indices]

    def _assign_positions(self, positions: np.ndarray) -> np.ndarray:
        """Permute the fold indices within each short run of `positions`, so folds are balanced for any row count."""
        if not len(positions):
            return np.zeros(0, int)
        run_length = self.folds
        if self.holdout is not None:  # long enough to contain one row of the smaller partition
            run_length = min(math.ceil(1 / min(self.holdout, 1 - self.holdout)), _MAX_RUN_LENGTH)
        first_run = positions[0] // run_length
        runs = np.arange(first_run, positions[-1] // run_length + 1)[:, None]
        # One random key per row of a run, plus one for stochastic rounding of the run's holdout count.
        random_keys = hash_splitmix64(runs * (run_length + 1) + np.arange(run_length + 1), self.seed)
        folds = random_keys[:, :run_length].argsort(axis=1)
        if self.holdout is not None:
            folds = folds + random_keys[:, run_length:] / 2.0**64 >= self.holdout * run_length
        return folds.ravel()[positions - first_run * run_length].astype(int)


@dataclass(frozen=True, eq=False)
class TimeFolds:
    """Folds that are contiguous time intervals. Fold 0 is the latest."""

    timeline: Timeline
    times: np.ndarray  # of the rows that have a target
    starts: np.ndarray  # index in `times` at which each interval but the first begins
    holdout: float | None = None

    @classmethod
    def split_evenly(cls, timeline: Timeline, times: np.ndarray, fold_count: int) -> TimeFolds:
        return cls(timeline, times, np.zeros(0, int)).cut(fold_count)

    @classmethod
    def split_forward(cls, timeline: Timeline, times: np.ndarray, folds: int, holdout: float | None) -> TimeFolds:
        """Split the later half of `times` (more if `folds` needs it) into folds, after one training-only interval."""
        folds = 1 if holdout else folds
        holdout_count = math.ceil(round(holdout * len(times), 9)) if holdout else max(len(times) // 2, folds)
        if holdout_count >= len(times):
            raise TooFewRows(
                f"There are only {format_count(len(times), 'period')} in {timeline.label}, too few to hold out "
                f"{holdout_count:,} and train on those before. Hold out fewer, or shuffle the rows with "
                "--no-time (time=False)."
            )
        return cls(timeline, times, len(times) - holdout_count + np.arange(folds) * holdout_count // folds, holdout)

    @property
    def folds(self) -> int:
        return len(self.starts) + 1

    def cut(self, split_count: int) -> TimeFolds:
        """Split each interval into `split_count` intervals."""
        edges = np.array([0, *self.starts, len(self.times)])
        starts = edges[:-1, None] + np.diff(edges)[:, None] * np.arange(split_count) // split_count
        return replace(self, starts=starts.ravel()[1:])

    def assign(self, rows: DesignBatch) -> np.ndarray:
        return self.assign_times(self.timeline.compute_times(rows.batch)[rows.index])

    def select_after_lead(self, rows: DesignBatch, fold: int, lead: int) -> DesignBatch:
        """Return the rows of `fold` at whose time the targets of all earlier folds are known, given `lead`."""
        first_index = self.starts[-1 - fold] + lead - 1
        start_time = self.times[first_index] if first_index < len(self.times) else np.inf
        return rows.take(np.flatnonzero(self.timeline.compute_times(rows.batch)[rows.index] >= start_time))

    def assign_times(self, times: np.ndarray) -> np.ndarray:
        return len(self.starts) - np.searchsorted(self.times[self.starts], times, "right")


def read_target_times(spec: ModelSpec, timeline: Timeline, dataset: Dataset) -> np.ndarray:
    """Return the distinct times of the rows that have a target, which excludes rows to be forecast."""

    def collect_distinct_times(batch: Batch) -> BufferedAccumulator[np.ndarray]:
        times = timeline.compute_times(batch)
        is_known = np.isfinite(np.array([times, *(values.to_numpy() for values in batch.columns.values())])).all(axis=0)
        return create_unique_accumulator(times[is_known])

    return dataset.map_reduce(
        spec.build_request(list(dict.fromkeys(get_source_columns(spec.response)))), collect_distinct_times
    ).compute_total()


def read_validation_times(spec: ModelSpec, timeline: Timeline, dataset: Dataset) -> np.ndarray:
    """Return the times from the table's first to the last usable one, so models with different lags share folds."""

    def compute_time_range(batch: Batch) -> ValueRange:
        return ValueRange.from_values(timeline.compute_times(batch)[select_usable_rows(spec, batch).rows.index])

    times = read_target_times(spec, timeline, dataset)
    return times[times <= dataset.map_reduce(spec.build_request(), compute_time_range).high]


@dataclass(frozen=True, eq=False)
class _DistinctLabels:
    labels: pl.Series

    def merge(self, other: _DistinctLabels) -> _DistinctLabels:
        return _DistinctLabels(pl.concat([self.labels, other.labels]).unique())


def build_cluster_lookup(spec: ModelSpec, dataset: Dataset) -> KeyIndex | None:
    if not spec.clusters:
        return None
    name = spec.clusters[0]

    def collect_labels(batch: Batch) -> _DistinctLabels:
        return _DistinctLabels(to_labels(batch.columns[name].unique()).drop_nulls().cast(pl.String))

    return KeyIndex(compute_label_keys(dataset.map_reduce(spec.build_request([name]), collect_labels).labels.sort()))
