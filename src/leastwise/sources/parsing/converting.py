"""Convert a column's raw cells by its schema. An invalid cell is set to null and reported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

import polars as pl

from leastwise.formatting import format_list, quote_text
from leastwise.sources.batch import BatchLocation, ColumnIssue
from leastwise.sources.formats.table import LITERAL_PREFIX
from leastwise.sources.missing_tokens import ERROR_TOKENS, MISSING_TOKENS
from leastwise.sources.options import format_option, format_type_option
from leastwise.sources.parsing import dates, numbers
from leastwise.sources.parsing.column_sample import ColumnSample
from leastwise.sources.parsing.label_keys import to_exact_integers
from leastwise.sources.parsing.parse_schema import ColumnSchema, SchemaMismatchError
from leastwise.sources.parsing.text import (
    is_missing,
    is_opaque,
    is_plain_word,
    is_text,
    map_to_enum,
    normalize_text,
    set_null_where,
)
from leastwise.sources.parsing.type_inference import infer_type

_MAX_FOOTER_ROWS = 8
_INTEGER_PATTERN, _NORMALIZED_PATTERN = r"^(0|[1-9][0-9]{0,17})$", r"^[0-9A-Za-z]([ -~]*[!-~])?$"
_DITTO_MARKS = ('"', "''", "〃", "”", "„")


@dataclass
class _IssueCollector:
    """Collects the issues of one column's invalid cells. Only the first is reported."""

    column: ColumnSchema
    cells: pl.Series
    location: BatchLocation
    entries: list[tuple[int, ColumnIssue]] = field(default_factory=list)

    def add(self, rows: pl.Series, cause: str, remedy: str, may_be_footer: bool = False) -> None:
        if len(rows):
            row = rows[0]
            cell = quote_text(str(self.cells[row]).replace(LITERAL_PREFIX, "").strip())
            cell_description = f"{cell} at {self.location.describe(row)}"
            if str(self.cells[row]).strip() == self.column.label:
                remedy = "The header is repeated there: remove that row, or read the parts as separate files."
            elif may_be_footer and self.column.allows_footer and 0 < len(self.cells) - row <= _MAX_FOOTER_ROWS < row:
                remedy += f" If the table has ended by then, pass {format_option('skip_footer', 'ROWS')}."
            message = f"Column {quote_text(self.column.label)} has {cell_description}, which {cause}. {remedy}"
            self.entries.append((row, ColumnIssue(f"{cell_description} {cause.partition(':')[0]}", message)))

    def add_where(self, distinct: pl.Series, is_invalid: pl.Series, cause: str, remedy: str) -> None:
        """Add an issue for the cells whose value in `distinct` is flagged by `is_invalid`."""
        if is_invalid.any():
            self.add(self.cells.is_in(distinct.filter(is_invalid).implode()).arg_true(), cause, remedy)

    @property
    def first(self) -> ColumnIssue | None:
        return min(self.entries, key=lambda entry: entry[0])[1] if self.entries else None


def convert_column(
    column: ColumnSchema, cells: pl.Series, location: BatchLocation, skips_encoding: bool = False
) -> tuple[pl.Series, ColumnIssue | None]:
    """Return float64 for numbers and dates, or an Enum for levels; and the first issue, if any."""
    needs_checks = column.user_missing_values or column.column_format.unit or column.ambiguity
    if cells.dtype == pl.Float64 and column.kind == "number" and not needs_checks:
        return cells, None
    if (
        skips_encoding
        and not needs_checks
        and not column.value_labels
        and (labels := _get_plain_labels(column, cells)) is not None
    ):
        return labels, None
    issues = _IssueCollector(column, cells, location)
    if is_opaque(cells):
        message = (
            f"Column {quote_text(column.label)} holds {cells.dtype.base_type()} values. Convert it, or leave it out."
        )
        issues.entries.append((0, ColumnIssue(f"holds {cells.dtype.base_type()} values", message)))
        cells = issues.cells = pl.Series(dtype=pl.String).extend_constant(None, len(cells))
    if column.ambiguity is not None:
        is_ambiguous = (
            cells.is_not_null() if column.ambiguity.cell is None else normalize_text(cells) == column.ambiguity.cell
        )
        issues.add(is_ambiguous.arg_true(), column.ambiguity.cause, column.ambiguity.remedy)
    if column.kind in ("text", "code"):
        return _convert_levels(column, cells, issues), issues.first
    values = (
        _convert_numbers(column, cells, issues) if column.kind == "number" else _convert_dates(column, cells, issues)
    )
    if column.user_missing_values:
        values = set_null_where(values, values.is_in(_parse_missing_values(column)))
    return values, issues.first


