"""A per-term summary for models with many coefficients: each term's functional form and contribution size."""

import numpy as np

from leastwise.analysis.curves import find_monotone_segments
from leastwise.analysis.marginal_effects import compute_marginal_effects
from leastwise.design.columns import CodedTerm
from leastwise.design.keys import is_indicator
from leastwise.fitting.contributions import Contributions
from leastwise.fitting.fit import FitResult
from leastwise.formatting import format_count, format_number
from leastwise.formula.functions import get_function
from leastwise.formula.tree import Expr
from leastwise.report.grid import DisplayTable

_MAX_CURVE_SEGMENTS = 3


def build_term_table(fit: FitResult) -> DisplayTable:
    contributions = Contributions.from_predictor(fit.predictor)
    average_effects = dict(compute_marginal_effects(fit).select("term", "estimate").rows())
    interaction_columns = {name for term in fit.design.terms if len(term.factors) > 1 for name in term.inputs}
    rows = []
    for i in np.argsort(-contributions.standard_deviations, kind="stable"):
        term = fit.design.terms[i]
        name = " × ".join(", ".join(factor.columns) for factor in term.factors)
        form = _describe_term(
            fit,
            term,
            contributions.term_coefficients[i, term.columns],
            average_effects.get(name) if name in interaction_columns else None,
        )
        rows.append([name, form, format_number(contributions.standard_deviations[i], 3)])
    return DisplayTable(["term", "form", "reach"], rows, [True, True, False])


def _describe_term(fit: FitResult, term: CodedTerm, coefficients: np.ndarray, average_effect: float | None) -> str:
    """Describe the form of `term`. `average_effect` is given only if its column is also in an interaction."""
    factor, *others = term.factors
    if others:
        return "interaction"
    if term.splines:
        directions = [
            "rises" if segment.change > 0 else "falls" for segment in find_monotone_segments(fit, factor.columns[0])
        ]
        return (
            f"curve: {', '.join(directions) or 'slight'}"
            if len(directions) <= _MAX_CURVE_SEGMENTS
            else "curve: up and down"
        )
    if term.shape.categories:
        return format_count(len(fit.design.levels[factor.text]), "level")
    slope = format_number(coefficients[0])
    if is_indicator(factor):
        return f"{slope} where missing"
    if _strip_clip_and_center(factor).op == "column":
        return (
            f"line: {slope} a unit"
            if average_effect is None
            else f"line: {format_number(average_effect)} a unit, on average"
        )
    function = get_function(factor)
    if function and function.back_transform and _strip_clip_and_center(factor.args[0]).op == "column":
        return f"{slope} times its {factor.op}"
    return f"{slope} times {factor.label}"


def _strip_clip_and_center(expr: Expr) -> Expr:
    return _strip_clip_and_center(expr.args[0]) if expr.op in ("clip", "center") else expr
