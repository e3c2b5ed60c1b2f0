"""Encoding and decoding of per-group sufficient statistics. The fits are recomputed from them on load."""

import math

import numpy as np
import polars as pl

from leastwise.errors import check_consistency
from leastwise.numerics.double_double import combine_high_low, get_low_part, to_float64
from leastwise.results.group_fits import GroupFits
from leastwise.storage.effect_codec import pack_labels, unpack_labels
from leastwise.storage.matrices import pack_floats, unpack_floats
from leastwise.storage.schema import StoredGroups
from leastwise.sufficient_statistics.grouped_statistics import (
    MAX_GRAM_ELEMENTS,
    GroupedStatistics,
    GroupStatisticsLayout,
)
from leastwise.sufficient_statistics.normal_equations import NormalEquations
from leastwise.sufficient_statistics.stack import BatchedGramMatrix

_NON_FINITE_SENTINEL = np.finfo(float).max


def encode_groups(groups: GroupFits) -> StoredGroups:
    sums, gram_batch = groups.sums, groups.sums.stack
    return StoredGroups(
        count=len(groups),
        labels=[pack_labels(label_column) for label_column in sums.labels],
        rows=pack_floats(gram_batch.rows),
        extended=pack_floats(groups.is_extended),
        products=pack_floats(to_float64(gram_batch.gram)[np.triu_indices(len(gram_batch.shift))]),
        products_low=_pack_upper_triangles(get_low_part(gram_batch.gram)),
        shifts=pack_floats(gram_batch.shift),
        noise=pack_floats(gram_batch.rounding_error),
        lows=pack_floats(np.nan_to_num(sums.lows)),
        highs=pack_floats(np.nan_to_num(sums.highs)),
        sums=pack_floats(np.nan_to_num(sums.sums, nan=_NON_FINITE_SENTINEL)),
        covariances=_pack_upper_triangles(groups.meat),
    )


def decode_groups(stored: StoredGroups, equations: NormalEquations) -> GroupFits:
    contents, group_count = GroupStatisticsLayout(equations), stored.count
    size = len(contents.keys)
    check_consistency(group_count * size**2 <= MAX_GRAM_ELEMENTS)

    def unpack_array(content: bytes, *shape: int) -> np.ndarray:
        return unpack_floats(content, math.prod(shape) * group_count).reshape(*shape, group_count)

    def unpack_matrices(content: bytes, size: int) -> np.ndarray:
        (rows, columns), symmetric = np.triu_indices(size), np.empty((size, size, group_count))
        symmetric[rows, columns] = symmetric[columns, rows] = unpack_array(content, len(rows))
        return symmetric

    gram = combine_high_low(
        unpack_matrices(stored.products, size),
        None if stored.products_low is None else unpack_matrices(stored.products_low, size),
    )
    gram_batch = BatchedGramMatrix(
        gram,
        unpack_array(stored.shifts, size),
        unpack_array(stored.noise, size),
        unpack_array(stored.rows).astype(np.int64),
    )
    names = equations.design.spec.groups
    labels = {
        name: unpack_labels(packed_values, group_count)
        for name, packed_values in zip(names, stored.labels, strict=True)
    }
    lows, highs = (
        unpack_array(packed_values, len(contents.range_columns)) for packed_values in (stored.lows, stored.highs)
    )
    sums = unpack_array(stored.sums, 1 + len(contents.summed))
    group_sums = GroupedStatistics(
        pl.DataFrame(labels), gram_batch, lows, highs, np.where(np.abs(sums) == _NON_FINITE_SENTINEL, np.nan, sums)
    )
    return GroupFits(
        contents,
        group_sums.recentre(contents),  # in format 2, a group's shifts are one of its rows
        unpack_array(stored.extended) > 0,
        None if stored.covariances is None else unpack_matrices(stored.covariances, len(equations.design.keys)),
    )


def _pack_upper_triangles(matrices: np.ndarray | None) -> bytes | None:
    return None if matrices is None else pack_floats(matrices[np.triu_indices(len(matrices))])
