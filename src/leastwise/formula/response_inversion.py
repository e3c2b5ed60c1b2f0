"""Solves a response, such as diff(log(sales)), for its unlagged column."""

import numpy as np

from leastwise.formula.evaluate import FITTED, Evaluator
from leastwise.formula.functions import FUNCTIONS
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64

_ARITHMETIC = ("I", "neg", "sum", "*", "/")


def find_unknown_column(response: Expr) -> str | None:
    """Return the first column that is not a lag, if the response can be solved for it."""
    unlagged_columns = [node.value for node in response.walk() if node.op == "column" and not node.origin]
    if not unlagged_columns or unlagged_columns.count(unlagged_columns[0]) > 1:
        return None
    operations = [node.op for node in response.walk() if node.args and unlagged_columns[0] in node.columns]
    is_invertible = all(
        op in _ARITHMETIC or FUNCTIONS[op].back_transform or FUNCTIONS[op].is_stateful for op in operations
    )
    return unlagged_columns[0] if is_invertible else None


def solve_for_column(expr: Expr, unknown: str, value: np.ndarray, evaluator: Evaluator) -> np.ndarray:
    """Return the values of the column `unknown` at which `expr` equals `value`."""
    if expr.op == "column":
        return value
    (inner,) = (arg for arg in expr.args if unknown in arg.columns)
    other_operands = sum(to_float64(evaluator.evaluate(arg)) for arg in expr.args if arg is not inner)
    function = FUNCTIONS[expr.op]
    with np.errstate(all="ignore"):
        if function.back_transform:
            value = to_float64(Evaluator({FITTED.value: value}, {}).evaluate(function.back_transform.inverse(FITTED)))
        elif function.is_stateful:
            mean, divisor = evaluator.transform_state[expr.text]
            value = value * divisor + mean
        elif expr.op == "neg":
            value = -value
        elif expr.op == "*":
            value = value / other_operands
        elif expr.op == "/":
            value = value * other_operands if inner is expr.args[0] else other_operands / value
        else:
            value = value - other_operands
    return solve_for_column(inner, unknown, value, evaluator)
