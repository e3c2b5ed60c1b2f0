"""What saves a pass, or a search, must leave the answer as it was."""

import errno
import threading
from functools import partial

import numpy as np
import polars as pl
import pytest
from support import approximate, assert_same_fit

import leastwise as lw
from leastwise.files import write_atomically
from leastwise.fitting import precision, training, validation
from leastwise.sources.formats import delimited, spool


@pytest.fixture
def precisions(monkeypatch):
    """Treat every table as large, and list whether each pass that sums it is extended."""
    seen, gather = [], training.compute_sufficient_statistics
    monkeypatch.setattr(precision, "SMALL_WORK", -1)
    monkeypatch.setattr(
        training, "compute_sufficient_statistics", lambda *given: seen.append(given[2]) or gather(*given)
    )
    return seen


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("apart", "is_kept"), [(0, False), (1e-11, True), (1e-8, True)])
def test_only_a_nearly_redundant_column_costs_an_extended_pass(shop, precisions, weights, apart, is_kept):
    rows = shop.with_columns(both=pl.col("x") - 0.3 * pl.col("z") + apart * pl.int_range(pl.len()).cos())
    model = lw.fit("y ~ x + z + city + both", rows, weights=weights)
    assert (model.coef["both"] is not None) == is_kept and precisions == [False, True][: 1 + is_kept]
    if not is_kept:
        assert model.coef == approximate(lw.fit("y ~ x + z + city", rows, weights=weights).coef | {"both": None})


@pytest.mark.parametrize(
    ("formula", "solver", "is_harmless"),
    [
        ("y ~ scale(x) * city + center(log(z))", None, True),
        ("y ~ scale(x) + z", lw.Lasso(0.1), True),
        ("y ~ scale(x) * z", lw.Lasso(0.1), False),
        ("y ~ scale(x):z", None, False),
        ("y ~ 0 + scale(x)", None, False),
        ("y ~ scale(x) + I(scale(x)^3)", None, False),
        ("y ~ scale(x) + spline(z)", None, False),
        ("y ~ scale(x)", lw.LeastSquares(bounds={"scale(x)": (0, 5)}), False),
    ],
)
def test_a_fold_keeps_a_scale_only_where_that_changes_nothing(shop, monkeypatch, formula, solver, is_harmless):
    model = lw.fit(formula, shop, solver=solver, cv=4)
    assert validation._is_transform_state_reusable(model._fit.design.spec, model._fit.estimator) == is_harmless
    monkeypatch.setattr(validation, "_is_transform_state_reusable", lambda *_: False)
    assert model.validation.rmse == approximate(lw.fit(formula, shop, solver=solver, cv=4).validation.rmse)


def test_a_penalty_is_tuned_on_about_ten_folds_however_many_there_are(shop, monkeypatch):
    seen, tune = [], lw.Ridge._cross_validate

    def counted(self, alphas, folds):
        seen.append((len(folds), sum(fold.rows for fold in folds)))
        return tune(self, alphas, folds)

    monkeypatch.setattr(lw.Ridge, "_cross_validate", counted)
    lw.fit("y ~ x + z", shop, solver=lw.Ridge(), cv=40)
    assert seen == [(10, 400)] + [(10, 390)] * 40


def test_a_long_text_file_is_parsed_once(shop, tmp_path, monkeypatch):
    pl.concat([shop] * 20).with_columns(pl.col("y") + np.arange(8_000) % 7).write_csv(tmp_path / "long.csv")
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 80_000)
    parses, frames = [], delimited.DelimitedTable.iterate_frames
    monkeypatch.setattr(delimited.DelimitedTable, "iterate_frames", lambda *given: parses.append(1) or frames(*given))

    def fit():
        parses.clear()
        return lw.fit("log(y) ~ x + city", tmp_path / "long.csv", se="HC3"), len(parses)

    expected, without = fit()
    monkeypatch.setattr(spool, "_MIN_CACHE_BYTES", 0)
    (tmp_path / "temp[1]").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp[1]"))
    model, with_memo = fit()
    assert_same_fit(model, expected)
    assert with_memo == without - 2 and not list((tmp_path / "temp[1]").iterdir())


@pytest.mark.parametrize("late", ["Aarhus", " Oslo ", "#N/A", None])
def test_a_level_that_the_first_rows_lack(late):
    cities = ["Oslo", "Paris"] * 3_000 + [late] * 5
    table = pl.DataFrame({"y": np.random.default_rng(0).normal(size=len(cities)), "city": cities})
    model = lw.fit("y ~ 0 + city", lw.source(table, batch_rows=1_000))
    clean = table.with_columns(pl.col("city").str.strip_chars()).filter(pl.col("city") != "#N/A")
    assert model.coef == approximate({f"city[{city}]": mean for city, mean in clean.group_by("city").mean().rows()})


def test_a_failure_to_flush_leaves_the_old_file(tmp_path, monkeypatch):
    path, failed = tmp_path / "kept.txt", threading.Event()
    path.write_text("old")

    def fails_once(descriptor):  # as the system reports it
        if not failed.is_set():
            failed.set()
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("os.fsync", fails_once)
    with pytest.raises(lw.LeastwiseError, match="Input/output error"), write_atomically(path) as draft:
        draft.write_text("new")
        assert failed.wait(30)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("solver", [lw.Ridge(), lw.Lasso()], ids=str)
def test_a_fold_finds_an_alpha_beyond_a_rise_in_the_error(solver):
    common, gap, noise, *others = np.random.default_rng(0).normal(size=(13, 200))
    rows = {"a": common + 0.02 * gap, "b": common, "y": gap + 0.1 * noise}
    rows |= {f"other{i}": each for i, each in enumerate(others) if isinstance(solver, lw.Lasso)}
    assert lw.fit("y ~ .", rows, solver=solver, holdout=0.25).validation.rmse < 0.2


@pytest.mark.parametrize("solver", [None, lw.Ridge(1.0), lw.Subset()], ids=str)
@pytest.mark.parametrize("apart", [0, 1])
def test_a_large_model_with_a_redundant_column_can_be_updated(shop, precisions, tmp_path, solver, apart):
    rows = shop.with_columns(both=pl.col("x") - 0.3 * pl.col("z") + apart * (pl.int_range(pl.len()) > 390))
    fit = partial(lw.fit, "y ~ x + z + both", solver=solver)
    fit(rows[:300]).save(tmp_path / "old.json")
    for more in (rows[300:], fit(rows[300:])):
        updated = lw.load(tmp_path / "old.json").update(more)
        assert updated.coef == approximate(fit(rows).coef, 1e-8) and "digits" not in str(updated.notes)
