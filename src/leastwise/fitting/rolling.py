"""Rolling regression: sorting the rows, and building the table of results for each window."""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.keys import ColumnKey
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.design.time.timeline import Timeline, WindowUnit
from leastwise.errors import DataError, TooFewRows, require, require_choice
from leastwise.estimators.least_squares import LeastSquares
from leastwise.fitting.checks import check_sentinel_values
from leastwise.fitting.fit import FitResult
from leastwise.fitting.horizon import to_typed_series
from leastwise.fitting.notes import collect_data_notes
from leastwise.fitting.training import TrainingSettings, train_model
from leastwise.fitting.windows import RollingRegression, WindowBounds
from leastwise.formatting import format_count
from leastwise.numerics.double_double import Numbers, combine_high_low, get_low_part, to_float64
from leastwise.results.stack_fits import compute_elimination_order, list_elimination_keys
from leastwise.sources.dataset import Dataset
from leastwise.sources.names import deduplicate_names
from leastwise.sources.parsing.label_keys import compute_label_keys, to_labels
from leastwise.sufficient_statistics.stack import build_dense_columns, compute_shiftable_mask

MAX_COLUMNS = 100
MAX_ELEMENTS = 200_000_000  # rows times columns


class RollingResult(NamedTuple):
    table: pl.DataFrame
    first_result_column: str  # the preceding columns identify the window
    notes: tuple[str, ...]


class _RollingData(NamedTuple):
    columns: Numbers
    metadata: pl.DataFrame  # position, weight and any time and panel


def fit_rolling_windows(
    spec: ModelSpec, dataset: Dataset, window: int | None, window_unit: WindowUnit | None, min_rows: int
) -> RollingResult:
    require(isinstance(min_rows, int | np.integer) and min_rows > 0, "min_rows must be a whole number, 1 or more.")
    timeline = spec.timeline
    window_unit = _resolve_window_unit(spec, dataset, window, window_unit)
    full_fit = train_model(spec, dataset, TrainingSettings(LeastSquares()))
    check_sentinel_values(dataset, spec.build_request(), full_fit.equations.statistics.ranges)
    design, keys = full_fit.design, list_elimination_keys(full_fit.design)
    _check_size(full_fit)

    is_computed = any(expr.op != "column" for expr in (spec.response, *design.spec.parts.values()))
    batches = TrainingDataset(dataset, design.spec).map_reduce(
        partial(_extract_batch_data, keys, timeline, is_computed), is_computed, {}
    )
    columns, metadata = _concatenate_and_sort(batches)
    series = metadata["series"].to_numpy() if "series" in metadata else np.zeros(len(metadata), np.int8)
    periods = np.arange(len(metadata))
    if timeline and window_unit == "periods":
        periods = timeline.require_period("A window of periods").compute_indices(metadata["time"].to_numpy())
    windows = WindowBounds.from_periods(series, periods, window)
    if not len(windows.ends):
        raise TooFewRows(
            f"No series is as long as the window, {format_count(window or 0, window_unit[:-1])}. Use a shorter one."
        )

    weights = metadata["weight"].to_numpy() if spec.weights else None
    is_categorical = np.array([bool(design.keys[i].cell) for i in compute_elimination_order(design)])
    regression = RollingRegression(
        columns, weights, compute_shiftable_mask(keys, design.intercept), is_categorical, design.intercept
    )
    results = np.empty((2 * len(design.keys) + 2, len(windows.ends)))
    has_fit = np.empty(len(windows.ends), bool)
    inverse_order = compute_elimination_order(design).argsort()
    for window_slice, window_results in regression.fit_windows(windows):
        results[:, window_slice] = np.vstack(
            [
                window_results.estimates[inverse_order],
                window_results.errors[inverse_order],
                window_results.r2,
                window_results.sigma,
            ]
        )
        has_fit[window_slice] = window_results.has_fit
    has_fit &= windows.ends - windows.starts >= min_rows
    results[:, ~has_fit] = np.nan
    if not has_fit.any():
        requirement = "min_rows" if min_rows > len(design.keys) else format_count(len(design.keys), "coefficient")
        raise TooFewRows(f"No window has rows enough for {requirement}. Use a longer one.")

    labels = _build_window_labels(timeline, metadata[windows.ends - 1])
    result_names = [*design.names, *(f"std_error({name})" for name in design.names), "r2", "sigma", "n"]
    names = deduplicate_names([*labels, *result_names])
    table = pl.DataFrame(
        dict(zip(names, [*labels.values(), *results, windows.ends - windows.starts], strict=True)), nan_to_null=True
    )
    unit = "rows" if window_unit == "rows" or not timeline or not timeline.period else f"periods of {timeline.label}"
    note = f"Each window has {'all the' if window is None else f'the last {window:,}'} {unit} up to its own."
    if timeline and not timeline.panel and metadata["time"].n_unique() < len(metadata):
        note += " Rows that share a time are fitted together: for a fit of each series, name its column with --panel."
    return RollingResult(
        table if window else table.filter(has_fit), names[len(labels)], (*collect_data_notes(full_fit), note)
    )


