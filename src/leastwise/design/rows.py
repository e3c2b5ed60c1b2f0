"""The rows of a batch, as numeric arrays and category codes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.effect_levels import ColumnEffects, compute_effect_keys
from leastwise.design.keys import OFFSET, TARGET, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.formula.categories import POOLED_LEVEL, format_bin_labels, get_breaks
from leastwise.formula.evaluate import Evaluator
from leastwise.formula.tree import Expr
from leastwise.numerics.devices import take_rows
from leastwise.numerics.double_double import Array, Numbers, to_float64, to_precision
from leastwise.sources.batch import Batch
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing import dates, numbers
from leastwise.sources.parsing.label_keys import compute_label_keys
from leastwise.sources.parsing.text import map_to_enum

MISSING_LEVEL = "(missing)"


@dataclass(frozen=True, eq=False)
class CodedCategory:
    """A categorical column of one batch, as levels and codes. Missing values have the code len(levels)."""

    levels: pl.Series
    codes: np.ndarray

    @classmethod
    def from_values(cls, values: pl.Series, column_type: ColumnType, lower: bool = False) -> CodedCategory:
        if column_type in ("number", "date"):
            distinct = values.unique().drop_nulls().drop_nans()
            labels = numbers.format_labels(distinct) if column_type == "number" else dates.format_labels(distinct)
            values = map_to_enum(values, distinct, labels)
        if lower:
            distinct = values.unique().drop_nulls()
            values = map_to_enum(values, distinct, distinct.cast(pl.String).str.to_lowercase())
        levels: pl.Series = values.dtype.categories  # type: ignore[attr-defined]
        codes = values.to_physical()
        if codes.has_nulls():
            codes = codes.cast(pl.Int64).fill_null(len(levels))
        return cls(levels, codes.to_numpy())

    @classmethod
    def from_factor(cls, factor: Expr, values: pl.Series, spec: ModelSpec) -> CodedCategory:
        (name,) = factor.columns
        if factor.op == "cut":
            breaks = get_breaks(factor)
            numbers = to_float64(Evaluator({name: values.to_numpy()}, spec.transform_state).evaluate(factor.args[0]))
            codes = np.where(np.isnan(numbers), len(breaks) + 1, np.searchsorted(breaks, numbers))
            return cls(pl.Series(format_bin_labels(breaks)), codes)
        coded = cls.from_values(values, spec.column_types[name], factor.ignores_case)
        return coded.pool_levels(spec.pools[factor.text]) if factor.text in spec.pools else coded

    def pool_levels(self, kept_levels: Sequence[str]) -> CodedCategory:
        levels = list(dict.fromkeys([*kept_levels, POOLED_LEVEL]))
        codes = self.levels.replace_strict(levels, range(len(levels)), default=levels.index(POOLED_LEVEL))
        return CodedCategory(pl.Series(levels), np.append(codes.to_numpy().astype(int), len(levels))[self.codes])

    @property
    def names(self) -> list[str]:
        return [*self.levels.to_list(), MISSING_LEVEL]

    def __getitem__(self, index: np.ndarray | slice) -> CodedCategory:
        return CodedCategory(self.levels, self.codes[index])


class NonFiniteMasks(NamedTuple):
    """Boolean masks of missing and of infinite rows, by column name. Columns with none are omitted."""

    missing: dict[str, np.ndarray]
    infinite: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class DesignBatch:
    batch: Batch
    row_count: int
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # the numeric columns by name, NaN where missing
    parts: Mapping[NumericComponent, Numbers] = field(
        default_factory=dict
    )  # a missing indicator is absent if no value is missing
    categories: Mapping[str, CodedCategory] = field(default_factory=dict)  # keyed by Expr.text
    clusters: Sequence[np.ndarray] = ()  # cluster keys, per cluster column
    levels: Sequence[np.ndarray] = ()  # each row's level index, per fixed effect with known levels
    weights: Array | None = None  # precision weight times frequency weight
    frequency_weights: np.ndarray | None = None
    effects: ColumnEffects | None = None  # set if fixed effects are subtracted from the columns
    matrix: Array | None = None  # for array input: every component except the target
    row_indices: np.ndarray | None = None  # row indices in `batch`; None for all rows

    @classmethod
    def from_batch(cls, spec: ModelSpec, batch: Batch) -> DesignBatch:
        """Return every row of `batch`, with no numeric components evaluated yet."""
        column_types, columns = spec.column_types, batch.columns
        inputs = {
            name: values.to_numpy() for name, values in columns.items() if column_types[name] in ("number", "date")
        }
        categories = _encode_categories(spec, batch)
        clusters = [compute_label_keys(columns[name]) for name in spec.clusters if name in columns]
        effects = zip(spec.effects, spec.levels, strict=False)
        levels = [
            effect_levels.lookup.find_indices(compute_effect_keys(effect, columns)) for effect, effect_levels in effects
        ]
        weights, frequency_weights = (inputs.get(name or "") for name in (spec.weights, spec.frequencies))
        if frequency_weights is not None:
            with np.errstate(invalid="ignore"):
                weights = frequency_weights if weights is None else weights * frequency_weights
        return cls(batch, batch.row_count, inputs, {}, categories, clusters, levels, weights, frequency_weights)

    @property
    def total(self) -> int:
        """The row count, weighted by frequency."""
        return self.row_count if self.frequency_weights is None else int(self.frequency_weights.sum())

    @property
    def counts(self) -> np.ndarray:
        """The frequency weight of each row."""
        return np.ones(self.row_count) if self.frequency_weights is None else self.frequency_weights

    def get_frequencies(self, row_slice: slice) -> np.ndarray:
        return (
            np.ones(row_slice.stop - row_slice.start)
            if self.frequency_weights is None
            else self.frequency_weights[row_slice]
        )

    def recode_categories(self, spec: ModelSpec) -> DesignBatch:
        """Return the rows encoded with the categories of `spec`, which may pool different levels."""
        coded = _encode_categories(spec, self.batch)
        return replace(self, categories={text: category[self.index] for text, category in coded.items()})

    def compute_net_target(self, extended: bool, row_slice: slice = slice(None)) -> Numbers:
        """Return the target (0 if absent) minus any offset()."""
        target = (
            self.parts[TARGET][row_slice] if TARGET in self.parts else np.zeros(len(range(self.row_count)[row_slice]))
        )
        target = to_precision(target, extended)
        return target - to_precision(self.parts[OFFSET][row_slice], extended) if OFFSET in self.parts else target

    def get_precision_weights(self, row_slice: slice = slice(None)) -> np.ndarray:
        """Return the precision weights (`weights` divided by frequency) of the rows in `row_slice`."""
        if self.weights is None:
            return np.ones(len(range(self.row_count)[row_slice]))
        return (
            self.weights[row_slice]
            if self.frequency_weights is None
            else self.weights[row_slice] / self.frequency_weights[row_slice]
        )

    @property
    def index(self) -> np.ndarray:
        return np.arange(self.row_count) if self.row_indices is None else self.row_indices

    @property
    def positions(self) -> np.ndarray:
        return self.batch.location.start + self.index

    def get_positions(self, row_slice: slice) -> np.ndarray:
        index = np.arange(row_slice.start, row_slice.stop) if self.row_indices is None else self.row_indices[row_slice]
        return self.batch.location.start + index

    def find_nonfinite(self, names: Iterable[str]) -> NonFiniteMasks:
        missing, infinite = {}, {}
        for name in names:
            values = self.inputs.get(name)
            column = self.batch.columns[name]
            if values is None and column.has_nulls():
                missing[name] = column.is_null().to_numpy()[self.index]
            elif values is not None and not np.isfinite(values).all():
                missing[name] = np.isnan(values)
                infinite[name] = np.isinf(values)
        return NonFiniteMasks(_drop_empty_masks(missing), _drop_empty_masks(infinite))

    def take(self, index: np.ndarray | slice) -> DesignBatch:
        inputs = {name: values[index] for name, values in self.inputs.items()}
        # A bare column is both an input and a component, and is copied only once.
        copies = {id(self.inputs[name]): values for name, values in inputs.items()}
        components = {
            component: copies[id(values)] if id(values) in copies else take_rows(values, index)
            for component, values in self.parts.items()
        }
        row_indices = self.index[index]
        return DesignBatch(
            batch=self.batch,
            row_count=len(row_indices),
            inputs=inputs,
            parts=components,
            categories={text: coded[index] for text, coded in self.categories.items()},
            clusters=[keys[index] for keys in self.clusters],
            levels=[level_indices[index] for level_indices in self.levels],
            frequency_weights=None if self.frequency_weights is None else self.frequency_weights[index],
            effects=self.effects,
            weights=None if self.weights is None else take_rows(self.weights, index),
            matrix=None if self.matrix is None else take_rows(self.matrix, index),
            row_indices=row_indices,
        )

    def iterate_groups(self, labels: np.ndarray) -> Iterator[tuple[int, DesignBatch]]:
        """Yield (label, rows) for each value in `labels`. One sort is much faster than one mask per group."""
        ordered = self.take(labels.astype(np.uint16).argsort(kind="stable"))
        ends = np.bincount(labels).cumsum().tolist()
        for label, (start, stop) in enumerate(pairwise([0, *ends])):
            if start < stop:
                yield label, ordered.take(slice(start, stop))


def _encode_categories(spec: ModelSpec, batch: Batch) -> dict[str, CodedCategory]:
    return {
        text: CodedCategory.from_factor(factor, batch.columns[factor.columns[0]], spec)
        for text, factor in spec.categories.items()
    }


def _drop_empty_masks(masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: mask for name, mask in masks.items() if mask.any()}
