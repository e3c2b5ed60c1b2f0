"""Lags and leads, by joining the table to itself on panel and period. A period with two rows has no value."""

from dataclasses import replace
from itertools import batched
from typing import NamedTuple

from leastwise.design.time.periods import MONDAY, SECONDS_PER_DAY, STEP_TOLERANCE, Period
from leastwise.formula.derived import get_origin
from leastwise.report.sql.dialects import render_float
from leastwise.report.sql.values import ValueRenderer

_LAGS_PER_SUBQUERY = 32  # each is a join, of which SQLite allows 63 in one SELECT


class LagJoins(NamedTuple):
    tables: list[str]  # for a WITH clause
    joins: list[str]
    present: list[str]  # NOT NULL conditions, where missing lags would otherwise be imputed


def build_lag_joins(values: ValueRenderer, source: str) -> LagJoins:
    spec = values.spec
    timeline = values.spec.timeline
    result = LagJoins([], [], [])
    lag_names = [name for name in spec.lags if name in spec.inputs]
    if not lag_names or timeline is None:
        return result
    if spec.fills_missing:
        result.present.extend(
            f"{values.bindings.bind_expression(values.get_lag_alias(name))} IS NOT NULL" for name in lag_names
        )
    values = replace(values, spec=replace(spec, column_types=timeline.column_types | dict(spec.column_types)))
    time = values.render_local_time(timeline.time)
    if timeline.within:
        time = (
            f"({time} + ({values.render_number(timeline.within, boolean=False)} - 1) / "
            f"{render_float(timeline.per_year)})"
        )
    keys = {"period": _render_period_index(timeline.require_period("A lag"), values, time)}
    if timeline.panel:
        is_text = values.spec.column_types[timeline.panel] == "text"
        keys["panel"] = (
            values.render_text(timeline.panel) if is_text else values.dialect.quote_identifier(timeline.panel)
        )
    keys = {f"leastwise_{name}": values.bindings.render_scalar(key) for name, key in keys.items()}

    value_columns: dict[str, str] = {}  # the name of each expression in `leastwise_periods`
    selections: dict[int, list[tuple[str, str]]] = {}  # for each lag, those names and their aliases
    for name in lag_names:
        boolean = name in values.ranges and set(values.ranges[name]) <= {0, 1}
        value = values.render_number(get_origin(spec.column(name)).column, boolean)
        value_column = value_columns.setdefault(value, f"leastwise_value_{len(value_columns) + 1}")
        selections.setdefault(spec.lags[name], []).append((value_column, values.get_lag_alias(name)))
    columns = [f"{key} AS {name}" for name, key in keys.items()]
    for value, name in value_columns.items():
        columns.append(f"CASE WHEN COUNT(*) = 1 THEN MAX({values.bindings.render_scalar(value)}) END AS {name}")
    groups = ", ".join(str(index + 1) for index in range(len(keys)))
    result.tables.append(f"leastwise_periods AS (SELECT {', '.join(columns)} FROM {source} GROUP BY {groups})")

    for index, lags in enumerate(batched(sorted(selections), _LAGS_PER_SUBQUERY, strict=False), 1):
        subquery = _render_lag_subquery(list(keys), {lag: selections[lag] for lag in lags})
        matches = " AND ".join(f"leastwise_lags_{index}.{name} = {key}" for name, key in keys.items())
        result.joins.append(f"LEFT JOIN ({subquery}) AS leastwise_lags_{index} ON {matches}")
    return result


def _render_lag_subquery(keys: list[str], selections: dict[int, list[tuple[str, str]]]) -> str:
    """Return a SELECT with a row for each period and panel, and the values at the lags in `selections`."""
    period, *panel = keys
    columns, joins = [f"base.{key}" for key in keys], []
    for index, (lag, selection) in enumerate(selections.items(), 1):
        columns += [f"lag_{index}.{name} AS {alias}" for name, alias in selection]
        matches = [f"lag_{index}.{period} = base.{period} - {render_float(lag)}"]
        matches += [f"lag_{index}.{key} = base.{key}" for key in panel]
        joins.append(f"\n  LEFT JOIN leastwise_periods AS lag_{index} ON {' AND '.join(matches)}")
    return f"SELECT {', '.join(columns)} FROM leastwise_periods AS base{''.join(joins)}"


def _render_period_index(period: Period, values: ValueRenderer, time: str) -> str:
    week = f"FLOOR(({time} - {render_float(MONDAY)}) / 7)"
    weekday = values.render_date_part("weekday", time)
    year = values.render_date_part("year", time)
    leap_days = " ".join(
        f"{sign} FLOOR(({year} - 1) / {render_float(n)})" for sign, n in (("+", 4), ("-", 100), ("+", 400))
    )
    year_week = f"FLOOR(({time} - (365 * ({year} - 1970) {leap_days} - 477)) / 7)"  # 477 leap days precede 1970
    ticks = {
        "year_week": f"52 * ({year} - 1970) + CASE WHEN {year_week} > 51 THEN 51 ELSE {year_week} END",
        "number": time,
        "second": f"{time} * {SECONDS_PER_DAY}",
        "day": f"FLOOR({time})",
        "week": week,
        "weekday": f"5 * {week} + CASE WHEN {weekday} > 4 THEN 4 ELSE {weekday} END",
        "month": f"12 * ({values.render_date_part('year', time)} - 1970) + {values.render_date_part('month', time)}",
    }
    return (
        f"FLOOR(({ticks[period.unit]} - {render_float(period.origin - STEP_TOLERANCE * period.step)}) / "
        f"{render_float(period.step)})"
    )
