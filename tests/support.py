"""Helpers, and an exact oracle that shares no code with leastwise."""

import datetime as dt
import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter

ROOT = Path(__file__).parents[1]
HOUSES = ROOT / "examples/houses.csv"
REFERENCE = ROOT / "tests/reference"
DATA = REFERENCE / "data"


def skip_unless(available, what):
    """Skip without an outside program, except where .ci/run has promised them all."""
    if not available:
        (pytest.fail if os.environ.get("LEASTWISE_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


def read_answer(name):
    return json.loads((REFERENCE / f"answers/{name}.json").read_text(encoding="utf-8"))


def approximate(expected, rel=1e-9, floor=0.0):
    if isinstance(expected, dict):
        return {key: approximate(value, rel, floor) for key, value in expected.items()}
    if isinstance(expected, list | tuple):
        return type(expected)(approximate(value, rel, floor) for value in expected)
    return expected if expected is None or isinstance(expected, str) else pytest.approx(expected, rel=rel, abs=floor)


def index_by_term(table, column):
    return dict(zip(table["term"], table[column], strict=True))


def assert_same_fit(model, other, rel=1e-10):
    assert model.stats.n == other.stats.n
    assert list(model.coef) == list(other.coef)
    for column in ("estimate", "std_error"):
        assert index_by_term(model.coefficients(), column) == approximate(
            index_by_term(other.coefficients(), column), rel
        )


def add_missing_values(frame, **every):
    """Blank every k-th value of each named column."""
    row = pl.int_range(pl.len())
    return frame.with_columns(pl.when(row % k != 1).then(name).alias(name) for name, k in every.items())


def write_file(directory, content, name="table.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def format_delimited(rows, separator=","):
    return "".join(separator.join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)


def write_workbook(path, rows, change=None, **options):
    """Write rows to a sheet, and let `change(book, sheet)` do more to it."""
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd", **options}) as book:
        sheet = book.add_worksheet()
        for i, row in enumerate(rows):
            sheet.write_row(i, 0, row)
        if change:
            change(book, sheet)
    return path


def solve_least_squares(target, *columns):
    """NumPy's coefficients, the intercept first."""
    matrix = np.column_stack([np.ones(len(target)), *columns]).astype(float)
    return np.linalg.lstsq(matrix, np.asarray(target, float))[0].tolist()


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "leastwise", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


class Exact:
    """Weighted least squares in rational arithmetic. `repeats` counts each row several times."""

    def __init__(self, rows, target, weights=None, repeats=None):
        self.x = np.array([[Fraction(value) for value in row] for row in rows])
        y = np.array([Fraction(value) for value in target])
        repeats = [1] * len(y) if repeats is None else repeats
        self.w = np.array([Fraction(w) * k for w, k in zip(weights or [1] * len(y), repeats, strict=True)])
        size = self.x.shape[1]
        work = np.hstack([(self.x.T * self.w) @ self.x, np.eye(size, dtype=int).astype(object)])
        for i in range(size):
            work[i] /= work[i, i]
            for j in set(range(size)) - {i}:
                work[j] -= work[j, i] * work[i]
        self.inverse = work[:, size:]
        beta = self.inverse @ (self.x.T @ (self.w * y))
        self.residuals = y - self.x @ beta
        self.variance = self.w @ self.residuals**2 / (sum(repeats) - size)
        self.coef = list(map(float, beta))
        self.se = [float(self.variance * each) ** 0.5 for each in np.diag(self.inverse)]

    def leverages(self):
        return ((self.x @ self.inverse) * self.x).sum(axis=1) * self.w

    def sandwich(self, factors, groups=None):
        """Return standard errors from scores x * factor, summed by group."""
        scores = (self.x @ self.inverse) * factors[:, None]
        if groups is not None:
            scores = np.array([scores[groups == each].sum(axis=0) for each in set(groups)])
        return [float(each) ** 0.5 for each in (scores**2).sum(axis=0)]


class Database:
    """Call it to score rows by a model's exported query. Keywords give a column another SQL type."""

    def __init__(self, dialect, cursor):
        self.dialect, self.cursor = dialect, cursor

    def __call__(self, model, rows, name="prediction", **types):
        self.fill(rows, **types)
        return [row[-1] for row in self.run(model.to_sql("new rows", self.dialect, name=name) + " ORDER BY i")]

    def run(self, query):
        return self.cursor.execute(query).fetchall()

    def fill(self, rows, **types):
        rows = rows.with_columns(i=pl.int_range(pl.len()))
        usual = {pl.Float64: "DOUBLE PRECISION", pl.Float32: "REAL", pl.Int64: "INTEGER", pl.String: "TEXT"}
        usual |= {pl.Date: "DATE", pl.Time: "TIME", pl.Datetime: "TIMESTAMP", pl.Boolean: "BOOLEAN"}
        types = {name: usual[kind.base_type()] for name, kind in rows.schema.items()} | types
        columns = ", ".join('"' + name.replace('"', '""') + f'" {kind}' for name, kind in types.items())
        self.cursor.execute(f'CREATE TEMPORARY TABLE "new rows" ({columns})')
        values = [[str(v) if isinstance(v, dt.date | dt.time) else v for v in row] for row in rows.rows()]
        marks = ", ".join(["%s" if self.dialect == "postgres" else "?"] * rows.width)
        self.cursor.executemany(f'INSERT INTO "new rows" VALUES ({marks})', values)
