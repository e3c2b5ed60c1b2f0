"""Bounds on coefficients."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.optimize import lsq_linear
from support import approximate, assert_same_fit, index_by_term, run_cli

import leastwise as lw


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("seed", range(15))
def test_lsq_linear_agrees(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(80, 6)) @ rng.normal(size=(6, 6)) + rng.normal(0, 3, 6)
    y, weights = x @ rng.normal(size=6) + rng.normal(size=80), rng.uniform(0.5, 2, 80)
    lows, highs = rng.choice([-np.inf, -0.5, 0], 7), rng.choice([np.inf, 0.2, 1], 7)
    names = ["Intercept", *"abcdef"]
    solver = lw.LeastSquares(bounds=dict(zip(names, zip(lows, highs, strict=True), strict=True)))
    model = lw.fit("y ~ .", dict(zip("abcdef", x.T, strict=True)) | {"y": y, "w": weights}, weights="w", solver=solver)
    roots = np.sqrt(weights)
    expected = lsq_linear(np.column_stack([roots, x * roots[:, None]]), y * roots, (lows, highs), "bvls", tol=1e-14)
    assert list(model.coef.values()) == approximate(expected.x.tolist(), 1e-9, 1e-12)
    assert model.coefficients()["p"].is_null().to_list() == (expected.active_mask != 0).tolist()
    assert model.stats.rss == approximate(2 * expected.cost)


@pytest.mark.parametrize("options", [{}, {"se": "HC1"}, {"cluster": "w"}])
@pytest.mark.parametrize("effects", ["", " | city"])
def test_the_others_are_those_of_the_model_with_it_fixed(shop, options, effects):
    model = lw.fit(f"y ~ x + z{effects}", shop, solver=lw.LeastSquares(bounds={"z": (-2, None)}), **options)
    expected = lw.fit(f"y ~ x + offset(-2 * z){effects}", shop, **options)
    assert model.coef == approximate(expected.coef | {"z": -2}) and model.stats.df_resid == expected.stats.df_resid
    assert index_by_term(model.coefficients(), "std_error") == approximate(
        index_by_term(expected.coefficients(), "std_error") | {"z": None}
    )
    assert model.predict(shop)["prediction"].to_list() == approximate(expected.predict(shop)["prediction"].to_list())
    assert any("z at -2" in note and "p-value" in note for note in model.notes)


def test_bounds_that_do_not_hold_change_nothing(shop):
    model = lw.fit("y ~ x + city", shop, solver=lw.LeastSquares(bounds={"x": (0, 9)}))
    assert_same_fit(model, lw.fit("y ~ x + city", shop))
    assert model.anova()["p"][0] < 1e-9


def test_a_bound_keeps_its_digits_beside_nearly_equal_columns():
    t = np.arange(40.0)
    rows = {"a": 1e6 + t, "b": 1e6 + t + 1e-5 * np.cos(t), "y": t - np.cos(t)}
    model = lw.fit("y ~ a + b", rows, solver=lw.LeastSquares(positive=True))
    assert model.coef == approximate(lw.fit("y ~ a", rows).coef | {"b": 0}, 1e-12)


def test_a_term_bounds_all_its_levels_and_names_overrule_positive(shop):
    model = lw.fit("y ~ x + z + city", shop, solver=lw.LeastSquares({"city": (1, 1), "z": (None, 0)}, positive=True))
    assert (model.coef["city[Oslo]"], model.coef["city[Paris]"]) == (1, 1) and model.coef["z"] < -4


def test_it_is_saved_updated_validated_and_reported(shop, tmp_path):
    solver = lw.LeastSquares(positive=True)
    model = lw.fit("y ~ x + z", shop[:200], solver=solver, cv=3)
    model.save(tmp_path / "model.json")
    loaded = lw.load(tmp_path / "model.json")
    assert str(loaded) == str(model) and model.validation.rmse == approximate(
        lw.fit("y ~ x", shop[:200], cv=3).validation.rmse
    )
    assert_same_fit(loaded.update(shop[200:]), lw.fit("y ~ x + z", shop, solver=solver))
    loaded.report(shop[:200], tmp_path / "report.html")
    assert "The bounds hold z at 0" in (tmp_path / "report.html").read_text()
    expected = lw.fit("y ~ x", shop[:200]).predict(shop[:200], "prediction")
    assert loaded.predict(shop[:200], "prediction")["upper"].to_list() == approximate(expected["upper"].to_list())


@pytest.mark.parametrize(
    ("formula", "settings", "words"),
    [
        ("y ~ x", {"bounds": {"xx": (0, None)}}, "Did you mean 'x'"),
        ("y ~ x", {"bounds": {"x": (2, 1)}}, "low limit and then"),
        ("y ~ x", {"bounds": {"x": 0}}, "a low and a high limit"),
        ("y ~ x + z + both", {"positive": True}, "Leave both out"),
        ("y ~ x + z + both", {"bounds": {"both": (1, 2)}}, "cannot be given a value"),
        ("y ~ x | z ~ w", {"positive": True}, "instruments"),
    ],
)
def test_refusals(shop, formula, settings, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.fit(formula, shop.with_columns(both=pl.col("x") - pl.col("z")), solver=lw.LeastSquares(**settings))


def test_a_fold_may_lack_a_bounded_level(shop):
    rows = shop.with_columns(shop["city"].clone().scatter(3, "Rome"))
    solver = lw.LeastSquares(bounds={"city[Rome]": (0, None)})
    assert lw.fit("y ~ x + city", rows, solver=solver, cv=3).validation.unscored == 1 and solver in {solver}


def test_a_bound_is_not_passed_off_as_a_finding(shop):
    model = lw.fit("y ~ x + z", shop, solver=lw.LeastSquares(positive=True))
    assert "z is held at its bound" in str(model.explain()) and "z would be -" in model.notes[1]


def test_the_command_line(shop, tmp_path):
    shop.write_csv(tmp_path / "shop.csv")
    completed = run_cli("fit", tmp_path / "shop.csv", "y ~ x + z", "--positive", "--bounds", "x=:1.5", "--json")
    assert [each["estimate"] for each in json.loads(completed.stdout)["coefficients"]][1:] == [1.5, 0]
    assert "tv=0:" in run_cli("fit", tmp_path / "shop.csv", "y ~ x", "--bounds", "x=0").stderr
