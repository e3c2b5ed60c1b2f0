"""Natural bounds of the target, such as 0 for a price, that linear predictions may violate."""

import math
from typing import NamedTuple

import numpy as np

from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.keys import TARGET, ColumnKey
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.formatting import format_count, format_list, quote_for_shell
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sources.dataset import ValueRange
from leastwise.sufficient_statistics.normal_equations import NormalEquations


class BoundViolations(NamedTuple):
    """The number of predictions below the lower bound and above the upper bound."""

    below: int = 0
    above: int = 0


class TargetBounds(NamedTuple):
    target: Expr
    target_range: ValueRange
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_equations(cls, equations: NormalEquations) -> TargetBounds:
        target = equations.design.spec.response
        target_range = (
            equations.statistics.ranges[target.value]
            if target.op == "column"
            else equations.statistics.spans[ColumnKey(TARGET)]
        )
        if (
            target.op != "column"
            or equations.design.spec.column_types[target.value] != "number"
            or not target_range.width
        ):
            return cls(target, target_range)
        if target_range.low < 0:
            return cls(target, target_range, high=0.0 if target_range.high <= 0 else math.inf)
        # A maximum close to 1 or 100 indicates a proportion or a percentage.
        upper_bounds = [
            upper_bound
            for upper_bound, threshold in ((1.0, 0.9), (100.0, 99.9))
            if threshold <= target_range.high <= upper_bound
        ]
        return cls(target, target_range, 0.0, min(upper_bounds, default=math.inf))

    def is_below(self, predictions: np.ndarray) -> np.ndarray:
        return predictions < self.low - 1e-9 * self.target_range.width

    def is_above(self, predictions: np.ndarray) -> np.ndarray:
        return predictions > self.high + 1e-9 * self.target_range.width

    def count_violations(self, rows: DesignBatch, residual_block: ResidualBlock) -> BoundViolations:
        if math.isinf(self.low) and math.isinf(self.high):
            return BoundViolations()
        fitted = to_float64(rows.parts[TARGET])[residual_block.span] - residual_block.residuals
        masks = (self.is_below(fitted), self.is_above(fitted))
        if rows.frequency_weights is None:
            return BoundViolations(*(int(np.count_nonzero(mask)) for mask in masks))
        return BoundViolations(*(int(rows.frequency_weights[residual_block.span] @ mask) for mask in masks))

    def describe_violations(self, crossings: BoundViolations) -> str:
        sides = [(f"below {self.low:g}", crossings.below), (f"above {self.high:g}", crossings.above)]
        description = format_list(
            f"{side} for {format_count(row_count, 'row')}" for side, row_count in sides if row_count
        )
        return f"The model predicts {self.target.label} {description}, where the data never goes."

    def suggest_fix(self, crossings: BoundViolations) -> str:
        if crossings.above:
            return "Clip the predictions to the range that is possible."
        transformed_target = Expr("log" if self.target_range.low > 0 else "sqrt", self.target).text
        return (
            f"For predictions that are never negative, make the target {transformed_target}, "
            f"as in --target {quote_for_shell(transformed_target)}."
        )


def describe_bound_violations(predictor: Predictor, rows: TrainingDataset) -> list[str]:
    """Count bound violations in one more pass, unless no input within the columns' ranges can cause one."""
    bounds = TargetBounds.from_equations(predictor.equations)
    estimates = to_float64(predictor.estimates)
    extreme_contributions = np.array(predictor.equations.spans) * estimates
    if not bounds.is_below(extreme_contributions.min(axis=0).sum()) and not bounds.is_above(
        extreme_contributions.max(axis=0).sum()
    ):
        return []
    crossings = reduce_residual_blocks(predictor, rows, bounds.count_violations)
    return [f"{bounds.describe_violations(crossings)} {bounds.suggest_fix(crossings)}"] if any(crossings) else []
