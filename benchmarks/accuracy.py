"""Correct digits in the worst coefficient of NIST's linear problems. Usage: accuracy.py FOLDER_OF_DAT_FILES"""

import math
import re
import sys
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import leastwise as lw


def read_problem(path):
    """Return the certified coefficients by number, and the data, whose first column is the target."""
    text = path.read_text()
    certified = {int(i): Fraction(value) for i, value in re.findall(r"^\s*B(\d+)\s+(\S+)\s+\S+\s*$", text, re.M)}
    return certified, np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:])


def count_correct_digits(estimates, certified):
    if any(each is None or math.isnan(each) for each in estimates):
        return 0.0
    worst = max(
        abs(Fraction(actual) / expected - 1) for actual, expected in zip(estimates, certified.values(), strict=True)
    )
    return max(0.0, -math.log10(max(worst, 1e-15)))


def solve_problem(certified, data):
    y, raw, intercept = data[:, 0], data[:, 1:], 0 in certified
    powers = range(1, max(certified) + 1)
    X = raw if raw.shape[1] > 1 else raw ** np.array(powers)
    right = "." if raw.shape[1] > 1 else f"poly(column_0, degree={len(powers)})"
    frame, fitted = pl.DataFrame(X).with_columns(y=y), LinearRegression(fit_intercept=intercept).fit(X, y)
    rival = frame.select(polars_ds.lin_reg(*frame.columns[:-1], target="y", add_bias=intercept, singular_x_tol=0))
    return {
        "leastwise": list(lw.fit(f"y ~ {intercept:d} + {right}", pl.DataFrame(raw).with_columns(y=y)).coef.values()),
        "statsmodels": sm.OLS(y, sm.add_constant(X) if intercept else X).fit().params,
        "scikit-learn": [*[fitted.intercept_] * intercept, *fitted.coef_],
        "polars-ds": np.roll(rival.item().to_numpy(), intercept),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for i, path in enumerate(sorted(Path(sys.argv[1]).glob("*.dat"))):
        certified, data = read_problem(path)
        answers = solve_problem(certified, data)
        if not i:
            print(" " * 10, *(f"{name:>13}" for name in answers))
        print(f"{path.stem:<10}", *(f"{count_correct_digits(each, certified):13.1f}" for each in answers.values()))
