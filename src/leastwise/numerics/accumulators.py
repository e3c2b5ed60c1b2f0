"""Sums over many keys, merged in amortised linear time.

Merging each batch into a running total would cost the size of the total every time. Instead, partial aggregates are
buffered, and compacted only when their size exceeds twice that of the first plus `_MIN_BUFFER_ELEMENTS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csc_array, csr_array

    type Sparse = coo_array | csr_array

_MIN_BUFFER_ELEMENTS = 4_000_000
_KEY_SAMPLE_SIZE = 256  # keys sampled to detect duplicates


@dataclass(frozen=True, eq=False)
class BufferedAccumulator[Partial]:
    partials: Sequence[Partial]
    get_size: Callable[[Partial], int]
    merge_partials: Callable[[Sequence[Partial]], Partial]

    def merge(self, other: BufferedAccumulator[Partial]) -> BufferedAccumulator[Partial]:
        first, *buffered = partials = [*self.partials, *other.partials]
        if sum(map(self.get_size, buffered)) > 2 * self.get_size(first) + _MIN_BUFFER_ELEMENTS:
            partials = [self.merge_partials(partials)]
        return replace(self, partials=partials)

    def compute_total(self) -> Partial:
        return self.merge_partials(self.partials)


class KeyedSums(NamedTuple):
    """A row of values for each key."""

    keys: np.ndarray
    dense: np.ndarray
    sparse: csr_array | None = None

    def to_accumulator(self) -> BufferedAccumulator[KeyedSums]:
        """Start an accumulator. Aggregate first only if duplicate keys are likely."""
        key_sample = self.keys[:_KEY_SAMPLE_SIZE]
        has_duplicates = (
            len(np.unique(key_sample)) < len(key_sample) or _compute_key_range(self.keys) < len(self.keys) / 2
        )
        return BufferedAccumulator([self.sum_by_key() if has_duplicates else self], _count_elements, _merge_keyed_sums)

    def sum_by_key(self) -> KeyedSums:
        """Return the sums for the unique keys, sorted by key."""
        keys, group_indices = encode_keys(self.keys)
        indicator_matrix = build_indicator_matrix(group_indices.astype(np.int32), len(keys), self.dense.dtype)
        return KeyedSums(
            keys, indicator_matrix @ self.dense, None if self.sparse is None else indicator_matrix.tocsr() @ self.sparse
        )


def encode_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique keys and each key's index among them. Keys in a narrow range need no sort."""
    key_range = _compute_key_range(keys)
    if not 0 < key_range < 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    minimum = keys.min()
    group_indices, is_present = keys - minimum, np.zeros(key_range, bool)
    is_present[group_indices] = True
    return minimum + np.flatnonzero(is_present), group_indices if is_present.all() else (is_present.cumsum() - 1).take(
        group_indices
    )


def build_indicator_matrix(group_indices: np.ndarray, group_count: int, dtype: np.dtype) -> csc_array:
    """Return the sparse matrix that sums the rows that have equal `group_indices`."""
    from scipy.sparse import csc_array

    indptr = np.arange(len(group_indices) + 1, dtype=group_indices.dtype)
    return csc_array(
        (np.ones(len(group_indices), dtype), group_indices, indptr), shape=(group_count, len(group_indices))
    )


def _count_elements(sums: KeyedSums) -> int:
    return len(sums.keys) + sums.dense.size + (0 if sums.sparse is None else sums.sparse.nnz)


def _merge_keyed_sums(partials: Sequence[KeyedSums]) -> KeyedSums:
    from scipy.sparse import vstack

    keys, dense = np.concatenate([sums.keys for sums in partials]), np.concatenate([sums.dense for sums in partials])
    sparse = [sums.sparse for sums in partials if sums.sparse is not None]
    concatenated = KeyedSums(keys, dense, vstack(sparse, format="csr") if sparse else None)
    return concatenated if np.all(keys[1:] > keys[:-1]) else concatenated.sum_by_key()


def _compute_key_range(keys: np.ndarray) -> int:
    return int(keys.max()) - int(keys.min()) + 1 if len(keys) else 0


def create_unique_accumulator(values: np.ndarray) -> BufferedAccumulator[np.ndarray]:
    """Start an accumulator of unique values. Integers in a narrow range, such as periods, need no sort."""
    minimum, maximum = (values.min(), values.max()) if len(values) and values.dtype == float else (0, np.inf)
    if maximum - minimum < len(values) / 2 and max(-minimum, maximum) < 2**31:
        integers = values.astype(np.int32)
        if np.array_equal(integers, values):
            integers -= int(minimum)
            is_present = np.zeros(int(maximum - minimum) + 1, bool)
            is_present[integers] = True
            return BufferedAccumulator([minimum + np.flatnonzero(is_present)], len, _merge_unique_values)
    return BufferedAccumulator([_merge_unique_values([values])], len, _merge_unique_values)


def _merge_unique_values(partials: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(partials))


def create_sparse_accumulator(matrix: Sparse) -> BufferedAccumulator[Sparse]:
    """Start an accumulator of sparse matrices. Duplicate entries are summed on compaction."""
    return BufferedAccumulator([matrix], _estimate_sparse_size, _sum_sparse_matrices)


def _estimate_sparse_size(matrix: Sparse) -> int:
    """Count compacted (CSR) entries at 1/4 to compact sooner: compaction needs several times their memory."""
    return int(matrix.nnz) // (4 if matrix.format == "csr" else 1)


def _sum_sparse_matrices(matrices: Sequence[Sparse]) -> csr_array:
    from scipy.sparse import csr_array

    entries = [(coo.data, coo.row, coo.col) for coo in (matrix.tocoo(copy=False) for matrix in matrices)]
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return csr_array((values, (rows, columns)), shape=matrices[0].shape)
