"""Whether a linear relation among columns holds to within their rounding.

Small residuals are no proof: a precise experiment has them too. Rounding errors are uniform, so they reach half a
step and never exceed it. Measurement noise that stays within that bound is concentrated near zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

MIN_INLIER_SHARE = 0.95  # of the rows: a fee may be waived or mistyped in a few
_POWERS_OF_TEN = 10.0 ** np.arange(12, -13, -1)
_FLOAT32_ERROR = 3e-7
# Shares of the interquartile range, since a large offset would otherwise hide real noise.
_MAX_FLOAT32_ERROR, _MAX_FLOAT64_ERROR = 1e-5, 1e-7
_MIN_DISTINCT_VALUES = 20
_MAX_VARIABLES = 6  # with more, only the first alone or all together are tested as rounded

type Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Variable:
    """A column's finite values, and the transform under which the relation is linear."""

    raw: np.ndarray
    transform: Transform = np.positive

    @cached_property
    def values(self) -> np.ndarray:
        return self.transform(self.raw)

    @cached_property
    def float_error(self) -> np.ndarray:
        magnitudes = np.abs(self.raw)
        share = _MAX_FLOAT32_ERROR if _is_float32(self.raw) else _MAX_FLOAT64_ERROR
        limit = share * compute_iqr(self.raw) + 1e-14 * magnitudes
        return self.propagate_error(np.minimum(_FLOAT32_ERROR * (magnitudes + np.median(magnitudes)), limit))

    def propagate_error(self, error: np.ndarray) -> np.ndarray:
        """Return the largest change in `values` if `raw` changes by `error`."""
        above, below = (np.abs(self.transform(self.raw + sign * error) - self.values) for sign in (1, -1))
        return np.fmax(above, np.where(np.isfinite(below), below, np.nan))

    def estimate_rounding_error(self, sample_size: int) -> np.ndarray:
        """Return half a rounding step, or 0 if the column may hold exact counts or the settings of an experiment."""
        distinct, counts = np.unique(self.raw, return_counts=True)
        steps, spacings = estimate_steps(self.raw), np.diff(distinct)
        if len(distinct) < _MIN_DISTINCT_VALUES:
            max_step = 1e-3 if len(distinct) >= sample_size else 0.0  # replicates imply chosen levels
        else:
            max_step = 0.2 if sample_size >= 100 else 0.02  # coarse rounding takes more rows to tell from noise
        is_regular_grid = not np.ptp(counts) and np.ptp(spacings) <= 1e-6 * spacings.max()
        is_rounded = not is_regular_grid and np.median(steps) <= max_step * compute_iqr(distinct)
        return self.propagate_error(steps / 2) if is_rounded else np.zeros(len(steps))


class LinearFit(NamedTuple):
    slopes: np.ndarray
    residuals: np.ndarray


def fit_trimmed(target: np.ndarray, matrix: np.ndarray, scales: np.ndarray | None = None) -> LinearFit:
    """Fit by least squares, then refit without outliers. Residuals are divided by `scales`."""
    weights = np.ones(len(target)) if scales is None else 1 / scales
    design = np.column_stack([weights, (matrix - np.median(matrix, axis=0)) * weights[:, None]])
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    design, weighted = design / norms, (target - np.median(target)) * weights
    is_inlier = np.ones(len(target), bool)
    for _ in range(6):
        solution = np.linalg.lstsq(design[is_inlier], weighted[is_inlier], rcond=1e-10)[0]
        residuals = weighted - design @ solution
        previous, is_inlier = is_inlier, np.abs(residuals) <= 3 * np.quantile(np.abs(residuals), 0.8)
        if np.array_equal(previous, is_inlier) or np.median(np.abs(residuals)) > 0.2 * weighted.std():
            break
    return LinearFit(solution[1:] / norms[1:], residuals)


