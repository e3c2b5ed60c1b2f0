"""The order of a category's levels, of which the first is the reference."""

import math
import re
from collections.abc import Iterable, Sequence

from leastwise.design.rows import MISSING_LEVEL
from leastwise.formula.categories import POOLED_LEVEL, format_bin_labels, get_breaks
from leastwise.formula.tree import Expr, get_literal, make_number
from leastwise.sources.names import normalize_string

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")


def sort_levels(factor: Expr, seen_levels: Iterable[str], declared_levels: Sequence[str]) -> list[str]:
    """Sort the reference level first, then by `declared_levels`, numeric value and text; pooled and missing last."""
    if factor.op == "cut":
        declared_levels = format_bin_labels(get_breaks(factor))
    index_by_level = {level: i for i, level in enumerate(declared_levels)}
    reference = get_reference_level(factor)

    def get_sort_key(level: str) -> tuple[bool, bool, bool, int, float, str]:
        value = float(level) if _NUMBER.fullmatch(level) else math.inf
        return (
            level != reference,
            level == MISSING_LEVEL,
            level == POOLED_LEVEL,
            index_by_level.get(level, len(index_by_level)),
            value,
            level,
        )

    return sorted(seen_levels, key=get_sort_key)


def get_reference_level(factor: Expr) -> str | None:
    """Return the level that C(column, ref=...) names."""
    if factor.op != "C" or len(factor.args) < 2:
        return None
    _, keyword = factor.args
    (argument,) = keyword.args
    return normalize_string(argument.value) if argument.op == "string" else make_number(get_literal(argument) or 0).text
