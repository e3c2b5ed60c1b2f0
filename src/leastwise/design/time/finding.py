"""Resolves a table's timeline, from the time and panel options or by automatic detection."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from leastwise.design.model_spec import ModelSpec
from leastwise.design.time.periods import Period
from leastwise.design.time.series_reader import SeriesReader
from leastwise.design.time.timeline import Timeline
from leastwise.errors import DataError, require
from leastwise.formatting import quote_text
from leastwise.numerics.accumulators import BufferedAccumulator, create_unique_accumulator
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.names import split_name_words
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing.label_keys import compute_label_keys, to_exact_integers
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source

_TIME = re.compile(r"((fiscal|calendar|time) )?(time|trend|period|year|yr|quarter|qtr|month|week|day|date|wave)")
_YEAR = re.compile(r"(fiscal |calendar )?(year|yr)")
_SUBPERIODS_PER_YEAR = {re.compile(r"(quarter|qtr|q)( n\w+)?"): 4, re.compile(r"(month|mon|mo)( n\w+)?"): 12}
_WITHIN_YEAR = re.compile(r"(quarter|qtr|month|mo|mon|week|day|hour|season|period)( (no|num|number|name))?")
_CONTAINS_DAYS = re.compile(r"(quarter|qtr|month|mo|mon|week)( (no|num|number|name))?")
_MAX_COLUMNS, _MAX_CANDIDATES, _MAX_PANELS = 100, 3, 2_000_000
_MIN_PERIODS, _MIN_PANEL_PERIODS, _MIN_COVERAGE = 8, 5, 0.75
_ALL_ROWS_KEY = ""  # key of the total row count in the result of _count_distinct
NO_TIME_ADVICE = (
    "Name the column of periods with --time, and with --panel any that tells series apart (time= and panel=)."
)


class TimeOptions(NamedTuple):
    """The user's `time` and `panel` options."""

    time: str | Sequence[str] | Literal[False] | None = None
    panel: str | None = None


class TimelineResult(NamedTuple):
    spec: ModelSpec
    notes: tuple[str, ...] = ()
    date_timeline: Timeline | None = None  # set if the table has dates but is not a time series


def resolve_timeline(
    spec: ModelSpec, reader: Reader, options: TimeOptions, validates: bool, needs_time: bool
) -> TimelineResult:
    """Attach the timeline in `options`. If none is named, detect one only where it would affect the result."""
    names = list(options.time) if isinstance(options.time, list | tuple) else [options.time] if options.time else []
    are_names = len(names) <= 2 and all(isinstance(name, str) for name in names)
    require(are_names, "time must be the name of a column, those of a year and of a month or quarter, or False.")
    require(isinstance(options.panel, str | None), "panel must be the name of a column.")
    require(options.time is not False or not options.panel, "panel goes with a time, so do not turn that off.")
    needs_time = needs_time or bool(spec.lags) or bool(options.panel)
    panel = options.panel and _get_formula_name(spec, reader, options.panel)
    result = TimelineResult(replace(spec, detects_time=options.time is not False))
    if names:
        timeline = _build_named_timeline(reader, [_get_formula_name(spec, reader, str(name)) for name in names], panel)
        result = TimelineResult(_attach_timeline(spec, timeline))
    elif options.time is not False and (needs_time or validates):
        result = detect_timeline(spec, reader, panel, require_time=needs_time)
    if result.spec.timeline is None and (spec.lags or panel):
        feature = "A panel" if panel else "A lag, lead or difference"
        raise DataError(" ".join([f"{feature} needs the rows' places in time.", *result.notes, NO_TIME_ADVICE]))
    if (resolved_spec := result.spec).timeline:
        return result._replace(
            spec=replace(
                resolved_spec,
                training_format=SeriesReader(reader, resolved_spec).training_format(resolved_spec.build_request()),
            )
        )
    return result


def detect_timeline(
    spec: ModelSpec, reader: Reader, panel: str | None = None, require_time: bool = False
) -> TimelineResult:
    """Detect the timeline of a series or panel. Unless `require_time`, clusters or frequencies disable detection."""
    if spec.timeline or not spec.detects_time:
        return TimelineResult(spec)
    if not require_time and (spec.clusters or spec.frequencies):
        return TimelineResult(spec)
    # Use a separate Source, so that columns which the fit does not use cause no notes or errors.
    search = partial(_search_timeline, replace(spec, levels=()), panel, require_time)
    try:
        timeline, is_series = Source(reader.engine, reader.options).read(search)
    except DataError as error:
        return TimelineResult(spec, (f"The rows were not taken in time order, as a column could not be read. {error}",))
    if timeline is None or not is_series:
        return TimelineResult(spec, date_timeline=timeline)
    panel_phrase = f", in a series for each {quote_text(timeline.panel)}" if timeline.panel else ""
    note = (
        f"Took {timeline.label} for the time{panel_phrase}, so lags, validation and Newey-West errors go by it. If the "
        "order means nothing, pass --no-time (time=False)."
    )
    return TimelineResult(_attach_timeline(spec, timeline), (note,))


