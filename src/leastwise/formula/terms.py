"""R's algebra of terms: from the right side of a formula to a list of products of factors."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement

from leastwise.errors import FormulaError
from leastwise.formula.categories import validate_category
from leastwise.formula.functions import NAMED_FUNCTIONS, get_function
from leastwise.formula.splines import SplineCall
from leastwise.formula.tree import Expr, get_literal, make_column, make_number

MAX_COLUMNS = 5_000
MAX_FACTORS = 20  # in one interaction

Term = tuple[Expr, ...]
_Terms = dict[frozenset[Expr], None]  # an ordered set; the empty product is the intercept
_INTERCEPT: frozenset[Expr] = frozenset()


def expand_terms(right: Expr, dot_columns: Sequence[str]) -> tuple[tuple[Term, ...], bool]:
    """Return the terms, main effects first, and whether there is an intercept. `.` stands for `dot_columns`."""
    expansion = _Expansion(dot_columns)
    terms = expansion.add_terms({_INTERCEPT: None}, right)
    ordered = (tuple(sorted(term, key=expansion.get_sort_key)) for term in sorted(terms, key=len) if term)
    return tuple(ordered), _INTERCEPT in terms


def format_term(term: Term) -> str:
    return ":".join(factor.label for factor in term)


def format_formula(response: Expr, terms: Iterable[Term], intercept: bool) -> str:
    """Return a formula that parses back to these terms."""
    right = [":".join(factor.text for factor in term) for term in terms]
    if not intercept:
        right.insert(0, "0")
    return f"{response.text} ~ {' + '.join(right) or '1'}"


def validate_arithmetic(expr: Expr) -> Expr:
    """Return `expr`, or raise FormulaError if it is not a numeric expression of columns."""
    for node in reversed(list(expr.walk())):  # outermost first, so that a call is named and not its arguments
        function = get_function(node)
        if node.op == "offset":
            raise FormulaError(f"{node.label} must be a term by itself, as in y ~ x + offset(z).")
        if node.op == "missing" and any(arg.op != "column" for arg in node.args):
            raise FormulaError(f"Cannot read {node.label}. Write missing(column).")
        if function and function.arity not in (None, len(node.args)):
            expected_arguments = "one argument" if function.arity == 1 else f"{function.arity} arguments"
            raise FormulaError(f"{node.op}() takes {expected_arguments}, but {node.label} has {len(node.args)}.")
        if node.op == "clip":
            low, high = map(get_literal, node.args[1:])
            if low is not None and high is not None and low > high:
                raise FormulaError(f"Cannot read {node.label}. Write clip(x, low, high), with the lower limit first.")
        if node.op == "string":
            raise FormulaError(f"{node.text} is text. To name a column, use backticks: `{node.value}`.")
        if function is None and node.op not in ("column", "number"):
            raise FormulaError(f"{node.label} is not a number, so it cannot stand in {expr.label} here.")
    if not expr.columns:
        raise FormulaError(f"{expr.label} uses no column. A name that starts with a digit needs backticks.")
    return expr


class _Expansion:
    def __init__(self, dot_columns: Sequence[str]) -> None:
        self.dot_columns = dot_columns
        self.has_dot = False  # after a dot, removing a column that the dot excluded is not an error
        self.factor_order: dict[Expr, int] = {}

    def get_sort_key(self, factor: Expr) -> tuple[int, int]:
        """Order the factors of an interaction as they first appear, with a power beside its base."""
        base = factor.args[0] if factor.op == "^" else factor
        return self.factor_order.get(base, self.factor_order[factor]), self.factor_order[factor]

    def add_terms(self, terms: _Terms, expr: Expr) -> _Terms:
        for item in expr.args if expr.op == "sum" else [expr]:
            is_addition = item.op != "neg"
            if not is_addition:
                (item,) = item.args
            if get_literal(item) == 0:  # + 0 is - 1
                item, is_addition = make_number(1), not is_addition
            item_terms = self.expand_expr(item)
            if is_addition:
                terms.update(item_terms)
            else:
                self.remove_terms(terms, item_terms, item)
            _check_term_count(len(terms) - 1)
        return terms

    def remove_terms(self, terms: _Terms, item_terms: _Terms, item: Expr) -> None:
        present = [term for term in item_terms if term in terms]
        if not present and item.columns and not self.has_dot:
            raise FormulaError(f"- {item.text} removes a term that is not there. To subtract, write I(a - b).")
        for term in present:
            del terms[term]

    def expand_expr(self, expr: Expr) -> _Terms:
        match expr.op:
            case "sum" | "neg":
                if any(get_literal(item) in (0, -1) for item in (expr, *expr.args)):
                    raise FormulaError("To leave out the intercept, write 0 + outside any brackets.")
                return self.add_terms({}, expr)
            case "dot":
                self.has_dot = True
                return {self.build_product(make_column(name)): None for name in self.dot_columns}
            case "number" if expr.number == 1:
                return {_INTERCEPT: None}
            case "*" | ":":
                return self.expand_interaction(expr)
            case "^":
                return self.expand_power(expr)
            case "poly":
                return self.expand_polynomial(expr)
            case "/":
                raise FormulaError(f"Write I({expr.text}) to divide, or a + a:b to nest b in a.")
            case "spline":
                validate_arithmetic(SplineCall.from_expr(expr).subject)
                return {self.build_product(expr): None}
            case "offset" if len(expr.args) == 1:
                validate_arithmetic(expr.args[0])
                return {self.build_product(expr): None}
            case _ if expr.makes_category:
                return {self.build_product(validate_category(expr)): None}
            case _ if expr.is_comparison and expr.op != "I":
                expr = Expr("I", expr)
        validate_arithmetic(expr)
        if expr.op == "I" and _is_simple_power(expr.args[0]):
            (expr,) = expr.args  # I(x^2) and x^2 are one term
        return {self.build_product(expr): None}

    def build_product(self, *factors: Expr) -> frozenset[Expr]:
        for factor in factors:
            self.factor_order.setdefault(factor, len(self.factor_order))
        return frozenset(factors)

    def expand_interaction(self, expr: Expr) -> _Terms:
        if any(arg.op == "number" for arg in expr.args):
            raise FormulaError(f"Arithmetic goes inside I(): write I({expr.text.replace(':', ' * ')}).")
        left, right = map(self.expand_expr, expr.args)
        if len(left) == 1 and left == right:
            raise FormulaError(f"{expr.label} would be a straight line. For a square, write {expr.args[0].text}^2.")
        if expr.op == ":":
            return _build_interactions(left, right)
        return left | right | _build_interactions(left, right)

    def expand_power(self, expr: Expr) -> _Terms:
        operand, power = expr.args
        base, exponent = self.expand_expr(operand), get_literal(power)
        if not exponent:
            raise FormulaError(f"The power in {expr.label} must be a number other than 0; or put it all in I().")
        if len(base) == 1 and operand.op != "dot":
            factors = sorted(next(iter(base)), key=self.get_sort_key)
            return {self.build_product(*(_build_power(factor, exponent) for factor in factors)): None}
        if exponent < 1 or exponent != int(exponent):
            raise FormulaError(f"{expr.label} asks for interactions, which need a whole power. Or write I(...).")
        terms = base
        for _ in range(min(int(exponent), len(base)) - 1):
            terms = terms | _build_interactions(terms, base)
        return terms

    def expand_polynomial(self, expr: Expr) -> _Terms:
        *bases, last = expr.args
        if last.op == "=" and last.value == "degree":
            (last,) = last.args
        degree = get_literal(last)
        if not bases or degree is None or degree < 1 or degree != int(degree):
            raise FormulaError(f"Cannot read {expr.label}. Write poly(a, b, degree=3), with a whole degree.")
        _check_term_count(math.comb(len(bases) + int(min(degree, MAX_COLUMNS + 1)), len(bases)) - 1)
        bases = [base if _is_column_or_call(base) else Expr("I", base) for base in bases]
        return {
            self.build_product(*(_build_power(base, exponent) for base, exponent in Counter(monomial).items())): None
            for total_degree in range(1, int(degree) + 1)
            for monomial in combinations_with_replacement(bases, total_degree)
        }


def _is_column_or_call(expr: Expr) -> bool:
    """Whether `expr` is a column or a call, which needs no I() to be a term."""
    return expr.op == "column" or expr.op in NAMED_FUNCTIONS


def _is_simple_power(expr: Expr) -> bool:
    if expr.op != "^":
        return False
    base, exponent = expr.args
    return _is_column_or_call(base) and bool(get_literal(exponent))


def _build_power(base: Expr, exponent: float) -> Expr:
    return validate_arithmetic(base if exponent == 1 else Expr("^", base, make_number(exponent)))


def _build_interactions(left: _Terms, right: _Terms) -> _Terms:
    terms: _Terms = {}
    for a in left:
        terms.update((a | b, None) for b in right)
        _check_term_count(len(terms))
    if max(map(len, terms), default=0) > MAX_FACTORS:
        raise FormulaError(f"An interaction joins more than {MAX_FACTORS} factors. Use fewer.")
    return terms


def _check_term_count(term_count: int) -> None:
    if term_count > MAX_COLUMNS:
        raise FormulaError(
            f"The formula expands to more than {MAX_COLUMNS:,} model columns, which is the limit. "
            "Use fewer columns or interactions, or a lower degree."
        )
