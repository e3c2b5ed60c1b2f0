"""Infer a column's schema from a sample of its cells.

Each setting is either determined and noted, or left as None, so that a cell that depends on it is an ambiguity error.
The first rows can determine a setting, but the format's default applies only after the whole column is sampled.
"""

import re
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import polars as pl

from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.sources.batch import ColumnFormat, TrainingFormat
from leastwise.sources.missing_tokens import ERROR_TOKENS, MISSING_TOKENS, PROGRAM_TOKENS
from leastwise.sources.options import ColumnType, ReadOptions, format_option, format_type_option
from leastwise.sources.parsing import dates, numbers
from leastwise.sources.parsing.column_sample import ColumnSample
from leastwise.sources.parsing.context import TableContext
from leastwise.sources.parsing.dates import DateFormat, TimestampParser
from leastwise.sources.parsing.parse_schema import Ambiguity, ColumnSchema
from leastwise.sources.parsing.text import is_plain_word
from leastwise.sources.parsing.type_inference import infer_type

_MAX_FUTURE_YEARS = 10  # a two-digit year up to this far ahead is a future date, not a birth date
_BIRTH_NAME = re.compile(r"(?i)birth|born|dob\b")


@dataclass(frozen=True, eq=False)
class ColumnEvidence:
    """The inputs to schema inference for one column of one table."""

    label: str
    table_sample: ColumnSample
    pooled: ColumnSample  # the same column in all the tables
    context: TableContext
    is_complete: bool  # whether the samples represent all rows
    is_user_typed: bool = False  # whether the user set its type
    is_inferred: bool = False  # whether its type was inferred from these cells


def infer_column_schema(
    evidence: ColumnEvidence,
    kind: ColumnType,
    options: ReadOptions,
    training_format: TrainingFormat,
    column_format: ColumnFormat,
) -> ColumnSchema:
    """Infer a column's schema. `training_format` and `column_format` describe the model's training data, if any."""
    missing_values = tuple(dict.fromkeys((*training_format.missing_values, *evidence.context.user_missing_values)))
    column = ColumnSchema(
        evidence.label,
        kind,
        missing_values,
        is_type_inferred=evidence.is_inferred,
        is_final=evidence.is_complete,
        allows_footer=not evidence.context.format_metadata.has_nulls,
    )
    if kind == "date":
        column = _infer_date_schema(column, evidence, options, training_format, column_format)
        return replace(column, column_format=replace(column.column_format, has_zone=evidence.pooled.has_zone))
    if kind == "text":
        return _infer_text_schema(column, evidence, column_format)
    if not evidence.table_sample.is_text:
        return replace(column, column_format=ColumnFormat(_infer_unit(evidence, column_format)), is_final=True)
    return _infer_number_schema(column, evidence, options, column_format)


def _infer_number_schema(
    column: ColumnSchema, evidence: ColumnEvidence, options: ReadOptions, column_format: ColumnFormat
) -> ColumnSchema:
    table_sample = evidence.table_sample
    decimal = options.decimal or table_sample.required_decimal or evidence.context.decimal
    decimal = decimal or evidence.pooled.required_decimal or evidence.context.shared.decimal
    trained_decimal = decimal
    if decimal is None and evidence.is_complete:
        decimal = _choose_default_decimal(evidence, column_format)
        trained_decimal = decimal if _has_separators(table_sample) else None
    column = replace(column, decimal=decimal)
    if column.kind == "code":
        return replace(
            column,
            column_format=ColumnFormat(decimal=trained_decimal),
            needs_full_scan=decimal is None and _has_separators(table_sample),
        )

    unit, remarks = _infer_unit(evidence, column_format), []
    is_plain = table_sample.non_plain_cells.is_empty() and (decimal == "." or not _has_separators(table_sample))
    if not is_plain and decimal and table_sample.parsed_numbers["."].ne_missing(table_sample.parsed_numbers[","]).any():
        remarks.append(f"with {numbers.DECIMAL_MARKS[decimal]}")
    if unit:
        remarks.append("as fractions (12% is 0.12)" if unit == "%" else f"as numbers of {quote_text(unit)}")
    bare_type = None
    if (
        is_plain
        and table_sample.dtype == pl.String
        and len(table_sample.cells)
        and not table_sample.plain_values.has_nulls()
        and (not unit or numbers.is_currency(unit))
    ):
        bare_type = pl.Float64 if decimal == "." else pl.Int64
    return replace(
        column,
        column_format=ColumnFormat(unit, trained_decimal),
        remarks=tuple(remarks),
        native_dtype=bare_type,
        has_text_values=not is_plain and infer_type("", table_sample).kind == "text",
        is_final=column.is_final
        or (is_plain and table_sample.required_decimal is not None and _is_mostly_fractional(table_sample)),
        needs_full_scan=decimal is None and _has_separators(table_sample),
    )


