"""The coefficient table and the fit statistics, with the conventions of R's lm."""

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from leastwise.design.effect_levels import format_effect, format_level_names
from leastwise.errors import LeastwiseError
from leastwise.fitting.fit import FitResult
from leastwise.fitting.tables import build_nullable_table, to_finite_or_none
from leastwise.results.inference import Inference, check_level
from leastwise.results.predictor import Predictor
from leastwise.sources.names import deduplicate_names
from leastwise.sufficient_statistics.normal_equations import INTERCEPT


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How well the model fits the rows that it was fitted on, on the model's scale. None is undefined."""

    n: int
    df_model: int | None = None
    df_resid: int | None = None
    r2: float | None  # about zero, not the mean, if there is no intercept
    r2_centered: float | None
    r2_within: float | None = None  # after removing the fixed effects
    adj_r2: float | None = None  # 1 - (1 - R²)(n - intercept) / df_resid
    rss: float
    sigma: float | None = None  # sqrt(RSS / df_resid)
    rmse: float  # sqrt(RSS / n), where n is the sum of the weights if there are any
    cost: float  # J = RSS / 2n, likewise
    f: float | None = None
    f_p: float | None = None
    loglik: float | None = None
    aic: float | None = None  # sigma counts as a parameter
    bic: float | None = None


def compute_fit_statistics(fit: FitResult) -> Stats:
    stats = _compute_predictor_statistics(fit.predictor)
    return stats if fit.inference is None else _add_inference_statistics(stats, fit.inference)


def _compute_predictor_statistics(predictor: Predictor) -> Stats:
    equations, rss = predictor.equations, predictor.rss

    def compute_r2(deviation: float) -> float | None:
        if not deviation or predictor.quantile is not None:  # a quantile fit does not estimate the mean
            return None
        r2 = 1 - rss / (equations.weight * deviation**2)
        return 0.0 if abs(r2) < 1e-13 else r2  # rounding, where every slope is 0

    return Stats(
        n=equations.rows,
        r2=compute_r2(equations.overall.baseline),
        r2_centered=compute_r2(equations.overall.target.deviation),
        r2_within=compute_r2(equations.baseline) if predictor.design.spec.effects else None,
        rss=rss,
        rmse=math.sqrt(rss / equations.weight),
        cost=rss / (2 * equations.weight),
    )


def _add_inference_statistics(stats: Stats, inference: Inference) -> Stats:
    equations, row_count = inference.predictor.equations, stats.n
    rotated_target = inference.predictor.coordinates[equations.design.slopes]
    explained = float(rotated_target @ rotated_target)
    test = inference.compute_wald_test(np.eye(inference.rank)[equations.design.slopes], rotated_target)
    stats = replace(
        stats,
        df_model=len(rotated_target) - len(inference.predictor.active_bound_indices),
        df_resid=inference.df_resid,
        sigma=to_finite_or_none(inference.sigma),
        f=to_finite_or_none(test.f),
        f_p=to_finite_or_none(test.p),
    )
    is_decomposable = equations.is_projection and inference.predictor.is_least_squares
    if is_decomposable and stats.r2 is not None and explained + stats.rss:
        r2 = explained / (explained + stats.rss)  # avoids cancellation when R² is small
        stats = replace(stats, r2=r2, r2_centered=r2 if equations.intercept else stats.r2_centered)
    if inference.predictor.loss is not None:
        return stats
    if stats.r2 is not None and inference.df_resid:
        stats = replace(stats, adj_r2=1 - (1 - stats.r2) * (row_count - int(equations.intercept)) / inference.df_resid)
    if stats.rss and inference.df_resid and not equations.design.spec.instruments:
        loglik = equations.compute_log_likelihood(stats.rss)
        parameter_count = inference.predictor.estimated_count + equations.absorbed + 1
        aic, bic = (penalty * parameter_count - 2 * loglik for penalty in (2, math.log(row_count)))
        stats = replace(stats, loglik=loglik, aic=aic, bic=bic)
    return stats


