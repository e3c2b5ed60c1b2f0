"""The cells (combinations of levels) that occur in a batch, and the cell of each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leastwise.design.keys import Cell, ColumnKey, NumericComponent
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch


@dataclass(frozen=True, eq=False)
class Crossing:
    """The observed cells of some categorical variables, and the numeric components that are summed by cell."""

    cells: list[Cell]
    codes: np.ndarray  # each row's cell
    parts: Sequence[NumericComponent]
    start: int  # index of its first column in the Gram matrix

    @property
    def keys(self) -> list[ColumnKey]:
        return [ColumnKey(component, cell) for component in self.parts for cell in self.cells]

    def get_column_slice(self, component: NumericComponent) -> slice:
        first = self.start + self.parts.index(component) * len(self.cells)
        return slice(first, first + len(self.cells))


class _CompactedCodes(NamedTuple):
    used: list[int]  # the codes that occur
    indices: np.ndarray  # each row's index in `used`


def find_crossings(spec: ModelSpec, rows: DesignBatch, start: int, copies: int) -> list[Crossing]:
    """Return the crossings, with their columns numbered from `start`."""
    compacted = {text: _compact_codes(coded.codes.astype(np.intp)) for text, coded in rows.categories.items()}
    spec.check_width({text: len(category.used) for text, category in compacted.items()}, copies)
    levels = {}
    for text, category in compacted.items():
        names = rows.categories[text].names
        levels[text] = [names[code] for code in category.used]

    crossings = []
    for (first, *others), components in spec.crossings.items():
        cells: list[Cell] = [((first, level),) for level in levels[first]]
        codes = compacted[first].indices
        for text in others:
            level_count = len(levels[text])
            pairs, codes = _compact_codes(codes * level_count + compacted[text].indices)
            cells = [(*cells[pair // level_count], (text, levels[text][pair % level_count])) for pair in pairs]
        crossing = Crossing(cells, codes, append_missing_indicators(spec, rows, components), start)
        crossings.append(crossing)
        start += len(crossing.parts) * len(cells)
    return crossings


def append_missing_indicators(
    spec: ModelSpec, rows: DesignBatch, components: Sequence[NumericComponent]
) -> list[NumericComponent]:
    """Return `components`, followed by the missing indicators of those that have missing values in `rows`."""
    indicators = dict.fromkeys(
        spec.missing_indicators[component] for component in components if component in spec.missing_indicators
    )
    return [*components, *(indicator for indicator in indicators if indicator in rows.parts)]


def _compact_codes(codes: np.ndarray) -> _CompactedCodes:
    is_present = np.bincount(codes) > 0
    indices = codes if is_present.all() else (is_present.cumsum() - 1)[codes]
    return _CompactedCodes(np.flatnonzero(is_present).tolist(), indices)
