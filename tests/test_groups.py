"""A fit for each group. The oracle is the fit of a group's rows alone, which other tests check against R."""

import datetime
import json

import numpy as np
import polars as pl
import pytest
from support import Exact, add_missing_values, approximate, assert_same_fit, run_cli

import leastwise as lw
from leastwise.sufficient_statistics import grouped_statistics

FORMULA = "log(y) ~ x*plan + log(z) + offset(z / 50)"


@pytest.fixture(scope="module")
def shops(shop):
    return add_missing_values(shop.with_columns(shop=pl.int_range(pl.len()) % 5), x=17, shop=41)


def select_group_rows(table, model, group, by="shop"):
    return model.coefficients().filter(pl.col(by) == group).drop(by), table.filter(pl.col(by) == group)


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize(
    "options", [{}, {"weights": "w"}, {"frequencies": "w", "se": "HC1"}, {"weights": "w", "se": "HC3"}], ids=str
)
@pytest.mark.parametrize("formula", [FORMULA, "y ~ 0 + x + city:plan"])
def test_each_group_is_its_own_fit(shops, formula, options, tmp_path):
    lw.fit(formula, lw.source(shops, batch_rows=90), by="shop", **options).save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    assert list(model) == [0, 1, 2, 3, 4] and model.coefficients().columns[:2] == ["shop", "term"]
    for group in model:
        table, rows = select_group_rows(shops, model, group)
        expected = lw.fit(formula, rows, **options)
        assert table.rows() == approximate(expected.coefficients().rows(), 1e-8)
        assert_same_fit(model[group], expected, 1e-8)
        assert vars(model[group].stats) == approximate(vars(expected.stats), 1e-8)
        assert model[group].effects().rows() == approximate(expected.effects().rows(), 1e-8)
        assert model[group].means("plan").rows() == approximate(expected.means("plan").rows(), 1e-8)
        assert model.predict(rows, "prediction").rows() == approximate(
            expected.predict(rows, "prediction").rows(), 1e-8
        )
        assert model.groups.row(group)[1:5] == approximate(
            (expected.stats.n, expected.stats.r2, expected.stats.rmse, expected.stats.sigma)
        )


@pytest.mark.usefixtures("precision")
def test_a_group_keeps_its_digits_however_far_from_the_others():
    rng = np.random.default_rng(0)
    centres, spreads = np.repeat([0, 1e9, 1e-3, -2e4], 50), np.repeat([1e12, 1, 1e-6, 3], 50)
    x = centres + spreads * rng.normal(size=200)
    rows = pl.DataFrame({"g": np.repeat(range(4), 50), "x": x, "y": (x - centres) / spreads + rng.normal(size=200)})
    model = lw.fit("y ~ x + x^2", lw.source(rows.sample(fraction=1, shuffle=True, seed=0), batch_rows=70), by="g")
    for group in (0, 2, 3):
        table, own = select_group_rows(rows, model, group, "g")
        expected = lw.fit("y ~ x + x^2", own)
        assert table.rows() == approximate(expected.coefficients().rows(), 1e-9)
        assert model.predict(own)["prediction"].to_list() == approximate(
            expected.predict(own)["prediction"].to_list(), 1e-9
        )
    table, own = select_group_rows(rows, lw.fit("y ~ x", rows, by="g"), 1, "g")
    exact = Exact([[1, each] for each in own["x"]], own["y"].to_list())
    assert table["estimate"].to_list() == approximate([float(each) for each in exact.coef], 1e-12)


@pytest.mark.usefixtures("precision")
def test_a_poor_group_gets_a_note_and_spoils_no_other(shop):
    kinds = {
        "good": shop[:100],
        "tiny": shop[100:102],
        "flat": shop[110:150].with_columns(z=pl.lit(2.0)),
        "tied": shop[150:200].with_columns(z=pl.col("x") / 10),
        "no Lima": shop[200:300].filter(pl.col("city") != "Lima"),
        "no Oslo": shop[300:].filter(pl.col("city") != "Oslo"),
    }
    rows = pl.concat(each.with_columns(shop=pl.lit(name)) for name, each in kinds.items())
    model = lw.fit("y ~ x + z + city", rows, by="shop")
    notes = dict(model.groups.select("shop", "note").rows())
    assert notes["good"] is None and "too few rows" in notes["tiny"] and "reference" in notes["no Lima"]
    assert "Left out z" in notes["flat"] and "Left out z" in notes["tied"] and "no row has" in notes["no Oslo"]
    for name in kinds.keys() - {"tiny"}:
        table, own = select_group_rows(rows, model, name)
        expected = lw.fit("y ~ x + z + city", own)
        assert table.drop_nulls("estimate").rows() == approximate(
            expected.coefficients().drop_nulls("estimate").rows(), 1e-8
        )
        assert_same_fit(model[name], expected, 1e-8)
        others = shop.with_columns(shop=pl.lit(name))
        assert model.predict(others)["prediction"].to_list() == approximate(
            expected.predict(others)["prediction"].to_list()
        )
    assert dict(model.variation().select("term", "groups").rows()) == {
        "Intercept": 2, "x": 4, "z": 3, "city[Oslo]": 3, "city[Paris]": 4
    }  # fmt: skip
    with pytest.raises(lw.DataError, match="'tiny'.*2 usable rows"):
        model["tiny"]
    new = shop[:3].with_columns(shop=pl.Series(["tiny", "other", None]))
    assert [note[:20] for note in model.predict(new)["note"]] == [
        "This group of 'shop'",
        "No training row was ",
        "Column 'shop' is mis",
    ]


