"""The rows kept for findings and plots: a seeded sample, and the most extreme."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.analysis.influence import Observations, compute_influence_measures
from leastwise.fitting.fit import FitResult
from leastwise.numerics.lookup import hash_splitmix64

EXTREME_ROW_COUNT = 20  # rows kept for each of: the largest residuals, leverages and Cook's distances


@dataclass(frozen=True, eq=False)
class NotableRows:
    sample_size: int  # rows to sample in addition to the extremes
    positions: np.ndarray
    observed: Observations
    leverage: np.ndarray
    inputs: dict[str, np.ndarray]

    def trim_rows(self) -> NotableRows:
        squares = self.observed.residual**2 * self.observed.weights
        distances = squares * self.leverage / np.maximum(1 - self.leverage, 1e-30) ** 2
        index_sets = [_select_top_k(values, EXTREME_ROW_COUNT) for values in (squares, self.leverage, distances)]
        if self.sample_size:
            index_sets.append(_select_top_k(self._sampling_keys, self.sample_size))
        kept_indices = np.unique(np.concatenate(index_sets))
        inputs = {name: values[kept_indices] for name, values in self.inputs.items()}
        return NotableRows(
            self.sample_size,
            self.positions[kept_indices],
            self.observed.take(kept_indices),
            self.leverage[kept_indices],
            inputs,
        )

    def merge(self, other: NotableRows) -> NotableRows:
        return NotableRows(
            self.sample_size,
            np.concatenate([self.positions, other.positions]),
            Observations(*map(np.concatenate, zip(self.observed, other.observed, strict=True))),
            np.concatenate([self.leverage, other.leverage]),
            {name: np.concatenate([values, other.inputs[name]]) for name, values in self.inputs.items()},
        ).trim_rows()

    def to_frame(self, fit: FitResult, size: float) -> pl.DataFrame:
        """Return the measures, position, weight, sampled, the residual `scaled` by 1 / `size`, and the inputs."""
        sampled = np.zeros(len(self.positions), bool)
        if self.sample_size:
            sampled[_select_top_k(self._sampling_keys, self.sample_size)] = True
        scaled = self.observed.residual * np.sqrt(self.observed.weights) / size
        columns = compute_influence_measures(fit, self.observed, self.leverage)._asdict()
        frame = pl.DataFrame(
            columns
            | {"position": self.positions, "sampled": sampled, "scaled": scaled, "weight": self.observed.weights},
            nan_to_null=True,
        )
        if self.inputs:
            frame = frame.with_columns(inputs=pl.DataFrame(self.inputs, nan_to_null=True).to_struct())
        return frame.sort("position")

    @property
    def _sampling_keys(self) -> np.ndarray:
        return hash_splitmix64(self.positions, 0)


def _select_top_k(values: np.ndarray, count: int) -> np.ndarray:
    if len(values) <= count:
        return np.arange(len(values))
    # The minimum of the maxima of `count` chunks rules out nearly all values, much faster than a partition would.
    lower_bound = values[: len(values) // count * count].reshape(count, -1).max(axis=1).min()
    candidates = np.flatnonzero(~(values < lower_bound))
    return candidates[np.argpartition(values[candidates], -count)[-count:]]
