"""The training pipeline: accumulate sufficient statistics in enough precision, run the estimator, validate."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from leastwise.covariance.covariance_spec import CovarianceSpec, CovarianceType
from leastwise.design.folds import RandomFolds, TimeFolds, build_cluster_lookup, read_validation_times
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import RowCounts, RowLabeller, TrainingDataset
from leastwise.design.time.finding import NO_TIME_ADVICE, TimelineResult
from leastwise.design.time.series_reader import SeriesReader, wrap_series_reader
from leastwise.errors import TooFewRows, require
from leastwise.estimators.base import Estimator, FitContext
from leastwise.fitting.checks import add_dropped_row_context
from leastwise.fitting.estimation import resolve_estimator, run_estimator
from leastwise.fitting.fit import FitResult
from leastwise.fitting.grouped_fitting import check_grouped_settings
from leastwise.fitting.precision import build_normal_equations, is_small_problem
from leastwise.fitting.redundancy import verify_rank
from leastwise.fitting.validation import TUNING_FOLDS, ValidationResult, Validator
from leastwise.fixed_effects.level_discovery import discover_effect_levels
from leastwise.formula.functions import get_back_transform
from leastwise.sources.batch import Batch, ReadRequest, RescanHint
from leastwise.sources.dataset import Dataset, T
from leastwise.sources.reader import Reader
from leastwise.sufficient_statistics.accumulation import StatisticsByLabel, compute_sufficient_statistics
from leastwise.sufficient_statistics.gram_matrix import ACCEPTABLE_ERROR
from leastwise.sufficient_statistics.moments import SufficientStatistics, merge_statistics
from leastwise.sufficient_statistics.normal_equations import InsufficientPrecisionError, NormalEquations
from leastwise.sufficient_statistics.stateful_transforms import fit_stateful_transforms

MAX_FOLDS = 1_000


@dataclass(frozen=True)
class TrainingSettings:
    estimator: Estimator
    covariance_spec: CovarianceSpec = field(default_factory=CovarianceSpec)
    holdout: float | None = None
    cv: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require(isinstance(self.estimator, Estimator), "solver must be a solver object, such as lw.Ridge().")
        is_classical = self.covariance_spec.kind is CovarianceType.CLASSICAL
        require(
            is_classical or self.estimator.supports_inference, "A penalised fit has no standard errors: leave out se."
        )
        require(
            self.estimator.has_leverage or self.covariance_spec.kind not in (CovarianceType.HC2, CovarianceType.HC3),
            f"{self.covariance_spec.kind} errors rest on the leverage of plain least squares. Use HC1 or cluster.",
        )
        require(self.holdout is None or self.cv is None, "Choose either holdout or cv, not both.")
        require(self.holdout is None or 0 < self.holdout < 1, "holdout must be a share between 0 and 1, such as 0.2.")
        folds = range(2, MAX_FOLDS + 1)
        require(self.cv is None or self.cv in folds, f"cv must be a whole number from 2 to {MAX_FOLDS:,}.")
        require(isinstance(self.seed, int | np.integer) and self.seed >= 0, "seed must be a whole number, 0 or more.")


def train_model(spec: ModelSpec, dataset: Dataset, settings: TrainingSettings) -> FitResult:
    job = _TrainingJob.from_settings(spec, dataset, settings)
    return _run_with_precision_fallback(job, job.fit_model)


def _run_with_precision_fallback(job: _TrainingJob, compute_result: Callable[[_AccumulatedStatistics], T]) -> T:
    spec, dataset, estimator = job.spec, job.dataset, job.method
    # Before the first pass, the row count is at best an estimate and the column count is unknown.
    extended = is_small_problem(spec, dataset.row_count)
    accumulated = job.accumulate_statistics(extended)
    if extended != is_small_problem(spec, accumulated.equations.rows, len(accumulated.equations.design.keys)):
        extended = not extended
        del accumulated  # free its memory before the next pass
        accumulated = job.accumulate_statistics(extended)
    try:
        if (
            not extended
            and not spec.effects
            and estimator.estimate_rounding_error(accumulated.equations) > ACCEPTABLE_ERROR
        ):
            accumulated = accumulated._replace(
                equations=verify_rank(accumulated.equations, TrainingDataset(dataset, spec))
            )
            if estimator.estimate_rounding_error(accumulated.equations) > ACCEPTABLE_ERROR:
                raise InsufficientPrecisionError
        return compute_result(accumulated)
    except InsufficientPrecisionError:
        del accumulated
    return compute_result(job.accumulate_statistics(extended=True))


def build_training_row_filter(
    spec: ModelSpec, dataset: Dataset, settings: TrainingSettings, full_request: ReadRequest
) -> Callable[[Batch], np.ndarray]:
    """Return a function that masks the rows of a batch that are outside the holdout set.

    `full_request` must include every column that any pass will read.
    """
    if timeline := spec.timeline:
        time_folds = TimeFolds.split_forward(
            timeline, read_validation_times(spec, timeline, dataset), 1, settings.holdout
        )
        return lambda batch: time_folds.assign_times(timeline.compute_times(batch)) != 0
    dataset.fix_row_order(full_request)
    random_folds = RandomFolds(settings.seed, holdout=settings.holdout, clusters=build_cluster_lookup(spec, dataset))

    def compute_training_mask(batch: Batch) -> np.ndarray:
        cluster_batch = replace(batch, columns={name: batch.columns[name] for name in spec.clusters[:1]})
        rows = DesignBatch.from_batch(spec, cluster_batch)
        complete_indices = np.setdiff1d(
            rows.index, np.flatnonzero(np.any([*rows.find_nonfinite(cluster_batch.columns).missing.values()], axis=0))
        )
        training_mask = np.zeros(batch.row_count, bool)
        training_mask[complete_indices] = random_folds.assign(rows.take(complete_indices)) != 0
        return training_mask

    return compute_training_mask


def add_cross_validation(fit: FitResult, reader: Reader, fold_count: int, timed: TimelineResult) -> FitResult:
    """Return `fit` with the metrics of a cross-validation on its training rows."""
    spec = timed.spec.clear_transform_state()
    within = fit.equations.statistics.within
    if within and within.unnested_rank < within.rank:  # held-out clusters would have only unseen levels
        spec = replace(spec, clusters=())
    job = replace(
        _TrainingJob.from_settings(
            spec, wrap_series_reader(reader, spec), TrainingSettings(fit.estimator, cv=fold_count)
        ),
        tuning=None,
    )
    held_out = _run_with_precision_fallback(job, job.run_validation)
    splits_clusters = spec.clusters != timed.spec.clusters
    metrics = replace(held_out.metrics, splits_clusters=splits_clusters) if held_out else None
    return replace(fit, validation=metrics).add_remarks("reading", timed.notes)


class _AccumulatedStatistics(NamedTuple):
    equations: NormalEquations
    row_counts: RowCounts
    folds: list[SufficientStatistics]  # for tuning
    validation_statistics: StatisticsByLabel


@dataclass(frozen=True)
class _TrainingJob:
    spec: ModelSpec
    dataset: Dataset
    method: Estimator
    errors: CovarianceSpec
    tuning: RandomFolds | TimeFolds | None
    validation: Validator | None

    @classmethod
    def from_settings(cls, spec: ModelSpec, dataset: Dataset, settings: TrainingSettings) -> _TrainingJob:
        if spec.groups:
            check_grouped_settings(spec, settings.estimator, settings.covariance_spec)
        estimator = resolve_estimator(spec, settings.estimator)
        covariance_spec = _resolve_covariance_spec(spec, dataset, settings)
        tuning: RandomFolds | TimeFolds | None = None
        validation = None
        has_validation = bool(settings.holdout or settings.cv)
        if (has_validation or estimator.requires_tuning) and (timeline := spec.timeline):
            times = read_validation_times(spec, timeline, dataset)
            if has_validation:
                validation = Validator(
                    TimeFolds.split_forward(timeline, times, int(settings.cv or 1), settings.holdout), estimator
                )
            if estimator.requires_tuning and len(times):
                tuning = TimeFolds.split_evenly(timeline, times, TUNING_FOLDS)
        elif has_validation or estimator.requires_tuning:
            dataset.fix_row_order(spec.build_request())
            clusters = build_cluster_lookup(spec, dataset)
            if estimator.requires_tuning:
                tuning = RandomFolds(settings.seed, TUNING_FOLDS, clusters=clusters)
            if has_validation:
                validation = Validator(
                    RandomFolds(settings.seed, int(settings.cv or 2), settings.holdout, clusters), estimator
                )
        return cls(
            fit_stateful_transforms(discover_effect_levels(spec, dataset), dataset),
            dataset,
            estimator,
            covariance_spec,
            tuning,
            validation,
        )

    def accumulate_statistics(self, extended: bool) -> _AccumulatedStatistics:
        spec, dataset, validation = self.spec, self.dataset, self.validation
        labellers: list[RowLabeller | None] = [self.tuning.assign] if self.tuning else []
        if validation:
            labellers.append(validation.assign_labels)
        copy_count = (TUNING_FOLDS if self.tuning else 0) + (validation.label_count if validation else 0)
        row_counts, groupings = compute_sufficient_statistics(
            spec, dataset, extended, labellers or [None], max(copy_count, 1), self._get_rescan_hint()
        )
        by_labeller = dict(zip(labellers, groupings, strict=False))
        validation_statistics = by_labeller[validation.assign_labels] if validation else {}
        statistics_by_label, *_ = groupings  # each grouping covers all rows; tuning's is first
        label_statistics = [statistics_by_label[label] for label in sorted(statistics_by_label)]
        folds = label_statistics if self.tuning else []
        statistics = merge_statistics([SufficientStatistics.empty(spec), *label_statistics])
        statistics = replace(statistics, spec=spec)  # workers return copies, whose equality ignores training_format
        return _AccumulatedStatistics(
            build_normal_equations(statistics, row_counts, self.method), row_counts, folds, validation_statistics
        )

    def _get_rescan_hint(self) -> RescanHint:
        spec = self.spec
        needs_residuals = (
            self.errors.kind is not CovarianceType.CLASSICAL or get_back_transform(spec.response) is not None
        )
        if needs_residuals or self.validation or self.method.reads_rows or spec.effects or spec.groups:
            return RescanHint.SURELY
        return RescanHint.MAYBE if self.tuning or spec.has_transform_state else RescanHint.NEVER

    def run_validation(self, accumulated: _AccumulatedStatistics) -> ValidationResult | None:
        if self.validation is None:
            return None
        try:
            return self.validation.fit_and_evaluate(self.spec, self.dataset, accumulated.validation_statistics)
        except TooFewRows as error:
            raise add_dropped_row_context(error, accumulated.row_counts, accumulated.equations.rows) from None

    def fit_model(self, accumulated: _AccumulatedStatistics) -> FitResult:
        spec, dataset = self.spec, self.dataset
        solution = run_estimator(
            self.method,
            FitContext(accumulated.equations, TrainingDataset(dataset, spec), self.errors, accumulated.folds),
        )
        held_out = self.run_validation(accumulated)
        fit = FitResult(self.method, solution, accumulated.row_counts, self.errors.kind).add_remarks(
            "reading", dataset.list_notes()
        )
        return fit if held_out is None else replace(fit, validation=held_out.metrics, calibration=held_out.calibration)


def _resolve_covariance_spec(spec: ModelSpec, dataset: Dataset, settings: TrainingSettings) -> CovarianceSpec:
    covariance_type = settings.covariance_spec.kind
    require(len(spec.clusters) <= 2, "cluster takes one or two columns.")
    if spec.clusters:
        require(
            covariance_type in (CovarianceType.CLASSICAL, CovarianceType.HC1),
            "cluster sets the standard errors: leave out se.",
        )
        return CovarianceSpec(CovarianceType.CLUSTERED) if settings.estimator.supports_inference else CovarianceSpec()
    require(
        not spec.effects or covariance_type not in (CovarianceType.HC2, CovarianceType.HC3),
        f"{covariance_type} errors need each row's leverage, which absorbed effects hide. Use HC1 or cluster.",
    )
    require(
        not spec.frequencies or not covariance_type.is_hac,
        f"{covariance_type.title()} errors need each row in its place in time, so they do not go with frequencies.",
    )
    if isinstance(dataset, SeriesReader) and dataset.timeline:
        if covariance_type is CovarianceType.NEWEY_WEST:
            dataset.reject_duplicate_periods("Newey-West", ", use driscoll-kraay errors")
        return settings.covariance_spec
    require(
        covariance_type is not CovarianceType.DRISCOLL_KRAAY,
        f"Driscoll-Kraay errors need the rows' places in time. {NO_TIME_ADVICE}",
    )
    require(
        dataset.is_ordered or covariance_type is not CovarianceType.NEWEY_WEST,
        f"Newey-West errors need the rows in order, which Spark does not keep. {NO_TIME_ADVICE}",
    )
    return settings.covariance_spec
