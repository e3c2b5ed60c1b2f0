"""Rows in the orthonormal basis of the Cholesky factor, without one-hot encoding their categorical variables.

A row's coordinates are q = W x, where W is the factor's inverse. They are dense even where x is sparse, so they are
never formed. Split x into its dense values d and its cells s, and the matching columns of W by a QR factorisation:

    q = Q z + P s,    where z = R d + E s, and the columns of P are orthogonal to those of Q.

A row is then stored as (z, s), which is as sparse as x and, in its dense part, as well conditioned as q. Its squared
norm is |z|² + s' P'P s. Sums over rows are taken of (z, s), and converted to coordinates once, at the end.
"""

from dataclasses import dataclass

import numpy as np

from leastwise.design.blocks import Block
from leastwise.numerics.cells import SplitGramMatrix, SplitMatrix
from leastwise.numerics.double_double import Numbers, to_float64
from leastwise.numerics.products import compute_extended_dot
from leastwise.results.predictor import Predictor


@dataclass(frozen=True, eq=False)
class OrthonormalBasis:
    predictor: Predictor
    dense_transform: Numbers  # [R E]: maps a block's values to z
    axes: np.ndarray | None = None  # [Q P], if there are cells; without them z is q
    cell_products: np.ndarray | None = None  # P'P

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> OrthonormalBasis:
        factor, layout = predictor.factor, predictor.layout
        if not layout.sparse_terms:
            return cls(predictor, factor.inverse)
        inverse = to_float64(factor.inverse)
        kept_dense = layout.dense[factor.kept[layout.dense]]
        dense_inverse = inverse[:, kept_dense]
        q = np.linalg.qr(dense_inverse).Q
        transform = to_float64(layout.reorder_columns(q.T @ inverse))
        axes = np.hstack([q, inverse[:, layout.sparse]])
        p = axes[:, q.shape[1] :]
        p -= q @ transform[:, len(layout.dense) :]
        return cls(predictor, transform, axes, p.T @ p)

    @property
    def cells(self) -> int:
        return len(self.predictor.layout.sparse)

    def rows(self, block: Block) -> SplitMatrix:
        return SplitMatrix(to_float64(self.predictor.multiply_rows(self.dense_transform, block)), block.cells)

    def compute_squared_norms(self, rows: SplitMatrix) -> np.ndarray:
        """Return each row's squared norm. Multiplied by the row's weight, that is its leverage."""
        squared_norms = np.einsum("ij,ij->j", rows.dense, rows.dense)
        if rows.cells is not None and self.cell_products is not None:
            squared_norms += rows.cells.compute_quadratic_form(self.cell_products)
        return squared_norms

    def fitted(self, rows: SplitMatrix, coordinates: np.ndarray) -> np.ndarray:
        return rows.multiply_rows(self.to_row_coefficients(coordinates[None]))[0]

    def sum_coordinate_products(self, a: SplitMatrix, b: SplitMatrix) -> float:
        """Return the sum of the dot products of the coordinates of corresponding rows of `a` and `b`."""
        total = float(np.einsum("ij,ij->", a.dense, b.dense))
        if a.cells is not None and b.cells is not None and self.cell_products is not None:
            total += a.cells.sum_bilinear_forms(self.cell_products, b.cells)
        return total

    def compute_one_minus_leverage(self, block: Block, row_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return 1 - leverage for `row_indices` of a double-double `block`, accurately even when it is near 0."""
        selected = Block(block.span, block.dense[:, row_indices], None)
        coordinates = self.predictor.multiply_rows(self.dense_transform, selected).T
        return to_float64(1 - compute_extended_dot(coordinates, coordinates) * weights)

    def coordinates(self, sums: np.ndarray) -> np.ndarray:
        """Convert each column of `sums`, which is a row (z, s) or a sum of rows, to coordinates."""
        return sums if self.axes is None else self.axes @ sums

    def matrix(self, products: SplitGramMatrix) -> np.ndarray:
        """Convert the Gram matrix `products` of rows (z, s) to that of their coordinates."""
        if self.axes is None:
            return products.to_dense()
        matrix = self.axes @ products.to_dense() @ self.axes.T
        return (matrix + matrix.T) / 2  # exactly symmetric, since only a triangle is saved

    def to_row_coefficients(self, vectors: np.ndarray) -> np.ndarray:
        """Convert `vectors`, rows of coefficients on the coordinates, to coefficients on a row's values (z, s)."""
        return vectors if self.axes is None else vectors @ self.axes
