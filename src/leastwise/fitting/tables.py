"""Conversion of undefined values from NaN, used internally, to None or null in public results."""

import math

import polars as pl


def to_finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def build_nullable_table(**columns: object) -> pl.DataFrame:
    return pl.DataFrame(columns, nan_to_null=True)
