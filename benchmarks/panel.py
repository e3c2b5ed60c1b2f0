"""Absorbed effects beside fixest and pyfixest. Usage: panel.py [SECTION...]

pyfixest has no build for Python 3.15, so it runs in another interpreter: set PYFIXEST_PYTHON to one that has it.
fixest needs R with the packages fixest and data.table; set RSCRIPT if Rscript is not on the path.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
from common import DATA, assert_results_agree, print_timings, time_jobs
from files import make_cli_job

import leastwise as lw

WORKERS, FIRMS, YEARS = 500_000, 22_000, 10
FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 | worker + firm + year"
PEER_TIMEOUT_SECONDS = 90  # seconds that a peer is given, loading the data included
# Each peer is timed inside its own process, once its data is loaded, and prints its seconds, slopes and errors.
FIXEST = f"""
suppressMessages({{library(fixest); library(data.table)}}); setFixest_nthreads(0); rows <- fread(commandArgs(TRUE)[1])
seconds <- system.time({{fit <- feols({FORMULA}, rows, cluster = ~worker, notes = FALSE); errors <- se(fit)}})[[3]]
cat("[", paste(format(c(seconds, coef(fit), errors), digits = 17), collapse = ","), "]")
"""
PYFIXEST = f"""
import sys, time, pandas, pyfixest; rows = pandas.read_csv(sys.argv[1], engine="pyarrow")
fit = lambda rows: pyfixest.feols("{FORMULA}", rows, vcov={{"CRV1": "worker"}})
fit(rows.head(20_000).assign(firm=lambda rows: rows.firm % 50)); start = time.perf_counter(); model = fit(rows)
print([time.perf_counter() - start, *model.coef().tolist(), *model.se().tolist()])
"""


def assign_firms(pattern, rng):
    """Return each worker's firm in each year."""
    if pattern == "drawn at random":
        return rng.integers(0, FIRMS, (WORKERS, YEARS))
    if pattern == "dealt in turn":
        return (np.arange(WORKERS)[:, None] + np.arange(YEARS)) % FIRMS
    sizes = rng.lognormal(0, 1.5, FIRMS)
    offers = rng.choice(FIRMS, (WORKERS, YEARS), p=sizes / sizes.sum())
    last_move = np.maximum.accumulate(np.arange(YEARS) * (rng.random((WORKERS, YEARS)) < 0.05), axis=1)
    return np.take_along_axis(offers, last_move, axis=1)


def make_panel(pattern, seed=0):
    """The seed draws the numbers, and not the firms."""
    firm, rng = assign_firms(pattern, np.random.default_rng(0)).ravel(), np.random.default_rng(seed + 1)
    worker, year = np.repeat(np.arange(WORKERS), YEARS), np.tile(np.arange(2001, 2001 + YEARS), WORKERS)
    effects = rng.normal(size=WORKERS)[worker] + rng.normal(size=FIRMS)[firm] + year / 10
    x = rng.normal(size=(5, len(worker))) + effects / 2
    y = np.arange(1, 6) @ x + effects + rng.normal(size=len(worker))
    numbers = {f"x{i}": each for i, each in enumerate(x)} | {"y": y}
    return pl.DataFrame({"worker": worker, "firm": firm, "year": year} | numbers).with_columns(
        pl.col(pl.Float64).round(5)
    )


def run_peer(name, command):
    try:
        printed = subprocess.run(
            command, capture_output=True, text=True, timeout=PEER_TIMEOUT_SECONDS, check=True
        ).stdout
    except subprocess.TimeoutExpired:
        print(f"{name} gave no answer to the next in {PEER_TIMEOUT_SECONDS} s")
        return None
    return json.loads(printed)


def fit_estimates(rows):
    table = lw.fit(FORMULA, rows, cluster="worker").coefficients()
    return [*table["estimate"], *table["std_error"]]


def speed():
    DATA.mkdir(exist_ok=True)
    path, rscript = DATA / "panel.csv", shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    peers = {}
    if python := os.environ.get("PYFIXEST_PYTHON"):
        peers["pyfixest"] = [python, "-c", PYFIXEST, path]
    if rscript:
        peers["fixest"] = [rscript, "-e", FIXEST, path]
    for pattern in ("drawn at random", "kept for years", "dealt in turn"):
        rows = make_panel(pattern)
        rows.write_csv(path)
        times, answers = time_jobs({"leastwise": partial(fit_estimates, rows)})
        for name, command in peers.items():
            if printed := run_peer(name, command):
                times[name], *answers[name] = printed
        assert_results_agree(answers, 1e-3)
        print_timings(f"5M rows, with firms {pattern}", times)
    path.unlink()


def growth():
    """Ten times the rows, with the same levels and pairs."""
    DATA.mkdir(exist_ok=True)
    paths = {f"{5 * copies}M rows": [DATA / f"panel-{i}.parquet" for i in range(copies)] for copies in (1, 10)}
    for seed, path in enumerate(paths["50M rows"]):
        make_panel("kept for years", seed).write_parquet(path)
    model = DATA / "model.json"
    jobs = {
        name: make_cli_job("fit", *files, FORMULA, "--cluster", "worker", "--save", model)
        for name, files in paths.items()
    }
    times, results = time_jobs(jobs, rounds=1)
    title = f"From Parquet; the model file has {model.stat().st_size / 1e6:.1f} MB"
    print_timings(title, times, {name: peak for name, (_, peak) in results.items()})
    for path in paths["50M rows"]:
        path.unlink()


if __name__ == "__main__":
    for section in (speed, growth):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