def _convert_numbers(column: ColumnSchema, cells: pl.Series, issues: _IssueCollector) -> pl.Series:
    if cells.dtype.is_temporal():
        issues.add(cells.is_not_null().arg_true(), "is not a number", "Store the column as numbers.")
        return cells.clear(len(cells)).to_physical().cast(pl.Float64)
    if not is_text(cells):
        values = numbers.to_floats(cells)
        _check_unitless(column, values, issues)
        return values

    text = cells.cast(pl.String)
    if column.is_type_inferred and not column.is_final and text.str.contains(numbers.LEADING_ZERO).any():
        raise SchemaMismatchError(f"Column {quote_text(column.label)} has leading zeros.", column.label)
    values = numbers.parse_plain(text, column.decimal)
    if values.null_count() > text.null_count():
        values = numbers.parse_plain(text.str.strip_chars(), column.decimal).fill_null(numbers.parse_stored(text))
    _check_unitless(column, values, issues)
    if values.null_count() == text.null_count():
        return values
    rows, text = _select_non_missing(text, values.is_null(), column.user_missing_values)
    if text.is_empty():
        return values

    candidates = numbers.parse_formatted(text)
    is_unparsable = candidates["."].is_null() & candidates[","].is_null()
    issues.add(rows.filter(is_unparsable), "is not a number", _format_remedy(column), may_be_footer=True)
    option_hint = format_option("decimal", "'.' or ','")
    if column.decimal is None:
        is_invalid = candidates["."].ne_missing(candidates[","])
        issues.add(
            rows.filter(is_invalid),
            f"is ambiguous: it could have {_format_alternatives(numbers.DECIMAL_MARKS)}",
            f"Pass {option_hint}.",
        )
    else:
        is_invalid = candidates[column.decimal].is_null() & ~is_unparsable
        cause = f"does not have {numbers.DECIMAL_MARKS[column.decimal]}, as others do"
        issues.add(rows.filter(is_invalid), cause, f"Correct it, or pass {option_hint}.")
    parsed = set_null_where(candidates[column.decimal or "."], is_invalid)

    unit, units = column.column_format.unit, candidates["unit"].fill_null("")
    allowed = [unit, ""] if numbers.is_currency(unit) else [unit]
    has_other_unit = (~units.is_in(allowed) & (parsed != 0)).fill_null(False)
    if has_other_unit.any():
        issues.add(
            rows.filter(has_other_unit),
            _describe_mixed_units(unit, units.filter(has_other_unit)[0]),
            _format_unit_remedy(column),
        )
    return values.scatter(rows, set_null_where(parsed, has_other_unit))


def _check_unitless(column: ColumnSchema, values: pl.Series, issues: _IssueCollector) -> None:
    """Report unitless numbers in a column with a unit. A currency sign is optional; `million` is not."""
    unit = column.column_format.unit
    if unit and not numbers.is_currency(unit):
        is_unitless = (values.fill_nan(0) != 0) & ~values.is_in(_parse_missing_values(column))
        issues.add(is_unitless.arg_true(), _describe_mixed_units(unit, ""), _format_unit_remedy(column))


def _describe_mixed_units(unit: str, other: str) -> str:
    return f"mixes {format_list(quote_text(name) if name else 'bare numbers' for name in sorted({unit, other}))}"


def _format_unit_remedy(column: ColumnSchema) -> str:
    return f"Use one unit; or, if it is a category, pass {format_type_option(column.label, 'text')}."


