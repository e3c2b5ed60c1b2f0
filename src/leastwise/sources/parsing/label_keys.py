"""Integer keys for labels, so that millions of groups need no list of levels in each batch.

An integer label is its own key, whatever its dtype. Any other has a 64-bit hash: among a million
labels, two collide once in 40 million fits.
"""

import numpy as np
import polars as pl

from leastwise.sources.parsing import numbers


def to_labels(values: pl.Series) -> pl.Series:
    """Return converted `values` as integers if possible, else as strings."""
    if isinstance(values.dtype, pl.Float64):
        integers = to_exact_integers(values)
        return numbers.format_labels(values) if integers is None else integers
    return values.cast(pl.String) if isinstance(values.dtype, pl.Enum) else values


def to_exact_integers(values: pl.Series) -> pl.Series | None:
    """Cast `values` to Int64; None if any is not exactly an integer."""
    values = values.fill_nan(None)
    integers = values.cast(pl.Int64, strict=False)
    return integers if integers.cast(values.dtype).equals(values) and not (values.abs() >= 1e15).any() else None


def compute_label_keys(values: pl.Series) -> np.ndarray:
    """Return an int64 key for each label. A missing value gets an arbitrary key."""
    if isinstance(values.dtype, pl.Enum):
        category_keys = np.append(compute_label_keys(values.dtype.categories), 0)
        return category_keys[values.to_physical().fill_null(0).to_numpy()]
    labels = to_labels(values)
    if isinstance(labels.dtype, pl.String):
        integers = labels.cast(pl.Int64, strict=False)
        hashes = labels.hash().reinterpret(signed=True)
        if integers.count():  # 7 is the key 7, but 007 is another label
            hashes = integers.zip_with((integers.cast(pl.String) == labels).fill_null(False), hashes)
        labels = hashes
    return (labels.fill_null(0) if labels.has_nulls() else labels).to_numpy()
