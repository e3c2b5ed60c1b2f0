"""Evaluates the numeric components of a batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from leastwise.design.keys import NumericComponent, Role, build_missing_indicator
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.errors import DataError
from leastwise.formatting import quote_text
from leastwise.formula.evaluate import Evaluator
from leastwise.formula.functions import get_function
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import Numbers, set_entries, to_float64

OnUndefined = Callable[[Expr, np.ndarray], None]  # called with an expression and its mask of undefined rows


def evaluate_components(
    rows: DesignBatch,
    spec: ModelSpec,
    components: Mapping[NumericComponent, Expr],
    *,
    extended: bool = False,
    gaps: Collection[str] = (),
    fills: Mapping[NumericComponent, float] | None = None,
    on_undefined: OnUndefined | None = None,
) -> DesignBatch:
    """Evaluate `components`. If imputing, those that use a column in `gaps` get `fills` (or 0) and an indicator.

    An undefined value raises DataError, unless `on_undefined` is given.
    """
    evaluator = Evaluator(rows.inputs, spec.transform_state, extended)
    values: dict[NumericComponent, Numbers] = {}
    for component, expr in components.items():
        value = evaluator.evaluate(expr)
        if spec.imputes and component.role is Role.TERM and any(name in gaps for name in expr.columns):
            indicator_expr = build_missing_indicator(expr)
            values[NumericComponent.from_expr(indicator_expr)] = filled = to_float64(evaluator.evaluate(indicator_expr))
            value = value.copy()
            set_entries(value, filled == 1, (fills or {}).get(component, 0.0))
        if expr.op != "column" and (undefined := ~np.isfinite(to_float64(value))).any():
            if on_undefined is None:
                raise _build_undefined_error(rows, spec, expr, int(undefined.argmax()))
            on_undefined(expr, undefined)
        values[component] = value
    return replace(rows, parts=values)


def _build_undefined_error(rows: DesignBatch, spec: ModelSpec, expr: Expr, row_index: int) -> DataError:
    """Build an error that names the innermost subexpression of `expr` that is undefined at `row_index`."""
    row_evaluator = Evaluator(
        {name: rows.inputs[name][row_index : row_index + 1] for name in expr.columns}, spec.transform_state
    )
    nodes = (node for node in expr.walk() if get_function(node))
    failed_node = next((node for node in nodes if np.isnan(to_float64(row_evaluator.evaluate(node))).any()), expr)
    names = failed_node.columns or expr.columns
    values = ", ".join(f"column {quote_text(name)} has {rows.inputs[name][row_index]:g}" for name in names)
    advice = "Correct or blank the value, or change the term"
    if (function := get_function(failed_node)) and function.advice:
        advice += f"; {function.advice}"
    location = rows.batch.location.describe(rows.index[row_index])
    return DataError(f"{failed_node.label} is undefined at {location}, where {values}. {advice}.")
