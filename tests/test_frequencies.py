"""A row with a frequency is that many rows."""

from dataclasses import asdict

import polars as pl
import pytest
from support import add_missing_values, approximate, assert_same_fit

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")


@pytest.fixture(scope="module")
def tables(shop):
    row = pl.int_range(pl.len())
    counted = add_missing_values(shop, z=11).with_columns(
        n=row * 7 % 4, site=row % 30, pair=row // 2, tax=pl.col("x") + row % 9
    )
    return lw.source(counted, batch_rows=90), counted.filter(pl.col("n") > 0).select(pl.all().repeat_by("n").explode())


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ scale(x) + log(z)*city", {"missing": "impute"}),
        ("y ~ x + z + city", {"se": "HC3"}),
        ("y ~ x + z + city", {"cluster": ["site", "pair"]}),
        ("y ~ x + z + city", {"solver": lw.Subset()}),
        ("y ~ x + z + city", {"solver": lw.Ridge(30)}),
        ("y ~ x + z | pair + site", {"se": "HC1"}),
        ("y ~ z | site | x ~ tax + plan", {"cluster": "site"}),
    ],
)
def test_frequencies_equal_repeated_rows(tables, tmp_path, formula, options, weights):
    counted, repeated = tables
    lw.fit(formula, counted, frequencies="n", weights=weights, **options).save(tmp_path / "model.json")
    model, expected = lw.load(tmp_path / "model.json"), lw.fit(formula, repeated, weights=weights, **options)
    assert_same_fit(model, expected, 1e-9)
    assert asdict(model.stats) == approximate(asdict(expected.stats)) and model.notes == expected.notes
    scores, expected_scores = model.evaluate(counted), expected.evaluate(repeated)
    assert (scores.n, scores.unscored, scores.mae) == approximate(
        (expected_scores.n, expected_scores.unscored, expected_scores.mae)
    )
    checked, expected_checks = model.check(counted), expected.check(repeated)
    for name in ("breusch_pagan", "reset", "jarque_bera"):
        assert getattr(getattr(checked, name), "p", None) == approximate(
            getattr(getattr(expected_checks, name), "p", None), 1e-6
        )
    assert checked.press == approximate(expected_checks.press)
    if "|" not in formula:
        assert model.predict(repeated, "prediction", mean=True).rows() == approximate(
            expected.predict(repeated, "prediction", mean=True).rows()
        )
    if "log" in formula:
        assert model.means("city").rows() == approximate(expected.means("city").rows())


@pytest.mark.parametrize("wrong", [1.5, -1.0, float("inf")])
def test_a_frequency_is_a_whole_number(shop, wrong):
    table = shop.with_columns(n=pl.when(pl.int_range(pl.len()) == 6).then(wrong).otherwise(2.0))
    with pytest.raises(lw.DataError, match="'n' has .* at data row 7, but a frequency is a whole number"):
        lw.fit("y ~ x", table, frequencies="n")


def test_a_target_alone_leaves_out_the_frequencies_and_rows_stay_whole(shop):
    model = lw.fit(shop, target="y", frequencies="w", cv=4)
    assert "w" not in model.coef and model.validation.n == shop["w"].sum()
    with pytest.raises(lw.LeastwiseError, match="do not go with frequencies"):
        lw.fit("y ~ x", shop, frequencies="w", se=lw.NeweyWest())
