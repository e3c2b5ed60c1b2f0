"""Fits of tables in memory, beside a bare X.T @ X and the peers. Usage: memory.py [SECTION...]"""

import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import statsmodels.api as sm
import statsmodels.formula.api as smf
from common import QUICK, assert_results_agree, make_numeric_table, print_timings, scale_row_count, time_jobs
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import leastwise as lw
from leastwise.design.binding import bind_formula
from leastwise.sufficient_statistics.accumulation import compute_sufficient_statistics


def split_arrays(frame):
    return frame.drop("y").to_numpy(), frame["y"].to_numpy()


def fit_slopes(frame, formula="y ~ .", column="estimate", **options):
    return lw.fit(formula, frame, **options).coefficients()[column][1:]


def plain():
    for rows, columns in ((10_000_000, 10), (1_000_000, 100), (50_000, 1_000)):
        least_squares(make_numeric_table(scale_row_count(rows), columns))


def least_squares(frame):
    X, y = split_arrays(frame)
    rival = polars_ds.lin_reg(
        *frame.columns[:-1], target="y", add_bias=True, singular_x_tol=0
    )  # by default it gives up
    times, answers = time_jobs(
        {
            "X.T @ X": lambda: X.T @ X,
            "leastwise": lambda: fit_slopes(frame),
            "polars-ds": lambda: frame.select(rival).item()[:-1],
            "scikit-learn": lambda: linear_model.LinearRegression().fit(X, y).coef_,
            "statsmodels": lambda: sm.OLS(y, sm.add_constant(X)).fit().params[1:],
        }
    )
    del answers["X.T @ X"]
    assert_results_agree(answers)
    tracemalloc.start()
    fit_slopes(frame)
    added = (tracemalloc.get_traced_memory()[1]) / 1e6
    tracemalloc.stop()
    print_timings(
        f"Least squares, {len(X):,} x {X.shape[1]:,} (with the memory that it adds)", times, {"leastwise": added}
    )


def category():
    frame = make_numeric_table(scale_row_count(2_000_000), 10).with_columns(
        g="level" + (pl.int_range(pl.len()).hash(0) % 500).cast(pl.String)
    )
    jobs = {"without": partial(fit_slopes, frame, "y ~ . - g"), "with": partial(fit_slopes, frame)}
    jobs |= {"HC1": partial(fit_slopes, frame, se="HC1"), "check": partial(lw.fit("y ~ .", frame).check, frame)}
    print_timings(f"A text column of 500 levels, {len(frame):,} x 10", time_jobs(jobs)[0])
    if QUICK:
        return
    frame = frame[:200_000].with_columns(g="level" + (pl.int_range(pl.len()).hash(0) % 4_900).cast(pl.String))
    jobs = {"fit": partial(fit_slopes, frame), "check": partial(lw.fit("y ~ .", frame).check, frame)}
    print_timings("A text column of 4,900 levels, 200,000 x 10", time_jobs(jobs)[0])


def extended():
    reader = lw.source(make_numeric_table(scale_row_count(1_000_000), 100)).read(lambda reader: reader)
    one_pass = partial(compute_sufficient_statistics, bind_formula("y ~ .", reader), reader)
    print_timings(
        f"One pass, {reader.row_count:,} x 100",
        time_jobs({"plain": partial(one_pass, False), "extended": partial(one_pass, True)})[0],
    )
    frame = make_numeric_table(20_000, 1_999).with_columns(twin=pl.col("x0") + pl.col("x1"))
    X = split_arrays(frame)[0]
    times, answers = time_jobs({"X.T @ X": lambda: X.T @ X, "leastwise": lambda: fit_slopes(frame)}, budget=30)
    assert answers["leastwise"].is_null().arg_true().to_list() == [1_999]
    print_timings("One redundant column, 20,000 x 2,000", times)


