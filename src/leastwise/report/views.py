"""Model summaries for the terminal and for notebooks."""

import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.effect_levels import format_effect
from leastwise.design.keys import ONE, ColumnKey
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.fitting.fit import FitResult
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.fitting.notes import collect_notes
from leastwise.fitting.statistics import build_coefficient_table, build_instrument_test_table, compute_fit_statistics
from leastwise.formatting import (
    escape_unprintable,
    format_compact_number,
    format_count,
    format_list,
    format_number,
    format_p_clause,
    format_percent,
    format_to_error_precision,
)
from leastwise.formula.evaluate import invert_response
from leastwise.report.grid import DisplayTable
from leastwise.report.term_table import build_term_table
from leastwise.results.loss import PinballLoss, PinballScores

WIDTH = 100
_MAX_EQUATION_TERMS = 8
_COLUMNS_IN_DATA_UNITS = ("estimate", "std_error", "lower", "upper")
_BARS = " ▁▂▃▄▅▆▇█"


def wrap_text(text: str, first: str = "", later: str = "  ") -> str:
    return textwrap.fill(
        escape_unprintable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def format_bullets(sentences: Iterable[object]) -> str:
    return "\n".join(wrap_text(str(sentence), "- ") for sentence in sentences)


def format_equation(fit: FitResult) -> str:
    design, estimates = fit.design, fit.predictor.coefficients
    column_indices = np.flatnonzero(np.abs(estimates) > 0)
    column_indices = column_indices[column_indices >= design.reported_columns.start]
    shown_indices = (
        column_indices if len(column_indices) <= _MAX_EQUATION_TERMS + 1 else column_indices[: _MAX_EQUATION_TERMS - 2]
    )
    right_side = ""
    for i in shown_indices:
        if right_side:
            right_side += " - " if estimates[i] < 0 else " + "
        elif estimates[i] < 0:
            right_side = "-"
        right_side += format_number(abs(estimates[i]))
        if design.keys[i] != ColumnKey(ONE):
            right_side += f"·{design.names[i]}"
    if len(shown_indices) < len(column_indices):
        right_side += f" + {format_count(len(column_indices) - len(shown_indices), 'more term')}"
    extra_terms = [
        *(offset.label for offset in design.spec.offsets),
        *(f"[{format_effect(effect)}]" for effect in design.spec.effects),
    ]
    right_side = " + ".join(filter(None, [right_side, *extra_terms]))
    return f"{design.spec.response.label} = {right_side or 0}"


def coefficient_grid(fit: FitResult, level: float = 0.95, round_to_error: bool = False) -> DisplayTable:
    """With `round_to_error`, round values to the precision that their standard errors support."""
    frame = build_coefficient_table(fit, level)
    table = DisplayTable.from_frame(
        frame if fit.inference else frame.select("term", "estimate"), {"t": _format_t_statistic}
    )
    if round_to_error and fit.inference:
        rows = [
            [
                format_to_error_precision(row[name], row["std_error"]) if name in _COLUMNS_IN_DATA_UNITS else cell
                for name, cell in zip(row, cells, strict=True)
            ]
            for row, cells in zip(frame.to_dicts(), table.rows, strict=True)
        ]
        table = replace(table, rows=rows)
    titles = ["term", "estimate", "std. error", "t", "p", f"{100 * level:g}% from", "to"]
    return DisplayTable(titles[: len(table.header)], table.rows, table.is_text_column)


def build_main_table(fit: FitResult, level: float = 0.95) -> DisplayTable:
    return build_term_table(fit) if isinstance(fit.estimator, Shrinkage) else coefficient_grid(fit, level)


def build_instrument_table(fit: FitResult) -> DisplayTable | None:
    tests = build_instrument_test_table(fit)
    if tests is None:
        return None
    if fit.covariance_type is not CovarianceType.CLASSICAL:
        tests = tests.with_columns(pl.col("test").replace("Sargan", "Sargan (Hansen's J)"))
    return DisplayTable.from_frame(
        tests, {"term": lambda term: term or "", "df_den": lambda df: f"{df:,}" if df else ""}
    )


def _format_t_statistic(t: float | None) -> str:
    return f"{t:,.1f}" if t is not None and abs(t) < 1e6 else format_number(t, 2)


def _format_r2(r2: float | None) -> str:
    if r2 is None or r2 < -100:
        return format_number(r2)
    return f"{r2:.4f}" if r2 < 0.9999 else f"{r2:.8f}".rstrip("0").rstrip(".")


def _format_pinball_metrics(metrics: PinballScores) -> str:
    return f"pinball loss {format_number(metrics.loss)}, {_format_share_below(metrics)}"


def _format_share_below(metrics: PinballScores) -> str:
    tied = f" and {format_percent(metrics.tied, 3)} on it" if metrics.tied > 0.005 else ""
    return f"{format_percent(metrics.below, 3)} of the rows below the fit{tied}"


def format_metrics(metrics: ValidationMetrics) -> str:
    unscored_note = f" ({metrics.unscored:,} not scored)" if metrics.unscored else ""
    errors = f"RMSE {format_number(metrics.rmse)}, MAE {format_number(metrics.mae)}, R² {_format_r2(metrics.r2)}"
    if metrics.pinball:
        errors = _format_pinball_metrics(metrics.pinball) + ","
    return f"{errors} on {format_count(metrics.n, 'row')}{unscored_note}"


def format_overview(fit: FitResult) -> str:
    """Return a non-technical summary of the goodness of fit."""
    stats = compute_fit_statistics(fit)
    response = fit.design.spec.response
    metrics = fit.validation
    if quantile := fit.predictor.quantile:
        subject = invert_response(response).subject.label
        message = f"The model gives the value of {subject} that {format_percent(quantile, 4)} of like rows fall below."
        if metrics and metrics.pinball:
            message += f" Of rows that it had not seen, {format_percent(metrics.pinball.below, 3)} did."
        return message
    if fit.predictor.loss and stats.sigma is not None:
        message = (
            f"Outliers aside, the model typically misses {response.label} by {format_compact_number(stats.sigma)}."
        )
        if metrics and metrics.n:
            message += (
                " On rows that it had not seen, outliers included, its average miss is "
                f"{format_compact_number(metrics.mae)}."
            )
        return message
    if stats.r2_centered is None:
        return ""
    subject = "The model, with its effects," if fit.design.spec.effects else "The model"
    message = (
        f"{subject} accounts for {format_percent(max(stats.r2_centered, 0), 3)} of the variation in "
        f"{fit.design.spec.explained}"
    )
    if not metrics or not metrics.n:
        return (
            f"{message}, and typically misses it by {format_compact_number(stats.rmse)}, "
            "in the rows that it was fitted on."
        )
    holdout_description = "rows that it had not seen" if metrics.since is None else "later periods than it had seen"
    mean_baseline = "always guessing the mean" if metrics.since is None else "guessing the mean so far"
    naive_baseline = (
        f" and {format_compact_number(metrics.naive_rmse)} for guessing {metrics.naive}" if metrics.naive else ""
    )
    # In-sample R² is optimistically biased after model selection, so omit it.
    prefix = (
        f"On {holdout_description}, the model"
        if isinstance(fit.estimator, Shrinkage)
        else f"{message}. On {holdout_description}, it"
    )
    return (
        f"{prefix} typically misses {invert_response(response).subject.label} by "
        f"{format_compact_number(metrics.rmse)}, against "
        f"{format_compact_number(metrics.baseline_rmse)} for {mean_baseline}{naive_baseline}."
    )


def format_legend(fit: FitResult, level: float, by_term: bool = False) -> str:
    """Return definitions of the statistics in the coefficient table and the details."""
    target, quantile = fit.design.spec.response.label, fit.predictor.quantile
    if quantile:
        target = f"the {quantile:g} quantile of {target}"
    message = [f"An estimate is the change in {target} for one more unit of its term, with the others held equal."]
    if fit.design.spec.categories:
        message.append("That of a [level] compares it with the level that is not listed.")
    if fit.design.spec.splines:
        message.append("That of a spline's [knot] is the curve's height there, less that at the lowest value.")
    if by_term:
        message = [
            f"A term moves {target} up or down by about its reach, and a line by its figure for each unit, with "
            "the others held equal."
        ]
    if fit.inference:
        message.append(
            f"The std. error is its uncertainty, t its size in those errors, and the {100 * level:g}% interval its "
            "plausible range. p is the chance of so large a t if the term had no effect"
            + ("." if fit.predictor.active_bound_indices else "; F tests all terms at once.")
        )
    if quantile:
        message.append(
            f"The pinball loss is the average miss, with {quantile:g} of each one above and {1 - quantile:g} "
            "of each below."
        )
        return " ".join(message)
    message.append("R² is the share of the variation accounted for, RMSE a typical miss, and cost J half its square.")
    if fit.design.spec.effects:
        message.append("The R² within is the share of what the effects leave.")
    if fit.design.spec.instruments:
        message.append(
            "The first stage tests that the instruments move a term, Wu-Hausman that it needs them, and Sargan, with a "
            "small p, that they disagree."
        )
    if fit.validation:
        message.append("MAE is the average miss.")
    if fit.gaussian_inference:
        message.append("sigma is the RMSE allowing for the terms fitted.")
    elif fit.inference:
        message.append(
            "Outliers weigh heavily on those, but not on sigma, which is the typical miss of the other rows."
        )
    if fit.least_squares and not fit.design.spec.instruments:
        message.append("Between models, a lower AIC or BIC is better.")
    return " ".join(message)


def build_basic_details(fit: FitResult, method: str) -> dict[str, str]:
    spec, used_row_count = fit.design.spec, fit.equations.rows
    if spec.weights:
        method += f", weighted by {spec.weights}"
    if spec.frequencies:
        method += f", with rows repeated by {spec.frequencies}"
    dropped_count = f"{fit.row_counts.read - used_row_count:,}" if fit.row_counts.read > used_row_count else "none"
    return {"Method": method, "Rows": f"{used_row_count:,} used, {dropped_count} left out"}


def render_details_text(lines: Mapping[str, str]) -> str:
    return "\n".join(wrap_text(line, f"{title:<10}", " " * 10) for title, line in lines.items())


def render_details_html(lines: Mapping[str, str]) -> str:
    return "<br>".join(f"<b>{title}</b> {escape_html(line)}" for title, line in lines.items())


def build_details(fit: FitResult) -> dict[str, str]:
    stats = compute_fit_statistics(fit)
    inference = fit.inference
    spec = fit.design.spec
    within = "" if stats.r2_within is None else f", within {_format_r2(stats.r2_within)}"
    adjusted = "" if stats.adj_r2 is None else f" (adjusted {_format_r2(stats.adj_r2)})"
    lines = build_basic_details(fit, fit.solution.title)
    lines["Fit"] = (
        f"R² {_format_r2(stats.r2)}{adjusted}{within}, RMSE {format_number(stats.rmse)}, cost J "
        f"{format_number(stats.cost)}"
    )
    if isinstance(loss := fit.predictor.loss, PinballLoss):
        lines["Fit"] = _format_pinball_metrics(loss.scores) if loss.scores else "exact"
    if spec.effects:
        effects = zip(spec.effects, spec.levels, strict=True)
        lines["Effects"] = format_list(
            f"{format_effect(effect)} ({format_count(len(levels), 'level')})" for effect, levels in effects
        )
    if timeline := spec.timeline:
        steps = f"by {timeline.period.name}" if timeline.period else "at uneven steps"
        lines["Time"] = format_list(timeline.columns) if timeline.within else f"{timeline.time}, {steps}"
        if timeline.panel:
            lines["Time"] += f", within {timeline.panel}"
    if inference and inference.df_resid:
        kind, df = inference.covariance.name, inference.df
        sigma = "" if fit.predictor.quantile else f", sigma {format_number(stats.sigma)}"
        lines["Errors"] = f"{kind}, {df:,.0f} degrees of freedom{sigma}"
    if stats.f is not None:
        test = f"F {format_number(stats.f)}, {format_p_clause(stats.f_p)}"
        lines["Overall"] = (
            test if stats.aic is None else f"{test}, AIC {format_number(stats.aic)}, BIC {format_number(stats.bic)}"
        )
    if fit.validation and not fit.validation.n:
        lines["Held out"] = f"no row could be scored, by {fit.validation.method}; a note says why"
    elif fit.validation:
        lines["Held out"] = f"{format_metrics(fit.validation)}, by {fit.validation.method}"
    return lines


def render_model_text(fit: FitResult, level: float = 0.95) -> str:
    is_by_term = isinstance(fit.estimator, Shrinkage)
    formula = wrap_text(textwrap.shorten(fit.design.spec.formula, 30 * WIDTH, placeholder=" ..."))
    details = render_details_text(build_details(fit) | {"Key": format_legend(fit, level, is_by_term)})
    overview = wrap_text(format_overview(fit), later="")
    if is_by_term:  # the formula is long and less informative than the table, so it comes last
        parts = [overview, build_term_table(fit).to_text() if fit.design.terms else "", formula]
    else:
        parts = [formula, overview, wrap_text(format_equation(fit)), coefficient_grid(fit, level).to_text()]
    if tests := build_instrument_table(fit):
        parts.append(tests.to_text())
    return "\n\n".join(filter(None, [*parts, details, render_learning_curve(fit), format_bullets(collect_notes(fit))]))


def render_learning_curve(fit: FitResult, height: int = 5, width: int = 60) -> str:
    costs = np.array(fit.solution.costs)
    if len(costs) < 2 or not costs[0] > costs[-1]:
        return ""
    sampled_costs = costs[np.linspace(0, len(costs) - 1, width).round().astype(int)]
    logs = np.log(np.maximum(sampled_costs, 1e-16 * costs[0]))
    eighths = 1 + np.round((logs - logs[-1]) / (np.ptp(logs) or 1) * (8 * height - 1)).astype(int)
    labels = {height - 1: format_number(costs[0]), 0: format_number(costs[-1])}
    lines = ["Cost by iteration (log scale)"]
    for row in reversed(range(height)):
        bars = "".join(_BARS[i] for i in np.clip(eighths - 8 * row, 0, 8))
        lines.append(f"{labels.get(row, ''):>16} │{bars}".rstrip())
    lines.append(f"{0:>19}{len(costs) - 1:>{width - 1},}")
    return "\n".join(lines)


def render_model_html(fit: FitResult) -> str:
    details = render_details_html(build_details(fit))
    introduction = f"<p>{escape_html(format_overview(fit))}</p><p><code>{escape_html(format_equation(fit))}</code></p>"
    legend_text = format_legend(fit, 0.95, isinstance(fit.estimator, Shrinkage))
    legend = f"<details><summary>Key</summary>{escape_html(legend_text)}</details>"
    tables = "".join(table.to_html() for table in (build_main_table(fit), build_instrument_table(fit)) if table)
    return wrap_notebook_html(f"{introduction}{tables}<p>{details}</p>{legend}", collect_notes(fit))


def escape_html(text: str) -> str:
    return html.escape(escape_unprintable(text))


def wrap_notebook_html(body: str, remarks: Sequence[str]) -> str:
    items = "".join(f"<li>{escape_html(remark)}</li>" for remark in remarks)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}{f"<ul>{items}</ul>" if items else ""}</div>'