def _choose_default_decimal(evidence: ColumnEvidence, column_format: ColumnFormat) -> str | None:
    """Choose the decimal mark of a column whose cells allow both. None leaves them ambiguous."""
    declared = evidence.context.format_metadata
    if column_format.decimal is None:
        return None if _has_possible_thousands_point(evidence.pooled) else declared.decimal
    # Commas between a text file's fields are evidence against the decimal comma of the training data.
    separator_conflicts = not declared.has_nulls and len(evidence.context.head) > 1 and declared.decimal == "."
    return None if separator_conflicts and column_format.decimal == "," else column_format.decimal


def _is_mostly_fractional(sample: ColumnSample) -> bool:
    """Whether most distinct cells are fractional, so that a later 007 cannot make the column categorical."""
    return 2 * sum("." in cell for cell in sample.distinct) > len(sample.distinct)


def _has_separators(sample: ColumnSample) -> bool:
    return sample.has_pattern("[.,]")


def _has_possible_thousands_point(sample: ColumnSample) -> bool:
    """Whether values like 16.000 occur with values like 450, which a fixed-decimal format would write 450.000."""
    if not sample.has_pattern(r"\.\d{3}\D"):
        return False
    text = sample.distinct_text.str.replace_all(r"[^\d.,-]", "")
    grouped = text.filter(text.str.contains(numbers.GROUPED))
    integers = text.filter(text.str.contains(r"^-?[1-9]\d*$")).cast(pl.Float64).abs()
    if grouped.is_empty() or integers.is_empty() or (integers >= 1000).any():
        return False
    largest = grouped.cast(pl.Float64).abs().max()
    return grouped.str.ends_with("0").any() or ((integers >= 100) & (integers > largest)).any()


def _infer_unit(evidence: ColumnEvidence, column_format: ColumnFormat) -> str:
    """Return the most frequent unit in all tables. Only a currency sign is optional in a cell."""
    pooled = evidence.pooled
    if not pooled.is_text or pooled.non_plain_cells.is_empty():
        return ""
    parsed = pooled.parsed_numbers
    units = parsed.filter(pl.coalesce(".", ",") != 0)["unit"].fill_null("")
    counts = dict(units.value_counts().sort("unit").rows())
    nonempty_units = [unit for unit in counts if unit]
    if not nonempty_units:
        return ""
    unit = max(nonempty_units, key=counts.__getitem__)
    if column_format.unit and unit != column_format.unit:
        raise DataError(
            f"Column {quote_text(evidence.label)} is in {quote_text(unit)}, but the model has it in "
            f"{quote_text(column_format.unit)}. Convert it."
        )
    return unit if numbers.is_currency(unit) or counts[unit] >= counts.get("", 0) else ""


