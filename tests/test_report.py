import base64
import datetime as dt
import io
import re
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import polars as pl
import pytest
from support import add_missing_values, approximate

import leastwise as lw

NASTY = "</script><img src=x onerror=alert(1)> $\\bad{$ [bold] \x1b[31m"


@pytest.fixture(scope="module")
def table(shop):
    day = pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(pl.len()) % 90)
    return shop.with_columns(pl.col("city").replace({"Oslo": NASTY}), day=day, total=pl.col("x") + pl.col("z")).rename(
        {"z": "$z_$ <b>"}
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ x*city + log(`$z_$ <b>`) + day + C(w)", {"se": "HC3"}),
        ("y ~ center(x)^2 + x + `$z_$ <b>` + lower(city) + day", {"missing": "impute", "holdout": 0.2}),
        ("sqrt(y) ~ x + `$z_$ <b>` + total + city + day", {}),
        ("y ~ x + city + day", {"solver": lw.Lasso()}),
    ],
)
def test_the_what_if_panel_agrees_with_predict(browser, table, tmp_path, formula, options):
    table = add_missing_values(table, x=9)
    model = lw.fit(formula, table, **options)
    model.report(table, tmp_path / "report.html")
    page, trouble = browser.new_page(viewport={"width": 380, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.select_option("select[name=city]", index=1)
    page.fill("input[name=day]", "2024-02-03")
    for x, warned in (("61.5", False), ("140", True), ("", None)):
        page.fill("input[name=x]", x)
        row = page.evaluate(
            "Object.fromEntries([...document.querySelectorAll('input, select')].map(f => [f.name, [f.value]]))"
        )
        shown = page.evaluate("({...document.getElementById('prediction').dataset})")
        actual = [None if shown[key] == "NaN" else float(shown[key]) for key in ("prediction", "lower", "upper")]
        assert actual == approximate(list(model.predict(row, "prediction").row(0)[:3]), 1e-8)
        assert warned is None or ("x is outside its training range" in page.inner_text("#warning")) == warned
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert not trouble


@pytest.mark.parametrize(
    ("formula", "solver"),
    [
        ("y ~ . - total", None),
        ("y ~ 1", None),
        ("y ~ city", lw.Subset()),
        ("y ~ x + city", lw.GradientDescent(0.01, iterations=9)),
        ("total ~ x + `$z_$ <b>`", None),
    ],
)
def test_reports_are_self_contained_and_keep_text_as_text(table, tmp_path, formula, solver):
    lw.fit(formula, table, solver=solver).report(table, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "guessing the mean" in page
    assert page.count("</script>") == 2 and "<img src=x" not in page and "\x1b" not in page and "http://" not in page
    pictures = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r'base64,([^"]+)"', page)]
    assert len(pictures) >= 3


def test_plots(table):
    model = lw.fit("y ~ . - total", table)
    for kind in ("coefficients", "predicted", "residuals", "qq", "influence", "effect", "correlations"):
        model.plot(kind, table).savefig(io.BytesIO())
    curve = model.plot("effect", table, column="x").axes[0].lines[0].get_xydata()
    assert (curve[-1, 1] - curve[0, 1]) / (curve[-1, 0] - curve[0, 0]) == approximate(model.coef["x"])
    assert lw.fit("y ~ x", table, solver=lw.Ridge()).plot("path").axes[0].get_xlabel() == "alpha"
    with pytest.raises(lw.LeastwiseError, match="pass data"):
        model.plot("qq")


def test_large_data_is_drawn_as_a_sample_with_its_extremes(shop):
    large = pl.concat([shop] * 100).with_columns(y=pl.col("y") + 999 * (pl.int_range(pl.len()) == 31_234))
    model = lw.fit("y ~ x", large)
    a, b = (
        model.plot("residuals", lw.source(large, batch_rows=rows)).axes[0].collections[0].get_offsets().data
        for rows in (None, 999)
    )
    assert 3000 <= len(a) <= 3060 and a[:, 1].max() > 900
    assert len({*a[:, 1].round(6)} ^ {*b[:, 1].round(6)}) < 5


def test_tables_keep_text_as_text(table):
    model = lw.fit("y ~ 0 + city + `$z_$ <b>`", table)
    comparison = lw.compare(model, lw.fit("y ~ city", table), names=["a|b", "50%"])
    for view in (model._repr_html_(), comparison.to_html(), lw.explore(table)._repr_html_()):
        assert "&lt;b&gt;" in view and "<img" not in view
    assert r"a\|b" in comparison.to_markdown() and r"\<img" in comparison.to_markdown()
    assert r"50\%" in comparison.to_latex() and r"\$\textbackslash{}bad\{\$" in comparison.to_latex()
    assert not any("\x1b" in str(each) for each in (model, comparison, model.explain()))


def test_dates_are_spelt_in_range_notes(table):
    note = lw.fit("y ~ day", table).predict({"day": [dt.date(2030, 1, 1)]})["note"][0]
    assert "2024-01-01 to 2024-03-30" in note


def test_reports_on_several_threads_leave_matplotlib_as_it_was(shop, tmp_path):
    model, before = lw.fit("y ~ x", shop), matplotlib.rcParams.copy()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: model.report(shop, tmp_path / name), "abc"))
    assert all(matplotlib.rcParams[name] == before[name] for name in ("svg.fonttype", "svg.hashsalt"))
    assert len({(tmp_path / name).read_text() for name in "abc"}) == 1
