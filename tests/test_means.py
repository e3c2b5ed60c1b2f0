"""Adjusted means, contrasts, type 3 tests, covariances, and the mean of a log target."""

import itertools
import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.stats import studentized_range
from support import DATA, add_missing_values, approximate, index_by_term, read_answer, run_cli

import leastwise as lw
from leastwise.numerics import tukey

pytestmark = pytest.mark.usefixtures("precision")


@pytest.mark.parametrize("want", read_answer("means"), ids=lambda want: want["formula"])
def test_means_and_contrasts_match_emmeans(want, tmp_path):
    table = pl.read_csv(DATA / want["data"], null_values="NA", n_rows=5000)
    lw.fit(want["formula"], table, **want["options"]).save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    means, pairs = (call(want["column"], want["by"] or None, level=0.9) for call in (model.means, model.contrasts))
    assert means.select(list(want["means"])).to_dict(as_series=False) == approximate(want["means"], 1e-8)
    # R's studentised range has about four digits, and none below 1e-8.
    assert pairs.select(list(want["pairs"])).to_dict(as_series=False) == approximate(want["pairs"], 2e-4, 1e-7)


@pytest.mark.parametrize("right", ["{0}*{1} + x", "x*{0} + {1}*z", "{0} + {0}:{1} + x", "{0}*{1}*x"])
@pytest.mark.parametrize("se", ["classical", "HC3"])
def test_type_3_is_that_of_sum_coding_whatever_the_reference(shop, right, se):
    table = shop.filter((pl.col("city") != "Oslo") | (pl.col("w") > 1))
    oracle = smf.ols("y ~ " + right.format("C(city, Sum)", "C(plan, Sum)"), table.to_pandas()).fit()
    expected = sm.stats.anova_lm(oracle, typ=3, robust=None if se == "classical" else "hc3")["F"].dropna()
    expected = {
        frozenset(term.replace("C(", "").replace(", Sum)", "").split(":")): f for term, f in expected[1:].items()
    }
    actual = lw.fit("y ~ " + right.format("C(city, ref='Paris')", "plan"), table, se=se).anova(3).drop_nulls()
    assert {
        frozenset(term.replace("C(city)", "city").split(":")): f for term, f in actual["term", "f"].rows()
    } == approximate(expected)


def test_a_crossed_term_is_tested_on_average(shop):
    for reference in ("Lima", "Oslo"):
        model = lw.fit(f"y ~ C(city, ref='{reference}')*plan", shop)
        assert model.test("plan").f == approximate(index_by_term(lw.fit("y ~ city*plan", shop).anova(3), "f")["plan"])
        assert model.test("plan:city").df_num == 2


def test_means_that_would_depend_on_a_reference_are_undefined(shop):
    table = shop.with_columns(person=pl.int_range(pl.len()) % 10).with_columns(
        arm=pl.format("a{}", pl.col("person") < 3)
    )
    assert lw.fit("y ~ arm*city + C(person)", table).means("city")["mean"].null_count() == 3


def test_a_mean_that_misses_the_total_is_disowned(shop):
    table = shop.with_columns(y=pl.when(pl.int_range(pl.len()) == 0).then(1e-250).otherwise("y"))
    model = lw.fit("log(y) ~ I(x^8)", table.with_columns(x=pl.when(pl.col("y") < 1).then(80).otherwise("x")))
    assert "Do not rely" in " ".join(model.notes) and "not reliable" in model.predict(shop, mean=True)["note"][0]


def test_what_rests_on_an_empty_cell_is_undefined(shop):
    table = shop.filter((pl.col("city") != "Lima") | (pl.col("plan") != "free"))
    models = [lw.fit(f"y ~ x + C(city, ref='{city}')*plan", table) for city in ("Lima", "Oslo")]
    means = [dict(model.means("city")["level", "mean"].rows()) for model in models]
    assert means[0]["Lima"] is None and means[0]["Oslo"] and means[0] == approximate(means[1])
    assert models[0].contrasts("city")["p"].is_null().to_list() == [True, True, False]
    assert models[0].anova(3).rows() == approximate(models[1].anova(3).rows())
    assert index_by_term(models[0].anova(3), "df") == {
        "x": 1,
        "C(city)": 1,
        "plan": 0,
        "C(city):plan": 1,
        "Residuals": len(table) - 6,
    }


