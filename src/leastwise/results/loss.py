"""Losses other than squared error. `pull` is the psi function: the derivative of a row's loss."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_TIE_RELATIVE_TOLERANCE = (
    1e-10  # relative to the target; a smaller residual is the rounding error of an exact prediction
)
_TIE_SCALE_TOLERANCE = 1e-13  # relative to the target's scale, for targets that are 0


@dataclass(frozen=True)
class HuberLoss:
    threshold: float  # Huber threshold: the absolute residual, at weight 1, above which the loss is linear

    def compute_psi(self, residuals: np.ndarray, precision_weights: np.ndarray) -> np.ndarray:
        sqrt_weights = np.sqrt(precision_weights)
        return sqrt_weights * np.clip(sqrt_weights * residuals, -self.threshold, self.threshold)

    def compute_weights(self, residuals: np.ndarray, precision_weights: np.ndarray) -> np.ndarray:
        """Return each row's robustness weight, in [0, 1]."""
        magnitudes = np.abs(residuals) * np.sqrt(precision_weights)
        return np.divide(self.threshold, magnitudes, out=np.ones(len(magnitudes)), where=magnitudes > self.threshold)


@dataclass(frozen=True)
class PinballScores:
    """Metrics of predictions of a quantile."""

    quantile: float
    loss: float  # mean pinball loss: `quantile` times positive residuals, 1 - `quantile` times negative ones
    below: float  # fraction of the rows below their prediction
    tied: float  # fraction of the rows equal to their prediction


@dataclass(frozen=True)
class PinballLoss:
    quantile: float
    size: float = 0.0  # typical magnitude of the shifted target
    scores: PinballScores | None = None  # on the training rows

    def compute_psi(self, residuals: np.ndarray, precision_weights: np.ndarray) -> np.ndarray:
        return precision_weights * (self.quantile - (residuals < -_TIE_RELATIVE_TOLERANCE * self.size))


Loss = HuberLoss | PinballLoss


class PinballSums(NamedTuple):
    weight: float
    excess: float  # of the targets above their predictions
    shortfall: float
    below: float
    tied: float

    @classmethod
    def from_residuals(
        cls, actual: np.ndarray, residuals: np.ndarray, weights: np.ndarray, target_scale: float
    ) -> PinballSums:
        tolerance = _TIE_RELATIVE_TOLERANCE * np.abs(actual) + _TIE_SCALE_TOLERANCE * target_scale
        summands = (
            np.maximum(residuals, 0),
            np.maximum(-residuals, 0),
            residuals < -tolerance,
            np.abs(residuals) <= tolerance,
        )
        return cls(float(weights.sum()), *(float(weights @ summand) for summand in summands))

    def compute_metrics(self, quantile: float) -> PinballScores:
        loss = quantile * self.excess + (1 - quantile) * self.shortfall
        return PinballScores(quantile, loss / self.weight, self.below / self.weight, self.tied / self.weight)
