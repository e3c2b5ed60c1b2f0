"""Runs the diagnostic tests on a fit and collects their findings, most severe first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from leastwise.analysis import diagnostics, findings, time_findings
from leastwise.analysis.added_variables import Diagnostic
from leastwise.analysis.findings import Finding, FindingKind
from leastwise.analysis.interactions import run_interaction_tests
from leastwise.analysis.residuals import ResidualStatistics
from leastwise.fitting.fit import FitResult
from leastwise.fitting.tables import to_finite_or_none
from leastwise.formatting import format_count, format_list

# Residual degrees of freedom below which a test has only about 50% power against even a strong violation.
_MIN_RESIDUAL_DF: dict[FindingKind, int] = {
    "curvature": 25,
    "interaction": 25,
    "outliers": 25,
    "autocorrelation": 40,
    "unequal variance": 60,
    "non-normal errors": 60,
}


@dataclass(frozen=True)
class Check:
    """The findings, most severe first, and the test statistics, which are None if undefined."""

    findings: tuple[Finding, ...]
    untested: tuple[str, ...] = ()  # messages on the tests that were skipped or lacked power
    breusch_pagan: Diagnostic | None = None
    reset: Diagnostic | None = None
    jarque_bera: Diagnostic | None = None
    durbin_watson: Diagnostic | None = None  # in row order; None if that is known to differ from time order
    breusch_godfrey: Diagnostic | None = None  # of a series, with one lag
    press: float | None = None  # the sum of w (e / (1 - h))²
    loo_rmse: float | None = None  # the leave-one-out error that it implies, on the model's scale

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, index: int) -> Finding:
        return self.findings[index]

    def __str__(self) -> str:
        return "\n".join([*(f"{i}. {finding}" for i, finding in enumerate(self, 1)), *self.remarks])

    __repr__ = __str__

    @property
    def remarks(self) -> tuple[str, ...]:
        """The messages to print after the findings."""
        return self.untested if self.findings or self.untested else ("The checks found nothing of concern.",)


def check_fit(fit: FitResult, residuals: ResidualStatistics) -> Check:
    collected_findings = [
        *findings.check_target_leakage(fit, residuals),
        *findings.check_collinearity(fit),
        *findings.check_validation_stability(fit),
    ]
    if not fit.predictor.rss:
        return Check(tuple(collected_findings), ("The fit is exact, so it has no errors that could be tested.",))
    if fit.predictor.quantile is not None:
        return _check_quantile_fit(fit, residuals, collected_findings)
    breusch_pagan = diagnostics.run_breusch_pagan(residuals)
    # Endogenous terms are correlated with the residuals, which invalidates tests of functional form.
    can_test_form = not fit.design.spec.instruments
    reset_test = diagnostics.run_reset_test(residuals) if can_test_form else None
    normality = diagnostics.run_jarque_bera(residuals)
    durbin_watson = diagnostics.run_durbin_watson(fit.equations, residuals)
    series_diagnostics = residuals.series_diagnostics
    breusch_godfrey = series_diagnostics.breusch_godfrey if series_diagnostics else None
    time_ordered_statistic = series_diagnostics.durbin_watson if series_diagnostics else None
    if (
        durbin_watson
        and time_ordered_statistic
        and not math.isclose(durbin_watson.statistic, time_ordered_statistic, rel_tol=1e-6)
    ):
        durbin_watson = None  # the rows are not in time order
    outliers = list(findings.check_outliers(fit, residuals))
    collected_findings += [
        *findings.check_prediction_bounds(fit, residuals),
        *findings.check_instruments(fit),
        *findings.check_heteroskedasticity(fit, breusch_pagan),
        *(() if breusch_godfrey else findings.check_autocorrelation(fit, durbin_watson)),
        *(time_findings.check_time_series(fit, series_diagnostics) if series_diagnostics else ()),
        *outliers,
        *findings.check_influence(fit, residuals),
        *findings.check_extreme_leverage(fit, residuals),
    ]
    if can_test_form:
        collected_findings += findings.check_functional_form(
            fit, reset_test, diagnostics.run_square_tests(residuals), run_interaction_tests(fit, residuals.sampled)
        )
    if not outliers:  # outliers would explain the non-normality
        collected_findings += findings.check_normality(fit, normality)
    return Check(
        findings=tuple(sorted(collected_findings, key=lambda finding: -finding.severity)),
        untested=tuple(_describe_untested(fit, residuals, collected_findings)),
        breusch_pagan=breusch_pagan,
        reset=reset_test,
        jarque_bera=normality.test,
        durbin_watson=durbin_watson,
        breusch_godfrey=breusch_godfrey,
        press=to_finite_or_none(residuals.press),
        loo_rmse=to_finite_or_none(math.sqrt(residuals.press / fit.equations.weight)),
    )


def _check_quantile_fit(fit: FitResult, residuals: ResidualStatistics, collected_findings: list[Finding]) -> Check:
    """Skip the tests that assume centred, homoskedastic or normal residuals, as quantile regression does not."""
    reset_test = diagnostics.run_reset_test(residuals)
    square_tests = diagnostics.run_square_tests(residuals)
    interaction_tests = run_interaction_tests(fit, residuals.sampled)
    collected_findings += [
        *findings.check_prediction_bounds(fit, residuals),
        *findings.check_extreme_leverage(fit, residuals),
        *findings.check_functional_form(fit, reset_test, square_tests, interaction_tests),
    ]
    untested = (
        "In a quantile fit, curves and interactions were sought in the mean. Outliers and unequal variance do it no "
        "harm. Autocorrelation and influential rows were not tested."
    )
    return Check(
        tuple(sorted(collected_findings, key=lambda finding: -finding.severity)), (untested,), reset=reset_test
    )


def _describe_untested(
    fit: FitResult, residuals: ResidualStatistics, collected_findings: Sequence[Finding]
) -> Iterator[str]:
    row_count = fit.equations.rows
    coefficient_count = fit.equations.rows - residuals.added_variables.df
    kinds = {finding.kind for finding in collected_findings}
    if underpowered := [
        kind
        for kind, min_df in _MIN_RESIDUAL_DF.items()
        if row_count - coefficient_count < min_df and kind not in kinds
    ]:
        yield (
            f"With only {format_count(row_count, 'row')} for "
            f"{format_count(coefficient_count, 'coefficient')}, the checks could not test "
            f"reliably for {format_list(underpowered, word='or')}. Judge those from plots, as in --report."
        )
    if fit.design.spec.instruments:
        yield (
            "With instruments, the checks could not test for curves, interactions, influential rows or autocorrelation."
        )
    elif fit.design.spec.effects:
        advice = (
            "" if fit.covariance_type.allows_correlation else " Errors within a level often go together: use --cluster."
        )
        yield f"With effects, the checks could not test for influential rows or autocorrelation.{advice}"
    elif residuals.squared_differences is None and not (
        residuals.series_diagnostics and residuals.series_diagnostics.breusch_godfrey
    ):
        yield "The rows have no order in time, so the checks could not test for autocorrelation."
    if fit.inference is None:
        yield f"The checks could not test for collinearity or influential rows in a fit by {fit.solution.title}."
    elif fit.least_squares is None:
        yield f"The checks could not test for influential rows in a fit by {fit.solution.title}."
