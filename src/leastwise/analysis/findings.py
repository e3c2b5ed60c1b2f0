"""Diagnostic findings. Each needs both statistical significance and a minimum effect size."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from leastwise.analysis.added_variables import Diagnostic
from leastwise.analysis.diagnostics import NormalityTest
from leastwise.analysis.interactions import TermPair
from leastwise.analysis.leakage import describe_suspects, find_target_leaks
from leastwise.analysis.residuals import ResidualStatistics
from leastwise.analysis.term_statistics import compute_vif
from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.keys import TARGET, ColumnKey, is_indicator
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.estimators.two_stage import WEAK_INSTRUMENT_F
from leastwise.fitting.bounds import TargetBounds
from leastwise.fitting.fit import FitResult
from leastwise.formatting import (
    escape_unprintable,
    format_compact_number,
    format_list,
    format_p_clause,
    format_percent,
    quote_text,
)
from leastwise.formula.evaluate import Evaluator, invert_response
from leastwise.formula.functions import get_back_transform
from leastwise.numerics.double_double import to_float64
from leastwise.results.inference import Inference
from leastwise.sources.batch import format_row_position, format_row_positions

SIGNIFICANCE_LEVEL = 0.002  # for each kind of finding, so that clean data raises one about once in a hundred checks
# Minimum effect sizes, as each test defines them.
_MIN_CURVATURE, _MIN_HETEROSKEDASTICITY, _MIN_AUTOCORRELATION, _MIN_VIF, _MIN_COOKS_DISTANCE = 0.01, 0.25, 0.15, 10, 0.5

_EXTREME_LEVERAGE = 0.98

FindingKind = Literal[
    "target in disguise",
    "near-perfect predictor",
    "weak instruments",
    "conflicting instruments",
    "impossible predictions",
    "curvature",
    "interaction",
    "unequal variance",
    "autocorrelation",
    "season left out",
    "trend left out",
    "trend on trend",
    "drift",
    "non-normal errors",
    "outliers",
    "influential rows",
    "collinearity",
    "fragile validation",
]


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    seen: str
    matters: str
    advice: str
    severity: float  # the effect size over its threshold; for ranking
    rows: tuple[str, ...] = ()  # data rows, from 1
    terms: tuple[str, ...] = ()

    def __str__(self) -> str:
        return escape_unprintable(f"{self.kind.capitalize()}. {self.seen} {self.matters} {self.advice}")


def check_target_leakage(fit: FitResult, residuals: ResidualStatistics) -> Iterator[Finding]:
    spec, sampled = fit.design.spec, residuals.sampled
    subject = invert_response(spec.response).subject
    target = to_float64(Evaluator(sampled.rows.inputs, spec.transform_state).evaluate(subject))
    detected = find_target_leaks(
        target, {name: sampled.cells[name] for name in spec.predictors if name not in spec.derived}
    )
    leaks, suspects = [leak for leak in detected if leak.is_proven], [leak for leak in detected if not leak.is_proven]
    if names := tuple(name for leak in leaks for name in leak.columns):
        described = format_list(f"{quote_text(name)} ({leak.description})" for leak in leaks for name in leak.columns)
        yield Finding(
            "target in disguise",
            seen=f"Arithmetic ties {subject.label} to {described}.",
            matters="The fit, and any held-out score, show that arithmetic and not how well the model predicts.",
            advice=f"Leave out {format_list(names)}, unless known before {subject.label} is.",
            severity=1e6,
            terms=names,
        )
    if suspects:
        yield Finding(
            "near-perfect predictor",
            seen=describe_suspects(subject.label, suspects),
            matters="That is expected of a controlled variable or a precise sensor, but also of target leakage.",
            advice=f"Confirm that the values are known before {subject.label} is; if so, no change is needed.",
            severity=1.0,
            terms=tuple(name for suspect in suspects for name in suspect.columns),
        )


def check_instruments(fit: FitResult) -> Iterator[Finding]:
    tests = fit.solution.instruments
    weak = {
        str(test.term): test.strength
        for test in tests
        if test.strength is not None and test.strength < WEAK_INSTRUMENT_F
    }
    if weak:
        yield Finding(
            "weak instruments",
            seen=(
                f"The instruments barely move {format_list(weak)} (a first-stage F of "
                f"{format_compact_number(min(weak.values()))}, "
                f"below {WEAK_INSTRUMENT_F})."
            ),
            matters="The estimates then lean towards those of least squares, and their intervals are too narrow.",
            advice="Find stronger instruments, or leave out the weakest.",
            severity=1e4,
            terms=tuple(weak),
        )
    for test in tests:
        if test.test == "Sargan" and test.p is not None and test.p < SIGNIFICANCE_LEVEL:
            yield Finding(
                "conflicting instruments",
                seen=f"The instruments point to different estimates (Sargan, {format_p_clause(test.p)}).",
                matters="At least one goes with the errors, or each finds the effect in other rows.",
                advice="Fit with each by itself, and compare.",
                severity=1e3,
            )


def check_prediction_bounds(fit: FitResult, residuals: ResidualStatistics) -> Iterator[Finding]:
    bounds = TargetBounds.from_equations(fit.equations)
    crossings = residuals.crossings
    share = sum(crossings) / fit.equations.rows
    if sum(crossings) > 1 and share > 0.001:
        yield Finding(
            "impossible predictions",
            seen=bounds.describe_violations(crossings),
            matters=f"That is {format_percent(share)} of the rows.",
            advice=bounds.suggest_fix(crossings),
            severity=1 + share / 0.005,
        )


def check_functional_form(
    fit: FitResult,
    reset: Diagnostic | None,
    square_tests: Mapping[str, Diagnostic],
    interaction_tests: Mapping[TermPair, Diagnostic],
) -> Iterator[Finding]:
    """Curvature and interaction tests confound each other, so only the larger effect is reported for a column."""
    curvature_sizes = {
        name: test.size
        for name, test in square_tests.items()
        if _is_reportable(test, _MIN_CURVATURE, tries=len(square_tests))
    }
    interaction_sizes = {
        pair: test.size
        for pair, test in interaction_tests.items()
        if _is_reportable(test, _MIN_CURVATURE, tries=len(interaction_tests))
    }
    interaction_sizes = {
        pair: size
        for pair, size in interaction_sizes.items()
        if all(size > curvature_sizes.get(name, 0) for name in pair.columns)
    }
    curvature_sizes = {
        name: size
        for name, size in curvature_sizes.items()
        if not any(name in pair.columns for pair in interaction_sizes)
    }
    reset_size = reset.size if reset and _is_reportable(reset, _MIN_CURVATURE) else 0.0
    if reset_size < 1.25 * sum(interaction_sizes.values()):
        reset_size = 0.0
    if curvature_sizes or reset_size:
        yield _build_curvature_finding(fit, curvature_sizes, reset_size)
    if interaction_sizes:
        yield _build_interaction_finding(fit, interaction_sizes)


def _build_curvature_finding(fit: FitResult, curvature_sizes: Mapping[str, float], reset_size: float) -> Finding:
    names = sorted(curvature_sizes, key=lambda name: -curvature_sizes[name])[:3]
    regressors = ["the fitted values (RESET)", *names] if reset_size else names
    size = max([reset_size, *curvature_sizes.values()])
    columns = [fit.design.spec.column(name).text for name in names]
    additions = "splines or interactions"
    if columns:
        additions = (
            f"{format_list(f'{column}^2' for column in columns)}, or fit a free curve such as spline({columns[0]})"
        )
    return Finding(
        "curvature",
        seen=f"The model's misses bend against {format_list(regressors)}.",
        matters=f"A curve would remove {format_percent(size)} of the squared error; a line is off in places.",
        advice=_append_log_advice(fit, f"Add {additions}"),
        severity=size / _MIN_CURVATURE,
        terms=tuple(names),
    )


def _build_interaction_finding(fit: FitResult, interaction_sizes: Mapping[TermPair, float]) -> Finding:
    pairs = sorted(interaction_sizes, key=lambda pair: -interaction_sizes[pair])[:3]
    terms = tuple(":".join(term.factors[0].text for term in pair) for pair in pairs)
    strongest = pairs[0]
    first, second = (format_list(term.factors[0].columns) for term in strongest)
    return Finding(
        "interaction",
        seen=f"How {fit.design.spec.response.label} goes with {first} depends on {second}.",
        matters=f"Allowing for that would remove {format_percent(interaction_sizes[strongest])} of the squared error.",
        advice=_append_log_advice(fit, f"Add {format_list(terms)}"),
        severity=interaction_sizes[strongest] / _MIN_CURVATURE,
        terms=terms,
    )


def check_heteroskedasticity(fit: FitResult, test: Diagnostic | None) -> Iterator[Finding]:
    if test is None or not _is_reportable(test, _MIN_HETEROSKEDASTICITY):
        return
    severity = test.size
    if fit.inference is None:
        matters, advice = "One figure for the error overstates it for some rows.", "Judge each kind of row by itself"
    elif fit.covariance_type is CovarianceType.CLASSICAL:
        matters = "Standard errors and prediction intervals assume that it does not."
        kind = "HC1" if fit.design.spec.effects or not fit.estimator.has_leverage else "HC3"
        advice = f"Use robust errors (--se {kind})"
        severity = test.size / _MIN_HETEROSKEDASTICITY
    elif fit.design.spec.effects or fit.gaussian_inference is None:
        return  # the standard errors allow for it, and no prediction intervals assume otherwise
    else:
        matters = "The standard errors allow for that, but prediction intervals do not."
        advice = "Expect those to be too narrow for some rows and too wide for others"
    yield Finding(
        "unequal variance",
        seen=(
            f"The error variance differs between rows, typically by {format_percent(test.size)} of its mean "
            "(Breusch-Pagan)."
        ),
        matters=matters,
        advice=_append_log_advice(fit, advice),
        severity=severity,
    )


def check_autocorrelation(fit: FitResult, test: Diagnostic | None) -> Iterator[Finding]:
    if test is None or not _is_reportable(test, _MIN_AUTOCORRELATION):
        return
    matters = "The model lacks something that neighbours share."
    severity = abs(test.size)
    remedy = "a column for it, such as a trend or a season, would predict better"
    if fit.inference and fit.covariance_type.allows_correlation:
        matters += " The standard errors allow for it as far as their lags or clusters reach."
    elif fit.inference:
        matters = "Standard errors assume none, so they may mislead."
        severity = abs(test.size) / _MIN_AUTOCORRELATION
        remedy = "use --se newey-west or --cluster"
    yield Finding(
        "autocorrelation",
        seen=(
            f"The misses of neighbouring rows have a correlation of {format_compact_number(test.size, 2)} "
            "(Durbin-Watson)."
        ),
        matters=matters,
        advice=f"If the order means time or place, {remedy}; if it is only a sorting, ignore this.",
        severity=severity,
    )


def check_normality(fit: FitResult, normality: NormalityTest) -> Iterator[Finding]:
    has_intervals = fit.gaussian_inference and not fit.design.spec.effects
    if has_intervals and normality.test.p < SIGNIFICANCE_LEVEL**2 and normality.test.size > 1:
        yield Finding(
            "non-normal errors",
            seen=f"The residuals have skewness {format_compact_number(normality.skewness, 2)} and excess kurtosis "
            f"{format_compact_number(normality.kurtosis, 2)} (Jarque-Bera).",
            matters="Prediction intervals assume a bell curve, so they will miss more often on one side or far out.",
            advice=_append_log_advice(fit, "Take them as rough"),
            severity=1.0,
        )


def check_outliers(fit: FitResult, residuals: ResidualStatistics) -> Iterator[Finding]:
    from scipy.special import stdtrit

    row_count = fit.equations.rows
    df = fit.inference.df_resid if fit.inference else row_count
    bonferroni = -stdtrit(max(df - 1, 1), SIGNIFICANCE_LEVEL / (2 * row_count))
    share = pl.col("scaled") ** 2 / row_count
    size = pl.coalesce("studentized", "standardized", pl.col("scaled") * math.sqrt(df / row_count)).abs()
    if fit.predictor.loss and fit.inference and fit.inference.sigma > 0:
        size = pl.col("residual").abs() * pl.col("weight").sqrt() / fit.inference.sigma
    outlier_rows = residuals.rows.filter(size > bonferroni, (share > 0.01) | (size > 10))
    outlier_rows = outlier_rows.select("position", share=share, size=size).sort("size", descending=True)
    if len(outlier_rows):
        positions = outlier_rows["position"].to_list()
        total = float(outlier_rows["share"].sum())
        advice = "Look for mistakes there, or for a cause that the model lacks."
        if fit.predictor.loss is not None:
            advice += " They have little sway over this fit."
        elif fit.equations.is_projection and not isinstance(fit.estimator, Shrinkage):
            advice += " To weight such rows down, use --solver huber."
        yield Finding(
            "outliers",
            seen=(
                f"The model misses {format_row_positions(positions)} by up to "
                f"{format_compact_number(outlier_rows['size'][0], 2)} standard deviations."
            ),
            matters=f"That makes {format_percent(total)} of the squared error.",
            advice=advice,
            severity=1 + total / 0.03,
            rows=tuple(map(format_row_position, positions)),
        )


def check_influence(fit: FitResult, residuals: ResidualStatistics) -> Iterator[Finding]:
    if fit.inference is None or not fit.has_influence:
        return
    threshold = max(_MIN_COOKS_DISTANCE, _compute_cooks_critical_value(fit.inference, residuals))
    influential = residuals.rows.filter(pl.col("cooks") > threshold).sort("cooks", descending=True)
    if len(influential):
        positions = influential["position"].to_list()
        cooks = influential["cooks"][0]
        shift = math.sqrt(cooks * fit.inference.rank)
        yield Finding(
            "influential rows",
            seen=(
                f"The fit leans on {format_row_positions(positions)} (Cook's distance up to "
                f"{format_compact_number(cooks, 2)})."
            ),
            matters=f"Leaving one out moves the estimates by up to {format_compact_number(shift, 2)} standard errors.",
            advice="Fit again without them, and compare.",
            severity=min(2 * cooks / _MIN_COOKS_DISTANCE, 1e3),
            rows=tuple(map(format_row_position, positions)),
        )


def _compute_cooks_critical_value(inference: Inference, residuals: ResidualStatistics) -> float:
    """Return the Bonferroni critical value of Cook's distance, given the leverages. It is large in small samples."""
    from scipy.special import betainc

    df = inference.df_resid
    leverage = residuals.rows.drop_nulls("cooks")["leverage"].to_numpy()
    if df < 2:
        return math.inf
    distances = np.geomspace(_MIN_COOKS_DISTANCE, 1e3, 150)[:, None]
    shares = distances * inference.rank * (1 - leverage) / np.maximum(leverage, 1e-30) / df  # of the RSS, in that row
    probabilities = betainc((df - 1) / 2, 0.5, np.maximum(1 - shares, 0)).sum(axis=1)
    return float(distances[probabilities < SIGNIFICANCE_LEVEL].min(initial=math.inf))