def build_coefficient_table(fit: FitResult, level: float = 0.95) -> pl.DataFrame:
    return build_full_coefficient_table(fit, level)[fit.design.reported_columns]


def build_full_coefficient_table(fit: FitResult, level: float) -> pl.DataFrame:
    """Return the coefficient table with a row for each design column, then for each `solution.redundant` name."""
    inference = fit.inference
    dropped_count = len(fit.solution.redundant)
    estimates = np.pad(fit.predictor.coefficients, (0, dropped_count), constant_values=np.nan)
    variances = np.full(len(estimates), np.nan)
    if inference is not None:
        variances[: len(fit.design.names)] = inference.compute_variances(inference.directions)
    return build_nullable_table(
        term=[*fit.design.names, *fit.solution.redundant],
        **compute_inference_columns(inference, estimates, variances, level),
    )


def build_covariance_table(fit: FitResult) -> pl.DataFrame:
    """Return the covariance matrix of the coefficients, using the fit's covariance type."""
    inference = fit.require_inference("A covariance matrix")
    names = fit.design.names[fit.design.reported_columns]
    directions = inference.directions[fit.design.reported_columns]
    if inference.covariance.is_classical:
        matrix = inference.sigma**2 * (directions @ directions.T)
    else:
        matrix = inference.covariance.compute_covariances(directions)
    is_undefined = (
        np.isnan(inference.compute_variances(directions)) | fit.predictor.left_out[fit.design.reported_columns]
    )
    matrix[is_undefined] = matrix[:, is_undefined] = np.nan
    return build_nullable_table(
        **dict(zip(deduplicate_names(["term", *names]), [names, *(matrix + matrix.T) / 2], strict=True))
    )


def build_fixed_effect_table(fit: FitResult) -> pl.DataFrame:
    effects, spec = fit.predictor.effects, fit.design.spec
    if effects is None:
        raise LeastwiseError("The model has no absorbed effects. Put them behind a bar: y ~ x | firm.")
    tables = []
    estimates = effects.normalise_to_reference_levels(fit.predictor.coefficients[INTERCEPT])
    for effect, levels, effect_estimates in zip(spec.effects, spec.levels, estimates, strict=True):
        level_labels = pl.DataFrame(
            [format_level_names(levels.labels[name], spec.column_types[name]) for name in effect]
        )
        level = pl.concat_str(pl.all(), separator=":")
        tables.append(
            level_labels.select(effect=pl.lit(format_effect(effect)), level=level, estimate=pl.Series(effect_estimates))
        )
    return pl.concat(tables)


def build_instrument_test_table(fit: FitResult) -> pl.DataFrame | None:
    schema = {"test": str, "term": str, "statistic": float, "df_num": int, "df_den": int, "p": float}
    rows = [[getattr(test, name) for name in schema] for test in fit.solution.instruments]
    return pl.DataFrame(rows, schema, orient="row") if rows else None


def compute_inference_columns(
    inference: Inference | None, estimates: np.ndarray, variances: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    """Return the table columns for t tests of `estimates` against 0, with confidence limits at `level`."""
    check_level(level)
    df, critical_value = (inference.df, inference.compute_critical_value(level)) if inference else (math.nan, math.nan)
    return compute_t_tests(estimates, np.where(np.isnan(estimates), np.nan, np.sqrt(variances)), df, critical_value)


def compute_t_tests(
    estimates: np.ndarray, standard_errors: np.ndarray, df: np.ndarray | float, critical_value: np.ndarray | float
) -> dict[str, np.ndarray]:
    from scipy.special import stdtr

    positive_errors = np.where(standard_errors > 0, standard_errors, np.nan)
    t = estimates / positive_errors
    return {
        "estimate": estimates,
        "std_error": standard_errors,
        "t": t,
        "p": 2 * stdtr(df, -np.abs(t)),
        "lower": estimates - critical_value * standard_errors,
        "upper": estimates + critical_value * standard_errors,
    }
