"""The time-series plot: actual and fitted values, the holdout interval and the forecast."""

from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from leastwise.analysis.series_diagnostics import TimeSeriesDiagnostics
from leastwise.design.model_spec import ModelSpec
from leastwise.errors import LeastwiseError
from leastwise.fitting.fit import FitResult
from leastwise.fitting.forecast import forecast_series
from leastwise.formula.response_inversion import find_unknown_column
from leastwise.report.canvas import ACCENT_COLOR, MUTED_COLOR, TEXT_COLOR, WARNING_COLOR, create_figure
from leastwise.sources.parsing import dates
from leastwise.sources.reader import Reader

_MAX_POINTS, _MAX_FORECAST_STEPS = 1_500, 60


class ForecastPreview(NamedTuple):
    rows: pl.DataFrame | None = None
    why_none: str = ""

    @classmethod
    def compute_forecast(
        cls, fit: FitResult, spec: ModelSpec, diagnostics: TimeSeriesDiagnostics | None, reader: Reader, level: float
    ) -> ForecastPreview:
        """Forecast about one seasonal cycle, limited to a third of the series and _MAX_FORECAST_STEPS."""
        if diagnostics is None or not diagnostics.is_series or not diagnostics.timeline.period:
            return cls()
        max_steps = min(len(diagnostics.times) // 3, _MAX_FORECAST_STEPS)
        seasons = [length for length in diagnostics.timeline.period.cycles.values() if 10 < length <= max_steps]
        try:
            return cls(forecast_series(fit, spec, reader, max(seasons, default=max(max_steps // 2, 1)), None, level))
        except LeastwiseError as error:
            return cls(why_none=str(error))


def plot_series(fit: FitResult, diagnostics: TimeSeriesDiagnostics, forecast_preview: ForecastPreview) -> Figure:
    timeline, response = diagnostics.timeline, fit.design.spec.response
    is_mean = timeline.panel or not diagnostics.is_series or len(diagnostics.times) > _MAX_POINTS
    figure, axes = create_figure(
        timeline.time, ("mean " if is_mean else "") + (find_unknown_column(response) or response.label)
    )
    figure.set_figwidth(2 * figure.get_figwidth())
    starts = np.unique(np.linspace(0, len(diagnostics.times), _MAX_POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(diagnostics.times))
    times, actual, fitted = (
        np.add.reduceat(series, starts) / counts
        for series in (diagnostics.times, diagnostics.actual, diagnostics.fitted)
    )
    axes.plot(times, actual, color=TEXT_COLOR, linewidth=1, label="actual")
    axes.plot(times, fitted, color=ACCENT_COLOR, linewidth=1.2, label="fitted")
    if fit.validation and fit.validation.since is not None:
        axes.axvspan(fit.validation.since, times[-1], color=MUTED_COLOR, alpha=0.2, linewidth=0, label="held out")
    if forecast_preview.rows is not None:
        rows = forecast_preview.rows.group_by(timeline.columns, maintain_order=True).agg(
            pl.col("prediction", "lower", "upper").mean()
        )
        forecast_times = dates.to_days(rows[timeline.time]) if timeline.kind == "date" else rows[timeline.time]
        if timeline.within:
            forecast_times = forecast_times + (rows[timeline.within] - 1) / timeline.per_year
        axes.plot(
            forecast_times,
            rows["prediction"],
            color=WARNING_COLOR,
            linewidth=1.4,
            marker=".",
            markersize=3,
            label="forecast",
        )
        if not timeline.panel:  # the mean of several intervals is not the interval of their mean
            axes.fill_between(
                forecast_times,
                rows["lower"].to_numpy(),
                rows["upper"].to_numpy(),
                color=WARNING_COLOR,
                alpha=0.2,
                linewidth=0,
            )
    if timeline.kind == "date":
        locator = AutoDateLocator()
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.legend(frameon=False, fontsize=8.5, labelcolor=TEXT_COLOR, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return figure
