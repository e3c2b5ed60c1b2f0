"""Monotone segments of the fitted curve along one column, with the other columns at their means."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leastwise.analysis.averages import compute_column_mean, compute_contrast_variances, estimate_contrasts
from leastwise.design.keys import OFFSET, Role
from leastwise.fitting.fit import FitResult
from leastwise.formula.evaluate import Evaluator
from leastwise.numerics.double_double import to_float64

_GRID_SIZE = 201
_MIN_SEGMENT_CHANGE = 0.1  # as a fraction of the curve's range
_MIN_Z_SCORE = 3.0  # standard errors


class MonotoneSegment(NamedTuple):
    """An interval on which a curve is monotone, apart from insignificant fluctuations."""

    start: float
    end: float
    change: float  # on the model's scale
    halfway: float  # where half of `change` is reached


def build_curve_grid(fit: FitResult, name: str) -> np.ndarray:
    """Return a grid over the range of column `name`, with log-spaced points too if max > 10 * min > 0."""
    low, high = fit.equations.statistics.ranges[name]
    linear_grid = np.linspace(low, high, _GRID_SIZE)
    return np.union1d(linear_grid, np.geomspace(low, high, _GRID_SIZE)) if 0 < 10 * low < high else linear_grid


def find_monotone_segments(fit: FitResult, name: str) -> list[MonotoneSegment]:
    """Return the segments along column `name`; none if the curve does not differ significantly from a constant."""
    grid = build_curve_grid(fit, name)
    contrast_matrix, offsets = _build_curve_contrasts(fit, name, grid)
    contrast_matrix -= np.nanmean(contrast_matrix, axis=0)
    curve_values = estimate_contrasts(fit.predictor, contrast_matrix) + offsets
    is_estimable = np.isfinite(curve_values)
    if not is_estimable.any():
        return []
    std_errors = np.sqrt(np.nan_to_num(compute_contrast_variances(fit.inference, contrast_matrix)))
    if fit.inference is None:  # roughly the standard error of a mean of the rows near one knot
        basis_size = max(
            len(fit.design.spec.expand_factor(spline)) for spline in fit.design.spec.splines if name in spline.columns
        )
        std_errors[:] = math.sqrt(fit.predictor.rss / fit.equations.weight * basis_size / fit.equations.rows)
    grid, curve_values, std_errors = grid[is_estimable], curve_values[is_estimable], std_errors[is_estimable]
    segments = []
    for first, last in pairwise(_find_turning_points(curve_values, std_errors)):
        change = curve_values[last] - curve_values[first]
        change_fractions = (curve_values[first : last + 1] - curve_values[first]) / change
        segments.append(
            MonotoneSegment(grid[first], grid[last], change, grid[first + np.argmax(change_fractions >= 0.5)])
        )
    return segments


def _find_turning_points(curve_values: np.ndarray, std_errors: np.ndarray) -> list[int]:
    """Start with all local extrema, and remove the least significant segment until all are significant."""
    signs = np.sign(np.diff(curve_values))
    turning_points = [0, *(np.flatnonzero(signs[1:] != signs[:-1]) + 1).tolist(), len(curve_values) - 1]
    min_change = max(
        _MIN_SEGMENT_CHANGE * np.ptp(curve_values), 1e-12 * np.abs(curve_values).max(), np.finfo(float).tiny
    )
    while len(turning_points) > 1:
        changes = np.diff(curve_values[turning_points])
        if (same_direction := np.flatnonzero(changes[1:] * changes[:-1] > 0)).size:
            del turning_points[same_direction[0] + 1]
            continue
        significance = np.abs(changes) / np.maximum(
            min_change, _MIN_Z_SCORE * np.hypot(std_errors[turning_points][1:], std_errors[turning_points][:-1])
        )
        weakest_index = int(significance.argmin())
        if significance[weakest_index] >= 1:
            break
        del turning_points[weakest_index if weakest_index == 0 else weakest_index + 1]
    # Merge a flat end into the adjacent segment.
    extended = [0, *turning_points[1:-1], len(curve_values) - 1]
    has_same_directions = len(turning_points) > 1 and np.all(
        np.diff(curve_values[turning_points]) * np.diff(curve_values[extended]) > 0
    )
    return extended if has_same_directions else turning_points


def _build_curve_contrasts(fit: FitResult, name: str, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a contrast matrix with a row for each value of `grid`, and the offset at each value."""
    design, statistics, spec = fit.design, fit.equations.statistics, fit.design.spec
    inputs = {
        input_name: np.full(len(grid), compute_column_mean(fit, input_name)) for input_name in spec.numeric_inputs
    }
    evaluator = Evaluator(inputs | {name: grid}, spec.transform_state)
    component_values = {
        component: to_float64(evaluator.evaluate(expr))
        for component, expr in spec.parts.items()
        if name in expr.columns
    }
    shares = {
        text: dict(zip(levels, statistics.compute_level_weights(text, levels) / statistics.weight, strict=True))
        for text, levels in design.levels.items()
    }
    contrast_matrix = np.zeros((len(grid), len(design.keys)))
    for i, key in enumerate(design.keys):
        if key.part.role is Role.TERM and key.part in component_values:
            contrast_matrix[:, i] = component_values[key.part] * math.prod(
                shares[text][level] for text, level in key.cell
            )
    return contrast_matrix, component_values.get(OFFSET, np.zeros(len(grid)))
