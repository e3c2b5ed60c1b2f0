"""Keys of design columns. A column equals a numeric component in the rows of one cell, and 0 in other rows."""

from enum import StrEnum
from typing import NamedTuple

from leastwise.formula.tree import Expr, make_column

Cell = tuple[tuple[str, str], ...]  # a combination of levels, as (category, level) pairs sorted by category


class Role(StrEnum):
    CONSTANT = "constant"
    TERM = "term"  # an input column, or an arithmetic expression of input columns
    GAP = "gap"  # missing indicator: 1 where a term's value was imputed
    OFFSET = "offset"  # has a fixed coefficient of 1
    TARGET = "target"


class NumericComponent(NamedTuple):
    role: Role
    text: str = ""

    @classmethod
    def from_expr(cls, expr: Expr) -> NumericComponent:
        return cls(Role.GAP if is_indicator(expr) else Role.TERM, expr.text)


class ColumnKey(NamedTuple):
    part: NumericComponent
    cell: Cell = ()  # the empty cell contains every row

    @property
    def categories(self) -> tuple[str, ...]:
        return tuple(category for category, _ in self.cell)


ONE, OFFSET, TARGET = NumericComponent(Role.CONSTANT), NumericComponent(Role.OFFSET), NumericComponent(Role.TARGET)


def build_missing_indicator(expr: Expr) -> Expr:
    """Return the expression that is 1 where `expr` was imputed."""
    return Expr("missing", *map(make_column, sorted(expr.columns)))


def is_indicator(expr: Expr) -> bool:
    return expr.op == "missing"
