"""Tests of a fit's residuals for autocorrelation, trend and seasonality.

Each test regresses the residuals on the design columns and some added variables. One pass sums the target by time
and collects the residuals that other batches need as lags; a second sums the cross-products.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from leastwise.analysis.added_variables import AddedVariableStatistics, Diagnostic
from leastwise.design.keys import TARGET, ColumnKey, NumericComponent
from leastwise.design.rows import DesignBatch
from leastwise.design.time.history import BatchEdges, KeyRuns, LagIndex, LagRange
from leastwise.design.time.periods import DATE_PART_LEVELS, compute_date_part_codes
from leastwise.design.time.series_reader import SeriesReader
from leastwise.design.time.timeline import Timeline
from leastwise.fitting.fit import FitResult
from leastwise.formula.evaluate import Evaluator
from leastwise.formula.response_inversion import find_unknown_column, solve_for_column
from leastwise.numerics.accumulators import BufferedAccumulator, KeyedSums
from leastwise.numerics.cells import SplitMatrix
from leastwise.numerics.double_double import to_float64
from leastwise.results.basis import OrthonormalBasis
from leastwise.sources.threads import merge

_TIME_BIN_COUNT, _MAX_TRACKED_COMPONENTS = 10, 20
_MAX_VON_NEUMANN_RATIO, _MIN_TIME_CORRELATION = (
    0.2,
    0.8,
)  # the von Neumann ratio is the mean squared difference over the variance


@dataclass(frozen=True, eq=False)
class TimeSeriesDiagnostics:
    timeline: Timeline
    is_series: bool  # whether each period of a panel has one row at most
    times: np.ndarray
    actual: np.ndarray  # the mean at each time
    fitted: np.ndarray
    # Each controls for the others: "lag", "trend", "stretches", "season" and the parts of a date.
    tests: Mapping[str, Diagnostic]
    breusch_godfrey: Diagnostic | None = None
    durbin_watson: float | None = None
    nonstationary: tuple[NumericComponent, ...] = ()  # the components that trend or are highly persistent


class _TimeSums(NamedTuple):
    sums: BufferedAccumulator[KeyedSums]  # by time: the weight, and the weighted target and fitted value
    offers: list[BatchEdges]


class _LaggedResidualSums(NamedTuple):
    added_products: np.ndarray
    added_design_products: np.ndarray
    squared_differences: np.ndarray  # from the previous period, of the residual and each tracked component
    moments: np.ndarray  # the products of 1, the trend and the tracked components


def compute_series_diagnostics(
    fit: FitResult, series: SeriesReader, timeline: Timeline, is_dated_only: bool
) -> TimeSeriesDiagnostics | None:
    predictor = fit.predictor
    training = fit.build_training_dataset(series)
    is_series = not is_dated_only and timeline.period is not None and not series.has_duplicate_periods
    is_testable = fit.equations.is_projection and predictor.rss > 0 and not fit.design.spec.frequencies
    main_components = [
        component
        for component in fit.design.spec.parts
        if ColumnKey(component) in fit.design.keys and ColumnKey(component) in fit.equations.statistics.spans
    ]
    tracked = [TARGET, *main_components[:_MAX_TRACKED_COMPONENTS]] if is_series and not timeline.panel else []
    tracker = _SeriesTracker(fit, timeline, tracked)
    reach = series.get_lag_range([1]) if is_series and is_testable else None
    time_sums = predictor.map_reduce(training, partial(tracker.sum_by_time, reach))

    keys, sums, _ = time_sums.sums.compute_total()
    if len(keys) < 2:
        return None
    order = keys.view(float).argsort()
    times, (weights, actual, fitted) = keys.view(float)[order], sums[order].T
    diagnostics = TimeSeriesDiagnostics(timeline, is_series, times, actual / weights, fitted / weights, {})
    if not is_testable:
        return diagnostics
    test_runner = _SeriesTestRunner(
        tracker,
        OrthonormalBasis.from_predictor(predictor),
        times,
        LagIndex.from_edges(time_sums.offers) if is_series else None,
    )
    return test_runner.run_tests(diagnostics, predictor.map_reduce(training, test_runner.compute_sums))


@dataclass(frozen=True, eq=False)
class _SeriesTracker:
    fit: FitResult
    timeline: Timeline
    tracked: Sequence[NumericComponent]

    def compute_residuals(self, design_batch: DesignBatch) -> np.ndarray:
        return np.concatenate([block.residuals for block in self.fit.predictor.iter_residual_blocks(design_batch)])

    def compute_columns(self, rows: DesignBatch, residuals: np.ndarray) -> list[np.ndarray]:
        """Return the weighted residual and the tracked components, each centred on its midrange."""
        value_ranges = self.fit.equations.statistics.spans
        components = [
            to_float64(rows.parts[component]) - sum(value_ranges[ColumnKey(component)]) / 2
            for component in self.tracked
        ]
        precision_weights = rows.get_precision_weights()
        return [
            self.fit.predictor.compute_test_residuals(residuals, precision_weights) * np.sqrt(precision_weights),
            *components,
        ]

    def sum_by_time(self, reach: LagRange | None, design_batch: DesignBatch) -> _TimeSums:
        spec = self.fit.design.spec
        residuals = self.compute_residuals(design_batch)
        actual = to_float64(design_batch.parts[TARGET])
        fitted = actual - residuals
        if target := find_unknown_column(spec.response):
            evaluator = Evaluator(design_batch.inputs, spec.transform_state)
            actual = design_batch.inputs[target]
            fitted = solve_for_column(spec.response, target, fitted, evaluator)
        times = self.timeline.compute_times(design_batch.batch)[design_batch.index]
        if self.timeline.kind == "date" and self.timeline.period is None:
            times = np.floor(times)
        weights = np.ones(design_batch.row_count) if design_batch.weights is None else design_batch.weights
        is_dated = np.isfinite(times)
        values = np.column_stack([weights, weights * actual, weights * fitted])[is_dated]
        offers = []
        if reach:
            offers.append(
                BatchEdges.from_keys(
                    self.timeline.compute_keys(design_batch.batch, design_batch.index),
                    self.compute_columns(design_batch, residuals),
                    reach,
                )
            )
        return _TimeSums(KeyedSums((times[is_dated] + 0.0).view(np.int64), values).to_accumulator(), offers)


@dataclass(frozen=True, eq=False)
class _SeriesTestRunner:
    tracker: _SeriesTracker
    basis: OrthonormalBasis
    times: np.ndarray
    history: LagIndex | None

    @property
    def widths(self) -> dict[str, int]:
        """The number of added variables in each test."""
        widths = {"lag": 1, "trend": 1} if self.history else {"trend": 1, "stretches": _TIME_BIN_COUNT}
        time_range, step = np.ptp(self.times), np.median(np.diff(self.times))  # in days, if they are dates
        if self.tracker.timeline.kind == "date":
            seasons = {"quarter": time_range > 700 and 80 < step < 200, "month": time_range > 690 and step < 35}
            seasons |= {"weekday": time_range > 13 and step < 2, "hour": time_range > 2 and step < 0.5}
            widths |= {part: len(DATE_PART_LEVELS[part]) for part, applies in seasons.items() if applies}
        elif (period := self.tracker.timeline.period) and period.cycles and time_range > 1.8:
            widths["season"] = period.cycles["year"]
        return widths

    def compute_sums(self, rows: DesignBatch) -> _LaggedResidualSums:
        timeline = self.tracker.timeline
        residuals = self.tracker.compute_residuals(rows)
        columns = self.tracker.compute_columns(rows, residuals)
        lagged = [np.full(rows.row_count, np.nan)] * len(columns)
        if self.history:
            runs = KeyRuns.from_keys(timeline.compute_keys(rows.batch, rows.index))
            lagged = [self.history.get_lagged_values(runs, values, i, 1) for i, values in enumerate(columns)]
        times = timeline.compute_times(rows.batch)[rows.index]
        widths = self.widths
        times = np.where(np.isfinite(times), times, np.median(self.times))
        endpoints = timeline.compute_column_values(self.times[[0, -1]])[
            timeline.time
        ]  # with a month column, the trend uses the year
        trend = (
            np.clip(
                (timeline.compute_column_values(times)[timeline.time] - endpoints[0]) / (np.ptp(endpoints) or 1), 0, 1
            )
            - 0.5
        )

        def compute_block_products(row_slice: slice, values: SplitMatrix) -> tuple[np.ndarray, np.ndarray]:
            sqrt_weights, added_variables = np.sqrt(rows.get_precision_weights(row_slice)), []
            for name, width in widths.items():
                if name == "lag":
                    added_variables.append(np.nan_to_num(lagged[0][None, row_slice]))  # as lmtest fills it
                elif name == "trend":
                    added_variables.append(trend[None, row_slice] * sqrt_weights)
                elif name == "season":
                    added_variables.append(
                        (np.rint(times[row_slice] * width) % width == np.arange(width)[:, None]) * sqrt_weights
                    )
                else:
                    level_indices = (
                        compute_date_part_codes(name, times[row_slice])
                        if name in DATE_PART_LEVELS
                        else (trend[row_slice] + 0.5) * (width - 1e-9)
                    )
                    added_variables.append((np.floor(level_indices) == np.arange(width)[:, None]) * sqrt_weights)
            stacked = np.vstack([*added_variables, columns[0][row_slice]])
            return stacked @ stacked.T, values.scale_by(sqrt_weights).compute_cross_products(stacked)

        blocks = (
            compute_block_products(block.span, self.basis.rows(block.block))
            for block in self.basis.predictor.iter_residual_blocks(rows)
        )
        tracked = np.array([np.ones(rows.row_count), trend, *columns[1:]])
        squared_differences = np.array(
            [np.nansum((current - previous) ** 2) for current, previous in zip(columns, lagged, strict=True)]
        )
        return _LaggedResidualSums(*reduce(merge, blocks), squared_differences, tracked @ tracked.T)

    def run_tests(self, diagnostics: TimeSeriesDiagnostics, sums: _LaggedResidualSums) -> TimeSeriesDiagnostics:
        from scipy.special import chdtrc

        equations = self.tracker.fit.equations
        names = np.repeat(list(self.widths), list(self.widths.values()))
        added_statistics = AddedVariableStatistics(
            sums.added_products,
            self.basis.coordinates(sums.added_design_products),
            equations.rows - equations.factor.rank,
        )
        tests = {}
        for name in self.widths:
            is_control = (names != name) & (names != "stretches")  # the time bins subsume the trend
            if test := added_statistics.test_added(np.flatnonzero(names == name), controls=np.flatnonzero(is_control)):
                tests[name] = test
        if self.history is None:
            return replace(diagnostics, tests=tests)

        breusch_godfrey, rss = None, sums.added_products[-1, -1]
        if lag_test := added_statistics.test_added([0]):
            statistic = equations.rows * lag_test.size
            breusch_godfrey = Diagnostic(statistic, chdtrc(1, statistic), sums.added_products[0, -1] / rss, 1)
        products = sums.moments[1:, 1:] - np.outer(sums.moments[0, 1:], sums.moments[0, 1:]) / sums.moments[0, 0]
        squares = np.diag(products)
        is_nonstationary = (sums.squared_differences[1:] < _MAX_VON_NEUMANN_RATIO * squares[1:]) | (
            products[0, 1:] ** 2 > _MIN_TIME_CORRELATION**2 * squares[0] * squares[1:]
        )
        nonstationary = tuple(
            component for component, flag in zip(self.tracker.tracked, is_nonstationary, strict=True) if flag
        )
        return replace(
            diagnostics,
            tests=tests,
            breusch_godfrey=breusch_godfrey,
            durbin_watson=sums.squared_differences[0] / rss,
            nonstationary=nonstationary,
        )
