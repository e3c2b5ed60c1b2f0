"""Whole processes on files: time and peak memory. Usage: files.py [SECTION...]"""

import compileall
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import polars as pl
from common import (
    DATA,
    QUICK,
    assert_results_agree,
    get_table_file,
    make_numeric_table,
    print_timings,
    scale_row_count,
    time_jobs,
)
from matplotlib.figure import Figure

import leastwise

ROWS = scale_row_count(5_000_000)
FORMULA = "y ~ " + " + ".join([*(f"x{i}" for i in range(20)), "g"])
# Each program is given a path and a formula, and prints the slope of the formula's first term.
_START = "import sys; path, formula = sys.argv[1:]; kind = path.rpartition('.')[2]; first = formula.split()[2]\n"
_PANDAS = "import pandas as pd; data = getattr(pd, 'read_' + kind)(path)\n"
_POLARS = "import polars as pl; data = getattr(pl, 'scan_' + kind)(path)\n"
PROGRAMS = {
    "bare Polars scan": _POLARS
    + "data.select(pl.exclude('g').sum(), pl.col('g').n_unique()).collect(engine='streaming')",
    "polars-ds (no standard errors)": _POLARS
    + "import polars_ds; data = data.collect().to_dummies('g', drop_first=True)\n"
    "fit = polars_ds.lin_reg(*data.drop('y').columns, target='y', add_bias=True, singular_x_tol=0)\n"
    "print(data.select(fit).item()[0])",
    "pandas and scikit-learn": _PANDAS + "from sklearn.linear_model import LinearRegression; y = data.pop('y')\n"
    "print(LinearRegression().fit(pd.get_dummies(data, drop_first=True), y).coef_[0])",
    "pandas and statsmodels": _PANDAS + "import statsmodels.formula.api as smf; fit = smf.ols(formula, data).fit()\n"
    "print(fit.summary(), file=sys.stderr); print(fit.params[first])",
}
# A child's peak memory starts from its parent's, so a small go-between starts it.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run(*arguments):
    """Return what a Python process prints, and its peak memory in MB."""
    command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, *map(str, arguments)]
    printed, _, peak = (
        subprocess.run(command, check=True, capture_output=True, text=True).stdout.rstrip().rpartition("\n")
    )
    return printed, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def make_cli_job(*arguments):
    return partial(run, "-m", "leastwise", *arguments)


def compare_with_peers(title, path, formula, rivals):
    jobs = {name: partial(run, "-c", _START + PROGRAMS[name], path, formula) for name in rivals}
    first, *others = jobs.items()
    times, results = time_jobs(
        dict([first, ("leastwise", make_cli_job("fit", path, formula, "--json")), *others]), budget=25
    )
    slopes = {name: float(printed) for name, (printed, _) in results.items() if printed and name != "leastwise"}
    assert_results_agree({"leastwise": json.loads(results["leastwise"][0])["coefficients"][1]["estimate"], **slopes})
    print_timings(title, times, {name: peak for name, (_, peak) in results.items()})
    return times


