"""leastwise beside Spark MLlib, in one local Spark session."""

import os
import sys

from common import assert_results_agree, get_table_file, print_timings, time_jobs
from pyspark.ml.feature import RFormula
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession

import leastwise as lw

if __name__ == "__main__":
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {"spark.driver.memory": "4g", "spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    session = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    frame = session.read.parquet(str(get_table_file(5_000_000, "parquet")))

    def mllib():
        encoded = RFormula(formula="y ~ .").fit(frame).transform(frame)
        return LinearRegression(solver="normal").fit(encoded).coefficients[:20]

    def bare():
        return frame.mapInArrow(lambda batches: (each.slice(0, 1) for each in batches), frame.schema).collect()

    jobs = {"leastwise": lambda: lw.fit("y ~ .", frame).coefficients()["estimate"][1:21], "MLlib": mllib}
    times, answers = time_jobs(jobs | {"bare mapInArrow": bare}, rounds=3, budget=120)
    assert_results_agree({name: answers[name] for name in jobs})
    print_timings("Spark, 5M rows of Parquet", times)
