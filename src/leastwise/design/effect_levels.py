"""Absorbed fixed effects: their levels, and their fitted values for each design column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import polars as pl

from leastwise.design.keys import ColumnKey
from leastwise.numerics.lookup import KeyIndex, hash_key_pairs
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing import dates
from leastwise.sources.parsing.label_keys import compute_label_keys

Effect = tuple[str, ...]  # the columns whose combinations are its levels


def format_effect(effect: Effect) -> str:
    return ":".join(effect)


def compute_effect_keys(effect: Effect, columns: Mapping[str, pl.Series]) -> np.ndarray:
    return reduce(hash_key_pairs, (compute_label_keys(columns[name]) for name in effect))


def argsort_labels(labels: pl.DataFrame) -> np.ndarray:
    """Return the indices that sort `labels`: in each column, numbers by value first, then text."""
    keys = [key for column in labels for key in (column.cast(pl.Float64, strict=False), column)]
    return labels.select(pl.arg_sort_by(keys, nulls_last=True)).to_series().to_numpy()


def format_level_names(labels: pl.Series, column_type: ColumnType) -> pl.Series:
    """Format `labels` for display. Date labels are stored as days since 1970."""
    return dates.format_labels(labels.cast(pl.Float64)).alias(labels.name) if column_type == "date" else labels


@dataclass(frozen=True, eq=False)
class EffectLevels:
    labels: pl.DataFrame  # the effect's columns, as integers or strings, with one row per level

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def lookup(self) -> KeyIndex:
        return KeyIndex(compute_effect_keys(tuple(self.labels.columns), self.labels.to_dict()))


@dataclass(frozen=True, eq=False)
class ColumnEffects:
    """Each column's coefficients on the fixed effects. Subtracting them gives the within transformation."""

    places: Mapping[ColumnKey, int]  # index in `tables` of each design column and the target
    tables: Sequence[np.ndarray]  # per fixed effect, shape (levels, len(places))

    def at(self, levels: Sequence[np.ndarray], row_slice: slice) -> np.ndarray:
        """Return the sum over all fixed effects for the rows in `row_slice`, with shape (columns, rows)."""
        total = self.tables[0].take(levels[0][row_slice], axis=0, mode="clip")
        for table, level_indices in zip(self.tables[1:], levels[1:], strict=True):
            total += table.take(level_indices[row_slice], axis=0, mode="clip")
        return total.T
