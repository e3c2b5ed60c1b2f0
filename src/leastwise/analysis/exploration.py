"""Profiles the columns of a table and suggests a formula."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis import naming
from leastwise.analysis.leakage import describe_suspects, find_target_leaks
from leastwise.analysis.row_sample import RowSample
from leastwise.analysis.table_profile import (
    MAX_PROFILED_LEVELS,
    LevelProfile,
    PairwiseMoments,
    TableProfile,
    TableProfiler,
)
from leastwise.errors import DataError, require
from leastwise.fitting.tables import build_nullable_table
from leastwise.formatting import format_list, format_percent, quote_text
from leastwise.formula.evaluate import Evaluator, invert_response
from leastwise.formula.terms import MAX_COLUMNS, format_formula
from leastwise.formula.tree import Expr, make_column
from leastwise.numerics.double_double import to_float64
from leastwise.sources.batch import Batch, ReadRequest, RescanHint
from leastwise.sources.dataset import ValueRange
from leastwise.sources.names import split_name_words
from leastwise.sources.options import ColumnType
from leastwise.sources.reader import Reader

MAX_TABLE_COLUMNS = 100_000
STRONG_CORRELATION = 0.8
_WIDE_TABLE_BLOCK_SIZE = 50
_TARGET_INDEX = 0  # in each block
_SCHEMA = {
    "column": str,
    "type": str,
    "missing": float,
    "min": float,
    "max": float,
    "levels": int,
    "correlation": float,
    "left_out": str,
}


class TrainingRowFilter(NamedTuple):
    """Distinguishes training rows from held-out rows."""

    column_types: Mapping[str, ColumnType]  # the columns that it needs
    make_selector: Callable[[ReadRequest], Callable[[Batch], np.ndarray]]  # given the full request


@dataclass(frozen=True, eq=False)
class ExplorationResult:
    target: str | None
    rows: int
    columns: pl.DataFrame  # column, type, missing, min, max, levels, correlation, left_out; the strongest first
    pairs: pl.DataFrame  # first, second, correlation
    formula: str | None
    faults: dict[str, str]  # for each column excluded only for an invalid value, the cause and the remedy
    notes: tuple[str, ...]  # on how the table was read
    choices: tuple[str, ...]  # sentences on how the formula treats some columns
    disguises: tuple[str, ...]  # the columns excluded for target leakage


@dataclass(frozen=True)
class _ColumnProfile:
    """One column's statistics from the `TableProfile`."""

    name: str
    kind: ColumnType
    missing: float  # a share of the rows
    correlation: float | None
    value_range: ValueRange | None = None
    levels: int | None = None  # None if there are too many
    is_row_sequence: bool = False  # whether its values are 1, 2, 3, ...
    is_code: bool = False  # whether its numbers are category codes
    is_identifier: bool = False

    def to_row(self, reason: str | None) -> dict[str, str | float | None]:
        low, high = self.value_range or (None, None)
        type_name = "category" if self.kind == "text" or self.is_code else self.kind
        values = (self.name, type_name, self.missing, low, high, self.levels, self.correlation, reason)
        return dict(zip(_SCHEMA, values, strict=True))


