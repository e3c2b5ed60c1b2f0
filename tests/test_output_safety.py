"""No output replaces an input, and no output or message discloses a training row, a directory or a password."""

import base64
import contextlib
import errno
import html
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import ROOT, Exact, approximate, run_cli, write_workbook

import leastwise as lw
from leastwise.cli.commands import app
from leastwise.storage.model_file import compute_checksum

FIXTURES = ROOT / "tests/fixtures"
FORMULA = "y ~ a + b"
PASSWORD = "hunter2"
URL = f"postgresql://ann:{PASSWORD}@localhost/sales"


@pytest.fixture(scope="module")
def table():
    return pl.read_csv(FIXTURES / "format-2-groups.csv").with_columns(year=pl.int_range(1900, 1900 + pl.len()))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run the command line in this process. Return its exit status and its output, with any error message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["leastwise", *map(str, arguments)])
        with pytest.raises((SystemExit, lw.LeastwiseError)) as raised:
            app()
        return getattr(raised.value, "code", 1), "".join(capsys.readouterr()) + str(raised.value)

    return run


def write_excel(table, path):
    return write_workbook(path, [table.columns, *table.rows()])


def fit_by_year(data):
    return lw.fit(FORMULA, data, time="year")


WRITERS = {
    "save": lambda model, rows, path: model.save(path),
    "report": lambda model, rows, path: model.report(rows, path),
    "predict": lambda model, rows, path: model.predict(rows, output=path),
    "influence": lambda model, rows, path: model.influence(rows, output=path),
    "forecast": lambda model, rows, path: model.forecast(rows, 1, output=path),
    "to_excel": lambda model, rows, path: lw.compare(lw.fit("y ~ a", rows), model).to_excel(path),
}


@pytest.mark.parametrize("writer", [*WRITERS, "write_workbook"])
@pytest.mark.parametrize("alias", ["relative path", "symlink", "hard link"])
def test_no_writer_replaces_the_training_file(table, tmp_path, monkeypatch, writer, alias):
    path = write_excel(table, tmp_path / "data.xlsx")
    expected = path.read_bytes()
    model = fit_by_year("data.xlsx")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    output = Path("../data.xlsx" if alias == "relative path" else "link.xlsx")
    if alias != "relative path":
        (output.symlink_to if alias == "symlink" else output.hardlink_to)(path)
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        if writer == "write_workbook":
            lw.write_workbook({"Coefficients": model.coefficients().head(2)}, output)
        else:
            WRITERS[writer](model, table, output)
    assert path.read_bytes() == expected


def test_a_file_of_the_same_name_in_another_directory_is_replaced(table, tmp_path, monkeypatch):
    table.write_csv("data.csv")
    model = lw.fit(FORMULA, "data.csv")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for _ in range(2):
        assert model.predict(table, output="data.csv").rows == len(table)
        lw.write_workbook({"Rows": table}, "data.xlsx")


def test_a_source_protects_its_database_after_a_change_of_directory(table, tmp_path, monkeypatch):
    with contextlib.closing(sqlite3.connect("sales")) as connection:
        table.to_pandas().to_sql("sales", connection)
    source = lw.source("sqlite:///sales", table="sales")
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        lw.fit(FORMULA, source).report(table, tmp_path / "sales")


DERIVED_MODELS = {
    "grouped": lambda path, rows: lw.fit(FORMULA, path, by="g"),
    "single group": lambda path, rows: lw.fit(FORMULA, path, by="g")[1],
    "automatic": lambda path, rows: lw.fit(path, target="y", auto=True, time=False),
    "updated from the file": lambda path, rows: lw.fit(FORMULA, path).update(rows),
    "updated with the file": lambda path, rows: lw.fit(FORMULA, rows).update(path),
    "merged": lambda path, rows: lw.fit(FORMULA, rows).update(lw.fit(FORMULA, path)),
}


@pytest.mark.parametrize("kind", DERIVED_MODELS)
def test_derived_models_protect_their_training_files(table, tmp_path, kind):
    path = write_excel(table, tmp_path / "data.xlsx")
    expected = path.read_bytes()
    model = DERIVED_MODELS[kind](path, table)
    for writer in ("save", "report", "predict"):
        with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
            WRITERS[writer](model, table, path)
    assert path.read_bytes() == expected


def test_rolling_does_not_replace_its_input(table):
    table.write_csv("data.csv")
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        lw.rolling(FORMULA, "data.csv", window=20, output="data.csv")
    assert pl.read_csv("data.csv").equals(table)


@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"save"}))
def test_only_save_replaces_a_loaded_model_file(table, writer):
    fit_by_year(table).save("model.json")
    Path("link.xlsx").symlink_to("model.json")
    model = lw.load("model.json")
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        WRITERS[writer](model, table, "link.xlsx")
    model.update(table).save("model.json")
    assert lw.load("model.json").stats.n == 2 * len(table)


