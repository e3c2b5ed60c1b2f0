"""Incremental updates without the old rows: merge the sufficient statistics and rerun the estimator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.keys import TARGET, ColumnKey
from leastwise.design.selection import RowCounts
from leastwise.errors import require, require_choice
from leastwise.estimators.base import FitContext
from leastwise.fitting.checks import check_sentinel_values
from leastwise.fitting.fit import FitResult, Remark
from leastwise.fitting.precision import build_normal_equations, is_small_problem
from leastwise.fitting.redundancy import reuse_verified_rank
from leastwise.formatting import format_compact_number
from leastwise.sources.dataset import Dataset
from leastwise.sufficient_statistics.accumulation import compute_sufficient_statistics
from leastwise.sufficient_statistics.gram_matrix import ACCEPTABLE_ERROR
from leastwise.sufficient_statistics.moments import SufficientStatistics

_MAX_ROUNDING_ERROR = 1e-4


class _StatisticsIncrement(NamedTuple):
    row_counts: RowCounts
    summary: SufficientStatistics


def update_fit(fit: FitResult, new_data: Dataset | FitResult, se: str | None) -> FitResult:
    require_choice("se", se, (None, "classical"))
    fits = [fit, new_data] if isinstance(new_data, FitResult) else [fit]
    for input_fit in fits:
        require(
            input_fit.predictor.loss is None,
            f"A fit by {input_fit.solution.title} needs all the rows at once. Fit again on them all.",
        )
        require(
            not input_fit.design.spec.effects, "Absorbing effects needs all the rows at once. Fit again on them all."
        )
        require(
            se or input_fit.covariance_type is CovarianceType.CLASSICAL,
            f"The standard errors ({input_fit.covariance_type}) need the old rows' residuals. Fit again on all rows, "
            "or "
            'accept classical errors with --se classical (in Python, se="classical").',
        )
    require(
        all(input_fit.estimator == fit.estimator for input_fit in fits),
        "Models merge only if they have the same solver.",
    )
    old_statistics = replace(fit.equations.statistics, copies=1)
    estimator = fit.estimator.freeze_hyperparameters(fit.solution)

    for increment in (
        _get_model_increments(old_statistics, new_data)
        if isinstance(new_data, FitResult)
        else _compute_dataset_increments(old_statistics, new_data)
    ):
        row_counts = fit.row_counts.merge(increment.row_counts)
        equations = build_normal_equations(
            replace(old_statistics.merge(increment.summary), spec=old_statistics.spec), row_counts, estimator
        )
        error = 0.0 if equations.products.extended else estimator.estimate_rounding_error(equations)
        if error > ACCEPTABLE_ERROR:
            equations = reuse_verified_rank(equations, old_statistics)
            error = estimator.estimate_rounding_error(equations)
        if error <= ACCEPTABLE_ERROR:
            break
    require(
        error <= _MAX_ROUNDING_ERROR,
        "The saved summary is not precise enough for these columns. Fit again on all rows.",
    )

    remarks = [
        remark for input_fit in fits for remark in input_fit.remarks if remark.kind not in ("precision", "predictions")
    ]
    remarks += [Remark("update", text) for text in _generate_update_notes(fit, fits)]
    if error > ACCEPTABLE_ERROR:
        digits = int(-math.log10(error))
        text = f"The saved summary leaves about {digits} correct digits. For more, fit again."
        remarks.append(Remark("precision", text))
    if isinstance(new_data, Dataset):
        remarks += [Remark("reading", note) for note in new_data.list_notes()]
    distinct = {remark.text: remark for remark in remarks}
    solution = estimator.fit(FitContext(equations))
    limits = fit.predictor.limits and fit.predictor.limits.merge(equations.statistics.spans[ColumnKey(TARGET)])
    solution = replace(
        solution,
        predictor=replace(solution.predictor, log_bias_correction=fit.predictor.log_bias_correction, limits=limits),
    )
    return FitResult(estimator, solution, row_counts, remarks=tuple(distinct.values()))


def _generate_update_notes(fit: FitResult, fits: Sequence[FitResult]) -> Iterator[str]:
    if any(input_fit.validation for input_fit in fits):
        yield "The validation scores did not cover the rows added since, so they were dropped."
    if any(input_fit.calibration for input_fit in fits):
        yield "Calibrated intervals need the old rows' errors, so this model has none."
    if fit.predictor.log_bias_correction is not None:
        yield "The factor that makes the predictions means stays as it was in the first fit."
    if any(input_fit.smearing is not None for input_fit in fits):
        yield "The mean of the target needs the old rows' residuals, so this model predicts only its median."
    if fit.estimator.requires_tuning and fit.solution.alpha is not None:
        yield f"alpha stays at {format_compact_number(fit.solution.alpha)}, as chosen before rows were added."
    if fit.equations.statistics.spec.has_transform_state:
        yield "What the formula learnt from the first fit's rows stays: means, deviations, knots, medians and pools."


def _get_model_increments(old_statistics: SufficientStatistics, other: FitResult) -> list[_StatisticsIncrement]:
    statistics = other.equations.statistics
    require(
        statistics.spec == old_statistics.spec,
        "Models merge only if they have the same terms, column types, weights and handling of gaps, and use no "
        "center(), scale(), spline(), pool() or typical values. Update one with the other's rows instead.",
    )
    for name, column_format in old_statistics.spec.training_format.columns.items():
        units = {column_format.unit, statistics.spec.training_format.get_column_format(name).unit} - {""}
        require(len(units) < 2, f"The models have {name!r} in different units. Fit them in one.")
    return [_StatisticsIncrement(other.row_counts, replace(statistics, copies=1))]


def _compute_dataset_increments(
    old_statistics: SufficientStatistics, dataset: Dataset
) -> Iterator[_StatisticsIncrement]:
    """Yield the sufficient statistics of `dataset` in each applicable precision, float64 first."""
    precisions = [False, True] if old_statistics.products.extended else [False]
    if old_statistics.products.extended and is_small_problem(old_statistics.spec, dataset.row_count):
        precisions = [True]
    for extended in precisions:
        row_counts, (by_label,) = compute_sufficient_statistics(old_statistics.spec, dataset, extended)
        (statistics,) = by_label.values()
        check_sentinel_values(dataset, old_statistics.spec.build_request(), statistics.ranges, old_statistics.ranges)
        yield _StatisticsIncrement(row_counts, statistics)
