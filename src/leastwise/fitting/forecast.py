"""Recursive multi-step forecasting: each forecast supplies the lags of later steps.

The forecast error comes from the innovations so far and from the error of the coefficients. The sensitivity to each
error source is propagated by the chain rule, so the interval widens according to the model's dynamics.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from leastwise.design.components import evaluate_components
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.time.finding import NO_TIME_ADVICE
from leastwise.errors import DataError, FormulaError, require
from leastwise.fitting.fit import FitResult
from leastwise.fitting.horizon import ForecastHorizon
from leastwise.fitting.prediction import RowNote, predict_rows
from leastwise.fitting.prediction_table import join_row_notes
from leastwise.fitting.tables import build_nullable_table
from leastwise.formatting import quote_text
from leastwise.formula.evaluate import Evaluator
from leastwise.formula.response_inversion import find_unknown_column, solve_for_column
from leastwise.results.basis import OrthonormalBasis
from leastwise.results.calibration import Calibration
from leastwise.results.inference import check_level
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source

MAX_STEPS = 2_000
_MAX_SENSITIVITY_ELEMENTS = 200_000_000  # across all the retained steps
_FINITE_DIFFERENCE_STEP = 1e-7  # relative to the lagged value


def forecast_series(
    fit: FitResult, timed_spec: ModelSpec, reader: Reader, steps: int, future: Source | None, level: float
) -> pl.DataFrame:
    """Forecast `steps` periods. `timed_spec` is the fit's spec, with any timeline detected after fitting."""
    check_level(level)
    is_valid_steps = isinstance(steps, int | np.integer) and 1 <= steps <= MAX_STEPS
    require(is_valid_steps, f"steps must be a whole number from 1 to {MAX_STEPS:,}.")
    if timed_spec.timeline is None:
        raise DataError(f"A forecast needs a series, with one row for each period. Fit again. {NO_TIME_ADVICE}")
    target = find_unknown_column(timed_spec.response)
    if target is None:
        raise FormulaError(
            f"A forecast cannot solve {timed_spec.response.label} for a column's next value. Use predict."
        )
    for name in timed_spec.timeline.column_types.keys() & {"prediction", "lower", "upper", "note"}:
        raise DataError(f"A forecast has a column {quote_text(name)} of its own. Rename that of the data.")
    horizon = ForecastHorizon.from_reader(timed_spec, timed_spec.timeline, target, reader, future, steps)
    forecaster = _RecursiveForecaster(fit, horizon, level)
    require(
        len(horizon.labels) * min(horizon.history_length, steps) * forecaster.error_source_count
        <= _MAX_SENSITIVITY_ELEMENTS,
        f"The intervals of {len(horizon.labels):,} series over {steps:,} steps need too much memory. Forecast fewer.",
    )
    sensitivities: dict[int, np.ndarray] = {}
    frames = []
    for step in range(steps):
        frame, sensitivities[step] = forecaster.forecast_step(step, sensitivities)
        sensitivities.pop(step - horizon.history_length, None)
        frames.append(frame)
    series_order = np.arange(steps * len(horizon.labels)).reshape(steps, -1).T.ravel()
    return pl.DataFrame(horizon.build_key_columns()).hstack(pl.concat(frames)[series_order])


