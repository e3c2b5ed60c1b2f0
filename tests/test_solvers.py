from itertools import combinations

import numpy as np
import polars as pl
import pytest
from sklearn import linear_model
from support import DATA, HOUSES, approximate, assert_same_fit

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")

FOUR_HOUSES = {
    "size": [2104, 1416, 1534, 852],
    "bedrooms": [5, 3, 3, 2],
    "floors": [1, 2, 2, 1],
    "age": [45, 40, 30, 36],
    "price": [460, 232, 315, 178],
}


@pytest.mark.parametrize("scaling", ["standard", "mean", "minmax", "none"])
def test_descent_takes_the_textbook_steps(shop, scaling):
    x, z, paid, y = shop["x"].to_numpy(), shop["z"].to_numpy(), shop["plan"].to_numpy() == "paid", shop["y"].to_numpy()
    X = np.column_stack([x, z, paid, z * paid])
    offset = {"minmax": X.min(axis=0), "none": np.zeros(4)}.get(scaling, X.mean(axis=0))
    scale = {"standard": X.std(axis=0), "none": np.ones(4)}.get(scaling, np.ptp(X, axis=0))
    Z, rate = np.column_stack([np.ones(len(y)), (X - offset) / scale]), 1e-4 if scaling == "none" else 0.2
    weights, costs = np.array([3 + offset[0], scale[0], 0, 0, 0]), []
    for _ in range(50):
        weights = weights - rate * Z.T @ (Z @ weights - y) / len(y)
        costs.append(np.mean((Z @ weights - y) ** 2) / 2)
    model = lw.fit("y ~ x + z*plan", shop, solver=lw.GradientDescent(rate, scaling, 50, 0, {"Intercept": 3, "x": 1}))
    assert list(model.coef.values()) == approximate([weights[0] - weights[1:] @ (offset / scale), *weights[1:] / scale])
    assert model.history["cost"][1:].to_list() == approximate(costs)
    assert "stopped short" in model.notes[0] and model.coefficients()["p"].null_count() == 5


def test_published_four_houses():
    model = lw.fit("price ~ .", FOUR_HOUSES, solver=lw.GradientDescent(5e-7, "none", 1000, 0))
    assert (model.coef["size"], model.history["cost"][-1]) == approximate((0.20429098120919845, 518.336288271287))


def test_a_diverging_rate_is_refused_with_one_that_works():
    with pytest.raises(lw.LeastwiseError, match="largest stable rate here is 8.4e-07"):
        lw.fit("price ~ .", FOUR_HOUSES, solver=lw.GradientDescent(1e-6, "none"))
    X = np.column_stack([np.ones(4), *list(FOUR_HOUSES.values())[:4]])
    assert 8.40e-7 < 2 / np.linalg.eigvalsh(X.T @ X / 4)[-1] < 8.41e-7


@pytest.mark.parametrize("scaling", ["standard", "mean", "minmax", "none"])
@pytest.mark.parametrize("formula", ["price ~ .", "log(price) ~ 0 + area + age + age^2 + central_air"])
def test_descent_reaches_least_squares(formula, scaling):
    model = lw.fit(formula, HOUSES, solver=lw.GradientDescent(scaling=scaling))
    assert_same_fit(model, lw.fit(formula, HOUSES), 1e-6)
    assert (model.history["cost"].diff().drop_nulls() <= 0).all()


def test_descent_reaches_least_squares_on_a_cubic_in_year():
    year = np.arange(1990, 2025)
    table = {"year": year, "y": np.sin(year / 5)}
    assert_same_fit(
        lw.fit("y ~ poly(year, 3)", table, solver=lw.GradientDescent()), lw.fit("y ~ poly(year, 3)", table), 1e-6
    )


