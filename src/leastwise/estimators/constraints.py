"""Least squares with bounds on some coefficients.

In the orthonormal basis the loss is the squared distance from the unconstrained optimum, and each coefficient is a
direction. So the active bounds are found from the bounded coefficients alone. The others are then solved for exactly.
"""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np

from leastwise.design.columns import Design
from leastwise.design.keys import Role
from leastwise.errors import LeastwiseError, require
from leastwise.formatting import format_compact_number, format_data_value, format_list, quote_text, suggest_names
from leastwise.numerics.double_double import Numbers, set_entries, to_double_double, to_float64
from leastwise.numerics.products import compute_extended_dot
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor

_VIOLATION_STANDARD_ERRORS = 3  # standard errors
Bound = tuple[float | None, float | None]


def validate_bounds(bounds: object) -> dict[str, Bound]:
    """Return `bounds` as (low, high) pairs of floats, with None for no limit."""
    usage_message = 'bounds maps terms to a low and a high limit, as in {"tv": (0, None)}.'
    if not isinstance(bounds, Mapping):
        raise LeastwiseError(usage_message)
    validated = {}
    for name, limits in bounds.items():
        require(isinstance(name, str) and isinstance(limits, tuple | list) and len(limits) == 2, usage_message)
        require(all(limit is None or isinstance(limit, Real) for limit in limits), usage_message)
        low, high = (
            float(value if value is not None else limit)
            for value, limit in zip(limits, (-math.inf, math.inf), strict=True)
        )
        is_ordered = low <= high and low < math.inf and high > -math.inf
        require(is_ordered, f"The bounds of {quote_text(name)} must be a low limit and then a high one.")
        validated[name] = (None if math.isinf(low) else low, None if math.isinf(high) else high)
    return validated


class ColumnBounds(NamedTuple):
    """The lower and upper bound of each design column."""

    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def from_design(cls, design: Design, bounds: Mapping[str, Bound], positive: bool, is_fold: bool) -> ColumnBounds:
        """A term's bounds apply to each of its coefficients. `bounds` overrides `positive`.

        Unknown names are ignored if `is_fold`, since a fold may lack a level of the full dataset.
        """
        lows, highs = np.repeat([[-np.inf], [np.inf]], len(design.keys), axis=1)
        if positive:
            lows[[key.part.role is Role.TERM or bool(key.cell) for key in design.keys]] = 0.0
        columns_by_name = {
            label: list(term.columns) for term in design.terms for label in (term.plain_label, term.label)
        }
        columns_by_name |= {name: [i] for i, name in enumerate(design.names) if i >= design.reported_columns.start}
        name = min(bounds.keys() - columns_by_name.keys(), default=None)
        if name is not None and not is_fold:
            raise LeastwiseError(
                f"bounds names {quote_text(name)}, which is not a term of the model. "
                f"{suggest_names(name, columns_by_name, 'terms')}"
            )
        for name in sorted(bounds.keys() & columns_by_name.keys(), key=lambda name: name in design.names):
            low, high = bounds[name]
            lows[columns_by_name[name]] = -np.inf if low is None else low
            highs[columns_by_name[name]] = np.inf if high is None else high
        return cls(lows, highs)

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.lows) | np.isfinite(self.highs)


class BoundedSolution(NamedTuple):
    estimates: Numbers
    columns: tuple[int, ...]  # indices of the columns at a bound
    free_projection: np.ndarray  # projects onto the directions that keep those columns at their bounds


