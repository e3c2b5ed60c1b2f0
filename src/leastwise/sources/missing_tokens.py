"""Tokens that denote a missing value."""

# Never a category level.
ERROR_TOKENS = ("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "<NA>", "\\N")
# Programs write these for a missing value, but each can also be a level: NA is Namibia.
PROGRAM_TOKENS = ("NA", "NaN", "nan", "NULL")
# In a categorical column these are levels, unless the table's numeric columns use them for missing values.
MANUAL_TOKENS = ("N/A", "n/a", "null", "?", ".")
MISSING_TOKENS = (*ERROR_TOKENS, *PROGRAM_TOKENS, *MANUAL_TOKENS)

_OTHER_TOKENS = (
    "",
    "n.a.",
    "nat",
    "none",
    "nil",
    "–",
    "—",
    "…",
    ":",
    *(mark * length for mark in "-*." for length in range(1, 13)),
)
# Lowercase tokens that mean missing in numeric and date columns.
NUMERIC_MISSING_TOKENS = frozenset({*(word.lower() for word in MISSING_TOKENS), *_OTHER_TOKENS})
