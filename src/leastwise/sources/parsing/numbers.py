"""Parse formatted numbers: 1,234.5, 1.234,5, (12), $5, 12%, 3 kg."""

import re
import unicodedata

import polars as pl

from leastwise.sources.formats.table import LITERAL_PREFIX

DECIMAL_MARKS = {".": "a decimal point", ",": "a decimal comma"}
GROUPED = r"^-?[1-9]\d{0,2}\.\d{3}$"  # the point may mark thousands
LEADING_ZERO = r"^\s*0\d+\s*$"
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_CURRENCIES = {"USD", "EUR", "GBP", "CHF", "JPY", "CAD", "AUD", "INR", "SEK", "NOK", "DKK"}
_CURRENCIES |= {"US$", "R$", "A$", "C$", "kr", "kr.", "zł", "Kč", "Fr.", "Rs", "Rs."}
_NUMBER_PARTS = r"^(?<lead>[^\d]*?)(?<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)(?<tail>[^\d]*)$"
_ACCOUNTING_ZERO = r"^(\p{Sc} *-|- *\p{Sc})$"
_NO_CENTS = r"(\d[.,]) ?-{1,2}( *[^\d-]*)$"  # 1200.- is a whole price, not a negative one
_HOMOGLYPHS = {"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2019": "'"}
_HOMOGLYPHS |= dict.fromkeys("\xa0\u202f\u2009", " ")
_HOMOGLYPHS |= {chr(ord(narrow) + 0xFEE0): narrow for narrow in "0123456789.,+-%$()"}  # full-width forms
CODE = r"^(0\d+|-?\d{16,})$"  # leading zeros, or more digits than a float64 holds


def parse_plain(text: pl.Series, decimal: str | None) -> pl.Series:
    """Parse plain numeric literals (the fast path). Other cells become null."""
    if decimal != ".":
        text = text.set(text.str.contains(".", literal=True).fill_null(False), None)
    if decimal == ",":
        text = text.str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False)


def parse_stored(text: pl.Series) -> pl.Series:
    """Parse the cells that the file format stored as numbers. Other cells become null."""
    return text.str.extract(f"^{LITERAL_PREFIX}(.+)").cast(pl.Float64, strict=False)


def to_floats(values: pl.Series) -> pl.Series:
    """Cast `values` to Float64. A Decimal is cast through String, so it rounds as the same digits in a file do."""
    if isinstance(values.dtype, pl.Float64):
        return values
    return (values.cast(pl.String) if values.dtype == pl.Decimal else values).cast(pl.Float64)


def parse_formatted(text: pl.Series) -> pl.DataFrame:
    """Return each cell's value under either decimal mark (columns "." and ",", null where none) and its "unit"."""
    normalized = text.str.replace_many(_HOMOGLYPHS).str.replace(_ACCOUNTING_ZERO, "0")
    parts = normalized.str.replace(_NO_CENTS, "${1}00${2}").str.extract_groups(_NUMBER_PARTS).struct.unnest()
    affix = parts["lead"] + "0" + parts["tail"]
    parsed_affixes = {
        affix_text: sign_and_unit
        for affix_text in affix.drop_nulls().unique()
        if (sign_and_unit := _parse_affix(affix_text))
    }
    sign, unit = (
        affix.replace_strict(
            {affix_text: pair[i] for affix_text, pair in parsed_affixes.items()}, default=None, return_dtype=dtype
        )
        for i, dtype in enumerate((pl.Float64, pl.String))
    )
    booleans = text.str.to_lowercase().replace_strict(_BOOLEAN_VALUES, default=None, return_dtype=pl.Float64)
    values = {
        decimal_mark: pl.coalesce(_parse_digits(decimal_mark, unit == "%") * sign, pl.lit(booleans))
        for decimal_mark in ".,"
    }
    return parts.select(**values, unit=unit)


def is_currency(unit: str) -> bool:
    return unit in _CURRENCIES or (len(unit) == 1 and unicodedata.category(unit) == "Sc")


def format_labels(values: pl.Series) -> pl.Series:
    """Format numbers as category labels, so that 2007 and 2007.0 are equal."""
    if values.dtype == pl.Decimal:
        exact = values.cast(pl.String).str.replace(r"\.0*$", "")
        return exact.zip_with(exact.str.contains(CODE), format_labels(to_floats(values)))
    return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0").str.replace("^-0$", "0")


def _parse_digits(decimal_mark: str, percent: pl.Series) -> pl.Expr:
    group = "[,' ]" if decimal_mark == "." else "[.' ]"
    # Groups of two before the last are the Indian style.
    integer_pattern = rf"\d*|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?(,\d\d)+{group}\d{{3}}"
    digits = pl.col("digits")
    ungrouped = digits.str.replace_all(group, "").str.replace(",", ".", literal=True)
    value = ungrouped.cast(pl.Float64, strict=False)
    # Moving the point in the text gives the same float as writing 0.123 would.
    hundredth = pl.coalesce((ungrouped + "e-2").cast(pl.Float64, strict=False), value / 100)
    valid = digits.str.contains(rf"^({integer_pattern})([{decimal_mark}]\d*)?([eE][-+]?\d+)?$")
    return pl.when(valid).then(pl.when(percent).then(hundredth).otherwise(value))


def _parse_affix(affix: str) -> tuple[float, str] | None:
    """Return the sign and unit that the text around the digits (shown as 0) stands for."""
    bracketed = re.fullmatch(r"([^(]*)\((.*0.*)\)(.*)", affix)
    prefix, _, suffix = ("".join(bracketed.groups()) if bracketed else affix).partition("0")
    minus_count = prefix.count("-") + suffix.endswith("-") + bool(bracketed)
    prefix = re.sub(r"[-+ ]", "", prefix)
    suffix = suffix.removesuffix("-").strip()
    unit = prefix or suffix
    is_word_unit = not prefix and re.fullmatch(r"[%°]|°?[^\W\d][\w/.]{0,11}", suffix)
    if minus_count > 1 or (prefix and suffix) or (unit and not is_word_unit and not is_currency(unit)):
        return None
    if unit.isalpha() and not is_currency(unit):  # KG is kg and years is year; but MW is not mW, nor ms m
        unit = unit if unit[0] in "mM" and len(unit) < 4 else unit.lower()
        unit = unit.removesuffix("s") if len(unit) > 2 else unit
    return -1.0 if minus_count else 1.0, unit
