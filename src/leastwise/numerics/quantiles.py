"""A mergeable quantile sketch. It stores every unique value up to its capacity, and bins them beyond that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SKETCH_BIN_COUNT = 50_000


@dataclass(frozen=True, eq=False)
class QuantileSketch:
    runs: tuple[tuple[np.ndarray, np.ndarray], ...]  # pairs of unique values and their counts
    capacity: int  # maximum number of stored values
    is_exact: bool = True

    @classmethod
    def from_values(cls, values: np.ndarray, frequency_weights: np.ndarray | None, capacity: int) -> QuantileSketch:
        if frequency_weights is None:
            return cls((np.unique(values, return_counts=True),), capacity)
        return cls((_merge_runs([(values, frequency_weights)]),), capacity)

    def merge(self, other: QuantileSketch) -> QuantileSketch:
        runs = (*self.runs, *other.runs)
        is_exact = self.is_exact and other.is_exact
        if sum(len(values) for values, _ in runs) <= self.capacity:
            return QuantileSketch(runs, self.capacity, is_exact)
        values, counts = _merge_runs(runs)
        if 2 * len(values) <= self.capacity:
            return QuantileSketch(((values, counts),), self.capacity, is_exact)
        return QuantileSketch((_compress_to_bins(values, counts),), self.capacity, is_exact=False)

    def get_unique_values(self) -> np.ndarray:
        values, _ = _merge_runs(self.runs)
        return values

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Interpolate between the sorted values, as R's type 7."""
        values, counts = _merge_runs(self.runs)
        cumulative_counts = counts.cumsum()
        ranks = probabilities * (cumulative_counts[-1] - 1)
        below, above = (
            values[np.searchsorted(cumulative_counts, rank, "right")] for rank in (np.floor(ranks), np.ceil(ranks))
        )
        return below + ranks % 1 * (above - below)


def _merge_runs(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    values, indices = np.unique(np.concatenate([values for values, _ in runs]), return_inverse=True)
    return values, np.bincount(indices, np.concatenate([counts for _, counts in runs]), len(values))


def _compress_to_bins(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep values at equally spaced ranks, and the minimum and maximum. Add other counts to the nearest kept one."""
    cumulative_counts = counts.cumsum()
    bin_centers = np.searchsorted(
        cumulative_counts, (np.arange(SKETCH_BIN_COUNT) + 0.5) * cumulative_counts[-1] / SKETCH_BIN_COUNT
    )
    kept = np.unique([0, *bin_centers, len(values) - 1])
    starts = np.append(0, (kept[:-1] + kept[1:]) // 2 + 1)
    return values[kept], np.add.reduceat(counts, starts)
