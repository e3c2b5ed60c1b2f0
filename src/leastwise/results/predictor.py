"""A design and its coefficients: everything needed to predict a row.

Rows are evaluated in the shifted columns of the sufficient statistics, which limits cancellation. Where more than five
digits would still be lost, double-double is used. A column that was dropped as redundant satisfied a linear constraint
in the training rows, and a row that violates that constraint has no prediction.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leastwise.design.blocks import Block, BlockLayout
from leastwise.design.columns import Design
from leastwise.design.keys import Role
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.formula.evaluate import FITTED, invert_response
from leastwise.formula.tree import Expr, make_number
from leastwise.numerics.double_double import (
    Numbers,
    allocate_zeros,
    compute_next_power_of_two,
    scale_by_powers_of_two,
    set_entries,
    set_read_only,
    to_double_double,
    to_float64,
)
from leastwise.numerics.factor import CholeskyFactor
from leastwise.numerics.products import matmul_transposed
from leastwise.results.effect_estimates import FixedEffects
from leastwise.results.group_fits import GroupFits
from leastwise.results.loss import HuberLoss, Loss, PinballLoss
from leastwise.sources.dataset import T, ValueRange
from leastwise.sufficient_statistics.normal_equations import NormalEquations

UNBOUNDED = 1e300
_MAX_CANCELLATION = 1e5


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    """A block of design rows with its residuals. A missing target counts as 0."""

    block: Block
    residuals: np.ndarray

    @property
    def span(self) -> slice:
        return self.block.span


@dataclass(frozen=True, eq=False)
class Predictor:
    equations: NormalEquations
    estimates: Numbers  # in the data's units; 0 for a dropped column
    kept: np.ndarray | None = None  # mask of kept columns, if the estimates use the factor of `equations`
    always_extended: bool = False
    use_sparse_codes: bool = True  # whether terms with many levels may be stored as codes in blocks
    effects: FixedEffects | None = None
    groups: GroupFits | None = None  # per-group fits; `estimates` are then those of the pooled fit
    log_bias_correction: float | None = (
        None  # added before the inverse log of the target, so that predictions are means
    )
    limits: ValueRange | None = None  # of the predictions, on the model's scale
    loss: Loss | None = None  # what the estimates minimise, if not squares
    active_bound_indices: tuple[int, ...] = ()  # indices of the columns whose estimates are at a bound

    def __post_init__(self) -> None:
        set_read_only(self.estimates)
        if self.kept is not None:
            set_read_only(self.kept)

    @property
    def design(self) -> Design:
        return self.equations.design

    @property
    def factor(self) -> CholeskyFactor:
        return self.equations.factor

    @property
    def is_least_squares(self) -> bool:
        """Whether the estimates are the factor's own, so that sums of squares split among terms and rows."""
        return self.kept is not None and self.loss is None and not self.active_bound_indices

    @property
    def quantile(self) -> float | None:
        return self.loss.quantile if isinstance(self.loss, PinballLoss) else None

    @property
    def estimated_count(self) -> int:
        """The number of estimated coefficients: the rank minus the number of active bounds."""
        return self.factor.rank - len(self.active_bound_indices)

    @property
    def coordinates(self) -> np.ndarray:
        """The fit in the factor's basis."""
        return (
            self.factor.rotated_target
            if self.is_least_squares
            else self.factor.upper @ to_float64(self.shifted_coefficients)
        )

    @property
    def inverse_transform(self) -> Expr:
        """The inverse target transform: the expression in FITTED for a prediction in the target's units."""
        fitted = FITTED if self.limits is None else Expr("clip", FITTED, *map(make_number, self.limits))
        if self.log_bias_correction is not None:
            fitted = Expr("sum", fitted, make_number(self.log_bias_correction))
        return invert_response(self.design.spec.response, fitted).inverse_expr

    @cached_property
    def to_dense(self) -> Predictor:
        """This predictor with every categorical variable one-hot encoded."""
        return replace(self, use_sparse_codes=False)

    @cached_property
    def left_out(self) -> np.ndarray:
        """The mask of the columns dropped as redundant."""
        return np.zeros(len(self.design.keys), bool) if self.kept is None else ~self.kept

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The estimates as floats, with NaN for a column that was left out."""
        return np.where(self.left_out, np.nan, to_float64(self.estimates)) + 0.0  # adding 0 turns -0 into 0

    @cached_property
    def shifted_coefficients(self) -> Numbers:
        """The coefficients of the shifted columns."""
        return self.equations.shift_coefficients(self.estimates)

    @cached_property
    def rss(self) -> float:
        if self.is_least_squares or (self.loss and not self.factor.rss):
            return self.factor.rss
        return self.equations.rss(self.estimates)

    @cached_property
    def null_space(self) -> Numbers:
        """The null space: for each dropped column, the combination of shifted columns that is 0 in training rows."""
        return self.factor.null_space if self.left_out.any() else np.zeros((0, len(self.left_out)))

    @cached_property
    def tolerances(self) -> np.ndarray:
        """The largest violation of each null-space constraint at which a row is still estimable."""
        relative_tolerance = 1e-11 if self.equations.products.extended else 1e-8
        tolerances = relative_tolerance * np.abs(to_float64(self.null_space)) @ self.equations.columns.sizes
        # Missing indicators are added automatically: if one was redundant, mean imputation alone applies.
        is_missing_indicator = [self.design.keys[i].part.role is Role.GAP for i in np.flatnonzero(self.left_out)]
        # With fixed effects, a constraint holds only up to a constant for each level, which is not stored.
        return np.where(np.array(is_missing_indicator, bool) | bool(self.design.spec.effects), UNBOUNDED, tolerances)

    @cached_property
    def extended(self) -> bool:
        """Whether float64 would lose too many digits in scoring a row."""
        equations = self.equations
        if self.always_extended or not equations.products.extended:
            return self.always_extended
        sqrt_weight = math.sqrt(equations.weight)
        norms = equations.columns.sizes * sqrt_weight
        term_magnitude = np.abs(to_float64(self.shifted_coefficients)) @ norms + equations.target.size * sqrt_weight
        cancellation = term_magnitude / math.sqrt(self.rss) if self.rss else 0.0
        if self.kept is not None:
            cancellation = np.max(np.abs(to_float64(self.factor.inverse)) @ norms, initial=cancellation)
        return bool(cancellation > _MAX_CANCELLATION)

    @cached_property
    def layout(self) -> BlockLayout:
        shift = self.equations.columns.shift
        if not self.use_sparse_codes or self.extended or self.design.spec.effects:
            return BlockLayout(self.design, shift, self.extended)
        layout = BlockLayout.with_sparse_terms(self.design, shift)
        if self.kept is not None and self.equations.products.extended:
            # Leverage is a quadratic form in the gathered columns, which cancels by their variance inflation.
            sparse = to_float64(self.factor.inverse)[:, layout.sparse]
            squares = self.equations.columns.sizes[layout.sparse] ** 2 * self.equations.weight
            if np.any((sparse**2).sum(axis=0) * squares > _MAX_CANCELLATION):
                return BlockLayout(self.design, shift, extended=False)
        return layout

    def map_reduce(self, training: TrainingDataset, map_batch: Callable[[DesignBatch], T]) -> T:
        """Map-reduce over `training`, with components in the precision that `iter_residual_blocks` needs."""
        return training.map_reduce(map_batch, self.extended, self.design.fills)

    def iter_residual_blocks(self, rows: DesignBatch) -> Iterator[ResidualBlock]:
        """Yield the residuals of `rows`, whose components must have been computed in the precision `extended`."""
        shifted_coefficients = self.layout.reorder_columns(self.shifted_coefficients[None])
        for block in self.layout.iterate_blocks(rows):
            yield ResidualBlock(
                block, to_float64(self.shifted_target(rows, block) - self.multiply_rows(shifted_coefficients, block)[0])
            )

    def shifted_target(self, rows: DesignBatch, block: Block) -> Numbers:
        """Return the target minus its shift and any fixed effects."""
        shifted = rows.compute_net_target(self.extended, block.span) - self.equations.target.shift
        if rows.effects is not None:
            return shifted - block.target_effects
        return shifted if self.effects is None else shifted - self.effects.sum_effects(rows.levels, block.span)

    def get_training_residuals(self, residual_block: ResidualBlock) -> np.ndarray:
        """Return the residuals of training rows: exactly 0, without rounding error, if `rss` is 0."""
        return residual_block.residuals if self.rss else np.zeros_like(residual_block.residuals)

    def compute_test_residuals(self, residuals: np.ndarray, precision_weights: np.ndarray) -> np.ndarray:
        """Apply any Huber weights to `residuals`, so that downweighted outliers do not trigger diagnostic tests."""
        if isinstance(self.loss, HuberLoss) and self.loss.threshold:
            return residuals * self.loss.compute_weights(residuals, precision_weights)
        return residuals

    def find_violated_constraints(self, block: Block) -> np.ndarray:
        """Return, for each row of `block`, the index of the first null-space constraint that it violates, or -1."""
        constraint_count = len(self.tolerances)
        first = np.full(len(block.columns), constraint_count)
        if len(self._nontrivial_indices):
            violations = np.abs(to_float64(self.multiply_rows(self._nontrivial_null_space, block)))
            violations = violations > self.tolerances[self._nontrivial_indices, None]
            first = np.where(violations, self._nontrivial_indices[:, None], constraint_count).min(axis=0)
        if len(self._nontrivial_indices) < constraint_count:
            first = np.minimum(
                first, block.columns.find_min_nonzero_label(self._zero_column_constraints, constraint_count)
            )
        return np.where(first < constraint_count, first, -1)

    def multiply_rows(self, matrix: Numbers, block: Block) -> Numbers:
        """Apply a matrix, whose columns are in the order of the layout, to each row of a block."""
        if not self.extended:
            return block.columns.multiply_rows(to_float64(matrix))
        return matmul_transposed(
            scale_by_powers_of_two(to_double_double(matrix), self.scale),
            scale_by_powers_of_two(block.dense.T, 1 / self.scale),
        )

    @cached_property
    def scale(self) -> np.ndarray:
        """A typical magnitude of each shifted column. Double-double products need entries of similar magnitude."""
        squares = np.abs(np.diag(to_float64(self.equations.products.gram)))[: len(self.left_out)]
        return compute_next_power_of_two(np.sqrt(squares / self.equations.weight))

    @cached_property
    def _nontrivial_indices(self) -> np.ndarray:
        """Indices of the constraints that need arithmetic. The others, possibly thousands, are all-zero columns."""
        return np.flatnonzero(self.equations.columns.sizes[self.left_out] > 0)

    @cached_property
    def _nontrivial_null_space(self) -> Numbers:
        relations = allocate_zeros((len(self._nontrivial_indices), len(self.left_out)), self.extended)
        set_entries(relations, ..., self.null_space[self._nontrivial_indices])
        return self.layout.reorder_columns(relations)

    @cached_property
    def _zero_column_constraints(self) -> np.ndarray:
        """For each block column, the index of the constraint that it is always 0; or the number of constraints."""
        is_empty = self.equations.columns.sizes[self.left_out] == 0
        empty = np.flatnonzero(is_empty & (self.tolerances < UNBOUNDED))
        relations = np.full(len(self.left_out), len(self.tolerances))
        relations[np.flatnonzero(self.left_out)[empty]] = empty
        return relations[self.layout.order]
