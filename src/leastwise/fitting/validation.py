"""Holdout and cross-validation: each fold is scored by a model that was fitted without it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from leastwise.design.folds import RandomFolds, TimeFolds
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset, select_usable_rows
from leastwise.errors import LeastwiseError, TooFewRows
from leastwise.estimators.base import Estimator, FitContext
from leastwise.estimators.least_squares import LeastSquares
from leastwise.estimators.losses import MEstimator
from leastwise.estimators.penalised import Penalised
from leastwise.fitting.estimation import run_estimator
from leastwise.fitting.metrics import ErrorSums, ValidationMetrics
from leastwise.fitting.naive import NaiveBaselines
from leastwise.fitting.scoring import compute_actual_values, compute_error_sums
from leastwise.formatting import format_count
from leastwise.formula.tree import Expr
from leastwise.numerics.weighted_moments import WeightedMoments
from leastwise.results.calibration import Calibration, HeldOutPredictions
from leastwise.results.predictor import Predictor
from leastwise.sources.batch import Batch
from leastwise.sources.dataset import Dataset
from leastwise.sources.threads import merge
from leastwise.sufficient_statistics.accumulation import StatisticsByLabel, compute_sufficient_statistics
from leastwise.sufficient_statistics.moments import SufficientStatistics, iter_complements, merge_statistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations
from leastwise.sufficient_statistics.stateful_transforms import fit_stateful_transforms

TUNING_FOLDS = 10


class ValidationResult(NamedTuple):
    metrics: ValidationMetrics
    predictions: dict[int, HeldOutPredictions]  # by fold

    @property
    def calibration(self) -> Calibration | None:
        return Calibration.from_held_out(reduce(merge, self.predictions.values(), None))


@dataclass(frozen=True)
class Validator:
    split: RandomFolds | TimeFolds
    estimator: Estimator

    @property
    def subfold_count(self) -> int:
        """The number of subfolds in each fold. A self-tuning estimator cross-validates on the training subfolds."""
        if not self.estimator.requires_tuning:
            return 1
        if isinstance(self.split, TimeFolds):  # where the first fold has only one before it
            return TUNING_FOLDS // 2
        return math.ceil((TUNING_FOLDS - 1) / (self.split.folds - 1))

    @property
    def label_count(self) -> int:
        return self.split.folds * self.subfold_count

    def format_title(self, fold_count: int) -> str:
        split, holdout = self.split, self.split.holdout
        if isinstance(split, TimeFolds):
            period_text = (
                f"the last {len(split.times) - split.starts[0]:,} of {format_count(len(split.times), 'period')}"
            )
            return (
                f"holdout of {period_text}"
                if holdout
                else f"{split.folds - 1}-fold forward validation on {period_text}"
            )
        return f"{100 * holdout:g}% holdout" if holdout else f"{fold_count}-fold cross-validation"

    def assign_labels(self, rows: DesignBatch) -> np.ndarray:
        """Label each row by its fold and subfold."""
        if isinstance(self.split, TimeFolds):
            return self.split.cut(self.subfold_count).assign(rows)
        folds = self.split.assign(rows)
        if self.subfold_count == 1:
            return folds
        return folds * self.subfold_count + RandomFolds(
            self.split.seed + 1, self.subfold_count, clusters=self.split.clusters
        ).assign(rows)

    def fit_and_evaluate(
        self, spec: ModelSpec, dataset: Dataset, label_statistics: StatisticsByLabel
    ) -> ValidationResult:
        """Fit and score the folds, given the sufficient statistics of each label."""
        folds = sorted({label // self.subfold_count for label in label_statistics})
        if len(folds) < 2:
            raise TooFewRows(f"There are too few rows or clusters for a {self.format_title(self.split.folds)}.")
        predictors: dict[int, Predictor] = {}
        try:
            for fold, context in self._generate_fit_contexts(spec, dataset, label_statistics, folds):
                self.estimator.validate_equations(context.equations)
                predictors[fold] = run_estimator(self.estimator, context).predictor
        except LeastwiseError as error:
            raise type(error)(
                f"In the {self.format_title(self.split.folds)}, without the rows held out: {error}"
            ) from None
        return self.evaluate_folds(spec, dataset, predictors, len(folds))

    def evaluate_folds(
        self, spec: ModelSpec, dataset: Dataset, predictors: Mapping[int, Predictor], fold_count: int
    ) -> ValidationResult:
        """Score each fold that has a predictor."""
        naive, split = NaiveBaselines.from_spec(spec, dataset), self.split

        def evaluate_batch(batch: Batch) -> tuple[dict[int, ErrorSums], dict[int, WeightedMoments]]:
            rows = select_usable_rows(spec, naive.select_model_columns(batch)).rows
            errors = {}
            target_moments = {}
            for fold, fold_rows in rows.iterate_groups(split.assign(rows)):
                if isinstance(split, TimeFolds):
                    target_moments[fold] = WeightedMoments.from_values(
                        compute_actual_values(predictors[min(predictors)], fold_rows), fold_rows.weights
                    )
                    if fold in predictors and spec.lead > 1:
                        fold_rows = split.select_after_lead(fold_rows, fold, spec.lead)
                if fold in predictors:
                    errors[fold] = compute_error_sums(
                        predictors[fold], fold_rows, naive.compute_values(batch, fold_rows)
                    )
            return errors, target_moments

        errors, target_moments = dataset.map_reduce(naive.request, evaluate_batch)
        quantile = predictors[min(predictors)].quantile
        metrics = reduce(ErrorSums.merge, errors.values(), ErrorSums()).compute_metrics(
            self.format_title(fold_count), quantile
        )
        if isinstance(split, TimeFolds):
            baseline = _compute_historical_mean_rmse(errors, target_moments) if metrics.n else None
            metrics = replace(metrics, since=float(split.times[split.starts[0]]), baseline_rmse=baseline)
        return ValidationResult(metrics, {fold: sums.held_out for fold, sums in errors.items() if sums.held_out})

    def _generate_fit_contexts(
        self, spec: ModelSpec, dataset: Dataset, label_statistics: StatisticsByLabel, folds: list[int]
    ) -> Iterator[tuple[int, FitContext]]:
        """Yield each test fold with the fit context of its training folds."""
        if isinstance(self.split, TimeFolds):
            test_folds = folds[-2::-1]  # from the earliest, so that each trains on the sum so far
            training_totals: Iterable[SufficientStatistics] = accumulate(
                [merge_statistics(self._get_fold_statistics(label_statistics, fold)) for fold in folds[:0:-1]],
                SufficientStatistics.merge,
            )
        else:
            test_folds = folds[:1] if self.split.holdout else folds
            training_totals = iter_complements(
                [merge_statistics(self._get_fold_statistics(label_statistics, fold)) for fold in folds]
            )
        needs_refit = spec.has_transform_state and not _is_transform_state_reusable(spec, self.estimator)
        merger = _TuningFoldMerger(label_statistics)
        for fold, training_total in zip(test_folds, training_totals, strict=False):
            fold_spec, row_filter = spec, partial(self._is_training_row, fold)
            if needs_refit:  # stateful transforms such as spline() are refitted, which takes extra passes
                fold_spec = fit_stateful_transforms(spec.clear_transform_state(), dataset, row_filter)
                (label_statistics,) = compute_sufficient_statistics(
                    fold_spec, dataset, training_total.products.extended, [self.assign_labels], self.label_count
                ).summaries
                merger = _TuningFoldMerger(label_statistics)
                training_total = merge_statistics(
                    label_statistics[label] for label in self._get_training_labels(label_statistics, fold)
                )
            tuning_folds = (
                merger.merge_tuning_folds(self._get_training_labels(label_statistics, fold))
                if self.estimator.requires_tuning
                else []
            )
            yield (
                fold,
                FitContext(
                    NormalEquations.from_statistics(training_total),
                    TrainingDataset(dataset, fold_spec, row_filter),
                    folds=tuning_folds,
                    is_fold=True,
                ),
            )

    def _get_fold_statistics(self, label_statistics: StatisticsByLabel, fold: int) -> list[SufficientStatistics]:
        return [label_statistics[label] for label in sorted(label_statistics) if label // self.subfold_count == fold]

    def _get_training_labels(self, label_statistics: StatisticsByLabel, fold: int) -> list[int]:
        labels = np.array(sorted(label_statistics))
        return labels[self.is_training_fold(labels // self.subfold_count, fold)].tolist()

    def _is_training_row(self, fold: int, rows: DesignBatch) -> np.ndarray:
        return self.is_training_fold(self.split.assign(rows), fold)

    def is_training_fold(self, folds: np.ndarray, test_fold: int) -> np.ndarray:
        """Return a mask of the `folds` on which the model for `test_fold` may be trained."""
        return folds > test_fold if isinstance(self.split, TimeFolds) else folds != test_fold


@dataclass(frozen=True)
class _TuningFoldMerger:
    """Merges adjacent folds when there are so many that hyperparameter tuning would be too slow."""

    label_statistics: StatisticsByLabel
    cache: dict[tuple[int, ...], SufficientStatistics] = field(default_factory=dict)

    def merge_tuning_folds(self, labels: list[int]) -> list[SufficientStatistics]:
        if len(labels) < 2 * TUNING_FOLDS:
            return [self.label_statistics[label] for label in labels]
        # Keep the same boundaries if that leaves enough runs, so that most are cached for the next fold.
        label_count = len(self.label_statistics) if 2 * len(labels) > len(self.label_statistics) else len(labels)
        runs = [tuple(run) for _, run in groupby(labels, lambda label: label * TUNING_FOLDS // label_count)]
        run_statistics = {
            run: self.cache.get(run) or merge_statistics(self.label_statistics[label] for label in run) for run in runs
        }
        self.cache.clear()
        self.cache.update(run_statistics)
        return list(run_statistics.values())


def _is_transform_state_reusable(spec: ModelSpec, estimator: Estimator) -> bool:
    """Whether the transform state is only centres and scales that affect no prediction, so that folds can reuse it."""
    if spec.pools or not spec.intercept or spec.instruments:
        return False
    if estimator != LeastSquares() and not isinstance(estimator, MEstimator | Penalised):
        return False
    calls = {expr for expr in spec.factors if expr.op in ("center", "scale")}
    other_exprs = (*(expr.args[0] for expr in calls), *(expr for expr in spec.expressions if expr not in calls))
    are_nested = any(calls.intersection(expr.walk()) for expr in other_exprs)
    if are_nested or spec.transform_state.keys() != {expr.text for expr in calls}:
        return False
    # Shifting a factor adds a multiple of the rest of its term, which least squares absorbs if that is also a term.
    absorbs_shifts = not isinstance(estimator, Penalised) and not spec.fills_missing
    margins: set[frozenset[Expr]] = {frozenset(), *(map(frozenset, spec.terms) if absorbs_shifts else ())}
    return all(frozenset(term) - {call} in margins for term in spec.terms for call in calls.intersection(term))


def _compute_historical_mean_rmse(errors: dict[int, ErrorSums], target_moments: dict[int, WeightedMoments]) -> float:
    """Return the RMSE of predicting each fold by the mean of the earlier folds; its own mean would leak the future."""
    squares = 0.0
    for fold, sums in errors.items():
        earlier_moments = reduce(
            WeightedMoments.merge, (moments for other_fold, moments in target_moments.items() if other_fold > fold)
        )
        squares += sums.target.squares + sums.target.weight * (sums.target.mean - earlier_moments.mean) ** 2
    return math.sqrt(squares / sum(sums.target.weight for sums in errors.values()))
