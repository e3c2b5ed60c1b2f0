"""Calibrated intervals, and each term's contribution to a prediction."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from support import add_missing_values, approximate, run_cli

import leastwise as lw
from leastwise.fitting.calibrating import compute_loo_predictions


def make_heteroskedastic_table(rows, seed):
    """Skewed errors that widen with the prediction."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(1, 10, rows), rng.normal(size=rows)
    return pl.DataFrame({"x": x, "z": z, "y": 3 * x + 0.2 * z + x * (rng.exponential(size=rows) - 1)})


def compute_coverage(model, rows, kind, level):
    scored = model.predict(rows, kind, level=level).with_columns(y=rows["y"]).sort("prediction")
    inside = scored.select(pl.col("y").is_between("lower", "upper")).to_series().to_numpy()
    return np.array([each.mean() for each in np.array_split(inside, 5)])


@pytest.mark.parametrize(
    "options",
    [{"cv": 5}, {"solver": lw.Ridge()}, {"solver": lw.Lasso(0.01)}, {"solver": lw.Shrinkage(), "holdout": 0.5}],
)
@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_intervals_cover_in_every_fifth(options, level):
    model, new = (
        lw.fit("y ~ x + z", make_heteroskedastic_table(12_000, 0), **options),
        make_heteroskedastic_table(50_000, 1),
    )
    # Four standard errors of a share, among the 1,200 held-out rows of a fifth.
    assert np.abs(compute_coverage(model, new, "calibrated", level) - level).max() < 4 * np.sqrt(
        level * (1 - level) / 1_200
    )


def test_the_classical_interval_fails_there():
    assert (
        np.ptp(
            compute_coverage(
                lw.fit("y ~ x + z", make_heteroskedastic_table(12_000, 0)),
                make_heteroskedastic_table(50_000, 1),
                "prediction",
                0.9,
            )
        )
        > 0.1
    )


def test_small_tables_are_covered_on_average():
    new = make_heteroskedastic_table(2_000, 0)
    covers = [
        compute_coverage(
            lw.fit("y ~ x + z", make_heteroskedastic_table(40, seed), solver=lw.Ridge(1)), new, "prediction", 0.9
        )
        for seed in range(1, 61)
    ]
    assert 0.87 < np.mean(covers) < 0.94


def test_a_row_left_out_of_a_ridge_fit(shop):
    model = lw.fit("y ~ x + z", shop, weights="w", solver=lw.Ridge(300))._fit
    misses = lw.source(shop).read(
        lambda reader: compute_loo_predictions(model.solution, model.build_training_dataset(reader))
    )
    x, y, w = shop["x", "z"].to_numpy(), shop["y"].to_numpy(), shop["w"].to_numpy()
    x = x / np.sqrt(np.diag(np.cov(x.T, aweights=w, ddof=0)))
    expected = [
        Ridge(300).fit(np.delete(x, i, 0), np.delete(y, i), np.delete(w, i)).predict(x[[i]])[0] for i in range(5)
    ]
    assert misses.fitted[:5].tolist() == approximate(expected)


def test_a_rows_weight_narrows_its_interval(shop):
    model = lw.fit("y ~ x", shop, weights="w", cv=3)
    scored = model.predict({"x": [50, 50, 50], "w": [1, 4, None]}, "calibrated")
    wide, narrow, unknown = scored["upper"] - scored["lower"]
    assert wide == approximate(2 * narrow) and unknown is None and "positive weight" in scored["note"][2]


def test_without_held_out_errors_there_is_none(shop):
    with pytest.raises(lw.LeastwiseError, match="--cv 5"):
        lw.fit("y ~ x", shop).predict(shop, "calibrated")
    for model in (
        lw.fit("y ~ x", shop, solver=lw.Ridge(1), cluster="city"),
        lw.fit("y ~ x", shop, solver=lw.Ridge(1)).update(shop),
    ):
        assert "--cv 5" in model.predict(shop, "prediction")["note"][0]


def test_a_lines_contribution_is_from_its_mean(shop):
    model = lw.fit("y ~ x + z", shop)
    scored = model.predict(shop, contributions=True)
    assert scored.columns == ["prediction", "baseline", "x", "z", "note"]
    assert scored["baseline"].to_list() == approximate([shop["y"].mean()] * len(shop))
    assert scored["x"].to_list() == approximate(
        (model.coef["x"] * (shop["x"] - shop["x"].mean())).to_list(), floor=1e-10
    )


@pytest.mark.parametrize("scale", ["data", "model"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ spline(x)*city + z:plan + offset(z / 10)", {}),
        ("sqrt(y) ~ 0 + x + city", {"weights": "w"}),
        ("y ~ x + z | city + w", {}),
        ("y ~ x*city", {"missing": "impute", "solver": lw.Lasso(0.1)}),
        ("y ~ x*city", {"missing": "typical"}),
        ("y ~ 1", {}),
    ],
)
def test_contributions_add_up(shop, precision, formula, options, scale):
    table = add_missing_values(shop, x=7)
    new = table.with_columns(pl.col("city").replace("Lima", "Quito"))
    scored = lw.fit(formula, table, **options).predict(new, scale=scale, contributions=True)
    sums = scored.drop("prediction", "note").select(pl.sum_horizontal(pl.all(), ignore_nulls=False)).to_series()
    assert sums.to_list() == approximate(scored["prediction"].to_list()) and sums.count() > 200


def test_contributions_ignore_zeros_and_reference_levels(shop):
    moved = shop.with_columns(pl.col("x") + 2000)
    leastwise_result = lw.fit("y ~ x*city", shop).predict(shop, contributions=True).drop("note")
    reference_result = lw.fit('y ~ x*C(city, ref="Oslo")', moved).predict(moved, contributions=True).drop("note")
    np.testing.assert_allclose(leastwise_result.to_numpy(), reference_result.to_numpy(), atol=1e-4)


def test_on_the_command_line(shop, tmp_path):
    shop.write_csv(tmp_path / "shop.csv")
    assert (
        run_cli("fit", "shop.csv", "y ~ x + city", "--solver", "ridge", "--save", "m.json", cwd=tmp_path).returncode
        == 0
    )
    completed = run_cli("predict", "m.json", "shop.csv", "--interval", "calibrated", "--contributions", cwd=tmp_path)
    scored = pl.read_csv(completed.stdout.encode())
    assert scored.columns[6:10] == ["prediction", "lower", "upper", "baseline"] and scored["lower"].count() == len(shop)