def training():
    whole = make_numeric_table(scale_row_count(1_100_000), 100, useful=0.3)
    frame, new = whole[: scale_row_count(1_000_000)], whole[scale_row_count(1_000_000) :]
    X_new, y_new = split_arrays(new)
    X, y = split_arrays(frame)
    for solver, name, estimator in (
        (lw.Lasso(), "LassoCV(cv=10)", linear_model.LassoCV(cv=10)),
        (lw.GradientDescent(), "SGDRegressor", linear_model.SGDRegressor(random_state=0)),
    ):
        rival = make_pipeline(StandardScaler(), estimator)  # as leastwise scales the columns itself
        times, fits = time_jobs(
            {"leastwise": partial(lw.fit, "y ~ .", frame, solver=solver), name: partial(rival.fit, X, y)}
        )
        errors = {
            "leastwise": fits["leastwise"].evaluate(new).rmse,
            name: np.sqrt(np.mean((rival.predict(X_new) - y_new) ** 2)),
        }
        assert_results_agree(errors, 1e-3 if solver.requires_tuning else 5e-2)
        print_timings(
            f"{type(solver).__name__}, {len(frame):,} x 100; held-out RMSE "
            + ", ".join(f"{each:.5f}" for each in errors.values()),
            times,
        )


def validation():
    frame, others = make_numeric_table(scale_row_count(1_000_000), 10), " + ".join(f"x{i}" for i in range(1, 10))
    jobs = {first: partial(lw.fit, f"y ~ {first} + {others}", frame, cv=100) for first in ("x0", "scale(x0)")}
    print_timings(f"100 folds, {len(frame):,} x 10", time_jobs(jobs)[0])
    lasso = partial(lw.fit, "y ~ .", make_numeric_table(5_000, 100, useful=0.3), solver=lw.Lasso())
    print_timings(
        "A tuned lasso, 5,000 x 100", time_jobs({f"{cv} folds": partial(lasso, cv=cv) for cv in (10, 30, 100)}, 1)[0]
    )


def textbook():
    frame = make_numeric_table(1_000, 5)
    rows, rate, steps = frame.rows(), 0.01, 1_000

    def loop():
        weights = [0.0] * 6
        for _ in range(steps):
            gradient = [0.0] * 6
            for *features, target in rows:
                error = weights[0] + sum(w * x for w, x in zip(weights[1:], features, strict=True)) - target
                for j, x in enumerate([1.0, *features]):
                    gradient[j] += error * x / len(rows)
            weights = [w - rate * g for w, g in zip(weights, gradient, strict=True)]
        return weights[1:]

    solver = lw.GradientDescent(rate, "none", steps, tolerance=0)
    times, answers = time_jobs({"leastwise": partial(fit_slopes, frame, solver=solver), "Python loop": loop})
    assert_results_agree(answers, 1e-9)
    print_timings("1,000 textbook steps, 1,000 x 5", times)


def robust():
    frame = make_numeric_table(scale_row_count(1_000_000), 100)
    (X, y), groups = split_arrays(frame), np.random.default_rng(0).integers(0, 1_000, len(frame))
    X, grouped = sm.add_constant(X), frame.with_columns(g=groups)
    for title, leastwise_result, reference_result in (
        ("HC3", partial(fit_slopes, frame, se="HC3"), {"cov_type": "HC3"}),
        (
            "1,000 clusters",
            partial(fit_slopes, grouped, cluster="g"),
            {"cov_type": "cluster", "cov_kwds": {"groups": groups}},
        ),
    ):
        jobs = {
            "leastwise": partial(leastwise_result, column="std_error"),
            "statsmodels": lambda kind=reference_result: sm.OLS(y, X).fit(**kind).bse[1:],
        }
        times, answers = time_jobs(jobs, budget=20)
        assert_results_agree(answers)
        print_timings(f"{title}, {len(frame):,} x 100", times)


def small():
    frame = pl.read_csv(Path(__file__).parents[1] / "examples/houses.csv").head(500).to_pandas()
    formula, row = "price ~ area + bedrooms + age + central_air", frame.head(1)
    leastwise_result, reference_result = lw.fit(formula, frame), smf.ols(formula, frame).fit()
    assert_results_agree(
        {"leastwise": leastwise_result.predict(row)["prediction"], "statsmodels": reference_result.predict(row)}
    )
    for title, jobs in {
        "A fit of 500 rows": {
            "statsmodels": lambda: smf.ols(formula, frame).fit().pvalues,
            "leastwise": lambda: lw.fit(formula, frame).coefficients(),
        },
        "A prediction for one row": {
            "statsmodels": lambda: reference_result.predict(row),
            "leastwise": lambda: leastwise_result.predict(row),
        },
    }.items():
        times = time_jobs({name: lambda job=job: [job() for _ in range(100)] for name, job in jobs.items()})[0]
        print_timings(f"{title}, from pandas, warm", {name: seconds / 100 for name, seconds in times.items()})


if __name__ == "__main__":
    for section in (plain, category, extended, training, validation, textbook, robust, small):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
