"""Data checks that need a complete pass over the rows."""

from leastwise.design.columns import Design
from leastwise.design.levels import get_reference_level
from leastwise.design.selection import RowCounts
from leastwise.errors import DataError, TooFewRows
from leastwise.formatting import format_count, format_list, quote_text, suggest_names
from leastwise.sources.batch import ReadRequest
from leastwise.sources.dataset import Dataset, Ranges
from leastwise.sources.names import casefold_name

_ASCII_PUNCTUATION = str.maketrans("’‘“”–—", "''\"\"--")  # typographic quotes and dashes


def check_rows_remain(used_row_count: int, row_counts: RowCounts) -> None:
    if not row_counts.read:
        raise DataError("The data has column names but no rows.")
    if not used_row_count:
        advice = (
            "An effect needs levels that several rows share"
            if row_counts.singletons
            else "Leave out the empty column, or fill it in"
        )
        raise DataError(f"No row is usable: {describe_dropped_rows(row_counts)}. {advice}.")


def add_dropped_row_context(error: TooFewRows, row_counts: RowCounts, used_row_count: int) -> TooFewRows:
    """Prefix `error` with the counts of any dropped rows, since they may be its cause."""
    if row_counts.read == used_row_count:
        return error
    advice = (
        " To keep rows that lack a predictor, leave that column out or pass --missing impute."
        if row_counts.left_out
        else ""
    )
    return TooFewRows(
        f"Only {used_row_count:,} of {format_count(row_counts.read, 'row')} can be used: "
        f"{describe_dropped_rows(row_counts)}.{advice} {error}"
    )


def describe_dropped_rows(row_counts: RowCounts) -> str:
    missing_counts = sorted(row_counts.left_out.items(), key=lambda item: (-item[1], item[0]))
    causes = [
        f"{quote_text(name)} is missing in {format_count(row_count, 'row')}" for name, row_count in missing_counts
    ]
    if row_counts.zero_weights:
        causes.insert(0, f"the weight is 0 in {format_count(row_counts.zero_weights, 'row')}")
    if row_counts.singletons:
        causes.append(f"an effect has a level to itself in {format_count(row_counts.singletons, 'row')} (singletons)")
    return format_list(causes, most=12)


def check_sentinel_values(
    dataset: Dataset, request: ReadRequest, ranges: Ranges, accepted: Ranges | None = None
) -> None:
    """Reject a sentinel value such as -999, unless the `accepted` training range contains it."""
    accepted = accepted or {}
    unchecked_ranges = {
        name: value_range
        for name, value_range in ranges.items()
        if name not in accepted or not accepted[name].contains(value_range)
    }
    for issue in dataset.find_missing_codes(request, unchecked_ranges).values():
        raise DataError(issue.message)


def check_reference_levels(design: Design) -> None:
    for text, factor in design.spec.categories.items():
        if (reference := get_reference_level(factor)) is not None and reference not in design.levels[text]:
            hint = suggest_names(reference, design.levels[text], "levels")
            raise DataError(f"No row used has the reference level {quote_text(reference)} of {factor.label}. {hint}")


def check_near_duplicate_levels(design: Design) -> None:
    """Reject an untransformed text column with two levels that differ only in case, spacing or punctuation."""
    for text, factor in design.spec.categories.items():
        if factor.op != "column":
            continue
        spellings: dict[str, str] = {}
        for level in design.levels[text]:
            other = spellings.setdefault(_normalise_level(level), level)
            # Case is significant in a code of one repeated letter, such as the genotypes AA, Aa and aa.
            if other == level or (other.lower() == level.lower() and len(set(level.lower())) == 1):
                continue
            if other.lower() == level.lower():
                difference = "letter case"
                merge = f"In a formula, write lower({text}) to merge them, or"
            else:
                difference, merge = "punctuation, spaces or the width of letters", "Spell them alike, or write"
            raise DataError(
                f"Column {quote_text(factor.value)} has the levels {quote_text(other)} and {quote_text(level)}, which "
                f"differ only in {difference}. {merge} C({text}) to keep them apart."
            )


def _normalise_level(level: str) -> str:
    return casefold_name(level).translate(_ASCII_PUNCTUATION).removesuffix(".")
