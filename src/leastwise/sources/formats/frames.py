"""Conversion of Python, NumPy and pandas containers to Polars frames."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.sources.formats.arrow_columns import (
    MAX_DECIMAL_DIGITS,
    build_categories,
    convert_table,
    convert_time_zone,
)
from leastwise.sources.formats.table import LITERAL_PREFIX, FormatMetadata, FrameTable
from leastwise.sources.names import Header

_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # by name, since pandas may be absent


def build_series(cells: Iterable[object]) -> pl.Series:
    """Build a series from Python values. Mixed types become strings, so that no value is lost."""
    values: list[Any] = list(cells)
    if other_types := set(map(type, values)) - {bool, int, float, str, type(None)}:
        values = [_convert_to_builtin(value) if type(value) in other_types else value for value in values]
    values = [None if value == "" or value != value else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if not types:
        return pl.Series(values, dtype=pl.String)
    if types == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pl.Series(values, dtype=pl.Int64)
    if types <= {int, Decimal} and _is_representable_as_decimal(values):
        return pl.Series([None if value is None else Decimal(value) for value in values])
    if types <= {bool, int, float, Decimal} and types != {bool}:
        return pl.Series([None if value is None else float(value) for value in values], dtype=pl.Float64)
    loses_utc_offset = types == {datetime} and any(value and _has_fixed_offset(value) for value in values)
    if len(types) == 1 and types <= {bool, str, bytes, date, datetime, time, timedelta} and not loses_utc_offset:
        return pl.Series(values, strict=False)
    if types == {np.timedelta64}:
        return pl.Series(np.array(values, "m8[ns]"))  # None becomes NaT
    return pl.Series([None if value is None else _format_cell(value) for value in values], dtype=pl.String)


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy, pandas or database driver `value` to the equivalent standard Python type, if any."""
    type_name = type(value).__name__
    if type_name in _NULL_TYPE_NAMES:
        return None
    if type_name == "Period":
        return value.start_time.to_pydatetime()
    if type_name == "Timestamp":
        return value.to_pydatetime(warn=False)
    if type_name == "Timedelta":
        return value.to_timedelta64()  # which keeps its nanoseconds
    if isinstance(value, np.datetime64):
        return value.astype("M8[us]").item()
    if isinstance(value, np.generic) and not isinstance(value, np.timedelta64):
        return value.item()
    if isinstance(value, np.ndarray | list | tuple | dict):
        return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, default=str, skipkeys=True)
    return bytes(value) if isinstance(value, memoryview) else value


def _has_fixed_offset(timestamp: datetime) -> bool:
    """Whether `timestamp` has a nonzero UTC offset but no ZoneInfo. Polars would convert it to UTC."""
    return bool(timestamp.utcoffset()) and not isinstance(timestamp.tzinfo, ZoneInfo)


def _is_representable_as_decimal(values: Sequence[int | Decimal | None]) -> bool:
    """Whether Polars' Decimal represents `values` exactly, which long identifiers require."""
    numbers = [Decimal(value) for value in values if value is not None]
    if not all(number.is_finite() for number in numbers):
        return False
    decimals = max(max(-int(number.as_tuple().exponent), 0) for number in numbers)
    return decimals + max(max(number.adjusted() + 1, 1) for number in numbers) <= MAX_DECIMAL_DIGITS


def _format_cell(value: object) -> str:
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    if isinstance(value, timedelta) and value >= timedelta(0):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    if isinstance(value, float | Decimal):  # the point in such a 1.234 is never a thousands separator
        return LITERAL_PREFIX + str(value).removesuffix(".0")
    return str(value)


def build_table_from_columns(
    names: Iterable[object], columns: Iterable[Any], owner: str = "the data", index: Iterable[str] = ()
) -> FrameTable:
    header = Header(names, owner, index=index)
    series = {label: _convert_to_series(label, values) for label, values in zip(header.labels, columns, strict=True)}
    lengths = {len(column): label for label, column in series.items()}
    if len(lengths) > 1:
        description = format_list(f"{quote_text(name)} has {length:,}" for length, name in lengths.items())
        raise DataError(f"The columns differ in length: {description}. Give each a value for every row.")
    table = FrameTable(pl.DataFrame(series), header, FormatMetadata(virtual_columns=header.index))
    table.shares_buffers = True
    return table


def build_table_from_mapping(columns: Mapping[Any, Any]) -> FrameTable:
    return build_table_from_columns(columns, _align_by_index(columns))


def build_table_from_records(rows: Sequence[Mapping[Any, Any]], owner: str = "the data") -> FrameTable:
    names = dict.fromkeys(name for row in rows for name in row)
    return build_table_from_columns(names, ([row.get(name) for row in rows] for name in names), owner)


def build_table_from_pandas(frame: Any) -> FrameTable:
    levels = find_index_levels(frame)
    index_columns = [(name, frame.index.get_level_values(level).to_series()) for name, level in levels.items()]
    columns = (_convert_or_keep_objects(str(name), values) for name, values in [*frame.items(), *index_columns])
    return build_table_from_columns([*frame.columns, *levels], columns, index=levels)


