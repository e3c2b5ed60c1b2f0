"""Leave-one-out errors for a penalised fit that was not validated.

Omitting one row from a ridge fit divides its residual by 1 - leverage. For the lasso that holds while the active set is
unchanged (Rad and Maleki, 2020), so no refit is needed.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from leastwise.design.keys import TARGET
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.estimators.base import EstimatorResult
from leastwise.fitting.fit import FitResult
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.sampling import compute_sampling_keys
from leastwise.results.calibration import Calibration, HeldOutPredictions
from leastwise.results.predictor import Predictor
from leastwise.sources.dataset import Dataset

_LEVERAGE_MULTIPLICATION_BUDGET = 2e9  # multiplications, for the leverages of the sample
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2_000, 30_000


def add_loo_calibration(fit: FitResult, dataset: Dataset) -> FitResult:
    """Add a leave-one-out calibration. Clustered and time series data need validation instead, because a row of a known
    cluster or series is easier to predict than a new one.
    """
    spec = fit.design.spec
    if fit.validation or fit.solution.hat is None or spec.clusters or spec.timeline:
        return fit
    sample_size = np.clip(
        _LEVERAGE_MULTIPLICATION_BUDGET / len(fit.design.keys) ** 2, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS
    )
    sample_fraction = 1.0 if spec.frequencies else sample_size / fit.equations.rows
    return replace(
        fit,
        calibration=Calibration.from_held_out(
            compute_loo_predictions(fit.solution, fit.build_training_dataset(dataset), sample_fraction)
        ),
    )


def compute_loo_predictions(
    solution: EstimatorResult, training: TrainingDataset, sample_fraction: float = 1.0
) -> HeldOutPredictions:
    """Return leave-one-out predictions for a sample of `sample_fraction` of the training rows."""
    predictor = solution.predictor
    hat = np.zeros((0, len(predictor.design.keys))) if solution.hat is None else solution.hat()
    sampled = replace(training, row_filter=partial(_is_sampled, sample_fraction))
    return predictor.map_reduce(sampled, partial(_compute_batch_loo_predictions, predictor, hat))


def _is_sampled(sample_fraction: float, rows: DesignBatch) -> np.ndarray:
    return compute_sampling_keys(rows.positions) < sample_fraction


def _compute_batch_loo_predictions(predictor: Predictor, hat: np.ndarray, rows: DesignBatch) -> HeldOutPredictions:
    equations, precision_weights = predictor.equations, rows.get_precision_weights()
    mean_coordinates = hat @ (equations.columns.means - equations.columns.shift)
    reordered_hat = to_float64(predictor.layout.reorder_columns(hat))
    errors = np.zeros(rows.row_count)
    for residual_block in predictor.iter_residual_blocks(rows):
        coordinates = residual_block.block.columns.multiply_rows(reordered_hat) - (
            mean_coordinates[:, None] if equations.intercept else 0.0
        )
        leverages = (coordinates**2).sum(axis=0) + equations.intercept / equations.weight
        errors[residual_block.span] = residual_block.residuals / np.maximum(
            1 - leverages * precision_weights[residual_block.span], 1e-9
        )
    actual = to_float64(rows.parts[TARGET])
    return HeldOutPredictions(rows.positions, actual - errors, actual, precision_weights, rows.counts).draw_sample()
