"""Which columns `target=` and `explore` keep, and which column is taken as the time."""

import numpy as np
import polars as pl
import pytest
from support import approximate, solve_least_squares

import leastwise as lw

ROW_INDEX = pl.int_range(pl.len())
ROW_COUNTS = (8, 12, 30, 100, 400)


def draw_noise(rng, values, min_exponent=-4.0):
    """Return normal noise with a deviation between 10^min_exponent and a tenth of that of `values`."""
    return rng.normal(0, 10 ** rng.uniform(min_exponent, -1) * np.std(values), len(values))


def make_sensor(rng, row_count):
    """The noise is at least twice the resolution; below that, a reading is a rounded copy."""
    truth = rng.uniform(10, 90, row_count) + rng.choice([0, 1e3, 1e7])
    decimals = rng.integers(1, 5)
    noise = rng.normal(0, 10.0**-decimals * rng.uniform(2, 50), row_count)
    return {"x": (1.02 * truth + noise).round(decimals), "y": truth.round(decimals)}


def make_calibration(rng, row_count):
    standards = [
        np.arange(1.0, row_count + 1),
        np.arange(row_count) * 5.0,
        np.linspace(0, 1, row_count),
        np.resize([1.0, 2, 5, 10, 20, 50, 100, 200, 500, 1000], row_count),
        np.resize(2.0 ** np.arange(12), row_count),
    ][rng.integers(5)]
    signal = 0.3 + 0.0123 * standards
    return {"x": standards, "y": (signal + draw_noise(rng, signal)).round(8)}


def make_dose_response(rng, _):
    dose = np.repeat([0.5, 1, 2, 5, 10, 20, 50, 100][: rng.integers(4, 9)], rng.integers(2, 13))
    response = [3 * dose, np.log(dose), 100 * dose / (8 + dose)][rng.integers(3)]
    return {"x": dose, "y": (response + draw_noise(rng, response, -3)).round(6)}


def make_pay_grades(rng, row_count):
    grade = rng.integers(0, rng.integers(2, 16), max(row_count, 40))
    salary = 20_000 + 3000 * grade + rng.uniform(0, rng.choice([300, 2900, 3000]), len(grade))
    return {"x": grade if rng.random() < 0.5 else [f"G{each}" for each in grade], "y": salary.round()}


def make_integer_predictor(rng, row_count):
    age = rng.integers(18, 80, row_count)
    return {"x": age, "y": (1000 * age + draw_noise(rng, 1000 * age)).round(2)}


def make_heavy_tails(rng, row_count):
    size = (100 * (1 + rng.pareto(rng.uniform(0.4, 1.5), row_count))).round(2)
    return {"x": size, "y": (3 * size * np.exp(rng.normal(0, 10 ** rng.uniform(-3, -1), row_count))).round(2)}


def make_factorial_experiment(rng, _):
    current, resistance = (each.ravel() for each in np.meshgrid(np.arange(1, rng.integers(4, 30)), [10, 22, 47, 100]))
    response = current * resistance if rng.random() < 0.5 else current + resistance
    return {"x": current, "x2": resistance, "y": response * (1 + draw_noise(rng, response) / np.std(response))}


def make_noisy_sum(rng, row_count):
    """The noise is as large as the rounding errors of whole numbers would be."""
    first, second = rng.integers(0, rng.choice([100, 1000]), (2, row_count))
    return {"x": first, "x2": second, "y": (first + second + rng.normal(0, rng.uniform(0.2, 0.6), row_count)).round(2)}


