"""Exported SQL on real databases."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from support import add_missing_values, approximate

import leastwise as lw

ODD = 'it\'s "odd" %s'


@pytest.fixture(scope="module")
def table(shop):
    row = pl.int_range(pl.len())
    return shop.with_columns(
        pl.col("city").replace({"Lima": "O'Hare <b>& \\", "Paris": "Évry"}),
        (pl.col("z") * 2).alias(ODD),
        big=row * 5_000_000,
        year=1990.25 + row % 30,
        flag=row % 3 == 0,
        day=pl.date(2024, 1, 1) + pl.duration(days=row % 90),
        at=pl.datetime(2024, 1, 1) + pl.duration(milliseconds=row**2 * 1237),
        total=pl.col("x") + pl.col("z"),
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"log(y) ~ x*city + `{ODD}`^2 + flag + day + at", {}),
        ("sqrt(y) ~ big^2 + I(big * big * big) + I(w / (w + 1)) + I(1 / (x - 1)) + C(flag)", {}),
        (
            "log10(y + 1) ~ log(x) + log2(z) + log1p(z) + sqrt(x) + exp(z) + abs(x - 50)"
            " + x^-1.5 + I(2^z) + scale(z):center(x)",
            {},
        ),
        ("y ~ poly(year, 4) + C(w):lower(city) + C(day)", {"solver": lw.Ridge(1e-6)}),
        ("y ~ poly(year, 4)", {}),
        ("log1p(y) ~ x + x^2 + log(z)*city", {"missing": "impute"}),
        ("y ~ 0 + x + z + total + city*plan", {}),
        ("y ~ x + z + w + city", {"solver": lw.Lasso(1)}),
        ("y ~ x + z + w + city", {"solver": lw.Subset()}),
        ("log(y) ~ spline(x, df=5)*plan + spline(log(z), knots=[0, 0.5]):w + offset(z / 9)", {}),
        ("y ~ spline(x, df=3)*spline(z, df=2) + spline(day)*city", {"missing": "impute"}),
        ('y ~ cut(x, [45, 50]):plan + I(city != "Oslo") + I(z > 1) + I(day >= "2024-02-10") + sin(z)', {}),
        ('y ~ clip(x, 40, 60) + pool(w, 2)*pool(lower(city), 1) + I(month(day) == "Feb")', {}),
        (
            "y ~ spline(x)*city + missing(x) + z*pool(w, 2) + city:plan",
            {"missing": "typical", "solver": lw.Shrinkage()},
        ),
    ],
    ids=lambda each: str(each)[:20],
)
def test_sql_agrees_with_predict(database, table, formula, options):
    training = add_missing_values(table, x=9, city=11).filter(
        pl.col("city").ne_missing("Oslo") | (pl.col("plan") == "free")
    )
    model = lw.fit(formula, training, **options)
    changes = [{"x": x} for x in (-3.0, 0.0, 1.0, np.inf, np.nan)] + [{"z": 1e4}, {"w": 9}, {"total": 3.0}]
    changes += [{"city": city} for city in ("Quito", "", " Oslo ", "ÉVRY", "E\u0301vry")]
    awkward = pl.DataFrame([table.row(0, named=True) | change for change in changes], schema=table.schema)
    new = pl.concat([add_missing_values(table[:60], x=5, z=7, city=11, w=13, day=17, flag=19), awkward])
    expected = model.predict(new)["prediction"]
    assert expected.count() > 20
    assert database(model, new) == approximate(expected.to_list(), 1e-10)


def test_more_terms_than_a_database_would_nest(database, shop):
    model = lw.fit("y ~ " + " + ".join(f"abs(x - {k / 16})" for k in range(1050)), shop[:30], solver=lw.Ridge(1))
    assert database(model, shop[:5]) == approximate(model.predict(shop[:5])["prediction"].to_list(), 1e-10)


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        ("y ~ v", pl.Series([dt.time(6, 30), dt.time(12, 0, 5), dt.time(23, 59, 59, 250_000)])),
        ("y ~ C(v)", pl.Series([dt.time(6, 30), dt.time(12, 0, 5), dt.time(23, 59, 59, 250_000)])),
        ("y ~ C(v)", pl.Series([0.1, 0.7, 2007], dtype=pl.Float32)),
        ("y ~ C(v)", pl.Series([0.1, 1 / 3, 1e-7])),
        ("y ~ C(v)", pl.Series([dt.datetime(2024, 5, 6, 7, 8, 9, 1000 * ms) for ms in (1, 123, 999)])),
    ],
    ids=["times", "levels of times", "single precision", "fractions", "milliseconds"],
)
def test_types_of_column(database, formula, values):
    rows = pl.DataFrame({"v": pl.concat([values] * 2), "y": [1, 5, 2, 3, 8, 2]})
    model = lw.fit(formula, rows)
    expected = model.predict(rows)["prediction"]
    assert not expected.has_nulls()
    assert database(model, rows) == approximate(expected.to_list(), 1e-10)


def test_a_collation_does_not_merge_levels(database):
    model = lw.fit("y ~ C(v)", {"v": ["a", "A", "b"] * 2, "y": [1, 5, 2, 3, 7, 2]})
    caseless = "TEXT" if database.dialect == "postgres" else "TEXT COLLATE NOCASE"
    assert database(model, pl.DataFrame({"v": ["a", "A", "b", "B"]}), v=caseless) == approximate([2, 6, 2, None])


def test_a_table_that_already_has_the_column(database, shop):
    model, scored = lw.fit("y ~ x", shop), shop[:3].with_columns(prediction=0.0)
    expected = model.predict(scored)["prediction"].to_list()
    assert database(model, scored, name="again") == approximate(expected)
    with pytest.raises(Exception, match=r"(?i)ambiguous"):
        database.run(model.to_sql("new rows", database.dialect))
    with pytest.raises(lw.LeastwiseError, match="another --name"):
        model.to_sql("t", name="X")


@pytest.mark.parametrize("formula", ["y ~ x*z", "y ~ poly(x, 3)", "log(y) ~ x + I(z / x)", "sqrt(y) ~ x + exp(z):city"])
def test_no_row_aborts_the_query(database, shop, formula):
    model = lw.fit(formula, shop)
    extremes = [1e308, -1e308, 1e200, 1e-200, 5e-324, 700.0, 3.0]
    rows = pl.DataFrame([{"x": x, "z": z, "city": "Oslo"} for x in extremes for z in extremes])
    actual, expected = database(model, rows), model.predict(rows)["prediction"]
    assert actual[-1] == approximate(expected[-1])
    assert all(
        leastwise_result is None or leastwise_result == approximate(reference_result)
        for leastwise_result, reference_result in zip(actual, expected, strict=True)
    )
