"""Builds the design matrix in blocks of rows, transposed so that each design column is contiguous."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leastwise.design.columns import CodedTerm, Design
from leastwise.design.keys import ONE, TARGET, ColumnKey, NumericComponent
from leastwise.design.rows import DesignBatch
from leastwise.numerics.cells import CategoricalMatrix, SplitMatrix
from leastwise.numerics.devices import get_array_namespace
from leastwise.numerics.double_double import Numbers, combine_high_low, get_low_part, set_entries, to_float64

MIN_SPARSE_COLUMNS = 16  # minimum width at which a term is faster stored as codes than as dense columns
_BLOCK_ELEMENTS = {False: 1 << 19, True: 1 << 16}  # keyed by `extended`
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 1 << 10, 1 << 15


def iter_component_blocks(
    rows: DesignBatch, components: Sequence[NumericComponent | None], max_rows: int, extended: bool
) -> Iterator[tuple[slice, Numbers]]:
    """Yield `components` as matrices of at most `max_rows` data rows each. A None component is a row of zeros.

    All blocks share one buffer, because page faults on new allocations would cost more than the copying.
    """
    like = np.empty(0) if rows.matrix is None else rows.matrix
    xp = get_array_namespace(like)
    block_size = math.ceil(rows.row_count / math.ceil(rows.row_count / max_rows)) if rows.row_count else 1
    buffer = xp.empty(len(components) * block_size, dtype=xp.float64, device=like.device)
    first = 1 if components and components[0] == ONE else 0
    in_matrix = range(0) if rows.matrix is None else range(first, first + rows.matrix.shape[1])
    dense_indices = {i: component for i, component in enumerate(components) if i not in in_matrix}
    constants = {i: float(component == ONE) for i, component in dense_indices.items() if component not in rows.parts}
    computed = {
        i: rows.parts[component]
        for i, component in dense_indices.items()
        if component is not None and i not in constants
    }
    highs = {i: to_float64(values) for i, values in computed.items()}
    lows = {i: low for i, values in computed.items() if (low := get_low_part(values)) is not None}
    for start in range(0, max(rows.row_count, 1), block_size):
        row_slice = slice(start, min(start + block_size, rows.row_count))
        shape = (len(components), row_slice.stop - start)
        high = xp.reshape(buffer[: math.prod(shape)], shape)
        if rows.matrix is not None:
            high[in_matrix.start : in_matrix.stop, :] = xp.astype(rows.matrix[row_slice, :], xp.float64, copy=False).T
        for i, constant in constants.items():
            high[i, :] = constant
        for i, values in highs.items():
            high[i, :] = values[row_slice]
        if not extended:
            yield row_slice, high
            continue
        low = xp.zeros_like(high)
        for i, values in lows.items():
            low[i, :] = values[row_slice]
        yield row_slice, combine_high_low(high, low)


@dataclass(frozen=True, eq=False)
class Block:
    """The shifted design columns of a slice of rows. Valid only until the next block overwrites the buffer."""

    span: slice
    dense: Numbers
    cells: CategoricalMatrix | None
    target_effects: np.ndarray | float = 0.0  # the target's fixed-effect component, if effects are absorbed

    @cached_property
    def columns(self) -> SplitMatrix:
        return SplitMatrix(to_float64(self.dense), self.cells)


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Which design columns are stored densely in a block, and which terms are stored as sparse codes."""

    design: Design
    shift: np.ndarray  # per design column; 0 for categorical columns
    extended: bool
    sparse_terms: Sequence[CodedTerm] = ()

    @classmethod
    def with_sparse_terms(cls, design: Design, shift: np.ndarray) -> BlockLayout:
        sparse_terms = [term for term in design.terms if term.shape.categories]
        sparse_terms = [term for term in sparse_terms if len(term.component_columns[0].columns) >= MIN_SPARSE_COLUMNS]
        return cls(design, shift, extended=False, sparse_terms=sparse_terms)

    @cached_property
    def sparse(self) -> np.ndarray:
        return np.array([column for term in self.sparse_terms for column in term.columns], int)

    @cached_property
    def dense(self) -> np.ndarray:
        return np.delete(np.arange(len(self.shift)), self.sparse)

    @cached_property
    def order(self) -> np.ndarray:
        """The design column index of each block column: dense columns first, then sparse ones."""
        return np.concatenate([self.dense, self.sparse])

    def reorder_columns(self, matrix: Numbers) -> Numbers:
        """Reorder the columns of `matrix` from design order to block order."""
        return matrix[:, self.order] if self.sparse_terms else matrix

    def iterate_blocks(self, rows: DesignBatch) -> Iterator[Block]:
        design = self.design
        level_indices = design.get_level_indices(rows)
        cell_indices = {
            term: design.compute_cell_indices(term, level_indices) for term in design.terms if term.shape.categories
        }
        dense_terms = [term for term in cell_indices if term.columns and term not in self.sparse_terms]
        keys = [design.keys[column] for column in self.dense]
        components = [None if key.cell else key.part for key in keys]
        max_rows = min(max(_BLOCK_ELEMENTS[self.extended] // max(len(components), 1), _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        for row_slice, dense in iter_component_blocks(rows, components, max_rows, self.extended):
            for term in dense_terms:
                active_rows = np.flatnonzero(cell_indices[term][row_slice] >= 0)
                for component, columns in term.component_columns:
                    dense_indices = (
                        np.searchsorted(self.dense, columns.start) + cell_indices[term][row_slice][active_rows]
                    )
                    set_entries(
                        dense,
                        (dense_indices, active_rows),
                        1.0 if component == ONE else rows.parts[component][row_slice][active_rows],
                    )
                if design.shares:
                    self._fill_unseen_levels(dense, term, rows, row_slice, level_indices)
            dense -= self.shift[self.dense, None]
            if rows.effects is None:
                yield Block(row_slice, dense, self._build_sparse_cells(rows, row_slice, cell_indices))
                continue
            effects = rows.effects.at(rows.levels, row_slice)
            index_by_key = rows.effects.places
            effect_indices = [index_by_key[key] for key in keys]
            dense -= (
                effects[: len(effect_indices)]
                if effect_indices == list(range(len(effect_indices)))
                else effects[effect_indices]
            )
            yield Block(row_slice, dense, None, effects[index_by_key[ColumnKey(TARGET)]])

    def _fill_unseen_levels(
        self,
        dense: Numbers,
        term: CodedTerm,
        rows: DesignBatch,
        row_slice: slice,
        level_indices: Mapping[str, np.ndarray],
    ) -> None:
        """Fill the columns of `term` with level shares in rows that have an unseen level, which codes cannot encode."""
        block_indices = {factor.text: level_indices[factor.text][row_slice] for factor in term.shape.categories}
        unseen = np.flatnonzero(np.min(list(block_indices.values()), axis=0) < 0)
        if not len(unseen):
            return
        cells = self.design.compute_cell_memberships(
            term, {text: indices[unseen] for text, indices in block_indices.items()}
        )
        for component, columns in term.component_columns:
            values = cells if component == ONE else cells * to_float64(rows.parts[component])[row_slice][unseen]
            set_entries(dense, np.ix_(np.searchsorted(self.dense, columns), unseen), values)

    def _build_sparse_cells(
        self, rows: DesignBatch, row_slice: slice, cell_indices: dict[CodedTerm, np.ndarray]
    ) -> CategoricalMatrix | None:
        if not self.sparse_terms:
            return None
        columns, values, offset = [], [], 0
        for term in self.sparse_terms:
            block_indices = cell_indices[term][row_slice]
            is_active = (block_indices >= 0).astype(float)
            for component_columns in term.component_columns:
                columns.append(offset + np.maximum(block_indices, 0))
                values.append(
                    is_active
                    if component_columns.part == ONE
                    else is_active * to_float64(rows.parts[component_columns.part])[row_slice]
                )
                offset += len(component_columns.columns)
        return CategoricalMatrix(np.column_stack(columns), np.column_stack(values), offset)