def make_rare_counts(rng, row_count):
    columns = {name: rng.integers(0, 40, row_count) for name in ("x", "x2")}
    return columns | {"y": np.where(np.arange(row_count) % 30 == 0, np.arange(row_count) // 30 % 3 + 2, 1)}


def make_growth_series(rng, row_count):
    level = np.exp(np.arange(row_count) / row_count * 3)
    return {name: (1000 * level * rng.normal(1, 0.002, row_count)).round(1) for name in ("x", "y")}


CLEAN_TABLES = (
    make_sensor,
    make_calibration,
    make_dose_response,
    make_pay_grades,
    make_integer_predictor,
    make_heavy_tails,
    make_factorial_experiment,
    make_noisy_sum,
    make_rare_counts,
    make_growth_series,
)


def build_table(make_columns, seed):
    """An unrelated column is added, since a lone leak stays in the formula."""
    rng = np.random.default_rng(seed)
    table = pl.DataFrame(make_columns(rng, ROW_COUNTS[seed % len(ROW_COUNTS)]))
    return table.with_columns(other=rng.normal(size=len(table)).round(2))


@pytest.mark.parametrize("make_columns", CLEAN_TABLES)
def test_true_predictors_are_kept(make_columns):
    for seed in range(25):
        table = build_table(make_columns, seed)
        assert lw.explore(table, "y").formula == "y ~ " + " + ".join(table.drop("y").columns), seed


def draw_prices(rng, row_count):
    """Most are multiples of 100 in half of the tables, as house prices are."""
    prices = rng.lognormal(12, rng.uniform(0.2, 1), row_count).round()
    return np.where(rng.random(row_count) < rng.choice([0, 0.8]), prices.round(-2), prices)


def make_fee(rng, row_count):
    price = draw_prices(rng, row_count)
    return {"leak": (rng.choice([0.03, 0.0275]) * price).round(rng.choice([0, 2])), "y": price}


def make_logarithm(rng, row_count):
    price = draw_prices(rng, row_count)
    stored = [np.log(price).round(4), np.log10(price).astype(np.float32), [float(f"{v:g}") for v in np.log(price)]]
    return {"leak": stored[rng.integers(3)], "y": price}


def make_logarithm_of_unrounded_target(rng, row_count):
    wage = rng.lognormal(3, 0.5, row_count)
    return {"leak": np.log(wage), "y": wage.round(2)}


def make_parts(rng, row_count):
    parts = rng.uniform(10, 900, (3, row_count))
    total = parts.sum(axis=0) if rng.random() < 0.5 else parts.round(1).sum(axis=0)
    return {f"leak{i}": part.round(1) for i, part in enumerate(parts)} | {"y": total.round(1)}


def make_ratio(rng, row_count):
    price, area = draw_prices(rng, row_count), rng.integers(500, 4000, row_count)
    return {"area": area, "leak_per_area": (price / area).round(rng.choice([0, 2, 12])), "y": price}


LEAKY_TABLES = (make_fee, make_logarithm, make_logarithm_of_unrounded_target, make_parts, make_ratio)


@pytest.mark.parametrize("make_columns", LEAKY_TABLES)
def test_leaks_are_left_out(make_columns):
    for seed in range(25):
        table = build_table(make_columns, seed)
        if len(table) >= 30:
            expected = {name for name in table.columns if name.startswith("leak")}
            assert set(lw.explore(table, "y").disguises) == expected, seed


def test_fee_is_left_out_of_short_table():
    price = np.array([181_250, 240_999, 312_410, 154_875, 428_130, 275_560, 199_999, 365_020, 512_345, 221_715])
    table = {"y": price, "fee": (0.0275 * price).round(2), "rooms": [3, 4, 4, 2, 6, 5, 3, 4, 7, 4]}
    assert lw.explore(table, "y").disguises == ("fee",)


def test_identity_among_predictors_is_not_blamed():
    y, area, cost, weight = np.random.default_rng(0).uniform(10, 90, (4, 200)).round(2)
    table = {"y": y, "area": area, "q": y / area, "cost": cost, "weight": weight, "cost_per_kg": cost / weight}
    assert lw.explore(table, "y").disguises == ("q",)


def test_binary_recoding_is_left_out_but_close_agreement_is_not(shop):
    table = shop.select("x", y=ROW_INDEX % 3 // 2, outcome=pl.when(ROW_INDEX % 3 == 2).then(pl.lit("yes")))
    table = table.with_columns(pl.col("outcome").fill_null("no"), screening=(ROW_INDEX % 3 == 2) | (ROW_INDEX == 0))
    assert lw.explore(table, "y").formula == "y ~ x + screening"


def test_controlled_variable_is_fitted_with_note_and_finding():
    rng = np.random.default_rng(0)
    concentration = np.repeat([0.5, 1, 2, 5, 10, 20, 50, 100], 12)
    signal = (0.02 * concentration + rng.normal(0, 0.001, 96)).round(4)
    table = pl.DataFrame({"concentration": concentration, "humidity": rng.normal(40, 5, 96), "signal": signal})
    model = lw.fit(table, target="signal")
    assert list(model.coef.values()) == approximate(list(solve_least_squares(signal, concentration, table["humidity"])))
    assert "predicted almost perfectly by 'concentration'" in " ".join(model.notes)
    (finding,) = (each for each in model.check(table) if "concentration" in each.terms)
    assert finding.kind == "near-perfect predictor" and "Leave out" not in finding.advice
    assert "concentration" in lw.fit(table, target="signal", auto=True).formula


@pytest.mark.parametrize(
    "values",
    [pl.col("y") > 130, "band " + (pl.col("y") // 20).cast(pl.String), pl.col("y") + ROW_INDEX % 7 / 50],
    ids=["threshold", "bands", "noisy copy"],
)
def test_unproven_leak_is_kept_and_reported(shop, values):
    table = shop.with_columns(suspect=values)
    model = lw.fit(table, target="y")
    assert "suspect" in model.formula and "almost perfectly by 'suspect'" in " ".join(model.notes)
    assert [each.terms for each in model.check(table) if each.kind == "near-perfect predictor"] == [("suspect",)]


def test_ordinary_predictors_are_not_reported(shop):
    model = lw.fit(shop, target="y")
    assert "almost perfectly" not in f"{model.notes} {model.check(shop)}"


@pytest.mark.parametrize(
    ("name", "values", "is_kept"),
    [
        *((name, ROW_INDEX * 7 % 401, True) for name in ("BID", "GRID", "acid", "paid", "Unnamed: 3")),
        *((name, ROW_INDEX * 7 % 401, False) for name in ("id", "ID", "user_id", "userID", "OrderId", "Unnamed: 0")),
        ("pipe_ID", ROW_INDEX % 9 / 4, True),
        ("has_id", ROW_INDEX % 2, True),
        *((name, ROW_INDEX + 1, True) for name in ("dose", "n", "T", "atomic_number", "cycle_no", "uv_index")),
        *((name, ROW_INDEX + 1, False) for name in ("row", "No.", "#", "row_number", "S.No", "rownames", "Order")),
        ("cost_treatment", 1000 + ROW_INDEX * 7, True),
        ("days_on_treatment", ROW_INDEX % 30, True),
        ("years_at_site", ROW_INDEX % 30, True),
    ],
)
def test_names_exclude_only_identifiers_and_row_numbers(shop, name, values, is_kept):
    columns = lw.explore(shop.select("y", "x", values.alias(name)), "y").columns.filter(column=name)
    assert (columns["left_out"].item() is None, columns["type"].item()) == (is_kept, "number")


@pytest.mark.parametrize("day", [ROW_INDEX * 11 % 28 + 1, ROW_INDEX % 7, "d" + (ROW_INDEX % 7).cast(pl.String)])
def test_date_is_kept_beside_unrelated_month_and_day(shop, day):
    table = shop.select("y", opened=pl.date(2024, 1, 1) + pl.duration(days=ROW_INDEX % 300), month=ROW_INDEX % 12)
    assert "opened" in lw.explore(table.with_columns(day=day), "y").formula


@pytest.mark.parametrize("name", ["candidate", "update", "lifetime"])
def test_time_word_inside_name_does_not_suppress_note(shop, name):
    table = shop.with_columns((pl.col("y") + ROW_INDEX % 7 / 50).alias(name))
    assert f"almost perfectly by '{name}'" in " ".join(lw.explore(table, "y").choices)


@pytest.mark.parametrize(
    ("name", "is_time"), [("T", False), ("t", False), ("update", False), ("year", True), ("Period", True)]
)
def test_unnamed_time_needs_whole_word(name, is_time):
    table = {name: np.arange(280, 340, 2), "y": np.random.default_rng(0).normal(size=30)}
    assert (lw.fit(f"y ~ {name}", table, cv=5).validation.naive_rmse is not None) == is_time
    assert lw.fit(f"y ~ {name}", table, cv=5, time=name).validation.naive_rmse is not None


def test_lag_requires_single_letter_time_to_be_named():
    y = np.random.default_rng(0).normal(size=30)
    table = {"t": np.arange(30), "y": y}
    with pytest.raises(lw.DataError, match="time="):
        lw.fit("y ~ lag(y)", table)
    assert list(lw.fit("y ~ lag(y)", table, time="t").coef.values()) == approximate(
        list(solve_least_squares(y[1:], y[:-1]))
    )