def _resolve_window_unit(
    spec: ModelSpec, dataset: Dataset, window: int | None, window_unit: WindowUnit | None
) -> WindowUnit:
    """Validate the arguments, and return the unit of `window`: rows or periods."""
    is_valid_window = isinstance(window, int | np.integer) and not isinstance(window, bool) and 0 < window < 2**31
    require(window is None or is_valid_window, "window must be a whole number of rows or periods, or None to expand.")
    require_choice("count", window_unit, (None, "periods", "rows"))
    require(not spec.effects and not spec.instruments, "A rolling fit takes no effects or instruments.")
    timeline = spec.timeline
    require(
        timeline or window_unit != "periods", "A window of periods needs the time. Name its column with --time (time=)."
    )
    require(timeline or dataset.is_ordered, "Spark keeps no order of rows, so name the time's column with time=.")
    return window_unit or ("periods" if timeline and timeline.period else "rows")


def _check_size(full_fit: FitResult) -> None:
    column_count = len(full_fit.design.keys)
    require(column_count <= MAX_COLUMNS, f"The model has {column_count:,} columns; a rolling fit takes {MAX_COLUMNS}.")
    if full_fit.equations.rows * (column_count + 1) > MAX_ELEMENTS:
        raise DataError(
            f"A rolling fit holds its rows and results in memory. "
            f"With {format_count(column_count, 'column')} the limit is "
            f"{MAX_ELEMENTS // (column_count + 1):,} rows, and there are {full_fit.equations.rows:,}. "
            "Fit them in several parts."
        )


def _extract_batch_data(
    keys: list[ColumnKey], timeline: Timeline | None, extended: bool, rows: DesignBatch
) -> list[_RollingData]:
    metadata = {"position": pl.Series(rows.positions)}
    if rows.weights is not None:
        metadata["weight"] = pl.Series(rows.weights)
    if timeline:
        metadata["time"] = pl.Series(timeline.compute_times(rows.batch)[rows.index])
    if timeline and timeline.panel:
        metadata["panel"] = to_labels(rows.batch.timing[timeline.panel].gather(rows.index))
        metadata["series"] = pl.Series(compute_label_keys(rows.batch.timing[timeline.panel])[rows.index])
    return [_RollingData(build_dense_columns(keys, rows, extended), pl.DataFrame(metadata))]


def _concatenate_and_sort(batches: list[_RollingData]) -> _RollingData:
    """Concatenate `batches`, and sort by series, in order of first appearance, and then by time."""
    metadata = pl.concat([batch.metadata for batch in batches], how="vertical_relaxed")
    low_parts = [low_part for batch in batches if (low_part := get_low_part(batch.columns)) is not None]
    columns = combine_high_low(
        np.hstack([to_float64(batch.columns) for batch in batches]), np.hstack(low_parts) if low_parts else None
    )
    batches.clear()
    if "series" in metadata:
        metadata = metadata.with_columns(series=pl.col("position").min().over("series"))
    order = metadata.select(
        pl.arg_sort_by([name for name in ("series", "time", "position") if name in metadata])
    ).to_series()
    return (
        _RollingData(columns, metadata)
        if order.is_sorted()
        else _RollingData(columns[:, order.to_numpy()], metadata[order])
    )


def _build_window_labels(timeline: Timeline | None, metadata: pl.DataFrame) -> dict[str, pl.Series]:
    if timeline is None:
        return {"row": metadata["position"] + 1}
    labels = {timeline.panel: metadata["panel"]} if timeline.panel else {}
    times = timeline.compute_column_values(metadata["time"].to_numpy())
    return labels | {name: to_typed_series(values, timeline.kind) for name, values in times.items()}
