"""Seeded tables that are clean, but resemble untidy ones. Run this file with a count to check that many."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import xlsxwriter

import leastwise as lw

FORMATS = ("frame", "pandas", "parquet", "csv", "xlsx")
LEVEL_SETS = (
    ("Poor", "Average", "Good"),
    ("Search", "Social Media", "Total", "Email"),
    ("Total", "Shell", "BP", "Eni", "Esso", "Q8", "Repsol", "Aral", "Jet", "Agip", "Avia", "Gulf"),
    ("All", "Some", "Few", "Both"),
    ("Min", "Mean", "Median", "Max"),
    ("Total knee replacement", "Arthroscopy", "Sum insured", "Overall care"),
    ("N", "S", "SE", "SD", "CV"),
    ("AA", "Aa", "aa"),
    ("*", "**", "***"),
    ("Source: A", "Note", "# 1", "Units"),
)
NUMBER_NAMES = (
    "x",
    "y",
    "day",
    "sold",
    "paid",
    "T",
    "week",
    "start",
    "BID",
    "total",
    "price",
    "n",
    "1850",
    "created_at",
)
LABEL_NAMES = ("name", "group", "rating", "Total")


def make_numbers(rng, row_count):
    generators = (
        lambda: rng.poisson(rng.choice([0.3, 1, 3, 30]), row_count),
        lambda: rng.integers(0, 2, row_count),
        lambda: rng.integers(1, 6, row_count),
        lambda: rng.choice([9, 19, 29, 99], row_count),
        lambda: rng.choice([49, 79, 129, 199, 249, 999], row_count),
        lambda: rng.choice([4.99, 9.98, 14.97, 19.96, 99.99], row_count),
        lambda: rng.choice([25, 50, 75, 100, 250], row_count),
        lambda: np.ceil(rng.pareto(1.1, row_count) + 0.01).astype(int),
        lambda: rng.lognormal(3, 2, row_count).round(2),
        lambda: rng.standard_t(2, row_count).round(3),
        lambda: rng.normal(0, 10, row_count),
        lambda: np.where(rng.random(row_count) < 0.1, rng.choice([-100, -1]), rng.uniform(0, 30, row_count).round(1)),
        lambda: rng.integers(30_000, 51_000, row_count),
        lambda: rng.integers(190_000, 210_000, row_count),
        lambda: rng.integers(1800, 2030, row_count),
        lambda: np.arange(1, row_count + 1) * rng.choice([1, 10]),
        lambda: np.resize([0, 10, 20, 30, 40, 100], row_count),
        lambda: np.resize(np.append(1, 2 ** np.arange(14)), row_count),
    )
    values = generators[rng.integers(len(generators))]()
    return np.sort(values) if rng.random() < 0.1 else values


def make_labels(rng, row_count):
    levels = LEVEL_SETS[rng.integers(len(LEVEL_SETS))]
    labels = rng.choice(levels, row_count).tolist()
    if rng.random() < 0.4:  # unique names, one of which is a statistic's
        labels = [f"S{index}" for index in range(row_count)]
        labels[rng.choice([0, -1, rng.integers(row_count)])] = rng.choice(["Total", "Average", "All", "Max"]).item()
    if rng.random() < 0.25:
        labels[rng.choice([0, -1, rng.integers(row_count)])] = None
    return labels


def make_table(seed):
    """Return a table, and the names of its number columns."""
    rng = np.random.default_rng(seed)
    row_count = rng.choice([5, 6, 8, 12, 30, 100, 400, 6_000], p=[0.12, 0.12, 0.13, 0.13, 0.25, 0.2, 0.045, 0.005])
    names = rng.choice(NUMBER_NAMES, rng.integers(2, 5), replace=False).tolist()
    columns = {name: make_numbers(rng, row_count) for name in names}
    if rng.random() < 0.3:  # an amount that follows a quantity
        columns[names[0]] = columns[names[1]] * rng.choice([5, 10], row_count if rng.random() < 0.5 else 1)
    label_names = rng.choice(LABEL_NAMES[: 3 if "total" in names else 4], rng.integers(0, 3), replace=False)
    columns = {name: make_labels(rng, row_count) for name in label_names.tolist()} | columns
    table = pl.DataFrame(columns)
    return table.select(rng.permutation(table.columns).tolist()) if rng.random() < 0.3 else table, names


def write_table(table, file_format, directory):
    if file_format in ("frame", "pandas"):
        return table if file_format == "frame" else table.to_pandas()
    path = directory / f"table.{file_format}"
    if file_format == "xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for index, row in enumerate([table.columns, *table.rows()]):
                sheet.write_row(index, 0, row)
    else:
        getattr(table, f"write_{file_format}")(path)
    return path


def assert_table_is_unchanged(seed, directory):
    table, (target, *predictors) = make_table(seed)
    data = write_table(table, FORMATS[seed % len(FORMATS)], directory)
    x = table.select(predictors).to_numpy().astype(float)
    design = np.column_stack([np.ones(len(table)), x - x.mean(axis=0)])
    expected = design @ np.linalg.lstsq(design, table[target].to_numpy().astype(float))[0]
    model = lw.fit(f"`{target}` ~ " + " + ".join(f"`{name}`" for name in predictors), data)
    assert model.stats.n == len(table)
    tolerance = 1e-7 * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(model.predict(data)["prediction"].to_numpy(), expected, rtol=0, atol=tolerance)
    # Fitted values do not change if a predictor is shifted, as it is when it becomes a date. Coefficients do.
    coefficients = np.array([estimate or 0 for estimate in model.coef.values()])
    np.testing.assert_allclose(coefficients[0] + x @ coefficients[1:], expected, rtol=0, atol=tolerance)
    for name in set(table.columns) - {target, *predictors}:
        level_means = table.drop_nulls(name).group_by(name).agg(pl.col(target).mean())
        if len(level_means) < 20:
            estimates = lw.fit(f"`{target}` ~ 0 + `{name}`", data).coef
            expected_means = {f"{name}[{level}]": mean for level, mean in level_means.rows()}
            assert estimates.keys() == expected_means.keys()
            np.testing.assert_allclose(
                [estimates[key] for key in expected_means], [*expected_means.values()], 1e-7, tolerance
            )


if __name__ == "__main__":
    table_count, failure_count = int(sys.argv[1]), 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(table_count):
            try:
                assert_table_is_unchanged(seed, Path(scratch))
            except (AssertionError, lw.LeastwiseError) as error:
                failure_count += 1
                print(f"seed {seed}: {type(error).__name__} {' '.join(str(error).split())[:200]}", flush=True)
    print(f"{failure_count} of {table_count} tables were changed or refused.")
