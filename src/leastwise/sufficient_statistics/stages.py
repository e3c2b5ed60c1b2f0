"""Two-stage least squares from one Cholesky factor of the sufficient statistics.

Factor the exogenous columns, then the instruments, then the endogenous columns. That gives three groups of orthonormal
axes: the span of the exogenous columns, the additional span of the instruments, and the first-stage residuals. Dropping
a column's coordinates on the last group leaves its fitted value. So the second stage, and each test, is a few
rotations.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leastwise.errors import DataError
from leastwise.formatting import format_count, format_list
from leastwise.numerics.double_double import Numbers, allocate_zeros, is_extended, set_entries, to_float64
from leastwise.numerics.factor import CholeskyFactor, compute_cholesky
from leastwise.numerics.products import matmul_transposed
from leastwise.sufficient_statistics.moments import SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_IDENTIFICATION_TOLERANCE = 1e-9  # relative to an endogenous column's norm; a smaller fitted norm is rounding error


@dataclass(frozen=True, eq=False)
class TwoStageDecomposition:
    full_equations: NormalEquations  # with the instruments' columns after the model's own
    endogenous: np.ndarray  # indices of the kept endogenous columns
    columns: np.ndarray  # axes x the model's columns: their coordinates
    target: np.ndarray  # its coordinates
    rss: float  # of the target regressed on all the axes
    inverse: Numbers  # axes x all the columns: maps a row to its coordinates
    exogenous_axes: slice
    instrument_axes: slice
    residual_axes: slice

    @classmethod
    def from_equations(cls, equations: NormalEquations, kept: np.ndarray) -> TwoStageDecomposition:
        full_equations, design = NormalEquations.from_statistics(equations.statistics), equations.design
        is_endogenous = np.zeros(len(kept), bool)
        for term in design.terms:
            is_endogenous[term.columns] = term.factors in design.spec.endogenous
        exogenous = np.flatnonzero(kept & ~is_endogenous)
        endogenous = np.flatnonzero(kept & is_endogenous)
        instruments = np.arange(len(kept), len(full_equations.design.keys))
        order = np.concatenate([exogenous, instruments, endogenous])

        indices = np.append(order, len(full_equations.design.keys))
        factor = compute_cholesky(
            full_equations.products.gram[np.ix_(indices, indices)],
            full_equations.lengths[indices],
            full_equations.products.rounding_error[indices],
        )
        columns = np.zeros((factor.rank, len(full_equations.design.keys)))
        inverse = allocate_zeros(columns.shape, is_extended(factor.inverse))
        columns[:, order] = factor.upper
        set_entries(inverse, (slice(None), order), factor.inverse)
        first, second = (int(factor.kept[:end].sum()) for end in (len(exogenous), len(exogenous) + len(instruments)))
        axes = (slice(first), slice(first, second), slice(second, factor.rank))
        return cls(
            full_equations, endogenous, columns[:, : len(kept)], factor.rotated_target, factor.rss, inverse, *axes
        )

    @property
    def instruments(self) -> int:
        return self.instrument_axes.stop - self.instrument_axes.start

    def check_identified(self) -> None:
        """Raise DataError if the instruments do not identify the model."""
        names = [self.full_equations.design.names[i] for i in self.endogenous]
        if not names:
            raise DataError("The other terms or the effects determine what is to be instrumented. Leave one side out.")
        if self.instruments < len(names):
            raise DataError(
                f"There are too few instruments: {format_count(len(names), 'endogenous column')} "
                f"({format_list(names)}) need as many, and there are {self.instruments}, not counting any that "
                "the other terms or the effects determine."
            )
        norms = np.linalg.norm(self.columns[self.exogenous_axes.stop :, self.endogenous], axis=0)
        rotated = self.rotation[: len(names)] @ self.columns[:, self.endogenous]
        fitted_norms = np.abs(np.diag(rotated))
        for name in np.array(names)[fitted_norms <= _IDENTIFICATION_TOLERANCE * norms]:
            raise DataError(f"The instruments do not move {name} apart from the other terms. Find one that does.")

    @cached_property
    def rotation(self) -> np.ndarray:
        """The instruments' axes, rotated so that the first ones span the fitted endogenous columns."""
        rotation_matrix = np.zeros((self.instruments, len(self.target)))
        fitted = self.columns[self.instrument_axes][:, self.endogenous]
        rotation_matrix[:, self.instrument_axes] = np.linalg.qr(fitted, mode="complete").Q.T
        return rotation_matrix

    @cached_property
    def first_stage(self) -> np.ndarray:
        """The first-stage axes: those of the second stage, then those of the overidentifying instruments."""
        return np.vstack([np.eye(self.exogenous_axes.stop, len(self.target)), self.rotation])

    @property
    def second_stage(self) -> np.ndarray:
        return self.first_stage[: self.exogenous_axes.stop + len(self.endogenous)]

    def to_column_coefficients(self, axes: np.ndarray) -> Numbers:
        """Convert rows of coefficients on the axes to coefficients on all the columns."""
        return matmul_transposed(axes, self.inverse.T)

    def compute_factor(self, ols_factor: CholeskyFactor) -> CholeskyFactor:
        """Return the factor of the fitted columns, with the residual sum of squares of the observed columns."""
        upper, rotated_target = self.second_stage @ self.columns, self.second_stage @ self.target
        exogenous_count, column_count = self.exogenous_axes.stop, self.columns.shape[1]
        triangle = upper[exogenous_count:, self.endogenous]
        # The last coordinates are those of the endogenous columns' residuals on the exogenous columns.
        explained = self.columns[:, self.endogenous].T * (np.arange(len(self.target)) < exogenous_count)
        partialled = -self.to_column_coefficients(explained)[:, :column_count]
        set_entries(partialled, (np.arange(len(self.endogenous)), self.endogenous), 1.0)
        inverse = allocate_zeros(upper.shape, is_extended(self.inverse))
        set_entries(inverse, slice(exogenous_count), self.inverse[:exogenous_count, :column_count])
        set_entries(inverse, slice(exogenous_count, None), matmul_transposed(np.linalg.inv(triangle).T, partialled.T))

        residuals = (
            self.target - self.columns[:, self.endogenous] @ np.linalg.solve(triangle, rotated_target[exogenous_count:])
        )[exogenous_count:]
        rss = self.rss + float(residuals @ residuals)
        if not self.rss and rss <= 1e-26 * (self.target @ self.target):
            rss = 0.0
        return replace(
            ols_factor,
            upper=upper,
            rotated_target=rotated_target,
            inverse=inverse,
            slopes=matmul_transposed(rotated_target[None], inverse.T)[0],
            rss=rss,
        )

    def compute_residual_coordinates(self, shifted_coefficients: Numbers) -> np.ndarray:
        return self.target - self.columns[:, self.endogenous] @ to_float64(shifted_coefficients)[self.endogenous]


@dataclass(frozen=True, eq=False)
class InstrumentedEquations(NormalEquations):
    """The model's own columns, whose factor is that of the second stage."""

    @classmethod
    def from_instrumented_statistics(cls, statistics: SufficientStatistics) -> InstrumentedEquations:
        spec = statistics.spec
        regressor_terms = range(len(spec.terms) - len(spec.instruments))
        return cls(statistics, NormalEquations.from_statistics(statistics, only=regressor_terms).design)

    @property
    def is_projection(self) -> bool:
        return False

    @cached_property
    def stages(self) -> TwoStageDecomposition:
        stages = TwoStageDecomposition.from_equations(self, self._ols_factor.kept)
        stages.check_identified()
        return stages

    @cached_property
    def factor(self) -> CholeskyFactor:
        return self.stages.compute_factor(self._ols_factor)

    @cached_property
    def _ols_factor(self) -> CholeskyFactor:
        return NormalEquations(self.statistics, self.design, self.kept).factor
