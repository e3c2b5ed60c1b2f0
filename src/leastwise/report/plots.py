"""Plots of a fitted model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from scipy.special import ndtri

from leastwise.analysis.curves import build_curve_grid
from leastwise.analysis.notable import EXTREME_ROW_COUNT
from leastwise.analysis.residuals import ResidualStatistics
from leastwise.design.keys import Role
from leastwise.design.time.finding import NO_TIME_ADVICE
from leastwise.errors import LeastwiseError, require
from leastwise.estimators.base import PathPlot
from leastwise.fitting.fit import FitResult
from leastwise.fitting.prediction import evaluate_at_fitted, inverse_transform_target
from leastwise.fitting.statistics import build_full_coefficient_table
from leastwise.formula.evaluate import invert_response
from leastwise.report.canvas import (
    ACCENT_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    WARNING_COLOR,
    create_figure,
    draw_intervals,
    draw_points,
    shorten_label,
    shorten_labels,
)
from leastwise.report.events import plot_event_study
from leastwise.report.scenario import (
    EffectCurve,
    Row,
    compute_effect_curve,
    compute_typical_row,
    get_level_weights,
    rank_columns,
)
from leastwise.report.time_plot import ForecastPreview, plot_series
from leastwise.sources.batch import format_row_position
from leastwise.sources.parsing import dates

PLOT_SAMPLE_SIZE = 3_000
_MAX_TERMS, _MAX_LEVELS, _MAX_CORRELATION_TERMS = 16, 12, 7


@dataclass(frozen=True)
class ModelPlotter:
    fit: FitResult
    residual_analysis: ResidualStatistics | None = None
    level: float = 0.95
    forecast_preview: ForecastPreview = ForecastPreview()

    @property
    def residuals(self) -> ResidualStatistics:
        if self.residual_analysis is None:
            raise LeastwiseError("This plot needs the training rows: pass data.")
        return self.residual_analysis

    @cached_property
    def typical_values(self) -> Row:
        return compute_typical_row(self.fit, self.residuals)

    @cached_property
    def trace(self) -> PathPlot | None:
        return self.fit.estimator.build_path_plot(self.fit.solution)

    @property
    def target(self) -> str:
        return invert_response(self.fit.design.spec.response).subject.label

    def plot_coefficients(self) -> Figure:
        equations, design = self.fit.equations, self.fit.design
        scale = pl.Series(equations.columns.deviations / (equations.target.deviation or 1))
        rows = (
            build_full_coefficient_table(self.fit, self.level)
            .head(len(scale))
            .with_columns(pl.col("estimate", "lower", "upper") * scale)
        )
        # Keep the three largest coefficients per term, so that one categorical term cannot fill the plot.
        term_ids = pl.Series([term.columns.start for term in design.terms for _ in term.columns], dtype=pl.Int64)
        magnitude = pl.col("estimate").abs()
        rows = rows[design.slopes].with_columns(owner=term_ids)
        rows = rows.filter(magnitude.rank("ordinal", descending=True).over("owner") <= 3, magnitude > 0)
        rows = rows.top_k(_MAX_TERMS, by=magnitude).sort("estimate")
        figure, axes = create_figure("standardised coefficient", "", height=max(2, 0.9 + 0.22 * len(rows)))
        values = EffectCurve(rows["estimate"].to_numpy(), rows["lower"].to_numpy(), rows["upper"].to_numpy())
        draw_intervals(axes, rows["term"].to_list(), values)
        axes.axvline(0, color=MUTED_COLOR, linewidth=1, zorder=1)
        return figure

    def plot_predicted(self) -> Figure:
        rows, spec = self.residuals.rows, self.fit.design.spec
        predicted = evaluate_at_fitted(self.fit.predictor.inverse_transform, rows["fitted"].to_numpy())
        actual = inverse_transform_target(spec, (rows["fitted"] + rows["residual"]).to_numpy())
        figure, axes = create_figure(f"predicted {self.target}", f"actual {self.target}")
        draw_points(axes, predicted, actual)
        median = float(np.nanmedian(actual))
        axes.axline((median, median), slope=1, color=TEXT_COLOR, linewidth=1)
        return figure

    def plot_residuals(self) -> Figure:
        rows, spec = self.residuals.rows, self.fit.design.spec
        name, title = ("scaled", "weighted residual") if spec.weights else ("residual", "residual")
        figure, axes = create_figure(f"fitted {spec.response.label}", title)
        draw_points(axes, rows["fitted"], rows[name])
        axes.axhline(0, color=TEXT_COLOR, linewidth=1)
        sample = rows.filter(pl.col("sampled")).sort("fitted").select("fitted", name).to_numpy()
        if len(sample) >= 100:
            fitted, means = np.array([decile.mean(axis=0) for decile in np.array_split(sample, 10)]).T
            axes.plot(fitted, means, color=WARNING_COLOR)
        return figure

    def plot_qq(self) -> Figure:
        # The EXTREMES largest residuals are all present, so their ranks are exact; the others are sampled.
        rows = self.residuals.rows.with_columns(far=pl.col("scaled").abs().rank(descending=True) <= EXTREME_ROW_COUNT)
        rows = rows.filter(pl.col("far") | pl.col("sampled")).sort("scaled")
        is_extreme, row_count = rows["far"].to_numpy(), self.fit.equations.rows
        counts = np.where(is_extreme, 1.0, (row_count - is_extreme.sum()) / max((~is_extreme).sum(), 1))
        figure, axes = create_figure("expected under a bell curve", "residual, in standard deviations")
        draw_points(axes, ndtri((counts.cumsum() - counts / 2) / row_count), rows["scaled"])
        axes.axline((0, 0), slope=1, color=TEXT_COLOR, linewidth=1)
        return figure

    def plot_influence(self) -> Figure:
        self.fit.require_least_squares("An influence plot")
        require(
            self.fit.equations.is_projection, "An influence plot needs leverage, which effects and instruments hide."
        )
        rows = self.residuals.rows.drop_nulls("cooks")
        figure, axes = create_figure("leverage", "standardised residual")
        draw_points(axes, rows["leverage"], rows["standardized"])
        axes.axhline(0, color=TEXT_COLOR, linewidth=1)
        most_influential = rows.top_k(4, by="cooks").sort("standardized")
        axes.scatter(
            most_influential["leverage"], most_influential["standardized"], s=22, color=WARNING_COLOR, zorder=3
        )
        (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
        height = -1.0
        for position, x, y in most_influential.select("position", "leverage", "standardized").rows():
            x_fraction, y_fraction = (x - left) / (right - left), (y - bottom) / (top - bottom)
            height = max(y_fraction, height + 0.065)  # stacked, so that labels never overlap
            alignment, x_offset = ("right", -0.05) if x_fraction > 0.6 else ("left", 0.05)
            axes.annotate(
                f"row {format_row_position(position)}",
                (x, y),
                (x_fraction + x_offset, height),
                textcoords="axes fraction",
                ha=alignment,
                va="center",
                fontsize=8,
                color=WARNING_COLOR,
                arrowprops={"arrowstyle": "-", "color": WARNING_COLOR, "linewidth": 0.5},
            )
        return figure

    def plot_effect(self, column: str | None = None) -> Figure:
        names = rank_columns(self.fit)
        require(names and column in (None, *names), f"column must be one of the model's columns, not {column!r}.")
        name = column or names[0]
        if levels := get_level_weights(self.fit, name):
            return self._plot_level_effects(name, levels)
        grid = build_curve_grid(self.fit, name)
        values = compute_effect_curve(self.fit, self.typical_values, name, grid.tolist(), self.level)
        figure, axes = create_figure(name, self.target)
        axes.fill_between(grid, values.lower, values.upper, color=ACCENT_COLOR, alpha=0.18, linewidth=0)
        axes.plot(grid, values.estimate, color=ACCENT_COLOR)
        if self.fit.design.spec.column_types[name] == "date":
            axes.xaxis.set_major_formatter(FuncFormatter(lambda day, _: dates.format_iso(day)[:16].replace(" ", "\n")))
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        return figure

    def _plot_level_effects(self, name: str, weights: dict[str, float]) -> Figure:
        plotted_levels = sorted(weights, key=lambda level: -weights[level])[:_MAX_LEVELS]
        values = compute_effect_curve(self.fit, self.typical_values, name, plotted_levels, self.level)
        order = np.argsort(values.estimate)
        figure, axes = create_figure(self.target, "")
        draw_intervals(axes, [plotted_levels[i] for i in order], EffectCurve(*(series[order] for series in values)))
        axes.set_ylabel(
            shorten_label(name) + (" (commonest)" if len(weights) > len(plotted_levels) else ""),
            color=TEXT_COLOR,
            fontsize=9,
        )
        return figure

    def plot_event(self, column: str | None = None) -> Figure:
        return plot_event_study(self.fit, column, self.level)

    def plot_time(self) -> Figure:
        if self.residuals.series_diagnostics is None:
            raise LeastwiseError(f"A plot over time needs a series or a column of dates. {NO_TIME_ADVICE}")
        return plot_series(self.fit, self.residuals.series_diagnostics, self.forecast_preview)

    def plot_correlations(self) -> Figure:
        equations, design = self.fit.equations, self.fit.design
        rank = {name: i for i, name in enumerate(rank_columns(self.fit))}
        numeric = [term for term in design.terms if not term.splines and not term.shape.categories]
        numeric = [term for term in numeric if term.shape.parts[0].role is Role.TERM]
        numeric.sort(key=lambda term: rank[term.factors[0].columns[0]])
        column_indices = [term.columns.start for term in numeric if equations.columns.deviations[term.columns.start]]
        column_indices = column_indices[:_MAX_CORRELATION_TERMS]
        require(
            column_indices and equations.target.deviation,
            "A correlation plot needs numeric terms and a target that vary.",
        )

        predictor_covariances = equations.covariances.columns[np.ix_(column_indices, column_indices)]
        target_covariances = equations.covariances.target[column_indices]
        covariances = np.block(
            [[equations.target.deviation**2, target_covariances], [target_covariances[:, None], predictor_covariances]]
        )
        deviations = np.append(equations.target.deviation, equations.columns.deviations[column_indices])
        matrix = covariances / np.outer(deviations, deviations)
        names = shorten_labels([design.spec.response.label, *(design.names[i] for i in column_indices)], 16)
        figure, axes = create_figure("", "", height=3.7)
        axes.pcolormesh(matrix, cmap="RdBu", vmin=-1.3, vmax=1.3, edgecolors="white")
        axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(np.arange(len(names)) + 0.5, names)
        axes.invert_yaxis()
        axes.grid(False)
        axes.spines[:].set_visible(False)
        for (i, j), r in np.ndenumerate(matrix):
            colour = "white" if abs(r) > 0.75 else TEXT_COLOR
            axes.text(j + 0.5, i + 0.5, f"{r:z.2f}", ha="center", va="center", fontsize=8, color=colour)
        return figure

    def plot_learning_curve(self) -> Figure:
        costs = np.array(self.fit.solution.costs)
        require(len(costs), "A learning curve needs a fit by gradient descent.")
        steps = np.unique(np.geomspace(1, len(costs), 500).round().astype(int) - 1)
        figure, axes = create_figure("iteration", "cost J")
        axes.plot(steps, costs[steps], color=ACCENT_COLOR, marker="o" if len(steps) < 40 else "", markersize=3)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if costs[0] > 30 * costs[-1] > 0:
            axes.set_yscale("log")
        return figure

    def plot_path(self) -> Figure:
        if (trace := self.trace) is None:
            raise LeastwiseError("A path plot needs a penalised fit or a subset.")
        figure, axes = create_figure(trace.x_label, trace.y_label)
        if trace.logarithmic:
            axes.plot(trace.x, trace.lines, color=ACCENT_COLOR, linewidth=0.9, alpha=0.7)
            axes.set_xscale("log")
        else:
            axes.plot(trace.x, trace.lines, color=ACCENT_COLOR, marker="o", markersize=3)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.axvline(trace.chosen, color=WARNING_COLOR, linewidth=1)
        return figure


PLOT_FUNCTIONS: dict[str, Callable[..., Figure]] = {
    "coefficients": ModelPlotter.plot_coefficients,
    "predicted": ModelPlotter.plot_predicted,
    "residuals": ModelPlotter.plot_residuals,
    "qq": ModelPlotter.plot_qq,
    "influence": ModelPlotter.plot_influence,
    "effect": ModelPlotter.plot_effect,
    "event": ModelPlotter.plot_event,
    "time": ModelPlotter.plot_time,
    "correlations": ModelPlotter.plot_correlations,
    "learning": ModelPlotter.plot_learning_curve,
    "path": ModelPlotter.plot_path,
}
