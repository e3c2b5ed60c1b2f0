"""A formula bound to the columns of a table, with column types but not yet categorical levels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import Literal

from leastwise.design.effect_levels import Effect, EffectLevels
from leastwise.design.keys import OFFSET, ONE, NumericComponent, Role, build_missing_indicator
from leastwise.design.time.timeline import Timeline
from leastwise.errors import DataError, FormulaError
from leastwise.formatting import quote_text
from leastwise.formula.evaluate import TransformState
from leastwise.formula.splines import SplineCall, build_basis_expr
from leastwise.formula.terms import MAX_COLUMNS, Term, format_term
from leastwise.formula.tree import Expr, get_literal, make_column
from leastwise.sources.batch import ReadRequest, TrainingFormat
from leastwise.sources.options import ColumnType

MissingPolicy = Literal["drop", "error", "impute", "typical"]  # how to handle missing values


@dataclass(frozen=True)
class TermEncoding:
    """A term's categorical factors and numeric products. A spline gives one product per basis function."""

    products: tuple[Expr, ...]  # empty if all factors are categorical; the first spline varies slowest
    categories: tuple[Expr, ...]
    contrasts: tuple[bool, ...]  # per category, whether its reference level is dropped

    @cached_property
    def parts(self) -> tuple[NumericComponent, ...]:
        return tuple(map(NumericComponent.from_expr, self.products)) or (ONE,)

    def width(self, level_counts: Mapping[str, int]) -> int:
        """Return the number of design columns, given `level_counts` for each category."""
        pairs = zip(self.categories, self.contrasts, strict=True)
        return len(self.parts) * math.prod(
            level_counts.get(category.text, 1) - contrast for category, contrast in pairs
        )