def solve_bounded(unconstrained: Predictor, limits: ColumnBounds) -> BoundedSolution | None:
    """Return the optimum within `limits`, or None if the unconstrained optimum satisfies them."""
    _check_redundancy(unconstrained, limits)
    equations = unconstrained.equations
    bounded = np.flatnonzero(limits.bounded & ~unconstrained.left_out)
    lows, highs = (limits_at_bound[bounded] - unconstrained.coefficients[bounded] for limits_at_bound in limits)
    if np.all((lows <= 0) & (highs >= 0) & (lows < highs)):
        return None
    directions = Inference(unconstrained).directions
    sides = _find_active_bounds(directions[bounded], lows, highs)
    columns = bounded[sides != 0]
    limits_at_bound = np.where(sides < 0, limits.lows[bounded], limits.highs[bounded])[sides != 0]

    active_basis, triangular_factor = np.linalg.qr(directions[columns].T)
    free_projection = np.eye(len(active_basis)) - active_basis @ active_basis.T
    inverse = to_double_double(equations.factor.inverse)
    estimates = to_double_double(unconstrained.estimates)
    for _ in range(3):  # iterative refinement, with gradients in the statistics' full precision
        step = free_projection @ to_float64(
            compute_extended_dot(inverse, equations.compute_residual_products(estimates))
        )
        step += active_basis @ np.linalg.solve(triangular_factor.T, to_float64(limits_at_bound - estimates[columns]))
        estimates = to_double_double(
            equations.unshift_coefficients(
                equations.shift_coefficients(estimates) + compute_extended_dot(inverse.T, step)
            )
        )
    set_entries(estimates, columns, limits_at_bound)
    return BoundedSolution(estimates, tuple(columns.tolist()), free_projection)


def _find_active_bounds(directions: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Return -1 for each coefficient at its lower bound, 1 at its upper bound, and otherwise 0."""
    from scipy.optimize import lsq_linear

    norms = np.linalg.norm(directions, axis=1)
    max_violation = np.max(np.maximum(lows, -highs) / norms) or 1.0  # makes the tolerance relative
    lows, highs, has_range = lows / (norms * max_violation), highs / (norms * max_violation), lows < highs
    objective_matrix = np.linalg.inv(np.linalg.qr((directions / norms[:, None]).T, mode="r")).T
    sides = np.full(len(lows), -1)
    if has_range.any():
        fixed_contribution = objective_matrix[:, ~has_range] @ lows[~has_range]
        limits = lows[has_range], highs[has_range]
        result = lsq_linear(
            objective_matrix[:, has_range],
            -fixed_contribution,
            limits,
            "bvls",
            tol=1e-15,
            max_iter=100 + 20 * len(lows),
        )
        require(result.success, "The search within the bounds did not settle. Look for columns that move together.")
        sides[has_range] = result.active_mask
    return sides


def _check_redundancy(unconstrained: Predictor, limits: ColumnBounds) -> None:
    """Raise an error if dropping a collinear column would change the meaning of `limits`."""
    names, bounded = unconstrained.design.names, limits.bounded
    for column, dependency in zip(
        np.flatnonzero(unconstrained.left_out), unconstrained.equations.dependencies, strict=True
    ):
        require(
            limits.lows[column] <= 0 <= limits.highs[column],
            f"{names[column]} is constant, or other terms determine it, so it cannot be given a value. "
            "Leave it out, or write its effect as an offset().",
        )
        other_columns = [i for i in np.flatnonzero(dependency).tolist() if i != column]
        if unconstrained.equations.intercept and unconstrained.equations.columns.sizes[column]:
            other_columns.append(0)
        if bounded[other_columns].any():
            bounded_names = format_list(names[i] for i in other_columns if bounded[i])
            raise LeastwiseError(
                f"Other terms determine {names[column]}, so a bound on {bounded_names} would have no one "
                f"meaning. Leave {names[column]} out."
            )


def format_bound_notes(predictor: Predictor, unconstrained: Predictor) -> Iterator[str]:
    names, estimates = predictor.design.names, predictor.coefficients
    active_bounds = format_list(
        (f"{names[i]} at {format_data_value(estimates[i])}" for i in predictor.active_bound_indices), most=12
    )
    yield (
        f"The bounds hold {active_bounds}. Such an estimate is set by its bound and not by the rows, so it has "
        "no standard error or p-value; those of the other terms take it as fixed."
    )
    inference = Inference(unconstrained)
    is_significant = (
        estimates - unconstrained.coefficients
    ) ** 2 > _VIOLATION_STANDARD_ERRORS**2 * inference.compute_variances(inference.directions)
    if violations := [
        f"{names[i]} would be {format_compact_number(unconstrained.coefficients[i])}"
        for i in predictor.active_bound_indices
        if is_significant[i]
    ]:
        yield f"The rows go clearly against the bounds. Without them, {format_list(violations)}."
