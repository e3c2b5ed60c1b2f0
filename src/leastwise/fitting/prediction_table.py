"""The table that `predict` returns: one row for each input row, with optional intervals and notes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from leastwise.design.rows import DesignBatch
from leastwise.errors import LeastwiseError, require, require_choice
from leastwise.fitting.bounds import TargetBounds
from leastwise.fitting.contributions import Contributions
from leastwise.fitting.fit import FitResult
from leastwise.fitting.prediction import (
    BatchPredictions,
    RowNote,
    evaluate_at_fitted,
    inverse_transform_target,
    predict_rows,
)
from leastwise.fitting.smearing import build_target_mean_expr
from leastwise.formatting import format_data_value, quote_text
from leastwise.formula.evaluate import FITTED, invert_response
from leastwise.formula.tree import Expr
from leastwise.results.calibration import MIN_HELD_OUT_ROWS, IntervalOffsets
from leastwise.results.inference import RowVariances, check_level
from leastwise.results.predictor import Predictor
from leastwise.sources.batch import Batch, ReadRequest, RescanHint
from leastwise.sources.names import deduplicate_names
from leastwise.sources.parsing import dates

EXTRAPOLATION_THRESHOLD = 0.25  # the distance beyond the training range that gets a note, as a fraction of its width
_VALIDATION_ADVICE = f"Fit again with --cv 5 (in Python, cv=5), on {MIN_HELD_OUT_ROWS} rows or more."


@dataclass(frozen=True, eq=False)
class _IntervalSpec:
    is_prediction_interval: bool  # whether it covers a new observation rather than the conditional mean
    unavailable_reason: str
    variances: RowVariances | None = None
    critical_value: float = np.nan
    calibrated_margins: IntervalOffsets | None = None
    group_parameters: tuple[np.ndarray, np.ndarray] | None = None  # each group's critical value and sigma

    @classmethod
    def from_fit(cls, fit: FitResult, kind: str, level: float) -> _IntervalSpec:
        check_level(level)
        require(
            kind != "prediction" or fit.predictor.quantile is None,
            "A quantile is itself one end of a prediction interval: fit another for the other end. For the doubt in "
            "the quantile, ask for a confidence interval.",
        )
        if kind == "calibrated" or (kind == "prediction" and fit.gaussian_inference is None and fit.calibration):
            if fit.calibration is None:
                raise LeastwiseError(f"A calibrated interval needs the errors of held-out rows. {_VALIDATION_ADVICE}")
            return cls(True, "", calibrated_margins=fit.calibration.compute_interval_offsets(level))
        require(
            not fit.design.spec.effects,
            "An interval needs the variance of each level's effect, which absorbing does not give. Ask for a "
            "calibrated one, or write the effect as a term such as C(firm).",
        )
        if fit.inference is None or (kind == "prediction" and fit.gaussian_inference is None):
            advice = _VALIDATION_ADVICE if kind == "prediction" else "Ask for a prediction interval."
            return cls(kind == "prediction", f"There is no interval for {fit.solution.title}. {advice}")
        reason = "There is no interval: the training rows cannot show the variance of this prediction."
        groups = fit.predictor.groups
        by_group = (groups.compute_critical_values(level), groups.fits.sigma) if groups else None
        return cls(
            kind == "prediction",
            reason,
            fit.inference.row_variances,
            fit.inference.compute_critical_value(level),
            None,
            by_group,
        )

    def compute_margins(self, predicted: BatchPredictions, weights: np.ndarray) -> np.ndarray:
        """Return the offsets from each prediction to its lower and upper limits, with shape (2, rows)."""
        if self.calibrated_margins:
            return self.calibrated_margins.interpolate_offsets(predicted.values) / np.sqrt(weights)
        critical_value = np.array(self.critical_value)
        sigma = np.array(self.variances.sigma if self.variances else np.nan)
        if self.group_parameters:
            critical_value, sigma = (group_values[predicted.group_indices] for group_values in self.group_parameters)
        variances = predicted.variances + sigma**2 / weights if self.is_prediction_interval else predicted.variances
        return np.outer([-1, 1], critical_value * np.sqrt(variances))


@dataclass(frozen=True, eq=False)
class PredictionTableBuilder:
    """A callable that builds the prediction table for each batch of the columns in `request`."""

    predictor: Predictor
    interval: _IntervalSpec | None
    scale: str
    mean: Expr | None  # the expression for the target's mean, if requested
    is_mean_reliable: bool
    contributions: Contributions | None

    @classmethod
    def from_fit(
        cls, fit: FitResult, interval: str | None, level: float, scale: str, mean: bool, contributions: bool
    ) -> PredictionTableBuilder:
        require_choice("interval", interval, (None, "confidence", "prediction", "calibrated"))
        require_choice("scale", scale, ("data", "model"))
        require(scale == "data" or not mean, "The mean is in the data's units, so leave out scale.")
        interval_spec = None if interval is None else _IntervalSpec.from_fit(fit, interval, level)
        require(interval or level == 0.95, "level is that of an interval, so ask for one: confidence or prediction.")
        return cls(
            fit.predictor,
            interval_spec,
            scale,
            mean=build_target_mean_expr(fit) if mean else None,
            is_mean_reliable=fit.smearing is None or fit.smearing.is_reliable,
            contributions=Contributions.from_predictor(fit.predictor) if contributions else None,
        )

    @property
    def request(self) -> ReadRequest:
        spec = self.predictor.design.spec
        weight = [spec.weights] if spec.weights and self.interval and self.interval.is_prediction_interval else []
        request = spec.build_request([*spec.inputs, *weight])
        return replace(request, optional=frozenset(weight) - set(spec.inputs), rescan_hint=RescanHint.NEVER)

    def __call__(self, batch: Batch) -> pl.DataFrame:
        spec, interval = self.predictor.design.spec, self.interval
        rows = DesignBatch.from_batch(spec, batch)
        predicted = predict_rows(self.predictor, rows, interval.variances if interval else None, self.contributions)
        notes = [*predicted.notes, *self._generate_extrapolation_notes(rows, predicted.group_indices)]
        has_prediction = ~np.isnan(predicted.values)
        notes += self._build_bound_notes(predicted.values)
        columns = {"prediction": self._to_output_scale(predicted.values)}
        if interval:
            weights = self._get_valid_weights(rows)
            if not interval.calibrated_margins:
                notes.append(RowNote(has_prediction & np.isnan(predicted.variances), interval.unavailable_reason))
            if interval.is_prediction_interval:
                reason = f"A prediction interval needs a positive weight in {quote_text(spec.weights)}."
                notes.append(RowNote(has_prediction & np.isnan(weights), reason))
            limits = predicted.values + interval.compute_margins(predicted, weights)
            if self.predictor.limits is not None:
                bounds = TargetBounds.from_equations(self.predictor.equations)
                limits = np.clip(
                    limits, np.minimum(bounds.low, predicted.values), np.maximum(bounds.high, predicted.values)
                )
            columns["lower"], columns["upper"] = (
                inverse_transform_target(spec, limits) if self.scale == "data" else limits
            )
        if self.mean is not None:
            columns["mean"] = evaluate_at_fitted(self.mean, predicted.values)
            if not self.is_mean_reliable:
                notes.append(RowNote(has_prediction, "The mean is not reliable; the model's notes say why."))
        if self.contributions:
            names = deduplicate_names([*columns, "note", "baseline", *self.contributions.names])[len(columns) + 1 :]
            columns |= zip(names, self._decompose_predictions(self.contributions.baseline, predicted), strict=True)
        columns = {name: np.where(np.isinf(values), np.nan, values) for name, values in columns.items()}
        notes.append(
            RowNote(has_prediction & np.isnan(columns["prediction"]), "The prediction is too large to be a number.")
        )
        return pl.DataFrame(columns | {"note": join_row_notes(notes, rows.row_count)}, nan_to_null=True)

    def _to_output_scale(self, fitted: np.ndarray) -> np.ndarray:
        return evaluate_at_fitted(self.predictor.inverse_transform, fitted) if self.scale == "data" else fitted

    def _decompose_predictions(self, baseline: float, predicted: BatchPredictions) -> list[np.ndarray]:
        """Return the baseline and each contribution. For a transformed target, a row's contributions are scaled by one
        factor, so that they sum to the prediction in the original units.
        """
        fitted = predicted.values
        row_baselines = np.where(np.isnan(predicted.values), np.nan, baseline)
        if self.scale == "model" or invert_response(self.predictor.design.spec.response).inverse_expr == FITTED:
            return [row_baselines, *(predicted.contributions + 0 * row_baselines)]
        min_difference = 1e-7 * max(abs(baseline), 1.0)
        fitted = np.where(np.abs(fitted - baseline) < min_difference, baseline + min_difference, fitted)
        scale_factor = (self._to_output_scale(fitted) - self._to_output_scale(row_baselines)) / (fitted - row_baselines)
        return [self._to_output_scale(row_baselines), *(predicted.contributions * scale_factor)]

    def _get_valid_weights(self, rows: DesignBatch) -> np.ndarray:
        """Return each row's weight: 1 for an unweighted model, and NaN where it is not positive and finite."""
        name = self.predictor.design.spec.weights
        if not name:
            return np.ones(rows.row_count)
        weights = rows.inputs.get(name, np.full(rows.row_count, np.nan))
        return np.where((weights > 0) & np.isfinite(weights), weights, np.nan)

    def _build_bound_notes(self, predictions: np.ndarray) -> list[RowNote]:
        bounds = TargetBounds.from_equations(self.predictor.equations)
        suffix = f"which {quote_text(bounds.target.label)} never was in the training rows."
        return [
            RowNote(bounds.is_below(predictions), f"The prediction is below {bounds.low:g}, {suffix}"),
            RowNote(bounds.is_above(predictions), f"The prediction is above {bounds.high:g}, {suffix}"),
        ]

    def _generate_extrapolation_notes(self, rows: DesignBatch, group_indices: np.ndarray | None) -> Iterator[RowNote]:
        spec = self.predictor.design.spec
        for name in spec.numeric_inputs:
            training_range, values = self.predictor.equations.statistics.ranges[name], rows.inputs[name]
            if (groups := self.predictor.groups) and group_indices is not None:
                lows, highs = (
                    group_limits[group_indices]
                    for group_limits in groups.sums.get_input_range(groups.statistics_layout, name)
                )
                is_extrapolated = np.maximum(lows - values, values - highs) > EXTRAPOLATION_THRESHOLD * (highs - lows)
                yield RowNote(
                    is_extrapolated & (group_indices >= 0),
                    f"Column {quote_text(name)} is far outside its range in this group.",
                )
                continue
            is_extrapolated = (values < training_range.low - EXTRAPOLATION_THRESHOLD * training_range.width) | (
                values > training_range.high + EXTRAPOLATION_THRESHOLD * training_range.width
            )
            if is_extrapolated.any():
                low, high = (
                    dates.format_iso(limit) if spec.column_types[name] == "date" else format_data_value(limit)
                    for limit in training_range
                )
                reason = f"Column {quote_text(name)} is far outside its training range, {low} to {high}."
                yield RowNote(is_extrapolated & np.isfinite(values), reason)


def join_row_notes(notes: Sequence[RowNote], row_count: int) -> pl.Series:
    expressions = [pl.when(pl.Series(note.mask)).then(pl.lit(note.text)) for note in notes if note.mask.any()]
    if not expressions:
        return pl.Series([None], dtype=pl.String).new_from_index(0, row_count)
    return pl.select(pl.concat_str(expressions, separator=" ", ignore_nulls=True).replace("", None)).to_series()
