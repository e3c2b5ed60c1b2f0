"""PyArrow columns as Polars series, including the types that Polars does not import."""

import json
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from itertools import accumulate
from typing import Any

import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from leastwise.sources.formats.table import LITERAL_PREFIX

MAX_DECIMAL_DIGITS = 38  # the maximum precision of Polars' Decimal
INTERVAL = pl.Struct({"months": pl.Int32, "days": pl.Int32, "nanoseconds": pl.Duration("ns")})
# pandas stores periods as ordinals. By frequency: the start date of ordinal 0, and the period length.
_PERIODS = {
    "Y-DEC": ("1970-01-01", "y"),
    "Q-DEC": ("1970-01-01", "q"),
    "M": ("1970-01-01", "mo"),
    "W-SUN": ("1969-12-22", "w"),
    "D": ("1970-01-01", "d"),
    "h": ("1970-01-01", "h"),
    "min": ("1970-01-01", "m"),
    "s": ("1970-01-01", "s"),
}
_UTC_OFFSET = re.compile(r"(?:UTC?|GMT)?([-+])(\d\d?)(?::?(\d\d?))?(?::?00)?")
# java.time.ZoneId.SHORT_IDS, which Spark and DuckDB accept. The tz database has the other three: EST, HST and MST.
_TIME_ZONE_ALIASES = {
    "ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Argentina/Buenos_Aires",
    "ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo", "BST": "Asia/Dhaka",
    "CAT": "Africa/Harare", "CNT": "America/St_Johns", "CST": "America/Chicago", "CTT": "Asia/Shanghai",
    "EAT": "Africa/Addis_Ababa", "ECT": "Europe/Paris", "IET": "America/Indiana/Indianapolis", "IST": "Asia/Kolkata",
    "JST": "Asia/Tokyo", "MIT": "Pacific/Apia", "NET": "Asia/Yerevan", "NST": "Pacific/Auckland",
    "PLT": "Asia/Karachi", "PNT": "America/Phoenix", "PRT": "America/Puerto_Rico", "PST": "America/Los_Angeles",
    "SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh", "UT": "UTC", "Z": "UTC",
}  # fmt: skip
# Polars has no fixed offset but whole hours. One of these zones replaces it if every instant has that offset there;
# otherwise the column becomes ISO 8601 text, which is as exact but far slower to read.
_ZONES_BY_OFFSET = {
    "-09:30": "Pacific/Marquesas", "+03:30": "Asia/Tehran", "+04:30": "Asia/Kabul", "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu", "+06:30": "Asia/Yangon", "+08:45": "Australia/Eucla", "+09:30": "Australia/Darwin",
}  # fmt: skip


def enable_interval_import() -> None:
    """Make Polars import INTERVAL columns as structs. Otherwise it rejects any table that has one."""
    if "POLARS_IMPORT_INTERVAL_AS_STRUCT" not in os.environ:
        os.environ["POLARS_IMPORT_INTERVAL_AS_STRUCT"] = "1"
        pl.Config.reload_env_vars()


def convert_table(table: Any, labels: Sequence[str]) -> pl.DataFrame:
    """Convert a PyArrow table, whose columns are renamed to `labels`."""
    columns = (convert_column(table[index], field.metadata) for index, field in enumerate(table.schema))
    return convert_temporal_columns(pl.DataFrame(dict(zip(labels, columns, strict=True))))


