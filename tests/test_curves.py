"""Splines, bins, comparisons, offsets, pools and typical values, against columns made by hand."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import add_missing_values, approximate, assert_same_fit, index_by_term, solve_least_squares

import leastwise as lw
from leastwise.sufficient_statistics import stateful_transforms


def build_natural_spline_basis(x, knots):
    """The truncated powers of Hastie, Tibshirani and Friedman's equation 5.4."""

    def d(k):
        return (np.maximum(x - knots[k], 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - knots[k])

    return [x, *(d(k) - d(-2) for k in range(len(knots) - 2))]


@pytest.fixture(scope="module")
def waves(shop):
    return shop.with_columns(y=pl.col("y") - 2 * pl.col("x") + 30 * (pl.col("x") / 6).sin() + 100)


def predict_values(model, rows, **options):
    return model.predict(rows, **options)["prediction"].to_list()


@pytest.mark.parametrize("df", [1, 2, 4, 9])
def test_a_spline_is_the_natural_cubic_at_quantiles(waves, precision, df):
    x, new = waves["x"].to_numpy(), np.array([-40.0, 20, 47.3, 61, 75, 300])
    knots = np.quantile(x, np.linspace(0, 1, df + 1))
    intercept, *slopes = solve_least_squares(waves["y"], *build_natural_spline_basis(x, knots))
    model = lw.fit(f"y ~ spline(x, df={df})", lw.source(waves, batch_rows=70))
    assert predict_values(model, {"x": new}) == approximate(
        (intercept + np.dot(slopes, build_natural_spline_basis(new, knots))).tolist(), 1e-8
    )
    heights = predict_values(model, {"x": knots})
    assert list(model.coef.values()) == approximate([heights[0], *(each - heights[0] for each in heights[1:])], 1e-8)


def test_a_spline_is_one_term(waves, precision):
    x = waves["x"].to_numpy()
    made = dict(zip("abc", build_natural_spline_basis(x, [x.min(), 45, 55, x.max()]), strict=True))
    frame = waves.with_columns(**made).to_pandas()
    small, large = (smf.ols(f"y ~ z + {each}", frame).fit() for each in ("(a + b + c) + city", "(a + b + c) * city"))
    model = lw.fit("y ~ z + spline(x, knots=[55, 45]) * city", waves)
    assert index_by_term(model.anova(), "f")["spline(x, knots=[55, 45]):city"] == approximate(
        large.compare_f_test(small)[0], 1e-7
    )
    assert model.anova(3)["df"].to_list() == [1, 3, 2, 6, 387]
    assert len(model.importance()) == len(model.vif()) == 4
    robust = lw.fit(model.formula, waves, se="HC3")
    assert index_by_term(robust.coefficients(), "std_error")["z"] == approximate(large.HC3_se["z"], 1e-7)
    above, below = (np.array(predict_values(model, waves.with_columns(pl.col("x") + step))) for step in (1e-4, -1e-4))
    assert index_by_term(model.effects(), "estimate")["x"] == approximate(np.mean(above - below) / 2e-4, 1e-6)


def test_a_line_is_nested_in_its_spline(waves):
    line, curve = lw.fit("y ~ x", waves), lw.fit("y ~ spline(x)", waves)
    assert "F(3, 395)" in str(lw.compare(line, curve))


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_units_do_not_matter_to_a_spline(waves, scale):
    model = lw.fit("y ~ spline(x)", waves.with_columns(pl.col("x") * scale))
    assert model.stats.rss == approximate(lw.fit("y ~ spline(x)", waves).stats.rss)


def test_ties_leave_a_spline_usable(waves):
    few = lw.fit("y ~ spline(w, df=6)", waves)
    assert few.stats.rss == approximate(lw.fit("y ~ C(w)", waves).stats.rss) and "only the knots 1, 2, 3 and 4" in str(
        few.notes
    )
    mostly_zero = lw.fit("y ~ spline(clip(x, 58, 99), df=4)", waves)
    assert None not in mostly_zero.coef.values() and len(mostly_zero.coef) == 5
    assert list(lw.fit("y ~ spline(x)", waves.with_columns(x=1.0)).coef.values())[1:] == [None]


def test_frequencies_move_the_knots(waves):
    repeated = waves[np.repeat(np.arange(len(waves)), waves["w"])]
    formula = "y ~ spline(x) + pool(city, 1)"
    assert_same_fit(lw.fit(formula, waves, frequencies="w"), lw.fit(formula, repeated))


def test_a_large_file_gets_knots_from_a_sketch(tmp_path, monkeypatch):
    monkeypatch.setattr(stateful_transforms, "MAX_EXACT_VALUES", 0)
    x = np.random.default_rng(0).lognormal(size=600_000)
    frame = pl.DataFrame({"x": x, "y": np.log(x)})
    frame.write_parquet(tmp_path / "rows.parquet")
    sketched, exact = (
        lw.fit("y ~ spline(x)", lw.source(each, batch_rows=50_000)) for each in (tmp_path / "rows.parquet", frame)
    )
    assert "sketch" in str(sketched.notes) and "sketch" not in str(exact.notes)
    assert sketched.coef != exact.coef and list(sketched.coef.values()) == approximate(list(exact.coef.values()), 1e-3)


def test_folds_learn_their_own_knots_and_pools(waves):
    """Two clusters make two folds, each with its own commonest city."""
    half = pl.int_range(pl.len()) < 200
    table = waves.with_columns(half=half, city=pl.when(pl.col("w") > 2).then(half.cast(pl.String)).otherwise("city"))
    formula, halves = "y ~ spline(x) + pool(city, 1)", table.partition_by("half")
    squares = [lw.fit(formula, one).evaluate(other).rmse ** 2 for one, other in (halves, halves[::-1])]
    assert lw.fit(formula, table, cluster="half", cv=2).validation.rmse == approximate(np.sqrt(np.mean(squares)))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (lambda x: -((x - 5) ** 2), "from 0 to 5, y rises by 25; it then falls by 25 up to 10"),
        (lambda x: 10 - 10 * np.exp(-x), r"from 0 to 10, y rises by 9\.\d, steeply at first"),
        (lambda x: 0 * x, "no clear change"),
    ],
)
def test_a_curve_is_told_in_words(shape, words):
    x = np.linspace(0, 10, 2001)
    model = lw.fit("y ~ spline(x, df=8)", {"x": x, "y": shape(x) + np.random.default_rng(0).normal(0, 0.1, len(x))})
    assert pl.Series([model.explain()[1]]).str.contains(words).item(), model.explain()