def test_several_columns_dates_and_flags_make_groups(shop):
    rows = shop.with_columns(
        day=pl.date(2024, 1, pl.col("w") % 2 + 1), paid=pl.col("plan") == "paid", half=pl.col("w") % 2 * 1e-7
    )
    for by, label in [(["city", "day"], ("Oslo", datetime.date(2024, 1, 2))), (["paid"], (True,)), (["half"], (1e-7,))]:
        own = rows.filter(**dict(zip(by, label, strict=True)))
        model = lw.fit("y ~ x", rows, by=by)
        assert_same_fit(model[label], lw.fit("y ~ x", own))
        assert model.predict(own)["prediction"].count() == len(own) and all(each in model for each in model)


@pytest.mark.parametrize("spread", [0.0, 0.5])
def test_the_real_spread_is_told_from_chance(spread):
    rng = np.random.default_rng(1)
    g, x = np.repeat(np.arange(2_000), 12), rng.normal(size=24_000)
    rows = {"g": g, "x": x, "y": (1 + spread * rng.normal(size=2_000))[g] * x + rng.normal(size=24_000)}
    model = lw.fit("y ~ x", rows, by="g")
    slope = model.variation().row(1, named=True)
    assert slope["real_sd"] == pytest.approx(spread, abs=0.07) and (slope["p"] < 0.01) == bool(spread)
    assert len(str(model).splitlines()) < 30


def test_validation_scores_each_row_by_its_group(shop):
    model = lw.fit("y ~ x + z", shop, by="city", cv=4)
    assert model.validation.rmse == approximate(lw.fit("y ~ (x + z) * city", shop, cv=4).validation.rmse)
    assert model.evaluate(shop).rmse == approximate(lw.fit("y ~ (x + z) * city", shop).stats.rmse)


def test_lags_go_by_the_panel(shop):
    rows = shop.with_columns(shop=pl.int_range(pl.len()) // 100, t=pl.int_range(pl.len()) % 100)
    model = lw.fit("y ~ lag(y) + x", rows, by="shop", time="t", panel="shop")
    assert_same_fit(model[2], lw.fit("y ~ lag(y) + x", rows.filter(shop=2), time="t"))
    assert model.predict(rows)["prediction"].count() == 396
    assert lw.fit("y ~ lag(y) + x", rows, by="shop", time="t").coefficients().equals(model.coefficients())


def test_reports_keep_labels_as_text(shop, tmp_path):
    rows = shop.with_columns(city="<script>$" + pl.col("city"))
    model = lw.fit(rows, target="y", by="city")
    model.report(rows, tmp_path / "report.html")
    model.report(rows, tmp_path / "report.xlsx")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page + model._repr_html_() and page.count("<img") == 5
    assert lw.explore(lw.source(tmp_path / "report.xlsx", sheet="Coefficients")).rows == 15


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda shop: lw.fit("y ~ x", shop, by="city", solver=lw.Huber()), "plain least squares"),
        (lambda shop: lw.fit("y ~ x", shop, by="city", cluster="w"), "HC0 to HC3"),
        (lambda shop: lw.fit("y ~ x | w", shop, by="city"), "effects"),
        (lambda shop: lw.fit("y ~ x", shop, by="city", missing="impute"), "other groups"),
        (lambda shop: lw.fit("y ~ x + city", shop, by="city"), "constant in each"),
        (lambda shop: lw.fit(shop, target="y", by="city", auto=True), "Leave out by"),
        (lambda shop: lw.fit("y ~ x + w", shop, by=["y", "z"]), "take 'y' out"),
        (lambda shop: lw.fit("y ~ w + city", shop, by=["x", "z"]), "No group"),
        (lambda shop: lw.fit("y ~ x", shop, by="city")["Olso"], "Did you mean 'Oslo'"),
        (lambda shop: lw.fit("y ~ x", shop, by="city").to_sql("rows"), r"model\[group\].to_sql"),
        (lambda shop: lw.fit("y ~ x", shop).update(lw.fit("y ~ x", shop, by="city")), "each group"),
        (lambda shop: lw.fit("y ~ x", shop, by="city").report(shop[:99], "unwritten.html"), "differs"),
    ],
)
def test_refusals(shop, job, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        job(shop)


def test_too_many_groups_are_refused(shop, monkeypatch):
    monkeypatch.setattr(grouped_statistics, "MAX_GRAM_ELEMENTS", 900)
    with pytest.raises(lw.DataError, match="limit is 100"):
        lw.fit("y ~ z", shop, by="x")


def test_the_command_line(shop, tmp_path):
    data, whole, one = tmp_path / "shop.csv", tmp_path / "all.json", tmp_path / "oslo.json"
    shop.write_csv(data)
    assert (
        len(json.loads(run_cli("fit", data, "y ~ x", "--by", "city", "--save", whole, "--json").stdout)["groups"]) == 3
    )
    assert (
        "real sd" in run_cli("show", whole).stdout and len(run_cli("predict", whole, data).stdout.splitlines()) == 401
    )
    assert "--group" in run_cli("export", whole, "--sql", "sqlite", "--table", "t").stderr
    assert "--group" in run_cli("show", whole, "--anova", "2").stderr
    run_cli("show", whole, "--group", "Oslo", "--save", one)
    assert_same_fit(lw.load(one), lw.fit("y ~ x", shop.filter(city="Oslo")))
