"""Split matrices: each row has a few dense values and one sparse entry for each categorical variable.

A cell is one sparse column. Products gather and scatter by cell index, so their cost does not grow with the number of
cells. The Gram matrix consists of a dense block, sums by cell, and a sparse cross-tabulation of the cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class CategoricalMatrix:
    """`indices` and `values` have shape (rows, categorical variables). A row in no cell has the value 0."""

    indices: np.ndarray
    values: np.ndarray
    width: int  # the number of cells

    @cached_property
    def matrix(self) -> csr_array:
        from scipy.sparse import csr_array

        row_count, category_count = self.indices.shape
        indptr = np.arange(0, row_count * category_count + 1, category_count, dtype=self.indices.dtype)
        return csr_array((self.values.ravel(), self.indices.ravel(), indptr), shape=(row_count, self.width))

    def __getitem__(self, rows: slice | np.ndarray) -> CategoricalMatrix:
        return CategoricalMatrix(self.indices[rows], self.values[rows], self.width)

    def compute_quadratic_form(self, form: np.ndarray, first: int = 0) -> np.ndarray:
        """Return s' form s for each row s. Cell 0 has row and column index `first` in `form`."""
        total = np.zeros(len(self.indices))
        diagonal = form.diagonal()[first:].copy()
        for i, (indices, values) in enumerate(self._split_by_category()):
            inner = diagonal.take(indices) * values
            for other_indices, other_values in self._split_by_category()[:i]:
                inner += 2 * _take_symmetric_entries(form, first + indices, first + other_indices) * other_values
            total += inner * values
        return total

    def sum_bilinear_forms(self, form: np.ndarray, other: CategoricalMatrix) -> float:
        """Return the sum of s' form t, where s and t are the rows with the same index in `self` and `other`."""
        pairs = product(self._split_by_category(), other._split_by_category())
        return sum(float(_take_symmetric_entries(form, i, j) @ (a * b)) for (i, a), (j, b) in pairs)

    def _split_by_category(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(self.indices.T, self.values.T, strict=True))


def _take_symmetric_entries(symmetric: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return symmetric.ravel(order="K").take(rows * len(symmetric) + columns)  # 3x as fast as 2-D indexing


@dataclass(frozen=True, eq=False)
class SplitMatrix:
    """A block of data rows. `dense` has shape (dense values, rows); `cells` has one row for each data row."""

    dense: np.ndarray
    cells: CategoricalMatrix | None = None

    def __len__(self) -> int:
        return self.dense.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> SplitMatrix:
        return SplitMatrix(self.dense[:, rows], None if self.cells is None else self.cells[rows])

    @property
    def sparse(self) -> csr_array | None:
        return None if self.cells is None else self.cells.matrix

    def copy(self) -> SplitMatrix:
        return self[np.arange(len(self))]

    @classmethod
    def concatenate_rows(cls, matrices: Sequence[SplitMatrix]) -> SplitMatrix:
        dense = np.hstack([matrix.dense for matrix in matrices])
        cells = [matrix.cells for matrix in matrices if matrix.cells is not None]
        if not cells:
            return cls(dense)
        indices, values = np.vstack([block.indices for block in cells]), np.vstack([block.values for block in cells])
        return cls(dense, CategoricalMatrix(indices, values, cells[0].width))

    def append_rows(self, other: SplitMatrix) -> SplitMatrix:
        return SplitMatrix.concatenate_rows([self, other])

    def to_dense(self) -> np.ndarray:
        """Return a dense array with one column for each data row: the dense values, then every cell."""
        return self.dense if self.cells is None else np.vstack([self.dense, self.cells.matrix.T.toarray()])

    def scale_by(self, factors: np.ndarray) -> SplitMatrix:
        """Multiply each data row by its factor. The dense values are overwritten, which saves a copy of them."""
        return self.scale_rows(factors, out=self.dense)

    def scale_rows(self, factors: np.ndarray, out: np.ndarray | None = None) -> SplitMatrix:
        cells = None if self.cells is None else replace(self.cells, values=self.cells.values * factors[:, None])
        return SplitMatrix(np.multiply(self.dense, factors, out=out), cells)

    def find_min_nonzero_label(self, labels: np.ndarray, default: int) -> np.ndarray:
        """Return for each data row the minimum of `labels` over its nonzero values, or `default` if that is lower."""
        dense_count = len(self.dense)
        dense_indices = np.flatnonzero(labels[:dense_count] < default)
        minimum = np.where(self.dense[dense_indices] != 0, labels[dense_indices, None], default).min(
            axis=0, initial=default
        )
        if self.cells is None:
            return minimum
        sparse_labels = np.where(self.cells.values != 0, labels[dense_count + self.cells.indices], default)
        return np.minimum(minimum, sparse_labels.min(axis=1))

    def multiply_rows(self, matrix: np.ndarray) -> np.ndarray:
        """Multiply each data row by `matrix`, whose columns correspond to the dense values and then the cells."""
        dense_count = len(self.dense)
        result = np.dot(matrix[:, :dense_count], self.dense)
        if self.cells is not None:
            for indices, values in zip(self.cells.indices.T, self.cells.values.T, strict=True):
                gathered = matrix[:, dense_count:].take(indices, axis=1, mode="clip")
                gathered *= values
                result += gathered
        return result

    def compute_quadratic_form(self, form: np.ndarray) -> np.ndarray:
        """Return u' form u for each data row u."""
        dense_count = len(self.dense)
        inner = np.dot(form[:dense_count, :dense_count], self.dense)
        if self.cells is None:
            return np.einsum("ij,ij->j", inner, self.dense)
        inner += 2 * (self.cells.matrix @ form[dense_count:, :dense_count]).T
        return np.einsum("ij,ij->j", inner, self.dense) + self.cells.compute_quadratic_form(form, first=dense_count)

    def compute_cross_products(self, others: np.ndarray) -> np.ndarray:
        """Return the sums over the data rows of each value times each row of `others`."""
        sums = np.dot(self.dense, others.T)
        return sums if self.cells is None else np.vstack([sums, self.cells.matrix.T @ others.T])

    def compute_gram_matrix(self) -> SplitGramMatrix:
        return SplitGramMatrix.from_blocks(self.dense, self.sparse)


@dataclass(frozen=True, eq=False)
class SplitGramMatrix:
    """The Gram matrix of a `SplitMatrix`, stored in blocks."""

    dense_block: np.ndarray
    cross_block: np.ndarray  # cells x dense
    sparse_block: csr_array | None

    @classmethod
    def from_blocks(cls, dense: np.ndarray, sparse: csr_array | None) -> SplitGramMatrix:
        if sparse is None:
            return cls(np.dot(dense, dense.T), np.zeros((0, len(dense))), None)
        return cls(np.dot(dense, dense.T), sparse.T @ dense.T, sparse.T @ sparse)

    def merge(self, other: SplitGramMatrix, sign: int = 1) -> SplitGramMatrix:
        sparse_block = None
        if self.sparse_block is not None and other.sparse_block is not None:
            sparse_block = self.sparse_block + sign * other.sparse_block
        return SplitGramMatrix(
            self.dense_block + sign * other.dense_block, self.cross_block + sign * other.cross_block, sparse_block
        )

    def to_dense(self) -> np.ndarray:
        """Return the blocks as one dense matrix, with the dense columns first."""
        if self.sparse_block is None:
            return self.dense_block
        return np.block([[self.dense_block, self.cross_block.T], [self.cross_block, self.sparse_block.toarray()]])
