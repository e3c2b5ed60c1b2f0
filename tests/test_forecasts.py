"""Forecasts, against recursions by hand, statsmodels and simulation."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from scipy.stats import t as student
from statsmodels.tsa.ar_model import AutoReg
from support import ROOT, approximate

import leastwise as lw

AIRLINE = ROOT / "examples/airline.csv"
MONTHS = pl.date_range(dt.date(2000, 1, 1), dt.date(2020, 1, 1), "1mo", eager=True)


def simulate_series(seed, size=132):
    rng, y = np.random.default_rng(seed), np.zeros(size + 24)
    for t in range(1, len(y)):
        y[t] = 5 + 0.04 * t + 2 * np.sin(t * np.pi / 6) + 0.6 * y[t - 1] + rng.normal()
    return pl.DataFrame({"month": MONTHS[:size], "y": y[24:], "x": rng.normal(size=size)})


def test_lags_are_fed_as_in_statsmodels(precision):
    rows = simulate_series(0).with_columns(t=pl.int_range(pl.len()))
    model = lw.fit("y ~ lag(y) + lag(y, 3) + t + month(month)", rows)
    other = AutoReg(rows["y"].to_numpy(), [1, 3], trend="ct", seasonal=True, period=12).fit()
    coming = rows.select(t=pl.col("t") + len(rows))[:15]
    forecast = model.forecast(rows.reverse(), 15, future=coming)
    assert forecast["prediction"].to_list() == approximate(other.forecast(15).tolist(), 1e-8)
    assert forecast["month"].to_list() == MONTHS[132:147].to_list()


def test_intervals_follow_the_chain_rule():
    rows = simulate_series(1)
    model = lw.fit("y ~ lag(y)", rows)
    (a, b), cov, last = model.coef.values(), model.cov().drop("term").to_numpy(), rows["y"][-1]
    slopes = np.array([1 + b, a + 2 * b * last])
    margin = student.ppf(0.95, 129) * np.sqrt(model.stats.sigma**2 * (1 + b * b) + slopes @ cov @ slopes)
    middle = a + b * (a + b * last)
    second = model.forecast(rows, 2, level=0.9).row(1)
    assert second[1:4] == approximate((middle, middle - margin, middle + margin), 1e-7)


def test_the_first_step_is_a_prediction():
    rows = simulate_series(2)
    known = rows.with_columns(y=pl.when(pl.int_range(pl.len()) < 131).then("y"), w=1 + pl.col("x").abs())
    model = lw.fit("log(y) ~ lag(log(y)) + x", known, weights="w", se="HC1")
    assert model.forecast(known, 1).row(0)[1:4] == approximate(model.predict(known, "prediction").row(-1)[:3])


def test_intervals_cover_what_they_say():
    covered = []
    for seed in range(300):
        rows = simulate_series(seed)
        known, later = rows[:120], rows["y"][120:]
        forecast = lw.fit("y ~ lag(y) + month + month(month)", known, time="month").forecast(known, level=0.9)
        covered.append((forecast["lower"] < later) & (later < forecast["upper"]))
    first, *_, twelfth = np.mean(covered, axis=0)
    assert 0.85 <= first <= 0.95
    assert 0.85 <= twelfth <= 0.95


def test_a_difference_is_forecast_as_the_level():
    model = lw.fit("diff(log(passengers), 12) ~ 1", AIRLINE)
    forecast, last_year = model.forecast(AIRLINE, 24), pl.read_csv(AIRLINE)["passengers"][-12:].to_numpy()
    growth = np.exp(model.coef["Intercept"])
    assert forecast["prediction"].to_list() == approximate([*(last_year * growth), *(last_year * growth**2)])
    widths = np.log(forecast["upper"] / forecast["lower"]).to_numpy()
    assert widths[12] / widths[11] == approximate(np.sqrt((2 + 4 / 132) / (1 + 1 / 132)), 1e-6)


def test_each_series_of_a_panel_goes_on():
    rows = pl.concat(simulate_series(shop, 40).with_columns(shop=shop * 5) for shop in (1, 2, 3))
    rows = rows.filter((pl.col("shop") < 15) | (pl.col("month") < MONTHS[30]))  # which has closed
    model = lw.fit("y ~ lag(y) + x | shop", rows, time="month", panel="shop")
    with pytest.raises(lw.DataError, match="coming values of 'x', from 2003-05-01 on"):
        model.forecast(rows, 2)
    future = {"month": [*MONTHS[40:42], MONTHS[40]], "shop": [10, 10, 5], "x": [1.0, 2.0, 3.0]}
    forecast = model.forecast(rows, 2, future=future)
    assert forecast["shop"].to_list() == [5, 5, 10, 10]
    assert "'x' is missing" in forecast["note"][1]
    effect, value = model.fixed_effects()["estimate"][1], rows.filter(shop=10)["y"][-1]
    for x in (1, 2):
        value = effect + model.coef["lag(y)"] * value + model.coef["x"] * x
    assert forecast["prediction"][3] == approximate(value)


def test_a_penalised_forecast_has_no_interval():
    forecast = lw.fit("y ~ lag(y) + month(month)", simulate_series(3), solver=lw.Ridge()).forecast(
        simulate_series(3), 2
    )
    assert (forecast["prediction"].count(), forecast["lower"].count()) == (2, 0)
    assert "no interval" in forecast["note"][0]


@pytest.mark.parametrize(
    ("formula", "options", "steps", "message"),
    [
        ("y ~ lead(y)", {}, 3, "comes after it"),
        ("lead(y) ~ x", {}, 3, "Use predict"),
        ("y ~ month", {"time": False}, 3, "needs a series"),
        ("y ~ lag(x, 2)", {}, 3, "coming values of 'x'"),
        ("y ~ month", {}, 0, "from 1 to"),
    ],
)
def test_refusals(formula, options, steps, message):
    with pytest.raises(lw.LeastwiseError, match=message):
        lw.fit(formula, simulate_series(0), **options).forecast(simulate_series(0), steps)


def test_the_plot_shows_the_held_out_stretch_and_the_forecast():
    model = lw.fit("log(passengers) ~ month + month(month)", AIRLINE, holdout=0.2)
    (axes,) = model.plot("time", AIRLINE).axes
    actual, _, ahead = axes.lines
    assert actual.get_ydata().tolist() == pl.read_csv(AIRLINE)["passengers"].to_list()
    assert list(ahead.get_ydata()) == approximate(model.forecast(AIRLINE)["prediction"].to_list())
    assert [each.get_text() for each in axes.get_legend().texts] == ["actual", "fitted", "held out", "forecast"]
