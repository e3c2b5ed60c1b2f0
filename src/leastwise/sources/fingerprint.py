"""Checksums that detect whether two passes read the same rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from leastwise.formatting import quote_text
from leastwise.sources.parsing.label_keys import compute_label_keys
from leastwise.sources.threads import merge

_RELATIVE_TOLERANCE = 1e-9  # passes may add in different orders
_ONE, _POSITION = "\0one", "\0position"


@dataclass(frozen=True)
class Fingerprint:
    row_count: int
    products: dict[tuple[str, str], float]  # of each column with 1, with itself, and with the first column

    @classmethod
    def from_columns(cls, columns: Mapping[str, pl.Series], row_count: int, start: int | None) -> Fingerprint:
        """If `start`, the position of the first row, is given, the fingerprint also depends on row order."""
        vectors = {name: _encode_as_floats(values) for name, values in columns.items()}
        if start is not None:
            vectors[_POSITION] = ((start + np.arange(row_count)) % 1009).astype(float)
        products: dict[tuple[str, str], float] = {(_ONE, _ONE): row_count}
        first_name = next(iter(vectors), None)
        with np.errstate(all="ignore"):
            for name, values in vectors.items():
                if not math.isfinite(total := values.sum()):
                    vectors[name] = values = np.where(np.isfinite(values), values, -0.5)
                    total = values.sum()
                products[name, _ONE] = total
                products[name, name] = values @ values
                if first_name is not None:
                    products[name, first_name] = values @ vectors[first_name]
        return cls(row_count, products)

    def merge(self, other: Fingerprint) -> Fingerprint:
        return Fingerprint(self.row_count + other.row_count, merge(self.products, other.products))

    def describe_change(self, earlier: Fingerprint) -> str | None:
        """Describe a difference from `earlier` in the row count or a shared column; None if there is none."""
        if self.row_count != earlier.row_count:
            return f"it had {earlier.row_count:,} rows, and then {self.row_count:,}"
        for (name, other), product in self.products.items():
            norm_product = math.sqrt(self.products[name, name]) * math.sqrt(self.products[other, other])
            if abs(product - earlier.products.get((name, other), product)) > _RELATIVE_TOLERANCE * norm_product:
                if name == _POSITION:
                    return "its rows came in another order"
                return f"column {quote_text(name.rpartition(':')[0])} had other values"
        return None


def _encode_as_floats(values: pl.Series) -> np.ndarray:
    if isinstance(values.dtype, pl.Float64):
        return values.to_numpy()
    hashes = (compute_label_keys(values) & 0xFFFFF).astype(float)
    if values.has_nulls():
        hashes[values.is_null().to_numpy()] = -1.0
    return hashes
