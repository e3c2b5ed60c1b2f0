"""Exported SQL on infinite values, intervals, whitespace, special characters and wide models."""

import datetime as dt
import math
import sqlite3
from itertools import product

import numpy as np
import polars as pl
import pytest
from support import approximate

import leastwise as lw

# Python's isspace() also accepts four separator controls, which lack Unicode's White_Space property.
WHITESPACE = [chr(code) for code in range(0x3001) if chr(code).isspace() and not 0x1C <= code <= 0x1F]
MISSING_POLICIES = ["drop", "impute", "typical"]


@pytest.fixture(autouse=True)
def set_sqlite_limits(request):
    """Some builds raise the default limit on expression depth."""
    if "database" in request.fixturenames and (database := request.getfixturevalue("database")).dialect == "sqlite":
        database.cursor.connection.setlimit(sqlite3.SQLITE_LIMIT_EXPR_DEPTH, 1_000)


def make_table(row_count, column_count=0):
    generator = np.random.default_rng(3)
    names = ["y", *(f"x{index}" for index in range(column_count))]
    return pl.DataFrame(generator.normal(size=(row_count, len(names))), schema=names)


def predict_values(model, rows):
    return model.predict(rows)["prediction"].to_list()


@pytest.fixture(scope="module")
def dated_table():
    index = pl.int_range(pl.len())
    return make_table(120, 2).with_columns(
        pl.when(index % 7 > 0).then(pl.col("x0")),
        day=pl.when(index % 11 > 0).then(pl.date(2023, 1, 1) + pl.duration(days=index % 12 * 43)),
    )


@pytest.mark.parametrize("missing", MISSING_POLICIES)
@pytest.mark.parametrize(
    "terms", ["day", "spline(day, df=2)", "year(day) + weekday(day)", "pool(day, 3)", 'I(day > "2023-06-01")', "day:x0"]
)
def test_infinite_dates(database, dated_table, terms, missing):
    model = lw.fit(f"y ~ {terms}", dated_table, missing=missing)
    texts = ["9999-12-31", "9999-12-31 23:59:59", "0001-01-01", "infinity", "-infinity", None, "2023-02-13"]
    texts += ["9999-12-30", "0001-01-02"]
    rows = pl.DataFrame(list(product(texts, [0.5, None])), schema=["day", "x0"], orient="row")
    expected = predict_values(model, rows)
    assert expected[12] is not None
    assert missing != "drop" or expected[:10] == [None] * 10
    database.fill(rows, day="TIMESTAMP")
    # psycopg refuses to load an infinite date, so only the prediction is selected.
    query = f"SELECT prediction FROM ({model.to_sql('new rows', database.dialect)}) AS scored ORDER BY i"
    assert [value for (value,) in database.run(query)] == approximate(expected)


@pytest.mark.parametrize("missing", MISSING_POLICIES)
@pytest.mark.parametrize("terms", ["x0:x1", "sin(x0) + clip(x1, -1, 1)", "cut(x0, [0]) + I(x1 > 0)", "exp(-x0) + x1"])
def test_infinite_numbers(database, dated_table, terms, missing):
    model = lw.fit(f"y ~ {terms}", dated_table, missing=missing)
    pairs = list(product([math.inf, -math.inf, None, 0.5], repeat=2))
    rows = pl.DataFrame(pairs, schema=["x0", "x1"], orient="row")
    expected = predict_values(model, rows)
    assert expected[:10] == [None] * 10 and expected[-1] is not None
    assert database(model, rows) == approximate(expected)


def test_infinity_as_text_and_in_a_missing_indicator(database, dated_table):
    model = lw.fit("y ~ missing(x0) + x1", dated_table, missing="typical")
    rows = pl.DataFrame({"x0": ["Infinity", "-inf", None, "1"], "x1": 0.5})
    expected = predict_values(model, rows)
    assert [value is None for value in expected] == [True, True, False, False]
    assert database(model, rows) == approximate(expected)


def test_infinity_as_a_level(database):
    rows = pl.DataFrame({"dose": [1.0, 2.5, math.inf] * 2, "y": [1, 5, 2, 3, 7, 4]})
    assert database(lw.fit("y ~ C(dose)", rows), rows[:3]) == approximate([2, 6, 3])


