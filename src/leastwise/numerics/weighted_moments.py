"""A weighted mean and sum of squared deviations that merge without cancellation.

Merging adds the sums of squares and a term for the difference of the means. See Chan, Golub and LeVeque (1983),
"Algorithms for computing the sample variance".
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class WeightedMoments:
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def from_values(cls, values: np.ndarray, weights: np.ndarray | None = None) -> WeightedMoments:
        if not len(values):
            return cls()
        if weights is None:
            weights = np.ones(len(values))
        mean = values[0] + np.average(values - values[0], weights=weights)  # exact for a constant
        return cls(float(weights.sum()), float(mean), float(weights @ (values - mean) ** 2))

    def merge(self, other: WeightedMoments) -> WeightedMoments:
        if not self.weight:
            return other
        if not other.weight:
            return self
        weight = self.weight + other.weight
        delta = other.mean - self.mean
        weight_fraction = other.weight / weight
        return WeightedMoments(
            weight,
            self.mean + delta * weight_fraction,
            self.squares + other.squares + delta**2 * self.weight * weight_fraction,
        )
