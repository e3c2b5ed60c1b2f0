"""Sums of products at the speed of BLAS: rounded for arrays, and to about 32 digits for `DoubleDouble`s.

The extended forms cut each row into slices of so few bits that BLAS multiplies and adds them without rounding. The few
exact results are then added in double-double. This is the scheme of Ozaki, Ogita, Oishi and Rump (2012), "Error-free
transformations of matrix multiplication". Its accuracy is relative to the largest entry of each row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leastwise.numerics.devices import get_array_namespace, matmul_to_host
from leastwise.numerics.double_double import Array, DoubleDouble, Numbers, compute_two_sum, to_double_double

_MAX_BLAS_GROUPS, _MIN_BLAS_ROWS = 40, 16  # with these, and 3 rows per group, BLAS is faster than bincount
_FLOAT_BITS = 52
_MAX_SUM_BITS = 36  # three such slices hold all the digits of a double-double


class _Slices(NamedTuple):
    """Each slice is smaller than the previous by the same number of bits. Only `rest` is inexact in products."""

    first: Array
    second: Array
    third: Array
    rest: Array


def compute_gram(rows: Numbers) -> Numbers:
    """Return rows @ rows.T, on the host."""
    if not isinstance(rows, DoubleDouble):
        return matmul_to_host(rows, rows)
    first, second, third, rest = _split_into_slices(rows, _count_product_bits(rows))
    tail = third + rest
    middle = matmul_to_host(first, second)
    low = matmul_to_host(first, third)
    lowest = matmul_to_host(first, rest) + matmul_to_host(second + 0.5 * tail, tail)
    low = low + low.T + matmul_to_host(second, second)
    return _sum_slices(matmul_to_host(first, first), middle + middle.T, low, lowest + lowest.T)


def matmul_transposed(a: Numbers, b: Numbers) -> Numbers:
    """Return a @ b.T."""
    if not isinstance(a, DoubleDouble) and not isinstance(b, DoubleDouble):
        return a @ b.T
    bits = _count_product_bits(a)
    a1, a2, a3, a4 = _split_into_slices(to_double_double(a), bits)
    b1, b2, b3, b4 = _split_into_slices(to_double_double(b), bits)
    tail = b3 + b4
    middle = a1 @ b2.T + a2 @ b1.T
    low = a1 @ b3.T + a2 @ b2.T + a3 @ b1.T
    lowest = a1 @ b4.T + a2 @ tail.T + (a3 + a4) @ (b2 + tail).T + a4 @ b1.T
    return _sum_slices(a1 @ b1.T, middle, low, lowest)


def compute_extended_dot(a: Numbers, b: Numbers) -> Numbers:
    """Return the sums of a * b along the last axis, in double-double, for entries of any magnitude."""
    return _apply_sum(to_double_double(a) * b, lambda terms: terms.sum(axis=-1))


def sum_by_group(rows: Numbers, codes: np.ndarray, group_count: int) -> Numbers:
    """Sum the entries of each row by `codes`. The result has shape (len(rows), group_count)."""
    if group_count <= min(rows.shape[0] / 3, _MAX_BLAS_GROUPS) and rows.shape[0] >= _MIN_BLAS_ROWS:
        return sum_by_membership(rows, codes == np.arange(group_count)[:, None])
    return _apply_sum(rows, lambda terms: np.array([np.bincount(codes, row, group_count) for row in terms]))


def sum_by_membership(rows: Numbers, membership_mask: np.ndarray) -> Numbers:
    """Like `sum_by_group`, for groups that may overlap: `membership_mask` has one row for each group."""
    ones = membership_mask.astype(float).T
    return _apply_sum(rows, lambda terms: terms @ ones)


def _apply_sum(rows: Numbers, sum_function: Callable[[Array], Array]) -> Numbers:
    """Apply `sum_function`, which must only add entries within rows. It is exact on each slice."""
    if not isinstance(rows, DoubleDouble):
        return sum_function(rows)
    bits = min(_FLOAT_BITS - 1 - _count_carry_bits(rows), _MAX_SUM_BITS)
    return _sum_slices(*map(sum_function, _split_into_slices(rows, bits)))


def _count_carry_bits(rows: Numbers) -> int:
    return math.ceil(math.log2(max(rows.shape[-1], 1)))


def _count_product_bits(rows: Numbers) -> int:
    # Of the 53 bits of a float one is spare, so that the products of equal size can be added exactly too.
    return (_FLOAT_BITS - _count_carry_bits(rows)) // 2


def _split_into_slices(rows: DoubleDouble, bits: int) -> _Slices:
    xp = get_array_namespace(rows.high)
    largest = xp.max(xp.abs(rows.high), axis=-1, keepdims=True) + 1e-250
    splitter = 1.5 * 2.0 ** (xp.ceil(xp.log2(largest)) + (_FLOAT_BITS - bits))
    first = _extract_high_bits(rows.high, splitter)
    rest = rows.high - first
    second = _extract_high_bits(rest, splitter * 2.0**-bits)
    rest -= second
    third = _extract_high_bits(rest + rows.low, splitter * 4.0**-bits)
    rest -= third
    rest += rows.low
    return _Slices(first, second, third, rest)


def _extract_high_bits(values: Array, splitter: Array) -> Array:
    # Adding and removing a huge number rounds away the low bits.
    head = values + splitter
    head -= splitter
    return head


def _sum_slices(first: Array, second: Array, third: Array, rest: Array) -> DoubleDouble:
    return compute_two_sum(first, second) + DoubleDouble(third, rest)
