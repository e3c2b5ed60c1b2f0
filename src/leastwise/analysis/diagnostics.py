"""The classical tests of a fit's assumptions, each with an effect size and a p-value."""

import math
from typing import NamedTuple

import numpy as np

from leastwise.analysis.added_variables import Diagnostic, compute_explained_sum
from leastwise.analysis.residuals import FITTED_POWER_INDICES, ResidualStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations


class NormalityTest(NamedTuple):
    test: Diagnostic
    skewness: float
    kurtosis: float  # excess kurtosis


def run_breusch_pagan(residuals: ResidualStatistics) -> Diagnostic | None:
    """Koenker's form, n R² of the weighted squared residuals on the columns, as lmtest's bptest.

    The size is the standard deviation of the fitted variance, over its mean, corrected for overfitting.
    """
    from scipy.special import chdtrc

    square, constant, columns = 0, 1, slice(2, None)
    gram, row_count = residuals.variance_products, residuals.powers.rows
    means = gram[constant, columns] / row_count
    total = gram[square, square] - gram[square, constant] ** 2 / row_count
    target_products = gram[square, columns] - gram[square, constant] * means
    centred = gram[columns, columns] - np.outer(means, gram[constant, columns])
    explained, df = compute_explained_sum(centred, target_products, np.diag(gram)[columns])
    if not df or not total > 1e-12 * gram[square, square]:
        return None
    statistic = row_count * explained / total
    excess_explained = max(explained - 2.5 * df / row_count * total, 0)
    return Diagnostic(statistic, chdtrc(df, statistic), math.sqrt(excess_explained / row_count), df)


def run_reset_test(residuals: ResidualStatistics) -> Diagnostic | None:
    """Ramsey's F test of adding fitted² and fitted³, as lmtest's resettest. The size is the share of RSS removed."""
    return residuals.added_variables.test_added(FITTED_POWER_INDICES)


def run_square_tests(residuals: ResidualStatistics) -> dict[str, Diagnostic]:
    """Return the F test of adding the square of each numeric column."""
    indexed_names = enumerate(residuals.squared_columns, len(FITTED_POWER_INDICES))
    return {name: test for index, name in indexed_names if (test := residuals.added_variables.test_added([index]))}


def run_jarque_bera(residuals: ResidualStatistics) -> NormalityTest:
    """The size is sqrt(skewness² + kurtosis² / 4)."""
    sums, row_count = residuals.powers, residuals.powers.rows
    mean, second, third, fourth = (
        float(power_sum) / row_count for power_sum in (sums.first, sums.second, sums.third, sums.fourth)
    )
    variance = (second - mean**2) or math.nan
    skewness = (third - 3 * mean * second + 2 * mean**3) / abs(variance) ** 1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2 - 3
    size = math.hypot(skewness, kurtosis / 2)
    statistic = row_count * size**2 / 6
    return NormalityTest(Diagnostic(statistic, math.exp(-statistic / 2), size, 2), skewness, kurtosis)


def run_durbin_watson(equations: NormalEquations, residuals: ResidualStatistics) -> Diagnostic | None:
    """The size is 1 - d / E(d), about the lag-1 autocorrelation of the errors; p is two-sided.

    E(d) is below or above 2 according to the autocorrelation of the design columns. In small samples p is exact, as in
    lmtest's dwtest; otherwise it comes from the normal limit.
    """
    df = equations.rows - equations.factor.rank
    if residuals.squared_differences is None or df < 2:
        return None
    statistic = residuals.squared_differences.residuals / residuals.powers.second
    expected = (2 * (equations.rows - 1) - residuals.squared_differences.coordinates) / df
    correlation = 1 - statistic / expected
    if residuals.sampled.coordinates is None:
        return Diagnostic(statistic, math.erfc(abs(correlation) * math.sqrt(df / 2)), correlation)
    lower_tail = _compute_durbin_watson_cdf(statistic, residuals.sampled.coordinates)
    return Diagnostic(statistic, max(2 * min(lower_tail, 1 - lower_tail), 0.0), correlation)


def _compute_durbin_watson_cdf(statistic: float, coordinates: np.ndarray) -> float:
    """Return P(d < `statistic`), the probability that a normal quadratic form is negative, by Imhof (1961)."""
    rank, step = len(coordinates), 0.05
    residual_basis = np.linalg.qr(coordinates.T, mode="complete").Q[:, rank:]  # the orthogonal complement of the design
    differences = np.diff(residual_basis, axis=0)
    weights = np.linalg.eigvalsh(differences.T @ differences) - statistic
    scaled = np.exp(np.arange(-35, 35, step))[:, None] * weights
    integrand = np.sin(np.arctan(scaled).sum(axis=1) / 2) * np.exp(-np.log1p(scaled**2).sum(axis=1) / 4)
    return 0.5 - float(integrand.sum()) * step / math.pi
