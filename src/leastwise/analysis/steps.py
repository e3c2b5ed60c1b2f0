"""Chooses the increment of a column for which to report an effect: one that is typical of the data."""

import math
from typing import NamedTuple

from leastwise.design.keys import ONE, ColumnKey, NumericComponent
from leastwise.formatting import format_compact_number
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_PERIOD_DAYS = {"year": 365.25, "week": 7.0, "day": 1.0, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86400}
_MAX_UNIT_STEP_RANGE = 200  # above this range, a step of one unit is negligible


class Step(NamedTuple):
    size: float
    label: str


def choose_step(equations: NormalEquations, name: str) -> Step:
    value_range = equations.statistics.ranges[name]
    width = value_range.width
    if equations.design.spec.column_types[name] == "date":
        label = next((label for label, days in _PERIOD_DAYS.items() if 3 * days <= width), "second")
        return Step(_PERIOD_DAYS[label], label)
    variance = _compute_variance(equations, name)
    typical_change = min(width / 4, math.sqrt(variance)) if variance else width / 4
    may_be_count = all(float(end).is_integer() for end in value_range) and (width > 1 or variance is None)
    if not typical_change or (
        width <= _MAX_UNIT_STEP_RANGE and (may_be_count or (width >= 2 and typical_change > 0.2))
    ):
        return Step(1.0, "unit")
    size = 10.0 ** math.floor(math.log10(typical_change))
    size = max(size, 1.0) if may_be_count else size
    return Step(size, "unit" if size == 1 else f"{format_compact_number(size)} units")


def has_two_values(equations: NormalEquations, name: str) -> bool:
    """Return whether column `name` has only its minimum and maximum, which alone gives the largest variance."""
    value_range = equations.statistics.ranges[name]
    variance = _compute_variance(equations, name)
    if equations.design.spec.column_types[name] != "number" or variance is None:
        return False
    mean = _get_mean(equations, name)
    return value_range.width > 0 and math.isclose(
        variance, (mean - value_range.low) * (value_range.high - mean), rel_tol=1e-7
    )


def _get_mean(equations: NormalEquations, name: str) -> float:
    return float(
        equations.columns.means[
            equations.design.keys.index(ColumnKey(NumericComponent.from_expr(equations.design.spec.column(name))))
        ]
    )


def _compute_variance(equations: NormalEquations, name: str) -> float | None:
    """Return the variance of the non-missing values of `name`, or None unless it is a main effect."""
    key = ColumnKey(NumericComponent.from_expr(equations.design.spec.column(name)))
    statistics = equations.statistics
    if key not in statistics.index_by_key or key not in equations.design.keys:
        return None
    present_weight = statistics.sum_derivatives(ColumnKey(ONE), name) if statistics.spec.imputes else statistics.weight
    return float(
        equations.columns.deviations[equations.design.keys.index(key)] ** 2 * statistics.weight / (present_weight or 1)
    )
