"""Builds a formula of all the usable columns from a target alone."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from leastwise.analysis.exploration import TrainingRowFilter, explore_table
from leastwise.analysis.row_sample import RowSample
from leastwise.errors import DataError, FormulaError, require
from leastwise.fitting.fit import Remark
from leastwise.formatting import format_list, quote_text
from leastwise.formula.functions import NAMED_FUNCTIONS
from leastwise.formula.parser import parse_expression
from leastwise.formula.terms import validate_arithmetic
from leastwise.formula.tree import Expr, make_column
from leastwise.sources.names import Header
from leastwise.sources.reader import Reader


class FormulaChoice(NamedTuple):
    formula: str
    remarks: list[Remark]
    sample: RowSample | None


def parse_target(header: Header, text: str) -> Expr:
    """Parse `text` as a literal column name, or else as an expression such as log(price)."""
    require(isinstance(text, str), "target must be the name of a column, as text.")
    if header.matches(text):
        return make_column(text)
    call = re.fullmatch(r"\s*(\w+)\((.*)\)\s*", text, re.S)
    is_of_column = call and header.matches(call[2].strip())
    if call and is_of_column and call[1] in NAMED_FUNCTIONS:  # which needs no backticks
        return Expr(call[1], make_column(call[2].strip()))
    try:
        expr = validate_arithmetic(parse_expression(text))
    except FormulaError:
        if call and (is_of_column or call[1] in NAMED_FUNCTIONS):
            raise
        return make_column(text)  # a mistyped name, for which the header has suggestions
    return expr if call or all(map(header.matches, expr.columns)) else make_column(text)


def choose_formula(
    reader: Reader, target: Expr, exclude: Sequence[str], training_filter: TrainingRowFilter | None, shrinks: bool
) -> FormulaChoice:
    """Raise DataError if a column has an invalid value, rather than drop the column."""
    exploration, sample = explore_table(reader, target, exclude, training_filter, shrinks)
    for name, message in exploration.faults.items():
        raise DataError(message if name == exploration.target else f"{message} To fit without the column, exclude it.")
    reasons = exploration.columns.drop_nulls("left_out").select("column", "left_out").rows()
    listed = ", ".join(f"{quote_text(name)} ({reason})" for name, reason in reasons)
    notes = [f"Columns not used: {listed}. A formula can use them."] if reasons else []
    remarks = [Remark("reading", text) for text in (*notes, *exploration.choices)]
    if exploration.disguises:
        target_name = quote_text(exploration.target)
        names = format_list(map(quote_text, exploration.disguises))
        text = (
            f"Left out {names}, as {target_name} in disguise. To use what is known before {target_name} is, "
            "write a formula."
        )
        remarks.append(Remark("disguise", text))
    return FormulaChoice(str(exploration.formula), remarks, sample)
