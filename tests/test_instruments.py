"""Two-stage least squares, against the textbook's matrices and statsmodels' auxiliary regressions."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from support import approximate, assert_same_fit

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")
FORMULA = "y ~ x | d + e ~ z1 + z2 + z3"


@pytest.fixture(scope="module")
def market():
    rng, rows = np.random.default_rng(5), 500
    x, z1, z2, z3, shock, u, v = rng.normal(size=(7, rows))
    d, e = 100 + z1 + z2 / 2 + x + shock + u, z3 - z1 / 2 + v - shock
    y = 3 + x + 2 * d - e + shock * (1 + abs(z1))
    columns = {"y": y, "x": x, "d": d, "e": e, "z1": z1, "z2": z2, "z3": z3, "noise": rng.normal(size=rows)}
    return pl.DataFrame(
        columns | {"w": rng.uniform(0.5, 2, rows), "g": np.arange(rows) % 40, "f": np.arange(rows) // 25}
    )


@pytest.mark.parametrize("kind", ["HC0", "HC1", "cluster"])
def test_robust_estimates_and_tests(market, kind):
    model = lw.fit(
        FORMULA,
        lw.source(market, batch_rows=99),
        weights="w",
        **({"cluster": "g"} if kind == "cluster" else {"se": kind}),
    )
    root, groups = np.sqrt(market["w"].to_numpy())[:, None], market["g"].to_numpy()
    X, Z = (sm.add_constant(market[names].to_numpy()) * root for names in (["x", "d", "e"], ["x", "z1", "z2", "z3"]))
    y, fitted = market["y"].to_numpy() * root[:, 0], Z @ np.linalg.lstsq(Z, X)[0]
    slopes = np.linalg.lstsq(fitted, y)[0]
    residuals = y - X @ slopes

    def ols(target, columns):
        return sm.OLS(target, columns).fit(cov_type=kind, cov_kwds={"groups": groups} if kind == "cluster" else None)

    def f_of_last(fit, count):
        return float(fit.f_test(np.eye(len(fit.params))[-count:]).fvalue)

    assert list(model.coef.values()) == approximate(slopes.tolist())
    assert model.coefficients()["std_error"].to_list() == approximate(
        ols(fitted @ slopes + residuals, fitted).bse.tolist()
    )
    first = [f_of_last(ols(X[:, column], Z), 3) for column in (2, 3)]
    hausman = f_of_last(ols(y, np.hstack([X, (X - fitted)[:, 2:]])), 2)
    assert model.instruments["statistic"].to_list()[:3] == approximate([*first, hausman], 1e-8)
    if kind == "HC0":  # Hansen's J, at the two-step GMM estimate
        weighting = np.linalg.inv((Z.T * residuals**2) @ Z)
        efficient = np.linalg.solve(X.T @ Z @ weighting @ Z.T @ X, X.T @ Z @ weighting @ Z.T @ y)
        moments = Z.T @ (y - X @ efficient)
        assert model.instruments["statistic"][3] == approximate(moments @ weighting @ moments, 1e-6)
        assert "Hansen's J" in str(model)


@pytest.mark.parametrize("options", [{}, {"se": "HC1"}, {"cluster": "g"}, {"se": lw.NeweyWest(3)}], ids=str)
def test_effects_equal_dummies(market, options):
    absorbed = lw.fit("y ~ x | f | d + e ~ z1 + z2 + z3", market, **options)
    plain = lw.fit("y ~ C(f) + x | d + e ~ z1 + z2 + z3", market, **options)
    assert absorbed.coefficients().rows() == approximate(
        plain.coefficients().filter(pl.col("term").is_in(["x", "d", "e"])).rows(), 1e-8
    )
    assert absorbed.instruments.drop("p").rows() == approximate(plain.instruments.drop("p").rows(), 1e-8)
    assert absorbed.instruments["p"][:3].to_list() == approximate(plain.instruments["p"][:3].to_list(), 1e-8)
    assert absorbed.predict(market)["prediction"].to_list() == approximate(
        plain.predict(market)["prediction"].to_list()
    )


def test_sargan_keeps_its_size_where_effects_have_two_rows_each():
    def p(seed):
        first, second, shock, noise = np.random.default_rng(seed).normal(size=(4, 400))
        rows = {"y": shock, "d": first + second + shock + noise, "a": first, "b": second, "f": np.arange(400) // 2}
        return lw.fit("y ~ 1 | f | d ~ a + b", rows).instruments["p"][-1]

    # By n R² alone, about 51 would be below 0.35.
    assert 22 <= sum(p(seed) < 0.35 for seed in range(100)) <= 44


def test_prediction_needs_no_instruments(market, database, tmp_path):
    model, rows = lw.fit(FORMULA, market, se="HC3", cv=3), market["x", "d", "e"]
    matrix, scored = sm.add_constant(rows.to_numpy()), model.predict(rows, "confidence")
    assert (
        scored["prediction"].to_list()
        == approximate((matrix @ list(model.coef.values())).tolist())
        == database(model, rows)
    )
    errors = np.sqrt(((matrix @ model.cov().drop("term").to_numpy()) * matrix).sum(axis=1))
    assert np.ptp((scored["upper"] - scored["prediction"]).to_numpy() / errors) < 1e-7
    assert model.validation.n == 500 and model.evaluate(market.drop("z1")).rmse == approximate(model.stats.rmse)
    model.report(market, tmp_path / "report.html")
    assert "Wu-Hausman" in (tmp_path / "report.html").read_text() and "only if nothing else" in str(model.explain())


def test_classical_models_update(market):
    whole, updated = lw.fit(FORMULA, market), lw.fit(FORMULA, market[:200]).update(market[200:])
    assert_same_fit(updated, whole)
    assert updated.instruments.rows() == approximate(whole.instruments.rows())


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        ("y ~ x + e | d ~ noise", "weak instruments"),
        ("y ~ x | d + e ~ z1 + noise", "weak instruments"),
        ("y ~ x | d ~ z1 + z2 + I(e + d)", "conflicting instruments"),
        (FORMULA, None),
    ],
)
def test_findings_on_instruments(market, formula, kind):
    table = market.with_columns(e=pl.col("e") - 2 * pl.col("z1")) if "noise" in formula else market
    model = lw.fit(formula, table, se="HC1")
    assert [each.kind for each in model.check(table) if "instruments" in each.kind] == ([kind] if kind else [])
    assert ("instruments are weak" in " ".join(model.notes)) == (kind == "weak instruments")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x | d + e ~ z1", "too few instruments: 2 endogenous columns"),
        ("y ~ x | d ~ x", "too few instruments"),
        ("y ~ x | d ~ I(2 * x)", "too few instruments"),
        ("y ~ x | f | d ~ I(f^2)", "too few instruments"),
        ("y ~ x + d | d ~ z1", "d is endogenous"),
        ("y ~ x | g | I(g + x) ~ z1", "determine what is to be instrumented"),
        ("y ~ x | d ~ .", "a dot cannot"),
    ],
)
def test_what_is_not_identified_is_refused(market, formula, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.fit(formula, market)


def test_tests_that_the_rows_cannot_bear_are_undefined():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(rng.normal(size=(120, 6)), list("ydabce")).with_columns(k=pl.int_range(pl.len()) % 3)
    model = lw.fit("y ~ 1 | d ~ a + b + c + e", rows, cluster="k")
    assert model.instruments.filter(pl.col("test") != "Wu-Hausman")["p"].count() == 0
    assert "instruments are weak" in str(model.notes) and "too few clusters" in str(model.notes)
    exact = lw.fit("y ~ 1 | k | d ~ a + b", rows.with_columns(y=2 * pl.col("d") + pl.col("k")))
    assert exact.instruments.filter(test="Wu-Hausman")["p"][0] is None
    assert "d^2 is made from an endogenous column" in str(lw.fit("y ~ d^2 | d ~ a", rows).notes)
