"""Findings on few rows, their advice, and their silence on clean data."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter
from support import DATA, REFERENCE, approximate

import leastwise as lw


def list_finding_kinds(check):
    return [each.kind for each in check]


@pytest.mark.parametrize(("usual", "far", "jitter"), [(8, 19, 0), (0.2, 0.5, 0), (8, 19, 0.05)])
def test_one_row_that_makes_the_slope_is_named(usual, far, jitter):
    """Anscombe's fourth set."""
    y = [6.58, 5.76, 7.71, 8.84, 8.47, 7.04, 5.25, 12.5, 5.56, 7.91, 6.89]
    table = {"x": np.where(np.arange(11) == 7, far, usual + jitter * (np.arange(11) % 3)), "y": y}
    check = lw.fit("y ~ x", table).check(table)
    assert (check[0].rows, check[0].terms) == (("8",), ("x",))


def test_it_is_named_whatever_its_weight():
    table = {"x": [8] * 99 + [19], "y": np.random.default_rng(0).normal(size=100)}
    for weight in (0.3, 5):
        weighted = table | {"w": [1] * 99 + [weight]}
        assert lw.fit("y ~ x", weighted, weights="w").check(weighted)[0].rows == ("100",)


def test_autocorrelation_in_a_short_series_has_its_exact_p():
    expected = json.loads((REFERENCE / "answers/icecream.json").read_text())
    check = lw.fit(expected["formula"], DATA / "icecream.csv").check(DATA / "icecream.csv")
    assert (check.durbin_watson.statistic, check.durbin_watson.p) == approximate(
        (expected["statistic"], expected["p"]), 1e-6
    )
    assert "autocorrelation" in list_finding_kinds(check)


def test_few_rows_get_no_all_clear(shop):
    few, many = (lw.fit("y ~ x + z + city + x:plan", table).check(table) for table in (shop[:22], shop))
    assert "nothing of concern" not in str(few) and "could not test reliably for curvature" in str(few)
    assert str(many) == "The checks found nothing of concern."


@pytest.mark.parametrize(
    ("options", "done"),
    [
        ({"se": "HC3"}, ["robust", "HC3"]),
        ({"se": lw.NeweyWest()}, ["robust", "newey", "--cluster"]),
        ({"cluster": "run"}, ["robust", "newey", "--cluster"]),
        ({"solver": lw.Ridge(1)}, ["--se", "ridge"]),
    ],
)
def test_advice_is_never_what_was_done(options, done):
    a, e = np.random.default_rng(0).normal(size=(2, 2000))
    y = np.expm1(8 + a / 2 + a**3 / 50 + lfilter([1], [1, -0.6], e) * np.exp(a / 2) / 5)
    table = {"a": a, "y": y, "run": np.arange(2000) // 20}
    check = lw.fit("log1p(y) ~ a + a^2", table, **options).check(table)
    assert {"unequal variance", "autocorrelation"} <= set(list_finding_kinds(check))
    assert not [word for word in (*done, "log(", "a^2") if any(word in each.advice for each in check)]


@pytest.mark.parametrize("rows", [150, 50_000])
@pytest.mark.parametrize("partner", ["b", "g"])
def test_an_interaction_is_not_called_a_curve(rows, partner):
    a, b, e = np.random.default_rng(rows).normal(size=(3, rows))
    b, g = b + a / 2, np.arange(rows) % 3
    table = {"a": a, "b": b, "g": g.astype(str).astype(object) + "x", "y": 2 * a + 2 * b + 3 * g + e}
    table["y"] += a * (b if partner == "b" else g)
    check = lw.fit("y ~ a + b + g", table).check(table)
    assert f"a:{partner}" in check[0].terms and "curvature" not in list_finding_kinds(check)
    cured = lw.fit(f"y ~ a + b + g + a:{partner}", table)
    assert not cured.check(table).findings and "curved" not in str(cured.explain())


@pytest.mark.parametrize("rows", [20, 50, 400])
def test_findings_are_rare_on_clean_data(rows):
    result = 0
    for seed in range(200):
        rng = np.random.default_rng([rows, seed])
        a, b, e = rng.normal(size=(3, rows))
        rare, skewed = np.arange(rows) % 10 == 3, np.exp(b)
        table = pl.DataFrame({"a": a, "b": skewed, "g": rng.choice(["u", "v"], rows), "rare": rare})
        table = table.with_columns(y=a - skewed + rare + e)
        result += bool(lw.fit("y ~ .", table).check(table).findings)
    assert result <= 4
