"""Absorbed effects, against dummies in exact fractions or statsmodels, and against stored answers from fixest."""

import json
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import DATA, Exact, add_missing_values, approximate, assert_same_fit, index_by_term, read_answer, run_cli

import leastwise as lw
from leastwise.fixed_effects import solver
from leastwise.numerics.lookup import KeyIndex

ROW = pl.int_range(pl.len())


@pytest.mark.parametrize("want", read_answer("panel"), ids=lambda want: want["name"])
def test_stored_answers_of_fixest_and_ivreg(want, precision, tmp_path):
    data = lw.source(DATA / want["data"], batch_rows=150)
    fitted = lw.fit(want["formula"], data, **want.get("options", {}))
    fitted.save(tmp_path / "model.json")
    for model in (fitted, lw.load(tmp_path / "model.json")):
        assert model.coef == approximate(want["coef"], 1e-7)
        assert index_by_term(model.coefficients(), "std_error") == approximate(want["se"], 1e-7)
        assert {name: getattr(model.stats, name) for name in want["stats"]} == approximate(want["stats"], 1e-7)
        if "fitted" in want:
            assert model.predict(data)["prediction"][want["fitted"]["rows"]].to_list() == approximate(
                want["fitted"]["values"], 1e-7
            )
        if "instruments" in want:
            assert model.instruments["test", "statistic"].to_dict(as_series=False) == approximate(
                want["instruments"], 1e-7
            )


def drop_singletons(table, effects):
    while len(kept := table.filter(*(pl.len().over(each) > 1 for each in effects))) < len(table):
        table = kept
    return table


def build_dummies(table, effects):
    """Return an independent set of the effects' dummies."""
    columns = []
    for each in np.hstack([table[name].to_dummies().to_numpy() for name in effects]).T:
        if np.linalg.matrix_rank(np.array([*columns, each], float)) > len(columns):
            columns.append(each)
    return np.array(columns, float).T


def make_panel(seed, rows, islands, share):
    """Unbalanced, in several connected sets. The effects explain all but `share` of x."""
    rng = np.random.default_rng(seed)
    island = rng.integers(0, islands, rows)
    a, b, c = (island * 100 + rng.zipf(1.4, rows) % size for size in (7, 4, 3))
    x = np.sin(a) + np.cos(b) + share * rng.normal(size=rows)
    z, weights = rng.normal(1e4, 1, rows), rng.uniform(0.2, 5, rows)
    y = x / share + z + np.sqrt(a) + rng.normal(size=rows)
    return pl.DataFrame({"y": y, "x": x, "z": z, "a": a, "b": b, "c": c % 100, "w": weights, "g": np.arange(rows) % 7})


@pytest.mark.parametrize("share", [1, 1e-3, 1e-6])
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, 10**6), st.integers(30, 60), st.integers(1, 3), st.sampled_from(["a", "ab", "abc"]), st.booleans()
)
def test_absorbed_fits_equal_the_dummy_fit(precision, share, seed, rows, islands, effects, is_weighted):
    table = make_panel(seed, rows, islands, share)
    used = drop_singletons(table, list(effects))
    assume(len(used) > 12)
    matrix = np.hstack([used["x", "z"].to_numpy(), build_dummies(used, list(effects))])
    assume(len(used) > matrix.shape[1] + 2)
    exact = Exact(matrix.tolist(), used["y"], used["w"].to_list() if is_weighted else None)
    n, k = matrix.shape
    formula, source = f"y ~ x + z | {' + '.join(effects)}", lw.source(table, batch_rows=17)
    for options, errors in [
        ({}, exact.se),
        ({"se": "HC1"}, np.multiply(exact.sandwich(exact.w * exact.residuals), (n / (n - k)) ** 0.5)),
    ]:
        model = lw.fit(formula, source, weights="w" if is_weighted else None, **options)
        assert (model.stats.n, model.stats.df_resid) == (n, n - k)
        assert list(model.coef.values()) == approximate(exact.coef[:2], 1e-9)
        assert model.coefficients()["std_error"].to_list() == approximate(list(errors[:2]), 1e-9)
    fitted = [float(Fraction(y) - e) for y, e in zip(used["y"], exact.residuals, strict=True)]
    assert model.predict(used)["prediction"].to_list() == approximate(fitted, 1e-9, 1e-8 / share)


