"""Fixed effects as VALUES tables, which the query joins to the rows."""

from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.design.effect_levels import Effect, EffectLevels, format_level_names
from leastwise.formula.tree import make_column
from leastwise.report.sql.dialects import render_float
from leastwise.report.sql.values import ValueRenderer
from leastwise.results.effect_estimates import NULL_VECTOR_TOLERANCE, FixedEffects

_MAX_VALUES_ROWS = 20_000  # SQLite misestimates VALUES lists of 32,768 rows or more, and scans them for each row


class EffectJoins(NamedTuple):
    tables: list[str]  # for a WITH clause
    joins: list[str]
    estimates: list[str]  # NULL for a new level
    connected: list[str]  # conditions under which the sum of the estimates is identified


def build_effect_joins(effects: FixedEffects | None, values: ValueRenderer) -> EffectJoins:
    result = EffectJoins([], [], [], [])
    if effects is None:
        return result
    spec, bindings = values.spec, values.bindings

    def bind_column(effect_index: int, suffix: str) -> str:
        return bindings.bind_expression(_format_effect_identifier(effect_index, suffix))

    effect_columns: list[dict[str, np.ndarray]] = [{"estimate": estimates} for estimates in effects.estimates]
    for i, components in enumerate(effects.components):
        effect_columns[components.first][f"set_{i}"], effect_columns[components.second][f"set_{i}"] = (
            components.of_first,
            components.of_second,
        )
        result.connected.append(
            f"{bind_column(components.first, f'set_{i}')} = {bind_column(components.second, f'set_{i}')}"
        )
    for columns, null_vector in zip(effect_columns, effects.null_vector, strict=False):
        columns["slack"] = null_vector
    if effects.null_vector:
        total = " + ".join(bind_column(i, "slack") for i in range(len(effect_columns)))
        result.connected.append(f"ABS({total}) <= {render_float(NULL_VECTOR_TOLERANCE)}")

    for i, (effect, levels) in enumerate(zip(spec.effects, spec.levels, strict=True)):
        operands, rows = _render_level_rows(values, effect, levels, effect_columns[i])
        keys = [_format_effect_identifier(i, f"level_{column_index}") for column_index in range(len(effect))]
        table = _format_effect_identifier(i, "levels")
        header = ", ".join([*keys, *(_format_effect_identifier(i, suffix) for suffix in effect_columns[i])])
        chunks = (",\n".join(rows[start : start + _MAX_VALUES_ROWS]) for start in range(0, len(rows), _MAX_VALUES_ROWS))
        union_sql = "\nUNION ALL ".join(f"SELECT * FROM (VALUES\n{chunk}) AS run" for chunk in chunks)
        result.tables.append(f"{table} ({header}) AS ({union_sql})")
        matches = " AND ".join(f"{key} = {operand}" for key, operand in zip(keys, operands, strict=True))
        result.joins.append(f"LEFT JOIN {table} ON {matches}")
        result.estimates.append(bind_column(i, "estimate"))
    return result


def _format_effect_identifier(effect_index: int, suffix: str) -> str:
    """Return an identifier that is unlikely to collide with the user's columns."""
    return f"leastwise_effect_{effect_index + 1}_{suffix}"


def _render_level_rows(
    values: ValueRenderer, effect: Effect, levels: EffectLevels, effect_columns: dict[str, np.ndarray]
) -> tuple[list[str], list[str]]:
    """Return the join operand for each column of `effect`, and a VALUES row for each literal of each level."""
    kinds = values.spec.column_types
    labels = [format_level_names(levels.labels[name], kinds[name]).cast(pl.String).to_list() for name in effect]
    categories = [
        values.render_category(make_column(name), list(dict.fromkeys(column_labels)))
        for name, column_labels in zip(effect, labels, strict=True)
    ]
    value_literals = zip(*(map(render_float, array.tolist()) for array in effect_columns.values()), strict=True)
    rows = []
    for level, row_values in zip(zip(*labels, strict=True), value_literals, strict=True):
        key_literals = (category.literals[label] for category, label in zip(categories, level, strict=True))
        rows += [f"({', '.join((*keys, *row_values))})" for keys in product(*key_literals)]
    return [values.bindings.render_scalar(category.operand) for category in categories], rows
