"""Stored answers from R, scikit-learn and exact arithmetic."""

import json
import re
from functools import cache

import numpy as np
import polars as pl
import pytest
from support import DATA, REFERENCE, approximate, index_by_term, read_answer

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")

FULL = pytest.mark.parametrize(
    "name", ["boston_two", "boston_all", "ames", "cps", "prestige_weighted", "prestige_no_intercept"]
)


@cache
def fitted(name, **options):
    expected = read_answer(name)
    return (
        lw.fit(expected["formula"], DATA / expected["data"], weights=expected.get("weights"), **options),
        expected,
        DATA / expected["data"],
    )


def assert_refused(words, action):
    with pytest.raises(lw.LeastwiseError) as caught:
        action()
    assert all(re.search(rf"\b{word}\b", str(caught.value)) for word in words), caught.value


@pytest.mark.parametrize("batch_rows", [None, 7])
@pytest.mark.parametrize("directory", sorted((REFERENCE / "cases").iterdir()), ids=lambda directory: directory.name)
def test_known_faults_of_other_tools(directory, batch_rows):
    case, data = json.loads((directory / "case.json").read_text(encoding="utf-8")), directory / "data.csv"
    if "dtypes" in case:
        data = pl.read_csv(data).cast({name: getattr(pl, kind.title()) for name, kind in case["dtypes"].items()})
    options, data = case.get("options", {}), lw.source(data, batch_rows=batch_rows)
    if solver := case.get("solver"):
        options["solver"] = getattr(lw, solver.pop("name"))(**solver)
    if words := case.get("refuse") or ("coef" not in case and case.get("may_refuse")):
        assert_refused(words, lambda: lw.fit(case["formula"], data, **options))
        return
    model = lw.fit(case["formula"], data, **options)
    if "coef" in case:
        assert model.coef == approximate(case["coef"] | dict.fromkeys(case.get("aliased", [])))
    errors = index_by_term(model.coefficients(), "std_error")
    assert {term: errors[term] for term in case.get("se", {})} == approximate(case.get("se", {}))
    for name in {"n", "df_resid", "r2", "r2_centered"} & case.keys():
        assert getattr(model.stats, name) == approximate(case[name])
    assert all(term in " ".join(model.notes) for term in case.get("aliased", []))
    if "loo_r2" in case:
        assert model.validation.r2 == approximate(case["loo_r2"], floor=0.05)
    if "refuse_at_predict" in case:
        assert_refused(case["refuse_at_predict"], lambda: model.predict(directory / "new.csv"))
    if "predictions" in case:
        scored = model.predict(directory / "new.csv", interval="prediction")
        assert scored["prediction"].to_list() == approximate(case["predictions"])
        assert not scored.filter(pl.col("prediction").is_null())["note"].has_nulls()


@FULL
def test_fit_and_intervals(name):
    model, expected, data = fitted(name)
    assert list(model.coef) == expected["terms"]
    for column, key in {
        "estimate": "coef",
        "std_error": "se",
        "t": "t",
        "p": "p",
        "lower": "ci_lower",
        "upper": "ci_upper",
    }.items():
        assert index_by_term(model.coefficients(), column) == approximate(expected[key], 1e-8, 1e-300)
    for key in ("n", "df_model", "df_resid", "sigma", "r2", "adj_r2", "F", "F_p", "loglik", "aic", "bic"):
        assert getattr(model.stats, key.lower()) == approximate(expected[key], 1e-8, 1e-300)
    for interval, prefix in (("confidence", "ci"), ("prediction", "pi")):
        scored = model.predict(data, interval, scale="model")[expected["predict"]["rows"]]
        for column, key in (("prediction", "fit"), ("lower", f"{prefix}_lower"), ("upper", f"{prefix}_upper")):
            assert scored[column].to_list() == approximate(expected["predict"][key])


@FULL
@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_errors(name, kind):
    model, expected, _ = fitted(name, se=kind)
    assert index_by_term(model.coefficients(), "std_error") == approximate(expected["se_hc"][kind], 1e-8)


