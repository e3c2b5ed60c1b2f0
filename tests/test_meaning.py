"""What the output leads a person to conclude: shares, redundancy, the choice of columns, and sentences."""

import datetime as dt
import itertools
import re
import shlex

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import add_missing_values, approximate, index_by_term, run_cli, solve_least_squares

import leastwise as lw
from leastwise.analysis import shares

ROW = pl.int_range(pl.len())


def compute_shapley_shares(table, terms, needs=None, weights=1.0):
    """Average over every allowed order, with a fit by statsmodels for each subset."""
    frame, r2 = table.to_pandas(), {frozenset(): 0.0}
    for size in range(1, len(terms) + 1):
        for chosen in itertools.combinations(terms, size):
            r2[frozenset(chosen)] = smf.wls("y ~ " + " + ".join(chosen), frame, weights=weights).fit().rsquared
    orders = [
        order
        for order in itertools.permutations(terms)
        if all(order.index(part) < order.index(whole) for whole, parts in (needs or {}).items() for part in parts)
    ]
    before = {term: [frozenset(order[: order.index(term)]) for order in orders] for term in terms}
    return {term: np.mean([r2[each | {term}] - r2[each] for each in before[term]]) for term in terms}


def test_shares_are_shapley_values_beside_a_suppressor(shop, precision):
    table = shop.with_columns(twin=3 * pl.col("x") - 0.4 * pl.col("y") + ROW % 7)
    model = lw.fit("y ~ x + twin + z + city", table, weights="w")
    expected = compute_shapley_shares(table, ["x", "twin", "z", "city"], weights=table["w"].to_numpy())
    assert index_by_term(model.importance(), "share") == approximate(expected, 1e-8)


@pytest.mark.parametrize(("most", "tolerance"), [(15, 1e-9), (0, 0.01)], ids=["exact", "sampled"])
def test_an_interaction_enters_after_its_parts(shop, monkeypatch, most, tolerance):
    monkeypatch.setattr(shares, "MAX_EXACT_TERMS", most)
    table = shop.with_columns(z=pl.col("z") + pl.col("x") / 20)
    expected = compute_shapley_shares(
        table, ["x", "plan", "z", "x:plan", "x:z"], {"x:plan": ["x", "plan"], "x:z": ["x", "z"]}
    )
    actual = lw.fit("y ~ x + plan + z + x:plan + x:z", table).importance()
    assert index_by_term(actual, "share") == approximate(expected, floor=tolerance)


@pytest.mark.parametrize("solver", [None, lw.Lasso(0.5), lw.Ridge(50), lw.Subset("forward")])
@pytest.mark.parametrize("columns", [6, 40])
def test_shares_are_never_negative_and_add_up(solver, columns):
    rng = np.random.default_rng(columns)
    x = rng.normal(size=(columns, 200)) + 3 * rng.normal(size=200)
    table = {f"x{i}": each for i, each in enumerate(x)} | {"y": 2 * x[0] - 2 * x[1] + x[2] + rng.normal(size=200)}
    model = lw.fit("y ~ .", table, solver=solver)
    result = index_by_term(model.importance(), "share")
    assert min(result.values()) >= 0 and sum(result.values()) == approximate(model.stats.r2)
    assert all(share == 0 for term, share in result.items() if model.coef[term] == 0)


Y, X = pl.col("y"), pl.col("x")
DISGUISES = {
    "a fee": {"fee": (0.03 * Y).round(2)},
    "a fee in whole units": {"fee": (0.3 * Y).round()},
    "a fee that is sometimes waived or unknown": {
        "fee": pl.when(ROW % 9 > 0).then((0.03 * Y * (ROW % 50 > 0)).round(2))
    },
    "a fee that is often waived": {"fee": (0.03 * Y * (ROW % 5 > 0)).round(2)},
    "a total and a tax on it": {"total": (Y + X).round(2), "vat": (0.2 * (Y + X)).round(2)},
    "a ratio in whole units": {"margin": (100 * Y / X).round()},
    "a logarithm": {"scaled": Y.log().round(4)},
    "a power": {"scaled": Y**1.7},
    "a negative": {"loss": (-Y).cast(pl.Float32)},
    "a rank": {"rank": Y.rank("ordinal", descending=True)},
    "a total with it": {"total": (Y + X).round(2)},
    "its parts": {"a": (ROW * 7919 % 61).cast(pl.Float64), "b": (Y - ROW * 7919 % 61).round(2)},
    "parts that are blank for 0": {"a": pl.when(ROW % 4 > 0).then(ROW % 31), "b": Y - (ROW % 4 > 0) * (ROW % 31)},
    "a ratio": {"y_per_x": (Y / X).round(4)},
}


