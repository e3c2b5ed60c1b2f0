"""Shrinkage, and the automatic model."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import add_missing_values, approximate, run_cli

import leastwise as lw
from leastwise.auto import in_memory_sample
from leastwise.estimators import shrinkage
from leastwise.sources.reader import Reader


def make_predictors(rows, seed):
    rng = np.random.default_rng(seed)
    columns = {name: rng.normal(size=rows) for name in "abcd"} | {"size": rng.lognormal(size=rows)}
    return pl.DataFrame(columns | {"kind": rng.choice(list("pqrs"), rows), "noise": rng.normal(size=rows)})


def make_table(target, rows=1_500, seed=0):
    return make_predictors(rows, seed).with_columns(y=target).drop("noise")


a, b, c, size, kind, noise = map(pl.col, ("a", "b", "c", "size", "kind", "noise"))
BENT = 3 * (2 * a).sin() + 2 * b * c + 2 * size.log() + (kind == "q") * (2 + 2 * b) + noise / 2


@pytest.fixture(scope="module")
def bent():
    return make_table(BENT)


@pytest.fixture(scope="module")
def model(bent):
    return lw.fit(bent, target="y", auto=True)


def test_shrinking_a_category_is_a_mixed_model(monkeypatch):
    for name, value in {"_PENALTY_MULTIPLIER": 1.0, "_DF_TOLERANCE": 1e-9, "_MAX_STEPS": 500}.items():
        monkeypatch.setattr(shrinkage, name, value)
    rng = np.random.default_rng(0)
    g = rng.integers(0, 30, 150)
    frame = pl.DataFrame({"g": g, "y": rng.normal(size=30)[g] + rng.normal(size=150)})
    mixed = smf.mixedlm("y ~ 1", frame.to_pandas(), groups="g").fit(gtol=1e-10)
    expected = [mixed.fe_params.item() + effect.item() for effect in mixed.random_effects.values()]
    actual = lw.fit("y ~ C(g)", frame, solver=lw.Shrinkage()).predict({"g": list(mixed.random_effects)})
    assert actual["prediction"].to_list() == approximate(expected, floor=1e-4)


def test_shrinkage_ignores_units_zeros_and_reference_levels(shop):
    moved = shop.with_columns(x=pl.col("x") * 1e3 + 1e6, y=pl.col("y") * 1e-3, w=pl.col("w") * 50)
    options = {"solver": lw.Shrinkage(), "weights": "w"}
    leastwise_result = lw.fit("y ~ x*city + spline(z)*plan", shop, **options).predict(shop)["prediction"]
    reference_result = lw.fit('y ~ x*C(city, ref="Oslo") + spline(z)*plan', moved, **options).predict(moved)[
        "prediction"
    ]
    assert (reference_result * 1e3).to_list() == approximate(leastwise_result.to_list(), 1e-6)


def test_shrinkage_of_an_exact_fit_and_of_too_few_rows(shop):
    exact = lw.fit("I(3 * x - z) ~ x + z + city + I(x + z)", shop, solver=lw.Shrinkage())
    assert exact.stats.r2 > 1 - 1e-9
    assert lw.fit("y ~ spline(x, 9)*city + z", shop[:12], solver=lw.Shrinkage()).evaluate(shop).r2 > 0.5


def test_it_finds_what_is_there(model):
    terms = set(model.path["term"])
    assert {"b:c", "b:kind", "kind"} <= terms and any(each.startswith("spline(a") for each in terms)
    assert "log(clip(size" in model.formula and "d" not in model.coef
    assert "interactions of" in model.notes[0] and "Dropped d" in model.notes[1]
    true_error = model.evaluate(make_table(BENT, 20_000, seed=1)).rmse
    assert true_error < 0.6 and model.validation.rmse == approximate(true_error, 0.1)


def test_its_formula_can_be_fitted_again(model, bent):
    again = lw.fit(model.formula, bent, solver=lw.Shrinkage(), missing="typical")
    assert again.predict(bent)["prediction"].median() == approximate(model.predict(bent)["prediction"].median())


@pytest.mark.parametrize("seed", range(6))
def test_straight_lines_stay_straight(seed):
    frame = make_table(30 + 2 * a - b + 3 * size + 2 * (kind == "q") + noise, rows=[200, 3_000][seed % 2], seed=seed)
    model = lw.fit(frame, target="y", auto=True, holdout=0.2)
    assert {"a", "b", "size", "kind"} <= set(model.path["term"]) <= set(frame.columns)
    assert model.formula.startswith("y ~") and model.coef["size"] == approximate(3, 0.05)
    assert "--auto" not in str(lw.fit(frame, target="y").notes)


@pytest.mark.parametrize("target", [3 * a + noise, 3 * (2 * a).sin() + noise])
def test_a_column_that_comes_twice_is_not_lost(target):
    frame = make_table(target, 600).with_columns(copy=a * 2.54, rounded=a.round(2))
    assert lw.fit(frame, target="y", auto=True).validation.rmse < 1.2


def test_a_long_tail_is_clipped_only_if_the_line_stops():
    going, typed = make_table(3 * size + a * b + noise / 2), make_table(3 * c + a * b + noise / 2)
    assert "clip" not in lw.fit(going, target="y", auto=True, holdout=0.2).formula
    typed = typed.with_columns(c=pl.when(pl.int_range(pl.len()) == 7).then(900).otherwise(c))
    model = lw.fit(typed, target="y", auto=True, holdout=0.2)
    assert "clip(c, " in model.formula and "'c' is clipped" in model.predict(typed)["note"][7]


def test_repeats_are_not_taken_for_evidence():
    assert (
        lw.fit(make_table(noise, 100).with_columns(w=50), target="y", auto=True, frequencies="w").validation.r2 > -0.4
    )


def test_noise_is_not_predicted():
    def score(seed):
        values = np.random.default_rng(seed).normal(size=(100, 26))
        return lw.fit(pl.DataFrame(values), target="column_0", auto=True).validation.r2

    scores = list(map(score, range(6)))
    assert np.mean(scores) < 0 and max(scores) < 0.06


def test_held_out_rows_teach_it_nothing(bent, monkeypatch):
    """Whatever the held-out rows hold, the model that scores them is the same."""
    from leastwise.fitting import validation

    seen, error_sums = [], validation.compute_error_sums
    monkeypatch.setattr(validation, "compute_error_sums", lambda *given: seen.append(given[:2]) or error_sums(*given))
    lw.fit(bent, target="y", auto=True, holdout=0.25)
    is_held = pl.int_range(pl.len()).is_in(seen[0][1].positions.tolist())
    lw.fit(
        bent.with_columns(pl.when(is_held).then(pl.col(pl.Float64) ** 2 * 7).otherwise(pl.col(pl.Float64))),
        target="y",
        auto=True,
        holdout=0.25,
    )
    (first, rows), (second, _) = seen
    assert rows.row_count == 375 and first.design.names == second.design.names
    assert first.coefficients.tolist() == second.coefficients.tolist()


def test_a_log_target_is_chosen_and_adds_up():
    frame = make_table((1 + a / 2 + b / 3 + noise / 2).exp())
    model = lw.fit(frame, target="y", auto=True)
    scored = model.predict(frame, "prediction", mean=True, contributions=True)
    assert model.formula.startswith("log(y) ~") and scored["mean"].equals(scored["prediction"])
    assert scored["prediction"].sum() == approximate(frame["y"].sum(), 0.01) and scored["lower"].min() > 0
    assert scored.drop("prediction", "lower", "upper", "mean", "note").sum_horizontal().to_list() == approximate(
        scored["prediction"].to_list()
    )
    far = model.predict(frame[:1].with_columns(a=50.0))
    assert far["prediction"].item() == approximate(frame["y"].max()) and "a limit stands in" in far["note"].item()


def test_many_levels_dates_and_gaps():
    rng, rows = np.random.default_rng(0), 6_000
    shop, day = rng.zipf(1.3, rows) % 900, rng.integers(0, 700, rows)
    frame = pl.DataFrame(
        {"shop": [f"s{each}" for each in shop], "day": pl.Series(day).cast(pl.Date), "x": rng.normal(size=rows)}
    )
    frame = frame.with_columns(ticket=pl.format("t{}", pl.int_range(rows)))
    y = (
        rng.normal(size=900)[shop]
        + 2 * (frame["day"].dt.weekday() > 5).to_numpy()
        + frame["x"].to_numpy()
        + rng.normal(0, 0.3, rows)
    )
    model = lw.fit(add_missing_values(frame.with_columns(y=y), x=50), target="y", auto=True)
    assert "pool(shop, 300)" in model.formula and "weekday(day)" in model.formula and "ticket" not in model.formula
    assert model.validation.rmse < 0.6 and not model.validation.unscored
    scored = model.predict({"shop": ["new"], "day": ["1970-03-01"], "x": [None]})
    assert scored["prediction"].count() and "rare or new" in scored["note"][0] and "median" in scored["note"][0]


def test_clusters_are_not_learnt_by_heart():
    """Each cluster has its own values of a and b, by which curves could tell it from the others."""
    clusters = make_predictors(40, 0).select("a", "b", shared="noise", cluster=pl.int_range(40))
    frame = clusters.join(make_predictors(30, 1).select("c"), how="cross")
    frame = frame.with_columns(y=a + c + pl.col("shared") + np.random.default_rng(2).normal(0, 0.3, 1_200)).drop(
        "shared"
    )
    careless, careful = (
        lw.fit(frame.drop("cluster"), target="y", auto=True),
        lw.fit(frame, target="y", auto=True, cluster="cluster"),
    )
    new = make_table(a + c + noise, 5_000, seed=3)
    assert careless.validation.rmse < 0.5 and careful.validation.rmse > 0.9
    assert careful.evaluate(new).rmse < min(1.25, careless.evaluate(new).rmse)


def test_a_series_is_validated_forward_and_goes_on_rising():
    month = pl.date_range(pl.date(2010, 1, 1), pl.date(2021, 12, 1), "1mo", eager=True)
    sales = 100 + np.arange(144) + 20 * (month.dt.month() == 12).to_numpy() + np.random.default_rng(0).normal(size=144)
    frame = pl.DataFrame({"when": month, "sales": sales})
    model = lw.fit(frame, target="sales", auto=True)
    assert "forward" in model.validation.method and model.validation.rmse < 3 and model.validation.naive
    last = model.forecast(frame, 12).row(-1, named=True)
    assert last["prediction"] == approximate(275, 0.02) and last["lower"] < 275 < last["upper"]


def test_a_large_file_is_searched_by_a_sample_in_three_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory_sample, "MAX_SAMPLE_ROWS", 1_000)
    make_table(BENT, 20_000).write_csv(tmp_path / "rows.csv")
    reads, reduce = [], Reader.map_reduce
    monkeypatch.setattr(Reader, "map_reduce", lambda *given: reads.append(1) or reduce(*given))
    model = lw.fit(lw.source(tmp_path / "rows.csv", batch_rows=3_000), target="y", auto=True)
    assert len(reads) == 3 and model.stats.n == 20_000 and "sample of 1,000 rows" in str(model.notes)
    assert model.stats.rmse < 0.6


@pytest.mark.parametrize(
    "options", [{"weights": "w"}, {"frequencies": "w"}, {"cv": 2}, {"missing": "drop"}, {"target": "log(y)"}]
)
def test_it_goes_with_other_options(shop, options):
    model = lw.fit(add_missing_values(shop, z=9), **{"target": "y", "auto": True} | options)
    assert model.validation.r2 > 0.9 and model.predict(shop, "prediction")["lower"].count() == len(shop)


def test_it_is_saved_and_exported(model, bent, database, tmp_path):
    model.save(tmp_path / "model.json")
    loaded, new = (
        lw.load(tmp_path / "model.json"),
        add_missing_values(bent[:80], a=5, kind=7).with_columns(b * 3, kind.replace("p", "new")),
    )
    assert str(loaded) == str(model) and loaded.predict(new, "prediction").equals(model.predict(new, "prediction"))
    assert database(loaded, new) == approximate(model.predict(new)["prediction"].to_list(), floor=1e-9)


def test_the_plain_model_points_to_it(bent, tmp_path):
    bent.write_csv(tmp_path / "rows.csv")
    assert "add --auto" in " ".join(run_cli("fit", "rows.csv", "--target", "y", cwd=tmp_path).stdout.split())
    completed = run_cli("fit", "rows.csv", "--target", "y", "--auto", "--explain", "--report", "r.html", cwd=tmp_path)
    assert (
        "b × c" in completed.stdout
        and "As a goes from" in completed.stdout
        and "auto" in (tmp_path / "r.html").read_text()
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": None, "formula": "y ~ x"}, "give a target"),
        ({"solver": lw.Lasso()}, "leave out the solver"),
        ({"se": "HC1"}, "no standard errors"),
        ({"missing": "impute"}, "typical"),
        ({"data": {"y": range(9), "x": [1, 5, 2] * 3}}, "at least 20 rows"),
    ],
)
def test_refusals(shop, options, words):
    with pytest.raises(lw.LeastwiseError, match=words):
        lw.fit(**{"data": shop, "target": "y", "auto": True} | options)