def _infer_date_schema(
    column: ColumnSchema,
    evidence: ColumnEvidence,
    options: ReadOptions,
    training_format: TrainingFormat,
    column_format: ColumnFormat,
) -> ColumnSchema:
    table_sample = evidence.table_sample
    first_serial = 10_000 if evidence.is_user_typed else dates.SERIAL_1980
    date_format = DateFormat(options.date_order, options.clock, options.latest_year, first_serial)
    if table_sample.dtype.is_temporal():
        return replace(column, date_format=date_format, is_final=True)
    if table_sample.cells.is_empty() or not (table_sample.dtype.is_numeric() or table_sample.is_text):
        return replace(column, date_format=date_format)
    if table_sample.non_plain_cells.is_empty() and (table_sample.plain_values >= 10_000).all():
        stored_as = "serial" if (table_sample.plain_values < 100_000).all() else "packed"
        return replace(column, date_format=date_format, column_format=ColumnFormat(stored_as=stored_as))  # type: ignore[arg-type]

    timestamps, is_complete, remarks = table_sample.timestamps, evidence.is_complete, []
    is_ambiguous = False
    if timestamps.find_ambiguous(date_format, "order", ("dmy", "mdy")).any():
        order = date_format.order or _infer_date_order(timestamps) or _infer_date_order(evidence.pooled.timestamps)
        if order is None and is_complete:
            trained_orders = (trained.date_order for trained in (column_format, *training_format.columns.values()))
            is_dotted = timestamps.text.str.contains(r"^\d\d?\. ?\d").any()  # which usually has the day first
            order = next(filter(None, trained_orders), "dmy" if is_dotted else None)
        date_format = replace(date_format, order=order)
        is_ambiguous = order is None
        remarks += [f"with {dates.ORDERS[order]}"] if order else []

    if timestamps.is_two_part_time.any():
        clock = date_format.clock or _infer_clock_format(evidence.pooled.timestamps, column_format, is_complete)
        date_format = replace(date_format, clock=clock)
        is_ambiguous = is_ambiguous or clock is None
        remarks += [f"with times such as 19:40 as {dates.CLOCKS[clock]}"] if clock else []

    stored_latest_year = date_format.latest_year
    if timestamps.has_short_years:
        depends_on_century = timestamps.find_ambiguous(
            date_format, "latest_year", (date.today().year, dates.DEFAULT_LATEST_YEAR)
        ).any()
        if depends_on_century and not date_format.latest_year:
            latest = column_format.latest_year or (
                _infer_latest_year(evidence.label, evidence.pooled.timestamps) if is_complete else None
            )
            date_format = replace(date_format, latest_year=latest)
            is_ambiguous = is_ambiguous or not latest
            stored_latest_year = latest
        latest = date_format.latest_year or dates.DEFAULT_LATEST_YEAR
        remarks.append(f"with two-digit years, as {latest - 99} to {latest}")
    column_format = ColumnFormat(date_order=date_format.order, clock=date_format.clock, latest_year=stored_latest_year)
    holds_words = infer_type("", table_sample).kind == "text"
    return replace(
        column,
        date_format=date_format,
        column_format=column_format,
        remarks=tuple(remarks),
        has_text_values=holds_words,
        needs_full_scan=is_ambiguous,
    )


def _infer_date_order(timestamps: TimestampParser) -> str | None:
    """Return the order that most unambiguous dates require; None if all are ambiguous."""
    day_first, month_first = (timestamps.parse_days(DateFormat(order)).is_not_null() for order in dates.ORDERS)
    votes = {"dmy": (day_first & ~month_first).sum(), "mdy": (month_first & ~day_first).sum()}
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _infer_clock_format(timestamps: TimestampParser, column_format: ColumnFormat, is_complete: bool) -> str | None:
    """Infer the format of 19:40: "h:mm" on its own, but possibly "m:ss" in a column that also has 1:01:06."""
    pairs = timestamps.parts.filter(timestamps.is_two_part_time)
    if pairs["fraction"].is_not_null().any():
        return "m:ss"
    if column_format.clock or not is_complete:
        return column_format.clock
    max_hour = pairs["hour"].cast(pl.Int64).to_numpy().max(initial=0)
    if timestamps.is_three_part_time.any():
        return "m:ss" if 24 < max_hour < 60 else None
    return "h:mm" if max_hour <= 24 else None


def _infer_latest_year(label: str, timestamps: TimestampParser) -> int | None:
    """Infer the century cutoff for two-digit years, some of which the default would put in the future."""
    current_year = date.today().year
    default_days = (
        timestamps.parse_any_format().filter(timestamps.parts["day"].str.contains(dates.SHORT_YEAR)).drop_nulls()
    )
    years = np.unique(default_days.to_numpy().astype("int64").astype("M8[D]").astype("M8[Y]").astype(int) + 1970)
    past = np.sort(np.where(years > current_year, years - 100, years))
    # Years cluster, so the cutoff is in the widest gap between them, modulo 100.
    max_inner_gap = np.diff(past).max(initial=0)
    wraparound_gap = 100 - (past[-1] - past[0])
    is_contiguous = wraparound_gap > max_inner_gap
    if _BIRTH_NAME.search(label):
        return current_year if is_contiguous else None
    if years[-1] <= current_year + _MAX_FUTURE_YEARS:
        return dates.DEFAULT_LATEST_YEAR if years[-1] - years[0] <= past[-1] - past[0] else current_year
    return current_year if is_contiguous and years[0] <= current_year else None