@pytest.fixture(scope="module")
def firms():
    table = make_panel(3, 600, 2, 1.0)
    city = pl.Series(np.random.default_rng(0).choice(["Lima", "Oslo", "Paris"], len(table)))
    return drop_singletons(table, "ab").with_columns(city=city[: len(table)], y=pl.col("y") - 9900)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_categories_gaps_and_analyses_equal_those_of_dummies(firms, precision, missing):
    table, terms = add_missing_values(firms, z=9), "x*city + log(z)"
    absorbed = lw.fit(f"y ~ {terms} | a + b", table, missing=missing, cluster="g", weights="w")
    plain = lw.fit(f"y ~ {terms} + C(a) + C(b)", table, missing=missing, cluster="g", weights="w")
    for call in (lambda m: m.coefficients(), lambda m: m.anova(3).drop_nulls(), lambda m: m.effects()):
        actual, expected = call(absorbed), call(plain)
        assert actual.rows() == approximate(
            expected.filter(pl.col("term").is_in(actual["term"].to_list())).rows(), 1e-7
        )
    assert absorbed.contrasts("city").rows() == approximate(plain.contrasts("city").rows(), 1e-7)
    assert (absorbed.stats.adj_r2, absorbed.stats.bic) == approximate((plain.stats.adj_r2, plain.stats.bic))
    assert absorbed.importance()["share"].sum() == approximate(absorbed.stats.r2_within)


def test_a_nested_effect_leaves_k_whatever_its_name(firms):
    table = firms.with_columns(region=pl.col("a") % 5)
    model, used = lw.fit("y ~ x | a + c", lw.source(table, batch_rows=99), cluster="region"), len(table)
    matrix = np.hstack([table.select("x").to_numpy(), build_dummies(table, "ac")])
    options = {"groups": table["region"].to_numpy(), "use_correction": False}
    bare = sm.OLS(table["y"].to_numpy(), matrix).fit(cov_type="cluster", cov_kwds=options).bse[0]
    assert model.coefficients()["std_error"][0] == approximate(bare * (5 / 4 * (used - 1) / (used - 4)) ** 0.5)


def test_what_the_effects_absorb_is_left_out(firms, precision):
    table = firms.with_columns(
        size=pl.col("a").sin() * 1e3, age=pl.col("a") + pl.col("b") / 3, twin=pl.col("x") + pl.col("a")
    )
    model = lw.fit("y ~ size + age + x + twin | a + b", table)
    assert model.coef == approximate({"size": None, "age": None, "twin": None} | lw.fit("y ~ x | a + b", table).coef)
    assert "Left out size and age as redundant: absorbed by the effects." in model.notes
    assert model.predict(table)["prediction"].null_count() == 0


