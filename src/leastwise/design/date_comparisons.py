"""Comparisons of a date column with a number that encodes a date, such as ym >= 202207."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime, timedelta

from leastwise.errors import FormulaError
from leastwise.formula.derived import MIRRORED_OPERATORS, get_origin
from leastwise.formula.tree import COMPARISONS, Expr
from leastwise.sources.parsing import dates

_MIN_DATETIME = datetime(1000, 1, 1)
_SECOND_COUNT = int((datetime(9999, 1, 1) - _MIN_DATETIME).total_seconds())


def rewrite_date_comparisons(expr: Expr, is_date: Callable[[str], bool]) -> Expr:
    """Replace date-encoding numbers in comparisons by date strings, since dates evaluate to days since 1970."""
    call_expr = expr.call or expr
    if call_expr.op in COMPARISONS:
        for operator, (operand, bound) in (
            (call_expr.op, call_expr.args),
            (MIRRORED_OPERATORS.get(call_expr.op, call_expr.op), call_expr.args[::-1]),
        ):
            is_candidate = bound.op == "number" and bound.number >= dates.SERIAL_1980 and operand.op == "column"
            origin = get_origin(operand)
            if is_candidate and not origin.part and not origin.test and is_date(origin.column):
                operator, text = _convert_bound(operator, bound)
                return Expr(operator, operand, Expr("string", value=text))
    args = tuple(rewrite_date_comparisons(arg, is_date) for arg in call_expr.args)
    return expr if args == call_expr.args else Expr(call_expr.op, *args, value=call_expr.value, number=call_expr.number)


def _convert_bound(operator: str, bound: Expr) -> tuple[str, str]:
    """Return the comparison with an ISO date that selects the same rows as the comparison with `bound`."""
    if bound.number < 100_000:
        return operator, dates.format_iso(bound.number - dates.SERIAL_1970)
    digit_count = len(str(int(bound.number)))

    def pack(seconds: int) -> int:
        return int(f"{_MIN_DATETIME + timedelta(seconds=seconds):%Y%m%d%H%M%S}"[:digit_count])

    seconds = bisect_left(range(_SECOND_COUNT), bound.number, key=pack)
    if pack(seconds) != bound.number:  # as 202300 lies between two months
        if operator in ("==", "!="):
            raise FormulaError(f'{bound.label} is compared with dates, but is not one. Write it as "2020-03-31".')
        operator = ">=" if operator.startswith(">") else "<"
    return operator, (_MIN_DATETIME + timedelta(seconds=seconds)).isoformat(" ").removesuffix(" 00:00:00")
