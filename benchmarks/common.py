"""Data, timing and printing that the benchmarks share."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import polars as pl

DATA = Path(__file__).parent / "data"
QUICK = bool(os.environ.get("QUICK"))


def scale_row_count(rows: int) -> int:
    """A quick run has a tenth of the rows. It shows that the benchmarks work, and its ratios only roughly."""
    return rows // 10 if QUICK else rows


def make_numeric_table(rows: int, columns: int, seed: int = 0, useful: float = 1.0) -> pl.DataFrame:
    """Return columns x0, x1, ... with assorted means and spreads, and a target y that the first `useful` share make."""
    rng = np.random.default_rng(seed)
    frame, target = {}, rng.normal(size=rows)
    for i in range(columns):
        values = rng.normal(size=rows)
        target += values * rng.normal() * (i < useful * columns)
        frame[f"x{i}"] = values * rng.uniform(0.5, 2) + rng.uniform(-5, 5)
    return pl.DataFrame(frame | {"y": target})


def get_table_file(rows: int, suffix: str) -> Path:
    """Return a file of 20 numbers, a 25-level category g and a target, making it if need be."""
    path = DATA / f"rows-{rows}.{suffix}"
    if not path.exists():
        DATA.mkdir(exist_ok=True)
        level = pl.int_range(pl.len()).hash(1) % 25
        block = make_numeric_table(min(rows, 1_000_000), 20).with_columns(
            g="level" + level.cast(pl.String), y=pl.col("y") + level / 10
        )
        blocks = pl.concat([block.with_columns(pl.col(pl.Float64).round(5)).lazy()] * (rows // len(block)))
        draft = path.with_suffix(".draft")
        (blocks.sink_csv if suffix == "csv" else blocks.sink_parquet)(draft)
        draft.rename(path)
    return path


def time_jobs(jobs: Mapping[str, Callable[[], object]], rounds: int = 3, budget: float = 12) -> tuple[dict, dict]:
    """Run the jobs in turn, each until its rounds or seconds are spent. Return best times and last results.

    In each round a job runs twice. An allocator keeps freed memory only briefly, so a first run pays for fresh pages.
    """
    times, results = {name: [] for name in jobs}, {}
    for _ in range(1 if QUICK else rounds):
        for name, job in jobs.items():
            time.sleep(0.2)  # idle BLAS threads spin for a while, which would slow the next job
            for _ in range(1 if rounds == 1 else 2):
                if sum(times[name]) < budget:
                    start = time.perf_counter()
                    results[name] = job()
                    times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}, results


def print_timings(title: str, times: Mapping[str, float], peaks: Mapping[str, float] | None = None) -> None:
    """Print each time, and its ratio to the first."""
    print(f"\n{title}")
    for name, seconds in times.items():
        memory = f"{peaks[name]:8,.0f} MB" if peaks and name in peaks else ""
        print(f"  {name:<34}{seconds:10.4g} s{seconds / next(iter(times.values())):9.2f}x{memory}", flush=True)


def assert_results_agree(answers: Mapping[str, object], tolerance: float = 1e-6) -> None:
    first = np.asarray(next(iter(answers.values())), float)
    for name, answer in answers.items():
        np.testing.assert_allclose(
            np.asarray(answer, float), first, rtol=tolerance, atol=tolerance * 1e-2, err_msg=name
        )