def find_index_levels(frame: Any) -> dict[str, int]:
    """Return the pandas index levels that a formula or an option can name, unless a column has the same name.

    An unnamed level counts only if it is temporal, under the name that `reset_index` gives it.
    """
    index, levels = frame.index, {}
    for level, values in enumerate(getattr(index, "levels", [index])):
        if values.name is not None:
            levels[str(values.name)] = level
        elif values.dtype.kind in "mM" or values.dtype.name.startswith("period"):
            levels["index" if index.nlevels == 1 else f"level_{level}"] = level
    column_names = set(map(str, frame.columns))
    return {name: level for name, level in levels.items() if name not in column_names}


def _convert_or_keep_objects(name: str, values: Any) -> pl.Series:
    """Convert a pandas column. On failure, return an Object series, which raises an error only if used."""
    try:
        return _convert_pandas_series(name, values)
    except ValueError, OverflowError:
        return pl.Series(values.tolist(), dtype=pl.Object)


def _align_by_index(columns: Mapping[Any, Any]) -> list[Any]:
    """Return the values of `columns`, with every pandas Series reindexed to match the first."""
    pandas_columns = {name: values for name, values in columns.items() if hasattr(values, "iloc")}
    if not pandas_columns:
        return list(columns.values())
    first, *others = pandas_columns
    index = pandas_columns[first].index
    for name in others:
        other_index = pandas_columns[name].index
        if other_index.equals(index) or len(other_index) != len(index):
            continue
        if len(pandas_columns) < len(columns) or not (
            other_index.is_unique and index.is_unique and other_index.isin(index).all()
        ):
            raise DataError(
                f"Columns {quote_text(first)} and {quote_text(name)} differ in their index, so it is unclear which "
                "values belong together. Join them in one DataFrame; or, to pair them by position, pass their "
                ".to_numpy()."
            )
        pandas_columns[name] = pandas_columns[name].reindex(index)
    return [pandas_columns.get(name, values) for name, values in columns.items()]


def _convert_to_series(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values
    if isinstance(values, np.ndarray):
        return _convert_numpy_array(name, values)
    if hasattr(values, "iloc"):
        return _convert_pandas_series(name, values)
    if type(values).__module__.startswith("pandas"):  # an Index, a Categorical or another array
        import pandas

        return _convert_pandas_series(name, pandas.Series(values))
    if type(values).__module__.startswith("pyarrow"):
        import pyarrow

        return convert_table(pyarrow.table([values], [name]), [name]).to_series()
    if hasattr(values, "__arrow_c_array__") or hasattr(values, "__arrow_c_stream__"):
        return pl.Series(values)
    if isinstance(values, Sequence) and not isinstance(values, str):
        return build_series(values)
    return _convert_numpy_array(name, values)


def _convert_numpy_array(name: str, values: Any) -> pl.Series:
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind == "c":
        raise DataError(f"Column {quote_text(name)} must be a list or a one-dimensional array, and not complex.")
    if array.dtype.kind in "OT":  # objects, or StringDType
        return build_series(np.ma.asarray(values).tolist())
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] != "ns":
        array = array.astype(f"{array.dtype.kind}8[us]")
    series = pl.Series(name, array.astype(array.dtype.newbyteorder("="), copy=False))
    if np.ma.is_masked(values):
        return pl.select(pl.when(~pl.Series(np.ma.getmaskarray(values))).then(series)).to_series()
    return series


def _convert_pandas_series(name: str, values: Any) -> pl.Series:
    if isinstance(values.dtype, np.dtype) and values.dtype != object:
        return _convert_numpy_array(name, values.to_numpy())
    if hasattr(values.dtype, "pyarrow_dtype"):
        return _convert_to_series(name, values.array.__arrow_array__())
    if values.dtype == "category":
        categories = values.cat.categories
        codes = values.cat.codes.to_numpy()
        levels = _convert_to_series(name, categories.to_series())
        if levels.dtype == pl.Duration or hasattr(categories, "to_timestamp"):
            levels = pl.Series(list(map(str, categories)), dtype=pl.String)
        return build_categories(levels, pl.Series(codes).replace(-1, None), is_ordered=True)
    if str(values.dtype).startswith("period"):
        values = values.dt.start_time
    if zone := getattr(values.dtype, "tz", None):
        in_utc = _convert_to_series(name, values.dt.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
        # The name of a fixed offset is arbitrary: "PST" there is not Los Angeles.
        zone_name = str(timezone(zone.utcoffset(None)) if isinstance(zone, timezone) else zone)
        if (local := convert_time_zone(in_utc, zone_name)) is not None:
            return local
        values = values.astype(str).mask(values.isna())  # text keeps the local time of a zone unknown to Polars
    if hasattr(values.array, "_pa_array") or values.dtype.kind in "iufb":
        try:
            return pl.Series(pl.from_pandas(values))
        except TypeError:
            pass  # a sparse column
    return build_series(values.to_numpy(dtype=object, na_value=None))
