"""A candidate formula in the search: its features, spline sizes and interactions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from leastwise.auto.features import Feature
from leastwise.auto.pairs import FeatureInteraction
from leastwise.formula.terms import Term
from leastwise.formula.tree import Expr


@dataclass(frozen=True)
class CandidateFormula:
    response: Expr
    features: Mapping[str, Feature]
    spline_dfs: Mapping[str, int]  # for each main effect: 1 if it is linear or categorical
    missing_names: Sequence[str]
    pairs: Sequence[FeatureInteraction] = ()

    def build_main_effect(self, name: str) -> Term:
        """Return the main effect of `name`, with at least the spline df that its interactions use."""
        interaction_dfs = (
            spline_df for pair in self.pairs for pair_name, spline_df in zip(*pair, strict=True) if pair_name == name
        )
        return (self.features[name].build_factor(max(self.spline_dfs.get(name, 1), *interaction_dfs, 1)),)

    def build_interaction(self, pair: FeatureInteraction) -> Term:
        return tuple(self.features[name].build_factor(spline_df) for name, spline_df in zip(*pair, strict=True))

    def build_missing_indicator(self, name: str) -> Term:
        return (Expr("missing", self.features[name].linear_expr),)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        interacting_names = {name for pair in self.pairs for name in pair.names}
        main_effects = (
            self.build_main_effect(name)
            for name in self.features
            if name in self.spline_dfs or name in interacting_names
        )
        return (
            *main_effects,
            *map(self.build_missing_indicator, self.missing_names),
            *map(self.build_interaction, self.pairs),
        )

    @property
    def interaction_column_count(self) -> int:
        def count_columns(name: str, spline_df: int) -> int:
            return self.features[name].level_count - 1 if self.features[name].level_count else spline_df

        return sum(math.prod(map(count_columns, *pair, strict=True)) for pair in self.pairs)
