import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import approximate

import leastwise as lw


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("x*plan", "Intercept x plan[paid] x:plan[paid]"),
        ("x:z + z", "Intercept z x:z"),
        ("plan + x:plan", "Intercept plan[paid] plan[free]:x plan[paid]:x"),
        ("0 + plan + city", "plan[free] plan[paid] city[Oslo] city[Paris]"),
        ("x - 1", "x"),
        ("-1 + x", "x"),
        ("1", "Intercept"),
        ("x**2 + I(x^2) + (x)^2 + z^-0.5", "Intercept x^2 z^(-0.5)"),
        ("(x + z + w)^2 - x:w", "Intercept x z w x:z z:w"),
        ("poly(x, z, degree=3)", "Intercept x z x^2 z^2 x^3 z^3 x:z x^2:z x:z^2"),
        (". - city - plan", "Intercept x z w"),
        ("I(x/z) + log(x + 1)^2", "Intercept|I(x/z)|log(x + 1)^2"),
        ('C(city, ref="Oslo")', "Intercept C(city)[Lima] C(city)[Paris]"),
        ("C(w, ref=3)", "Intercept C(w)[1] C(w)[2] C(w)[4]"),
        ("lower(city)", "Intercept lower(city)[oslo] lower(city)[paris]"),
        ("X + x + `z`", "Intercept X z"),
    ],
)
def test_term_names_and_order(shop, right, terms):
    assert list(lw.fit(f"y ~ {right}", shop).coef) == terms.split("|" if "|" in terms else " ")


@pytest.mark.parametrize(
    "right",
    [
        "city*plan*x",
        "city:plan",
        "0 + city:plan + z",
        "x:city + x:plan",
        "x:z + x:city",
        "city + city:plan",
        "0 + x + x:city",
        "x:z:city:plan",
        "(x + city + plan)**2",
        "w + C(w):z",
        "center(x):plan + scale(z) + abs(x - 50) + sqrt(z) + exp(z) + log1p(z) + log2(x) + I(x / z - 2 ** z)",
    ],
)
def test_fitted_values_match_statsmodels(shop, right):
    functions = {name: getattr(np, name) for name in ("sqrt", "exp", "log1p", "log2")}
    oracle = smf.wls(f"y ~ {right}", shop.to_pandas(), weights=shop["w"], eval_env=functions)
    basis, sizes, _ = np.linalg.svd(oracle.wexog, full_matrices=False)
    basis = basis[:, sizes > 1e-11 * sizes[0]]
    model = lw.fit(f"y ~ {right}", lw.source(shop, batch_rows=90), weights="w")
    assert model.predict(shop)["prediction"].to_numpy() == approximate(
        basis @ (oracle.wendog @ basis) / np.sqrt(oracle.weights), 1e-8
    )
    assert model.stats.df_resid == len(shop) - basis.shape[1]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + + z", r"character 9:\n  y ~ x \+ \+ z\n {10}\^"),
        ("y ~ log(x", "ends too soon"),
        ("y x", "target ~ predictors"),
        ("y ~ floor area", "backticks"),
        ("y ~ citty", "Did you mean 'city'"),
        ("y ~ . - citty", "Did you mean 'city'"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ __import__('os')", "no function"),
        ("y ~ x/z", r"I\(x/z\)"),
        ("y ~ 2*x", r"I\(2 \* x\)"),
        ("y ~ x*x", r"x\^2"),
        ("y ~ y + x", "both sides"),
        ("y ~ x - z", r"I\(a - b\)"),
        ("y ~ x > 2", "Put a comparison in I"),
        ("y ~ ln(x)", "Did you mean 'log'"),
        ("y ~ 0", "no terms"),
        ("y ~ log(x, 2)", "one argument"),
        ("y ~ log(city)", "'city' has .* at data row 1"),
        ("city ~ x", "'city' has .* at data row 1"),
        ("y ~ C(city, ref='Olso')", "Did you mean 'Oslo'"),
        ("y ~ I(1/(w - 1))", r"1/\(w - 1\) is undefined at data row \d+, where column 'w' has 1"),
        ("y ~ exp(log(w - 1))", r"^log\(w - 1\) is undefined"),
        ("y ~ " + "(" * 100 + "x" + ")" * 100, "40 levels"),
        ("y ~ I(" + "*".join(["x"] * 3000) + ")", "40 levels"),
        ("y ~ " + "+".join(["x"] * 60_000), "limit is 100,000"),
        ("y ~ poly(x, z, w, degree=1e9)", "5,000"),
        ("y ~ (" + "+".join(f"x^{k}" for k in range(1, 40)) + ")^30", "5,000"),
    ],
    ids=lambda each: each[:30],
)
def test_refusals(shop, formula, message):
    with pytest.raises(lw.LeastwiseError, match=message):
        lw.fit(formula, shop)


@pytest.mark.parametrize("batch_rows", [None, 1000])
def test_an_identifier_as_a_category_is_refused_by_name(batch_rows):
    table = pl.DataFrame({"y": np.arange(9000.0)}).with_columns(customer="c" + pl.col("y").cast(pl.String))
    with pytest.raises(lw.DataError, match=r"limit is 5,000. Column 'customer'"):
        lw.fit("y ~ customer", lw.source(table, batch_rows=batch_rows))


def test_the_width_limit_counts_folds():
    with pytest.raises(lw.DataError, match="limit is 1,581 with 10 folds"):
        lw.fit("y ~ .", pl.DataFrame(np.zeros((3, 1700))).with_columns(y=1), cv=10)


def test_reference_levels():
    y = [1.0, 2, 4, 3, 6, 5]
    assert list(lw.fit("y ~ C(n)", {"y": y, "n": [10, 9, -1] * 2}).coef)[1:] == ["C(n)[9]", "C(n)[10]"]
    order = ["unused", "low", "mid", "high"]
    for table in (
        pl.DataFrame({"y": y, "g": pl.Series(order[1:] * 2, dtype=pl.Enum(order))}),
        pd.DataFrame({"y": y, "g": pd.Categorical(order[1:] * 2, order)}),
    ):
        assert list(lw.fit("y ~ g", table).coef)[1:] == ["g[mid]", "g[high]"]
    left_out = {"y": y, "g": list("abbccc"), "w": [0, 1, 1, 1, 1, 1]}
    assert list(lw.fit("y ~ g", left_out, weights="w").coef)[1:] == ["g[c]"]


def test_scale_uses_the_sample_deviation_of_the_rows_used(shop):
    model = lw.fit("y ~ scale(center(x))", lw.source(shop, batch_rows=70))
    assert list(model.coef.values()) == approximate(
        [shop["y"].mean(), lw.fit("y ~ x", shop).coef["x"] * shop["x"].std()]
    )
