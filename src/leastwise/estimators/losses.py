"""Huber and quantile regression."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from leastwise.covariance import compute_sandwich
from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.selection import TrainingDataset
from leastwise.errors import LeastwiseError, require
from leastwise.estimators.base import EstimatorResult, FitContext, declare_setting
from leastwise.estimators.least_squares import Unpenalised, fit_least_squares, format_redundancy_notes
from leastwise.formatting import format_compact_number, format_count, format_list, format_percent
from leastwise.losses.huber import fit_huber
from leastwise.losses.pinball import fit_quantile
from leastwise.losses.points import compute_median_magnitude
from leastwise.losses.standard_errors import (
    HuberStatistics,
    ResidualDispersion,
    compute_bandwidth,
    compute_kernel_products,
)
from leastwise.numerics.double_double import set_entries, to_double_double, to_float64
from leastwise.numerics.products import compute_extended_dot
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.covariance import Covariance
from leastwise.results.inference import Inference
from leastwise.results.loss import HuberLoss, Loss, PinballLoss
from leastwise.results.predictor import Predictor
from leastwise.sources.batch import format_row_positions

_MIN_TAIL_ROWS = 5  # rows beyond a quantile, for each coefficient
_NOT_UNIQUE_NOTE = "The solution is not unique: other estimates near these have the same loss."


@dataclass(frozen=True)
class MEstimator(Unpenalised):
    reads_rows = True

    @property
    def has_leverage(self) -> bool:
        return False

    def require_dataset(self, context: FitContext) -> TrainingDataset:
        if context.dataset is None:
            raise LeastwiseError(f"{self.name} needs all the rows at once. Fit again on them all.")
        require(context.dataset.dataset.is_on_host, f"{self.name} does not run on a device. Pass NumPy arrays.")
        return context.dataset


@dataclass(frozen=True)
class Huber(MEstimator):
    """Downweight the rows whose residual exceeds `k` robust standard deviations. It matches MASS::rlm."""

    name = "Huber regression"

    k: float = declare_setting(1.345, "The miss, in robust deviations, beyond which Huber weights rows down (1.345).")

    def __post_init__(self) -> None:
        require(isinstance(self.k, Real) and 0.1 <= self.k < math.inf, "k must be a number from 0.1, such as 1.345.")

    def fit(self, context: FitContext) -> EstimatorResult:
        dataset = self.require_dataset(context)
        basis = _build_basis(context)
        equations = context.equations
        title, notes = "Huber's loss", format_redundancy_notes(equations)
        if not equations.factor.rss or not equations.factor.rank:
            return _build_result_without_errors(title, replace(basis.predictor, loss=HuberLoss(0.0)), notes)
        huber_fit = fit_huber(basis, dataset, self.k)
        if not huber_fit.scale:
            note = "Most rows lie exactly on the fit, so Huber's scale is 0 and this is the fit of the median."
            coordinates, _, sample = fit_quantile(basis, dataset, 0.5)
            predictor = _build_predictor(basis, coordinates, HuberLoss(0.0), compute_median_magnitude(sample.target))
            return _build_result_without_errors(title, predictor, (*notes, note))
        threshold = self.k * huber_fit.scale
        predictor = _build_predictor(basis, huber_fit.coordinates, HuberLoss(threshold), huber_fit.scale)
        if context.is_fold:
            return EstimatorResult(title, predictor)

        statistics = HuberStatistics.compute_from_residuals(
            predictor, dataset, threshold, with_hessian=context.covariance_spec.kind is not CovarianceType.CLASSICAL
        )
        rank = equations.factor.rank
        if statistics.hessian is None:
            variance = (
                statistics.compute_sigma(equations.rows, rank) ** 2
                if statistics.outlier_count < equations.rows
                else 0.0
            )
            covariance = Covariance("Huber's", matrix=variance * np.eye(rank))
        else:
            hessian = OrthonormalBasis.from_predictor(predictor).matrix(statistics.hessian)
            covariance = compute_sandwich(predictor, context.covariance_spec, dataset).apply_inverse_hessian(hessian)
        inference = Inference(predictor, replace(covariance, scale=huber_fit.scale))
        hat_factor = to_float64(equations.factor.inverse)[equations.design.slopes]
        if not huber_fit.is_unique:
            notes += (_NOT_UNIQUE_NOTE,)
        note = _format_weight_note(statistics, threshold, equations.rows)
        return EstimatorResult(title, predictor, inference, notes=(*notes, note), hat=hat_factor.copy)


@dataclass(frozen=True)
class Quantile(MEstimator):
    """Fit the conditional `quantile` of the target: by default, the median. It matches quantreg::rq."""

    name = "Quantile regression"

    quantile: float = declare_setting(0.5, "The share of the rows that are to lie below the fit (0.5).")

    def __post_init__(self) -> None:
        is_valid = isinstance(self.quantile, Real) and 1e-4 <= self.quantile <= 1 - 1e-4
        require(is_valid, "quantile must be a share from 0.0001 to 0.9999, such as 0.9 for the 90th percentile.")

    def fit(self, context: FitContext) -> EstimatorResult:
        dataset = self.require_dataset(context)
        basis = _build_basis(context)
        equations = context.equations
        title = f"regression of the {self.quantile:g} quantile"
        notes = format_redundancy_notes(equations)
        if not equations.factor.rss or not equations.factor.rank:
            return _build_result_without_errors(title, replace(basis.predictor, loss=PinballLoss(self.quantile)), notes)
        coordinates, is_unique, sample = fit_quantile(basis, dataset, self.quantile)
        loss = PinballLoss(self.quantile, compute_median_magnitude(sample.target))
        predictor = _build_predictor(basis, coordinates, loss, loss.size)
        if context.is_fold:
            return EstimatorResult(title, predictor)

        dispersion = ResidualDispersion.compute_from_residuals(
            predictor, dataset, sample, sample.compute_residuals(basis, coordinates)
        )
        predictor = replace(predictor, loss=replace(loss, scores=dispersion.pinball.compute_metrics(self.quantile)))
        if not is_unique:
            notes += (_NOT_UNIQUE_NOTE,)
        tail_row_count = min(self.quantile, 1 - self.quantile) * equations.rows
        if tail_row_count < _MIN_TAIL_ROWS * equations.factor.rank and self.quantile != 0.5:
            notes += (
                f"Only about {format_count(round(tail_row_count), 'row')} can lie beyond this quantile, for "
                f"{format_count(equations.factor.rank, 'coefficient')}. The estimates and their errors are rough.",
            )
        is_mostly_tied = (
            dispersion.pinball.tied >= 0.5 * dispersion.pinball.weight and equations.rows > 2 * equations.factor.rank
        )
        if is_mostly_tied or dispersion.scale <= 1e-12 * float(
            np.median(np.abs(sample.target * sample.precision_weights))
        ):
            return _build_result_without_errors(
                title, predictor, (*notes, "Half the rows or more have the same residual.")
            )

        hessian, gram = compute_kernel_products(
            predictor, dataset, compute_bandwidth(self.quantile, equations.rows) * dispersion.scale
        )
        if context.covariance_spec.kind is CovarianceType.CLASSICAL:
            meat = Covariance("kernel", matrix=self.quantile * (1 - self.quantile) * gram)
        else:
            meat = compute_sandwich(predictor, context.covariance_spec, dataset)
        covariance = replace(
            meat.apply_inverse_hessian(hessian), scale=dispersion.scale * equations.rows / equations.weight
        )
        return EstimatorResult(title, predictor, Inference(predictor, covariance), notes=notes)


def _build_basis(context: FitContext) -> OrthonormalBasis:
    return OrthonormalBasis.from_predictor(fit_least_squares(context.equations))


def _build_predictor(basis: OrthonormalBasis, coordinates: np.ndarray, loss: Loss, target_scale: float) -> Predictor:
    """Convert `coordinates` to a predictor. `target_scale` is a typical magnitude of the target."""
    equations = basis.predictor.equations
    estimates = equations.unshift_coefficients(
        compute_extended_dot(to_double_double(equations.factor.inverse).T, coordinates)
    )
    contributions = np.abs(to_float64(estimates)) * equations.standard_scales
    set_entries(
        estimates, contributions < 1e-14 * max(contributions.max(), target_scale), 0.0
    )  # ties often make an estimate exactly 0
    return Predictor(equations, estimates, equations.factor.kept, loss=loss)


def _build_result_without_errors(title: str, predictor: Predictor, notes: tuple[str, ...]) -> EstimatorResult:
    rank = predictor.factor.rank
    covariance = Covariance("undefined", matrix=np.zeros((rank, rank)))
    return EstimatorResult(title, predictor, Inference(predictor, covariance), notes=notes)


def _format_weight_note(statistics: HuberStatistics, threshold: float, row_count: int) -> str:
    if not statistics.outlier_count:
        return "No row was weighted down, so the estimates are those of least squares."
    magnitudes, positions = zip(*sorted(statistics.largest_residuals.rows, reverse=True), strict=True)
    return (
        f"Weighted down the {format_count(statistics.outlier_count, 'row')} "
        f"({format_percent(statistics.outlier_count / row_count)}) with a miss of more than "
        f"{format_compact_number(threshold)}, and {statistics.extreme_outlier_count:,} of them to under a "
        f"half. The least are {format_row_positions(positions)}, at "
        f"{format_list(format_compact_number(threshold / magnitude, 2) for magnitude in magnitudes)}; "
        "influence lists every row's weight."
    )
