"""From text to expression trees."""

import math
import re
from functools import cache, lru_cache
from itertools import accumulate
from typing import cast

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from leastwise.errors import FormulaError
from leastwise.formatting import escape_unprintable, suggest_names
from leastwise.formula.derived import TIME_CALLS, rewrite_comparison, rewrite_time_call
from leastwise.formula.functions import NAMED_FUNCTIONS
from leastwise.formula.tree import MAX_DEPTH, NAME, Expr, make_column, make_number

MAX_LENGTH = 100_000
_TERM_CALLS = ("lower", "C", "pool", "cut", "poly", "spline")  # which make terms, not numbers
_CALLS = (*NAMED_FUNCTIONS, *TIME_CALLS, *_TERM_CALLS)
_SYNONYMS = {
    "ln": "log",
    "np.log": "log",
    "factor": "C",
    "as.factor": "C",
    "standardize": "scale",
    "shift": "lag",
    "L": "lag",
    "ns": "spline",
    "bs": "spline",
    "cr": "spline",
    "s": "spline",
}

_GRAMMAR = rf"""
formula: sum "~" sum ("|" part)*
?part: sum | sum "~" sum                    -> instrumented
expression: sum
equation: sum ("=" sum)?
?sum: signed ("+" signed | minus)*
minus: "-" product                          -> negate
?signed: product | minus
?product: interaction
    | product "*" operand                   -> times
    | product "/" operand                   -> divide
?operand: interaction | "-" interaction     -> negate
?interaction: power | interaction ":" power -> interact
?power: atom | atom ("^" | "**") exponent   -> raised
?exponent: power | "-" power                -> negate
?atom: NAME                                 -> name
    | QUOTED                                -> backticked
    | NUMBER                                -> number
    | STRING                                -> string
    | "."                                   -> dot
    | NAME "(" argument ("," argument)* ")" -> call
    | "(" compared ")"
?compared: sum | sum COMPARISON sum         -> compare
?argument: value | NAME "=" value           -> keyword
?value: compared | "[" sum ("," sum)* "]"   -> listed
COMPARISON: "<=" | ">=" | "==" | "!=" | "<" | ">"
NAME: /{NAME}/
QUOTED: /`(?:[^`]|``)+`/
STRING: /"(?:[^"]|"")*"|'[^']*'/
NUMBER: /(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?/
%ignore /\s+/
"""


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, tuple[Expr, ...]]):
    def formula(self, *sides: Expr) -> tuple[Expr, ...]:
        return sides

    expression = equation = formula

    def instrumented(self, endogenous: Expr, instruments: Expr) -> Expr:
        return Expr("~", endogenous, instruments)

    def sum(self, *items: Expr) -> Expr:
        return Expr("sum", *items)

    def negate(self, item: Expr) -> Expr:
        return Expr("neg", item)

    def times(self, a: Expr, b: Expr) -> Expr:
        return Expr("*", a, b)

    def divide(self, a: Expr, b: Expr) -> Expr:
        return Expr("/", a, b)

    def interact(self, a: Expr, b: Expr) -> Expr:
        return Expr(":", a, b)

    def raised(self, a: Expr, b: Expr) -> Expr:
        return Expr("^", a, b)

    def compare(self, a: Expr, sign: Token, b: Expr) -> Expr:
        return rewrite_comparison(Expr(str(sign), a, b))

    def listed(self, *items: Expr) -> Expr:
        return Expr("list", *items)

    def name(self, token: Token) -> Expr:
        return make_column(str(token))

    def backticked(self, token: Token) -> Expr:
        return make_column(token[1:-1].replace("``", "`"))

    def number(self, token: Token) -> Expr:
        if math.isinf(float(token)):
            raise FormulaError(f"The number {token[:40]} is too large.")
        return make_number(float(token))

    def string(self, token: Token) -> Expr:
        return Expr("string", value=token[1:-1].replace(2 * token[0], token[0]))

    def dot(self) -> Expr:
        return Expr("dot")

    def keyword(self, name: Token, value: Expr) -> Expr:
        if name == "ref" and value.op == "column":
            raise FormulaError(f'Put the reference level in quotes: ref="{value.value}".')
        return Expr("=", value, value=str(name))

    def call(self, name: Token, *args: Expr) -> Expr:
        if name == "c":
            raise FormulaError("Write a list of numbers in square brackets, as [1, 2, 3]; and a category as C(column).")
        if name in ("Treatment", "relevel"):
            raise FormulaError('Choose a reference level as in C(city, ref="Oslo").')
        if name not in _CALLS:
            raise FormulaError(
                f"There is no function {str(name)!r}. {suggest_names(_SYNONYMS.get(name, name), _CALLS, 'functions')} "
                "If it is part of a column's name, put the whole name in backticks."
            )
        call = Expr(str(name), *args)
        return rewrite_time_call(call) if name in TIME_CALLS else call


@cache
def _get_parser(start: str) -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=start, transformer=_TreeBuilder())


def parse_expression(text: str) -> Expr:
    (tree,) = parse_text(text, "expression")
    return tree


@lru_cache(maxsize=128)
def parse_text(text: str, start: str = "formula") -> tuple[Expr, ...]:
    """Return the parts of a "formula", the sides of an "equation", or the one tree of an "expression"."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The {start} has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Try y ~ .")
    brackets = re.findall("[()]", re.sub("`[^`]*`", "", text))
    if max(accumulate(1 if bracket == "(" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise FormulaError(f"The {start} is nested more than {MAX_DEPTH} levels deep. Simplify it.")
    try:
        sides = cast(tuple[Expr, ...], _get_parser(start).parse(text))
    except UnexpectedInput as error:
        is_at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        position = len(text) if is_at_end else error.pos_in_stream or 0
        raise FormulaError(_format_syntax_error(text, position, start)) from None
    return sides


def _format_syntax_error(text: str, position: int, start_rule: str) -> str:
    before, after = (
        escape_unprintable(re.sub(r"\s", " ", part))
        for part in (text[max(position - 50, 0) : position], text[position : position + 30])
    )
    if start_rule == "formula" and "~" not in text:
        advice = "Write it as target ~ predictors, such as price ~ area + age."
    elif start_rule == "equation" and text[position : position + 1] == ",":
        advice = 'To test several things at once, give each by itself: test("a = 0", "b = 0"), or --test twice.'
    elif text[position : position + 1] in set("<>=&!"):
        advice = (
            'Put a comparison in I(), as I(age >= 65) or I(city == "Oslo"). For two at once, write I(a > 2):I(a < 4).'
        )
    elif "|" in text and text[position : position + 1] in set("|~["):
        advice = "Write y ~ x | effects | endogenous ~ instruments, with 1 for x if there are no other terms."
    elif position == len(text):
        advice = "It ends too soon: finish the last term or close the bracket."
    else:
        advice = "Join terms with +, and put names that hold spaces or signs in backticks: `floor area`."
    return (
        f"Cannot read the {start_rule} at character {position + 1}:\n"
        f"  {before}{after}\n  {' ' * len(before)}^\n{advice}"
    )