@pytest.mark.parametrize("markers", [["9999-12-31"], ["inf", "-999", "-1"]])
def test_infinity_as_a_missing_value_marker(database, dated_table, markers):
    model = lw.fit("y ~ day + x0", lw.source(dated_table, missing_values=markers), missing="impute")
    values = product([dt.date.max, dt.date.min, dt.date(2023, 5, 1)], [math.inf, -math.inf, -999.0, 0.5])
    rows = pl.DataFrame(list(values), schema=["day", "x0"], orient="row")
    expected = predict_values(model, rows)
    assert expected[3] is not None
    assert database(model, rows) == approximate(expected)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_infinite_times_and_lagged_values(database, missing):
    rows = make_table(30, 1).with_columns(day=pl.date_range(dt.date(2024, 1, 1), dt.date(2024, 1, 30)))
    model = lw.fit("y ~ lag(x0)", rows, time="day", missing=missing)
    rows[4, "x0"], rows[10, "day"], rows[28, "day"], rows[29, "day"] = (
        math.inf,
        dt.date.min,
        dt.date(9999, 12, 30),
        dt.date.max,
    )
    expected = predict_values(model, rows)
    assert [index for index, value in enumerate(expected) if value is None] == [0, 5, 10, 11, 28, 29]
    assert database(model, rows) == approximate(expected)


def test_packed_dates_out_of_range(database):
    rows = pl.DataFrame({"date": [20230101, 20230102, 20230104, 20230108], "y": [1, 2, 4, 8]})
    new_rows = pl.DataFrame({"date": [20230110.0, 99991231.0, math.inf, 0.0]})
    assert database(lw.fit("y ~ date", rows), new_rows) == approximate([10, None, None, None])


@pytest.mark.parametrize("database", ["postgres", "duckdb"], indirect=True)
def test_intervals(database):
    lengths = [1, 2, 40]
    model = lw.fit("y ~ wait", {"wait": [dt.timedelta(days) for days in lengths], "y": lengths})
    texts = ["2 months 3 days 12:00:00", "-36 hours", "14 months", "-25 months", "3000000 days", "-800000 days"]
    year = 365 if database.dialect == "postgres" else 360
    expected = [63.5, -1.5, year + 60, -2 * year - 30, 3_000_000, -800_000]
    assert database(model, pl.DataFrame({"wait": texts}), wait="INTERVAL") == approximate(expected)
    loaded = [wait for (wait,) in database.run('SELECT wait FROM "new rows" ORDER BY i')]
    assert predict_values(model, {"wait": loaded}) == approximate(expected)


@pytest.mark.parametrize("formula", ["y ~ city", "y ~ lower(city)", "y ~ x0 | city", 'y ~ I(city == "New York")'])
def test_unicode_whitespace(database, formula):
    training = make_table(30, 1).with_columns(city=pl.Series(["Oslo", "New York", "two\nlines"] * 10))
    model = lw.fit(formula, training)
    padded = [f"{space} New York{space}{space}" for space in WHITESPACE]
    cities = [*padded, "New\xa0York", "New\u202fYork", "New\u2003York", "\u200bOslo", "two\r\nlines", "\u3000"]
    rows = pl.DataFrame({"city": cities, "x0": 0.5})
    expected = predict_values(model, rows)
    assert None not in expected[: len(padded) + 2] and expected[-1] is None
    assert database(model, rows) == approximate(expected)


@pytest.mark.parametrize("formula", ["y ~ C({})", "y ~ 1 | {}"])
def test_special_characters_remain_text(database, formula):
    levels = [
        "it's",
        "a\\",
        "\\' OR 1=1 --",
        'a"b',
        "a\nb",
        "a\rb",
        "a\tb",
        "/* a",
        "$$",
        "{0}",
        "a\x1ab",
        "ab",
        "a\0b",
    ]
    name = "a`b\"c'd\\e\nf{0}"
    training = pl.DataFrame({name: levels * 2, "y": [*range(len(levels)), *range(2, len(levels) + 2)]})
    model = lw.fit(formula.format("`" + name.replace("`", "``") + "`"), training)
    if database.dialect == "postgres":
        levels.pop()  # its text cannot contain NUL
        database.cursor.execute("SET standard_conforming_strings = off")
    assert database(model, pl.DataFrame({name: levels}), name=f"{name}!") == approximate(
        list(range(1, len(levels) + 1))
    )