def find_rounded_variables(variables: Sequence[Variable]) -> tuple[int, ...] | None:
    """Regress the first variable on the others, and return the indices of those whose rounding explains the residuals.

    The result is empty if the relation is exact, and None if the residuals are anything but rounding errors.
    """
    target, matrix = variables[0].values, np.column_stack([variable.values for variable in variables[1:]])
    initial = fit_trimmed(target, matrix)
    multipliers = np.abs(np.append(1, initial.slopes))
    float_bound = multipliers @ [variable.float_error for variable in variables]
    if not np.all((float_bound > 0) & (float_bound < np.inf)):
        return None
    if np.mean(np.abs(fit_trimmed(target, matrix, float_bound).residuals) <= 1) >= MIN_INLIER_SHARE:
        return ()

    errors = multipliers[:, None] * [variable.estimate_rounding_error(len(target)) for variable in variables]
    for rounded in _list_hypotheses(errors):
        rounding_errors = errors[list(rounded)]
        bound = rounding_errors.sum(axis=0) + float_bound
        if not np.isfinite(bound).all():
            continue
        residuals = fit_trimmed(target, matrix, bound).residuals
        is_inlier = np.abs(residuals) <= 3
        if is_inlier.mean() < MIN_INLIER_SHARE:
            continue
        # A row whose inputs are round numbers may need no rounding, as 3% of 250,000 does not.
        is_informative = is_inlier.copy()
        if len(rounded) == 1:
            inputs = [i for i in range(len(variables)) if i not in rounded]
            digits = (multipliers[i] * variables[i].propagate_error(find_last_digits(variables[i].raw)) for i in inputs)
            is_informative &= np.any([digit < bound for digit in digits], axis=0)
        deviations = np.linalg.norm(rounding_errors, axis=0) / np.sqrt(3)
        standardized = (residuals * bound / deviations)[is_informative]
        if len(variables) > 2:  # published sums and ratios are off by a step in a few rows
            is_inlier &= np.abs(residuals) <= max(np.quantile(np.abs(residuals[is_inlier]), 0.98, method="higher"), 1)
        if _has_unit_variance(standardized, len(variables)) and _fits_within_bounds(
            residuals[is_inlier], matrix[is_inlier], bound[is_inlier]
        ):
            return rounded
    return None


def _list_hypotheses(errors: np.ndarray) -> list[tuple[int, ...]]:
    """Yield each variable that may be rounded, then growing sets of them: the coarsest are likeliest to be exact."""
    candidates = [int(index) for index in np.argsort(np.median(errors, axis=1)) if errors[index].any()]
    singles = [(index,) for index in sorted(candidates)]
    sets = [tuple(candidates[:size]) for size in range(2, len(candidates) + 1)]
    return [*singles, *sets] if len(errors) <= _MAX_VARIABLES else [*singles[:1], *sets[-1:]]


def _has_unit_variance(residuals: np.ndarray, parameter_count: int) -> bool:
    """The limit is about four standard errors of the deviation of uniform errors."""
    df = len(residuals) - parameter_count
    return df < 3 or bool(abs(np.sqrt(residuals @ residuals / df) - 1) <= max(0.15, 2 / np.sqrt(df)))


def _fits_within_bounds(residuals: np.ndarray, matrix: np.ndarray, bound: np.ndarray) -> bool:
    """Return whether some coefficients bring every residual, given in units of `bound`, within ±1."""
    from scipy.optimize import linprog

    basis = np.linalg.qr(np.column_stack([np.ones(len(bound)), matrix - matrix.mean(axis=0)]) / bound[:, None]).Q
    limit = 1.02  # the bounds depend on the estimated slopes
    constraints, limits = np.vstack([basis, -basis]), np.concatenate([limit + residuals, limit - residuals])
    return bool(
        np.abs(residuals).max() <= limit
        or linprog(np.zeros(basis.shape[1]), constraints, limits, bounds=(None, None)).success
    )


def compute_iqr(values: np.ndarray) -> float:
    """Return the interquartile range of the distinct values."""
    return float(np.ptp(np.quantile(np.unique(values), [0.25, 0.75])))


def _shorten_float32(values: np.ndarray) -> np.ndarray:
    """Return the shortest decimals that identify the values as float32."""
    return pl.Series(values).cast(pl.Float32).cast(pl.String).cast(pl.Float64).to_numpy()


def _is_float32(values: np.ndarray) -> bool:
    """Return whether the values could have been stored as float32, in binary or as text."""
    return any(
        np.allclose(values, candidate, rtol=1e-13, atol=0)
        for candidate in (np.float32(values), _shorten_float32(values))
    )


def find_last_digits(values: np.ndarray) -> np.ndarray:
    """Return the power of ten of each value's last non-zero digit."""
    if np.array_equal(values, np.float32(values)) and np.any(values % 1):
        values = _shorten_float32(values)
    scaled = np.abs(values)[:, None] / _POWERS_OF_TEN
    is_whole = np.abs(scaled - scaled.round()) <= 1e-13 * scaled
    return np.where(is_whole.any(axis=1), _POWERS_OF_TEN[is_whole.argmax(axis=1)], _POWERS_OF_TEN[-1])


def estimate_steps(values: np.ndarray) -> np.ndarray:
    """Return each value's rounding step, for a fixed number of either decimals or significant digits."""
    digits = find_last_digits(values)
    magnitudes = 10 ** np.floor(np.log10(np.where(values == 0, digits.min(), np.abs(values))))
    steps: np.ndarray = np.maximum(digits.min(), magnitudes * (digits / magnitudes).min())
    return steps