def test_a_single_group_does_not_replace_the_file_of_all_groups(table):
    lw.fit(FORMULA, table, by="g").save("model.json")
    model = lw.load("model.json")
    with pytest.raises(lw.LeastwiseError, match="overwrite an input"):
        model[1].save("model.json")
    model.save("model.json")
    assert len(lw.load("model.json")) == 3


def test_save_does_not_replace_json_data(table):
    model, path = lw.fit(FORMULA, table), Path("file.json")
    for content in (table.write_json(), table.write_ndjson(), json.dumps(table.to_dict(as_series=False))):
        path.write_text(content)
        with pytest.raises(lw.LeastwiseError, match="JSON that is not a model"):
            model.save(path)
        assert path.read_text() == content
    old_model = (FIXTURES / "format-1.json").read_text()
    for content in ("", old_model, old_model[:200], json.dumps(json.loads(old_model), indent=4, sort_keys=True)):
        path.write_text(content)
        model.save(path)
        assert lw.load(path).coef == model.coef


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "model.json", "data.csv", "-o"],
        ["influence", "model.json", "data.csv", "-o"],
        ["forecast", "model.json", "data.csv", "-o"],
        ["show", "model.json", "--tables"],
        ["update", "model.json", "data.csv", "--tables"],
        ["update", "other.json", "model.json", "--merge", "--tables"],
    ],
    ids=" ".join,
)
def test_no_command_replaces_a_model_file_with_results(table, run_command, arguments):
    table.write_csv("data.csv")
    fit_by_year(table).save("model.json")
    shutil.copy("model.json", "other.json")
    Path("link.xlsx").symlink_to("model.json")
    status, output = run_command(*arguments, "link.xlsx")
    assert status == 1 and "overwrite an input" in output
    assert Path("model.json").read_bytes() == Path("other.json").read_bytes()


def iterate_floats(node):
    """Yield every float of a JSON value, including those of its deflated arrays."""
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iterate_floats(child)
    elif isinstance(node, float):
        yield node
    elif isinstance(node, str):
        with contextlib.suppress(ValueError, zlib.error):
            yield from np.frombuffer(zlib.decompress(base64.b64decode(node))).tolist()


def find_disclosed_values(path, table):
    """Return the training values in a model file, other than each group's minima and maxima."""
    columns = pl.col("a", "b", "y")
    extremes = [table.group_by("g").agg(extreme).drop("g").to_numpy() for extreme in (columns.min(), columns.max())]
    private_values = set(table.select(columns).to_numpy().flat) - set(np.ravel(extremes))
    return private_values.intersection(iterate_floats(json.loads(Path(path).read_text())))


def assert_matches_statsmodels(coefficients, rows):
    expected = smf.ols(FORMULA, rows.to_pandas()).fit(cov_type="HC3")
    assert coefficients["estimate"].to_list() == approximate(expected.params.tolist(), 1e-11)
    assert coefficients["std_error"].to_list() == approximate(expected.bse.tolist(), 1e-11)


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("batch_rows", [None, 4])
def test_group_statistics_do_not_depend_on_which_row_is_the_initial_shift(table, batch_rows):
    stored_shifts = set()
    for seed in range(3):
        rows = lw.source(table.sample(fraction=1, shuffle=True, seed=seed), batch_rows=batch_rows)
        model = lw.fit(FORMULA, rows, by="g", se="HC3")
        model.save("groups.json")
        model[1].save("single.json")
        loaded = lw.load("groups.json")
        assert loaded.coefficients().equals(model.coefficients())
        assert lw.load("single.json").coefficients().equals(model[1].coefficients())
        assert_matches_statsmodels(loaded.coefficients().filter(g=1), table.filter(g=1))
        assert not find_disclosed_values("single.json", table)

        stored = json.loads(Path("groups.json").read_text())["groups"]
        stored_shifts.add(stored["shifts"])
        # A noise that varied by column would give each column's distance from the initial shift.
        noise, products = (np.reshape(list(iterate_floats(stored[key])), (-1, 3)) for key in ("noise", "products"))
        relative_noise = (noise / products[np.equal(*np.triu_indices(4))])[1:]
        assert (relative_noise == relative_noise[0]).all() and (np.log2(relative_noise) % 1 == 0).all()
    assert len(stored_shifts) == 1
    assert not set(iterate_floats(stored)) & set(table["a"].sort()[10:-10])


