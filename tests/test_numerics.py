"""Accuracy against exact fractions, and the things that must not change an answer."""

import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import reduce

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Exact, approximate, assert_same_fit
from threadpoolctl import threadpool_info, threadpool_limits

import leastwise as lw
from leastwise.fitting import precision
from leastwise.numerics.double_double import to_double_double
from leastwise.numerics.products import compute_gram, matmul_transposed, sum_by_group

SEEDS = st.integers(0, 10**6)
FORMULA = "y ~ a + a^2 + b*g"


def make_table(seed, rows=60):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=rows) * 10.0 ** rng.integers(-3, 4) + rng.choice([0, 1, 1000])
    b = rng.normal(size=rows) + rng.choice([0, 1e9])
    g = np.array(["q", "r", "s"] * rows)[: rows - 4].tolist() + ["p"] * 4  # the reference level comes last
    return pl.DataFrame({"y": rng.normal(size=rows) + a, "a": a, "b": b, "g": g, "w": rng.uniform(0.1, 9, rows)})


def to_fractions(values):
    return np.vectorize(Fraction)(values.high) + np.vectorize(Fraction)(values.low)


@given(SEEDS)
def test_sliced_products_keep_thirty_digits(seed):
    rng = np.random.default_rng(seed)
    rows = to_double_double(rng.normal(size=(3, 50)) * 10.0 ** rng.integers(-8, 8, (3, 50))) / 3.0
    codes, exact = rng.integers(0, 2, 50), to_fractions(rows)
    sizes = np.linalg.norm(rows.high, axis=1)
    for actual in (compute_gram(rows), matmul_transposed(rows, rows)):
        assert np.all(abs(to_fractions(actual) - exact @ exact.T) <= 1e-30 * np.outer(sizes, sizes))
    assert np.all(abs(to_fractions(sum_by_group(rows, codes, 2))[:, 1] - exact @ codes.astype(object)) <= 1e-30 * sizes)


@given(SEEDS, st.booleans())
def test_matches_exact_fractions(seed, weighted):
    table = make_table(seed)
    rows = [
        [1, a, Fraction(a) ** 2, b, *(g == level for level in "qrs"), *(b * (g == level) for level in "qrs")]
        for a, b, g in table.select("a", "b", "g").rows()
    ]
    exact = Exact(rows, table["y"], table["w"].to_list() if weighted else None)
    result = lw.fit(FORMULA, table, weights="w" if weighted else None).coefficients()
    assert result["estimate"].to_list() == approximate(exact.coef, 1e-10)
    assert result["std_error"].to_list() == approximate(exact.se, 1e-10)


@given(SEEDS, st.integers(1, 70), st.integers(1, 4))
def test_batches_threads_and_row_order_do_not_matter(seed, batch_rows, threads):
    table = make_table(seed)
    shuffled = lw.source(table.sample(fraction=1, shuffle=True, seed=seed), batch_rows=batch_rows, threads=threads)
    assert_same_fit(lw.fit(FORMULA, shuffled, weights="w"), lw.fit(FORMULA, table, weights="w"))


@given(SEEDS, st.permutations(range(3)))
def test_merge_order_and_empty_batches_do_not_matter(seed, order):
    table = make_table(seed)
    parts = [table.clear(), *(table[20 * i : 20 * i + 20] for i in order), table.clear()]
    whole = lw.fit(FORMULA, table)
    assert_same_fit(lw.fit(FORMULA, parts), whole)
    assert_same_fit(reduce(lw.Model.update, [lw.fit(FORMULA, part) for part in parts[1:-1]]), whole)


@given(SEEDS, st.integers(-160, 160), st.integers(-160, 160))
def test_units_do_not_matter(seed, of_a, of_y):
    table = make_table(seed)
    scaled = table.with_columns(pl.col("a") * 2.0**of_a, pl.col("y") * 2.0**of_y)
    assert lw.fit(FORMULA, scaled).coefficients()["t"].to_list() == approximate(
        lw.fit(FORMULA, table).coefficients()["t"].to_list()
    )


