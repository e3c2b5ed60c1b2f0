"""Each term's contribution to a row's prediction, relative to its mean contribution."""

from dataclasses import dataclass

import numpy as np

from leastwise.design.blocks import Block
from leastwise.design.effect_levels import format_effect
from leastwise.design.keys import OFFSET, ColumnKey
from leastwise.design.rows import DesignBatch
from leastwise.numerics.double_double import to_float64
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.margins import compute_interaction_orthogonalisation


@dataclass(frozen=True, eq=False)
class Contributions:
    names: list[str]  # of the terms, then of any offset and any effects
    baseline: float  # the mean prediction of the training rows, on the model's scale
    term_coefficients: np.ndarray  # coefficients of the shifted columns, with one row for each term
    means: np.ndarray  # the mean contribution for each name
    standard_deviations: np.ndarray  # the standard deviation of each term's contribution over the training rows

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> Contributions:
        equations = predictor.equations.overall
        design = predictor.design
        spec = predictor.design.spec
        basis_change = compute_interaction_orthogonalisation(equations)
        pure_coefficients = np.linalg.solve(basis_change, to_float64(predictor.estimates))
        term_coefficients = np.array(
            [basis_change[:, term.columns] @ pure_coefficients[term.columns] for term in design.terms]
        )
        term_coefficients = term_coefficients.reshape(len(design.terms), len(pure_coefficients))
        shifted_means = equations.columns.means - predictor.equations.columns.shift
        baseline = predictor.equations.target.shift + float(to_float64(predictor.shifted_coefficients) @ shifted_means)
        names = [term.label for term in design.terms]
        means = (term_coefficients @ shifted_means).tolist()
        if spec.offsets:
            names.append(spec.parts[OFFSET].label)
            means.append(equations.statistics.total(ColumnKey(OFFSET)) / equations.weight)
            baseline += means[-1]
        names += map(format_effect, spec.effects)
        standard_deviations = np.sqrt(
            np.abs((term_coefficients @ equations.covariances.columns * term_coefficients).sum(axis=1))
        )
        return cls(names, baseline, term_coefficients, np.pad(means, (0, len(spec.effects))), standard_deviations)

    def __call__(self, predictor: Predictor, rows: DesignBatch, block: Block) -> np.ndarray:
        """Return the centred contributions, with shape (len(names), rows of `block`)."""
        values = [*to_float64(predictor.multiply_rows(predictor.layout.reorder_columns(self.term_coefficients), block))]
        if OFFSET in rows.parts:
            values.append(to_float64(rows.parts[OFFSET])[block.span])
        if predictor.effects is not None:
            effects = zip(predictor.effects.estimates, rows.levels, strict=True)
            values += [estimates[level_indices[block.span]] for estimates, level_indices in effects]
        return np.reshape(values, (len(self.names), len(block.columns))) - self.means[:, None]
