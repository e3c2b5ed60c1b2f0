"""F tests of added variables against a fit's residuals, computed from cross-products."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Diagnostic:
    statistic: float
    p: float
    size: float  # the effect size, as each test defines it
    df: int | None = None

    def __post_init__(self) -> None:
        for name in ("statistic", "p", "size"):
            object.__setattr__(self, name, float(getattr(self, name)))


class ExplainedSum(NamedTuple):
    explained: float  # a sum of squares
    rank: int


class AddedVariableStatistics(NamedTuple):
    products: np.ndarray  # weighted, of the added variables and, last, the residual
    coordinates: np.ndarray  # of each, in the orthonormal basis of the design
    df: int  # of the residuals

    def test_added(self, indices: Iterable[int], controls: Iterable[int] = ()) -> Diagnostic | None:
        """Return the F test of the variables at `indices`, given those at `controls`. `size` is the partial R²."""
        from scipy.special import fdtrc

        control_indices = list(controls)
        before = self._compute_explained_sum(control_indices)
        after = self._compute_explained_sum([*control_indices, *indices])
        explained = max(after.explained - before.explained, 0.0)
        df = after.rank - before.rank
        rss = self.products[-1, -1] - self.coordinates[:, -1] @ self.coordinates[:, -1] - before.explained
        df_resid = self.df - after.rank
        if df < 1 or df_resid < 1 or not rss > 0:
            return None
        statistic = explained / df / (max(rss - explained, 1e-15 * rss) / df_resid)
        return Diagnostic(statistic, fdtrc(df, df_resid, statistic), min(explained / rss, 1.0), df)

    def _compute_explained_sum(self, added_indices: list[int]) -> ExplainedSum:
        indices = [*added_indices, -1]
        gram = self.products[np.ix_(indices, indices)]
        coordinates = self.coordinates[:, indices]
        partial_gram = gram - coordinates.T @ coordinates
        return compute_explained_sum(partial_gram[:-1, :-1], partial_gram[-1, :-1], np.diag(gram)[:-1])


def compute_explained_sum(gram: np.ndarray, target_products: np.ndarray, sums_of_squares: np.ndarray) -> ExplainedSum:
    """Return the explained sum of squares and the rank, by pivoted Cholesky factorisation.

    `sums_of_squares` is the diagonal of `gram` before partialling out. `gram` is overwritten.
    """
    from scipy.linalg import solve_triangular
    from scipy.linalg.lapack import dpstrf

    scale = np.sqrt(np.where(sums_of_squares > 0, sums_of_squares, 1.0))
    gram /= scale
    gram /= scale[:, None]
    tolerance = 1e-9
    if not np.diag(gram).max(initial=0) > tolerance:  # LAPACK always takes a first pivot
        return ExplainedSum(0.0, 0)
    factor, pivots, rank, _ = dpstrf(gram.T, tol=tolerance, overwrite_a=True)
    rotated_target = solve_triangular(factor[:rank, :rank], (target_products / scale)[pivots[:rank] - 1], trans="T")
    return ExplainedSum(float(rotated_target @ rotated_target), int(rank))
