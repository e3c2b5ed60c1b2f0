"""Prediction errors: mergeable sums, and the metrics computed from them."""

import heapq
import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from leastwise.formatting import format_number, format_percent
from leastwise.numerics.weighted_moments import WeightedMoments
from leastwise.results.calibration import HeldOutPredictions
from leastwise.results.loss import Loss, PinballLoss, PinballScores, PinballSums
from leastwise.sources.batch import format_row_positions
from leastwise.sources.threads import merge

_LARGEST_ERROR_COUNT = 3
_MIN_NAIVE_COVERAGE = 0.8  # the fraction of the scored rows that a naive baseline must cover
_MAX_ABSOLUTE_ERROR = 1e150  # so that the square does not overflow


@dataclass(frozen=True)
class ValidationMetrics:
    """Prediction error metrics in the target's original units, weighted if the rows have weights."""

    n: int
    rmse: float | None
    mae: float | None
    r2: float | None
    cost: float | None  # J = RSS / 2n
    unscored: int  # rows that have no prediction or no target
    method: str = "given rows"
    baseline_rmse: float | None = None  # of predicting the mean; for a time series, the mean of the earlier periods
    dominant: str | None = None  # a note on the few rows, if any, that account for most of the error
    unseen: tuple[str, ...] = ()  # the columns whose unseen levels prevented scoring, most rows first
    splits_clusters: bool = False  # whether rows were held out, though the errors are clustered
    since: float | None = None  # the first time held out, if validation ran forward
    naive: str | None = None  # the best naive baseline, such as "the last value"
    naive_rmse: float | None = None
    pinball: PinballScores | None = None  # of a quantile's predictions

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"unseen": list(self.unseen)}


class _RowError(NamedTuple):
    square: float  # weighted
    weight: float
    position: int


