"""SQL syntax and limits of each supported database."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from leastwise.errors import require

_MAX_GROUP_OPERANDS = 50
_CONTROL_CHARACTER = re.compile(r"([\x00-\x1f\x7f])")
# The code points with Unicode's White_Space property, less the two no-break spaces, which are replaced by U+0020.
_WHITESPACE = (*range(0x9, 0xE), 0x20, 0x85, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x205F, 0x3000)


@dataclass(frozen=True)
class SqlDialect:
    """The SQL fields are format templates, in which {0} is the operand."""

    name: str
    number: str  # NULL for a non-numeric value
    boolean: str  # the same, for a column that may be boolean
    days: str  # since 1970; {1} is the fraction of a day in one unit of the first field of a time such as 19:40
    timestamp_days: str  # the same, of an ISO timestamp in text
    text: str  # compared character by character, regardless of the column's collation
    trim: str  # with no-break spaces as spaces, and without leading or trailing whitespace
    field: str = "EXTRACT({1} FROM DATE '1970-01-01' + CAST(FLOOR({0}) AS INTEGER))"  # of days; {1} is YEAR or MONTH
    char_function: str = "CHR"
    operand: str = "{0}"  # guarded against underflow in products
    infinity: str = "CAST('Infinity' AS DOUBLE PRECISION)"
    interval_case: str = ""  # a WHEN clause that gives the days of an INTERVAL column
    max_columns: int | None = None  # of a table or a SELECT list
    max_joins: int | None = None
    max_crossed_categories: int | None = None  # in one term, each of which nests a CASE

    def quote_identifier(self, name: str) -> str:
        require("\0" not in name, f"The name {name!r} contains a NUL character, which SQL does not allow. Rename it.")
        # SQLite reads a mistyped "name" as a string, but never a `name`.
        quote = "`" if self.name == "sqlite" else '"'
        return quote + name.replace(quote, quote * 2) + quote

    def render_string(self, text: str) -> str:
        """Return a constant to compare with trimmed text. Clients alter control characters, so those become calls."""
        if self.name == "postgres" and "\0" in text:
            return "' '"  # PostgreSQL's text cannot contain NUL, and no trimmed text equals a space
        parts = [
            f"{self.char_function}({ord(part)})" if index % 2 else self._quote_text(part)
            for index, part in enumerate(_CONTROL_CHARACTER.split(text))
        ]
        return join_expressions(parts, "||") if len(parts) > 1 else parts[0]

    def render_number(self, value: float) -> str:
        if math.isinf(value):
            return self.infinity if value > 0 else f"(-{self.infinity})"
        return render_float(value)

    def _quote_text(self, text: str) -> str:
        literal = "'" + text.replace("'", "''") + "'"
        if self.name == "postgres" and "\\" in text:  # E'' is independent of standard_conforming_strings
            return "E" + literal.replace("\\", "\\\\")
        return literal


_BOOLEAN = "CASE LOWER(CAST({0} AS TEXT)) WHEN 'true' THEN 1e0 WHEN 'false' THEN 0e0 ELSE %s END"
_DOUBLE = "NULLIF(CAST({0} AS DOUBLE PRECISION), 'NaN')"
_EPOCH = "(CAST(EXTRACT(EPOCH FROM {0}) AS DOUBLE PRECISION) / 86400)"
_INTERVAL = "CAST(CAST({0} AS TEXT) AS INTERVAL)"  # compiles for a column of any type
# EPOCH counts a month as 30 days, but a year as 365.25. %s is the excess over the year that `predict` is given.
_INTERVAL_DAYS = f"{_EPOCH} - %s * EXTRACT(YEAR FROM {_INTERVAL})"
_TIMESTAMP_DAYS = _EPOCH.format("CAST({0} AS TIMESTAMP)")
_DUCKDB_DAYS = (  # its EPOCH of an infinite date is NULL
    f"COALESCE({_EPOCH}, CAST(CASE WHEN CAST({{0}} AS TEXT) LIKE '%infinity' THEN CAST({{0}} AS TEXT) END AS DOUBLE))"
)
# Escapes in a regular expression are valid in every server encoding, whereas CHR(8239) is not.
_POSTGRES_WHITESPACE = "[" + "".join(rf"\\u{code:04x}" for code in _WHITESPACE) + "]+"
_POSTGRES_TRIM = (
    r"REGEXP_REPLACE(REGEXP_REPLACE({0}, E'[\\u00a0\\u202f]', ' ', 'g'),"
    f" E'^{_POSTGRES_WHITESPACE}|{_POSTGRES_WHITESPACE}$', '', 'g')"
)

_SQLITE_INFINITY = (  # stored as text
    " WHEN LOWER({0}) IN ('inf', '+inf', 'infinity', '+infinity') THEN 9e999"
    " WHEN LOWER({0}) IN ('-inf', '-infinity') THEN -9e999"
)
# A plain CAST converts non-numeric text to 0.
_SQLITE_NUMBER = f"CASE WHEN {{0}} = CAST({{0}} AS NUMERIC) THEN CAST({{0}} AS REAL){_SQLITE_INFINITY} END"
_MINUTES = "SUBSTR({0}, INSTR({0}, ':') + 1)"  # and what follows them
_SECONDS = _MINUTES.format(_MINUTES)
_SQLITE_DAYS = (
    # SQLite would put a time without a date in the year 2000.
    "CASE WHEN {0} GLOB '*[0-9]:[0-9]*' AND {0} NOT GLOB '*[^0-9:.]*' THEN CASE WHEN {0} GLOB '*:*:*'"
    f" THEN (3600 * CAST({{0}} AS INTEGER) + 60 * CAST({_MINUTES} AS INTEGER) + CAST({_SECONDS} AS REAL)) / 86400e0"
    f" ELSE (CAST({{0}} AS INTEGER) + CAST({_MINUTES} AS REAL) / 60) * {{1}} END"
    f"{_SQLITE_INFINITY}"
    " ELSE (STRFTIME('%s', {0}) + (STRFTIME('%f', {0}) - STRFTIME('%S', {0}))) / 86400e0 END"
)

DIALECTS = {
    "sqlite": SqlDialect(
        "sqlite",
        number=_SQLITE_NUMBER,
        boolean=_BOOLEAN % _SQLITE_NUMBER,
        days=_SQLITE_DAYS,
        timestamp_days="(STRFTIME('%s', {0}) / 86400e0)",
        text="(CAST({0} AS TEXT) COLLATE BINARY)",
        trim=f"TRIM(REPLACE(REPLACE({{0}}, CHAR(160), ' '), CHAR(8239), ' '), CHAR{_WHITESPACE})",
        field="STRFTIME('{2}', FLOOR({0}) * 86400, 'unixepoch')",  # {2} is %Y or %m
        char_function="CHAR",
        infinity="9e999",
        max_columns=2_000,
        max_joins=63,
        max_crossed_categories=8,
    ),
    "postgres": SqlDialect(
        "postgres",
        number=_DOUBLE,
        boolean=_BOOLEAN % _DOUBLE.format("CAST({0} AS TEXT)"),
        days=_EPOCH,
        timestamp_days=_TIMESTAMP_DAYS,
        text='(CAST({0} AS TEXT) COLLATE "default")',
        trim=_POSTGRES_TRIM,
        # A product that underflows aborts the query too. This flushes magnitudes below 1e-150 to 0.
        operand="({0} + 1e-134 - 1e-134)",
        # psycopg loads a year as 365 days. COALESCE resolves a domain to its base type.
        interval_case=" WHEN PG_TYPEOF(COALESCE({0}, NULL)) = CAST('interval' AS REGTYPE) THEN "
        + _INTERVAL_DAYS % 0.25,
        max_columns=1_600,
    ),
    "duckdb": SqlDialect(
        "duckdb",
        number=_DOUBLE,
        boolean=_BOOLEAN % _DOUBLE,
        days=_DUCKDB_DAYS,
        timestamp_days=_TIMESTAMP_DAYS,
        text="DECODE(ENCODE(CAST({0} AS TEXT)))",
        trim="TRIM(REPLACE(REPLACE({0}, CHR(160), ' '), CHR(8239), ' '), "
        + " || ".join(f"CHR({code})" for code in _WHITESPACE)
        + ")",
        # DuckDB exports a year as 12 months of 30 days.
        interval_case=" WHEN TYPEOF({0}) = 'INTERVAL' THEN " + _INTERVAL_DAYS % 5.25,
    ),
}


def render_float(value: float) -> str:
    text = repr(float(value))
    if "e" not in text:
        text += "e0"  # an exponent makes it floating point
    return f"({text})" if text.startswith("-") else text


def join_expressions(items: Sequence[str], operator: str) -> str:
    # In groups, because databases limit the depth of an expression.
    if len(items) > _MAX_GROUP_OPERANDS:
        return join_expressions(
            [
                join_expressions(items[i : i + _MAX_GROUP_OPERANDS], operator)
                for i in range(0, len(items), _MAX_GROUP_OPERANDS)
            ],
            operator,
        )
    return "(" + f"\n    {operator} ".join(items) + ")"
