"""The table of a formula's arithmetic operations. To add a function, add one entry to FUNCTIONS.

NumPy, SQL and JavaScript must agree, so an undefined value is NaN or NULL in each, and never an error.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from leastwise.formula.tree import Expr, make_number
from leastwise.numerics.double_double import Numbers, to_float64

# Larger operands are treated as undefined, because PostgreSQL aborts a whole query if one product overflows.
MAX_OPERAND = 1e150
_MAX_INTEGER_POWER = 1024
RELATIONS: dict[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


@dataclass(frozen=True)
class BackTransform:
    """How to map predictions of a transformed target back to the original scale, with smearing."""

    inverse: Callable[[Expr], Expr]
    transform_residuals: Callable[[np.ndarray], np.ndarray]  # the function of the residuals that is averaged
    joined: Callable[[float, float], float]  # combines its values at a and at b into its value at a + b
    apply_smearing: Callable[[Expr, float], Expr]  # given that average, the value whose inverse is the mean


@dataclass(frozen=True)
class Function:
    value: Callable[..., Numbers]  # of its arguments; NaN or infinite outside its domain
    slopes: Callable[..., tuple[np.ndarray | float, ...]]  # partial derivative in each argument
    sql: str  # {0} and {1} are its arguments; NULL outside its domain
    javascript: str
    arity: int | None = 1  # None for any number, whose sum is {0}
    named: bool = True  # whether it is called by name rather than by an operator
    bounded: bool = False  # whether its arguments must lie within MAX_OPERAND
    is_stateful: bool = False  # whether it takes two more arguments, a mean and a divisor, fitted on the training rows
    scales: bool = False  # whether that divisor is the standard deviation rather than 1
    back_transform: BackTransform | None = None
    base: float | None = None  # of a logarithm
    advice: str = ""  # appended to the error for a value outside its domain


def _compute_power(base: Numbers, exponent: Numbers) -> Numbers:
    exponent_value = to_float64(exponent)
    if np.ndim(exponent_value) or not 1 <= abs(exponent_value) <= _MAX_INTEGER_POWER or exponent_value % 1:
        return np.power(to_float64(base), exponent_value) + 0 * (
            to_float64(base) + exponent_value
        )  # NaN^0 and 1^NaN stay NaN
    # By repeated squaring, so that extended powers keep their low digits.
    result = base
    for bit in f"{abs(int(exponent_value)):b}"[1:]:
        result = result * result
        if bit == "1":
            result = result * base
    return result if exponent_value > 0 else 1 / result


def _build_exponential_back_transform(inverse: Callable[[Expr], Expr], base: float) -> BackTransform:
    return BackTransform(
        inverse,
        transform_residuals=lambda residuals: np.exp(residuals * math.log(base)),
        joined=operator.mul,
        apply_smearing=lambda fitted, mean: Expr("sum", fitted, make_number(math.log(mean, base))),
    )


def _build_logarithm(function: np.ufunc, base: float) -> Function:
    return Function(
        value=lambda a: function(to_float64(a)),
        slopes=lambda a: (1 / (a * math.log(base)),),
        sql=f"(LN(CASE WHEN {{0}} > 0 THEN {{0}} END) / {math.log(base)!r}e0)",
        javascript=f"Math.{function.__name__}",
        back_transform=_build_exponential_back_transform(
            lambda fitted: Expr("exp", fitted) if base == math.e else Expr("^", make_number(base), fitted), base
        ),
        base=base,
        advice="log1p() accepts zeros",
    )


def _square_positive_part(fitted: Expr) -> Expr:
    """Return the expression max(fitted, 0)^2: a negative square root is clipped to 0."""
    positive = Expr("/", Expr("sum", fitted, Expr("abs", fitted)), make_number(2))
    return Expr("*", positive, Expr("abs", fitted))


def _build_comparison(symbol: str, predicate: np.ufunc) -> Function:
    sql_operator = {"==": "=", "!=": "<>"}.get(symbol, symbol)
    return Function(
        value=lambda a, b: (
            predicate(to_float64(a), to_float64(b)) + 0 * to_float64(a) * to_float64(b) + 0.0
        ),  # NaN stays NaN
        slopes=lambda a, b: (0.0, 0.0),
        sql=f"CASE WHEN {{0}} {sql_operator} {{1}} THEN 1e0 WHEN NOT ({{0}} {sql_operator} {{1}}) THEN 0e0 END",
        javascript=f"(a, b) => (Number.isNaN(a) || Number.isNaN(b) ? NaN : Number(a {symbol} b))",
        arity=2,
        named=False,
    )


def _differentiate_clip(a: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    is_high = np.maximum(a, low) > high
    return (a >= low) * 1.0 * ~is_high, (a < low) * 1.0 * ~is_high, is_high * 1.0


_IDENTITY = Function(value=lambda a: a, slopes=lambda a: (1.0,), sql="{0}", javascript="(a) => a")
_STANDARDISE = Function(
    value=lambda a, mean, divisor: (a - mean) / divisor,
    slopes=lambda a, mean, divisor: (1 / divisor,),
    sql="(({0} - {1}) / {2})",
    javascript="(a, mean, divisor) => (a - mean) / divisor",
    bounded=True,
    is_stateful=True,
)

FUNCTIONS: dict[str, Function] = {
    "I": _IDENTITY,
    "offset": _IDENTITY,
    "neg": Function(value=operator.neg, slopes=lambda a: (-1.0,), sql="(-{0})", javascript="(a) => -a", named=False),
    "sum": Function(
        value=lambda *terms: reduce(operator.add, terms),
        slopes=lambda *terms: (1.0,) * len(terms),
        sql="{0}",
        javascript="(...terms) => terms.reduce((a, b) => a + b)",
        arity=None,
        named=False,
        bounded=True,
    ),
    "*": Function(
        value=operator.mul,
        slopes=lambda a, b: (b, a),
        sql="({0} * {1})",
        javascript="(a, b) => a * b",
        arity=2,
        named=False,
        bounded=True,
    ),
    "/": Function(
        value=operator.truediv,
        slopes=lambda a, b: (1 / b, -a / b**2),
        sql="({0} / NULLIF({1}, 0))",
        javascript="(a, b) => a / b",
        arity=2,
        named=False,
        bounded=True,
    ),
    "^": Function(
        value=_compute_power,
        slopes=lambda a, b: (b * to_float64(_compute_power(a, b - 1)), a**b * np.log(a) if np.ndim(b) else 0.0),
        sql="CASE WHEN {0} = 0 THEN CASE WHEN {1} > 0 THEN 0e0 WHEN {1} = 0 THEN 1e0 END"
        " WHEN {0} < 0 AND {1} <> FLOOR({1}) THEN NULL"
        " WHEN {1} * LN(NULLIF(ABS({0}), 0)) < -708 THEN 0e0"
        " WHEN {1} * LN(NULLIF(ABS({0}), 0)) < 709.78 THEN POWER({0}, {1}) END",
        javascript="(a, b) => a ** b + 0 * a",
        arity=2,
        named=False,
        bounded=True,
    ),
    "log": _build_logarithm(np.log, math.e),
    "log2": _build_logarithm(np.log2, 2.0),
    "log10": _build_logarithm(np.log10, 10.0),
    "log1p": Function(
        value=lambda a: np.log1p(to_float64(a)),
        slopes=lambda a: (1 / (1 + a),),
        sql="CASE WHEN ABS({0}) < 1e-5 THEN {0} * (1 - {0} / 2) WHEN {0} > -1 THEN LN(1 + {0}) END",
        javascript="Math.log1p",
        back_transform=_build_exponential_back_transform(
            lambda fitted: Expr("sum", Expr("exp", fitted), make_number(-1)), math.e
        ),
    ),
    "exp": Function(
        value=lambda a: np.exp(to_float64(a)),
        slopes=lambda a: (np.exp(a),),
        sql="CASE WHEN {0} < -708 THEN 0e0 WHEN {0} < 709.78 THEN EXP({0}) END",
        javascript="Math.exp",
    ),
    "sqrt": Function(
        value=lambda a: np.sqrt(to_float64(a)),
        slopes=lambda a: (0.5 / np.sqrt(a),),
        sql="SQRT(CASE WHEN {0} >= 0 THEN {0} END)",
        javascript="Math.sqrt",
        back_transform=BackTransform(
            _square_positive_part,
            transform_residuals=np.square,
            joined=operator.add,
            apply_smearing=lambda fitted, mean: Expr(
                "sqrt", Expr("sum", _square_positive_part(fitted), make_number(mean))
            ),
        ),
    ),
    "abs": Function(value=abs, slopes=lambda a: (np.sign(a),), sql="ABS({0})", javascript="Math.abs"),
    "sin": Function(
        value=lambda a: np.sin(to_float64(a)), slopes=lambda a: (np.cos(a),), sql="SIN({0})", javascript="Math.sin"
    ),
    "cos": Function(
        value=lambda a: np.cos(to_float64(a)), slopes=lambda a: (-np.sin(a),), sql="COS({0})", javascript="Math.cos"
    ),
    "clip": Function(
        value=lambda a, low, high: np.clip(to_float64(a), to_float64(low), to_float64(high)),
        slopes=_differentiate_clip,
        sql="CASE WHEN {0} < {1} THEN CASE WHEN {1} > {2} THEN {2} WHEN {1} <= {2} THEN {1} END"
        " WHEN {0} >= {1} THEN CASE WHEN {0} > {2} THEN {2} WHEN {0} <= {2} THEN {0} END END",
        javascript="(a, low, high) => Math.min(Math.max(a, low), high)",
        arity=3,
    ),
    **{sign: _build_comparison(sign, holds) for sign, holds in RELATIONS.items()},
    "center": _STANDARDISE,
    "scale": replace(_STANDARDISE, scales=True),
    # 1 in the rows in which a value was imputed.
    "missing": Function(
        value=lambda *columns: np.isnan(np.array([to_float64(values) for values in columns])).any(axis=0).astype(float),
        slopes=lambda *columns: (0.0,) * len(columns),
        sql="CASE WHEN {0} IS NULL THEN 1e0 ELSE 0e0 END",
        javascript="(...columns) => Number(columns.some(Number.isNaN))",
        arity=None,
    ),
}
NAMED_FUNCTIONS = tuple(name for name, function in FUNCTIONS.items() if function.named)


def get_function(expr: Expr) -> Function | None:
    return FUNCTIONS.get(expr.op)


def get_back_transform(expr: Expr) -> BackTransform | None:
    function = get_function(expr)
    return function.back_transform if function else None


def get_log_base(expr: Expr) -> float | None:
    """Return the base, if the outermost step of `expr` is a logarithm."""
    function = get_function(expr)
    return function.base if function else None