def peers():
    figure = Figure((9, 2.6), layout="constrained")
    for axes, suffix in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("csv", "parquet"), strict=True):
        path = get_table_file(ROWS, suffix)
        title = (
            f"{ROWS / 1e6:g}M rows of {'CSV' if suffix == 'csv' else 'Parquet'}, {path.stat().st_size / 1e6:,.0f} MB"
        )
        times = compare_with_peers(title, path, FORMULA, PROGRAMS)
        bars = axes.barh(
            list(times), times.values(), color=["#2563a8" if name == "leastwise" else "#b8c2cc" for name in times]
        )
        axes.bar_label(bars, fmt=" %.1f s")
        axes.set(title=title, ylim=(len(times) - 0.5, -0.5), xticks=[], xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    if not QUICK:
        figure.savefig(Path(__file__).parents[1] / "docs/speed.png", dpi=110)


def growth():
    model = DATA / "model.json"
    for suffix in ("csv", "parquet"):
        paths = {f"{rows / 1e6:g}M rows": get_table_file(rows, suffix) for rows in (ROWS, 10 * ROWS)}
        for title, job in {
            "fit": lambda path: make_cli_job("fit", path, FORMULA, "--save", model),
            "fit --se HC3": lambda path: make_cli_job("fit", path, FORMULA, "--se", "HC3"),
            "predict": lambda path: make_cli_job("predict", model, path, "-o", DATA / f"scored{path.suffix}"),
        }.items():
            times, results = time_jobs({name: job(path) for name, path in paths.items()}, rounds=1)
            print_timings(f"{title}, {suffix}", times, {name: peak for name, (_, peak) in results.items()})
        os.remove(DATA / f"scored.{suffix}")
        os.remove(get_table_file(10 * ROWS, suffix))


def dataset():
    path = get_table_file(ROWS, "csv")
    options = {"plain": (), "HC3": ("--se", "HC3"), "5 folds": ("--cv", 5)}
    times, _ = time_jobs(
        {name: make_cli_job("fit", path, FORMULA, *flags) for name, flags in options.items()}, budget=20
    )
    print_timings(f"Later passes over {ROWS:,} rows of CSV", times)


def scoring():
    model = DATA / "model.json"
    for suffix in ("csv", "parquet"):
        path, scored = get_table_file(scale_row_count(2_000_000), suffix), DATA / f"scored.{suffix}"
        leastwise.fit(FORMULA, path).save(model)
        copy = f"import sys, polars; polars.scan_{suffix}(sys.argv[1]).sink_{suffix}(sys.argv[2])"
        jobs = {"Polars' read and write": partial(run, "-c", copy, path, scored)}
        print_timings(
            f"predict, {suffix}", time_jobs(jobs | {"leastwise": make_cli_job("predict", model, path, "-o", scored)})[0]
        )
        scored.unlink()


def many():
    rows, directory = make_numeric_table(scale_row_count(200_000), 6), DATA / "many"
    for suffix in ("csv", "parquet"):
        directory.mkdir(parents=True)
        parts = {f"part-{i:04}": each for i, each in enumerate(rows.iter_slices(200))}
        for name, each in (parts | {"whole": rows}).items():
            getattr(each, f"write_{suffix}")(directory / f"{name}.{suffix}")
        names = {"one file": "whole.*", f"{len(parts):,} files": "part-*"}
        times, _ = time_jobs(
            {title: partial(leastwise.fit, "y ~ .", directory / name) for title, name in names.items()}, 2
        )
        print_timings(f"The same rows as {suffix}", times)
        shutil.rmtree(directory)


def report():
    page = DATA / "report.html"
    times, results = time_jobs(
        {"leastwise": make_cli_job("fit", get_table_file(ROWS, "parquet"), FORMULA, "--report", page)}, rounds=1
    )
    print_timings(
        f"A report on {ROWS:,} rows of Parquet, of {page.stat().st_size / 1e6:.2f} MB",
        times,
        {"leastwise": results["leastwise"][1]},
    )
    ames = Path(__file__).parents[1] / "tests/reference/data/ames.csv"
    fit = partial(make_cli_job, "fit", ames, "--target", "price", "--report", page)
    print_timings(
        "A report on Ames", time_jobs({"least squares": fit(), "lasso": fit("--solver", "lasso")}, rounds=1)[0]
    )


def start():
    DATA.mkdir(exist_ok=True)
    pl.read_csv(Path(__file__).parents[1] / "examples/houses.csv").head(500).write_csv(DATA / "small.csv")
    formula = "price ~ area + bedrooms + age + quality"
    compare_with_peers("500 rows of CSV, with start-up", DATA / "small.csv", formula, ["pandas and statsmodels"])


if __name__ == "__main__":
    compileall.compile_dir(Path(leastwise.__file__).parent, quiet=1)
    for section in (peers, dataset, scoring, many, growth, report, start):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
