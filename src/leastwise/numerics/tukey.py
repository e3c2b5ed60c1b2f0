"""The studentised range: the range of k normal values, divided by an independent estimate of their standard deviation.

SciPy integrates separately for each value, which takes a minute for the pairs of 100 levels. Both integrands are smooth
and decay at their ends, so the trapezoid rule handles all values at once and stays accurate in the tail.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

_STEP = 0.125
_LOG_SCALE_POINTS = 160  # grid points for the log of the estimated standard deviation
_MAX_RANGE = 55.0  # the probability of a larger range underflows float64


def compute_tail_probability(ranges: np.ndarray, k: int, df: float) -> np.ndarray:
    """Return the probability of exceeding each of `ranges`, for `k` values and `df` degrees of freedom."""
    from scipy.special import gammaln

    # A large range is most probable with a small estimated deviation, so the grid is centred on that peak.
    half_df = df / 2
    peak = -0.5 * np.log1p(np.nan_to_num(ranges) ** 2 / (2 * df))
    lower_extent = 7 / math.sqrt(df) + 30 / df
    upper_extent = 7 / math.sqrt(df + 2)
    step = (lower_extent + upper_extent) / (_LOG_SCALE_POINTS * (1 + 20 / df))
    log_scales = peak[:, None] + np.arange(-lower_extent, upper_extent + min(math.log(k), 20 / math.sqrt(df)), step)
    log_density = (
        math.log(2)
        + half_df * math.log(half_df)
        - half_df
        - gammaln(half_df)
        + half_df * (2 * log_scales - np.expm1(2 * log_scales))
    )
    scaled = np.minimum(ranges[:, None] * np.exp(log_scales), _MAX_RANGE)
    return np.minimum(np.exp(log_density + _build_log_tail_spline(k)(scaled)).sum(axis=1) * step, 1.0)


def compute_critical_range(level: float, k: int, df: float) -> float:
    """Return the `level` quantile of the studentised range."""
    from scipy.optimize import brentq

    def compute_tail_excess(log_range: float) -> float:
        return float(compute_tail_probability(np.exp([log_range]), k, df)[0]) - (1 - level)

    return math.exp(brentq(compute_tail_excess, -30, 40, xtol=1e-12))


@lru_cache(maxsize=1)
def _build_log_tail_spline(k: int) -> Callable[[np.ndarray], np.ndarray]:
    """Spline the log tail probability for a known deviation: the maximum is z, and some value is below z - width."""
    from scipy.interpolate import CubicSpline
    from scipy.special import ndtr

    widths = np.linspace(0, math.sqrt(_MAX_RANGE), 1_200) ** 2
    z = widths[:, None] / 2 + np.arange(-9, 9, _STEP)
    cdf = ndtr(z)
    with np.errstate(divide="ignore"):
        exceedance = -np.expm1((k - 1) * np.log1p(-ndtr(z - widths[:, None]) / cdf))
    probabilities = k * (np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) * cdf ** (k - 1) * exceedance).sum(axis=1) * _STEP
    return CubicSpline(widths, np.log(np.maximum(probabilities, 1e-300)))
