"""Linear hypotheses written as text, such as "2 * area = age + 1".

Each is a combination of the coefficients, and so a direction in the orthonormal basis. A singular value decomposition
of those directions drops redundant hypotheses and detects inconsistent ones.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leastwise.analysis.averages import build_averaged_contrasts, is_crossed
from leastwise.design.columns import CodedTerm
from leastwise.errors import FormulaError, require
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import compute_inference_columns
from leastwise.fitting.tables import to_finite_or_none
from leastwise.formatting import (
    UNDEFINED,
    escape_unprintable,
    format_number,
    format_p_clause,
    quote_text,
    suggest_names,
)
from leastwise.formula.parser import parse_text
from leastwise.formula.tree import Expr, make_column
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.products import compute_extended_dot


@dataclass(frozen=True)
class Test:
    """A Wald F test with the fit's own covariance, as car's linearHypothesis."""

    __test__ = False

    hypotheses: tuple[str, ...]
    f: float | None
    p: float | None
    df_num: int
    df_den: int | None
    differences: tuple[float, ...]  # the left side of each, less the right
    # Of a single combination: its terms, without the number on the right side.
    estimate: float | None = None
    std_error: float | None = None
    lower: float | None = None
    upper: float | None = None
    level: float = 0.95

    def __str__(self) -> str:
        outcome = f"F({self.df_num}, {self.df_den}) = {format_number(self.f)}, {format_p_clause(self.p)}"
        if self.f is None:
            outcome = f"{UNDEFINED} (there is no variance to test by)"
        if self.estimate is not None:
            outcome += f"; estimate {format_number(self.estimate)}"
        if self.lower is not None:
            outcome += f" ({100 * self.level:g}%: {format_number(self.lower)} to {format_number(self.upper)})"
        return escape_unprintable(f"{'; '.join(self.hypotheses)}:  {outcome}")


class _LinearForm(NamedTuple):
    multipliers: np.ndarray  # of each coefficient
    constant: float

    def scale_by(self, factor: float) -> _LinearForm:
        return _LinearForm(self.multipliers * factor, self.constant * factor)


class _Equation(NamedTuple):
    multipliers: np.ndarray  # of each coefficient, with the terms all moved to the left
    left: float  # the constants on each side
    right: float


def run_wald_test(fit: FitResult, hypotheses: Sequence[str], level: float = 0.95) -> Test:
    inference = fit.require_inference("A test")
    predictor = fit.predictor
    are_texts = all(isinstance(text, str) for text in hypotheses)
    require(hypotheses and are_texts, 'Give each hypothesis as text: test("a = 0", "b = 1").')
    equations = [equation for text in hypotheses for equation in _parse_hypothesis(fit, text)]
    contrasts, left, right = map(np.array, zip(*equations, strict=True))
    differences = to_float64(compute_extended_dot(predictor.estimates, contrasts) + (left - right))

    directions = inference.compute_contrast_directions(contrasts)
    lengths = np.linalg.norm(directions, axis=1)
    left_vectors, singular_values, right_vectors = np.linalg.svd(directions / lengths[:, None], full_matrices=False)
    rank = int(np.count_nonzero(singular_values > 1e-13))
    scaled, left_vectors = differences / lengths, left_vectors[:, :rank]
    inconsistency = np.abs(scaled - left_vectors @ (scaled @ left_vectors)).max()
    require(inconsistency <= 1e-8 * max(np.abs(scaled).max(), inference.sigma), "The hypotheses contradict each other.")
    f, p = inference.compute_wald_test(right_vectors[:rank], scaled @ left_vectors / singular_values[:rank])
    estimates = to_float64(compute_extended_dot(predictor.estimates, contrasts) + left)
    columns = compute_inference_columns(inference, estimates, inference.compute_variances(directions), level)
    estimate_fields = ("estimate", "std_error", "lower", "upper") if len(equations) == 1 else ()
    return Test(
        hypotheses=tuple(hypotheses),
        f=to_finite_or_none(f),
        p=to_finite_or_none(p),
        df_num=rank,
        df_den=inference.covariance.df or inference.df_resid,
        differences=tuple(differences.tolist()),
        level=level,
        **{name: to_finite_or_none(columns[name][0]) for name in estimate_fields},
    )


def _parse_hypothesis(fit: FitResult, text: str) -> list[_Equation]:
    """Parse `text` into equations. A term's name alone means that all of its coefficients are 0."""
    names, left_out = fit.design.names, fit.predictor.left_out
    subject = re.sub(r"==? *0 *$", "", text).strip()
    for term in fit.design.terms:
        if subject not in names and _is_term_name(term, subject):
            return [_Equation(multipliers, 0.0, 0.0) for multipliers in _build_term_contrasts(fit, term)]

    left, *others = (
        _to_linear_form(side, names)
        for side in parse_text(_quote_term_names(text, names).replace("==", "="), "equation")
    )
    right = others[0] if others else left.scale_by(0)
    multipliers = left.multipliers - right.multipliers
    require(multipliers.any(), f"{quote_text(text)} says nothing about any term.")
    require(not multipliers[: fit.design.reported_columns.start].any(), "The effects take the place of the Intercept.")
    require(not multipliers[left_out].any(), f"{quote_text(text)} uses a term that was left out as redundant.")
    return [_Equation(multipliers, left.constant, right.constant)]