def explore_table(
    reader: Reader,
    response: Expr | None,
    exclude: Sequence[str] = (),
    training_filter: TrainingRowFilter | None = None,
    uses_shrinkage: bool = False,
) -> tuple[ExplorationResult, RowSample | None]:
    """A transformed target is described by its column. `uses_shrinkage` allows rare levels and sparse columns."""
    target, *other_inputs = response.columns if response else [None]
    column_types = _infer_column_types(reader, target, [*exclude, *filter(None, other_inputs)])
    numeric = [name for name, column_type in column_types.items() if column_type != "text" and name != target]
    blocks = _split_into_blocks(numeric, target)
    named_as_codes = [
        name
        for name in numeric
        if naming.is_identifier(name) or naming.is_label(name) or naming.get_calendar_range(name)
    ]
    code_columns = [
        name for name in named_as_codes if column_types[name] == "number" and not reader.inferrer.is_given(name)
    ]

    requested_types: dict[str, ColumnType] = {
        **(training_filter.column_types if training_filter else {}),
        **dict.fromkeys(filter(None, other_inputs), "number"),
        **column_types,
    }
    request = ReadRequest(requested_types, width=4 * len(column_types), rescan_hint=RescanHint.NEVER, is_lenient=True)
    sample_filter = None
    if target and len(blocks) == 1:
        sample_filter = training_filter.make_selector(request) if training_filter else _select_all_rows
    table_profile = reader.map_reduce(request, TableProfiler(blocks, target, code_columns, sample_filter))
    if not table_profile.rows:
        raise DataError("The data has column names but no rows.")
    profiles = {
        profile.name: profile for profile in _build_column_profiles(table_profile, blocks, column_types, target)
    }
    ranges = {name: profile.value_range for name, profile in profiles.items() if profile.value_range}
    issues = {**reader.find_missing_codes(request, ranges), **table_profile.issues}
    if target in issues and profiles[target].missing == 1:
        raise DataError(issues[target].message)

    reasons, blocking_issues = {}, {}
    for name in column_types:
        profile = profiles[name]
        reason = _find_exclusion_reason(profiles[name], table_profile.rows, uses_shrinkage)
        if name in issues and (reason is None or profile.missing > 0.5 or name == target):
            reason = issues[name].brief
            if profile.kind != "text" or profile.missing < 1:  # a column of lists cannot be repaired
                blocking_issues[name] = issues[name].message
        if name != target:
            reasons[name] = reason
    reasons |= dict.fromkeys(
        _find_redundant_dates(profiles, reasons, table_profile.sample), "a date whose month and day are columns too"
    )
    usable = [name for name, reason in reasons.items() if reason is None]
    leak_reasons, choices = _report_target_leaks(table_profile.sample, response, usable)
    reasons |= leak_reasons
    usable = [name for name in usable if reasons[name] is None]
    if coded := [quote_text(name) for name in usable if profiles[name].is_code]:
        choices.append(
            f"Took the numbers in {format_list(coded)} for codes, and so for categories. To fit one as a "
            "quantity, pass "
            "--types COLUMN=number (in Python, types= of lw.source)."
        )

    ranked = pl.DataFrame([profiles[name].to_row(reason) for name, reason in reasons.items()], _SCHEMA).fill_nan(None)
    ranked = ranked.sort(pl.col("correlation").abs(), descending=True, nulls_last=True, maintain_order=True)
    terms = [(Expr("C", make_column(name)) if profiles[name].is_code else make_column(name),) for name in usable]
    formula = format_formula(response, terms, intercept=True) if response else None

    notes = reader.list_notes()
    if target in blocking_issues:
        notes.append(blocking_issues[target])
    pairs = _find_correlated_pairs(blocks[0], table_profile.blocks[0], target)
    if len(blocks) > 1:
        pairs = pairs.clear()
        notes.append(f"With {MAX_COLUMNS:,} numeric columns or more, correlated pairs are not sought.")
    result = ExplorationResult(
        target,
        table_profile.rows,
        ranked,
        pairs,
        formula,
        blocking_issues,
        tuple(notes),
        tuple(choices),
        tuple(leak_reasons),
    )
    return result, table_profile.sample


