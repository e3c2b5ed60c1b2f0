"""The pass that finds the levels of each effect, and drops the singletons.

A singleton is the only row of some level, whose effect then fits it exactly. Dropping it may leave another level with
one row. To iterate without rereading the rows, each level stores the sum of its rows' keys in every other effect: once
it has one row left, those sums are that row's keys. Integer overflow in the sums does not affect the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.effect_levels import Effect, EffectLevels, argsort_labels, compute_effect_keys
from leastwise.design.model_spec import ModelSpec
from leastwise.design.selection import select_usable_rows
from leastwise.numerics.accumulators import BufferedAccumulator, KeyedSums
from leastwise.numerics.lookup import KeyIndex
from leastwise.sources.batch import Batch, RescanHint
from leastwise.sources.dataset import Dataset
from leastwise.sources.parsing.label_keys import to_labels

_COUNT_INDEX = -1  # the column of a level's row count, after its key sum for each effect


class _LevelAggregates(NamedTuple):
    sums: BufferedAccumulator[KeyedSums]
    labels: BufferedAccumulator[pl.DataFrame] | None  # with their keys; None for a single integer column


def discover_effect_levels(spec: ModelSpec, dataset: Dataset) -> ModelSpec:
    if not spec.effects:
        return spec
    spec = replace(spec, levels=())
    aggregates = dataset.map_reduce(
        replace(spec.build_request(), rescan_hint=RescanHint.SURELY), partial(_aggregate_levels, spec)
    )
    sums = [aggregate.sums.compute_total() for aggregate in aggregates]
    _drop_singletons(sums)
    levels = [
        _build_effect_levels(effect, level_sums.keys[level_sums.dense[:, _COUNT_INDEX] > 0], aggregate.labels)
        for effect, level_sums, aggregate in zip(spec.effects, sums, aggregates, strict=True)
    ]
    return replace(spec, levels=tuple(levels))


def _aggregate_levels(spec: ModelSpec, batch: Batch) -> tuple[_LevelAggregates, ...]:
    rows = select_usable_rows(spec, batch).rows
    columns = {name: batch.columns[name] for name in spec.effect_columns}
    columns = {
        name: to_labels(column if rows.row_indices is None else column.gather(rows.row_indices))
        for name, column in columns.items()
    }
    keys = [compute_effect_keys(effect, columns) for effect in spec.effects]
    values = np.column_stack([*keys, np.ones(rows.row_count, np.int64)])
    if rows.frequency_weights is not None:
        values *= rows.frequency_weights.astype(np.int64)[:, None]

    aggregates = []
    for effect, level_keys in zip(spec.effects, keys, strict=True):
        labels = None
        if len(effect) > 1 or columns[effect[0]].dtype == pl.String:
            table = pl.DataFrame({"key": level_keys} | {f"label {i}": columns[name] for i, name in enumerate(effect)})
            labels = BufferedAccumulator([_concat_unique([table])], _count_values, _concat_unique)
        aggregates.append(_LevelAggregates(KeyedSums(level_keys, values).to_accumulator(), labels))
    return tuple(aggregates)


def _count_values(table: pl.DataFrame) -> int:
    return table.height * table.width


def _concat_unique(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables, how="vertical_relaxed").unique("key")


def _drop_singletons(effects: Sequence[KeyedSums]) -> None:
    """Subtract each singleton from the sums of all its levels, until none remain."""
    pending = [np.flatnonzero(sums.dense[:, _COUNT_INDEX] == 1) for sums in effects]
    lookups = [KeyIndex(sums.keys) for sums in effects] if any(map(len, pending)) else []
    while any(map(len, pending)):
        for effect_index, sums in enumerate(effects):
            candidates = np.unique(pending[effect_index])
            pending[effect_index] = np.zeros(0, int)
            rows = sums.dense[candidates[sums.dense[candidates, _COUNT_INDEX] == 1]]
            if not len(rows):
                continue
            for other_index, other_sums in enumerate(effects):
                levels = lookups[other_index].find_indices(rows[:, other_index].copy())
                np.subtract.at(other_sums.dense, levels, rows)
                pending[other_index] = np.append(
                    pending[other_index], levels[other_sums.dense[levels, _COUNT_INDEX] == 1]
                )


def _build_effect_levels(
    effect: Effect, keys: np.ndarray, labels: BufferedAccumulator[pl.DataFrame] | None
) -> EffectLevels:
    if labels is None:
        return EffectLevels(pl.DataFrame({effect[0]: keys}))
    table = pl.DataFrame({"key": keys}).join(labels.compute_total(), on="key", how="left")
    if len(effect) == 1:  # some batches may have contained only integers
        table = table.with_columns(pl.col("label 0").fill_null(pl.col("key").cast(pl.String)))
    table = table.drop("key")
    table.columns = list(effect)
    return EffectLevels(table[argsort_labels(table)])