@dataclass(frozen=True, eq=False)
class _RecursiveForecaster:
    fit: FitResult
    horizon: ForecastHorizon
    level: float

    @property
    def has_parameter_uncertainty(self) -> bool:
        return self.fit.gaussian_inference is not None and not self.horizon.spec.effects

    @property
    def is_autoregressive(self) -> bool:
        """Whether a lag of the target is a predictor, so that later steps use earlier forecasts."""
        return any(origin.lag and origin.column == self.horizon.target for origin in self.horizon.origins.values())

    @property
    def calibration(self) -> Calibration | None:
        """The forward-validation errors, used if the fit has no Gaussian inference and is not autoregressive."""
        fit = self.fit
        is_forward = fit.validation is not None and fit.validation.since is not None
        is_usable = is_forward and not (fit.gaussian_inference or self.is_autoregressive or self.horizon.spec.weights)
        return fit.calibration if is_usable else None

    @property
    def error_source_count(self) -> int:
        """One innovation for each step, followed by the orthonormal coordinates of the coefficients."""
        return len(self.horizon.times) + (self.fit.predictor.factor.rank if self.has_parameter_uncertainty else 0)

    def forecast_step(self, step: int, earlier_sensitivities: dict[int, np.ndarray]) -> tuple[pl.DataFrame, np.ndarray]:
        """Return each series' forecast at `step`, and its sensitivity to each error source."""
        horizon, inference = self.horizon, self.fit.gaussian_inference
        require(
            not (step and self.is_autoregressive and self.fit.predictor.quantile),
            "A quantile cannot stand in for a lag of the target, so this model forecasts one step only. Use steps=1.",
        )
        rows = DesignBatch.from_batch(horizon.spec, horizon.build_batch(step))
        predicted = predict_rows(self.fit.predictor, rows)
        values = self._solve_for_target(rows, predicted.values + (self.fit.predictor.log_bias_correction or 0.0))
        notes = list(predicted.notes)
        values[~np.isfinite(values)] = np.nan
        horizon.grids[horizon.target][:, horizon.history_length + step] = values
        reason = f"{horizon.spec.response.label} cannot be solved for {quote_text(horizon.target)} here."
        notes.append(RowNote(np.isnan(values) & ~np.isnan(predicted.values), reason))

        sensitivities = np.zeros((rows.row_count, self.error_source_count))
        margin = np.full(rows.row_count, np.nan)
        if inference:
            evaluator = Evaluator({**rows.inputs, horizon.target: values}, horizon.spec.transform_state)
            derivative = np.broadcast_to(
                evaluator.compute_derivative(horizon.spec.response, horizon.target), rows.row_count
            )
            with np.errstate(all="ignore"):
                sensitivities = self._compute_direct_sensitivities(rows, step, inference.sigma) / derivative[:, None]
                for name, lag in horizon.spec.lags.items():
                    if horizon.origins[name].column == horizon.target and step - lag in earlier_sensitivities:
                        sensitivities += (
                            self._compute_lag_derivative(name, rows, values)[:, None]
                            * earlier_sensitivities[step - lag]
                        )
                variances = (sensitivities[:, : len(horizon.times)] ** 2).sum(axis=1)
                if self.has_parameter_uncertainty:
                    variances += inference.compute_variances(sensitivities[:, len(horizon.times) :])
                margin = inference.compute_critical_value(self.level) * np.sqrt(variances) * derivative
        margins = np.array([-margin, margin])
        if self.calibration:
            margins = self.calibration.compute_interval_offsets(self.level).interpolate_offsets(predicted.values)
        lower, upper = (self._solve_for_target(rows, predicted.values + offset) for offset in margins)
        notes += self._build_interval_notes(~np.isnan(values), np.isnan(margins[0]))
        return build_nullable_table(
            prediction=values, lower=lower, upper=upper, note=join_row_notes(notes, rows.row_count)
        ), sensitivities

    def _solve_for_target(self, rows: DesignBatch, fitted: np.ndarray) -> np.ndarray:
        spec = self.horizon.spec
        return solve_for_column(
            spec.response, self.horizon.target, fitted.copy(), Evaluator(rows.inputs, spec.transform_state)
        )

    def _compute_lag_derivative(self, name: str, rows: DesignBatch, values: np.ndarray) -> np.ndarray:
        lagged = rows.inputs[name]
        step_size = _FINITE_DIFFERENCE_STEP * np.where(lagged == 0, 1.0, np.abs(lagged))
        perturbed_rows = replace(rows, inputs={**rows.inputs, name: lagged + step_size})
        return (
            self._solve_for_target(perturbed_rows, predict_rows(self.fit.predictor, perturbed_rows).values) - values
        ) / step_size

    def _compute_direct_sensitivities(self, rows: DesignBatch, step: int, sigma: float) -> np.ndarray:
        """Return the fitted value's sensitivity to each error source, with its lags held constant."""
        predictor, spec = self.fit.predictor, self.horizon.spec
        sensitivities = np.zeros((rows.row_count, self.error_source_count))
        weights = rows.inputs[spec.weights] if spec.weights else np.ones(rows.row_count)
        sensitivities[:, step] = sigma / np.sqrt(np.where(weights > 0, weights, np.nan))
        if self.has_parameter_uncertainty:
            basis = OrthonormalBasis.from_predictor(predictor)
            missing_masks = rows.find_nonfinite(spec.inputs).missing
            rows = evaluate_components(
                rows,
                predictor.design.spec,
                predictor.design.spec.parts,
                extended=predictor.extended,
                gaps=missing_masks,
                fills=predictor.design.fills,
                on_undefined=lambda *_: None,
            )
            for residual_block in predictor.iter_residual_blocks(rows):
                sensitivities[residual_block.span, len(self.horizon.times) :] = basis.coordinates(
                    basis.rows(residual_block.block).to_dense()
                ).T
        return sensitivities

    def _build_interval_notes(self, has_value: np.ndarray, lacks_interval: np.ndarray) -> list[RowNote]:
        weights, metrics = self.horizon.spec.weights, self.fit.validation
        if self.calibration and metrics:
            is_naive_better = (metrics.naive_rmse or np.inf) < (metrics.rmse or 0.0)
            return [
                RowNote(has_value & is_naive_better, f"Guessing {metrics.naive} did better on the held-out periods.")
            ]
        if self.fit.gaussian_inference is None:
            return [RowNote(has_value, f"There is no interval for {self.fit.solution.title}.")]
        reason = (
            f"it needs a positive weight in {quote_text(weights)}" if weights else "the training rows cannot show it"
        )
        notes = [RowNote(has_value & lacks_interval, f"There is no interval: {reason}.")]
        if not self.has_parameter_uncertainty:
            notes.append(RowNote(has_value & ~lacks_interval, "The interval takes the estimates and effects as exact."))
        return notes
