"""Fitting each group, and extracting one group as a separate fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import cast

import numpy as np

from leastwise.covariance.covariance_spec import CovarianceSpec, CovarianceType
from leastwise.covariance.heteroskedastic import LEVERAGE_EXPONENTS, UNIT_LEVERAGE_TOLERANCE
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import RowCounts, TrainingDataset
from leastwise.errors import TooFewRows, require
from leastwise.estimators.base import Estimator, FitContext
from leastwise.estimators.least_squares import LeastSquares
from leastwise.fitting.fit import FitResult, Remark
from leastwise.formatting import format_count, format_list, quote_text
from leastwise.numerics.accumulators import BufferedAccumulator, KeyedSums
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.group_reductions import Grouping
from leastwise.numerics.lookup import KeyIndex
from leastwise.results.covariance import Covariance
from leastwise.results.group_fits import GroupFits
from leastwise.results.inference import Inference
from leastwise.sources.threads import merge
from leastwise.sufficient_statistics.grouped_statistics import (
    GroupStatisticsLayout,
    compute_grouped_statistics,
    iter_chunks,
)
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_MAX_EXTENDED_WORK = 2_000_000  # rows * columns**2, up to which extended precision has negligible cost


def check_grouped_settings(spec: ModelSpec, estimator: Estimator, covariance_spec: CovarianceSpec) -> None:
    """Reject settings that are incompatible with `by`."""
    advice = "Fit one group's rows at a time for that."
    require(estimator == LeastSquares(), f"by goes with plain least squares only. {advice}")
    require(not spec.effects and not spec.instruments, f"by does not go with effects or instruments. {advice}")
    require(
        not spec.clusters and not covariance_spec.kind.allows_correlation,
        f"by goes with classical and HC0 to HC3 errors only. {advice}",
    )
    require(
        not spec.fills_missing,
        f'by does not go with missing="{spec.missing}", which would fill a gap from other groups\' rows. Leave it out.',
    )
    overlapping_names = [quote_text(name) for name in spec.groups if name in (*spec.predictors, *spec.response.columns)]
    require(
        not overlapping_names,
        f"What makes the groups is constant in each: take {format_list(overlapping_names)} out of the formula.",
    )


def fit_groups(equations: NormalEquations, training: TrainingDataset, covariance_spec: CovarianceSpec) -> GroupFits:
    contents = GroupStatisticsLayout(equations)
    extended = equations.rows * len(contents.keys) ** 2 <= _MAX_EXTENDED_WORK
    sums = compute_grouped_statistics(contents, training, extended)
    groups = GroupFits(contents, sums, np.full(len(sums.keys), extended))
    # Check precision before recentring, which overestimates the rounding error.
    imprecise_keys = sums.keys[:0] if extended else sums.keys[groups.fits.needs_extended]
    groups = replace(groups, sums=sums.recentre(contents))
    if len(imprecise_keys):
        extended_sums = compute_grouped_statistics(contents, training, extended=True, only=KeyIndex(imprecise_keys))
        groups = groups.replace_with_extended(extended_sums.recentre(contents))
    if not groups.fits.has_fit.any():
        raise TooFewRows(
            f"No group of {format_list(map(quote_text, sums.labels.columns))} has rows enough for "
            f"{format_count(len(equations.design.keys), 'coefficient')}: "
            f"the largest has {sums.stack.rows.max():,}. Use coarser groups, or fewer terms."
        )
    if covariance_spec.kind is CovarianceType.CLASSICAL:
        return groups
    accumulator = training.map_reduce(
        partial(_compute_sandwich_meats, groups, LEVERAGE_EXPONENTS.get(covariance_spec.kind, 0.0)),
        groups.fits.extended,
        {},
    )
    meats = cast(BufferedAccumulator[KeyedSums], accumulator).compute_total()  # some batch has rows
    column_count = len(equations.design.keys)
    meat = meats.dense[:, :-1].T.reshape(column_count, column_count, -1)
    if covariance_spec.kind is CovarianceType.HC1:
        meat = meat * np.nan_to_num(groups.fits.rows / groups.fits.df_resid)
    if covariance_spec.kind in LEVERAGE_EXPONENTS:
        meat = meat * (meats.dense[:, -1] == 0)  # a row with leverage 1 makes the standard errors undefined
    return replace(groups, meat=meat)


def _compute_sandwich_meats(
    groups: GroupFits, power: float, rows: DesignBatch
) -> BufferedAccumulator[KeyedSums] | None:
    """Return, for each group, the cross-products of its scores, followed by its count of rows with leverage 1."""

    def compute_chunk_meats(chunk: DesignBatch) -> BufferedAccumulator[KeyedSums]:
        group_indices = groups.find_indices(chunk)
        residuals, coordinates, _ = groups.compute_residuals(chunk, group_indices, with_coordinates=True)
        residuals = residuals * (groups.fits.pivots[-1, group_indices] > 0)
        one_minus_leverage = 1 - np.einsum("ij,ij->j", coordinates, coordinates) * chunk.get_precision_weights()
        has_unit_leverage = one_minus_leverage < UNIT_LEVERAGE_TOLERANCE
        weights = (
            chunk.counts
            * (
                residuals
                * chunk.get_precision_weights()
                / np.where(has_unit_leverage, 1.0, one_minus_leverage) ** power
            )
            ** 2
        )
        grouping = Grouping.from_keys(group_indices.astype(np.int64))
        meats = grouping.products(coordinates, weights).reshape(-1, len(grouping.keys))
        return KeyedSums(grouping.keys, np.vstack([meats, grouping.totals(1.0 * has_unit_leverage)]).T).to_accumulator()

    return (
        reduce(merge, map(compute_chunk_meats, iter_chunks(rows, len(groups.elimination_order), groups.fits.extended)))
        if rows.row_count
        else None
    )


def extract_group_fit(fit: FitResult, groups: GroupFits, group_index: int) -> FitResult:
    equations = NormalEquations.from_statistics(
        groups.sums.summary(groups.statistics_layout, group_index, bool(groups.is_extended[group_index]))
    )
    estimator, name = LeastSquares(), format_group_label(groups, group_index)
    try:
        estimator.validate_equations(equations)
    except TooFewRows as error:
        raise TooFewRows(f"In the group {name}: {str(error).split('. ')[0]}.") from None
    solution = estimator.fit(FitContext(equations))
    if groups.meat is not None:
        covariance = Covariance(
            fit.covariance_type.value, matrix=_rotate_group_covariance(groups, groups.meat, group_index, equations)
        )
        solution = replace(solution, inference=Inference(solution.predictor, covariance))
    note = f"This is the fit of the rows whose {format_list(groups.sums.labels.columns)} is {name}."
    note += " It scores any row as one of those."
    return FitResult(
        estimator, solution, RowCounts(equations.rows), fit.covariance_type, remarks=(Remark("reading", note),)
    )


def _rotate_group_covariance(
    groups: GroupFits, meat: np.ndarray, group_index: int, group_equations: NormalEquations
) -> np.ndarray:
    """Rotate a group's `meat` into the basis of `group_equations`, which has a different column order."""
    fits, column_count = groups.fits, len(groups.elimination_order)
    inverse = to_float64(fits.relations)[:column_count, :column_count, group_index] * fits.scales[:, group_index, None]
    columns = np.zeros((group_equations.factor.rank, column_count))
    for pivot_index in np.flatnonzero(fits.kept[:, group_index]):
        key = groups.design.keys[groups.elimination_order[pivot_index]]
        if key not in group_equations.design.keys:
            return np.zeros((group_equations.factor.rank, group_equations.factor.rank))
        columns[:, pivot_index] = group_equations.factor.upper[:, group_equations.design.keys.index(key)]
    rotation = columns @ inverse.T
    matrix = rotation @ meat[:, :, group_index] @ rotation.T
    return (matrix + matrix.T) / 2