@given(SEEDS)
def test_saving_changes_nothing(tmp_path_factory, seed):
    table, path = make_table(seed), tmp_path_factory.mktemp("saved") / "model.json"
    model = lw.fit(FORMULA, lw.source(table, batch_rows=13), weights="w", se="HC2")
    model.save(path)
    assert lw.load(path).to_dict() == model.to_dict()
    assert lw.load(path).predict(table, "prediction").equals(model.predict(table, "prediction"))


def test_tenth_degree_polynomial():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-9, -3, 80), rng.normal(size=80)
    exact = Exact([[Fraction(each) ** k for k in range(11)] for each in x], y)
    result = lw.fit("y ~ poly(x, degree=10)", {"x": x, "y": y}).coefficients()
    assert result["estimate"].to_list() == approximate(exact.coef, 1e-13)
    assert result["std_error"].to_list() == approximate(exact.se, 1e-13)


def test_cubic_in_calendar_year_on_three_million_rows():
    rng = np.random.default_rng(1)
    year = rng.integers(1990, 2025, 3_000_000)
    y = np.round(0.002 * (year - 2005.0) ** 3 + 0.05 * (year - 2005.0) ** 2 + rng.normal(0, 3, len(year)))
    table = pl.DataFrame({"year": year, "y": y, "t": year - 2007})
    cells = table.group_by("year", "y").len()
    exact = Exact([[each**k for k in range(4)] for each in cells["year"]], cells["y"], repeats=cells["len"].to_list())
    raw, centred = lw.fit("y ~ year + year^2 + year^3", table), lw.fit("y ~ t + t^2 + t^3", table)
    assert raw.coefficients()["estimate"].to_list() == approximate(exact.coef, 1e-12)
    assert raw.coefficients()["std_error"].to_list() == approximate(exact.se, 1e-12)
    new = pl.DataFrame({"year": [1990.0, 2000.5, 2024, 2030]}).with_columns(t=pl.col("year") - 2007)
    for interval in ("confidence", "prediction"):
        a, b = (model.predict(new, interval).drop("note").to_numpy() for model in (raw, centred))
        assert a == approximate(b, 1e-10)
        assert a[:, 2] - a[:, 1] == approximate(b[:, 2] - b[:, 1], 1e-10)


@pytest.mark.parametrize("closeness", [1, 1e-1, 1e-2, 1e-3, 1e-5])
@pytest.mark.parametrize("noise", [1, 1e-2, 1e-6])
def test_large_fits_keep_ten_digits_whichever_pass_is_chosen(closeness, noise, monkeypatch):
    rng, rows = np.random.default_rng(2), 200_000
    a = rng.normal(100, 1, rows)
    b, g = a + closeness * rng.normal(size=rows), rng.integers(0, 5, rows)
    table = pl.DataFrame(
        {"a": a, "b": b, "g": g, "y": a + 2 * b + g + noise * rng.normal(size=rows), "w": np.full(rows, 0.1)}
    )
    chosen = lw.fit("y ~ a + b + C(g)", table, weights="w")
    if closeness == noise == 1:
        assert not chosen._fit.equations.products.extended
    monkeypatch.setattr(precision, "SMALL_WORK", math.inf)
    extended = lw.fit("y ~ a + b + C(g)", table, weights="w")
    for column in ("estimate", "std_error"):
        assert chosen.coefficients()[column][1:].to_list() == approximate(
            extended.coefficients()[column][1:].to_list(), 1e-10
        )


@pytest.mark.parametrize("rows", [50, 300_000])
def test_redundant_columns_and_exact_fits_at_any_size(rows):
    rng = np.random.default_rng(3)
    gross = rng.uniform(1e4, 1e5, rows).round(2)
    fee = rng.uniform(1, 20, rows).round(2)
    table = pl.DataFrame(
        {"gross": gross, "net": (gross - fee).round(2), "fee": fee, "y": rng.normal(size=rows), "c": 0.1}
    )
    assert [term for term, value in lw.fit("y ~ .", table).coef.items() if value is None] == ["fee", "c"]
    exact = lw.fit("fee ~ gross + net", table)
    assert (exact.stats.rss, exact.stats.r2, exact.stats.aic) == (0, 1, None)
    assert exact.coefficients()["p"].null_count() == 3


