"""Per-row influence measures, with the conventions of R.

All follow from a row's residual e and leverage h, since leaving the row out would turn its residual into e / (1 - h).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.covariance.heteroskedastic import UNIT_LEVERAGE_TOLERANCE
from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.keys import TARGET
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import build_training_rows
from leastwise.errors import DataError, require
from leastwise.fitting.fit import FitResult
from leastwise.fitting.tables import build_nullable_table
from leastwise.numerics.double_double import to_float64
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.loss import HuberLoss
from leastwise.results.predictor import Predictor, ResidualBlock
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.dataset import Dataset


class InfluenceMeasures(NamedTuple):
    """On the model's scale. Those that need inference are NaN for a fit without it."""

    fitted: np.ndarray
    residual: np.ndarray
    leverage: np.ndarray
    standardized: np.ndarray
    studentized: np.ndarray
    cooks: np.ndarray
    dffits: np.ndarray


class Observations(NamedTuple):
    """The inputs of the influence measures for some training rows."""

    target: np.ndarray
    residual: np.ndarray
    weights: np.ndarray  # precision weights, without frequency weights

    @classmethod
    def from_block(cls, predictor: Predictor, rows: DesignBatch, residual_block: ResidualBlock) -> Observations:
        residual = predictor.get_training_residuals(residual_block)
        return cls(
            to_float64(rows.parts[TARGET])[residual_block.span],
            residual,
            rows.get_precision_weights(residual_block.span),
        )

    def take(self, index: np.ndarray) -> Observations:
        return Observations(*(values[index] for values in self))


def compute_one_minus_leverage(leverage: np.ndarray) -> np.ndarray:
    """Return 1 - h, or NaN where `leverage` is 1 to within rounding."""
    one_minus_leverage = 1 - leverage
    one_minus_leverage[one_minus_leverage < UNIT_LEVERAGE_TOLERANCE] = np.nan
    return one_minus_leverage


def compute_influence_measures(fit: FitResult, observed: Observations, leverage: np.ndarray) -> InfluenceMeasures:
    fitted = observed.target - observed.residual
    inference = fit.inference
    if inference is None or not fit.has_influence:
        undefined = np.full(len(fitted), np.nan)
        return InfluenceMeasures(
            fitted,
            observed.residual,
            undefined if inference is None else leverage,
            undefined,
            undefined,
            undefined,
            undefined,
        )
    leverage = np.minimum(leverage, 1.0)
    one_minus_leverage, df = compute_one_minus_leverage(leverage), inference.df_resid or np.nan
    standardized = observed.residual * np.sqrt(observed.weights / one_minus_leverage) / (inference.sigma or np.nan)
    remaining = df - standardized**2  # in proportion to the RSS without the row
    remaining[(remaining <= 1e-12 * df) | (df == 1)] = np.nan
    studentized = standardized * np.sqrt((df - 1) / remaining)
    return InfluenceMeasures(
        fitted=fitted,
        residual=observed.residual,
        leverage=leverage,
        standardized=standardized,
        studentized=studentized,
        cooks=standardized**2 * leverage / (one_minus_leverage * (inference.rank or np.nan)),
        dffits=studentized * np.sqrt(leverage / one_minus_leverage),
    )


class RowChecksums(NamedTuple):
    """Sums that verify that a pass read the same rows as the fit."""

    rows: int
    target: float
    squares: float  # of the residuals

    @classmethod
    def from_block(cls, rows: DesignBatch, residual_block: ResidualBlock) -> RowChecksums:
        target = to_float64(rows.compute_net_target(False, residual_block.span))
        residuals = residual_block.residuals
        if rows.weights is None:
            return cls(len(target), float(target.sum()), float(residuals @ residuals))
        weights = rows.weights[residual_block.span]
        row_count = (
            len(target) if rows.frequency_weights is None else int(rows.frequency_weights[residual_block.span].sum())
        )
        return cls(row_count, float(weights @ target), float(weights @ residuals**2))


def check_training_rows(predictor: Predictor, sums: RowChecksums) -> None:
    equations, target = predictor.equations, predictor.equations.overall.target
    same_mean = abs(sums.target / equations.weight - target.mean) <= 1e-9 * target.size
    scale = predictor.rss or equations.weight * target.deviation**2
    same_errors = not target.deviation or abs(sums.squares - predictor.rss) <= 1e-5 * scale
    if sums.rows != equations.rows or not same_mean or not same_errors:
        raise DataError(
            f"The data differs from the {equations.rows:,} rows that were fitted. "
            "Pass the training data; to score other rows, use evaluate or predict."
        )


class InfluenceTask(NamedTuple):
    request: ReadRequest
    compute_measures: Callable[[Batch], pl.DataFrame]  # null for rows that the fit dropped


def build_influence_task(fit: FitResult, dataset: Dataset) -> InfluenceTask:
    predictor, spec = fit.predictor, fit.equations.statistics.spec
    require(
        fit.equations.is_projection,
        "Influence needs each row's leverage, which is not known with effects or instruments. For the rows that the "
        "model misses most, use check or predict.",
    )
    check_training_rows(
        predictor, reduce_residual_blocks(predictor, fit.build_training_dataset(dataset), RowChecksums.from_block)
    )
    basis = OrthonormalBasis.from_predictor(predictor) if fit.inference else None

    def compute_batch_measures(batch: Batch) -> pl.DataFrame:
        design_batch = build_training_rows(spec, batch, predictor.extended, fit.design.fills).rows
        columns = np.full((len(InfluenceMeasures._fields), batch.row_count), np.nan)
        index = design_batch.index
        for residual_block in predictor.iter_residual_blocks(design_batch):
            observed = Observations.from_block(predictor, design_batch, residual_block)
            squared_norms = basis.compute_squared_norms(basis.rows(residual_block.block)) if basis else np.nan
            columns[:, index[residual_block.span]] = compute_influence_measures(
                fit, observed, squared_norms * observed.weights
            )
        measured = dict(zip(InfluenceMeasures._fields, columns, strict=True))
        if isinstance(predictor.loss, HuberLoss):
            measured["weight"] = np.full(batch.row_count, np.nan)
            measured["weight"][index] = predictor.loss.compute_weights(
                measured["residual"][index], design_batch.get_precision_weights()
            )
        return build_nullable_table(**measured)

    return InfluenceTask(spec.build_request(), compute_batch_measures)
