"""Model comparison tables, for the terminal and for documents."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from leastwise.analysis import comparison
from leastwise.errors import require
from leastwise.files import PathLike
from leastwise.formatting import format_number, format_p_clause, quote_text, suggest_names
from leastwise.report import sheets
from leastwise.report.grid import DisplayTable, escape_latex, escape_markdown
from leastwise.report.views import format_bullets, wrap_notebook_html
from leastwise.sources.names import deduplicate_names

DEFAULT_STAR_THRESHOLDS = (0.1, 0.05, 0.01)
_METRIC_TITLES = {
    "r2": "R²",
    "r2_within": "within R²",
    "adj_r2": "adjusted R²",
    "rmse": "RMSE",
    "held_out_rmse": "held-out RMSE",
    "pinball": "pinball loss",
    "held_out_pinball": "held-out pinball loss",
    "aic": "AIC",
    "bic": "BIC",
}


@dataclass(frozen=True)
class ComparisonStyle:
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    stars: Sequence[float] = ()  # p-value thresholds, in descending order

    def __post_init__(self) -> None:
        is_mapping = isinstance(self.labels, Mapping)
        are_texts = is_mapping and all(isinstance(text, str) for pair in self.labels.items() for text in pair)
        require(are_texts, 'Give labels as text by name, such as {"beertax": "Beer tax"}.')
        require(
            all(0 < threshold < 1 for threshold in self.stars), "stars takes True, or p-values such as (0.05, 0.01)."
        )

    def get_label(self, name: str) -> str:
        return self.labels.get(name, name)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(comparison.ComparisonResult):
    """Prints as a table; `to_markdown`, `to_latex`, `to_html` and `to_excel` give the same for documents."""

    style: ComparisonStyle = field(default_factory=ComparisonStyle)
    _input_paths: frozenset[Path] = frozenset()  # of the models, which `to_excel` must not replace

    def __post_init__(self) -> None:
        self._select_terms()
        effects = (effect for model in self.models for effect in model.effects)
        known_names = [*self.coefficients["term"], *self.targets, *effects, *self.names]
        known_names += [
            name
            for model in self.models
            for name in (*model.clusters, *model.instruments, model.weights, model.frequencies)
            if name
        ]
        for name in self.style.labels:
            require(
                name in known_names,
                f"There is no {quote_text(name)} to label. {suggest_names(name, known_names, 'names')}",
            )

    def __str__(self) -> str:
        return f"{self._build_table().to_text()}\n\n{format_bullets(self._build_remarks())}"

    __repr__ = __str__

    def to_markdown(self) -> str:
        return "\n\n".join([self._build_table().to_markdown(), *map(escape_markdown, self._build_remarks())])

    def to_latex(self) -> str:
        """It needs the package booktabs."""
        return "\n\n".join([self._build_table().to_latex(), *map(escape_latex, self._build_remarks())])

    def to_html(self) -> str:
        return wrap_notebook_html(self._build_table().to_html(), self._build_remarks())

    _repr_html_ = to_html

    def to_excel(self, path: PathLike) -> None:
        table = self._build_table()
        tables = {
            "Comparison": pl.DataFrame(table.rows, deduplicate_names(["term", *table.header[1:]]), orient="row"),
            "Remarks": sheets.build_text_sheet("remark", self._build_remarks()),
            "Coefficients": self.coefficients.filter(pl.col("term").is_in(self._select_terms())),
            "Statistics": self.stats,
            "Tests": self.tests,
        }
        sheets.write_sheets(tables, path, self._input_paths)

    def _select_terms(self) -> list[str]:
        """Return the coefficients to show: in the order of `keep`, if that is given."""
        names = self.coefficients["term"].unique(maintain_order=True).to_list()
        kept_names = [name for pattern in self.style.keep for name in self._match_terms(pattern, names)] or names
        dropped_names = {name for pattern in self.style.drop for name in self._match_terms(pattern, names)}
        return [name for name in dict.fromkeys(kept_names) if name not in dropped_names]

    def _match_terms(self, pattern: str, names: Sequence[str]) -> list[str]:
        """Return the `names` that match `pattern`: a coefficient or a whole term, with * as a wildcard."""
        terms_by_coefficient = {name: terms for model in self.models for name, terms in model.terms.items()}
        regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.S)
        matches = [name for name in names if any(map(regex.fullmatch, (name, *terms_by_coefficient.get(name, ()))))]
        require(matches, f"No model has the term {quote_text(pattern)}. {suggest_names(pattern, names, 'terms')}")
        return matches

    def _build_table(self) -> DisplayTable:
        label = self.style.get_label
        shows_targets = len(set(self.targets)) > 1 or self.targets[0] in self.style.labels
        targets = [["target", *map(label, self.targets)]] if shows_targets else []
        estimates = list(self._format_estimate_rows())
        rows = [*targets, *estimates, *self._format_design_rows(), ["rows", *(f"{n:,}" for n in self.stats["n"])]]
        for key, title in _METRIC_TITLES.items():
            if key in self.stats and self.stats[key].count():
                rows.append([title, *("" if value is None else format_number(value) for value in self.stats[key])])
        rule_indices = {len(targets), len(targets) + len(estimates)} - {0}
        return DisplayTable(
            ["", *map(label, self.names)], rows, [True] + [False] * len(self.names), frozenset(rule_indices)
        )

    def _format_estimate_rows(self) -> Iterator[list[str]]:
        cells = {(row["term"], row["model"]): row for row in self.coefficients.to_dicts()}
        for term in self._select_terms():
            term_rows = [cells.get((term, name)) for name in self.names]
            yield [
                self.style.get_label(term),
                *(format_number(row["estimate"]) + self._format_stars(row["p"]) if row else "" for row in term_rows),
            ]
            errors = [row["std_error"] if row else None for row in term_rows]
            if any(error is not None for error in errors):
                yield ["", *("" if error is None else f"({format_number(error)})" for error in errors)]

    def _format_stars(self, p: float | None) -> str:
        return "" if p is None else "*" * sum(p < threshold for threshold in self.style.stars)

    def _format_design_rows(self) -> Iterator[list[str]]:
        label, models = self.style.get_label, self.models
        absorbed = [{frozenset(effect.split(":")): effect for effect in model.effects} for model in models]
        for columns, effect in {columns: effect for effects in absorbed for columns, effect in effects.items()}.items():
            yield [f"{label(effect)} effects", *("yes" if columns in effects else "no" for effects in absorbed)]
        if any(model.weights for model in models):
            yield ["weights", *(label(model.weights or "") for model in models)]
        if any(model.frequencies for model in models):
            yield ["frequencies", *(label(model.frequencies or "") for model in models)]
        yield ["standard errors", *(model.errors for model in models)]
        for name in dict.fromkeys(name for model in models for name in model.clusters):
            yield [
                f"{label(name)} clusters",
                *(f"{model.clusters[name]:,}" if name in model.clusters else "" for model in models),
            ]
        if any(model.instruments for model in models):
            yield ["instruments", *(", ".join(map(label, model.instruments)) for model in models)]
            yield ["first-stage F", *(", ".join(map(format_number, model.first_stages)) for model in models)]

    def _build_remarks(self) -> list[str]:
        remarks = ["Standard errors are in parentheses."]
        if self.style.stars:
            remarks.append(", ".join(f"{'*' * (i + 1)} p < {p:g}" for i, p in enumerate(self.style.stars)) + ".")
        remarks += self.cautions
        tests = self.tests
        if self.style != ComparisonStyle():  # a publication table omits the reasons for skipped tests
            tests = tests.filter(pl.col("reason").is_null())
        for test in tests.to_dicts():
            smaller, larger = self.style.get_label(test["smaller"]), self.style.get_label(test["larger"])
            if test["reason"]:
                remarks.append(f"No F test between {smaller} and {larger}: {test['reason']}.")
            else:
                outcome = (
                    f"F({test['df_num']}, {test['df_den']}) = {format_number(test['f'])}, {format_p_clause(test['p'])}"
                )
                remarks.append(f"{larger} against {smaller}: {outcome}.")
        return remarks
