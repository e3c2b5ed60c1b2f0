"""Binds a formula to a table: resolves its column names and chooses the type of each column."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from leastwise.design.date_comparisons import rewrite_date_comparisons
from leastwise.design.keys import is_indicator
from leastwise.design.model_spec import MissingPolicy, ModelSpec
from leastwise.design.time.periods import DATE_PART_LEVELS
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.errors import DataError, FormulaError, require, require_choice
from leastwise.formatting import quote_text, suggest_names
from leastwise.formula.derived import get_source_columns
from leastwise.formula.parts import FormulaParts
from leastwise.formula.terms import Term, expand_terms, format_term, validate_arithmetic
from leastwise.formula.tree import ColumnOrigin, Expr, make_column
from leastwise.sources.options import ColumnType
from leastwise.sources.parsing import dates
from leastwise.sources.parsing.type_inference import NUMBER, InferredType
from leastwise.sources.reader import Reader


def bind_formula(
    formula: str,
    reader: Reader,
    weights: str | None = None,
    clusters: Sequence[str] = (),
    missing: MissingPolicy = "drop",
    frequencies: str | None = None,
    by: Sequence[str] = (),
) -> ModelSpec:
    require(isinstance(weights, str | None), "weights must be the name of a column of the data.")
    require(isinstance(frequencies, str | None), "frequencies must be the name of a column of the data.")
    require_choice("missing", missing, get_args(MissingPolicy))
    parts = FormulaParts.from_formula(formula)
    validate_arithmetic(parts.response)
    require(
        not parts.sides or missing in ("drop", "error"), f'Instruments need real values: leave out missing="{missing}".'
    )

    # A column keeps the spelling that the user first gave it, whatever its case in the data.
    spellings: dict[str, str] = {}
    requested_names = (*parts.columns, *filter(None, [weights, frequencies]), *clusters, *by)
    names = {name: spellings.setdefault(reader.header.find(name), name) for name in requested_names}
    always_numeric = {names[name] for name in (*get_source_columns(parts.response), weights, frequencies) if name}

    def is_date(name: str) -> bool:
        return _resolve_type(reader.infer_types([name])[name], names[name] in always_numeric, False).kind == "date"

    parts = parts.map_predictors(partial(rewrite_date_comparisons, is_date=is_date)).rename_columns(names)
    weights, frequencies = (names[name] if name else None for name in (weights, frequencies))
    clusters, by = (tuple(dict.fromkeys(names[name] for name in group_names)) for group_names in (clusters, by))

    numeric = [*parts.response.columns, *filter(None, [weights, frequencies])]
    groups = [*clusters, *by, *(name for effect in parts.effects for name in effect)]
    reserved_names = {*numeric, *groups, *(name for side in parts.sides for name in side.columns)}
    header_names = (spellings.get(name, name) for name in reader.header.named)
    exogenous, intercept = expand_terms(parts.terms, [name for name in header_names if name not in reserved_names])
    offsets = tuple(term[0] for term in exogenous if len(term) == 1 and term[0].op == "offset")
    exogenous = tuple(term for term in exogenous if len(term) > 1 or term[0] not in offsets)
    endogenous, instruments = _expand_instrumented_terms(parts, exogenous)
    terms = (*exogenous, *endogenous, *instruments)
    intercept = intercept or bool(parts.effects)
    if not terms and not intercept:
        raise FormulaError("The formula has no terms, not even an intercept. Add a column.")
    if (parts.response,) in terms:
        raise FormulaError(f"{parts.response.label} is on both sides of the formula. Remove it from the right.")

    factors = [factor for term in terms for factor in term]
    for expr in factors:
        if expr.op == "offset":
            raise FormulaError(f"{expr.label} must be a term by itself, as in y ~ x + offset(z).")
    factors += offsets
    if missing != "typical" and any(is_indicator(node) for expr in factors for node in expr.walk()):
        raise FormulaError(
            'missing() in a formula goes with --missing typical (missing="typical"). With "impute" it is added for you.'
        )
    origins = {node.value: node.origin for expr in (parts.response, *factors) for node in expr.walk() if node.origin}
    used_columns = [*numeric, *(name for expr in factors for name in expr.columns), *groups]
    for name in filter(reader.header.matches, origins):
        raise FormulaError(f"The data has a column named {name} already. Put it in backticks, or rename it.")
    inferred_types = reader.infer_types(
        dict.fromkeys(origins[name].column if name in origins else name for name in used_columns)
    )
    date_columns = {origin.column for origin in origins.values() if origin.part or origin.test}
    inferred_types = {
        name: _resolve_type(inferred, name in always_numeric, name in date_columns)
        for name, inferred in inferred_types.items()
    }
    column_types = _choose_column_types(
        inferred_types,
        factors,
        [*numeric, *(origin.column for origin in origins.values() if not _is_raw_comparison(origin))],
    )
    column_types |= {
        origin.column: inferred_types[origin.column].kind for origin in origins.values() if _is_raw_comparison(origin)
    }
    level_orders = {
        name: inferred.levels
        for name, inferred in inferred_types.items()
        if inferred.levels and column_types[name] == "text"
    }
    for name, origin in origins.items():
        column_types[name] = _infer_derived_type(name, origin, inferred_types[origin.column])
        if origin.part in DATE_PART_LEVELS and not origin.test:
            level_orders[name] = DATE_PART_LEVELS[origin.part]
    for expr in (parts.response, *filter(_is_computed, factors)):
        for name in expr.columns:
            if name in origins and column_types[name] == "text":
                raise FormulaError(f"{name} is a category, so it cannot stand in {expr.label}.")
    for expr in factors:
        if expr.op == "cut" and column_types[expr.columns[0]] == "date":
            raise FormulaError(f'{expr.label} needs numbers. Cut year(date), or compare: I(date >= "2020-03-01").')
    spec = ModelSpec(
        formula,
        parts.response,
        terms,
        intercept,
        column_types,
        {name: levels for name, levels in level_orders.items() if any(name in expr.columns for expr in factors)},
        weights,
        clusters,
        missing,
        offsets=offsets,
        frequencies=frequencies,
        groups=by,
        effects=parts.effects,
        endogenous=endogenous,
        instruments=instruments,
    )
    spec.check_width({})
    return replace(spec, training_format=wrap_series_reader(reader, spec).training_format(spec.build_request()))


def _resolve_type(inferred: InferredType, needs_number: bool, needs_date: bool) -> InferredType:
    """Resolve a numeric column that may encode dates: a number as target or weight, a date in calls like month()."""
    if needs_number:
        return NUMBER if inferred.is_numeric_date else inferred
    return InferredType("date", "code") if needs_date and inferred.may_be_date else inferred


def _expand_instrumented_terms(
    parts: FormulaParts, exogenous: Sequence[Term]
) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    """Return the endogenous terms and the excluded instruments. The `exogenous` terms instrument themselves."""
    if not parts.sides:
        return (), ()
    if any(node.op == "dot" for side in parts.sides for node in side.walk()):
        raise FormulaError("Name the endogenous terms and the instruments: a dot cannot stand for them.")
    (endogenous, _), (instruments, _) = (expand_terms(side, ()) for side in parts.sides)
    exogenous_sets = set(map(frozenset, exogenous))
    instruments = tuple(term for term in instruments if frozenset(term) not in exogenous_sets)
    for term in endogenous:
        if frozenset(term) in exogenous_sets.union(map(frozenset, instruments)):
            raise FormulaError(f"{format_term(term)} is endogenous, so it cannot be another term or an instrument too.")
    if not endogenous or not instruments:
        raise FormulaError("There are too few instruments. Write y ~ x | d ~ z, where z is not among the other terms.")
    return endogenous, instruments


def _choose_column_types(
    inferred_types: Mapping[str, InferredType], factors: Sequence[Expr], numeric: Iterable[str]
) -> dict[str, ColumnType]:
    """Use a number or date type for columns in arithmetic, the inferred type for bare ones, and else a label type."""
    computed, bare = set(numeric), set()
    for factor in factors:
        if factor.op == "column":
            bare.add(factor.value)
        elif _is_computed(factor):
            computed.update(factor.columns)
    column_types: dict[str, ColumnType] = {}
    for name, inferred in inferred_types.items():
        if name in computed:
            column_types[name] = "date" if inferred.kind == "date" else "number"
        elif name in bare:
            column_types[name] = inferred.kind
        else:
            column_types[name] = inferred.as_label
    return column_types


def _is_computed(factor: Expr) -> bool:
    return factor.op == "cut" or (factor.op != "column" and not factor.makes_category)


def _is_raw_comparison(origin: ColumnOrigin) -> bool:
    """Whether `origin` compares an untransformed column (no lag, no date part) with a string."""
    return bool(origin.test) and not origin.lag and not origin.part


def _check_text_comparison(name: str, origin: ColumnOrigin, operator: str, text: str, inferred: InferredType) -> None:
    column_type = (
        inferred.kind if _is_raw_comparison(origin) else _infer_derived_type(name, origin._replace(test=None), inferred)
    )
    if column_type == "number":
        raise FormulaError(f"{name} compares numbers with text. Write a number without quotes; true is 1.")
    if column_type == "date" and dates.parse_unambiguous_date(text) is None:
        raise FormulaError(f'{name} compares dates, so write the date as "2020-03-31".')
    if column_type != "date" and operator not in ("==", "!="):
        raise FormulaError(f"{name} puts text in order, which it has none of. Use == or !=.")
    if origin.part in DATE_PART_LEVELS and text not in DATE_PART_LEVELS[origin.part]:
        raise FormulaError(
            f"{name} names no {origin.part}. {suggest_names(text, DATE_PART_LEVELS[origin.part], 'levels')}"
        )


def _infer_derived_type(name: str, origin: ColumnOrigin, inferred: InferredType) -> ColumnType:
    if origin.test:
        _check_text_comparison(name, origin, *origin.test, inferred)
        return "number"
    if origin.part and inferred.kind != "date":
        raise DataError(
            f"{name} needs dates, which column {quote_text(origin.column)} does not hold. For a category of its "
            f"values, write C({make_column(origin.column).text})."
        )
    if inferred.kind == "text":
        raise DataError(f"{name} needs numbers, but column {quote_text(origin.column)} holds text. Make it 0 or 1.")
    if origin.part:
        return "text" if origin.part in DATE_PART_LEVELS else "number"
    return inferred.kind


def check_ambiguous_names(formula: str, names: Iterable[str]) -> None:
    """Raise FormulaError if a column name in `formula`, such as ads-1, would be parsed as several terms."""
    unquoted = re.sub(r"`[^`]*`|\"[^\"]*\"|'[^']*'", "``", formula).casefold()
    for name in names:
        folded_name = name.strip().casefold()
        if folded_name not in unquoted or not re.search(r"\w *[-+*] *\w", folded_name):
            continue
        if re.search(rf"(?<![\w.]){re.escape(folded_name)}(?![\w.])", unquoted):
            raise FormulaError(
                f"{name} is a column of the data, but it also reads as several terms. For the column, put it in "
                f"backticks: {make_column(name).text}. For the terms, change the spaces round its sign."
            )
