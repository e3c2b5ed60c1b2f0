"""Natural cubic splines: cubic between knots, smooth across them, and linear beyond the boundary knots.

They span R's `ns`, in a cardinal basis: each basis function is 1 at its knot and 0 at the others, and that of the
lowest knot is dropped. So a coefficient is the curve's value at a knot minus that at the lowest, like a contrast.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from leastwise.errors import FormulaError
from leastwise.formula.tree import Expr, get_literal, get_literal_list

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

MAX_SPLINE_DF = 100
_DEFAULT_SPLINE_DF = 4


@dataclass(frozen=True)
class SplineCall:
    subject: Expr
    pieces: int
    inner_knots: tuple[float, ...] | None = None  # if they are given

    @classmethod
    def from_expr(cls, call: Expr) -> SplineCall:
        operand, *options = call.args
        if not options:
            return cls(operand, _DEFAULT_SPLINE_DF)
        name, argument = (options[0].value, options[0].args[0]) if options[0].op == "=" else ("df", options[0])
        df, knots = get_literal(argument), get_literal_list(argument)
        if len(options) == 1 and name == "df" and df is not None and df in range(1, MAX_SPLINE_DF + 1):
            return cls(operand, int(df))
        if len(options) == 1 and name == "knots" and knots and len(knots) < MAX_SPLINE_DF:
            inner = tuple(sorted(set(knots)))
            return cls(operand, len(inner) + 1, inner)
        raise FormulaError(
            f"Cannot read {call.label}. Write spline(x, df=4), with a whole df up to {MAX_SPLINE_DF}, "
            "or spline(x, knots=[10, 20])."
        )


def build_basis_expr(call: Expr, basis_index: int) -> Expr:
    """Return the node for the spline's basis function at the zero-based `basis_index`."""
    return Expr("piece", call, number=basis_index)


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """Piecewise cubics in t = (x - low) / width, so that no scale of x overflows them."""

    low: float
    width: float
    cubics: PPoly  # one output per basis function; the first and last intervals are linear

    def values(self, x: np.ndarray) -> np.ndarray:
        """Return the basis evaluated at `x`, with one row per basis function."""
        return np.moveaxis(self.cubics((x - self.low) / self.width), -1, 0).copy()

    def slopes(self, x: np.ndarray) -> np.ndarray:
        return np.moveaxis(self.cubics((x - self.low) / self.width, nu=1), -1, 0).copy() / self.width


@lru_cache(maxsize=1024)
def build_spline_basis(knots: tuple[float, ...]) -> SplineBasis:
    from scipy.interpolate import CubicSpline, PPoly

    low, width = knots[0], knots[-1] - knots[0]
    scaled_knots = (np.array(knots) - low) / width
    knot_values = np.eye(len(knots))[:, 1:]
    interior = CubicSpline(scaled_knots, knot_values, bc_type="natural")
    (first_slope, last_slope), zeros = interior([0.0, 1.0], nu=1), np.zeros(len(knots) - 1)
    below = np.array([zeros, zeros, first_slope, -first_slope])  # from t = -1
    above = np.array([zeros, zeros, last_slope, knot_values[-1]])
    coefficients = np.concatenate([below[:, None], interior.c, above[:, None]], axis=1)
    return SplineBasis(low, width, PPoly(coefficients, np.array([-1.0, *scaled_knots, 2.0])))
