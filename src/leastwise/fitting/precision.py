"""Building normal equations from sufficient statistics, and choosing their floating-point precision."""

from dataclasses import replace

from leastwise.design.model_spec import ModelSpec
from leastwise.design.selection import RowCounts
from leastwise.errors import TooFewRows
from leastwise.estimators.base import Estimator
from leastwise.fitting.checks import (
    add_dropped_row_context,
    check_near_duplicate_levels,
    check_reference_levels,
    check_rows_remain,
)
from leastwise.sufficient_statistics.accumulation import check_magnitudes
from leastwise.sufficient_statistics.moments import SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

SMALL_WORK = 20_000_000  # rows times the square of the terms

MAX_EXTENDED_COLUMNS = 1_000  # above this, an extended-precision factorisation takes seconds


def is_small_problem(spec: ModelSpec, row_count: int | None, column_count: int = 0) -> bool:
    """Whether the problem is small enough for extended precision to have negligible cost."""
    return (
        row_count is not None
        and row_count * (len(spec.terms) + 10) ** 2 <= SMALL_WORK
        and column_count <= MAX_EXTENDED_COLUMNS
    )


def build_normal_equations(
    statistics: SufficientStatistics, row_counts: RowCounts, estimator: Estimator
) -> NormalEquations:
    check_rows_remain(statistics.rows, row_counts)
    check_magnitudes(statistics)
    equations = NormalEquations.from_statistics(
        replace(statistics, products=statistics.products.mirror_upper_triangle())
    )
    check_near_duplicate_levels(equations.design)
    check_reference_levels(equations.design)
    try:
        estimator.validate_equations(equations)
    except TooFewRows as error:
        raise add_dropped_row_context(error, row_counts, equations.rows) from None
    return equations