def test_singletons_go_one_after_another():
    steps = np.arange(40)
    chain = pl.DataFrame({"a": 100 + steps // 2, "b": 100 + (steps + 1) // 2})
    table = pl.concat([chain, pl.DataFrame({"a": steps % 3, "b": steps % 4})])
    table = table.with_columns(x=(ROW**2).sin(), y=(ROW**3).cos())
    model = lw.fit("y ~ x | a + b", lw.source(table, batch_rows=9))
    assert_same_fit(model, lw.fit("y ~ x | a + b", table[40:]))
    assert "Left out 40 of 80 rows" in model.notes[0] and "singletons" in model.notes[0]
    with pytest.raises(lw.DataError, match="No row is usable.*singletons"):
        lw.fit("y ~ a | x", table)


def test_estimates_add_up_and_only_connected_levels_predict(firms):
    model = lw.fit("y ~ x | a + b", firms)
    effects = {(effect, level): value for effect, level, value in model.fixed_effects().rows()}
    expected = [
        model.coef["x"] * x + effects["a", str(a)] + effects["b", str(b)] for x, a, b in firms["x", "a", "b"].rows()
    ]
    assert model.predict(firms)["prediction"].to_list() == approximate(expected)
    assert effects["b", "0"] == effects["b", "100"] == 0 and "2 connected sets" in " ".join(model.notes)
    scored = model.predict({"x": [1.0] * 4, "a": [1, 1, 999, None], "b": [1, 101, 1, 1]})
    assert scored["prediction"].is_null().to_list() == [False, True, True, True]
    assert all(word in note for word, note in zip(["connect", "new", "missing"], scored["note"][1:], strict=True))


SPELLINGS = {
    "text": pl.format("firm {}", "a"),
    "accents": pl.format("Zoë {} ", "a"),
    "digits": pl.col("a").cast(pl.String),
    "zeros": pl.col("a").cast(pl.String).str.zfill(5),
    "mixed": pl.when(pl.col("a") > 50).then(pl.format("f{}", "a")).otherwise(pl.col("a").cast(pl.String)),
    "floats": pl.col("a") * 1.0,
    "halves": pl.col("a") / 2,
    "long": pl.col("a") + 2**60,
    "sparse": pl.col("a") * 7_919_000_003 - 10**11,
    "dates": pl.date(2020, 1, 1) + pl.duration(days="a"),
    "moments": pl.datetime(2020, 1, 1) + pl.duration(minutes="a"),
    "enum": pl.format("f{}", "a").cast(pl.Categorical),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_column_can_be_an_effect(firms, tmp_path, spelling):
    expected, table = lw.fit("y ~ x | a + b:c", firms, cluster="a"), firms.sort("a").with_columns(a=SPELLINGS[spelling])
    table.write_csv(tmp_path / "firms.csv")
    for data in (table, tmp_path / "firms.csv"):
        lw.fit("y ~ x | a + b:c", lw.source(data, batch_rows=70), cluster="a").save(tmp_path / "model.json")
        model = lw.load(tmp_path / "model.json")
        assert_same_fit(model, expected)
        for rows in (table, tmp_path / "firms.csv"):
            assert model.evaluate(rows).rmse == approximate(expected.stats.rmse)


@pytest.mark.parametrize("spelling", ["accents", "mixed", "halves", "long", "dates"])
def test_sql_agrees_with_predict(firms, database, spelling):
    table = firms.with_columns(a=SPELLINGS[spelling])
    model = lw.fit("log(y) ~ x + city | a + b:c", table[50:])
    rows = table.with_columns(pl.col("b").shift(1))[:200]
    expected = model.predict(rows)["prediction"]
    types = {"a": "BIGINT"} if spelling == "long" else {}
    assert 20 < expected.null_count() < 180 and database(model, rows, **types) == approximate(expected.to_list())


def test_a_long_chain_is_solved_or_refused(monkeypatch):
    """The target is built from known effects, so the fit must recover them all along the chain."""
    worker = np.repeat(np.arange(30_000), 4)
    firm, x = worker // 3 + np.tile([0, 0, 1, 1], 30_000), np.random.default_rng(0).normal(size=len(worker))
    table = {"worker": worker, "firm": firm, "x": x, "y": 2 * x + np.sqrt(firm) + worker % 7}
    model = lw.fit("y ~ x | worker + firm", table)
    assert model.coef == approximate({"x": 2}, 1e-12)
    result = model.fixed_effects().filter(effect="firm")["estimate"]
    assert result.to_list() == approximate(np.sqrt(np.arange(10_001)).tolist(), floor=1e-6)
    monkeypatch.setattr(solver, "_MAX_FACTOR_OPERATIONS", 0)
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 50)
    with pytest.raises(lw.DataError, match="did not converge"):
        lw.fit("y ~ x | worker + firm", table)


def test_validation_equals_that_of_dummies(firms, precision):
    for options in ({"cv": 4}, {"holdout": 0.3}, {"cv": 3, "cluster": "g"}):
        actual, expected = (
            lw.fit(f"y ~ x + {right}", firms, **options).validation for right in ("z | a + b", "z + C(a) + C(b)")
        )
        assert (actual.n, actual.unscored, actual.rmse) == approximate(
            (expected.n, expected.unscored, expected.rmse), 1e-8
        )
    assert "held out whole" in " ".join(lw.fit("y ~ x | a", firms, cluster="a", cv=3).notes)


def test_checks_and_reports_of_a_saved_model(firms, browser, tmp_path):
    table = firms.with_columns(y=pl.col("y") + pl.col("x") ** 2 + 60 * (ROW == 7))
    lw.fit("y ~ x + city | a + b", table, cluster="a").save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    check = model.check(table)
    assert {"curvature", "outliers"} <= {each.kind for each in check} and "could not test for influential" in str(check)
    assert not lw.fit("y ~ x + z | a + b", firms).check(firms).findings
    with pytest.raises(lw.DataError, match="training data"):
        model.check(table[:300])
    model.report(table, tmp_path / "report.xlsx")
    model.report(table, tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    assert "held-out rows" in page.inner_text("header") and "every level's name" in page.inner_text("#what-if")
    at_mean = model.predict(
        table.with_columns(x=float(page.input_value("[name=x]")), city=pl.lit(page.input_value("[name=city]")))
    )
    assert float(page.get_attribute("#prediction", "data-prediction")) == approximate(at_mean["prediction"].mean())


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda fit, data: fit(se="HC3"), "Use HC1 or cluster"),
        (lambda fit, data: fit(solver=lw.Ridge()), "least squares only"),
        (lambda fit, data: fit().update(data), "all the rows at once"),
        (lambda fit, data: fit().predict(data, "prediction"), "variance of each level"),
        (lambda fit, data: fit().influence(data), "leverage"),
        (lambda fit, data: fit().means("city"), "Use contrasts"),
        (lambda fit, data: fit().test("Intercept = 0"), "place of the Intercept"),
        (lambda fit, data: lw.fit("y ~ x", data).fixed_effects(), "behind a bar"),
        (lambda fit, data: lw.fit("y ~ x | log(a)", data), "cannot be an effect"),
        (lambda fit, data: lw.fit("y ~ x | a | b", data), "out of place"),
        (lambda fit, data: lw.fit("y ~ | a", data), "with 1 for x"),
        (
            lambda fit, data: lw.fit("y ~ C(id)", {"y": np.arange(12_000.0), "id": np.arange(12_000) // 2}),
            r"y ~ x \| id",
        ),
    ],
)
def test_what_has_no_meaning_is_refused_in_words(firms, action, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        action(lambda **options: lw.fit("y ~ x + city | a", firms, **options), firms)


def test_effects_alone(firms):
    model = lw.fit("y ~ 1 | a", firms)
    means = firms.group_by("a").agg(pl.col("y").mean()).sort("a")["y"]
    assert not model.coef and model.fixed_effects()["estimate"].to_list() == approximate(means.to_list()) and str(model)


def test_the_command_line(firms, tmp_path):
    firms.write_csv(tmp_path / "firms.csv")
    formula = "y ~ x + x:C(c, ref=1) | a | z ~ w + g"
    options = ["--fixed-effects", "--json", "--event-plot=event.svg", "--save=a.json"]
    printed = json.loads(run_cli("fit", "firms.csv", formula, *options, cwd=tmp_path).stdout)
    model = lw.fit(formula, firms)
    assert printed["fixed_effects"] == approximate(model.fixed_effects().to_dicts())
    assert printed["instruments"] == approximate(model.instruments.to_dicts()) and (tmp_path / "event.svg").exists()
    shown = run_cli("show", "a.json", "--keep=z", "--label=z=Size", "--stars", "--format=markdown", cwd=tmp_path).stdout
    assert "| Size |" in shown and "| a effects | yes |" in shown and "x:" not in shown


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-50, 50), unique=True, min_size=2))
def test_lookups_find_what_is_there_and_nothing_else(keys):
    known = keys[: len(keys) // 2]
    places = KeyIndex(np.array(known)).find_indices(np.array(keys))
    assert places.tolist() == [*range(len(known)), *[-1] * (len(keys) - len(known))]


def test_levels_that_three_effects_tie_have_no_known_sum(database, tmp_path):
    rng = np.random.default_rng(0)
    year, cohort = rng.integers(0, 6, (2, 300))
    rows = pl.DataFrame({"year": year, "cohort": cohort, "age": year + cohort, "x": rng.normal(size=300)})
    rows = rows.with_columns(y=pl.col("x") + pl.col("age") ** 2 + rng.normal(size=300))
    lw.fit("y ~ x | year + cohort + age", rows).save(tmp_path / "m.json")
    model, new = lw.load(tmp_path / "m.json"), pl.DataFrame({"x": 0.0, "year": [1, 1], "cohort": [2, 2], "age": [3, 7]})
    known = lw.fit("y ~ x + C(year) + C(cohort) + C(age)", rows).predict(new)["prediction"][0]
    assert model.predict(new)["prediction"].to_list() == approximate([known, None])
    assert database(model, new) == approximate([known, None])


def make_event_study(treated):
    rng, (unit, t) = np.random.default_rng(1), np.divmod(np.arange(200), 20)
    return pl.DataFrame({"unit": unit, "t": t, "treated": 1 * (unit < treated), "y": rng.normal(size=200)})


def test_an_event_study_may_have_more_periods_than_clusters():
    rows, formula = make_event_study(5), "y ~ treated:C(t, ref=0) | unit + t"
    y = rows["y"].to_numpy().reshape(2, 5, 20)
    changes = y[..., 7] - y[..., 0]
    expected = np.sqrt(changes.var(axis=1).sum() / 5 * 10 / 9 * 199 / (200 - 39))
    assert lw.fit(formula, rows, cluster="unit").coefficients()["std_error"][7] == approximate(expected)
    assert lw.fit(formula, make_event_study(1), cluster="unit").coefficients()["std_error"].count() == 0


def test_an_event_plot_marks_the_real_baseline():
    rows = make_event_study(5).filter((pl.col("t") != 3) | (pl.col("treated") == 0))
    model = lw.fit("y ~ treated:C(t, ref=3) | unit + t", rows)
    assert [line.get_xdata()[0] for line in model.plot("event").axes[0].lines[1:]] == [19]
    with pytest.raises(lw.LeastwiseError, match="estimate of its own"):
        lw.fit("y ~ treated:C(t, ref=3) | t", make_event_study(5)).plot("event")


def test_a_report_that_holds_out_rows_does_not_claim_whole_clusters(tmp_path):
    rows = make_event_study(5).with_columns(x=pl.col("y").shift(1))
    lw.fit("y ~ x | unit", rows, cluster="unit").report(rows, tmp_path / "r.html")
    assert "After the 5-fold cross-validation, the model" in (tmp_path / "r.html").read_text()