def test_a_wide_fit_with_a_redundant_column():
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(400, 150)), rng.normal(size=400)
    table = pl.DataFrame(np.column_stack([X[:, :90], X[:, 3] - X[:, 70], X[:, 90:]])).with_columns(y=y)
    estimates = list(lw.fit("y ~ .", table).coef.values())
    assert estimates.pop(91) is None
    assert estimates == approximate(np.linalg.lstsq(np.column_stack([np.ones(400), X]), y)[0].tolist(), floor=1e-13)


@pytest.mark.parametrize(("start", "degree"), [(1.78e9, 1), (1990, 3), (-9, 7)])
def test_robust_errors_and_leverages_when_ill_conditioned(start, degree):
    rng = np.random.default_rng(5)
    x, y, groups = start + rng.uniform(0, 6, 40), rng.normal(size=40), np.arange(40) % 10
    table, formula = {"x": x, "y": y, "g": groups}, f"y ~ poly(x, degree={degree})"
    exact = Exact([[Fraction(each) ** k for k in range(degree + 1)] for each in x], y)
    leverages = np.array([Fraction(float(each)) for each in exact.leverages()])
    model = lw.fit(formula, table, se="HC3")
    assert model.coefficients()["std_error"].to_list() == approximate(
        exact.sandwich(exact.residuals / (1 - leverages)), 1e-10
    )
    assert model.influence(table)["leverage"].to_list() == approximate(leverages.astype(float).tolist(), 1e-10)
    clustered = np.array(exact.sandwich(exact.residuals, groups)) * (10 / 9 * 39 / (39 - degree)) ** 0.5
    assert lw.fit(formula, table, cluster="g").coefficients()["std_error"].to_numpy() == approximate(clustered, 1e-10)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_magnitudes_beyond_float64_squares_are_refused(size):
    with pytest.raises(lw.DataError, match="x reaches"):
        lw.fit("y ~ x", {"x": [size, 2 * size, 4 * size], "y": [1, 2, 3]})


def test_nan_and_infinity_are_found_deep_in_a_large_frame():
    x = np.random.default_rng(6).normal(size=(2, 700_000))
    x[0, 650_000] = np.nan
    assert lw.fit("y ~ x", {"x": x[0], "y": x[1]}).stats.n == 699_999
    x[0, 650_000] = -np.inf
    with pytest.raises(lw.DataError, match="'x' has -inf at data row 650001"):
        lw.fit("y ~ x", {"x": x[0], "y": x[1]})


def test_blas_threads_are_restored(shop):
    with threadpool_limits(2, "blas"):
        before = [each["num_threads"] for each in threadpool_info()]
        lw.fit("y ~ x", lw.source(shop, batch_rows=50, threads=64))
        with pytest.raises(lw.DataError):
            lw.fit("y ~ log(x - 60)", lw.source(shop, batch_rows=50, threads=64))
        assert [each["num_threads"] for each in threadpool_info()][: len(before)] == before


@pytest.mark.parametrize(("kind", "power"), [("HC2", 1), ("HC3", 2)])
@pytest.mark.parametrize("wild", [10**5, 10**6, 10**7])
def test_a_row_of_very_high_leverage_keeps_its_digits(kind, power, wild, tmp_path):
    rng, times = np.random.default_rng(2), 5000
    x = np.append(rng.normal(size=50).round(3), wild)
    y = 3 + 2 * np.minimum(x, 9) + rng.normal(size=51).round(3)
    repeats = [times] * 50 + [1]
    exact = Exact([[1, each] for each in x], y, repeats=repeats)
    slack = 1 - exact.leverages() / repeats
    meat = (exact.x @ exact.inverse) ** 2 * (exact.residuals**2 / slack**power * repeats)[:, None]
    lw.fit("y ~ x", {"x": np.repeat(x, repeats), "y": np.repeat(y, repeats)}, se=kind).save(tmp_path / "model.json")
    errors = lw.load(tmp_path / "model.json").coefficients()["std_error"]
    assert errors.to_list() == approximate([float(each) ** 0.5 for each in meat.sum(axis=0)], 1e-11)


def test_fits_on_several_threads_restore_blas(shop):
    def fit(rows):
        return lw.fit("y ~ x", lw.source(shop, batch_rows=rows, threads=2))

    with threadpool_limits(3, "blas"):
        before = threadpool_info()
        for _ in range(5):
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(fit, (100, 30, 7)))
            assert threadpool_info() == before
