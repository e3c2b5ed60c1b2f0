"""A table's columns as SQL, read as `predict` reads them, and arithmetic on them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.keys import is_indicator
from leastwise.design.model_spec import ModelSpec
from leastwise.design.time.periods import DATE_PART_LEVELS, MONDAY
from leastwise.errors import require
from leastwise.formatting import quote_text
from leastwise.formula.categories import format_bin_labels, get_breaks
from leastwise.formula.evaluate import FITTED
from leastwise.formula.functions import FUNCTIONS, MAX_OPERAND
from leastwise.formula.tree import ColumnOrigin, Expr, get_literal
from leastwise.report.sql.bindings import Bindings
from leastwise.report.sql.dialects import SqlDialect, render_float
from leastwise.sources.dataset import Ranges
from leastwise.sources.names import normalize_string
from leastwise.sources.parsing import dates

_MAX_FLOAT = float(np.finfo(float).max)
_MIN_DAY, _MAX_DAY = ((day - date(1970, 1, 1)).days for day in (date.min, date.max))  # both represent infinity
_MILLISECONDS_PER_DAY = 86_400_000
_MAX_REPLACED_LETTERS = 60
_MAX_NESTED_CALLS = 6


class CategorySql(NamedTuple):
    operand: str  # the SQL expression to compare
    literals: dict[str, list[str]]  # the SQL literals that match each level


@dataclass(frozen=True)
class ValueRenderer:
    """Its expressions contain placeholders, which `bindings` renders."""

    dialect: SqlDialect
    spec: ModelSpec
    ranges: Ranges

    @cached_property
    def bindings(self) -> Bindings:
        return Bindings(self.dialect)

    def render_arithmetic(self, expr: Expr, limit: float | None = None, fitted: str | None = None) -> str:
        """Render `expr`, as NULL where an operand is too large or the result's magnitude exceeds `limit`."""
        if (constant := get_literal(expr)) is not None and (limit is None or abs(constant) <= limit):
            return render_float(constant)
        if limit is None:
            return self.bindings.shorten_expression(self._render_expression(expr, fitted))
        if expr.op == "column" and fitted is None and expr.text not in self.spec.transform_state:
            value = self._read_column(expr.value)  # `limit` also excludes infinity
        else:
            value = self.render_arithmetic(expr, fitted=fitted)
        return self._limit_magnitude(value, limit, self.dialect.operand)

    def _render_expression(self, expr: Expr, fitted: str | None) -> str:
        if fitted is not None and expr == FITTED:
            return fitted
        if expr.op == "column":
            if expr.text in self.spec.transform_state:
                return (
                    f"COALESCE({self.render_number(expr.value)}, {render_float(*self.spec.transform_state[expr.text])})"
                )
            return self.render_number(expr.value)
        function = FUNCTIONS[expr.op]
        if is_indicator(expr):  # their sum is NULL if any of them is, and cannot overflow
            arguments = [f"SIGN({self.render_number(name)})" for name in expr.columns]
        else:
            limit = MAX_OPERAND if function.bounded else None
            arguments = [self.render_arithmetic(arg, limit, fitted) for arg in expr.args]
        if function.arity is None:
            arguments = [self.bindings.join_operands(arguments, "+")]
        if function.is_stateful:
            arguments += map(render_float, self.spec.transform_state[expr.text])
        text = function.sql.format(*arguments)
        return self._limit_magnitude(text) if expr.op == "/" else text  # only a quotient of operands can overflow

    def _limit_magnitude(self, value: str, limit: float = _MAX_FLOAT, template: str = "{0}") -> str:
        value = self.bindings.shorten_expression(value)
        return self.bindings.bind_expression(
            f"CASE WHEN ABS({value}) <= {render_float(limit)} THEN {template.format(value)} END"
        )

    def render_imputation(self, expr: Expr, fill: str, otherwise: str) -> str:
        is_missing = self.bindings.join_operands([f"{self.render_number(name)} IS NULL" for name in expr.columns], "OR")
        return f"CASE WHEN {is_missing} THEN {fill} ELSE {otherwise} END"

    def build_finite_conditions(self) -> list[str]:
        """Return the conditions that reject a row with an infinite input, where NULL would be imputed instead."""
        spec = self.spec
        if not spec.fills_missing:
            return []
        names = [name for name in spec.inputs if spec.column(name).origin is None]
        return [
            f"ABS(COALESCE({self._read_column(name)}, 0)) <= {render_float(_MAX_FLOAT)}"
            for name in names
            if spec.column_types[name] in ("number", "date")
        ]

    def render_number(self, name: str, boolean: bool | None = None) -> str:
        """Return a column's value, or NULL if it is missing or infinite."""
        return self._limit_magnitude(self._read_column(name, boolean))

    def _read_column(self, name: str, boolean: bool | None = None) -> str:
        """Return a column's value, which may be infinite."""
        if (origin := self.spec.column(name).origin) is not None:
            return self.bindings.shorten_expression(self._render_derived(name, origin))
        if self.spec.column_types[name] == "date":
            return self._read_days(name)
        if boolean is None:
            boolean = set(self.ranges[name]) <= {0, 1}
        return self._read_number(name, self.dialect.boolean if boolean else self.dialect.number)

    def _read_number(self, name: str, template: str) -> str:
        value = self.bindings.bind_expression(template.format(self.dialect.quote_identifier(name)))
        return self._exclude_markers(value, list(map(self.dialect.render_number, self._numeric_markers)))

    def _read_days(self, name: str) -> str:
        """Return the days since 1970 of a date, or the length in days of a time or an interval."""
        dialect, column_format = self.dialect, self.spec.training_format.get_column_format(name)
        column, interval_case = dialect.quote_identifier(name), ""
        if column_format.stored_as is None:
            days = dialect.days.format(column, render_float(1 / 1440 if column_format.clock == "m:ss" else 1 / 24))
            interval_case = dialect.interval_case.format(column)
        else:
            number = self._read_number(name, dialect.number)
            days = (
                self._render_packed_date(number)
                if column_format.stored_as == "packed"
                else f"({number} - {dates.SERIAL_1970})"
            )
        days = self.bindings.bind_expression(days)
        days = self.bindings.bind_expression(
            f"CASE{interval_case} WHEN {days} >= {_MAX_DAY} THEN {dialect.infinity}"
            f" WHEN {days} <= {_MIN_DAY} THEN -{dialect.infinity} ELSE {days} END"
        )
        return self._exclude_markers(days, list(map(dialect.render_number, self._date_markers)))

    @cached_property
    def _numeric_markers(self) -> list[float]:
        markers = pl.Series(self.spec.training_format.missing_values, dtype=pl.String)
        return markers.cast(pl.Float64, strict=False).drop_nulls().drop_nans().to_list()

    @cached_property
    def _date_markers(self) -> list[float]:
        days = [
            day
            for day in map(dates.parse_unambiguous_date, self.spec.training_format.missing_values)
            if day is not None
        ]
        return days + [value for value in self._numeric_markers if np.isinf(value)]

    def _exclude_markers(self, value: str, markers: Sequence[str]) -> str:
        if not markers:
            return value
        if len(markers) == 1:
            return self.bindings.bind_expression(f"NULLIF({value}, {markers[0]})")
        return self.bindings.bind_expression(f"CASE WHEN {value} NOT IN ({', '.join(markers)}) THEN {value} END")

    def _render_derived(self, name: str, origin: ColumnOrigin) -> str:
        if origin.test and self.spec.column_types[origin.column] == "text":
            operator, level = origin.test
            return FUNCTIONS[operator].sql.format(
                self.render_text(origin.column), self.dialect.render_string(normalize_string(level))
            )
        text = (
            self.bindings.bind_expression(self.get_lag_alias(name))
            if origin.lag
            else self.render_local_time(origin.column)
        )
        if origin.part:
            text = self.bindings.shorten_expression(self.render_date_part(origin.part, text))
        if origin.test is None:
            return text
        operator, level = origin.test
        value = DATE_PART_LEVELS[origin.part].index(level) if origin.part else dates.parse_unambiguous_date(level)
        if np.isinf(value or 0):  # `predict` compares nothing with infinity
            return "CAST(NULL AS DOUBLE PRECISION)"
        return FUNCTIONS[operator].sql.format(text, render_float(value or 0))

    def render_local_time(self, name: str) -> str:
        """Render column `name` for calendar arithmetic. A column with a time zone is rejected."""
        require(
            not self.spec.training_format.get_column_format(name).has_zone,
            f"The model goes by the local clock of {quote_text(name)}, but a database would go by UTC. Store the times "
            "without their zone, fit again, and export that.",
        )
        return self.render_number(name, boolean=False)

    def get_lag_alias(self, name: str) -> str:
        """Return an alias that is unlikely to collide with the user's columns."""
        return f"leastwise_lagged_{list(self.spec.lags).index(name) + 1}"

    def render_date_part(self, part: str, days: str) -> str:
        """Render the year of `days`, or the zero-based level index of another date `part`."""
        if part == "weekday":
            return f"(FLOOR({days}) - {render_float(MONDAY)} - 7 * FLOOR(({days} - {render_float(MONDAY)}) / 7))"
        if part == "hour":
            hours = f"FLOOR(({days} * {_MILLISECONDS_PER_DAY} + 0.5) / 3600000)"
            return f"({hours} - 24 * FLOOR({hours} / 24))"
        fields = ("YEAR", "%Y") if part == "year" else ("MONTH", "%m")
        number = f"CAST({self.dialect.field.format(days, *fields)} AS DOUBLE PRECISION)"
        return {"year": number, "month": f"({number} - 1)", "quarter": f"FLOOR(({number} - 1) / 3)"}[part]

    def render_category(self, factor: Expr, levels: Sequence[str]) -> CategorySql:
        (name,) = factor.columns
        column_type = self.spec.column_types[name]
        if factor.op == "cut":
            value = self.render_arithmetic(factor.args[0])
            breaks = get_breaks(factor)
            cases = " ".join(f"WHEN {value} <= {render_float(edge)} THEN {i}" for i, edge in enumerate(breaks))
            operand = f"CASE {cases} WHEN {value} > {render_float(breaks[-1])} THEN {len(breaks)} END"
            return CategorySql(operand, {level: [str(i)] for i, level in enumerate(format_bin_labels(breaks))})
        if (origin := self.spec.column(name).origin) and origin.part in DATE_PART_LEVELS:
            index_literals = {level.lower(): [render_float(i)] for i, level in enumerate(DATE_PART_LEVELS[origin.part])}
            return CategorySql(self.render_number(name), {level: index_literals[level.lower()] for level in levels})
        if column_type == "date":  # levels have millisecond precision
            days = dates.TimestampParser(pl.Series(levels, dtype=pl.String)).parse_days(dates.DateFormat())
            timestamp_literals = {
                level: [render_float(round(day * _MILLISECONDS_PER_DAY))]
                for level, day in zip(levels, days, strict=True)
            }
            return CategorySql(
                f"ROUND({self.render_number(name, boolean=False)} * {_MILLISECONDS_PER_DAY})", timestamp_literals
            )
        if column_type != "text" and all(map(_is_number, levels)):
            # In a code column, infinity is a level.
            read = self._read_column if column_type == "code" else self.render_number
            return CategorySql(read(name, set(levels) <= {"0", "1"}), _render_numeric_levels(self.dialect, levels))
        forms = {level: dict.fromkeys([level, unicodedata.normalize("NFD", level)]) for level in levels}
        text = self.render_text(name)
        return CategorySql(
            self._render_lowercase(text, levels) if factor.ignores_case else text,
            {level: list(map(self.dialect.render_string, variants)) for level, variants in forms.items()},
        )

    def render_text(self, name: str) -> str:
        dialect, training_format = self.dialect, self.spec.training_format
        text = dialect.trim.format(dialect.text.format(dialect.quote_identifier(name)))
        text = self.bindings.bind_expression(
            f"REPLACE({text}, {dialect.char_function}(13) || {dialect.char_function}(10), {dialect.char_function}(10))"
        )
        return self._exclude_markers(
            text,
            list(
                map(
                    dialect.render_string,
                    ("", *training_format.missing_values, *training_format.get_column_format(name).missing_tokens),
                )
            ),
        )

    def _render_lowercase(self, text: str, levels: Sequence[str]) -> str:
        """Lowercase `text`. LOWER can be ASCII-only, so the other letters in `levels` are replaced individually."""
        text, string = f"LOWER({text})", self.dialect.render_string
        letters = {
            character for character in "".join(levels) if not character.isascii() and character.upper() != character
        }
        for batch in batched(sorted(letters)[:_MAX_REPLACED_LETTERS], _MAX_NESTED_CALLS, strict=False):
            for letter in batch:
                text = f"REPLACE({text}, {string(letter.upper())}, {string(letter)})"
            text = self.bindings.bind_expression(text)
        return text

    def _render_packed_date(self, number: str) -> str:
        """Render the days since 1970 of a packed date such as 202304, 20230403 or 20230403101500."""
        digits = f"CAST(CAST(CASE WHEN {number} BETWEEN 1e5 AND 1e14 THEN {number} END AS BIGINT) AS TEXT)"
        digits = self.bindings.bind_expression(digits)
        padded_digits = self.bindings.bind_expression(f"({digits} || SUBSTR('00000001000000', LENGTH({digits}) + 1))")
        fields = [f"SUBSTR({padded_digits}, 1, 4)"]
        for separator, start in zip("-- ::", range(5, 15, 2), strict=True):
            fields.append(f"'{separator}' || SUBSTR({padded_digits}, {start}, 2)")
        return self.dialect.timestamp_days.format(f"({' || '.join(fields)})")


def _render_numeric_levels(dialect: SqlDialect, levels: Sequence[str]) -> dict[str, list[str]]:
    """Return each level's literals, including the float32 one: 0.1 is stored as 0.10000000149."""
    values = {level: float(level) for level in levels}
    exact_values, literals = set(values.values()), {}
    for level, value in values.items():
        with np.errstate(over="ignore"):
            single = np.float32(value)
        literals[level] = [dialect.render_number(value)]
        if float(str(single)) == value and float(single) not in exact_values:
            literals[level].append(render_float(float(single)))
    return literals


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[-+]?[0-9]+)?|-?inf", text))