def test_bins_and_comparisons_are_the_columns_that_they_say(shop, precision):
    day = pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(pl.len()) % 90)
    table = add_missing_values(shop.with_columns(day=day), x=9, city=11)
    formula = 'y ~ cut(x, [40, 50.5]) + I(city == "Oslo") + (z >= 2) + I(w != 3):z + I("2024-03-01" > day) + cos(z)'
    model, rows = lw.fit(formula, table), table.drop_nulls()
    x, z = rows["x"], rows["z"]
    columns = [(x > 40) & (x <= 50.5), x > 50.5, rows["city"] == "Oslo", z >= 2, rows["day"] < dt.date(2024, 3, 1)]
    assert list(model.coef.values()) == approximate(
        solve_least_squares(rows["y"], *columns, z.cos(), (rows["w"] != 3) * z)
    )
    assert list(model.coef)[1:4] == [
        "cut(x, [40, 50.5])[(40, 50.5]]",
        "cut(x, [40, 50.5])[> 50.5]",
        'I(city == "Oslo")',
    ]
    said = str(model.explain())
    assert 'other rows, city == "Oslo" goes with' in said and "other rows, z >= 2 goes with" in said
    assert index_by_term(model.effects(), "estimate")["z >= 2"] == approximate(model.coef["I(z >= 2)"])


@pytest.mark.parametrize("rest", ["x*city", "x | city", "1 | x ~ w"])
@pytest.mark.parametrize("options", [{}, {"se": "HC1", "cv": 3, "weights": "w"}])
def test_an_offset_is_taken_from_the_target_and_given_back(shop, precision, rest, options):
    model = lw.fit(f"y ~ offset(3 * z) + {rest}", shop, **options)
    net = lw.fit(f"I(y - 3 * z) ~ {rest}", shop, **options)
    assert_same_fit(model, net)
    assert model.stats.r2 == approximate(net.stats.r2)
    assert predict_values(model, shop) == approximate((net.predict(shop)["prediction"] + 3 * shop["z"]).to_list())
    assert model.evaluate(shop).rmse == approximate(net.evaluate(shop).rmse)


def test_an_offset_counts_in_effects_and_means(shop):
    model, free = lw.fit("y ~ offset(3 * z) + z + city", shop), lw.fit("y ~ z + city", shop)
    assert model.effects()["estimate"].to_list() == approximate(free.effects()["estimate"].to_list())
    assert model.means("city")["mean"].to_list() == approximate(free.means("city")["mean"].to_list())
    assert " + offset(3 * z)\n" in str(model) and "variation in y beyond offset(3 * z)" in model.explain()[0]


