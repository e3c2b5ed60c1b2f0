"""The mean of a target that was fitted on a logarithmic or root scale.

The inverse transform gives the median, and a sum of medians tends to underestimate the total. Duan (1983), "Smearing
estimate", averages the inverse-transformed prediction over all residuals. For these transforms, one mean over the
residuals is sufficient.
"""

from dataclasses import replace

import numpy as np

from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.keys import TARGET
from leastwise.design.rows import DesignBatch
from leastwise.errors import LeastwiseError, require
from leastwise.fitting.fit import FitResult, Smearing
from leastwise.formula.evaluate import FITTED, invert_response
from leastwise.formula.functions import get_back_transform
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.results.predictor import ResidualBlock
from leastwise.sources.dataset import Dataset


def add_smearing_estimate(fit: FitResult, dataset: Dataset) -> FitResult:
    """Return `fit` with a smearing estimate, if its target transform needs one."""
    inverse_transform = get_back_transform(fit.design.spec.response)
    if (
        inverse_transform is None
        or fit.predictor.log_bias_correction is not None
        or fit.predictor.quantile
        or fit.predictor.groups
    ):
        return fit
    smear = inverse_transform.transform_residuals

    def sum_retransformed(rows: DesignBatch, residual_block: ResidualBlock) -> np.ndarray:
        target = to_float64(rows.parts[TARGET])[residual_block.span]
        residuals = residual_block.residuals
        with np.errstate(over="ignore"):
            values = smear(np.array([residuals, target - residuals, target]))
            return values.sum(axis=1) if rows.weights is None else values @ rows.weights[residual_block.span]

    means = (
        reduce_residual_blocks(fit.predictor, fit.build_training_dataset(dataset), sum_retransformed)
        / fit.equations.weight
    )
    residual_mean, fitted_mean, target_mean = means.tolist()
    if not np.isfinite(means).all() or not target_mean:
        return fit
    return replace(
        fit, smearing=Smearing(residual_mean, inverse_transform.joined(fitted_mean, residual_mean) / target_mean)
    )


def build_target_mean_expr(fit: FitResult) -> Expr:
    """Return an expression in FITTED for the target's mean, in its original units."""
    require(fit.predictor.quantile is None, "A quantile fit predicts no mean. For one, fit by least squares.")
    response = fit.design.spec.response
    inverse_transform = get_back_transform(response)
    if inverse_transform is None or fit.predictor.log_bias_correction is not None:
        return fit.predictor.inverse_transform
    if fit.smearing is None:
        raise LeastwiseError(
            "The mean needs the residuals of all the rows, which an updated or older model lacks, as does a "
            "group's. Fit it again."
        )
    return invert_response(response, inverse_transform.apply_smearing(FITTED, fit.smearing.average)).inverse_expr
