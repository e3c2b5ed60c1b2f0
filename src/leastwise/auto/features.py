"""Candidate transforms of each column, chosen from its own values and never from the target."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import CodedCategory, DesignBatch
from leastwise.formula.tree import Expr, make_number

_CLIP_FRACTION = 0.002  # the fraction of the rows clipped in each tail
_LONG_TAIL_Z_SCORE = 5.0  # standard deviations from the mean
MAX_SPLINE_DF = 12
_SPLINE_DF_BY_ROW_COUNT = {0: 1, 20: 3, 100: 6, 600: MAX_SPLINE_DF}  # keyed by the minimum row count
_MAX_UNCENTRED_MEAN = 1e3  # in standard deviations; above it, products lose precision by cancellation
_MAX_LEVELS, _MAX_TOTAL_LEVELS, _MIN_LEVELS = 300, 700, 10


@dataclass(frozen=True)
class Feature:
    linear_expr: Expr  # the linear or categorical term
    input_expr: Expr  # the argument of its splines and interactions
    level_count: int = 0  # 0 for a numeric feature
    spline_df: int = 1  # 1 if it has no spline
    log_expr: Expr | None = None  # an alternative `input_expr`
    has_missing: bool = False  # only for a numeric feature

    @property
    def name(self) -> str:
        return self.linear_expr.columns[0]

    def build_factor(self, spline_df: int) -> Expr:
        if self.level_count or min(spline_df, self.spline_df) == 1:
            return self.input_expr
        return Expr("spline", self.input_expr, Expr("=", make_number(min(spline_df, self.spline_df)), value="df"))


def generate_features(spec: ModelSpec, rows: DesignBatch) -> Iterator[Feature]:
    """Yield a feature for each non-constant term of `spec`."""
    level_counts = {text: _count_level_rows(coded) for text, coded in rows.categories.items()}
    level_limit = _compute_level_limit([len(counts) for counts in level_counts.values()])
    for (factor,) in spec.terms:
        (name,) = factor.columns
        if factor.text not in level_counts:
            feature = _build_numeric_feature(factor, rows.inputs[name], spec.column_types[name] == "date")
        else:
            feature = _build_categorical_feature(factor, spec.column(name), level_counts[factor.text], level_limit)
        if feature:
            yield feature


def _count_level_rows(coded: CodedCategory) -> np.ndarray:
    level_counts = np.bincount(coded.codes)
    return level_counts[level_counts > 0]


def _compute_level_limit(counts: list[int]) -> int:
    """Return the largest per-column level limit that keeps the total of `counts` within `_MAX_TOTAL_LEVELS`."""
    limits = range(_MAX_LEVELS, _MIN_LEVELS, -10)
    return next(
        (level_limit for level_limit in limits if np.minimum(counts, level_limit).sum() <= _MAX_TOTAL_LEVELS),
        _MIN_LEVELS,
    )


def _build_categorical_feature(
    factor: Expr, column: Expr, level_counts: np.ndarray, level_limit: int
) -> Feature | None:
    repeated_level_count = int(np.count_nonzero(level_counts > 1))
    if len(level_counts) < 2 or not repeated_level_count:
        return None
    if len(level_counts) <= min(level_limit, repeated_level_count + _MIN_LEVELS):
        return Feature(factor, factor, len(level_counts))
    pooled = Expr("pool", column, make_number(min(level_limit, repeated_level_count)))
    return Feature(pooled, pooled, min(level_limit, repeated_level_count) + 1)


def _build_numeric_feature(column: Expr, values: np.ndarray, is_date: bool) -> Feature | None:
    present = values[~np.isnan(values)]
    distinct_count = len(np.unique(present))
    has_missing = len(present) < len(values)
    if distinct_count < 2:
        return Feature(column, column, has_missing=True) if distinct_count and has_missing else None
    if distinct_count == 2:
        return Feature(column, column, has_missing=has_missing)
    input_expr, log_expr = column, None
    low, high = _compute_clip_limits(present)
    clipped_values = np.clip(present, low, high)
    if low < high and not is_date:
        clipped = Expr("clip", column, make_number(low), make_number(high))
        if np.abs(present - clipped_values.mean()).max() > _LONG_TAIL_Z_SCORE * clipped_values.std():
            input_expr, distinct_count = clipped, len(np.unique(clipped_values))
        if (
            low >= 0
            and is_skewed(clipped_values)
            and (low > 0 or np.all((clipped_values == 0) | (clipped_values >= 1)))
        ):
            log_expr = Expr("log" if low > 0 else "log1p", clipped)
    if abs(present.mean()) > _MAX_UNCENTRED_MEAN * present.std():
        input_expr = Expr("center", input_expr)
    non_modal_count = len(present) - np.unique(present, return_counts=True)[1].max()  # rows that differ from the mode
    spline_df = max(
        spline_df for min_row_count, spline_df in _SPLINE_DF_BY_ROW_COUNT.items() if non_modal_count >= min_row_count
    )
    return Feature(column, input_expr, 0, min(spline_df, distinct_count - 1), log_expr, has_missing)


def _compute_clip_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the clipping quantiles of `values`, rounded to within 0.5% of the distance between them."""
    low = np.quantile(values, _CLIP_FRACTION, method="higher")
    high = np.quantile(values, 1 - _CLIP_FRACTION, method="lower")
    for digits in range(3, 18):
        rounded_limits = float(f"{low:.{digits}g}"), float(f"{high:.{digits}g}")
        if max(abs(rounded_limits[0] - low), abs(rounded_limits[1] - high)) <= 0.005 * (high - low):
            break
    return rounded_limits


def is_skewed(values: np.ndarray, min_skewness: float = 1.0) -> bool:
    return bool(np.mean((values - values.mean()) ** 3) > min_skewness * values.std() ** 3)
