"""The design matrix layout, given the levels and means of the training rows."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from leastwise.design.keys import ONE, ColumnKey, NumericComponent
from leastwise.design.levels import sort_levels
from leastwise.design.model_spec import ModelSpec, TermEncoding
from leastwise.design.rows import DesignBatch
from leastwise.errors import FormulaError
from leastwise.formatting import quote_text
from leastwise.formula.terms import Term, format_term
from leastwise.formula.tree import Expr, make_number
from leastwise.sources.parsing import dates

INTERCEPT = "Intercept"


class ComponentColumns(NamedTuple):
    """The design columns of a term that share one numeric component."""

    part: NumericComponent
    columns: range


@dataclass(frozen=True)
class CodedTerm:
    factors: Term
    shape: TermEncoding
    columns: range

    @property
    def label(self) -> str:
        return format_term(self.factors)

    @property
    def inputs(self) -> set[str]:
        """The names of the input columns that the term uses."""
        return {name for factor in self.factors for name in factor.columns}

    @property
    def splines(self) -> list[Expr]:
        return [factor for factor in self.factors if factor.op == "spline"]

    @property
    def component_columns(self) -> list[ComponentColumns]:
        cell_count = len(self.columns) // len(self.shape.parts)
        return [
            ComponentColumns(component, self.columns[i * cell_count : (i + 1) * cell_count])
            for i, component in enumerate(self.shape.parts)
        ]

    @property
    def plain_label(self) -> str:
        """The term's label, with each categorical call replaced by its column name."""
        return ":".join(factor.columns[0] if factor.makes_category else factor.label for factor in self.factors)


@dataclass(frozen=True, eq=False)
class Design:
    spec: ModelSpec  # restricted to the terms in the model, which prediction needs
    terms: tuple[CodedTerm, ...]
    names: tuple[str, ...]  # display names of the columns; the intercept, if any, is first
    keys: tuple[ColumnKey, ...]
    levels: Mapping[str, Sequence[str]]  # per categorical factor, reference level first
    fills: Mapping[NumericComponent, float]  # the mean of each component, imputed for missing values
    shares: Mapping[str, np.ndarray] = field(default_factory=dict)  # level shares, to average over for unseen levels

    @classmethod
    def from_spec(
        cls,
        spec: ModelSpec,
        seen: Mapping[str, Iterable[str]],
        fills: Mapping[NumericComponent, float],
        indicators: Sequence[Expr],
        only: Collection[int] | None = None,
    ) -> Design:
        """Build the design columns for the levels in `seen`. If `only` is given, keep the terms at those indices."""
        if indicators:
            spec = replace(spec, terms=(*spec.terms, *((indicator_expr,) for indicator_expr in indicators)))
        levels = {
            text: sort_levels(factor, seen[text], spec.orders.get(factor.columns[0], ()))
            for text, factor in spec.categories.items()
        }
        names, keys = ([INTERCEPT], [ColumnKey(ONE)]) if spec.intercept else ([], [])
        terms = []
        for term_index, (factors, encoding) in enumerate(zip(spec.terms, spec.encodings, strict=True)):
            if only is not None and term_index not in only:
                continue
            start = len(names)
            for component, knots in zip(encoding.parts, _iter_knot_labels(spec, factors), strict=True):
                for cell in _iter_level_combinations(encoding, levels):
                    names.append(":".join(_format_column_name(factor, knots | cell) for factor in factors))
                    keys.append(ColumnKey(component, tuple(sorted(cell.items()))))
            terms.append(CodedTerm(factors, encoding, range(start, len(names))))
        for name, use_count in Counter(names).most_common(1):
            if use_count > 1:
                raise FormulaError(f"Two terms would be named {quote_text(name)}. Rename a column.")
        if only is not None:
            spec = replace(spec, terms=tuple(term.factors for term in terms))
        return cls(spec, tuple(terms), tuple(names), tuple(keys), levels, fills)

    @property
    def intercept(self) -> bool:
        return self.spec.intercept

    @property
    def slopes(self) -> slice:
        """The columns other than an intercept."""
        return slice(1 if self.intercept else 0, None)

    @property
    def reported_columns(self) -> slice:
        """The columns whose coefficients are reported. Fixed effects replace the intercept."""
        return self.slopes if self.spec.effects else slice(0, None)

    def get_level_indices(self, rows: DesignBatch) -> dict[str, np.ndarray]:
        """Return each row's level index for each categorical factor, or -1 for an unseen level."""
        level_indices = {}
        for text in self.spec.categories:
            index_by_level = {level: i for i, level in enumerate(self.levels[text])}
            coded = rows.categories[text]
            level_indices[text] = np.array([index_by_level.get(name, -1) for name in coded.names], np.int32)[
                coded.codes
            ]
        return level_indices

    def compute_cell_memberships(self, term: CodedTerm, level_indices: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a cells x rows membership matrix for `term`. An unseen level is split among levels by `shares`."""
        cells = np.ones((1, 1))
        for factor, contrast in zip(term.shape.categories, term.shape.contrasts, strict=True):
            shares, factor_indices = self.shares[factor.text], level_indices[factor.text]
            memberships = np.where(
                factor_indices < 0, shares[:, None], factor_indices == np.arange(len(shares))[:, None]
            )[int(contrast) :]
            cells = (memberships[:, None] * cells).reshape(-1, len(factor_indices))
        return cells

    def compute_cell_indices(self, term: CodedTerm, level_indices: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return each row's nonzero column index within each of `term.component_columns`, or -1 if all are zero."""
        cell_indices = np.array(0, np.int32)
        is_active = np.array(True)
        stride = 1
        for factor, contrast in zip(term.shape.categories, term.shape.contrasts, strict=True):
            level_index = level_indices[factor.text] - int(contrast)
            cell_indices = cell_indices + stride * level_index
            is_active = is_active & (level_index >= 0)
            stride *= len(self.levels[factor.text]) - int(contrast)
        return np.where(is_active, cell_indices, -1)


def _iter_level_combinations(encoding: TermEncoding, levels: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    """Yield the levels of each of a term's columns. The first category varies fastest, as in R."""
    slowest_first = list(zip(encoding.categories, encoding.contrasts, strict=True))[::-1]
    texts = [factor.text for factor, _ in slowest_first]
    choices = [levels[factor.text][int(contrast) :] for factor, contrast in slowest_first]
    return (dict(zip(texts, combination, strict=True)) for combination in product(*choices))


def _iter_knot_labels(spec: ModelSpec, factors: Term) -> Iterator[dict[str, str]]:
    """Yield the knot label of each spline in `factors`, for each numeric component of the term."""
    splines = [factor for factor in factors if factor.op == "spline"]
    choices = [format_knots(spec, spline)[1:] for spline in splines]
    return (
        dict(zip((spline.text for spline in splines), combination, strict=True)) for combination in product(*choices)
    )


def format_knots(spec: ModelSpec, spline: Expr) -> list[str]:
    """Format the knots of `spline` with the fewest digits (at least 4) that keep them distinct."""
    knots, operand = spec.transform_state[spline.text], spline.args[0]
    if operand.op == "column" and spec.column_types[operand.value] == "date":
        days = [dates.format_iso(math.floor(knot)) for knot in knots]
        if len(set(days)) == len(knots):
            return days
    candidates = ([make_number(float(f"{knot:.{digits}g}")).text for knot in knots] for digits in range(4, 18))
    return next(names for names in candidates if len(set(names)) == len(knots))


def _format_column_name(factor: Expr, cell: Mapping[str, str]) -> str:
    return f"{factor.label}[{cell[factor.text]}]" if factor.text in cell else factor.label
