"""The parts of a formula: target ~ terms | effects | endogenous terms ~ instruments."""

from collections.abc import Callable
from typing import NamedTuple

from leastwise.errors import FormulaError
from leastwise.formula.derived import get_source_columns, rename_columns
from leastwise.formula.parser import parse_text
from leastwise.formula.tree import Expr, get_literal

_USAGE = "Write y ~ x | effects | endogenous ~ instruments; either part behind a | may be left out."


class FormulaParts(NamedTuple):
    response: Expr
    terms: Expr
    effects: tuple[tuple[str, ...], ...] = ()  # the column names of each fixed effect
    endogenous: Expr | None = None
    instruments: Expr | None = None

    @classmethod
    def from_formula(cls, formula: str) -> FormulaParts:
        response, terms, *extra_parts = parse_text(formula)
        parts = cls(response, terms)
        if extra_parts and extra_parts[-1].op == "~":
            endogenous, instruments = extra_parts.pop().args
            parts = parts._replace(endogenous=endogenous, instruments=instruments)
        if len(extra_parts) > 1 or any(part.op == "~" for part in extra_parts):
            raise FormulaError(f"The formula has parts out of place. {_USAGE}")
        if not extra_parts or get_literal(extra_parts[0]) == 0:
            return parts
        effect_exprs = extra_parts[0].args if extra_parts[0].op == "sum" else extra_parts
        effects = {frozenset(columns): tuple(dict.fromkeys(columns)) for columns in map(_parse_effect, effect_exprs)}
        return parts._replace(effects=tuple(effects.values()))

    @property
    def sides(self) -> list[Expr]:
        """The endogenous terms and the instruments, if there are any."""
        return [side for side in (self.endogenous, self.instruments) if side is not None]

    @property
    def columns(self) -> list[str]:
        column_names = [name for expr in (self.response, self.terms, *self.sides) for name in get_source_columns(expr)]
        return [*column_names, *(name for effect in self.effects for name in effect)]

    def map_predictors(self, function: Callable[[Expr], Expr]) -> FormulaParts:
        return FormulaParts(self.response, function(self.terms), self.effects, *map(function, self.sides))

    def rename_columns(self, names: dict[str, str]) -> FormulaParts:
        effects = tuple(tuple(names[name] for name in effect) for effect in self.effects)
        sides = (rename_columns(side, names) for side in self.sides)
        return FormulaParts(rename_columns(self.response, names), rename_columns(self.terms, names), effects, *sides)


def _parse_effect(expr: Expr) -> list[str]:
    if expr.origin:
        raise FormulaError(f"{expr.label} cannot be an effect. Write it as a term, before the |.")
    if expr.op == "column":
        return [expr.value]
    if expr.op in (":", "^") or (expr.op == "C" and len(expr.args) == 1):  # fixest combines with ^
        return [name for arg in expr.args for name in _parse_effect(arg)]
    raise FormulaError(f"{expr.label} cannot be an effect, which is a column or several joined by a colon. {_USAGE}")
