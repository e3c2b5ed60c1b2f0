import importlib.util
import os
import shutil
import sqlite3
import sys

import duckdb
import numpy as np
import polars as pl
import psycopg
import pytest
from hypothesis import settings
from support import Database, skip_unless

from leastwise.design import blocks
from leastwise.fitting import grouped_fitting
from leastwise.fitting import precision as precision_selection

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["as small data", "as large data"])
def precision(request, monkeypatch):
    """Large data is summed in plain precision if that is enough, and its categories stay codes in later passes."""
    if request.param == "as large data":
        monkeypatch.setattr(precision_selection, "SMALL_WORK", -1)
        monkeypatch.setattr(blocks, "MIN_SPARSE_COLUMNS", 1)
        monkeypatch.setattr(grouped_fitting, "_MAX_EXTENDED_WORK", -1)


@pytest.fixture(scope="session")
def shop():
    """400 rows with numbers on different scales, two categories and weights."""
    rng, rows = np.random.default_rng(7), 400
    x, z = rng.normal(50, 10, rows).round(2), rng.uniform(0.5, 3, rows).round(3)
    city, plan = rng.choice(["Lima", "Oslo", "Paris"], rows), rng.choice(["free", "paid"], rows)
    y = (40 + 2 * x - 6 * z + 5 * (city == "Oslo") + 0.1 * x * (plan == "paid") + rng.normal(0, 4, rows)).round(2)
    return pl.DataFrame({"y": y, "x": x, "z": z, "city": city, "plan": plan, "w": rng.integers(1, 5, rows)})


@pytest.fixture(scope="session")
def postgres():
    skip_unless(os.environ.get("LEASTWISE_TEST_POSTGRES"), "a PostgreSQL URL in LEASTWISE_TEST_POSTGRES")
    return os.environ["LEASTWISE_TEST_POSTGRES"]


@pytest.fixture(scope="module")
def spark():
    skip_unless(shutil.which("java") and importlib.util.find_spec("pyspark"), "Java and the spark extra")
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.ui.showConsoleProgress": "false"}
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="session")
def browser():
    skip_unless(shutil.which("chromium"), "Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def database(request):
    dialect = request.param
    if dialect == "postgres":
        connection = psycopg.connect(request.getfixturevalue("postgres"))
    else:
        connection = {"sqlite": sqlite3, "duckdb": duckdb}[dialect].connect(":memory:")
    yield Database(dialect, connection.cursor())
    connection.close()