def _convert_dates(column: ColumnSchema, cells: pl.Series, issues: _IssueCollector) -> pl.Series:
    if cells.dtype.is_temporal():
        return dates.to_days(cells)
    if cells.dtype.is_numeric() and (numbers.to_floats(cells).fill_nan(None) < 100_000).all():
        serials = set_null_where(
            numbers.to_floats(cells).fill_nan(None),
            numbers.to_floats(cells).is_in(_parse_numeric_tokens(column.user_missing_values)),
        )
        values = dates.convert_serials(serials, column.date_format)
        issues.add((values.is_null() & serials.is_not_null()).arg_true(), "is not a date", _format_remedy(column))
        return values

    distinct = cells.unique().drop_nulls()
    formatted = (
        numbers.format_labels(numbers.to_floats(distinct)) if cells.dtype.is_numeric() else distinct.cast(pl.String)
    )
    indices, text = _select_non_missing(formatted, formatted.is_not_null(), column.user_missing_values)
    distinct = distinct.gather(indices)
    date_format = column.date_format
    timestamps = dates.TimestampParser(text.str.replace(r"^(\d{6,14})\.0+$", "$1"))
    values = timestamps.parse_days(date_format)

    def reject_ambiguous(choice: str, choices: tuple[object, object], cause: str, option_hint: str) -> pl.Series:
        is_ambiguous = timestamps.find_ambiguous(date_format, choice, choices)
        issues.add_where(distinct, is_ambiguous, f"is ambiguous: {cause}", f"Pass {option_hint}.")
        return set_null_where(values, is_ambiguous)

    order_hint = format_option("date_order", "'dmy' or 'mdy'")
    if date_format.order is None and text.str.contains(r"^\D*\d\d?[-/. ]+\d").any():
        values = reject_ambiguous(
            "order", ("dmy", "mdy"), f"it could have {_format_alternatives(dates.ORDERS)}", order_hint
        )
    if date_format.clock is None and timestamps.is_two_part_time.any():
        option_hint = format_option("clock", "'h:mm' or 'm:ss'")
        values = reject_ambiguous(
            "clock", ("h:mm", "m:ss"), f"it could be {_format_alternatives(dates.CLOCKS)}", option_hint
        )
    if date_format.latest_year is None and timestamps.has_short_years:
        years = (date.today().year, dates.DEFAULT_LATEST_YEAR)
        option_hint = f"the last year that it can mean, as in {format_option('latest_year', str(years[0]))}"
        values = reject_ambiguous("latest_year", years, "its year could be in the past or in the future", option_hint)

    if values.has_nulls():
        infinite = text.str.to_lowercase().is_in(["infinity", "-infinity"])
        values = values.fill_null(set_null_where(text, ~infinite).cast(pl.Float64))
        is_parsable = timestamps.parse_any_format().is_not_null() | infinite
        issues.add_where(distinct, ~is_parsable, "is not a date", _format_remedy(column))
        if date_format.order is not None:
            cause = f"does not have {dates.ORDERS[date_format.order]}, as others do"
            issues.add_where(distinct, values.is_null() & is_parsable, cause, f"Correct it, or pass {order_hint}.")
        issues.add_where(distinct, values.is_null(), "is not a date", _format_remedy(column))
    return cells.replace_strict(
        distinct, dates.replace_infinity_sentinels(values), default=None, return_dtype=pl.Float64
    )


def _get_plain_labels(column: ColumnSchema, cells: pl.Series) -> pl.Series | None:
    """Return `cells` if they need no normalization as labels, else None. Encoding a million levels is slow."""
    if cells.dtype.is_integer() or (
        column.kind == "code" and cells.dtype == pl.String and cells.str.contains(_INTEGER_PATTERN).all()
    ):
        integers = cells.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == cells.null_count() else None
    if cells.dtype == pl.Float64:
        return to_exact_integers(cells)
    is_plain = column.kind == "text" and cells.dtype == pl.String and cells.str.contains(_NORMALIZED_PATTERN).all()
    return cells if is_plain and not cells.is_in(MISSING_TOKENS).any() else None


def _convert_levels(column: ColumnSchema, cells: pl.Series, issues: _IssueCollector) -> pl.Series:
    if column.expected_levels and cells.dtype == pl.String:
        coded = cells.cast(pl.Enum(column.expected_levels), strict=False)
        if coded.null_count() == cells.null_count():
            return coded
    distinct = cells.unique().drop_nulls()
    if column.kind == "text" and cells.dtype == pl.String and not column.user_missing_values and len(distinct) < 10_000:
        levels = sorted(distinct.to_list())
        if all(map(is_plain_word, levels)):  # fast path
            return cells.cast(pl.Enum(levels))
    labels = _format_labels(column, distinct)
    is_user_missing = labels.is_in(list(column.user_missing_values))
    if column.value_labels:
        labels = normalize_text(pl.Series(map(column.value_labels.get, distinct), dtype=pl.String)).fill_null(labels)
        is_user_missing |= labels.is_in(list(column.user_missing_values))
    labels = set_null_where(labels, is_user_missing)
    if column.kind == "code" and is_text(cells):
        labels = _normalize_codes(column, distinct, labels, issues)
    elif cells.dtype == pl.String:
        _check_text_schema(column, distinct, labels)
        missing_tokens = list(
            {*ERROR_TOKENS, *column.column_format.missing_tokens} - {*column.column_format.level_tokens}
        )
        labels = set_null_where(labels, labels.is_in(missing_tokens) & ~distinct.str.starts_with(LITERAL_PREFIX))
        if column.is_type_inferred:
            remedy = (
                f"Write the value out; or, if the mark is a level, pass {format_type_option(column.label, 'text')}."
            )
            issues.add_where(distinct, labels.is_in(_DITTO_MARKS), "is a ditto mark", remedy)
    return map_to_enum(cells, distinct, labels)


