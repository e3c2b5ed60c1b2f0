"""Huber and quantile regression."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog
from support import DATA, approximate, assert_same_fit, read_answer, run_cli

import leastwise as lw
from leastwise.losses import optimizer

FORMULA = "prestige ~ education + log(income) + type"
SOLVERS = [lw.Huber(), lw.Quantile(0.8)]


@pytest.fixture
def sampling(monkeypatch):
    """Hold a few hundred rows, as a table of millions would hold its thousands."""
    monkeypatch.setattr(optimizer, "MIN_SAMPLE_SIZE", 300)
    monkeypatch.setattr(optimizer, "_ROWS_PER_COLUMN", 30)


def compute_pinball_loss(x, y, weights, quantile, estimates):
    misses = y - x @ estimates
    return weights @ (misses * (quantile - (misses < 0)))


def solve_by_linprog(x, y, weights, quantile):
    dual = linprog(-y, A_eq=x.T, b_eq=(1 - quantile) * x.T @ weights, bounds=np.column_stack([0 * weights, weights]))
    return -dual.eqlin.marginals


def solve_by_reweighting(x, y):
    estimates = np.linalg.lstsq(x, y)[0]
    for _ in range(500):
        sizes = np.abs(y - x @ estimates)
        roots = np.sqrt(np.minimum(1, 1.345 * np.median(sizes) / 0.6745 / np.maximum(sizes, 1e-300)))
        estimates = np.linalg.lstsq(x * roots[:, None], y * roots)[0]
    return estimates


def make_regression_problem(seed, rows):
    """By turns: whole numbers, a target that is mostly 0, and heavy tails."""
    rng = np.random.default_rng(seed)
    g = np.append(np.arange(4), rng.choice(4, rows - 4, p=[0.6, 0.3, 0.08, 0.02]))
    x = rng.integers(0, 5, rows) * 1.0 if seed % 2 else rng.standard_t(3, rows)
    y = x + g + rng.standard_t(2, rows) * (1 + np.abs(x))
    y = [np.round(y / 2), np.maximum(y - 4, 0), y][seed % 3]
    weights = rng.integers(1, 4, rows) * 1.0 if seed % 5 == 0 else np.ones(rows)
    table = lw.source({"y": y, "x": x, "g": g, "w": weights}, batch_rows=1_500)
    return table, np.column_stack([np.ones(rows), x, g[:, None] == [1, 2, 3]]), y, weights


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("case", read_answer("losses"))
def test_r_agrees(case):
    name, *words = case.split()
    solver = lw.Huber() if name == "huber" else lw.Quantile(float(words[0]))
    options = {"weights": "education" if "weighted" in words else None, "se": "HC0" if "HC0" in words else "classical"}
    model, expected = lw.fit(FORMULA, DATA / "prestige.csv", solver=solver, **options), read_answer("losses")[case]
    assert model.coefficients()["estimate"].to_list() == approximate(expected["coef"], 1e-8)
    assert model.coefficients()["std_error"].to_list() == approximate(expected["se"], 1e-8)
    assert model.stats.sigma == approximate(expected.get("scale", model.stats.sigma), 1e-8)


@pytest.mark.usefixtures("sampling")
@pytest.mark.parametrize("rows", [60, 4_000])
@pytest.mark.parametrize("seed", range(12))
def test_a_quantile_reaches_the_optimum_of_linprog(seed, rows):
    table, x, y, weights = make_regression_problem(seed, rows)
    quantile = [0.5, 0.1, 0.9, 0.25][seed % 4]
    model = lw.fit("y ~ x + C(g)", table, weights="w", solver=lw.Quantile(quantile))
    result, best = np.array(list(model.coef.values())), solve_by_linprog(x, y, weights, quantile)
    assert compute_pinball_loss(x, y, weights, quantile, result) == approximate(
        compute_pinball_loss(x, y, weights, quantile, best), 1e-12
    )
    if not any("not unique" in note for note in model.notes):
        assert result.tolist() == approximate(best.tolist(), 1e-9, 1e-11)


@pytest.mark.usefixtures("sampling")
@pytest.mark.parametrize("seed", [2, 3, 5, 8])
def test_huber_from_a_sample_is_that_of_all_the_rows(seed):
    table, x, y, _ = make_regression_problem(seed, 4_000)
    model = lw.fit("y ~ x + C(g)", table, solver=lw.Huber())
    assert list(model.coef.values()) == approximate(solve_by_reweighting(x, y).tolist(), 1e-7, 1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("se", ["classical", "HC1"])
def test_sampling_changes_no_standard_error(solver, se, request):
    table, *_ = make_regression_problem(2, 30_001)
    whole = lw.fit("y ~ x + C(g)", table, solver=solver, se=se)
    request.getfixturevalue("sampling")
    assert_same_fit(lw.fit("y ~ x + C(g)", table, solver=solver, se=se), whole, 1e-6)


def test_only_a_solution_that_is_not_unique_gets_the_note():
    even, odd = (lw.fit("y ~ 1", {"y": y}, solver=lw.Quantile()) for y in ([1, 2, 6, 20], [1, 2, 6, 20, 50]))
    assert 2 <= even.coef["Intercept"] <= 6 and "not unique" in even.notes[0]
    assert odd.coef["Intercept"] == approximate(6) and not odd.notes


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_size_of_an_outlier_does_not_matter(shop, solver):
    def with_outlier(value):
        return lw.fit("y ~ x + z + city", shop.with_columns(shop["y"].clone().scatter(7, value)), solver=solver)

    assert_same_fit(with_outlier(1e13), with_outlier(1e5), 1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_frequencies_are_repeated_rows(shop, solver):
    repeated = shop[np.repeat(np.arange(len(shop)), shop["w"])]
    formula = "y ~ spline(x, df=1) + z + offset(z)"
    assert_same_fit(
        lw.fit(formula, shop, frequencies="w", solver=solver), lw.fit(formula, repeated, solver=solver), 1e-8
    )


def test_huber_names_the_rows_and_check_points_to_it(shop):
    spoilt = shop.with_columns(shop["y"].clone().scatter([16, 200], [900, -50]))
    (finding,) = (each for each in lw.fit("y ~ x + z", spoilt).check(spoilt) if each.kind == "outliers")
    model = lw.fit("y ~ x + z", spoilt, solver=lw.Huber())
    assert "--solver huber" in finding.advice and "data rows 17, 201," in model.notes[0]
    rows = model.influence(spoilt)
    expected = np.minimum(1, 1.345 * model.stats.sigma / rows["residual"].abs())
    assert rows["weight"].to_list() == approximate(expected.to_list())
    assert f"Weighted down the {(expected < 1).sum()} rows" in model.notes[0]


def test_huber_of_rows_that_mostly_lie_on_a_line():
    x = np.arange(20.0)
    model = lw.fit("y ~ x", {"x": x, "y": np.where(x == 11, 500, 3 + 2 * x)}, solver=lw.Huber())
    assert model.coef == approximate({"Intercept": 3, "x": 2}) and model.coefficients()["std_error"].count() == 0


def test_a_quantile_is_validated_by_its_own_loss(shop):
    model = lw.fit("log(y) ~ x + z", shop, solver=lw.Quantile(0.9), cv=5)
    assert 0.87 < model.validation.pinball.below < 0.92 and "pinball loss" in str(model) and model.stats.r2 is None
    other = shop.with_columns(pl.col("y") + 3)
    misses = (other["y"] - model.predict(other)["prediction"]).to_numpy()
    scores = model.evaluate(other).pinball
    assert (scores.loss, scores.below) == approximate((np.mean(misses * (0.9 - (misses < 0))), np.mean(misses < 0)))


@pytest.mark.parametrize("solver", SOLVERS)
def test_clustered_errors_cover(solver):
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        firm = np.repeat(np.arange(60), 10)
        x, errors = rng.normal(size=(2, 60))[:, firm] + 0.3 * rng.normal(size=(2, 600))
        row = lw.fit("y ~ x", {"y": x + errors, "x": x, "firm": firm}, solver=solver, cluster="firm").coefficients()[1]
        covered.append(row["lower"].item() < 1 < row["upper"].item())
    assert np.mean(covered) >= 0.85


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_model_is_whole_when_loaded_and_exported(shop, solver, database, tmp_path):
    model = lw.fit("y ~ spline(x) + z + city", shop, weights="w", solver=solver, holdout=0.3)
    model.save(tmp_path / "model.json")
    loaded = lw.load(tmp_path / "model.json")
    assert str(loaded) == str(model) and loaded.predict(shop, "confidence").equals(model.predict(shop, "confidence"))
    assert database(loaded, shop) == approximate(model.predict(shop)["prediction"].to_list())


@pytest.mark.parametrize("solver", SOLVERS)
def test_reports_and_checks(shop, solver, browser, tmp_path):
    model = lw.fit("y ~ x*plan + z + city", shop, solver=solver)
    assert not model.check(shop).findings and model.test("city").p < 1e-6
    model.report(shop, tmp_path / "report.xlsx")
    model.report(shop, tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    row = page.evaluate(
        "Object.fromEntries([...document.querySelectorAll('input, select')].map(f => [f.name, [f.value]]))"
    )
    shown = page.evaluate("({...document.getElementById('prediction').dataset})")
    is_huber = solver == lw.Huber()
    assert float(shown["prediction"]) == approximate(model.predict(row)["prediction"][0])
    assert ("pinball loss" in page.inner_text("header")) != is_huber
    assert ("of such rows" if is_huber else "confidence interval of the quantile") in page.inner_text("#interval")


def test_huber_has_intervals_from_its_own_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=8_000)
    rows = pl.DataFrame({"x": x, "y": x + rng.standard_t(1.5, 8_000)})
    limits, y = (
        lw.fit("y ~ x", rows[:4_000], solver=lw.Huber()).predict(rows[4_000:], "prediction", level=0.8),
        rows["y"][4_000:],
    )
    assert 0.77 < ((limits["lower"] < y) & (y < limits["upper"])).mean() < 0.83


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda shop: lw.Quantile(90), "such as 0.9"),
        (lambda shop: lw.Huber(0), "k must be"),
        (lambda shop: lw.fit("y ~ x", shop, solver=lw.Huber(), se="HC3"), "Use HC1"),
        (lambda shop: lw.fit("y ~ x | city", shop, solver=lw.Huber()), "least squares only"),
        (lambda shop: lw.fit("y ~ x", shop, solver=lw.Huber()).update(shop), "all the rows at once"),
        (lambda shop: lw.fit("y ~ x", shop, solver=lw.Huber()).anova(), "use test"),
        (lambda shop: lw.fit("y ~ x", shop, solver=lw.Quantile()).predict(shop, "prediction"), "fit another"),
        (lambda shop: lw.fit("log(y) ~ x", shop, solver=lw.Quantile()).predict(shop, mean=True), "no mean"),
    ],
)
def test_refusals(shop, job, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        job(shop)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_model_with_no_usable_column(shop, solver):
    assert lw.fit("y ~ 0 + k", shop.with_columns(k=0.0), solver=solver).coef == {"k": None}


def test_a_target_that_is_mostly_zero_gives_a_median_no_errors(shop):
    model = lw.fit("y ~ x", shop.with_columns(y=pl.col("y") * (pl.col("w") == 1)), solver=lw.Quantile())
    assert model.coef == {"Intercept": 0, "x": 0} and model.coefficients()["std_error"].count() == 0


def test_outliers_do_not_set_what_is_said_of_a_huber_fit(shop):
    spoilt = shop.with_columns(shop["y"].clone().scatter([16, 200], [9e4, 7e4]))
    model, clean = (lw.fit("y ~ x + z + city", rows, solver=lw.Huber()) for rows in (spoilt, shop))
    assert model.importance()["share"].to_list() == pytest.approx(clean.importance()["share"].to_list(), abs=0.01)
    assert "Outliers aside, the model typically misses y by 4." in str(model)


def test_a_comparison_names_the_quantiles(shop):
    table = str(lw.compare(*(lw.fit("y ~ x", shop, solver=lw.Quantile(each), cv=3) for each in (0.1, 0.9))))
    assert "y (quantile 0.1)" in table and "held-out pinball loss" in table and "RMSE" not in table


def test_the_command_line():
    completed = run_cli("fit", DATA / "prestige.csv", FORMULA, "--solver", "quantile", "--quantile", "0.9")
    assert str(lw.fit(FORMULA, DATA / "prestige.csv", solver=lw.Quantile(0.9))) in completed.stdout
