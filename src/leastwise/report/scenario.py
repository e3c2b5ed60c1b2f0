"""The typical row and the column ranking, on which effect curves and the what-if panel are based."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from leastwise.analysis.residuals import ResidualStatistics
from leastwise.analysis.shares import compute_r2_shares
from leastwise.design.components import evaluate_components
from leastwise.design.keys import Role
from leastwise.design.rows import MISSING_LEVEL, DesignBatch
from leastwise.fitting.fit import FitResult
from leastwise.fitting.prediction import evaluate_at_fitted
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.formats.frames import build_table_from_mapping
from leastwise.sources.options import ReadOptions
from leastwise.sources.parsing import dates
from leastwise.sources.source import Source

Row = Mapping[str, float | str]


class EffectCurve(NamedTuple):
    """Predictions with their confidence limits."""

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def compute_column_shares(fit: FitResult) -> dict[tuple[str, ...], float]:
    """Return the share of R² of each column, or set of columns in an interaction, largest first."""
    by_term = np.zeros(len(fit.design.terms)) if fit.design.spec.instruments else compute_r2_shares(fit)
    totals: dict[tuple[str, ...], float] = {}
    for term, share in zip(fit.design.terms, np.nan_to_num(by_term).tolist(), strict=True):
        names = tuple(sorted(term.inputs))
        totals[names] = totals.get(names, 0.0) + share
    return {names: totals[names] for names in sorted(totals, key=lambda names: -totals[names])}


def rank_columns(fit: FitResult) -> list[str]:
    """Return the input columns: endogenous ones first, then by share of R², then offsets."""
    endogenous = (factor.columns for term in fit.design.spec.endogenous for factor in term)
    offsets = (offset.columns for offset in fit.design.spec.offsets)
    return list(dict.fromkeys(name for names in (*endogenous, *compute_column_shares(fit), *offsets) for name in names))


def get_level_weights(fit: FitResult, name: str) -> dict[str, float]:
    """Return the total weight of each level of column `name`; empty if it is used only as a number."""
    for text, factor in fit.design.spec.categories.items():
        if factor.columns == (name,) and factor.op != "cut":
            levels = fit.design.levels[text]
            return dict(zip(levels, fit.equations.statistics.compute_level_weights(text, levels).tolist(), strict=True))
    return {}


def compute_typical_row(fit: FitResult, residuals: ResidualStatistics) -> Row:
    """Return the mode of each categorical column and the sample median of each numeric column."""
    sample = residuals.rows.filter(pl.col("sampled"))
    row: dict[str, float | str] = {}
    for name in fit.design.spec.predictors:
        if levels := get_level_weights(fit, name):
            row[name] = max(levels, key=lambda level: (level != MISSING_LEVEL, levels[level]))
        else:
            median = sample["inputs"].struct.unnest()[name].quantile(0.5, "lower")
            row[name] = fit.equations.statistics.ranges[name].low if median is None else median
    return row | _find_nearest_observed_levels(fit, residuals, row) if fit.predictor.left_out.any() else row


def _find_nearest_observed_levels(
    fit: FitResult, residuals: ResidualStatistics, typical_values: Row
) -> dict[str, float | str]:
    """Return the nearest sampled row's values, since with collinear columns the modes may never co-occur."""
    rows, categories = residuals.sampled.rows, fit.design.spec.categories
    levels = {
        factor.columns[0]: np.array(rows.categories[text].names, object)[rows.categories[text].codes]
        for text, factor in categories.items()
        if factor.op != "cut"
    }
    if not levels:
        return {}
    nearest_index = np.sum([values == typical_values[name] for name, values in levels.items()], axis=0).argmax()
    row: dict[str, float | str] = {name: values[nearest_index] for name, values in levels.items()}
    for column_index in np.flatnonzero(fit.predictor.left_out):
        key = fit.design.keys[column_index]
        if key.part.role is not Role.TERM:
            continue
        for name in fit.design.spec.parts[key.part].columns:
            if name not in row and np.isfinite(value := float(rows.inputs[name][nearest_index])):
                row[name] = value
    return row


def compute_effect_curve(
    fit: FitResult, typical_values: Row, name: str, values: Sequence[float | str], level: float
) -> EffectCurve:
    """Predict the typical row with column `name` set to each of `values`, and fixed effects at their mean."""
    predictor = replace(fit.predictor, effects=None)
    spec = replace(fit.design.spec, levels=())
    inference = None if spec.effects else fit.inference

    def to_input_value(column: str, value: float | str) -> float | str | None:
        if isinstance(value, str):
            return None if value == MISSING_LEVEL else value
        return dates.format_iso(value) if spec.column_types[column] == "date" else value

    columns = {column: [to_input_value(column, value)] * len(values) for column, value in typical_values.items()}
    columns[name] = [to_input_value(name, value) for value in values]
    source = Source(LocalEngine([build_table_from_mapping(columns)]), ReadOptions(keep_totals=True))
    request = spec.build_request(spec.predictors)
    rows = source.read(lambda reader: reader.map_reduce(request, lambda batch: DesignBatch.from_batch(spec, batch)))
    rows = evaluate_components(rows, spec, spec.parts, extended=predictor.extended, on_undefined=lambda *_: None)
    with np.errstate(invalid="ignore"):
        (projection,) = predictor.iter_residual_blocks(rows)
        fitted = -projection.residuals
        margin = np.full(len(values), np.nan)
        if inference:
            margin = inference.compute_critical_value(level) * np.sqrt(inference.row_variances(projection.block))
    return EffectCurve(
        *(
            evaluate_at_fitted(predictor.inverse_transform, array)
            for array in (fitted, fitted - margin, fitted + margin)
        )
    )
