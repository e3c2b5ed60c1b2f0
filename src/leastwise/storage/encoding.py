"""Encoding of a FitResult as a StoredModel."""

from collections.abc import Iterable
from dataclasses import asdict

import numpy as np

from leastwise.design.model_spec import ModelSpec
from leastwise.fitting.fit import FitResult
from leastwise.fitting.tables import to_finite_or_none
from leastwise.formula.terms import Term
from leastwise.numerics.double_double import get_low_part, to_double_double, to_float64
from leastwise.results.covariance import Covariance
from leastwise.results.loss import HuberLoss, PinballLoss
from leastwise.sources.dataset import ValueRange
from leastwise.storage.effect_codec import encode_components, encode_effects
from leastwise.storage.group_codec import encode_groups
from leastwise.storage.matrices import pack_floats, pack_symmetric
from leastwise.storage.records import encode_records
from leastwise.storage.schema import (
    FORMAT_VERSION,
    StoredColumn,
    StoredCovariance,
    StoredDesign,
    StoredModel,
    StoredRange,
    StoredSolution,
    StoredStatistics,
    StoredTotal,
    StoredWithin,
)
from leastwise.sufficient_statistics.moments import SufficientStatistics, WithinStatistics


def encode_model(fit: FitResult) -> StoredModel:
    summary = fit.equations.statistics
    return StoredModel(
        format_version=FORMAT_VERSION,
        formula=summary.spec.formula,
        design=_encode_spec(summary.spec),
        solution=_encode_solution(fit),
        errors=fit.covariance_type,
        covariance=None if fit.inference is None else _encode_covariance(fit.inference.covariance),
        validation=encode_records(fit.validation),
        smearing=encode_records(fit.smearing),
        calibration=encode_records(fit.calibration),
        row_counts=encode_records(fit.row_counts),
        remarks=encode_records(fit.remarks),
        summary=_encode_statistics(summary),
        effects=encode_effects(fit),
        sets=encode_components(fit),
        slack=list(map(pack_floats, fit.predictor.effects.null_vector)) if fit.predictor.effects else [],
        groups=encode_groups(fit.predictor.groups) if fit.predictor.groups else None,
    )


def encode_terms(terms: Iterable[Term]) -> list[list[str]]:
    return [[factor.text for factor in term] for term in terms]


def _encode_spec(spec: ModelSpec) -> StoredDesign:
    return StoredDesign(
        response=spec.response.text,
        terms=encode_terms(spec.terms),
        intercept=spec.intercept,
        kinds=dict(spec.column_types),
        orders=dict(spec.orders),
        weights=spec.weights,
        clusters=spec.clusters,
        missing=spec.missing,
        training_format=encode_records(spec.training_format),
        transform_state=dict(spec.transform_state),
        pools=dict(spec.pools),
        sketched=spec.approximate_splines,
        offsets=tuple(offset.text for offset in spec.offsets),
        frequencies=spec.frequencies,
        groups=spec.groups,
        effects=spec.effects,
        endogenous=encode_terms(spec.endogenous),
        instruments=encode_terms(spec.instruments),
        timeline=encode_records(spec.timeline),
        detects_time=spec.detects_time,
    )


def _encode_solution(fit: FitResult) -> StoredSolution:
    solution, predictor = fit.solution, fit.predictor
    estimates = to_double_double(predictor.estimates)
    return StoredSolution(
        solver=type(fit.estimator).__name__,
        settings=asdict(fit.estimator),
        title=solution.title,
        coefficients=dict(zip(fit.design.names, estimates.high.tolist(), strict=True)),
        coefficients_low=estimates.low.tolist(),
        kept=None if predictor.kept is None else predictor.kept.tolist(),
        chosen_terms=encode_terms(term.factors for term in fit.design.terms) if solution.chose_terms else None,
        redundant=solution.redundant,
        unsettled=solution.is_unconverged,
        alpha=solution.alpha,
        costs=list(solution.costs),
        path={name: list(values) for name, values in solution.path.items()},
        notes=solution.notes,
        instruments=encode_records(solution.instruments),
        lift=predictor.log_bias_correction,
        limits=predictor.limits and _encode_range(predictor.limits),
        huber=encode_records(predictor.loss) if isinstance(predictor.loss, HuberLoss) else None,
        pinball=encode_records(predictor.loss) if isinstance(predictor.loss, PinballLoss) else None,
        pinned=predictor.active_bound_indices,
    )


def _encode_covariance(covariance: Covariance) -> StoredCovariance:
    return StoredCovariance(
        name=covariance.name,
        df=covariance.df,
        matrix=_pack_optional_symmetric(covariance.matrix),
        heavy=None if covariance.high_leverage_scores is None else pack_floats(covariance.high_leverage_scores),
        blind=None if covariance.inestimable_directions is None else pack_floats(covariance.inestimable_directions),
        clusters=covariance.clusters,
        notes=covariance.notes,
        scale=covariance.scale,
    )


def _encode_statistics(summary: SufficientStatistics) -> StoredStatistics:
    gram_matrix = summary.products
    columns = {
        key: StoredColumn(
            role=key.part.role, part=key.part.text, cell=dict(key.cell), shift=shift, noise=rounding_error
        )
        for key, shift, rounding_error in zip(
            summary.keys, gram_matrix.shift.tolist(), gram_matrix.rounding_error.tolist(), strict=True
        )
    }
    for key, value_range in summary.spans.items():
        columns[key].span = _encode_range(value_range)
    for name, derivative_sums in summary.derivative_sums.items():
        for key, derivative_sum in derivative_sums.items():
            columns[key].slopes[name] = to_finite_or_none(derivative_sum)
    return StoredStatistics(
        rows=summary.rows,
        log_weights=summary.log_weights,
        ranges={name: _encode_range(value_range) for name, value_range in summary.ranges.items()},
        totals={name: StoredTotal(**total._asdict()) for name, total in summary.totals.items()},
        columns=list(columns.values()),
        products=pack_symmetric(to_float64(gram_matrix.gram)),
        products_low=_pack_optional_symmetric(get_low_part(gram_matrix.gram)),
        within=None if summary.within is None else _encode_within(summary.within),
    )


def _encode_within(within: WithinStatistics) -> StoredWithin:
    gram_matrix = within.products
    return StoredWithin(
        shifts=gram_matrix.shift.tolist(),
        noise=gram_matrix.rounding_error.tolist(),
        products=pack_symmetric(to_float64(gram_matrix.gram)),
        products_low=_pack_optional_symmetric(get_low_part(gram_matrix.gram)),
        rank=within.rank,
        unnested_rank=within.unnested_rank,
    )


def _encode_range(value_range: ValueRange) -> StoredRange:
    return StoredRange(to_finite_or_none(value_range.low), to_finite_or_none(value_range.high))


def _pack_optional_symmetric(matrix: np.ndarray | None) -> bytes | None:
    return None if matrix is None else pack_symmetric(matrix)
