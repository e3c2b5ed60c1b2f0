"""pandas-on-Spark frames, which are Spark frames whose categories are stored as integer codes."""

from functools import partial
from typing import Any

import polars as pl
from pyspark.sql import functions

from leastwise.errors import require
from leastwise.sources.engines.spark import SparkEngine
from leastwise.sources.formats.frames import build_table_from_pandas
from leastwise.sources.formats.table import FrameTable


class PandasOnSparkEngine(SparkEngine):
    def __init__(self, data: Any) -> None:
        import pandas

        require(data.ndim == 2, "Cannot read a pandas-on-Spark Series or Index. Pass a DataFrame.")
        frame = data.spark.frame()
        enums = {}
        for name, dtype in zip(frame.columns, data.dtypes, strict=True):
            if dtype == "category":
                levels = build_table_from_pandas(
                    pandas.DataFrame({name: pandas.Categorical(dtype.categories, dtype=dtype)})
                ).frame
                enums[name] = levels[name].dtype
                codes = frame[f"`{name.replace('`', '``')}`"].cast("int")  # -1 is missing, for which `get` gives null
                frame = frame.withColumn(name, functions.get(functions.lit(levels[name].to_list()), codes))
        super().__init__(frame)
        self._convert_rows = partial(_build_table, enums)  # type: ignore[method-assign]


def _build_table(enums: dict[str, pl.DataType], rows: Any) -> FrameTable:
    frame = SparkEngine._convert_rows(rows).frame
    return FrameTable(frame.with_columns(frame[name].cast(enum) for name, enum in enums.items() if name in frame))
