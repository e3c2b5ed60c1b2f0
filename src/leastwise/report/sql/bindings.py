"""Intermediate values that a query computes once for each row.

An expression refers to them by placeholders. A short query gets them inline. A longer one computes them in stages, each
of which reads only earlier stages, so that its length is linear in the model's size and its nesting depth is constant.
Stages are evaluated unconditionally, so a bound expression must not raise an error for any row.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from leastwise.errors import require
from leastwise.report.sql.dialects import SqlDialect, join_expressions

_PLACEHOLDER = re.compile(r"\x00(\d+)\x00")  # no literal or identifier contains NUL
_NESTING_TOKEN = re.compile(r"'[^']*'|`[^`]*`|\"[^\"]*\"|[()]|\bCASE\b|\bEND\b")
_NESTING_STEPS = {"(": 1, "CASE": 1, ")": -1, "END": -1}
_MAX_REPEATED_LENGTH = 24  # characters of an expression that is cheaper to repeat than to bind
_MAX_INLINE_LENGTH = 4_000  # characters; PostgreSQL compiles this much in a fraction of a second
_MAX_INLINE_DEPTH = 12  # before version 3.46, SQLite's parser stack has 100 entries, and a level takes up to 6
_MAX_GROUP_BINDINGS = 500  # so that the sum, the conditions and the offsets together fit in one SELECT list

type Stage = dict[str, str]  # expressions by column name


class _Binding(NamedTuple):
    expression: str
    stage_index: int
    dependencies: frozenset[int]  # the indices of the bindings that it reads, directly or indirectly
    inline_length: int


class Bindings:
    def __init__(self, dialect: SqlDialect) -> None:
        self._dialect = dialect
        self._bindings: list[_Binding] = []
        self._indices: dict[str, int] = {}

    def bind_expression(self, expression: str) -> str:
        """Return a placeholder for `expression`. Equal expressions share one."""
        if expression not in self._indices:
            self._indices[expression] = len(self._bindings)
            self._bindings.append(self._analyze_expression(expression))
        return f"\0{self._indices[expression]}\0"

    def shorten_expression(self, expression: str) -> str:
        """Return an equivalent of `expression` that is cheap to repeat and to nest."""
        return expression if len(expression) <= _MAX_REPEATED_LENGTH else self.bind_expression(expression)

    def join_operands(self, operands: Sequence[str], operator: str) -> str:
        """Join `operands`, in independent subqueries if their bindings could exceed the dialect's column limit."""
        if self._dialect.max_columns is None:
            return join_expressions(operands, operator)
        groups: list[list[str]] = [[]]
        group_dependencies: set[int] = set()
        for operand in operands:
            dependencies = self._analyze_expression(operand).dependencies
            group_dependencies |= dependencies
            if groups[-1] and len(group_dependencies) > _MAX_GROUP_BINDINGS:
                groups.append([])
                group_dependencies = set(dependencies)
            groups[-1].append(operand)
        if len(groups) == 1:
            return join_expressions(operands, operator)
        return join_expressions([self.render_scalar(join_expressions(group, operator)) for group in groups], operator)

    def render_scalar(self, expression: str) -> str:
        """Return `expression` without placeholders, for use wherever the table's columns are in scope."""
        if self._dialect.name == "duckdb" or self._can_inline(expression):
            return self._inline_bindings(expression)
        stages, result = self._build_stages(expression)
        if self._dialect.name == "postgres":
            return _render_values_subqueries([*stages, {"leastwise_result": result}], "leastwise_result")
        # OFFSET keeps SQLite from flattening the stages back into one expression.
        tables = ",\n  ".join(_render_stage_tables(stages, "SELECT {}", " LIMIT 1 OFFSET 0"))
        return f"(WITH {tables}\n  SELECT {result} FROM leastwise_stage_{len(stages)})" if stages else result

    def render_select(
        self, expression: str, suffix: str, table: Sequence[str], joins: Sequence[str], ctes: Sequence[str]
    ) -> str:
        """Return a SELECT of a table's columns, then `expression` and `suffix`. `table` holds its quoted name parts."""
        star, source, alias = "*", ".".join(table), table[-1]
        if joins:
            alias = "leastwise_rows"
            star, source = f"{alias}.*", "\n".join([f"{source} AS {alias}", *joins])
        if self._dialect.name != "duckdb" or self._can_inline(expression):
            result = self.render_scalar(expression)
        else:
            # DuckDB would run a correlated subquery as a join, which is slow and reorders the rows.
            stages, result = self._build_stages(expression)
            if stages:
                first_select = f"SELECT {star}, {{}}\n  FROM " + source.replace("{", "{{").replace("}", "}}")
                ctes = [*ctes, *_render_stage_tables(stages, first_select)]
                star = f"* EXCLUDE ({', '.join(name for stage in stages for name in stage)})"
                source = f"leastwise_stage_{len(stages)} AS {alias}"
        with_clause = "WITH " + ",\n".join(ctes) + "\n" if ctes else ""
        return f"{with_clause}SELECT {star},\n  {result}{suffix}\nFROM {source}"

    def _analyze_expression(self, expression: str) -> _Binding:
        indices = list(map(int, _PLACEHOLDER.findall(expression)))
        direct = [self._bindings[index] for index in set(indices)]
        return _Binding(
            expression,
            stage_index=max((binding.stage_index + 1 for binding in direct), default=0),
            dependencies=frozenset(indices).union(*(binding.dependencies for binding in direct)),
            inline_length=len(expression) + sum(self._bindings[index].inline_length for index in indices),
        )

    def _can_inline(self, expression: str) -> bool:
        if self._analyze_expression(expression).inline_length > _MAX_INLINE_LENGTH:
            return False
        tokens = _NESTING_TOKEN.findall(self._inline_bindings(expression))
        return max(accumulate(_NESTING_STEPS.get(token, 0) for token in tokens), default=0) <= _MAX_INLINE_DEPTH

    def _inline_bindings(self, expression: str) -> str:
        return _PLACEHOLDER.sub(
            lambda match: self._inline_bindings(self._bindings[int(match[1])].expression), expression
        )

    def _build_stages(self, expression: str) -> tuple[list[Stage], str]:
        """Return the stages that `expression` depends on, and `expression` in terms of their columns."""
        root, limit = self._analyze_expression(expression), self._dialect.max_columns
        require(
            limit is None or len(root.dependencies) < limit,
            f"One term needs {len(root.dependencies):,} intermediate values, which exceeds the column limit of "
            f"{self._dialect.name} ({limit}). Simplify the formula, or export for duckdb.",
        )
        stages: list[Stage] = [{} for _ in range(root.stage_index)]
        for index in sorted(root.dependencies):
            binding = self._bindings[index]
            stages[binding.stage_index][f"leastwise_v{index}"] = _PLACEHOLDER.sub(r"leastwise_v\1", binding.expression)
        return stages, _PLACEHOLDER.sub(r"leastwise_v\1", expression)


