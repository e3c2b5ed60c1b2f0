"""Format numbers and lists for messages and reports."""

import difflib
import math
import re
from collections.abc import Iterable

UNDEFINED = "n/a"
# Control characters, and those that reverse the direction of the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def format_number(value: float | None, digits: int = 4) -> str:
    """Round to `digits` significant digits, keeping every digit before the point."""
    if value is None or math.isnan(value):
        return UNDEFINED
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}e}"
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(decimals, 0)}f}"


def format_compact_number(value: float | None, digits: int = 3) -> str:
    """Round for a sentence: `digits` significant digits and no trailing zeros."""
    if value is None or not math.isfinite(value):
        return format_number(value)
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.12g}"


def format_data_value(value: float, digits: int = 10) -> str:
    """Format a data value. Below 10,000, as for a year, it has no thousands separator."""
    text = format_compact_number(value, digits)
    return text.replace(",", "") if abs(value) < 10_000 else text


def format_to_error_precision(value: float | None, error: float | None) -> str:
    """Round `value` to the second significant digit of the standard error `error`."""
    if value is None or not error or not math.isfinite(value + error):
        return format_number(value)
    decimals = 1 - math.floor(math.log10(error))
    if not -10 < decimals < 8 or abs(value) >= 1e12:
        return format_number(value, min(max(decimals + 1 + math.floor(math.log10(abs(value) or error)), 1), 12))
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def format_percent(fraction: float, digits: int = 2) -> str:
    """Format `fraction` as a percentage, never rounding up to 100%."""
    while fraction < 1 and digits < 8 and format_compact_number(100 * fraction, digits) == "100":
        digits += 1
    return f"{format_compact_number(100 * fraction, digits)}%"


def format_p_value(p: float | None) -> str:
    if p is None or math.isnan(p):
        return UNDEFINED
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(items: Iterable[str], most: int = 6, word: str = "and") -> str:
    shown = list(items)
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most:,} more"]
    return f" {word} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def quote_text(text: object) -> str:
    text = str(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def quote_for_shell(text: str) -> str:
    """Quote `text` as one literal shell argument, including any backticks."""
    return "'" + text.replace("'", "'\\''") + "'"


def escape_unprintable(text: str) -> str:
    """Escape control and bidirectional formatting characters."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def suggest_names(name: str, known_names: Iterable[str], noun: str) -> str:
    """Suggest the closest matches to `name` in `known_names` or, if there are none, list the first few."""
    names_by_key = {candidate.casefold(): candidate for candidate in known_names}
    if close_matches := difflib.get_close_matches(name.casefold(), names_by_key):
        quoted_names = (quote_text(names_by_key[candidate]) for candidate in close_matches)
        return f"Did you mean {format_list(quoted_names, word='or')}?"
    return f"The {noun} are {format_list(map(quote_text, names_by_key.values()), most=12)}."


def format_p_clause(p: float | None) -> str:
    return f"p = {format_p_value(p)}".replace("= <", "< ")
