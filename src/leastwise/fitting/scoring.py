"""Scoring a predictor on rows whose target is known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leastwise.design.components import evaluate_components
from leastwise.design.keys import TARGET
from leastwise.design.model_spec import MissingPolicy
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import select_usable_rows
from leastwise.errors import DataError
from leastwise.fitting.checks import check_sentinel_values
from leastwise.fitting.metrics import ErrorSums, ValidationMetrics
from leastwise.fitting.prediction import evaluate_at_fitted, predict_rows
from leastwise.formula.evaluate import Evaluator, invert_response
from leastwise.numerics.double_double import to_float64
from leastwise.results.calibration import HeldOutPredictions
from leastwise.results.predictor import Predictor
from leastwise.sources.batch import Batch
from leastwise.sources.dataset import Dataset, ValueRange


@dataclass(frozen=True)
class Evaluation(ValidationMetrics):
    notes: tuple[str, ...] = ()  # on how the data was parsed


class _EvaluationSums(NamedTuple):
    errors: ErrorSums
    ranges: dict[str, ValueRange]


def compute_actual_values(predictor: Predictor, rows: DesignBatch) -> np.ndarray:
    spec = predictor.design.spec
    return to_float64(evaluate_components(rows, spec, {TARGET: invert_response(spec.response).subject}).parts[TARGET])


def compute_error_sums(
    predictor: Predictor, rows: DesignBatch, baselines: Mapping[str, np.ndarray] | None = None
) -> ErrorSums:
    spec = predictor.design.spec
    actual = compute_actual_values(predictor, rows)
    predicted = predict_rows(predictor, rows.recode_categories(spec) if spec.pools else rows)
    values = evaluate_at_fitted(predictor.inverse_transform, predicted.values)
    targets = to_float64(Evaluator(rows.inputs, spec.transform_state).evaluate(spec.response))
    held_out = HeldOutPredictions(
        rows.positions, predicted.values, targets, rows.get_precision_weights(), rows.counts
    ).draw_sample()

    def sum_errors(values: np.ndarray) -> ErrorSums:
        return ErrorSums.from_predictions(
            actual, values, rows.weights, rows.positions, rows.frequency_weights, predictor.loss
        )

    naive = {
        name: sum_errors(np.where(np.isnan(values), np.nan, baseline)) for name, baseline in (baselines or {}).items()
    }
    return replace(sum_errors(values), unseen=predicted.unseen_counts, naive=naive, held_out=held_out)


def evaluate_predictor(predictor: Predictor, dataset: Dataset) -> Evaluation:
    training_spec = predictor.design.spec
    weights, frequencies = (
        name if name and dataset.header.matches(name) else None
        for name in (training_spec.weights, training_spec.frequencies)
    )
    missing: MissingPolicy = "drop" if training_spec.missing == "error" else training_spec.missing
    spec = replace(training_spec, weights=weights, frequencies=frequencies, clusters=(), missing=missing)

    def evaluate_batch(batch: Batch) -> _EvaluationSums:
        rows, row_counts = select_usable_rows(spec, batch)
        ranges = {
            name: ValueRange.from_values(values)
            for name, values in rows.inputs.items()
            if name not in (weights, frequencies)
        }
        return _EvaluationSums(
            compute_error_sums(predictor, rows).merge(ErrorSums(unscored=row_counts.read - rows.total)), ranges
        )

    errors, ranges = dataset.map_reduce(spec.build_request(), evaluate_batch)
    check_sentinel_values(dataset, spec.build_request(), ranges, predictor.equations.statistics.ranges)
    if not errors.row_count:
        raise DataError(
            f"None of the {errors.unscored:,} rows has both a target and a prediction. See the notes of predict."
        )
    return Evaluation(
        **vars(errors.compute_metrics("given rows", predictor.quantile)), notes=tuple(dataset.list_notes())
    )
