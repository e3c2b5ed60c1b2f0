"""The estimates of each level of the absorbed fixed effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NULL_VECTOR_TOLERANCE = 1e-7


class ConnectedComponents(NamedTuple):
    """The connected component of each level of two fixed effects.

    Adding a constant to one effect within a component, and subtracting it from the other, changes no fitted value. So
    the sum of levels from different components is not identified.
    """

    first: int
    second: int
    of_first: np.ndarray
    of_second: np.ndarray


@dataclass(frozen=True, eq=False)
class FixedEffects:
    estimates: Sequence[np.ndarray]  # for each effect, about the intercept; NaN for a level that had no rows
    components: Sequence[ConnectedComponents]  # for each pair of effects with more than one component
    null_vector: Sequence[np.ndarray] = ()  # null vector by effect; a sum of levels is identified only if it sums to 0

    def sum_effects(self, levels: Sequence[np.ndarray], row_slice: slice) -> np.ndarray:
        return np.sum(
            [estimates.take(codes[row_slice]) for estimates, codes in zip(self.estimates, levels, strict=True)], axis=0
        )

    def normalise_to_reference_levels(self, intercept: float) -> list[np.ndarray]:
        """Return estimates that include `intercept`. Each later effect is 0 at the first level of each component."""
        first, *others = self.estimates
        normalised = [first + intercept]
        for effect, estimates in enumerate(others, 1):
            first_components, effect_components = np.zeros(len(first), int), np.zeros(len(estimates), int)
            for components in self.components:
                if (components.first, components.second) == (0, effect):
                    first_components, effect_components = components.of_first, components.of_second
                if (components.first, components.second) == (effect, 0):
                    effect_components, first_components = components.of_first, components.of_second
            reference_estimates = estimates[np.unique(effect_components, return_index=True)[1]]
            normalised[0] += reference_estimates[first_components]
            normalised.append(estimates - reference_estimates[effect_components])
        return normalised
