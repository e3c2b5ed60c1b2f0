"""Describes a model in sentences and in the data's units, as associations and never as causal effects."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis.curves import MonotoneSegment, find_monotone_segments
from leastwise.analysis.marginal_effects import compute_marginal_effects
from leastwise.analysis.steps import choose_step, has_two_values
from leastwise.design.columns import CodedTerm
from leastwise.design.effect_levels import format_effect
from leastwise.design.keys import is_indicator
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.fitting.contributions import Contributions
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import build_full_coefficient_table, compute_fit_statistics
from leastwise.formatting import (
    escape_unprintable,
    format_compact_number,
    format_count,
    format_data_value,
    format_list,
    format_percent,
    quote_text,
)
from leastwise.formula.evaluate import invert_response
from leastwise.formula.functions import get_function, get_log_base
from leastwise.formula.terms import format_term
from leastwise.formula.tree import Expr, get_literal
from leastwise.sources.parsing import dates

_MAX_TURNING_POINTS = 4
_NEGLIGIBLE_CONTRIBUTION = 0.02  # of the target's deviation
_INESTIMABLE_SUFFIX = ": it rests on combinations of values that no row has."


class Sentences(tuple[str, ...]):
    """A sequence of sentences that prints one to a line."""

    def __str__(self) -> str:
        return "\n".join(map(escape_unprintable, self))

    __repr__ = __str__


class _Effect(NamedTuple):
    """An estimate with its confidence interval and t statistic, each NaN if undefined."""

    estimate: float
    lower: float
    upper: float
    t: float
    level: str | None = None
    reference: str | None = None

    @property
    def strength(self) -> float:
        return abs(self.estimate if math.isnan(self.t) else self.t)


def explain_fit(fit: FitResult, level: float = 0.95) -> Sentences:
    spec = fit.design.spec
    r2 = compute_fit_statistics(fit).r2_centered
    validation = fit.validation
    r2_clause = (
        ""
        if r2 is None or r2 < 0
        else f"accounts for {format_percent(r2, 3)} of the variation in {spec.explained} and "
    )
    if not isinstance(fit.estimator, Shrinkage):
        groups = list(describe_columns(fit, level).values())
    else:
        groups = _sort_by_contribution(fit, describe_columns(fit, level, max_levels=3))
        if validation and validation.r2 is not None:  # the training R² would be optimistic
            subject = invert_response(spec.response).subject.label
            r2_clause = (
                f"predicts {format_percent(max(validation.r2, 0), 3)} of the variation in {subject}, in rows held "
                "out, and "
            )
    opening = f"The model {r2_clause}rests on {format_count(fit.equations.rows, 'row')}."
    return Sentences([opening, *(sentence for group in groups for sentence in group), *describe_caveats(fit)])


def _sort_by_contribution(fit: FitResult, sentences: dict[str, list[str]]) -> list[list[str]]:
    squares = dict.fromkeys(fit.design.spec.predictors, 0.0)
    for term, deviation in zip(
        fit.design.terms, Contributions.from_predictor(fit.predictor).standard_deviations.tolist(), strict=True
    ):
        for name in term.inputs:
            squares[name] += deviation**2
    negligible = [
        name for name in sentences if squares[name] < (_NEGLIGIBLE_CONTRIBUTION * fit.equations.target.deviation) ** 2
    ]
    groups = [sentences[name] for name in sorted(sentences, key=lambda name: -squares[name]) if name not in negligible]
    return [*groups, [f"Little goes with {format_list(negligible, most=20)}."]] if negligible else groups


def describe_caveats(fit: FitResult) -> Iterator[str]:
    spec = fit.design.spec
    if active_bound_indices := fit.predictor.active_bound_indices:
        bounded_names = format_list(fit.design.names[i] for i in active_bound_indices)
        yield f"The bounds set the estimate of {bounded_names}, which is thus an assumption and no finding."
    if quantile := fit.predictor.quantile:
        yield (
            f"Each change is in the value that {format_percent(quantile, 4)} of such rows fall below, and not in "
            "their mean."
        )
    if spec.effects:
        effects = format_list(map(format_effect, spec.effects))
        yield f"Each comparison is within the effects: it allows for whatever stays the same in each {effects}."
    if spec.instruments:
        endogenous, instruments = (
            format_list(map(format_term, terms)) for terms in (spec.endogenous, spec.instruments)
        )
        yield (
            f"The estimates show what changing {endogenous} would do only if nothing else ties {instruments} to "
            f"{spec.response.label}. The data cannot prove that."
        )
    else:
        yield "These are associations in the data; they do not show what changing a column would do."


def describe_columns(fit: FitResult, level: float, max_levels: int = 6) -> dict[str, list[str]]:
    writer = _EffectWriter(fit, level, max_levels)
    groups = compute_marginal_effects(fit, level).group_by("column", maintain_order=True)
    return {name: list(writer.describe_column(name, _read_effects(rows))) for (name,), rows in groups}


def _read_effects(frame: pl.DataFrame) -> list[_Effect]:
    frame = frame.select(name for name in _Effect._fields if name in frame.columns)
    return [_Effect(*row) for row in frame.with_columns(pl.col(pl.Float64).fill_null(np.nan)).rows()]


class _EffectWriter:
    def __init__(self, fit: FitResult, level: float, max_levels: int) -> None:
        self.equations = fit.equations.overall
        self.max_levels = max_levels
        self.confidence = f"{100 * level:g}%"
        self.fit = fit
        self.left_out, response = fit.predictor.left_out, fit.design.spec.response
        self.base = get_log_base(response)
        self.target = response.args[0].label if self.base else response.label
        self.coefficients = _read_effects(build_full_coefficient_table(fit, level))
        self.terms: dict[str, list[CodedTerm]] = {}
        for term in fit.design.terms:
            value_factors = [factor for factor in term.factors if not is_indicator(factor)]
            for name in dict.fromkeys(name for factor in value_factors for name in factor.columns):
                self.terms.setdefault(name, []).append(term)

    def describe_column(self, name: str, column_effects: Sequence[_Effect]) -> Iterator[str]:
        columns = [column for term in self.terms[name] for column in term.columns]
        if columns and self.left_out[columns].all():
            yield f"{name} is left out: the other columns determine it, and their effects include its own."
            return
        if columns and set(columns) <= set(self.fit.predictor.active_bound_indices):
            yield f"{name} is held at its bound, so the model does not show what goes with it."
            return
        factors = [factor for term in self.terms[name] for factor in term.factors]
        interacting_columns = list(
            dict.fromkeys(other for factor in factors for other in factor.columns if other != name)
        )
        interaction_clause = f"; this varies with {format_list(interacting_columns)}." if interacting_columns else "."
        for effect in column_effects:
            if effect.level is None and any(factor.op == "spline" and name in factor.columns for factor in factors):
                yield f"{self._describe_curve(name)}, other things equal{interaction_clause}"
            elif effect.level is None and not self.fit.design.spec.column(name).is_comparison:
                yield self._describe_numeric(name, effect, factors, interacting_columns)
            elif effect.reference is None and math.isnan(effect.estimate):
                yield f"The data does not determine an effect for {effect.level or name}{_INESTIMABLE_SUFFIX}"
            elif effect.reference is None:
                change = self._format_change(effect, 1.0)
                yield (
                    f"Compared with other rows, {effect.level or name} goes with {change}, other things "
                    f"equal{interaction_clause}"
                )
        if levels := [effect for effect in column_effects if effect.reference is not None]:
            yield from self._describe_levels(name, levels, interacting_columns)

    def _describe_curve(self, name: str) -> str:
        segments = find_monotone_segments(self.fit, name)
        if not segments:
            return f"Across its range, {name} goes with no clear change in {self.target}"

        def format_position(value: float) -> str:
            if self.fit.design.spec.column_types[name] == "date":
                return dates.format_iso(math.floor(value) if value_range.width > 10 else round(value * 1440) / 1440)
            return format_data_value(
                value, min(max(3, 2 + math.ceil(math.log10(value_range.size / value_range.width))), 12)
            )

        def format_segment(segment: MonotoneSegment) -> str:
            size = (
                format_percent(abs(self.base ** min(segment.change, 300) - 1))
                if self.base
                else format_compact_number(abs(segment.change), 2)
            )
            return f"{'rises' if segment.change > 0 else 'falls'} by {size}"

        value_range, (first, *remaining) = self.equations.statistics.ranges[name], segments
        sentence = (
            f"As {name} goes from {format_position(first.start)} to {format_position(first.end)}, "
            f"{self.target} {format_segment(first)}"
        )
        if not remaining:
            halfway_fraction = (first.halfway - first.start) / (first.end - first.start)
            steepness = (
                "steeply at first"
                if halfway_fraction < 0.35
                else "steeply at the end"
                if halfway_fraction > 0.65
                else None
            )
            return (
                f"{sentence}, {steepness} (half of it by {format_position(first.halfway)})" if steepness else sentence
            )
        if len(remaining) > _MAX_TURNING_POINTS:
            return f"{sentence}, and it turns {len(remaining)} times up to {format_position(remaining[-1].end)}"
        return (
            f"{sentence}; it then "
            f"{format_list(f'{format_segment(segment)} up to {format_position(segment.end)}' for segment in remaining)}"
        )

    def _describe_numeric(
        self, name: str, effect: _Effect, factors: Sequence[Expr], interacting_columns: Sequence[str]
    ) -> str:
        if math.isnan(effect.estimate):
            return f"The data does not determine an effect for {name}{_INESTIMABLE_SUFFIX}"
        if effect.estimate == 0:
            return f"{name} has no part in the model: its coefficient is 0."
        first, *others = factors
        value_range = self.equations.statistics.ranges[name]
        interaction_clause = f"; this varies with {format_list(interacting_columns)}." if interacting_columns else "."
        if has_two_values(self.equations, name) and all(
            _is_linear(factor) for factor in factors if name in factor.columns
        ):
            opening = "On average, compared" if interacting_columns else "Compared"
            change = self._format_change(effect, value_range.width)
            low, high = (f"{name} = {format_data_value(end)}" for end in value_range)
            return f"{opening} with {low}, {high} goes with {change}, other things equal{interaction_clause}"
        if (
            not others
            and (base := get_log_base(first))
            and _strip_clip(first.args[0]).op == "column"
            and value_range.low > 0
        ):
            (term,) = self.terms[name]
            relative_step = min(0.1, 10.0 ** math.floor(math.log10(value_range.width / value_range.low / 2)))
            change = self._format_change(
                self.coefficients[term.columns.start], math.log1p(relative_step) / math.log(base)
            )
            return f"Each {format_percent(relative_step)} more {name} goes with {change}, other things equal."
        step = choose_step(self.equations, name)
        sentence = (
            f"extra {step.label} of {name} goes with {self._format_change(effect, step.size)}, other things equal"
        )
        is_stepped = all(len(term.factors) == 1 for term in self.terms[name])
        if not interacting_columns and all(
            _is_linear(factor) or (is_stepped and factor.is_comparison) for factor in factors
        ):
            limits = [get_literal(arg) for arg in first.args[1:]] if first.op == "clip" and not others else [None]
            if None in limits:
                return f"Each {sentence}."
            (term,) = self.terms[name]
            change = self._format_change(self.coefficients[term.columns.start], step.size)
            low, high = (arg.label for arg in first.args[1:])
            return f"From {low} to {high}, each extra {step.label} of {name} goes with {change}, other things equal."
        if interacting_columns:
            return f"On average, each {sentence}{interaction_clause}"
        return f"On average, each {sentence}; the relation is curved, so this varies with {name} itself."

    def _describe_levels(
        self, name: str, levels: Sequence[_Effect], interacting_columns: Sequence[str]
    ) -> Iterator[str]:
        opening, ending = "Compared", "."
        if interacting_columns:
            opening = "On average, compared"
            ending = f"; this varies with {format_list(interacting_columns)}."
        estimable = [effect for effect in levels if not math.isnan(effect.estimate)]
        shown = sorted(estimable, key=lambda effect: -effect.strength)
        if len(shown) > self.max_levels + 1:
            shown = shown[: self.max_levels]
        for effect in estimable:
            if effect in shown:
                reference_clause = f"{opening} with {name} {_format_level(effect.reference)}"
                level = f"{name} {effect.level}" if str(effect.level).isdigit() else _format_level(effect.level)
                yield (
                    f"{reference_clause}, {level} goes with {self._format_change(effect, 1.0)}, other things "
                    f"equal{ending}"
                )
        if len(estimable) > len(shown):
            yield f"{name} has {format_count(len(estimable) - len(shown), 'other level')}, not listed here."
        if inestimable := [_format_level(effect.level) for effect in levels if math.isnan(effect.estimate)]:
            yield f"The data does not determine an effect for {name} {format_list(inestimable)}{_INESTIMABLE_SUFFIX}"

    def _format_change(self, effect: _Effect, step: float) -> str:
        values = np.array([effect.estimate, effect.lower, effect.upper]) * step
        with np.errstate(over="ignore"):
            estimate, lower, upper = self.base**values - 1 if self.base else values
        if not estimate:
            return f"no change in {self.target}"

        def format_value(value: float, digits: int) -> str:
            return format_percent(value, digits) if self.base else format_compact_number(value, digits)

        # Use enough digits to distinguish `lower` from `upper`.
        digits = next((n for n in range(3, 7) if format_value(lower, n) != format_value(upper, n)), 3)
        if lower < 0 < upper:
            limits = f"{format_value(-lower, digits)} less to {format_value(upper, digits)} more"
            return f"no clear change in {self.target} ({self.confidence}: {limits})"
        sentence = f"{format_value(abs(estimate), digits)} {'less' if estimate < 0 else 'more'} {self.target}"
        if not lower < upper:
            return sentence
        min_magnitude, max_magnitude = sorted((abs(lower), abs(upper)))
        return (
            f"{sentence} ({self.confidence}: {format_value(min_magnitude, digits)} to "
            f"{format_value(max_magnitude, digits)})"
        )


def _format_level(text: str | None) -> str:
    """Quote `text` unless it is a single word or number."""
    return str(text) if re.fullmatch(r"[\w+-]+|\(\w+\)", str(text)) else quote_text(text)


def _is_linear(factor: Expr) -> bool:
    function = get_function(factor)
    if function and function.is_stateful:
        factor = factor.args[0]
    return _strip_clip(factor).op == "column"


def _strip_clip(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "clip" else expr
