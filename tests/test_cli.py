import json
import os
import shlex
import signal
import subprocess
import sys
import time

import polars as pl
import pytest
from support import HOUSES, approximate, run_cli

import leastwise as lw

FORMULA = "price ~ area + age + central_air"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "model.json"
    lw.fit(FORMULA, HOUSES).save(path)
    return path


def test_json_is_to_dict():
    result = run_cli(
        "fit",
        HOUSES,
        FORMULA,
        "--json",
        "--solver",
        "elastic-net",
        "--alpha",
        9,
        "--l1-ratio",
        0.9,
        "--cv",
        3,
        "--seed",
        2,
    )
    assert json.loads(result.stdout) == lw.fit(FORMULA, HOUSES, solver=lw.ElasticNet(9, 0.9), cv=3, seed=2).to_dict()


def test_every_section_as_text_and_json():
    flags = [
        "--explain",
        "--effects",
        "--anova",
        2,
        "--vif",
        "--standardized",
        "--importance",
        "--test",
        "area = 100",
        "--path",
        "--check",
    ]
    arguments = ["fit", HOUSES, FORMULA, "--solver", "gradient-descent", "--se", "newey-west", *flags]
    printed, data = run_cli(*arguments).stdout, json.loads(run_cli(*arguments, "--json").stdout)
    for name in (flag[2:] for flag in map(str, flags) if flag.startswith("--")):
        assert data[name] and f"\n{name.upper()}\n" in printed
    assert "Cost by iteration" in printed


def test_show_prints_what_fit_printed(saved):
    assert run_cli("show", saved).stdout == run_cli("fit", HOUSES, FORMULA).stdout == f"{lw.load(saved)}\n"
    assert run_cli("show", saved, saved, "--format", "latex").stdout.startswith(r"\begin{tabular}{lrr}")


def test_predict_keeps_cells_and_dialect(saved, tmp_path):
    lines = ["id;area;age;central_air;note", "007;1.500,5;10;yes;=1+1", ";;;;", "12345678901234567890;900;3;=cmd();x"]
    (tmp_path / "new.csv").write_text("\n".join(lines) + "\n;;;;\n")
    assert run_cli("predict", saved, "new.csv", "-o", "out.csv", cwd=tmp_path).returncode == 0
    written = (tmp_path / "out.csv").read_text().splitlines()
    assert all(after.startswith(before + ";") for before, after in zip(lines, written, strict=True))
    assert written[0].endswith(";prediction;note_2") and ";;Column 'central_air' has the level '=cmd()'" in written[3]
    expected = lw.load(saved).predict({"area": [1500.5], "age": [10], "central_air": ["yes"]})["prediction"][0]
    assert float(written[1].split(";")[5].replace(",", ".")) == approximate(expected)


@pytest.mark.parametrize(
    ("name", "read"), [("out.parquet", pl.read_parquet), ("out.arrow", pl.read_ipc), ("out.csv.gz", pl.read_csv)]
)
def test_predict_to_other_formats(saved, tmp_path, name, read):
    run_cli("predict", saved, HOUSES, "-o", tmp_path / name, "--interval", "prediction")
    assert read(tmp_path / name)["upper"].equals(lw.load(saved).predict(HOUSES, "prediction")["upper"])


def test_inputs_are_never_overwritten(saved, tmp_path):
    (data := tmp_path / "data.csv").write_bytes(HOUSES.read_bytes())
    (link := tmp_path / "link.csv").symlink_to(data)
    for arguments in (
        ["predict", saved, data, "-o", link],
        ["fit", data, FORMULA, "--save", data],
        ["fit", data, FORMULA, "--report", link],
        ["update", saved, data, "--save", data],
    ):
        assert "overwrite an input" in run_cli(*arguments).stderr
    assert data.read_bytes() == HOUSES.read_bytes()


def test_a_late_error_leaves_no_file(saved, tmp_path):
    (tmp_path / "new.csv").write_text("area,age,central_air\n" + "1000,5,yes\n" * 900_000 + "big,5,yes\n")
    assert "data row 900001" in run_cli("predict", saved, "new.csv", "-o", "out.csv", cwd=tmp_path).stderr
    assert os.listdir(tmp_path) == ["new.csv"]