def test_known_weights_predict_and_score():
    model = lw.fit(
        "price ~ size", FOUR_HOUSES, solver=lw.GradientDescent(iterations=0, initial={"Intercept": 10, "size": 0.2})
    )
    assert model.coef == {"Intercept": 10, "size": 0.2}
    errors = 10 + 0.2 * np.array(FOUR_HOUSES["size"]) - FOUR_HOUSES["price"]
    assert model.stats.cost == approximate(np.mean(errors**2) / 2) == model.evaluate(FOUR_HOUSES).cost
    with pytest.raises(lw.LeastwiseError, match="Did you mean 'size'"):
        lw.fit("price ~ size", FOUR_HOUSES, solver=lw.GradientDescent(initial={"sise": 1}))


def make_wide_table(seed, rows, columns):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 2 * rng.normal(size=(rows, 1))
    X[:, -1] = X[:, 0]
    y = X[:, :3] @ [3, -2, 1] + rng.normal(size=rows)
    return X, y, pl.DataFrame(X).with_columns(y=y)


@pytest.mark.parametrize(("rows", "columns"), [(30, 80), (200, 20)])
@pytest.mark.parametrize("alpha", [1e-4, 0.05, 1, None])
@pytest.mark.parametrize("share", [1, 0.5])
def test_optimality_conditions_hold_on_the_rows(rows, columns, alpha, share):
    X, y, table = make_wide_table(0, rows, columns)
    model = lw.fit("y ~ .", table, solver=lw.ElasticNet(alpha, share))
    weights = np.array(list(model.coef.values())[1:]) * X.std(axis=0)
    residuals = y - model.predict(table)["prediction"].to_numpy()
    pull = residuals @ ((X - X.mean(axis=0)) / X.std(axis=0)) / rows - model.alpha * (1 - share) * weights
    assert pull[weights != 0] == approximate(model.alpha * share * np.sign(weights[weights != 0]), floor=1e-9)
    assert np.all(abs(pull) <= model.alpha * share + 1e-9) and abs(residuals.mean()) < 1e-10


@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_penalties_match_scikit_learn(shop, intercept):
    X, y, w = shop.select("x", "z").to_numpy(), shop["y"].to_numpy(), shop["w"].to_numpy()
    scale = np.sqrt(np.diag(np.cov(X.T, aweights=w, ddof=0)))
    for leastwise_result, reference_result in (
        (lw.Ridge(30), linear_model.Ridge(30)),
        (lw.Lasso(0.3), linear_model.Lasso(0.3, tol=1e-14, max_iter=10**5)),
    ):
        reference_result.set_params(fit_intercept=intercept).fit(X / scale, y, w)
        model = lw.fit(f"y ~ {int(intercept)} + x + z", shop, weights="w", solver=leastwise_result)
        assert [model.coef["x"], model.coef["z"]] == approximate((reference_result.coef_ / scale).tolist(), 1e-8)


@pytest.mark.parametrize("solver", [lw.Ridge(), lw.Lasso(), lw.GradientDescent()])
def test_more_columns_than_rows(solver):
    table = make_wide_table(1, 40, 60)[2].with_columns(constant=1)
    model = lw.fit("y ~ .", table, solver=solver)
    assert None not in model.coef.values() and model.evaluate(table).r2 > 0.8
    assert model.predict(table, "confidence")["lower"].null_count() == 40