@pytest.mark.parametrize("added", DISGUISES.values(), ids=DISGUISES)
def test_the_target_in_disguise_is_left_out_or_found(shop, added):
    table = shop.with_columns(**added)
    model = lw.fit(lw.source(table, batch_rows=90), target="y")
    assert model.coef == approximate(lw.fit(shop, target="y").coef)
    assert all(f"'{name}' (" in " ".join(model.notes) for name in added)
    first = lw.fit("log(y) ~ .", table, missing="impute").check(table)[0]
    assert (first.kind, first.terms) == ("target in disguise", tuple(added))


@pytest.mark.parametrize("rows", [12, 60, 400, 20_000])
def test_strong_predictors_are_no_disguise(rows):
    for seed in range(10):
        x, z, noise = np.random.default_rng(seed).normal(size=(3, rows))
        group = np.arange(rows) % 2
        tables = [
            {"x": x.round(3), "y": (x + 0.02 * noise).round(3)},
            {"x": np.arange(rows) % 50 + 1950, "y": np.exp((np.arange(rows) % 50) / 30 + 0.005 * noise)},
            {"x": (np.arange(rows) <= rows // 200) * 1.0, "y": 6 * (np.arange(rows) <= rows // 200) + noise},
            {"x": np.array(["mouse", "elephant"])[group], "y": 6 * group + noise},
        ]
        for table in tables:
            assert lw.explore(table | {"z": z}, "y").formula == "y ~ x + z"


def test_a_tariff_keeps_its_drivers_and_a_computed_target_has_disguises_too(shop):
    model = lw.fit(shop.with_columns(y=(3 + 1.5 * X + 4 * pl.col("z")).round(2)), target="y")
    assert {"x", "z"} <= set(model.coef) and "almost perfectly by 'x' (a term of a sum" in " ".join(model.notes)
    assert "rate" not in lw.fit(shop.with_columns(rate=Y / X), target="y/x").coef


def test_shares_of_many_alike_columns_are_alike():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3000)) + rng.normal(size=3000)
    result = lw.fit("y ~ .", {f"x{i}": each for i, each in enumerate(x)} | {"y": x.sum(axis=0)}).importance()["share"]
    assert 0.7 / 400 < result.min() < result.max() < 1.4 / 400


def test_a_formula_of_nothing_but_the_disguise_is_kept_with_a_note():
    celsius = np.random.default_rng(0).normal(10, 8, 50).round(1)
    model = lw.fit({"c": celsius, "f": 1.8 * celsius + 32}, target="f")
    assert model.coef == approximate({"Intercept": 32, "c": 1.8}) and "Arithmetic ties f to 'c'" in " ".join(
        model.notes
    )


@pytest.mark.parametrize("cluster", [None, "site"])
def test_held_out_rows_have_no_say_in_a_disguise(shop, cluster):
    table, options = shop.with_columns(site=ROW % 40), {"holdout": 0.25, "cluster": cluster}
    # A huge value that is held out is only missed; one that is learnt from spoils every prediction.
    shifted = [table.with_columns(Y + 1e6 * (i == ROW)) for i in range(len(table) if cluster is None else 40)]
    moved = np.array([lw.fit("y ~ 1", each, **options).validation.r2 > -1 for each in shifted])
    held_out = pl.Series(np.resize(moved, len(table)))
    assert held_out.sum() == 100
    copy = table.with_columns(fee=pl.when(held_out).then(X).otherwise(0.03 * Y))
    assert "fee" not in lw.fit(copy.lazy(), target="y", **options).coef
    assert "fee" in lw.fit(copy, target="y", cluster=cluster).coef


@pytest.mark.parametrize("target", ["log(sale price)", "log(`sale price`)"])
def test_the_target_may_be_transformed(shop, target):
    table = shop.rename({"y": "sale price"})
    assert lw.fit(table, target=target).coef == approximate(lw.fit("log(`sale price`) ~ .", table).coef)
    assert "log(y)" in lw.fit(shop.rename({"y": "log(y)"}), target="log(y)").formula
    with pytest.raises(lw.DataError, match="Did you mean 'sale price'"):
        lw.fit(table, target="log(saleprice)")


