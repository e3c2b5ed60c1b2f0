"""Passes that keep categories as codes, against statsmodels' dense algebra."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.diagnostic import het_breuschpagan, linear_reset
from statsmodels.stats.stattools import durbin_watson
from support import approximate

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")
FORMULA = "y ~ z + g + h + x + g:x"


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(3), 1500
    x, z, g, h = rng.normal(size=rows), rng.normal(5, 2, rows), *rng.integers(10, [[30], [45]], (2, rows))
    y = x * g / 20 + z + h / 9 + rng.normal(size=rows) * (1 + abs(x))
    columns = {"y": y, "x": x, "z": z, "g": [f"g{i}" for i in g], "h": [f"h{i}" for i in h]}
    return pl.DataFrame(columns | {"w": rng.uniform(0.5, 2, rows), "c": rng.integers(0, 400, rows)})


def order_like_model(model, values):
    return [values[name.replace("[", "[T.")] for name in model.coef]


@pytest.mark.parametrize("kind", ["HC1", "HC3", "cluster", "3 lags", "150 lags"])
def test_robust_errors(table, kind):
    if kind == "cluster":
        leastwise_result, reference_result = (
            {"cluster": "c"},
            {"cov_type": "cluster", "cov_kwds": {"groups": table["c"].to_numpy()}},
        )
    elif kind.endswith("lags"):
        lags = int(kind.split()[0])
        leastwise_result, reference_result = (
            {"se": lw.NeweyWest(lags)},
            {"cov_type": "HAC", "cov_kwds": {"maxlags": lags}},
        )
    else:
        leastwise_result, reference_result = {"se": kind}, {"cov_type": kind}
    model = lw.fit(FORMULA, lw.source(table, batch_rows=97), weights="w", **leastwise_result)
    expected = smf.wls(FORMULA, table.to_pandas(), weights=table["w"].to_numpy()).fit(use_t=True, **reference_result)
    assert model.coefficients()["std_error"].to_list() == approximate(order_like_model(model, expected.bse))
    predicted = expected.get_prediction(table[:50].to_pandas())
    df = table["c"].n_unique() - 1 if kind == "cluster" else expected.df_resid
    upper = predicted.predicted_mean + stats.t.ppf(0.975, df) * predicted.se_mean
    assert model.predict(table[:50], "confidence")["upper"].to_list() == approximate(upper.tolist())


def test_checks_and_influence(table):
    model, want = lw.fit(FORMULA, table), smf.ols(FORMULA, table.to_pandas()).fit()
    check, leverage = model.check(lw.source(table, batch_rows=97)), want.get_influence().hat_matrix_diag
    assert model.influence(table)["leverage"].to_list() == approximate(leverage.tolist())
    assert check.press == approximate(((want.resid / (1 - leverage)) ** 2).sum())
    assert check.breusch_pagan.statistic == approximate(het_breuschpagan(want.resid, want.model.exog)[0])
    assert check.reset.statistic == approximate(float(linear_reset(want, use_f=True).statistic), 1e-7)
    steps = np.diff(np.linalg.qr(want.model.exog).Q, axis=0)
    expected = (2 * (len(table) - 1) - (steps**2).sum()) / want.df_resid
    assert check.durbin_watson.size == approximate(1 - durbin_watson(want.resid) / expected)


def test_a_level_that_is_a_cluster_has_no_error(table):
    errors = lw.fit("y ~ g", table, cluster="g").coefficients()["std_error"]
    assert errors.null_count() == len(errors)


@pytest.mark.parametrize("level", ["a", "z"], ids=["the reference", "another"])
def test_a_level_of_one_row(table, level):
    table = table.with_columns(table["g"].clone().scatter(7, level))
    model = lw.fit("y ~ x + g", table, se="HC3")
    assert "Leverage is 1 at data row 8" in str(model)
    assert model.predict(table, "confidence")["upper"].is_null().arg_true().to_list() == [7]


def test_a_level_of_one_row_among_few_clusters(table):
    table = table.with_columns(table["g"].clone().scatter(7, "z"), few=pl.col("c") % 10)
    errors = lw.fit("y ~ x + g", table, cluster="few").coefficients()
    assert errors.filter(pl.col("std_error").is_null())["term"].to_list() == ["g[z]"]


@pytest.mark.parametrize(("formula", "solver"), [("y ~ 1", None), ("y ~ x", lw.Lasso(99))])
def test_constant_fitted_values_show_no_curve(table, formula, solver):
    assert lw.fit(formula, table, solver=solver).check(table).reset is None


def test_an_empty_cell_gets_no_prediction(table):
    table = table.with_columns(side=pl.when(pl.col("x") > 0).then(pl.lit("up")).otherwise(pl.lit("down")))
    absent = (pl.col("g") == "g17") & (pl.col("side") == "up")
    predicted = lw.fit("y ~ g*side", table.filter(~absent)).predict(table)
    assert predicted["prediction"].is_null().to_list() == table.select(absent).to_series().to_list()
