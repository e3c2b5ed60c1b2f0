import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy.signal import lfilter
from statsmodels.stats.stattools import jarque_bera
from support import add_missing_values, approximate, index_by_term

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")


def draw_errors(structure, rng, rows=600):
    """Return x, errors and clusters for which classical intervals are wrong, unless the structure is plain."""
    x, e, a, b = *rng.normal(size=(2, rows)), np.arange(rows) % 60, rng.integers(0, 50, rows)
    if structure == "unequal":
        e *= abs(x)
    for group in {"one way": [a], "two ways": [a, b]}.get(structure, []):
        x, e = x + rng.normal(size=60)[group], e + rng.normal(size=60)[group]
    if structure == "serial":
        x, e = lfilter([1], [1, -0.5], [x, e])
    return {"x": x, "y": 2 * x + e, "a": a, "b": b}


@pytest.mark.parametrize(
    ("structure", "options"),
    [
        ("plain", {}),
        ("unequal", {"se": "HC3"}),
        ("one way", {"cluster": "a"}),
        ("two ways", {"cluster": ["a", "b"]}),
        ("serial", {"se": lw.NeweyWest(10)}),
    ],
)
def test_intervals_cover_about_95_percent(structure, options):
    tables = [draw_errors(structure, np.random.default_rng(seed)) for seed in range(400)]

    def coverage(**options):
        limits = (lw.fit("y ~ x", table, **options).coefficients().row(1)[-2:] for table in tables)
        return np.mean([lower < 2 < upper for lower, upper in limits])

    assert coverage(**options) == approximate(0.95, floor=0.033)  # three standard errors of 400 trials
    assert structure == "plain" or coverage() < 0.9


def make_table_with_fault(fault, rows, seed=0):
    a, b, e = np.random.default_rng(seed).normal(size=(3, rows))
    if fault == "collinearity":
        b = a + 0.05 * b
    e = {
        "curvature": e + 0.6 * b**2,
        "unequal variance": e * np.exp(0.5 * a),
        "outliers": e + 30 * (np.arange(rows) == 17),
        "autocorrelation": lfilter([1], [1, -0.6], e),
    }.get(fault, e)
    return {"a": a, "b": b, "y": 3 * a + 0.2 * b + e}


@pytest.mark.parametrize("rows", [200, 200_000])
@pytest.mark.parametrize("fault", ["curvature", "unequal variance", "outliers", "collinearity", "autocorrelation"])
def test_check_puts_the_planted_fault_first(fault, rows):
    table = make_table_with_fault(fault, rows)
    first = lw.fit("y ~ a + b", table).check(table)[0]
    assert first.kind == fault
    assert first.rows == ("18",) * (fault == "outliers")
    assert ("b" in first.terms) == (fault in ("curvature", "collinearity"))


@pytest.mark.parametrize(("rows", "seeds"), [(100, 20), (1_000_000, 1)])
def test_check_is_quiet_on_clean_data(rows, seeds):
    for table in (make_table_with_fault(None, rows, seed) for seed in range(seeds)):
        assert not lw.fit("y ~ a + b", table).check(table).findings


def test_check_ignores_what_is_significant_but_tiny():
    table = make_table_with_fault(None, 1_000_000)
    table["y"] += 0.02 * table["a"] ** 2
    check = lw.fit("y ~ a + b", table).check(table)
    assert check.reset.p < 1e-20 and not check.findings


def test_check_refuses_other_rows(shop):
    with pytest.raises(lw.DataError, match="training data"):
        lw.fit("y ~ x", shop[:200]).check(shop[200:])