@pytest.mark.parametrize(
    ("name", "values", "term"),
    [
        ("zip", 98001 + ROW % 9 * 11, "C(zip)"),
        ("ZipCode", 10000 + ROW % 150, None),
        ("month", ROW % 12 + 1, "C(month)"),
        ("mo_sold", ROW % 12 + 1, "C(mo_sold)"),
        ("MSSubClass", ROW % 7 * 20 + 20, "C(MSSubClass)"),
        ("month", ROW % 60, "month"),
        ("months", ROW % 12, "months"),
        ("visits_per_month", ROW % 12, "visits_per_month"),
        ("class_size", ROW % 12 + 15, "class_size"),
        ("miles_to_store", ROW % 12, "miles_to_store"),
        ("region", ROW % 5 / 2, "region"),
    ],
)
def test_plain_codes_are_categories(shop, name, values, term):
    table = shop.select("y", "x", values.alias(name))
    model = lw.fit(table, target="y")
    assert model.formula == " + ".join(filter(None, ["y ~ x", term]))
    assert (f"'{name}'" in " ".join(model.notes)) == (term != name)
    assert lw.fit(lw.source(table, types={name: "number"}), target="y").formula == f"y ~ x + {name}"


def test_a_date_beside_its_parts_is_left_out(shop):
    stamp = pl.datetime(2024, 1, 1) + pl.duration(hours=ROW * 21)
    table = shop.select("y", stamp=stamp, month=stamp.dt.month(), day=stamp.dt.day())
    assert lw.fit(table, target="y").formula == "y ~ C(month) + day"


@pytest.fixture(scope="module")
def gems():
    size, noise = np.random.default_rng(1).normal(size=(2, 3000))
    return pl.DataFrame({"size": size, "sale price": np.exp(7 + size + 0.3 * noise)})


def test_predictions_beyond_a_bound_are_counted_and_cured(gems, tmp_path):
    intercept, slope = solve_least_squares(gems["sale price"], gems["size"])
    negative = intercept + slope * gems["size"] < 0
    model = lw.fit(gems, target="sale price")
    (note,) = (note for note in model.notes if f"below 0 for {negative.sum()} rows" in note)
    assert model.predict(gems)["note"].is_not_null().equals(negative)
    assert "impossible predictions" in [each.kind for each in model.check(gems)]

    gems.write_csv(path := tmp_path / "gems.csv")
    model.save(tmp_path / "model.json")
    assert f"{negative.sum()} of 3,000 rows got a caution" in run_cli("predict", tmp_path / "model.json", path).stderr
    (cure,) = re.findall(r"--target ('.*')", note)
    cured = lw.fit(path, target=shlex.split(cure)[0])
    assert cured.predict(gems)["prediction"].min() > 0 and "below 0" not in str(cured)


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(2)
    person, year = np.repeat(np.arange(20), 6), np.tile(np.arange(2001, 2007), 20)
    y = rng.normal(0, 3, 20)[person] + 0.3 * year + 2 * (person % 2) * (year > 2003) + rng.normal(0, 0.3, 120)
    return pl.DataFrame({"person": person, "year": year, "y": y, "x": rng.normal(size=120)}).with_columns(
        treated=pl.col("person") % 2 * 1.0,
        team="t" + (pl.col("person") % 4).cast(pl.String),
        age=pl.col("year") - 1950 - pl.col("person") * 3 % 11,
    )


@pytest.mark.parametrize("options", [{}, {"se": "HC1"}], ids=str)
@pytest.mark.parametrize(
    ("determined", "rest"),
    [("treated", "C(person)"), ("team", "C(person)"), ("age", "C(person) + C(year)"), ("year", "C(year)*team")],
)
def test_what_a_category_determines_is_left_out(people, precision, tmp_path, determined, rest, options):
    expected = lw.fit(f"y ~ x + {rest}", people, **options)
    for formula in (f"y ~ {determined} + x + {rest}", f"y ~ x + {rest} + {determined}"):
        model = lw.fit(formula, people, **options)
        model.save(tmp_path / "model.json")
        for each in (model, lw.load(tmp_path / "model.json")):
            assert {term: value for term, value in each.coef.items() if value is not None} == approximate(
                expected.coef, 1e-6
            )
            assert each.predict(people, "confidence")["upper"].to_list() == approximate(
                expected.predict(people, "confidence")["upper"].to_list(), 1e-7
            )
        assert f"Left out {determined}" in " ".join(model.notes)


