from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import DATA, add_missing_values, approximate, assert_same_fit

import leastwise as lw
from leastwise.design.folds import RandomFolds

pytestmark = pytest.mark.usefixtures("precision")


def assign_folds(rows, **split):
    return RandomFolds(**split).assign(SimpleNamespace(positions=np.arange(rows)))


@pytest.mark.parametrize("rows", [10, 103, 1000])
def test_folds_are_even_and_shuffled(rows):
    assert np.ptp(np.bincount(assign_folds(rows, seed=0, folds=7))) <= 1
    assert not np.array_equal(assign_folds(rows, seed=0, folds=7), assign_folds(rows, seed=1, folds=7))
    for share in (0.2, 0.25, 0.3, 0.9):
        assert np.sum(assign_folds(rows, seed=0, holdout=share) == 0) == approximate(
            share * rows, floor=1 + 0.03 * rows
        )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ x + city", {}),
        ("y ~ x*plan + z", {"missing": "impute", "weights": "w"}),
        ("y ~ center(x)^2 + z", {}),
        ("y ~ x + z + city + w", {"solver": lw.Ridge(200)}),
        ("y ~ x + w + plan + city", {"solver": lw.Subset()}),
        ("y ~ x + z", {"solver": lw.GradientDescent(0.1, "minmax", 30)}),
    ],
)
@pytest.mark.parametrize("how", [{"cv": 4}, {"holdout": 0.25}])
def test_scores_equal_refitting_without_the_held_out_rows(shop, formula, options, how):
    table = add_missing_values(shop, x=9, y=31)
    labels = assign_folds(len(table), seed=5, folds=how.get("cv", 2), holdout=how.get("holdout"))
    scored = pl.concat(
        table.filter(labels == k).hstack(
            lw.fit(formula, table.filter(labels != k), **options).predict(table.filter(labels == k))
        )
        for k in range(how.get("cv", 1))
    ).drop_nulls(["y", "prediction"])
    y, w = scored["y"].to_numpy(), scored["w"].to_numpy() if "weights" in options else None
    errors = y - scored["prediction"].to_numpy()
    mse = np.average(errors**2, weights=w)
    model = lw.fit(formula, lw.source(table, batch_rows=57), seed=5, **options, **how)
    actual = model.validation
    assert (actual.n, actual.rmse, actual.mae, actual.r2) == approximate(
        (len(y), mse**0.5, np.average(abs(errors), weights=w), 1 - mse / np.cov(y, aweights=w, ddof=0))
    )
    assert model.coef == approximate(lw.fit(formula, table, **options).coef)


@pytest.mark.parametrize("solver", [lw.Lasso(), lw.Subset("forward")])
def test_choosing_does_not_see_the_held_out_rows(solver):
    """With held-out targets far above any prediction, the MAE moves one for one with them unless they leak."""
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(120, 15))).with_columns(y=pl.col("column_0") + rng.normal(size=120))
    held = assign_folds(120, seed=0, holdout=0.25) == 0
    first, second = (100 + 50 * table[name].abs().to_numpy() for name in ("column_1", "column_2"))
    a, b = (
        lw.fit("y ~ .", table.with_columns(y=np.where(held, far, table["y"])), holdout=0.25, solver=solver)
        for far in (first, second)
    )
    assert a.validation.mae - b.validation.mae == approximate(np.mean((first - second)[held]))


def test_validating_does_not_change_the_chosen_alpha(shop):
    plain = lw.fit("y ~ .", shop, solver=lw.Lasso())
    for how in ({"cv": 2}, {"cv": 10}, {"holdout": 0.2}):
        assert_same_fit(lw.fit("y ~ .", shop, solver=lw.Lasso(), **how), plain)


def test_clusters_stay_whole_and_unscored_rows_are_counted(shop):
    table = shop.with_columns(site=pl.int_range(pl.len()) % 20)
    model = lw.fit("y ~ x + C(site)", lw.source(table, batch_rows=33), cluster="site", cv=5)
    assert (model.validation.n, model.validation.unscored) == (0, 400)
    assert "No held-out row could be scored" in str(model)
    assert lw.fit("y ~ x", table, cluster="site", holdout=0.2).validation.n == 80


def test_a_query_that_shuffles_is_read_in_one_order(shop):
    table = shop.with_columns(site=pl.int_range(pl.len()))
    shuffling = table.lazy().map_batches(lambda rows: rows.sample(fraction=1, shuffle=True))
    assert lw.fit("y ~ C(site)", shuffling.head(60), cv=3).validation.n == 0  # no held-out site was in training


def test_a_row_that_dominates_the_error_is_named(shop):
    table = shop.with_columns(y=pl.col("y") + 300 * (pl.int_range(pl.len()) == 41))
    model = lw.fit("y ~ x + z", table, cv=5)
    assert "Data row 42 makes" in model.validation.dominant
    assert "fragile validation" in [finding.kind for finding in model.check(table)]


def test_explore_ranks_boston():
    result = lw.explore(lw.source(DATA / "boston.csv", batch_rows=50), target="medv")
    assert result.columns["column"][:2].to_list() == ["lstat", "rm"]
    assert result.pairs.row(0) == ("rad", "tax", approximate(0.9102282, 1e-6))


def test_explore_matches_pandas_where_values_are_missing(shop):
    table = add_missing_values(shop.with_columns(pl.col("z") + 1e9), x=3, y=5, z=7)
    result = lw.explore(lw.source(table, batch_rows=30), "y").columns.rows_by_key("column", named=True, unique=True)
    for name in ("x", "z"):
        assert result[name]["correlation"] == approximate(table.to_pandas()["y"].corr(table.to_pandas()[name]), 1e-6)
        assert (result[name]["missing"], result[name]["max"]) == approximate(
            (table[name].null_count() / 400, table[name].max())
        )
    assert result["city"]["correlation"] ** 2 == approximate(lw.fit("y ~ city", table).stats.r2)


def test_target_alone_picks_sensible_columns(shop):
    row = pl.int_range(pl.len())
    table = add_missing_values(shop, x=9).with_columns(
        obs=row + 1, customer_id=row * 7, memo="note " + row.cast(pl.String), one=1, rare=pl.when(row < 9).then(row)
    )
    model = lw.fit(table, target="y", exclude=["w"])
    assert model.formula == "y ~ x + z + city + plan" and model.stats.n == 400
    assert all(f"'{name}' (" in " ".join(model.notes) for name in ("obs", "customer_id", "memo", "one", "rare"))


def test_raw_ames():
    model = lw.fit(DATA / "ames.csv", target="price", holdout=0.2)
    assert model.stats.n == 2930 and model.validation.n > 560 and model.validation.r2 > 0.8
