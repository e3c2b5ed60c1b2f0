"""A fit for each of 20,000 groups, and rolling fits, beside their peers."""

from functools import partial

import numpy as np
import polars_ds
from common import assert_results_agree, make_numeric_table, print_timings, scale_row_count, time_jobs
from statsmodels.regression.rolling import RollingOLS

import leastwise as lw

GROUPS, COLUMNS = scale_row_count(20_000), [f"x{i}" for i in range(5)]
FORMULA = "y ~ " + " + ".join(COLUMNS)
LONG_ROWS, SLOW_ROWS = scale_row_count(1_000_000), scale_row_count(100_000)  # the second for statsmodels


def fit_groups(rows):
    return lw.fit(FORMULA, rows, by="shop").coefficients().filter(term="x0")["estimate"]


def fit_groups_in_polars_ds(rows):
    fits = rows.group_by("shop").agg(fit=polars_ds.lin_reg(*COLUMNS, target="y", add_bias=True))
    return fits.sort("shop")["fit"].list.first()


def fit_rolling(rows, window):
    return lw.rolling(FORMULA, rows, window=window, time=False)["x0"][-1]


def fit_rolling_in_polars_ds(rows, window):
    fits = rows.select(fit=polars_ds.rolling_lin_reg(*COLUMNS, target="y", add_bias=True, window_size=window))
    return fits["fit"].struct.field("coeffs")[-1][0]


def fit_rolling_in_statsmodels(rows, window):
    columns = rows.select(*COLUMNS, one=1.0).to_numpy()
    return RollingOLS(rows["y"].to_numpy(), columns, window).fit(params_only=True).params[-1, 0]


def main():
    shops = np.random.default_rng(1).integers(0, GROUPS, scale_row_count(5_000_000))
    rows = make_numeric_table(len(shops), len(COLUMNS)).with_columns(shop=shops)
    for order, table in {"shuffled": rows, "sorted by group": rows.sort("shop")}.items():
        jobs = {"leastwise, with errors": fit_groups, "polars-ds, without": fit_groups_in_polars_ds}
        times, answers = time_jobs({name: partial(job, table) for name, job in jobs.items()})
        assert_results_agree(answers)
        print_timings(f"{GROUPS:,} groups in {len(rows):,} x 5, {order}", times)

    peers = {"leastwise, with errors": fit_rolling, "polars-ds, without": fit_rolling_in_polars_ds}
    for window in (20, 250, 10_000, LONG_ROWS // 2):
        times, answers = time_jobs({name: partial(job, rows[:LONG_ROWS], window) for name, job in peers.items()})
        assert_results_agree(answers)
        print_timings(f"A window of {window:,} along {LONG_ROWS:,} x 5", times)
    peers["statsmodels, without"] = fit_rolling_in_statsmodels
    times, answers = time_jobs({name: partial(job, rows[:SLOW_ROWS], 250) for name, job in peers.items()})
    assert_results_agree(answers)
    print_timings(f"A window of 250 along {SLOW_ROWS:,} x 5", times)


if __name__ == "__main__":
    main()
