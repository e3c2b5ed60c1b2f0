"""Matrices as deflated little-endian float64."""

import zlib

import numpy as np

from leastwise.errors import check_consistency


def pack_floats(values: np.ndarray) -> bytes:
    """Compress `values` in row-major order."""
    return zlib.compress(values.astype("<f8").tobytes(), 1)


def unpack_floats(content: bytes, max_length: int) -> np.ndarray:
    inflater = zlib.decompressobj()
    values = np.frombuffer(inflater.decompress(content, 8 * max_length + 8), "<f8")
    check_consistency(len(values) <= max_length and np.isfinite(values).all())
    return values


def pack_symmetric(matrix: np.ndarray) -> bytes:
    """Compress only the upper triangle of `matrix`."""
    return pack_floats(matrix[_build_upper_mask(len(matrix))])


def unpack_symmetric(content: bytes, size: int) -> np.ndarray:
    length = size * (size + 1) // 2
    matrix, upper = np.empty((size, size)), _build_upper_mask(size)
    matrix[upper] = matrix.T[upper] = unpack_floats(content, length).reshape(length)
    return matrix


def _build_upper_mask(size: int) -> np.ndarray:
    return ~np.tri(size, k=-1, dtype=bool)
