"""The normalised arguments of `fit`, and the pipeline that fits a formula."""

from dataclasses import dataclass

from leastwise.api.arguments import normalize_column_names
from leastwise.design.binding import bind_formula, check_ambiguous_names
from leastwise.design.model_spec import MissingPolicy, ModelSpec
from leastwise.design.time.finding import TimelineResult, TimeOptions, resolve_timeline
from leastwise.design.time.series_reader import SeriesReader, wrap_series_reader
from leastwise.fitting.calibrating import add_loo_calibration
from leastwise.fitting.checks import check_sentinel_values
from leastwise.fitting.fit import FitResult
from leastwise.fitting.smearing import add_smearing_estimate
from leastwise.fitting.training import TrainingSettings, train_model
from leastwise.sources.reader import Reader


@dataclass(frozen=True)
class FitRequest:
    settings: TrainingSettings
    timing: TimeOptions
    missing: MissingPolicy
    weights: str | None
    frequencies: str | None
    clusters: tuple[str, ...]
    by: tuple[str, ...]
    auto: bool

    @property
    def reserved_columns(self) -> tuple[str, ...]:
        """The cluster, group, weight and frequency columns, which are excluded from the predictors."""
        return (
            *self.clusters,
            *self.by,
            *normalize_column_names(self.weights),
            *normalize_column_names(self.frequencies),
        )

    def bind_formula(self, formula: str, reader: Reader) -> ModelSpec:
        return bind_formula(formula, reader, self.weights, self.clusters, self.missing, self.frequencies, self.by)

    def attach_timeline(self, spec: ModelSpec, reader: Reader) -> TimelineResult:
        settings = self.settings
        validates = bool(self.auto or settings.holdout or settings.cv or settings.estimator.requires_tuning)
        needs_time = settings.covariance_spec.kind.is_hac
        timed = resolve_timeline(spec, reader, self.timing, validates, needs_time)
        may_be_panel = len(spec.groups) == 1 and spec.lags and not self.timing.panel
        if may_be_panel and SeriesReader(reader, timed.spec).has_duplicate_periods:  # so each group is a series
            by_group = self.timing._replace(panel=spec.groups[0])
            return resolve_timeline(spec, reader, by_group, validates, needs_time)
        return timed


def fit_formula(request: FitRequest, formula: str, reader: Reader) -> FitResult:
    check_ambiguous_names(formula, reader.header.names)
    spec, time_notes, _ = request.attach_timeline(request.bind_formula(formula, reader), reader)
    series = wrap_series_reader(reader, spec)
    fit = train_model(spec, series, request.settings)
    check_sentinel_values(series, spec.build_request(), fit.equations.statistics.ranges)
    return add_loo_calibration(add_smearing_estimate(fit.add_remarks("reading", time_notes), series), series)
