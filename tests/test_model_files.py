import json

import numpy as np
import polars as pl
import pytest
from support import ROOT, add_missing_values, approximate, assert_same_fit

import leastwise as lw

pytestmark = pytest.mark.usefixtures("precision")

OPTIONS = [
    {},
    {"weights": "w", "se": "HC3", "holdout": 0.2},
    {"cluster": ["city", "w"], "missing": "impute"},
    {"se": lw.NeweyWest()},
    {"solver": lw.GradientDescent(0.01, iterations=np.int64(20), initial={"z": 1})},
    {"solver": lw.ElasticNet(rule="1se"), "cv": 3},
    {"solver": lw.Ridge(2)},
    {"solver": lw.Subset("forward"), "missing": "impute"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_loaded_model_is_the_original(shop, tmp_path, options):
    table = add_missing_values(shop, x=9).rename({"plan": "a `b`"}).with_columns(secret=pl.lit("unused-memo"))
    model = lw.fit("log(y) ~ scale(x)^2 + z + C(city, ref='Oslo')*I(-x/z) + lower(`a ``b```)", table, **options)
    model.save(path := tmp_path / "model.json")
    loaded = lw.load(path)
    assert (str(loaded), loaded.to_dict(), loaded.explain(), loaded.to_sql("t")) == (
        str(model),
        model.to_dict(),
        model.explain(),
        model.to_sql("t"),
    )
    assert loaded.predict(table, "prediction").equals(model.predict(table, "prediction"))
    assert (str(loaded.path), str(loaded.history)) == (str(model.path), str(model.history))
    assert "secret" not in path.read_text() and "unused-memo" not in path.read_text()


def test_the_file_does_not_grow_with_the_rows(shop, tmp_path):
    lw.fit("y ~ .", pl.concat([shop] * 500)).save(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 4000


def test_format_1_still_opens():
    """The values are R's, for lm(prestige ~ education + women + type, weights = income) with HC3 errors."""
    model = lw.load(ROOT / "tests/fixtures/format-1.json")
    expected = json.loads((ROOT / "tests/reference/answers/prestige_weighted.json").read_text())
    assert model.coef == approximate(expected["coef"])
    assert model.coefficients()["std_error"].to_list() == approximate(list(expected["se_hc"]["HC3"].values()))
    predicted = model.predict(ROOT / "tests/reference/data/prestige.csv")[expected["predict"]["rows"]]
    assert predicted["prediction"].to_list() == approximate(expected["predict"]["fit"])
    assert model.validation.n == 98 and "Left out 4 of 102 rows" in str(model)


def test_format_1_keeps_its_way_of_reading(tmp_path):
    """The predictions are those that format 1's release gave: NA was a level, and 55 was 2055."""
    rows = {
        "mass": ["1 kg", "2 kg", "3 kg"],
        "zone": ["NA", "East", "NA"],
        "born": ["13-Jan-55", "14-Feb-66", "15-Mar-78"],
    }
    pl.DataFrame(rows).write_csv(path := tmp_path / "new.csv")
    old = lw.load(ROOT / "tests/fixtures/format-1-habits.json")
    old.save(tmp_path / "again.json")
    for model in (old, lw.load(tmp_path / "again.json")):
        assert model.predict(path)["prediction"].to_list() == approximate(
            [1.3882499275131195, 1.482594656467327, 3.721526936547769]
        )
        with pytest.raises(lw.DataError, match="'lb'"):
            model.predict(rows | {"mass": ["1 lb"] * 3})
        assert list(model.update(pl.DataFrame(rows | {"y": [1, 2, 3]})).coef) == list(old.coef)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "not valid JSON"),
        (lambda text: "[1]", "not a leastwise model"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "newer"),
        (lambda text: text.replace('"rows": 98', '"rows": 99'), "checksum"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    (tmp_path / "model.json").write_text(damage((ROOT / "tests/fixtures/format-1.json").read_text()))
    with pytest.raises(lw.ModelFileError, match=message):
        lw.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("design", "terms", [["__import__('os')"]]),
        ("design", "kinds", {}),
        ("summary", "shift", [0.0]),
        ("summary", "products", "AAAA"),
        ("summary", "rows", "many"),
        ("solution", "solver", "eval"),
        ("solution", "kept", [True]),
    ],
)
def test_files_are_validated_beyond_their_checksum(tmp_path, section, key, value):
    from leastwise.storage.model_file import compute_checksum

    content = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    del content["checksum"]
    content[section][key] = value
    (tmp_path / "model.json").write_text(json.dumps(content | {"checksum": compute_checksum(content)}))
    with pytest.raises(lw.ModelFileError, match="damaged"):
        lw.load(tmp_path / "model.json")


def test_a_failed_save_keeps_the_old_file(shop, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(lw.LeastwiseError, match="No space"):
        lw.fit("y ~ x", shop).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    "options", [{}, {"weights": "w", "missing": "impute"}, {"solver": lw.Lasso(0.1)}, {"solver": lw.Subset()}], ids=str
)
def test_update_with_a_new_reference_level_equals_one_fit(shop, tmp_path, options):
    table, formula = add_missing_values(shop, z=9), "y ~ x*city + log(z)"
    old, new = table.filter(pl.col("city") != "Lima"), table.filter(pl.col("city") == "Lima")
    lw.fit(formula, old, **options).save(tmp_path / "model.json")
    updated, whole = lw.load(tmp_path / "model.json").update(new), lw.fit(formula, table, **options)
    assert_same_fit(updated, whole)
    assert updated.effects()["estimate"].to_list() == approximate(whole.effects()["estimate"].to_list())
    assert updated.to_dict()["rows"] == whole.to_dict()["rows"]


def test_update_leaves_nothing_stale(shop):
    with pytest.raises(lw.LeastwiseError, match="HC3"):
        lw.fit("y ~ x", shop, se="HC3").update(shop)
    assert_same_fit(lw.fit("y ~ x", shop, se="HC3").update(shop, se="classical"), lw.fit("y ~ x", [shop, shop]))
    updated = lw.fit("y ~ x", shop, cv=5, solver=lw.Ridge()).update(shop)
    assert updated.validation is None and "were dropped" in str(updated) and "alpha stays" in str(updated)
    with pytest.raises(lw.LeastwiseError, match="same terms"):
        lw.fit("y ~ x", shop).update(lw.fit("y ~ z", shop))


def test_update_says_when_the_summary_lacks_precision():
    a, b, y = np.random.default_rng(0).normal(size=(3, 300_000))
    model = lw.fit("y ~ a + b", {"a": a, "b": b, "y": y})
    assert "correct digits" in str(model.update({"a": [1e6], "b": [1e6], "y": [0]}))
    with pytest.raises(lw.LeastwiseError, match="not precise enough"):
        model.update({"a": [1e12], "b": [1e12], "y": [0]})


def test_a_large_model_takes_new_levels_that_come_together(shop):
    old, new = pl.concat([shop] * 800), shop[:2].with_columns(city=pl.lit("Rome"), plan=pl.lit("trial"))
    assert_same_fit(lw.fit("y ~ x + city + plan", old).update(new), lw.fit("y ~ x + city + plan", [old, new]))


@pytest.mark.parametrize("name", ["classical", "clustered", "lasso", "imputing", "subset", "descent"])
def test_format_1_predicts_and_updates_as_its_release_did(name, tmp_path):
    """That release fitted each model to every other row of this table, and gave these answers."""
    row = pl.int_range(pl.len())
    table = pl.read_csv(ROOT / "tests/reference/data/prestige.csv").with_columns(
        band=pl.when(pl.col("women") > 20).then(pl.lit("many")).otherwise(pl.lit("few")),
        group=row % 12,
        income=pl.when(row % 9 != 4).then("income"),
    )
    expected = json.loads((ROOT / "tests/fixtures/format-1-answers.json").read_text())[name]
    old = lw.load(ROOT / f"tests/fixtures/format-1-{name}.json")
    old.save(tmp_path / "again.json")
    for model in (old, lw.load(tmp_path / "again.json")):
        predicted = model.predict(table.gather_every(7), "confidence")
        updated = model.update(table.gather_every(2, 1), se="classical")
        actual = {
            "prediction": predicted["prediction"],
            "upper": predicted["upper"],
            "std_error": model.coefficients()["std_error"],
            "effects": model.effects()["estimate"],
            "updated": updated.coef.values(),
            "updated_effects": updated.effects()["estimate"],
        }
        for key, values in actual.items():
            assert list(values) == approximate(expected[key]), key