def test_format_2_groups_open_and_are_saved_without_their_rows(table):
    assert len(find_disclosed_values(FIXTURES / "format-2-one-group.json", table)) == 3
    grouped, single = (lw.load(FIXTURES / f"format-2-{name}.json") for name in ("groups", "one-group"))
    grouped.save("groups.json")
    single.save("single.json")
    grouped[1].save("extracted.json")
    for model in (grouped, lw.load("groups.json")):
        for label in model:
            assert_matches_statsmodels(model.coefficients().filter(g=label), table.filter(g=label))
    expected = smf.ols(FORMULA, table.filter(g=1).to_pandas()).fit().predict(table.to_pandas()).tolist()
    for model in (single, lw.load("single.json"), lw.load("extracted.json")):
        assert_matches_statsmodels(model.coefficients(), table.filter(g=1))
        assert model.predict(table)["prediction"].to_list() == approximate(expected, 1e-11)
    assert not find_disclosed_values("single.json", table) and not find_disclosed_values("extracted.json", table)
    old_rows, new_rows = (
        [row for row in table.select("a", "b", "y").rows() if set(row) <= find_disclosed_values(path, table)]
        for path in (FIXTURES / "format-2-groups.json", "groups.json")
    )
    assert len(old_rows) == 3 and not new_rows


@pytest.mark.usefixtures("precision")
def test_the_shifts_of_correlated_columns_are_not_a_row():
    rng = np.random.default_rng(0)
    a = rng.uniform(100, 900, 41)
    rows = pl.DataFrame({"g": 0, "a": a, "b": a**1.5, "y": 3 * a + rng.normal(size=41)})
    model = lw.fit(FORMULA, rows)
    model.save("model.json")
    assert not find_disclosed_values("model.json", rows)
    expected = Exact([[1, *row] for row in rows.select("a", "b").rows()], rows["y"])
    assert list(model.coef.values()) == approximate(expected.coef, 1e-10)


def read_output_text(path):
    if not zipfile.is_zipfile(path):
        return html.unescape(Path(path).read_text(encoding="utf-8"))
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist())


def read_reported_command(path):
    return re.search(r"<pre>(leastwise .*?)</pre>", read_output_text(path))[1]


@pytest.mark.parametrize("is_absolute", [True, False])
def test_outputs_name_files_without_their_directories(table, tmp_path, run_command, is_absolute):
    directory = (tmp_path if is_absolute else Path()) / "acme merger"
    directory.mkdir()
    rows = table.select("a", "b", "y").insert_column(0, pl.Series("name", [f"shop {i}" for i in range(len(table))]))
    rows = pl.concat([rows, rows.sum().with_columns(name=pl.lit("Total"))])
    rows.write_csv(directory / "first.csv")
    write_excel(rows, directory / "second.xlsx")
    data = [directory / "first.csv", directory / "second.xlsx"]
    model_path, page_path, tables_path = (directory / name for name in ("model.json", "page.html", "tables.xlsx"))
    options = [f"--save={model_path}", "--report", page_path, "--tables", tables_path, "--no-time", "--cv", 3]
    assert run_command("fit", *data, "y ~ a + I(a/b)", *options)[0] == 0
    lw.fit("y ~ a", table).update(data).save("updated.json")
    for path in (model_path, page_path, tables_path, "updated.json"):
        text = read_output_text(path)
        assert "of first.csv" in text and "of second.xlsx" in text and "acme" not in text
    assert read_reported_command(page_path) == (
        "leastwise fit first.csv second.xlsx 'y ~ a + I(a/b)' --no-time --cv 3 --save model.json --report page.html "
        "--tables tables.xlsx"
    )


@pytest.mark.parametrize("spelling", [["--query", "{}"], ["--query={}"]])
def test_a_report_omits_the_query_and_the_database_directory(table, tmp_path, run_command, spelling):
    with contextlib.closing(sqlite3.connect("sales.db")) as connection:
        table.to_pandas().to_sql("sales", connection)
    options = [word.format("SELECT * FROM sales WHERE 'Ann Lee' <> 'x/y'") for word in spelling]
    url = f"sqlite:///{tmp_path}/sales.db"
    assert run_command("fit", *options, url, FORMULA, "--by", "g", "--report", "page.html")[0] == 0
    expected = "leastwise fit sqlite:///sales.db 'y ~ a + b' --by g --report page.html --query QUERY"
    assert read_reported_command("page.html") == expected
    assert not re.search(f"Ann Lee|{tmp_path.name}", read_output_text("page.html"))


def test_a_report_omits_the_name_of_a_data_directory(table, run_command):
    Path("acme").mkdir()
    table.write_parquet("acme/part.parquet")
    assert run_command("fit", "acme", "--target", "y", "--by", "g", "--report", "page.html")[0] == 0
    assert read_reported_command("page.html") == "leastwise fit DIRECTORY --target y --by g --report page.html"


