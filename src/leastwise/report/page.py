"""The report: a self-contained HTML file."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from matplotlib.figure import Figure

from leastwise.analysis.checking import check_fit
from leastwise.analysis.explanation import describe_caveats, describe_columns
from leastwise.analysis.findings import FindingKind
from leastwise.analysis.residuals import ResidualStatistics
from leastwise.design.effect_levels import format_effect
from leastwise.errors import LeastwiseError
from leastwise.fitting.fit import FitResult
from leastwise.fitting.notes import collect_notes, describe_unscored_rows, find_unused_columns
from leastwise.fitting.statistics import compute_fit_statistics
from leastwise.formatting import escape_unprintable, format_compact_number, format_count, format_list, format_percent
from leastwise.report import scenario, views
from leastwise.report.panel import build_panel_data, render_function_table
from leastwise.report.plots import PLOT_FUNCTIONS, PLOT_SAMPLE_SIZE, ModelPlotter
from leastwise.report.time_plot import ForecastPreview

# Matplotlib's settings and Python's warning filters are process-wide, so figures are rendered one at a time.
_DRAWING_LOCK = threading.Lock()
_CAUTIONS: dict[FindingKind, str] = {  # non-technical descriptions
    "target in disguise": "A column is the answer under another name, so the fit looks far better than it is.",
    "near-perfect predictor": "The fit is almost perfect, which holds only if its columns are known in advance.",
    "weak instruments": "The instruments say little, so the estimates may be biased and look too sure.",
    "conflicting instruments": "The instruments point to different answers.",
    "impossible predictions": "Some predictions fall where no real value does.",
    "interaction": "What goes with one column depends on another, which the model does not allow for.",
    "curvature": "Some relations are curved, so the model is too high or too low in places.",
    "unequal variance": "Its errors are much larger for some kinds of row than for others.",
    "autocorrelation": "Neighbouring rows err alike. Where their order means time or place, intervals are too narrow.",
    "season left out": "The model is too high in some seasons and too low in others.",
    "trend left out": "The model misses a steady rise or fall, so forecasts will stray.",
    "trend on trend": "Columns that merely trend together look linked, so the good fit may mean nothing.",
    "drift": "The misses change with the date, so later rows may be missed by more.",
    "non-normal errors": "Large misses are commoner, or more one-sided, than the intervals assume.",
    "outliers": "A few rows are missed by far, and may be mistakes.",
    "influential rows": "A few rows sway the estimates.",
    "collinearity": "Some columns move together, so their separate effects are uncertain.",
    "fragile validation": "A few rows make much of the error measured above.",
}


def render_page(
    fit: FitResult,
    residuals: ResidualStatistics,
    forecast_preview: ForecastPreview,
    command: str,
    level: float,
    no_validation_reason: str | None,
) -> str:
    """Render the report. `no_validation_reason` explains why `fit` has no validation metrics, if it has none."""
    plots = ModelPlotter(fit, residuals, level, forecast_preview)
    ranked_columns = scenario.rank_columns(fit)
    unused, diagnostics = find_unused_columns(fit), check_fit(fit, residuals)
    ranked_columns = [name for name in ranked_columns if name not in unused]
    sentences = describe_columns(fit, level, max_levels=3)
    shares = [
        (" × ".join(names), share) for names, share in scenario.compute_column_shares(fit).items() if share >= 0.0005
    ]
    skipped_plots: tuple[str, ...] = ("effect",) if fit.design.spec.effects else ("effect", "event")
    if fit.predictor.quantile:
        skipped_plots += ("qq",)
    if fit.validation and not fit.validation.n:
        no_validation_reason = describe_unscored_rows(fit.validation, fit.design.spec.clusters)
    return load_template("report.html").render(
        fit=fit,
        formula=fit.design.spec.formula,
        target=plots.target,
        stats=compute_fit_statistics(fit),
        opening=views.format_overview(fit),
        scores=fit.validation if fit.validation and fit.validation.n else None,
        unvalidated=no_validation_reason,
        outlook=forecast_preview,
        shares=shares[:6],
        cautions=_CAUTIONS,
        findings=diagnostics.findings,
        untested=diagnostics.untested,
        kept=ranked_columns,
        unused=unused,
        effects_named=[format_effect(effect) for effect in fit.design.spec.effects],
        how_to_read=list(describe_caveats(fit)),
        instruments=Markup(instrument_table.to_html())
        if (instrument_table := views.build_instrument_table(fit))
        else None,
        level=f"{100 * level:g}%",
        key=views.format_legend(fit, level),
        sentences=[(name, sentences[name]) for name in ranked_columns if name in sentences],
        curves={name: render_figure_url(partial(plots.plot_effect, name)) for name in ranked_columns[:4]},
        pictures={
            name: render_figure_url(partial(draw, plots))
            for name, draw in PLOT_FUNCTIONS.items()
            if name not in skipped_plots
        },
        path_title=plots.trace.title if plots.trace else None,
        sampled=PLOT_SAMPLE_SIZE if fit.equations.rows > PLOT_SAMPLE_SIZE else None,
        table=Markup(views.coefficient_grid(fit, level, round_to_error=True).to_html()),
        facts=views.build_details(fit),
        notes=collect_notes(fit),
        panel=build_panel_data(fit, plots.typical_values, level),
        functions=Markup(render_function_table()),
        command=command,
    )


def load_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("leastwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "brief": format_compact_number,
        "percent": format_percent,
        "count": format_count,
        "listing": format_list,
    }
    return environment.get_template(name)


def render_figure_url(draw: Callable[[], Figure]) -> str | None:
    """Return a figure as a data URL, or None if it does not apply to this model."""
    svg = io.BytesIO()
    style = {"svg.fonttype": "none", "svg.hashsalt": "leastwise", "text.usetex": False}
    with _DRAWING_LOCK, suppress(LeastwiseError), matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        draw().savefig(svg, format="svg", dpi=170, metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return None
