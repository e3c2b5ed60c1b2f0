"""Event-study plots: one term's coefficient for each period."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from leastwise.design.columns import CodedTerm
from leastwise.design.levels import get_reference_level, sort_levels
from leastwise.errors import LeastwiseError
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import build_full_coefficient_table
from leastwise.formula.tree import Expr, make_column
from leastwise.report.canvas import ACCENT_COLOR, MUTED_COLOR, create_figure, shorten_labels

_MAX_TICKS = 9


class EventStudy(NamedTuple):
    term: CodedTerm
    period: Expr


def find_event_study(fit: FitResult, name: str | None) -> EventStudy:
    """Find the term with a coefficient per level of column `name` (if None, of a factor with an explicit ref)."""
    studies = [
        EventStudy(term, factor)
        for term in fit.design.terms
        for factor, contrast in zip(term.shape.categories, term.shape.contrasts, strict=True)
        if (factor.columns == (name,) if name else get_reference_level(factor) is not None)
        and len(term.columns) == len(fit.design.levels[factor.text]) - contrast
        and not fit.predictor.left_out[term.columns].all()
    ]
    if not studies:
        raise LeastwiseError(
            "An event plot needs a term with a coefficient for each period, such as treated:C(year, ref=2003) or "
            "C(periods_since, ref=-1). Without a ref, name the column."
        )
    return max(studies, key=lambda study: len(study.term.factors))


def plot_event_study(fit: FitResult, name: str | None, level: float) -> Figure:
    term, period = find_event_study(fit, name)
    rows = build_full_coefficient_table(fit, level).select("estimate", "lower", "upper").to_numpy()
    by_period = {dict(fit.design.keys[i].cell)[period.text]: rows[i] for i in term.columns}
    (name,) = period.columns
    reference = fit.design.levels[period.text][0]
    periods = sort_levels(make_column(name), fit.design.levels[period.text], fit.design.spec.orders.get(name, ()))
    estimates, lower, upper = np.array([by_period.get(period_label, np.full(3, np.nan)) for period_label in periods]).T

    figure, axes = create_figure(name, f"change in {fit.design.spec.response.label}")
    positions = np.arange(len(periods))
    axes.axhline(0, color=MUTED_COLOR, linewidth=1)
    axes.vlines(positions, lower, upper, color=ACCENT_COLOR, linewidth=1.5)
    axes.scatter(positions, estimates, s=20, color=ACCENT_COLOR, zorder=3)
    reference_index = periods.index(reference)
    if get_reference_level(period) is not None and not np.isnan(estimates[reference_index]):
        raise LeastwiseError(
            f"The reference of {term.label} has an estimate of its own, so the others are not changes from it. Add the "
            "term's other factor by itself, as in treated + treated:C(year, ref=2003)."
        )
    # A period that has rows but no estimate is a baseline, whether it was chosen or not.
    has_rows = {
        dict(fit.design.keys[i].cell)[period.text]: fit.equations.overall.columns.sizes[i] > 0 for i in term.columns
    }
    for position, period_label in enumerate(periods):
        if np.isnan(estimates[position]) and has_rows.get(period_label, True):
            axes.axvline(position, color=MUTED_COLOR, linewidth=1, linestyle="--")
            axes.scatter([position], [0], s=20, facecolor="white", edgecolor=ACCENT_COLOR, zorder=3)
    step = -(-len(periods) // _MAX_TICKS)
    axes.set_xticks(
        positions[reference_index % step :: step], shorten_labels(periods[reference_index % step :: step], 10)
    )
    return figure
