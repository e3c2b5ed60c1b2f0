"""The order in which collinear columns are kept.

Regardless of formula order, a categorical factor takes precedence over the columns that it determines: a coarser
factor, or a numeric column that is constant within its levels. If one of its levels were dropped instead, that column's
estimate would only be the dropped level's effect under another name.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from leastwise.design.columns import CodedTerm, Design
from leastwise.design.levels import get_reference_level


class _TermClass(IntEnum):
    CATEGORIES = 0
    NUMBER_WITH_LEVELS = 1  # a numeric term that interacts with a category, or that interaction
    NUMBER = 2


class _TermPriority(NamedTuple):
    """A sort key: terms with lower values are kept first."""

    kind: _TermClass
    coarseness: int = 0
    is_uncrossed: bool = False


def sort_columns_by_precedence(design: Design) -> np.ndarray:
    """Return the column indices of `design`, in descending priority of being kept."""
    interacted_categories = {
        category for term in design.terms if len(term.factors) > 1 for category in term.shape.categories
    }
    interacted_components = {term.shape.parts for term in design.terms if term.shape.categories}
    references = {(text, get_reference_level(factor)) for text, factor in design.spec.categories.items()}

    def get_priority(term: CodedTerm) -> _TermPriority:
        if term.shape.products:
            return _TermPriority(
                _TermClass.NUMBER_WITH_LEVELS if term.shape.parts in interacted_components else _TermClass.NUMBER
            )
        # An interaction ranks with its coarsest factor, so it directly follows all its main effects.
        min_level_count = min(len(design.levels[category.text]) for category in term.shape.categories)
        return _TermPriority(
            _TermClass.CATEGORIES, -min_level_count, not interacted_categories.issuperset(term.shape.categories)
        )

    def count_references(column: int) -> int:
        return len(references.intersection(design.keys[column].cell))

    columns = [0] if design.intercept else []
    for term in sorted(design.terms, key=get_priority):
        columns += sorted(term.columns, key=count_references)
    return np.array(columns, int)
