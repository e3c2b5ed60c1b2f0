"""User-facing notes about a fit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from leastwise.design.columns import format_knots
from leastwise.design.effect_levels import format_effect
from leastwise.fitting.checks import describe_dropped_rows
from leastwise.fitting.fit import FitResult
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.fitting.prediction import evaluate_at_fitted
from leastwise.formatting import format_compact_number, format_count, format_list, format_percent, quote_text
from leastwise.formula.evaluate import FITTED, invert_response
from leastwise.formula.functions import get_log_base
from leastwise.formula.splines import SplineCall


def collect_notes(fit: FitResult) -> tuple[str, ...]:
    return (
        *collect_data_notes(fit),
        *fit.solution.notes,
        *(fit.inference.covariance.notes if fit.inference else ()),
        *_generate_spline_and_offset_notes(fit),
        *_generate_penalty_notes(fit),
        *_generate_fixed_effect_notes(fit),
        *_generate_fit_notes(fit),
        *generate_validation_notes(fit),
    )


def collect_data_notes(fit: FitResult) -> tuple[str, ...]:
    return *(remark.text for remark in fit.remarks), *_generate_row_notes(fit)


def _generate_row_notes(fit: FitResult) -> Iterator[str]:
    row_counts, spec, used_row_count = fit.row_counts, fit.design.spec, fit.equations.rows
    if row_counts.read > used_row_count:
        yield (
            f"Left out {row_counts.read - used_row_count:,} of {format_count(row_counts.read, 'row')}: "
            f"{describe_dropped_rows(row_counts)}."
        )
    if row_counts.imputed:
        imputed_counts = sorted(row_counts.imputed.items(), key=lambda item: (-item[1], item[0]))
        column_list = format_list(
            f"{quote_text(name)} ({format_count(row_count, 'row')})" for name, row_count in imputed_counts
        )
        fill_description = "mean and a missing() term" if spec.imputes else "median"
        yield (
            f"Filled the gaps in {column_list}: numbers get their {fill_description}, "
            "and categories the level (missing)."
        )
    numeric = (*spec.response.columns, *spec.numeric_inputs)
    if date_names := [quote_text(name) for name in numeric if spec.column_types[name] == "date"]:
        yield (
            f"Dates in {format_list(date_names)} count as days since 1970-01-01, "
            "and times (h:mm) as fractions of a day."
        )
    for text, factor in spec.categories.items():
        levels = fit.design.levels[text]
        if len(levels) == 1:
            yield f"{factor.label} is {quote_text(levels[0])} in every row used, so it explains nothing."
        elif factor.op == "column" and len(levels) > max(used_row_count / 2, 5):
            yield (
                f"{factor.label} is a category of {len(levels):,} levels in {used_row_count:,} rows. "
                "If it holds numbers or dates, their spelling was not recognised."
            )


def _generate_spline_and_offset_notes(fit: FitResult) -> Iterator[str]:
    spec = fit.design.spec
    for spline in spec.splines:
        call = SplineCall.from_expr(spline)
        knots = format_knots(spec, spline)
        if len(knots) <= call.pieces:
            cause = "some knots given lie outside its values" if call.inner_knots else "it has few distinct values"
            yield f"{spline.label} has only the knots {format_list(knots, most=12)}, since {cause}."
    if spec.approximate_splines:
        yield (
            f"The knots of {format_list(spec.approximate_splines)} come from a sketch of the rows, so they are close "
            "to the quantiles but not exact."
        )
    if spec.offsets:
        offsets = format_list(offset.label for offset in spec.offsets)
        yield f"The model adds {offsets} as it stands, with no coefficient. R² and F are of what that leaves."


def find_unused_columns(fit: FitResult) -> list[str]:
    """Return the predictor columns that a penalty or subset selection eliminated from the model."""
    if fit.solution.alpha is None and not fit.solution.chose_terms:
        return []
    estimates = np.nan_to_num(fit.predictor.coefficients)
    active_terms = [term for term in fit.design.terms if estimates[term.columns].any()]
    used_columns = {name for term in active_terms for name in term.inputs}
    return [name for name in fit.equations.statistics.spec.predictors if name not in used_columns]


def _generate_penalty_notes(fit: FitResult) -> Iterator[str]:
    if fit.solution.alpha is not None and (unused := find_unused_columns(fit)):
        predictor_count = len(fit.design.spec.predictors)
        kept_text = f"{predictor_count - len(unused):,} of {format_count(predictor_count, 'column')}"
        yield f"The penalty kept {kept_text}, and set to 0 the coefficients of {format_list(unused, most=12)}."


def _generate_fixed_effect_notes(fit: FitResult) -> Iterator[str]:
    if fit.predictor.effects is None:
        return
    for components in fit.predictor.effects.components:
        pair = format_list(
            format_effect(fit.design.spec.effects[effect_index])
            for effect_index in sorted((components.first, components.second))
        )
        yield (
            f"The levels of {pair} form {components.of_second.max() + 1:,} connected sets, "
            "and compare only within a set."
        )


def _generate_fit_notes(fit: FitResult) -> Iterator[str]:
    response, inference = fit.design.spec.response, fit.inference
    if not fit.equations.overall.baseline:
        yield f"{response.label} is constant, so there is nothing to explain: R², t and p are undefined."
    elif not fit.equations.baseline:
        yield f"The effects account for all of {response.label}, so t and p are undefined."
    elif inference and not inference.df_resid:
        yield "There are as many coefficients as rows, so the fit is exact and its uncertainty is undefined."
    elif not fit.predictor.rss:
        yield "The fit is exact to rounding, so t and p are undefined. Is the target computed from these columns?"
    if not fit.equations.intercept:
        yield "With no intercept, R² is measured from zero, as in R; r2_centered compares with models that have one."
    if inference and not inference.covariance.is_classical:
        is_undefined = np.isnan(inference.compute_variances(inference.directions)) & ~fit.predictor.left_out
        is_undefined[: fit.design.reported_columns.start] = is_undefined[list(fit.predictor.active_bound_indices)] = (
            False
        )
        if is_undefined.any():
            names = format_list(fit.design.names[i] for i in np.flatnonzero(is_undefined))
            yield f"The standard errors of {names} are undefined: these rows cannot show their variance."
    subject, inverse_expr = invert_response(response)
    if fit.predictor.limits is not None:
        low, high = (
            format_compact_number(limit, 4)
            for limit in evaluate_at_fitted(fit.predictor.inverse_transform, np.array(fit.predictor.limits))
        )
        yield f"Predictions are kept between {low} and {high}, since a model can stray far where it had no rows."
    if fit.predictor.log_bias_correction is not None:
        yield (
            f"The fit is of {response.label}. Predictions are of the mean of {subject.label}: the log is undone, and "
            f"multiplied by {format_compact_number(math.exp(fit.predictor.log_bias_correction), 4)} "
            "so that they add up to the true total."
        )
    elif inverse_expr != FITTED:
        statistic_name = "median" if fit.predictor.quantile is None else "same quantile"
        yield (
            f"The fit is of {response.label}; "
            f"predictions and their scores are for the {statistic_name} of {subject.label}."
        )
    if fit.smearing and fit.smearing.is_reliable:
        is_ratio = get_log_base(response) and subject == response.args[0] and fit.smearing.average > 1
        increase_text = f", which is {format_percent(fit.smearing.average - 1)} higher" if is_ratio else ""
        yield f"For totals, predict the mean of {subject.label}{increase_text}: predict --mean (in Python, mean=True)."
    elif fit.smearing:
        yield (
            f"Do not rely on this model for the mean of {subject.label}: on its own rows, the means add up to "
            f"{format_percent(fit.smearing.total, 3)} of the true total. See check for rows that it misses by far, or "
            "curves."
        )


def generate_validation_notes(fit: FitResult) -> Iterator[str]:
    if (metrics := fit.validation) is None:
        return
    clusters = fit.design.spec.clusters if metrics.since is None and not metrics.splits_clusters else ()
    cluster_clause = f", which kept each cluster of {quote_text(clusters[0])} whole" if clusters else ""
    yield (
        f"After the {metrics.method}{cluster_clause}, "
        f"the model shown was fitted on all {format_count(fit.equations.rows, 'row')}."
    )
    if metrics.unscored:
        yield describe_unscored_rows(metrics, clusters)
    if metrics.rmse is not None and metrics.naive_rmse is not None and metrics.naive_rmse < metrics.rmse:
        advice = "" if fit.design.spec.lags else " Where it will be known, add it with lag(), or fit the diff()."
        yield f"Guessing {metrics.naive} misses the held-out rows by less than the model does.{advice}"
    if metrics.dominant:
        yield metrics.dominant


def describe_unscored_rows(metrics: ValidationMetrics, clusters: Sequence[str]) -> str:
    prefix = format_count(metrics.unscored, "held-out row") + " could not" if metrics.n else "No held-out row could"
    if metrics.since is not None and metrics.unseen:
        names = format_list(map(quote_text, metrics.unseen), word="or")
        return f"{prefix} be scored, for a level of {names} that the earlier periods lacked."
    if not metrics.unseen:
        return f"{prefix} be scored, for a combination of values that the other rows lacked."
    if clusters and metrics.unscored > metrics.n:
        name = quote_text(metrics.unseen[0])
        return (
            f"{prefix} be scored: each cluster of {quote_text(clusters[0])} is held out whole, so its levels of "
            f"{name} are new to the model. To test on new clusters, leave {name} out of the formula; to test on new "
            "rows of known clusters, validate without cluster."
        )
    return (
        f"{prefix} be scored, for a level of {format_list(map(quote_text, metrics.unseen), word='or')} "
        "that the other rows lacked."
    )