def test_jarque_bera_and_robust_tests_match_statsmodels(shop):
    formula = "y ~ x + z + city"
    oracle, model = smf.ols(formula, shop.to_pandas()).fit(cov_type="HC3", use_t=True), lw.fit(formula, shop, se="HC3")
    test = model.check(shop).jarque_bera
    assert (test.statistic, test.p) == approximate(jarque_bera(oracle.resid)[:2])
    assert model.stats.f == approximate(float(oracle.fvalue))
    assert model.test("x = 2", "z + 3*x = 0").p == approximate(float(oracle.f_test("x = 2, z + 3*x = 0").pvalue))
    assert index_by_term(model.anova(), "f")["city"] == approximate(
        float(oracle.f_test("city[T.Oslo] = 0, city[T.Paris] = 0").fvalue)
    )
    limits = oracle.get_prediction(shop.to_pandas()).summary_frame()["obs_ci_upper"]
    assert model.predict(shop, "prediction")["upper"].to_list() == approximate(limits.tolist())


def test_anova_with_an_empty_cell_and_a_redundant_column(shop):
    table = shop.filter((pl.col("city") != "Oslo") | (pl.col("plan") != "paid")).with_columns(
        oslo=pl.col("city") == "Oslo"
    )
    ss = index_by_term(lw.fit("y ~ oslo + city*plan + x", table).anova(2), "ss")

    def rss(right):
        return smf.ols(f"y ~ {right}", table.to_pandas()).fit().ssr

    assert ss["oslo"] is None
    assert ss["city"] == approximate(rss("oslo + plan + x") - rss("city + plan + x"))
    assert ss["plan"] == approximate(rss("city + x") - rss("city + plan + x"))
    assert ss["city:plan"] == approximate(rss("city + plan + x") - rss("city*plan + x"))


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        (["xx = 0"], "Did you mean 'x'"),
        (["x*z = 1"], "not linear"),
        (["x = 1", "x = 2"], "contradict"),
        (["1 = 2"], "nothing"),
        (["city[Lima]"], "no term"),
    ],
)
def test_bad_hypotheses(shop, hypotheses, message):
    with pytest.raises(lw.LeastwiseError, match=message):
        lw.fit("y ~ x + z + city", shop).test(*hypotheses)


def test_hypotheses_take_terms_as_printed(shop):
    model = lw.fit("y ~ `floor area`*plan + z^2 + log(z)", shop.rename({"x": "floor area"}))
    for term, p in index_by_term(model.coefficients(), "p").items():
        assert model.test(f"{term} = 0", f"2 * {term}").p == approximate(p)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_effects_equal_averaged_changes_in_predictions(shop, missing):
    table = add_missing_values(shop, x=9)
    model = lw.fit(
        "y ~ x^2 + log(z)*city + x:plan + I(x/z) + city:plan",
        lw.source(table, batch_rows=77),
        weights="w",
        missing=missing,
    )
    used = table.drop_nulls() if missing == "drop" else table

    def change(rows, before, after):
        a, b = (model.predict(rows.with_columns(each))["prediction"] for each in (before, after))
        return np.average(b - a, weights=rows["w"])

    effects = index_by_term(model.effects(), "estimate")
    assert effects["x"] == approximate(change(table.drop_nulls(), pl.col("x") - 1e-4, pl.col("x") + 1e-4) / 2e-4, 1e-7)
    assert effects["z"] == approximate(change(used, pl.col("z") - 1e-5, pl.col("z") + 1e-5) / 2e-5, 1e-7)
    assert effects["city[Oslo]"] == approximate(
        change(used, *(pl.lit(each).alias("city") for each in ("Lima", "Oslo")))
    )
    assert effects["plan[paid]"] == approximate(
        change(used, *(pl.lit(each).alias("plan") for each in ("free", "paid")))
    )


def test_effect_intervals_match_the_centred_model(shop):
    effect = lw.fit("y ~ x + x^2", shop, se="HC1").effects().select("estimate", "lower", "upper").row(0)
    assert effect == approximate(
        lw.fit("y ~ center(x) + center(x)^2", shop, se="HC1").coefficients().select("estimate", "lower", "upper").row(1)
    )


