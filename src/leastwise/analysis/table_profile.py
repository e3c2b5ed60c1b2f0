"""One pass that profiles every column of a table, allowing for missing values.

Each pair of numeric columns is measured on the rows that have both. Means, squares and products about the means merge
as in `numerics/weighted_moments.py`, which avoids cancellation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis.row_sample import RowSample
from leastwise.design.rows import CodedCategory
from leastwise.sources.batch import Batch, ColumnIssue
from leastwise.sources.threads import merge

MAX_PROFILED_LEVELS = 100


@dataclass(frozen=True, eq=False)
class PairwiseMoments:
    """Moments of each column (the row) over the data rows in which another (the column) is present too."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    products: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> PairwiseMoments:
        present = np.isfinite(values)
        low = values.min(axis=1, where=present, initial=np.inf)
        high = values.max(axis=1, where=present, initial=-np.inf)
        means = values.sum(axis=1, where=present) / np.maximum(present.sum(axis=1), 1)
        shift = np.where(low <= high, np.clip(means, low, high), 0.0)[:, None]  # exact for a constant
        centred = np.where(present, values - shift, 0.0)
        mask = present.astype(float)
        count, sums = mask @ mask.T, centred @ mask.T
        mean = sums / np.maximum(count, 1)
        squares = centred**2 @ mask.T - sums * mean
        products = centred @ centred.T - sums * mean.T
        return cls(count, mean + shift, squares, products, low, high)

    def merge(self, other: PairwiseMoments) -> PairwiseMoments:
        count = self.count + other.count
        mean_difference = other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return PairwiseMoments(
            count=count,
            mean=self.mean + mean_difference * share,
            squares=self.squares + other.squares + mean_difference**2 * self.count * share,
            products=self.products + other.products + mean_difference * mean_difference.T * self.count * share,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
        )

    def compute_correlations(self) -> np.ndarray:
        norms = np.sqrt(np.where(self.squares > 1e-24 * self.count * self.mean**2, self.squares, np.nan))
        return np.clip(self.products / (norms * norms.T), -1, 1)


class _LevelSums(NamedTuple):
    rows: float  # those with a target
    target: float


@dataclass(frozen=True, eq=False)
class LevelProfile:
    sums: dict[str, _LevelSums] | None  # None above MAX_PROFILED_LEVELS levels

    @classmethod
    def from_codes(cls, coded: CodedCategory, target: np.ndarray) -> LevelProfile:
        level_count, is_present = len(coded.levels), np.isfinite(target)
        if level_count > MAX_PROFILED_LEVELS:
            return cls(None)
        counts, totals = (
            np.bincount(coded.codes, weights, level_count)[:level_count]
            for weights in (is_present, np.where(is_present, target, 0))
        )
        return cls(dict(zip(coded.levels, map(_LevelSums, counts, totals, strict=True), strict=True)))

    def merge(self, other: LevelProfile) -> LevelProfile:
        if self.sums is None or other.sums is None or len(self.sums.keys() | other.sums.keys()) > MAX_PROFILED_LEVELS:
            return LevelProfile(None)
        return LevelProfile(merge(self.sums, other.sums))

    def compute_correlation_ratio(self, total_sum_of_squares: float) -> float | None:
        """Return the square root of the between-level sum of squares over `total_sum_of_squares`."""
        counts, totals = np.array(list((self.sums or {}).values())).reshape(-1, 2).T
        if not total_sum_of_squares > 0 or np.count_nonzero(counts) < 2:
            return None
        mean_differences = totals / np.maximum(counts, 1) - totals.sum() / counts.sum()
        return float(np.sqrt(min(counts @ mean_differences**2 / total_sum_of_squares, 1)))


class TableProfile(NamedTuple):
    rows: int
    blocks: tuple[PairwiseMoments, ...]
    levels: dict[str, LevelProfile]
    missing_counts: dict[str, int]  # of each category
    non_unit_step_counts: dict[str, int]  # for each numeric column, how often it does not rise by exactly 1
    issues: Mapping[str, ColumnIssue]
    codes: dict[str, LevelProfile]  # of the numeric columns that may be codes
    non_integer_counts: dict[str, int]  # how many values of each of those are not integers
    sample: RowSample | None


@dataclass(frozen=True)
class TableProfiler:
    blocks: Sequence[Sequence[str]]  # numeric columns are paired only within each of these
    target: str | None
    codes: Sequence[str]
    sample_filter: Callable[[Batch], np.ndarray] | None  # the mask of rows to sample from; None for no sample

    def __call__(self, batch: Batch) -> TableProfile:
        blocks, target = self.blocks, self.target
        moments, non_unit_step_counts = [], dict[str, int]()
        for block in blocks:
            values = np.array([batch.columns[name].to_numpy() for name in block]).reshape(len(block), batch.row_count)
            moments.append(PairwiseMoments.from_values(values))
            with np.errstate(invalid="ignore"):
                non_unit_step_counts |= zip(block, np.count_nonzero(np.diff(values) != 1, axis=1).tolist(), strict=True)
        target_values = batch.columns[target].to_numpy() if target else np.zeros(batch.row_count)
        texts = {name: values for name, values in batch.columns.items() if values.dtype == pl.Enum}
        levels = {
            name: LevelProfile.from_codes(CodedCategory.from_values(values, "text"), target_values)
            for name, values in texts.items()
        }
        missing_counts = {name: values.null_count() for name, values in texts.items()}
        codes, non_integer_counts = {}, {}
        for name in self.codes:
            code_values = batch.columns[name].fill_nan(None)
            is_low_cardinality = code_values.n_unique() <= MAX_PROFILED_LEVELS + 1
            codes[name] = (
                LevelProfile.from_codes(CodedCategory.from_values(code_values, "number"), target_values)
                if is_low_cardinality
                else LevelProfile(None)
            )
            non_integer_counts[name] = int((code_values % 1 != 0).sum())
        sample = (
            None
            if self.sample_filter is None
            else RowSample.from_batch(batch, np.flatnonzero(self.sample_filter(batch)))
        )
        return TableProfile(
            batch.row_count,
            tuple(moments),
            levels,
            missing_counts,
            non_unit_step_counts,
            batch.issues,
            codes,
            non_integer_counts,
            sample,
        )
