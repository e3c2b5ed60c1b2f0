"""Lags, periods, errors by period and forward validation, against explicit joins and R."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, add_missing_values, approximate, assert_same_fit, read_answer, run_cli, solve_least_squares

import leastwise as lw

R = read_answer("time")
MACRO = DATA / "usmacrog.csv"


def make_shop_panel(seed=0, panels=6, periods=30, kept=0.85):
    rng = np.random.default_rng(seed)
    shop, t = np.repeat(np.arange(panels), periods), np.tile(np.arange(periods), panels)
    x, noise = rng.normal(size=(2, len(t)))
    rows = pl.DataFrame({"shop": [f"s{each}" for each in shop], "t": t, "x": x, "y": shop + x + noise + t / 9})
    return rows.filter(rng.random(len(t)) < kept)


def join_lags(rows, **lags):
    for name, (column, lag) in lags.items():
        earlier = rows.select("shop", pl.col("t") + lag, pl.col(column).alias(name))
        rows = rows.join(earlier, on=["shop", "t"], how="left", maintain_order="left")
    return rows


def list_results(model):
    return model.coefficients().select("estimate", "std_error").rows()


ORDERS = {
    "by shop": lambda rows, _: rows,
    "by time": lambda rows, _: rows.sort("t"),
    "backwards": lambda rows, _: rows.reverse(),
    "shuffled": lambda rows, seed: rows.sample(fraction=1, shuffle=True, seed=seed),
}


@given(
    st.integers(0, 999),
    st.sampled_from(list(ORDERS)),
    st.integers(3, 200),
    st.sampled_from([0.7, 0.95, 1]),
    st.integers(1, 4),
)
def test_lags_equal_a_join_on_period(seed, order, batch_rows, kept, k):
    rows = ORDERS[order](add_missing_values(make_shop_panel(seed, kept=kept), x=13), seed)
    source = lw.source(rows, batch_rows=batch_rows)
    model = lw.fit(f"diff(y) ~ lag(y, {k}) + lead(x) + lag(x^2, 2)", source, time="t", panel="shop")
    explicit = join_lags(rows, y1=("y", 1), yk=("y", k), ahead=("x", -1), x2=("x", 2))
    other = lw.fit("I(y - y1) ~ yk + ahead + x2^2", explicit, time=False)
    assert list_results(model) == approximate(list_results(other))
    assert model.predict(source)["prediction"].to_list() == approximate(other.predict(explicit)["prediction"].to_list())


@given(st.integers(0, 999), st.sampled_from(list(ORDERS)), st.integers(5, 400), st.integers(0, 5))
def test_newey_west_pairs_rows_by_period_within_panels(seed, order, batch_rows, lags):
    rows = ORDERS[order](make_shop_panel(seed, panels=3, periods=120, kept=0.97), seed)
    model = lw.fit("y ~ x", lw.source(rows, batch_rows=batch_rows), time="t", panel="shop", se=lw.NeweyWest(lags))
    x, t, shop = np.column_stack([np.ones(len(rows)), rows["x"]]), rows["t"].to_numpy(), rows["shop"].to_numpy()
    scores = (
        x @ np.linalg.inv(x.T @ x) * (rows["y"].to_numpy() - x @ solve_least_squares(rows["y"], rows["x"]))[:, None]
    )
    kernel = np.maximum(1 - np.abs(t - t[:, None]) / (lags + 1), 0) * (shop == shop[:, None])
    assert model.coefficients()["std_error"].to_list() == approximate(
        np.sqrt(np.diag(scores.T @ kernel @ scores)).tolist()
    )


@pytest.mark.parametrize("batch_rows", [7, 13, 50, 500])
def test_a_balanced_panel_sorted_by_time(batch_rows):
    rows = make_shop_panel(kept=1).sort("t", "shop")
    model = lw.fit("y ~ lag(y, 3) + lead(x, 2)", lw.source(rows, batch_rows=batch_rows), time="t", panel="shop")
    assert list_results(model) == approximate(
        list_results(lw.fit("y ~ a + b", join_lags(rows, a=("y", 3), b=("x", -2))))
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_lags_reach_across_files(tmp_path, suffix):
    rows = make_shop_panel(periods=300)
    for i, part in enumerate(rows.sort("t").iter_slices(500)):
        getattr(part, f"write_{suffix}")(tmp_path / f"{9 - i}.{suffix}")
    source = lw.source(str(tmp_path / f"*.{suffix}"), batch_rows=170)
    options = {"time": "t", "panel": "shop", "holdout": 0.2, "se": "newey-west"}
    model, whole = (lw.fit("y ~ lag(y) + lag(x, 3)", each, **options) for each in (source, rows.lazy()))
    assert_same_fit(model, whole)
    assert model.validation.naive_rmse == approximate(whole.validation.naive_rmse)
    model.predict(source, output=tmp_path / "out.arrow")
    scored = pl.read_ipc(tmp_path / "out.arrow")
    assert scored["prediction"].count() == model.stats.n
    assert "lacks history: lag(x, 3) needs a value from 3 periods earlier" in "".join(scored["note"].drop_nulls())


def make_date_range(start, end, interval):
    return pl.date_range(dt.date(*start), dt.date(*end), interval, eager=True)


CALENDARS = {
    "month": make_date_range((2019, 1, 1), (2022, 6, 1), "1mo"),
    "month ends": make_date_range((2019, 1, 1), (2022, 6, 1), "1mo").dt.month_end(),
    "quarter": make_date_range((1961, 2, 15), (1972, 1, 1), "3mo"),
    "year": make_date_range((1960, 7, 1), (2000, 7, 1), "1y"),
    "week": make_date_range((2023, 1, 6), (2023, 10, 1), "1w"),
    "day": make_date_range((2024, 2, 1), (2024, 3, 15), "1d"),
    "weekday": (daily := make_date_range((2024, 2, 1), (2024, 4, 1), "1d")).filter(daily.dt.weekday() < 6),
    "hour": pl.datetime_range(dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 3), "1h", eager=True),
    "step of 5": pl.Series(range(1800, 2000, 5)),
    "step of 0.08333": pl.Series(np.round(1990 + np.arange(40) / 12, 3)),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_calendars_with_a_hole(name, database):
    times = CALENDARS[name]
    y = np.random.default_rng(1).normal(size=len(times))
    rows = pl.DataFrame({"date": times, "y": y, "before": [None, *y[:-1]]})
    known = rows[:-3].filter(pl.int_range(pl.len()) != 9).reverse()
    model = lw.fit("y ~ lag(y)", known)
    whole = rows[1:-3].filter(~pl.int_range(pl.len()).is_in([8, 9]))
    assert list(model.coef.values()) == approximate(solve_least_squares(whole["y"], whole["before"]))
    assert f"date, by {name.removesuffix(' ends')}" in model.summary()
    coming = model.forecast(known, 3)["date"].to_list()
    assert coming == (approximate(times[-3:].to_list(), 1e-6) if times.dtype.is_float() else times[-3:].to_list())
    assert database(model, known) == approximate(model.predict(known)["prediction"].to_list())


def test_parts_of_dates(database):
    rng = np.random.default_rng(2)
    rows = pl.DataFrame({"at": pl.Series(rng.integers(-9e7, 9e7, 500) * 1000).cast(pl.Datetime("ms"))})
    rows = rows.with_columns(y=rng.normal(size=500))
    at = pl.col("at").dt
    explicit = rows.with_columns(a=at.year(), b=at.month(), c=at.weekday(), d=at.hour(), e=at.quarter())
    for formula, other in {
        "year(at) + month(at) + weekday(at)": "a + C(b) + C(c)",
        "hour(at) + quarter(at)": "C(d) + C(e)",
    }.items():
        model = lw.fit(f"y ~ {formula}", rows)
        assert list_results(model) == approximate(list_results(lw.fit(f"y ~ {other}", explicit)))
    model = lw.fit('y ~ year(at) + C(month(at), ref="Mar") + weekday(at) + hour(at) + quarter(at):year(at)', rows)
    assert "C(month(at))[Jan]" in model.coef
    assert database(model, rows) == approximate(model.predict(rows)["prediction"].to_list(), 1e-7)


@pytest.mark.parametrize("options", [{}, {"missing": "impute"}])
def test_sql_joins_within_panels(database, options):
    rows = add_missing_values(make_shop_panel(), x=7, shop=31)
    model = lw.fit("y ~ x + lag(y) + diff(x, 2) + lead(x) | shop", rows, time="t", panel="shop", **options)
    expected = model.predict(rows)["prediction"]
    assert 30 < expected.count() < len(rows)
    assert database(model, rows) == approximate(expected.to_list())


def errors(*arguments, **options):
    return lw.fit(*arguments, **options).coefficients()["std_error"].to_list()


def test_errors_match_sandwich(precision):
    rows = (
        pl.read_csv(DATA / "fatalities.csv")
        .with_columns(w=1 + pl.col("year") % 3)
        .sample(fraction=1, shuffle=True, seed=0)
    )
    source, expected = lw.source(rows, batch_rows=50), R["driscoll_kraay"]
    options = {"time": "year", "panel": "state", "se": "driscoll-kraay"}
    assert errors("rate ~ beertax", source, **options) == approximate(expected["default"])
    assert errors("rate ~ beertax", source, time="year", se=lw.DriscollKraay(3)) == approximate(expected["lags_3"])
    assert errors("rate ~ beertax", source, weights="w", **options) == approximate(expected["weighted"])
    assert errors("rate ~ beertax | state", source, **options) == approximate([expected["state_effects"]])
    assert errors("rate ~ beertax + C(state)", source, **options)[1] == approximate(expected["state_effects"])
    assert errors("rate ~ beertax", source, se=lw.NeweyWest(2)) == approximate(R["newey_west"]["panel"])
    assert errors("consumption ~ dpi + unemp", MACRO, se="newey-west") == approximate(R["newey_west"]["series"])


@pytest.mark.parametrize(
    ("formula", "name"), [("consumption ~ dpi + unemp", "plain"), ("unemp ~ lag(unemp) + dpi", "lagged")]
)
def test_breusch_godfrey_matches_lmtest(formula, name, precision):
    checked = lw.fit(formula, MACRO).check(lw.source(MACRO, batch_rows=30))
    assert [checked.breusch_godfrey.statistic, checked.breusch_godfrey.p] == approximate(
        R["breusch_godfrey"][name], 1e-8
    )
    assert checked.durbin_watson is None  # the file is shuffled


def test_validation_runs_forward_unasked():
    rows = pl.read_csv(MACRO, try_parse_dates=True).sort("quarter")
    y, x = rows["consumption"].to_numpy(), rows["dpi"].to_numpy()

    def misses(start, stop):
        intercept, slope = solve_least_squares(y[:start], x[:start])
        return y[start:stop] - intercept - slope * x[start:stop]

    def size(values):
        return float(np.sqrt(np.mean(values**2)))

    model = lw.fit("consumption ~ dpi", MACRO, holdout=0.2)
    assert (model.validation.n, model.validation.rmse) == (41, approximate(size(misses(163, 204))))
    assert (model.validation.naive, model.validation.naive_rmse) == (
        "the last value",
        approximate(size(np.diff(y)[-41:])),
    )
    assert model.validation.baseline_rmse == approximate(size(y[163:] - y[:163].mean()))
    assert "Took 'quarter' for the time" in str(model.notes)
    assert "Guessing the last value misses" in str(model.notes)
    folds = np.concatenate([misses(start, start + 34) for start in (102, 136, 170)])
    for formula in ("consumption ~ dpi", "consumption ~ scale(dpi)"):
        assert lw.fit(formula, MACRO, cv=3).validation.rmse == approximate(size(folds))
    shuffled = lw.fit("consumption ~ dpi", MACRO, holdout=0.2, time=False).validation
    assert shuffled.since is None
    assert shuffled.rmse < model.validation.rmse / 2


@pytest.mark.parametrize("options", [{"solver": lw.Ridge()}, {"solver": lw.Lasso(), "cv": 3}, {"holdout": 0.3}])
def test_row_order_never_matters(options):
    rows = make_shop_panel(kept=1).rename({"t": "period"})
    first, second = (lw.fit(each, target="y", **options) for each in (rows, ORDERS["shuffled"](rows, 1)))
    assert first.coef == approximate(second.coef, 1e-7, 1e-12)
    assert "in a series for each 'shop'" in str(first.notes)
    if first.validation:
        assert first.validation.rmse == approximate(second.validation.rmse, 1e-7)


def test_rows_that_wait_for_a_forecast_are_not_held_out():
    rows = make_shop_panel(panels=1, periods=60, kept=1).with_columns(y=pl.when(pl.col("t") < 50).then("y"))
    assert lw.fit("y ~ x", rows, holdout=0.2).validation.n == 10


def make_sales_series(drift):
    rng = np.random.default_rng(4)
    day, x = rng.integers(0, 300, 3000), rng.normal(size=3000)
    date = pl.Series(day + 19_000).cast(pl.Date)
    return pl.DataFrame({"order": range(3000), "date": date, "x": x, "y": x + drift * day + rng.normal(size=3000)})


def test_many_rows_a_day_are_no_series_but_may_drift():
    steady, drifting = make_sales_series(0), make_sales_series(0.005)
    model = lw.fit("y ~ x", drifting, cv=5)
    assert model.validation.since is None
    assert [(each.kind, each.terms) for each in model.check(drifting)] == [("drift", ("date",))]
    assert not lw.fit("y ~ x + date", drifting).check(drifting).findings
    assert not lw.fit("y ~ x", steady).check(steady).findings
    assert lw.fit("y ~ x", drifting, holdout=0.2, time="date").validation.since == 19_240


def test_scattered_dates_are_no_series():
    rows = make_sales_series(0).unique("date", maintain_order=True)[:40]
    assert lw.fit("y ~ x", rows, cv=4).validation.since is None


def make_monthly_series(seed, trend=0.0, season=0.0, ar=0.0, size=120):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=size)
    for i in range(1, size):
        noise[i] += ar * noise[i - 1]
    x, t = rng.normal(size=size), np.arange(size)
    month = pl.date_range(dt.date(2000, 1, 1), dt.date(2100, 1, 1), "1mo", eager=True)[:size]
    return pl.DataFrame({"month": month, "x": x, "y": x + trend * t + season * np.sin(t * np.pi / 6) + noise})


@pytest.mark.parametrize(
    ("fault", "kind", "cure"),
    [
        ({"trend": 0.03}, "trend left out", "month"),
        ({"season": 1.5}, "season left out", "month(month)"),
        ({"ar": 0.5}, "autocorrelation", "lag(y)"),
    ],
)
def test_a_finding_gives_its_cure(fault, kind, cure):
    rows = make_monthly_series(3, **fault).sample(fraction=1, shuffle=True, seed=0)
    assert [(each.kind, each.terms) for each in lw.fit("y ~ x", rows).check(rows)] == [(kind, (cure,))]
    assert not lw.fit(f"y ~ x + {cure}", rows).check(rows).findings


def test_clean_series_raise_few_findings():
    tables = [make_monthly_series(seed) for seed in range(60)]
    assert sum(bool(lw.fit("y ~ x", rows).check(rows).findings) for rows in tables) <= 2


def test_one_trend_on_another():
    walks = np.random.default_rng(0).normal(0.3, 1, (2, 150)).cumsum(axis=1)
    rows = pl.DataFrame({"period": range(150), "a": walks[0], "b": walks[1]})
    first, *_ = lw.fit("a ~ b", rows).check(rows)
    assert first.kind == "trend on trend"
    assert "diff(a) ~ diff(b)" in first.advice
    assert not lw.fit("diff(a) ~ diff(b)", rows).check(rows).findings


def test_the_other_features_go_with_lags(tmp_path):
    rows = make_monthly_series(1, 0.02, 1, 0.5).rename({"y": "net sales"}).with_columns(pl.col("net sales") + 20)
    model = lw.fit("log(`net sales`) ~ lag(log(`net sales`)) + diff(x) + month(month) + month", rows, cv=3)
    model.save(tmp_path / "m.json")
    loaded = lw.load(tmp_path / "m.json")
    assert loaded.summary() == model.summary()
    assert loaded.predict(rows, "prediction").equals(model.predict(rows, "prediction"))
    assert loaded.evaluate(rows).n == loaded.influence(rows)["cooks"].count() == 119
    assert loaded.test("lag(log(net sales)) = 0").p == approximate(model.coefficients()["p"][1])
    assert loaded.means("month(month)")["level"].to_list()[:2] == ["Jan", "Feb"]
    assert len(loaded.importance()) == len(loaded.anova()) - 1 == 4
    assert "lag(net sales)" in str(loaded.explain())
    first = lw.fit(model.formula, rows[:70])
    assert_same_fit(first.update(rows[69:]), model)
    loaded.report(rows, tmp_path / "r.html")
    assert "Over time" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(y)", {"time": "t"}, r"data row 1 and data row \d+ both lie in that of 't' = 0.*--panel"),
        ("y ~ x", {"time": "t", "se": "newey-west"}, "one row for each period.*driscoll-kraay"),
        ("y ~ lag(y)", {"time": "x"}, "evenly spaced"),
        ("y ~ lag(y)", {"time": False}, "places in time"),
        ("y ~ x", {"time": False, "se": "driscoll-kraay"}, "places in time"),
        ("y ~ x", {"time": "shop"}, "neither dates nor numbers"),
        ("y ~ x", {"time": ["x", "t"]}, "from 1 to 12"),
        ("y ~ x", {"time": "t", "cv": 40}, "only 30 periods"),
        ("y ~ lag(shop)", {}, "holds text"),
        ("y ~ month(t)", {}, "needs dates"),
        ("y ~ lag(x, 0.5)", {}, "1 to 10,000 periods"),
        ("y ~ lag(scale(x))", {}, "on the inside"),
        ("y ~ x | lag(t)", {}, "cannot be an effect"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(lw.LeastwiseError, match=message):
        lw.fit(formula, make_shop_panel(kept=1), **options)


def test_a_row_without_a_time_is_left_out():
    rows = add_missing_values(make_shop_panel(panels=1, kept=1), t=10)
    assert "'t' is missing in 3 rows" in str(lw.fit("y ~ x", rows, time="t", se="newey-west").notes)


def test_dates_that_cannot_be_read_do_not_stop_a_fit():
    rows = {"date": [f"01/{month:02}/2020" for month in range(1, 13)], "x": range(12), "y": np.arange(12) ** 1.5}
    assert "not taken in time order" in str(lw.fit("y ~ x", rows, holdout=0.25).notes)
    assert lw.fit("y ~ x", lw.source(rows, date_order="dmy"), holdout=0.25).validation.since


def test_the_command_line(tmp_path):
    make_shop_panel().write_csv(table := tmp_path / "shops.csv")
    options = ["--time", "t", "--panel", "shop", "--se", "driscoll-kraay", "--lags", 2, "--json"]
    printed = json.loads(run_cli("fit", table, "y ~ lag(y) + t", *options, "--save", tmp_path / "m.json").stdout)
    assert printed["standard_errors"]["kind"] == "Driscoll-Kraay with 2 lags"
    written = pl.read_csv(run_cli("forecast", tmp_path / "m.json", table, "--steps", 2).stdout.encode())
    expected = lw.load(tmp_path / "m.json").forecast(table, 2)
    assert written.drop("note").rows() == approximate(expected.drop("note").rows())
    assert json.loads(run_cli("fit", MACRO, "unemp ~ dpi", "--cv", 3, "--no-time", "--json").stdout)["time"] is None


def test_a_year_and_a_month_make_one_time(database):
    dated = make_monthly_series(5, 0.02, 1.5, 0.4, size=115)
    rows = dated.with_columns(
        year=pl.col("month").dt.year().cast(int), month=pl.col("month").dt.month().cast(int)
    ).reverse()
    model = lw.fit("y ~ lag(y) + C(month) + year", rows, holdout=0.2, se="newey-west")
    other = lw.fit("y ~ lag(y) + month(month) + year(month)", dated, holdout=0.2, se="newey-west")
    assert list_results(model) == approximate(list_results(other))
    assert (model.validation.rmse, model.validation.naive_rmse) == approximate(
        (other.validation.rmse, other.validation.naive_rmse)
    )
    forecast = model.forecast(rows, 7)
    assert forecast.select("year", "month").rows()[-3:] == [(2009, 12), (2010, 1), (2010, 2)]
    assert forecast["upper"].to_list() == approximate(other.forecast(dated, 7)["upper"].to_list(), 1e-7)
    assert database(model, rows) == approximate(model.predict(rows)["prediction"].to_list())
    assert ("C(month)",) in [each.terms for each in lw.fit("y ~ x + year", rows).check(rows)]
    assert model.plot("time", rows).axes[0].lines[-1].get_xdata()[0] == approximate(2009 + 7 / 12)


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_with_a_zone_keep_their_own_calendar(as_text):
    naive = (
        make_monthly_series(0)
        .with_columns(day=pl.datetime(2024, 2, 1) + pl.duration(days=pl.int_range(120)))
        .drop("month")
    )
    day = pl.col("day").dt.replace_time_zone("Europe/Berlin")
    zoned = naive.with_columns(day.dt.to_string("%FT%T%:z") if as_text else day)
    model, expected = (lw.fit("y ~ lag(y) + weekday(day)", each) for each in (zoned, naive))
    assert_same_fit(model, expected)
    assert model.forecast(zoned).equals(expected.forecast(naive))
    for formula in ("y ~ lag(y)", "y ~ weekday(day)", 'y ~ I(day >= "2024-03-01")'):
        with pytest.raises(lw.LeastwiseError, match="local clock of 'day', but a database would go by UTC"):
            lw.fit(formula, zoned).to_sql("rows")
    in_utc = naive.with_columns(pl.col("day").dt.to_string("%FT%TZ"))
    assert lw.fit("y ~ weekday(day)", in_utc).to_sql("rows") == lw.fit("y ~ weekday(day)", naive).to_sql("rows")


def test_a_change_is_set_against_no_change():
    walk = np.random.default_rng(0).normal(size=200).cumsum()
    scores = lw.fit("diff(y) ~ 1", {"period": range(200), "y": walk}, holdout=0.2).validation
    assert scores.naive_rmse == approximate(np.sqrt(np.mean(np.diff(walk)[-40:] ** 2)))


def test_a_target_ahead_is_scored_only_once_the_training_targets_are_known():
    rows = make_shop_panel(panels=1, periods=43, kept=1)
    y, x = rows["y"].to_numpy(), rows["x"].to_numpy()
    intercept, slope = solve_least_squares(y[3:35], x[:32])
    scores = lw.fit("lead(y, 3) ~ x", rows, time="t", holdout=0.2).validation
    assert (scores.n, scores.mae) == (6, approximate(np.abs(y[37:] - intercept - slope * x[34:40]).mean()))


@pytest.mark.parametrize(("day", "want"), [(28, 28), (30, 30), (31, 31)])
def test_a_forecast_keeps_the_day_of_the_month(day, want):
    months = pl.select(pl.date(2001, 1, day).dt.offset_by(pl.format("{}mo", pl.int_range(14)))).to_series()
    rows = make_monthly_series(0, size=14).with_columns(month=months)
    assert lw.fit("y ~ 1", rows).forecast(rows, 1)["month"][0] == dt.date(2002, 3, want)


def test_iso_months_have_no_short_years():
    assert "two-digit" not in str(lw.fit("y ~ d", {"d": ["1949-01", "1949-02", "1950-03"], "y": [1, 3, 2]}).notes)


def test_years_with_a_fraction():
    rows = make_monthly_series(3, season=3).with_columns(month=2000 + pl.int_range(120) / 12)
    assert ("lag(y, 12)",) in [each.terms for each in lw.fit("y ~ x", rows).check(rows)]
    weekly = make_monthly_series(0, size=900).with_columns(month=1991.1 + pl.int_range(900) * 7 / 365.25)
    assert lw.fit("y ~ lag(y)", weekly).stats.n == 899


def test_a_day_of_the_month_is_not_the_time():
    month, day = np.repeat([5, 6, 7], 30), np.tile(np.arange(1, 31), 3)
    model = lw.fit("y ~ x", {"Month": month, "Day": day, "x": np.sin(day), "y": np.cos(day * month)}, cv=5)
    assert model.validation.method == "5-fold cross-validation"


@pytest.mark.parametrize("zone", ["Europe/Oslo", "UTC", "+02:00", "+05:30"])
@pytest.mark.parametrize("held", ["pandas", "objects", "list"])
def test_the_hour_is_that_of_the_local_clock_in_any_kind_of_zone(zone, held):
    moments = pd.Series(pd.date_range("2024-03-28", periods=200, freq="h", tz=zone))
    hours = moments.dt.hour.to_numpy()
    moments[3] = None
    cells = {"pandas": moments, "objects": moments.astype(object), "list": list(moments)}[held]
    model = lw.fit("y ~ hour(at)", {"at": cells, "y": 1.0 * (hours == 13)}, time=False)
    assert model.stats.n == 199
    assert model.coef["hour(at)[13]"] == pytest.approx(1)
