"""Variances, intervals and tests, with the conventions of R's lm.

Any combination of the coefficients is the product of a *direction* with the fit's coordinates in the orthonormal basis.
Its variance is a quadratic form in that direction, which for classical errors is sigma² times its squared length. No
covariance matrix of the coefficients themselves is formed, since that would square the condition number.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leastwise.design.blocks import Block
from leastwise.errors import require
from leastwise.numerics.cells import SplitMatrix
from leastwise.numerics.double_double import is_extended, scale_by_powers_of_two, to_double_double, to_float64
from leastwise.numerics.products import compute_extended_dot, matmul_transposed
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.normal_equations import INTERCEPT


class FTest(NamedTuple):
    f: float = math.nan
    p: float = math.nan


@dataclass(frozen=True, eq=False)
class Inference:
    predictor: Predictor
    covariance: Covariance = Covariance()

    @property
    def rank(self) -> int:
        return self.predictor.factor.rank

    @property
    def df_resid(self) -> int:
        return max(
            self.predictor.equations.rows - self.predictor.equations.absorbed - self.predictor.estimated_count, 0
        )

    @property
    def df(self) -> float:
        """The degrees of freedom of tests and intervals."""
        return self.covariance.df or self.df_resid or math.nan

    @property
    def sigma(self) -> float:
        if self.covariance.scale is not None:
            return self.covariance.scale
        return math.sqrt(self.predictor.rss / self.df_resid) if self.df_resid else math.nan

    @cached_property
    def directions(self) -> np.ndarray:
        """A row for each coefficient."""
        equations = self.predictor.equations
        inverse = equations.factor.inverse
        directions = to_float64(inverse).T.copy()
        if equations.intercept:
            origin = -equations.columns.shift  # the row of zeros, as shifted columns
            origin[INTERCEPT] = 1.0
            directions[INTERCEPT] = (
                to_float64(compute_extended_dot(inverse, origin))
                if is_extended(inverse)
                else to_float64(inverse) @ origin
            )
        return directions

    def compute_contrast_directions(self, contrasts: np.ndarray) -> np.ndarray:
        """Return the direction of each row of `contrasts`, avoiding cancellation."""
        equations, scale = self.predictor.equations, self.predictor.scale
        if not self.predictor.extended:
            return contrasts @ self.directions
        shifted = to_double_double(contrasts) - to_double_double(contrasts[:, [INTERCEPT]]) * equations.columns.shift
        return to_float64(
            matmul_transposed(
                scale_by_powers_of_two(shifted, 1 / scale), scale_by_powers_of_two(equations.factor.inverse, scale)
            )
        )

    def compute_variances(self, directions: np.ndarray) -> np.ndarray:
        """Return the variance along each row of `directions`, or NaN where it is inestimable."""
        squared_norms = np.einsum("ij,ij->i", directions, directions)
        return _compute_variances(SplitMatrix(directions.T), squared_norms, self.sigma, self.covariance)

    @cached_property
    def row_variances(self) -> RowVariances:
        return RowVariances.from_inference(self)

    def compute_critical_value(self, level: float) -> float:
        from scipy.special import stdtrit

        check_level(level)
        return float(-stdtrit(self.df, (1 - level) / 2))

    def compute_wald_test(self, axes: np.ndarray, values: np.ndarray) -> FTest:
        """Test that the coordinates along the orthonormal rows of `axes`, estimated as `values`, are all 0."""
        from scipy.special import fdtrc

        if not len(values) or not self.sigma > 0:
            return FTest()
        if self.covariance.is_classical:
            f = values @ values / self.sigma**2 / len(values)
        else:
            variances, eigenvectors = np.linalg.eigh(self.covariance.compute_covariances(axes))
            is_singular = variances.min() <= 1e-11 * variances.max()
            if is_singular or np.isnan(self.compute_variances(eigenvectors.T @ axes)).any():
                return FTest()
            f = np.sum((values @ eigenvectors) ** 2 / variances) / len(values)
        return FTest(float(f), float(fdtrc(len(values), self.df, f)))


@dataclass(frozen=True, eq=False)
class RowVariances:
    """The variances of fitted values, with the covariance transformed to the row representation of `basis`."""

    basis: OrthonormalBasis
    sigma: float
    covariance: Covariance

    @classmethod
    def from_inference(cls, inference: Inference) -> RowVariances:
        basis = OrthonormalBasis.from_predictor(inference.predictor)
        covariance = inference.covariance
        transformed = Covariance(
            matrix=None
            if covariance.matrix is None
            else basis.to_row_coefficients(basis.to_row_coefficients(covariance.matrix).T),
            high_leverage_scores=None
            if covariance.high_leverage_scores is None
            else basis.to_row_coefficients(covariance.high_leverage_scores),
            inestimable_directions=None
            if covariance.inestimable_directions is None
            else basis.to_row_coefficients(covariance.inestimable_directions),
        )
        return cls(basis, inference.sigma, transformed)

    def __call__(self, block: Block) -> np.ndarray:
        rows = self.basis.rows(block)
        return _compute_variances(rows, self.basis.compute_squared_norms(rows), self.sigma, self.covariance)


def check_level(level: float) -> None:
    require(0 < level < 1, f"level must be between 0 and 1, such as 0.95, not {level}.")


def _compute_variances(
    directions: SplitMatrix, squared_norms: np.ndarray, sigma: float, covariance: Covariance
) -> np.ndarray:
    classical = sigma**2 * squared_norms
    if covariance.matrix is None:
        return classical
    variances = directions.compute_quadratic_form(covariance.matrix)
    if covariance.high_leverage_scores is not None:
        variances += (directions.multiply_rows(covariance.high_leverage_scores) ** 2).sum(axis=0)
    is_estimable = (variances > 1e-13 * classical) | (classical == 0)
    if covariance.inestimable_directions is not None:
        is_estimable &= (directions.multiply_rows(covariance.inestimable_directions) ** 2).sum(
            axis=0
        ) <= 1e-14 * squared_norms
    return np.where(is_estimable, variances, np.nan)
