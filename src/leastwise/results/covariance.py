"""The covariance of a fit's coordinates in the orthonormal basis, where it is well conditioned."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np


@dataclass(frozen=True, eq=False)
class Covariance:
    """The full covariance is `matrix` + S'S, with S = `high_leverage_scores`. Without `matrix` it is sigma² I."""

    name: str = "classical"  # display name
    df: int | None = None  # of tests, if not the residual degrees of freedom
    matrix: np.ndarray | None = None
    high_leverage_scores: np.ndarray | None = (
        None  # high-leverage scores, kept out of `matrix` to avoid loss of precision
    )
    inestimable_directions: np.ndarray | None = None  # unit row vectors: directions whose variance is inestimable
    clusters: tuple[int, ...] = ()  # number of clusters in each cluster column
    notes: tuple[str, ...] = ()
    scale: float | None = None  # robust residual scale that replaces sigma, if the loss has one

    @property
    def is_classical(self) -> bool:
        return self.matrix is None

    def compute_covariances(self, directions: np.ndarray) -> np.ndarray:
        """Return the covariance matrix of the rows of `directions`. Requires `matrix` not to be None."""
        covariances = directions @ cast(np.ndarray, self.matrix) @ directions.T
        if self.high_leverage_scores is not None:
            projections = directions @ self.high_leverage_scores.T
            covariances += projections @ projections.T
        return covariances

    def apply_inverse_hessian(self, hessian: np.ndarray) -> Covariance:
        """Return the sandwich H⁺ M H⁺, where M is this score covariance and H is `hessian`.

        Eigenvectors of H with eigenvalue <= 1e-12 times the largest are marked inestimable.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        is_singular = eigenvalues <= 1e-12 * eigenvalues.max()
        bread = eigenvectors[:, ~is_singular] / eigenvalues[~is_singular] @ eigenvectors[:, ~is_singular].T
        inestimable_directions = eigenvectors[:, is_singular].T
        if self.inestimable_directions is not None:
            inestimable_directions = np.vstack(
                [inestimable_directions, np.linalg.qr(bread @ self.inestimable_directions.T).Q.T]
            )
        return replace(
            self.apply_bread(bread),
            inestimable_directions=inestimable_directions if len(inestimable_directions) else None,
        )

    def apply_bread(self, bread: np.ndarray) -> Covariance:
        """Return the covariance of the symmetric matrix `bread` times the coordinates."""
        matrix = self.compute_covariances(bread)
        inestimable_directions = None if self.inestimable_directions is None else self.inestimable_directions @ bread
        return replace(
            self,
            matrix=(matrix + matrix.T) / 2,
            high_leverage_scores=None,
            inestimable_directions=inestimable_directions,
        )
