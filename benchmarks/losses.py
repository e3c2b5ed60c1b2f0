"""Huber and quantile fits of 5M x 10, with heavy-tailed errors of unequal spread, beside least squares."""

from functools import partial

import numpy as np
import polars as pl
from common import DATA, make_numeric_table, print_timings, scale_row_count, time_jobs
from files import make_cli_job

import leastwise as lw

ROWS = scale_row_count(5_000_000)
SOLVERS = {
    "least squares": (None, ()),
    "Huber": (lw.Huber(), ("--solver", "huber")),
    "the 0.9 quantile": (lw.Quantile(0.9), ("--solver", "quantile", "--quantile", "0.9")),
}


def fit_standard_errors(rows, solver):
    return lw.fit("y ~ .", rows, solver=solver).coefficients()["std_error"]


def main():
    rows, tails = make_numeric_table(ROWS, 10), pl.Series(np.random.default_rng(1).standard_t(2, ROWS))
    rows = rows.with_columns(y=pl.col("y") + tails * (1 + pl.col("x0").abs()))
    times, _ = time_jobs({name: partial(fit_standard_errors, rows, solver) for name, (solver, _) in SOLVERS.items()})
    print_timings("In memory, with standard errors", times)

    DATA.mkdir(exist_ok=True)
    for suffix, write in {"csv": partial(rows.write_csv, float_precision=5), "parquet": rows.write_parquet}.items():
        path = DATA / f"losses.{suffix}"
        write(path)
        times, results = time_jobs(
            {name: make_cli_job("fit", path, "y ~ .", *flags) for name, (_, flags) in SOLVERS.items()}, 1
        )
        print_timings(f"Whole processes, from {suffix}", times, {name: peak for name, (_, peak) in results.items()})
        path.unlink()


if __name__ == "__main__":
    main()
