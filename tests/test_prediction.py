import numpy as np
import polars as pl
import pytest
from support import add_missing_values, approximate, assert_same_fit

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")


@pytest.mark.parametrize(
    ("response", "undo"),
    [
        ("log(y)", np.exp),
        ("log1p(y)", np.expm1),
        ("log2(y)", np.exp2),
        ("log10(y)", lambda v: 10**v),
        ("sqrt(y)", np.square),
        ("log(y + 3)", lambda v: np.exp(v) - 3),
        ("log(y / 10)", lambda v: np.exp(v) * 10),
    ],
)
def test_a_transformed_target_is_answered_in_its_own_units(shop, response, undo):
    model = lw.fit(f"{response} ~ x", shop)
    own, raw = (model.predict(shop, "prediction", scale=scale).drop("note").to_numpy() for scale in ("data", "model"))
    assert own == approximate(undo(raw))
    errors = shop["y"].to_numpy() - own[:, 0]
    scores = model.evaluate(shop)
    assert (scores.rmse, scores.mae, scores.cost) == approximate(
        (np.mean(errors**2) ** 0.5, np.mean(abs(errors)), np.mean(errors**2) / 2)
    )


def test_every_row_gets_a_prediction_or_a_reason(shop):
    new = {"x": [50, None, -1, np.inf, 50, 50, 5000], "city": ["Oslo"] * 4 + ["Quito", None, "Lima"]}
    scored = lw.fit("y ~ log(x) + city", shop).predict(new)
    assert scored["prediction"].is_null().to_list() == [False, True, True, True, True, True, False]
    assert scored["note"][0] is None
    reasons = [
        "'x' is missing",
        "log(x) is undefined",
        "infinite",
        "'Quito'",
        "'city' is missing",
        f"to {shop['x'].max()}",
    ]
    assert all(reason in note for reason, note in zip(reasons, scored["note"][1:], strict=True))


def test_a_row_that_breaks_a_redundancy_gets_no_prediction(shop):
    model = lw.fit("y ~ x + z + total", shop.with_columns(total=pl.col("x") + pl.col("z")))
    scored = model.predict({"x": [50.1, 50.1], "z": [1.2, 1.2], "total": [51.3, 51.31]})
    assert scored["prediction"].is_null().to_list() == [False, True]
    assert "total" in scored["note"][1]


def test_prediction_intervals_of_a_weighted_fit_need_weights(shop):
    model = lw.fit("y ~ x", shop, weights="w")
    for new in ({"x": [50]}, {"x": [50], "w": [None]}, {"x": [50], "w": [0]}):
        prediction, lower, _, note = model.predict(new, "prediction").row(0)
        assert prediction and lower is None and "'w'" in note
    assert model.predict({"x": [50]}, "confidence")["lower"][0]


def test_no_rows_and_no_columns(shop):
    assert lw.fit("y ~ x*city", shop).predict(shop.clear(), "prediction").shape == (0, 4)
    assert lw.fit("y ~ 1", shop).predict({"other": [1, 2]})["prediction"].to_list() == approximate(
        [shop["y"].mean()] * 2
    )


def test_evaluate_counts_what_it_cannot_score(shop):
    scores = lw.fit("y ~ city", shop.filter(pl.col("city") != "Oslo")).evaluate(shop)
    assert (scores.unscored, scores.n) == ((shop["city"] == "Oslo").sum(), (shop["city"] != "Oslo").sum())


def test_missing_error_names_the_row(shop):
    with pytest.raises(lw.DataError, match="'city' has no value at data row 2"):
        lw.fit("y ~ city", add_missing_values(shop, city=50), missing="error")


@pytest.mark.parametrize("batch_rows", [None, 9])
@pytest.mark.parametrize("intercept", ["1", "0"])
def test_imputation_equals_filling_by_hand(shop, batch_rows, intercept):
    gappy = add_missing_values(shop, x=7, z=11, city=13, y=17)
    model = lw.fit(
        f"y ~ {intercept} + log(x) + z*plan + city",
        lw.source(gappy, batch_rows=batch_rows),
        missing="impute",
        weights="w",
        se="HC1",
    )

    def filled(value):
        return value.fill_null((value * pl.col("w")).sum() / pl.col("w").filter(value.is_not_null()).sum())

    used = gappy.drop_nulls("y")
    by_hand = used.with_columns(
        filled(pl.col("x").log()),
        filled(pl.col("z")),
        pl.col("city").fill_null("Z"),
        a=pl.col("x").is_null(),
        b=pl.col("z").is_null(),
    )
    other = lw.fit(f"y ~ {intercept} + x + z*plan + city + a + b", by_hand, weights="w", se="HC1")
    assert list(model.coef)[-3:] == ["z:plan[paid]", "missing(x)", "missing(z)"]
    for column in ("estimate", "std_error"):
        assert sorted(model.coefficients()[column]) == approximate(sorted(other.coefficients()[column]))
    assert model.predict(used, "confidence")["upper"].to_list() == approximate(
        other.predict(by_hand, "confidence")["upper"].to_list()
    )


def test_imputing_without_gaps_changes_nothing_but_covers_later_ones(shop):
    model = lw.fit("y ~ x", shop, missing="impute")
    assert_same_fit(model, lw.fit("y ~ x", shop))
    prediction, note = model.predict({"x": [None]}).row(0)
    assert prediction == approximate(shop["y"].mean()) and "training mean" in note


def test_statistics_that_do_not_exist_are_undefined():
    saturated = lw.fit("y ~ x", {"x": [1, 2], "y": [3, 7]})
    assert saturated.coef == {"Intercept": -1, "x": 4}
    assert saturated.coefficients()["std_error"].null_count() == 2
    assert (saturated.stats.sigma, saturated.stats.f, saturated.stats.adj_r2) == (None, None, None)
    assert "as many coefficients as rows" in str(saturated)


def test_imputing_covers_a_new_pattern_of_gaps(shop):
    model = lw.fit("y ~ x + z", add_missing_values(shop, x=9, z=9), missing="impute")
    assert model.predict({"x": [50, None], "z": [None, 1]})["prediction"].null_count() == 0


def test_an_exact_fit_reports_no_noise(shop):
    assert lw.fit("y ~ x + z", shop.with_columns(y=2 * pl.col("x"))).coef == {"Intercept": 0, "x": 2, "z": 0}