@FULL
def test_anova_and_vif(name):
    model, expected, _ = fitted(name)
    for kind in (1, 2):
        for key in ("df", "ss", "F", "p"):
            stored = {term: row[key] for term, row in expected[f"anova{kind}"].items()}
            assert index_by_term(model.anova(kind), key.lower()) == approximate(stored, 1e-7, 1e-300)
    if "Intercept" not in model.coef:  # car warns that its own figures are not sensible then
        return
    for column, key in (("vif", "gvif"), ("se_inflation", "gvif_adj")):
        assert index_by_term(model.vif(), column) == approximate(
            {term: row[key] for term, row in expected["vif"].items()}, 1e-8
        )


@FULL
def test_hypothesis(name):
    model, expected, _ = fitted(name)
    expected = expected["hypothesis"]
    texts = [
        " + ".join(f"{k} * {term}" for term, k in row.items()) + f" = {rhs}"
        for row, rhs in zip(expected["L"], expected["rhs"], strict=True)
    ]
    result = model.test(*texts)
    assert (result.f, result.p, result.df_num, result.df_den) == approximate(
        (expected["F"], expected["p"], expected["df1"], expected["df2"]), 1e-8
    )


@FULL
def test_diagnostics(name):
    model, expected, data = fitted(name)
    check, spread, reset = model.check(lw.source(data, batch_rows=97)), expected["breusch_pagan"], expected["reset"]
    assert check.press == approximate(expected["press"])
    assert check.durbin_watson.statistic == approximate(expected["durbin_watson"])
    assert (check.breusch_pagan.statistic, check.breusch_pagan.df, check.breusch_pagan.p) == approximate(
        (spread["stat"], spread["df"], spread["p"]), 1e-7
    )
    assert (check.reset.statistic, check.reset.df, check.reset.p) == approximate(
        (reset["F"], reset["df1"], reset["p"]), 1e-7
    )
    rows = model.influence(data)[expected["influence"]["rows"]]
    names = {
        "leverage": "hat",
        "standardized": "rstandard",
        "studentized": "rstudent",
        "cooks": "cooks",
        "dffits": "dffits",
    }
    for column, key in names.items():
        assert rows[column].to_list() == approximate(expected["influence"][key], 1e-8)


@pytest.mark.parametrize("batch_rows", [None, 333])
def test_clusters(batch_rows):
    expected, data = read_answer("petersen"), lw.source(DATA / "petersen.csv", batch_rows=batch_rows)
    for columns, errors in expected["se_cluster"].items():
        assert index_by_term(
            lw.fit("y ~ x", data, cluster=columns.split("+")).coefficients(), "std_error"
        ) == approximate(errors)


def test_clusters_with_500_fixed_effects():
    expected = read_answer("petersen")["fixed_effects"]
    model = lw.fit(expected["formula"], DATA / "petersen.csv", cluster="firm")
    assert model.coefficients().row(1)[1:3] == approximate((expected["coef"]["x"], expected["se_cluster_firm"]["x"]))


@pytest.mark.parametrize("batch_rows", [None, 1, 2, 5])
def test_newey_west(batch_rows):
    expected = read_answer("newey_west")
    model = lw.fit(
        expected["formula"], lw.source(DATA / expected["data"], batch_rows=batch_rows), se=lw.NeweyWest(expected["lag"])
    )
    assert index_by_term(model.coefficients(), "std_error") == approximate(expected["se_newey_west"])


def test_penalised():
    expected = read_answer("hitters_penalised")
    for key, solver in (("ridge", lw.Ridge), ("lasso", lw.Lasso), ("elastic_net", lw.ElasticNet)):
        for each in expected[key]:
            settings = (each["alpha"], each["l1_ratio"])[: 1 + (key == "elastic_net")]
            assert fitted("hitters_penalised", solver=solver(*settings))[0].coef == approximate(each["coef"], 1e-8)


@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_subsets(method):
    model, expected, _ = fitted("hitters_subsets", solver=lw.Subset(method))
    assert model.path["rss"][1:].to_list() == approximate([each["rss"] for each in expected[method]])


def test_published_boston_split():
    shuffled = pl.read_csv(DATA / "boston.csv", infer_schema_length=None)[np.random.RandomState(1).permutation(506)]
    scores = lw.fit("medv ~ lstat + rm", shuffled[102:]).evaluate(shuffled[:102])
    assert (scores.rmse, scores.r2) == approximate((5.6643, 0.6754), floor=1e-4)
