"""Tables and plots for a paper."""

import numpy as np
import polars as pl
import pytest
from support import ROOT, approximate

import leastwise as lw

CASTLE = ROOT / "examples/castle.csv"


@pytest.fixture(scope="module")
def models():
    return [
        lw.fit("log(homicides) ~ law + poverty + C(year)", CASTLE, se="HC1"),
        lw.fit("log(homicides) ~ law + unemployment + poverty | state + year", CASTLE, cluster="state"),
    ]


def list_cells(comparison):
    lines = [
        line.strip("| ").split(" | ")
        for line in comparison.to_markdown().replace("\\", "").splitlines()
        if " | " in line
    ]
    return {first: rest for first, *rest in lines}


def test_rows_for_effects_errors_clusters_and_within(models):
    rows = list_cells(lw.compare(*models))
    assert rows["state effects"] == rows["year effects"] == ["no", "yes"] and rows["standard errors"] == [
        "HC1",
        "clustered",
    ]
    assert rows["state clusters"] == ["", "42"] and float(rows["within R²"][1]) == approximate(
        models[1].stats.r2_within, 1e-3
    )


def test_keep_drop_labels_and_stars(models):
    def terms(**options):
        return [
            name for name in list_cells(lw.compare(*models, **options)) if name in {**models[0].coef, **models[1].coef}
        ]

    assert terms(keep=["poverty", "law"]) == ["poverty", "law"]
    assert terms(drop=["year", "Intercept"]) == ["law", "poverty", "unemployment"]
    assert terms(keep="C(year)[200*", drop="C(year)[2001]") == [f"C(year)[{year}]" for year in range(2002, 2010)]
    rows = list_cells(lw.compare(*models, labels={"poverty": "Poverty (%)", "state": "State"}, stars=(0.001, 0.9)))
    ps = [model.coefficients().filter(term="poverty")["p"][0] for model in models]
    assert [cell.count("*") for cell in rows["Poverty (%)"]] == [
        (p < 0.9) + (p < 0.001) for p in ps
    ] and "State effects" in rows
    for options in ({"keep": "lwa"}, {"labels": {"lwa": "Law"}}):
        with pytest.raises(lw.LeastwiseError, match="Did you mean 'law'"):
            lw.compare(*models, **options)


def test_latex_is_booktabs(models):
    text = lw.compare(*models, labels={"poverty": "Poverty (%) & more"}, stars=True).to_latex()
    assert r"\hline" not in text and text.count(r"\midrule") == 2 and r"\toprule" in text and r"\bottomrule" in text
    assert r"Poverty (\%) \& more & " in text and "$^{***}$" in text and "$-$" in text


def test_an_f_test_of_further_effects_equals_that_of_dummies():
    pairs = [("law | state", "law | state + year"), ("law + C(state)", "law + C(state) + C(year)")]
    actual, expected = (lw.compare(*(lw.fit(f"homicides ~ {right}", CASTLE) for right in pair)).tests for pair in pairs)
    assert actual["f"][0] and actual.rows() == approximate(expected.rows())


@pytest.mark.parametrize("term", ["treated:C(year, ref=2006)", "C(since, ref=-1)"])
def test_an_event_plot_shows_each_period_against_the_reference(term):
    table = pl.read_csv(CASTLE).with_columns(since=pl.when(treated=1).then(pl.col("year") - 2007).otherwise(-1))
    model = lw.fit(f"homicides ~ {term} | state + year", table, cluster="state")
    means = table.group_by("year", "treated").agg(pl.col("homicides").mean()).sort("year", "treated")["homicides"]
    gaps = np.diff(means.to_numpy().reshape(-1, 2))[:, 0]
    _, estimates, reference = model.plot("event").axes[0].collections
    assert np.nan_to_num(estimates.get_offsets().filled(0)[:, 1]).tolist() == approximate((gaps - gaps[6]).tolist())
    assert reference.get_offsets().tolist() == [[6, 0]]
