"""Target leakage: columns that are computed from the target, such as a fee on it, its logarithm or its parts.

A model with one fits well and predicts nothing, since the column is not known before the target is. The only proof is
that the column equals a function of the target to within rounding. Any other near-perfect predictor is only reported.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis.naming import is_time
from leastwise.analysis.rounding import (
    MIN_INLIER_SHARE,
    Transform,
    Variable,
    estimate_steps,
    find_rounded_variables,
    fit_trimmed,
)
from leastwise.formatting import format_list, quote_text
from leastwise.sources.names import split_name_words

_MIN_DISTINCT_VALUES = 8
_MIN_ROWS = 20  # with fewer, two columns may match in their levels or their order by chance
_MIN_GROUP_SIZE = 5
_MIN_RANKS = 50  # fewer may be pay grades
_MAX_PARTS = 200
_MAX_RESIDUAL = 0.03  # of a standard deviation, for a near-perfect sum or product
_MAX_RATIO_RESIDUAL = 0.2  # likewise, for a ratio that may be rounded to whole numbers
_MIN_CORRELATION = 0.999  # of a near-perfect predictor
_RANK = re.compile(r"\b(rank|ranking|(per)?centile|quantile)\b")
_RATIO = re.compile(
    r"(\b(per|rate|share|avg|average|percent\w*|unit|margin|markup|yield|density|ppsf)|ratio|proportion|pct)\b"
)
_TRANSFORMS: dict[str, tuple[Transform, Transform]] = {  # of the column and of the target
    "a rescaled copy": (np.positive, np.positive),
    "the logarithm": (np.positive, np.log),
    "a logarithm": (np.positive, np.log1p),
    "a power": (np.log, np.log),
    "an exponential": (np.log, np.positive),
}


class TargetLeak(NamedTuple):
    columns: tuple[str, ...]
    description: str  # printed in brackets after the column's name
    related_columns: tuple[str, ...] = ()  # the other columns in the relation
    is_proven: bool = True  # if not, the columns may be true predictors


def find_target_leaks(target: np.ndarray, columns: Mapping[str, pl.Series]) -> list[TargetLeak]:
    """The columns hold floats, or levels as text."""
    finite_indices = np.flatnonzero(np.isfinite(target))
    order = finite_indices[target[finite_indices].argsort(kind="stable")]
    y = target[order]
    leaks, suspects, numbers = [], [], {}
    with np.errstate(all="ignore"):
        for name, values in columns.items():
            is_number = values.dtype != pl.String
            x = (values if is_number else values.rank("dense").cast(pl.Float64)).to_numpy()[order]
            present = np.isfinite(x)
            present_x, present_y = x[present], y[present]
            if len(present_x) < _MIN_DISTINCT_VALUES or not np.ptp(present_x) or not np.ptp(present_y):
                continue
            is_ordered = is_number and _is_nearly_monotonic(present_x, present_y)
            if _is_binary_recoding(present_x, present_y):
                leaks.append(TargetLeak((name,), "a recoding of the target"))
            elif is_ordered and (function := _identify_function(name, present_x, present_y)):
                leaks.append(function)
            else:
                if is_number:
                    numbers[name] = np.where(present, x, np.nan)
                if not is_time(name) and (evidence := _describe_association(present_x, present_y, is_ordered)):
                    suspects.append(TargetLeak((name,), evidence, is_proven=False))
        leaks += _find_identities(y, numbers)
    reported = {name for leak in leaks for name in leak.columns}
    return [*leaks, *(suspect for suspect in suspects if reported.isdisjoint(suspect.columns))]


def describe_suspects(target_label: str, suspects: Iterable[TargetLeak]) -> str:
    described = format_list(
        f"{quote_text(name)} ({suspect.description})" for suspect in suspects for name in suspect.columns
    )
    return f"{target_label} is predicted almost perfectly by {described}."


def _flag_varied_rows(values: np.ndarray) -> np.ndarray:
    """Flag all rows but those of a mode that fills a tenth of them, as 0 often does: it says nothing of a relation."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _MIN_DISTINCT_VALUES or counts.max() <= max(len(values) / 10, 2):
        return np.ones(len(values), bool)
    return values != distinct[counts.argmax()]


def _is_nearly_monotonic(x: np.ndarray, y: np.ndarray) -> bool:
    """A quick screen that rules out nearly every column. `y` is sorted."""
    varied = _flag_varied_rows(x)
    x, y = x[varied], y[varied]
    lag = len(y) // 10 + 1
    changes = (x[lag:] - x[:-lag])[y[lag:] > y[:-lag]]
    rise_count, fall_count = np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)
    return bool(min(rise_count, fall_count) < 0.1 * (rise_count + fall_count))


def _is_binary_recoding(x: np.ndarray, y: np.ndarray) -> bool:
    is_low = y == y[0]
    has_enough_rows = len(y) >= _MIN_ROWS and _MIN_GROUP_SIZE <= is_low.sum() <= len(y) - _MIN_GROUP_SIZE
    return has_enough_rows and not (np.ptp(y[~is_low]) or np.ptp(x[is_low]) or np.ptp(x[~is_low]))