@pytest.mark.parametrize("right", ["C(person) + C(year) + treated:{}", "treated*{} + C(person)"])
def test_the_chosen_reference_holds(people, precision, right):
    coef = lw.fit("y ~ " + right.format("C(year, ref=2003)"), people).coef
    means = people.group_by("year").agg(Y.filter(treated=1).mean() - Y.filter(treated=0).mean())
    gaps = dict(means.rows())
    for year in (2001, 2002, 2006):
        (term,) = (term for term in coef if "treated" in term and str(year) in term)
        assert coef[term] == approximate(gaps[year] - gaps[2003])


@pytest.mark.parametrize("right", ["x + z", "city + x + z"])
def test_inflation_does_not_depend_on_an_intercept(shop, right):
    assert lw.fit(f"y ~ 0 + {right}", shop).vif().rows() == approximate(lw.fit(f"y ~ {right}", shop).vif().rows())


def test_compare_shows_only_errors_of_the_same_held_out_rows(shop):
    table = add_missing_values(shop, z=7)
    plain = lw.fit("y ~ x", table, holdout=0.2)
    assert lw.compare(plain, lw.fit("log(y) ~ x + city", table, holdout=0.2)).stats["held_out_rmse"].count() == 2
    for formula, options in [("y ~ x", {"holdout": 0.2, "seed": 1}), ("y ~ x", {"cv": 5}), ("y ~ z", {"holdout": 0.2})]:
        comparison = lw.compare(plain, lw.fit(formula, table, **options))
        assert not comparison.stats["held_out_rmse"].count() and "held-out errors are not shown" in str(comparison)


def test_clusters_with_their_own_dummies_say_why_no_row_is_scored(people, tmp_path):
    model = lw.fit("y ~ x + C(person)", people, cluster="person", cv=4)
    assert model.validation.n == 0 and "each cluster of 'person' is held out whole" in " ".join(model.notes)
    lw.fit("y ~ x + C(person)", people, cluster="person").report(people, tmp_path / "report.html")
    assert "is held out whole" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("missing", ["drop", "impute"])
@pytest.mark.parametrize(
    ("values", "words", "step"),
    [
        (ROW % 2, "Compared with v = 0, v = 1 goes with", 1),
        (ROW % 2 * 4 + 2015, "Compared with v = 2015, v = 2019 goes with", 4),
        (ROW % 11 / 10, "Each extra 0.1 units of v goes with", 0.1),
        (ROW % 11 / 1e5, "Each extra 1e-05 units of v goes with", 1e-5),
        (ROW % 11 * 1e6, "Each extra 1,000,000 units of v goes with", 1e6),
        ((ROW % 40 == 3) * (1 + ROW % 3 // 2), "Each extra unit of v goes with", 1),
        (ROW % 11, "Each extra unit of v goes with", 1),
        (pl.lit(dt.date(2000, 1, 1)) + pl.duration(days=ROW % 11 * 300), "Each extra year of v goes with", 365.25),
    ],
)
def test_sentences_speak_of_a_step_that_the_column_takes(shop, values, words, step, missing):
    table = shop.with_columns(v=values).with_columns(Y + 9 * pl.col("v").rank("dense"))
    model = lw.fit("y ~ v + x", add_missing_values(table, v=13), missing=missing)
    assert f"{words} {model.coef['v'] * step:.3g} more y" in str(model.explain())


def test_too_few_rows_names_the_gaps_that_dropped_them(shop):
    table = shop.with_columns(z=pl.when(ROW < 3).then("z"))
    for formula, options in (("y ~ x + z + w", {}), ("y ~ x + z", {"cv": 3})):
        with pytest.raises(lw.DataError, match="Only 3 of 400 rows can be used: 'z' is missing in 397 rows.*impute"):
            lw.fit(formula, table, **options)


def test_a_hint_with_backticks_says_how_to_quote_them(shop, tmp_path):
    shop.rename({"x": "floor area"}).write_csv(tmp_path / "shop.csv")
    assert "'single quotes'" in run_cli("fit", tmp_path / "shop.csv", "y ~ floor area").stderr


def test_the_summary_opens_in_plain_words_and_explains_its_terms(shop):
    text = " ".join(str(lw.fit("y ~ x + city", shop, cv=5)).split())
    opening, key = text[: text.index("y = ")], text[text.index(" Key ") :]
    assert "accounts for" in opening and "R²" not in opening and "RMSE" not in opening
    assert all(term in key for term in ("estimate", "std. error", "R²", "RMSE", "MAE", "cost J", "sigma", "AIC", "BIC"))