def _get_formula_name(spec: ModelSpec, reader: Reader, name: str) -> str:
    """Return the formula's spelling of the column `name`, or `name` if the formula does not use it."""
    label = reader.header.find(name)
    used_names = (used_name for used_name in spec.column_types if used_name not in spec.derived)
    return next(
        (
            used_name
            for used_name in used_names
            if reader.header.matches(used_name) and reader.header.find(used_name) == label
        ),
        name,
    )


def _attach_timeline(spec: ModelSpec, timeline: Timeline) -> ModelSpec:
    """Set `timeline` and restore its columns' type, since categories and fixed effects are read as labels."""
    column_types = {
        name: timeline.kind if name in timeline.columns else column_type
        for name, column_type in spec.column_types.items()
    }
    return replace(spec, column_types=column_types, timeline=timeline)


def _build_named_timeline(reader: Reader, names: Sequence[str], panel: str | None) -> Timeline:
    column_names = [*names, *filter(None, [panel])]
    require(
        len(set(map(reader.header.find, column_names))) == len(column_names),
        "time and panel must be different columns.",
    )
    inferred_types, (time, *within) = reader.infer_types(column_names), names
    for name in names:
        if inferred_types[name].kind == "text" or (within and inferred_types[name].kind == "date"):
            raise DataError(
                f"Column {quote_text(name)} cannot be the time: it holds neither dates nor numbers of a year and "
                "month. Write the periods in one column, as in 2024-03, 2024-Q1 or 2024-03-31, or number them."
            )
    timeline = Timeline(time, "date" if inferred_types[time].kind == "date" else "number", None)
    if within:
        timeline = replace(timeline, within=within[0], per_year=_get_periods_per_year(within[0]) or 12)
    counts = reader.map_reduce(
        ReadRequest(timeline.column_types, local_time_columns=timeline.local), partial(_count_distinct, [timeline], ())
    )[timeline]
    if within and counts.invalid_count:
        raise DataError(
            f"Beside the year, {quote_text(within[0])} must count from 1 to {timeline.per_year}. Correct it."
        )
    timeline = replace(timeline, period=Period.from_times(counts.values(), timeline.kind == "date"))
    if (
        timeline.period is None and inferred_types[time].may_be_date and not within
    ):  # months are uneven as serial numbers
        timeline = Timeline(time, "date", None)
        counts = reader.map_reduce(ReadRequest(timeline.column_types), partial(_count_distinct, [timeline], ()))[
            timeline
        ]
        timeline = replace(timeline, period=Period.from_times(counts.values(), True))
    return replace(timeline, panel=panel, panel_kind=inferred_types[panel].as_label) if panel else timeline


def _get_periods_per_year(name: str) -> int | None:
    return next(
        (count for pattern, count in _SUBPERIODS_PER_YEAR.items() if pattern.fullmatch(split_name_words(name))), None
    )


@dataclass(frozen=True, eq=False)
class _DistinctCounts:
    rows: int
    distinct: BufferedAccumulator[np.ndarray] | None  # None if a label column exceeds _MAX_PANELS
    invalid_count: int = 0  # rows whose non-null values are not a valid time

    def merge(self, other: _DistinctCounts) -> _DistinctCounts:
        if self.distinct is None or other.distinct is None:
            return _DistinctCounts(self.rows + other.rows, None)
        distinct = self.distinct.merge(other.distinct)
        first_chunk = distinct.partials[0]
        exceeds_limit = first_chunk.dtype != float and len(first_chunk) > _MAX_PANELS
        return _DistinctCounts(
            self.rows + other.rows, None if exceeds_limit else distinct, self.invalid_count + other.invalid_count
        )

    def values(self) -> np.ndarray:
        return np.zeros(0) if self.distinct is None else self.distinct.compute_total()


def _count_distinct(
    timelines: Sequence[Timeline], labels: Sequence[str], batch: Batch
) -> dict[Timeline | str, _DistinctCounts]:
    counts: dict[Timeline | str, _DistinctCounts] = {_ALL_ROWS_KEY: _DistinctCounts(batch.row_count, None)}
    for timeline in timelines:
        for name in batch.issues.keys() & timeline.columns:
            raise DataError(batch.issues[name].message)
        times = timeline.compute_times(timeline.attach_timing(batch))
        is_known = np.isfinite(times)
        row_count = np.count_nonzero(is_known)
        null_count = sum(batch.columns[name].null_count() for name in timeline.columns)
        distinct = create_unique_accumulator(times if row_count == len(times) else times[is_known])
        counts[timeline] = _DistinctCounts(int(row_count), distinct, max(len(times) - int(row_count) - null_count, 0))
    for name in labels:
        values = batch.columns[name]
        counts[name] = _DistinctCounts(
            values.count(), create_unique_accumulator(compute_label_keys(values.unique().drop_nulls()))
        )
    return counts


