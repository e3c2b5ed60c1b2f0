"""The estimator on a CUDA GPU: its answers against NumPy's, and its time. Needs PyTorch and CuPy."""

from functools import partial

import cupy
import numpy as np
import torch
from common import assert_results_agree, print_timings, time_jobs

import leastwise as lw


def run_synchronized(job):
    result = job()
    torch.cuda.synchronize()
    return result


def fit_slopes(*arrays, **settings):
    return lw.LinearRegression(**settings).fit(*arrays).coef_


def check_answers():
    rng = np.random.default_rng(0)
    for rows in (500, 400_000):
        year, weights = rng.integers(1990, 2025, rows).astype(float), rng.integers(0, 4, rows).astype(float)
        cubic, plain = year[:, None] ** [1, 2, 3], rng.normal(5, 1, (rows, 8)).astype(np.float32)
        for X, solver in ((cubic, None), (plain, None), (plain, lw.Lasso())):
            arrays = X, np.sin(year / 6) + X[:, 0] + rng.normal(size=rows), weights
            places = {"NumPy": np.asarray, "PyTorch": partial(torch.as_tensor, device="cuda"), "CuPy": cupy.asarray}
            assert_results_agree(
                {name: fit_slopes(*map(put, arrays), solver=solver) for name, put in places.items()}, 1e-10
            )
    print("PyTorch and CuPy agree with NumPy to 1e-10.")


def compare_with_peers(rows, columns):
    X = torch.randn(rows, columns, dtype=torch.float64, device="cuda") + 1
    y = X.sum(dim=1) + torch.randn(rows, dtype=torch.float64, device="cuda")
    with_ones = torch.column_stack([X, torch.ones_like(y)])
    jobs = {
        "X.T @ X": lambda: X.T @ X,
        "leastwise, PyTorch": lambda: fit_slopes(X, y),
        "leastwise, CuPy": lambda: fit_slopes(cupy.from_dlpack(X), cupy.from_dlpack(y)),
        "torch.linalg.lstsq": lambda: torch.linalg.lstsq(with_ones, y[:, None]).solution[:-1, 0].cpu(),
    }
    times, answers = time_jobs({name: partial(run_synchronized, job) for name, job in jobs.items()})
    del answers["X.T @ X"]
    assert_results_agree(answers, 1e-10)
    print_timings(f"{torch.cuda.get_device_name()}, {rows:,} x {columns:,}", times)


if __name__ == "__main__":
    check_answers()
    for shape in ((1_000_000, 100), (10_000_000, 100), (1_000_000, 1_000)):
        compare_with_peers(*shape)
