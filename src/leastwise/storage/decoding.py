"""Decoding of a StoredModel to a FitResult. Inconsistent content raises ValueError, LookupError or TypeError."""

import math
import re
from dataclasses import replace

import numpy as np

from leastwise.design.keys import ONE, TARGET, ColumnKey, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.errors import check_consistency
from leastwise.estimators import ESTIMATORS_BY_NAME
from leastwise.estimators.base import EstimatorResult
from leastwise.fitting.fit import FitResult
from leastwise.formula.derived import get_origin
from leastwise.formula.parser import parse_expression
from leastwise.formula.splines import MAX_SPLINE_DF
from leastwise.formula.terms import expand_terms, validate_arithmetic
from leastwise.formula.tree import NAME, Expr, make_column
from leastwise.numerics.double_double import combine_high_low
from leastwise.results.covariance import Covariance
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor
from leastwise.sources.dataset import ValueRange
from leastwise.storage.effect_codec import decode_effects, decode_levels
from leastwise.storage.encoding import encode_terms
from leastwise.storage.group_codec import decode_groups
from leastwise.storage.matrices import unpack_floats, unpack_symmetric
from leastwise.storage.records import decode_records
from leastwise.storage.schema import (
    StoredCovariance,
    StoredModel,
    StoredRange,
    StoredSolution,
    StoredStatistics,
    StoredWithin,
)
from leastwise.sufficient_statistics.gram_matrix import CONSTANT, GramMatrix
from leastwise.sufficient_statistics.moments import ColumnTotal, SufficientStatistics, WithinStatistics, collect_levels
from leastwise.sufficient_statistics.normal_equations import NormalEquations
from leastwise.sufficient_statistics.stages import InstrumentedEquations


def decode_model(model: StoredModel) -> FitResult:
    stored = model.solution
    predictor = _decode_predictor(stored, _decode_statistics(model.summary, _decode_spec(model)))
    limits = None if stored.limits is None else _decode_range(stored.limits)
    predictor = replace(predictor, effects=decode_effects(model), log_bias_correction=stored.lift, limits=limits)
    check_consistency((model.groups is None) == (not model.design.groups))
    if model.groups is not None:
        predictor = replace(predictor, groups=decode_groups(model.groups, predictor.equations))
    solution = EstimatorResult(
        title=stored.title,
        predictor=predictor,
        inference=None if model.covariance is None else _decode_inference(model.covariance, predictor),
        chose_terms=stored.chosen_terms is not None,
        redundant=stored.redundant,
        is_unconverged=stored.unsettled,
        alpha=stored.alpha,
        costs=stored.costs,
        path=dict(stored.path),
        instruments=decode_records(stored.instruments),
        notes=stored.notes,
    )
    estimator = ESTIMATORS_BY_NAME[stored.solver](**stored.settings)
    later_fields = decode_records((model.validation, model.remarks, model.smearing, model.calibration))
    return FitResult(estimator, solution, decode_records(model.row_counts), model.errors, *later_fields)


def _decode_spec(model: StoredModel) -> ModelSpec:
    design = model.design
    spec = ModelSpec(
        formula=model.formula,
        response=validate_arithmetic(parse_expression(design.response)),
        terms=tuple(tuple(map(_parse_factor, term)) for term in design.terms),
        intercept=design.intercept,
        column_types=design.kinds,
        orders=design.orders,
        weights=design.weights,
        clusters=design.clusters,
        missing=design.missing,
        training_format=decode_records(design.training_format),
        transform_state=design.transform_state,
        pools=design.pools,
        approximate_splines=design.sketched,
        offsets=tuple(map(_parse_factor, design.offsets)),
        frequencies=design.frequencies,
        groups=design.groups,
        effects=design.effects,
        levels=tuple(decode_levels(*pair) for pair in zip(design.effects, model.effects, strict=True)),
        endogenous=tuple(tuple(map(_parse_factor, term)) for term in design.endogenous),
        instruments=tuple(tuple(map(_parse_factor, term)) for term in design.instruments),
        timeline=decode_records(design.timeline),
        detects_time=design.detects_time,
    )
    for knots in (design.transform_state[spline.text] for spline in spec.splines):
        check_consistency(1 < len(knots) <= MAX_SPLINE_DF + 1 and np.all(np.diff(knots) > 0))
    period = design.timeline and design.timeline.period
    check_consistency(period.step > 0 if period else not spec.lags)
    check_consistency(all(get_origin(node).column in design.kinds for node in spec.derived.values()))
    check_consistency({*spec.required, *spec.predictors} <= design.kinds.keys())
    return spec


def _parse_factor(text: str) -> Expr:
    if re.fullmatch(NAME, text):
        return make_column(text)
    factor = parse_expression(text)
    terms, _ = expand_terms(factor, ())
    check_consistency(terms == ((factor,),))
    return factor