def _search_timeline(
    spec: ModelSpec, panel: str | None, require_time: bool, reader: Reader
) -> tuple[Timeline | None, bool]:
    """Return the most likely timeline, and whether the table is a regular series or panel under it."""
    index_names = sorted(reader.header.index) if require_time else []
    names = [_get_formula_name(spec, reader, name) for name in [*index_names, *reader.header.named[:_MAX_COLUMNS]]]
    excluded = (*spec.response.columns, spec.weights, spec.frequencies, panel)
    names = [name for name in names if name not in excluded]
    inferred_types = reader.infer_types(dict.fromkeys([*names, *filter(None, [panel])]))
    candidates = _list_candidates(spec, {name: inferred_types[name].kind for name in names}, require_time)
    if not candidates:
        return None, False
    column_types = {
        name: column_type for candidate in candidates for name, column_type in candidate.column_types.items()
    }
    labels = (
        [panel]
        if panel
        else _find_panel_candidates(reader, candidates, [name for name in names if name not in column_types])
    )
    column_types |= {name: inferred_types[name].as_label for name in labels}
    local = frozenset(name for candidate in candidates for name in candidate.local)
    request = ReadRequest(
        column_types,
        training_format=spec.training_format,
        unencoded_columns=frozenset(labels),
        is_lenient=True,
        local_time_columns=local,
    )
    value_counts = reader.map_reduce(request, partial(_count_distinct, candidates, labels))

    row_count, fallback = value_counts[_ALL_ROWS_KEY].rows, None
    panel_counts = {
        name: len(value_counts[name].values()) for name in labels if value_counts[name].rows == row_count or panel
    }
    for candidate in candidates:
        candidate_counts, is_date = value_counts[candidate], candidate.kind == "date"
        values = candidate_counts.values()
        timeline = replace(candidate, period=Period.from_times(values, is_date))
        if is_date and fallback is None and len(values) >= _MIN_PERIODS:
            fallback = timeline
        if (
            timeline.period is None
            or candidate_counts.invalid_count
            or (candidate_counts.rows < row_count and not require_time)
        ):
            continue
        coverage = len(values) / (timeline.period.compute_indices(values[-1:])[0] + 1)
        if not require_time and (coverage < _MIN_COVERAGE or len(values) < _MIN_PANEL_PERIODS):
            continue
        if len(values) == candidate_counts.rows and not panel and (require_time or row_count >= _MIN_PERIODS):
            return timeline, True
        for name, panel_count in panel_counts.items():
            if not panel and not _MIN_COVERAGE * panel_count * len(values) <= row_count <= panel_count * len(values):
                continue
            panel_timeline = replace(timeline, panel=name, panel_kind=column_types[name])
            if (
                not panel
                and split_name_words(timeline.time) == "day"
                and _CONTAINS_DAYS.fullmatch(split_name_words(name))
            ):
                continue  # a day of the month alone does not order the rows
            if panel or not SeriesReader(reader, _attach_timeline(spec, panel_timeline)).has_duplicate_periods:
                is_calendar = not panel and _WITHIN_YEAR.fullmatch(split_name_words(name))
                return timeline if is_calendar else panel_timeline, True
    return fallback, False


def _list_candidates(spec: ModelSpec, column_types: Mapping[str, ColumnType], require_time: bool) -> list[Timeline]:
    numeric_names = [name for name, column_type in column_types.items() if column_type == "number"]
    candidates = [Timeline(name, "date", None) for name, column_type in column_types.items() if column_type == "date"]
    for year in (name for name in numeric_names if _YEAR.fullmatch(split_name_words(name))):
        candidates += [
            Timeline(year, "number", None, within=name, per_year=n)
            for name in numeric_names
            if (n := _get_periods_per_year(name))
        ]
    candidates += [Timeline(name, "number", None) for name in numeric_names if _TIME.fullmatch(split_name_words(name))]
    if require_time:  # prefer the time column in the formula, whose future values a forecast can generate
        return sorted(candidates, key=lambda candidate: candidate.time not in spec.column_types)[:_MAX_CANDIDATES]
    # A model with a term for each period cannot be validated on later periods.
    levels = {*spec.effect_columns, *(name for factor in spec.categories.values() for name in factor.columns)}
    return [candidate for candidate in candidates if candidate.time not in levels][:_MAX_CANDIDATES]


def _find_panel_candidates(reader: Reader, candidates: Sequence[Timeline], names: Sequence[str]) -> list[str]:
    """Return the label columns that, with a candidate time, uniquely identify the first rows of the table."""

    def read_head(*columns: str) -> pl.DataFrame:
        return pl.DataFrame({name: reader.inferrer.get_head_cells(reader.header.find(name)) for name in columns})

    def is_possible_panel(name: str) -> bool:
        values = read_head(name).to_series()
        if values.dtype.is_nested() or (values.dtype.is_float() and to_exact_integers(values.cast(pl.Float64)) is None):
            return False
        return any(not read_head(*candidate.columns, name).is_duplicated().any() for candidate in candidates)

    return sorted(filter(is_possible_panel, names), key=lambda name: read_head(name).n_unique())[:_MAX_CANDIDATES]
