"""Rolling fits, against fits of each window's rows alone."""

import datetime

import numpy as np
import polars as pl
import pytest
from statsmodels.regression.rolling import RollingOLS
from support import add_missing_values, approximate, run_cli, solve_least_squares

import leastwise as lw
from leastwise.fitting import windows


@pytest.fixture(params=["whole", "in small pieces"])
def pieces(request, monkeypatch):
    if request.param == "in small pieces":
        monkeypatch.setattr(windows, "_CHUNK_ELEMENTS", 1)
        monkeypatch.setattr(windows, "_LEAF_ROWS", 8)


def list_results(model):
    table, stats = model.coefficients(), model.stats
    return (*table["estimate"], *table["std_error"], stats.r2, stats.sigma, stats.n)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("window", [7, 50, 130, None])
def test_statsmodels_agrees(shop, window):
    result = lw.rolling("y ~ x + z", shop, window=window, weights=None)
    x = np.column_stack([np.ones(len(shop)), shop["x"], shop["z"]])
    expected = RollingOLS(shop["y"].to_numpy(), x, window or len(shop), min_nobs=4, expanding=not window).fit()
    first = (window or 4) - 1
    assert result["row"].to_list() == list(range(window or 3, 401))
    columns = np.column_stack([expected.params, expected.bse, expected.rsquared])[first:]
    assert result.tail(len(columns))[:, 1:8].to_numpy() == pytest.approx(columns, rel=1e-6)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("formula", ["y ~ x + plan", "log(y) ~ 0 + x + x^2 + offset(z)"])
@pytest.mark.parametrize("window", [20, None])
def test_periods_go_by_the_calendar_within_each_panel(shop, formula, window):
    month = pl.Series(np.random.default_rng(0).integers(0, 70, len(shop)))
    rows = add_missing_values(
        shop.with_columns(number=month, month=pl.date(2000 + month // 12, month % 12 + 1, 1)), x=13
    )
    result = lw.rolling(formula, rows, window=window, time="month", panel="city", weights="w")
    assert result.columns[:2] == ["city", "month"] and result.select("city", "month").is_unique().all()
    for city, month, *actual in result.filter(pl.col("n") > 8).gather_every(4).rows():
        end = 12 * (month.year - 2000) + month.month - 1
        own = rows.filter(pl.col("number").is_between(end - (window or 99) + 1, end), city=city)
        assert tuple(actual) == approximate(list_results(lw.fit(formula, own, weights="w")), 1e-8)


def test_rows_are_counted_in_the_order_of_time(shop):
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(int(day)) for day in np.arange(400) * 1.2]
    rows = shop.with_columns(date=pl.Series(days))
    by_rows = lw.rolling("y ~ x", rows.reverse(), window=30, time="date", count="rows")
    assert by_rows.drop("date").equals(lw.rolling("y ~ x", shop, window=30).drop("row"))
    assert set(lw.rolling("y ~ x", rows.reverse(), window=30)["n"]) == {25}


def test_nothing_builds_up_and_a_wild_row_leaves_no_trace():
    rng = np.random.default_rng(0)
    x = 1e6 + np.cumsum(rng.normal(size=1_000_000))
    y = 2 * x + rng.normal(size=len(x))
    x[500_000], y[700_000] = 1e15, -1e18
    result = lw.rolling("y ~ x", {"x": x, "y": y}, window=100)
    for end in (500_000, 500_101, 700_101, 700_102, 1_000_000):
        own = slice(end - 100, end)
        _, slope = solve_least_squares(y[own] - y[own][0], x[own] - x[own][0])
        assert result.filter(row=end)["x"].item() == approximate(slope, 1e-11)
    inside = slice(499_950, 500_050)
    expected = lw.fit("y ~ x", lw.source({"x": x[inside], "y": y[inside]}, keep_totals=True))
    assert result.filter(row=inside.stop).row(0)[1:] == approximate(list_results(expected), 1e-9, 1e-12)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("window", [40, None])
def test_an_ill_conditioned_window_keeps_its_digits(shop, window):
    rows = shop.with_columns(year=1e5 + pl.int_range(pl.len()) / 12)
    result = lw.rolling("y ~ year + year^2", rows, window=window, time=False)
    assert result.row(-1)[1:] == approximate(list_results(lw.fit("y ~ year + year^2", rows.tail(window or 400))), 1e-9)


def test_a_column_that_is_constant_in_a_window_is_left_out_there(shop):
    rows = shop.with_columns(after=(pl.int_range(pl.len()) >= 200) * 0.3)
    result = lw.rolling("y ~ after + x", rows, window=50)
    assert result.drop_nulls("after")["row"].to_list() == list(range(201, 250)) and not result["x"].has_nulls()


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ x", {"window": 0}, "whole number"),
        ("y ~ x", {"window": 500}, "as long as the window"),
        ("y ~ x + z", {"window": 2}, "rows enough"),
        ("y ~ x", {"window": 9, "count": "periods"}, "needs the time"),
        ("y ~ x | city", {"window": 9}, "no effects"),
    ],
)
def test_refusals(shop, formula, options, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.rolling(formula, shop, **options)


def test_a_window_without_the_reference_level_gives_no_other_meaning():
    levels = list("abc") * 2 + list("bc") * 4
    result = lw.rolling("y ~ c", {"c": levels, "y": [{"a": 0, "b": 10, "c": 11}[each] for each in levels]}, window=6)
    assert result["c[c]"].to_list() == approximate([11] * 4 + [None] * 5) and result["Intercept"].count() == 4


def test_min_rows_blanks_the_windows_after_a_gap(shop):
    rows = shop.with_row_index("t").filter(~pl.col("t").is_between(100, 200))
    result = lw.rolling("y ~ x", rows, window=50, time="t", min_rows=30)
    assert result.filter(pl.col("x").is_null())["t"].to_list() == list(range(201, 230))


def test_the_command_line(shop, tmp_path):
    shop.with_row_index("period").write_csv(tmp_path / "shop.csv")
    completed = run_cli(
        "rolling", tmp_path / "shop.csv", "y ~ lag(x)", "--window", "60", "-o", tmp_path / "out.parquet"
    )
    expected = lw.fit("y ~ x", shop.with_columns(pl.col("x").shift()).tail(60))
    assert pl.read_parquet(tmp_path / "out.parquet").row(-1) == approximate((399, *list_results(expected)))
    assert "Took 'period' for the time" in completed.stderr