def test_explain(shop):
    text = str(lw.fit("y ~ x + z + z^2 + city", shop).explain())
    assert "Each extra unit of x goes with 2.0" in text and "Compared with city Lima, Oslo goes with" in text
    assert "On average, each extra unit of z" in text and "z^2" not in text
    model = lw.fit("log(y) ~ plan + log(x)", shop)
    assert f"{100 * np.expm1(model.coef['plan[paid]']):.3g}% more y" in str(model.explain())
    assert f"Each 10% more x goes with {100 * (1.1 ** model.coef['log(x)'] - 1):.3g}% more y" in str(model.explain())


def test_shares_and_standardised_coefficients(shop):
    model = lw.fit("y ~ x + z + city", shop)
    assert model.importance()["share"].sum() == approximate(model.stats.r2)
    assert model.importance()["unique"][1] == approximate(model.stats.r2 - lw.fit("y ~ x + city", shop).stats.r2)
    assert model.standardized()["standardized"][0] == approximate(
        lw.fit("scale(y) ~ scale(x) + z + city", shop).coef["scale(x)"]
    )


def test_influence_has_a_row_for_every_input_row(shop):
    table = add_missing_values(shop, x=9)
    assert lw.fit("y ~ x", table).influence(table)["cooks"].is_null().equals(table["x"].is_null())


def test_few_clusters_are_named(shop):
    model = lw.fit("y ~ x", shop, cluster="city")
    assert "only 3 clusters" in str(model) and "clustered by city (3 clusters), 2 degrees of freedom" in str(model)


def test_compare_tests_only_nested_models(shop):
    small, large = lw.fit("y ~ x", shop), lw.fit("y ~ x + city", shop)
    oracle = smf.ols("y ~ x + city", shop.to_pandas()).fit().compare_f_test(smf.ols("y ~ x", shop.to_pandas()).fit())
    assert lw.compare(large, small).tests.select("f", "p", "df_num").row(0) == approximate(oracle)
    for other, reason in [
        (lw.fit("y ~ z + city", shop), "neither"),
        (lw.fit("log(y) ~ x + city", shop), "targets"),
        (lw.fit("y ~ x + city", shop.with_columns(pl.col("x").reverse())), "different rows"),
        (lw.fit("y ~ x + city", shop, weights="w"), "different rows or weights"),
        (lw.fit("y ~ x + city", shop, se="HC3"), "not classical"),
        (lw.fit("y ~ x + city", shop, solver=lw.Ridge(1)), "least squares"),
    ]:
        assert reason in str(lw.compare(small, other)) and lw.compare(small, other).tests["f"][0] is None


def test_check_finds_a_typing_error_that_the_fit_passes_through():
    table = make_table_with_fault(None, 200)
    table["a"][4] = 9_999_999
    first = lw.fit("y ~ a + b", table).check(table)[0]
    assert (first.rows, first.terms) == (("5",), ("a",))


@pytest.mark.parametrize(("rows", "each"), [(3000, 5), (60, 2)])
def test_check_is_quiet_on_many_small_groups(rows, each):
    table = {"y": np.random.default_rng(0).normal(size=rows), "g": np.arange(rows) // each}
    assert not lw.fit("y ~ C(g)", table).check(table).findings


@pytest.mark.parametrize("reference", ["Lima", "Oslo"])
def test_an_effect_that_rests_on_an_empty_cell_is_undefined(shop, reference):
    table = shop.filter((pl.col("city") != "Lima") | (pl.col("plan") != "free"))
    effects = index_by_term(lw.fit(f"y ~ x + C(city, ref='{reference}')*plan", table).effects(), "estimate")
    assert effects["plan[paid]"] is None and effects["x"] == approximate(2, 0.1)


@pytest.mark.parametrize("options", [{"se": "HC2"}, {"se": lw.NeweyWest(2)}, {"cluster": "site"}])
def test_only_a_lone_rows_term_loses_its_error(shop, options):
    table = shop.with_columns(site=pl.int_range(pl.len()) % 40, lone=pl.int_range(pl.len()) == 7)
    model = lw.fit("y ~ x + lone", table, **options)
    assert model.coefficients()["std_error"].is_null().to_list() == [False, False, True]
    assert "errors of lone are undefined" in " ".join(model.notes)