def convert_column(column: Any, metadata: dict[bytes, bytes] | None = None) -> pl.Series:
    """Convert a chunked array. One with no equivalent type becomes objects, which raise an error only if used."""
    dtype = column.type
    if pa.types.is_run_end_encoded(dtype):
        if not pa.types.is_dictionary(dtype.value_type):
            return convert_column(pc.run_end_decode(column))
    elif pa.types.is_dictionary(dtype):
        # Each chunk has its own dictionary, and their union could overflow the type of the indices.
        chunks = column.chunks or [pa.nulls(0, dtype)]
        levels = convert_column(pa.chunked_array([chunk.dictionary for chunk in chunks]))
        offsets = accumulate((len(chunk.dictionary) for chunk in chunks), initial=0)
        codes = pl.concat([pl.Series(chunk.indices).cast(pl.Int64) + next(offsets) for chunk in chunks])
        if levels.dtype.is_nested() or isinstance(levels.dtype, pl.Extension | pl.Object | pl.Binary):
            return levels.gather(codes)
        return build_categories(levels, codes, is_ordered=dtype.ordered)
    elif pa.types.is_decimal256(dtype):
        if dtype.precision <= MAX_DECIMAL_DIGITS:
            return pl.Series(column.cast(pa.decimal128(dtype.precision, dtype.scale)))
        return LITERAL_PREFIX + pl.Series(column.cast(pa.string()))  # text keeps every digit
    elif pa.types.is_timestamp(dtype) and dtype.tz:
        in_utc = pl.Series(column.cast(pa.timestamp(dtype.unit, "UTC")))
        local = convert_time_zone(in_utc, dtype.tz)
        return pl.Series(in_utc.to_list(), dtype=pl.Object) if local is None else local
    elif is_importable(dtype):
        enable_interval_import()
        # The metadata of the field names an extension type that PyArrow has not registered.
        return pl.DataFrame(pa.table([column], schema=pa.schema([pa.field("", dtype, metadata=metadata)]))).to_series()
    elif pa.types.is_interval(dtype):  # PyArrow has no array class for these two, so they are viewed inside a struct
        is_monthly = dtype.bit_width == 32
        stored_type = pa.struct({"value": pa.int32() if is_monthly else pa.int64()})
        chunks = [chunk.view(stored_type).field(0) for chunk in pa.table({"value": column}).to_struct_array().chunks]
        values = pl.Series(pa.chunked_array(chunks, stored_type[0].type)).cast(pl.Int64)
        milliseconds, days = (
            (values * 0, 30 * values) if is_monthly else (values // 2**32, (values + 2**31) % 2**32 - 2**31)
        )
        return (days * 86_400_000 + milliseconds).cast(pl.Duration("ms"))
    return pl.Series(list(column), dtype=pl.Object)


def is_importable(dtype: Any) -> bool:
    dtype = getattr(dtype, "storage_type", dtype)
    if pa.types.is_dictionary(dtype):
        return is_importable(dtype.value_type)
    if pa.types.is_interval(dtype):
        return bool(dtype == pa.month_day_nano_interval())
    if pa.types.is_timestamp(dtype):
        return not dtype.tz or is_polars_time_zone(dtype.tz)
    unsupported = (pa.UnionType, pa.RunEndEncodedType, pa.ListViewType, pa.LargeListViewType, pa.Decimal256Type)
    children = (dtype.field(index).type for index in range(dtype.num_fields))
    return not isinstance(dtype, unsupported) and all(map(is_importable, children))


def build_categories(levels: pl.Series, codes: pl.Series, is_ordered: bool) -> pl.Series:
    """Return `levels[codes]` as an Enum or a Categorical, with levels formatted as in a plain column of that type."""
    if isinstance(levels.dtype, pl.Datetime):
        in_utc = levels.to_physical().cast(pl.Datetime(levels.dtype.time_unit))
        text = in_utc.dt.to_string("%Y-%m-%d %H:%M:%S%.9f").str.replace(r"(?: 00:00:00)?\.0{9}$|000$", "")
    elif levels.dtype == pl.Duration:
        text = pl.Series([None if level is None else str(level) for level in levels], dtype=pl.String)
    else:
        text = levels.cast(pl.String).str.strip_suffix(".0") if levels.dtype.is_float() else levels.cast(pl.String)
    dtype = pl.Enum(text.drop_nulls().unique(maintain_order=True)) if is_ordered else pl.Categorical()
    return text.cast(dtype).gather(codes)


@cache
def is_polars_time_zone(time_zone: str) -> bool:
    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(time_zone)
    except pl.exceptions.ComputeError:
        return False
    return True


def convert_time_zone(in_utc: pl.Series, time_zone: str) -> pl.Series | None:
    """Convert `in_utc` to `time_zone`. Return None if `time_zone` is unknown."""
    time_zone = _TIME_ZONE_ALIASES.get(time_zone, time_zone)
    if match := _UTC_OFFSET.fullmatch(time_zone):
        sign, hours, minutes = match[1], int(match[2]), int(match[3] or 0)
        time_zone = f"{sign}{hours:02}:{minutes:02}"
        if not is_polars_time_zone(time_zone):
            offset = int(f"{sign}1") * timedelta(hours=hours, minutes=minutes)
            local = in_utc.dt.convert_time_zone(_ZONES_BY_OFFSET.get(time_zone, "UTC"))
            if (local.dt.base_utc_offset() + local.dt.dst_offset() == offset).all():
                return local
            return (in_utc + offset).dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{time_zone}")
    return in_utc.dt.convert_time_zone(time_zone) if is_polars_time_zone(time_zone) else None


def convert_temporal_columns[Frame: (pl.DataFrame, pl.LazyFrame)](frame: Frame) -> Frame:
    """Convert intervals to durations (30-day months, as in databases) and periods to their start times."""
    conversions = []
    for name, dtype in frame.collect_schema().items():
        if dtype == INTERVAL:
            parts = pl.selectors.by_name(name).struct
            days = 30 * parts.field("months") + parts.field("days")
            conversions.append((pl.duration(days=days) + parts.field("nanoseconds")).alias(name))
        elif period := _get_period(dtype):
            start, length = period
            offsets = pl.selectors.by_name(name).ext.storage().cast(pl.String) + length
            conversions.append(pl.lit(start).str.to_datetime().dt.offset_by(offsets).alias(name))
    return frame.with_columns(conversions) if conversions else frame


def _get_period(dtype: pl.DataType) -> tuple[str, str] | None:
    if isinstance(dtype, pl.Extension) and dtype.ext_name() == "pandas.period":
        return _PERIODS.get(json.loads(dtype.ext_metadata() or "{}").get("freq"))
    return None
