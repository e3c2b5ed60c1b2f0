"""Normalize text columns, and encode them as categories."""

import polars as pl

from leastwise.sources import names
from leastwise.sources.formats.table import LITERAL_PREFIX
from leastwise.sources.missing_tokens import MISSING_TOKENS, NUMERIC_MISSING_TOKENS

_REPLACEMENTS = {"\xa0": " ", "\u202f": " ", "\r\n": "\n", LITERAL_PREFIX: ""}
TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)
_OPAQUE = (pl.List, pl.Array, pl.Struct, pl.Map, pl.Binary, pl.Object, pl.Extension)


def is_text(values: pl.Series) -> bool:
    return isinstance(values.dtype, TEXT_TYPES)


def is_opaque(values: pl.Series) -> bool:
    """Whether the dtype is nested, binary or otherwise unconvertible."""
    return isinstance(values.dtype, _OPAQUE)


def set_null_where(values: pl.Series, mask: pl.Series) -> pl.Series:
    return values.set(mask.fill_null(False), None)


def normalize_text(values: pl.Series) -> pl.Series:
    """Return text with one Unicode form and no padding, and null for a blank."""
    text = values.cast(pl.String).str.replace_many(_REPLACEMENTS).str.strip_chars().str.normalize("NFC")
    return set_null_where(text, text == "")


def is_missing(text: pl.Series) -> pl.Series:
    """Flag the normalized cells that denote a missing number or date."""
    return text.is_null() | text.str.to_lowercase().is_in(list(NUMERIC_MISSING_TOKENS))


def map_to_enum(values: pl.Series, distinct: pl.Series, labels: pl.Series) -> pl.Series:
    """Replace each of the `distinct` values by its label, giving an Enum with sorted levels."""
    levels = pl.Enum(labels.drop_nulls().unique().sort())
    if values.dtype == pl.String and labels.equals(distinct):
        return values.cast(levels)
    return values.replace_strict(distinct, labels.cast(levels), default=None, return_dtype=levels)


def to_enum(text: pl.Series) -> pl.Series:
    return text.cast(pl.Enum(text.unique().drop_nulls().sort()))


def is_plain_word(level: str) -> bool:
    """Whether `level` is printable, normalized, starts with a letter and is not a missing-value token."""
    return (
        level[:1].isalpha()
        and level.isprintable()
        and level not in MISSING_TOKENS
        and level == names.normalize_string(level)
    )
