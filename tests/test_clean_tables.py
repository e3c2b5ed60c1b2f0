"""No rule for untidy files changes or refuses a clean table, and new data is read as the training data was."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from clean_tables import assert_table_is_unchanged
from support import ROOT, approximate, format_delimited, solve_least_squares, write_file

import leastwise as lw

MONTHS = np.repeat([year * 100 + month for year in (2021, 2022) for month in range(1, 13)], 3)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_generated_tables_are_unchanged(tmp_path, first_seed):
    for seed in range(first_seed, first_seed + 50):
        assert_table_is_unchanged(seed, tmp_path)


@pytest.mark.parametrize("name", ["date", "ym"])
def test_targets_weights_and_declared_floats_are_not_dates(name):
    values = MONTHS if name == "ym" else np.arange(45_000, 45_072)
    x = np.sin(np.arange(72))
    table = pl.DataFrame({name: values, "x": x})
    assert list(lw.fit(f"{name} ~ x", table).coef.values()) == approximate(solve_least_squares(values, x))
    assert list(lw.fit(table, target=name).coef.values()) == approximate(solve_least_squares(values, x))
    assert lw.fit("x ~ 1", table, weights=name).coef["Intercept"] == approximate(np.average(x, weights=values))
    assert list(lw.fit(f"x ~ {name}", table.cast(pl.Float64)).coef.values()) == approximate(
        solve_least_squares(x, values), 1e-7
    )


def test_serial_numbers_are_dates_where_dates_are_needed():
    days = [dt.date(2021 + index // 12, index % 12 + 1, 1) for index in range(24)]
    y = np.sin(np.arange(24))
    table = {"sold": [(day - dt.date(1899, 12, 30)).days for day in days], "y": y}
    assert lw.fit("y ~ year(sold)", table).coef["year(sold)"] == approximate(y[12:].mean() - y[:12].mean())
    assert list(lw.fit("y ~ lag(y)", table, time="sold").coef.values()) == approximate(
        solve_least_squares(y[1:], y[:-1])
    )


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        ("ym >= 202207", MONTHS >= 202207),
        ("202207 < ym", MONTHS > 202207),
        ("ym > 202200", MONTHS > 202200),
        ("ym <= 202113", MONTHS <= 202113),
        ("ym == 202112", MONTHS == 202112),
    ],
)
def test_packed_dates_compare_as_written(tmp_path, comparison, expected):
    table = pl.DataFrame({"ym": MONTHS, "y": 5.0 * expected + np.sin(np.arange(72))})
    days = np.array([(dt.date(ym // 100, ym % 100, 1) - dt.date(1970, 1, 1)).days for ym in MONTHS])
    model = lw.fit(f"y ~ ym + I({comparison})", table)
    assert list(model.coef.values()) == approximate(solve_least_squares(table["y"], days, expected), 1e-7)
    model.save(tmp_path / "model.json")
    assert lw.load(tmp_path / "model.json").predict(table).equals(model.predict(table))


def test_equality_with_a_number_that_is_no_date_is_refused():
    with pytest.raises(lw.FormulaError, match="202213 is compared with dates"):
        lw.fit("y ~ I(ym == 202213)", {"ym": MONTHS, "y": np.arange(72) % 5})


@pytest.mark.parametrize(
    ("levels", "in_text_file"),
    [
        (["1E2", "100", "20"], True),
        (["1.1", "1.10", "1.2"], False),
        (["12345678901234567890", "12345678901234567891"], False),
        (["1935-", "1940-", "1945-"], True),
        (["enriched", "100%", "none"], True),
        (["*", "**", "***"], True),
        (["AA", "Aa", "aa"], True),
    ],
    ids=str,
)
def test_codes_stay_distinct_levels(tmp_path, levels, in_text_file):
    table = pl.DataFrame({"y": np.arange(3 * len(levels)) % len(levels), "x": levels * 3})
    for data in [table, write_file(tmp_path, table.write_csv())][: 1 + in_text_file]:
        assert lw.fit("y ~ 0 + x", data).coef == approximate(
            {f"x[{level}]": i for i, level in enumerate(levels)}, floor=1e-12
        )


def test_a_rating_that_is_the_same_in_every_row_is_a_level():
    assert lw.fit("y ~ 0 + x", {"y": [1, 2, 6], "x": ["***"] * 3}).coef == approximate({"x[***]": 3})


def test_a_number_typed_in_two_ways_stays_a_number(tmp_path):
    assert lw.fit("y ~ x", write_file(tmp_path, "y,x\n3,1.5\n3,1.50\n4,2\n4,2.0\n")).coef["x"] == approximate(2)
    cells = ["2.50", "1e3", "1000", *(str(value / 2) for value in range(40))]
    table = pl.DataFrame({"x": cells, "y": list(map(float, cells))})
    for data in (table, write_file(tmp_path, table.write_csv())):
        assert lw.fit("y ~ x", data).coef["x"] == approximate(1)


@pytest.mark.parametrize("pattern", ["%m.%d.%Y", "%m/%d/%Y", "%d/%m/%Y"])
def test_training_date_order_decides_at_predict_and_update(tmp_path, pattern):
    cells = [f"{dt.date(2023, 1, 1) + dt.timedelta(index):{pattern}}" for index in range(365)]
    lw.fit("y ~ d", {"d": cells, "y": np.arange(365.0)}).save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    new_rows = {"d": [cells[69]], "y": [69.0]}
    assert model.predict(new_rows)["prediction"][0] == approximate(69)
    assert model.update(new_rows).update(new_rows).coef["d"] == approximate(1)
    assert model.predict({"d": ["03.11.2023", "25.11.2023"]})["prediction"][0] == approximate(306)  # the cells prove it


@pytest.mark.parametrize(("mark", "expected"), [(",", 1500), (".", 1.5)])
def test_training_decimal_mark_decides_at_predict_and_update(tmp_path, mark, expected):
    rows = [["x", "y"], *([f"{value}{mark}5"] * 2 for value in (1, 2, 4))]
    lw.fit("y ~ x", write_file(tmp_path, format_delimited(rows, ";"))).save(tmp_path / "model.json")
    model = lw.load(tmp_path / "model.json")
    for data in ({"x": ["1.500"], "y": [expected]}, write_file(tmp_path, "x;y\n1.500;1.500\n", "new.csv")):
        assert model.predict(data)["prediction"][0] == approximate(expected)
        assert model.update(data).coef["x"] == approximate(1)


def test_a_separator_that_contradicts_the_training_decimal_mark_is_ambiguous(tmp_path):
    model = lw.fit("y ~ x", write_file(tmp_path, "x;y\n1,5;1,5\n2,5;2,5\n"))
    path = write_file(tmp_path, "name,x\nA,1.500\n", "new.csv")
    with pytest.raises(lw.DataError, match="ambiguous.*--decimal"):
        model.predict(path)
    assert model.predict(lw.source(path, decimal="."))["prediction"][0] == approximate(1.5)


def test_format_2_keeps_its_date_order_and_decimal_mark():
    """The released code saved y = x + the day of 2023, from month-first dotted dates and decimal commas."""
    model = lw.load(ROOT / "tests/fixtures/format-2-month-first.json")
    assert model.predict({"d": ["03.11.2023"], "x": ["1.500"]})["prediction"][0] == approximate(1569)