def test_directories_are_stripped_from_the_remarks_of_old_files():
    content = json.loads((FIXTURES / "format-2-groups.json").read_text())
    templates = [
        "Skipped 1 row of {}a.csv with totals or averages of other rows (row 9 under the header).",
        "The last row of sheet 'Q1' of {}b.xlsx is labelled like a total, but it sums up nothing, so it is data.",
    ]
    content["remarks"] = [{"kind": "reading", "text": text.format("/home/ann lee/")} for text in templates]
    del content["checksum"]
    Path("old.json").write_text(json.dumps(content | {"checksum": compute_checksum(content)}))
    lw.load("old.json").save("new.json")
    remarks = json.loads(Path("new.json").read_text())["remarks"]
    assert [remark["text"] for remark in remarks] == [text.format("") for text in templates]


@pytest.mark.parametrize(
    "url",
    [
        URL,
        Path(URL),
        f"postgresql://ann:{PASSWORD} '\"/@{'x' * 90}@localhost/sales",
        f"jdbc:postgresql://localhost/sales?user=ann&password={PASSWORD}",
    ],
    ids=["plain", "path", "long", "parameter"],
)
def test_no_python_error_quotes_a_password(table, url):
    model, grouped = fit_by_year(table), lw.fit(FORMULA, table, by="g")
    calls = [
        *(lambda writer=writer: writer(model, table, url) for writer in WRITERS.values()),
        lambda: grouped.save(url),
        lambda: grouped.report(table, url),
        lambda: grouped[url],
        lambda: lw.load(url),
        lambda: lw.fit(url, FORMULA),
        lambda: lw.fit(table, target=url),
        lambda: lw.fit(FORMULA, table, cluster=["g", url]),
        lambda: lw.fit(FORMULA, [url]),
        lambda: lw.explore(table, url),
        lambda: lw.rolling(FORMULA, table, window=9, output=url),
        lambda: lw.source(table, encoding=url),
        lambda: lw.write_workbook({"Rows": table}, url),
        lambda: model.test("a = 0", url),
    ]
    for call in calls:
        with pytest.raises(lw.LeastwiseError, match="URL") as raised:
            call()
        assert PASSWORD not in str(raised.value) and raised.value.__context__ is None


@pytest.mark.parametrize(
    "command",
    [
        "{}",
        "show {}",
        "predict {} data.csv",
        "predict model.json data.csv -o {}",
        "predict model.json data.csv -o={}",
        "predict model.json data.csv --interval {}",
        "update model.json {} --merge",
        "export model.json {} --sql sqlite --table t",
        "export {} --sql sqlite --table t",
        "fit data.csv {}",
        "fit data.csv y~a --save {}",
        "fit data.csv y~a --report={}",
        "fit data.csv y~a --tables {}",
        "fit data.csv y~a --event-plot {}",
        "fit data.csv y~a --solver {}",
        "fit data.csv y~a --cv={}",
        "explore data.csv --tables {}",
    ],
)
def test_no_command_prints_a_password(table, run_command, command):
    table.write_csv("data.csv")
    lw.fit(FORMULA, table).save("model.json")
    for url in (URL, f"postgresql://ann:{PASSWORD}\\'\" x@localhost/sales"):
        status, output = run_command(*(word.format(url) for word in command.split()))
        assert status != 0 and PASSWORD not in output and re.search("URL|Invalid value|\\*{3}", output)


def test_a_url_with_a_password_is_accepted_as_data(run_command):
    """Without `query` or `table`, the URL is parsed and no connection is made."""
    message = "To read the database postgresql://localhost/sales"
    assert message in run_command("fit", URL, FORMULA)[1]
    with pytest.raises(lw.LeastwiseError, match=message):
        lw.fit(URL, target="y")


def test_redirected_output_is_utf_8(table):
    table.rename({"a": "面積"}).write_csv("data.csv")
    windows_locale = os.environ | {"PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
    result = run_cli("fit", "data.csv", "y ~ 面積", "--save", "é面.json", env=windows_locale)
    assert "面積" in result.stdout and "R²" in result.stdout and "é面.json" in result.stderr


@pytest.mark.parametrize("arguments", [["show"], ["predict", FIXTURES / "format-2-groups.csv"]], ids=["text", "rows"])
def test_a_closed_pipe_on_windows_exits_quietly(arguments):
    program = f"""
import io, os, sys, types
import leastwise.cli as cli

class ClosedPipe(io.FileIO):
    def write(self, data):
        if os.path.samestat(os.fstat(1), os.stat(os.devnull)):
            return len(data)
        raise OSError({errno.EINVAL}, "Invalid argument")

sys.stdout = io.TextIOWrapper(io.BufferedWriter(ClosedPipe(1, "w", closefd=False)))
cli.sys = types.SimpleNamespace(**vars(sys) | {{"platform": "win32"}})
cli.main()
"""
    command = [sys.executable, "-c", program, arguments[0], FIXTURES / "format-2-one-group.json", *arguments[1:]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Error" not in result.stderr and "Cannot write" not in result.stderr
