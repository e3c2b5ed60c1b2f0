"""Model comparison, with a nested F test between consecutive models where one is valid."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.effect_levels import format_effect
from leastwise.design.model_spec import ModelSpec
from leastwise.fitting.fit import FitResult
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.fitting.statistics import build_coefficient_table, compute_fit_statistics
from leastwise.formula.terms import format_term
from leastwise.formula.tree import Expr, make_column
from leastwise.numerics.double_double import to_float64
from leastwise.results.inference import Inference
from leastwise.results.loss import PinballLoss
from leastwise.sufficient_statistics.moments import SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_F_TEST_SCHEMA = {"smaller": str, "larger": str, "f": float, "df_num": int, "df_den": int, "p": float, "reason": str}


@dataclass(frozen=True)
class FitDescription:
    """How one model was fitted."""

    terms: dict[str, tuple[str, ...]]  # for each coefficient, the labels of its term
    effects: tuple[str, ...]
    errors: str
    clusters: dict[str, int]
    instruments: tuple[str, ...]
    first_stages: tuple[float | None, ...]
    weights: str | None
    frequencies: str | None

    @classmethod
    def from_fit(cls, fit: FitResult) -> FitDescription:
        design = fit.design
        covariance = fit.inference.covariance if fit.inference else None
        clusters = dict(zip(design.spec.clusters, covariance.clusters if covariance else (), strict=False))
        return cls(
            terms={design.names[i]: (term.label, term.plain_label) for term in design.terms for i in term.columns},
            effects=tuple(map(format_effect, design.spec.effects)),
            errors="clustered" if clusters else covariance.name if covariance else "none",
            clusters=clusters,
            instruments=tuple(map(format_term, design.spec.instruments)),
            first_stages=tuple(test.statistic for test in fit.solution.instruments if test.test == "first stage"),
            weights=design.spec.weights,
            frequencies=design.spec.frequencies,
        )


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    names: tuple[str, ...]
    targets: tuple[str, ...]
    errors: tuple[str, ...]  # the kind of each model's standard errors
    coefficients: pl.DataFrame  # model, then the columns of a coefficient table
    stats: pl.DataFrame  # model, the fit statistics, and held_out_rmse
    tests: pl.DataFrame  # smaller, larger, f, df_num, df_den, p, and the reason where there is no test
    cautions: tuple[str, ...]
    models: tuple[FitDescription, ...]


class _TermSpan(NamedTuple):
    """The column space of a term, independent of the order of its factors and their reference levels."""

    numbers: frozenset[Expr] = frozenset()
    categories: frozenset[Expr] = frozenset()

    def is_within(self, other: _TermSpan) -> bool:
        return self.numbers == other.numbers and self.categories <= other.categories


def compare_fits(fits: Sequence[FitResult], names: Sequence[str]) -> ComparisonResult:
    fits_by_name = dict(zip(names, fits, strict=True))
    estimates = [
        build_coefficient_table(fit).select(pl.lit(name).alias("model"), pl.all()) for name, fit in fits_by_name.items()
    ]
    stats = {name: compute_fit_statistics(fit) for name, fit in fits_by_name.items()}
    held_out = {name: fit.validation for name, fit in fits_by_name.items() if fit.validation and fit.validation.n}
    cautions = []
    if not all(_has_same_target(a.equations.overall, b.equations.overall) for a, b in pairwise(fits)):
        cautions.append("The targets or the rows differ, so R², RMSE, AIC and BIC cannot be compared.")
    if not all(_has_same_held_out_rows(a, b) for a, b in pairwise(held_out.values())):
        held_out = {}
        cautions.append(
            "The held-out errors are not shown, since they come from different rows or targets. Fit the models on the "
            "same usable rows, with the same holdout or cv, seed and cluster."
        )
    quantiles = {name: fit.predictor.quantile for name, fit in fits_by_name.items() if fit.predictor.quantile}
    if quantiles:
        cautions.append("A quantile is judged by its pinball loss, and only against another fit of the same quantile.")
    for name in quantiles.keys() & held_out.keys():
        del held_out[name]
    rows = [
        {"model": name, **asdict(stats[name]), "held_out_rmse": held_out[name].rmse if name in held_out else None}
        for name in names
    ]
    if quantiles:
        for row, fit in zip(rows, fits, strict=True):
            row |= _get_quantile_statistics(fit)
    tests = []
    for pair in pairwise(names):
        smaller, larger = sorted(pair, key=lambda name: -(stats[name].df_resid or 0))
        tests.append(
            {"smaller": smaller, "larger": larger, **_run_nested_f_test(fits_by_name[smaller], fits_by_name[larger])}
        )
    return ComparisonResult(
        names=tuple(names),
        targets=tuple(_format_target(fit) for fit in fits),
        errors=tuple(fit.inference.covariance.name if fit.inference else "none" for fit in fits),
        coefficients=pl.concat(estimates),
        stats=pl.DataFrame(rows, infer_schema_length=None),
        tests=pl.DataFrame(tests, schema=_F_TEST_SCHEMA),
        cautions=tuple(cautions),
        models=tuple(map(FitDescription.from_fit, fits)),
    )


def _format_target(fit: FitResult) -> str:
    label, quantile = fit.design.spec.response.label, fit.predictor.quantile
    return f"{label} (quantile {quantile:g})" if quantile else label


def _get_quantile_statistics(fit: FitResult) -> dict[str, float | None]:
    loss = fit.predictor.loss
    held_out = fit.validation and fit.validation.pinball
    if not isinstance(loss, PinballLoss):
        return {"pinball": None, "held_out_pinball": None}
    training_loss = loss.scores.loss if loss.scores else 0.0
    return {
        "rmse": None,
        "sigma": None,
        "pinball": training_loss,
        "held_out_pinball": held_out.loss if held_out else None,
    }


def _has_same_target(a: NormalEquations, b: NormalEquations) -> bool:
    if a.design.spec.response != b.design.spec.response or a.rows != b.rows:
        return False
    differences = (a.target.mean - b.target.mean, a.target.deviation - b.target.deviation)
    return max(map(abs, differences)) <= 1e-9 * a.target.size


def _has_same_held_out_rows(a: ValidationMetrics, b: ValidationMetrics) -> bool:
    """Compare `n` and `baseline_rmse`, which would change with any held-out row."""
    return a.n == b.n and math.isclose(a.baseline_rmse or 0, b.baseline_rmse or 0, rel_tol=1e-9)


def _run_nested_f_test(smaller: FitResult, larger: FitResult) -> dict[str, float | str]:
    from scipy.special import fdtrc

    small, large = smaller.least_squares, larger.least_squares
    if small is None or large is None or smaller.solution.chose_terms or larger.solution.chose_terms:
        return {"reason": "it needs plain least squares on terms fixed in advance"}
    if reason := _find_f_test_obstacle(small, large):
        return {"reason": reason}
    df = small.df_resid - large.df_resid
    f = max(small.predictor.rss - large.predictor.rss, 0) / df / large.sigma**2
    return {"f": f, "df_num": df, "df_den": large.df_resid, "p": float(fdtrc(df, large.df, f))}


def _find_f_test_obstacle(small: Inference, large: Inference) -> str | None:
    a, b = small.predictor.equations, large.predictor.equations
    if a.design.spec.response != b.design.spec.response:
        return "the targets differ"
    if a.design.spec.instruments or b.design.spec.instruments:
        return "one has instruments (use test on the larger model)"
    if set(a.design.spec.offsets) != set(b.design.spec.offsets):
        return "their offsets differ"
    if a.rows != b.rows or not _has_same_moments(a.statistics, b.statistics):
        return "they were fitted on different rows or weights"
    if not small.covariance.is_classical or not large.covariance.is_classical:
        return "the errors are not classical (use test on the larger model)"
    large_spans = _list_term_spans(b.design.spec)
    if b.intercept:  # then a spline spans its linear term
        spline_factors = (term.factors[0] for term in b.design.terms if term.splines and len(term.factors) == 1)
        large_spans += [_TermSpan(frozenset([factor.args[0]])) for factor in spline_factors]
    if not all(
        any(small_span.is_within(large_span) for large_span in large_spans)
        for small_span in _list_term_spans(a.design.spec)
    ):
        return "neither has all the other's terms"
    if small.df_resid == large.df_resid:
        return "they are the same model"
    return None if large.sigma > 0 else "the larger fits exactly"


def _list_term_spans(spec: ModelSpec) -> list[_TermSpan]:
    spans = [_TermSpan()] if spec.intercept else []
    for term, encoding in zip(spec.terms, spec.encodings, strict=True):
        categories = frozenset(factor.args[0] if factor.op == "C" else factor for factor in encoding.categories)
        spans.append(_TermSpan(frozenset(term) - set(encoding.categories), categories))
    return spans + [_TermSpan(categories=frozenset(map(make_column, effect))) for effect in spec.effects]


def _has_same_moments(a: SufficientStatistics, b: SufficientStatistics) -> bool:
    """Return whether the columns common to `a` and `b` have the same means and cross-products."""
    keys = [key for key in dict.fromkeys((*a.keys, *b.keys)) if a.list_member_keys(key) and b.list_member_keys(key)]
    selected = a.select(keys)
    gram_a = to_float64(selected.gram)
    gram_b = to_float64(b.select(keys).apply_shift(selected.shift).gram)
    scale = np.sqrt(np.abs(np.diag(gram_a)))
    same_weights = math.isclose(a.log_weights, b.log_weights, abs_tol=1e-9 * a.rows)
    return same_weights and bool(np.all(np.abs(gram_a - gram_b) <= 1e-10 * np.outer(scale, scale)))