def _format_labels(column: ColumnSchema, distinct: pl.Series) -> pl.Series:
    if distinct.dtype.is_temporal():
        return dates.format_labels(dates.to_days(distinct))
    if distinct.dtype.is_float() or distinct.dtype == pl.Decimal:
        return numbers.format_labels(distinct)
    return normalize_text(
        distinct.cast(pl.Int8) if distinct.dtype == pl.Boolean and column.kind == "code" else distinct
    )


def _check_text_schema(column: ColumnSchema, distinct: pl.Series, labels: pl.Series) -> None:
    """Raise SchemaMismatchError if `labels` have an unexpected missing-value token, or are mostly numbers."""
    if column.is_final:
        return
    known = (*ERROR_TOKENS, *column.column_format.missing_tokens, *column.column_format.level_tokens)
    if (labels.is_in(MISSING_TOKENS) & ~labels.is_in(known) & ~distinct.str.starts_with(LITERAL_PREFIX)).any():
        raise SchemaMismatchError(f"Column {quote_text(column.label)} has a word that may mean missing.", column.label)
    if not column.is_type_inferred or 2 * labels.str.contains(r"^\W?\d").sum() < len(labels):
        return
    if infer_type(column.label, ColumnSample.from_cells(labels.head(1000), is_complete=False)).kind != "text":
        raise SchemaMismatchError(
            f"Column {quote_text(column.label)} starts as text, and goes on as numbers.", column.label
        )


def _normalize_codes(
    column: ColumnSchema, distinct: pl.Series, labels: pl.Series, issues: _IssueCollector
) -> pl.Series:
    """Normalize numeric labels: 2007.0 becomes 2007, but 02134 and 5 kg are unchanged."""
    labels = labels.str.replace(r"^(\d{16,})[.,]0+$", "$1")
    candidates = numbers.parse_formatted(labels)
    numeric = numbers.parse_stored(distinct.cast(pl.String)).fill_null(candidates[column.decimal or "."])
    is_unitless = numeric.is_not_null() & (candidates["unit"].fill_null("") == "") & ~labels.str.contains(numbers.CODE)
    if column.decimal is None and not column.is_final and candidates["."].ne_missing(candidates[","]).any():
        raise SchemaMismatchError(f"Column {quote_text(column.label)} has a decimal mark.", column.label)
    fractions = pl.DataFrame({"text": labels, "value": numeric}).filter(is_unitless & (numeric % 1 != 0)).unique()
    collisions = fractions.filter(pl.col("value").is_duplicated()).sort("value", "text")["text"]
    if len(collisions):
        remedy = f"Spell them alike; or, to keep them apart, pass {format_type_option(column.label, 'text')}."
        cause = f"is spelt in two ways: {format_list(map(quote_text, collisions[:2]))} are one number"
        issues.add_where(distinct, labels == collisions[1], cause, remedy)
    return set_null_where(
        numbers.format_labels(numeric).zip_with(is_unitless.fill_null(False), labels), is_missing(labels)
    )


def _select_non_missing(text: pl.Series, mask: pl.Series, missing_values: Sequence[str]) -> tuple[pl.Series, pl.Series]:
    """Return the indices and normalized text of the cells in `mask` that are not missing."""
    rows = (mask & text.is_not_null()).arg_true()
    text = text.gather(rows)
    if text.is_empty():
        return rows, text
    text = normalize_text(text)
    is_present = ~is_missing(text) & ~text.is_in(list(missing_values))
    return rows.filter(is_present), text.filter(is_present)


def _parse_numeric_tokens(missing_values: Sequence[str]) -> list[float]:
    return pl.Series(missing_values, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().to_list()


def _parse_missing_values(column: ColumnSchema) -> list[float]:
    """Parse `column.user_missing_values` as floats, so that -999 also matches -999.0."""
    if column.kind == "number":
        return _parse_numeric_tokens(column.user_missing_values)
    days = [
        value
        for missing_value in column.user_missing_values
        if (value := dates.parse_unambiguous_date(missing_value)) is not None
    ]
    return days + [value for value in _parse_numeric_tokens(column.user_missing_values) if abs(value) == float("inf")]


def _format_alternatives(descriptions: dict[str, str]) -> str:
    return " or ".join(descriptions.values())


def _format_remedy(column: ColumnSchema) -> str:
    if column.has_text_values:
        kind = column.kind
        return f"A target, a weight, arithmetic and a column fitted as {kind}s all need {kind}s: recode it."
    as_missing = format_option("missing_values", "TEXT")
    as_text = format_type_option(column.label, "text")
    return (
        f"Correct it; or count it as missing with {as_missing}; or, if it is a categorical predictor, pass {as_text}."
    )
