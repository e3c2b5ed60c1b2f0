"""A real Dask cluster of worker processes, and real local Spark, against one machine."""

import datetime as dt
import json
import os

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster
from support import add_missing_values, approximate, assert_same_fit, run_cli

import leastwise as lw

FORMULA = "y ~ x*city + log(z) + plan"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def table(shop):
    return (
        add_missing_values(shop, z=9)
        .sort("city")
        .with_columns(row=pl.int_range(pl.len()), site=pl.col("x").round() % 12)
    )


@pytest.fixture(params=["client", "spark"])
def spread(request, table):
    """The table in partitions that differ in their levels, of which the first is empty."""
    engine, padded = (
        request.getfixturevalue(request.param),
        pl.concat([table[:100].with_columns(row=-1 - pl.col("row")), table]),
    )
    if request.param == "client":
        frame = dd.from_pandas(padded.to_pandas(), npartitions=10)
    else:
        frame = engine.createDataFrame(padded.to_arrow()).repartitionByRange(3, "row")
        frame = frame.filter("row < -999").union(frame)
    return frame[frame["row"] >= 0]


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w", "missing": "impute", "se": "HC3"},
        {"cluster": ["site", "w"]},
        {"solver": lw.Lasso(0.05)},
        {"solver": lw.Ridge(3)},
        {"solver": lw.Subset()},
        {"solver": lw.Huber(), "weights": "w"},
        {"solver": lw.Quantile(0.83)},
        {"solver": lw.LeastSquares(positive=True)},
        {"solver": lw.GradientDescent(0.1, iterations=50)},
    ],
    ids=str,
)
def test_fits_agree_with_one_machine(spread, table, options):
    assert_same_fit(lw.fit(FORMULA, spread, **options), lw.fit(FORMULA, table, **options))


def test_spark_connect_is_refused():
    frame = type("DataFrame", (), {"__module__": "pyspark.sql.connect.dataframe"})()
    with pytest.raises(lw.LeastwiseError, match="classic session"):
        lw.fit("y ~ x", frame)


def test_groups_and_windows_agree_with_one_machine(spread, table):
    model, expected = (lw.fit("y ~ x + plan", each, by="city", se="HC1") for each in (spread, table))
    assert model.coefficients().rows() == approximate(expected.coefficients().rows())
    assert model.evaluate(spread).rmse == approximate(expected.evaluate(table).rmse)
    result, expected = (lw.rolling("y ~ x", each, window=50, time="row") for each in (spread, table))
    assert result.rows() == approximate(expected.rows())


def test_effects_instruments_and_frequencies_agree_with_one_machine(spread, table):
    formula, options = "log(y) ~ log(z) | site + city:plan | x ~ row + I(x^2)", {"cluster": "site", "frequencies": "w"}
    model, expected = lw.fit(formula, spread, cv=2, **options | {"cluster": None}), lw.fit(formula, table, **options)
    assert model.coef == approximate(expected.coef) and model.validation.n > 800
    model = lw.fit(formula, spread, **options)
    assert_same_fit(model, expected, 1e-9)
    assert model.instruments.rows() == approximate(expected.instruments.rows(), 1e-8)
    assert model.evaluate(spread).rmse == approximate(expected.evaluate(table).rmse)
    assert model.check(spread).jarque_bera.statistic == approximate(expected.check(table).jarque_bera.statistic)


def test_a_target_alone_agrees_with_one_machine(spread, table):
    assert_same_fit(lw.fit(spread, target="log(y)", holdout=0.2), lw.fit(table, target="log(y)"))


def test_curves_and_pools_agree_with_one_machine(spread, table):
    formula = 'y ~ spline(x)*plan + pool(site, 5) + cut(z, [1, 2]) + I(city == "Oslo") + offset(w)'
    assert_same_fit(lw.fit(formula, spread), lw.fit(formula, table))


def test_the_automatic_model_agrees_with_one_machine(spread, table):
    model, expected = (lw.fit(each, target="y", auto=True, exclude=["row"]) for each in (spread, table))
    assert model.formula == expected.formula and model.coef == approximate(expected.coef, 1e-6, 1e-9)


def test_the_extended_pass(spread, table):
    formula = "y ~ poly(I(x + 2000), 3)"
    assert_same_fit(lw.fit(formula, spread), lw.fit(formula, table))


def test_validation_agrees_statistically(spread, table):
    local = lw.fit(FORMULA, table, cv=5).validation
    tuned = lw.fit(FORMULA, spread, cv=5, solver=lw.ElasticNet()).validation
    assert tuned.n == local.n and tuned.rmse == approximate(local.rmse, 0.05)
    assert lw.fit(FORMULA, spread, holdout=0.25, cluster="site").validation.rmse == approximate(local.rmse, 0.25)