def _infer_text_schema(column: ColumnSchema, evidence: ColumnEvidence, column_format: ColumnFormat) -> ColumnSchema:
    """Classify tokens such as NA as missing values or category levels."""
    table_sample, declared = evidence.table_sample, evidence.context.format_metadata
    if table_sample.dtype != pl.String:
        return replace(column, column_format=column_format, is_final=True)
    missing_tokens, level_tokens, ambiguity = {*column_format.missing_tokens}, {*column_format.level_tokens}, None
    for token in sorted(evidence.pooled.missing_tokens - missing_tokens - level_tokens):
        if token in ERROR_TOKENS or token in declared.missing_tokens:
            missing_tokens.add(token)
        elif declared.has_nulls or evidence.is_user_typed:
            level_tokens.add(token)
        elif token == "NA" and _has_region_codes(evidence.pooled):
            level_tokens.add(token)
            if token in evidence.context.shared.missing_tokens:
                as_missing = format_option("missing_values", token)
                ambiguity = Ambiguity(
                    "is ambiguous: it is like the other levels, but the table's numbers have it for a gap",
                    f"If it is a level, pass {format_type_option(evidence.label, 'text')}; if it is missing, pass "
                    f"{as_missing}.",
                    token,
                )
        elif token in evidence.context.shared.missing_tokens or (
            token in PROGRAM_TOKENS and not _has_none_level(evidence.pooled)
        ):
            missing_tokens.add(token)
        else:
            level_tokens.add(token)
    observed_tokens = table_sample.missing_tokens
    remarks = (
        [f"with {format_list(map(quote_text, sorted(missing_tokens & observed_tokens)))} as missing"]
        if missing_tokens & observed_tokens
        else []
    )
    if (
        not declared.has_nulls
        and not evidence.is_user_typed
        and (kept_tokens := (level_tokens & observed_tokens).intersection(PROGRAM_TOKENS))
    ):
        remarks.append(
            f"with {format_list(map(quote_text, sorted(kept_tokens)))} as a level (missing_values makes it a gap)"
        )
    column_format = ColumnFormat(missing_tokens=tuple(sorted(missing_tokens)), level_tokens=tuple(sorted(level_tokens)))
    is_final = column.is_final or (declared.has_nulls and not evidence.is_inferred)
    return replace(
        column,
        column_format=column_format,
        ambiguity=ambiguity,
        expected_levels=() if column.user_missing_values else _list_expected_levels(table_sample),
        remarks=tuple(remarks),
        is_final=is_final,
        needs_full_scan=ambiguity is not None,
    )


def _list_expected_levels(sample: ColumnSample) -> tuple[str, ...]:
    """Return the levels to try first, which avoids computing each batch's distinct values."""
    if 5 * len(sample.distinct) > len(sample.cells) or not all(map(is_plain_word, sample.distinct)):
        return ()
    return tuple(sorted(sample.distinct))


def _has_region_codes(sample: ColumnSample) -> bool:
    """Whether the levels are codes such as US or EMEA, among which NA is Namibia or North America."""
    levels = sample.distinct_text.filter(~sample.distinct_text.is_in(MISSING_TOKENS))
    regions = levels.is_in(["EMEA", "APAC", "APJ", "LATAM", "MENA", "ANZ", "ASIA", "ROW"])
    return regions.any() or levels.str.contains(r"^[A-Z]{2}$").sum() >= max(0.75 * len(levels), 1)


def _has_none_level(sample: ColumnSample) -> bool:
    """Whether None is a level, in which case tokens such as NA are probably levels too."""
    return sample.has_pattern(r"\n *None *\n")
