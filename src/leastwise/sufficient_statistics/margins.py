"""Orthogonalises interactions against their lower-order terms.

The column a:b is correlated with a and with b, by amounts that depend on their origins. Its residual on the lower-order
terms of the same inputs is invariant to the origins and the reference levels.
"""

import numpy as np

from leastwise.sufficient_statistics.normal_equations import NormalEquations

_RIDGE_PENALTY = 1e-10  # lets redundant columns share a coefficient


def compute_interaction_orthogonalisation(equations: NormalEquations) -> np.ndarray:
    """Return the unit upper triangular matrix that residualises each interaction on its lower-order terms."""
    terms, covariances = equations.design.terms, equations.covariances.columns
    transform = np.eye(len(covariances))
    input_sets = [term.inputs for term in terms]
    for term, term_inputs in zip(terms, input_sets, strict=True):
        if len(term.factors) == 1:
            continue
        lower_order_terms = (
            other
            for other, other_inputs in zip(terms, input_sets, strict=True)
            if len(other.factors) < len(term.factors) and other_inputs <= term_inputs
        )
        margins = [column for other in lower_order_terms for column in other.columns if covariances[column, column] > 0]
        if margins:
            scale = equations.columns.deviations[margins, None]
            correlations = covariances[np.ix_(margins, margins)] / (scale * scale.T) + _RIDGE_PENALTY * np.eye(
                len(margins)
            )
            coefficients = np.linalg.solve(correlations, covariances[np.ix_(margins, term.columns)] / scale) / scale
            transform[np.ix_(margins, term.columns)] = -coefficients
    return transform