def _decode_statistics(stored: StoredStatistics, spec: ModelSpec) -> SufficientStatistics:
    columns = {
        ColumnKey(
            NumericComponent(stored_column.role, stored_column.part), tuple(sorted(stored_column.cell.items()))
        ): stored_column
        for stored_column in stored.columns
    }
    keys, size = tuple(columns), len(stored.columns)
    check_consistency(len(keys) == size and keys[CONSTANT] == ColumnKey(ONE) and ColumnKey(TARGET) in columns)
    spec.check_width({text: len(levels) for text, levels in collect_levels(keys).items()})
    gram = combine_high_low(
        unpack_symmetric(stored.products, size), _unpack_optional_symmetric(stored.products_low, size)
    )
    shift, rounding_error = (
        np.array([stored_column.shift for stored_column in stored.columns]),
        np.array([stored_column.noise for stored_column in stored.columns]),
    )
    derivative_sums: dict[str, dict[ColumnKey, float]] = {}
    for key, stored_column in columns.items():
        for name, derivative_sum in stored_column.slopes.items():
            derivative_sums.setdefault(name, {})[key] = math.nan if derivative_sum is None else derivative_sum
    statistics = SufficientStatistics(
        spec,
        keys,
        GramMatrix(gram, shift, rounding_error),
        rows=stored.rows,
        log_weights=stored.log_weights,
        spans={key: _decode_range(stored_column.span) for key, stored_column in columns.items() if stored_column.span},
        ranges={name: _decode_range(span) for name, span in stored.ranges.items()},
        totals={name: ColumnTotal(total.rows, total.present, total.sum) for name, total in stored.totals.items()},
        derivative_sums=derivative_sums,
    )
    check_consistency(statistics.weight > 0 and set(spec.numeric_inputs) <= statistics.ranges.keys())
    check_consistency((stored.within is None) == (not spec.effects))
    return (
        statistics if stored.within is None else replace(statistics, within=_decode_within(stored.within, statistics))
    )


def _decode_within(stored: StoredWithin, statistics: SufficientStatistics) -> WithinStatistics:
    keys = (*NormalEquations.from_statistics(statistics).design.keys, ColumnKey(TARGET))
    check_consistency(len(keys) == len(stored.shifts) == len(stored.noise))
    gram = combine_high_low(
        unpack_symmetric(stored.products, len(keys)), _unpack_optional_symmetric(stored.products_low, len(keys))
    )
    return WithinStatistics(
        keys, GramMatrix(gram, np.array(stored.shifts), np.array(stored.noise)), stored.rank, stored.unnested_rank
    )


def _decode_predictor(stored: StoredSolution, statistics: SufficientStatistics) -> Predictor:
    equations = (
        InstrumentedEquations.from_instrumented_statistics(statistics)
        if statistics.spec.instruments
        else NormalEquations.from_statistics(statistics)
    )
    if stored.chosen_terms is not None:
        terms = encode_terms(term.factors for term in equations.design.terms)
        equations = NormalEquations.from_statistics(
            statistics, only=[terms.index(term) for term in stored.chosen_terms]
        )
    names = equations.design.names
    kept = None if stored.kept is None else np.array(stored.kept, bool)
    check_consistency(stored.coefficients.keys() == set(names) and len(stored.coefficients_low) == len(names))
    check_consistency(kept is None or len(kept) == len(names))
    estimates = combine_high_low(
        np.array([stored.coefficients[name] for name in names]), np.array(stored.coefficients_low)
    )
    check_consistency(all(column_index < len(names) for column_index in stored.pinned))
    loss = decode_records(stored.huber or stored.pinball)
    return Predictor(replace(equations, kept=kept), estimates, kept, loss=loss, active_bound_indices=stored.pinned)


def _decode_inference(stored: StoredCovariance, predictor: Predictor) -> Inference:
    check_consistency(predictor.kept is not None)
    rank = int(np.sum(~predictor.left_out))

    def unpack_vectors(content: bytes | None) -> np.ndarray | None:
        return None if content is None else unpack_floats(content, 3 * rank * rank).reshape(-1, rank)

    covariance = Covariance(
        name=stored.name,
        df=stored.df,
        matrix=_unpack_optional_symmetric(stored.matrix, rank),
        high_leverage_scores=unpack_vectors(stored.heavy),
        inestimable_directions=unpack_vectors(stored.blind),
        clusters=stored.clusters,
        notes=stored.notes,
        scale=stored.scale,
    )
    return Inference(predictor, covariance)


def _decode_range(stored: StoredRange) -> ValueRange:
    return ValueRange(math.inf if stored.low is None else stored.low, -math.inf if stored.high is None else stored.high)


def _unpack_optional_symmetric(content: bytes | None, size: int) -> np.ndarray | None:
    return None if content is None else unpack_symmetric(content, size)