def _is_term_name(term: CodedTerm, text: str) -> bool:
    spellings = (term.label, term.plain_label, ":".join(factor.text for factor in term.factors))
    return any(sorted(spelling.split(":")) == sorted(text.split(":")) for spelling in spellings)


def _build_term_contrasts(fit: FitResult, term: CodedTerm) -> np.ndarray:
    """If `term` is in an interaction, its coefficients depend on a reference level, so average them as in type 3."""
    kept = [column for column in term.columns if not fit.predictor.left_out[column]]
    require(kept, f"{term.label} was left out as redundant.")
    if not term.shape.categories or not is_crossed(fit.design, term):
        return np.array([np.eye(1, len(fit.design.keys), column)[0] for column in kept])
    multipliers = build_averaged_contrasts(fit.predictor, term)
    require(
        len(multipliers),
        f"{term.label} cannot be averaged over the categories that it is crossed with, since some combinations have no "
        "rows. Use anova of type 2, or contrasts within their levels.",
    )
    return multipliers


def _quote_term_names(text: str, names: Sequence[str]) -> str:
    """Enclose in backticks the coefficient names in `text`, which are spelt as they are printed."""
    present = sorted((name for name in names if name in text and not name.isdigit()), key=len, reverse=True)
    name_pattern = "|".join(map(re.escape, present)) or "(?!)"
    quoted_pattern = r"`(?:[^`]|``)+`"
    term_pattern = rf"(?<![\w.])(?:{name_pattern})(?![\w.(\[])"
    level_pattern = r"[^\W\d][\w.]*\[[^\]]*\]"

    def quote_match(match: re.Match[str]) -> str:
        return match["ready"] or make_column(match[0]).text

    return re.sub(f"(?P<ready>{quoted_pattern})|{term_pattern}|{level_pattern}", quote_match, text)


def _to_linear_form(expr: Expr, names: Sequence[str]) -> _LinearForm:
    multipliers = np.zeros(len(names))
    if expr.op == "number":
        return _LinearForm(multipliers, expr.number)
    if expr.label in names:
        multipliers[names.index(expr.label)] = 1
        return _LinearForm(multipliers, 0.0)
    if expr.op not in ("sum", "neg", "*", "/"):
        raise FormulaError(
            f"The model has no term {quote_text(expr.label)}. {suggest_names(expr.label, names, 'terms')}"
        )
    args = [_to_linear_form(arg, names) for arg in expr.args]
    if expr.op == "sum":
        return _sum_forms(args)
    if expr.op == "neg":
        return _sum_forms(args).scale_by(-1)
    subject, factor = args
    if expr.op == "*" and factor.multipliers.any():
        subject, factor = factor, subject
    if factor.multipliers.any() or (expr.op == "/" and not factor.constant):
        raise FormulaError(f"{expr.label} is not linear: a term can be multiplied or divided only by a number.")
    if expr.op == "*":
        return subject.scale_by(factor.constant)
    return _LinearForm(subject.multipliers / factor.constant, subject.constant / factor.constant)


def _sum_forms(forms: Sequence[_LinearForm]) -> _LinearForm:
    return _LinearForm(np.sum([form.multipliers for form in forms], axis=0), sum(form.constant for form in forms))
