"""Selects the rows that a fit can use, and counts the dropped rows by reason."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from leastwise.design.components import evaluate_components
from leastwise.design.effect_levels import ColumnEffects
from leastwise.design.keys import TARGET, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.errors import DataError
from leastwise.formatting import quote_text
from leastwise.numerics.devices import get_array_namespace, to_host
from leastwise.numerics.lookup import ABSENT
from leastwise.sources.batch import Arrays, Batch
from leastwise.sources.dataset import Dataset, T
from leastwise.sources.threads import merge

MAX_FREQUENCY = 1e12
RowLabeller = Callable[[DesignBatch], np.ndarray]  # a Boolean or small integer per row, such as its fold index


@dataclass(frozen=True)
class RowCounts:
    """Counts of the rows read, dropped and imputed."""

    read: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # dropped for a missing value, by column
    imputed: dict[str, int] = field(default_factory=dict)
    zero_weights: int = 0
    singletons: int = 0

    def merge(self, other: RowCounts) -> RowCounts:
        return RowCounts(
            read=self.read + other.read,
            left_out=merge(self.left_out, other.left_out),
            imputed=merge(self.imputed, other.imputed),
            zero_weights=self.zero_weights + other.zero_weights,
            singletons=self.singletons + other.singletons,
        )


class RowSelection(NamedTuple):
    rows: DesignBatch
    row_counts: RowCounts


@dataclass(frozen=True)
class TrainingDataset:
    """The training rows of a fit, for repeated passes."""

    dataset: Dataset
    spec: ModelSpec
    row_filter: RowLabeller | None = None  # row filter, if some usable rows are held out
    effects: ColumnEffects | None = None

    def map_reduce(
        self, map_batch: Callable[[DesignBatch], T], extended: bool, fills: Mapping[NumericComponent, float]
    ) -> T:
        spec, row_filter, effects = self.spec, self.row_filter, self.effects  # avoids pickling the dataset for workers

        def process_batch(batch: Batch) -> T:
            rows = replace(build_training_rows(spec, batch, extended, fills).rows, effects=effects)
            return map_batch(rows if row_filter is None else rows.take(np.flatnonzero(row_filter(rows))))

        return self.dataset.map_reduce(spec.build_request(), process_batch)


def build_training_rows(
    spec: ModelSpec,
    batch: Batch,
    extended: bool,
    fills: Mapping[NumericComponent, float] | None = None,
    assume_finite: bool = False,
) -> RowSelection:
    """Return the usable rows of `batch`, with their numeric components and target evaluated."""
    if batch.arrays is not None:
        return _select_array_rows(batch, batch.arrays)
    rows, row_counts = select_usable_rows(spec, batch, assume_finite)
    components = {**spec.parts, TARGET: spec.response}
    return RowSelection(
        evaluate_components(rows, spec, components, extended=extended, gaps=row_counts.imputed, fills=fills), row_counts
    )


def select_usable_rows(spec: ModelSpec, batch: Batch, assume_finite: bool = False) -> RowSelection:
    """Drop rows with zero weight, a missing value that is not imputed, or an unknown fixed-effect level.

    `assume_finite` saves a pass over memory: bare predictors without nulls are not scanned for NaN and infinity,
    so the caller must detect those in its results and call again with False.
    """
    rows = DesignBatch.from_batch(spec, batch)
    nonfinite = rows.find_nonfinite(spec.lags if assume_finite and _is_presumed_complete(spec, rows) else batch.columns)
    keep = np.ones(rows.row_count, bool) if rows.weights is None else rows.weights != 0
    is_zero_weight = ~keep

    unimputed_masks = {
        name: missing_mask
        for name, missing_mask in nonfinite.missing.items()
        if not spec.is_imputed(name) or name in spec.required
    }
    if spec.timeline and batch.timing:
        unimputed_masks |= spec.timeline.gaps(batch)
    drop_masks = {name: missing_mask & keep for name, missing_mask in unimputed_masks.items()}
    for name, missing_mask in drop_masks.items():
        if spec.missing == "error" and name not in spec.lags and missing_mask.any():  # first rows have no lags
            raise DataError(
                f"Column {quote_text(name)} has no value at {batch.location.describe(int(missing_mask.argmax()))}. "
                'Fill it in, or choose "drop" or "impute" for the option missing.'
            )
        keep &= ~missing_mask

    if spec.frequencies:
        counts = rows.inputs[spec.frequencies]
        is_invalid = (counts < 0) | (counts > MAX_FREQUENCY) | (np.floor(counts) < counts)
        reason = (
            f"a frequency is a whole number from 0 to {MAX_FREQUENCY:.0e}. For other weights, use the option weights"
        )
        _reject_invalid_values(rows, spec.frequencies, is_invalid, reason)
    if spec.weights:
        negative = (rows.inputs[spec.weights] < 0) & keep
        _reject_invalid_values(rows, spec.weights, negative, "a weight cannot be negative. Correct it, or make it 0")
    for name, infinite in nonfinite.infinite.items():
        _reject_invalid_values(
            rows, name, infinite & keep, "infinity cannot be fitted. Correct it, or blank it to leave the row out"
        )

    is_singleton = np.zeros(rows.row_count, bool)
    for level_indices in rows.levels:
        is_singleton |= (level_indices == ABSENT) & keep
        keep &= ~is_singleton
    imputed = {name: missing_mask & keep for name, missing_mask in nonfinite.missing.items()}

    frequency_weights = None if rows.frequency_weights is None else np.nan_to_num(rows.frequency_weights, nan=1.0)
    row_counts = RowCounts(
        read=batch.row_count if frequency_weights is None else int(frequency_weights.sum()),
        left_out=_count_rows_by_column(drop_masks, frequency_weights),
        imputed=_count_rows_by_column(imputed, frequency_weights),
        zero_weights=_count_rows(is_zero_weight, frequency_weights),
        singletons=_count_rows(is_singleton, frequency_weights),
    )
    dropped_count = rows.row_count - np.count_nonzero(keep)
    if dropped_count:  # a Boolean mask is faster than integer indices if under 2% of the rows are dropped
        rows = rows.take(keep if 50 * dropped_count < rows.row_count else np.flatnonzero(keep))
    return RowSelection(rows, row_counts)


def _is_presumed_complete(spec: ModelSpec, rows: DesignBatch) -> bool:
    columns = rows.batch.columns
    columns_to_check = [
        name for name, values in columns.items() if values.has_nulls() or name not in spec.bare_predictors
    ]
    nonfinite = rows.find_nonfinite(columns_to_check)
    return not nonfinite.missing and not nonfinite.infinite and (rows.weights is None or bool((rows.weights > 0).all()))


def _select_array_rows(batch: Batch, arrays: Arrays) -> RowSelection:
    rows = DesignBatch(
        batch, batch.row_count, parts={TARGET: arrays.target}, weights=arrays.weights, matrix=arrays.features
    )
    if arrays.weights is not None:
        xp = get_array_namespace(arrays.weights)
        if not bool(xp.all(arrays.weights > 0)):
            (positive,) = xp.nonzero(arrays.weights > 0)
            rows = rows.take(to_host(positive))
    return RowSelection(rows, RowCounts(batch.row_count, zero_weights=batch.row_count - rows.row_count))


def _reject_invalid_values(rows: DesignBatch, name: str, is_invalid: np.ndarray, reason: str) -> None:
    if is_invalid.any():
        row_index = int(is_invalid.argmax())
        location = rows.batch.location.describe(row_index)
        raise DataError(f"Column {quote_text(name)} has {rows.inputs[name][row_index]:g} at {location}, but {reason}.")


def _count_rows(mask: np.ndarray, frequency_weights: np.ndarray | None) -> int:
    return int(np.count_nonzero(mask) if frequency_weights is None else frequency_weights[mask].sum())


def _count_rows_by_column(masks: Mapping[str, np.ndarray], frequency_weights: np.ndarray | None) -> dict[str, int]:
    return {name: _count_rows(mask, frequency_weights) for name, mask in masks.items() if mask.any()}
