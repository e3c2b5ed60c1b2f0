"""Export of a model as a SELECT. All arithmetic is floating-point, and the result is NULL where `predict`'s is."""

from collections.abc import Iterator

from leastwise.design.model_spec import ModelSpec
from leastwise.errors import require, require_choice
from leastwise.formula.derived import get_origin
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_double_double
from leastwise.report.sql.combinations import LinearCombinationRenderer
from leastwise.report.sql.dialects import DIALECTS, SqlDialect, render_float
from leastwise.report.sql.effect_joins import build_effect_joins
from leastwise.report.sql.lags import build_lag_joins
from leastwise.report.sql.values import ValueRenderer
from leastwise.results.predictor import UNBOUNDED, Predictor

_MAX_RELATIONS_LENGTH = 10_000_000  # characters


def to_sql(predictor: Predictor, table: str, dialect_name: str, name: str, inverse_transform: Expr) -> str:
    """`inverse_transform` maps a fitted value from the model's scale to the output scale."""
    dialect_name = "postgres" if dialect_name == "postgresql" else dialect_name
    require_choice("dialect", dialect_name, DIALECTS)
    equations = predictor.equations
    spec = predictor.design.spec
    dialect = DIALECTS[dialect_name]
    is_taken = name.casefold() in map(str.casefold, spec.inputs)
    require(not is_taken, f"The model uses a column named {name!r}. Choose another --name (in Python, name=).")
    table_parts = list(map(dialect.quote_identifier, table.split(".")))
    source = ".".join(table_parts)
    column = dialect.quote_identifier(name)
    _check_limits(dialect, spec)
    values = ValueRenderer(dialect, spec, equations.statistics.ranges)
    bindings, combinations = values.bindings, LinearCombinationRenderer(equations, values)

    effects, lags = build_effect_joins(predictor.effects, values), build_lag_joins(values, source)
    joins = [*effects.joins, *lags.joins]
    require(
        dialect.max_joins is None or len(joins) <= dialect.max_joins,
        f"The model's absorbed effects and lags need {len(joins)} joins, and {dialect.name} allows "
        f"{dialect.max_joins}. Use fewer, or export for duckdb.",
    )
    fitted = combinations.render_combination(
        to_double_double(predictor.shifted_coefficients), equations.target.shift, include_zeros=True
    )
    if extra_terms := [*effects.estimates, *map(values.render_arithmetic, spec.offsets)]:
        fitted = bindings.join_operands([fitted, *extra_terms], "+")
    value = values.render_arithmetic(inverse_transform, fitted=fitted)
    conditions = [
        *_render_relations(predictor, combinations),
        *effects.connected,
        *lags.present,
        *values.build_finite_conditions(),
    ]
    if conditions:
        value = f"CASE WHEN {bindings.join_operands(conditions, 'AND')}\n  THEN {value} END"

    # If the table already has a column `name`, SQLite and DuckDB would resolve references to that one, not the new one.
    guard = f"(SELECT {column} FROM {source} CROSS JOIN (SELECT 0e0 AS {column}) AS name_check WHERE 1 = 0)"
    comment = "/* This is ambiguous if the table already has the new column: then export under another name. */"
    zero = f"COALESCE({guard}, CAST(0 AS DOUBLE PRECISION))"
    suffix = f"\n  {comment}\n  + {zero} AS {column}"
    return bindings.render_select(value, suffix, table_parts, joins, [*effects.tables, *lags.tables])


def _check_limits(dialect: SqlDialect, spec: ModelSpec) -> None:
    column_count = len({get_origin(spec.column(name)).column for name in spec.inputs})
    if dialect.max_columns is not None:
        require(
            column_count < dialect.max_columns,
            f"The model reads {column_count:,} columns, and {dialect.name} allows {dialect.max_columns:,} including "
            "the prediction. Use fewer columns, or export for duckdb.",
        )
    category_count = max((len(shape.categories) for shape in spec.encodings), default=0)
    require(
        dialect.max_crossed_categories is None or category_count <= dialect.max_crossed_categories,
        f"A term crosses {category_count} categorical columns, and the limit for {dialect.name} is "
        f"{dialect.max_crossed_categories}. Combine them into one column, or export for postgres or duckdb.",
    )


def _render_relations(predictor: Predictor, combinations: LinearCombinationRenderer) -> Iterator[str]:
    """Yield, for each redundant column, the condition that a row keeps its relation to the other columns."""
    total_length = 0
    for index, tolerance in enumerate(predictor.tolerances):
        if tolerance < UNBOUNDED:
            combination = combinations.render_combination(to_double_double(predictor.null_space[index]))
            condition = f"ABS({combination}) <= {render_float(tolerance)}"
            total_length += len(condition)
            require(
                total_length <= _MAX_RELATIONS_LENGTH,
                f"The checks of the model's {len(predictor.tolerances):,} redundant columns exceed "
                f"{_MAX_RELATIONS_LENGTH:,} characters of SQL. Remove the redundant terms, or use a ridge penalty.",
            )
            yield condition