def test_pooling_keeps_the_commonest_levels(shop):
    table = shop.with_columns(city=pl.when(pl.col("w") > 1).then(pl.lit("Rome")).otherwise("city"))
    model = lw.fit("y ~ pool(city, 1)", table)
    assert list(model.coef.values()) == approximate(solve_least_squares(table["y"], table["city"] != "Rome"))
    scored = model.predict({"city": ["Lima", "Quito"]})
    assert scored["prediction"].n_unique() == 1 and "rare or new" in scored["note"][1]


def test_typical_values_stand_in(shop, precision):
    table = add_missing_values(shop, x=7)
    model = lw.fit("y ~ x*city + missing(x) + z", table, missing="typical")
    filled = table.with_columns(gap=pl.col("x").is_null(), x=pl.col("x").fill_null(pl.col("x").median()))
    expected = lw.fit("y ~ x*city + gap + z", filled)
    assert list(model.coef.values()) == approximate(list(expected.coef.values()))
    assert len(lw.fit("y ~ z*missing(x)", table, missing="typical").explain()) == 3
    shares = dict(shop["city"].value_counts(normalize=True).rows())
    each = predict_values(model, {"x": [60] * 3, "z": [1] * 3, "city": list(shares)})
    scored = model.predict({"x": [60, 60], "z": [1, 1], "city": ["Quito", None]})
    assert scored["prediction"].to_list() == approximate([np.dot(each, list(shares.values()))] * 2)
    assert "'Quito', which no training row had. The average level stands in." in scored["note"][0]


def test_all_of_it_is_saved_updated_and_reported(waves, tmp_path):
    formula = 'log(y) ~ spline(x)*plan + cut(z, [1, 2]) + pool(w, 2) + I(city == "Oslo") + offset(z / 50)'
    model = lw.fit(formula, waves, cv=3)
    model.save(tmp_path / "model.json")
    loaded = lw.load(tmp_path / "model.json")
    assert str(loaded) == str(model) and loaded.explain() == model.explain()
    assert loaded.predict(waves, "calibrated").equals(model.predict(waves, "calibrated"))
    assert loaded.update(waves).coef == approximate(model.coef)
    loaded.report(waves, tmp_path / "report.html")


def test_the_what_if_panel_follows_predict(waves, browser, tmp_path):
    formula = (
        "log(y) ~ spline(x)*plan + spline(x, df=2):spline(z, df=2) + cut(w, [1, 2]) + pool(city, 2) + offset(z / 50)"
    )
    model = lw.fit(formula, waves, solver=lw.Shrinkage(), missing="typical")
    model.report(waves, tmp_path / "report.html", level=0.8)
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    for x, w in (("12", "1"), ("51.5", "2"), ("", "2.5"), ("95", "4")):
        page.fill("input[name=x]", x)
        page.fill("input[name=w]", w)
        row = page.evaluate(
            "Object.fromEntries([...document.querySelectorAll('input, select')].map(f => [f.name, [f.value]]))"
        )
        shown = page.evaluate("({...document.getElementById('prediction').dataset})")
        expected = model.predict(row, "prediction", level=0.8).drop("note").row(0, named=True)
        assert {name: float(shown[name]) for name in expected} == approximate(expected, 1e-8)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ spline(x, df=0)", "whole df"),
        ("y ~ spline(x, knots=c(1, 2))", "square brackets"),
        ("y ~ ns(x, 3)", "'spline'"),
        ("y ~ log(spline(x))", "not a number"),
        ("y ~ spline(city)", "city"),
        ("y ~ spline(x, 99):spline(z, 99)", "5,000 columns"),
        ("y ~ spline(log(x - 40))", r"log\(x - 40\) is undefined"),
        ("y ~ cut(x, [3, 2])", "rising breaks"),
        ("y ~ cut(x, 3)", "rising breaks"),
        ("y ~ pool(city)", "commonest"),
        ("y ~ clip(x, 9, 1)", "lower limit first"),
        ("y ~ offset(x):z", "by itself"),
        ("y ~ I(offset(x) + 1)", "by itself"),
        ("y ~ missing(x)", "typical"),
        ('y ~ I(x == "a")', "numbers with text"),
        ('y ~ I(city < "Oslo")', "Use == or !="),
    ],
)
def test_refusals(shop, formula, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.fit(formula, shop)
