"""One table of functions serves NumPy, SQL and JavaScript, so random expressions must agree in all three."""

import math
import random
from importlib.resources import files

import numpy as np
import polars as pl
from support import approximate

from leastwise.design.model_spec import ModelSpec
from leastwise.formula.evaluate import Evaluator
from leastwise.formula.functions import FUNCTIONS
from leastwise.formula.tree import Expr, make_column, make_number
from leastwise.report.panel import render_function_table, serialize_expression
from leastwise.report.sql.dialects import DIALECTS
from leastwise.report.sql.values import ValueRenderer
from leastwise.sources.dataset import ValueRange

SAMPLES = [-1e200, -800.0, -2.0, -1.0, -0.3, 0.0, 1e-7, 0.7, 1.0, 3.0, 41.5, 1e100, 1e200, math.nan]
COLUMNS = {"a": np.repeat(SAMPLES, len(SAMPLES)), "b": np.tile(SAMPLES, len(SAMPLES))}


def draw_expression(rng, depth, name=None):
    if not depth:
        return rng.choice([make_column("a"), make_column("b")])
    name = name or rng.choice([each for each in FUNCTIONS if each != "missing"])
    if name == "missing":
        return Expr(name, make_column("a"), make_column("b"))
    args = [draw_expression(rng, rng.randrange(depth)) for _ in range(FUNCTIONS[name].arity or 3)]
    if len(args) > 1 and rng.random() < 0.4:
        args[rng.randrange(len(args))] = make_number(rng.choice([-1.5, -1, 0, 0.5, 2, 3]))
    return Expr(name, *args)


CHANCE = random.Random(1)
EXPRESSIONS = [draw_expression(CHANCE, depth, name) for name in FUNCTIONS for depth in (1, 1, 2, 2, 3, 3)]
CENTRES = {node.text: (1.5, 4.0) for each in EXPRESSIONS for node in each.walk() if node.args}


def assert_agrees(expr, actual):
    expected = Evaluator(COLUMNS, CENTRES).evaluate(expr).tolist()
    actual = [None if value is None or math.isnan(value) else float(value) for value in actual]
    assert actual == approximate([None if math.isnan(value) else value for value in expected], floor=1e-100), expr.text


def test_sql(database):
    database.fill(pl.DataFrame(COLUMNS, nan_to_null=True))
    spec = ModelSpec("", make_column("a"), (), True, dict.fromkeys(COLUMNS, "number"), transform_state=CENTRES)
    values = ValueRenderer(DIALECTS[database.dialect], spec, dict.fromkeys(COLUMNS, ValueRange(-9, 9)))
    for expr in EXPRESSIONS:
        rows = database.run(
            f'SELECT {values.bindings.render_scalar(values.render_arithmetic(expr))} FROM "new rows" ORDER BY i'
        )
        assert_agrees(expr, [value for (value,) in rows])


def test_javascript(browser):
    script = render_function_table() + files("leastwise.report").joinpath("templates/arithmetic.js").read_text()
    program = f"([tree, rows]) => {{ {script}; return rows.map((row) => value(tree, new Map(Object.entries(row)))) }}"
    page, rows = browser.new_page(), pl.DataFrame(COLUMNS).to_dicts()
    for expr in EXPRESSIONS:
        assert_agrees(expr, page.evaluate(program, [serialize_expression(expr, CENTRES), rows]))


def test_derivatives_match_differences():
    columns, step = {"a": np.array([0.3, 1.7, 2.9]), "b": np.array([2.2, 0.6, 1.3])}, 1e-6
    for expr in EXPRESSIONS:
        above, below = (
            Evaluator(columns | {"a": columns["a"] + each}, CENTRES).evaluate(expr) for each in (step, -step)
        )
        expected = (above - below) / (2 * step)
        actual = np.broadcast_to(Evaluator(columns, CENTRES).compute_derivative(expr, "a"), 3)
        known = np.isfinite(expected)
        assert actual[known].tolist() == approximate(expected[known].tolist(), 1e-5, 1e-7), expr.text