def _render_stage_tables(stages: Sequence[Stage], first_select: str, suffix: str = "") -> list[str]:
    """Return a common table expression for each stage. `first_select` is a template for the first stage's columns."""
    tables = []
    for index, stage in enumerate(stages):
        columns = ",\n    ".join(f"{expression} AS {name}" for name, expression in stage.items())
        select = f"SELECT *, {columns}\n  FROM leastwise_stage_{index}" if index else first_select.format(columns)
        tables.append(f"leastwise_stage_{index + 1} AS ({select}{suffix})")
    return tables


def _render_values_subqueries(stages: Sequence[Stage], result: str) -> str:
    """Nest the stages as VALUES lists, whose expressions PostgreSQL neither JIT-compiles nor counts in a plan's cost.

    Compiling a large model takes far longer than interpreting it. The second row keeps the planner from replacing a
    list by its expressions. The subquery `0 IN (SELECT 0)` has them initialized once, instead of once for each row.
    """
    sources = []
    for index, stage in enumerate(stages, 1):
        row, padding = ",\n    ".join(stage.values()), "NULL, " * len(stage)
        alias = f"leastwise_stage_{index} ({', '.join(stage)}, leastwise_subplan)"
        sources.append(f"\n  FROM (VALUES ({row},\n    0 IN (SELECT 0)), ({padding}NULL)) AS {alias} LIMIT 1)")
    return "(SELECT " * len(stages) + result + "".join(reversed(sources))