def test_interrupting_leaves_no_file(saved, tmp_path):
    (tmp_path / "new.csv").write_text("area,age,central_air\n" + "1000,5,yes\n" * 500_000)
    command = [sys.executable, "-m", "leastwise", "predict", saved, *["new.csv"] * 300, "-o", "out.csv"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(each.stat().st_size for each in tmp_path.glob("*/out.csv")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130 and os.listdir(tmp_path) == ["new.csv"]


def test_progress_shows_only_on_a_terminal():
    program = "import leastwise.cli as c, leastwise.cli.output as o; o._PROGRESS_DELAY_SECONDS = 0; c.main()"
    command = [sys.executable, "-c", program, "fit", HOUSES, FORMULA]
    screen, terminal = os.openpty()
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    assert b"Reading" in os.read(screen, 9999)
    assert subprocess.run(command, capture_output=True).stderr == b""


def test_other_commands(saved, tmp_path):
    model = lw.load(saved)
    assert json.loads(run_cli("evaluate", saved, HOUSES, "--json").stdout)["rmse"] == approximate(model.stats.rmse)
    assert json.loads(run_cli("check", saved, HOUSES, "--json").stdout)["press"] == approximate(
        model.check(HOUSES).press
    )
    assert (
        json.loads(run_cli("explore", HOUSES, "--target", "price", "--json").stdout)["columns"][0]["column"]
        == "quality"
    )
    assert pl.read_csv(run_cli("influence", saved, HOUSES).stdout.encode(), infer_schema_length=None)[
        "leverage"
    ].sum() == approximate(4)
    assert run_cli("export", saved, "--sql", "duckdb", "--table", "t").stdout == model.to_sql("t", "duckdb") + ";\n"
    for more in ([HOUSES], [saved, "--merge"]):
        run_cli("update", saved, *more, "--save", tmp_path / "more.json")
        assert lw.load(tmp_path / "more.json").stats.n == 2 * model.stats.n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "a formula"),
        (["price ~ aera"], "Did you mean 'area'"),
        ([FORMULA, "--alpha", 1], "--alpha does not apply"),
        ([FORMULA, "--solver", "magic"], "--solver must be"),
        ([FORMULA, "--holdout", 20], "between 0 and 1"),
        ([FORMULA, "--target", "price"], "not both"),
        ([FORMULA, "--save", "no/such/folder.json"], "folder does not exist"),
    ],
)
def test_a_refusal_is_one_message(arguments, message):
    result = run_cli("fit", HOUSES, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1) and message in result.stderr


@pytest.mark.parametrize("command", [("predict", HOUSES), ("show",), ("export", "--sql", "sqlite", "--table", "t")])
@pytest.mark.parametrize(("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "output is closed")])
def test_standard_output_that_cannot_be_written(saved, command, redirection, message):
    name, *rest = command
    line = shlex.join(map(str, [sys.executable, "-m", "leastwise", name, saved, *rest]))
    result = subprocess.run(f"{line} {redirection}", shell=True, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


def test_interrupting_the_imports():
    program = (
        "import signal, sys, leastwise.cli as cli\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'polars' and signal.raise_signal(2))\n"
        "cli.main()"
    )
    result = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "")


def test_export_spells_out_control_characters_on_a_terminal(tmp_path):
    lw.fit("y ~ .", {"a\x1b[2J": [1, 2, 4], "y": [1, 3, 4]}).save(path := tmp_path / "model.json")
    command = [sys.executable, "-m", "leastwise", "export", path, "--sql", "duckdb", "--table", "t"]
    screen, terminal = os.openpty()
    subprocess.run(command, stdout=terminal, stderr=subprocess.DEVNULL, check=True)
    os.close(terminal)
    shown = os.read(screen, 9999)
    assert rb"a\x1b[2J" in shown and b"\x1b" not in shown
    assert b"a\x1b[2J" in subprocess.run(command, capture_output=True).stdout
