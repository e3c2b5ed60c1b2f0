"""Rewrites lags, date parts and text comparisons as derived columns, which are computed as the table is read."""

from typing import Literal, get_args

from leastwise.errors import FormulaError
from leastwise.formula.functions import get_function
from leastwise.formula.tree import COMPARISONS, ColumnOrigin, Expr, get_literal, make_column, make_number

DatePart = Literal["year", "quarter", "month", "weekday", "hour"]
SHIFTS = ("lag", "lead", "diff")
TIME_CALLS = (*SHIFTS, *get_args(DatePart))
MAX_LAG_PERIODS = 10_000
MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def rewrite_comparison(comparison: Expr) -> Expr:
    """Rewrite a comparison with a string as a derived column. A numeric `comparison` is returned unchanged."""
    operator, (operand, text) = comparison.op, comparison.args
    if operand.op == "string":
        operator, operand, text = MIRRORED_OPERATORS.get(operator, operator), text, operand
    if text.op != "string":
        return comparison
    if operand.op != "column" or get_origin(operand).test:
        raise FormulaError(f'Cannot read {comparison.label}. Compare text with a column, as in I(city == "Oslo").')
    return build_derived_column(get_origin(operand)._replace(test=(operator, text.value)))


def rewrite_time_call(call: Expr) -> Expr:
    """Expand a lag, lead, diff or date-part `call` into derived columns, keeping the text of the call."""
    operand, *rest = call.args
    if call.op not in SHIFTS:
        origin = get_origin(operand) if operand.op == "column" else None
        if rest or origin is None or origin.part or origin.test:
            raise FormulaError(f"Cannot read {call.label}. Write {call.op}(column), with a column of dates.")
        return build_derived_column(origin._replace(part=call.op))

    periods = _parse_periods(call)
    if not operand.columns or any(_is_stateful(node) for node in operand.walk()):
        raise FormulaError(f"Cannot read {call.label}. Put {call.op}() on the inside, round a column or arithmetic.")
    expansion = shift_expr(operand, -periods if call.op == "lead" else periods)
    if call.op == "diff":
        expansion = Expr("sum", operand, Expr("neg", expansion))
    elif operand.op == "column":
        return expansion
    return Expr("I", expansion, call=_build_shift_call(call.op, operand, periods))


def shift_expr(expr: Expr, periods: int) -> Expr:
    """Return `expr` lagged by `periods`."""
    if expr.op == "column":
        origin = get_origin(expr)
        return build_derived_column(origin._replace(lag=origin.lag + periods))
    return Expr(expr.op, *(shift_expr(arg, periods) for arg in expr.args), value=expr.value, number=expr.number)


def get_origin(node: Expr) -> ColumnOrigin:
    return node.origin or ColumnOrigin(node.value)


def build_derived_column(origin: ColumnOrigin) -> Expr:
    """Return the column node for `origin`, named after the call that produces it."""
    call = make_column(origin.column)
    if origin.lag:
        call = _build_shift_call("lag" if origin.lag > 0 else "lead", call, abs(origin.lag))
    if origin.part:
        call = Expr(origin.part, call)
    if origin.test:
        operator, text = origin.test
        call = Expr(operator, call, Expr("string", value=text))
    return call if call.op == "column" else Expr("column", value=call.label, call=call, origin=origin)


def rename_columns(expr: Expr, names: dict[str, str]) -> Expr:
    if expr.call is not None:
        expr = expr.call
    if expr.op == "column":
        return make_column(names[expr.value])
    result = Expr(expr.op, *(rename_columns(arg, names) for arg in expr.args), value=expr.value, number=expr.number)
    if expr.op in COMPARISONS:
        return rewrite_comparison(result)
    return rewrite_time_call(result) if expr.op in TIME_CALLS else result


def get_source_columns(expr: Expr) -> list[str]:
    """Return the names of the source columns that `expr` needs."""
    return [get_origin(node).column for node in expr.walk() if node.op == "column"]


def _build_shift_call(name: str, operand: Expr, periods: int) -> Expr:
    return Expr(name, operand) if periods == 1 else Expr(name, operand, make_number(periods))


def _parse_periods(call: Expr) -> int:
    _, *rest = call.args
    argument = rest[0] if rest else make_number(1)
    if argument.op == "=" and argument.value == "k":
        (argument,) = argument.args
    periods = get_literal(argument)
    if len(rest) > 1 or periods is None or periods % 1 or not 1 <= periods <= MAX_LAG_PERIODS:
        raise FormulaError(
            f"Cannot read {call.label}. Write {call.op}(x) or {call.op}(x, 2), with 1 to {MAX_LAG_PERIODS:,} periods."
        )
    return int(periods)


def _is_stateful(node: Expr) -> bool:
    function = get_function(node)
    return function.is_stateful if function else node.op not in ("column", "number")
