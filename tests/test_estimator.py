import subprocess
import sys
import tracemalloc

import array_api_strict as strict
import numpy as np
import polars as pl
import pytest
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import approximate, assert_same_fit

import leastwise as lw


def make_sample(rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(3, 2, (rows, columns))
    return X, X.sum(axis=1) + rng.normal(size=rows), rng.integers(0, 4, rows).astype(float)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_contract():
    results = check_estimator(lw.LinearRegression())
    assert sum(each["status"] == "passed" for each in results) > 40


@pytest.mark.parametrize("intercept", [True, False])
def test_matches_scikit_learn(intercept):
    leastwise_result, reference_result = (
        kind(fit_intercept=intercept).fit(*make_sample(90, 4))
        for kind in (lw.LinearRegression, linear_model.LinearRegression)
    )
    assert [leastwise_result.intercept_, *leastwise_result.coef_] == approximate(
        [reference_result.intercept_, *reference_result.coef_]
    )


def test_too_few_rows_give_the_minimum_norm_fit():
    X, y, _ = make_sample(6, 20)
    with pytest.warns(UserWarning, match="minimum-norm"):
        assert lw.LinearRegression().fit(X, y).coef_ == approximate(np.linalg.pinv(X - X.mean(axis=0), rtol=1e-10) @ y)


def test_frames_give_their_names_to_the_model(shop):
    for X in (shop.select("x", "z"), shop.select("x", "z").to_pandas()):
        assert_same_fit(lw.LinearRegression().fit(X, shop["y"]).model_, lw.fit("y ~ x + z", shop))


@pytest.mark.filterwarnings("ignore:The rows are too few")
def test_partial_fit_equals_one_fit():
    X, y, w = make_sample(90, 4)
    w[:2] = 1
    growing = lw.LinearRegression().partial_fit(X[:2], y[:2]).partial_fit(X[2:], y[2:], w[2:])
    assert_same_fit(growing.model_, lw.LinearRegression().fit(X, y, w).model_)


def test_in_a_pipeline_and_a_grid_search():
    grid = {"linearregression__solver": [lw.Ridge(1e4), lw.Lasso(), lw.Subset()]}
    search = GridSearchCV(make_pipeline(StandardScaler(), lw.LinearRegression()), grid, error_score="raise").fit(
        *make_sample(90, 4)[:2]
    )
    assert search.best_score_ > 0.9 and search.best_params_["linearregression__solver"] != lw.Ridge(1e4)


def test_arrays_are_not_copied_whole(monkeypatch):
    monkeypatch.setattr("leastwise.sources.arrays.get_cpu_count", lambda: 2)
    X, y, _ = make_sample(400_000, 40)
    X, estimator = X.astype(np.float32), lw.LinearRegression()
    tracemalloc.start()
    estimator.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * X.nbytes


@pytest.mark.parametrize(("rows", "solver"), [(90, None), (200_000, None), (90, lw.Lasso())])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_arrays_on_another_device(rows, solver, dtype):
    X, y, w = make_sample(rows, 4)
    X, device = X.astype(dtype), strict.Device("device1")
    there = lw.LinearRegression(solver=solver).fit(*(strict.asarray(each, device=device) for each in (X, y, w)))
    assert_same_fit(there.model_, lw.LinearRegression(solver=solver).fit(X, y, w).model_)
    assert there.predict(strict.asarray(X, device=device)).device == device


def test_a_fit_imports_nothing_heavy():
    program = "import sys, leastwise as lw; print(lw.fit('y ~ x', {'x': [1, 2, 4], 'y': [1, 3, 4]}), *sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, encoding="utf-8", check=True
    ).stdout.split()
    assert "polars" in words and not {"sklearn", "pandas", "matplotlib", "scipy.stats", "sqlglot"} & set(words)
    assert not {"leastwise.auto", "leastwise.analysis.residuals", "leastwise.storage"} & set(words)


@pytest.mark.parametrize("weighted", [False, True])
def test_score_on_another_device(weighted):
    X, y, w = make_sample(90, 4)
    arrays = (X, y, w) if weighted else (X, y)
    there = [strict.asarray(each, device=strict.Device("device1")) for each in arrays]
    expected = linear_model.LinearRegression().fit(*arrays).score(*arrays)
    assert lw.LinearRegression().fit(*there).score(*there) == approximate(expected)


def test_a_grid_search_tunes_the_solver():
    X, y, _ = make_sample(60, 4)
    alphas, start = [0.1, 10, 1000], lw.Ridge()
    leastwise_result = GridSearchCV(
        make_pipeline(lw.LinearRegression(solver=start)), {"linearregression__solver__alpha": alphas}
    )
    reference_result = GridSearchCV(make_pipeline(StandardScaler(), linear_model.Ridge()), {"ridge__alpha": alphas})
    scores = [
        search.fit(X, y).cv_results_["mean_test_score"].tolist() for search in (leastwise_result, reference_result)
    ]
    assert scores[0] == approximate(scores[1])
    assert start.alpha is None
    assert lw.LinearRegression(solver=lw.Lasso(2)).get_params()["solver__alpha"] == 2
    with pytest.raises(ValueError, match="LeastSquares has no setting 'alpha'"):
        lw.LinearRegression().set_params(solver__alpha=1)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_failed_fit_changes_nothing(shop, method):
    X, y = shop.select("x", "z"), shop["y"].to_numpy()
    invalid_X = shop.select("x", "z", w=pl.lit(np.nan))
    estimator = lw.LinearRegression()
    with pytest.raises(ValueError, match="NaN"):
        getattr(estimator, method)(invalid_X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    estimator.fit(X, y)
    with pytest.raises(ValueError, match="NaN|feature names"):
        getattr(estimator, method)(invalid_X, y)
    assert estimator.predict(X) == pytest.approx(linear_model.LinearRegression().fit(X, y).predict(X), rel=1e-10)
    assert not hasattr(estimator.fit(X.to_numpy(), y), "feature_names_in_")


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_an_invalid_setting_fails_only_its_own_fits():
    X, y, _ = make_sample(60, 4)
    leastwise_result = GridSearchCV(lw.LinearRegression(solver=lw.Ridge()), {"solver__alpha": [-1, 10]})
    reference_result = GridSearchCV(make_pipeline(StandardScaler(), linear_model.Ridge()), {"ridge__alpha": [-1, 10]})
    with pytest.warns(FitFailedWarning):
        actual, expected = (
            search.fit(X, y).cv_results_["mean_test_score"] for search in (leastwise_result, reference_result)
        )
    assert np.isnan(actual[0]) and actual == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fit_intercept", "False"),
        ("fit_intercept", None),
        ("solver", "ridge"),
        ("solver__alpha", -1),
        ("solver__alpha", "1"),
    ],
)
def test_parameters_are_validated_by_fit(method, name, value):
    X, y, _ = make_sample(60, 4)
    estimator = lw.LinearRegression(solver=lw.Ridge(1)).fit(X, y).set_params(**{name: value})
    assert clone(estimator).get_params()[name] == value
    with pytest.raises(lw.LeastwiseError, match=name.removeprefix("solver__")):
        getattr(estimator, method)(X, y)


def test_partial_fit_refuses_changed_parameters():
    X, y, _ = make_sample(60, 4)
    estimator = lw.LinearRegression(solver=lw.LeastSquares(bounds={"x0": (0, 0.5)})).partial_fit(X, y).partial_fit(X, y)
    with pytest.raises(lw.LeastwiseError, match="changed since the first call"):
        estimator.set_params(fit_intercept=False).partial_fit(X, y)
