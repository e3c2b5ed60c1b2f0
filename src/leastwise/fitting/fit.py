"""The immutable result of fitting."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.columns import Design
from leastwise.design.selection import RowCounts, TrainingDataset
from leastwise.errors import LeastwiseError
from leastwise.estimators.base import Estimator, EstimatorResult
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.results.calibration import Calibration
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor
from leastwise.sources.dataset import Dataset
from leastwise.sufficient_statistics.normal_equations import NormalEquations

RemarkKind = Literal["reading", "update", "precision", "predictions", "disguise", "choice"]


@dataclass(frozen=True)
class Remark:
    """A note that is stored because it cannot be recomputed from the model."""

    kind: RemarkKind
    text: str


@dataclass(frozen=True)
class Smearing:
    """Duan's smearing estimate, which converts the predicted median of a transformed target to its mean."""

    average: float  # of the inverse-transformed residuals
    total: float  # the sum of the predicted means over the sum of the training targets

    @property
    def is_reliable(self) -> bool:
        """Whether `total` is within 10% of 1. It fails with extreme outliers or heteroskedastic errors."""
        return abs(self.total - 1) < 0.1


@dataclass(frozen=True, eq=False)
class FitResult:
    estimator: Estimator
    solution: EstimatorResult
    row_counts: RowCounts = field(default_factory=RowCounts)
    covariance_type: CovarianceType = CovarianceType.CLASSICAL  # the requested covariance type
    validation: ValidationMetrics | None = None
    remarks: tuple[Remark, ...] = ()
    smearing: Smearing | None = None
    calibration: Calibration | None = None

    @property
    def predictor(self) -> Predictor:
        return self.solution.predictor

    @property
    def inference(self) -> Inference | None:
        return self.solution.inference

    @property
    def equations(self) -> NormalEquations:
        return self.predictor.equations

    @property
    def design(self) -> Design:
        return self.equations.design

    def require_inference(self, operation: str) -> Inference:
        if self.inference is None:
            raise LeastwiseError(f"{operation} needs a least-squares fit, but this is {self.solution.title}.")
        return self.inference

    @property
    def gaussian_inference(self) -> Inference | None:
        """The inference, if it assumes normal errors with standard deviation sigma."""
        return self.inference if self.predictor.loss is None else None

    @property
    def least_squares(self) -> Inference | None:
        """The inference, if the fit is that of plain least squares."""
        return self.inference if self.predictor.is_least_squares else None

    @property
    def has_influence(self) -> bool:
        """Whether leave-one-out diagnostics follow from each row's residual and leverage."""
        return self.least_squares is not None and self.equations.is_projection

    def require_least_squares(self, operation: str) -> Inference:
        if self.least_squares is None:
            advice = " To test a term, use test." if self.inference else ""
            raise LeastwiseError(
                f"{operation} needs a plain least-squares fit, but this is {self.solution.title}.{advice}"
            )
        return self.least_squares

    def add_remarks(self, kind: RemarkKind, texts: Iterable[str]) -> FitResult:
        return replace(self, remarks=(*self.remarks, *(Remark(kind, text) for text in texts)))

    def build_training_dataset(self, dataset: Dataset) -> TrainingDataset:
        return TrainingDataset(dataset, self.equations.statistics.spec)
