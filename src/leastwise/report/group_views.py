"""Text, HTML and workbook summaries of a grouped model: how the estimates vary across groups."""

import numpy as np
import polars as pl

from leastwise.analysis.group_tables import (
    collect_grouped_fit_notes,
    tabulate_group_coefficients,
    tabulate_group_statistics,
    tabulate_heterogeneity,
)
from leastwise.fitting.fit import FitResult
from leastwise.formatting import format_compact_number, format_count, format_list, format_number
from leastwise.formula.evaluate import invert_response
from leastwise.formula.tree import make_column
from leastwise.report import sheets
from leastwise.report.grid import DisplayTable
from leastwise.report.views import (
    build_basic_details,
    escape_html,
    format_bullets,
    render_details_html,
    render_details_text,
    wrap_notebook_html,
    wrap_text,
)
from leastwise.results.group_fits import GroupFits
from leastwise.sources.names import deduplicate_names

_MAX_LISTED_GROUPS, _MAX_LISTED_TERMS = 12, 6  # limits for printing a row per group
LEGEND = (
    "pooled is the estimate of one fit to all the rows, which also reflects how the groups differ from each other, and "
    "so may lie outside the groups' own. The next five columns describe those. Some of their spread is chance: real sd "
    "is the standard deviation that remains beyond it, and p the chance of so much spread if all groups were alike."
)


def format_overview(fit: FitResult, groups: GroupFits) -> str:
    fits, spec, metrics = groups.fits, groups.design.spec, fit.validation
    baseline = "each group's mean" if spec.intercept else "0"
    weight = fits.weights[fits.has_fit].sum()
    rmse, baseline_rmse = (np.sqrt(np.nansum(squares[fits.has_fit]) / weight) for squares in (fits.rss, groups.squares))
    message = (
        f"There is a fit for each of {format_count(int(fits.has_fit.sum()), 'group')} of "
        f"{format_list(spec.groups)}. In the rows that they were fitted on, they typically miss "
        f"{spec.response.label} by {format_compact_number(rmse)}, against "
        f"{format_compact_number(baseline_rmse)} for guessing {baseline}."
    )
    if metrics and metrics.n:
        message += (
            f" In rows held out, they miss {invert_response(spec.response).subject.label} by "
            f"{format_compact_number(metrics.rmse)}."
        )
    effect = ":".join(make_column(name).text for name in spec.groups)
    return (
        f"{message} To see whether they need slopes of their own, compare held-out errors with those of one fit whose "
        f"formula ends in | {effect}."
    )


def build_details(fit: FitResult, groups: GroupFits) -> dict[str, str]:
    sizes = groups.fits.rows
    r2 = tabulate_group_statistics(groups)["r2"].drop_nulls().to_numpy()
    size_range = format_count(sizes.max(), "row")
    if sizes.min() < sizes.max():
        size_range = f"{sizes.min():,} to {size_range} (median {np.median(sizes):,.0f})"
    lines = build_basic_details(fit, "least squares in each group")
    lines["Groups"] = f"{len(groups):,}, of {size_range}"
    lines["Errors"] = f"{fit.covariance_type}, from each group's own rows"
    if len(r2):
        lines["Fit"] = f"R² from {r2.min():.4f} to {r2.max():.4f} (median {format_number(float(np.median(r2)))})"
    if (metrics := fit.validation) and metrics.n:
        lines["Held out"] = (
            f"RMSE {format_number(metrics.rmse)}, MAE {format_number(metrics.mae)} "
            f"on {format_count(metrics.n, 'row')}, by {metrics.method}"
        )
    return lines


def build_display_tables(fit: FitResult, groups: GroupFits) -> list[DisplayTable]:
    variation_table = DisplayTable.from_frame(tabulate_heterogeneity(fit, groups).rename({"real_sd": "real sd"}))
    are_few = len(groups) <= _MAX_LISTED_GROUPS and len(groups.design.names) <= _MAX_LISTED_TERMS
    return [variation_table, build_estimate_table(groups)] if are_few else [variation_table]


def build_estimate_table(groups: GroupFits) -> DisplayTable:
    columns = [*(label_column.cast(pl.String) for label_column in groups.names), groups.fits.rows, *groups.estimates]
    titles = deduplicate_names([*groups.sums.labels.columns, "rows", *groups.design.names])
    return DisplayTable.from_frame(pl.DataFrame(dict(zip(titles, columns, strict=True))), {"p": format_number})


def render_text(fit: FitResult, groups: GroupFits) -> str:
    details = render_details_text(build_details(fit, groups) | {"Key": LEGEND})
    introduction = [wrap_text(groups.design.spec.formula), wrap_text(format_overview(fit, groups), later="")]
    tables = (table.to_text() for table in build_display_tables(fit, groups))
    return "\n\n".join(
        filter(None, [*introduction, *tables, details, format_bullets(collect_grouped_fit_notes(fit, groups))])
    )


def render_html(fit: FitResult, groups: GroupFits) -> str:
    details = render_details_html(build_details(fit, groups) | {"Key": LEGEND})
    tables = "".join(table.to_html() for table in build_display_tables(fit, groups))
    introduction = escape_html(format_overview(fit, groups))
    return wrap_notebook_html(f"<p>{introduction}</p>{tables}<p>{details}</p>", collect_grouped_fit_notes(fit, groups))


def build_sheets(fit: FitResult, groups: GroupFits, level: float) -> dict[str, pl.DataFrame]:
    lines = [("Formula", groups.design.spec.formula), *build_details(fit, groups).items(), ("Key", LEGEND)]
    lines += [("Note", note) for note in collect_grouped_fit_notes(fit, groups)]
    return {
        "Summary": pl.DataFrame(lines, ["about", "the model"], orient="row"),
        "Variation": tabulate_heterogeneity(fit, groups),
        "Groups": tabulate_group_statistics(groups),
        "Coefficients": sheets.label_interval_columns(tabulate_group_coefficients(groups, level), level),
    }
