"""Predicting rows on the model's scale, with a reason for each row that gets no prediction."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.components import evaluate_components
from leastwise.design.effect_levels import format_effect
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.fitting.contributions import Contributions
from leastwise.formatting import format_count, format_list, quote_text
from leastwise.formula.categories import POOLED_LEVEL
from leastwise.formula.evaluate import FITTED, Evaluator, invert_response
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.lookup import ABSENT
from leastwise.results.effect_estimates import NULL_VECTOR_TOLERANCE, FixedEffects
from leastwise.results.group_fits import GroupFits
from leastwise.results.inference import RowVariances
from leastwise.results.predictor import Predictor

_CHUNK_ELEMENTS = 1 << 19


class RowNote(NamedTuple):
    mask: np.ndarray  # Boolean, over the rows
    text: str | pl.Series  # one text for all rows, or one for each row


@dataclass(frozen=True, eq=False)
class BatchPredictions:
    values: np.ndarray  # on the model's scale; NaN where there is no prediction
    variances: np.ndarray
    contributions: np.ndarray
    notes: list[RowNote]
    unseen_counts: dict[str, int]  # for each categorical column, the number of rows with an unseen level
    group_indices: np.ndarray | None = None  # for a grouped fit


class _RejectedRows:
    """A mask of the rows that get no prediction, with a note for each reason."""

    def __init__(self, row_count: int) -> None:
        self.mask = np.zeros(row_count, bool)
        self.notes: list[RowNote] = []

    def reject_rows(self, mask: np.ndarray, reason: str | pl.Series) -> None:
        if mask.any():
            self.notes.append(RowNote(mask, reason))
            self.mask |= mask

    def reject_undefined(self, component: Expr, mask: np.ndarray) -> None:
        self.reject_rows(mask & ~self.mask, f"The term {component.label} is undefined for this row.")


def predict_rows(
    predictor: Predictor,
    rows: DesignBatch,
    compute_variances: RowVariances | None = None,
    compute_contributions: Contributions | None = None,
) -> BatchPredictions:
    design, spec = predictor.design, predictor.design.spec
    missing_masks, infinite_masks = rows.find_nonfinite(spec.inputs)
    rejections = _RejectedRows(rows.row_count)
    is_total = np.zeros(rows.row_count, bool) if rows.batch.totals is None else rows.batch.totals[rows.index]
    rejections.reject_rows(is_total, "This row holds totals or averages of other rows.")
    for name, mask in infinite_masks.items():
        rejections.reject_rows(mask, f"Column {quote_text(name)} is infinite.")
    unimputed_masks = {name: missing_mask for name, missing_mask in missing_masks.items() if not spec.is_imputed(name)}
    for name, mask in unimputed_masks.items():
        rejections.reject_rows(mask & ~is_total, _describe_missing_input(spec, name))
    unseen_counts = {}
    is_averaged = np.zeros(rows.row_count, bool)
    notes = list(_generate_substitution_notes(spec, rows, missing_masks))
    for text, level_indices in design.get_level_indices(rows).items():
        factor = spec.categories[text]
        is_unseen = (level_indices < 0) & ~is_total & ~unimputed_masks.get(factor.columns[0], is_total)
        if is_unseen.any() and design.shares:
            notes.append(RowNote(is_unseen, _describe_unseen_levels(rows, factor) + " The average level stands in."))
            is_averaged |= is_unseen
        elif is_unseen.any():
            rejections.reject_rows(is_unseen, _describe_unseen_levels(rows, factor))
            unseen_counts[factor.columns[0]] = int(is_unseen.sum())
    if predictor.effects is not None:
        unseen_counts |= _reject_unknown_effect_levels(predictor.effects, spec, rows, rejections)

    rows = evaluate_components(
        rows,
        spec,
        spec.parts,
        extended=predictor.groups.fits.extended if predictor.groups else predictor.extended,
        gaps=missing_masks,
        fills=design.fills,
        on_undefined=rejections.reject_undefined,
    )

    if predictor.groups is not None:
        return _predict_by_group(
            predictor.groups, rows, rejections, notes, unseen_counts, compute_variances is not None
        )

    values, variances = np.full((2, rows.row_count), np.nan)
    contributions = np.full((len(compute_contributions.names) if compute_contributions else 0, rows.row_count), np.nan)
    violated_dependencies = np.full(rows.row_count, -1)

    def predict_subset(subset_predictor: Predictor, row_indices: np.ndarray) -> None:
        subset = rows if len(row_indices) == rows.row_count else rows.take(row_indices)
        for residual_block in subset_predictor.iter_residual_blocks(subset):
            block_indices = row_indices[residual_block.span]
            values[block_indices] = -residual_block.residuals  # the target counts as 0
            if len(subset_predictor.tolerances):
                violated_dependencies[block_indices] = subset_predictor.find_violated_constraints(residual_block.block)
            if compute_variances is not None and subset_predictor is predictor:
                variances[block_indices] = compute_variances(residual_block.block)
            if compute_contributions is not None:
                contributions[:, block_indices] = compute_contributions(subset_predictor, subset, residual_block.block)

    with np.errstate(all="ignore"):
        predict_subset(predictor, np.flatnonzero(~rejections.mask & ~is_averaged))
        if is_averaged.any():
            predict_subset(predictor.to_dense, np.flatnonzero(~rejections.mask & is_averaged))
    if violated_dependencies.max(initial=-1) >= 0:
        rejections.reject_rows(
            violated_dependencies >= 0,
            _describe_inestimable_predictions(design.names[i] for i in np.flatnonzero(predictor.left_out)).gather(
                violated_dependencies
            ),
        )
    values[rejections.mask] = np.nan
    if predictor.limits is not None:
        unclipped = values
        values = np.clip(values, *predictor.limits)
        is_clipped = np.abs(unclipped - values) > 0
        notes.append(RowNote(is_clipped, "The terms add up to more or less than is plausible, so a limit stands in."))
        if compute_contributions is not None:
            baseline = compute_contributions.baseline
            contributions[:, is_clipped] *= (values[is_clipped] - baseline) / (unclipped[is_clipped] - baseline)
    notes = [RowNote(note.mask & ~rejections.mask, note.text) for note in notes]
    return BatchPredictions(values, variances, contributions, rejections.notes + notes, unseen_counts)


def _predict_by_group(
    groups: GroupFits,
    rows: DesignBatch,
    rejections: _RejectedRows,
    notes: list[RowNote],
    unseen_counts: dict[str, int],
    with_variances: bool,
) -> BatchPredictions:
    group_indices = groups.find_indices(rows)
    label = format_list(map(quote_text, groups.design.spec.groups))
    is_new = (group_indices == ABSENT) & ~rejections.mask
    rejections.reject_rows(is_new, f"No training row was in this group of {label}.")
    rejections.reject_rows(
        ~groups.fits.has_fit[group_indices] & ~rejections.mask, f"This group of {label} had too few rows for a fit."
    )
    if is_new.any():
        unseen_counts = unseen_counts | {":".join(groups.design.spec.groups): int(is_new.sum())}

    (values, variances), violated_dependencies = np.full((2, rows.row_count), np.nan), np.full(rows.row_count, -1)
    row_indices = np.flatnonzero(~rejections.mask)
    with np.errstate(all="ignore"):
        for chunk_indices in np.array_split(
            row_indices, len(row_indices) * len(groups.elimination_order) // _CHUNK_ELEMENTS + 1
        ):
            residuals, coordinates, violated_dependencies[chunk_indices] = groups.compute_residuals(
                rows.take(chunk_indices), group_indices[chunk_indices], with_variances
            )
            values[chunk_indices] = -residuals  # the target counts as 0
            if with_variances:
                variances[chunk_indices] = groups.compute_variances(coordinates, group_indices[chunk_indices])
    rejections.reject_rows(
        violated_dependencies >= 0, _describe_inestimable_predictions(groups.design.names).gather(violated_dependencies)
    )
    values[rejections.mask] = np.nan
    notes = [RowNote(note.mask & ~rejections.mask, note.text) for note in notes]
    return BatchPredictions(
        values, variances, np.zeros((0, rows.row_count)), rejections.notes + notes, unseen_counts, group_indices
    )


def _generate_substitution_notes(
    spec: ModelSpec, rows: DesignBatch, missing_masks: Mapping[str, np.ndarray]
) -> Iterator[RowNote]:
    component_columns = {name for expr in spec.parts.values() for name in expr.columns}
    # An imputed cut() has a level for missing values.
    numeric_columns = component_columns if spec.imputes else spec.numeric_inputs
    for name, mask in missing_masks.items():
        if name in numeric_columns and spec.is_imputed(name):
            yield RowNote(
                mask, f"Column {quote_text(name)} is missing, so the training {spec.fill_statistic} stands in."
            )
    for call in spec.clips:
        subject, low, high = call.args
        is_clipped = np.abs(to_float64(Evaluator(rows.inputs, {}).evaluate(call)) - rows.inputs[subject.value]) > 0
        yield RowNote(
            is_clipped, f"Column {quote_text(subject.value)} is clipped: it counts from {low.label} to {high.label}."
        )
    for text in spec.pools.keys() & spec.categories.keys():
        coded, (name,) = rows.categories[text], spec.categories[text].columns
        is_pooled = coded.codes == coded.names.index(POOLED_LEVEL)
        yield RowNote(
            is_pooled, f"Column {quote_text(name)} has a rare or new level, so the average of those stands in."
        )


def _describe_missing_input(spec: ModelSpec, name: str) -> str:
    if lag := spec.lags.get(name):
        missing_data, direction = ("history", "earlier") if lag > 0 else ("a future", "later")
        return (
            f"This row lacks {missing_data}: {name} needs a value from {format_count(abs(lag), 'period')} {direction}."
        )
    return f"Column {quote_text(name)} is missing."


def _reject_unknown_effect_levels(
    effects: FixedEffects, spec: ModelSpec, rows: DesignBatch, rejections: _RejectedRows
) -> dict[str, int]:
    """Reject the rows whose fixed effects are not estimable. Return the count of unseen-level rows for each effect."""
    labels = [quote_text(format_effect(effect)) for effect in spec.effects]
    unseen_counts = {}
    is_accepted = ~rejections.mask
    for effect, label, estimates, level_indices in zip(
        spec.effects, labels, effects.estimates, rows.levels, strict=True
    ):
        is_new = ((level_indices == ABSENT) | np.isnan(estimates[level_indices])) & is_accepted
        rejections.reject_rows(
            is_new, f"The effect {label} has no estimate for this level, which was new or a singleton."
        )
        if is_new.any():
            unseen_counts[format_effect(effect)] = int(is_new.sum())
    for components in effects.components:
        are_disconnected = (
            components.of_first[rows.levels[components.first]] != components.of_second[rows.levels[components.second]]
        )
        reason = f"No training rows connect these levels of {labels[components.first]} and {labels[components.second]}."
        rejections.reject_rows(are_disconnected & ~rejections.mask, reason)
    if effects.null_vector:
        null_component = np.sum(
            [vector[indices] for vector, indices in zip(effects.null_vector, rows.levels, strict=True)], axis=0
        )
        reason = f"The training rows do not determine the sum of these levels of {format_list(labels)}."
        rejections.reject_rows((np.abs(null_component) > NULL_VECTOR_TOLERANCE) & ~rejections.mask, reason)
    return unseen_counts


def inverse_transform_target(spec: ModelSpec, values: np.ndarray) -> np.ndarray:
    """Invert a log or square root transform of the target."""
    return evaluate_at_fitted(invert_response(spec.response).inverse_expr, values)


def evaluate_at_fitted(expr: Expr, fitted: np.ndarray) -> np.ndarray:
    """Evaluate `expr` with `fitted` as the value of the variable FITTED."""
    return to_float64(Evaluator({FITTED.value: fitted}, {}).evaluate(expr))


def _describe_unseen_levels(rows: DesignBatch, factor: Expr) -> pl.Series:
    coded = rows.categories[factor.text]
    name = quote_text(factor.columns[0])
    messages = [
        f"Column {name} has the level {quote_text(level)}, which no training row had." for level in coded.levels
    ]
    if factor.op == "pool":
        messages[-1] = f"Column {name} has a level that no training row had."
    return pl.Series([*messages, f"Column {name} is missing."]).gather(coded.codes)


def _describe_inestimable_predictions(names: Iterable[str]) -> pl.Series:
    return pl.Series(
        f"The training rows do not determine this prediction: it needs {name}, which was left out." for name in names
    )
