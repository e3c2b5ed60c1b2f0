"""Expression trees and their text representation."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from leastwise.errors import FormulaError

MAX_DEPTH = 40
NAME = r"(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE = dict.fromkeys(COMPARISONS, 0) | {"sum": 1, "neg": 2, "*": 3, "/": 3, ":": 4, "^": 5}
_MAX_PRECEDENCE = 6


class ColumnOrigin(NamedTuple):
    """How a derived column is computed from a source column of the table."""

    column: str
    lag: int = 0  # periods; negative for a lead
    part: str | None = None  # of a date
    test: tuple[str, str] | None = None  # a comparison with a string, such as ("==", "Oslo")


class Expr:
    """An immutable node, identified by `text`, which parses back to it. `label` is the same without backticks.

    `op` is "column", "number", "string", "list" or "dot"; an operator of `_PRECEDENCE`; "=" for a named argument;
    "~" for instruments; "piece" for one column of a spline; or a function. A node expanded from a `call`, such as
    lag(x), keeps the text of that call.
    """

    __slots__ = ("args", "call", "columns", "depth", "label", "number", "op", "origin", "text", "value")

    def __init__(
        self,
        op: str,
        *args: Expr,
        value: str = "",
        number: float = 0.0,
        call: Expr | None = None,
        origin: ColumnOrigin | None = None,
    ) -> None:
        self.op, self.args, self.call, self.origin = op, args, call, origin
        self.value = value  # the name of a column or of an argument, or the text of a string
        self.number = number
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        if self.depth > MAX_DEPTH:
            raise FormulaError(f"The formula is nested more than {MAX_DEPTH} levels deep. Simplify it.")
        self.columns: tuple[str, ...] = (
            (value,) if op == "column" else tuple(dict.fromkeys(name for arg in args for name in arg.columns))
        )
        self.text: str = call.text if call else self._format_node(as_label=False)
        self.label: str = call.label if call else self._format_node(as_label=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Expr({self.text!r})"

    @property
    def makes_category(self) -> bool:
        """Whether it is a call that turns any column into levels."""
        return self.op in ("C", "lower", "pool", "cut")

    @property
    def is_comparison(self) -> bool:
        """Whether it is 0 or 1, by comparing numbers or text."""
        if self.op == "I":
            return self.args[0].is_comparison
        return (self.call or self).op in COMPARISONS

    @property
    def ignores_case(self) -> bool:
        return any(node.op == "lower" for node in self.walk())

    def walk(self) -> Iterator[Expr]:
        """Yield every node, arguments first."""
        for arg in self.args:
            yield from arg.walk()
        yield self

    def _format_node(self, as_label: bool) -> str:
        def format_argument(arg: Expr, min_precedence: int = 0) -> str:
            """Format `arg`, in parentheses if its precedence is below `min_precedence`."""
            text = arg.label if as_label else arg.text
            return f"({text})" if _PRECEDENCE.get((arg.call or arg).op, _MAX_PRECEDENCE) < min_precedence else text

        op, args, value = self.op, self.args, self.value
        match op:
            case "column":
                return value if as_label or re.fullmatch(NAME, value) else f"`{value.replace('`', '``')}`"
            case "number":
                return repr(self.number).removesuffix(".0")
            case "string":
                return '"' + value.replace('"', '""') + '"'
            case "dot":
                return "."
            case "list":
                return f"[{', '.join(map(format_argument, args))}]"
            case "piece":
                return f"{format_argument(args[0])}[{self.number + 1:g}]"
            case _ if op in COMPARISONS:
                return f" {op} ".join(format_argument(arg, _PRECEDENCE["sum"]) for arg in args)
            case "=":
                return f"{value}={format_argument(args[0])}"
            case "neg":
                return "-" + format_argument(args[0], _PRECEDENCE["*"])
            case "sum":
                text = format_argument(args[0], _PRECEDENCE["neg"])
                for arg in args[1:]:
                    if arg.op == "neg":
                        text += f" - {format_argument(arg.args[0], _PRECEDENCE['*'])}"
                    else:
                        text += f" + {format_argument(arg, _PRECEDENCE['neg'])}"
                return text
            case "*" | "/" | ":":
                left, right = args
                operator = " * " if op == "*" else op
                return format_argument(left, _PRECEDENCE[op]) + operator + format_argument(right, _PRECEDENCE[op] + 1)
            case "^":
                base, exponent = args
                return f"{format_argument(base, _MAX_PRECEDENCE)}^{format_argument(exponent, _MAX_PRECEDENCE)}"
            case "C" if as_label:
                return f"C({format_argument(args[0])})"
        return f"{op}({', '.join(map(format_argument, args))})"


def make_column(name: str) -> Expr:
    return Expr("column", value=name)


def make_number(value: float) -> Expr:
    return Expr("neg", make_number(-value)) if value < 0 else Expr("number", number=float(value))


def get_literal(expr: Expr) -> float | None:
    """Return the value of a number, signed or not."""
    if expr.op == "neg" and expr.args[0].op == "number":
        return -expr.args[0].number
    return expr.number if expr.op == "number" else None


def get_literal_list(expr: Expr) -> tuple[float, ...] | None:
    """Return the values of a list of numbers."""
    values = tuple(value for value in map(get_literal, expr.args) if value is not None)
    return values if expr.op == "list" and len(values) == len(expr.args) else None