def test_scoring_and_checking(spread, table):
    model = lw.fit(FORMULA, table)
    assert model.evaluate(spread).mae == approximate(model.evaluate(table).mae, 1e-10)
    there, here = model.check(spread), model.check(table)
    assert (there.press, there.reset.statistic) == approximate((here.press, here.reset.statistic), 1e-10)
    lazy = model.predict(spread, "prediction")
    assert type(lazy) is type(spread)
    scored = pl.from_pandas(lazy.compute() if hasattr(lazy, "compute") else lazy.toPandas()).sort("row")
    for column in ("upper", "note"):
        assert scored[column].to_list() == approximate(model.predict(table, "prediction")[column].to_list(), 1e-10)
    assert lw.explore(spread, "y").formula.startswith("y ~ x + z + city + plan + w")


def test_a_data_error_arrives_as_our_own(spread):
    with pytest.raises(lw.DataError, match=r"^log\(x - 40\) is undefined at data row \d+ of partition \d"):
        lw.fit("y ~ log(x - 40)", spread)


def test_newey_west_needs_order(spread, table):
    if hasattr(spread, "compute"):
        assert_same_fit(lw.fit(FORMULA, spread, se=lw.NeweyWest(60)), lw.fit(FORMULA, table, se=lw.NeweyWest(60)))
    else:
        with pytest.raises(lw.LeastwiseError, match="in order"):
            lw.fit(FORMULA, spread, se=lw.NeweyWest(3))


def test_a_series_agrees_with_one_machine(spread, table):
    formula, options = "y ~ lag(y) + lead(x) + lag(z, 45)", {"time": "row", "se": "newey-west", "cv": 2}
    model, expected = lw.fit(formula, spread, **options), lw.fit(formula, table, **options)
    assert_same_fit(model, expected)
    assert (model.validation.rmse, model.validation.naive_rmse) == approximate(
        (expected.validation.rmse, expected.validation.naive_rmse)
    )
    assert model.check(spread).breusch_godfrey.statistic == approximate(
        expected.check(table).breusch_godfrey.statistic, 1e-8
    )
    lazy = model.predict(spread)
    scored = pl.from_pandas(lazy.compute() if hasattr(lazy, "compute") else lazy.toPandas()).sort("row")
    assert scored["prediction"].to_list() == approximate(expected.predict(table)["prediction"].to_list())
    model = lw.fit("y ~ lag(y)", table, time="row")
    assert model.forecast(spread).rows() == approximate(model.forecast(table).rows())


def test_dask_categories_known_or_not(client, table):
    frame = dd.from_pandas(table.to_pandas(), npartitions=4)
    for each in (frame.astype({"city": "category"}), frame.categorize(["city"])):
        assert_same_fit(lw.fit(FORMULA, each), lw.fit(FORMULA, table))


def test_workers_use_one_core_each(client, table):
    lw.fit(FORMULA, dd.from_pandas(table.to_pandas(), npartitions=20))
    assert set(client.run(lambda: __import__("polars").thread_pool_size()).values()) == {1}


def test_the_command_line_on_a_scheduler(client, table, tmp_path):
    for i, part in enumerate(table.iter_slices(150)):
        part.write_parquet(tmp_path / f"{i}.parquet")
    result = run_cli("fit", tmp_path / "*.parquet", FORMULA, "--dask", client.scheduler.address, "--json")
    assert [row["estimate"] for row in json.loads(result.stdout)["coefficients"]] == approximate(
        list(lw.fit(FORMULA, table).coef.values()), 1e-10
    )


def test_a_killed_worker_changes_nothing(client, table, tmp_path):
    marker = str(tmp_path / "killed")

    def fatal_once(rows):
        if np.any(rows["row"] == 250) and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), 9)
        return rows

    frame = dd.from_pandas(table.to_pandas(), npartitions=12)
    assert_same_fit(lw.fit(FORMULA, frame.map_partitions(fatal_once, meta=frame._meta)), lw.fit(FORMULA, table))
    assert os.path.exists(marker)


def test_spark_reads_timestamps_and_text_by_one_plan(spark):
    moments = [dt.datetime(2024, 1, 1, hour, tzinfo=dt.UTC) for hour in (0, 6, 12, 18)]
    rows = list(zip([1.5, 2.5, 3.5, 5.25], ["1,500", "2,250", "3,000", "4,5"], moments, strict=True))
    frame = spark.createDataFrame(rows, "y double, x string, at timestamp").repartitionByRange(2, "y")
    model = lw.fit("y ~ x + at", frame)
    assert model.coef == approximate({"Intercept": -19723, "x": 1, "at": 1}) and "decimal comma" in " ".join(
        model.notes
    )
    assert sorted(row.prediction for row in model.predict(frame).collect()) == approximate([1.5, 2.5, 3.5, 5.25])