def _identify_function(name: str, x: np.ndarray, y: np.ndarray) -> TargetLeak | None:
    """Name the function of `y` that `x` equals to within rounding, if there is one."""
    # Repeated pairs count once, so that agreement on a few frequent values is no evidence.
    pairs = np.unique(np.column_stack([y, x])[_flag_varied_rows(x)], axis=0)
    if len(pairs) < (_MIN_DISTINCT_VALUES if len(y) < _MIN_ROWS else 4):
        return None
    y, x = pairs.T
    for function, (x_transform, y_transform) in _TRANSFORMS.items():
        is_defined = np.isfinite(x_transform(x)) & np.isfinite(y_transform(y))
        if is_defined.mean() < 0.9 or min(len(np.unique(values[is_defined])) for values in (x, y)) < 4:
            continue
        rounded = find_rounded_variables([Variable(x[is_defined], x_transform), Variable(y[is_defined], y_transform)])
        if rounded is not None:
            # If only the target is rounded, it may be a reading at chosen values of `x`.
            return TargetLeak((name,), f"{function} of the target", is_proven=rounded != (1,) or _is_continuous(x))
    is_rank = _RANK.search(split_name_words(name)) and len(np.unique(x)) >= _MIN_RANKS
    return TargetLeak((name,), "the rank of the target") if is_rank and _is_monotonic(x, y) else None


def _is_continuous(x: np.ndarray) -> bool:
    """Return whether the values are many, and lie on no linear or logarithmic grid."""
    distinct = np.unique(x)
    spacings = (np.diff(values).round(9) for values in (distinct, np.log(np.abs(distinct))))
    return len(distinct) >= _MIN_ROWS and all(2 * len(np.unique(spacing)) > len(spacing) for spacing in spacings)


def _is_monotonic(x: np.ndarray, y: np.ndarray) -> bool:
    return any(np.all(np.diff(signed[np.lexsort((signed, y))]) >= 0) for signed in (x, -x))


def _describe_association(x: np.ndarray, y: np.ndarray, is_ordered: bool) -> str | None:
    """Describe how `x` predicts the sorted `y` almost perfectly, if it does."""
    if is_ordered and len(y) >= _MIN_ROWS:
        x_ranks, y_ranks = (pl.Series(values).rank().to_numpy() for values in (x, y))
        if abs(np.corrcoef(x_ranks, y_ranks)[0, 1]) >= _MIN_CORRELATION:
            return "it has almost the same order"
    sizes = np.sort(np.unique(x, return_counts=True)[1])
    if len(y) >= max(_MIN_ROWS, 3 * len(sizes)) and sizes[:-1].sum() >= _MIN_GROUP_SIZE:
        # The target's ranges are disjoint if each level is one run of rows, and no run ends within tied values.
        boundaries = np.flatnonzero(np.diff(x))
        if len(boundaries) == len(sizes) - 1 and np.all(y[boundaries] < y[boundaries + 1]):
            return "its levels divide the target into disjoint ranges"
    return None


class _Identity(NamedTuple):
    slopes: dict[str, float]
    is_exact: bool  # to within rounding
    rounded: tuple[str, ...] | None  # the columns whose rounding is the residual; None if it is only the target's


def _find_identities(y: np.ndarray, numbers: Mapping[str, np.ndarray]) -> Iterator[TargetLeak]:
    """Yield the columns that give the target as a sum, and then those that do as a product."""
    varied = _flag_varied_rows(y)
    y = y[varied]
    numbers = {name: x[varied] for name, x in numbers.items()}
    if len(np.unique(y)) < 3:
        return

    has_leak = False
    while identity := _find_sum(y, numbers):
        slopes = identity.slopes
        has_equal_weights = _have_equal_magnitudes(slopes.values())
        added = tuple(name for name, slope in slopes.items() if slope > 0)
        # With unequal weights the target is as likely to be computed from the columns, as a fare is from miles.
        if identity.is_exact and (has_equal_weights or (has_leak and len(added) == 1)):
            parts = TargetLeak(tuple(slopes), "one of the parts that add up to the target")
            leak = _build_derived_column_leak(added[0], slopes) if len(added) == 1 else parts
        elif identity.is_exact or has_equal_weights:
            leak = TargetLeak(tuple(slopes), "a term of a sum that gives the target", is_proven=False)
        else:
            break
        yield leak
        numbers = {name: x for name, x in numbers.items() if name not in leak.columns}
        has_leak = leak.is_proven

    while identity := _find_identity(y, numbers, np.log):
        if identity.is_exact and identity.rounded is not None:
            scores = {name: _score_derivedness(name, numbers[name], identity.rounded) for name in identity.slopes}
            leak = _build_derived_column_leak(max(scores, key=scores.__getitem__), identity.slopes)
        elif identity.is_exact or _have_equal_magnitudes([1.0, *identity.slopes.values()]):
            leak = TargetLeak(tuple(identity.slopes), "a factor of a product that gives the target", is_proven=False)
        else:
            break
        yield leak
        numbers = {name: x for name, x in numbers.items() if name not in leak.columns}