@dataclass(frozen=True)
class ErrorSums:
    row_count: int = 0
    unscored: int = 0
    squared_error_sum: float = 0.0
    absolute_error_sum: float = 0.0
    target: WeightedMoments = field(default_factory=WeightedMoments)
    largest_errors: tuple[_RowError, ...] = ()
    unseen: dict[str, int] = field(default_factory=dict)
    naive: dict[str, ErrorSums] = field(default_factory=dict)  # of the naive baselines on the same rows
    held_out: HeldOutPredictions | None = None
    pinball: PinballSums | None = None

    @classmethod
    def from_predictions(
        cls,
        actual: np.ndarray,
        predicted: np.ndarray,
        weights: np.ndarray | None,
        positions: np.ndarray,
        frequency_weights: np.ndarray | None,
        loss: Loss | None = None,
    ) -> ErrorSums:
        errors = actual - predicted
        scored_indices = np.flatnonzero(np.abs(errors) < _MAX_ABSOLUTE_ERROR)
        errors = errors[scored_indices]
        weights = np.ones(len(scored_indices)) if weights is None else weights[scored_indices]
        squares = weights * errors**2
        largest_indices = (
            np.argpartition(squares, -_LARGEST_ERROR_COUNT)[-_LARGEST_ERROR_COUNT:]
            if len(scored_indices) > _LARGEST_ERROR_COUNT
            else range(len(scored_indices))
        )
        scored_count, total_count = (
            (len(scored_indices), len(actual))
            if frequency_weights is None
            else (int(frequency_weights[scored_indices].sum()), int(frequency_weights.sum()))
        )
        pinball = (
            PinballSums.from_residuals(actual[scored_indices], errors, weights, loss.size)
            if isinstance(loss, PinballLoss)
            else None
        )
        return cls(
            row_count=scored_count,
            unscored=total_count - scored_count,
            squared_error_sum=float(squares.sum()),
            absolute_error_sum=float(weights @ np.abs(errors)),
            target=WeightedMoments.from_values(actual[scored_indices], weights),
            largest_errors=tuple(
                _RowError(float(squares[i]), float(weights[i]), int(positions[scored_indices[i]]))
                for i in largest_indices
            ),
            pinball=pinball,
        )

    def merge(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(
            row_count=self.row_count + other.row_count,
            unscored=self.unscored + other.unscored,
            squared_error_sum=self.squared_error_sum + other.squared_error_sum,
            absolute_error_sum=self.absolute_error_sum + other.absolute_error_sum,
            target=self.target.merge(other.target),
            largest_errors=tuple(heapq.nlargest(_LARGEST_ERROR_COUNT, self.largest_errors + other.largest_errors)),
            unseen=merge(self.unseen, other.unseen),
            naive=merge(self.naive, other.naive),
            held_out=merge(self.held_out, other.held_out),
            pinball=merge(self.pinball, other.pinball),
        )

    def compute_metrics(self, method: str, quantile: float | None = None) -> ValidationMetrics:
        unseen = tuple(sorted(self.unseen, key=lambda name: (-self.unseen[name], name)))
        if not self.row_count:
            return ValidationMetrics(
                n=0, rmse=None, mae=None, r2=None, cost=None, unscored=self.unscored, method=method, unseen=unseen
            )
        weight, total_sum_of_squares = self.target.weight, self.target.squares
        comparable_sums = {
            name: sums for name, sums in self.naive.items() if sums.row_count >= _MIN_NAIVE_COVERAGE * self.row_count
        }
        if quantile is not None:  # a quantile fit does not minimise squared error
            comparable_sums = {}
        naive_rmses = {
            name: math.sqrt(sums.squared_error_sum / sums.target.weight) for name, sums in comparable_sums.items()
        }
        return ValidationMetrics(
            n=self.row_count,
            rmse=math.sqrt(self.squared_error_sum / weight),
            mae=self.absolute_error_sum / weight,
            r2=1 - self.squared_error_sum / total_sum_of_squares if total_sum_of_squares else None,
            cost=self.squared_error_sum / (2 * weight),
            unscored=self.unscored,
            method=method,
            baseline_rmse=math.sqrt(total_sum_of_squares / weight),
            dominant=self._describe_dominant_errors() if quantile is None else None,
            unseen=unseen,
            naive=min(naive_rmses, key=naive_rmses.__getitem__, default=None),
            naive_rmse=min(naive_rmses.values(), default=None),
            pinball=self.pinball.compute_metrics(quantile) if self.pinball and quantile else None,
        )

    def _describe_dominant_errors(self) -> str | None:
        """Describe the rows with over 10% of the squared error each, and an error above 5 times the others' RMSE."""
        if self.squared_error_sum <= 1e-20 * self.target.squares:
            return None
        largest_errors = [
            error for error in sorted(self.largest_errors, reverse=True) if error.square > 0.1 * self.squared_error_sum
        ]
        while largest_errors:
            remaining_squares = max(self.squared_error_sum - sum(error.square for error in largest_errors), 0)
            remaining_count = self.row_count - len(largest_errors)
            if remaining_count >= 10 and largest_errors[-1].square > 25 * remaining_squares / remaining_count:
                return self._format_dominant_errors(largest_errors, remaining_squares)
            largest_errors.pop()
        return None

    def _format_dominant_errors(self, largest_errors: list[_RowError], remaining_squares: float) -> str:
        rmse = math.sqrt(self.squared_error_sum / self.target.weight)
        remaining_rmse = math.sqrt(
            remaining_squares / (self.target.weight - sum(error.weight for error in largest_errors))
        )
        verb, pronoun = ("make", "them") if len(largest_errors) > 1 else ("makes", "it")
        return (
            f"{format_row_positions([error.position for error in largest_errors]).capitalize()} {verb} "
            f"{format_percent(1 - remaining_squares / self.squared_error_sum)} "
            f"of the squared error on the {self.row_count:,} rows scored; without {pronoun} the RMSE would be "
            f"{format_number(remaining_rmse)}, not {format_number(rmse)}."
        )
