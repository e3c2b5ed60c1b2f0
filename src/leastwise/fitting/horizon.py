"""A forecast's inputs: each series' most recent and future periods, as one grid for each column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from leastwise.design.effect_levels import argsort_labels
from leastwise.design.folds import read_target_times
from leastwise.design.model_spec import ModelSpec
from leastwise.design.time.history import LagRange
from leastwise.design.time.periods import SECONDS_PER_DAY
from leastwise.design.time.series_reader import compute_derived_values, wrap_series_reader
from leastwise.design.time.timeline import Timeline
from leastwise.errors import DataError, require
from leastwise.formatting import format_count, format_list, quote_text
from leastwise.formula.derived import get_origin
from leastwise.formula.tree import ColumnOrigin
from leastwise.sources.batch import Batch, BatchLocation, ReadRequest
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing.numbers import format_labels
from leastwise.sources.parsing.text import to_enum
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source

MAX_GRID_ELEMENTS = 20_000_000  # series times periods


@dataclass(frozen=True, eq=False)
class ForecastHorizon:
    spec: ModelSpec
    timeline: Timeline
    target: str
    origins: Mapping[str, ColumnOrigin]  # of the columns that a step needs
    history_length: int  # the grids' periods before the first step
    times: np.ndarray  # of the steps
    labels: pl.Series  # of the series
    grids: Mapping[str, np.ndarray]  # series x periods, of floats or of text; forecasts are written into the target's

    @classmethod
    def from_reader(
        cls, spec: ModelSpec, timeline: Timeline, target: str, reader: Reader, future: Source | None, steps: int
    ) -> ForecastHorizon:
        period = timeline.require_period("A forecast")
        names = (*spec.inputs, *spec.response.columns, *filter(None, [spec.weights]))
        origins = {name: get_origin(spec.column(name)) for name in names}
        leads = [name for name, origin in origins.items() if origin.column == target and origin.lag < 0]
        require(not leads, f"A forecast of {quote_text(target)} cannot use {format_list(leads)}, which comes after it.")
        require(
            target not in timeline.column_types,
            f"{quote_text(target)} places the rows in time, so it cannot be forecast.",
        )
        lag_range = LagRange.from_lags([1, *spec.lags.values()])
        observed_times = read_target_times(spec, timeline, wrap_series_reader(reader, spec))
        if not len(observed_times):
            raise DataError(
                f"No row has both {quote_text(timeline.time)} and {quote_text(target)}, so no series can go on."
            )
        first_period = int(period.compute_indices(observed_times[-1:])[0]) + 1 - lag_range.back
        times = period.compute_future_times(
            observed_times[-1], np.arange(1 - lag_range.back, steps + lag_range.ahead + 1)
        )

        column_types = timeline.column_types | {
            origin.column: spec.column_types[origin.column] for origin in origins.values()
        }
        request = ReadRequest(
            column_types,
            frozenset(column_types) - {*timeline.column_types, target},
            spec.training_format,
            local_time_columns=timeline.local,
        )
        tables = [_read_period_rows(reader, request, timeline, range(first_period, first_period + len(times)), "data")]
        if future is not None:
            request = replace(request, optional=frozenset(column_types))
            future_periods = range(first_period + lag_range.back, first_period + len(times))
            tables.append(
                future.read(
                    lambda future_reader: _read_period_rows(future_reader, request, timeline, future_periods, "future")
                )
            )
            tables[-1] = tables[-1].drop(target, strict=False)

        labels = pl.Series([""])
        if timeline.panel:
            recent = tables[0].filter(
                pl.col(timeline.time) < first_period + lag_range.back, pl.col(target).is_not_null()
            )
            labels = recent[timeline.panel].unique()
            labels = labels[argsort_labels(labels.to_frame())]
        require(
            len(labels) * len(times) <= MAX_GRID_ELEMENTS,
            f"{len(labels):,} series of {len(times):,} periods are more than the limit of "
            f"{MAX_GRID_ELEMENTS:,} values. Forecast fewer steps, or fewer series at a time.",
        )
        shape = (len(labels), len(times))
        grids = {
            name: np.full(shape, np.nan) if column_type in ("number", "date") else np.full(shape, None)
            for name, column_type in column_types.items()
        }
        for table in tables:
            _fill_grids(grids, table, timeline, labels, first_period)
        for name, values in timeline.compute_column_values(times).items():
            grids[name][:] = values
        if timeline.panel:
            grids[timeline.panel][:] = labels.to_numpy()[:, None]
        horizon = cls(spec, timeline, target, origins, lag_range.back, times[lag_range.back :][:steps], labels, grids)
        horizon._check_future_values()
        return horizon

    def build_batch(self, step: int) -> Batch:
        """Return one row for each series at the zero-based `step`."""
        columns = {}
        for name, origin in self.origins.items():
            values = self.grids[origin.column][:, self.history_length + step - origin.lag]
            if values.dtype == float:
                column = pl.Series(values.copy(), nan_to_null=True)
            else:
                column = to_enum(pl.Series(values.tolist(), dtype=pl.String))
            columns[name] = compute_derived_values(origin, column)
        return Batch(columns, len(self.labels), BatchLocation(0))

    def build_key_columns(self) -> dict[str, pl.Series]:
        """Return the panel and the time of each forecast, series by series."""
        timeline, labels, keys = self.timeline, self.labels, {}
        if timeline.panel:
            if labels.dtype == pl.String and timeline.panel_kind == "code":
                numbers = labels.cast(pl.Float64, strict=False)
                labels = numbers if format_labels(numbers).equals(labels) else labels
            if labels.dtype == pl.Float64:
                labels = to_typed_series(labels.to_numpy(), timeline.panel_kind)
            keys[timeline.panel] = labels.gather(np.repeat(np.arange(len(labels)), len(self.times)))
        values = timeline.compute_column_values(np.tile(self.times, len(labels)))
        return keys | {name: to_typed_series(time_values, timeline.kind) for name, time_values in values.items()}

    def _check_future_values(self) -> None:
        first_missing_steps: dict[str, int] = {}
        for name, origin in self.origins.items():
            if origin.column == self.target or name == self.spec.weights:
                continue
            future_values = self.grids[origin.column][
                :, self.history_length : self.history_length + max(len(self.times) - origin.lag, 0)
            ]
            is_missing = (
                np.isnan(future_values) if future_values.dtype == float else np.equal(future_values, np.array(None))
            ).all(axis=0)
            if is_missing.any():
                first_missing_steps.setdefault(origin.column, int(is_missing.argmax()))
        if first_missing_steps:
            first_missing_time = self.timeline.format_time(self.times[min(first_missing_steps.values())])
            advice = (
                f" Up to {format_count(steps, 'step')} can be made without."
                if (steps := min(first_missing_steps.values()))
                else ""
            )
            raise DataError(
                f"A forecast needs the coming values of {format_list(map(quote_text, first_missing_steps), most=20)}, "
                f"from {first_missing_time} on. Add rows for those periods with {quote_text(self.target)} left blank, "
                f"or give such a table to --future (future=).{advice}"
            )


def to_typed_series(values: np.ndarray, column_type: ColumnType) -> pl.Series:
    if not np.any(values % 1):
        return pl.Series(values).cast(pl.Int64).cast(pl.Date if column_type == "date" else pl.Int64)
    if column_type == "date":
        return pl.Series(np.rint(values * SECONDS_PER_DAY * 1000)).cast(pl.Int64).cast(pl.Datetime("ms"))
    return pl.Series(values)


def _read_period_rows(
    reader: Reader, request: ReadRequest, timeline: Timeline, periods: range, source_name: str
) -> pl.DataFrame:
    """Return the rows in `periods`, with the time column replaced by the period number."""
    present_names = [name for name in request.column_types if reader.header.matches(name)]
    require(present_names, f"The {source_name} has none of the model's columns. Leave it out.")
    rows = pl.concat(reader.map_reduce(request, partial(_filter_periods, timeline, periods)), how="diagonal")
    if not set(timeline.columns) <= set(rows.columns):
        require(
            not timeline.column_types.keys() & rows.columns,
            f"The {source_name} needs {timeline.label}, or else just one row for each step, in order.",
        )
        rows = rows.head(len(periods))
        rows = rows.with_columns(pl.Series(timeline.time, periods[: len(rows)]))
    keys = [name for name in timeline.column_types if name in rows.columns]
    rows = rows.drop_nulls(keys)
    if rows.select(keys).is_duplicated().any():
        advice = (
            f"or tell them apart by {quote_text(timeline.panel)}" if timeline.panel else "or fit with --panel (panel=)"
        )
        raise DataError(
            f"A forecast needs one row for each period of a series, but some rows of the {source_name} share "
            f"{format_list(map(quote_text, keys))}. Add them up, {advice}."
        )
    return rows


def _filter_periods(timeline: Timeline, periods: range, batch: Batch) -> list[pl.DataFrame]:
    rows = pl.DataFrame(dict(batch.columns)).with_columns(pl.col(pl.Enum).cast(pl.String)).fill_nan(None)
    if not set(timeline.columns) <= set(rows.columns):
        return [rows]
    times = timeline.compute_times(timeline.attach_timing(batch))
    is_known = np.isfinite(times)
    period_numbers = pl.Series(timeline.time, timeline.require_period("A forecast").compute_indices(times[is_known]))
    return [
        rows.filter(is_known)
        .with_columns(period_numbers)
        .filter(period_numbers.is_between(periods.start, periods.stop, "left"))
    ]


def _fill_grids(
    grids: Mapping[str, np.ndarray], rows: pl.DataFrame, timeline: Timeline, labels: pl.Series, first_period: int
) -> None:
    """Write `rows` into `grids`. Without a panel column, each row applies to every series."""
    has_panel = timeline.panel in rows.columns
    if has_panel:
        rows = rows.filter(pl.col(str(timeline.panel)).is_in(labels.implode()))
    names: Sequence[str] = [name for name in rows.columns if name not in timeline.column_types]
    for name in names:
        non_null_rows = rows.drop_nulls(name)
        series_indices: np.ndarray | slice = slice(None)
        if has_panel:
            label_indices = non_null_rows[str(timeline.panel)].replace_strict(
                labels, range(len(labels)), return_dtype=pl.Int64
            )
            series_indices = label_indices.cast(pl.Int64).to_numpy()
        grids[name][series_indices, non_null_rows[timeline.time].to_numpy() - first_period] = non_null_rows[
            name
        ].to_numpy()