@pytest.mark.parametrize("options", [{"missing": "impute"}, {"weights": "w"}, {"solver": lw.Lasso(0.001)}], ids=str)
def test_means_are_averaged_predictions(shop, options):
    table = add_missing_values(shop, x=7, z=11)
    model = lw.fit("log(y) ~ x*city + log(z) + plan:x^2", lw.source(table, batch_rows=70), **options)
    used = table if "missing" in options else table.drop_nulls()
    grid = pl.DataFrame(
        list(itertools.product(["Lima", "Oslo", "Paris"], ["free", "paid"])), ["city", "plan"], orient="row"
    )
    fitted = model.predict(grid.with_columns(x=used["x"].mean(), z=used["z"].mean()), scale="model")["prediction"]
    expected = fitted.to_numpy().reshape(3, 2).mean(axis=1)
    assert model.means("city")["mean"].to_list() == approximate(expected.tolist())
    assert model.means("city", scale="data")["mean"].to_list() == approximate(np.exp(expected).tolist())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["x"], r"fit C\(x\)"), (["cty"], "Did you mean 'city'"), (["city", "city"], "other categories")],
)
def test_means_of_what_is_no_category(shop, arguments, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.fit("y ~ x + city", shop).means(*arguments)


@pytest.mark.parametrize(("k", "df"), [(3, 1), (4, 12), (60, 5000)])
def test_the_studentised_range_matches_scipy(k, df):
    ranges = np.array([0.3, 2, 4, 7, 30])
    assert tukey.compute_tail_probability(ranges, k, df).tolist() == approximate(
        studentized_range.sf(ranges, k, df).tolist(), 1e-7, 1e-11
    )
    assert studentized_range.sf(tukey.compute_critical_range(0.9, k, df), k, df) == approximate(0.1, 1e-7)


def test_covariances_terms_and_combinations_match_statsmodels(shop):
    model = lw.fit("y ~ city + x + z", shop, se="HC1")
    oracle = smf.ols("y ~ city + x + z", shop.to_pandas()).fit(cov_type="HC1", use_t=True)
    assert model.cov().columns == ["term", *model.coef]
    assert model.cov().drop("term").to_numpy().tolist() == approximate(oracle.cov_params().to_numpy().tolist())
    whole = oracle.f_test("city[T.Oslo] = 0, city[T.Paris] = 0, z = 0")
    assert model.test("city", "z = 0").f == approximate(float(whole.fvalue)) == model.test("city = 0", "z").f
    actual, expected = model.test("3*x + z = 1", level=0.8), oracle.t_test("3*x + z = 1")
    assert [actual.estimate, actual.std_error, actual.lower, actual.upper] == approximate(
        [expected.effect.item(), expected.sd.item(), *expected.conf_int(0.2)[0]]
    )


def test_the_command_line_has_them(shop, tmp_path):
    shop.write_csv(tmp_path / "shop.csv")
    options = ["--cluster=w", "--means=city", "--contrasts=city", "--within=plan", "--anova=3", "--cov", "--test=city"]
    printed = json.loads(
        run_cli("fit", tmp_path / "shop.csv", "y ~ x + city*plan", *options, "--level=0.8", "--json").stdout
    )
    model = lw.fit("y ~ x + city*plan", shop, cluster="w")
    assert printed["means"] == approximate(model.means("city", "plan", level=0.8).to_dicts())
    assert printed["contrasts"] == approximate(model.contrasts("city", "plan", level=0.8).to_dicts())
    assert (printed["anova"], printed["cov"]) == approximate((model.anova(3).to_dicts(), model.cov().to_dicts()))
    assert printed["test"]["df_num"] == 2


@pytest.mark.parametrize(
    ("target", "undo"),
    [
        ("log(y)", np.exp),
        ("log10(y + 5)", lambda v: 10**v - 5),
        ("log1p(y)", np.expm1),
        ("sqrt(y)", np.square),
        ("y", np.array),
    ],
)
def test_the_mean_is_duans_smearing(shop, database, tmp_path, target, undo):
    lw.fit(f"{target} ~ z + city", lw.source(shop, batch_rows=90), weights="w").save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    fitted, residuals = model.influence(shop)["fitted", "residual"].to_numpy().T
    expected = np.average(undo(fitted[:, None] + residuals), axis=1, weights=shop["w"]).tolist()
    assert model.predict(shop, mean=True)["mean"].to_list() == approximate(expected)
    database.fill(shop)
    query = model.to_sql("new rows", database.dialect, mean=True)
    assert [row[-1] for row in database.run(query + " ORDER BY i")] == approximate(expected)


def test_an_updated_model_refuses_the_mean(shop):
    model = lw.fit("log(y) ~ z", shop)
    assert "For totals, predict the mean of y" in " ".join(model.notes)
    with pytest.raises(lw.LeastwiseError, match="Fit it again"):
        model.update(shop).predict(shop, mean=True)
