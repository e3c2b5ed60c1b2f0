"""One pass over the training rows that computes the residual statistics for diagnostics and plots.

Each test is an auxiliary regression on the design columns and some added variables, so the pass sums their
cross-products. It represents the columns as `OrthonormalBasis` does, which keeps categories sparse. Here e is the
weighted residual over its root mean square.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from leastwise.analysis.added_variables import AddedVariableStatistics
from leastwise.analysis.influence import Observations, RowChecksums, check_training_rows, compute_one_minus_leverage
from leastwise.analysis.notable import NotableRows
from leastwise.analysis.row_sample import MIN_SAMPLE_ROWS, RowSample
from leastwise.analysis.series_diagnostics import TimeSeriesDiagnostics, compute_series_diagnostics
from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.keys import NumericComponent
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import build_training_rows
from leastwise.design.time.finding import TimelineResult, detect_timeline
from leastwise.design.time.series_reader import SeriesReader, wrap_series_reader
from leastwise.fitting.bounds import BoundViolations, TargetBounds
from leastwise.fitting.estimation import demean_training_dataset
from leastwise.fitting.fit import FitResult
from leastwise.numerics.cells import SplitGramMatrix, SplitMatrix
from leastwise.numerics.double_double import to_float64
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.predictor import ResidualBlock
from leastwise.sources.dataset import ValueRange
from leastwise.sources.reader import Reader

_MAX_SQUARED_COLUMNS = 100
FITTED_POWER_INDICES = (0, 1)  # of fitted² and fitted³ among the added variables; squared columns follow


class PowerSums(NamedTuple):
    """Sums of e to each power."""

    rows: int
    first: float
    second: float
    third: float
    fourth: float


class SquaredDifferences(NamedTuple):
    """Sums of squared differences between adjacent rows."""

    residuals: float  # of e
    coordinates: float  # of the weighted coordinates, added up


class ResidualSample(NamedTuple):
    """A sample of the training rows, in order; all of them if there are few."""

    cells: pl.DataFrame
    rows: DesignBatch
    residuals: np.ndarray
    coordinates: np.ndarray | None  # weighted, with a column for each row; None above MIN_SAMPLE_ROWS rows


@dataclass(frozen=True, eq=False)
class ResidualStatistics:
    powers: PowerSums
    press: float
    variance_products: np.ndarray  # unweighted products of e², 1 and the columns
    added_variables: AddedVariableStatistics
    squared_columns: tuple[str, ...]  # the columns whose squares are among the added variables
    squared_differences: SquaredDifferences | None
    rows: pl.DataFrame  # from `NotableRows`
    sampled: ResidualSample
    crossings: BoundViolations
    timed: TimelineResult
    series_diagnostics: TimeSeriesDiagnostics | None  # if the rows have a time


class _BoundaryRow(NamedTuple):
    e: float
    row: SplitMatrix  # weighted


@dataclass(frozen=True, eq=False)
class _AdjacentRowSums:
    """Sums over adjacent pairs in a range of consecutive rows, with its first and last rows."""

    first: _BoundaryRow
    last: _BoundaryRow
    squared_differences: float  # the squared differences of e
    products: float  # of the weighted coordinates
    # The sparse parts of the rows on both sides of each merge, whose products need the basis.
    boundaries: tuple[tuple[SplitMatrix, SplitMatrix], ...] = ()

    def merge(self, later: _AdjacentRowSums) -> _AdjacentRowSums:
        before, after = self.last.row, later.first.row
        squared_differences = self.squared_differences + later.squared_differences + (later.first.e - self.last.e) ** 2
        products = self.products + later.products + float(np.vdot(before.dense, after.dense))
        boundaries = (*self.boundaries, *later.boundaries)
        if before.cells is not None:
            boundaries += ((SplitMatrix(np.zeros((0, 1)), before.cells), SplitMatrix(np.zeros((0, 1)), after.cells)),)
        return _AdjacentRowSums(self.first, later.last, squared_differences, products, boundaries)

    def compute_squared_differences(self, basis: OrthonormalBasis) -> SquaredDifferences:
        # Each row except the first and last is in two pairs, and the squared norms of all the rows sum to the rank.
        endpoint_norms = sum(float(basis.compute_squared_norms(end.row).sum()) for end in (self.first, self.last))
        products = self.products + sum(basis.sum_coordinate_products(*boundary) for boundary in self.boundaries)
        return SquaredDifferences(
            self.squared_differences, 2 * basis.predictor.equations.factor.rank - endpoint_norms - 2 * products
        )


class _ResidualSums(NamedTuple):
    powers: PowerSums
    press: float
    variance_products: SplitGramMatrix
    added_variables: np.ndarray
    added_design_products: np.ndarray
    run: _AdjacentRowSums | None
    notable: NotableRows
    checksums: RowChecksums
    sample: RowSample | None
    crossings: BoundViolations


@dataclass(frozen=True, eq=False)
class _ResidualScanner:
    basis: OrthonormalBasis
    size: float  # the root mean square of the weighted residuals
    ranges: dict[str, ValueRange]  # of the columns to be squared
    sample: int
    fitted_varies: bool
    bounds: TargetBounds

    def __call__(self, rows: DesignBatch, residual_block: ResidualBlock) -> _ResidualSums:
        observed = Observations.from_block(self.basis.predictor, rows, residual_block)
        values = self.basis.rows(residual_block.block)
        leverage = self.basis.compute_squared_norms(values) * observed.weights
        frequency_weights = None if rows.frequency_weights is None else rows.frequency_weights[residual_block.span]
        added_variables = self._build_added_variables(rows, residual_block, observed)
        e = added_variables[-1] if rows.weights is None else added_variables[-1] * np.sqrt(observed.weights)
        squares = e * e
        weighted_squares = squares if frequency_weights is None else squares * frequency_weights
        variance_design = SplitMatrix(np.vstack([squares, np.ones(len(e)), values.dense]), values.cells)
        if frequency_weights is not None:
            variance_design = variance_design.scale_by(np.sqrt(frequency_weights))
        if rows.weights is not None:
            sqrt_weights = np.sqrt(rows.weights[residual_block.span])
            added_variables *= sqrt_weights
            values = values.scale_by(sqrt_weights)
        row_sums = RowChecksums.from_block(rows, residual_block)
        residual_sum = e.sum() if frequency_weights is None else e @ frequency_weights
        names = self.basis.predictor.design.spec.numeric_inputs if self.sample else ()
        inputs = {name: rows.inputs[name][residual_block.span] for name in names}
        return _ResidualSums(
            powers=PowerSums(
                row_sums.rows, residual_sum, weighted_squares.sum(), weighted_squares @ e, weighted_squares @ squares
            ),
            press=self.size**2 * float(np.sum(weighted_squares / compute_one_minus_leverage(leverage) ** 2)),
            variance_products=variance_design.compute_gram_matrix(),
            added_variables=np.dot(added_variables, added_variables.T),
            added_design_products=values.compute_cross_products(added_variables),
            run=self._sum_adjacent_rows(values, e) if len(e) and frequency_weights is None else None,
            notable=NotableRows(
                self.sample, rows.get_positions(residual_block.span), observed, leverage, inputs
            ).trim_rows(),
            checksums=row_sums,
            sample=RowSample.from_batch(rows.batch, rows.index) if residual_block.span.start == 0 else None,
            crossings=self.bounds.count_violations(rows, residual_block),
        )

    def _build_added_variables(
        self, design_batch: DesignBatch, residual_block: ResidualBlock, observed: Observations
    ) -> np.ndarray:
        """Return fitted², fitted³, the squares and the residual, each scaled to a size near 1."""
        equations = self.basis.predictor.equations
        centre = equations.target.mean if equations.intercept else 0.0
        fitted = (observed.target - observed.residual - centre) / (equations.overall.baseline or 1.0)
        if not self.fitted_varies:
            fitted[:] = 0  # it is only rounding error, which is correlated with the target
        added_variables = np.empty((len(FITTED_POWER_INDICES) + len(self.ranges) + 1, len(fitted)))
        second, third, *squares, residual = added_variables
        np.multiply(fitted, fitted, out=second)
        np.multiply(second, fitted, out=third)
        for square, (name, value_range) in zip(squares, self.ranges.items(), strict=True):
            np.subtract(
                design_batch.inputs[name][residual_block.span], (value_range.low + value_range.high) / 2, out=square
            )
            square *= 1 / value_range.width
            square *= square
            if equations.design.spec.fills_missing:
                square[np.isnan(square)] = 0
        np.divide(
            self.basis.predictor.compute_test_residuals(observed.residual, observed.weights), self.size, out=residual
        )
        return added_variables

    def _sum_adjacent_rows(self, values: SplitMatrix, e: np.ndarray) -> _AdjacentRowSums:
        first, last = (_BoundaryRow(float(e[row]), values[np.array([row])]) for row in (0, -1))
        differences = np.diff(e)
        return _AdjacentRowSums(
            first, last, float(differences @ differences), self.basis.sum_coordinate_products(values[1:], values[:-1])
        )


def scan_residuals(fit: FitResult, reader: Reader, sample: int = 0) -> ResidualStatistics:
    predictor, spec = fit.predictor, fit.design.spec
    timed = detect_timeline(fit.equations.statistics.spec, reader)
    timeline = timed.spec.timeline or timed.date_timeline
    dataset = wrap_series_reader(reader, replace(timed.spec, timeline=timeline))
    # Test a square only if its linear term is in the model, which makes the test invariant to shifts.
    linear_columns = [
        name
        for name in spec.numeric_inputs[:_MAX_SQUARED_COLUMNS]
        if NumericComponent.from_expr(spec.column(name)) in spec.parts
    ]
    ranges = {
        name: value_range for name in linear_columns if (value_range := fit.equations.statistics.ranges[name]).width > 0
    }
    basis = OrthonormalBasis.from_predictor(predictor)
    residual_rms = math.sqrt(predictor.rss / fit.equations.rows) or 1.0

    contribution_size = np.abs(to_float64(predictor.estimates)) @ fit.equations.columns.deviations
    fitted_varies = contribution_size > 1e-12 * fit.equations.target.size
    scanner = _ResidualScanner(
        basis, residual_rms, ranges, sample, fitted_varies, TargetBounds.from_equations(fit.equations)
    )
    sums = reduce_residual_blocks(
        predictor, demean_training_dataset(fit.estimator, fit.equations, fit.build_training_dataset(dataset)), scanner
    )
    check_training_rows(predictor, sums.checksums)
    df = fit.equations.rows - fit.equations.factor.rank - fit.equations.absorbed
    return ResidualStatistics(
        powers=sums.powers,
        press=sums.press if fit.has_influence else math.nan,
        variance_products=sums.variance_products.to_dense(),
        added_variables=AddedVariableStatistics(
            sums.added_variables, basis.coordinates(sums.added_design_products), df
        ),
        squared_columns=tuple(ranges),
        squared_differences=sums.run.compute_squared_differences(basis)
        if dataset.is_ordered and sums.run and fit.equations.is_projection
        else None,
        rows=sums.notable.to_frame(fit, residual_rms),
        sampled=_build_residual_sample(basis, cast(RowSample, sums.sample)),
        crossings=sums.crossings,
        timed=timed,
        series_diagnostics=compute_series_diagnostics(fit, dataset, timeline, bool(timed.date_timeline))
        if timeline and isinstance(dataset, SeriesReader)
        else None,
    )


def _build_residual_sample(basis: OrthonormalBasis, sample: RowSample) -> ResidualSample:
    predictor = basis.predictor
    spec = predictor.equations.statistics.spec
    is_small = predictor.equations.rows <= MIN_SAMPLE_ROWS
    design_batch = build_training_rows(spec, sample.batch(), predictor.extended, predictor.design.fills).rows
    residuals, coordinates = [], []
    for residual_block in predictor.iter_residual_blocks(design_batch):
        residuals.append(
            predictor.compute_test_residuals(
                predictor.get_training_residuals(residual_block),
                design_batch.get_precision_weights(residual_block.span),
            )
        )
        if is_small:
            coordinates.append(basis.coordinates(basis.rows(residual_block.block).to_dense()))
    sqrt_weights = np.sqrt(design_batch.get_precision_weights())
    return ResidualSample(
        sample.cells,
        design_batch,
        np.concatenate(residuals),
        np.hstack(coordinates) * sqrt_weights if is_small else None,
    )