def _score_derivedness(name: str, values: np.ndarray, rounded: tuple[str, ...]) -> tuple[bool, bool, float]:
    """The computed factor of a product is named like a ratio, or else is rounded, or else has the most digits."""
    positive = values[values > 0]
    is_ratio = "/" in name or bool(_RATIO.search(split_name_words(name)))
    return is_ratio, name in rounded, float(np.median(positive / estimate_steps(positive)))


def _build_derived_column_leak(name: str, involved: Iterable[str]) -> TargetLeak:
    others = tuple(other for other in involved if other != name)
    return TargetLeak((name,), f"with {format_list(map(quote_text, others))}, it gives the target", others)


def _find_sum(y: np.ndarray, numbers: Mapping[str, np.ndarray]) -> _Identity | None:
    identity = _find_identity(y, numbers, np.positive)
    if identity is None and any(np.isnan(x).any() for x in numbers.values()):  # a missing part may count as 0
        return _find_identity(y, {name: np.nan_to_num(x) for name, x in numbers.items()}, np.positive)
    return identity


def _have_equal_magnitudes(slopes: Iterable[float]) -> bool:
    sizes = np.abs(list(slopes))
    return bool(np.ptp(sizes) <= 0.02 * sizes.max())


def _find_identity(y: np.ndarray, numbers: Mapping[str, np.ndarray], transform: Transform) -> _Identity | None:
    """Find two or more columns that, transformed, give the transformed target almost perfectly."""
    names, rows = _select_columns(transform(y), {name: transform(x) for name, x in numbers.items()})
    if len(names) < 2:
        return None
    target, matrix = transform(y[rows]), transform(np.column_stack([numbers[name][rows] for name in names]))
    fit = fit_trimmed(target, matrix)
    residual = np.quantile(np.abs(fit.residuals), MIN_INLIER_SHARE) / target.std()
    if not residual <= (_MAX_RATIO_RESIDUAL if transform is np.log else _MAX_RESIDUAL):
        return None

    error = np.quantile(np.abs(fit.residuals), 0.9)
    is_inlier = np.abs(fit.residuals) <= 3 * error
    if len(np.unique(target[is_inlier])) < max(3, len(np.unique(target)) / 2):
        return None  # a constant fits a target that rarely differs from its mode
    needed = _eliminate_columns(target[is_inlier], matrix[is_inlier], error)
    if len(needed) < 2 or (residual > _MAX_RESIDUAL and len(needed) > 2):
        return None
    names = [names[i] for i in needed]
    slopes = dict(zip(names, fit_trimmed(target, matrix[:, needed]).slopes.tolist(), strict=True))
    rounded = find_rounded_variables(
        [Variable(values[rows], transform) for values in (y, *map(numbers.__getitem__, names))]
    )
    sources = tuple(names[i - 1] for i in rounded or () if i)
    if transform is np.positive and sum(slope > 0 for slope in slopes.values()) > 1:
        # A total has no more decimals than its rounded parts. If it has, they are exact and the residuals are noise.
        target_step = estimate_steps(y[rows]).max()
        if any(estimate_steps(numbers[name][rows]).min() > 2 * target_step for name in sources):
            rounded = None
    if rounded is None and residual > _MAX_RESIDUAL:
        return None
    return _Identity(slopes, rounded is not None, None if rounded == (0,) else sources)


def _eliminate_columns(target: np.ndarray, matrix: np.ndarray, error: float) -> list[int]:
    """Return the indices that survive backward elimination, which drops a column if the fit loses at most `error`.

    Coefficients alone would not show which are needed, since predictors may have identities among themselves.
    """
    correlations = np.nan_to_num(np.corrcoef(target, matrix, rowvar=False))
    gram, products = correlations[1:, 1:], correlations[0, 1:]
    needed = np.argsort(np.abs(products)).tolist()
    while needed:
        inverse = np.linalg.inv(gram[np.ix_(needed, needed)] + 1e-12 * np.eye(len(needed)))
        losses = np.abs(inverse @ products[needed]) / np.sqrt(np.abs(inverse.diagonal()))
        redundant = np.flatnonzero(losses <= max(error / target.std(), 1e-5))
        if not len(redundant):
            break
        del needed[redundant[0]]
    return sorted(needed)


def _select_columns(y: np.ndarray, numbers: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """Return the columns most correlated with the target, while enough rows have them all; and those rows."""
    row_mask, scores = np.isfinite(y), {}
    for name, x in numbers.items():
        joint_mask = row_mask & np.isfinite(x)
        if 2 * joint_mask.sum() > row_mask.sum() and np.ptp(x[joint_mask]):
            centred = x[joint_mask] - x[joint_mask].mean()
            scores[name] = abs(centred @ (y[joint_mask] - y[joint_mask].mean())) / np.sqrt(centred @ centred)
    chosen: set[str] = set()
    for name in sorted(scores, key=lambda name: -scores[name])[:_MAX_PARTS]:
        joint_mask = row_mask & np.isfinite(numbers[name])
        if joint_mask.sum() >= 3 * len(chosen) + 10:
            chosen.add(name)
            row_mask = joint_mask
    return [name for name in numbers if name in chosen], row_mask
