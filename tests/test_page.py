"""The report in a real browser."""

import re

import numpy as np
import polars as pl
import pytest
from support import approximate

import leastwise as lw

LONG = "the customer's answer to question {} of the yearly survey on satisfaction"


@pytest.fixture(scope="module")
def table(shop):
    noise = np.random.default_rng(0).normal(size=(12, len(shop)))
    extras = {LONG.format(i): values for i, values in enumerate(noise)}
    return shop.with_columns(**{name: pl.Series(each) for name, each in extras.items()}, built=1900 + pl.col("w") * 20)


@pytest.fixture(scope="module")
def report(table, tmp_path_factory):
    model, path = lw.fit(table.drop("w"), target="log(y)"), tmp_path_factory.mktemp("page") / "report.html"
    model.report(table, path, level=0.8)
    return model, path.as_uri()


@pytest.fixture
def page(browser, report):
    page = browser.new_page(viewport={"width": 400, "height": 500})
    page.goto(report[1])
    page.evaluate("document.getElementById('more').open = true")
    yield page
    page.close()


def read_inputs(page):
    return page.evaluate(
        "Object.fromEntries([...document.querySelectorAll('input, select')].map(f => [f.name, [f.value]]))"
    )


def assert_answers_its_inputs(page, model):
    shown = page.evaluate("({...document.getElementById('prediction').dataset})")
    expected = model.predict(read_inputs(page), "prediction", level=0.8, mean=True).drop("note").row(0, named=True)
    assert {name: float(shown[name]) for name in expected} == approximate(expected, 1e-8)


def test_the_answer_follows_the_inputs_after_back_and_reload(page, report):
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        page.fill("input[name=x]", "71")
        leave()
        page.wait_for_timeout(100)
        assert_answers_its_inputs(page, report[0])
    page.evaluate("document.querySelector('input[name=x]').value = 33; dispatchEvent(new Event('pageshow'))")
    page.wait_for_timeout(100)
    assert_answers_its_inputs(page, report[0])


@pytest.mark.parametrize("value", ["8000", "-9000", "60000", "1e200", "1e308"])
def test_far_out_inputs_give_a_short_answer_or_none(page, value):
    page.fill("input[name=x]", value)
    answer = page.inner_text(".answer")
    assert "outside its training range" in answer and not re.search(r"NaN|∞|Infinity|[\d,.]{17}", answer)


def test_an_empty_field_is_named_and_reset_restores_it(page):
    before = read_inputs(page), page.inner_text(".answer")
    page.fill("input[name=x]", "")
    assert "x: empty" in page.inner_text("#warning")
    page.click("#reset")
    assert (read_inputs(page), page.inner_text(".answer")) == before


def test_the_answer_stays_in_sight_of_the_last_field(page):
    last = page.locator("#others input").last
    last.fill("1")
    answer, field = page.locator(".answer").bounding_box(), last.bounding_box()
    assert answer["y"] >= 0 and answer["y"] + answer["height"] <= field["y"] < 500


def test_digits_follow_the_uncertainty_and_years_take_no_comma(page):
    assert re.fullmatch(r"1\d\d\.\d", page.inner_text("#prediction"))  # its error is near 5
    page.fill("input[name=built]", "2030")
    assert "1920 to 1980" in page.inner_text("#warning")
    cells = [row.locator("td").all_text_contents() for row in page.locator("tbody tr").all()]
    for _, estimate, error, *_ in cells:
        assert len(error.lstrip("0.")) in (2, 3) and len(estimate.partition(".")[2]) == len(error.partition(".")[2])


def test_the_level_is_used_throughout(page):
    text = page.evaluate("document.querySelector('main').textContent")
    assert all(each in text for each in ("80% of such rows", "80% from", "(80%: ", "80% confidence")) and not re.search(
        r"[ (]95%", text
    )


def test_printing_shows_the_whole_table(page):
    page.set_viewport_size({"width": 680, "height": 900})  # A4 within its margins
    page.emulate_media(media="print", color_scheme="dark")
    assert page.evaluate("document.querySelector('table').getBoundingClientRect().right") <= 680
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"


def test_the_dark_theme(page):
    page.emulate_media(color_scheme="dark")
    for selector in ("body", "input"):
        style = page.evaluate(f"({{...getComputedStyle(document.querySelector('{selector}'))}})")
        paper, ink = (max(map(int, re.findall(r"\d+", style[name]))) for name in ("backgroundColor", "color"))
        assert paper < 40 and ink > 200


def test_a_lasso_says_which_columns_it_kept(browser, table, tmp_path):
    model = lw.fit("y ~ .", table, solver=lw.Lasso(1.0))
    model.report(table, tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    kept = {term.partition("[")[0] for term, value in model.coef.items() if value} - {"Intercept"}
    assert set(re.split(", | and ", page.inner_text("#kept").partition(": ")[2][:-1])) == kept


def test_the_panel_starts_from_levels_that_occur_together(browser, shop, tmp_path):
    model = pl.when(pl.col("w") == 1).then(pl.lit("van")).otherwise(pl.format("car {}", "w"))
    table = pl.concat([shop, shop.filter(w=1)]).with_columns(model=model).with_columns(kind=pl.col("model").str.head(3))
    lw.fit("y ~ x + model + kind", table).report(table, tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("#prediction") != "none"


def test_long_labels_stay_distinct(table):
    model = lw.fit("y ~ . - w", table)
    for kind in ("coefficients", "correlations"):
        shown = [each.get_text() for each in model.plot(kind).axes[0].get_yticklabels()]
        numbers = [re.findall(r"\d+ ", each) for each in shown if "…" in each]
        assert len(set(shown)) == len(shown) and numbers and all(numbers)
