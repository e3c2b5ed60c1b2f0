"""A reader that adds time columns and derived columns (lags, date parts, text comparisons) to each batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from leastwise.design.model_spec import ModelSpec
from leastwise.design.time.history import BatchEdges, KeyRuns, LagIndex, LagRange
from leastwise.design.time.periods import extract_date_part
from leastwise.design.time.timeline import Timeline
from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.formula.derived import build_derived_column
from leastwise.formula.functions import FUNCTIONS
from leastwise.formula.tree import ColumnOrigin
from leastwise.numerics.double_double import to_float64
from leastwise.sources.batch import Batch, ColumnIssue, ReadRequest, RescanHint, TrainingFormat
from leastwise.sources.dataset import Ranges, T, ValueRange
from leastwise.sources.names import normalize_string
from leastwise.sources.parsing import dates
from leastwise.sources.reader import Reader

_UNBOUNDED_LAGS = LagRange(back=1 << 40)


def wrap_series_reader(reader: Reader, spec: ModelSpec, needs_order: bool = True) -> Reader:
    """Wrap `reader` if `spec` has a timeline or derived columns. Unless `needs_order`, only lags use the timeline."""
    if not spec.lags and not needs_order:
        spec = replace(spec, timeline=None)
    return SeriesReader(reader, spec) if spec.timeline or spec.derived else reader


def compute_derived_values(origin: ColumnOrigin, values: pl.Series) -> pl.Series:
    """Apply the date part and comparison of `origin` to `values`, its already lagged source column."""
    if origin.part:
        values = extract_date_part(origin.part, values.to_numpy())
    if origin.test is None:
        return values
    operator, text = origin.test
    if values.dtype.is_float():  # dates
        with np.errstate(invalid="ignore"):  # an infinite date compares as NaN
            compared = FUNCTIONS[operator].value(values.to_numpy(), np.array(dates.parse_unambiguous_date(text)))
        return pl.Series(to_float64(compared), nan_to_null=True)
    is_equal = values.cast(pl.String) == normalize_string(text)
    return (is_equal if operator == "==" else ~is_equal).cast(pl.Float64)


class SeriesReader(Reader):
    def __init__(self, reader: Reader, spec: ModelSpec) -> None:
        super().__init__(reader.inferrer)
        self.spec, self.timeline = spec, spec.timeline
        self._lag_indexes: dict[tuple[tuple[str, ...], LagRange], LagIndex] = {}
        self._origins = {name: node.origin for name, node in spec.derived.items() if node.origin}

    def map_reduce(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> T:
        return super().map_reduce(self._to_source_request(request), self._build_mapper(request, map_batch))

    def map_batches(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> Iterator[T]:
        return super().map_batches(self._to_source_request(request), self._build_mapper(request, map_batch))

    def map_to_frame(self, request: ReadRequest, map_batch: Callable[[Batch], pl.DataFrame]) -> Any:
        if self.is_local:  # which goes through `map`
            return super().map_to_frame(request, map_batch)
        return super().map_to_frame(self._to_source_request(request), self._build_mapper(request, map_batch))

    def fix_row_order(self, request: ReadRequest) -> None:
        super().fix_row_order(self._to_source_request(request))

    def training_format(self, request: ReadRequest) -> TrainingFormat:
        return super().training_format(self._to_source_request(request))

    def find_missing_codes(self, request: ReadRequest, ranges: Ranges) -> dict[str, ColumnIssue]:
        source_ranges: dict[str, ValueRange] = {}
        for name, value_range in ranges.items():
            origin = self._origins.get(name, ColumnOrigin(name))
            if not origin.part and not origin.test:
                source_ranges[origin.column] = value_range.merge(source_ranges.get(origin.column, value_range))
        return super().find_missing_codes(self._to_source_request(request), source_ranges)

    def with_lags(self, request: ReadRequest, origins: Sequence[ColumnOrigin]) -> ReadRequest:
        """Extend `request` with the lags in `origins`, which the formula does not have."""
        extra_origins = {build_derived_column(origin).value: origin for origin in origins}
        self._origins |= {name: origin for name, origin in extra_origins.items() if name != origin.column}
        column_types = {name: self.spec.column_types[origin.column] for name, origin in extra_origins.items()}
        return replace(request, column_types={**column_types, **request.column_types})

    def get_lag_range(self, lags: Sequence[int]) -> LagRange:
        """Return the range of `lags`, unbounded if batches may differ between passes, as any row may be an edge."""
        has_stable_order = all(table.keeps_order for table in self.tables) if self.is_local else self.is_ordered
        return LagRange.from_lags(lags) if has_stable_order or not lags else _UNBOUNDED_LAGS

    @cached_property
    def has_duplicate_periods(self) -> bool:
        """Whether two rows of one panel share a period."""
        cached_history = next(iter(self._lag_indexes.values()), None)
        return (cached_history or self._get_lag_index((), LagRange())).repeated_key is not None

    def reject_duplicate_periods(self, feature: str, advice: str = "") -> None:
        timeline = self.timeline
        if timeline is None or not timeline.require_period(feature) or not self.has_duplicate_periods:
            return
        key = next(iter(self._lag_indexes.values())).repeated_key
        (first, time), (second, _), *_ = self.map_reduce(
            self.spec.build_request(()), partial(_find_rows_with_key, timeline, key)
        )
        panel_phrase = f" of one {quote_text(timeline.panel)}" if timeline.panel else ""
        panel_advice = "" if timeline.panel else ", name the column that tells the series apart with --panel (panel=)"
        raise DataError(
            f"{feature} needs one row for each period{panel_phrase}, but {first} and {second} both lie in that of "
            f"{timeline.label} = {timeline.format_time(time)}. Add up such rows{panel_advice}{advice}, or give a "
            "finer time, such as both a year and a month (--time twice)."
        )

    def _to_source_request(self, request: ReadRequest) -> ReadRequest:
        """Translate `request` to source columns, with batch boundaries that are the same on every pass."""
        spec, timeline = self.spec, self.timeline
        column_types = {
            name: column_type for name, column_type in request.column_types.items() if name not in self._origins
        }
        for name in request.column_types:
            if origin := self._origins.get(name):
                column_types[origin.column] = spec.column_types[origin.column]
        local = frozenset(
            source_origin.column
            for source_origin in self._origins.values()
            if source_origin.part or (source_origin.test and spec.column_types[source_origin.column] == "date")
        )
        if timeline is None:
            return replace(request, column_types=column_types, local_time_columns=local)
        is_extra = timeline.panel not in column_types and timeline.panel_kind in ("text", "code")
        unnumbered = request.unencoded_columns | ({timeline.panel} if timeline.panel and is_extra else set())
        return replace(
            request,
            column_types=timeline.column_types | column_types,
            unencoded_columns=unnumbered,
            local_time_columns=local | timeline.local,
            rescan_hint=RescanHint.MAYBE
            if spec.lags and request.rescan_hint is RescanHint.NEVER
            else request.rescan_hint,
            fixed_width=max(len(spec.column_types), len(spec.parts)) if spec.column_types else None,
        )

    def _build_mapper(self, request: ReadRequest, map_batch: Callable[[Batch], T]) -> _DerivingMapper[T]:
        origins = {name: self._origins[name] for name in request.column_types if name in self._origins}
        lagged = {name: origin for name, origin in origins.items() if origin.lag}
        columns = tuple(sorted({origin.column for origin in lagged.values()}))
        history = None
        if lagged and self.timeline:
            feature = format_list(lagged, most=1)
            self.timeline.require_period(feature)
            history = self._get_lag_index(columns, self.get_lag_range([origin.lag for origin in lagged.values()]))
            self.reject_duplicate_periods(feature)
        return _DerivingMapper(tuple(request.column_types), origins, self.timeline, columns, history, map_batch)

    def _get_lag_index(self, columns: tuple[str, ...], lag_range: LagRange) -> LagIndex:
        if self.timeline and (columns, lag_range) not in self._lag_indexes:
            batch_edges = self.map_reduce(
                self.spec.build_request(columns), partial(_collect_edges, self.timeline, lag_range)
            )
            self._lag_indexes[columns, lag_range] = LagIndex.from_edges(batch_edges)
        return self._lag_indexes[columns, lag_range]


@dataclass(frozen=True, eq=False)
class _DerivingMapper[T]:
    names: Sequence[str]
    origins: Mapping[str, ColumnOrigin]
    timeline: Timeline | None
    lagged: Sequence[str]  # the columns stored in `history`
    history: LagIndex | None
    map_batch: Callable[[Batch], T]

    def __call__(self, batch: Batch) -> T:
        if self.timeline:
            batch = self.timeline.attach_timing(batch)
        lags, columns = self._compute_lags(batch), dict(batch.columns)
        for name, origin in self.origins.items():
            columns[name] = compute_derived_values(
                origin, pl.Series(lags[name]) if origin.lag else batch.get_local_times(origin.column)
            )
        return self.map_batch(replace(batch, columns={name: columns[name] for name in self.names if name in columns}))

    def _compute_lags(self, batch: Batch) -> dict[str, np.ndarray]:
        if self.history is None or self.timeline is None:
            return {}
        timed_indices, lags = self.timeline.find_timed_rows(batch), {}
        runs = KeyRuns.from_keys(self.timeline.compute_keys(batch, timed_indices))
        for name, origin in self.origins.items():
            if origin.lag:
                values = batch.columns[origin.column].to_numpy()[timed_indices]
                lags[name] = values = self.history.get_lagged_values(
                    runs, values, self.lagged.index(origin.column), origin.lag
                )
                if len(values) < batch.row_count:
                    lags[name] = np.full(batch.row_count, np.nan)
                    lags[name][timed_indices] = values
        return lags


def _collect_edges(timeline: Timeline, lag_range: LagRange, batch: Batch) -> list[BatchEdges]:
    timed_indices = timeline.find_timed_rows(batch)
    columns = [values.to_numpy()[timed_indices] for values in batch.columns.values()]
    return [BatchEdges.from_keys(timeline.compute_keys(batch, timed_indices), columns, lag_range)]


def _find_rows_with_key(timeline: Timeline, key: int | None, batch: Batch) -> list[tuple[str, float]]:
    timed_indices = timeline.find_timed_rows(batch)
    row_indices = np.arange(batch.row_count)[timed_indices][timeline.compute_keys(batch, timed_indices) == key][:2]
    return [(batch.location.describe(row), float(timeline.compute_times(batch)[row])) for row in row_indices]
