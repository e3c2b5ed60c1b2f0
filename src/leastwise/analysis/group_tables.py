"""Tables of per-group fits, and the heterogeneity of their coefficients."""

import numpy as np
import polars as pl

from leastwise.fitting.fit import FitResult
from leastwise.fitting.grouped_fitting import format_group_label, generate_group_notes
from leastwise.fitting.notes import collect_data_notes, generate_validation_notes
from leastwise.fitting.prediction import RowNote
from leastwise.fitting.prediction_table import join_row_notes
from leastwise.fitting.statistics import compute_t_tests
from leastwise.fitting.tables import build_nullable_table
from leastwise.formatting import format_count
from leastwise.formula.evaluate import FITTED, invert_response
from leastwise.results.group_fits import GroupFits
from leastwise.results.inference import check_level
from leastwise.sources.names import deduplicate_names

_MAX_NOTES, _MAX_NAMED_GROUPS = 8, 3


def tabulate_group_coefficients(groups: GroupFits, level: float) -> pl.DataFrame:
    check_level(level)
    terms = pl.Series(groups.design.names)
    group_indices = np.repeat(np.arange(len(groups)), len(terms))
    estimates = groups.estimates.T.ravel()
    std_errors = groups.errors.T.ravel()
    tests = compute_t_tests(
        estimates, std_errors, groups.fits.df_resid[group_indices], groups.compute_critical_values(level)[group_indices]
    )
    statistics = build_nullable_table(term=terms.gather(np.tile(np.arange(len(terms)), len(groups))), **tests)
    return _prepend_group_labels(groups, group_indices, statistics)


def tabulate_group_statistics(groups: GroupFits) -> pl.DataFrame:
    fits = groups.fits
    statistics = build_nullable_table(
        n=fits.rows,
        r2=np.maximum(1 - fits.rss / groups.squares, 0),
        rmse=np.sqrt(fits.rss / fits.weights),
        sigma=fits.sigma,
        note=join_row_notes([RowNote(*note) for note in generate_group_notes(groups)], len(groups)),
    )
    return _prepend_group_labels(groups, np.arange(len(groups)), statistics)


def tabulate_heterogeneity(fit: FitResult, groups: GroupFits) -> pl.DataFrame:
    """Summarise each coefficient over the groups in which it is estimable and comparable.

    Estimates differ by sampling error, more so in small groups. `real_sd` is the between-group standard deviation
    net of that error (Paule and Mandel, 1982), and p tests that it is 0 (Cochran's Q).
    """
    rows = []
    for i, name in enumerate(groups.design.names):
        is_comparable = ~np.isnan(groups.estimates[i]) & ~groups.aliased_mask[i]
        estimates, std_errors = groups.estimates[i, is_comparable], groups.errors[i, is_comparable]
        quantiles = np.quantile(estimates, [0, 0.1, 0.5, 0.9, 1]) if len(estimates) else np.full(5, np.nan)
        heterogeneity = _estimate_heterogeneity(estimates, std_errors, groups.fits.df_resid[is_comparable])
        rows.append((name, len(estimates), float(fit.predictor.coefficients[i]), *quantiles.tolist(), *heterogeneity))
    column_names = ["term", "groups", "pooled", "least", "10%", "median", "90%", "greatest", "real_sd", "p"]
    return pl.DataFrame(rows, column_names, orient="row").fill_nan(None)


def _estimate_heterogeneity(estimates: np.ndarray, std_errors: np.ndarray, df: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import brentq
    from scipy.special import chdtrc, ndtri, stdtr

    is_usable = (std_errors > 0) & (df > 4)
    estimates, std_errors, df = estimates[is_usable], std_errors[is_usable], df[is_usable]
    if len(estimates) < 2:
        return np.nan, np.nan
    unit = float(np.median(std_errors))
    estimates = estimates / unit
    variances = (std_errors / unit) ** 2

    def standardize_deviations(tau: float) -> np.ndarray:
        weights = 1 / (variances + tau**2)
        return (estimates - weights @ estimates / weights.sum()) * np.sqrt(weights)

    def compute_excess_q(tau: float) -> float:
        # The standard errors are estimated, so in a small group t has a larger variance than a standard normal.
        share = variances / (variances + tau**2)
        expected = np.mean(1 + 2 * share**2 / (df - 2)) * (len(df) - 1)
        return float(standardize_deviations(tau) @ standardize_deviations(tau) - expected)

    tau = brentq(compute_excess_q, 0, 2 * np.ptp(estimates), xtol=1e-9, maxiter=500) if compute_excess_q(0) > 0 else 0.0
    z = ndtri(np.maximum(stdtr(df, -np.abs(standardize_deviations(0))), 1e-300))
    return tau * unit, float(chdtrc(len(z) - 1, z @ z))


def collect_grouped_fit_notes(fit: FitResult, groups: GroupFits) -> tuple[str, ...]:
    indexed_notes = sorted(
        ((np.flatnonzero(mask), text) for mask, text in generate_group_notes(groups)), key=lambda note: -len(note[0])
    )
    messages = []
    for group_indices, text in indexed_notes[:_MAX_NOTES]:
        if len(group_indices):
            labels = [format_group_label(groups, int(group_index)) for group_index in group_indices[:_MAX_NAMED_GROUPS]]
            ellipsis = "; ..." if len(group_indices) > _MAX_NAMED_GROUPS else ""
            messages.append(
                f"In {format_count(len(group_indices), 'group')} ({'; '.join(labels)}{ellipsis}): "
                f"{text[0].lower()}{text[1:]}"
            )
    if any(len(group_indices) for group_indices, _ in indexed_notes[_MAX_NOTES:]):
        messages.append("The table of groups has more such notes.")
    spec = groups.design.spec
    if spec.has_transform_state:
        messages.append("What the formula learns, such as knots, means and pools, comes from all the groups together.")
    if spec.lags and spec.timeline and not spec.timeline.panel:
        messages.append("The rows are one series, so a lag may come from a row of another group.")
    subject, inverse_expr = invert_response(spec.response)
    if inverse_expr != FITTED:
        messages.append(f"The fits are of {spec.response.label}; predictions are for the median of {subject.label}.")
    return *collect_data_notes(fit), *messages, *generate_validation_notes(fit)


def _prepend_group_labels(groups: GroupFits, group_indices: np.ndarray, statistics: pl.DataFrame) -> pl.DataFrame:
    """Prepend the grouping columns, renaming any whose name collides with a column of `statistics`."""
    names = deduplicate_names([*statistics.columns, *groups.sums.labels.columns])[statistics.width :]
    labels = [values.gather(group_indices).alias(name) for name, values in zip(names, groups.names, strict=True)]
    return pl.DataFrame(labels).hstack(statistics)
