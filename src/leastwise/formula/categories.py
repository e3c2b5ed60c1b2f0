"""The calls that turn one column into levels: C, lower, pool and cut."""

from collections.abc import Sequence
from itertools import pairwise

from leastwise.errors import FormulaError
from leastwise.formula.tree import Expr, get_literal, get_literal_list, make_number

POOLED_LEVEL = "(other)"
_USAGE_BY_CALL = {
    "C": 'C(column) or C(column, ref="level")',
    "lower": "lower(column)",
    "pool": "pool(column, 20), to keep the 20 commonest levels",
    "cut": "cut(column, [10, 20, 50]), with rising breaks",
}


def validate_category(call: Expr) -> Expr:
    operand, *options = call.args
    if call.op in ("C", "pool") and operand.op == "lower":
        operand = validate_category(operand).args[0]
    if operand.op != "column" or len(options) > 1 or not _is_valid_option(call, options[0] if options else None):
        raise FormulaError(f"Cannot read {call.text}. Write {_USAGE_BY_CALL[call.op]}.")
    return call


def _is_valid_option(call: Expr, option: Expr | None) -> bool:
    if option is None:
        return call.op in ("C", "lower")
    if call.op == "pool":
        size = get_literal(option)
        return size is not None and size >= 1 and size.is_integer()
    if call.op == "cut":
        breaks = get_breaks(call)
        return bool(breaks) and all(low < high for low, high in pairwise(breaks))
    if call.op == "C" and option.op == "=" and option.value == "ref":
        return option.args[0].op == "string" or get_literal(option.args[0]) is not None
    return False


def get_pool_size(call: Expr) -> int:
    return int(call.args[1].number)


def get_breaks(call: Expr) -> tuple[float, ...]:
    argument = call.args[1]
    return get_literal_list(argument.args[0] if argument.op == "=" and argument.value == "breaks" else argument) or ()


def format_bin_labels(breaks: Sequence[float]) -> list[str]:
    """Return the labels of right-closed bins. The outer two are unbounded, so that every value is in a bin."""
    ends = [make_number(break_value).text for break_value in breaks]
    return [f"<= {ends[0]}", *(f"({low}, {high}]" for low, high in pairwise(ends)), f"> {ends[-1]}"]
