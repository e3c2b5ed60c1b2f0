"""Design rows in the orthonormal least-squares basis, in which loss minimisation is well conditioned."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from leastwise.design.blocks import Block
from leastwise.design.rows import DesignBatch
from leastwise.numerics.cells import SplitGramMatrix, SplitMatrix
from leastwise.numerics.double_double import to_float64
from leastwise.numerics.sampling import compute_sampling_keys
from leastwise.results.basis import OrthonormalBasis


@dataclass(frozen=True, eq=False)
class Points:
    rows: SplitMatrix
    target: np.ndarray  # shifted. Not least-squares residuals, which lose precision with one extreme outlier
    lengths: np.ndarray  # squared row norms
    precision_weights: np.ndarray
    counts: np.ndarray  # frequency weight divided by inclusion probability
    probabilities: np.ndarray
    positions: np.ndarray

    @classmethod
    def from_block(cls, basis: OrthonormalBasis, batch: DesignBatch, block: Block) -> Points:
        values = basis.rows(block)
        ones = np.ones(block.span.stop - block.span.start)
        return cls(
            rows=values,
            target=to_float64(basis.predictor.shifted_target(batch, block)),
            lengths=basis.compute_squared_norms(values),
            precision_weights=ones if batch.weights is None else batch.get_precision_weights(block.span),
            counts=ones if batch.frequency_weights is None else batch.frequency_weights[block.span],
            probabilities=ones,
            positions=batch.get_positions(block.span),
        )

    @classmethod
    def concatenate_blocks(cls, blocks: Sequence[Points]) -> Points:
        arrays = (np.concatenate([getattr(block, field.name) for block in blocks]) for field in fields(cls)[1:])
        return cls(SplitMatrix.concatenate_rows([block.rows for block in blocks]), *arrays)

    def __getitem__(self, index: np.ndarray) -> Points:
        return Points(*(getattr(self, field.name)[index] for field in fields(self)))

    def reweight_by_probability(self, probabilities: np.ndarray) -> Points:
        return replace(self, counts=self.counts / probabilities, probabilities=probabilities)

    def exclude_certain_rows(self) -> Points:
        """Zero the counts of rows with probability 1, which may lie on a breakpoint and round to either piece."""
        return replace(self, counts=self.counts * (self.probabilities < 1))

    def compute_residuals(self, basis: OrthonormalBasis, coordinates: np.ndarray, dither: float = 0.0) -> np.ndarray:
        residuals = self.target - basis.fitted(self.rows, coordinates)
        if dither:
            # The positions are squared, so that the dither is independent of the sampling keys.
            residuals += dither * (compute_sampling_keys(self.positions**2) - 0.5)
        return residuals

    def compute_cross_products(self, weights: np.ndarray) -> SplitGramMatrix:
        return self.rows.scale_rows(np.sqrt(weights)).compute_gram_matrix()

    def compute_weighted_sums(self, factors: np.ndarray) -> np.ndarray:
        return self.rows.compute_cross_products(factors[None])[:, 0]


def compute_median_magnitude(values: np.ndarray) -> float:
    """Return the median magnitude of the nonzero `values`, or 1 if there are none."""
    magnitudes = np.abs(values[values != 0])
    return float(np.median(magnitudes)) if len(magnitudes) else 1.0