@dataclass(frozen=True)
class ModelSpec:
    formula: str = field(compare=False)
    response: Expr
    terms: tuple[Term, ...]
    intercept: bool
    column_types: Mapping[str, ColumnType]
    orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)  # declared level order
    weights: str | None = None
    clusters: tuple[str, ...] = ()
    missing: MissingPolicy = "drop"
    training_format: TrainingFormat = field(default=TrainingFormat(), compare=False)
    transform_state: TransformState = field(default_factory=dict)
    pools: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the levels that each pool() call keeps
    approximate_splines: tuple[str, ...] = field(
        default=(), compare=False
    )  # the splines whose knots are not exact quantiles
    offsets: tuple[Expr, ...] = ()  # calls of offset()
    frequencies: str | None = None
    groups: tuple[str, ...] = ()  # grouping columns; each combination is fitted separately
    effects: tuple[Effect, ...] = ()
    levels: tuple[EffectLevels, ...] = field(default=(), compare=False)  # per fixed effect, once they are read
    endogenous: tuple[Term, ...] = ()  # a subset of `terms`
    instruments: tuple[Term, ...] = ()  # the last entries of `terms`; not needed for prediction
    timeline: Timeline | None = field(default=None, compare=False)
    detects_time: bool = field(default=True, compare=False)  # whether to detect a time column automatically

    @property
    def has_transform_state(self) -> bool:
        return bool(self.transform_state or self.pools)

    def clear_transform_state(self) -> ModelSpec:
        return replace(self, transform_state={}, pools={}, approximate_splines=())

    def expand_factor(self, factor: Expr) -> list[Expr]:
        """Return the columns of a numeric `factor`. Tied knots may give a spline fewer than its df."""
        if factor.op != "spline":
            return [factor]
        knots = self.transform_state.get(factor.text)
        return [
            build_basis_expr(factor, i) for i in range(len(knots) - 1 if knots else SplineCall.from_expr(factor).pieces)
        ]

    def expand_products(self, factors: Sequence[Expr]) -> tuple[Expr, ...]:
        basis_columns = [self.expand_factor(factor) for factor in factors]
        if math.prod(map(len, basis_columns)) > MAX_COLUMNS:
            raise FormulaError(
                f"{format_term(tuple(factors))} would have over {MAX_COLUMNS:,} columns, the limit. Use a lower df."
            )
        return (
            tuple(reduce(partial(Expr, "*"), combination) for combination in product(*basis_columns)) if factors else ()
        )

    def is_category(self, factor: Expr) -> bool:
        return factor.makes_category or (factor.op == "column" and self.column_types[factor.value] == "text")

    @cached_property
    def encodings(self) -> tuple[TermEncoding, ...]:
        """Encode the terms as R does: a category drops its reference level if the term without it is spanned."""
        # For each set of numeric factors, the sets of categories that it has been crossed with so far.
        spanned: dict[frozenset[Expr], list[frozenset[Expr]]] = {}
        if self.intercept:
            spanned[frozenset()] = [frozenset()]
        encodings = []
        for term in self.terms:
            numeric = [factor for factor in term if not self.is_category(factor)]
            categories = tuple(factor for factor in term if self.is_category(factor))
            earlier = spanned.setdefault(frozenset(numeric), [])
            margins = (frozenset(categories) - {factor} for factor in categories)
            contrasts = tuple(any(margin <= earlier_set for earlier_set in reversed(earlier)) for margin in margins)
            earlier.append(frozenset(categories))
            encodings.append(TermEncoding(self.expand_products(numeric), categories, contrasts))
        return tuple(encodings)

    @cached_property
    def parts(self) -> dict[NumericComponent, Expr]:
        components = {
            NumericComponent.from_expr(expr): expr for encoding in self.encodings for expr in encoding.products
        }
        if self.offsets:
            components[OFFSET] = Expr("sum", *self.offsets)
        return components

    @cached_property
    def factors(self) -> tuple[Expr, ...]:
        """The distinct factors of the terms, followed by the offsets."""
        return tuple(dict.fromkeys((*(factor for term in self.terms for factor in term), *self.offsets)))

    @cached_property
    def splines(self) -> tuple[Expr, ...]:
        return tuple(factor for factor in self.factors if factor.op == "spline")

    @cached_property
    def clips(self) -> tuple[Expr, ...]:
        """The calls of clip() that keep a column between two numbers."""
        calls = dict.fromkeys(node for factor in self.factors for node in factor.walk() if node.op == "clip")
        return tuple(
            call for call in calls if call.args[0].op == "column" and None not in map(get_literal, call.args[1:])
        )

    @property
    def explained(self) -> str:
        """The label of the quantity whose variance R² refers to: the response, net of offsets."""
        return " beyond ".join([self.response.label, *(offset.label for offset in self.offsets)])

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.response, *self.factors

    @cached_property
    def missing_indicators(self) -> dict[NumericComponent, NumericComponent]:
        """The missing indicator of each numeric component, if missing="impute"."""
        if not self.imputes:
            return {}
        return {
            component: NumericComponent.from_expr(build_missing_indicator(expr))
            for component, expr in self.parts.items()
            if component.role is not Role.OFFSET
        }

    @cached_property
    def categories(self) -> dict[str, Expr]:
        return {factor.text: factor for encoding in self.encodings for factor in encoding.categories}

    @cached_property
    def dense_components(self) -> list[NumericComponent]:
        """The components that are summed over all rows. Imputation needs the overall mean of every component."""
        if self.imputes:
            return list(self.parts)
        dense = [component for encoding in self.encodings if not encoding.categories for component in encoding.parts]
        return list(dict.fromkeys([*dense, OFFSET] if self.offsets else dense))

    @cached_property
    def crossings(self) -> dict[tuple[str, ...], list[NumericComponent]]:
        """The components that are summed per cell, for each set of categories.

        Only maximal sets are listed: the sums for a, and for b, are derived from those for a:b.
        """
        sets_by_component: dict[NumericComponent, list[frozenset[str]]] = {}
        for encoding in sorted(self.encodings, key=lambda encoding: -len(encoding.categories)):
            category_set = frozenset(factor.text for factor in encoding.categories)
            for component in encoding.parts:
                finer = sets_by_component.setdefault(component, [])
                if category_set and not any(category_set <= finer_set for finer_set in finer):
                    finer.append(category_set)
        crossings: dict[tuple[str, ...], list[NumericComponent]] = {}
        for component, finest in sets_by_component.items():
            for categories in finest:
                crossings.setdefault(tuple(sorted(categories)), []).append(component)
        return crossings

    @cached_property
    def predictors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @cached_property
    def derived(self) -> dict[str, Expr]:
        """The columns that are lags, parts of dates or comparisons of text."""
        return {node.value: node for expr in self.expressions for node in expr.walk() if node.origin}

    @cached_property
    def lags(self) -> dict[str, int]:
        return {name: node.origin.lag for name, node in self.derived.items() if node.origin and node.origin.lag}

    @property
    def lead(self) -> int:
        """How many periods ahead the target lies."""
        return -min(0, *(self.lags.get(name, 0) for name in self.response.columns))

    def column(self, name: str) -> Expr:
        return self.derived.get(name) or make_column(name)

    @cached_property
    def effect_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for effect in self.effects for name in effect))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        return tuple(dict.fromkeys((*self.predictors, *self.effect_columns, *self.groups)))

    @cached_property
    def numeric_inputs(self) -> tuple[str, ...]:
        """The input columns of the numeric components and of cut() calls."""
        computed = (factor for factor in self.factors if factor.op == "cut" or not self.is_category(factor))
        return tuple(dict.fromkeys(name for factor in computed for name in factor.columns))

    @cached_property
    def bare_predictors(self) -> frozenset[str]:
        """The numeric columns that are a term by themselves and are used in no other way."""
        if self.missing == "typical":
            return frozenset()
        bare, other = set(), set(self.required)
        for first, *rest in self.terms:
            if first.op == "column" and not rest:
                bare.add(first.value)
            else:
                other.update(name for factor in (first, *rest) for name in factor.columns)
        return frozenset(bare.intersection(self.numeric_inputs) - other)

    @property
    def imputes(self) -> bool:
        return self.missing == "impute"

    @property
    def fills_missing(self) -> bool:
        return self.missing in ("impute", "typical")

    @property
    def fill_statistic(self) -> str:
        """The name of the statistic that is imputed for missing numeric values."""
        return "mean" if self.imputes else "median"

    def is_imputed(self, name: str) -> bool:
        """Whether missing values in the predictor `name` are imputed."""
        if not self.fills_missing or any(name in offset.columns for offset in self.offsets):
            return False
        return name not in self.effect_columns and name not in self.lags

    @property
    def required(self) -> tuple[str, ...]:
        """The columns that fitting needs other than the predictors. They are never imputed."""
        weights = filter(None, (self.weights, self.frequencies))
        offsets = (name for offset in self.offsets for name in offset.columns)
        return (*self.response.columns, *weights, *self.clusters, *self.effect_columns, *self.groups, *offsets)

    def build_request(self, names: Sequence[str] | None = None) -> ReadRequest:
        """Build a ReadRequest for the columns in `names`, by default all that fitting needs."""
        if names is None:
            names = (*self.required, *self.predictors)
        groups = {
            name
            for name in (*self.clusters, *self.effect_columns, *self.groups)
            if self.column_types[name] in ("text", "code")
        }
        unnumbered = frozenset(groups.difference(*(factor.columns for factor in self.categories.values())))
        column_types = {name: self.column_types[name] for name in names}
        return ReadRequest(
            column_types, training_format=self.training_format, unencoded_columns=unnumbered, width=len(self.parts)
        )

    def check_width(self, level_counts: Mapping[str, int], copies: int = 1) -> None:
        """Raise DataError if the design is too wide, given `level_counts` and `copies` of the sufficient statistics."""
        widths = [encoding.width(level_counts) for encoding in self.encodings]
        column_count = int(self.intercept) + sum(widths)
        limit = int(MAX_COLUMNS / math.sqrt(copies))
        if column_count <= limit:
            return
        message = f"The model would have {column_count:,} columns or more; the limit is {limit:,}"
        message += f" with {copies} folds ({MAX_COLUMNS:,} without)." if copies > 1 else "."
        widest_index = widths.index(max(widths))
        if not self.encodings[widest_index].categories:
            raise DataError(f"{message} Use fewer terms or folds.")
        widest_category = max(
            self.encodings[widest_index].categories, key=lambda category: level_counts.get(category.text, 1)
        )
        raise DataError(
            f"{message} Column {quote_text(widest_category.columns[0])} has {level_counts[widest_category.text]:,} "
            f"levels or more, in the term {format_term(self.terms[widest_index])}. To control for it, absorb it "
            f"behind a bar: y ~ x | {make_column(widest_category.columns[0]).text}. Otherwise leave it out, or pool "
            f"its rare levels: pool({make_column(widest_category.columns[0]).text}, 100)."
        )