def _report_target_leaks(
    sample: RowSample | None, response: Expr | None, usable: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the exclusion reason for each leaking column, and notes on suspected leaks that are kept."""
    if sample is None or response is None:
        return {}, []
    subject, cells = invert_response(response).subject, sample.cells
    unscaled = {node.text: (0.0, 1.0) for node in subject.walk() if node.args}
    target = Evaluator({name: cells[name].to_numpy() for name in subject.columns}, unscaled).evaluate(subject)
    detected = find_target_leaks(to_float64(target), {name: cells[name] for name in usable})
    leaks, suspects = [leak for leak in detected if leak.is_proven], [leak for leak in detected if not leak.is_proven]
    label, notes = subject.label, []
    if leaks and {name for leak in leaks for name in (*leak.columns, *leak.related_columns)} == set(usable):
        notes.append(
            f"Arithmetic ties {label} to {format_list(map(quote_text, usable))}, and the fit shows that. If those are "
            f"not known before {label} is, it predicts nothing: exclude them."
        )
        leaks = []
    if suspects:
        notes.append(
            f"{describe_suspects(label, suspects)} Nothing was left out for that. Confirm that the values are known "
            f"before {label} is."
        )
    return {name: leak.description for leak in leaks for name in leak.columns}, notes


def _select_all_rows(batch: Batch) -> np.ndarray:
    return np.ones(batch.row_count, bool)


def _infer_column_types(reader: Reader, target: str | None, exclude: Sequence[str]) -> dict[str, ColumnType]:
    header = reader.header
    target_spellings = {header.find(target): target} if target else {}
    skipped = set(map(header.find, exclude)) - target_spellings.keys()
    names = [
        target_spellings.get(name, name)
        for name in dict.fromkeys([*header.named, *target_spellings])
        if name not in skipped
    ]
    require(
        len(names) <= MAX_TABLE_COLUMNS, f"The data has {len(names):,} columns; the limit is {MAX_TABLE_COLUMNS:,}."
    )
    inferred = reader.infer_types(names)
    column_types: dict[str, ColumnType] = {name: column_schema.kind for name, column_schema in inferred.items()}
    if target and (column_types[target] == "text" or inferred[target].is_numeric_date):
        column_types[target] = "number"  # for text, so that the error names the first cell that is not a number
    return column_types


def _split_into_blocks(numeric: Sequence[str], target: str | None) -> list[list[str]]:
    """The cost is quadratic in the column count, so a very wide table gets only correlations with `target`."""
    block_size = _WIDE_TABLE_BLOCK_SIZE if len(numeric) >= MAX_COLUMNS else MAX_COLUMNS
    target_prefix = [target] if target else []
    return [
        [*target_prefix, *numeric[start : start + block_size]] for start in range(0, max(len(numeric), 1), block_size)
    ]


def _build_column_profiles(
    table_profile: TableProfile,
    blocks: Sequence[Sequence[str]],
    column_types: dict[str, ColumnType],
    target: str | None,
) -> Iterator[_ColumnProfile]:
    def to_category_profile(profile: _ColumnProfile, levels: LevelProfile) -> _ColumnProfile:
        correlation = (
            levels.compute_correlation_ratio(table_profile.blocks[0].squares[_TARGET_INDEX, _TARGET_INDEX])
            if target
            else None
        )
        return replace(profile, correlation=correlation, levels=None if levels.sums is None else len(levels.sums))

    for name, levels in table_profile.levels.items():
        yield to_category_profile(
            _ColumnProfile(name, "text", table_profile.missing_counts[name] / table_profile.rows, None), levels
        )
    for block, moments in zip(blocks, table_profile.blocks, strict=True):
        correlations = moments.compute_correlations()
        for i, name in enumerate(block):
            present_count = moments.count[i, i]
            profile = _ColumnProfile(
                name,
                column_types[name],
                missing=1 - present_count / table_profile.rows,
                correlation=correlations[_TARGET_INDEX, i] if target else None,
                value_range=ValueRange(moments.low[i], moments.high[i]) if present_count else None,
                is_row_sequence=not table_profile.non_unit_step_counts[name] and moments.low[i] in (0, 1),
            )
            if name in table_profile.codes and not table_profile.non_integer_counts[name]:
                levels = table_profile.codes[name]
                if naming.is_identifier(name):  # with two values it is an indicator, such as has_id
                    profile = replace(profile, is_identifier=levels.sums is None or len(levels.sums) > 2)
                elif _has_category_codes(profile, levels, present_count):
                    profile = replace(to_category_profile(profile, levels), is_code=True)
            yield profile


def _has_category_codes(profile: _ColumnProfile, levels: LevelProfile, row_count: float) -> bool:
    """Return whether an integer column with a code-like name is categorical. With two values, it changes nothing."""
    if profile.value_range is None:
        return False
    if (calendar_range := naming.get_calendar_range(profile.name)) and not calendar_range.contains(profile.value_range):
        return False
    if levels.sums is None or 3 * len(levels.sums) > row_count:
        return naming.is_serial(profile.name)
    return len(levels.sums) > 2 and (
        naming.is_serial(profile.name) or profile.value_range.width < 2 * MAX_PROFILED_LEVELS
    )


def _find_exclusion_reason(profile: _ColumnProfile, row_count: int, uses_shrinkage: bool) -> str | None:
    """Return the reason to exclude the column from the formula, or None."""
    name, missing = profile.name, profile.missing
    if missing == 1 or (missing > 0.5 and not uses_shrinkage):
        return "empty" if missing == 1 else f"{format_percent(missing, 3)} empty"
    if profile.value_range is None or profile.is_code:
        if profile.levels is None:
            return (
                None
                if uses_shrinkage
                else f"over {MAX_PROFILED_LEVELS} different {'codes' if profile.is_code else 'texts'}"
            )
        if profile.levels > max(row_count * (1 - missing) / 2, 2):
            return "an identifier or free text"
        return "constant" if profile.levels == 1 and not missing else None
    if not profile.value_range.width and not missing:
        return "constant"
    if profile.is_identifier:
        return "an identifier, by its name"
    # Under any other name, 1, 2, 3, ... may be a dose or a week.
    if profile.is_row_sequence and naming.is_counter(name):
        return "a row number"
    return None


def _find_redundant_dates(
    profiles: Mapping[str, _ColumnProfile], reasons: Mapping[str, str | None], sample: RowSample | None
) -> list[str]:
    """Return the date columns whose month and day are also columns, and so are nearly collinear with them."""
    usable = [profiles[name] for name, reason in reasons.items() if reason is None]
    names_by_words = {split_name_words(profile.name).removesuffix(" of month"): profile.name for profile in usable}
    if (
        sample is None
        or not {"month", "day"} <= names_by_words.keys()
        or profiles[names_by_words["day"]].kind != "number"
    ):
        return []

    def matches_day_column(name: str) -> bool:
        days = sample.cells[name].floor().cast(pl.Int32, strict=False).cast(pl.Date).dt.day()
        # A time zone moves some rows to another day.
        return bool(2 * (days == sample.cells[names_by_words["day"]]).sum() > days.count())

    dates = [
        (profile.name, profile.value_range) for profile in usable if profile.kind == "date" and profile.value_range
    ]
    return [
        name
        for name, value_range in dates
        if ("year" in names_by_words or value_range.width <= 366) and matches_day_column(name)
    ]


def _find_correlated_pairs(names: Sequence[str], moments: PairwiseMoments, target: str | None) -> pl.DataFrame:
    correlations = moments.compute_correlations()
    is_strong = np.triu(np.abs(correlations) >= STRONG_CORRELATION, 1)
    if target:
        is_strong[_TARGET_INDEX] = False
    first, second = (pl.Series(names, dtype=pl.String).gather(indices) for indices in np.nonzero(is_strong))
    pair_table = build_nullable_table(first=first, second=second, correlation=correlations[is_strong])
    return pair_table.sort(pl.col("correlation").abs(), descending=True)
