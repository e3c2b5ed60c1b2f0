"""Deterministic bottom-k sampling by row index, so that batches can be sampled independently."""

import numpy as np

from leastwise.numerics.lookup import GOLDEN_RATIO_MULTIPLIER


def compute_sampling_keys(row_indices: np.ndarray) -> np.ndarray:
    """Hash each row index in `row_indices` to a deterministic key in [0, 1), for bottom-k sampling."""
    return (row_indices.astype(np.uint64) * GOLDEN_RATIO_MULTIPLIER >> np.uint64(11)).view(np.int64) * 2.0**-53


def select_bottom_k(row_indices: np.ndarray, sample_size: int) -> np.ndarray:
    """Return the indices into `row_indices` of the `sample_size` smallest keys, sorted by row index."""
    selected = np.arange(len(row_indices))
    if len(row_indices) > sample_size:
        selected = np.argpartition(compute_sampling_keys(row_indices), sample_size)[:sample_size]
    return selected[row_indices[selected].argsort(kind="stable")]
