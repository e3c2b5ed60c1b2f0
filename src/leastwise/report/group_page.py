"""The HTML report of a grouped model."""

from functools import partial

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from leastwise.analysis.group_tables import collect_grouped_fit_notes
from leastwise.errors import require
from leastwise.fitting.fit import FitResult
from leastwise.formatting import quote_text, suggest_names
from leastwise.formula.evaluate import invert_response
from leastwise.report import group_views as views
from leastwise.report.canvas import ACCENT_COLOR, WARNING_COLOR, create_figure, draw_intervals
from leastwise.report.page import load_template, render_figure_url
from leastwise.report.scenario import EffectCurve
from leastwise.results.group_fits import GroupFits

_MAX_LABELLED_GROUPS, _MAX_PLOTTED_GROUPS, _MAX_PLOTS = 30, 400, 12
_MAX_LISTED_ESTIMATES = 3_000


def plot_group_estimates(fit: FitResult, groups: GroupFits, term: str, level: float) -> Figure:
    """Plot the sorted group estimates of `term`, with confidence intervals and the pooled estimate."""
    names = groups.design.names
    require(term in names, f"{quote_text(term)} is not a term of the model. {suggest_names(str(term), names, 'terms')}")
    column_index = names.index(term)
    valid_indices = np.flatnonzero(~np.isnan(groups.estimates[column_index]) & ~groups.aliased_mask[column_index])
    require(len(valid_indices), f"No group has an estimate of {term}.")
    order = valid_indices[groups.estimates[column_index, valid_indices].argsort()]
    ranks = np.unique(np.linspace(0, len(order) - 1, _MAX_PLOTTED_GROUPS).round().astype(int))
    plotted_indices = order[ranks]
    estimates = groups.estimates[column_index, plotted_indices]
    margins = (groups.compute_critical_values(level) * groups.errors[column_index])[plotted_indices]
    if len(plotted_indices) <= _MAX_LABELLED_GROUPS:
        figure, axes = create_figure(term, "", height=max(2, 0.9 + 0.2 * len(plotted_indices)))
        labels = [
            ", ".join(str(label_column[int(group_index)]) for label_column in groups.names)
            for group_index in plotted_indices
        ]
        draw_intervals(axes, labels, EffectCurve(estimates, estimates - margins, estimates + margins))
    else:
        figure, axes = create_figure(term, "groups, in order")
        axes.hlines(ranks + 1, estimates - margins, estimates + margins, color=ACCENT_COLOR, alpha=0.3, linewidth=0.7)
        axes.plot(estimates, ranks + 1, color=ACCENT_COLOR)
        # Clip the x axis, whose range a few small groups would otherwise dominate.
        low, high = np.quantile(estimates, [0.02, 0.98]) + np.array([-2, 2]) * np.median(np.nan_to_num(margins))
        if low < high:
            axes.set_xlim(low, high)
    if not np.isnan(pooled := fit.predictor.coefficients[column_index]):
        axes.axvline(pooled, color=WARNING_COLOR, linewidth=1)
    return figure


def render_group_page(fit: FitResult, groups: GroupFits, command: str, level: float) -> str:
    spec, terms = groups.design.spec, groups.design.names[:_MAX_PLOTS]
    return load_template("groups.html").render(
        target=invert_response(spec.response).subject.label,
        by=spec.groups,
        formula=spec.formula,
        opening=views.format_overview(fit, groups),
        variation=Markup(views.build_display_tables(fit, groups)[0].to_html()),
        estimates=Markup(views.build_estimate_table(groups).to_html())
        if groups.estimates.size <= _MAX_LISTED_ESTIMATES
        else None,
        key=views.LEGEND,
        level=f"{100 * level:g}%",
        pictures={term: render_figure_url(partial(plot_group_estimates, fit, groups, term, level)) for term in terms},
        facts=views.build_details(fit, groups),
        notes=collect_grouped_fit_notes(fit, groups),
        command=command,
    )