def test_nul_in_a_name_is_refused(shop):
    with pytest.raises(lw.LeastwiseError, match="NUL character"):
        lw.fit("y ~ x", shop).to_sql("a\0b")


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_postgres_does_not_compile_a_large_model(database, shop):
    """The number of functions that the JIT compiles and the plan's cost do not depend on the model's size."""
    database.fill(shop)
    database.cursor.execute("SET jit = on; SET jit_above_cost = 0")
    plans = []
    for terms in ("spline(x, df=5)*city", "spline(x, df=20)*city"):
        query = lw.fit(f"y ~ {terms}", shop).to_sql("new rows")
        ((explained,),) = database.run(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")
        plans.append(explained[0])
    assert plans[0]["Plan"]["Total Cost"] == plans[1]["Plan"]["Total Cost"] < len(shop)
    assert plans[0]["JIT"]["Functions"] == plans[1]["JIT"]["Functions"]


def test_staged_query_adds_one_column_and_keeps_row_order(database, shop):
    model = lw.fit("log(y) ~ spline(x, df=8)*city + z | w", shop)
    database.fill(shop)
    rows = database.run(model.to_sql("new rows", database.dialect))
    assert [column[0] for column in database.cursor.description] == [*shop.columns, "i", "prediction"]
    assert [row[-1] for row in rows] == approximate(predict_values(model, shop))


def test_staged_query_accepts_a_qualified_filter(database, shop):
    model = lw.fit("y ~ spline(x, df=8)*city", shop)
    database.fill(shop[:5])
    (row,) = database.run(model.to_sql("new rows", database.dialect) + ' WHERE "new rows".i = 3')
    assert row[-1] == approximate(predict_values(model, shop[:5])[3])


@pytest.mark.parametrize(
    "terms",
    [
        "poly(x0, 24)",
        ":".join(f"x{index}" for index in range(20)),
        "I(" + "log1p(abs(" * 18 + "x0" + "))" * 18 + ")",
        "I(" + " + ".join(f"abs(x0 - {index / 512})" for index in range(1_100)) + ")",
    ],
    ids=["polynomial", "product", "nested calls", "long sum"],
)
def test_deep_expressions(database, terms):
    rows = make_table(60, 20).with_columns(pl.col("x0").sin())
    model = lw.fit(f"y ~ {terms}", rows, solver=lw.Ridge(1))
    assert database(model, rows[:5]) == approximate(predict_values(model, rows[:5]))


def test_many_input_columns(database):
    rows = make_table(20, 700)
    rows[1, "x650"] = None
    model = lw.fit("y ~ .", rows, solver=lw.Ridge(1), missing="typical")
    rows[2, "x699"] = math.inf
    assert database(model, rows[:4]) == approximate(predict_values(model, rows[:4]))


def test_many_markers_and_letters(database):
    letters = "абвгдежзийклмнопрстуфхцчшщыэюя"
    rows = make_table(60).with_columns(word=pl.Series([f"a{letter}" for letter in letters] * 2))
    source = lw.source(rows, missing_values=[f"unknown {index}" for index in range(40)])
    model = lw.fit("y ~ lower(word)", source, missing="typical")
    new_rows = pl.DataFrame({"word": ["AЯ", "Aб", "unknown 39"]})
    assert database(model, new_rows) == approximate(predict_values(model, new_rows))


def test_many_lags(database):
    index = pl.int_range(pl.len())
    rows = make_table(240, 1).with_columns(period=index // 2, firm=pl.Series(["a", "b"] * 120))
    terms = " + ".join(f"lag(x0, {lag})" for lag in range(1, 71))
    model = lw.fit(f"y ~ {terms} + lead(x0)", rows, time="period", panel="firm")
    rows = rows.filter(index != 20)
    expected = predict_values(model, rows)
    assert sum(value is not None for value in expected) == 49 + 38
    assert database(model, rows) == approximate(expected)


def test_many_empty_cells(database):
    cells = [(f"a{row}", f"b{column}") for row, column in product(range(20), repeat=2)]
    rows = pl.DataFrame(cells, schema=["a", "b"], orient="row")
    training = make_table(400).hstack(pl.concat([rows.filter(pl.int_range(400) % 40 < 20)] * 2))
    training[0, "a"] = "a1"
    model = lw.fit("y ~ a:b", training.vstack(make_table(10).hstack(rows[21::40])))
    expected = predict_values(model, rows)
    assert expected.count(None) > 150
    assert database(model, rows) == approximate(expected)


def test_many_crossed_categories(database):
    generator = np.random.default_rng(1)
    rows = make_table(50).hstack(pl.DataFrame({f"c{index}": generator.choice(["a", "b"], 50) for index in range(9)}))
    model = lw.fit("y ~ " + ":".join(rows.columns[1:9]), rows, solver=lw.Ridge(1))
    assert database(model, rows[:5]) == approximate(predict_values(model, rows[:5]))
    if database.dialect == "sqlite":
        with pytest.raises(lw.LeastwiseError, match=r"crosses 9 categorical columns.* is 8"):
            lw.fit("y ~ " + ":".join(rows.columns[1:]), rows, solver=lw.Ridge(1)).to_sql("t", "sqlite")


def test_too_many_columns_are_refused():
    model = lw.fit("y ~ .", make_table(5, 1_600), solver=lw.Ridge(1))
    with pytest.raises(lw.LeastwiseError, match="reads 1,600 columns, and postgres allows 1,600"):
        model.to_sql("t", "postgres")


def test_too_many_joins_are_refused():
    generator = np.random.default_rng(1)
    effects = pl.DataFrame({f"e{index}": generator.integers(2, size=300) for index in range(64)})
    model = lw.fit("y ~ x0 | " + " + ".join(effects.columns), make_table(300, 1).hstack(effects))
    with pytest.raises(lw.LeastwiseError, match="need 64 joins, and sqlite allows 63"):
        model.to_sql("t", "sqlite")