@pytest.mark.parametrize("solver", [lw.Ridge, lw.Lasso])
def test_the_path_holds_the_errors_of_ten_fold_validation(solver):
    model = lw.fit("Salary ~ .", DATA / "hitters.csv", solver=solver(), seed=3)
    best = model.path.filter("chosen").row(0, named=True)
    assert best["cv_mse"] == model.path["cv_mse"].min()
    assert lw.fit(
        "Salary ~ .", DATA / "hitters.csv", solver=solver(model.alpha), cv=10, seed=3
    ).validation.rmse ** 2 == approximate(best["cv_mse"])
    cautious = lw.fit("Salary ~ .", DATA / "hitters.csv", solver=solver(rule="1se"), seed=3)
    assert (
        cautious.alpha
        == model.path.filter(pl.col("cv_mse") <= best["cv_mse"] + best["cv_se"])["alpha"].max()
        > model.alpha
    )


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_best_subset_matches_trying_every_valid_model(shop, criterion):
    terms = ["x", "z", "w", "city", "plan", "x:plan", "z:city"]
    valid = [
        each for k in range(8) for each in combinations(terms, k) if all(set(t.split(":")) <= set(each) for t in each)
    ]
    fits = [lw.fit("y ~ " + (" + ".join(each) or "1"), shop) for each in valid]
    model = lw.fit("y ~ " + " + ".join(terms), shop, solver=lw.Subset(criterion=criterion))
    assert_same_fit(model, min(fits, key=lambda fit: getattr(fit.stats, criterion)))
    for size, rss in model.path.select("size", "rss").rows():
        assert rss == approximate(min(fit.stats.rss for fit in fits if fit.stats.df_model == size))
    assert any("optimistic" in note for note in model.notes)


@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_subsets_respect_hierarchy_and_report_redundancy(shop, method):
    table = shop.with_columns(twin=2 * pl.col("x"), y=pl.col("x") * pl.col("z") + pl.col("y") / 100)
    model = lw.fit("y ~ x*z + twin + city", table, solver=lw.Subset(method))
    assert all({"x", "z"} <= set(terms) for terms in model.path["terms"] if "x:z" in terms)
    assert model.coef["twin"] is None and "twin" in " ".join(model.notes)
    assert model.predict(table.drop("twin"))["prediction"].null_count() == 0


def test_a_rule_is_refused_beside_an_alpha_but_survives_an_update(shop):
    with pytest.raises(lw.LeastwiseError, match="only one"):
        lw.Lasso(0.1, rule="1se")
    model = lw.fit("y ~ x + z", shop, solver=lw.Lasso(rule="1se"))
    assert model.update(shop).alpha == model.alpha


def test_best_subset_has_a_limit():
    with pytest.raises(lw.LeastwiseError, match="at most 30 terms"):
        lw.fit("y ~ .", make_wide_table(2, 100, 40)[2], solver=lw.Subset())


def test_the_path_reaches_small_enough_alphas():
    formula = "price ~ area + age + bedrooms + neighborhood"
    assert lw.fit(formula, HOUSES, solver=lw.ElasticNet()).stats.r2 == approximate(
        lw.fit(formula, HOUSES).stats.r2, 1e-3
    )
    a, b, e = np.random.default_rng(0).normal(size=(3, 500))
    assert lw.fit("y ~ a + b", {"a": a, "b": b, "y": 1e5 * a + 3 * b + 0.1 * e}, solver=lw.Lasso()).coef[
        "b"
    ] == approximate(3, 0.01)


@pytest.mark.parametrize("solver", [lw.Ridge(1e-6), lw.Lasso(1e-9)])
def test_penalised_fits_are_read_again_when_precision_is_short(solver):
    x, z, e = np.random.default_rng(0).normal(size=(3, 400_000))
    table = {"x": x, "z": z, "y": 1e4 * x + z + 1e-4 * e}
    model = lw.fit("y ~ x + z", table, solver=solver)
    assert model.stats.rmse == approximate(model.evaluate(table).rmse, 1e-7)


@pytest.mark.parametrize("formula", ["y ~ plan + cell + x", "y ~ 0 + city + plan + x"])
def test_the_subset_returned_is_the_one_that_was_scored(shop, formula):
    model = lw.fit(formula, shop.with_columns(cell=pl.col("plan") + pl.col("city")), solver=lw.Subset())
    assert model.path.filter("chosen").select("rss", "bic").row(0) == approximate((model.stats.rss, model.stats.bic))


def test_best_subset_finishes_when_all_terms_matter_alike():
    X = np.random.default_rng(0).normal(size=(2000, 31))
    assert len(lw.fit("y ~ .", pl.DataFrame(X[:, 1:]).with_columns(y=X.sum(axis=1)), solver=lw.Subset()).coef) == 31
