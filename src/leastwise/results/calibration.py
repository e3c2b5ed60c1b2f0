"""Prediction intervals from held-out residuals, which assume neither normality nor constant variance.

The residual scale is fitted as a piecewise linear function of the prediction, and the interval is that scale times
quantiles of the scaled residuals. With enough rows, each range of predictions has its own quantiles. See Lei and others
(2018), "Distribution-free predictive inference for regression".
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leastwise.errors import check_consistency
from leastwise.numerics.sampling import select_bottom_k

MAX_HELD_OUT_ROWS = 50_000
MIN_HELD_OUT_ROWS = 10
_MAX_BINS, _ROWS_PER_BIN = 30, 60
_MAX_GROUPS, _ROWS_PER_GROUP = 15, 700
_QUANTILE_COUNT = 41


class HeldOutPredictions(NamedTuple):
    """A sample of held-out rows, on the model's scale."""

    positions: np.ndarray
    fitted: np.ndarray
    actual: np.ndarray
    precision_weights: np.ndarray
    frequency_weights: np.ndarray

    def draw_sample(self) -> HeldOutPredictions:
        finite_indices = np.flatnonzero(np.isfinite(self.fitted) & np.isfinite(self.actual))
        selected = finite_indices[select_bottom_k(self.positions[finite_indices], MAX_HELD_OUT_ROWS)]
        return HeldOutPredictions(*(values[selected] for values in self))

    def merge(self, other: HeldOutPredictions) -> HeldOutPredictions:
        merged = HeldOutPredictions(*map(np.concatenate, zip(self, other, strict=True)))
        return merged.draw_sample() if len(merged.positions) > 2 * MAX_HELD_OUT_ROWS else merged


class IntervalOffsets(NamedTuple):
    """Offsets from a prediction to the ends of its interval, given at `fitted` and interpolated linearly."""

    fitted: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def interpolate_offsets(self, fitted: np.ndarray) -> np.ndarray:
        return np.array([np.interp(fitted, self.fitted, offsets) for offsets in (self.lower, self.upper)])


@dataclass(frozen=True)
class CalibrationGroup:
    fitted: float  # median prediction
    rows: int
    quantiles: tuple[float, ...]  # of its scaled residuals, at `_compute_normal_scores(rows)`

    def compute_quantile(self, probability: float) -> float:
        from scipy.special import ndtr, ndtri, stdtrit

        scores, score = _compute_normal_scores(self.rows), ndtri(probability)
        if abs(score) <= scores[-1]:
            return float(np.interp(score, scores, self.quantiles))
        # Beyond the observed quantiles, extrapolate the most extreme one with the tail of a t distribution.
        median = self.quantiles[_QUANTILE_COUNT // 2]
        end = -1 if score > 0 else 0
        tail_ratio = stdtrit(self.rows - 1, probability) / stdtrit(self.rows - 1, ndtr(scores[end]))
        return float(median + tail_ratio * (self.quantiles[end] - median))


@dataclass(frozen=True)
class Calibration:
    fitted: tuple[float, ...]  # the median prediction of each bin
    sizes: tuple[float, ...]  # its mean absolute error, in a row of weight 1
    groups: tuple[CalibrationGroup, ...]

    def __post_init__(self) -> None:
        are_complete = all(len(group.quantiles) == _QUANTILE_COUNT and group.rows > 1 for group in self.groups)
        check_consistency(self.groups and are_complete and len(self.fitted) == len(self.sizes) > 0)

    @classmethod
    def from_held_out(cls, held_out: HeldOutPredictions | None) -> Calibration | None:
        """Return None if `held_out` has fewer than MIN_HELD_OUT_ROWS rows."""
        if held_out is None or len((held_out := held_out.draw_sample()).positions) < MIN_HELD_OUT_ROWS:
            return None
        row_indices = _expand_frequency_weights(held_out.frequency_weights)
        fitted = held_out.fitted[row_indices]
        errors = ((held_out.actual - held_out.fitted) * np.sqrt(held_out.precision_weights))[row_indices]
        bins = _split_into_bins(fitted, _ROWS_PER_BIN, _MAX_BINS)
        medians = [float(np.median(fitted[bin_indices])) for bin_indices in bins]
        error_scales = np.array([np.abs(errors[bin_indices]).mean() for bin_indices in bins])
        error_scales = np.maximum(error_scales, 1e-6 * error_scales.max() or 1.0)
        scaled = errors / np.interp(fitted, medians, error_scales)
        groups = (
            CalibrationGroup(
                float(np.median(fitted[bin_indices])), len(bin_indices), _compute_quantiles(scaled[bin_indices])
            )
            for bin_indices in _split_into_bins(fitted, _ROWS_PER_GROUP, _MAX_GROUPS)
        )
        return cls(tuple(medians), tuple(error_scales.tolist()), tuple(groups))

    def compute_interval_offsets(self, level: float) -> IntervalOffsets:
        medians = [group.fitted for group in self.groups]
        lower, upper = (
            self.sizes * np.interp(self.fitted, medians, [group.compute_quantile(probability) for group in self.groups])
            for probability in ((1 - level) / 2, (1 + level) / 2)
        )
        return IntervalOffsets(np.array(self.fitted), np.minimum(lower, 0.0), np.maximum(upper, 0.0))


def _split_into_bins(fitted: np.ndarray, bin_size: int, max_bins: int) -> list[np.ndarray]:
    """Split the row indices by `fitted` into bins of about equal size. Equal predictions share a bin."""
    order = fitted.argsort(kind="stable")
    bin_count = min(max(len(fitted) // bin_size, 1), max_bins)
    edges = fitted[order][np.arange(1, bin_count) * len(fitted) // bin_count]
    cuts = [0]
    for cut in np.searchsorted(fitted[order], edges).tolist():
        if 2 * (cut - cuts[-1]) >= bin_size:
            cuts.append(cut)
    return np.split(order, cuts[1:])


def _compute_normal_scores(row_count: int) -> np.ndarray:
    """Return equally spaced normal scores, up to that of the most extreme of `row_count` rows."""
    from scipy.special import ndtri

    return np.linspace(-1, 1, _QUANTILE_COUNT) * -ndtri(1 / (row_count + 1))


def _compute_quantiles(values: np.ndarray) -> tuple[float, ...]:
    """Use Weibull plotting positions: a new value is below the k-th of n with probability k / (n + 1)."""
    from scipy.special import ndtr

    return tuple(np.quantile(values, ndtr(_compute_normal_scores(len(values))), method="weibull").tolist())


def _expand_frequency_weights(frequency_weights: np.ndarray) -> np.ndarray:
    """Repeat each row index by its frequency weight, scaled down if the total exceeds MAX_HELD_OUT_ROWS."""
    cumulative_weights = frequency_weights.cumsum()
    sample_size = int(min(cumulative_weights[-1], MAX_HELD_OUT_ROWS))
    return np.searchsorted(cumulative_weights, (np.arange(sample_size) + 0.5) * cumulative_weights[-1] / sample_size)