def format_group_label(groups: GroupFits, group_index: int) -> str:
    return ", ".join(quote_text(labels[group_index]) for labels in groups.names)


def generate_group_notes(groups: GroupFits) -> Iterator[tuple[np.ndarray, str]]:
    """Yield pairs of a Boolean mask over the groups and the note that applies to them."""
    fits, design = groups.fits, groups.design
    yield ~fits.has_fit, "There are too few rows for the coefficients, so there is no fit."
    yield fits.has_fit & np.isnan(fits.df_resid), "There are only as many rows as coefficients, so there are no errors."
    yield (fits.rss == 0) & (fits.df_resid > 0), "The fit is exact to rounding, so t and p are undefined."
    inverse_order = groups.elimination_order.argsort()
    for name, key, kept, sizes in zip(
        design.names, design.keys, fits.kept[inverse_order], fits.sizes[inverse_order], strict=True
    ):
        is_empty = sizes == 0
        yield fits.has_fit & ~kept & is_empty, f"Left out {name}: {'no row has that level' if key.cell else 'it is 0'}."
        reason = "it stands in for a reference level that no row has, or other terms determine it"
        if not key.cell:
            reason = "it is constant, or other terms determine it"
        yield fits.has_fit & ~kept & ~is_empty, f"Left out {name}: {reason}."
    if groups.meat is not None:
        is_unknown = (np.isnan(groups.errors) & ~np.isnan(groups.estimates)).any(axis=0) & (fits.df_resid > 0)
        yield is_unknown, "Some robust errors are undefined, since the fit passes through a row whatever its value."
