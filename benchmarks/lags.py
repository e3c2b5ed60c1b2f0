"""What two lags add to a fit of 10M rows in 10,000 panels."""

from functools import partial

import numpy as np
import polars as pl
from common import DATA, assert_results_agree, make_numeric_table, print_timings, scale_row_count, time_jobs
from files import make_cli_job

import leastwise as lw

PANELS, PERIODS = scale_row_count(10_000), 1_000
PLAIN = "y ~ x0 + x1 + x2 + x3 + x4"
LAGGED = f"{PLAIN} + lag(y) + lag(y, 2)"


def fit_estimates(formula, rows, **options):
    return list(lw.fit(formula, rows, **options).coef.values())


def main():
    shop, week = np.divmod(np.arange(PANELS * PERIODS), PERIODS)
    rows = make_numeric_table(len(shop), 5).with_columns(shop=shop, week=week)
    orders = {"by panel": rows, "by time": rows.sort("week"), "shuffled": rows.sample(fraction=1, shuffle=True, seed=0)}
    DATA.mkdir(exist_ok=True)
    files = {order: DATA / f"lags-{i}.parquet" for i, order in enumerate(orders)}
    for order, path in files.items():
        orders[order].write_parquet(path)

    for title, sources in {"In memory": orders, "From Parquet": files}.items():
        jobs = {"no lags": partial(fit_estimates, PLAIN, sources["by panel"])}
        jobs |= {
            order: partial(fit_estimates, LAGGED, each, time="week", panel="shop") for order, each in sources.items()
        }
        times, answers = time_jobs(jobs)
        explicit = rows.with_columns(a=pl.col("y").shift(1).over("shop"), b=pl.col("y").shift(2).over("shop"))
        assert_results_agree(answers | {"no lags": fit_estimates(f"{PLAIN} + a + b", explicit)})
        print_timings(title, times)

    jobs = {"no lags": make_cli_job("fit", files["by panel"], PLAIN)}
    jobs |= {
        order: make_cli_job("fit", path, LAGGED, "--time", "week", "--panel", "shop") for order, path in files.items()
    }
    times, results = time_jobs(jobs, rounds=1)
    print_timings("Whole processes, from Parquet", times, {name: peak for name, (_, peak) in results.items()})
    for path in files.values():
        path.unlink()


if __name__ == "__main__":
    main()
