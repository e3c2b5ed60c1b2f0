"""Evaluates, differentiates and inverts expression trees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leastwise.formula.functions import FUNCTIONS, MAX_OPERAND, get_back_transform
from leastwise.formula.splines import build_spline_basis
from leastwise.formula.tree import Expr, get_literal, make_column, make_number
from leastwise.numerics.double_double import Numbers, to_float64, to_precision

FITTED = make_column("fitted")  # the variable in which the inverse of a response is expressed


# State fitted on the training rows, keyed by Expr.text: the mean and divisor of center() or scale(), the knots
# of a spline, or the median that is imputed for a column's missing values.
TransformState = Mapping[str, tuple[float, ...]]


class Inverse(NamedTuple):
    subject: Expr  # the quantity that predictions are given in
    inverse_expr: Expr  # computes `subject` from FITTED


@dataclass(frozen=True)
class Evaluator:
    """Evaluates expressions on `columns`. A value that is undefined at any step is NaN."""

    columns: Mapping[str, np.ndarray]
    transform_state: TransformState
    extended: bool = False
    # Cached by the text of the spline call, since its basis functions are computed together.
    _basis_cache: dict[str, np.ndarray] = field(default_factory=dict)
    _basis_derivative_cache: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)

    def evaluate(self, expr: Expr) -> Numbers:
        if expr.op == "column":
            values = self.columns[expr.value]
            if expr.text in self.transform_state and (missing_mask := np.isnan(values)).any():
                return np.where(missing_mask, self.transform_state[expr.text][0], values)
            return values
        if expr.op == "number":
            return np.array(expr.number)
        if expr.op == "piece":
            return self._evaluate_spline(expr.args[0])[int(expr.number)]
        function = FUNCTIONS[expr.op]
        if expr.op == "missing":
            return function.value(*(self.columns[name] for name in expr.columns))
        with np.errstate(all="ignore"):
            arguments = [to_precision(self.evaluate(arg), self.extended) for arg in expr.args]
            if function.bounded:
                arguments = [mask_out_of_range(argument, MAX_OPERAND) for argument in arguments]
            return mask_out_of_range(function.value(*arguments, *self._get_state(expr)), np.finfo(float).max)

    def compute_derivative(self, expr: Expr, name: str) -> np.ndarray | float:
        """Return d expr / d name by the chain rule."""
        if expr.op == "column":
            return float(expr.value == name)
        if expr.op == "piece":
            return self._differentiate_spline(expr.args[0], name)[int(expr.number)]
        with np.errstate(all="ignore"):
            arguments = [to_float64(self.evaluate(arg)) for arg in expr.args]
            derivatives = FUNCTIONS[expr.op].slopes(*arguments, *self._get_state(expr))
            pairs = zip(derivatives, expr.args, strict=True)
            return sum(
                partial_derivative * self.compute_derivative(arg, name)
                for partial_derivative, arg in pairs
                if name in arg.columns
            )

    def _get_state(self, expr: Expr) -> tuple[float, ...]:
        return self.transform_state[expr.text] if FUNCTIONS[expr.op].is_stateful else ()

    def _evaluate_spline(self, call: Expr) -> np.ndarray:
        if call.text not in self._basis_cache:
            operand = mask_out_of_range(self.evaluate(call.args[0]), MAX_OPERAND)
            with np.errstate(all="ignore"):
                self._basis_cache[call.text] = build_spline_basis(self.transform_state[call.text]).values(
                    to_float64(operand)
                )
        return self._basis_cache[call.text]

    def _differentiate_spline(self, call: Expr, name: str) -> np.ndarray:
        if (call.text, name) not in self._basis_derivative_cache:
            operand = call.args[0]
            derivatives = build_spline_basis(self.transform_state[call.text]).slopes(to_float64(self.evaluate(operand)))
            self._basis_derivative_cache[call.text, name] = derivatives * self.compute_derivative(operand, name)
        return self._basis_derivative_cache[call.text, name]


def mask_out_of_range(values: Numbers, limit: float) -> Numbers:
    """Replace each of `values` whose magnitude exceeds `limit` by NaN."""
    is_out_of_range = np.abs(to_float64(values)) > limit
    return values + np.where(is_out_of_range, np.nan, 0.0) if is_out_of_range.any() else values


def invert_response(response: Expr, fitted: Expr = FITTED) -> Inverse:
    """Invert an outer log or square root of `response`, and a constant addend or divisor inside it."""
    back_transform = get_back_transform(response)
    if back_transform is None:
        return Inverse(response, fitted)
    (inner,) = response.args
    inverse_expr = back_transform.inverse(fitted)
    if inner.op == "sum" and len(inner.args) == 2:
        for operand, offset in (inner.args, reversed(inner.args)):
            if (constant := get_literal(offset)) is not None:
                return Inverse(operand, Expr("sum", inverse_expr, make_number(-constant)))
    if inner.op == "/":
        operand, divisor = inner.args
        if divisor.op == "number":
            return Inverse(operand, Expr("*", inverse_expr, divisor))
    return Inverse(inner, inverse_expr)