def check_extreme_leverage(fit: FitResult, residuals: ResidualStatistics) -> Iterator[Finding]:
    """Report rows with leverage near 1, which neither the residual nor Cook's distance would reveal."""
    high_leverage_rows = residuals.rows.filter(pl.col("leverage") > _EXTREME_LEVERAGE)
    if high_leverage_rows.is_empty():
        return
    positions = high_leverage_rows["position"].to_list()
    weight = float(high_leverage_rows["weight"].to_numpy().max())
    is_dominated = (
        fit.equations.compute_extreme_variance_fractions(weight) > _EXTREME_LEVERAGE
    ) & ~fit.predictor.left_out
    if is_dominated.any():
        names = tuple(fit.design.names[i] for i in np.flatnonzero(is_dominated))
        yield Finding(
            "influential rows",
            seen=(
                f"One value makes nearly all the variation in {format_list(names)}: see "
                f"{format_row_positions(positions)}."
            ),
            matters="That row alone decides the coefficient.",
            advice="Look for a typing error or a code for missing. If it is right, get more rows like it.",
            severity=1e5,
            rows=tuple(map(format_row_position, positions)),
            terms=names,
        )


def check_collinearity(fit: FitResult) -> Iterator[Finding]:
    if fit.inference is None:
        return
    # Powers and interactions are collinear with their main effects by construction, which is harmless.
    columns = [
        {name for factor in term.factors if not is_indicator(factor) for name in factor.columns}
        for term in fit.design.terms
    ]
    use_counts = Counter(name for names in columns for name in names)
    is_standalone = [bool(names) and all(use_counts[name] == 1 for name in names) for names in columns]
    inflated = compute_vif(fit).filter(
        pl.Series(is_standalone, dtype=pl.Boolean), pl.col("se_inflation") ** 2 > _MIN_VIF
    )
    inflated = inflated.sort("se_inflation", descending=True)
    if len(inflated):
        names = tuple(inflated["term"])
        max_inflation = inflated["se_inflation"][0]
        yield Finding(
            "collinearity",
            seen=(
                f"The other terms nearly determine {format_list(names, most=5)} (VIF up to "
                f"{format_compact_number(max_inflation**2, 2)})."
            ),
            matters=(
                f"That widens their intervals up to {format_compact_number(max_inflation, 2)} times, though "
                "predictions are unharmed."
            ),
            advice="Drop or combine one of them" + (", or use --solver ridge." if fit.equations.is_projection else "."),
            severity=min(max_inflation / 3, 5),
            terms=names,
        )


def check_validation_stability(fit: FitResult) -> Iterator[Finding]:
    if fit.validation and fit.validation.dominant:
        yield Finding(
            "fragile validation",
            seen=fit.validation.dominant,
            matters="The held-out score says more about that than about the model.",
            advice="Look at those rows, and judge by the MAE too.",
            severity=10.0,
        )


def _is_reportable(test: Diagnostic, min_size: float, tries: int = 1) -> bool:
    return test.p * tries < SIGNIFICANCE_LEVEL and abs(test.size) > min_size


def _append_log_advice(fit: FitResult, advice: str) -> str:
    response = fit.design.spec.response
    target_range = fit.equations.statistics.spans[ColumnKey(TARGET)]
    # Over a narrow range, a logarithm is nearly linear.
    log_helps = get_back_transform(response) is None and 0 < 2 * target_range.low < target_range.high
    return f"{advice}, or model log({response.text})." if log_helps else f"{advice}."
