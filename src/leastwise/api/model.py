"""`Model`: a facade over an immutable FitResult."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl
lazy from matplotlib.figure import Figure

from leastwise.analysis import explanation, hypotheses, influence, marginal_effects, means, term_statistics
from leastwise.api.arguments import guard_methods, normalize_column_names
from leastwise.api.inputs import NO_INPUT_FILES, InputFiles, open_data, strip_directories, strip_remark_directories
from leastwise.design.effect_levels import format_effect
from leastwise.design.time.finding import detect_timeline
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.errors import LeastwiseError, require, require_choice
from leastwise.files import PathLike, check_output, write_atomically
from leastwise.fitting import notes, scoring, statistics, training, updating
from leastwise.fitting.fit import FitResult
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.fitting.prediction_table import PredictionTableBuilder
from leastwise.fitting.smearing import build_target_mean_expr
from leastwise.fitting.tables import to_finite_or_none
from leastwise.report import sheets, views
from leastwise.results.inference import check_level
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.dataset import T
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source
from leastwise.sources.writing import STANDARD_OUTPUT, write_rows, write_table
lazy from leastwise.analysis.checking import Check

_REPORT_FOLDS = 5


@guard_methods
class Model:
    """A fitted linear model. It holds no rows, so whatever needs them takes `data`, in any form that `fit` does."""

    def __init__(self, fit: FitResult, origin: str | None = None, inputs: InputFiles = NO_INPUT_FILES) -> None:
        self._fit = fit
        self._origin = origin  # the source text of the `fit` call, for the report
        self._inputs = inputs

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return views.render_model_html(self._fit)

    def summary(self, level: float = 0.95) -> str:
        """Return the text that printing gives, with intervals at this level."""
        return views.render_model_text(self._fit, level)

    @property
    def formula(self) -> str:
        return self._fit.design.spec.formula

    @property
    def coef(self) -> dict[str, float | None]:
        """Each term's estimate, in the data's units; None if it was left out as redundant."""
        design = self._fit.design
        estimates = zip(
            design.names[design.reported_columns],
            map(to_finite_or_none, self._fit.predictor.coefficients[design.reported_columns]),
            strict=True,
        )
        return dict(estimates) | dict.fromkeys(self._fit.solution.redundant)

    def coefficients(self, level: float = 0.95) -> pl.DataFrame:
        """Return term, estimate, std_error, t, p, lower and upper."""
        return statistics.build_coefficient_table(self._fit, level)

    def fixed_effects(self) -> pl.DataFrame:
        """Return effect, level and estimate. They add to the terms, with no intercept, to give a prediction."""
        return statistics.build_fixed_effect_table(self._fit)

    @property
    def instruments(self) -> pl.DataFrame | None:
        """The tests of two-stage least squares: test, term, statistic, df_num, df_den and p."""
        return statistics.build_instrument_test_table(self._fit)

    @cached_property
    def stats(self) -> statistics.Stats:
        return statistics.compute_fit_statistics(self._fit)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the user should know, as sentences."""
        return notes.collect_notes(self._fit)

    @property
    def validation(self) -> ValidationMetrics | None:
        """The scores on held-out rows, if `holdout` or `cv` was given."""
        return self._fit.validation

    @property
    def alpha(self) -> float | None:
        """The penalty's strength, given or chosen."""
        return self._fit.solution.alpha

    @property
    def history(self) -> pl.DataFrame | None:
        """Gradient descent's cost at each iteration, from 0."""
        costs = self._fit.solution.costs
        return pl.DataFrame({"iteration": range(len(costs)), "cost": costs}) if costs else None

    @property
    def path(self) -> pl.DataFrame | None:
        """The alphas or subsets that were tried."""
        return pl.DataFrame(self._fit.solution.path) if self._fit.solution.path else None

    def predict(
        self,
        data: Any,
        interval: str | None = None,
        *,
        level: float = 0.95,
        scale: str = "data",
        mean: bool = False,
        contributions: bool = False,
        output: PathLike | None = None,
    ) -> Any:
        """Return prediction and note for each row; and lower and upper, for an `interval`.

        That is "confidence", "prediction" or "calibrated", which is from held-out errors and is what "prediction" means
        for a penalised fit. `contributions` adds a baseline and a column for each term, which sum to the prediction.
        A log or square root of the target is undone unless `scale` is "model". That gives the median; `mean` adds the
        mean, which is the one to add up. With `output`, the rows are streamed to that file beside the input's columns,
        and the result counts them. Dask and Spark frames give a lazy frame of the same engine.
        """
        table_builder = PredictionTableBuilder.from_fit(self._fit, interval, level, scale, mean, contributions)
        self._inputs.check_output(output)
        source = open_data(data)
        # Rows that have been printed, or deferred to a cluster, cannot be scored again.
        repeatable = str(output) != STANDARD_OUTPUT and isinstance(source.engine, LocalEngine)
        predict_rows = partial(_map_rows, source, output=output, request=table_builder.request, map_batch=table_builder)
        return source.read(self._wrap_with_derived_columns(predict_rows), aligned=True, repeatable=repeatable)

    def forecast(
        self, data: Any, steps: int = 12, *, future: Any = None, level: float = 0.95, output: PathLike | None = None
    ) -> Any:
        """Continue the series in `data`: return any panel, the time, prediction, lower, upper and note.

        Other columns' coming values are taken from rows of `data` whose target is blank, or from the table `future`.
        With `output`, the rows are written to that file, and the result counts them.
        """
        from leastwise.fitting.forecast import forecast_series

        self._inputs.check_output(output)
        source = open_data(data)
        future_source = None if future is None else open_data(future)

        def compute_forecast(reader: Reader) -> pl.DataFrame:
            timed = detect_timeline(self._fit.equations.statistics.spec, reader, require_time=True)
            return forecast_series(self._fit, timed.spec, reader, steps, future_source, level)

        rows = source.read(compute_forecast)
        if output is None:
            return rows
        return write_table(rows, "prediction", output, [*source.paths, *(future_source.paths if future_source else ())])

    def evaluate(self, data: Any) -> scoring.Evaluation:
        """Score the predictions for rows whose target is known."""
        return open_data(data).read(
            self._wrap_with_derived_columns(partial(scoring.evaluate_predictor, self._fit.predictor))
        )

    def anova(self, type: int = 2) -> pl.DataFrame:
        """Return term, df, ss, f and p: in sequence (type 1), after all that do not contain it (2), or all (3)."""
        return term_statistics.compute_anova(self._fit, type)

    def vif(self) -> pl.DataFrame:
        """Return term, vif (generalised for categories), df, and se_inflation = vif^(1 / 2df)."""
        return term_statistics.compute_vif(self._fit)

    def standardized(self) -> pl.DataFrame:
        """Return the coefficients in standard deviations."""
        return term_statistics.standardize_coefficients(self._fit)

    def importance(self) -> pl.DataFrame:
        """Return each term's share of R², and the R² that only it provides."""
        return term_statistics.compute_importance(self._fit)

    def cov(self) -> pl.DataFrame:
        """Return the covariances of the estimates: term, and a column for each term."""
        return statistics.build_covariance_table(self._fit)

    def test(self, *hypothesis: str, level: float = 0.95) -> hypotheses.Test:
        """Test linear hypotheses, such as "a = b" and "c = 0", or whole terms, such as "city", jointly."""
        return hypotheses.run_wald_test(self._fit, hypothesis, level)

    def means(
        self, column: str, by: str | Sequence[str] | None = None, *, level: float = 0.95, scale: str = "model"
    ) -> pl.DataFrame:
        """Return level, mean, std_error, lower and upper for a category, perhaps within each level of others.

        Numbers are at their means, and the other categories count equally. scale="data" undoes a log target.
        """
        return means.compute_marginal_means(self._fit, column, normalize_column_names(by), level, scale)

    def contrasts(self, column: str, by: str | Sequence[str] | None = None, *, level: float = 0.95) -> pl.DataFrame:
        """Return each `level`'s mean less that of the level `versus`, with Tukey's p and interval."""
        return means.compute_pairwise_contrasts(self._fit, column, normalize_column_names(by), level)

    def effects(self, level: float = 0.95) -> pl.DataFrame:
        """Return the average marginal effect of each of the data's columns, on the model's scale."""
        return marginal_effects.compute_marginal_effects(self._fit, level)

    def explain(self, level: float = 0.95) -> explanation.Sentences:
        """Return the model in sentences."""
        return explanation.explain_fit(self._fit, level)

    def influence(self, data: Any, *, output: PathLike | None = None) -> Any:
        """Return fitted, residual, leverage, standardized, studentized, cooks and dffits for each training row."""
        self._inputs.check_output(output)
        source = open_data(data)

        def compute_influence(reader: Reader) -> Any:
            reader = wrap_series_reader(reader, self._fit.equations.statistics.spec)
            return _map_rows(source, reader, output, *influence.build_influence_task(self._fit, reader))

        return source.read(compute_influence)

    def check(self, data: Any) -> Check:
        """Test the assumptions on the training rows. The result also holds PRESS and the leave-one-out error."""
        from leastwise.analysis import checking, residuals

        return checking.check_fit(self._fit, open_data(data).read(partial(residuals.scan_residuals, self._fit)))

    def plot(
        self, kind: str = "coefficients", data: Any = None, *, column: str | None = None, level: float = 0.95
    ) -> Figure:
        """Draw "coefficients", "correlations", "learning", "path" or an "event" study; or, given the training data,
        "predicted", "residuals", "qq", "influence", "time" or the "effect" of a column."""
        from leastwise.analysis import residuals
        from leastwise.report.plots import PLOT_FUNCTIONS, PLOT_SAMPLE_SIZE, ModelPlotter
        from leastwise.report.time_plot import ForecastPreview

        require_choice("kind", kind, PLOT_FUNCTIONS)
        require(column is None or kind in ("effect", "event"), 'Only the "effect" and "event" plots take a column.')

        def build_plots(reader: Reader) -> ModelPlotter:
            residual_analysis = residuals.scan_residuals(self._fit, reader, PLOT_SAMPLE_SIZE)
            diagnostics = residual_analysis.series_diagnostics if kind == "time" else None
            forecast_preview = ForecastPreview.compute_forecast(
                self._fit, residual_analysis.timed.spec, diagnostics, reader, level
            )
            return ModelPlotter(self._fit, residual_analysis, level, forecast_preview)

        plots = ModelPlotter(self._fit, level=level) if data is None else open_data(data).read(build_plots)
        return PLOT_FUNCTIONS[kind](plots) if column is None else PLOT_FUNCTIONS[kind](plots, column)

    def report(self, data: Any, path: PathLike, *, level: float = 0.95, command: str | None = None) -> None:
        """Write a report on the training data: a self-contained page, or a workbook if `path` ends in .xlsx.

        The page shows `command` as the way to reproduce it.
        """
        from leastwise.analysis import checking, residuals
        from leastwise.report.page import render_page
        from leastwise.report.plots import PLOT_SAMPLE_SIZE
        from leastwise.report.time_plot import ForecastPreview

        source = open_data(data)
        is_workbook = check_report_name(path) == ".xlsx"
        input_paths = [*self._inputs.paths, *source.paths]
        check_output(path, input_paths)
        check_level(level)
        level_argument = "" if level == 0.95 else f", level={level}"
        report_command = command or f'{self._origin or "lw.load(file)"}.report(data, "report.html"{level_argument})'

        def write_report(reader: Reader) -> None:
            fit, no_validation_reason = self._fit, None
            residual_analysis = residuals.scan_residuals(fit, reader, 0 if is_workbook else PLOT_SAMPLE_SIZE)
            if fit.validation is None:
                try:
                    fit = training.add_cross_validation(fit, reader, _REPORT_FOLDS, residual_analysis.timed)
                except LeastwiseError as error:
                    no_validation_reason = strip_directories(str(error), source)
            if is_workbook:
                sheets.write_sheets(
                    sheets.build_report_sheets(fit, checking.check_fit(fit, residual_analysis), level),
                    path,
                    input_paths,
                )
                return
            forecast_preview = ForecastPreview.compute_forecast(
                fit, residual_analysis.timed.spec, residual_analysis.series_diagnostics, reader, level
            )
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(
                    render_page(fit, residual_analysis, forecast_preview, report_command, level, no_validation_reason),
                    encoding="utf-8",
                )

        source.read(write_report)

    def to_sql(self, table: str, dialect: str = "postgres", *, name: str = "prediction", mean: bool = False) -> str:
        """Return a SELECT that adds predictions to `table`, for "sqlite", "postgres" or "duckdb".

        For a log or square root of the target they are medians, or with `mean` means.
        """
        from leastwise.report.sql import to_sql

        inverse_transform = build_target_mean_expr(self._fit) if mean else self._fit.predictor.inverse_transform
        return to_sql(self._fit.predictor, table, dialect, name, inverse_transform)

    def update(self, more: Any, *, se: str | None = None) -> Model:
        """Return the model of the old rows and `more`: new rows, or another model of the same formula.

        Robust errors cannot be carried forward; pass se="classical" to go on without them.
        """
        require(not hasattr(more, "_groups"), "A model with a fit for each group cannot be merged. Choose a group.")
        if isinstance(more, Model):
            return Model(updating.update_fit(self._fit, more._fit, se), inputs=self._inputs.merge(more._inputs))
        source = open_data(more)
        inputs = self._inputs.merge(InputFiles.from_source(source))
        fit = source.read(self._wrap_with_derived_columns(partial(updating.update_fit, self._fit, se=se)))
        return Model(strip_remark_directories(fit, source), inputs=inputs)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, ready for JSON. What is undefined is None."""
        fit, inference, errors = self._fit, self._fit.inference, None
        spec, timeline = fit.design.spec, fit.design.spec.timeline
        if inference and inference.df_resid:
            errors = {"kind": inference.covariance.name, "df": int(inference.df)}
        return {
            "formula": self.formula,
            "method": fit.solution.title,
            "alpha": self.alpha,
            "standard_errors": errors,
            "coefficients": self.coefficients().to_dicts(),
            "stats": asdict(self.stats),
            "effects": {
                format_effect(effect): len(levels) for effect, levels in zip(spec.effects, spec.levels, strict=True)
            },
            "time": timeline and {"columns": list(timeline.columns), "panel": timeline.panel},
            "instruments": [] if self.instruments is None else self.instruments.to_dicts(),
            "rows": asdict(fit.row_counts),
            "validation": self.validation.to_dict() if self.validation else None,
            "notes": list(self.notes),
        }

    def save(self, path: PathLike) -> None:
        """Write a model file. An existing file is replaced only if it is a model file, or empty."""
        from leastwise.storage import model_file

        model_file.save_model(self._fit, path, self._inputs.data_paths)

    def _wrap_with_derived_columns(self, callback: Callable[[Reader], T]) -> Callable[[Reader], T]:
        """Wrap `callback` so that its reader provides the formula's lags and date parts."""
        return lambda reader: callback(
            wrap_series_reader(reader, self._fit.equations.statistics.spec, needs_order=False)
        )


def check_report_name(path: PathLike) -> str:
    """Return the extension of `path`, which must be that of a report format."""
    suffix = Path(path).suffix.lower()
    require(
        suffix in (".html", ".htm", ".xlsx", ""),
        f"Cannot write {path}: end a report's name in .html, or in .xlsx for a workbook. For a PDF, print the page "
        "from a browser.",
    )
    return suffix


def _map_rows(
    source: Source,
    reader: Reader,
    output: PathLike | None,
    request: ReadRequest,
    map_batch: Callable[[Batch], pl.DataFrame],
) -> Any:
    return (
        reader.map_to_frame(request, map_batch)
        if output is None
        else write_rows(reader, request, map_batch, output, source.paths)
    )
